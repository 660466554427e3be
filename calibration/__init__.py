"""INT8 ranges, Q/DQ, and the comparison of bundles with PyTorch."""

import tvta  # noqa: F401 (turns off ONNX Runtime's telemetry before anything loads it)

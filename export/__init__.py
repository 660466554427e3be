"""Exports a run as a bundle, and a bundle as engines or as one ONNX file."""

import tvta  # noqa: F401 (turns off ONNX Runtime's telemetry before onnxsim loads it)

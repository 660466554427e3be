"""The inference runtime. It never imports torch."""

import tvta  # noqa: F401 (turns off ONNX Runtime's telemetry before anything loads it)
from edge.prediction import Prediction
from edge.recognizer import Recognizer
from edge.stream.listener import Listener, listen

__all__ = ["Listener", "Prediction", "Recognizer", "listen"]

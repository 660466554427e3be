"""Traces the front end in `tvta.frontend` to standard ONNX."""

"""Building and checking TensorRT engines, or selecting the CPU execution provider. No module here imports torch."""

"""The CPU backend: kernels compiled for the host processor, and ONNX Runtime for the nodes that have none."""

from edge.cpu.backend import CpuBackend

__all__ = ["CpuBackend"]

"""Kernels written in Python and compiled for the host processor by LLVM, without torch."""

"""Vectorized layer kernels, written in Python and compiled by LLVM on first use."""

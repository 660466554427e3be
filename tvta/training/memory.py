"""Allocator settings that reuse freed memory between training steps."""

import ctypes
import platform

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
TRIM_THRESHOLD_BYTES = 2**30
MMAP_THRESHOLD_BYTES = 2**25  # the maximum that glibc allows


def retain_freed_memory() -> None:
    """Stop glibc from unmapping large freed blocks, which each step would fault in again. This is process-wide."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_THRESHOLD, MMAP_THRESHOLD_BYTES)
        mallopt(M_TRIM_THRESHOLD, TRIM_THRESHOLD_BYTES)

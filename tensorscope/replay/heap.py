"""Copies that are held between a loop's short-lived tensors leave holes in the heap. Glibc cannot
fit the next aligned tensor of the same size into one, so they can take as much again."""

import ctypes
import platform


def trim_heap() -> None:
    """Give the holes' pages back to the system."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)

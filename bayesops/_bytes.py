"""Compare arrays byte for byte. Unlike `==`, this is quick, and NaN equals itself."""

import ctypes
import os

import numpy as np

_memcmp = ctypes.CDLL("msvcrt" if os.name == "nt" else None).memcmp
_memcmp.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)


def same_bytes(first: np.ndarray, second: np.ndarray) -> bool:
    """For two contiguous arrays of one size."""
    return not _memcmp(first.ctypes.data, second.ctypes.data, first.nbytes)

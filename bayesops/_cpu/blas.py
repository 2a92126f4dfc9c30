"""BLAS's matrix product with its strides and its accumulation, which `np.dot` hides."""

import numpy as np
from numba.core import types
from numba.np.linalg import _BLAS

from bayesops._cpu.jit import subroutine

_gemm = _BLAS().numba_xxgemm(types.float64)
_DOUBLE, _PLAIN, _TRANSPOSED = ord("d"), ord("n"), ord("t")


@subroutine
def multiply(
    out: np.ndarray,
    a: np.ndarray,
    b: np.ndarray,
    transpose_a: bool,
    transpose_b: bool,
    accumulate: bool,
) -> None:
    """out = a @ b, or out += a @ b, for float64 matrices whose rows are contiguous."""
    inner = a.shape[0] if transpose_a else a.shape[1]
    if out.size == 0 or inner == 0:
        return
    scales = np.array([1.0, 1.0 if accumulate else 0.0])
    # BLAS reads columns where NumPy has rows, so it is given the transposed problem.
    _gemm(
        _DOUBLE,
        _TRANSPOSED if transpose_b else _PLAIN,
        _TRANSPOSED if transpose_a else _PLAIN,
        out.shape[1],
        out.shape[0],
        inner,
        scales.ctypes,
        b.ctypes,
        b.strides[0] // 8,
        a.ctypes,
        a.strides[0] // 8,
        scales[1:].ctypes,
        out.ctypes,
        out.strides[0] // 8,
    )

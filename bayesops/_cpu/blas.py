"""BLAS's matrix product with its strides and its accumulation, which `np.dot` hides."""

import numpy as np
from numba import float32, float64

from bayesops._cpu.jit import subroutine
from bayesops._cpu.parts import by_precision
from bayesops._internals.of_numba import gemm

_DOUBLE, _SINGLE = ord("d"), ord("s")
_PLAIN, _TRANSPOSED = ord("n"), ord("t")
_double_gemm, _single_gemm = gemm(float64), gemm(float32)
_gemm = by_precision(
    subroutine(lambda *arguments: _double_gemm(_DOUBLE, *arguments)),
    subroutine(lambda *arguments: _single_gemm(_SINGLE, *arguments)),
)


@subroutine
def multiply(
    out: np.ndarray,
    a: np.ndarray,
    b: np.ndarray,
    transpose_a: bool,
    transpose_b: bool,
    accumulate: bool,
) -> None:
    """out = a @ b, or out += a @ b, for matrices of one dtype whose rows are contiguous."""
    inner = a.shape[0] if transpose_a else a.shape[1]
    if out.size == 0 or inner == 0:
        return
    alpha_and_beta = np.array([1.0, 1.0 if accumulate else 0.0], out.dtype)
    # BLAS reads columns where NumPy has rows, so it is given the transposed problem.
    _gemm(
        out,
        _TRANSPOSED if transpose_b else _PLAIN,
        _TRANSPOSED if transpose_a else _PLAIN,
        out.shape[1],
        out.shape[0],
        inner,
        alpha_and_beta.ctypes,
        b.ctypes,
        b.strides[0] // out.itemsize,
        a.ctypes,
        a.strides[0] // out.itemsize,
        alpha_and_beta[1:].ctypes,
        out.ctypes,
        out.strides[0] // out.itemsize,
    )

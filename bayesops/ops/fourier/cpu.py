"""Kernels around DUCC's transforms, through rocket-fft.

DUCC takes interleaved complex numbers. They exist for one chunk at a time, in cache.
"""

from typing import Any

import numpy as np
from numba import types
from numba.extending import overload
from numpy import ndarray
from rocket_fft import c2c, c2r, r2c

from bayesops._cpu.jit import kernel, subroutine

CHUNK = 8192  # complex numbers
MIDDLE = np.array([1])


def complex_buffer(like: ndarray, shape: tuple[int, ...]) -> ndarray:
    """Uninitialised complex numbers with the precision of `like`."""
    return np.empty(shape, np.result_type(like, np.complex64))


@overload(complex_buffer, strict=False)
def _compiled_complex_buffer(like: Any, shape: Any) -> Any:
    dtype = np.complex64 if like.dtype == types.float32 else np.complex128
    return lambda like, shape: np.empty(shape, dtype)


@subroutine
def _chunk_for(re: ndarray) -> ndarray:
    """DUCC vectorises across transforms, so a chunk holds a multiple of eight."""
    before, bins, after = re.shape
    group = -(-8 // after)
    rows = max(CHUNK // (bins * after * group), 1) * group
    return complex_buffer(re, (min(rows, before), bins, after))


@subroutine
def _interleave(re: ndarray, im: ndarray, chunk: ndarray) -> None:
    real, imaginary, both = re.reshape(-1), im.reshape(-1), chunk.reshape(-1)
    for i in range(both.size):
        both[i] = complex(real[i], imaginary[i])


@subroutine
def _split(chunk: ndarray, re: ndarray, im: ndarray) -> None:
    real, imaginary, both = re.reshape(-1), im.reshape(-1), chunk.reshape(-1)
    for i in range(both.size):
        real[i], imaginary[i] = both[i].real, both[i].imag


@subroutine
def _scale_unmirrored(chunk: ndarray, n: int, factor: float) -> None:
    """Scale bin 0 and, for even n, bin n / 2, which are real."""
    for a in range(chunk.shape[0]):
        for b in range(chunk.shape[2]):
            chunk[a, 0, b] = chunk[a, 0, b].real * factor
            if n % 2 == 0:
                chunk[a, n // 2, b] = chunk[a, n // 2, b].real * factor


@kernel
def complex_fft(
    re: ndarray, im: ndarray, inverse: bool, exponent: float
) -> tuple[ndarray, ndarray]:
    out_re, out_im = np.empty(re.shape, re.dtype), np.empty(re.shape, re.dtype)
    if re.size:
        buffer, scale = _chunk_for(re), re.shape[1] ** -exponent
        for start in range(0, len(re), len(buffer)):
            chunk = buffer[: len(re) - start]
            _interleave(re[start:], im[start:], chunk)
            c2c(chunk, chunk, MIDDLE, not inverse, scale, 1)
            _split(chunk, out_re[start:], out_im[start:])
    return out_re, out_im


@kernel
def real_fft(x: ndarray, doubled: bool, exponent: float) -> tuple[ndarray, ndarray]:
    before, n, after = x.shape
    shape = (before, n // 2 + 1, after)
    if x.size == 0:
        return np.zeros(shape, x.dtype), np.zeros(shape, x.dtype)
    re, im = np.empty(shape, x.dtype), np.empty(shape, x.dtype)
    buffer, weight = _chunk_for(re), 2.0 if doubled else 1.0
    for start in range(0, before, len(buffer)):
        chunk = buffer[: before - start]
        r2c(x[start : start + len(chunk)], chunk, MIDDLE, True, weight * n**-exponent, 1)
        _scale_unmirrored(chunk, n, 1 / weight)
        _split(chunk, re[start:], im[start:])
    return re, im


@kernel
def inverse_real_fft(
    re: ndarray, im: ndarray, length: ndarray, doubled: bool, exponent: float
) -> tuple[ndarray]:
    (before, bins, after), n = re.shape, len(length)
    if bins != n // 2 + 1:
        raise ValueError("A real signal of length n needs n // 2 + 1 frequency bins.")
    x = np.empty((before, n, after), re.dtype)
    if x.size:
        buffer, weight = _chunk_for(re), 1.0 if doubled else 0.5
        for start in range(0, before, len(buffer)):
            chunk = buffer[: before - start]
            _interleave(re[start:], im[start:], chunk)
            _scale_unmirrored(chunk, n, 1 / weight)
            c2r(chunk, x[start : start + len(chunk)], MIDDLE, False, weight * n**-exponent, 1)
    return (x,)


@kernel
def resize(x: ndarray, length: ndarray) -> tuple[ndarray]:
    out = np.zeros((x.shape[0], len(length), x.shape[2]), x.dtype)
    for a in range(len(x)):
        source, target = x[a].reshape(-1), out[a].reshape(-1)
        for i in range(min(len(source), len(target))):
            target[i] = source[i]
    return (out,)

"""Kernels around DUCC's transforms, through rocket-fft.

DUCC interleaves real and imaginary parts, and the ops keep them apart. The interleaved form exists
for one chunk of transforms at a time, in cache. The real transforms use FFTPACK's half-complex
order, re[0], re[1], im[1], re[2], im[2], ..., which is DUCC's own and so saves it a pass.
"""

from collections.abc import Callable

import numpy as np
from numba import types
from numba.extending import overload
from numpy import ndarray
from rocket_fft import c2c, r2r_fftpack

from bayesops._cpu.jit import kernel, subroutine

CHUNK = 8192  # complex numbers: 128 kB in float64, which stays in the second-level cache
SIDE_BY_SIDE = 8  # DUCC vectorises across transforms, so a chunk holds a multiple of this many
MIDDLE = np.array([1])


def complex_buffer(like: ndarray, shape: tuple[int, ...]) -> ndarray:
    """Uninitialised complex numbers with the precision of `like`."""
    return np.empty(shape, np.result_type(like, np.complex64))


@overload(complex_buffer, strict=False)
def _compiled_complex_buffer(like: types.Array, shape: types.UniTuple) -> Callable[..., ndarray]:
    dtype = np.complex64 if like.dtype == types.float32 else np.complex128
    return lambda like, shape: np.empty(shape, dtype)


@subroutine
def rows_per_chunk(bins: int, transforms: int) -> int:
    """For rows that each hold that many transforms of that many bins."""
    least = (SIDE_BY_SIDE + transforms - 1) // transforms
    return max(CHUNK // (bins * transforms * least), 1) * least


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
def _line(values: ndarray, row: int) -> ndarray:
    """Of an (A, n, 1) array, from entry 1 on."""
    return values[row].reshape(values.shape[1])[1:]


@subroutine
def _unpack(packed: ndarray, re: ndarray, im: ndarray, edge_factor: float) -> None:
    """From half-complex order. `edge_factor` scales the real bins: 0 and, for even n, n / 2."""
    rows, n, after = packed.shape
    pairs = (n - 1) // 2
    for a in range(rows):
        if after == 1:  # the same as below, in a form that LLVM vectorises
            both, real, imaginary = _line(packed, a), _line(re, a), _line(im, a)
            for k in range(pairs):
                real[k], imaginary[k] = both[np.uintp(2 * k)], both[np.uintp(2 * k + 1)]
        else:
            for k in range(1, pairs + 1):
                for b in range(after):
                    re[a, k, b], im[a, k, b] = packed[a, 2 * k - 1, b], packed[a, 2 * k, b]
        for b in range(after):
            re[a, 0, b], im[a, 0, b] = packed[a, 0, b] * edge_factor, 0
            if n % 2 == 0:
                re[a, n // 2, b], im[a, n // 2, b] = packed[a, n - 1, b] * edge_factor, 0


@subroutine
def _pack(re: ndarray, im: ndarray, packed: ndarray, edge_factor: float) -> None:
    """The reverse of `_unpack`."""
    rows, n, after = packed.shape
    pairs = (n - 1) // 2
    for a in range(rows):
        if after == 1:
            both, real, imaginary = _line(packed, a), _line(re, a), _line(im, a)
            for k in range(pairs):
                both[np.uintp(2 * k)], both[np.uintp(2 * k + 1)] = real[k], imaginary[k]
        else:
            for k in range(1, pairs + 1):
                for b in range(after):
                    packed[a, 2 * k - 1, b], packed[a, 2 * k, b] = re[a, k, b], im[a, k, b]
        for b in range(after):
            packed[a, 0, b] = re[a, 0, b] * edge_factor
            if n % 2 == 0:
                packed[a, n - 1, b] = re[a, n // 2, b] * edge_factor


@kernel
def complex_fft(
    re: ndarray, im: ndarray, inverse: bool, exponent: float
) -> tuple[ndarray, ndarray]:
    before, n, after = re.shape
    out_re, out_im = np.empty(re.shape, re.dtype), np.empty(re.shape, re.dtype)
    if re.size:
        buffer = complex_buffer(re, (min(rows_per_chunk(n, after), before), n, after))
        for start in range(0, before, len(buffer)):
            chunk = buffer[: before - start]
            _interleave(re[start:], im[start:], chunk)
            c2c(chunk, chunk, MIDDLE, not inverse, n**-exponent, 1)
            _split(chunk, out_re[start:], out_im[start:])
    return out_re, out_im


@kernel
def real_fft(x: ndarray, doubled: bool, exponent: float) -> tuple[ndarray, ndarray]:
    before, n, after = x.shape
    shape = (before, n // 2 + 1, after)
    if x.size == 0:
        return np.zeros(shape, x.dtype), np.zeros(shape, x.dtype)
    re, im = np.empty(shape, x.dtype), np.empty(shape, x.dtype)
    buffer = np.empty((min(rows_per_chunk(shape[1], after), before), n, after), x.dtype)
    weight = 2.0 if doubled else 1.0
    for start in range(0, before, len(buffer)):
        chunk = buffer[: before - start]
        signals = x[start : start + len(chunk)]
        r2r_fftpack(signals, chunk, MIDDLE, True, True, weight * n**-exponent, 1)
        _unpack(chunk, re[start:], im[start:], 1 / weight)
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
        rows, weight = rows_per_chunk(bins, after), 1.0 if doubled else 0.5
        for start in range(0, before, rows):
            chunk = x[start : start + rows]
            _pack(re[start:], im[start:], chunk, 1 / weight)
            r2r_fftpack(chunk, chunk, MIDDLE, False, False, weight * n**-exponent, 1)
    return (x,)


@kernel
def resize(x: ndarray, length: ndarray) -> tuple[ndarray]:
    out = np.zeros((x.shape[0], len(length), x.shape[2]), x.dtype)
    for a in range(len(x)):
        source, target = x[a].reshape(-1), out[a].reshape(-1)
        for i in range(min(len(source), len(target))):
            target[i] = source[i]
    return (out,)

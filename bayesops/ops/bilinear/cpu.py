"""Kernels of compact bilinear pooling.

There are two routes to the same numbers. One sketches each input and multiplies the sketches'
spectra. The other sums the outer products with a matrix product and sketches that, which wins
when features are few or many pixels are pooled. Both work on bounded chunks.
"""

import numpy as np
from numpy import ndarray
from rocket_fft import c2r, r2c

from bayesops._cpu.jit import kernel, subroutine

# These two keep the scratch inside the caches, whatever the size of the inputs.
CHUNK = 16384  # numbers in the sketches that are transformed together
BAND = 131072  # numbers in one band of the matrix of outer products
LAST = np.array([1])

Sketch = tuple[ndarray, ndarray]  # buckets and signs


@subroutine
def _check_buckets(buckets: ndarray, size: int) -> None:
    for bucket in buckets:
        if not 0 <= bucket < size:
            raise ValueError("h1 and h2 must hold integers from 0 to output_dim - 1.")


@subroutine
def _spectra_are_faster(pixels: int, pairs: int, size: int) -> bool:
    """Compare the two routes' costs for one sample, in units of scattering one product."""
    return (2 * pixels + 1) * size * (0.25 * np.log2(size) + 2) < pairs * (1 + 0.06 * pixels)


@subroutine
def _chunk_rows(size: int) -> int:
    return max(CHUNK // size // 4, 1) * 4


@subroutine
def _transform(rows: ndarray, sketch: Sketch, signals: ndarray, spectra: ndarray) -> None:
    """Write the spectra of the rows' sketches to the head of `spectra`."""
    buckets, signs = sketch
    for r in range(len(rows)):
        for k in range(signals.shape[1]):
            signals[r, k] = 0.0
        for i in range(len(buckets)):
            signals[r, buckets[i]] += signs[i] * rows[r, i]
    r2c(signals[: len(rows)], spectra[: len(rows)], LAST, True, 1.0, 1)


@subroutine
def _value_by_spectra(x1: ndarray, x2: ndarray, one: Sketch, two: Sketch, out: ndarray) -> None:
    (samples, size), pixels = out.shape, x1.shape[1]
    rows1, rows2 = x1.reshape(samples * pixels, -1), x2.reshape(samples * pixels, -1)
    chunk = _chunk_rows(size)
    group, signals = max(chunk // pixels, 1), np.empty((chunk, size))
    spectra = np.empty((2, chunk, size // 2 + 1), np.complex128)
    for first in range(0, samples, group):
        last = min(first + group, samples)
        sums = np.zeros((last - first, size // 2 + 1), np.complex128)
        for start in range(first * pixels, last * pixels, chunk):
            stop = min(start + chunk, last * pixels)
            _transform(rows1[start:stop], one, signals, spectra[0])
            _transform(rows2[start:stop], two, signals, spectra[1])
            for r in range(stop - start):
                pooled = sums[(start + r) // pixels - first]
                for k in range(len(pooled)):
                    pooled[k] += spectra[0, r, k] * spectra[1, r, k]
        c2r(sums, signals[: len(sums)], LAST, False, 1 / size, 1)
        for r in range(len(sums)):
            for k in range(size):
                out[first + r, k] = signals[r, k]


@subroutine
def _gradient_by_spectra(
    other: ndarray, other_sketch: Sketch, sketch: Sketch, cotangent: ndarray, out: ndarray
) -> None:
    """One input's gradient: the cotangent's correlation with the other input's sketch."""
    (samples, size), pixels, (buckets, signs) = cotangent.shape, other.shape[1], sketch
    rows, d_rows = other.reshape(samples * pixels, -1), out.reshape(samples * pixels, -1)
    chunk = _chunk_rows(size)
    group, signals = max(chunk // pixels, 1), np.empty((chunk, size))
    cotangents = np.empty((group, size // 2 + 1), np.complex128)
    spectra = np.empty((chunk, size // 2 + 1), np.complex128)
    for first in range(0, samples, group):
        last = min(first + group, samples)
        for r in range(last - first):
            for k in range(size):
                signals[r, k] = cotangent[first + r, k]
        r2c(signals[: last - first], cotangents[: last - first], LAST, True, 1 / size, 1)
        for start in range(first * pixels, last * pixels, chunk):
            count = min(chunk, last * pixels - start)
            _transform(rows[start : start + count], other_sketch, signals, spectra)
            for r in range(count):
                d_spectrum = cotangents[(start + r) // pixels - first]
                for k in range(len(d_spectrum)):
                    spectra[r, k] = d_spectrum[k] * spectra[r, k].conjugate()
            c2r(spectra[:count], signals[:count], LAST, False, 1.0, 1)
            for r in range(count):
                for i in range(len(buckets)):
                    d_rows[start + r, i] = signs[i] * signals[r, buckets[i]]


@subroutine
def _signed_columns(x: ndarray, signs: ndarray, start: int, out: ndarray) -> None:
    """Fill `out` with columns of x from `start` on, each times its sign."""
    for p in range(len(x)):
        for i in range(out.shape[1]):
            column = np.uintp(start + i)
            out[p, i] = x[p, column] * signs[column]


@subroutine
def _head(buffer: ndarray, rows: int, columns: int) -> ndarray:
    return buffer[: rows * columns].reshape(rows, columns)


@subroutine
def _value_by_products(x1: ndarray, x2: ndarray, one: Sketch, two: Sketch, out: ndarray) -> None:
    (_, pixels, d1), d2, size = x1.shape, x2.shape[2], out.shape[1]
    band = min(d1, max(BAND // d2, 1))
    (h1, s1), h2 = (one[0], one[1].astype(x1.dtype)), two[0].astype(np.uintp)
    s2 = two[1].astype(x1.dtype)
    lefts, pairs = np.empty(pixels * band, x1.dtype), np.empty(band * d2, x1.dtype)
    unwrapped = np.zeros(2 * size)
    for b in range(len(out)):
        for start in range(0, d1, band):
            count = min(band, d1 - start)
            left, products = _head(lefts, pixels, count), _head(pairs, count, d2)
            _signed_columns(x1[b], s1, start, left)
            np.dot(left.T, x2[b], products)
            for i in range(count):
                shift = np.uintp(h1[start + i])
                for j in range(d2):
                    unwrapped[shift + h2[j]] += products[i, j] * s2[j]
        for k in range(size):
            out[b, k] = unwrapped[k] + unwrapped[size + k]
            unwrapped[k] = unwrapped[size + k] = 0.0


@subroutine
def _gradient_by_products(
    other: ndarray, other_sketch: Sketch, sketch: Sketch, cotangent: ndarray, out: ndarray
) -> None:
    """One input's gradient: the other input times the cotangent of each pair of features."""
    (_, pixels, d1), d2, size = out.shape, other.shape[2], cotangent.shape[1]
    band = min(d1, max(BAND // d2, 1))
    (h1, s1), h2 = sketch, other_sketch[0].astype(np.uintp)
    s2 = other_sketch[1].astype(out.dtype)
    lefts, pairs = np.empty(pixels * band, out.dtype), np.empty(band * d2, out.dtype)
    unwrapped = np.empty(2 * size, out.dtype)
    for b in range(len(out)):
        for k in range(size):
            unwrapped[k] = unwrapped[size + k] = cotangent[b, k]
        for start in range(0, d1, band):
            count = min(band, d1 - start)
            left, cotangents = _head(lefts, pixels, count), _head(pairs, count, d2)
            for i in range(count):
                shift = np.uintp(h1[start + i])
                for j in range(d2):
                    cotangents[i, j] = unwrapped[shift + h2[j]] * s2[j]
            np.dot(other[b], cotangents.T, left)
            for p in range(pixels):
                for i in range(count):
                    column = np.uintp(start + i)
                    out[b, p, column] = left[p, i] * s1[column]


@kernel
def value(
    x1: ndarray, x2: ndarray, h1: ndarray, s1: ndarray, h2: ndarray, s2: ndarray, size: int
) -> tuple[ndarray]:
    _check_buckets(h1, size)
    _check_buckets(h2, size)
    out = np.zeros((len(x1), size), x1.dtype)
    if x1.size and x2.size:
        if _spectra_are_faster(x1.shape[1], len(h1) * len(h2), size):
            _value_by_spectra(x1, x2, (h1, s1), (h2, s2), out)
        else:
            _value_by_products(x1, x2, (h1, s1), (h2, s2), out)
    return (out,)


@subroutine
def _one_gradient(
    other: ndarray, other_sketch: Sketch, sketch: Sketch, cotangent: ndarray, wanted: bool
) -> ndarray:
    (samples, pixels, d2), d1 = other.shape, len(sketch[0])
    _check_buckets(sketch[0], cotangent.shape[1])
    _check_buckets(other_sketch[0], cotangent.shape[1])
    out = np.zeros((samples, pixels, d1) if wanted else (0, 0, 0), other.dtype)
    if out.size and other.size:
        if _spectra_are_faster(pixels, d1 * d2, cotangent.shape[1]):
            _gradient_by_spectra(other, other_sketch, sketch, cotangent, out)
        else:
            _gradient_by_products(other, other_sketch, sketch, cotangent, out)
    return out


@kernel
def gradient(
    x1: ndarray,
    x2: ndarray,
    h1: ndarray,
    s1: ndarray,
    h2: ndarray,
    s2: ndarray,
    cotangent: ndarray,
    want_x1: bool,
    want_x2: bool,
) -> tuple[ndarray, ndarray]:
    return (
        _one_gradient(x2, (h2, s2), (h1, s1), cotangent, want_x1),
        _one_gradient(x1, (h1, s1), (h2, s2), cotangent, want_x2),
    )

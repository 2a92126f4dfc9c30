"""Unnormalised Fourier transforms on a device: by the vendor's library, or else by our kernels.

Rows have the shape (rows, length, parts), with one part if real and two if complex.
"""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bayesops._gpu.device import GROUP, Array, Transform
from bayesops._gpu.runtime import Runtime, ceil_div, groups_for

_SOURCE = Path(__file__).with_suffix(".cu")
_LARGEST_RADIX = 8
_LARGEST_PRIME = 61  # beyond it, Bluestein's three padded transforms cost less


class Scaling(NamedTuple):
    """Factors for the bins of a real signal of length `signal`, or for anything if that is 0."""

    signal: int = 0
    scale: float = 1.0
    edge_scale: float = 1.0  # for the bins that are their own mirror image


UNSCALED = Scaling()


def transform_rows(gpu: Runtime, kind: Transform, length: int, source: Array) -> Array:
    """Transform each row, which may overwrite `source`.

    Bins without a mirror image must be real.
    """
    rows = source.shape[0]
    row = {"real_forward": (length // 2 + 1, 2), "real_inverse": (length, 1)}.get(kind, (length, 2))
    if not rows:
        return gpu.empty((rows, *row), source.dtype)
    if gpu.device.fft_library and length > 1:
        out = gpu.empty((rows, *row), source.dtype)
        gpu.device.fft_library.transform(
            kind, length, source, out, lambda nbytes: gpu.empty((nbytes,), np.uint8)
        )
        gpu.totals["launches"] += 1
        return out
    sign = 1.0 if kind.endswith("inverse") else -1.0
    method = _stockham if math.prod(_radices(length)) == length else _bluestein
    return _recast(gpu, method(gpu, _recast(gpu, source, length, 2), sign), *row)


def transform_axis(
    gpu: Runtime,
    kind: Transform,
    length: int,
    parts: list[Array],
    axis: int,
    scaling: Scaling = UNSCALED,
) -> list[Array]:
    """Transform [x] or [re, im] along an axis. `scaling` applies to the complex side."""
    shape, dtype = parts[0].shape, parts[0].dtype
    before, after = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
    on_input = kind == "real_inverse"
    rows = gpu.empty((before * after, shape[axis], len(parts)), dtype)
    _transpose(gpu, parts, rows, after, scaling if on_input else UNSCALED, to_rows=True)
    rows = transform_rows(gpu, kind, length, rows)
    shape = (*shape[:axis], rows.shape[1], *shape[axis + 1 :])
    outputs = [gpu.empty(shape, dtype) for _ in range(rows.shape[2])]
    _transpose(gpu, outputs, rows, after, UNSCALED if on_input else scaling, to_rows=False)
    return outputs


def _transpose(
    gpu: Runtime, parts: list[Array], rows: Array, after: int, scaling: Scaling, *, to_rows: bool
) -> None:
    """Move an axis of the parts into rows, or back. `after` counts the entries of later axes."""
    if rows.size:
        before, n = rows.shape[0] // after, rows.shape[1]
        width = min(16, 1 << (after - 1).bit_length())
        groups = ceil_div(before * n, GROUP // width) * ceil_div(after, width)
        re, im = parts if len(parts) == 2 else (parts[0], None)
        gpu.kernels(_SOURCE, rows.dtype).transpose(
            groups, re, im, rows, to_rows, before, n, after, width, *scaling
        )


def _recast(gpu: Runtime, source: Array, length: int, parts: int) -> Array:
    """The rows with another length or number of parts, such as real rows as complex ones."""
    rows, *row = source.shape
    if row == [length, parts]:
        return source
    out = gpu.empty((rows, length, parts), source.dtype)
    kernels = gpu.kernels(_SOURCE, source.dtype)
    kernels.recast(groups_for(rows * length), source, *row, out, length, parts, rows)
    return out


def _radices(length: int) -> list[int]:
    """Factors of the length, as far as it has no large prime."""
    radices = []
    for radix in (*range(_LARGEST_RADIX, 1, -1), *range(_LARGEST_RADIX + 1, _LARGEST_PRIME + 1)):
        while length % radix == 0:
            radices.append(radix)
            length //= radix
    return radices


def _roots(gpu: Runtime, count: int, real: np.dtype) -> Array:
    roots = gpu.empty((count, 2), real)
    gpu.kernels(_SOURCE, real).fill_roots(groups_for(count), roots, count)
    return roots


def _stockham(gpu: Runtime, source: Array, sign: float) -> Array:
    """One pass for each factor of the length, back and forth between two arrays."""
    rows, length, _ = source.shape
    kernels, roots = gpu.kernels(_SOURCE, source.dtype), _roots(gpu, length, source.dtype)
    out, done = gpu.empty(source.shape, source.dtype), 1
    for radix in _radices(length):
        groups = groups_for(rows * length)
        kernels.butterfly(groups, source, out, roots, rows, length, done, radix, sign)
        source, out, done = out, source, done * radix
    return source


def _bluestein(gpu: Runtime, source: Array, sign: float) -> Array:
    """A transform of any length is a convolution with a chirp, padded to a power of two."""
    rows, length, _ = source.shape
    kernels, padded = gpu.kernels(_SOURCE, source.dtype), 1 << (2 * length - 2).bit_length()
    chirp = (_roots(gpu, 2 * length, source.dtype), length, sign)
    work = gpu.empty((rows + 1, padded, 2), source.dtype)
    groups = groups_for(work.size // 2)
    kernels.chirp(groups, source, rows, length, work, rows + 1, padded, *chirp, 1.0)
    work = _stockham(gpu, work, -1.0)
    kernels.apply_filter(groups, work, rows, padded)
    work = _stockham(gpu, work, 1.0)
    groups = groups_for(rows * length)
    kernels.chirp(groups, work, rows, padded, source, rows, length, *chirp, 1 / padded)
    return source

"""Sums and matrix products on a device."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from bayesops._gpu.device import FULL_CARD, GROUP, Array, Product
from bayesops._gpu.runtime import Kernels, Runtime, ceil_div, groups_for

_SOURCE = Path(__file__).with_suffix(".cu")
_TILE = 32
_LONG_SUM = 4096  # from this depth on, an output of one tile is summed in parts


def _kernels(gpu: Runtime, real: np.dtype) -> Kernels:
    return gpu.kernels(_SOURCE, real, TILE=_TILE)


def parts_to_fill_card(groups: int, length: int, least: int) -> int:
    """Into how many parts, of `least` or more, to cut a long sum that has too few groups."""
    return max(1, min(ceil_div(FULL_CARD, max(groups, 1)), length // least))


def steps_of(shape: Sequence[int]) -> list[int]:
    """The elements between neighbours along each axis; 0 for an axis that can be stretched."""
    return [math.prod(shape[axis + 1 :]) if n > 1 else 0 for axis, n in enumerate(shape)]


def axis_table(gpu: Runtime, *columns: Sequence[int]) -> tuple[Array, int]:
    """A row of numbers for each axis, the last axis first, and how many rows there are."""
    rows = tuple(zip(*columns, strict=True))[::-1]
    return gpu.table(rows), len(rows)


def clear(gpu: Runtime, array: Array) -> Array:
    _kernels(gpu, array.dtype).fill_zeros(groups_for(array.size), array, array.size)
    return array


def zeros(gpu: Runtime, shape: Sequence[int], dtype: DTypeLike) -> Array:
    return clear(gpu, gpu.empty(shape, dtype))


def _real_or_double(array: Array, real: np.dtype) -> tuple[Array | None, Array | None]:
    """The two pointers that a kernel takes for an array: one to `real`, and one to float64."""
    return (array, None) if array.dtype == real else (None, array)


def copy(gpu: Runtime, source: Array, dtype: np.dtype) -> Array:
    """A copy of the same precision, or a narrower one."""
    out = gpu.empty(source.shape, dtype)
    _kernels(gpu, dtype).copy(groups_for(out.size), *_real_or_double(source, dtype), out, out.size)
    return out


def total(gpu: Runtime, source: Array, dtype: np.dtype) -> Array:
    return sum_rows(gpu, source.reshape(1, source.size, 1), gpu.empty((), dtype))


def sum_axis(gpu: Runtime, x: Array, axis: int) -> Array:
    """The axis is kept, with length 1."""
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    folded = x.reshape(math.prod(before), x.shape[axis], math.prod(after))
    return sum_rows(gpu, folded, gpu.empty((*before, 1, *after), x.dtype))


def sum_rows(gpu: Runtime, source: Array, out: Array, accumulate: bool = False) -> Array:
    """Sum an (outer, rows, columns) array over its rows, into `out` or on top of it."""
    outer, rows, columns = source.shape
    real = min(source.dtype, out.dtype)
    width = min(32, 1 << (columns - 1).bit_length())
    groups = outer * ceil_div(columns, width)
    parts = parts_to_fill_card(groups, rows, least=8 * GROUP // width)

    def launch(source: Array, out: Array, parts: int, accumulate: bool) -> None:
        _kernels(gpu, real).sum_rows(
            *(groups * parts, *_real_or_double(source, real), *_real_or_double(out, real)),
            *(source.shape[1], columns, parts, width, accumulate),
        )

    if parts > 1:
        partial = gpu.empty((outer, parts, columns), np.float64)
        launch(source, partial, parts, False)
        source = partial
    launch(source, out, 1, accumulate)
    return out


def multiply(gpu: Runtime, product: Product) -> None:
    """A batch of matrix products: by the vendor's library, or else by a tiled kernel."""
    if not product.rows * product.columns * product.batch:
        return
    # The library may give a tiny output to a few groups, however long its sums are.
    is_long_sum = max(product.rows, product.columns) <= _TILE and product.depth >= _LONG_SUM
    if gpu.device.matmul_library and product.depth and not is_long_sum:
        gpu.device.matmul_library.multiply(product, gpu.memory.workspace())
        gpu.totals["launches"] += 1
    else:
        multiply_by_tiles(gpu, product)


def multiply_by_tiles(gpu: Runtime, product: Product) -> None:
    left, right, out, rows, columns, depth, batch, accumulate = product
    kernels = _kernels(gpu, out.array.dtype)
    groups = batch * ceil_div(rows, _TILE) * ceil_div(columns, _TILE)
    parts = parts_to_fill_card(groups, depth, least=4 * _TILE)
    partial = gpu.empty((batch, parts, rows, columns), np.float64) if parts > 1 else None
    target = (out.array, out.row_step, out.batch_step, out.start, rows, columns)
    kernels.multiply(groups * parts, *left, *right, *target, depth, accumulate, partial, parts)
    if partial is not None:
        size = batch * rows * columns
        kernels.add_parts(groups_for(size), partial, parts, *target, batch, accumulate)

"""The grid ops in plain PyTensor."""

import math

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from bayesops.ops.framework.layout import fold, lengths, ramp, unfold
from bayesops.ops.grid.cpu import cubic_far, cubic_near


def affine_grid(theta: TensorVariable, size: TensorVariable, align_corners: bool) -> TensorVariable:
    dims = size.ndim - 3
    columns = pt.expand_dims(theta, tuple(range(1, dims + 1)))
    grid = columns[..., dims]
    for axis, n in enumerate(reversed(lengths(size)[2:-1])):
        positions = (2 * ramp(n, "float64") + 1 - n) / pt.maximum(n - int(align_corners), 1)
        grid += columns[..., axis] * pt.shape_padright(positions.astype(theta.dtype), axis + 1)
    return grid


def grid_sample(
    x: TensorVariable, grid: TensorVariable, mode: str, padding: str, align_corners: bool
) -> TensorVariable:
    (samples, channels, *sizes), dims = lengths(x), x.ndim - 2
    points = fold(grid, 1, dims, 1)
    # Each array below is (N, points, taps along z, y and x).
    offset, weight, inside, undefined = 0, 1, np.True_, np.False_
    for axis, size in enumerate(sizes):
        position, is_nan = _pixel(points[..., dims - 1 - axis], size, padding, align_corners)
        indices, weights = _taps(position, mode)
        padded = _padded(indices, size, padding, align_corners)
        others = tuple(2 + other for other in range(dims) if other != axis)
        offset = offset * size + pt.expand_dims(padded, others)
        weight = weight * pt.expand_dims(weights.astype(x.dtype), others)
        inside = inside & pt.expand_dims((padded >= 0) & (padded < size), others)
        undefined = undefined | is_nan

    # Taps outside read one extra pixel of zeros; a weight of zero would let NaN through.
    pixels = fold(x, 1, 1, dims).transpose(0, 2, 1)
    pixels = pt.concatenate([pixels, pt.zeros((samples, 1, channels), x.dtype)], axis=1)
    sample = pt.shape_padright(ramp(samples, "int64"), dims + 1)
    values = pixels[sample, pt.switch(inside, offset, math.prod(sizes))]
    out = (values * pt.shape_padright(weight)).sum(axis=tuple(range(2, 2 + dims)))
    out = pt.switch(pt.shape_padright(undefined), np.asarray(np.nan, x.dtype), out)
    return pt.moveaxis(unfold(out, grid, 1, dims, 1), -1, 1)


def _pixel(
    coordinate: TensorVariable, size: TensorVariable, padding: str, align_corners: bool
) -> tuple[TensorVariable, TensorVariable]:
    """A finite position in pixels, and where none is defined."""
    span = pt.cast(pt.maximum(size - int(align_corners), 0), "float64")
    low = 0.0 if align_corners else -0.5
    # An axis of no extent has one position, whatever the coordinate.
    flat = pt.eq(span, 0) & ~pt.isnan(coordinate)
    distance = (pt.switch(flat, -1, coordinate.astype("float64")) + 1) * (span / 2)
    undefined = pt.isnan(distance)
    if padding == "reflection":
        undefined |= pt.isinf(distance)
        phase = pt.abs(pt.switch(undefined, 0, distance)) % pt.maximum(2 * span, 1)
        return pt.switch(phase > span, 2 * span - phase, phase) + low, undefined
    return pt.clip(pt.switch(undefined, 0, distance) + low, -3, span + 3), undefined


def _taps(position: TensorVariable, mode: str) -> tuple[TensorVariable, TensorVariable]:
    if mode == "nearest":
        nearest = pt.round(position, "half_to_even").astype("int64")[..., None]
        return nearest, pt.ones_like(nearest)
    floor = pt.floor(position)
    t, index = position - floor, floor.astype("int64")[..., None]
    if mode == "bilinear":
        return index + np.arange(2), pt.stack([1 - t, t], axis=-1)
    weights = [cubic_far(1 + t), cubic_near(t), cubic_near(1 - t), cubic_far(2 - t)]
    return index + np.arange(-1, 3), pt.stack(weights, axis=-1)


def _padded(
    index: TensorVariable, size: TensorVariable, padding: str, align_corners: bool
) -> TensorVariable:
    if padding == "border":
        return pt.clip(index, 0, size - 1)
    if padding == "reflection":
        period = pt.maximum(2 * (size - int(align_corners)), 1)
        phase = index % period
        return pt.switch(phase < size, phase, period - phase - int(not align_corners))
    return index

"""The launches of the transforms and of the filters."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from bayesops._gpu import linalg
from bayesops._gpu.device import Array
from bayesops._gpu.fft import Scaling, transform_axis
from bayesops._gpu.runtime import Runtime, groups_for, groups_for_sum
from bayesops.ops.framework.base import FusedOp

_SOURCE = Path(__file__).with_name("kernel.cu")
EXAMPLE_LENGTHS = {"n": 12, "bins": 7}


class _ComplexTransform(Protocol):
    inverse: bool
    exponent: float


class _RealTransform(Protocol):
    doubled: bool
    exponent: float


class _Filter(Protocol):
    axes: tuple[int, ...]


class _FilterGradient(_Filter, Protocol):
    wanted: tuple[bool, ...]


def complex_fft(op: _ComplexTransform, gpu: Runtime, re: Array, im: Array) -> list[Array]:
    if not re.size:
        return [re, im]
    n = re.shape[1]
    scaling = Scaling(scale=n**-op.exponent)
    return transform_axis(gpu, "inverse" if op.inverse else "forward", n, [re, im], 1, scaling)


def real_fft(op: _RealTransform, gpu: Runtime, x: Array) -> list[Array]:
    before, n, after = x.shape
    if not x.size:
        return [linalg.zeros(gpu, (before, n // 2 + 1, after), x.dtype)] * 2
    scale = n**-op.exponent
    scaling = Scaling(n, scale * (2 if op.doubled else 1), scale)
    return transform_axis(gpu, "real_forward", n, [x], 1, scaling)


def inverse_real_fft(
    op: _RealTransform, gpu: Runtime, re: Array, im: Array, length: Array
) -> list[Array]:
    (before, bins, after), n = re.shape, length.shape[0]
    if bins != n // 2 + 1:
        raise ValueError(f"A real signal of length {n} needs {n // 2 + 1} bins, not {bins}.")
    if not n * re.size:
        return [gpu.empty((before, n, after), re.dtype)]
    scale = n**-op.exponent
    scaling = Scaling(n, scale * (1 if op.doubled else 0.5), scale)
    return transform_axis(gpu, "real_inverse", n, [re, im], 1, scaling)


def resize_axis(gpu: Runtime, x: Array, axis: int, length: int) -> Array:
    before, after = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
    out = gpu.empty((*x.shape[:axis], length, *x.shape[axis + 1 :]), x.dtype)
    gpu.kernels(_SOURCE, x.dtype).resize(
        groups_for(out.size), x, out, before, x.shape[axis] * after, length * after
    )
    return out


def resize(op: FusedOp, gpu: Runtime, x: Array, length: Array) -> list[Array]:
    return [resize_axis(gpu, x, 1, length.shape[0])]


def rfftn(gpu: Runtime, x: Array, axes: Sequence[int]) -> list[Array]:
    parts = transform_axis(gpu, "real_forward", x.shape[axes[-1]], [x], axes[-1])
    for axis in axes[:-1]:
        parts = transform_axis(gpu, "forward", x.shape[axis], parts, axis)
    return parts


def irfftn(gpu: Runtime, parts: list[Array], shape: Sequence[int], axes: Sequence[int]) -> Array:
    for axis in axes[:-1]:
        parts = transform_axis(gpu, "inverse", shape[axis], parts, axis)
    n, scale = shape[axes[-1]], 1 / math.prod(shape[axis] for axis in axes)
    return transform_axis(gpu, "real_inverse", n, parts, axes[-1], Scaling(n, scale, scale))[0]


def multiply_spectra(
    gpu: Runtime, left: list[Array], right: list[Array], conjugate: bool
) -> list[Array]:
    shapes = (left[0].shape, right[0].shape)
    shape = np.broadcast_shapes(*shapes)
    out = [gpu.empty(shape, part.dtype) for part in left]
    gpu.kernels(_SOURCE, out[0].dtype).multiply_spectra(
        *(groups_for(out[0].size), *left, *right, *out, out[0].size),
        *(*linalg.axis_table(gpu, shape, *map(linalg.steps_of, shapes)), conjugate),
    )
    return out


def convolve(op: _Filter, gpu: Runtime, x: Array, y: Array) -> list[Array]:
    if not x.size * y.size:
        return [gpu.empty(np.broadcast_shapes(x.shape, y.shape), x.dtype)]
    product = multiply_spectra(gpu, rfftn(gpu, x, op.axes), rfftn(gpu, y, op.axes), False)
    return [irfftn(gpu, product, x.shape, op.axes)]


def convolve_gradient(
    op: _FilterGradient, gpu: Runtime, x: Array, y: Array, cotangent: Array
) -> list[Array]:
    if not cotangent.size:
        return [linalg.zeros(gpu, p.shape, p.dtype) for p in gpu.partials(op.wanted, x, y)]
    axes, partials = op.axes, []
    cotangent_spectrum = rfftn(gpu, cotangent, axes)
    for wanted, value, other in zip(op.wanted, (x, y), (y, x), strict=True):
        if not wanted:
            partials += gpu.partials([False], value)
            continue
        product = multiply_spectra(gpu, cotangent_spectrum, rfftn(gpu, other, axes), True)
        for axis, length in enumerate(value.shape):
            if length < product[0].shape[axis] and axis not in axes:
                product = [linalg.sum_axis(gpu, part, axis) for part in product]
        partials.append(irfftn(gpu, product, value.shape, axes))
    return partials


def _smoothed(
    gpu: Runtime, axes: Sequence[int], signal: Array, scalars: Sequence[Array], x: Array | None
) -> list[Array]:
    """The smoothed signal. If it is the cotangent for `x`, the partials of the scalars follow."""
    re, im = rfftn(gpu, signal, axes)
    lengths = [n * (axis in axes) for axis, n in enumerate(signal.shape)]
    halved = [axis == axes[-1] for axis in range(len(lengths))]
    groups = groups_for_sum(re.size)
    sums = [gpu.empty((groups,), np.float64) for _ in scalars]
    gpu.kernels(_SOURCE, re.dtype).smooth_spectrum(
        *(groups, re, im, re.size, *linalg.axis_table(gpu, re.shape, lengths, halved), *scalars),
        *(rfftn(gpu, x, axes) if x else (None, None)),
        *(1 / math.prod(signal.shape[axis] for axis in axes), *sums),
    )
    partials = [linalg.total(gpu, terms, re.dtype) for terms in sums] if x else []
    return [irfftn(gpu, [re, im], signal.shape, axes), *partials]


def smooth(op: _Filter, gpu: Runtime, x: Array, *scalars: Array) -> list[Array]:
    return _smoothed(gpu, op.axes, x, scalars, None) if x.size else [x]


def smooth_gradient(
    op: _FilterGradient, gpu: Runtime, x: Array, sigma: Array, power: Array, cotangent: Array
) -> list[Array]:
    needs_x = x if any(op.wanted[1:]) else None
    found = _smoothed(gpu, op.axes, cotangent, (sigma, power), needs_x) if x.size else [x]
    by_scalars = found[1:] or [linalg.zeros(gpu, (), x.dtype)] * 2
    return [*(found[:1] if op.wanted[0] else gpu.partials([False], x)), *by_scalars]

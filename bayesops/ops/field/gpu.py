"""The launches of a field on a torus."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from bayesops._gpu.device import Array
from bayesops._gpu.fft import transform_axis
from bayesops._gpu.runtime import Runtime, groups_for
from bayesops.ops.fourier.gpu import resize_axis
from bayesops.ops.framework.pullback import GradientOp

_SOURCE = Path(__file__).with_name("kernel.cu")


class _Torus(Protocol):
    torus: tuple[int, ...]


class _GridOnTorus(_Torus, Protocol):
    grid: tuple[int, ...]


def _mirrored(gpu: Runtime, half: Array, torus: Sequence[int], factor: Array | None) -> Array:
    out = gpu.empty(torus, half.dtype)
    gpu.kernels(_SOURCE, out.dtype).mirror(groups_for(out.size), half, factor, out, *torus)
    return out


def _hartley(gpu: Runtime, x: Array, torus: Sequence[int], kept: Sequence[int]) -> Array:
    """Pad x to the torus, transform it, and keep a corner: all one axis at a time."""
    for axis in (axis for axis in (2, 1, 0) if torus[axis] > 1):
        length, after = torus[axis], x.shape[axis + 1 :]
        padded = x if x.shape[axis] == length else resize_axis(gpu, x, axis, length)
        re, im = transform_axis(gpu, "real_forward", length, [padded], axis)
        x = gpu.empty((*x.shape[:axis], kept[axis], *after), x.dtype)
        gpu.kernels(_SOURCE, x.dtype).hartley_from_fourier(
            groups_for(x.size), re, im, x, x.size, length, kept[axis], math.prod(after)
        )
    return x


def eigenvalues(op: _Torus, gpu: Runtime, covariance: Array) -> list[Array]:
    return [_hartley(gpu, _mirrored(gpu, covariance, op.torus, None), op.torus, covariance.shape)]


def synthesise(op: _GridOnTorus, gpu: Runtime, amplitudes: Array, noise: Array) -> list[Array]:
    return [_hartley(gpu, _mirrored(gpu, amplitudes, op.torus, noise), op.torus, op.grid)]


def synthesis_gradient(
    op: GradientOp, gpu: Runtime, amplitudes: Array, noise: Array, cotangent: Array
) -> list[Array]:
    torus = noise.shape
    transformed = _hartley(gpu, cotangent, torus, torus)
    by_amplitudes, by_noise = gpu.partials([op.wanted[0], False], amplitudes, noise)
    gpu.kernels(_SOURCE, noise.dtype).add_mirror_images(
        groups_for(by_amplitudes.size), transformed, noise, by_amplitudes, *torus
    )
    if op.wanted[1]:
        by_noise = _mirrored(gpu, amplitudes, torus, transformed)
    return [by_amplitudes, by_noise]

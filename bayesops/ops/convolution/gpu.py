"""The launches of linear convolution. As on the CPU, all three results are correlations."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import numpy as np
from rocket_fft import good_size

from bayesops._gpu import linalg
from bayesops._gpu.device import Array
from bayesops._gpu.runtime import Runtime, groups_for
from bayesops.ops.convolution.cpu import MODES, is_direct, output_start, slides_x
from bayesops.ops.fourier.gpu import irfftn, multiply_spectra, rfftn

_SOURCE = Path(__file__).with_name("kernel.cu")
_LEAST_TAPS = 64  # for one thread to sum, so that the partial sums stay few beside the products


class _Options(Protocol):
    mode: str

    def output_shapes(self, shapes: Sequence[Sequence[int]]) -> list[tuple[int, ...]]: ...


class _GradientOptions(_Options, Protocol):
    wanted: tuple[bool, ...]


def _box(
    gpu: Runtime, source: Array, box: Sequence[int], shift: Sequence[int], sign: int = 1
) -> Array:
    """out[i] = source[sign * i + shift] over the last three axes, or 0 outside the source."""
    out = gpu.empty((*source.shape[:3], *box), source.dtype)
    gpu.kernels(_SOURCE, out.dtype).copy_box(
        groups_for(out.size), source, out, out.size, *source.shape[3:], *box, *shift, sign
    )
    return out


def _directly(
    gpu: Runtime, signals: Array, taps: Array, shift: Sequence[int], box: Sequence[int]
) -> Array:
    batch = np.broadcast_shapes(signals.shape[:3], taps.shape[:3])
    out = gpu.empty((*batch, *box), signals.dtype)
    parts = linalg.parts_to_fill_card(groups_for(out.size), math.prod(taps.shape[3:]), _LEAST_TAPS)
    sums = gpu.empty((1, parts, out.size), np.float64)
    gpu.kernels(_SOURCE, out.dtype).correlate(
        *(groups_for(sums.size), signals, taps, sums, out.size, parts),
        *(*signals.shape[1:], *taps.shape[1:], *box, *shift),
    )
    return linalg.sum_rows(gpu, sums, out)


def _by_fft(
    gpu: Runtime, signals: Array, taps: Array, shift: Sequence[int], box: Sequence[int]
) -> Array:
    frame = [good_size(t + j - 1, True) for t, j in zip(box, taps.shape[3:], strict=True)]
    axes, origin = [3 + axis for axis, length in enumerate(frame) if length > 1], (0, 0, 0)
    of_signals = rfftn(gpu, _box(gpu, signals, frame, shift), axes)
    of_taps = rfftn(gpu, _box(gpu, taps, frame, origin), axes)
    product = multiply_spectra(gpu, of_signals, of_taps, conjugate=True)
    out = _box(gpu, irfftn(gpu, product, (*product[0].shape[:3], *frame), axes), box, origin)
    gpu.kernels(_SOURCE, out.dtype).sum_again(
        *(groups_for(out.size), signals, taps, out, _energies(gpu, signals), _energies(gpu, taps)),
        *(out.size, *signals.shape[1:], *taps.shape[1:], *box, *shift),
    )
    return out


def _energies(gpu: Runtime, batch: Array) -> Array:
    """Each member's sum of squares."""
    squares = gpu.empty((math.prod(batch.shape[:3]), math.prod(batch.shape[3:])), batch.dtype)
    gpu.kernels(_SOURCE, batch.dtype).square(groups_for(batch.size), batch, squares, batch.size)
    return linalg.sum_axis(gpu, squares, 1)


class _Plan:
    """What the value and the gradient share. x and y become (S, P or 1, Q or 1, ...)."""

    def __init__(self, mode: str, x: Array, y: Array) -> None:
        n, k = x.shape[2:], y.shape[2:]
        self.x, self.y = x.reshape(*x.shape[:2], 1, *n), y.reshape(y.shape[0], 1, *y.shape[1:])
        self.start = [output_start(MODES[mode], *pair) for pair in zip(n, k, strict=True)]
        self.slides_x = slides_x(MODES[mode], math.prod(n), math.prod(k))
        self.correlate = _directly if is_direct(math.prod(n), math.prod(k)) else _by_fft


def value(op: _Options, gpu: Runtime, x: Array, y: Array) -> list[Array]:
    (shape,) = op.output_shapes([x.shape, y.shape])
    if not x.size * y.size:
        return [linalg.zeros(gpu, shape, x.dtype)]
    plan = _Plan(op.mode, x, y)
    signals, filters = (plan.y, plan.x) if plan.slides_x else (plan.x, plan.y)
    last = [length - 1 for length in filters.shape[3:]]
    taps = _box(gpu, filters, filters.shape[3:], last, sign=-1)
    shift = [start - end for start, end in zip(plan.start, last, strict=True)]
    return [plan.correlate(gpu, signals, taps, shift, shape[3:])]


def gradient(
    op: _GradientOptions, gpu: Runtime, x: Array, y: Array, cotangent: Array
) -> list[Array]:
    if not x.size * y.size:
        return [linalg.zeros(gpu, p.shape, p.dtype) for p in gpu.partials(op.wanted, x, y)]
    plan = _Plan(op.mode, x, y)
    shift = [-start for start in plan.start]

    def partial(wanted: bool, given: Array, other: Array, axis_of_other: int) -> Array:
        if not wanted:
            return gpu.partials([False], given)[0]
        terms = plan.correlate(gpu, cotangent, other, shift, given.shape[2:])
        if terms.shape[axis_of_other] > 1:
            terms = linalg.sum_axis(gpu, terms, axis_of_other)
        return terms.reshape(*given.shape)

    return [partial(op.wanted[0], x, plan.y, 2), partial(op.wanted[1], y, plan.x, 1)]

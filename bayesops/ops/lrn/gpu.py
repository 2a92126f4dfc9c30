"""The launches of local response normalisation."""

from pathlib import Path
from typing import Protocol

import numpy as np

from bayesops._gpu import linalg
from bayesops._gpu.device import Array
from bayesops._gpu.runtime import Runtime, groups_for, groups_for_sum

_SOURCE = Path(__file__).with_name("kernel.cu")


class _Options(Protocol):
    size: int


class _GradientOptions(_Options, Protocol):
    wanted: tuple[bool, ...]


def value(op: _Options, gpu: Runtime, x: Array, *others: Array) -> list[Array]:
    out, sizes = gpu.empty(x.shape, x.dtype), (x.size, *x.shape[1:], op.size)
    gpu.kernels(_SOURCE, x.dtype).normalise(groups_for(x.size), x, *others, out, *sizes)
    return [out]


def gradient(op: _GradientOptions, gpu: Runtime, x: Array, *others: Array) -> list[Array]:
    kernels, sizes = gpu.kernels(_SOURCE, x.dtype), (x.size, *x.shape[1:], op.size)
    [by_x], groups = gpu.partials(op.wanted[:1], x), groups_for_sum(x.size)
    by_base = gpu.empty(by_x.shape, x.dtype)
    sums = [gpu.empty((groups,), np.float64) for _ in range(3)]
    kernels.pull_back(groups, x, *others, by_x, by_base, *sums, *sizes)
    kernels.add_neighbours(groups_for(by_x.size), x, others[0], by_base, by_x, *sizes)
    return [by_x, *(linalg.total(gpu, terms, x.dtype) for terms in sums)]

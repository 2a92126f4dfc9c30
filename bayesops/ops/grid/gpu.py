"""The launches of the grid ops. An image is treated as a volume of one plane."""

import math
from pathlib import Path
from typing import Protocol

import numpy as np

from bayesops._gpu import linalg
from bayesops._gpu.device import Array, Matrices, Product
from bayesops._gpu.runtime import Runtime, groups_for
from bayesops.ops.framework.on_device import Launches
from bayesops.ops.grid.cpu import PADDINGS, TAPS

_SOURCE = Path(__file__).with_name("kernel.cu")
_EXAMPLE_LENGTHS = {"N": 2, "C": 2, "D_out": 2, "H_out": 3, "W_out": 4}


class _GridOptions(Protocol):
    dims: int
    align_corners: bool


class _SamplingOptions(_GridOptions, Protocol):
    mode: str
    padding_mode: str
    wanted: tuple[bool, ...]  # of the gradient's op alone


def _adapt_example(op: object, arrays: list[np.ndarray], rng: np.random.Generator) -> None:
    arrays[1] = rng.uniform(-1.5, 1.5, arrays[1].shape)  # some points fall outside


def _sample(
    op: _SamplingOptions, gpu: Runtime, x: Array, grid: Array, *cotangent: Array
) -> list[Array]:
    kernels = gpu.kernels(_SOURCE, x.dtype, DIMS=op.dims, TAPS=TAPS[op.mode])
    (samples, channels), points = x.shape[:2], math.prod(grid.shape[1:-1])
    volume = (1, *x.shape[2:])[-3:]
    sizes = (samples, channels, points, *volume, PADDINGS[op.padding_mode], op.align_corners)
    groups = groups_for(samples * points)
    if not cotangent:
        out = gpu.empty((samples, channels, *grid.shape[1:-1]), x.dtype)
        kernels.sample(groups, x, grid, out, *sizes)
        return [out]
    by_x = linalg.zeros(gpu, [length * op.wanted[0] for length in x.shape], np.float64)
    [by_grid] = gpu.partials(op.wanted[1:], grid)
    kernels.pull_back(groups, x, grid, *cotangent, by_x, by_grid, *sizes)
    return [by_x if by_x.dtype == x.dtype else linalg.copy(gpu, by_x, x.dtype), by_grid]


def _affine(
    op: _GridOptions, gpu: Runtime, theta: Array, size: Array, *cotangent: Array
) -> list[Array]:
    samples, dims, image = theta.shape[0], op.dims, size.shape[2:-1]
    points = math.prod(image)
    regular = gpu.empty((points, dims + 1), theta.dtype)
    gpu.kernels(_SOURCE, theta.dtype, DIMS=dims, TAPS=TAPS["bilinear"]).regular_grid(
        groups_for(regular.size), regular, *(1, *image)[-3:], op.align_corners
    )
    out = gpu.empty(theta.shape if cotangent else (samples, *image, dims), theta.dtype)
    maps = Matrices(out if cotangent else theta, dims + 1, batch_step=dims * (dims + 1))
    grids = Matrices(cotangent[0] if cotangent else out, dims, batch_step=points * dims)
    rows = Matrices(regular, dims + 1)
    if cotangent:
        linalg.multiply(gpu, Product(grids.T, rows, maps, dims, dims + 1, points, samples))
    else:
        linalg.multiply(gpu, Product(rows, maps.T, grids, points, dims, dims + 1, samples))
    return [out]


SAMPLING = Launches(_sample, example_lengths=_EXAMPLE_LENGTHS, adapt_example=_adapt_example)
AFFINE = Launches(_affine, example_lengths=_EXAMPLE_LENGTHS)

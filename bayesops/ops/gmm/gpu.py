"""The launches of the Gaussian mixture."""

from pathlib import Path

import numpy as np

from bayesops._gpu import linalg
from bayesops._gpu.device import Array, Matrices, Product
from bayesops._gpu.runtime import Runtime, groups_for
from bayesops.ops.framework.base import FusedOp
from bayesops.ops.framework.pullback import GradientOp

_SOURCE = Path(__file__).with_name("kernel.cu")


def adapt_example(op: FusedOp, arrays: list[np.ndarray], rng: np.random.Generator) -> None:
    """Keep the Cholesky factors well conditioned."""
    chol = arrays[3]
    chol += np.eye(chol.shape[1])


def run(
    op: FusedOp, gpu: Runtime, x: Array, weights: Array, means: Array, chol: Array
) -> list[Array]:
    kernels, (points, dims), count = gpu.kernels(_SOURCE, x.dtype), x.shape, weights.size
    logp, components = gpu.empty((points,), x.dtype), gpu.empty((count, points), x.dtype)
    constants, z = gpu.empty((count, 2), x.dtype), gpu.empty((count, dims, points), x.dtype)
    kernels.normalise(groups_for(count), weights, chol, constants, count, dims)
    kernels.component_logp(
        groups_for(components.size), x, means, chol, constants, z, components, *z.shape
    )
    kernels.mixture_logp(groups_for(points), weights, constants, components, logp, count, points)
    return [logp, components]


def gradient(op: GradientOp, gpu: Runtime, *arrays: Array) -> list[Array]:
    x, weights, _, chol, cotangent, *saved = arrays
    kernels, (points, dims), count = gpu.kernels(_SOURCE, x.dtype), x.shape, weights.size
    by_x, by_weights, by_means, by_chol = partials = gpu.partials(op.wanted, *arrays[:4])
    slopes = gpu.empty((count, points, 1), x.dtype)
    kernels.weight_slopes(groups_for(points), weights, cotangent, *saved, slopes, count, points)
    if by_weights.size:
        linalg.sum_rows(gpu, slopes, by_weights)
    if not by_x.size + by_means.size + by_chol.size:
        return partials

    z, u = (gpu.empty((count, dims, points), x.dtype) for _ in range(2))
    kernels.solve(groups_for(slopes.size), *arrays[:5], slopes, z, u, *z.shape)
    kernels.sum_components(groups_for(by_x.size), u, by_x, *u.shape)
    if by_means.size:
        linalg.sum_rows(gpu, u.reshape(count * dims, points, 1), by_means)
    if by_chol.size:
        left, right = (Matrices(a, points, batch_step=dims * points) for a in (u, z))
        out = Matrices(by_chol, dims, batch_step=dims * dims)
        linalg.multiply(gpu, Product(left, right.T, out, dims, dims, points, count))
        masses = linalg.sum_rows(gpu, slopes, gpu.empty((count,), x.dtype))
        kernels.finish_chol(groups_for(by_chol.size), chol, masses, by_chol, count, dims)
    return partials

"""The launches of the radial basis functions."""

from pathlib import Path

import numpy as np

from bayesops._gpu import linalg
from bayesops._gpu.device import GROUP, Array
from bayesops._gpu.runtime import Runtime, ceil_div, groups_for
from bayesops.ops.framework.base import FusedOp
from bayesops.ops.framework.pullback import GradientOp

_SOURCE = Path(__file__).with_name("kernel.cu")
_POINTS = 4  # for each thread of the gradient, so that they share each sum over the group


def value(
    op: FusedOp, gpu: Runtime, x: Array, weights: Array, mu: Array, sigma: Array
) -> list[Array]:
    out = gpu.empty(x.shape, x.dtype)
    gpu.kernels(_SOURCE, x.dtype, POINTS=_POINTS).evaluate(
        groups_for(x.size), x, weights, mu, sigma, out, x.size, *x.shape[1:], mu.size, sigma.size
    )
    return [out]


def gradient(op: GradientOp, gpu: Runtime, *arrays: Array) -> list[Array]:
    x, weights, mu, sigma, _ = arrays
    (samples, channels, step), nodes = x.shape, mu.size
    by_x, by_weights, by_mu, by_sigma = partials = gpu.partials(op.wanted, x, weights, mu, sigma)
    tiles = ceil_div(samples * step, _POINTS * GROUP)
    groups = channels * tiles
    weight_terms = gpu.empty((channels, tiles, nodes * op.wanted[1]), np.float64)
    mu_terms = gpu.empty((1, groups, by_mu.size), np.float64)
    sigma_terms = gpu.empty((1, groups, by_sigma.size), np.float64)
    gpu.kernels(_SOURCE, x.dtype, POINTS=_POINTS).pull_back(
        *(groups, *arrays, by_x, weight_terms, mu_terms, sigma_terms),
        *(*x.shape, nodes, sigma.size, tiles),
    )
    linalg.sum_rows(gpu, weight_terms, by_weights)
    linalg.sum_rows(gpu, mu_terms, by_mu)
    linalg.sum_rows(gpu, sigma_terms, by_sigma)
    return partials

"""Kernels of the radial basis functions.

Lengths here are in units of sigma. Take a block of evenly spaced nodes, a step h apart, at
offsets o[k] from the block's middle, and a point at distance d from that middle. Then

    exp(-(d - o[k])^2 / 2) = exp(d o[0] - d^2 / 2) * exp(d h)^k * exp(-o[k]^2 / 2),

so the block costs two exponentials, not one for each node.
"""

import numpy as np
from numpy import ndarray

from bayesops._cpu.jit import kernel, subroutine
from bayesops._cpu.lanes import Lanes
from bayesops._cpu.simd import WIDE, fma, full, lanewise, load, store, total
from bayesops._cpu.special import fast_exp
from bayesops._cpu.tiles import read_tile, write_tile

TILE = 512
SPAN = 16.0  # the widest block
REACH = 28.0  # no factor overflows up to this d; beyond it a block's bumps are below 1e-86
MARGIN = 10.0  # further outside the nodes, that cut would show, so each bump is evaluated


@subroutine
def _plan_blocks(weights: ndarray, mu: ndarray, sigma: float) -> tuple[int, float, ndarray]:
    """The nodes in a block (0 if there are no blocks), h, and each node's exp(-o^2 / 2)."""
    nodes = mu.size
    heights = np.empty(nodes)
    if nodes < 4:
        return 0, 0.0, heights
    first, last = np.float64(mu[0]), np.float64(mu[-1])
    spacing = (last - first) / (nodes - 1)
    rounding = np.finfo(mu.dtype).eps * min(4 * max(abs(first), abs(last)), 256 * abs(sigma))
    step = spacing / sigma
    usable = abs(step) <= SPAN / 4
    for j in range(nodes):
        usable &= abs(mu[j] - (first + j * spacing)) <= rounding
    for weight in weights.flat:
        usable &= abs(weight) < 1e100
    if not usable:
        return 0, 0.0, heights
    blocks = -(-nodes // int(min(64.0, SPAN / abs(step) + 1)))
    block = -(-nodes // blocks)
    for j in range(nodes):
        heights[j] = fast_exp(-0.5 * (step * (j % block - 0.5 * (block - 1))) ** 2)
    return block, step, heights


@lanewise
def _far_outside(x: Lanes, first: Lanes, last: Lanes, sigma: Lanes) -> Lanes:
    return (abs(x - first) + abs(x - last) <= abs(last - first) + 2 * MARGIN * abs(sigma)).select(
        0.0, 1.0
    )


@lanewise(outputs=2)
def _block_factors(z: Lanes, half_span: Lanes, step: Lanes) -> tuple[Lanes, Lanes]:
    """The first factor and the ratio, at distance z from the block's first node."""
    within = abs(z - half_span) <= REACH
    d = within.select(z - half_span, 0.0)
    return within.select(fast_exp(d * d.fma(-0.5, -half_span)), 0.0), fast_exp(d * step)


@lanewise
def _bump(z: Lanes) -> Lanes:
    return fast_exp(z * z * -0.5)


@kernel
def value(x: ndarray, weights: ndarray, mu: ndarray, width: ndarray) -> tuple[ndarray]:
    sigma, nodes, size = np.float64(width[()]), mu.size, x.shape[0] * x.shape[2]
    block, step, heights = _plan_blocks(weights, mu, sigma)
    half_span, scale = 0.5 * (block - 1) * step, 1 / sigma
    out = np.empty(x.shape, x.dtype)
    tile = np.zeros((1, TILE))
    for c in range(x.shape[1]):
        for start in range(0, size, TILE):
            count = min(TILE, size - start)
            read_tile(x, c, start, count, tile, 0)
            for i in range(count, count + -count % WIDE):
                tile[0, i] = tile[0, 0]
            for i in range(0, count, WIDE):
                points, result = load(tile, (0, i), WIDE), full(0.0, WIDE)
                if block and total(_far_outside(points, mu[0], mu[-1], sigma)) == 0:
                    for first in range(0, nodes, block):
                        z = (points - mu[first]) * scale
                        factor, ratio = _block_factors(z, half_span, step)
                        series = full(0.0, WIDE)
                        for j in range(min(first + block, nodes) - 1, first - 1, -1):
                            node = np.uintp(j)
                            series = fma(series, ratio, weights[c, node] * heights[node])
                        result = fma(series, factor, result)
                else:
                    for j in range(nodes):
                        result = fma(_bump((points - mu[j]) * scale), weights[c, j], result)
                store(tile, (0, i), result)
            write_tile(out, c, start, count, tile, 0)
    return (out,)


@kernel
def gradient(
    x: ndarray,
    weights: ndarray,
    mu: ndarray,
    width: ndarray,
    cotangent: ndarray,
    want_x: bool,
    want_weights: bool,
    want_mu: bool,
    want_sigma: bool,
) -> tuple[ndarray, ndarray, ndarray, ndarray]:
    sigma, nodes, size = np.float64(width[()]), mu.size, x.shape[0] * x.shape[2]
    block, step, heights = _plan_blocks(weights, mu, sigma)
    half_span, scale, stride = 0.5 * (block - 1) * step, 1 / sigma, block or max(nodes, 1)
    d_x = np.empty(x.shape if want_x else (0, 0, 0), x.dtype)
    d_weights = np.empty(weights.shape if want_weights else (0, 0), x.dtype)
    d_mu, d_sigma = np.empty(nodes if want_mu else 0, x.dtype), 0.0
    tile = np.zeros((2, TILE))
    masses, moments = np.zeros((nodes, WIDE)), np.zeros((nodes, WIDE))
    for c in range(x.shape[1]):
        for start in range(0, size, TILE):
            count = min(TILE, size - start)
            read_tile(x, c, start, count, tile, 0)
            read_tile(cotangent, c, start, count, tile, 1)
            for i in range(count, count + -count % WIDE):
                tile[0, i], tile[1, i] = tile[0, 0], 0.0
            for i in range(0, count, WIDE):
                points, seeds = load(tile, (0, i), WIDE), load(tile, (1, i), WIDE)
                slope = spread = factor = ratio = full(0.0, WIDE)
                even = block > 0 and total(_far_outside(points, mu[0], mu[-1], sigma)) == 0
                for first in range(0, nodes, stride):
                    if even:
                        factor, ratio = _block_factors(
                            (points - mu[first]) * scale, half_span, step
                        )
                        factor *= seeds
                    for j in range(np.uintp(first), np.uintp(min(first + stride, nodes))):
                        z = (points - mu[j]) * scale
                        if even:
                            mass = factor * heights[j]
                            factor *= ratio
                        else:
                            mass = _bump(z) * seeds
                        if want_weights:
                            store(masses, (j, 0), load(masses, (j, 0), WIDE) + mass)
                        if want_x or want_mu or want_sigma:
                            moment = mass * z * weights[c, j]
                            slope -= moment
                            spread = fma(moment, z, spread)
                            if want_mu:
                                store(moments, (j, 0), load(moments, (j, 0), WIDE) + moment)
                store(tile, (0, i), slope * scale)
                d_sigma += total(spread)
            if want_x:
                write_tile(d_x, c, start, count, tile, 0)
        for j in range(d_weights.shape[1]):
            d_weights[c, j] = total(load(masses, (j, 0), WIDE))
            store(masses, (j, 0), full(0.0, WIDE))
    for j in range(d_mu.size):
        d_mu[j] = total(load(moments, (j, 0), WIDE)) * scale
    return d_x, d_weights, d_mu, np.full((), d_sigma * scale, x.dtype)

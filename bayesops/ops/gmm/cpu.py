"""Kernels of the Gaussian mixture.

For one component, z = L^-1 (x - mean) gives the density, and u = L^-T z gives the gradients:
-u for x, u for the mean, and tril(u z^T) - diag(1 / L) for L. Points lie along the lanes of a
vector, and each product keeps four rows of sums in registers. Matrices are padded to a multiple
of four rows, and packed in panels: entry (i, k) lies at [i >> 2, k, i & 3], which is
(block of four rows, column, row in the block).
"""

import math

import numpy as np
from numpy import ndarray

from bayesops._cpu.jit import kernel, subroutine
from bayesops._cpu.lanes import Lanes
from bayesops._cpu.simd import (
    REGISTER,
    fma,
    full,
    lanewise,
    load,
    load_whole,
    store,
    store_whole,
    total,
)
from bayesops._cpu.special import exp, log

LOG_SQRT_TAU = 0.5 * math.log(2 * math.pi)
LANES = 2 * REGISTER  # four running sums of this width fill half of AVX2's registers
CHUNK = 64  # points whose outer products are summed in registers, between two stores
NEGLIGIBLE = 1e-30  # a smaller responsibility adds nothing to the gradients of x, means and chol


@subroutine(inline="always")
def _blocks_for(rows: int) -> int:
    return (rows + 3) // 4


@lanewise
def _larger(a: Lanes, b: Lanes) -> Lanes:
    return a.at_least(b)


@lanewise
def _ratio(component: Lanes, logp: Lanes) -> Lanes:
    """A component's density over the mixture's; 0 for a point that the mixture rules out."""
    return logp.equals(-math.inf).select(0.0, exp(component - logp))


@lanewise
def _divide_or_zero(cotangent: Lanes, mixture: Lanes) -> Lanes:
    return mixture.equals(0.0).select(0.0, cotangent / mixture)


@subroutine(inline="always")
def _product(
    panels: ndarray, block: int, rows: ndarray, lane: int, start: int, stop: int
) -> tuple[Lanes, Lanes, Lanes, Lanes]:
    """For r in 0..3, the sum over k of panels[block, k, r] * rows[k, lane:]."""
    a = b = c = d = full(0.0, LANES)
    at = np.uintp(block)
    for k in range(np.uintp(start), np.uintp(stop)):
        row = load_whole(rows, (k, lane), LANES)
        a, b = fma(row, panels[at, k, 0], a), fma(row, panels[at, k, 1], b)
        c, d = fma(row, panels[at, k, 2], c), fma(row, panels[at, k, 3], d)
    return a, b, c, d


@subroutine
def _pack(chol: ndarray, m: int, lower: ndarray, upper: ndarray) -> None:
    """Pack L, and L^T unless `upper` is empty, with reciprocals on the diagonal."""
    for i in range(chol.shape[1]):
        for k in range(i):
            lower[i >> 2, k, i & 3] = chol[m, i, k]
        lower[i >> 2, i, i & 3] = 1 / np.float64(chol[m, i, i])
        if len(upper):
            for k in range(i + 1):
                upper[k >> 2, i, k & 3] = lower[i >> 2, k, i & 3]


@subroutine
def _solve_lower(lower: ndarray, z: ndarray) -> Lanes:
    """Overwrite z (D, LANES) with L^-1 z, and return its squared lengths."""
    squares = full(0.0, LANES)
    for block in range(len(lower)):
        i = 4 * block
        a, b, c, d = _product(lower, block, z, 0, 0, i)
        a = (load_whole(z, (i, 0), LANES) - a) * lower[block, i, 0]
        b, c = fma(a, lower[block, i, 1], b), fma(a, lower[block, i, 2], c)
        d = fma(a, lower[block, i, 3], d)
        b = (load_whole(z, (i + 1, 0), LANES) - b) * lower[block, i + 1, 1]
        c, d = fma(b, lower[block, i + 1, 2], c), fma(b, lower[block, i + 1, 3], d)
        c = (load_whole(z, (i + 2, 0), LANES) - c) * lower[block, i + 2, 2]
        d = fma(c, lower[block, i + 2, 3], d)
        d = (load_whole(z, (i + 3, 0), LANES) - d) * lower[block, i + 3, 3]
        store_whole(z, (i, 0), a)
        store_whole(z, (i + 1, 0), b)
        store_whole(z, (i + 2, 0), c)
        store_whole(z, (i + 3, 0), d)
        squares += fma(a, a, b * b) + fma(c, c, d * d)
    return squares


@subroutine
def _solve_upper(upper: ndarray, z: ndarray) -> None:
    """Overwrite z (D, LANES) with L^-T z."""
    for block in range(len(upper) - 1, -1, -1):
        i = 4 * block
        a, b, c, d = _product(upper, block, z, 0, i + 4, len(z))
        d = (load_whole(z, (i + 3, 0), LANES) - d) * upper[block, i + 3, 3]
        c, b = fma(d, upper[block, i + 3, 2], c), fma(d, upper[block, i + 3, 1], b)
        a = fma(d, upper[block, i + 3, 0], a)
        c = (load_whole(z, (i + 2, 0), LANES) - c) * upper[block, i + 2, 2]
        b, a = fma(c, upper[block, i + 2, 1], b), fma(c, upper[block, i + 2, 0], a)
        b = (load_whole(z, (i + 1, 0), LANES) - b) * upper[block, i + 1, 1]
        a = fma(b, upper[block, i + 1, 0], a)
        a = (load_whole(z, (i, 0), LANES) - a) * upper[block, i, 0]
        store_whole(z, (i, 0), a)
        store_whole(z, (i + 1, 0), b)
        store_whole(z, (i + 2, 0), c)
        store_whole(z, (i + 3, 0), d)


@subroutine
def _add_outer_products(u: ndarray, z: ndarray, count: int, sums: ndarray) -> None:
    """Add u^T z, over `count` points, to the lower triangle of `sums` and a little beyond."""
    for block in range(len(u)):
        i = 4 * block
        for j in range(0, i + 4, LANES):
            a, b, c, d = _product(u, block, z, j, 0, count)
            store_whole(sums, (i, j), load_whole(sums, (i, j), LANES) + a)
            store_whole(sums, (i + 1, j), load_whole(sums, (i + 1, j), LANES) + b)
            store_whole(sums, (i + 2, j), load_whole(sums, (i + 2, j), LANES) + c)
            store_whole(sums, (i + 3, j), load_whole(sums, (i + 3, j), LANES) + d)


@kernel
def value(x: ndarray, weights: ndarray, means: ndarray, chol: ndarray) -> tuple[ndarray, ndarray]:
    """The mixture's log-density, and each component's without its weight."""
    (points, dims), blocks = x.shape, _blocks_for(x.shape[1])
    logp, components = np.empty(points, x.dtype), np.empty((len(weights), points), x.dtype)
    lower, no_upper = np.zeros((blocks, 4 * blocks, 4)), np.zeros((0, 0, 0))
    z = np.zeros((4 * blocks, LANES))
    columns = np.zeros((math.ceil(points / LANES), dims, LANES))
    for n in range(points):
        for i in range(dims):
            columns[n // LANES, i, n % LANES] = x[n, i]

    valid = True
    for m in range(len(weights)):
        valid &= not weights[m] < 0
        constant = -dims * LOG_SQRT_TAU
        for i in range(dims):
            valid &= chol[m, i, i] != 0
            constant -= log(abs(chol[m, i, i]))
        _pack(chol, m, lower, no_upper)
        for tile in range(len(columns)):
            for i in range(dims):
                store_whole(z, (i, 0), load_whole(columns, (tile, i, 0), LANES) - means[m, i])
            for i in range(dims, len(z)):
                store_whole(z, (i, 0), full(0.0, LANES))
            store(components, (m, tile * LANES), fma(_solve_lower(lower, z), -0.5, constant))

    for n in range(0, points, LANES):
        peak, mixture = full(-1e308, LANES), full(0.0, LANES)
        for m in range(len(weights)):
            if weights[m] != 0:
                peak = _larger(peak, load(components, (m, n), LANES))
        for m in range(len(weights)):
            if weights[m] != 0:
                mixture = fma(exp(load(components, (m, n), LANES) - peak), weights[m], mixture)
        store(logp, n, peak + log(mixture) if valid else full(-np.inf, LANES))
    return logp, components


@kernel
def gradient(
    x: ndarray,
    weights: ndarray,
    means: ndarray,
    chol: ndarray,
    cotangent: ndarray,
    logp: ndarray,
    components: ndarray,
    want_x: bool,
    want_weights: bool,
    want_means: bool,
    want_chol: bool,
) -> tuple[ndarray, ndarray, ndarray, ndarray]:
    """Each component works only on its `members`: the points where it is not negligible.

    A point's `seed` is its cotangent times the component's responsibility for it.
    """
    (points, dims), blocks = x.shape, _blocks_for(x.shape[1])
    padded = dims + -dims % LANES
    d_x = np.zeros(x.shape if want_x else (0, 0), x.dtype)
    d_weights = np.zeros(len(weights) * want_weights, x.dtype)
    d_means = np.zeros(means.shape if want_means else (0, 0), x.dtype)
    d_chol = np.zeros(chol.shape if want_chol else (0, 0, 0), x.dtype)
    lower, upper = np.zeros((blocks, 4 * blocks, 4)), np.zeros((blocks, 4 * blocks, 4))
    z, mean_sums = np.zeros((4 * blocks, LANES)), np.zeros((dims, LANES))
    z_rows, u_panels = np.zeros((CHUNK, padded)), np.zeros((blocks, CHUNK, 4))
    sums = np.zeros((4 * blocks * want_chol, padded))
    members, seeds = np.empty(points, np.uintp), np.empty(points + LANES)

    # Ratios are normalised afresh: the rounding of a large logp would not cancel in them.
    ratios, norms = np.empty(components.shape), np.empty(points)
    for n in range(0, points, LANES):
        mixture = full(0.0, LANES)
        for m in range(len(weights)):
            ratio = _ratio(load(components, (m, n), LANES), load(logp, n, LANES))
            store(ratios, (m, n), ratio)
            if weights[m] != 0:
                mixture = fma(ratio, weights[m], mixture)
        store(norms, n, _divide_or_zero(load(cotangent, n, LANES), mixture))

    for m in range(len(weights)):
        count, d_weight, mass = 0, 0.0, 0.0
        for n in range(points):
            d_weight += ratios[m, n] * norms[n]
            members[count], seeds[count] = n, weights[m] * ratios[m, n] * norms[n]
            count += weights[m] != 0 and not weights[m] * ratios[m, n] < NEGLIGIBLE
        if want_weights:
            d_weights[m] = d_weight
        if count == 0 or not (want_x or want_means or want_chol):
            continue
        for lane in range(LANES):
            seeds[count + lane] = 0.0

        _pack(chol, m, lower, upper)
        for start in range(0, count, LANES):
            lanes, row = min(LANES, count - start), np.uintp(start % CHUNK)
            for lane in range(LANES):
                member = members[start + min(lane, lanes - 1)]
                for i in range(dims):
                    z[i, lane] = np.float64(x[member, i]) - means[m, i]
            for i in range(dims, len(z)):
                store_whole(z, (i, 0), full(0.0, LANES))
            _solve_lower(lower, z)
            seed = load_whole(seeds, start, LANES)
            mass += total(seed)
            for i in range(dims):
                if want_chol:
                    for lane in range(LANES):
                        z_rows[row + np.uintp(lane), i] = z[i, lane]
                store_whole(z, (i, 0), load_whole(z, (i, 0), LANES) * seed)
            _solve_upper(upper, z)

            for i in range(dims):
                store_whole(
                    mean_sums,
                    (i, 0),
                    load_whole(mean_sums, (i, 0), LANES) + load_whole(z, (i, 0), LANES),
                )
            for lane in range(lanes if want_x else 0):
                member = members[start + lane]
                for i in range(dims):
                    d_x[member, i] -= z[i, lane]
            if want_chol:
                for i in range(dims):
                    for lane in range(LANES):
                        u_panels[i >> 2, row + np.uintp(lane), i & 3] = z[i, lane]
                if row + LANES == CHUNK or start + LANES >= count:
                    _add_outer_products(u_panels, z_rows, start % CHUNK + lanes, sums)

        for i in range(dims):
            if want_means:
                d_means[m, i] = total(load_whole(mean_sums, (i, 0), LANES))
            store_whole(mean_sums, (i, 0), full(0.0, LANES))
            if want_chol:
                sums[i, i] -= mass / chol[m, i, i]
                for j in range(i + 1):
                    d_chol[m, i, j], sums[i, j] = sums[i, j], 0.0
    return d_x, d_weights, d_means, d_chol

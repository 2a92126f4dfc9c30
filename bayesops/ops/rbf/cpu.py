"""Kernels of the radial basis functions.

Lengths here are in units of sigma. For a large x the line is cut into cells, and within each the
sum of bumps is replaced by its Taylor polynomial about the cell's centre, exact to rounding. A
point then costs the same however many nodes there are, and wherever they lie. The gradient needs
only each cell's moments, the sums of cotangent * t^k over its points at distances t.

Points that are far from every node, and all points of a small x, are evaluated bump by bump.
"""

from typing import Any

import numpy as np
from numpy import ndarray

from bayesops._cpu.jit import kernel, subroutine
from bayesops._cpu.lanes import Lanes
from bayesops._cpu.simd import (
    REGISTER,
    WIDE,
    fma,
    full,
    lanewise,
    load,
    load_whole,
    store_whole,
    total,
)
from bayesops._cpu.special import fast_exp
from bayesops._cpu.tiles import read_tile, write_tile

TILE = 512
TERMS = 16
CELL = 0.25
REACH = 8.0  # a bump at distance z has relative error (z CELL / 2)^TERMS / TERMS!: here 5e-14
EXPONENTS = np.arange(4.0)


@lanewise
def _bump(z: Lanes) -> Lanes:
    return fast_exp(z * z * -0.5)


@lanewise
def _power(t: Lanes, exponent: Lanes) -> Lanes:
    """t^exponent, for exponents from 0 to 3."""
    odd = exponent.equals(1.0) | exponent.equals(3.0)
    return odd.select(t, 1.0) * (exponent >= 2.0).select(t * t, 1.0)


@subroutine(inline="always")
def _polynomial(table: ndarray, c: int, cell: int, low_powers: Any, fourth: float) -> float:
    high = fma(load_whole(table, (c, cell, 12), 4), fourth, load_whole(table, (c, cell, 8), 4))
    low = fma(load_whole(table, (c, cell, 4), 4), fourth, load_whole(table, (c, cell, 0), 4))
    return total(fma(high, fourth * fourth, low) * low_powers)


@subroutine
def _cell_centres(mu: ndarray, sigma: float, channels: int, size: int) -> tuple[float, ndarray]:
    """The cells' lower edge, and their centres: NaN far from the nodes, none if they do not pay."""
    low, high, step = np.inf, -np.inf, CELL * abs(sigma)
    for centre in mu:
        low, high = np.minimum(low, centre), np.maximum(high, centre)
    # An odd count centres a cell on the nodes, which keeps very wide bumps' slopes accurate.
    half = np.ceil((high - low) / (2 * step) + REACH / CELL)
    cells = 2 * half + 1
    pays = size * channels * (mu.size - 3) > cells * mu.size * (10 + 3 * channels)
    if not (mu.size > 3 and pays and size > 4 * cells and max(high, -low) < 1e12 * step < np.inf):
        return 0.0, np.empty(0)
    centres = np.empty(int(cells))
    for cell in range(len(centres)):
        centre, nearest = 0.5 * (low + high) + (cell - half) * step, np.inf
        for node in mu:
            nearest = min(nearest, abs(centre - node))
        centres[cell] = centre if nearest <= REACH * abs(sigma) else np.nan
    return 0.5 * (low + high) - (half + 0.5) * step, centres


@subroutine
def _expand(centre: float, mu: ndarray, sigma: float, series: ndarray) -> None:
    """Row k of `series` gets each bump's k-th Taylor coefficient, by Hermite's recurrence."""
    for j in range(0, mu.size, WIDE):
        z = (load(mu, j, WIDE) - centre) / sigma
        previous, current = full(0.0, WIDE), _bump(z)
        for k in range(len(series)):
            store_whole(series, (k, j), current)
            previous, current = current, (z * current - previous) * (1 / (k + 1))


@subroutine
def _tabulate(weights: ndarray, mu: ndarray, sigma: float, centres: ndarray, order: int) -> ndarray:
    """The polynomials (channel, cell, power) of the sum (order 0), or of its slope (1)."""
    table = np.empty((len(weights), len(centres), TERMS))
    if table.size == 0:
        return table
    series = np.empty((TERMS + 1, mu.size + -mu.size % WIDE))
    by_node = np.empty((mu.size, TERMS))
    for cell in range(len(centres)):
        _expand(centres[cell], mu, sigma, series)
        for k in range(TERMS):
            factor = (k + 1) / sigma if order else 1.0
            for j in range(mu.size):
                by_node[j, k] = series[k + order, j] * factor
        for c in range(len(weights)):
            polynomial = full(0.0, TERMS)
            for j in range(mu.size):
                polynomial = fma(load_whole(by_node, (j, 0), TERMS), weights[c, j], polynomial)
            store_whole(table, (c, cell, 0), polynomial)
    return table


@subroutine
def _locate(
    tile: ndarray, count: int, edge: float, centres: ndarray, sigma: float, places: ndarray
) -> tuple[np.intp, np.intp]:
    """Sort a tile's points into those in cells and the rest, and count both.

    `places` gets the former's positions and cells in rows 0 and 1, and the latter's positions in
    row 2. `tile` has the points in row 0, and gets the former's t and the latter in rows 1 and 2.
    """
    near, far, one = np.uintp(0), np.uintp(0), np.uintp(1)  # unsigned indices never wrap around
    per_length, scale = 1 / (CELL * abs(sigma)), 1 / sigma
    for i in range(count):
        point = tile[0, i]
        cell = (point - edge) * per_length
        centre = centres[np.uint32(cell)] if 0 <= cell < len(centres) else np.nan
        if not np.isnan(centre):
            places[0, near], places[1, near] = i, np.uint32(cell)
            tile[1, near] = (point - centre) * scale
            near += one
        else:
            places[2, far], tile[2, far] = i, point
            far += one
    others = np.intp(far)
    for i in range(others, others + -others % WIDE):
        tile[2, i] = tile[2, 0]
    return np.intp(near), others


@kernel
def value(x: ndarray, weights: ndarray, mu: ndarray, width: ndarray) -> tuple[ndarray]:
    sigma, size = np.float64(width[()]), x.shape[0] * x.shape[2]
    edge, centres = _cell_centres(mu, sigma, len(weights), size)
    table = _tabulate(weights, mu, sigma, centres, np.int64(0))
    out, scale, exponents = np.empty(x.shape, x.dtype), 1 / sigma, load(EXPONENTS, 0, 4)
    room = min(TILE, size + -size % WIDE)
    tile, places = np.empty((3, room)), np.empty((3, room), np.uint32)
    for c in range(x.shape[1]):
        for start in range(0, size, TILE):
            count = min(TILE, size - start)
            read_tile(x, c, start, count, tile, 0)
            near, far = _locate(tile, count, edge, centres, sigma, places)
            for i in range(near):
                t = tile[1, i]
                powers, fourth = _power(t, exponents), (t * t) * (t * t)
                tile[0, places[0, i]] = _polynomial(table, c, places[1, i], powers, fourth)
            for i in range(0, far, WIDE):
                points, result = load_whole(tile, (2, i), WIDE), full(0.0, WIDE)
                for j in range(mu.size):
                    result = fma(_bump((points - mu[j]) * scale), weights[c, j], result)
                store_whole(tile, (2, i), result)
            for i in range(far):
                tile[0, places[2, i]] = tile[2, i]
            write_tile(out, c, start, count, tile, 0)
    return (out,)


@subroutine
def _add_cells(
    moments: ndarray,
    centres: ndarray,
    weights: ndarray,
    mu: ndarray,
    sigma: float,
    d_weights: ndarray,
    d_mu: ndarray,
) -> float:
    """Add the cells' part to the gradients, and return sigma's; those two lack a 1 / sigma."""
    series, d_sigma = np.empty((TERMS + 1, len(d_mu))), full(0.0, REGISTER)
    for cell in range(len(centres)):
        if np.isnan(centres[cell]):
            continue
        _expand(centres[cell], mu, sigma, series)
        for j in range(0, mu.size, REGISTER):
            z = (load(mu, j, REGISTER) - centres[cell]) / sigma
            for c in range(len(weights)):
                mass = slope = slope_by_t = full(0.0, REGISTER)
                for k in range(TERMS):
                    moment, term = moments[c, cell, k], load_whole(series, (k, j), REGISTER)
                    mass = fma(term, moment, mass)
                    if k:
                        slope = fma(term * k, moments[c, cell, k - 1], slope)
                        slope_by_t = fma(term * k, moment, slope_by_t)
                weight = load(weights, (c, j), REGISTER)
                store_whole(d_weights, (c, j), load_whole(d_weights, (c, j), REGISTER) + mass)
                store_whole(d_mu, j, load_whole(d_mu, j, REGISTER) - weight * slope)
                d_sigma = fma(weight, z * slope - slope_by_t, d_sigma)
    return total(d_sigma)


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
    sigma, size, (channels, nodes) = np.float64(width[()]), x.shape[0] * x.shape[2], weights.shape
    want_moments, padded = want_weights or want_mu or want_sigma, nodes + -nodes % WIDE
    edge, centres = _cell_centres(mu, sigma, channels, size)
    table = _tabulate(weights, mu, sigma, centres[: len(centres) * want_x], np.int64(1))
    moments = np.zeros((channels, len(centres) * want_moments, TERMS))
    d_x = np.empty(x.shape if want_x else (0, 0, 0), x.dtype)
    d_weights, d_mu, d_sigma = np.zeros((channels, padded)), np.zeros(padded), 0.0
    scale, exponents = 1 / sigma, load(EXPONENTS, 0, 4)
    room = min(TILE, size + -size % WIDE)
    tile, places = np.empty((5, room)), np.empty((3, room), np.uint32)
    for c in range(channels):
        for start in range(0, size, TILE):
            count = min(TILE, size - start)
            read_tile(x, c, start, count, tile, 0)
            read_tile(cotangent, c, start, count, tile, 3)
            near, far = _locate(tile, count, edge, centres, sigma, places)
            for i in range(near):
                t, seed, cell = tile[1, i], tile[3, places[0, i]], places[1, i]
                powers, fourth = _power(t, exponents) * seed, (t * t) * (t * t)
                if want_x:
                    tile[0, places[0, i]] = _polynomial(table, c, cell, powers, fourth)
                if want_moments:
                    for k in range(0, TERMS, 4):
                        at = (c, cell, k)
                        store_whole(moments, at, load_whole(moments, at, 4) + powers)
                        powers *= fourth

            for i in range(far + -far % WIDE):
                tile[4, i], tile[1, i] = tile[3, places[2, i]] if i < far else 0.0, 0.0
            for j in range(nodes if far else 0):
                mass = slope = spread = full(0.0, WIDE)
                for i in range(0, far, WIDE):
                    z = (load_whole(tile, (2, i), WIDE) - mu[j]) * scale
                    term = _bump(z) * load_whole(tile, (4, i), WIDE)
                    moment = term * z * weights[c, j]
                    mass, slope, spread = mass + term, slope + moment, fma(moment, z, spread)
                    store_whole(tile, (1, i), load_whole(tile, (1, i), WIDE) - moment)
                d_weights[c, j] += total(mass)
                d_mu[j] += total(slope)
                d_sigma += total(spread)
            if want_x:
                for i in range(far):
                    tile[0, places[2, i]] = tile[1, i] * scale
                write_tile(d_x, c, start, count, tile, 0)
    if moments.size:
        d_sigma += _add_cells(moments, centres, weights, mu, sigma, d_weights, d_mu)

    out_weights = np.empty(weights.shape if want_weights else (0, 0), x.dtype)
    out_mu = np.empty(nodes * want_mu, x.dtype)
    for c, j in np.ndindex(out_weights.shape):
        out_weights[c, j] = d_weights[c, j]
    for j in range(len(out_mu)):
        out_mu[j] = d_mu[j] * scale
    return d_x, out_weights, out_mu, np.full((), d_sigma * scale, x.dtype)

"""Kernels of the radial basis functions.

For a large x the line is cut into cells, and within each the sum of bumps is replaced by its Taylor
polynomial about the cell's centre, exact to rounding. A point then costs the same however many
nodes there are, and wherever they lie. The gradient needs only each cell's moments, the sums of
cotangent * t^k over its points at distances t. The `unit` of t is the narrowest bump's width.

Points that are far from every node, and all points of a small x, are evaluated bump by bump.
"""

import numpy as np
from numpy import ndarray

from bayesops._cpu.jit import kernel, subroutine
from bayesops._cpu.lanes import Lanes
from bayesops._cpu.simd import (
    REGISTER,
    WIDE,
    Vector,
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

TILE = 512  # points that are finished while they are in the first-level cache
TERMS = 16  # of a cell's polynomial; with CELL and REACH, it sets the error below
CELL = 0.25  # in units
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
def _polynomial(table: ndarray, c: int, cell: int, low_powers: Vector, fourth: float) -> float:
    high = fma(load_whole(table, (c, cell, 12), 4), fourth, load_whole(table, (c, cell, 8), 4))
    low = fma(load_whole(table, (c, cell, 4), 4), fourth, load_whole(table, (c, cell, 0), 4))
    return total(fma(high, fourth * fourth, low) * low_powers)


@subroutine
def _inverse_widths(sigma: ndarray, nodes: int) -> tuple[float, ndarray]:
    """The unit, and 1 / sigma for each node, padded with zeros to whole vectors."""
    unit, inverses = np.inf, np.zeros(nodes + -nodes % WIDE)
    for j in range(nodes):
        width = np.float64(sigma[min(j, len(sigma) - 1)])
        unit, inverses[j] = np.minimum(unit, abs(width)), 1 / width
    return unit, inverses


@subroutine
def _cell_centres(
    mu: ndarray, inverses: ndarray, unit: float, channels: int, size: int
) -> tuple[float, ndarray]:
    """The cells' lower edge, and their centres: NaN far from the nodes, none if they do not pay."""
    low, high, step = np.inf, -np.inf, CELL * unit
    for j in range(mu.size):
        reach = REACH / abs(inverses[j])
        low, high = np.minimum(low, mu[j] - reach), np.maximum(high, mu[j] + reach)
    # An odd count centres a cell on the nodes, which keeps very wide bumps' slopes accurate.
    half = np.ceil((high - low) / (2 * step))
    cells = 2 * half + 1
    pays = size * channels * (mu.size - 3) > cells * mu.size * (10 + 3 * channels)
    if not (mu.size > 3 and pays and size > 4 * cells and max(high, -low) < 1e12 * step < np.inf):
        return 0.0, np.empty(0)
    centres = np.empty(int(cells))
    for cell in range(len(centres)):
        centre, nearest = 0.5 * (low + high) + (cell - half) * step, np.inf
        for j in range(mu.size):
            nearest = min(nearest, abs((centre - mu[j]) * inverses[j]))
        centres[cell] = centre if nearest <= REACH else np.nan
    return 0.5 * (low + high) - (half + 0.5) * step, centres


@subroutine
def _expand(centre: float, mu: ndarray, inverses: ndarray, unit: float, series: ndarray) -> None:
    """Row k of `series` gets each bump's k-th Taylor coefficient, by Hermite's recurrence."""
    for j in range(0, mu.size, WIDE):
        inverse = load_whole(inverses, j, WIDE)
        z, ratio = (load(mu, j, WIDE) - centre) * inverse, inverse * unit
        previous, current = full(0.0, WIDE), _bump(z)
        for k in range(len(series)):
            store_whole(series, (k, j), current)
            previous, current = current, (z * current - ratio * previous) * (ratio * (1 / (k + 1)))


@subroutine
def _tabulate(
    weights: ndarray, mu: ndarray, inverses: ndarray, unit: float, centres: ndarray, order: int
) -> ndarray:
    """The polynomials (channel, cell, power) of the sum (order 0), or of its slope (1)."""
    table = np.empty((len(weights), len(centres), TERMS))
    if table.size == 0:
        return table
    series = np.empty((TERMS + 1, mu.size + -mu.size % WIDE))
    by_node = np.empty((mu.size, TERMS))
    for cell in range(len(centres)):
        _expand(centres[cell], mu, inverses, unit, series)
        for k in range(TERMS):
            factor = (k + 1) / unit if order else 1.0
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
    tile: ndarray, count: int, edge: float, centres: ndarray, unit: float, places: ndarray
) -> tuple[np.intp, np.intp]:
    """Sort a tile's points into those in cells and the rest, and count both.

    `places` gets the former's positions and cells in rows 0 and 1, and the latter's positions in
    row 2. `tile` has the points in row 0, and gets the former's t and the latter in rows 1 and 2.
    """
    near, far, one = np.uintp(0), np.uintp(0), np.uintp(1)  # unsigned indices never wrap around
    per_length, scale = 1 / (CELL * unit), 1 / unit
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
def value(x: ndarray, weights: ndarray, mu: ndarray, sigma: ndarray) -> tuple[ndarray]:
    size, (unit, inverses) = x.shape[0] * x.shape[2], _inverse_widths(sigma, mu.size)
    edge, centres = _cell_centres(mu, inverses, unit, len(weights), size)
    table = _tabulate(weights, mu, inverses, unit, centres, np.int64(0))
    out, exponents = np.empty(x.shape, x.dtype), load(EXPONENTS, 0, 4)
    room = min(TILE, size + -size % WIDE)
    tile, places = np.empty((3, room)), np.empty((3, room), np.uint32)
    for c in range(x.shape[1]):
        for start in range(0, size, TILE):
            count = min(TILE, size - start)
            read_tile(x, c, start, count, tile, 0)
            near, far = _locate(tile, count, edge, centres, unit, places)
            for i in range(near):
                t = tile[1, i]
                powers, fourth = _power(t, exponents), (t * t) * (t * t)
                tile[0, places[0, i]] = _polynomial(table, c, places[1, i], powers, fourth)
            for i in range(0, far, WIDE):
                points, result = load_whole(tile, (2, i), WIDE), full(0.0, WIDE)
                for j in range(mu.size):
                    result = fma(_bump((points - mu[j]) * inverses[j]), weights[c, j], result)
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
    inverses: ndarray,
    unit: float,
    d_weights: ndarray,
    d_mu: ndarray,
    d_sigma: ndarray,
) -> None:
    """Add the cells' part to the gradients."""
    series = np.empty((TERMS + 1, len(d_mu)))
    for cell in range(len(centres)):
        if np.isnan(centres[cell]):
            continue
        _expand(centres[cell], mu, inverses, unit, series)
        for j in range(0, mu.size, REGISTER):
            inverse = load_whole(inverses, j, REGISTER)
            z = (load(mu, j, REGISTER) - centres[cell]) * inverse
            by_mu, by_sigma = load_whole(d_mu, j, REGISTER), load_whole(d_sigma, j, REGISTER)
            for c in range(len(weights)):
                # Sums over the cell of the cotangent times: the bump, its slope, and t times that.
                mass = slope = slope_by_t = full(0.0, REGISTER)
                for k in range(TERMS):
                    moment, term = moments[c, cell, k], load_whole(series, (k, j), REGISTER)
                    mass = fma(term, moment, mass)
                    if k:
                        slope = fma(term * k, moments[c, cell, k - 1], slope)
                        slope_by_t = fma(term * k, moment, slope_by_t)
                weight = load(weights, (c, j), REGISTER) * (1 / unit)
                store_whole(d_weights, (c, j), load_whole(d_weights, (c, j), REGISTER) + mass)
                by_mu -= weight * slope
                by_sigma = fma(weight, z * slope - inverse * unit * slope_by_t, by_sigma)
            store_whole(d_mu, j, by_mu)
            store_whole(d_sigma, j, by_sigma)


@kernel
def gradient(
    x: ndarray,
    weights: ndarray,
    mu: ndarray,
    sigma: ndarray,
    cotangent: ndarray,
    want_x: bool,
    want_weights: bool,
    want_mu: bool,
    want_sigma: bool,
) -> tuple[ndarray, ndarray, ndarray, ndarray]:
    size, (channels, nodes) = x.shape[0] * x.shape[2], weights.shape
    unit, inverses = _inverse_widths(sigma, nodes)
    want_moments, padded = want_weights or want_mu or want_sigma, nodes + -nodes % WIDE
    edge, centres = _cell_centres(mu, inverses, unit, channels, size)
    table = _tabulate(weights, mu, inverses, unit, centres[: len(centres) * want_x], np.int64(1))
    moments = np.zeros((channels, len(centres) * want_moments, TERMS))
    d_x = np.empty(x.shape if want_x else (0, 0, 0), x.dtype)
    d_weights, d_mu, d_sigma = np.zeros((channels, padded)), np.zeros(padded), np.zeros(padded)
    exponents = load(EXPONENTS, 0, 4)
    room = min(TILE, size + -size % WIDE)
    tile, places = np.empty((5, room)), np.empty((3, room), np.uint32)
    for c in range(channels):
        for start in range(0, size, TILE):
            count = min(TILE, size - start)
            read_tile(x, c, start, count, tile, 0)
            read_tile(cotangent, c, start, count, tile, 3)
            near, far = _locate(tile, count, edge, centres, unit, places)
            for i in range(near):
                t, d_out, cell = tile[1, i], tile[3, places[0, i]], places[1, i]
                powers, fourth = _power(t, exponents) * d_out, (t * t) * (t * t)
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
                    z = (load_whole(tile, (2, i), WIDE) - mu[j]) * inverses[j]
                    term = _bump(z) * load_whole(tile, (4, i), WIDE)
                    moment = term * z * (weights[c, j] * inverses[j])
                    mass, slope, spread = mass + term, slope + moment, fma(moment, z, spread)
                    store_whole(tile, (1, i), load_whole(tile, (1, i), WIDE) - moment)
                d_weights[c, j] += total(mass)
                d_mu[j] += total(slope)
                d_sigma[j] += total(spread)
            if want_x:
                for i in range(far):
                    tile[0, places[2, i]] = tile[1, i]
                write_tile(d_x, c, start, count, tile, 0)
    if moments.size:
        _add_cells(moments, centres, weights, mu, inverses, unit, d_weights, d_mu, d_sigma)

    out_weights = np.empty(weights.shape if want_weights else (0, 0), x.dtype)
    out_mu = np.empty(nodes * want_mu, x.dtype)
    out_sigma = np.zeros(len(sigma) * want_sigma, x.dtype)
    for c, j in np.ndindex(out_weights.shape):
        out_weights[c, j] = d_weights[c, j]
    for j in range(len(out_mu)):
        out_mu[j] = d_mu[j]
    for j in range(nodes * want_sigma):
        out_sigma[min(j, len(sigma) - 1)] += d_sigma[j]
    return d_x, out_weights, out_mu, out_sigma

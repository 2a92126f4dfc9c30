"""The noise models, over one sample's genes.

With r = 1 / dispersion and x = mean / r, the negative binomial log-pmf of a count c is

    -c log(1 + 1/x) - r log(1 + x)   +   lgamma(c + r) - lgamma(r)   -   lgamma(c + 1)
"""

import math
from typing import Any

import numpy as np

from bayesops._cpu import special
from bayesops._cpu.lanes import Lanes
from bayesops._cpu.simd import (
    WIDE,
    fma,
    full,
    lanewise,
    load,
    load_padded,
    load_whole,
    prefetch,
    store,
    store_whole,
    total,
)
from bayesops._cpu.special import LN2, SHIFT, fast_log, fast_log1p
from bayesops.ops.mixture.layout import DISPERSION, PAIR, SMALLEST, TILE, Block, Problem, stage
from bayesops.ops.mixture.memo import PROJECTION, absorb, fingerprint_of

# Rows of the dispersion table. R is r + SHIFT.
PHI, SIZE, INVERSE_R, LOG_R, LGAMMA_ORIGIN, DIGAMMA_ORIGIN = range(6)
TABLE_ROWS = 6
# Stretches of the tile scratch, staggered so that they do not compete for cache sets.
_C, _W, _UP, _UP_OCTAVES, _DOWN, TILE_SCRATCH = (n * (TILE + 64) for n in range(6))
_AHEAD = TILE  # counts this far on, perhaps in the next row, are fetched while a tile is computed
_ALARM = 1e120
_FLOOR = 1e-200  # added to w, so that a zero count at w = 0 needs no special case


@lanewise(outputs=2)
def _gamma_terms(c: Lanes, r: Lanes, inverse_shifted: Lanes, log_shifted: Lanes) -> Any:
    """lgamma(c + r) and digamma(c + r), each less a function of r. Nothing large cancels."""
    x = c + r
    shifted = x + SHIFT
    product, slope = special.rising_factorial(x)
    inverse = 1.0 / (shifted * product)
    reciprocal = inverse * product
    growth = fast_log1p(c * inverse_shifted)
    value = c.fma(log_shifted - 1.0, special.lgamma_series(reciprocal) - fast_log(product))
    derivative = special.digamma_series(reciprocal) - slope * (inverse * shifted)
    return (shifted - 0.5).fma(growth, value), growth + derivative


@lanewise(outputs=3)
def _in_range(dispersion: Lanes) -> Any:
    """The dispersion where the formulas hold, its reciprocal, and 1 if it is not positive."""
    phi = dispersion.at_least(SMALLEST).at_most(1e300)
    return phi, 1.0 / phi, (dispersion <= 0.0).select(1.0, 0.0)


@stage
def read_dispersion(dispersion: np.ndarray, row: int, table: np.ndarray) -> Any:
    """Fill PHI and SIZE. Returns whether all are positive, their sum, and a fingerprint."""
    invalid, sums = full(0.0, WIDE), full(0.0, WIDE)
    for g in range(0, table.shape[1], WIDE):
        if dispersion.shape[1] == 1:
            phi, r, bad = _in_range(full(dispersion[row, 0], WIDE))
        else:
            phi, r, bad = _in_range(load_padded(dispersion, (row, g), WIDE, 1.0))
        store_whole(table, (PHI, g), phi)
        store_whole(table, (SIZE, g), r)
        invalid, sums = invalid + bad, sums + phi
    table[LOG_R, :1] = np.nan  # the other rows wait until `gamma_terms` needs them
    return total(invalid) == 0, total(sums), fingerprint_of(table[PHI])


@lanewise(outputs=4)
def _gamma_constants(r: Lanes) -> Any:
    constants = (1.0 / (r + SHIFT), fast_log(r + SHIFT))
    return (*constants, *_gamma_terms(r * 0.0, r, *constants))


@stage
def gamma_terms(problem: Problem, block: Block, s: int, partial: np.ndarray, row: int) -> float:
    """Sum lgamma(c + r) - lgamma(r). For a `row` of 0 or more, add the dispersion's partial."""
    table, sums = block.dispersion_table, full(0.0, WIDE)
    scale = problem.cotangent[s] if row >= 0 else 0.0
    if table.shape[1] and np.isnan(table[LOG_R, 0]):
        for g in range(0, table.shape[1], WIDE):
            for n, column in enumerate(_gamma_constants(load_whole(table, (SIZE, g), WIDE))):
                store_whole(table, (INVERSE_R + n, g), column)
    for g in range(0, problem.counts.shape[1], WIDE):
        r = load_whole(table, (SIZE, g), WIDE)
        value, derivative = _gamma_terms(
            load(problem.counts, (s, g), WIDE),
            r,
            load_whole(table, (INVERSE_R, g), WIDE),
            load_whole(table, (LOG_R, g), WIDE),
        )
        sums += value - load_whole(table, (LGAMMA_ORIGIN, g), WIDE)
        if row >= 0:
            derivative = load_whole(table, (DIGAMMA_ORIGIN, g), WIDE) - derivative
            slope = fma(r, derivative, load_whole(block.dispersion_slope, g, WIDE))
            store(partial, (row, g), fma(slope, r * scale, load(partial, (row, g), WIDE)))
    return total(sums)


@lanewise
def _log_factorial(c: Lanes) -> Lanes:
    return (c < 0.0).select(math.inf, c.equals(0.0).select(0.0, special.lgamma(c + 1.0)))


@stage
def factorial_terms(problem: Problem, s: int) -> float:
    """The terms of the counts alone; -inf if one is negative."""
    logs, reads = full(0.0, WIDE), full(0.0, WIDE)
    for g in range(0, problem.counts.shape[1], WIDE):
        c = load(problem.counts, (s, g), WIDE)
        logs += _log_factorial(c)
        reads += c
    if problem.overdispersed or total(logs) == np.inf:
        return -total(logs)
    return math.lgamma(total(reads) + 1.0) - total(logs)


# A logarithm is taken in two loops, k and s and then the polynomial: one long chain of
# dependent instructions would leave the processor idle.
@lanewise(outputs=2)
def _log_parts(w: Lanes) -> Any:
    k, power = special.nearest_power_of_two(w)
    return k, (w - power) / (w + power)


@lanewise(outputs=4)
def _log1p_parts(x: Lanes, t: Lanes) -> Any:
    """Those of log(1 + x) and of log(1 + 1/x), where t is 1 + x."""
    k, power = special.nearest_power_of_two(t)
    m, scaled = special.scale_to_meet(x, t)
    return k, (x + (1.0 - power)) / (t + power), m, (1.0 + (x - scaled)) / (t + scaled)


_log_of_ratio = lanewise(special.log_of_ratio)
_log_from_parts = lanewise(special.log_from_parts)


@stage
def _fill_tile(problem: Problem, block: Block, s: int, i: int, row: int, start: int) -> float:
    """Put a tile's counts and mixture in the scratch, and return the counts' projection."""
    tile, size = block.tile, min(TILE, block.u.shape[1] - start)
    projection = full(0.0, WIDE)
    for n in range(0, size, WIDE):
        c = load(problem.counts, (s, start + n), WIDE)
        projection = fma(c, load_whole(PROJECTION, n, WIDE), projection)
        store_whole(tile, _C + n, c)
    if len(block.profiles) == 0:
        tile[_W : _W + size] = _FLOOR
    for j in range(0, len(block.profiles), 2):
        k = min(j + 1, len(block.profiles) - 1)
        gain, other_gain = block.gain[j, i], block.gain[k, i] if k > j else 0.0
        for n in range(0, size, WIDE):
            w = load_whole(tile, _W + n, WIDE) if j else full(_FLOOR, WIDE)
            w = fma(load_whole(block.profiles, (j, row, start + n), WIDE), gain, w)
            w = fma(load_whole(block.profiles, (k, row, start + n), WIDE), other_gain, w)
            store_whole(tile, _W + n, w)
    return total(projection)


@stage
def _multinomial_tile(tile: np.ndarray, u: np.ndarray, counts: np.ndarray, ahead: int) -> Any:
    """Sum c log w, and u. Of a tile of the block's u, it writes to every element."""
    octaves, alarm, logp = full(0.0, PAIR), full(0.0, PAIR), full(0.0, WIDE)
    for n in range(0, len(u), PAIR):
        c, w = load_whole(tile, _C + n, PAIR), load_whole(tile, _W + n, PAIR)
        prefetch(counts, ahead + n, PAIR)
        k, ratio = _log_parts(w)
        slope = c / w
        store_whole(u, n, slope)
        store_whole(tile, _UP + n, ratio)
        alarm += slope
        octaves = fma(c, k, octaves)
    for n in range(0, len(u), WIDE):
        log_mantissa = _log_of_ratio(load_whole(tile, _UP + n, WIDE))
        logp = fma(load_whole(tile, _C + n, WIDE), log_mantissa, logp)
    return total(logp) + LN2 * total(octaves), total(alarm)


@stage
def _overdispersed_tile(problem: Problem, block: Block, u: np.ndarray, s: int, start: int) -> Any:
    """Sum the terms with x, and u. Leaves r log(1 + x) in the tile."""
    tile, table, exposure = block.tile, block.dispersion_table, problem.exposure[s]
    phi, size, counts = table[PHI, start:], table[SIZE, start:], problem.counts[s]
    own = len(problem.dispersion) > s + 1
    next_dispersion = problem.dispersion[s + 1, start:] if own else size
    octaves, alarm, loss = full(0.0, PAIR), full(0.0, PAIR), full(0.0, WIDE)
    for n in range(0, len(u), PAIR):
        c, w = load_whole(tile, _C + n, PAIR), load_whole(tile, _W + n, PAIR)
        prefetch(counts, start + _AHEAD + n, PAIR)
        mean = w * exposure
        x = mean * load_whole(phi, n, PAIR)
        t = x + 1.0
        k, up, m, down = _log1p_parts(x, t)
        slope = (c - mean) / (w * t)
        store_whole(u, n, slope)
        store_whole(tile, _UP + n, up)
        store_whole(tile, _UP_OCTAVES + n, k)
        store_whole(tile, _DOWN + n, down)
        alarm += slope
        octaves = fma(c, m, octaves)
    for n in range(0, len(u), WIDE):
        prefetch(next_dispersion, n, WIDE)
        k, ratio = load_whole(tile, _UP_OCTAVES + n, WIDE), load_whole(tile, _UP + n, WIDE)
        up = _log_from_parts(k, ratio) * load_whole(size, n, WIDE)
        store_whole(tile, _UP + n, up)
        down = _log_of_ratio(load_whole(tile, _DOWN + n, WIDE))
        loss += fma(load_whole(tile, _C + n, WIDE), down, up)
    return -total(loss) - LN2 * total(octaves), total(alarm)


@stage
def _noise_tile(problem: Problem, block: Block, s: int, i: int, start: int) -> Any:
    """The log-determinant is a multinomial's terms with a count of one for every gene."""
    tile, u = block.tile, block.u[i, start : start + TILE]
    logp, alarm = 0.0, 0.0
    if problem.overdispersed:
        logp, alarm = _overdispersed_tile(problem, block, u, s, start)
        for n in range(0, len(u) if problem.wanted & DISPERSION else 0, WIDE):
            w, up = load_whole(tile, _W + n, WIDE), load_whole(tile, _UP + n, WIDE)
            store_whole(block.dispersion_slope, start + n, fma(load_whole(u, n, WIDE), w, up))
        if not problem.log_jacobian:
            return logp, alarm
    if problem.log_jacobian:
        counts = tile[_C : _C + min(TILE, problem.counts.shape[1] - start)]
        for n in range(len(counts)):
            counts[n] = 1.0 if problem.overdispersed else counts[n] + 1.0
    target = tile[_DOWN : _DOWN + len(u)] if problem.overdispersed else u
    sums = _multinomial_tile(tile, target, problem.counts[s], start + _AHEAD)
    for n in range(len(u) if problem.overdispersed else 0):
        u[n] += target[n]
    return logp + sums[0], alarm + sums[1]


@stage
def mixture_terms(problem: Problem, block: Block, s: int, i: int) -> Any:
    """The part of logp that depends on the mixture, for sample s in place i of the block.

    Leaves u, and in `baseline` its dot product with each row of `profiles`. Returns NaN if
    the log-space path is needed, and beside it the fingerprint of the counts.
    """
    row, padded = 0 if problem.common_profiles else i, block.u.shape[1]
    logp, alarm, fingerprint = 0.0, 0.0, absorb(np.uint64(0), problem.counts.shape[1])
    for start in range(0, padded, TILE):
        fingerprint = absorb(fingerprint, _fill_tile(problem, block, s, i, row, start))
        sums = _noise_tile(problem, block, s, i, start)
        logp += sums[0]
        alarm += abs(sums[1])
        for j in range(len(block.profiles) if problem.wanted else 0):
            dot = full(0.0, WIDE)
            for g in range(start, min(start + TILE, padded), WIDE):
                profile = load_whole(block.profiles, (j, row, g), WIDE)
                dot = fma(profile, load_whole(block.u, (i, g), WIDE), dot)
            block.baseline[j, i] += total(dot)
    # A huge u means reads where w is so small that sources may have underflowed.
    return (logp if alarm < _ALARM else np.nan), fingerprint

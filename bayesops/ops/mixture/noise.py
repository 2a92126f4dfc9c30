"""The noise models, over one sample's genes.

With r = 1 / dispersion and x = mean / r, the negative binomial log-pmf of a count c is

    -c log(1 + 1/x) - r log(1 + x)   +   lgamma(c + r) - lgamma(r)   -   lgamma(c + 1)
"""

import math
from typing import Any

import numpy as np

from bayesops._cpu import special
from bayesops._cpu.lanes import Lanes
from bayesops._cpu.simd import WIDE, fma, full, lanewise, load, load_padded, store, total
from bayesops._cpu.special import SHIFT, fast_log, fast_log1p
from bayesops.ops.mixture.layout import DISPERSION, LARGEST, SMALLEST, TILE, Block, Problem, stage
from bayesops.ops.mixture.memo import PROJECTION, absorb

# Rows of the dispersion table. R is r + SHIFT.
PHI, SIZE, INVERSE_R, LOG_R, LGAMMA_ORIGIN, DIGAMMA_ORIGIN = range(6)
TABLE_ROWS = 6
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


@lanewise(outputs=TABLE_ROWS)
def _table_column(dispersion: Lanes) -> Any:
    phi = dispersion.at_least(SMALLEST).at_most(1e300)
    r = 1.0 / phi
    constants = (r, 1.0 / (r + SHIFT), fast_log(r + SHIFT))
    return (phi, *constants, *_gamma_terms(r * 0.0, *constants))


@stage
def tabulate_dispersion(dispersion: np.ndarray, row: int, table: np.ndarray) -> Any:
    """Fill the table. Returns the row's least and greatest values, and its fingerprint."""
    least, greatest, fingerprint = np.inf, 0.0, np.uint64(1)
    for value in dispersion[row]:
        least = value if value < least else least
        greatest = value if value > greatest or value != value else greatest
    if len(dispersion) == 1:
        for value in dispersion[0]:
            fingerprint = absorb(fingerprint, value)
    for g in range(0, table.shape[1], WIDE):
        if dispersion.shape[1] == 1:
            column = _table_column(full(dispersion[row, 0], WIDE))
        else:
            column = _table_column(load_padded(dispersion, (row, g), WIDE, 1.0))
        for i in range(TABLE_ROWS):
            store(table, (i, g), column[i])
    return least, greatest, fingerprint


@stage
def gamma_terms(problem: Problem, block: Block, s: int, partial: np.ndarray, row: int) -> float:
    """Sum lgamma(c + r) - lgamma(r). For a `row` of 0 or more, add the dispersion's partial."""
    table, sums = block.dispersion_table, full(0.0, WIDE)
    scale = problem.cotangent[s] if row >= 0 else 0.0
    for g in range(0, problem.counts.shape[1], WIDE):
        r = load(table, (SIZE, g), WIDE)
        value, derivative = _gamma_terms(
            load(problem.counts, (s, g), WIDE),
            r,
            load(table, (INVERSE_R, g), WIDE),
            load(table, (LOG_R, g), WIDE),
        )
        sums += value - load(table, (LGAMMA_ORIGIN, g), WIDE)
        if row >= 0:
            derivative = load(table, (DIGAMMA_ORIGIN, g), WIDE) - derivative
            slope = fma(r, derivative, load(block.dispersion_slope, g, WIDE))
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


@lanewise(outputs=3)
def _negative_binomial(c: Lanes, w: Lanes, exposure: Lanes, phi: Lanes) -> Any:
    """log(1 + x), log(1 + 1/x) and u."""
    mean = w * exposure
    x = mean * phi
    t = x + 1.0
    k, power = special.nearest_power_of_two(t)
    m, scaled = special.scale_to_meet(x, t)
    first, second = t + power, t + scaled
    inverse = 1.0 / (first * second)
    return (
        special.log_from_parts(k, (x + (1.0 - power)) * (second * inverse)),
        special.log_from_parts(m, (1.0 + (x - scaled)) * (first * inverse)),
        (c - mean) / (w * t),
    )


@stage
def _mixture(block: Block, i: int, row: int, g: int) -> Any:
    w = full(_FLOOR, WIDE)
    for j in range(len(block.profiles)):
        w = fma(load(block.profiles, (j, row, g), WIDE), block.gain[j, i], w)
    return w


@stage
def _multinomial_tile(problem: Problem, block: Block, s: int, i: int, row: int, start: int) -> Any:
    """The log-determinant adds one to every count."""
    extra = 1.0 if problem.log_jacobian else 0.0
    logp, alarm, projection = full(0.0, WIDE), full(0.0, WIDE), full(0.0, WIDE)
    for g in range(start, min(start + TILE, problem.counts.shape[1]), WIDE):
        c = load_padded(problem.counts, (s, g), WIDE, -extra)
        projection = fma(c, load(PROJECTION, g - start, WIDE), projection)
        c += extra
        w = _mixture(block, i, row, g)
        u = c / w
        store(block.u, (i, g), u)
        alarm += u
        logp = fma(c, fast_log(w), logp)
    return total(logp), total(alarm), total(projection)


@stage
def _overdispersed_tile(
    problem: Problem, block: Block, s: int, i: int, row: int, start: int
) -> Any:
    table, exposure = block.dispersion_table, problem.exposure[s]
    loss, alarm, projection = full(0.0, WIDE), full(0.0, WIDE), full(0.0, WIDE)
    for g in range(start, min(start + TILE, problem.counts.shape[1]), WIDE):
        c = load(problem.counts, (s, g), WIDE)
        projection = fma(c, load(PROJECTION, g - start, WIDE), projection)
        w = _mixture(block, i, row, g)
        up, down, u = _negative_binomial(c, w, exposure, load(table, (PHI, g), WIDE))
        up *= load(table, (SIZE, g), WIDE)
        loss += fma(c, down, up)
        if problem.wanted & DISPERSION:
            store(block.dispersion_slope, g, fma(u, w, up))
        if problem.log_jacobian:
            # Past the last gene the padding is 0, and so is the term.
            one = load_padded(problem.counts, (s, g), WIDE, -1.0) - c + 1.0
            loss -= one * fast_log(w)
            u += one / w
        store(block.u, (i, g), u)
        alarm += u
    return -total(loss), total(alarm), total(projection)


@stage
def mixture_terms(problem: Problem, block: Block, s: int, i: int) -> Any:
    """The part of logp that depends on the mixture, for sample s in place i of the block.

    Leaves u, and in `baseline` its dot product with each row of `profiles`. Returns NaN if
    the log-space path is needed, and beside it the fingerprint of the counts.
    """
    row, genes = 0 if problem.common_profiles else i, problem.counts.shape[1]
    logp, alarm, fingerprint = 0.0, 0.0, absorb(np.uint64(problem.log_jacobian), genes)
    for start in range(0, genes, TILE):
        if problem.overdispersed:
            sums = _overdispersed_tile(problem, block, s, i, row, start)
        else:
            sums = _multinomial_tile(problem, block, s, i, row, start)
        logp += sums[0]
        alarm += abs(sums[1])
        fingerprint = absorb(fingerprint, sums[2])
        for j in range(len(block.profiles) if problem.wanted else 0):
            dot = full(0.0, WIDE)
            for g in range(start, min(start + TILE, genes), WIDE):
                dot = fma(load(block.profiles, (j, row, g), WIDE), load(block.u, (i, g), WIDE), dot)
            block.baseline[j, i] += total(dot)
    # A huge u means reads where w is so small that sources may have underflowed.
    return (logp if alarm < LARGEST**4 else np.nan), fingerprint

"""The log-gamma terms of the likelihood, and the kernel for those that depend on data alone."""

import math

import numpy as np

from bayesops._cpu import special
from bayesops._cpu.arrays import empty, zeros
from bayesops._cpu.jit import kernel
from bayesops._cpu.lanes import Lanes
from bayesops._cpu.parts import deferred, inlined
from bayesops._cpu.simd import (
    WIDE,
    fma,
    full,
    lanewise,
    load,
    load_padded,
    load_whole,
    nonzero_lanes,
    store,
    store_whole,
    total,
    vectors_for,
)
from bayesops._cpu.special import SHIFT, fast_log, fast_log1p
from bayesops.ops.mixture.layout import (
    FACTORIALS,
    GAMMAS,
    KEPT,
    MULTINOMIAL,
    POISSON,
    POSITIVE,
    READS,
    SATURATED,
    TERMS,
)
from bayesops.ops.mixture.masks import kept_counts

# Rows of the dispersion table: the dispersion phi, r = 1 / phi, 1 / R and log R for R = r + SHIFT,
# and what `_gamma_terms` gives for a count of zero.
PHI, SIZE, INVERSE_R, LOG_R, LGAMMA_ORIGIN, DIGAMMA_ORIGIN = range(6)
TABLE_ROWS = 6


@lanewise(outputs=2)
def _gamma_terms(
    c: Lanes, r: Lanes, inverse_shifted: Lanes, log_shifted: Lanes
) -> tuple[Lanes, Lanes]:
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
def _in_range(dispersion: Lanes) -> tuple[Lanes, Lanes, Lanes]:
    """The dispersion where the formulas hold, its reciprocal, and a flag if it is not positive."""
    phi = dispersion.at_least(1e-30).at_most(1e38 if dispersion.is_single else 1e300)
    return phi, 1.0 / phi, (dispersion <= 0.0).select(phi, 0.0)


@deferred
def read_dispersion(dispersion: np.ndarray, row: int, table: np.ndarray) -> float:
    """Fill PHI and SIZE. Returns the dispersions' sum, or -1 if one is 0 or less."""
    invalid = sums = wide = vectors_for(table)[2]
    for g in range(0, table.shape[1], len(wide)):
        if dispersion.shape[1] == 1:
            phi, r, bad = _in_range(full(dispersion[row, 0], wide))
        else:
            phi, r, bad = _in_range(load_padded(dispersion, (row, g), wide, 1.0))
        store_whole(table, (PHI, g), phi)
        store_whole(table, (SIZE, g), r)
        invalid, sums = invalid + bad, sums + phi
    table[LOG_R, :1] = np.nan  # the other rows wait until `gamma_terms` needs them
    return total(sums) if total(invalid) == 0 else -1.0


@lanewise(outputs=4)
def _gamma_constants(r: Lanes) -> tuple[Lanes, ...]:
    constants = (1.0 / (r + SHIFT), fast_log(r + SHIFT))
    return (*constants, *_gamma_terms(r * 0.0, r, *constants))


@deferred
def gamma_terms(
    counts: np.ndarray,
    mask: np.ndarray,
    s: int,
    table: np.ndarray,
    slopes: np.ndarray,
    partial: np.ndarray,
    scale: float,
) -> float:
    """Sum lgamma(c + r) - lgamma(r) over sample s. Unless `partial` is empty, add to it.

    `slopes` holds the dispersion times the part of its partial that depends on the mean.
    """
    sums = full(0.0, WIDE)
    if table.shape[1] and np.isnan(table[LOG_R, 0]):
        for g in range(0, table.shape[1], WIDE):
            for n, column in enumerate(_gamma_constants(load_whole(table, (SIZE, g), WIDE))):
                store_whole(table, (INVERSE_R + n, g), column)
    for g in range(0, counts.shape[1], WIDE):
        r = load_whole(table, (SIZE, g), WIDE)
        value, derivative = _gamma_terms(
            kept_counts(counts, mask, s, g, sums),
            r,
            load_whole(table, (INVERSE_R, g), WIDE),
            load_whole(table, (LOG_R, g), WIDE),
        )
        sums += value - load_whole(table, (LGAMMA_ORIGIN, g), WIDE)
        if len(partial):
            derivative = load_whole(table, (DIGAMMA_ORIGIN, g), WIDE) - derivative
            slope = fma(r, derivative, load_whole(slopes, g, WIDE))
            store(partial, g, fma(slope, r * scale, load(partial, g, WIDE)))
    return total(sums)


@lanewise
def _log_factorial(c: Lanes) -> Lanes:
    return (c < 0.0).select(math.inf, c.equals(0.0).select(0.0, special.lgamma(c + 1.0)))


@lanewise
def _saturated_multinomial(c: Lanes, inverse_reads: Lanes) -> Lanes:
    return (c > 0.0).select(c * fast_log(c * inverse_reads), 0.0)


@lanewise
def _saturated_negative_binomial(c: Lanes, phi: Lanes, r: Lanes) -> Lanes:
    return (c > 0.0).select(-c.fma(fast_log1p(r / c), r * fast_log1p(c * phi)), 0.0)


@deferred
def _saturated(
    counts: np.ndarray, mask: np.ndarray, s: int, table: np.ndarray, reads: float
) -> float:
    """The terms that depend on the means, if each were its count."""
    sums = full(0.0, WIDE)
    for g in range(0, counts.shape[1], WIDE):
        c = kept_counts(counts, mask, s, g, sums)
        if table.shape[1]:
            phi, r = load_whole(table, (PHI, g), WIDE), load_whole(table, (SIZE, g), WIDE)
            sums += _saturated_negative_binomial(c, phi, r)
        else:
            sums += _saturated_multinomial(c, 1.0 / reads)
    return total(sums)


@inlined
def _kept_genes(mask: np.ndarray) -> int:
    kept = 0
    for g in range(len(mask)):
        kept += mask[g] != 0
    return kept


@kernel
def data_terms(
    counts: np.ndarray, mask: np.ndarray, dispersion: np.ndarray, noise: int, saturated: bool
) -> tuple[np.ndarray]:
    """The columns that layout.py lists. `dispersion` has no rows unless it is fixed."""
    samples, genes = counts.shape
    terms, nothing = zeros((samples, TERMS), np.float64), empty((0,), np.float64)
    table = empty((TABLE_ROWS, genes + -genes % WIDE if len(dispersion) else 0), np.float64)
    is_positive = True
    for s in range(samples):
        logs, sums = full(0.0, WIDE), full(0.0, WIDE)
        for g in range(0, genes, WIDE):
            c = kept_counts(counts, mask, s, g, sums)
            if nonzero_lanes(c):
                logs += _log_factorial(c)
                sums += c
        reads = total(sums)
        terms[s, FACTORIALS], terms[s, READS] = -total(logs), reads
        terms[s, KEPT] = _kept_genes(mask[s]) if len(mask) else genes
        if noise == MULTINOMIAL and total(logs) != np.inf:
            terms[s, FACTORIALS] += math.lgamma(reads + 1.0)
        if s < len(dispersion):
            is_positive = read_dispersion(dispersion, s, table) >= 0
        terms[s, POSITIVE] = is_positive
        if len(dispersion):
            terms[s, GAMMAS] = gamma_terms(counts, mask, s, table, nothing, nothing, 0.0)
        if saturated:
            at_the_counts = _saturated(counts, mask, s, table, reads)
            if noise == POISSON and reads > 0:
                at_the_counts += reads * math.log(reads) - reads
            terms[s, SATURATED] = terms[s, FACTORIALS] + terms[s, GAMMAS] + at_the_counts
    return (terms,)

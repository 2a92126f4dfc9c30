"""The CPU kernel for sparse counts: the multinomial and the Poisson, with profiles in common.

A cell of zero adds nothing to the multinomial, and the Poisson needs only the sum of the means. So
the work is J steps for each non-zero count, and J for each sample and each gene. With p for the
profiles, normalised if they are to be, the derivative of logp with respect to p[j, g] is

    weights[j] * c / w[g]  -  baseline[j]

The baseline comes from the normalising, or else from the sum of the means. layout.py has the terms.
"""

import math
from typing import NamedTuple

import numpy as np

from bayesops._cpu import special
from bayesops._cpu.arrays import empty, read_only, zeros
from bayesops._cpu.jit import kernel
from bayesops._cpu.lanes import Lanes
from bayesops._cpu.parts import deferred, inlined
from bayesops._cpu.simd import (
    REGISTER,
    WIDE,
    fma,
    full,
    lanewise,
    load,
    load_padded,
    load_whole,
    lowest_bit,
    nonzero_lanes,
    store,
    store_whole,
    total,
)
from bayesops.ops.mixture.layout import (
    DOUBLE_LIMITS,
    EXPOSURE,
    FACTORIALS,
    OFFSET,
    READS,
    WEIGHTS,
    at,
    keep_finite,
)
from bayesops.ops.mixture.log_space import capped_exp, log_add
from bayesops.ops.mixture.profiles import finite_exp

type _Cells = tuple[np.ndarray, np.ndarray]  # a sample's non-zero counts: their genes and values


class _Work(NamedTuple):
    """The arguments, the partials and the scratch. Rows of sources are padded to whole vectors."""

    weights: np.ndarray
    given: np.ndarray  # (J or 1, G): the offset or the profiles
    exposure: np.ndarray  # empty for the multinomial
    terms: np.ndarray
    cotangent: np.ndarray
    wanted: int
    is_compressed: bool
    takes_profiles: bool
    normalize: bool
    by_weights: np.ndarray
    by_given: np.ndarray
    by_exposure: np.ndarray
    p: np.ndarray  # (G, J)
    by_p: np.ndarray  # (G, J): its partial, less the baselines
    sums: np.ndarray  # (J,): of p over the genes
    log_totals: np.ndarray  # (J,): of what each source was divided by
    baselines: np.ndarray  # (J,): summed over the samples
    gain: np.ndarray  # (J,): one sample's weights
    row: np.ndarray  # (G,): a source, or what one sample has for each of its cells


@deferred
def _read_sources(work: _Work) -> float:
    """Fill p, `sums` and `log_totals`. Returns the largest sum, or -1 if a profile is negative."""
    given, row, largest = work.given, work.row, 0.0
    for j in range(work.weights.shape[1]):
        source, peak, running = given[at(given, 0, j)], 0.0, full(0.0, WIDE)
        if work.normalize and not work.takes_profiles:
            peak = -np.inf
            for logit in source:
                peak = logit if logit > peak else peak
        for g in range(0, len(source), WIDE):
            if work.takes_profiles:
                entries = load(source, g, WIDE)
                if nonzero_lanes(_is_negative(entries)):
                    return -1.0
            else:
                entries = finite_exp(load_padded(source, g, WIDE, -np.inf) - peak)
            store(row, g, entries)
            running += entries
        divisor = total(running) if work.normalize else 1.0
        for g in range(len(source)):
            work.p[g, j] = row[g] / divisor
        work.log_totals[j] = peak + math.log(divisor)
        work.sums[j] = 1.0 if work.normalize else total(running)
        largest = largest if work.sums[j] <= largest else work.sums[j]
    return largest


@lanewise
def _is_negative(x: Lanes) -> Lanes:
    return (x < 0.0).select(1.0, 0.0)


@lanewise
def _is_too_large(weight: Lanes) -> Lanes:
    return (weight < DOUBLE_LIMITS.largest).select(0.0, 1.0)


@lanewise(outputs=2)
def _term_and_slope(c: Lanes, w: Lanes) -> tuple[Lanes, Lanes]:
    """The term is NaN where w is so small that a source may have underflowed."""
    return (w > DOUBLE_LIMITS.floor).select(c * special.fast_log(w), math.nan), c / w


@inlined
def _add_cells(work: _Work, cells: _Cells) -> float:
    """Sum c log w, and leave each c / w in `row`."""
    (genes, values), p, gain, w = cells, work.p, work.gain, work.row[: len(cells[0])]
    for n in range(len(genes)):
        products = full(0.0, REGISTER)
        for j in range(0, len(gain), REGISTER):
            sources = load_whole(p, (genes[n], j), REGISTER)
            products = fma(sources, load_whole(gain, j, REGISTER), products)
        w[n] = total(products)
    logp = full(0.0, REGISTER)
    for n in range(0, len(genes), REGISTER):
        term, slope = _term_and_slope(load(values, n, REGISTER), load_padded(w, n, REGISTER, 1.0))
        store_whole(work.row, n, slope)
        logp += term
    return total(logp)


@inlined
def _pull_back_cells(work: _Work, genes: np.ndarray, s: int) -> None:
    scale, slopes = work.cotangent[s], work.row
    for j in range(0, len(work.gain), REGISTER):
        dots, gain = full(0.0, REGISTER), load_whole(work.gain, j, REGISTER) * scale
        for n in range(len(genes)):
            place, slope = (genes[n], j), slopes[n]
            dots = fma(load_whole(work.p, place, REGISTER), slope, dots)
            if work.wanted & OFFSET:
                earlier = load_whole(work.by_p, place, REGISTER)
                store_whole(work.by_p, place, fma(gain, slope, earlier))
        if work.wanted & WEIGHTS:
            store(work.by_weights, (s, j), dots * scale)
        if work.normalize:
            store_whole(work.baselines, j, fma(gain, dots, load_whole(work.baselines, j, REGISTER)))


@inlined
def _log_p(work: _Work, j: int, g: int) -> float:
    entry = work.given[at(work.given, 0, j), g]
    return (math.log(entry) if work.takes_profiles else entry) - work.log_totals[j]


@deferred
def _add_cells_in_log_space(work: _Work, cells: _Cells, s: int) -> float:
    """Sum c log w, and leave each log w in `row`."""
    (genes, values), logp = cells, 0.0
    for n in range(len(genes)):
        work.row[n] = -np.inf
        for j in range(work.weights.shape[1]):
            part = math.log(work.weights[s, j]) + _log_p(work, j, genes[n])
            work.row[n] = log_add(work.row[n], part) if part == part else np.nan
        logp += values[n] * work.row[n]
    return logp


@deferred
def _pull_back_in_log_space(work: _Work, cells: _Cells, s: int) -> None:
    (genes, values), scale = cells, work.cotangent[s]
    for j in range(work.weights.shape[1]):
        log_weight = math.log(work.weights[s, j])
        for n in range(len(genes)):
            reads, log_w, g = scale * values[n], work.row[n], genes[n]
            log_ratio = _log_p(work, j, g) - log_w
            by_logit = by_entry = reads * capped_exp(log_weight + log_ratio)
            if work.takes_profiles:
                by_entry = reads * capped_exp(log_weight - work.log_totals[j] - log_w)
            if work.wanted & WEIGHTS:
                work.by_weights[s, j] += reads * capped_exp(log_ratio)
            if work.wanted & OFFSET:
                work.by_given[at(work.by_given, 0, j), g] += by_entry
            if work.normalize:
                work.baselines[j] += by_logit


@lanewise
def _product(a: Lanes, b: Lanes) -> Lanes:
    """Zero if `a` is, even where `b` has overflowed."""
    return a.equals(0.0).select(0.0, a * b)


@inlined
def _pull_back_means(work: _Work, s: int, w_sum: float) -> None:
    """The partials of the Poisson's other terms, reads * log(exposure) - exposure * w_sum."""
    scale, exposure, reads = work.cotangent[s], work.exposure[s], work.terms[s, READS]
    if work.wanted & EXPOSURE:
        work.by_exposure[s] = scale * ((reads / exposure if reads else 0.0) - w_sum)
    rate = full(scale * exposure, REGISTER)
    for j in range(0, len(work.gain), REGISTER):
        if work.wanted & WEIGHTS:
            by_mean = _product(rate, load_whole(work.sums, j, REGISTER))
            store(work.by_weights, (s, j), load(work.by_weights, (s, j), REGISTER) - by_mean)
        if not work.normalize:
            earlier = load_whole(work.baselines, j, REGISTER)
            store_whole(work.baselines, j, fma(load_whole(work.gain, j, REGISTER), rate, earlier))


@inlined
def _sample(work: _Work, cells: _Cells, s: int, in_range: bool) -> float:
    negative = large = means = full(0.0, REGISTER)
    for j in range(0, len(work.gain), REGISTER):
        weights = load(work.weights, (s, j), REGISTER)
        store_whole(work.gain, j, weights)
        negative, large = negative + _is_negative(weights), large + _is_too_large(weights)
        means += _product(weights, load_whole(work.sums, j, REGISTER))
    logp, w_sum, is_poisson = work.terms[s, FACTORIALS], total(means), len(work.exposure) > 0
    if logp == -np.inf or nonzero_lanes(negative) or (is_poisson and work.exposure[s] < 0):
        return -np.inf
    if is_poisson:
        exposure, reads = work.exposure[s], work.terms[s, READS]
        logp += _product(reads, math.log(exposure)) - _product(exposure, w_sum)

    of_cells = _add_cells(work, cells) if in_range and not nonzero_lanes(large) else np.nan
    in_log_space = not math.isfinite(of_cells)
    logp += _add_cells_in_log_space(work, cells, s) if in_log_space else of_cells
    if work.wanted and logp != -np.inf:
        if in_log_space:
            _pull_back_in_log_space(work, cells, s)
        else:
            _pull_back_cells(work, cells[0], s)
        if is_poisson:
            _pull_back_means(work, s, w_sum)
    return logp


@deferred
def _pull_back_sources(work: _Work) -> None:
    for j in range(work.weights.shape[1]):
        out, factor = work.by_given[at(work.by_given, 0, j)], math.exp(-work.log_totals[j])
        for g in range(len(out)):
            slope = work.by_p[g, j] - work.baselines[j]
            out[g] += _product(slope, factor if work.takes_profiles else work.p[g, j])


@deferred
def _find_nonzeros(counts: np.ndarray, found: _Cells) -> float:
    """Fill `found` from a dense row, and say how many there are."""
    n = 0
    for start in range(0, len(counts), WIDE):
        lanes = nonzero_lanes(load(counts, start, WIDE))
        while lanes:
            g = start + lowest_bit(lanes)
            found[0][n], found[1][n] = g, counts[g]
            n, lanes = n + 1, lanes & (lanes - 1)
    return float(n)


@deferred
def _fill(work: _Work, counts: np.ndarray, stored: _Cells, found: _Cells, logp: np.ndarray) -> None:
    """Unless the counts are compressed, `stored` shows what is `found` in each row."""
    largest_sum = _read_sources(work)
    in_range = largest_sum < DOUBLE_LIMITS.widest_total
    for s in range(len(logp)):
        if work.is_compressed:
            start, stop = int(counts[s, 0]), int(counts[s, 1])
        else:
            start, stop = 0, int(_find_nonzeros(counts[s], found))
        cells = stored[0][start:stop], stored[1][start:stop]
        logp[s] = -np.inf if largest_sum < 0 else _sample(work, cells, s, in_range)
    if work.wanted & OFFSET:
        _pull_back_sources(work)


@kernel
def evaluate(
    weights: np.ndarray,
    given: np.ndarray,
    exposure: np.ndarray,
    counts: np.ndarray,
    terms: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
    cotangent: np.ndarray,
    wanted: int,
    is_compressed: bool,
    takes_profiles: bool,
    normalize: bool,
    steepest: float,
) -> tuple[np.ndarray, ...]:
    """The partials of the first three arguments, and logp.

    If they are compressed, `counts` has each sample's start and stop in `columns` and `values`.
    """
    (samples, sources), genes = weights.shape, given.shape[1]
    padded, dense_length = sources + -sources % REGISTER, 0 if is_compressed else genes
    by_weights = zeros(weights.shape if wanted & WEIGHTS else (0, 0), np.float64)
    by_given = zeros(given.shape if wanted & OFFSET else (0, 0), np.float64)
    by_exposure = zeros((samples if wanted & EXPOSURE else 0,), np.float64)
    by_p = zeros((genes if wanted & OFFSET else 0, padded), np.float64)
    found = empty((dense_length,), np.int32), empty((dense_length,), np.float64)
    work = _Work(
        weights=weights,
        given=given,
        exposure=exposure,
        terms=terms,
        cotangent=cotangent,
        wanted=wanted,
        is_compressed=is_compressed,
        takes_profiles=takes_profiles,
        normalize=normalize,
        by_weights=by_weights,
        by_given=by_given,
        by_exposure=by_exposure,
        p=zeros((genes, padded), np.float64),
        by_p=by_p,
        sums=zeros((padded,), np.float64),
        log_totals=zeros((sources,), np.float64),
        baselines=zeros((padded,), np.float64),
        gain=empty((padded,), np.float64),
        row=empty((genes + REGISTER,), np.float64),
    )
    logp = empty((samples,), np.float64)
    stored = (columns, values) if is_compressed else (read_only(found[0]), read_only(found[1]))
    _fill(work, counts, stored, found, logp)
    keep_finite(by_weights, steepest)
    keep_finite(by_given, steepest)
    return by_weights, by_given, by_exposure, logp

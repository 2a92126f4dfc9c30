"""The noise models, over one sample's genes.

With r = 1 / dispersion and x = mean / r, the negative binomial log-pmf of a count c is

    -c log(1 + 1/x) - r log(1 + x)   +   lgamma(c + r) - lgamma(r)   -   lgamma(c + 1)

The multinomial's terms are c log w. The Poisson has the same, and others that depend on w only
through its sum.

In float32 such terms would cancel against the log-gammas, and leave few digits. There each term is
the deviance from a mean equal to the count, which is small, and whose error is of second order in
the mean's (Loader 2000, "Fast and accurate computation of binomial probabilities"). The
multinomial's deviance is that of a Poisson whose means add up to the sample's reads.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bayesops._cpu import special
from bayesops._cpu.lanes import Lanes
from bayesops._cpu.parts import by_precision, deferred, inlined
from bayesops._cpu.simd import (
    WIDE,
    fma,
    full,
    lanewise,
    load,
    load_whole,
    prefetch,
    store_whole,
    total,
    vectors_for,
)
from bayesops._cpu.special import LN2, single_log_of_quotient
from bayesops.ops.mixture import masks
from bayesops.ops.mixture.gammas import PHI, SIZE
from bayesops.ops.mixture.layout import (
    DISPERSION,
    DOUBLE_LIMITS,
    MULTINOMIAL,
    NEGATIVE_BINOMIAL,
    PAIR,
    POISSON,
    READS,
    SINGLE_LIMITS,
    TILE,
    Block,
    Problem,
    limits_for,
    profile_row,
)

# Stretches of the tile scratch, staggered so that they do not compete for cache sets. They hold
# c, w, the two parts of a logarithm, and the ratio of a second one.
_C, _W, _RATIO, _EXPONENT, _OTHER_RATIO, TILE_SCRATCH = (n * (TILE + 64) for n in range(6))
_AHEAD = TILE  # counts this far on, perhaps in the next row, are fetched while a tile is computed

type _Cells = tuple[np.ndarray, np.ndarray, np.ndarray]  # a tile's counts, w and u
type _Sums = tuple[float, float]  # of a tile's terms, and of its u


class _Scale(NamedTuple):
    """What a sample's terms take from W, the sum of w over its kept cells."""

    depth: float  # a cell's mean is this times w
    logp: float  # the terms that depend on w through W alone
    slope: float  # their derivative, which adds to u in every kept cell


# A logarithm is k log(2) + log((1 + ratio) / (1 - ratio)). The ratio and the polynomial are found
# apart: one long chain of dependent instructions would leave the processor idle.
@lanewise(outputs=3)
def _log_parts(c: Lanes, w: Lanes) -> tuple[Lanes, Lanes, Lanes]:
    """Those of log w, and c / w. The two quotients share one division."""
    k, mantissa = special.exponent_and_mantissa(w)
    inverse = 1.0 / mantissa.fma(w, w)
    return k, (mantissa - 1.0) * w * inverse, c.fma(mantissa, c) * inverse


@lanewise(outputs=4)
def _log1p_parts(x: Lanes, t: Lanes) -> tuple[Lanes, Lanes, Lanes, Lanes]:
    """Those of log(1 + x) and of log(1 + 1/x), where t is 1 + x."""
    k, power = special.nearest_power_of_two(t)
    m, scaled = special.scale_to_meet(x, t)
    return k, (x + (1.0 - power)) / (t + power), m, (1.0 + (x - scaled)) / (t + scaled)


_log_of_ratio = lanewise(special.log_of_ratio)
_log_from_parts = lanewise(special.log_from_parts)


@inlined
def _cells(problem: Problem, block: Block, s: int, i: int, start: int) -> _Cells:
    """A mixture that went by products is in u, until the slopes replace it."""
    counts, u = problem.counts[s, start:], block.u[i, start : start + TILE]
    if problem.by_products:
        return counts, u, u
    tile, row = block.tile, profile_row(problem, i)
    wide = vectors_for(tile)[2]
    if len(block.profiles) == 0:
        tile[_W : _W + TILE] = 0.0
    for j in range(0, len(block.profiles), 2):  # two sources at a time
        k = min(j + 1, len(block.profiles) - 1)
        gain, other_gain = block.gain[j, i], block.gain[k, i] if k > j else 0.0
        for n in range(0, len(u), len(wide)):
            w = load_whole(tile, _W + n, wide) if j else wide
            w = fma(load_whole(block.profiles, (j, row, start + n), wide), gain, w)
            w = fma(load_whole(block.profiles, (k, row, start + n), wide), other_gain, w)
            store_whole(tile, _W + n, w)
    return counts, tile[_W : _W + TILE], u


@inlined
def _multinomial_loop(
    problem: Problem, cells: _Cells, s: int, start: int, shift: float, plain: bool
) -> _Sums:
    counts, mixture, u = cells
    exponents = slopes = logp = earlier_c = earlier_ratio = full(0.0, PAIR)
    for n in range(0, len(u), PAIR):
        c, w = load(counts, n, PAIR), load_whole(mixture, n, PAIR) + DOUBLE_LIMITS.floor
        prefetch(counts, _AHEAD + n, PAIR)
        shifts = full(shift, PAIR)
        if not plain and problem.is_masked:
            c, shifts = masks.leave_out(problem, s, start + n, c, shifts)
        k, ratio, slope = _log_parts(c, w)
        store_whole(u, n, slope if plain else slope + shifts)
        slopes += slope
        exponents = fma(c, k, exponents)
        # The polynomial of the step before fills the wait for this step's division.
        logp = fma(earlier_c, _log_of_ratio(earlier_ratio), logp)
        earlier_c, earlier_ratio = c, ratio
    logp = fma(earlier_c, _log_of_ratio(earlier_ratio), logp)
    return total(fma(exponents, LN2, logp)), total(slopes)


@inlined
def _multinomial_tile(problem: Problem, cells: _Cells, s: int, start: int, shift: float) -> _Sums:
    """Sum c log w and c / w, and fill u with c / w + shift."""
    # With a constant flag each call gets its own loop, and the plain one has no extra steps.
    if problem.is_masked or shift != 0:
        return _multinomial_loop(problem, cells, s, start, shift, False)
    return _multinomial_loop(problem, cells, s, start, shift, True)


@inlined
def _negative_binomial_divisions(
    problem: Problem, block: Block, cells: _Cells, s: int, start: int, is_masked: bool
) -> tuple[float, float]:
    """Fill u and the parts of both logarithms. Returns the sums of c * other_k and of u."""
    tile, phi, (counts, mixture, u) = block.tile, block.dispersion_table[PHI, start:], cells
    exposure, exponents, slopes = full(problem.exposure[s], PAIR), full(0.0, PAIR), full(0.0, PAIR)
    for n in range(0, len(u), PAIR):
        c, w = load(counts, n, PAIR), load_whole(mixture, n, PAIR) + DOUBLE_LIMITS.floor
        prefetch(counts, _AHEAD + n, PAIR)
        mean = w * exposure
        if is_masked:
            c, mean = masks.leave_out(problem, s, start + n, c, mean)
        store_whole(tile, _C + n, c)
        store_whole(tile, _W + n, w)
        x = mean * load_whole(phi, n, PAIR)
        t = x + 1.0
        k, ratio, other_k, other_ratio = _log1p_parts(x, t)
        slope = (c - mean) / (w * t)
        store_whole(u, n, slope)
        store_whole(tile, _RATIO + n, ratio)
        store_whole(tile, _EXPONENT + n, k)
        store_whole(tile, _OTHER_RATIO + n, other_ratio)
        slopes += slope
        exponents = fma(c, other_k, exponents)
    return total(exponents), total(slopes)


@inlined
def _negative_binomial_tile(
    problem: Problem, block: Block, cells: _Cells, s: int, start: int
) -> _Sums:
    """Sum the terms with x. Leaves r log(1 + x) in the tile, in place of its ratio."""
    if problem.is_masked:  # a constant flag, as in `_multinomial_tile`
        exponents, slopes = _negative_binomial_divisions(problem, block, cells, s, start, True)
    else:
        exponents, slopes = _negative_binomial_divisions(problem, block, cells, s, start, False)
    tile, size, loss = block.tile, block.dispersion_table[SIZE, start:], full(0.0, WIDE)
    has_next = len(problem.dispersion) > s + 1
    next_dispersion = problem.dispersion[s + 1, start:] if has_next else size
    for n in range(0, len(cells[2]), WIDE):
        prefetch(next_dispersion, n, WIDE)
        k, ratio = load_whole(tile, _EXPONENT + n, WIDE), load_whole(tile, _RATIO + n, WIDE)
        size_term = _log_from_parts(k, ratio) * load_whole(size, n, WIDE)
        store_whole(tile, _RATIO + n, size_term)
        per_read = _log_of_ratio(load_whole(tile, _OTHER_RATIO + n, WIDE))
        loss += fma(load_whole(tile, _C + n, WIDE), per_read, size_term)
    return -total(loss) - LN2 * exponents, slopes


@inlined
def _without_dispersion(
    problem: Problem, block: Block, cells: _Cells, s: int, start: int, scale: _Scale
) -> _Sums:
    return _multinomial_tile(problem, cells, s, start, scale.slope)


@inlined
def _with_dispersion(
    problem: Problem, block: Block, cells: _Cells, s: int, start: int, scale: _Scale
) -> _Sums:
    tile, u = block.tile, cells[2]
    sums = _negative_binomial_tile(problem, block, cells, s, start)
    if problem.wanted & DISPERSION:
        for n in range(0, len(u), WIDE):
            w, size_term = load_whole(tile, _W + n, WIDE), load_whole(tile, _RATIO + n, WIDE)
            slope = fma(load_whole(u, n, WIDE), w, size_term)
            store_whole(block.dispersion_slope, start + n, slope)
    return sums


@inlined
def _with_log_determinant(
    problem: Problem, block: Block, cells: _Cells, s: int, start: int, scale: _Scale
) -> _Sums:
    """The log-determinant is a multinomial's terms with a count of one for every gene."""
    tile, (counts, mixture, u) = block.tile, cells
    overdispersed, logp, slopes = problem.noise == NEGATIVE_BINOMIAL, 0.0, 0.0
    if overdispersed:
        logp, slopes = _with_dispersion(problem, block, cells, s, start, scale)
        mixture = tile[_W : _W + TILE]
    raised = tile[_C : _C + min(TILE, len(counts))]
    for n in range(len(raised)):
        raised[n] = 1.0 if overdispersed else counts[n] + 1.0
    target = tile[_OTHER_RATIO : _OTHER_RATIO + len(u)] if overdispersed else u
    sums = _multinomial_tile(problem, (raised, mixture, target), s, start, scale.slope)
    if overdispersed:
        for n in range(len(u)):
            u[n] += target[n]
    return logp + sums[0], slopes + sums[1]


@lanewise(outputs=2)
def _poisson_deviance(c: Lanes, w: Lanes, depth: Lanes) -> tuple[Lanes, Lanes]:
    """The term, and c / w - depth. Near a fit those two are close, and would lose digits."""
    mean, excess, floor = w * depth, w.fma(depth, -c), SINGLE_LIMITS.floor
    return c.fma(single_log_of_quotient(mean + floor, c + floor, excess), -excess), -excess / w


@lanewise(outputs=2)
def _negative_binomial_deviance(
    c: Lanes, w: Lanes, exposure: Lanes, phi: Lanes, r: Lanes
) -> tuple[Lanes, Lanes]:
    mean, excess, floor = w * exposure, w.fma(exposure, -c), SINGLE_LIMITS.floor
    t, at_count = mean.fma(phi, 1.0), c.fma(phi, 1.0)
    odds = single_log_of_quotient(mean.fma(at_count, floor), c.fma(t, floor), excess)
    return c * odds - r * single_log_of_quotient(t, at_count, excess * phi), -excess / (w * t)


@inlined
def _single_tile(
    problem: Problem, block: Block, cells: _Cells, s: int, start: int, scale: _Scale
) -> _Sums:
    (counts, mixture, u), table = cells, block.dispersion_table
    logp = slopes = pair = vectors_for(u)[1]
    for n in range(0, len(u), len(pair)):
        c, w = load(counts, n, pair), load_whole(mixture, n, pair) + SINGLE_LIMITS.floor
        prefetch(counts, 2 * _AHEAD + n, pair)
        depth = full(scale.depth, pair)
        if problem.is_masked:
            c, depth = masks.leave_out(problem, s, start + n, c, depth)
        if problem.noise == NEGATIVE_BINOMIAL:
            phi = load_whole(table, (PHI, start + n), pair)
            r = load_whole(table, (SIZE, start + n), pair)
            term, slope = _negative_binomial_deviance(c, w, depth, phi, r)
        else:
            term, slope = _poisson_deviance(c, w, depth)
        store_whole(u, n, slope)
        logp, slopes = logp + term, slopes + slope
    return total(logp), total(slopes)


@inlined
def _scale(problem: Problem, block: Block, s: int, i: int, w_sum: float) -> _Scale:
    by_deviance, reads = block.u.itemsize == 4, problem.terms[s, READS]
    depth = reads if problem.noise == MULTINOMIAL else np.float64(problem.exposure[s])
    subtracts_means = problem.noise == POISSON and not by_deviance  # a deviance has them already
    power, share = masks.conditioning_power(problem, s), w_sum
    if power != 0 or (problem.is_masked and subtracts_means):
        share = masks.kept_share(problem, block, s, i)

    if subtracts_means:
        return _Scale(depth, reads * math.log(depth) - depth * share, -depth)
    if power == 0:
        # The deviance takes the mixture to sum to one, which the weights need not do.
        is_assumed = by_deviance and problem.noise == MULTINOMIAL
        return _Scale(depth, reads * (share - 1) if is_assumed else 0.0, 0.0)
    if not share > limits_for(block.u).least_scale:
        return _Scale(depth, np.nan, 0.0)
    if by_deviance:
        return _Scale(reads / share, 0.0, 0.0)
    return _Scale(depth, -power * math.log(share), -power / share)


@inlined
def _add_dots(problem: Problem, block: Block, i: int, start: int, stop: int) -> None:
    row, zero = profile_row(problem, i), vectors_for(block.u)[2]
    for j in range(len(block.profiles)):
        dot = zero
        for g in range(start, stop, len(zero)):
            profile = load_whole(block.profiles, (j, row, g), zero)
            dot = fma(profile, load_whole(block.u, (i, g), zero), dot)
        block.dots[i, j] += total(dot)


def _over_tiles(noise_tile: Callable[..., _Sums]) -> Callable[..., float]:
    @inlined
    def terms(problem: Problem, block: Block, s: int, i: int, w_sum: float) -> float:
        scale, genes = _scale(problem, block, s, i, w_sum), block.u.shape[1]
        logp, steepness = scale.logp, 0.0
        for start in range(0, genes, TILE):
            cells = _cells(problem, block, s, i, start)
            of_tile, slopes = noise_tile(problem, block, cells, s, start, scale)
            logp += of_tile
            steepness += abs(slopes)
            if problem.wanted and not problem.by_products:
                _add_dots(problem, block, i, start, min(start + TILE, genes))
        return logp if steepness < limits_for(block.u).steepest and math.isfinite(logp) else np.nan

    return terms


_plain_tiles, _overdispersed_tiles = _over_tiles(_without_dispersion), _over_tiles(_with_dispersion)
_jacobian_tiles, _single_tiles = _over_tiles(_with_log_determinant), _over_tiles(_single_tile)


@deferred
def _plain_terms(problem: Problem, block: Block, s: int, i: int, w_sum: float) -> float:
    return _plain_tiles(problem, block, s, i, w_sum)


@deferred
def _overdispersed_terms(problem: Problem, block: Block, s: int, i: int, w_sum: float) -> float:
    return _overdispersed_tiles(problem, block, s, i, w_sum)


@deferred
def _jacobian_terms(problem: Problem, block: Block, s: int, i: int, w_sum: float) -> float:
    return _jacobian_tiles(problem, block, s, i, w_sum)


@inlined
def _double_terms(problem: Problem, block: Block, s: int, i: int, w_sum: float) -> float:
    if problem.log_jacobian:
        return _jacobian_terms(problem, block, s, i, w_sum)
    if problem.noise == NEGATIVE_BINOMIAL:
        return _overdispersed_terms(problem, block, s, i, w_sum)
    return _plain_terms(problem, block, s, i, w_sum)


_terms = by_precision(_double_terms, _single_tiles)


@inlined
def mixture_terms(problem: Problem, block: Block, s: int, i: int, w_sum: float) -> float:
    """The part of logp that depends on the mixture, for sample s in place i of the block.

    Leaves u, and its `dots` unless they go by products. NaN asks for the log-space path.
    """
    return _terms(block.u, problem, block, s, i, w_sum)

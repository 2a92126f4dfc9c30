"""The slow path, for a sample whose probabilities leave the range of the vector path.

It keeps log p, log w and the log of the damping, and writes the derivative of logp with respect
to w as

    u = (c damping + jacobian) / w  -  exposure damping  -  power / W

`damping` is 1 / (1 + mean * dispersion), or 1 without a dispersion. `jacobian` is 1 with the
log-determinant, and otherwise 0. The multinomial has no exposure. For the last term, see masks.py.
"""

import math
from typing import NamedTuple

import numpy as np

from bayesops._cpu.parts import deferred, inlined
from bayesops.ops.mixture.gammas import PHI
from bayesops.ops.mixture.layout import (
    DISPERSION,
    EXPOSURE,
    MULTINOMIAL,
    NEGATIVE_BINOMIAL,
    OFFSET,
    POISSON,
    WEIGHTS,
    Block,
    Problem,
    Results,
    at,
)
from bayesops.ops.mixture.masks import conditioning_power

_LARGEST_EXPONENT = 680.0  # leaves room for a factor of 1e12 reads
_DAMPING, _MIXTURE = -2, -1  # the rows of `Block.logs` after those of the sources


class _Sample(NamedTuple):
    log_exposure: float
    power: float
    log_share: float  # log W


@inlined
def log_add(a: float, b: float) -> float:
    if a == -np.inf or b == -np.inf:
        return b if a == -np.inf else a
    return max(a, b) + math.log1p(math.exp(-abs(a - b)))


@inlined
def capped_exp(x: float) -> float:
    """The true slope at a weight or profile of zero can overflow."""
    return math.exp(_LARGEST_EXPONENT if x > _LARGEST_EXPONENT else x)


@inlined
def _is_kept(problem: Problem, s: int, g: int) -> bool:
    return not problem.is_masked or problem.mask[s, g] != 0


@inlined
def _latent_logit(problem: Problem, s: int, j: int, g: int) -> float:
    """One entry of latents @ basis."""
    basis, logit = problem.basis, 0.0
    for k in range(basis.shape[1]):
        logit += np.float64(problem.latents[s, j, k]) * basis[at(basis, 0, j), k, g]
    return logit


@inlined
def _fill_logs(problem: Problem, block: Block, s: int) -> bool:
    """Fill `logs` with each source's log p, then log w. False if a profile is negative."""
    logs, given = block.logs, problem.profiles if problem.takes_profiles else problem.offset
    logs[_MIXTURE] = -np.inf
    for j in range(problem.weights.shape[1]):
        peak, total = -np.inf, 0.0
        for g in range(logs.shape[1]):
            entry = np.float64(given[at(given, 0, s), at(given, 1, j), g])
            if problem.takes_profiles and entry < 0:
                return False
            offset = math.log(entry) if problem.takes_profiles else entry
            logs[j, g] = offset + _latent_logit(problem, s, j, g)
            peak = max(peak, logs[j, g])
        if problem.normalize:
            for logit in logs[j]:
                total += math.exp(logit - peak)
        else:
            peak, total = 0.0, 1.0
        log_total, log_weight = math.log(total), math.log(np.float64(problem.weights[s, j]))
        block.log_totals[j] = peak + log_total
        for g in range(logs.shape[1]):
            logs[j, g] = (logs[j, g] - peak) - log_total
            logs[_MIXTURE, g] = log_add(logs[_MIXTURE, g], log_weight + logs[j, g])
    return True


@inlined
def _noise_terms(problem: Problem, block: Block, s: int, exposure: float) -> tuple[float, float]:
    """The sum of the cells' terms, and its slope along the exposure. Fills the damping's row."""
    logp, damped_reads, damped_mixture = 0.0, 0.0, 0.0
    for g in range(problem.counts.shape[1]):
        block.dispersion_slope[g] = 0.0
        if not _is_kept(problem, s, g):
            continue
        c, log_w = problem.counts[s, g], block.logs[_MIXTURE, g]
        per_read, log1p_x = log_w, 0.0  # x is mean * dispersion
        if problem.noise == POISSON:
            per_read = log_w + math.log(exposure)
            logp -= math.exp(per_read)
        elif problem.noise == NEGATIVE_BINOMIAL:
            phi = np.float64(block.dispersion_table[PHI, g])
            log_x = log_w + math.log(exposure) + math.log(phi)
            log1p_x, per_read = log_add(0.0, log_x), -log_add(0.0, -log_x)
            logp -= log1p_x / phi
            if problem.wanted & DISPERSION:
                by_mean = (log1p_x - math.exp(per_read)) / phi
                block.dispersion_slope[g] = by_mean + c * math.exp(-log1p_x)
        block.logs[_DAMPING, g] = -log1p_x
        damped_reads += c * math.exp(-log1p_x)
        damped_mixture += capped_exp(log_w - log1p_x)
        if c != 0:
            logp += c * per_read
        if problem.log_jacobian:
            logp += log_w
        if math.isnan(log_w):
            logp = np.nan
    return logp, (damped_reads / exposure if damped_reads else 0.0) - damped_mixture


@inlined
def _u_times(
    problem: Problem, block: Block, sample: _Sample, s: int, g: int, log_factor: float
) -> float:
    """u at one gene, times a factor. Either alone might leave the range of float64."""
    if not _is_kept(problem, s, g):
        return 0.0
    log_damping = block.logs[_DAMPING, g]
    reads = math.exp(log_damping) * problem.counts[s, g] + problem.log_jacobian
    product = -capped_exp(sample.log_exposure + log_damping + log_factor)
    if reads != 0:
        product += reads * capped_exp(log_factor - block.logs[_MIXTURE, g])
    if sample.power != 0:
        product -= sample.power * capped_exp(log_factor - sample.log_share)
    return product


@inlined
def _source_partials(
    problem: Problem, block: Block, out: Results, sample: _Sample, s: int, i: int, j: int
) -> None:
    log_p, scale = block.logs[j], problem.cotangent[s]
    log_weight = math.log(np.float64(problem.weights[s, j]))
    by_weight, baseline = 0.0, 0.0
    for g in range(len(log_p)):
        by_weight += _u_times(problem, block, sample, s, g, log_p[g])
        if problem.normalize:
            baseline += _u_times(problem, block, sample, s, g, log_weight + log_p[g])
    if problem.wanted & WEIGHTS:
        out.weights[s, j] = scale * by_weight if scale else 0.0

    for g in range(len(log_p)):
        direct = _u_times(problem, block, sample, s, g, log_weight + log_p[g])
        by_logit = scale * (direct - capped_exp(log_p[g]) * baseline)
        if not problem.common_profiles:
            block.profiles[j, i, g] = by_logit
        if not problem.wanted & OFFSET:
            continue
        place = at(out.offset, 0, s), at(out.offset, 1, j), g
        if problem.takes_profiles:
            log_ratio = _latent_logit(problem, s, j, g) - block.log_totals[j]  # of p to the profile
            direct = _u_times(problem, block, sample, s, g, log_weight + log_ratio)
            out.offset[place] += scale * (direct - capped_exp(log_ratio) * baseline)
        elif problem.common_profiles:
            out.offset[place] += by_logit
    # These make the later stages pass the finished partials of the logits through.
    block.gain[j, i], block.baseline[j, i] = 0.0, 0.0 if problem.common_profiles else -1.0


@deferred
def mixture_terms_in_log_space(
    problem: Problem, block: Block, out: Results, s: int, i: int
) -> float:
    """`noise.mixture_terms`, and the partials that follow from it."""
    if not _fill_logs(problem, block, s):
        return -np.inf
    exposure = 0.0 if problem.noise == MULTINOMIAL else np.float64(problem.exposure[s])
    logp, by_exposure = _noise_terms(problem, block, s, exposure)
    if logp < -np.finfo(block.u.dtype).max:
        return -np.inf
    power, log_share = conditioning_power(problem, s), -np.inf
    if power != 0:
        for g in range(problem.counts.shape[1]):
            if _is_kept(problem, s, g):
                log_share = log_add(log_share, block.logs[_MIXTURE, g])
        logp -= power * log_share

    if problem.wanted & EXPOSURE:
        out.exposure[s] = problem.cotangent[s] * by_exposure
    if problem.wanted:
        block.u[i] = 0.0  # the vector path may have left infinities, which later stages would read
        sample = _Sample(math.log(exposure), power, log_share)
        for j in range(problem.weights.shape[1]):
            _source_partials(problem, block, out, sample, s, i, j)
    return logp

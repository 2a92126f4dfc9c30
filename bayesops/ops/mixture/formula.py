"""The mixture likelihood in plain PyTensor, for JAX and for second derivatives.

Each `where` hides an infinity before it is used, not after, so that gradients stay finite. Weights
and given profiles stay outside every logarithm, so that one of zero has a slope.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad
from pytensor.tensor import TensorVariable

from bayesops.ops.mixture.layout import MULTINOMIAL, POISSON

_STIRLING_FROM = 1e3  # from here on, the first term that the series leaves out is under 1e-18


class _Mixture(NamedTuple):
    """w = exp(peak) * relative, where the peak has no gradient."""

    peak: TensorVariable
    relative: TensorVariable


def _finite_exp(x: TensorVariable) -> TensorVariable:
    return pt.exp(pt.minimum(x, np.asarray(0.75 * np.log(np.finfo(x.dtype).max), x.dtype)))


def _peak(logs: TensorVariable, ignored: TensorVariable, axis: int) -> TensorVariable:
    """The largest entry that is not ignored, or else zero."""
    peak = pt.where(ignored, -np.inf, logs).max(axis=axis, keepdims=True)
    return disconnected_grad(pt.where(pt.isneginf(peak), 0, peak))


def _mix_logits(weights: TensorVariable, logits: TensorVariable, normalize: bool) -> _Mixture:
    lacking, weights = pt.isneginf(logits), weights[:, :, None]
    log_p = pt.where(lacking, 0, logits)
    if normalize:
        log_p = pt.where(lacking, 0, logits - disconnected_grad(logits.max(axis=-1, keepdims=True)))
        log_p -= pt.log(pt.where(lacking, 0, pt.exp(log_p)).sum(axis=-1, keepdims=True))
    peak = _peak(log_p, lacking | (weights <= 0), axis=1)
    relative = pt.where(lacking, 0, _finite_exp(log_p - peak))
    return _Mixture(peak[:, 0], (weights * relative).sum(axis=1))


def _mix_profiles(
    weights: TensorVariable,
    profiles: TensorVariable,
    latent_logits: TensorVariable | None,
    normalize: bool,
) -> _Mixture:
    if latent_logits is None:
        p = profiles / profiles.sum(axis=-1, keepdims=True) if normalize else profiles
        is_one_matrix = p.type.shape[0] == 1 and p.type.shape[1] != 1
        w = weights @ p[0] if is_one_matrix else (weights[:, :, None] * p).sum(axis=1)
        return _Mixture(pt.zeros((1, 1), w.dtype), w)
    lacking, weights = profiles <= 0, weights[:, :, None]
    log_ratio = latent_logits  # of p to the profile
    if normalize:
        log_ratio -= _peak(latent_logits, lacking, axis=-1)
        log_ratio -= pt.log((profiles * _finite_exp(log_ratio)).sum(axis=-1, keepdims=True))
    peak = _peak(log_ratio, lacking | (weights <= 0), axis=1)
    return _Mixture(peak[:, 0], (weights * profiles * _finite_exp(log_ratio - peak)).sum(axis=1))


def _mix(given: Mapping[str, TensorVariable], normalize: bool) -> _Mixture:
    latent_logits = None
    if "latents" in given:
        latent_logits = (given["latents"].transpose(1, 0, 2) @ given["basis"]).transpose(1, 0, 2)
    if "profiles" in given:
        return _mix_profiles(given["weights"], given["profiles"], latent_logits, normalize)
    logits = given["offset"] if latent_logits is None else given["offset"] + latent_logits
    return _mix_logits(given["weights"], logits, normalize)


def _widened(w: _Mixture, weights: TensorVariable, normalize: bool) -> _Mixture:
    """In float64, and with its true sum: the multinomial multiplies that error by the reads."""
    peak, relative = w.peak.astype("float64"), w.relative.astype("float64")
    if not normalize or w.relative.dtype == "float64":
        return _Mixture(peak, relative)
    total = (pt.exp(peak) * relative).sum(axis=1, keepdims=True)
    true_total = weights.astype("float64").sum(axis=1, keepdims=True)
    drift = pt.where(total > 0, true_total / pt.where(total > 0, total, 1), 1)
    return _Mixture(peak, relative * disconnected_grad(drift))


def _kept(values: TensorVariable, mask: TensorVariable | None) -> TensorVariable:
    return values if mask is None else pt.where(mask, values, pt.zeros((), values.dtype))


def _log_kept_share(w: _Mixture, mask: TensorVariable) -> TensorVariable:
    """The logarithm of the sum of w over each sample's kept cells, or 0 if that sum is 0."""
    top = _peak(w.peak, ~mask | (w.relative <= 0), axis=1)
    share = _kept(_finite_exp(w.peak - top) * w.relative, mask).sum(axis=1, keepdims=True)
    return top + pt.log(pt.where(share <= 0, 1, share))


def _log_rising(size: TensorVariable, counts: TensorVariable) -> TensorVariable:
    """lgamma(counts + size) - lgamma(size) - counts log(size), without cancellation."""
    large = pt.maximum(size, _STIRLING_FROM)
    stirling = (counts + large - 0.5) * pt.log1p(counts / large) - counts
    stirling += (1 / (counts + large) - 1 / large) / 12 - ((counts + large) ** -3 - large**-3) / 360
    direct = pt.gammaln(counts + size) - pt.gammaln(size) - counts * pt.log(size)
    return pt.where(size > _STIRLING_FROM, stirling, direct)


def _terms_of_the_mean(
    counts: TensorVariable, mean: TensorVariable, dispersion: TensorVariable | None
) -> TensorVariable:
    """The Poisson or negative binomial log-pmf, less c log(mean) - lgamma(c + 1)."""
    if dispersion is None:
        return -mean
    dispersion = pt.where(dispersion <= 0, 1, dispersion).astype(mean.dtype)
    # A negative mean gives -inf in the end, and must not give NaN on the way there.
    x = pt.maximum(mean, -1 / (2 * dispersion)) * dispersion
    return _log_rising(1 / dispersion, counts) - (counts + 1 / dispersion) * pt.log1p(x)


def plain_logp(
    given: Mapping[str, TensorVariable], log_jacobian: bool, normalize: bool
) -> TensorVariable:
    """Takes those of the Op's inputs that are present, each at its highest rank."""
    weights, mask, dtype = given["weights"], given.get("mask"), given["weights"].dtype
    if 0 in given["counts"].type.shape:
        return pt.zeros_like(weights.sum(axis=1))
    counts = _kept(given["counts"], mask)
    invalid = (weights < 0).any(axis=1) | (counts < 0).any(axis=1)
    if "profiles" in given:
        invalid |= (given["profiles"] < 0).any(axis=(1, 2))
    counts = disconnected_grad(pt.maximum(counts, 0).astype("float64"))
    w = _widened(_mix(given, normalize), weights, normalize)
    absent = w.relative <= 0
    log_w = w.peak + pt.log(pt.where(absent, 1, w.relative))
    log_conditional = log_w if mask is None else log_w - _log_kept_share(w, mask)
    invalid |= (_kept(absent, mask) if log_jacobian else absent & (counts > 0)).any(axis=1)

    if "exposure" in given:
        exposure = given["exposure"].astype("float64")
        invalid |= (exposure < 0) | (pt.eq(exposure, 0) & (counts > 0).any(axis=1))
        if "dispersion" in given:
            invalid |= (given["dispersion"] <= 0).any(axis=1)
        log_mean = log_w + pt.log(pt.where(exposure <= 0, 1, exposure))[:, None]
        mean = exposure[:, None] * pt.exp(w.peak) * w.relative
        terms = counts * log_mean + _terms_of_the_mean(counts, mean, given.get("dispersion"))
        logp = _kept(terms - pt.gammaln(counts + 1), mask).sum(axis=1)
    else:
        terms = counts * log_conditional - pt.gammaln(counts + 1)
        logp = terms.sum(axis=1) + pt.gammaln(counts.sum(axis=1) + 1)
    if log_jacobian:
        genes = counts.shape[1] if mask is None else pt.maximum(mask.sum(axis=1), 1)
        logp += _kept(log_conditional, mask).sum(axis=1) + pt.log(genes.astype(dtype)) / 2
    return pt.where(invalid, -np.inf, logp).astype(dtype)


def plain_terms(
    counts: TensorVariable,
    mask: TensorVariable | None,
    dispersion: TensorVariable | None,
    noise: int,
    saturated: bool,
) -> TensorVariable:
    """The data's terms, in the columns that layout.py lists."""
    counts = _kept(counts, mask)
    reads, nonzero = counts.sum(axis=1), pt.where(counts > 0, counts, 1)
    kept = _kept(pt.ones_like(counts), mask).sum(axis=1)
    factorials = -pt.gammaln(counts + 1).sum(axis=1)
    if noise == MULTINOMIAL:
        factorials += pt.gammaln(reads + 1)
    factorials = pt.where((counts < 0).any(axis=1), -np.inf, factorials)
    gammas, positive = pt.zeros_like(reads), pt.ones_like(reads)
    if dispersion is not None:
        positive *= (dispersion > 0).all(axis=1)
        gammas = (_log_rising(1 / dispersion, counts) - counts * pt.log(dispersion)).sum(axis=1)
        x = counts * dispersion
        at_the_counts = -counts * pt.log1p(1 / (nonzero * dispersion)) - pt.log1p(x) / dispersion
    elif noise == POISSON:
        at_the_counts = counts * pt.log(nonzero) - counts
    else:
        at_the_counts = counts * pt.log(nonzero / pt.where(reads > 0, reads, 1)[:, None])
    best = factorials + gammas + at_the_counts.sum(axis=1) if saturated else pt.zeros_like(reads)
    return pt.stack([factorials, gammas, best, reads, positive, kept], axis=1)

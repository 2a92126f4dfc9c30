"""Fisher scoring for the posterior mode of the negative binomial mixture.

Given the genes' parameters the samples are independent, and the other way round, so each step is
a batch of small generalised linear models. With X the derivatives of the log means,

    score       = (count - mean) / (1 + dispersion * mean)
    information = mean / (1 + dispersion * mean)
    step        = inverse(X diag(information) X' + prior precision) (X score + prior slope)
"""

import numpy as np
from scipy.special import softmax

from bayesops.deconvolution.inputs.cohort import MIXTURE
from bayesops.deconvolution.model import priors
from bayesops.deconvolution.model.information import (
    gene_precision,
    precision,
    sample_precision,
    sample_score,
)
from bayesops.deconvolution.model.mean import Point

_LONGEST_STEP = 1.0  # in logarithms; further off, the linearised means no longer hold
_SAMPLES_AT_ONCE = 256  # to bound the memory
_MOST_STEPS, _TOLERANCE = 30, 1e-3  # it stops once no fraction moves by a tenth of a percent


def _solve(gradient: np.ndarray, precision: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    covariance = np.linalg.inv(precision)
    step = (covariance @ gradient[:, :, None])[:, :, 0]
    longest = np.abs(step).max(axis=1, keepdims=True)
    return step / np.maximum(longest / _LONGEST_STEP, 1), covariance


def update_samples(point: Point, counts: np.ndarray) -> tuple[float, np.ndarray]:
    """One step for abundances and latents. Returns its size, and each sample's covariance."""
    expected, count, present = point.expected(), len(point.profile), np.isfinite(point.abundance)
    gradient = sample_score(point, expected, counts)
    prior = priors.abundance(np.maximum(counts.sum(axis=1), 1), present * point.concentrations)
    gradient[:, :count] += prior.gradient(point.abundance)
    gradient[:, count:] += priors.LATENT.gradient(point.latents[:, *point.active])
    step, covariance = _solve(gradient, sample_precision(point, expected))
    fractions = softmax(point.abundance, axis=1)
    point.abundance += step[:, :count]
    point.latents[:, *point.active] += step[:, count:]
    return float(np.abs(step[:, :count] * fractions).max(initial=0)), covariance


def update_genes(
    point: Point,
    counts: np.ndarray,
    centre: np.ndarray,
    spread: float | np.ndarray = 1.0,
    with_loadings: bool = False,
) -> np.ndarray:
    """One step for the log profiles, and perhaps the loadings. Returns each gene's covariance."""
    expected, count = point.expected(), len(point.profile)
    prior = priors.log_profile(centre, spread)
    profile = np.where(np.isfinite(centre), point.profile, prior.mu)
    slope, from_priors = prior.gradient(profile), prior.precision(profile)
    score = expected.score(counts)
    if with_loadings:
        (sources, factors), loadings = point.active, point.basis[point.active]
        shares = expected.shares.transpose(2, 0, 1)
        by_loading = shares[:, sources] * point.latents[:, sources, factors].T
        features = np.concatenate([shares, by_loading], axis=1)
        slope = np.vstack([slope, priors.LOADING.gradient(loadings)])
        from_priors = np.vstack([from_priors, np.full(loadings.shape, priors.LOADING.sigma**-2)])
        gradient = (features @ score.T[:, :, None])[:, :, 0]
        matrices = precision(features, expected.information.T, from_priors.T)
    else:
        gradient, matrices = expected.by_gene(score), gene_precision(expected, from_priors.T)
    step, covariance = _solve(gradient + slope.T, matrices)
    point.profile += step[:, :count].T
    if with_loadings:
        point.basis[point.active] += step[:, count:].T
    return covariance


def fit_samples(
    point: Point, counts: np.ndarray, pure_source: np.ndarray
) -> tuple[Point, np.ndarray]:
    """Fit any samples to the genes' parameters of `point`. Also returns their covariances."""
    sources = len(point.profile)
    weights = np.where(pure_source[:, None] == MIXTURE, 1 / sources, np.eye(sources)[pure_source])
    with np.errstate(divide="ignore"):
        abundance = np.log(weights * np.maximum(counts.sum(axis=1), 1)[:, None])
    fitted = point.of_samples(slice(0))
    fitted.abundance, fitted.latents = abundance, np.zeros((len(counts), *point.latents.shape[1:]))
    covariances = []
    for first in range(0, len(counts), _SAMPLES_AT_ONCE):
        rows = slice(first, first + _SAMPLES_AT_ONCE)
        for _ in range(_MOST_STEPS):
            change, covariance = update_samples(fitted.of_samples(rows), counts[rows])
            if change < _TOLERANCE:
                break
        covariances.append(covariance)
    return fitted, np.concatenate(covariances)

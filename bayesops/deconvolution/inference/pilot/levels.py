"""Regress the mixtures' mean expression on a reference, with the platform effect as the error.

    log mean[g] = log(levels @ profile[:, g]) + slope * log_length[g] + StudentT(3, 0, scale[g])
    scale[g]^2  = size^2 + the reference's error + the mean's own noise

The levels and the slope take Fisher scoring steps, with a flat prior on each level. The size is
estimated by maximum likelihood.
"""

from typing import NamedTuple

import numpy as np

from bayesops.deconvolution.model import priors

_STEPS, _TOLERANCE = 80, 1e-3  # it stops once no level moves by a tenth of a percent
_POISSON_STEPS = 10  # these come first, with light tails, which have only one optimum
_RATE = 0.7  # damped, since the weights and the size change with every step
_FIRST_SIZE = 0.5  # start wide, so that few genes count as outliers at first
_LEAST_SIZE = 0.01  # a step could otherwise make its square negative
_PSEUDO_COUNT = 0.5  # gives a count of zero a logarithm


class Levels(NamedTuple):
    levels: np.ndarray  # (J,)
    covariance: np.ndarray  # (J, J): of their logarithms
    slope: float
    size: float
    shares: np.ndarray  # (J, G): each type's part of a gene's expected mean
    residuals: np.ndarray  # (G,)
    spread: np.ndarray  # (G,): the squared scale of a gene's effect, with the reference's error
    noise: np.ndarray  # (G,): the variance of its log mean

    @property
    def effect(self) -> np.ndarray:
        """The part of each residual that is not noise."""
        weight = priors.platform(np.sqrt(self.spread + self.noise)).precision(self.residuals)
        return self.residuals * (1 - np.minimum(weight * self.noise, 1))


def pooled(counts: np.ndarray) -> np.ndarray:
    """The mixtures' mean profile, as counts with its Poisson noise. All weigh the same."""
    totals = np.maximum(counts.sum(axis=1), 1)
    return (counts.T / totals).mean(axis=1) * len(totals) / np.mean(1 / totals)


def fit_levels(
    counts: np.ndarray,
    dispersion: np.ndarray | float,
    profile: np.ndarray,
    error: np.ndarray,
    log_length: np.ndarray | None = None,
) -> Levels:
    """`counts` are pooled over the mixtures, and `dispersion` is that of their sum."""
    count, genes = profile.shape
    length = np.zeros(genes) if log_length is None else log_length
    levels, slope, size = np.full(count, counts.sum() / profile.sum()), 0.0, _FIRST_SIZE
    from_priors = np.diag([*np.ones(count), priors.LENGTH_SLOPE.sigma**-2])
    for number in range(_STEPS):
        shares = levels[:, None] * profile / (levels @ profile)
        mean = levels @ profile * np.exp(slope * length) + _PSEUDO_COUNT
        residuals, noise = np.log((counts + _PSEUDO_COUNT) / mean), 1 / mean + dispersion
        spread = size**2 + (shares**2 * error).sum(axis=0)
        variance = spread + noise
        weights = priors.platform(np.sqrt(variance)).precision(residuals)
        score = weights * residuals
        if number < _POISSON_STEPS:  # the heavy tails could hold a poor start
            weights, score = 1 / variance, np.expm1(np.minimum(residuals, 3)) / variance
        else:
            change = ((score * residuals - 1) / variance).sum() / (variance**-2).sum()
            size = np.sqrt(max(size**2 + change, size**2 / 4, _LEAST_SIZE**2))
        features = np.vstack([shares, length])
        gradient = features @ score
        gradient += [
            *(1 - count * levels / levels.sum()),
            priors.LENGTH_SLOPE.gradient(np.asarray(slope)),
        ]
        step = np.linalg.solve(features * weights @ features.T + from_priors, gradient)
        step *= _RATE / max(np.abs(step).max(), 1)
        if number > 2 * _POISSON_STEPS and np.abs(step).max() < _TOLERANCE:
            break
        levels, slope = levels * np.exp(step[:-1]), slope + step[-1]
    information = priors.PLATFORM_INFORMATION * shares / variance @ shares.T
    covariance = np.linalg.inv(information + priors.LEVEL_SD**-2 * np.eye(count))
    return Levels(levels, covariance, float(slope), float(size), shares, residuals, spread, noise)

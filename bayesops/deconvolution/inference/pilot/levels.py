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
_GREATEST_BLUR = 1.5  # a slope in logarithms would give a nearly absent type any level at all
_PSEUDO_COUNT = 0.5  # gives a count of zero a logarithm


class Levels(NamedTuple):
    levels: np.ndarray  # (J,)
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

    @property
    def log_likelihood(self) -> float:
        scale = np.sqrt(self.spread + self.noise)
        return float((priors.platform(scale).log_density(self.residuals) - np.log(scale)).sum())

    def explained_beyond(self, simpler: "Levels") -> float:
        """The part of a simpler fit's residual variance that this one explains."""
        gain = (self.log_likelihood - simpler.log_likelihood) / len(self.residuals)
        return float(-np.expm1(-2 * gain))


def pooled(counts: np.ndarray) -> np.ndarray:
    """The mixtures' mean profile, as counts with its Poisson noise. All weigh the same."""
    totals = np.maximum(counts.sum(axis=1), 1)
    return (counts.T / totals).mean(axis=1) * len(totals) / np.mean(1 / totals)


def next_size(
    size: float, residuals: np.ndarray, variance: np.ndarray, weights: np.ndarray | float = 1.0
) -> float:
    """One scoring step for the size, whose square is part of each residual's `variance`."""
    squares = priors.platform(np.sqrt(variance)).precision(residuals) * residuals**2
    change = (weights * (squares - 1) / variance).sum() / (weights / variance**2).sum()
    return float(np.sqrt(max(size**2 + change, size**2 / 4, _LEAST_SIZE**2)))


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
            size = next_size(size, residuals, variance)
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
    return Levels(levels, float(slope), float(size), shares, residuals, spread, noise)


def level_errors(fit: Levels, marker_source: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The covariance of the log levels, and how far each falls by one sd of `priors.BLUR`.

    The effects of single genes do not quite average out, and a type's markers share part of theirs.
    Blur matters most for a type that has a small share of its own markers.
    """
    identity = np.eye(len(fit.levels))
    is_own = marker_source == np.arange(len(fit.levels))[:, None]
    weighted = priors.PLATFORM_INFORMATION * fit.shares / (fit.spread + fit.noise) * is_own.any(0)
    covariance = np.linalg.inv(weighted @ fit.shares.T + priors.LEVEL_SD**-2 * identity)
    of_other_types = 1 - (fit.shares * is_own).sum(axis=0)
    blur = priors.BLUR.sigma * fit.size * covariance @ weighted @ of_other_types
    covariance += (priors.MARKERS_IN_COMMON * fit.size) ** 2 * identity
    return covariance, _GREATEST_BLUR * np.tanh(blur / _GREATEST_BLUR)

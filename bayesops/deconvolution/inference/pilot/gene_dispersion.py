"""One dispersion for each gene, for fits against a reference, where only mixtures show it."""

import numpy as np

from bayesops.deconvolution.inference.pilot.scoring import update_samples
from bayesops.deconvolution.model.mean import TYPICAL_DISPERSION, Point

_PRIOR_SAMPLES, _PRIOR_COUNTS = 6, 20  # the weights of the genes' average, and of the typical one
_GREATEST_RATIO, _WINSORISE_AT, _LEAST_AVERAGE = 30.0, 3.0, 1e-3


def estimate_dispersion(
    counts: np.ndarray, mean: np.ndarray, current: np.ndarray, between_donors: np.ndarray
) -> np.ndarray:
    """(G,): by moments, shrunk to the genes' average, or to more where the donors differ more.

    Each gene's mean was fitted to these counts, so one mixture alone says nothing.
    """
    samples = len(counts)
    if samples == 1:
        return np.maximum(between_donors, TYPICAL_DISPERSION)
    information = mean / (1 + current * mean)
    residual_part = np.maximum(1 - information / information.sum(axis=0), 0.05)
    excess = ((counts - mean) ** 2 / residual_part - mean) / mean**2
    excess = np.minimum(excess, _GREATEST_RATIO * (current + 1 / mean))
    weights = (information * current) ** 2 * residual_part
    sums, weight = (weights * excess).sum(axis=0), weights.sum(axis=0)
    # A few outlying genes must not set the average.
    winsorised = np.minimum(
        sums, weight * _WINSORISE_AT * (np.median(current) + 1 / mean.mean(axis=0))
    ).sum()
    average = (winsorised + _PRIOR_COUNTS * TYPICAL_DISPERSION) / (weight.sum() + _PRIOR_COUNTS)
    expected = np.maximum(between_donors, max(average, _LEAST_AVERAGE))
    return np.maximum((sums + _PRIOR_SAMPLES * expected) / (weight + _PRIOR_SAMPLES), expected / 10)


def with_weights(dispersion: np.ndarray, mean: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The dispersion at which a count of this mean has `weights` times its information."""
    return (dispersion + 1 / mean) / weights - 1 / mean


def fit_mixtures(
    point: Point,
    counts: np.ndarray,
    between_donors: np.ndarray,
    weights: np.ndarray | float,
    rounds: int,
) -> np.ndarray:
    """Fit the abundances and dispersions to fixed profiles. Returns the unweighted dispersions."""
    dispersion = np.maximum(between_donors, TYPICAL_DISPERSION)
    for round_ in range(rounds):
        mean = point.expected().mean
        if round_ > 3:
            dispersion = estimate_dispersion(counts, mean, dispersion, between_donors)
        point.dispersion[:] = with_weights(dispersion, mean.mean(axis=0), np.asarray(weights))
        update_samples(point, counts)
    return dispersion

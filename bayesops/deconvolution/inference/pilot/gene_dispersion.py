"""One dispersion for each gene, for fits against a reference, where only mixtures show it."""

import numpy as np

from bayesops.deconvolution.inference.pilot.scoring import update_samples
from bayesops.deconvolution.inputs.moments import TYPICAL_DISPERSION, moments, shrunken_dispersion
from bayesops.deconvolution.model.mean import Point

_PRIOR_COUNTS = 20  # the weight of the typical dispersion, which matters in a tiny cohort only
_WINSORISE_AT = (
    3.0  # times the median gene's variance: a few outlying genes must not set the average
)
_LEAST_AVERAGE = 1e-3  # the moments can come out negative
_LEAST_WEIGHT = 1e-3  # weights are divided by
_ROUNDS_BEFORE_DISPERSION = 4  # until the abundances have settled, their error would pass for noise


def estimate_dispersion(
    counts: np.ndarray, mean: np.ndarray, current: np.ndarray, between_donors: np.ndarray
) -> np.ndarray:
    """(G,): by moments, shrunk to the genes' average, or to more where the donors differ more.

    Each gene's mean was fitted to these counts, so one mixture alone says nothing.
    """
    if len(counts) == 1:
        return np.maximum(between_donors, TYPICAL_DISPERSION)
    sums, weight = moments(counts, mean, current)
    greatest = _WINSORISE_AT * (np.median(current) + 1 / mean.mean(axis=0))
    winsorised = np.minimum(sums, weight * greatest).sum()
    average = (winsorised + _PRIOR_COUNTS * TYPICAL_DISPERSION) / (weight.sum() + _PRIOR_COUNTS)
    expected = np.maximum(between_donors, max(average, _LEAST_AVERAGE))
    return shrunken_dispersion(sums, weight, expected)


def marker_weights(shares: np.ndarray, marker_source: np.ndarray) -> np.ndarray:
    """The square of its own source's share of each marker, beside that source's best marker.

    Where other types give most of a marker's reads, its changes are mostly theirs, and the
    smallest error in their profiles passes for a change in its own type.
    """
    weights = np.ones(len(marker_source))
    for j in np.unique(marker_source):
        own = shares[j, marker_source == j]
        weights[marker_source == j] = (own / own.max()) ** 2
    return np.maximum(weights, _LEAST_WEIGHT)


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
        if round_ >= _ROUNDS_BEFORE_DISPERSION:
            dispersion = estimate_dispersion(counts, mean, dispersion, between_donors)
        point.dispersion[:] = with_weights(dispersion, mean.mean(axis=0), np.asarray(weights))
        update_samples(point, counts)
    return dispersion

"""Fit sums of sources to log counts. Each gene has its own coefficients `a` and `b` in

    log(rate[s] + offset) = log(added[s] @ a) + multiplied[s] @ b + noise[s]

where a rate is a count over its library's size. Sources add up, while batches, subjects and noise
multiply. A sample's fractions sum to one, so the offset only raises each source's level.
"""

from typing import NamedTuple

import numpy as np

from bayesops.deconvolution.analysis.noise import Noise
from bayesops.deconvolution.analysis.regression import Regression, regress, unscaled_variance

# A pseudo-count that steadies the logarithms of small counts. It is sized for a shallow library.
_OFFSET_COUNTS, _SHALLOW_QUANTILE = 2.0, 0.1
_STEPS = 3  # of Gauss-Newton in a row; more move a test by a small part of its error
_LONGEST_STEP = 3.0  # as a factor, so that no sum can become negative


class Terms(NamedTuple):
    added: np.ndarray  # (samples, terms): their coefficients come first
    multiplied: np.ndarray  # (samples, terms)


class GeneFit(NamedTuple):
    regression: Regression  # of the last Gauss-Newton step
    sums: np.ndarray  # (genes, samples): added @ a


def log_offset(sizes: np.ndarray) -> float:
    return _OFFSET_COUNTS / float(np.quantile(sizes, _SHALLOW_QUANTILE))


def log_rates(counts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """(genes, samples): the left side of the model.

    Counting noise lowers a logarithm by half its variance, most in shallow libraries. That is added
    back, or a difference in depth would look like a change in the faint genes.
    """
    shifted = counts + log_offset(sizes) * sizes
    return np.log(shifted / sizes) + counts / (2 * shifted**2)


def _design(terms: Terms, sums: np.ndarray) -> np.ndarray:
    """(genes, samples, terms): the model's slopes by its coefficients."""
    multiplied = np.broadcast_to(terms.multiplied, (len(sums), *terms.multiplied.shape))
    return np.concatenate([terms.added / sums[:, :, None], multiplied], axis=2)


def _linearised(logs: np.ndarray, terms: Terms, sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The design and responses, from log(added @ a) = log(sums) + added @ a / sums - 1."""
    return _design(terms, sums), logs - np.log(sums) + 1


def _improve(logs: np.ndarray, terms: Terms, sums: np.ndarray, noise: Noise) -> GeneFit:
    """Some Gauss-Newton steps from these sums, under a given noise."""
    for _ in range(_STEPS):
        regression = regress(*_linearised(logs, terms, sums), noise)
        proposed = regression.coefficients[:, : terms.added.shape[1]] @ terms.added.T
        sums = np.clip(proposed, sums / _LONGEST_STEP, sums * _LONGEST_STEP)
    return GeneFit(regression, sums)


def precision_gained(fit: GeneFit, terms: Terms, start: np.ndarray, of: np.ndarray) -> np.ndarray:
    """(genes, combinations): by what factor the variances `of` them fell on the way from `start`.

    A sum that comes out low by chance gives its samples steep slopes, and so small errors. That
    makes a Wald test too bold in its far tail. A score test has the slopes of a simpler model.
    """
    other = regress(_design(terms, start), np.zeros_like(start), fit.regression.noise)
    return unscaled_variance(other, of) / unscaled_variance(fit.regression, of)


def rough_fit(logs: np.ndarray, terms: Terms) -> GeneFit:
    """From each gene's geometric mean, as if all samples were independent and equally noisy."""
    ones = np.ones_like(logs)
    start = ones * np.exp(logs.mean(axis=1, keepdims=True))
    return _improve(logs, terms, start, Noise(ones, None, np.zeros(len(ones))))


def fitted_noise(logs: np.ndarray, terms: Terms, sums: np.ndarray, noise: Noise) -> Noise:
    """With the subjects' variance, as estimated about these sums."""
    return noise.fitted_to(*_linearised(logs, terms, sums))


def full_fit(logs: np.ndarray, terms: Terms, start: np.ndarray, noise: Noise) -> GeneFit:
    """From these sums and this noise, both of which are then estimated anew."""
    sums = _improve(logs, terms, start, noise).sums
    design, responses = _linearised(logs, terms, sums)
    return GeneFit(regress(design, responses, noise.fitted_to(design, responses)), sums)

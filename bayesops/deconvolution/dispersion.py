"""Each source's dispersion for each gene, shrunk towards a trend over expression."""

import numpy as np
from scipy.special import softmax

from bayesops.deconvolution.point import Expected, Point, noise_shares

LEAST, GREATEST = 1e-5, 20.0
_GENE_SPREAD = 0.7  # prior sd of a gene's log dispersion about the trend, shared by the sources
_SOURCE_SPREAD = 0.5  # and of each source's about that
_TREND_KNOTS = 5
_GREATEST_SQUARED_RESIDUAL = 30.0  # one wild count must not make a gene useless
_INDEPENDENCE_GRID = np.linspace(0, 1, 6)


def _hat_functions(level: np.ndarray) -> np.ndarray:
    """A piecewise linear basis over the ranks of `level`: (G, knots)."""
    knots = min(_TREND_KNOTS, 1 + len(level) // 50)
    position = level.argsort().argsort() / max(len(level) - 1, 1) * (knots - 1)
    return np.maximum(1 - np.abs(position[:, None] - np.arange(knots)), 0)


def squared_residuals(counts: np.ndarray, expected: Expected, leverage: np.ndarray) -> np.ndarray:
    """Squared residuals, made up for what the fit has used of each count."""
    return (counts - expected.mean) ** 2 / (1 - np.minimum(leverage, 0.95))


def update_dispersion(
    point: Point, counts: np.ndarray, expected: Expected, leverage: np.ndarray
) -> None:
    """One scoring step of a gamma regression of the squared residuals on their variances.

    `leverage` (S, G) is each count's pull on its own fitted value.
    """
    mean, (sources, genes) = expected.mean, point.dispersion.shape
    variance = mean * (1 + expected.dispersion * mean)
    ratio = squared_residuals(counts, expected, leverage) / variance
    kurtosis = 2 + 6 * expected.dispersion + 1 / variance
    ratio = np.minimum(ratio, _GREATEST_SQUARED_RESIDUAL * np.sqrt(kurtosis / 2))
    weight = np.maximum(1 - leverage, 0) / kurtosis
    slopes = noise_shares(expected.shares, point.independence) * (mean**2 / variance)
    slopes = (slopes * point.dispersion[:, None]).transpose(2, 0, 1)
    fisher = (slopes * weight.T[:, None]) @ slopes.transpose(0, 2, 1)
    current = np.log(point.dispersion.T)[:, :, None]
    pull = slopes @ (weight * (ratio - 1)).T[:, :, None] + fisher @ current

    # The trend is the generalised least-squares fit, with the genes' own terms integrated out.
    prior = _GENE_SPREAD**2 + _SOURCE_SPREAD**2 * np.eye(sources)
    shrink = np.linalg.inv(np.eye(sources) + fisher @ prior)
    hats = np.stack([_hat_functions(level) for level in point.profile], axis=1)
    knots = hats.shape[2]
    design = (hats[:, :, None] * np.eye(sources)[:, :, None]).reshape(genes, sources, -1)
    # Where the data say little, knots and sources lean on each other.
    size = sources * knots
    tie = np.eye(size) - 0.999 / size
    gram = np.einsum("gjp,gjq->pq", design, shrink @ fisher @ design) + tie
    target = np.einsum("gjp,gj->p", design, (shrink @ pull)[:, :, 0]) + tie.sum(axis=1) * np.log(
        0.1
    )
    trend = (design @ np.linalg.solve(gram, target))[:, :, None]
    proposal = trend + prior @ shrink @ (pull - fisher @ trend)
    step = np.clip(proposal - current, -1, 1)[:, :, 0].T
    point.dispersion = np.clip(point.dispersion * np.exp(0.7 * step), LEAST, GREATEST)


def update_independence(
    point: Point, counts: np.ndarray, expected: Expected, leverage: np.ndarray
) -> None:
    """Whether mixtures are as noisy as pure samples, or sources' noises average out in them."""
    squares, mean = squared_residuals(counts, expected, leverage), expected.mean
    common, own = (
        np.einsum("jsg,jg->sg", noise_shares(expected.shares, end), point.dispersion)
        for end in (0, 1)
    )
    weight = 1 / (2 + 6 * expected.dispersion + 1 / mean)
    fits = []
    for value in _INDEPENDENCE_GRID:
        variance = mean * (1 + (common + value * (own - common)) * mean)
        ratio = np.minimum(squares / variance, 10 * _GREATEST_SQUARED_RESIDUAL)
        fits.append(-(weight * (ratio + np.log(variance))).sum())
    point.independence = float(softmax(fits) @ _INDEPENDENCE_GRID)

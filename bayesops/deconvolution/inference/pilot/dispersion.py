"""Each source's dispersion for each gene, by empirical Bayes shrinkage towards a trend.

    variance[s, g]       = mean + mean^2 * sum_j ((1 - i) share + i share^2) * dispersion[j, g]
    log dispersion[j, g] = trend_j(expression) + Normal(0, 0.7)[g] + Normal(0, 0.5)[j, g]

A share is source j's part of the mean, and i is the independence of the sources' noise.
The fit is a pseudo-likelihood: a gamma regression of squared residuals on their variances, by
Fisher scoring. Each residual is divided by one minus its leverage, the diagonal of the hat
matrix, to make up for what the fit has taken from it.
"""

import numpy as np
from scipy.special import softmax

from bayesops.deconvolution.inputs.moments import TYPICAL_DISPERSION
from bayesops.deconvolution.model.expected import Expected
from bayesops.deconvolution.model.mean import Point

LEAST_DISPERSION, GREATEST_DISPERSION = 1e-5, 20.0  # from as good as Poisson to as good as unused
_GENE_SPREAD = 0.7  # prior sd of a gene's log dispersion about the trend, shared by the sources
_SOURCE_SPREAD = 0.5  # and of each source's about that
_TREND_KNOTS = 5  # enough for a curve that falls with expression and levels off
_GREATEST_SQUARED_RESIDUAL = 30.0  # one outlying count must not make a gene useless
_INDEPENDENCE_GRID = np.linspace(0, 1, 6)  # coarse, since each point costs a pass over the counts


def _hat_functions(level: np.ndarray) -> np.ndarray:
    """A piecewise linear basis over the ranks of `level`: (G, knots)."""
    knots = min(_TREND_KNOTS, 1 + len(level) // 50)
    position = level.argsort().argsort() / max(len(level) - 1, 1) * (knots - 1)
    return np.maximum(1 - np.abs(position[:, None] - np.arange(knots)), 0)


def _leverage(point: Point, expected: Expected, gene_covariance: np.ndarray) -> np.ndarray:
    """(S, G): exact through each gene's profiles, and on average through the other parameters."""
    present, genes = np.isfinite(point.abundance), expected.mean.shape[1]
    leverage = expected.blend_pairs(gene_covariance) * expected.information
    leverage += (present @ (1 + point.ranks) / genes)[:, None]
    if point.ranks.any():
        per_loading = point.ranks / np.maximum(present.sum(axis=0), 1)
        leverage += expected.blend(np.tile(per_loading[:, None], genes))
    return leverage


def _squared_residuals(counts: np.ndarray, expected: Expected, leverage: np.ndarray) -> np.ndarray:
    return (counts - expected.mean) ** 2 / (1 - np.minimum(leverage, 0.95))


def _trend(hats: np.ndarray, precision: np.ndarray, weighted: np.ndarray) -> np.ndarray:
    """(G, J, 1), from each source's basis (G, J, knots), a precision and the response times it."""
    genes, sources, knots = hats.shape
    size = sources * knots
    # Where the data say little, knots and sources lean on each other.
    smoothing_prior = np.eye(size) - 0.999 / size
    rows = (precision[:, j, :, None] * hats for j in range(sources))
    gram = np.vstack([hats[:, j].T @ row.reshape(genes, size) for j, row in enumerate(rows)])
    target = (hats * weighted).sum(axis=0).ravel() + smoothing_prior.sum(axis=1) * np.log(
        TYPICAL_DISPERSION
    )
    heights = np.linalg.solve(gram + smoothing_prior, target).reshape(sources, knots)
    return (hats * heights).sum(axis=2, keepdims=True)


def update_dispersion(point: Point, counts: np.ndarray, gene_covariance: np.ndarray) -> None:
    """One damped scoring step."""
    expected = point.expected()
    leverage = _leverage(point, expected, gene_covariance)
    mean, sources = expected.mean, len(point.dispersion)
    variance = mean * expected.variance_per_mean
    ratio = _squared_residuals(counts, expected, leverage) / variance
    kurtosis = 2 + 6 * expected.dispersion + 1 / variance
    ratio = np.minimum(ratio, _GREATEST_SQUARED_RESIDUAL * np.sqrt(kurtosis / 2))
    weight = np.maximum(1 - leverage, 0) / kurtosis
    # The log variance's slope along log dispersion j is information * dispersion[j] * its share.
    shared, own = 1 - point.independence, point.independence
    weight *= expected.information
    residuals = weight * (ratio - 1)
    score = shared * expected.by_gene(residuals) + own * expected.by_gene(residuals, 2)
    weight *= expected.information
    fisher = shared**2 * expected.pairs_by_gene(weight)
    if own:
        mixed = shared * own * expected.pairs_by_gene(weight, 1, 2)
        fisher += mixed + mixed.mT + own**2 * expected.pairs_by_gene(weight, 2, 2)
    column = point.dispersion.T[:, :, None]
    fisher *= column * column.transpose(0, 2, 1)
    current = np.log(column)
    working_response = column * score[:, :, None] + fisher @ current

    # The trend is the generalised least-squares fit, with the genes' own terms integrated out.
    prior = _GENE_SPREAD**2 + _SOURCE_SPREAD**2 * np.eye(sources)
    shrink = np.linalg.inv(np.eye(sources) + fisher @ prior)
    hats = np.stack([_hat_functions(level) for level in point.profile], axis=1)
    trend = _trend(hats, shrink @ fisher, shrink @ working_response)
    proposal = trend + prior @ (shrink @ (working_response - fisher @ trend))
    step = np.clip(proposal - current, -1, 1)[:, :, 0].T
    point.dispersion = np.clip(
        point.dispersion * np.exp(0.7 * step), LEAST_DISPERSION, GREATEST_DISPERSION
    )


def update_independence(point: Point, counts: np.ndarray, gene_covariance: np.ndarray) -> None:
    """Whether mixtures are as noisy as pure samples, or sources' noises average out in them.

    It is the mean over a grid, weighted by the Gaussian pseudo-likelihood.
    """
    expected = point.expected()
    leverage = _leverage(point, expected, gene_covariance)
    squares, mean = _squared_residuals(counts, expected, leverage), expected.mean
    common, own = (expected.blend(point.dispersion, power) for power in (1, 2))
    weight = 1 / (2 + 6 * expected.dispersion + 1 / mean)
    fits = []
    for value in _INDEPENDENCE_GRID:
        variance = mean * (1 + (common + value * (own - common)) * mean)
        ratio = np.minimum(squares / variance, 10 * _GREATEST_SQUARED_RESIDUAL)
        fits.append(-(weight * (ratio + np.log(variance))).sum())
    point.independence = float(softmax(fits) @ _INDEPENDENCE_GRID)

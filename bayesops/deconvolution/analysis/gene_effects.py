"""Steps 2 to 4 of expression_changes.py: the fits of a batch of genes, and what they estimate.

G genes, S samples, J sources, C contrasts, M systematic moves of the fractions.
"""

from typing import NamedTuple

import numpy as np

from bayesops.deconvolution.analysis import gene_model
from bayesops.deconvolution.analysis.gene_model import GeneFit, Terms
from bayesops.deconvolution.analysis.noise import Noise
from bayesops.deconvolution.analysis.regression import Uncertainty, model_variance, uncertainty
from bayesops.deconvolution.inputs.contrasts import Contrasts

_SAMPLES_PER_TERM = 5  # with fewer, a covariate's term for each source would cost too much power
_LEAST_DISPERSION = 1e-3  # the moments can come out negative
_TINY = np.finfo(float).tiny


class Effects(NamedTuple):
    """Each is (G, C, J) for the sources, and (G, C, 1) for the bulk."""

    effect: np.ndarray  # change[j] for a source, and beta for the bulk
    variance: np.ndarray  # of the effect, from the gene's own residuals
    degrees: np.ndarray  # of that variance
    unit_variance: np.ndarray  # what it would be for independent samples with a noise of 1
    from_fractions: np.ndarray  # the variance that errors of the fractions add
    before: np.ndarray  # the rate in the baseline, or at the quantity's mean, with the offset


class Estimates(NamedTuple):
    bulk: Effects
    sources: Effects
    lower_error: np.ndarray  # (G, C, J): of a source's level, in the group where that is lower
    correlation: np.ndarray  # (G, C, J): of the errors of a source's effect and the bulk's


def _products(terms: np.ndarray, fractions: np.ndarray) -> np.ndarray:
    """(S, terms * J): each term times each source's fraction."""
    return (terms[:, :, None] * fractions[:, None]).reshape(len(terms), -1)


def model_terms(fractions: np.ndarray, contrasts: Contrasts) -> tuple[Terms, Terms]:
    """Those of the bulk's model, and of the sources'."""
    (samples, sources), covariates = fractions.shape, contrasts.adjusted
    if sources * (1 + len(contrasts.names) + covariates.shape[1]) * _SAMPLES_PER_TERM <= samples:
        covariates = _products(covariates, fractions)
    return (
        Terms(fractions, np.hstack([contrasts.tested, covariates])),
        Terms(np.hstack([fractions, _products(contrasts.tested, fractions)]), covariates),
    )


def _weights(rough: GeneFit, sizes: np.ndarray) -> np.ndarray:
    """(G, S): the inverse variances of a negative binomial's logarithm, with a mean of 1."""
    counting = 1 / (sizes * rough.sums)
    dispersion = rough.regression.scale - counting.mean(axis=1, keepdims=True)
    weights = 1 / (counting + np.maximum(dispersion, _LEAST_DISPERSION))
    return weights / weights.mean(axis=1, keepdims=True)


def _effects(
    fit: GeneFit,
    errors: Uncertainty,
    effect: np.ndarray,
    before: np.ndarray,
    levels: np.ndarray,
    moves: np.ndarray,
) -> Effects:
    """`levels` (G, S or 1, J) are each source's rates."""
    slopes = levels / fit.sums[:, :, None]  # of the log rates by the fractions
    by_fraction = errors.influence.mT[:, :, :, None] * slopes[:, None]
    shifts = by_fraction.reshape(effect.size, -1) @ moves.reshape(len(moves), -1).T
    unit = (errors.influence**2 / fit.regression.noise.weights[:, :, None]).sum(axis=1)
    return Effects(
        effect=effect,
        variance=errors.variance.reshape(effect.shape),
        degrees=errors.degrees.reshape(effect.shape),
        unit_variance=unit.reshape(effect.shape) + _TINY,
        from_fractions=(shifts**2).sum(axis=1).reshape(effect.shape),
        before=np.broadcast_to(before, effect.shape),
    )


def _in_bulk(fit: GeneFit, moves: np.ndarray, count: int) -> tuple[Effects, np.ndarray]:
    """With the influence (G, S, C)."""
    coefficients, sources = fit.regression.coefficients, moves.shape[2]
    tested = sources + np.arange(count)
    errors = uncertainty(fit.regression, np.eye(coefficients.shape[1])[None, :, tested])
    typical = np.exp(np.log(fit.sums).mean(axis=1))[:, None, None]
    beta, levels = coefficients[:, tested, None], coefficients[:, None, :sources]
    return _effects(fit, errors, beta, typical, levels, moves), errors.influence


def _in_sources(
    fit: GeneFit, terms: Terms, start: np.ndarray, moves: np.ndarray, contrasts: Contrasts
) -> tuple[Effects, np.ndarray]:
    """With the influence (G, S, C * J). `start` (G, S) are the sums of the bulk's model."""
    coefficients, sources = fit.regression.coefficients, moves.shape[2]
    added = terms.added.shape[1]
    level, change = coefficients[:, None, :sources], coefficients[:, sources:added]
    # The error is that of change / m, times m, for the gene's geometric mean m (the delta method).
    # So doubt about m, which is large if subjects differ, does not hide a change within them.
    of_log_mean = np.zeros_like(coefficients)
    of_log_mean[:, :added] = 1 / fit.sums @ terms.added / len(terms.added)
    of_change = np.eye(coefficients.shape[1])[:, sources:added]
    combinations = of_change - of_log_mean[:, :, None] * change[:, None]
    errors = uncertainty(fit.regression, combinations)
    gained = np.maximum(gene_model.precision_gained(fit, terms, start, combinations), 1)
    change = change.reshape(len(change), -1, sources)
    levels = level + contrasts.tested @ change
    effects, gained = (
        _effects(fit, errors, change, level, levels, moves),
        gained.reshape(change.shape),
    )
    widened = effects._replace(
        variance=gained * effects.variance, unit_variance=gained * effects.unit_variance
    )
    return widened, errors.influence


def _lower_error(fit: GeneFit, change: np.ndarray, is_grouped: bool) -> np.ndarray:
    genes, count, sources = change.shape
    picks = np.eye(fit.regression.coefficients.shape[1])
    of_level, of_change = (
        np.tile(picks[:, :sources], count),
        picks[:, sources:][:, : change[0].size],
    )
    falls = is_grouped & (change.reshape(genes, 1, -1) < 0)
    variance = model_variance(fit.regression, of_level + falls * of_change)
    return np.sqrt(variance).reshape(change.shape)


def _correlation(noise: Noise, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    variances = noise.covariance(first, first) * noise.covariance(second, second)
    return noise.covariance(first, second) / np.sqrt(variances + _TINY)


def estimate(
    logs: np.ndarray,
    sizes: np.ndarray,
    fractions: np.ndarray,
    moves: np.ndarray,
    contrasts: Contrasts,
) -> Estimates:
    """From logs (G, S), sizes (S,), mean fractions (S, J), and their moves (M, S, J)."""
    bulk_terms, source_terms = model_terms(fractions, contrasts)
    rough = gene_model.rough_fit(logs, bulk_terms)
    noise = Noise(_weights(rough, sizes), contrasts.subjects, np.zeros(len(rough.sums)))
    noise = gene_model.fitted_noise(logs, bulk_terms, rough.sums, noise)

    bulk_fit = gene_model.full_fit(logs, bulk_terms, rough.sums, noise)
    bulk, bulk_influence = _in_bulk(bulk_fit, moves, len(contrasts.names))

    start = bulk_fit.sums * np.exp(bulk.effect[:, :, 0] @ contrasts.tested.T)
    source_fit = gene_model.full_fit(logs, source_terms, start, noise)
    sources, influence = _in_sources(source_fit, source_terms, start, moves, contrasts)

    beside = bulk_influence.repeat(fractions.shape[1], axis=2)
    correlation = _correlation(source_fit.regression.noise, influence, beside)
    lower_error = _lower_error(source_fit, sources.effect, contrasts.is_grouped)
    return Estimates(bulk, sources, lower_error, correlation.reshape(lower_error.shape))

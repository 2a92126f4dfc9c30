"""Which genes change, and in which source? A regression of the bulk on fractions times group.

    counts[s, g] / size[s] = sum_j fraction[s, j] * (level[j, g] + change[j, g] * x[s]) + noise

as in TOAST (Li et al. 2019). A change belongs to a source if it grows with that source's fraction.
The weights are those of a negative binomial whose mean ignores x, so they cannot favour a finding.
The errors add the variation between patients to how far the changes would move, to first order,
under other posterior draws of the fractions.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import exprel, stdtr

from bayesops.deconvolution.analysis.q_values import (
    adjusted_p_values,
    in_any_source,
    source_q_values,
)
from bayesops.deconvolution.analysis.regression import regress
from bayesops.deconvolution.inputs.contrasts import Contrasts
from bayesops.deconvolution.inputs.subsets import evenly_spaced

FRACTION_DRAWS = 64  # they only give a variance, so few will do
_FEWEST_DEGREES = 3  # with fewer, Student's t has no variance
_SAMPLES_PER_TERM = 5  # with fewer, a covariate's term for each source would cost too much power
_LEAST_MEAN_COUNT = 1.0  # fainter genes cannot show a change, and would only add tests
_SIZE_GENES = 2000  # more add nothing to a median but time
_BASELINE_STEPS = 25  # a rough baseline will do: it sets weights and sizes
_LEAST_EXPECTED = 0.2  # of a gene's mean, so that no sample gets nearly all the weight
_LEAST_DISPERSION = 1e-4  # the moments can come out negative
_VALUES_AT_ONCE = 1_000_000  # to bound the memory


class Changes(NamedTuple):
    """Each is (contrasts, genes, sources). An untested one has NaN, and p- and q-values of 1."""

    log2_fold_change: np.ndarray
    se: np.ndarray
    p_value: np.ndarray
    q_value: np.ndarray


class Overall(NamedTuple):
    """Of a change in any source, beyond what the composition explains: (contrasts, genes)."""

    log2_fold_change: np.ndarray
    p_value: np.ndarray
    q_value: np.ndarray


def samples_needed(sources: int, contrasts: Contrasts) -> int:
    return sources * (1 + len(contrasts.names)) + contrasts.adjusted.shape[1] + _FEWEST_DEGREES


def _baseline(rates: np.ndarray, fractions: np.ndarray) -> np.ndarray:
    """(genes, samples): the rates that the composition alone explains, with no negative level."""
    mean = rates.mean(axis=1, keepdims=True)
    levels = np.tile(mean, fractions.shape[1])
    for _ in range(_BASELINE_STEPS):  # multiplicative updates, for noise of constant relative size
        inverse = 1 / np.maximum(levels @ fractions.T, _LEAST_EXPECTED * mean)
        levels *= (rates * inverse**2) @ fractions / (inverse @ fractions)
    return np.maximum(levels @ fractions.T, _LEAST_EXPECTED * mean)


def _sizes(counts: np.ndarray, fractions: np.ndarray) -> np.ndarray:
    """Median ratios, as in DESeq2, so that a few large changes do not shift all other genes."""
    means, totals = counts.mean(axis=1), counts.sum(axis=0, dtype=float)
    high = np.flatnonzero(means >= np.quantile(means[means > 0], 0.75))
    rates = counts[evenly_spaced(high, _SIZE_GENES)] / (sizes := totals / totals.mean())
    ratios = np.median(rates / _baseline(rates, fractions), axis=0)
    return sizes * np.where(ratios > 0, ratios, 1)  # a very shallow sample has a median of 0


def _fold_changes(
    level: np.ndarray, change: np.ndarray, error: np.ndarray, contrasts: Contrasts
) -> tuple[np.ndarray, np.ndarray]:
    """log2 fold changes and their errors, from changes (genes, contrasts, sources) in the rate.

    A level that is within the noise of zero is raised to that noise. So no source is credited with
    a change in a gene that it lacks.
    """
    if contrasts.is_grouped:
        before, after = (np.maximum(end, error / 2) for end in (level, level + change))
        log_ratio = np.log(after / before)
        between = before * exprel(log_ratio)  # the logarithmic mean of the two
        return log_ratio / np.log(2), error / between / np.log(2)
    spread = contrasts.tested.std()
    change = np.sign(change) * np.minimum(np.abs(change), 2 * np.maximum(level, 0) / spread)
    level = np.maximum(level, error * spread)
    return change / level / np.log(2), error / level / np.log(2)


def _test_genes(
    counts: np.ndarray, sizes: np.ndarray, draws: np.ndarray, mean: np.ndarray, contrasts: Contrasts
) -> np.ndarray:
    """(4, genes, contrasts, sources + 1): fold change, error, p-value, auxiliary p-value.

    The last column is the overall test. A source's auxiliary p-value tests the part of the overall
    change that is independent of the source's own test.
    """
    (samples, sources), count = mean.shape, len(contrasts.names)
    rates = counts / sizes
    expected = _baseline(rates, mean)
    excess = ((rates / expected - 1) ** 2 - 1 / (sizes * expected)).mean(axis=1, keepdims=True)
    weight = (expected / sizes + np.maximum(excess, _LEAST_DISPERSION) * expected**2) ** -0.5

    def within_sources(terms: np.ndarray) -> np.ndarray:
        return weight[:, :, None] * (terms[:, :, None] * mean[:, None]).reshape(samples, -1)

    def in_proportion(terms: np.ndarray) -> np.ndarray:
        return (weight * expected)[:, :, None] * terms

    # A covariate may act on each source in its own way, if there are samples enough to tell.
    has_enough_samples = (
        sources * (1 + count + contrasts.adjusted.shape[1]) * _SAMPLES_PER_TERM <= samples
    )
    adjusted = (within_sources if has_enough_samples else in_proportion)(contrasts.adjusted)
    others = np.concatenate([within_sources(np.ones((samples, 1))), adjusted], axis=2)
    moves, found, directions = (draws - mean).reshape(len(draws), -1).T, [], []
    for expand, width in ((within_sources, sources), (in_proportion, 1)):
        design = np.concatenate([expand(contrasts.tested), others], axis=2)
        fit = regress(design, weight * rates, slice(count * width))
        change, level = np.split(fit.coefficients, [count * width, count * width + sources], 1)[:2]
        change, level = change.reshape(-1, count, width), level[:, None]
        own = level + contrasts.tested @ change * (expand is within_sources)  # (genes, S, J)
        # How each draw moves the expected rates, and through them the changes.
        shifts = np.einsum("gsj,sjd->gsd", own, moves.reshape(samples, sources, -1), optimize=True)
        from_fractions = ((fit.influence * weight[:, None] @ shifts) ** 2).mean(axis=2)
        error = np.sqrt(fit.variance + from_fractions).reshape(change.shape) + 1e-12
        if expand is in_proportion:
            level = (level @ mean.mean(axis=0) / expected.mean(axis=1)[:, None])[:, :, None]
        fold, se = _fold_changes(level, change, error, contrasts)
        found.append([fold, se, 2 * stdtr(fit.degrees, -np.abs(fold / se)), change / error])
        lengths = np.linalg.norm(fit.influence, axis=2, keepdims=True) + np.finfo(float).tiny
        directions.append((fit.influence / lengths).reshape(*change.shape, samples))
    tests = np.concatenate(found, axis=3)
    scores, correlation = tests[3], (np.concatenate(directions, 2) * directions[1]).sum(axis=3)
    apart = (scores[..., -1:] - correlation * scores) / np.sqrt(
        np.maximum(1 - correlation**2, 0.01)
    )
    tests[3] = 2 * stdtr(fit.degrees, -np.abs(apart))
    return tests


def compare_expression(
    counts: np.ndarray,
    is_expressed: np.ndarray,
    draws: np.ndarray,
    contrasts: Contrasts,
    advance: Callable[[int], None],
) -> tuple[Changes, Overall]:
    """From counts (genes, samples), and draws of the read fractions (draws, samples, sources).

    `is_expressed` (genes, sources) is False where the fit rules a gene out of a source.
    """
    mean, (samples, sources) = draws.mean(axis=0), draws.shape[1:]
    draws = draws[evenly_spaced(np.arange(len(draws)), FRACTION_DRAWS)]
    has_reads = counts.mean(axis=1) >= _LEAST_MEAN_COUNT
    has_reads &= samples >= samples_needed(sources, contrasts)
    found = np.full((4, len(counts), len(contrasts.names), sources + 1), np.nan)
    sizes, genes = _sizes(counts, mean), np.flatnonzero(has_reads)
    width = max(FRACTION_DRAWS, samples_needed(sources, contrasts))
    step = max(_VALUES_AT_ONCE // (samples * width), 1)
    for first in range(0, len(genes), step):
        these = genes[first : first + step]
        found[:, these] = _test_genes(counts[these].astype(float), sizes, draws, mean, contrasts)
        advance(these[-1])

    is_tested = np.column_stack([is_expressed, has_reads]) & has_reads[:, None]
    fold, se, *tests = np.where(is_tested, found.transpose(0, 2, 1, 3), np.nan)
    p_values, auxiliary_p_values = np.nan_to_num(tests, nan=1.0)
    anywhere = in_any_source(p_values[..., :-1], p_values[..., -1])
    overall = Overall(fold[..., -1], anywhere, adjusted_p_values(anywhere, has_reads))
    q_values = [
        source_q_values(
            p_values[..., j], auxiliary_p_values[..., j], overall.q_value, is_tested[:, j]
        )
        for j in range(sources)
    ]
    return Changes(fold[..., :-1], se[..., :-1], p_values[..., :-1], np.stack(q_values, 2)), overall

"""Which genes change, and in which source?

For one gene, let y[s] = log(count[s] / size[s] + offset). Sample s has the fractions f[s, j] of
its reads from source j, the tested term x[s] and the covariates z[s]. Two models are fitted:

    bulk:     y[s] = log(sum_j f[s, j] level[j]) + beta x[s]             + gamma z[s] + noise[s]
    sources:  y[s] = log(sum_j f[s, j] (level[j] + change[j] x[s]))      + gamma z[s] + noise[s]
    noise[s] = u[subject of s] + e[s],   u ~ N(0, ratio sigma^2),   e[s] ~ N(0, sigma^2 / weight[s])

The first asks whether the gene changed by more than the composition explains. The second is TOAST's
(Li et al. 2019), fitted on the log scale: a change belongs to a source if it grows with that
source's fraction. Given samples enough, gamma is linear in f, so that a covariate may act on each
source in its own way.

1. The sizes come from the genes that do not change (library_sizes.py).
2. Both models are fitted by Gauss-Newton (gene_model.py), with `ratio` by REML (noise.py).
3. An effect's variance is the larger of the model's and a sandwich (regression.py). For a source,
   it is at least what the slopes of the bulk's model would give (gene_effects.py).
4. Systematic errors of f would move the effect, which gives a second variance (fraction_errors.py).
5. The first variance is moderated across genes (moderation.py), and the second is added.
6. The effect over its error is referred to Student's t. For a source, only that part of the change
   counts which lies above the noise around zero (fold_changes.py).
7. The p-values become lists with a false discovery rate (q_values.py).

Shapes have G genes, S samples, J sources, C contrasts and D draws. docs/compare.md has the limits.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import stdtr

from bayesops.deconvolution.analysis import q_values
from bayesops.deconvolution.analysis.fold_changes import FoldChanges, fold_changes, places
from bayesops.deconvolution.analysis.fraction_errors import systematic_moves
from bayesops.deconvolution.analysis.gene_effects import Effects, Estimates, estimate, model_terms
from bayesops.deconvolution.analysis.gene_model import log_offset, log_rates
from bayesops.deconvolution.analysis.library_sizes import library_sizes
from bayesops.deconvolution.analysis.moderation import moderate
from bayesops.deconvolution.inputs.contrasts import Contrasts

_FEWEST_DEGREES = 3  # with fewer, Student's t has no variance
_LEAST_MEAN_COUNT = 1.0  # fainter genes cannot show a change, and would only add tests
_ALL_READS = 1e6  # in CPM
_VALUES_AT_ONCE = 500_000  # in a design, to bound the memory
_LEAST_INDEPENDENT = 0.01  # of the bulk's variance; a source's test can be nearly the same test


class Changes(NamedTuple):
    """Each is (G, C, J). An untested gene has NaN, no bound, and p- and q-values of 1."""

    log2_fold_change: np.ndarray
    se: np.ndarray
    p_value: np.ndarray
    q_value: np.ndarray
    is_bound: np.ndarray
    baseline_cpm: np.ndarray  # the source's fitted level; for a quantity, at its mean
    group_cpm: np.ndarray


class Overall(NamedTuple):
    """Of a change in any source, beyond what the composition explains. Each is (G, C)."""

    log2_fold_change: np.ndarray
    p_value: np.ndarray
    q_value: np.ndarray
    is_bound: np.ndarray
    baseline_cpm: np.ndarray  # the bulk's plain mean; for a quantity, over all samples
    group_cpm: np.ndarray


class _Tests(NamedTuple):
    """Each has the shape of the effects."""

    error: np.ndarray
    degrees: np.ndarray

    def p_value(self, effect: np.ndarray) -> np.ndarray:
        return 2 * stdtr(self.degrees, -np.abs(effect / self.error))


def samples_needed(sources: int, contrasts: Contrasts) -> int:
    return sources * (1 + len(contrasts.names)) + contrasts.adjusted.shape[1] + _FEWEST_DEGREES


def _estimate_in_batches(
    counts: np.ndarray,
    sizes: np.ndarray,
    draws: np.ndarray,
    contrasts: Contrasts,
    advance: Callable[[int], None],
) -> Estimates:
    """Steps 2 to 4."""
    fractions, moves = draws.mean(axis=0), systematic_moves(draws, contrasts)
    terms = model_terms(fractions, contrasts)[1]
    step, batches = max(_VALUES_AT_ONCE // (terms.added.size + terms.multiplied.size), 1), []
    for first in range(0, len(counts), step):
        logs = log_rates(counts[first : first + step], sizes)
        batches.append(estimate(logs, sizes, fractions, moves, contrasts))
        advance(first + len(logs))
    bulk, sources, lower_error, correlation = zip(*batches, strict=True)
    return Estimates(
        Effects(*map(np.concatenate, zip(*bulk, strict=True))),
        Effects(*map(np.concatenate, zip(*sources, strict=True))),
        np.concatenate(lower_error),
        np.concatenate(correlation),
    )


def _moderated(effects: Effects, abundance: np.ndarray) -> _Tests:
    """Step 5, test by test: one may rest on the noise within subjects, another on that between."""
    noise, degrees = effects.variance / effects.unit_variance, effects.degrees.copy()
    for c, j in np.ndindex(noise.shape[1:]):
        noise[:, c, j], degrees[:, c, j] = moderate(noise[:, c, j], degrees[:, c, j], abundance)
    return _Tests(np.sqrt(noise * effects.unit_variance + effects.from_fractions), degrees)


def _source_folds(
    found: Estimates, error: np.ndarray, offset: float, at: np.ndarray
) -> FoldChanges:
    levels = found.sources.before[..., None] + found.sources.effect[..., None] * at - offset
    # Between subjects a level may be in more doubt than its change within them.
    return fold_changes(levels, at, noise=np.minimum(found.lower_error, error * at.std()))


def _bulk_folds(bulk: Effects, error: np.ndarray, offset: float, at: np.ndarray) -> FoldChanges:
    """beta compares rates plus the offset, and so would understate a faint gene's change."""
    levels = bulk.before[..., None] * np.exp(bulk.effect[..., None] * at) - offset
    return fold_changes(levels, at, noise=offset * error * at.std())


def _auxiliary_p_values(found: Estimates, bulk: _Tests, sources: _Tests) -> np.ndarray:
    """(G, C, J): of that part of the bulk's change which is independent of each source's test."""
    of_bulk, of_sources = found.bulk.effect / bulk.error, found.sources.effect / sources.error
    spread = np.sqrt(np.maximum(1 - found.correlation**2, _LEAST_INDEPENDENT))
    return 2 * stdtr(bulk.degrees, -np.abs(of_bulk - found.correlation * of_sources) / spread)


def _test(
    counts: np.ndarray,
    is_expressed: np.ndarray,
    sizes: np.ndarray,
    found: Estimates,
    per_million: float,
    contrasts: Contrasts,
) -> tuple[Changes, Overall]:
    """Steps 5 to 7."""
    rates, offset, at = counts / sizes, log_offset(sizes), places(contrasts)
    bulk, sources = (_moderated(e, rates.mean(axis=1)) for e in (found.bulk, found.sources))
    folds = _source_folds(found, sources.error, offset, at)
    before = found.sources.before - offset
    baseline, group = (per_million * x.clip(0) for x in (before, before + found.sources.effect))
    # Where a group all but lacks a source, the counts hardly limit that source's levels.
    is_tested = is_expressed[:, None] & (np.maximum(baseline, group) < _ALL_READS)
    p_values = np.where(is_tested, sources.p_value(folds.possible_change), 1)

    anywhere = q_values.in_any_source(p_values, bulk.p_value(found.bulk.effect)[:, :, 0])
    q_anywhere = q_values.adjusted_p_values(anywhere)
    auxiliary, q_sources = _auxiliary_p_values(found, bulk, sources), np.ones_like(p_values)
    for j, genes in enumerate(is_expressed.T):
        if genes.any():
            q_sources[genes, :, j] = q_values.source_q_values(
                p_values[genes, :, j], auxiliary[genes, :, j], q_anywhere[genes]
            )

    changes = Changes(
        log2_fold_change=np.where(is_tested, folds.log2, np.nan),
        se=np.where(is_tested, sources.error * folds.per_change, np.nan),
        p_value=p_values,
        q_value=q_sources,
        is_bound=is_tested & folds.is_bound,
        baseline_cpm=np.where(is_tested, baseline, np.nan),
        group_cpm=np.where(is_tested, group, np.nan),
    )
    in_bulk = _bulk_folds(found.bulk, bulk.error, offset, at)
    log2, is_bound = in_bulk.log2[:, :, 0], in_bulk.is_bound[:, :, 0]
    means = contrasts.means(per_million * rates)
    return changes, Overall(log2, anywhere, q_anywhere, is_bound, *means)


def _untested[Table: (Changes, Overall)](table: type[Table], shape: tuple[int, ...]) -> Table:
    fills = {"p_value": 1.0, "q_value": 1.0, "is_bound": False}
    return table(*(np.full(shape, fills.get(name, np.nan)) for name in table._fields))


def compare_expression(
    counts: np.ndarray,
    is_expressed: np.ndarray,
    draws: np.ndarray,
    contrasts: Contrasts,
    advance: Callable[[int], None],
) -> tuple[Changes, Overall]:
    """From counts (G, S), and draws of the read fractions (D, S, J).

    `is_expressed` (G, J) is False where the fit rules a gene out of a source.
    """
    (samples, sources), shape = draws.shape[1:], (len(counts), len(contrasts.names))
    changes, overall = _untested(Changes, (*shape, sources)), _untested(Overall, shape)
    genes = np.flatnonzero(counts.mean(axis=1) >= _LEAST_MEAN_COUNT)
    if samples < samples_needed(sources, contrasts) or not len(genes):
        return changes, overall
    totals, counts = counts.sum(axis=0, dtype=float), counts[genes]
    sizes = library_sizes(counts, totals, draws.mean(axis=0), contrasts)
    found = _estimate_in_batches(counts, sizes, draws, contrasts, lambda n: advance(genes[n - 1]))
    per_million = 1e6 / (totals / sizes).mean()
    tested = _test(counts, is_expressed[genes], sizes, found, per_million, contrasts)
    for whole, part in zip((*changes, *overall), (*tested[0], *tested[1]), strict=True):
        whole[genes] = part
    return changes, overall

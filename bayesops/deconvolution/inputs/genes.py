"""Choose the genes that the model is fitted to."""

from itertools import combinations

import numpy as np

from bayesops.deconvolution.inputs.cohort import MIXTURE, Cohort, Evidence
from bayesops.deconvolution.inputs.moments import TYPICAL_DISPERSION, moments, shrunken_dispersion
from bayesops.deconvolution.inputs.subsets import (
    evenly_spaced,
    log_mean_profile,
    representative_samples,
)

_TREND_BINS, _GENES_PER_BIN = 20, 100  # enough bins to follow the trend, and genes to average
_LEAST_TREND = 1e-4  # the moments can come out negative
_WELL_EXPRESSED = 0.1  # of the average gene's reads; fainter genes are mostly counting noise


def _summarise(cohort: Cohort) -> tuple[np.ndarray, np.ndarray]:
    """Each source's mean profile, with the mixtures' last; and the replicates' `moments`."""
    rows = representative_samples(cohort)
    groups = [*np.flatnonzero(cohort.defined_by(Evidence.PURE)), MIXTURE]
    profiles = np.empty((len(groups), len(cohort.genes)))
    of_replicates = np.zeros((2, len(cohort.genes)))
    for chunk in cohort.gene_chunks():
        counts = cohort.counts_of(chunk, rows)
        for n, group in enumerate(groups):
            own = cohort.pure_source[rows] == group
            totals = cohort.totals[rows][own]
            profiles[n, chunk] = np.exp(log_mean_profile(counts[own], totals))
            if group != MIXTURE and own.sum() > 1:
                mean = totals[:, None] * profiles[n, chunk]
                of_replicates[:, chunk] += moments(counts[own], mean, TYPICAL_DISPERSION)
    return profiles, of_replicates


def _dispersion(level: np.ndarray, sums: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Shrunk to that of genes of a similar `level`. Without replicates, it is the typical one."""
    trend, bins = np.empty(len(level)), min(_TREND_BINS, 1 + len(level) // _GENES_PER_BIN)
    for genes in np.array_split(np.argsort(level), bins):
        trend[genes] = (sums[genes].sum() + TYPICAL_DISPERSION) / (weight[genes].sum() + 1)
    return shrunken_dispersion(sums, weight, np.maximum(trend, _LEAST_TREND))


def _most_informative(profiles: np.ndarray, dispersion: np.ndarray, depth: float) -> np.ndarray:
    """Genes by Fisher information, with every pair of sources taking turns to pick."""
    orders = []
    for first, second in combinations(profiles * depth, 2):
        mean = (first + second) / 2
        information = (first - second) ** 2 / (mean * (1 + dispersion * mean))
        orders.append(np.argsort(-information, kind="stable"))
    picks = np.stack(orders, axis=1).ravel()
    return picks[np.sort(np.unique(picks, return_index=True)[1])]


def choose_genes(cohort: Cohort, count: int) -> np.ndarray:
    """Positions of `count` genes, or of all that have reads; markers come on top.

    A source without pure samples is best seen in a cross-section of the transcriptome. The
    genes that differ most from the references are absent from it, and say little about it.
    """
    profiles, of_replicates = _summarise(cohort)
    references, bulk = profiles[:-1], profiles[-1]
    expressed = cohort.counts.max(axis=1) > 0
    chosen = np.zeros(len(bulk), bool)
    all_pure = cohort.defined_by(Evidence.PURE).all()
    if len(references) > 1:
        dispersion = _dispersion(references.mean(axis=0), *of_replicates)
        depth = float(np.median(cohort.totals[cohort.is_mixture]))
        order = _most_informative(references, dispersion, depth)
        chosen[order[expressed[order]][: count if all_pure else count // 2]] = True
    if not all_pure:
        level = np.where(expressed & ~chosen, profiles.max(axis=0), 0)
        wanted = count - chosen.sum()
        enough = np.sort(level)[-min(wanted, len(level))]
        pool = np.flatnonzero((level > 0) & (level >= min(_WELL_EXPRESSED / len(level), enough)))
        ratio = bulk[pool] / (references[:, pool].mean(axis=0) if len(references) else 1)
        chosen[evenly_spaced(pool[np.argsort(ratio, kind="stable")], wanted)] = True
    return np.flatnonzero(chosen | (cohort.marker_source >= 0))

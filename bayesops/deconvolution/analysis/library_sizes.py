"""Library sizes that a comparison's own changes do not bias.

A size is a trimmed mean of log ratios, as in edgeR's TMM (Robinson and Oshlack 2010), but to what
the sample's composition predicts. If many genes change one way they pull any such mean along, and
all other genes seem to go the other way. So only genes whose effect is typical are used.
"""

import numpy as np
from scipy.stats import median_abs_deviation, trim_mean

from bayesops.deconvolution.analysis.gene_model import Terms, log_rates, rough_fit
from bayesops.deconvolution.inputs.contrasts import Contrasts
from bayesops.deconvolution.inputs.subsets import evenly_spaced

_MOST_GENES = 2000  # more add nothing to a mean but time
_ROUNDS = 2  # the second is for the genes' levels, which the first fitted under biased sizes
_TYPICAL_WITHIN = 2.5  # standard deviations, which hold 99% of the unchanged genes
_CLIPPINGS = 10  # each narrows the range, until it holds the main peak alone
_TRIMMED = 0.1  # at each end, for genes that are far off in one sample


def _is_typical(effects: np.ndarray) -> np.ndarray:
    """(genes,): whether all of a gene's effects (genes, contrasts) lie in the main peak."""
    is_typical = np.ones(len(effects), bool)
    for _ in range(_CLIPPINGS):
        kept = effects[is_typical]
        reach = _TYPICAL_WITHIN * median_abs_deviation(kept, scale="normal")
        within = (np.abs(effects - np.median(kept, axis=0)) <= reach).all(axis=1)
        if 2 * within.sum() < len(effects):  # most genes are taken to be unchanged
            break
        is_typical = within
    return is_typical


def library_sizes(
    counts: np.ndarray, totals: np.ndarray, fractions: np.ndarray, contrasts: Contrasts
) -> np.ndarray:
    """With a mean of 1, from counts (genes, samples) and fractions (samples, sources)."""
    means, sizes = counts.mean(axis=1), totals.copy()
    high = np.flatnonzero(means >= np.median(means))
    counts = counts[evenly_spaced(high, _MOST_GENES)].astype(float)
    terms = Terms(fractions, np.hstack([contrasts.tested, contrasts.adjusted]))
    tested = fractions.shape[1] + np.arange(len(contrasts.names))
    for _ in range(_ROUNDS):
        logs = log_rates(counts, sizes / sizes.mean())
        fit = rough_fit(logs, terms)
        ratios = logs - np.log(fit.sums)
        is_typical = _is_typical(fit.regression.coefficients[:, tested])
        sizes *= np.exp(trim_mean(ratios[is_typical], _TRIMMED))
    return sizes / sizes.mean()

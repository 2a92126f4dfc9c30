"""One dispersion for each gene, by the method of moments.

    E[(count - mean)^2] = mean + dispersion * mean^2

It serves to choose genes, and to fit a reference, whose types have no counts of their own. Where
each source has its own dispersion, the pilot fit has a regression instead (`pilot/dispersion.py`).
"""

import numpy as np

TYPICAL_DISPERSION = 0.1  # counts that vary by about a third; every estimate starts here
_LEAST_RESIDUAL_PART = 0.05  # a count that alone fixed its mean leaves no residual to scale up
_GREATEST_RATIO = 30.0  # of a squared residual to its variance: one outlier must not spoil a gene
_PRIOR_SAMPLES = 6  # the weight of the other genes, which outweigh a gene's own few replicates
_LEAST_PART = 0.1  # of what the other genes suggest, since the moments can come out negative


def moments(counts: np.ndarray, mean: np.ndarray, current: np.ndarray | float) -> np.ndarray:
    """(2, G): a weighted sum of the samples' estimates, and its weight, in samples.

    Each gene's `mean` (S, G) was fitted to these counts. The `current` dispersion sets the weights.
    """
    information = mean / (1 + current * mean)
    residual_part = np.maximum(1 - information / information.sum(axis=0), _LEAST_RESIDUAL_PART)
    excess = ((counts - mean) ** 2 / residual_part - mean) / mean**2
    excess = np.minimum(excess, _GREATEST_RATIO * (current + 1 / mean))
    weights = (information * current) ** 2 * residual_part
    return np.array([(weights * excess).sum(axis=0), weights.sum(axis=0)])


def shrunken_dispersion(sums: np.ndarray, weight: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """(G,): from the `moments`, and from what is `expected` of each gene."""
    shrunken = (sums + _PRIOR_SAMPLES * expected) / (weight + _PRIOR_SAMPLES)
    return np.maximum(shrunken, _LEAST_PART * expected)

"""Subsets of samples that stand for a large cohort, and their mean profile."""

import numpy as np

_MOST_PER_GROUP = 300  # more samples than this add nothing to a profile but time
_PSEUDO_COUNT = 0.3  # gives a gene without reads a logarithm, well below that of one read


def evenly_spaced(items: np.ndarray, count: int) -> np.ndarray:
    """At most `count` of the items."""
    return items[np.linspace(0, len(items) - 1, min(count, len(items))).round().astype(int)]


def representative_samples(pure_source: np.ndarray) -> np.ndarray:
    """The positions of evenly spaced samples of each source, and of the mixtures."""
    groups = (np.flatnonzero(pure_source == j) for j in np.unique(pure_source))
    return np.sort(np.concatenate([evenly_spaced(group, _MOST_PER_GROUP) for group in groups]))


def log_mean_profile(counts: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """Each gene's log share of the reads. Deep samples count for more, but less than by depth."""
    weight = totals**-0.5
    return np.log((weight @ counts + _PSEUDO_COUNT * weight.mean()) / (weight @ totals))

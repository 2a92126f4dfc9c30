"""Subsets of samples that stand for a large cohort, and their mean profile."""

import numpy as np

from bayesops.deconvolution.inputs.cohort import Roles

_MOST_PER_GROUP = 300  # more samples than this add nothing to a profile but time
_PSEUDO_COUNT = 0.3  # gives a gene without reads a logarithm, well below that of one read


def evenly_spaced(items: np.ndarray, count: int) -> np.ndarray:
    """At most `count` of the items."""
    return items[np.linspace(0, len(items) - 1, min(count, len(items))).round().astype(int)]


def representative_samples(roles: Roles, most: int = _MOST_PER_GROUP) -> np.ndarray:
    """The positions of evenly spaced samples of each source, and of the mixtures.

    They are in the order of their names, so that the order of a file's columns changes nothing.
    """
    by_name = np.argsort(roles.samples.to_numpy(str), kind="stable")
    groups = (by_name[roles.pure_source[by_name] == j] for j in np.unique(roles.pure_source))
    return np.concatenate([evenly_spaced(group, most) for group in groups])


def log_mean_profile(counts: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """Each gene's log share of the reads. Deep samples count for more, but less than by depth."""
    weight = totals**-0.5
    return np.log((weight @ counts + _PSEUDO_COUNT * weight.mean()) / (weight @ totals))

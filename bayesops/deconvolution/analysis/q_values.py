"""False discovery rates for many genes in several sources. Arrays are (genes, contrasts)."""

import numpy as np
from scipy.stats import false_discovery_control

# The customary rate; it only sets weights, so any value keeps the guarantee.
_PROMISING_BELOW = 0.05
_PROMISING_PART = 0.8  # of the allowance for false calls


def adjusted_p_values(p_values: np.ndarray) -> np.ndarray:
    """Benjamini-Hochberg q-values, over the whole array."""
    return false_discovery_control(p_values, axis=None).reshape(p_values.shape)


def in_any_source(of_sources: np.ndarray, overall: np.ndarray) -> np.ndarray:
    """Simes's p-value, in which the overall test counts as much as all the sources' (last axis)."""
    count = of_sources.shape[-1]
    in_some = (np.sort(of_sources) * count / np.arange(1, count + 1)).min(axis=-1)
    smaller, larger = np.sort([in_some, overall], axis=0)
    return np.minimum(2 * smaller, larger)


def source_q_values(
    p_values: np.ndarray, auxiliary_p_values: np.ndarray, anywhere: np.ndarray
) -> np.ndarray:
    """One source's list, with its own false discovery rate.

    Genes whose `auxiliary_p_values` are small get most of the weight. That keeps the rate, since
    those are independent of the p-values (Genovese, Roeder and Wasserman 2006). Many sources would
    mean many chances of a false list. So it holds only genes that changed `anywhere` (q-values),
    and is empty unless one of them passes without weights.
    """
    plain = np.maximum(adjusted_p_values(p_values), anywhere)
    is_promising = adjusted_p_values(auxiliary_p_values) < _PROMISING_BELOW
    if not is_promising.any():
        return plain
    weights = 1 - _PROMISING_PART + _PROMISING_PART * is_promising / is_promising.mean()
    weighted = adjusted_p_values(np.minimum(p_values / weights, 1))
    return np.max([weighted, p_values, anywhere], axis=0).clip(plain.min())

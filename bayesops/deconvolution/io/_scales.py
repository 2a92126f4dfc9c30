"""Refuse expression whose scale is not that of reads: sources add up on no other.

A transcriptome has genes near zero, and a few that are far above the rest. Logarithms flatten its
top, and the background of a microarray lifts its bottom.
"""

import numpy as np

from bayesops import InputError
from bayesops.deconvolution.io._values import LARGEST_LOG

_LARGEST_SHARE = 2  # a table with no larger value holds shares of one, and no logs
_FEWEST_GENES = 50  # fewer have no top to speak of
# By Zipf's law the tenth gene has a tenth of the first. In logarithms it has about half.
_TOP_GENES, _FLAT_TOP = 10, 4
_FLOOR = 0.1  # of the median gene; sequencing has fainter genes, unless they were filtered out
_STEEP = 1.25  # a slope of one is proportional, and this leaves room for noise
_FEWEST_TO_COMPARE = 1000  # genes; the slope of fewer is too noisy
_WELL_COUNTED = 5  # times the least value above zero: a median of fewer counts is too coarse


def refuse_logged_signature(name: str, values: np.ndarray) -> None:
    """`values` is genes x types. A mean of logs cannot be undone, even if its base is known."""
    largest = values.max()
    if not _LARGEST_SHARE < largest <= LARGEST_LOG or len(values) < _FEWEST_GENES:
        return
    ordered = np.sort(values, axis=0)[::-1]
    below_top = np.maximum(np.count_nonzero(values, axis=0) // 100, _TOP_GENES)
    is_flat = ordered[0] < _FLAT_TOP * ordered[below_top, np.arange(values.shape[1])]
    if is_flat.mean() > 0.5:
        raise InputError(
            f"{name} seems to hold log values, or means of logged cells: the largest is "
            f"{largest:.3g}, and no gene stands far above the rest. Types add up only on the scale "
            "of reads. Give the cells themselves, or each type's mean counts. If these are no "
            "logs, multiply them all by 20."
        )


def _is_compressed(values: np.ndarray, other: np.ndarray) -> bool:
    """Whether there is a floor, over which genes rise more slowly than they do in `other`.

    Genes are grouped by their level in `values`. Neither noise nor a filter on those levels can
    then make `other` rise faster than they do.
    """
    lowest, typical = np.quantile(values, [0.01, 0.5], axis=0)
    if np.mean(lowest > _FLOOR * typical) <= 0.5:
        return False
    levels, others = values.mean(axis=1), other.mean(axis=1)
    faint, middling = np.array_split(np.argsort(levels), 4)[:2]
    if np.median(others[faint]) < _WELL_COUNTED * others[others > 0].min(initial=np.inf):
        return False
    rise, other_rise = (np.median(v[middling]) / np.median(v[faint]) for v in (levels, others))
    return bool(other_rise > rise**_STEEP)


def refuse_microarrays(names: tuple[str, str], bulk: np.ndarray, reference: np.ndarray) -> None:
    """Both are genes x columns, on the genes that they share."""
    if len(bulk) < _FEWEST_TO_COMPARE:
        return
    for (name, other), tables in ((names, (bulk, reference)), (names[::-1], (reference, bulk))):
        if _is_compressed(*tables):
            raise InputError(
                f"{name} seems to hold microarray intensities, or values with a background: no "
                f"gene is near zero, and faint genes differ much less than they do in {other}. "
                "Such values are not proportional to RNA, so the fractions would be wrong. Give "
                "sequencing counts or TPM, with no pseudo-count added."
            )

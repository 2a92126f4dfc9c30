"""From a gene's fitted levels to a fold change, which is a bound if a level may be zero."""

from typing import NamedTuple

import numpy as np

from bayesops.deconvolution.inputs.contrasts import Contrasts
from bayesops.deconvolution.inputs.subsets import evenly_spaced

_PLACES = 50  # enough to stand for a quantity's distribution
_TOLD_FROM_ZERO = 2.0  # standard errors, as for a 95% interval
_TINY = 1e-12  # of a count, for a ratio of levels that are all zero


class FoldChanges(NamedTuple):
    """Each is (genes, contrasts, sources)."""

    log2: np.ndarray
    is_bound: np.ndarray  # the true change may be much larger
    per_change: np.ndarray  # log2 for each unit of the rate's change, to convert errors
    possible_change: np.ndarray  # the part of the rate's change that lies above the noise


def places(contrasts: Contrasts) -> np.ndarray:
    """The values of the tested term at which levels are compared."""
    if contrasts.is_grouped:
        return np.array([0.0, 1.0])
    return evenly_spaced(np.sort(contrasts.tested[:, 0]), _PLACES)


def _slope(values: np.ndarray, at: np.ndarray) -> np.ndarray:
    """By least squares, along the last axis. For two groups it is their difference."""
    centred = at - at.mean()
    return (values - values[..., :1]) @ centred / (centred @ centred)


def fold_changes(levels: np.ndarray, at: np.ndarray, noise: np.ndarray) -> FoldChanges:
    """Of `levels` (genes, contrasts, sources, places), whose error near zero is `noise`.

    A level that cannot be told from zero is raised to the least that could, which makes the fold
    change a bound. Only a change above the noise is tested, so that no source is credited with a
    fall in a gene that it lacks.
    """
    least = _TOLD_FROM_ZERO * noise + _TINY
    raised = np.maximum(levels, least[..., None])
    log2, change = _slope(np.log2(raised), at), _slope(raised, at)
    return FoldChanges(
        log2=log2,
        is_bound=levels.min(axis=-1) < least,
        per_change=np.divide(log2, change, out=1 / (np.log(2) * raised[..., 0]), where=change != 0),
        possible_change=_slope(np.maximum(levels, noise[..., None]), at),
    )

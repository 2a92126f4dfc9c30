"""Choose markers for each type of a reference, and find the types that have none."""

import numpy as np
from scipy.sparse.csgraph import connected_components

from bayesops.deconvolution.inputs.atlas import Atlas

# Enough for the platform effects of single genes to average out, and few enough to stay quick.
_MARKERS_PER_TYPE, _FEWEST_MARKERS, _MOST_MARKERS = 150, 1500, 2000
# With no platform effect, every gene adds information, and only time and memory limit them.
_MATCHED_MARKERS, _MATCHED_COUNTS = 4000, 5_000_000
_FLOOR = 3e-6  # of a type's reads: a ratio between levels below this is mostly noise
_LEAST_ERROR = 0.03**2  # no profile is better known than this, whatever its depth
# Of the platform effect's size: smaller differences between two types do not survive that effect.
_LOST_ACROSS_PROTOCOLS = 0.2
_WELL_KNOWN = 0.3  # a squared relative error; a level from under three reads shows nothing
# Two profiles are one if their differences are mostly noise, and hardly any stands out from it.
_SIGNAL_TO_NOISE, _CLEAR_SDS, _CLEAR_FOLD = 1.5, 5.0, 2.0
_FEWEST_CLEAR, _CLEAR_PER_GENE = 2, 5e-4  # among thousands of genes, a few stand out by chance


def alike_types(atlas: Atlas, platform_size: float) -> np.ndarray:
    """A label for each type. Those that the reference cannot tell apart share one."""
    profile = np.log(atlas.profile[:, atlas.is_usable])
    variance = atlas.error[:, atlas.is_usable] + _LEAST_ERROR
    unreliable = 2 * (_LOST_ACROSS_PROTOCOLS * platform_size) ** 2
    is_alike = np.zeros((len(profile), len(profile)), bool)
    for j, k in zip(*np.triu_indices(len(profile), 1), strict=True):
        noise = variance[j] + variance[k]
        is_known = np.minimum(variance[j], variance[k]) < _WELL_KNOWN
        if not is_known.any():
            continue
        differences = (profile[j] - profile[k])[is_known]
        squares, noise = (differences - np.median(differences)) ** 2, noise[is_known]
        is_clear = squares > np.maximum(_CLEAR_SDS**2 * noise, np.log(_CLEAR_FOLD) ** 2)
        squares /= noise + unreliable
        is_alike[j, k] = (
            is_clear.sum() < max(_FEWEST_CLEAR, _CLEAR_PER_GENE * len(squares))
            and squares[~is_clear].sum() <= _SIGNAL_TO_NOISE * (~is_clear).sum()
        )
    return connected_components(is_alike, directed=False)[1]


def marker_count(types: int, mixtures: int, has_platform_effect: bool) -> int:
    usual = int(np.clip(_MARKERS_PER_TYPE * types, _FEWEST_MARKERS, _MOST_MARKERS))
    if has_platform_effect:
        return usual
    return int(np.clip(_MATCHED_COUNTS // mixtures, _FEWEST_MARKERS, _MATCHED_MARKERS))


def choose_markers(
    levels: np.ndarray, donor_variance: np.ndarray, bulk: np.ndarray | None, count: int
) -> np.ndarray:
    """For each gene, the type that it is a marker of, or -1.

    A type's markers have the highest ratios to the next type, less the variation between its
    donors. `bulk` is the mixtures' mean profile, if there is a source after the types: its markers
    are those of which the bulk has more than any type.
    """
    ordered = np.sort(np.log(levels + _FLOOR), axis=0)
    highest = levels.argmax(axis=0)
    margin = ordered[-1] - ordered[-2] if len(levels) > 1 else ordered[-1] - np.log(_FLOOR)
    margin -= np.sqrt(np.take_along_axis(donor_variance, highest[None], 0)[0])
    sources = len(levels) + (bulk is not None)
    each = max(count // sources, 1)
    marker_source, is_free = np.full(len(highest), -1), np.ones(len(highest), bool)

    def take(source: int, candidates: np.ndarray, scores: np.ndarray, most: int) -> None:
        genes = np.flatnonzero(candidates & is_free)
        best = genes[np.argsort(-scores[genes], kind="stable")[:most]]
        marker_source[best], is_free[best] = source, False

    if bulk is not None:
        excess = np.log(bulk + _FLOOR) - ordered[-1]
        take(len(levels), is_free, excess, min(each, max(is_free.sum() // (2 * sources), 1)))
    for j in range(len(levels)):
        take(j, highest == j, margin, each)
    return marker_source

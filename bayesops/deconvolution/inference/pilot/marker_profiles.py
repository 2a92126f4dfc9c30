"""Learn each marker source's profile from the genes that follow its markers.

A profile that was free in the fit would leave its few markers, and model the tumours' own variety
instead. So each gene is first regressed on the shares that the markers alone give, and the fit
then holds those profiles, as it does the dispersions.
"""

import numpy as np

from bayesops.deconvolution.inference.pilot.dispersion import update_dispersion
from bayesops.deconvolution.inference.pilot.scoring import update_genes
from bayesops.deconvolution.inputs.cohort import Evidence
from bayesops.deconvolution.inputs.design import Design
from bayesops.deconvolution.inputs.subsets import evenly_spaced, log_mean_profile
from bayesops.deconvolution.model.mean import without_factors

_ROUNDS = 8  # few, since the abundances are fixed and only the profiles move
_MOST_MIXTURES = 300  # more add nothing to a profile but time


def learn_marker_profiles(design: Design, shares: np.ndarray, centre: np.ndarray) -> np.ndarray:
    """(marker sources, G): log profiles, from their `shares` and all sources' prior `centre`."""
    rows = evenly_spaced(np.flatnonzero(design.is_mixture), _MOST_MIXTURES)
    counts, totals, shares = design.counts[rows], design.totals[rows], shares[rows]
    reads = totals * counts.sum() / totals.sum()  # expected in the chosen genes
    bulk, is_marked = log_mean_profile(counts, reads), design.defined_by(Evidence.MARKERS)
    # One profile stands for all other sources.
    centre = np.vstack([np.where(design.marker_source < 0, bulk, -np.inf), centre[is_marked]])
    for row, source in enumerate(np.flatnonzero(is_marked)):
        own = design.marker_source == source
        centre[row + 1, own] = bulk[own] - np.log(shares[:, row].mean())
    fractions = np.column_stack([1 - shares.sum(axis=1), shares])
    point = without_factors(np.log(fractions * reads[:, None]), centre.copy())
    for _ in range(_ROUNDS):
        update_dispersion(point, counts, update_genes(point, counts, centre))
    return point.profile[1:]

"""A reference beside some of the mixtures, on the same genes: what the pilot fit learns from."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from bayesops.deconvolution.inference.pilot.levels import Levels, fit_levels, pooled
from bayesops.deconvolution.inputs.atlas import Atlas
from bayesops.deconvolution.inputs.cohort import Cohort
from bayesops.deconvolution.inputs.reference_cohort import exposures
from bayesops.deconvolution.inputs.subsets import evenly_spaced, representative_samples

# The share of the counts' variance about the blend that a background must explain. A smaller gain
# also comes from noise in the reference's low levels, and acting on it would erase rare types.
_BACKGROUND_EXPLAINS = 0.5
_FEW_MIXTURES = 60  # enough to measure how much they vary to a tenth


@dataclass(frozen=True, eq=False)
class Panel:
    """Its types are the reference's, but that those which cannot be told apart are one."""

    rows: np.ndarray  # (G,): each gene's position in the bulk
    counts: np.ndarray  # (S, G), with deep libraries scaled down
    by_length: np.ndarray  # (G,): the part of the platform effect that gene length explains
    profile: np.ndarray  # (J, G): times that part
    error: np.ndarray  # (J, G)
    donor_variance: np.ndarray  # (J, G)
    dispersion: float  # of a typical gene, between the mixtures

    def of_genes(self, genes: np.ndarray) -> Self:
        names = ("rows", "counts", "by_length", "profile", "error", "donor_variance")
        return replace(self, **{name: getattr(self, name)[..., genes] for name in names})

    def of_a_few(self) -> Self:
        """Of its mixtures, for a step that costs much for each."""
        return replace(self, counts=evenly_spaced(self.counts, _FEW_MIXTURES))

    @cached_property
    def bulk(self) -> np.ndarray:
        return pooled(self.counts)

    def levels(self, further: np.ndarray | None = None, its_error: float = 0.0) -> Levels:
        """Of the types in the mixtures' mean, and last of a `further` profile."""
        profile, error = self.profile, self.error
        if further is not None:
            profile = np.vstack([profile, further])
            error = np.vstack([error, np.full_like(further, its_error)])
        return fit_levels(self.bulk, self.dispersion / len(self.counts), profile, error)


def median_type(profile: np.ndarray) -> np.ndarray:
    """(G,): it has no type's markers."""
    return np.sort(profile, axis=0)[(len(profile) - 1) // 2]


def make_panel(
    cohort: Cohort, atlas: Atlas, alike: np.ndarray, length_slope: float, dispersion: float
) -> Panel:
    """`alike` numbers each type's group, from zero."""
    rows = representative_samples(cohort)
    rows = rows[cohort.is_mixture[rows]]
    members = np.arange(alike.max() + 1)[:, None] == alike
    weights = members / members.sum(axis=1, keepdims=True)
    by_length = np.exp(length_slope * atlas.log_length)
    return Panel(
        rows=atlas.rows,
        counts=cohort.counts_of(atlas.rows, rows) / exposures(cohort.totals[rows])[:, None],
        by_length=by_length,
        profile=weights @ atlas.profile * by_length,
        error=weights @ atlas.error,
        donor_variance=weights @ atlas.donor_variance,
        dispersion=dispersion,
    )


def with_background(panel: Panel, markers: np.ndarray) -> Panel:
    """Add the same reads to every gene of every type, if the `markers` plainly have them.

    Protocols that read probes, and not sequences, give counts even for genes that are silent.
    """
    own = panel.of_genes(markers)
    flat = own.profile.mean()
    plain, fit = own.levels(), own.levels(np.full(len(markers), flat))
    if fit.explained_beyond(plain) < _BACKGROUND_EXPLAINS:
        return panel
    added = flat * fit.levels[-1] / fit.levels[:-1].sum()
    error = panel.error * (panel.profile / (panel.profile + added)) ** 2
    return replace(panel, profile=panel.profile + added, error=error)

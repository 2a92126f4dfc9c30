"""How the mixtures differ from every blend of the references, over all well-expressed genes."""

from typing import NamedTuple

import numpy as np

from bayesops.deconvolution.inference.pilot.gene_dispersion import fit_mixtures
from bayesops.deconvolution.inference.pilot.levels import Levels, fit_levels, pooled
from bayesops.deconvolution.inputs.atlas import Atlas
from bayesops.deconvolution.inputs.cohort import Cohort
from bayesops.deconvolution.inputs.moments import TYPICAL_DISPERSION
from bayesops.deconvolution.inputs.subsets import representative_samples
from bayesops.deconvolution.model.mean import without_factors

_MOST_GENES, _MOST_MIXTURES = 4000, 60  # this runs before every fit, so a sample of each must do
_ROUNDS = 10  # of `fit_mixtures`, from a start that only has the types' mean levels
_HARMFUL = 0.12  # the size of a platform effect that biases the fractions
# The median residual is 0.67 sds if the reference's noise is its own. Mixtures that are made of
# its cells share that noise, and lie closer.
_TOO_CLOSE = 0.5


class Mismatch(NamedTuple):
    size: float  # of the platform effect
    harmless_size: float  # the greatest that is no batch effect
    length_slope: float
    dispersion: float  # of a typical gene
    shares_noise: bool  # whether the mixtures have the reference's noise too
    is_unlike: bool = False  # whether none of the differences between its types show in them
    surplus_genes: tuple[str, ...] = ()  # the best markers of a source that the fit added

    @property
    def has_batch_effect(self) -> bool:
        return self.size > self.harmless_size


def measure_mismatch(cohort: Cohort, atlas: Atlas) -> Mismatch:
    """`atlas` has only usable genes."""
    rows = representative_samples(cohort, _MOST_MIXTURES)
    counts = cohort.counts_of(atlas.rows, rows[cohort.is_mixture[rows]])
    observed, blend = pooled(counts), atlas.profile.mean(axis=0)
    # Genes that are high on either side, so that the choice favours neither.
    height = observed / observed.sum() + blend / blend.sum()
    genes = np.argsort(-height, kind="stable")[:_MOST_GENES]
    atlas, counts = atlas.of_genes(genes), counts[:, genes]
    bulk, samples = pooled(counts), len(counts)
    # A lone pure sample does not show its own noise, which is taken to be the mixtures'.
    is_alone = np.array([[(cohort.pure_source == j).sum() == 1] for j in range(len(atlas.profile))])

    def fitted(dispersion: np.ndarray | float) -> Levels:
        error = atlas.error + is_alone * dispersion
        return fit_levels(bulk, dispersion / samples, atlas.profile, error, atlas.log_length)

    fit = fitted(TYPICAL_DISPERSION)
    profile = np.log(atlas.profile) + fit.slope * atlas.log_length + fit.residuals
    depth = np.maximum(counts.sum(axis=1), 1) / bulk.sum()
    point = without_factors(np.log(np.outer(depth, fit.levels)), profile)
    dispersion = fit_mixtures(point, counts, np.zeros(len(genes)), 1.0, _ROUNDS)
    fit = fitted(dispersion)
    noise = np.sqrt(np.median(fit.spread + fit.noise) - fit.size**2)
    distance = np.median(np.abs(fit.residuals) / np.sqrt(fit.spread + fit.noise))
    return Mismatch(
        size=fit.size,
        harmless_size=max(_HARMFUL, noise / 2),
        length_slope=fit.slope,
        dispersion=float(np.median(dispersion)),
        shares_noise=samples > 1 and bool(distance < _TOO_CLOSE),
    )

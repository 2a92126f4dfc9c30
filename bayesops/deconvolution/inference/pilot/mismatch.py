"""How the mixtures differ from every blend of the references, over all well-expressed genes.

A batch effect moves genes up as often as down, and is the same in every mixture. A missing source
only adds reads, and more of them where there is more of it.
"""

from typing import NamedTuple

import numpy as np

from bayesops.deconvolution.inference.pilot.gene_dispersion import fit_mixtures
from bayesops.deconvolution.inference.pilot.levels import Levels, fit_levels, pooled
from bayesops.deconvolution.inputs.atlas import Atlas
from bayesops.deconvolution.inputs.cohort import Cohort
from bayesops.deconvolution.inputs.moments import TYPICAL_DISPERSION
from bayesops.deconvolution.inputs.subsets import evenly_spaced
from bayesops.deconvolution.model.expected import Expected
from bayesops.deconvolution.model.mean import without_factors

_MOST_GENES, _MOST_MIXTURES = 4000, 60  # this runs before every fit, so a sample of each must do
_ROUNDS = 10  # of `fit_mixtures`, from a start that only has the types' mean levels
# Sizes of the platform effect: one that can be told from nothing, one that biases the fractions,
# and one that a missing source alone does not make.
_NOTICEABLE, _HARMFUL, _BEYOND_A_MISSING_SOURCE = 0.03, 0.12, 0.35
# A correlation must be large, and with few genes also far beyond chance, to show a missing source.
_LEAST_CORRELATION, _CHANCE_SDS = 0.4, 4.5
_FAR_FOLD, _FAR_SCALES = 4.0, 2.0  # a gene is far off if neither noise nor the platform explains it
_ONE_SIDED = 5  # times as much above as below: a batch effect has about as much on either side
# So many genes, this part of the genes, or this part of the reads: less could be stray outliers.
_FEWEST_FAR, _LEAST_FAR_GENES, _LEAST_FAR_READS = 5, 0.003, 0.2
_NAMED = 5  # enough to recognise the source by


class Mismatch(NamedTuple):
    size: float  # of the platform effect
    length_slope: float
    resemblance: float  # the correlation of their mean with the best blend, in log counts
    has_batch_effect: bool
    has_missing_source: bool
    surplus_genes: list[str]  # those of which the mixtures have most beyond the references


def _surplus_varies(fit: Levels, expected: Expected, counts: np.ndarray) -> bool:
    """Whether the mixtures differ most along the pattern by which their mean is off."""
    if len(counts) < 3 or fit.size < _NOTICEABLE:
        return False
    residuals = np.clip(expected.score(counts) / np.sqrt(expected.information), -5, 5)
    component = np.linalg.svd(residuals - residuals.mean(axis=0), full_matrices=False)[2][0]
    pattern = np.maximum(-np.expm1(-fit.residuals), -1) * np.sqrt(expected.information.mean(axis=0))
    correlation = abs(np.corrcoef(component, pattern / (fit.spread + fit.noise))[0, 1])
    return bool(correlation > max(_LEAST_CORRELATION, _CHANCE_SDS / np.sqrt(len(pattern))))


def _surplus_is_one_sided(fit: Levels, bulk: np.ndarray) -> bool:
    """Whether many more genes, or many more reads, lie far above the blend than far below it."""
    far = np.log(_FAR_FOLD) + _FAR_SCALES * np.sqrt(fit.spread + fit.noise)
    above, below = fit.residuals > far, fit.residuals < -far
    blend = (bulk + 0.5) * np.exp(-fit.residuals)
    fewest = max(_FEWEST_FAR, _LEAST_FAR_GENES * len(bulk), _ONE_SIDED * below.sum())
    least = max(_LEAST_FAR_READS, _ONE_SIDED * blend[below].sum() / blend.sum())
    return bool(above.sum() >= fewest or bulk[above].sum() / bulk.sum() >= least)


def measure_mismatch(cohort: Cohort, atlas: Atlas) -> Mismatch:
    rows = evenly_spaced(np.flatnonzero(cohort.is_mixture), _MOST_MIXTURES)
    atlas = whole = atlas.of_genes(np.flatnonzero(atlas.is_usable))
    counts = cohort.counts_of(atlas.rows, rows)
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
    fit = fitted(fit_mixtures(point, counts, np.zeros(len(genes)), 1.0, _ROUNDS))

    is_missing = _surplus_varies(fit, point.expected(), counts) or _surplus_is_one_sided(fit, bulk)
    noise = np.sqrt(np.median(fit.spread + fit.noise) - fit.size**2)
    least = _BEYOND_A_MISSING_SOURCE if is_missing else max(_HARMFUL, noise / 2)
    surplus = np.argsort(-fit.residuals / np.sqrt(fit.spread + fit.noise), kind="stable")[:_NAMED]
    named = list(cohort.genes[atlas.rows[surplus]])
    best = fit.levels @ whole.profile * np.exp(fit.slope * whole.log_length)
    resemblance = float(np.corrcoef(np.log1p([observed, best]))[0, 1])
    return Mismatch(fit.size, fit.slope, resemblance, fit.size > least, is_missing, named)

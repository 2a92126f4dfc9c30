"""From a cohort to its model: check the references, choose genes, and make the pilot fit."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bayesops import InputError
from bayesops.deconvolution.inference.pilot.mismatch import Mismatch, measure_mismatch
from bayesops.deconvolution.inference.pilot.missing import size_to_beat
from bayesops.deconvolution.inference.pilot.other_source import OtherSource, fit_other_source
from bayesops.deconvolution.inference.pilot.panel import Panel, make_panel, with_background
from bayesops.deconvolution.inference.pilot.relevance import is_unlike
from bayesops.deconvolution.inference.pilot.with_reference import fit_reference_pilot
from bayesops.deconvolution.inference.pilot.with_samples import fit_pilot
from bayesops.deconvolution.inputs.atlas import Atlas
from bayesops.deconvolution.inputs.cohort import Cohort, Evidence
from bayesops.deconvolution.inputs.denoising import denoised
from bayesops.deconvolution.inputs.design import make_design
from bayesops.deconvolution.inputs.reference_cohort import (
    atlas_of_pure_samples,
    with_other_source,
    with_pure_samples_as_reference,
    with_unit_of_unknown_source,
)
from bayesops.deconvolution.inputs.type_markers import alike_types, choose_markers, marker_count
from bayesops.deconvolution.model.specification import Specification

# Time grows with the genes, and more would not remove the errors that they share.
DEFAULT_GENES = 600
_FEWEST_GENES_TO_JUDGE = 30  # a batch effect is judged from the spread over the genes
_WELL_EXPRESSED = 3000  # genes, of which every third stands beside the markers for comparison
_NAMED = 5  # enough genes to recognise the source by
_UNLIKE = (
    "The sources of the {} explain almost nothing of the mixtures: their markers do not stand out, "
    "and do not rise and fall together. Check that both are of the same tissue, and that the gene "
    "ids belong to their values. If these sources are only a small part of the mixtures, name the "
    "rest with --unknown NAME (unknown=)."
)


class Prepared(NamedTuple):
    # It may have gained a source, and have had its pure samples summed into a reference.
    cohort: Cohort
    specification: Specification
    mismatch: Mismatch | None  # none where a source that is learnt could pass for a batch effect


def _with_pure_samples(
    cohort: Cohort, alike: np.ndarray, n_genes: int | None, factors: int | None
) -> Specification:
    design = replace(make_design(cohort, n_genes or DEFAULT_GENES), alike=_of_all(cohort, alike))
    return fit_pilot(design, factors)


def _of_all(cohort: Cohort, alike: np.ndarray) -> np.ndarray:
    """Each further source gets a label of its own."""
    further = np.arange(len(cohort.sources) - len(alike))
    return np.append(alike, alike.max(initial=-1) + 1 + further)


def _marker_source(panel: Panel, count: int, with_other: bool = False) -> np.ndarray:
    """By the levels in the reference's own protocol, since it is their noise that matters."""
    levels, bulk = panel.profile / panel.by_length, None
    if with_other:
        bulk = panel.bulk / panel.by_length * panel.profile.sum(axis=1).mean() / panel.bulk.sum()
    return choose_markers(levels, panel.donor_variance, bulk, count)


def _cross_section(panel: Panel, markers: np.ndarray) -> Panel:
    """The markers, and genes that all types express."""
    by_level = np.argsort(-panel.profile.mean(axis=0), kind="stable")
    return panel.of_genes(np.union1d(markers, by_level[:_WELL_EXPRESSED:3]))


def _surplus_genes(
    cohort: Cohort, panel: Panel, marker_source: np.ndarray, other: OtherSource
) -> tuple[str, ...]:
    fit = other.fit
    of_types = fit.levels @ panel.profile[:, marker_source >= 0]
    best = np.argsort(-other.profile / (of_types + of_types.mean()), kind="stable")[:_NAMED]
    return tuple(cohort.genes[panel.rows[marker_source >= 0][best]])


def _other_source(
    panel: Panel, markers: np.ndarray, count: int, is_named: bool
) -> tuple[np.ndarray, OtherSource] | None:
    """The markers and the fit of a further source, if it is named or the evidence asks for it."""
    to_beat = np.inf if is_named else size_to_beat(_cross_section(panel, markers))
    if not to_beat:
        return None
    source = _marker_source(panel, count, with_other=True)
    other = fit_other_source(panel, source)
    return (source, other) if other.fit.size < to_beat else None


def _check_and_fit(
    cohort: Cohort, whole: Atlas, n_genes: int | None, factors: int | None
) -> Prepared:
    atlas = whole.of_genes(np.flatnonzero(whole.is_usable))
    mismatch, alike = measure_mismatch(cohort, atlas), np.arange(len(atlas.profile))
    if not (mismatch.shares_noise and cohort.n_cell_types):
        alike = alike_types(atlas, mismatch.size if cohort.n_cell_types else 0.0)
        atlas = denoised(atlas)
    panel = make_panel(cohort, atlas, alike, mismatch.length_slope, mismatch.dispersion)
    count = n_genes or marker_count(
        len(panel.profile), len(cohort.mixtures), mismatch.has_batch_effect
    )
    source = _marker_source(panel, count)
    markers, is_named = np.flatnonzero(source >= 0), Evidence.NONE in cohort.evidence

    mismatch = mismatch._replace(is_unlike=is_unlike(_cross_section(panel, markers)))
    if not is_named:
        if mismatch.is_unlike:
            raise InputError(_UNLIKE.format("reference" if cohort.n_cell_types else "pure samples"))
        panel = with_background(panel, markers)
    source, other = _other_source(panel, markers, count, is_named) or (source, None)
    if other is not None:
        mismatch = mismatch._replace(size=min(mismatch.size, other.fit.size))
        if not is_named:
            genes = _surplus_genes(cohort, panel, source, other)
            cohort, mismatch = with_other_source(cohort), mismatch._replace(surplus_genes=genes)
        cohort = with_unit_of_unknown_source(cohort)

    if not cohort.n_cell_types:
        if other is None and not mismatch.has_batch_effect:
            return Prepared(cohort, _with_pure_samples(cohort, alike, n_genes, factors), mismatch)
        cohort = with_pure_samples_as_reference(cohort, whole)
    alike = _of_all(cohort, alike)
    specification = fit_reference_pilot(cohort, panel, source, other, alike, mismatch.length_slope)
    return Prepared(cohort, specification, mismatch)


def prepare(cohort: Cohort, n_genes: int | None, factors: int | None) -> Prepared:
    if cohort.atlas is not None:
        return _check_and_fit(cohort, cohort.atlas, n_genes, factors)
    alike, is_pure = np.arange(0), cohort.defined_by(Evidence.PURE)
    if is_pure.sum() > 1:
        atlas = atlas_of_pure_samples(cohort)
        if atlas.is_usable.sum() >= _FEWEST_GENES_TO_JUDGE:
            if is_pure.all():
                return _check_and_fit(cohort, atlas, n_genes, factors)
            alike = alike_types(atlas, 0.0)
    return Prepared(cohort, _with_pure_samples(cohort, alike, n_genes, factors), None)

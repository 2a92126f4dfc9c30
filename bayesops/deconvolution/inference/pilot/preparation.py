"""From a cohort to its model: check the references, choose genes, and make the pilot fit."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bayesops.deconvolution.inference.pilot.mismatch import Mismatch, measure_mismatch
from bayesops.deconvolution.inference.pilot.with_reference import fit_reference_pilot
from bayesops.deconvolution.inference.pilot.with_samples import fit_pilot
from bayesops.deconvolution.inputs.cohort import Cohort, Evidence
from bayesops.deconvolution.inputs.design import make_design
from bayesops.deconvolution.inputs.reference_cohort import (
    atlas_of_pure_samples,
    with_pure_samples_as_reference,
)
from bayesops.deconvolution.inputs.type_markers import alike_types
from bayesops.deconvolution.model.specification import Specification

# Time grows with the genes, and more would not remove the errors that they share.
DEFAULT_GENES = 600
_FEWEST_GENES_TO_JUDGE = 30  # a batch effect is judged from the spread over the genes


class Prepared(NamedTuple):
    cohort: Cohort  # without its pure samples, if they proved to be of another batch
    specification: Specification
    mismatch: Mismatch | None  # none where a source that is learnt could pass for a batch effect


def prepare(cohort: Cohort, n_genes: int | None, factors: int | None) -> Prepared:
    atlas, mismatch, alike = cohort.atlas, None, np.arange(len(cohort.sources))
    if atlas is None and cohort.defined_by(Evidence.PURE).sum() > 1:
        atlas = atlas_of_pure_samples(cohort)
        atlas = atlas if atlas.is_usable.sum() >= _FEWEST_GENES_TO_JUDGE else None
    if atlas is not None:
        alike[: len(atlas.profile)] = alike_types(atlas, same_protocol=not cohort.n_cell_types)
        if cohort.n_cell_types or cohort.defined_by(Evidence.PURE).all():
            mismatch = measure_mismatch(cohort, atlas)
            if mismatch.has_batch_effect and not cohort.n_cell_types:
                cohort = with_pure_samples_as_reference(cohort, atlas)
    if mismatch is not None and cohort.n_cell_types:
        specification = fit_reference_pilot(cohort, alike, mismatch.length_slope, n_genes)
    else:
        design = replace(make_design(cohort, n_genes or DEFAULT_GENES), alike=alike)
        specification = fit_pilot(design, factors)
    return Prepared(cohort, specification, mismatch)

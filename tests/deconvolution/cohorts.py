"""Small cohorts of each kind, as far as the pilot fit."""

from functools import cache

import numpy as np

from bayesops import read_reference
from bayesops.deconvolution.inference.pilot.preparation import prepare
from bayesops.deconvolution.inference.pilot.with_samples import fit_pilot
from bayesops.deconvolution.inputs.cohort import assemble
from bayesops.deconvolution.inputs.design import make_design
from bayesops.deconvolution.inputs.reference_cohort import assemble_with_reference
from bayesops.deconvolution.simulate import simulate_cohort, simulate_tissue

KINDS = ("plain", "factors", "anchors", "estimates", "everything", "reference", "reference+")


def with_a_reference(has_extras):
    """The extras are an unknown source and two anchors."""
    counts, cells, truth, _ = simulate_tissue(types=3, mixtures=5, genes=200, cells=10, depth=5e6)
    reference, sheet, unknown = read_reference(cells, "cell_type", "donor"), None, None
    if has_extras:
        reference, unknown = read_reference(reference.expression.iloc[:, :2]), "type_3"
        sheet = truth[:2].add_prefix("known_").reindex(truth.index).assign(source="")
        sheet = sheet.reset_index(names="sample")
    cohort = assemble_with_reference(counts, sheet, unknown, reference, "cells")
    return prepare(cohort, 90, None).specification


@cache
def specification_of(kind):
    if kind.startswith("reference"):
        return with_a_reference(kind == "reference+")
    unknown = kind in ("factors", "estimates", "everything")
    cohort = simulate_cohort(
        mixtures=24 if kind in ("factors", "everything") else 5,
        references=3,
        genes=100,
        depth=1e5,
        dispersion=0.002,
        unknown=unknown,
        anchors=2 * (kind in ("anchors", "everything")),
    )
    if kind == "absent":  # the first mixture has nothing of the third source
        cohort.counts["mixture_1"] = cohort.parts[:2, :, 0].sum(axis=0)
    sheet, markers = cohort.samples, None
    if kind in ("estimates", "everything"):
        sheet = sheet.assign(estimate_tumor=cohort.truth["tumor"].round(1).reset_index(drop=True))
    if kind == "everything":
        markers = {"stroma": ["gene_1", "gene_2", "gene_3"]}
    cohort = assemble(cohort.counts, sheet, "tumor" if unknown else None, markers)
    specification = fit_pilot(make_design(cohort, 100), None)
    assert specification.pilot.ranks.any() == (kind in ("factors", "everything"))
    return specification


def nearby(centre, seed, spread=0.05):
    rng = np.random.default_rng(seed)
    return {name: rng.normal(value, spread, value.shape) for name, value in centre.items()}

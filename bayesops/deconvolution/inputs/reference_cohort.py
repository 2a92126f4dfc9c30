"""Cohorts whose sources a reference defines: one that was given, or one made of pure samples."""

from dataclasses import replace
from typing import Unpack

import numpy as np
import pandas as pd

from bayesops import InputError
from bayesops._toolkit import listed
from bayesops.deconvolution import io
from bayesops.deconvolution.arguments import (
    Counts,
    Reading,
    Sheet,
)
from bayesops.deconvolution.inputs.atlas import Atlas, make_atlas, match_reference
from bayesops.deconvolution.inputs.cohort import Cohort, Evidence, cohort_from, read_cohort
from bayesops.deconvolution.inputs.subsets import evenly_spaced, representative_samples

_PER_MILLION = 1e6
_SAMPLES_TO_JUDGE = 300  # more add nothing to a mean profile but time
_TOO_SHALLOW = 1e5  # normalised values that add up to less would pass for very noisy counts


def as_reads(table: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
    """Normalised values of any total, such as fractions, count as much as TPM does."""
    totals = table.to_numpy().sum(axis=0, dtype=float)
    is_scaled = any(
        getattr(note, "kind", "") == "scale_accepted" for note in table.attrs.get("notes", ())
    )
    if not is_scaled or not 0 < totals.max() < _TOO_SHALLOW:
        return table, []
    scaled = table * (_PER_MILLION / np.where(totals > 0, totals, 1))
    return scaled, ["Scaled each sample to add up to a million."]


def exposures(totals: np.ndarray) -> np.ndarray:
    """What each library's counts are divided by, so that it counts as a million reads at most.

    Below one read in a million, a gene's level is mostly background that no reference describes.
    More depth would only give such genes more weight, and make counts disagree with their TPM.
    """
    return np.maximum(totals / _PER_MILLION, 1)


def _check_scales(table: pd.DataFrame, reference: io.Reference) -> None:
    rows = io.match_genes(reference.expression.index, table.index)[0]
    samples = evenly_spaced(table.to_numpy().sum(axis=0, dtype=float).argsort(), _SAMPLES_TO_JUDGE)
    bulk = table.to_numpy()[:, samples][rows[rows >= 0]]
    names = str((table.attrs.get("files") or ["The table of counts"])[0]), reference._name
    io.refuse_microarrays(names, bulk, reference.expression.to_numpy()[rows >= 0])


def assemble_with_reference(
    counts: Counts,
    samples: Sheet | None,
    unknown: str | None,
    reference: io.Reference,
    unit: str,
    **reading: Unpack[Reading],
) -> Cohort:
    reading["allow_normalized"] = True
    table, sheet, files = read_cohort(counts, samples, **reading)
    if pure := list(sheet.source.index[sheet.source != ""]):
        raise InputError(
            f"{sheet.name} gives {listed(pure, 3)} a source, but with --reference (reference=) "
            "the reference defines the sources, and every sample is a mixture. Empty the `source` "
            "column, or leave out the reference."
        )
    table, notes = as_reads(table)
    files += reference._files
    cohort = cohort_from(table, sheet, files, unknown, None, 1, reference.types.index)
    atlas = match_reference(reference, table, unit if reference._content_from else "reads", notes)
    _check_scales(table, reference)
    notes = [*cohort.notes, *reference.notes, *notes]
    return replace(cohort, atlas=atlas, reference=reference, notes=tuple(notes))


def atlas_of_pure_samples(cohort: Cohort) -> Atlas:
    """Of the sources that have them, which come first."""
    rows = representative_samples(cohort)
    genes = np.flatnonzero(cohort.counts.max(axis=1) > 0)
    counts = {
        cohort.sources[j]: cohort.counts_of(genes, rows[cohort.pure_source[rows] == j])
        for j in np.flatnonzero(cohort.defined_by(Evidence.PURE))
    }
    reference = io.reference_from_samples(cohort.genes[genes], counts)
    return make_atlas(reference, cohort.genes, genes, np.ones(len(cohort.genes), bool), "reads")


def with_other_source(cohort: Cohort) -> Cohort:
    """With a last source that nothing defines: "other", or "other 2" if that name is taken."""
    taken, name, number = {*map(io.source_key, cohort.sources)}, "other", 1
    while io.source_key(name) in taken:
        number += 1
        name = f"other {number}"
    gaps = np.full(len(cohort.mixtures), np.nan)
    return replace(
        cohort,
        sources=cohort.sources.insert(len(cohort.sources), name),
        evidence=(*cohort.evidence, Evidence.NONE),
        estimates=np.column_stack([cohort.estimates, gaps]),
        known=np.column_stack([cohort.known, gaps]),
    )


def with_unit_of_unknown_source(cohort: Cohort) -> Cohort:
    """Without that source's mRNA content, no source's share of the cells is known."""
    atlas, reference = cohort.atlas, cohort.reference
    if atlas is None or reference is None or atlas.unit == "reads":
        return cohort
    if reference._unknown_content or np.isfinite(cohort.known).any():
        return cohort
    return replace(cohort, atlas=replace(atlas, unit="reads", lacks_content=True))


def with_pure_samples_as_reference(cohort: Cohort, atlas: Atlas) -> Cohort:
    """The mixtures alone, for pure samples that come from another batch."""
    mixed = cohort.is_mixture
    return replace(
        cohort,
        samples=cohort.mixtures,
        evidence=tuple(Evidence.REFERENCE if e is Evidence.PURE else e for e in cohort.evidence),
        pure_source=cohort.pure_source[mixed],
        counts=cohort.counts[:, mixed],
        totals=cohort.totals[mixed],
        atlas=atlas,
    )

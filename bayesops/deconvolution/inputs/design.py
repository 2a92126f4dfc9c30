"""The part of a cohort that the model sees: the chosen genes' counts, and the sheet's fractions."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from bayesops import InputError
from bayesops.deconvolution.inputs.cohort import Cohort, Evidence, Roles
from bayesops.deconvolution.inputs.genes import choose_genes
from bayesops.deconvolution.inputs.marker_shares import TYPICAL_SHARE, marker_shares


@dataclass(frozen=True, eq=False)
class Design(Roles):
    """Its samples are the mixtures, then the pure samples."""

    genes: pd.Index
    observed: np.ndarray  # (samples, genes): the counts as they were read
    counts: np.ndarray  # the same, but that a fit to a reference scales deep libraries down
    totals: np.ndarray  # (samples,): the reads of all genes, chosen or not, scaled likewise
    marker_source: np.ndarray  # (genes,): a source's position, or -1
    estimates: np.ndarray  # (mixtures, sources), NaN for gaps
    known: np.ndarray  # likewise
    marker_shares: np.ndarray | None = None  # (mixtures, marker sources), by the markers alone
    alike: np.ndarray | None = None  # (sources,): one label for those that cannot be told apart

    @property
    def exposure(self) -> np.ndarray:
        """(samples,): how many observed reads each of the `counts` stands for."""
        return self.observed.sum(axis=1) / self.counts.sum(axis=1)

    @property
    def has_anchors(self) -> bool:
        return bool(np.isfinite(self.known).any())

    @property
    def has_estimates(self) -> bool:
        return bool(np.isfinite(self.estimates).any())

    @property
    def has_measurements(self) -> bool:
        return self.has_anchors or self.has_estimates


def make_design(cohort: Cohort, n_genes: int, marker_share: float = TYPICAL_SHARE) -> Design:
    """`marker_share` is what the marker sources are expected to make up together."""
    return design_of(cohort, choose_genes(cohort, n_genes), marker_share)


def design_of(cohort: Cohort, genes: np.ndarray, marker_share: float = TYPICAL_SHARE) -> Design:
    counts = cohort.counts_of(genes)
    order = np.argsort(~cohort.is_mixture, kind="stable")
    if (empty := counts.sum(axis=1) == 0).any():
        raise InputError(
            f"The sample {cohort.samples[empty][0]!r} has no reads in the {len(genes)} chosen "
            "genes. It is too shallow to fit: leave it out."
        )
    counts, has_markers = counts[order], Evidence.MARKERS in cohort.evidence
    return Design(
        samples=cohort.samples[order],
        genes=cohort.genes[genes],
        sources=cohort.sources,
        evidence=cohort.evidence,
        observed=counts,
        counts=counts,
        totals=cohort.totals[order],
        pure_source=cohort.pure_source[order],
        marker_source=cohort.marker_source[genes],
        estimates=cohort.estimates,
        known=cohort.known,
        marker_shares=marker_shares(cohort, marker_share) if has_markers else None,
    )

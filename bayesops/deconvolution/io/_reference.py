"""What a reference says of each cell type: its mean expression, and how far to trust that."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

MOST_TYPES = 100  # more suggests a column of cells or clusters, or a transposed table
_CELLS_FOR_HALF_WEIGHT = 20  # a donor with many more cells than this counts no more than another
_PRIOR_DONORS = 4  # donors' worth of weight that a type's average variation gets, for each gene
_READS_TO_SEE_VARIATION = 10  # with fewer in a donor, a gene's variation is mostly noise
_SIGNATURE_DEPTH = 1e6  # reads that a signature is taken to rest on, unless it shows fewer
_WHOLE_TRANSCRIPTOME = 10_000  # genes; so many hold nearly all of a cell's RNA
# Cells give up to tens of thousands of molecules, a few for each gene. CPM give a hundred for each.
_MOST_PER_CELL_AND_GENE = 10
# Types that were scaled to one total differ by this much once some genes have been dropped. Counts
# show their own scale, so only those that were thinned to one depth say nothing of the content.
_SCALED_WITHIN, _THINNED_WITHIN = 1.25, 1.01


@dataclass(frozen=True, eq=False, repr=False)
class Reference:
    """Cell types and their expression: what `bayesops.read_reference` returns.

    Attributes
    ----------
    expression
        Genes x types: mean counts per cell, or a signature's own values.
    types
        For each type: its `cells` and `donors` (0 where unknown), the `reads` behind its profile,
        its mRNA `content` (the sum of its expression), and that content's relative standard error,
        `content_error`. In a reference that was scaled, such as one in TPM, that sum is not the
        content, and is not used as such.
    error
        Genes x types: the squared relative standard error of `expression`, from the sampling of
        reads, cells and donors.
    donor_variance
        Genes x types: the squared coefficient of variation between donors; 0 without donors.
    notes
        What was repaired, left out or assumed.

    Examples
    --------
    >>> import pandas as pd
    >>> import bayesops as bo
    >>> signature = pd.DataFrame({"T cell": [8.0, 0.5], "monocyte": [0.5, 25.0]}, ["CD3E", "LYZ"])
    >>> reference = bo.read_reference(signature)
    >>> reference.types["content"].to_dict()
    {'T cell': 8.5, 'monocyte': 25.5}
    """

    expression: pd.DataFrame
    types: pd.DataFrame
    error: pd.DataFrame
    donor_variance: pd.DataFrame
    _totals: np.ndarray  # of each type's expression over all genes, with those that it lacks
    notes: tuple[str, ...] = ()
    _name: str = "the reference"
    _files: tuple[str, ...] = ()
    _lengths: pd.Series = field(default_factory=lambda: pd.Series(dtype=float))  # of its genes
    _content_from: Literal["cells", "signature", "given"] | None = None  # None if it is not known
    _unknown_content: float | None = None  # of the source that it lacks, if that was given

    def __repr__(self) -> str:
        title = f"A reference of {len(self.types)} types and {len(self.expression):,} genes"
        return f"{title}\n{self.types.to_string(float_format='{:,.2f}'.format)}"


class TypeSums(NamedTuple):
    """One type's counts, summed over its cells."""

    counts: np.ndarray  # (groups, genes): a group is a donor, or the cells that have none
    cells: np.ndarray  # (groups,)
    is_donor: np.ndarray  # (groups,)
    excess_variance: np.ndarray | float  # (genes,): of the sum over cells, beyond Poisson


class _Profile(NamedTuple):
    expression: np.ndarray
    error: np.ndarray
    donor_variance: np.ndarray
    summary: dict[str, float]  # the type's row of `Reference.types`


def _between_donors(shares: np.ndarray, weights: np.ndarray, sampling: np.ndarray) -> np.ndarray:
    """Each gene's squared coefficient of variation by moments, shrunk to the type's average.

    `sampling` is the part of it that the finite reads and cells of each donor explain.
    """
    weights = weights / weights.sum()
    mean, degrees_of_freedom = weights @ shares, 1 / (weights @ weights) - 1
    relative = np.divide(shares, mean, out=np.ones_like(shares), where=mean > 0)
    excess = weights @ (relative - 1) ** 2 * (1 + 1 / degrees_of_freedom) - weights @ sampling
    information = (
        degrees_of_freedom * (mean > 0) / (1 + _READS_TO_SEE_VARIATION * (weights @ sampling)) ** 2
    )
    average = max(information @ excess / information.sum(), 0)
    shrunk = (information * excess + _PRIOR_DONORS * average) / (information + _PRIOR_DONORS)
    return np.maximum(shrunk, average / 4)


def _profile(sums: TypeSums, weights: np.ndarray) -> _Profile:
    """The groups' weighted mean, so that no donor with many cells stands for all."""
    reads, total = sums.counts.sum(axis=1), sums.counts.sum(axis=0)
    shares, weights = sums.counts / reads[:, None], weights / weights.sum()
    pooled_error = 1 / (total + 1) + sums.excess_variance / (total + 1) ** 2
    sampling = pooled_error * (reads.sum() / reads)[:, None]
    donors, contents = sums.is_donor, reads / sums.cells
    variance, content, content_error = np.zeros_like(total), weights @ contents, 0.0
    if donors.sum() > 1:
        variance = _between_donors(shares[donors], weights[donors], sampling[donors])
        squared_weights = weights @ weights
        spread = weights @ (contents / content - 1) ** 2 / (1 - squared_weights)
        content_error = np.sqrt(spread * squared_weights)
    summary = {"cells": sums.cells.sum(), "donors": donors.sum(), "reads": reads.sum()}
    return _Profile(
        expression=weights @ shares * content,
        error=weights**2 @ (sampling + variance * donors[:, None]),
        donor_variance=variance,
        summary=summary | {"content": content, "content_error": content_error},
    )


def _assembled(genes: Iterable[str], profiles: Mapping[str, _Profile]) -> Reference:
    index, types = pd.Index(genes, name="gene"), pd.Index(list(profiles), name="source")
    expression, error, variance, summaries = zip(*profiles.values(), strict=True)

    def table(columns: tuple[np.ndarray, ...]) -> pd.DataFrame:
        return pd.DataFrame(np.column_stack(columns), index, types)

    summary = pd.DataFrame(summaries, types).astype({"cells": int, "donors": int})
    totals = summary["content"].to_numpy()
    return Reference(table(expression), summary, table(error), table(variance), totals)


def _differ(totals: np.ndarray, ratio: float) -> bool:
    return bool(totals.max() > ratio * totals.min())


def reference_from_cells(
    genes: Iterable[str], sums: Mapping[str, TypeSums], are_whole: bool
) -> Reference:
    def weights(own: TypeSums) -> np.ndarray:
        by_cells = own.cells / (own.cells + _CELLS_FOR_HALF_WEIGHT)
        # Cells without a donor weigh as much as the same number of the others.
        donors = own.is_donor
        per_cell = by_cells[donors].sum() / own.cells[donors].sum() if donors.any() else 1.0
        return np.where(donors, by_cells, per_cell * own.cells)

    reference = _assembled(genes, {name: _profile(own, weights(own)) for name, own in sums.items()})
    if _differ(reference._totals, _THINNED_WITHIN if are_whole else _SCALED_WITHIN):
        return replace(reference, _content_from="cells")
    return reference


def reference_from_samples(genes: Iterable[str], counts: Mapping[str, np.ndarray]) -> Reference:
    """From each source's pure bulk samples (samples, genes), which stand as its donors."""
    profiles = {}
    for name, own in counts.items():
        sums = TypeSums(own, np.ones(len(own)), np.ones(len(own), bool), excess_variance=0.0)
        profiles[name] = _profile(sums, np.sqrt(own.sum(axis=1)))
        profiles[name].summary["cells"] = 0
    return _assembled(genes, profiles)


def reference_from_signature(signature: pd.DataFrame) -> Reference:
    profiles = {}
    for name, column in signature.astype(float).items():
        values, content = column.to_numpy(), column.sum()
        # Whole numbers are counts, and show their own depth.
        reads = content
        if (values % 1).any():  # in a mean of cells, the smallest value above zero is one read
            one_read = values[values > 0].min() if (values == 0).any() else 0.0
            reads = content / max(one_read, content / _SIGNATURE_DEPTH)
        summary = {
            "cells": 0,
            "donors": 0,
            "reads": reads,
            "content": content,
            "content_error": 0.0,
        }
        error = 1 / (values * reads / content + 1)
        profiles[name] = _Profile(values, error, np.zeros_like(values), summary)
    reference = _assembled(signature.index, profiles)
    totals, genes = reference._totals, min(len(signature), _WHOLE_TRANSCRIPTOME)
    if not (signature.to_numpy() % 1).any():  # libraries or summed cells, each of its own depth
        return reference
    if _differ(totals, _SCALED_WITHIN) and totals.min() < _MOST_PER_CELL_AND_GENE * genes:
        return replace(reference, _content_from="signature")
    if genes < _WHOLE_TRANSCRIPTOME:  # the types had one total before these genes were picked
        return replace(reference, _totals=np.full(len(totals), totals.max()))
    return reference

"""A reference, on the genes that it shares with the bulk."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from bayesops import InputError
from bayesops._toolkit import listed
from bayesops.deconvolution import io

UNITS = ("cells", "reads")
_PSEUDO_COUNT = 0.5  # as in Jeffreys's prior for a Poisson rate
_FEWEST_GENES, _FEWEST_GENES_PER_TYPE = 10, 2  # with fewer, nothing is left to show the noise
_LEAST_WITH_LENGTH = 0.5  # of the genes; a slope from fewer would not describe the rest
# Genes whose counts say more of the protocol, or of the donor's sex, than of the cell type:
# mitochondrial and ribosomal proteins, and the abundant RNAs that stay in the nucleus.
_UNRELIABLE = r"(?i)MT-.*|RP[LS]\d+[AXYL]?\d?|RPLP\d|RPSA|XIST|MALAT1|NEAT1"


@dataclass(frozen=True, eq=False)
class Atlas:
    """Arrays are (types, genes), (genes,) or (types,)."""

    rows: np.ndarray  # each gene's position in the bulk
    profile: np.ndarray  # shares of each type's reads in the whole reference
    error: np.ndarray  # their squared relative standard error
    donor_variance: np.ndarray
    log_length: np.ndarray  # about the mean; zero where it is not known
    is_usable: np.ndarray  # whether the gene has reads in the bulk, and may be a marker
    content: np.ndarray  # mRNA per cell
    content_error: np.ndarray
    unit: str  # "cells" only if the content is known
    lacks_content: bool = False  # whether it would be "cells", but for a source without a reference

    def of_genes(self, genes: np.ndarray) -> Self:
        names = ("rows", "profile", "error", "donor_variance", "log_length", "is_usable")
        return replace(self, **{name: getattr(self, name)[..., genes] for name in names})


def _log_lengths(lengths: np.ndarray) -> np.ndarray:
    known = lengths > 0
    if known.mean() < _LEAST_WITH_LENGTH:
        return np.zeros(len(lengths))
    logs = np.log(lengths, out=np.zeros(len(lengths)), where=known)
    return known * (logs - logs[known].mean())


def _shrunk(shares: np.ndarray, reads: np.ndarray) -> np.ndarray:
    """Posterior means, under a weak gamma prior about each gene's mean over the types.

    A flat pseudo-count would make a type with few reads seem to have the most of every rare gene.
    """
    typical = shares.mean(axis=0) + _PSEUDO_COUNT / reads.sum()
    return (shares * reads + _PSEUDO_COUNT) / (reads + _PSEUDO_COUNT / typical)


def make_atlas(
    reference: io.Reference, genes: pd.Index, rows: np.ndarray, has_reads: np.ndarray, unit: str
) -> Atlas:
    """`rows` has the position of each of the reference's genes among the bulk's `genes`, or -1."""
    shared = np.flatnonzero(rows >= 0)
    shared = shared[np.argsort(rows[shared])]
    rows, own_ids = rows[shared], reference.expression.index[shared]
    content, reads = (reference.types[name].to_numpy()[:, None] for name in ("content", "reads"))
    expression, error, donor_variance = (
        table.to_numpy()[shared].T
        for table in (reference.expression, reference.error, reference.donor_variance)
    )
    known = io.annotate_genes(genes[rows])
    symbols = known["symbol"].fillna(known.index.to_series()).astype(str)
    is_unreliable = symbols.str.fullmatch(_UNRELIABLE) | known["chromosome"].isin(["Y", "MT"])
    lengths = known["length"].to_numpy()
    lengths = np.where(np.isnan(lengths), reference._lengths.reindex(own_ids), lengths)
    return Atlas(
        rows=rows,
        profile=_shrunk(expression / reference._totals[:, None], reads),
        error=error,
        donor_variance=donor_variance,
        log_length=_log_lengths(lengths),
        is_usable=has_reads[rows] & ~is_unreliable.to_numpy(bool),
        content=content[:, 0],
        content_error=reference.types["content_error"].to_numpy(),
        unit=unit,
    )


def match_reference(
    reference: io.Reference, table: pd.DataFrame, unit: str, notes: list[str]
) -> Atlas:
    """Find the reference's genes in the bulk, and report the overlap in `notes`."""
    own = reference.expression.index
    rows, matching = io.match_genes(own, table.index)
    values, found = table.to_numpy(), rows >= 0
    has_reads = values.max(axis=1) > 0
    fewest = max(_FEWEST_GENES, _FEWEST_GENES_PER_TYPE * len(reference.types))
    atlas = make_atlas(reference, table.index, rows, has_reads, unit) if found.any() else None
    if atlas is None or atlas.is_usable.sum() < fewest:
        raise InputError(
            f"Only {0 if atlas is None else atlas.is_usable.sum()} genes of {reference._name} are "
            f"in the counts and can serve as markers, and at least {fewest} are needed. It has ids "
            f"like {listed(own[:2])}, and the counts like {listed(table.index[:2])}. Give "
            "both with one kind of id: only for human genes do different kinds match."
        )
    share = values.sum(axis=1, dtype=float)[atlas.rows].sum() / values.sum(dtype=float)
    notes += [
        *matching,
        f"{found.sum():,} of the reference's {len(own):,} genes are among the {len(table):,} of "
        f"the bulk, where they have {share:.0%} of the reads.",
    ]
    return atlas

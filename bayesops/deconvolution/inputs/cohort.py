"""Counts, sample sheet and markers, checked against each other."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import StrEnum
from itertools import pairwise
from typing import Unpack

import numpy as np
import pandas as pd

from bayesops import InputError
from bayesops.deconvolution import io
from bayesops.deconvolution.arguments import (
    Counts,
    Markers,
    Reading,
    Sheet,
)
from bayesops.deconvolution.inputs.atlas import Atlas
from bayesops.deconvolution.inputs.markers import MARKER_SETS, built_in_markers

MIXTURE = -1
_FEWEST_GENES = 10  # with fewer, the table is surely not what was meant
_FEWEST_MARKERS = 3  # with fewer, one odd gene would define the source
_FEWEST_MIXTURES_TO_LEARN_FROM = 3  # two always lie on a line, and show no noise
_CHUNK_GENES = 1000  # bounds the memory, and is enough to fit a dispersion trend to
_WITHOUT_NORMALS = (
    "For tumours without normals, give both --unknown tumor and --markers human (unknown=, "
    "markers=), or run `bayesops purity`."
)


class Evidence(StrEnum):
    """What defines a source."""

    PURE = "pure samples"
    MARKERS = "marker genes"
    NONE = "unknown"
    REFERENCE = "reference"


@dataclass(frozen=True, eq=False)
class Roles:
    """Which samples are mixtures, and what defines each source."""

    samples: pd.Index
    sources: pd.Index
    evidence: tuple[Evidence, ...]
    pure_source: np.ndarray  # (samples,): a source's position, or MIXTURE

    @property
    def is_mixture(self) -> np.ndarray:
        return self.pure_source == MIXTURE

    @property
    def mixtures(self) -> pd.Index:
        return self.samples[self.is_mixture]

    def defined_by(self, evidence: Evidence) -> np.ndarray:
        return np.array([kind is evidence for kind in self.evidence])

    @property
    def n_cell_types(self) -> int:
        """How many sources a reference defines. They come first, and their profiles are fixed."""
        return self.evidence.count(Evidence.REFERENCE)


@dataclass(frozen=True, eq=False)
class Cohort(Roles):
    counts: np.ndarray  # (genes, samples), as read: it may be large, so it is never copied
    genes: pd.Index
    totals: np.ndarray  # (samples,)
    marker_source: np.ndarray  # (genes,): a source's position, or -1
    estimates: np.ndarray  # (mixtures, sources), NaN for gaps
    known: np.ndarray  # likewise
    notes: tuple[str, ...]
    files: tuple[str, ...]
    atlas: Atlas | None = None  # of the sources that a reference defines
    reference: io.Reference | None = None  # if one was given

    def gene_chunks(self) -> Iterator[slice]:
        """Chunks of equal size, long enough to fit a dispersion trend to."""
        edges = np.linspace(0, len(self.genes), len(self.genes) // _CHUNK_GENES + 2).astype(int)
        return (slice(start, stop) for start, stop in pairwise(edges))

    def counts_of(
        self, genes: np.ndarray | slice, samples: np.ndarray | slice = slice(None)
    ) -> np.ndarray:
        """Samples x genes, as float64."""
        return np.ascontiguousarray(self.counts[genes][:, samples].T, dtype=float)


def read_cohort(
    counts: Counts, samples: Sheet | None, **reading: Unpack[Reading]
) -> tuple[pd.DataFrame, io.SampleSheet, list[str]]:
    """The counts in the sheet's order, the sheet, and their files. No sheet means all mixtures."""
    # A bad sheet is refused before large counts are read.
    given = None if samples is None else io.read_samples(samples)
    table = io.read_counts(counts, **reading)
    table, sheet = io.align_samples(table, given or io.all_mixtures(table))
    files = list(table.attrs.get("files", ()))
    if samples is not None and not isinstance(samples, pd.DataFrame):
        files.append(sheet.name)
    return table, sheet, files


def assemble(
    counts: Counts,
    samples: Sheet | None,
    unknown: str | None,
    markers: Markers | None,
    **reading: Unpack[Reading],
) -> Cohort:
    """Read whatever is still a file, and refuse a cohort that cannot be fitted."""
    table, sheet, files = read_cohort(counts, samples, **reading)
    if samples is None and (unknown is None or markers is None):
        raise InputError(
            "Nothing defines the sources. Give single cells or a signature with --reference "
            "(reference=), or a sheet that names the pure samples with --samples (samples=). "
            + _WITHOUT_NORMALS
        )
    return cohort_from(table, sheet, files, unknown, markers)


def cohort_from(
    table: pd.DataFrame,
    sheet: io.SampleSheet,
    files: list[str],
    unknown: str | None,
    markers: Markers | None,
    fewest_mixtures: int = _FEWEST_MIXTURES_TO_LEARN_FROM,
    types: Iterable[str] = (),
) -> Cohort:
    """From what `read_cohort` returns. `types` are the sources that a reference defines."""
    notes = [*table.attrs.get("notes", ()), *sheet.notes]
    counts_name = str(files[0]) if table.attrs.get("files") else "The counts"
    if not (sheet.source == "").any():
        raise InputError(
            f"{sheet.name} gives every sample a source, so there is nothing to split. "
            "Leave the `source` cell of each mixture empty."
        )

    evidence = dict.fromkeys(types, Evidence.REFERENCE)
    evidence |= dict.fromkeys(sheet.source[sheet.source != ""], Evidence.PURE)
    if not evidence and (unknown is None or markers is None):
        raise InputError(
            f"{sheet.name} names no pure sample. Put the source's name in the `source` column "
            f"of at least one reference sample, such as normal tissue. {_WITHOUT_NORMALS}"
        )
    if unknown is not None:
        if not isinstance(unknown, str) or not unknown.strip():
            raise InputError(f"--unknown (unknown=) takes one source's name, not {unknown!r}.")
        _add_source(evidence, unknown.strip(), Evidence.NONE, sheet.name)
    marker_source = np.full(len(table), -1)
    if markers is not None:
        if isinstance(markers, str) and markers in MARKER_SETS:
            listed = built_in_markers(markers, table.index)
        else:
            listed = io.read_markers(markers)
            if isinstance(markers, str | os.PathLike):
                files = [*files, os.fspath(markers)]
        notes += listed.attrs.get("notes", ())
        for name in listed["source"].unique():
            _add_source(evidence, name, Evidence.MARKERS, sheet.name)
        marker_source = _locate_markers(listed, table, pd.Index(list(evidence)), counts_name, notes)

    sources = pd.Index(list(evidence), name="source")
    if len(sources) < 2:
        raise InputError(
            f"{sheet.name} has pure samples of one source only ({sources[0]}). Add pure samples "
            "of another, or name the source that has none with --unknown NAME (unknown=NAME)."
        )
    is_mixture = (sheet.source == "").to_numpy()
    if set(evidence.values()) != {Evidence.PURE} and is_mixture.sum() < fewest_mixtures:
        raise InputError(
            f"{sheet.name} has {is_mixture.sum()} mixture(s), too few to learn a source without "
            f"pure samples. Give at least {fewest_mixtures}, and better 20. For the purity of "
            "human tumours, `bayesops purity` needs only one."
        )
    values = table.to_numpy()
    expressed = int((values.max(axis=1) > 0).sum())
    if expressed < _FEWEST_GENES:
        raise InputError(
            f"{counts_name}: only {expressed} genes have reads, and at least {_FEWEST_GENES} are "
            "needed. Pass the whole table, with genes in rows."
        )
    return Cohort(
        counts=values,
        genes=table.index.rename("gene"),
        samples=table.columns.rename("sample"),
        totals=values.sum(axis=0, dtype=float),
        sources=sources,
        evidence=tuple(evidence.values()),
        pure_source=sources.get_indexer(sheet.source),
        marker_source=marker_source,
        estimates=_by_source(sheet.estimates, "estimate", sheet, sources, notes),
        known=_by_source(sheet.known, "known", sheet, sources, notes),
        notes=tuple(dict.fromkeys(notes)),
        files=tuple(map(str, files)),
    )


def _add_source(evidence: dict[str, Evidence], name: str, kind: Evidence, sheet: str) -> None:
    for other, its_kind in evidence.items():
        if io.source_key(other) == io.source_key(name):
            given = "--unknown (unknown=)" if kind is Evidence.NONE else "the markers"
            taken = {
                Evidence.PURE: f"has pure samples in {sheet}",
                Evidence.REFERENCE: "is a type of the reference",
            }.get(its_kind, "is --unknown")
            raise InputError(
                f"The source {name!r} is named by {given}, but already {taken}. "
                "A source is defined in one way only: drop it from one of the two."
            )
    evidence[name] = kind


def _locate_markers(
    listed: pd.DataFrame, table: pd.DataFrame, sources: pd.Index, name: str, notes: list[str]
) -> np.ndarray:
    positions, matching = io.match_genes(list(listed["gene"]), table.index)
    notes += matching
    marker_source = np.full(len(table), -1)
    for source in listed["source"].unique():
        own = (listed["source"] == source).to_numpy()
        found = np.unique([p for p in np.asarray(positions)[own] if p >= 0 and table.iloc[p].any()])
        if len(found) < min(_FEWEST_MARKERS, own.sum()):
            raise InputError(
                f"{name}: only {len(found)} of the {own.sum()} markers of {source!r} are there "
                f"with reads. The markers look like {listed['gene'][own].iloc[0]!r} and the genes "
                f"like {table.index[0]!r}: give markers with the same kind of id."
            )
        if (shared := found[marker_source[found] >= 0]).size:
            raise InputError(
                f"The gene {table.index[shared[0]]!r} is a marker of both {source!r} and "
                f"{sources[marker_source[shared[0]]]!r}. Keep it for one source, or drop it."
            )
        notes.append(f"Using {len(found)} of the {own.sum()} markers of {source}.")
        marker_source[found] = sources.get_loc(source)
    return marker_source


def _by_source(
    table: pd.DataFrame, kind: str, sheet: io.SampleSheet, sources: pd.Index, notes: list[str]
) -> np.ndarray:
    keys, is_mixture = [io.source_key(name) for name in sources], sheet.source == ""
    fractions = np.full((is_mixture.sum(), len(sources)), np.nan)
    for name, column in table.items():
        if io.source_key(name) not in keys:
            raise InputError(
                f"{sheet.name} has a column {kind}_{name}, but the sources are "
                f"{', '.join(sources)}. Correct the header, or add that source with "
                f"--unknown {name} (unknown={name!r})."
            )
        fractions[:, keys.index(io.source_key(name))] = column[is_mixture]
        if column[~is_mixture].notna().any():
            notes.append(f"{kind}_{name} is not used for pure samples.")
    return fractions

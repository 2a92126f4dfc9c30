"""Readers for clean CSV and TSV files."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from bayesops._errors import InputError


@dataclass(frozen=True)
class SampleSheet:
    source: pd.Series
    estimates: pd.DataFrame
    known: pd.DataFrame
    notes: tuple[str, ...]
    name: str


def _read(source: Any, **options: Any) -> pd.DataFrame:
    if isinstance(source, pd.DataFrame):
        return source
    try:
        sep = "\t" if ".tsv" in str(source) else ","
        return pd.read_csv(source, sep=sep, keep_default_na=False, **options)
    except (OSError, ValueError) as error:
        raise InputError(f"{source}: {error}") from error


def read_counts(source: Any, **options: Any) -> pd.DataFrame:
    if isinstance(source, pd.DataFrame) and "notes" in source.attrs:
        return source
    if isinstance(source, list | tuple):
        (source,) = source
    raw = _read(source, index_col=0)
    frame = pd.DataFrame(raw.to_numpy(), raw.index.astype(str), raw.columns.astype(str))
    frame.attrs.update(notes=[], files=[] if raw is source else [str(source)])
    return frame


def iter_counts(source: Any, chunk_samples: int, **options: Any) -> Iterator[pd.DataFrame]:
    counts = read_counts(source, **options)
    for start in range(0, counts.shape[1], chunk_samples):
        yield counts.iloc[:, start : start + chunk_samples]


def read_samples(source: Any) -> SampleSheet:
    table = _read(source, dtype=str).astype({"sample": str}).set_index("sample")

    def fractions(prefix: str) -> pd.DataFrame:
        part = table.filter(regex=f"^{prefix}").replace("", np.nan).astype(float)
        return part.rename(columns=lambda name: name.removeprefix(prefix))

    pure = table["source"].fillna("")
    return SampleSheet(pure, fractions("estimate_"), fractions("known_"), (), "the sample sheet")


def align_samples(counts: pd.DataFrame, sheet: SampleSheet) -> tuple[pd.DataFrame, SampleSheet]:
    return counts[sheet.source.index], replace(sheet)


def read_markers(source: Any) -> pd.DataFrame:
    if isinstance(source, Mapping):
        pairs = [(gene, name) for name, genes in source.items() for gene in genes]
        source = pd.DataFrame(pairs, columns=["gene", "source"])
    markers = _read(source, dtype=str)[["gene", "source"]]
    markers.attrs["notes"] = []
    return markers


def match_genes(wanted: Iterable[str], available: Iterable[str]) -> tuple[np.ndarray, list[str]]:
    stems = {gene.split(".")[0]: at for at, gene in enumerate(available)}
    return np.array([stems.get(gene.split(".")[0], -1) for gene in wanted], dtype=np.intp), []


def write_csv(frame: pd.DataFrame, path: Any) -> None:
    frame.to_csv(path, index=not isinstance(frame.index, pd.RangeIndex))


def read_written_csv(path: Any, *, index: bool = False) -> pd.DataFrame:
    return _read(path, index_col=0 if index else None)

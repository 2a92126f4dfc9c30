"""Counts in a Matrix Market file, named by the files beside it."""

import csv
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from bayesops import InputError
from bayesops.deconvolution.io import _limits
from bayesops.deconvolution.io._files import TextFile, damage_reported
from bayesops.deconvolution.io._labels import clean
from bayesops.deconvolution.io._matrix import TRANSPOSED, Matrix, from_array
from bayesops.deconvolution.io._notes import Note

if TYPE_CHECKING:
    import numpy as np
    from scipy.sparse import sparray


class Sparse(NamedTuple):
    values: "np.ndarray | sparray"  # genes x samples
    genes: list[str]
    samples: list[str]
    feature_types: list[str]  # empty texts, unless Cell Ranger wrote it
    notes: list[Note]


def read_mtx(path: Path) -> Matrix:
    found = read_sparse(path, stays_sparse=False)
    matrix = from_array(str(path), found.values, found.genes, found.samples)
    matrix.not_genes, matrix.notes = other_features(found.feature_types), found.notes
    return matrix


def read_sparse(path: Path, stays_sparse: bool = True) -> Sparse:
    from scipy.io import mminfo, mmread

    name = str(path)
    with damage_reported(name, "Matrix Market file"):
        rows, columns, entries, *_ = mminfo(path)
        _limits.check_shape(name, *((max(rows, columns), 1) if stays_sparse else (rows, columns)))
        text = TextFile(path, _limits.MAX_TEXT_BYTES, _limits.MAX_CELLS)
        if entries > 2 * text.n_lines:  # a symmetric array stores half
            raise ValueError(f"it states {entries:,} values and has {text.n_lines:,} lines")
        _limits.check_memory(name, entries, 4)
        values = mmread(path, spmatrix=False)
    genes, gene_file = _names(path, ("features", "genes", "rows"), (rows, columns))
    samples, sample_file = _names(path, ("barcodes", "samples", "cols"), (rows, columns))
    notes = [Note(f"Took the genes from {gene_file} and the samples from {sample_file}.")]
    if (len(genes), len(samples)) != (rows, columns):
        if (len(samples), len(genes)) != (rows, columns):
            raise InputError(
                f"{name} is {rows:,} x {columns:,}, but {gene_file} has {len(genes):,} names "
                f"and {sample_file} has {len(samples):,}. Use the files written with it."
            )
        values = values.T
        notes.append(TRANSPOSED)
    gene_ids, sample_names = ([clean(row[0]) for row in table] for table in (genes, samples))
    feature_types = ["".join(row[2:3]).strip() for row in genes]
    return Sparse(values, gene_ids, sample_names, feature_types, text.notes + notes)


def other_features(types: Sequence[str]) -> list[int]:
    """The rows in which Cell Ranger counts antibodies, peaks or guides beside the genes."""
    others = [at for at, kind in enumerate(types) if kind not in ("Gene Expression", "")]
    return others if "Gene Expression" in types else []


def _names(
    path: Path, words: tuple[str, ...], sizes: tuple[int, int]
) -> tuple[list[list[str]], str]:
    """The rows and name of a file beside the matrix, such as `features.tsv.gz` or `x.mtx_rows`."""
    prefix = re.sub(r"(?i)[._-]?(matrix)?\.mtx.*$", "", path.name)
    ending = rf"({'|'.join(words)})(\.(tsv|txt|csv))?(\.gz)?"
    beside = sorted(path.parent.iterdir())
    for pattern in (rf"{re.escape(prefix)}(\.mtx)?[._-]?{ending}", ending):
        for file in beside:
            if re.fullmatch(pattern, file.name, re.IGNORECASE):
                with damage_reported(file, "list of names"):
                    lines = filter(str.strip, TextFile(file, _limits.MAX_SMALL_TABLE_BYTES).lines())
                    rows = list(csv.reader(lines, "excel" if ".csv" in file.name else "excel-tab"))
                has_header = len(rows) not in sizes and len(rows) - 1 in sizes
                return rows[1:] if has_header else rows, file.name
    raise InputError(
        f"{path} has no names for its {words[1]}. Put {words[0]}.tsv or {words[1]}.tsv beside it, "
        "with one name on each line."
    )

"""Single cells whose types are in a file of their own, as R and Cell Ranger leave them."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from bayesops import InputError
from bayesops._toolkit import listed
from bayesops.deconvolution.io import _columns, _files
from bayesops.deconvolution.io._anndata import Elements, elements_from
from bayesops.deconvolution.io._files import TableSource
from bayesops.deconvolution.io._formats import read_file, refuse_unused
from bayesops.deconvolution.io._frames import read_frame
from bayesops.deconvolution.io._labels import match_labels, one_side_rules, r_name
from bayesops.deconvolution.io._matrix import Matrix, Options
from bayesops.deconvolution.io._mtx import read_sparse
from bayesops.deconvolution.io._notes import Note, counted
from bayesops.deconvolution.io._table import as_labels, skipped_notes

type LabelSource = TableSource | pd.Series

_CELL = ("cell", "barcode", "cellid", "cellname", "cellbarcode")
_TYPE = ("celltype", "type", "label", "cluster", "annotation")
_RULES = one_side_rules("as R rewrites names", r_name)


@dataclass(frozen=True)
class _Cells:
    """A `Matrix` as cells x genes, for as much of an array's interface as `stored_blocks` uses."""

    matrix: Matrix
    dtype = np.dtype(float)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.matrix.samples), len(self.matrix.genes)

    def __getitem__(self, span: slice) -> np.ndarray:
        return self.matrix.take(span).T


@contextmanager
def open_cell_table(
    source: Path | pd.DataFrame, options: Options, notes: list[Note]
) -> Iterator[Elements]:
    """Genes x cells, in a Matrix Market file, a DataFrame, or any table that counts may come in."""
    from scipy import sparse

    if isinstance(source, pd.DataFrame):
        refuse_unused("a DataFrame", "frame", options)
        matrix = read_frame(source, options)
    elif _files.kind_of(source) == "mtx":
        refuse_unused(str(source), "mtx", options)
        found = read_sparse(source)
        cells = sparse.csr_array(found.values.T)
        var = pd.DataFrame({"feature_types": found.feature_types}, found.genes)
        yield elements_from(str(source), cells, pd.DataFrame(index=found.samples), var)
        return
    else:
        matrix = read_file(source, source.stem, options)
    notes += matrix.notes
    with closing(matrix):
        obs, var = (pd.DataFrame(index=names) for names in (matrix.samples, matrix.genes))
        yield elements_from(matrix.name, _Cells(matrix), obs, var)


def _read_table(
    source: LabelSource, cells: list[str], notes: list[Note]
) -> tuple[str, pd.DataFrame]:
    """Its name, and its columns as text, indexed by the one that names the most cells."""
    if isinstance(source, pd.Series):
        source = source.to_frame("cell_type" if source.name is None else source.name)
    table, rows = _columns.read_small_table(source, "label", [_CELL, _TYPE])
    known = {*cells, *map(r_name, cells)}

    def is_cell(text: str) -> bool:
        return text in known or r_name(text) in known

    rows = [row for row in rows if not row[1][0].startswith("# ")]
    body = [row for _, row in rows]
    width = max(map(len, body), default=0)
    frame = pd.DataFrame([row + [""] * (width - len(row)) for row in body], dtype=object)
    matches = frame.map(is_cell)
    if not matches.any(axis=None) or width < 2:
        raise InputError(
            f"{table.name} needs a column of the cells' names, such as {listed(cells, 2)}, and one "
            f"of their types. Its last line has {listed(body[-1] if body else [], 4)}."
        )
    ids = matches.sum().idxmax()
    # The header is the first row that is about as wide as the table, unless that is a cell's.
    at = next(n for n, row in enumerate(body) if len(row) >= max(width - 1, 2))
    at = min(at, int(matches[ids].argmax()))
    if matches[ids].iloc[at] and not (at and len(body[at - 1]) == width - 1):
        header, first = [f"column {n + 1}" for n in range(width)], at
    else:
        at -= bool(matches[ids].iloc[at])
        header, first = [""] * (width - len(body[at])) + body[at], at + 1  # R omits the first
    notes += table.notes + skipped_notes(rows[:at])
    frame = frame[first:]
    frame = frame[frame[ids] != ""].set_index(ids).rename(columns=dict(enumerate(header)))
    frame = frame.loc[:, frame.columns != ""]
    if frame.columns.has_duplicates:
        twice = frame.columns[frame.columns.duplicated()][0]
        raise InputError(f"{table.name} has two columns called {twice!r}. Keep one.")
    return table.name, frame


def read_labels(
    source: LabelSource, names: pd.Index, notes: list[Note]
) -> tuple[str, pd.DataFrame]:
    """The table's name, and its row for each of the cells. A cell that it lacks has gaps."""
    cells = as_labels(names)
    if twice := list(pd.Index(cells)[pd.Index(cells).duplicated()]):
        raise InputError(
            f"More than one cell is called {listed(twice)}, so labels cannot be matched to them. "
            "Give each cell its own name."
        )
    name, table = _read_table(source, cells, notes)
    if twice := list(table.index[table.index.duplicated() & table.index.isin(cells)]):
        raise InputError(f"{name} lists {listed(twice)} twice. Keep one row for each cell.")
    rows, matching = match_labels(cells, list(table.index), _RULES, "cell")
    notes += matching
    if spare := len(table) - int(np.sum(rows >= 0)):
        notes.append(Note(f"{name} has {counted(spare, 'row')} for cells that are not there."))
    return name, table.mask(table.isin(["", "NA"])).reset_index(drop=True).reindex(rows)

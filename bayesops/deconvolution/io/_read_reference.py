"""Read a reference: annotated single cells, or a signature table."""

import os
import re
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from bayesops import InputError
from bayesops._toolkit import listed
from bayesops.deconvolution.io import _files
from bayesops.deconvolution.io._anndata import elements_of, is_anndata, open_h5ad
from bayesops.deconvolution.io._cell_labels import LabelSource, open_cell_table
from bayesops.deconvolution.io._cells import read_cells
from bayesops.deconvolution.io._files import TableSource
from bayesops.deconvolution.io._formats import read_file, refuse_unused
from bayesops.deconvolution.io._frames import read_frame
from bayesops.deconvolution.io._genes import gene_rows, plan_genes
from bayesops.deconvolution.io._labels import source_key
from bayesops.deconvolution.io._libraries import drop_totals
from bayesops.deconvolution.io._matrix import Matrix, Options
from bayesops.deconvolution.io._notes import Note, counted, of_kind, report
from bayesops.deconvolution.io._paths import find_count_files
from bayesops.deconvolution.io._reference import MOST_TYPES, Reference, reference_from_signature
from bayesops.deconvolution.io._scales import refuse_logged_signature

if TYPE_CHECKING:
    from anndata import AnnData

type ReferenceSource = TableSource | AnnData | Reference

_LABELS = "--reference-labels (labels= of read_reference)"
_KEYWORDS = re.compile(r"\(((?:layer|worksheet|decimal)=[^)]*)\)")
_OPTIONS = re.compile(r"--(layer|worksheet|decimal)\b")


def read_reference(
    source: ReferenceSource,
    cell_type: str | None = None,
    donor: str | None = None,
    *,
    labels: LabelSource | None = None,
    layer: str | None = None,
    decimal: str | None = None,
    worksheet: str | None = None,
) -> Reference:
    """Read the cell types that bulk samples are to be split into.

    Parameters
    ----------
    source
        An h5ad file or an AnnData of single cells. With `labels`, also a 10x `.h5`, a Matrix Market
        file or its folder, or a table of genes x cells. Or a signature, genes x types, as a
        DataFrame or any table that `read_counts` takes: mean expression, not on a log scale.
    cell_type
        For cells, the column of `obs` or of `labels` that holds their types.
    donor
        For cells, the column that holds their donors, if there is one.
    labels
        A file, DataFrame or Series with the cells' names and their types, in place of `obs`. If
        it has no other column, `cell_type` may be left out.
    layer
        For cells, the layer that holds the counts, or "X" or "raw". By default it is the first of
        these that holds whole numbers: a layer called "counts", X, and raw. Counts are recovered
        from cells that were scaled, or scaled and logged.
    decimal, worksheet
        For a table, as in `read_counts`.

    Returns
    -------
    Reference
        Each type's mean expression, for `deconvolve(counts, reference=...)`.

    Raises
    ------
    InputError
        If the source cannot be used. For a column that is missing, it lists the candidates.

    Examples
    --------
    >>> import pandas as pd
    >>> from anndata import AnnData
    >>> import bayesops as bo
    >>> cells = AnnData(pd.DataFrame({"CD3E": [9, 7, 0, 1], "LYZ": [0, 1, 30, 20]}, list("abcd")))
    >>> cells.obs["label"] = ["T cell", "T cell", "monocyte", "monocyte"]
    >>> reference = bo.read_reference(cells, cell_type="label")
    >>> reference.expression.round(1).to_dict()  # mean counts per cell
    {'T cell': {'CD3E': 8.0, 'LYZ': 0.5}, 'monocyte': {'CD3E': 0.5, 'LYZ': 25.0}}

    A signature needs no options:

    >>> signature = pd.DataFrame({"T cell": [8.0, 0.5], "monocyte": [0.5, 25.0]}, ["CD3E", "LYZ"])
    >>> list(bo.read_reference(signature).types.index)
    ['T cell', 'monocyte']
    """
    if isinstance(source, Reference):
        given = cell_type, donor, labels, layer, decimal, worksheet
        if any(option is not None for option in given):
            raise InputError("That reference has been read already. Leave out its options.")
        return source
    if decimal not in (None, ".", ","):
        raise InputError(f"--reference-decimal (decimal=) is '.' or ',', not {decimal!r}.")
    options = Options(
        layer=layer, allow_normalized=True, decimal=decimal, worksheet=worksheet, column_noun="type"
    )
    try:
        reference = _read(source, labels, cell_type, donor, options)
    except InputError as error:  # the readers name the options of the counts
        message = _KEYWORDS.sub(r"(\1 of read_reference)", str(error))
        raise InputError(_OPTIONS.sub(r"--reference-\1", message)) from error.__cause__
    notes = tuple(f"The reference: {note}" for note in dict.fromkeys(reference.notes))
    report(notes)
    return replace(reference, notes=notes)


def _file_of(source: ReferenceSource, labels: LabelSource | None) -> Path:
    """In a folder, that is the matrix that Cell Ranger or the recipe for Seurat wrote."""
    path = _files.as_path(source, "the reference")
    if not path.is_dir():
        return path
    found = [] if labels is None else find_count_files(path, transcripts=False)[0]
    if len(found) != 1:
        raise InputError(
            f"{path} is a folder. If it holds one matrix of cells, give their types with "
            f"{_LABELS}. Otherwise name one file in it, or load it with anndata and save it by "
            "`write_h5ad`."
        )
    return found[0]


def _read(
    source: ReferenceSource,
    labels: LabelSource | None,
    cell_type: str | None,
    donor: str | None,
    options: Options,
) -> Reference:
    notes: list[Note] = []
    files = [os.fspath(labels)] if isinstance(labels, str | os.PathLike) else []
    if is_anndata(source):
        refuse_unused("an AnnData", "hdf5", options)
        reference = read_cells(elements_of(source), labels, cell_type, donor, options.layer, notes)
        return replace(reference, _files=tuple(files))
    table = source if isinstance(source, pd.DataFrame) else _file_of(source, labels)
    name = str(table) if isinstance(table, Path) else "the reference"
    files += [name] if isinstance(table, Path) else []
    if isinstance(table, Path) and _files.kind_of(table) == "hdf5":
        refuse_unused(name, "hdf5", options)
        with open_h5ad(table) as elements:
            reference = read_cells(elements, labels, cell_type, donor, options.layer, notes)
    elif labels is not None:
        of_cells = replace(options, streaming=True, column_noun="cell")
        with open_cell_table(table, of_cells, notes) as elements:
            reference = read_cells(elements, labels, cell_type, donor, None, notes)
    elif cell_type is not None or donor is not None:
        raise InputError(
            f"--cell-type and --donor (cell_type=, donor=) name columns of the cells' labels, and "
            f"{name} is a table without any. If its columns are cells, give their labels with "
            f"{_LABELS}. If they are types, leave those options out."
        )
    elif isinstance(table, Path):
        reference = _signature(read_file(table, table.stem, options))
    else:
        refuse_unused("a DataFrame", "frame", options)
        reference = _signature(read_frame(table, options))
    return replace(reference, _name=name, _files=tuple(files))


def _signature(matrix: Matrix) -> Reference:
    matrix.column_noun = "type"
    with closing(matrix):
        if len(matrix.genes) <= MOST_TYPES < len(matrix.samples):
            matrix.transpose()
            matrix.notes.append(Note("The table has the types in rows, so it was transposed."))
        _check_types(matrix)
        rows, label_notes = gene_rows(matrix)
        rows, summary, value_notes = drop_totals(matrix, rows)
        plan = plan_genes(matrix, rows, None)
        values = plan.apply(matrix.take(slice(0, len(matrix.samples))))
    if empty := [matrix.samples[at] for at in np.flatnonzero(summary.totals == 0)]:
        raise InputError(f"{matrix.name}: every value of {listed(empty)} is zero. Leave it out.")
    refuse_logged_signature(matrix.name, values)
    notes = matrix.notes + label_notes + value_notes + plan.notes
    notes = [note for note in notes if note not in of_kind(notes, "scale_accepted")]
    reference = reference_from_signature(pd.DataFrame(values, plan.genes, matrix.samples))
    return replace(reference, notes=tuple(notes))


def _check_types(matrix: Matrix) -> None:
    types = matrix.samples
    if not 2 <= len(types) <= MOST_TYPES:
        raise InputError(
            f"{matrix.name} has {counted(len(types), 'column')} of numbers, and a signature has "
            f"one for each of 2 to {MOST_TYPES} cell types. If they are single cells, give their "
            f"types with {_LABELS}."
        )
    if "" in types:
        raise InputError(f"{matrix.name}: type {types.index('') + 1} has no name. Give it one.")
    if twice := list(pd.Index(types)[pd.Index(map(source_key, types)).duplicated()]):
        raise InputError(
            f"{matrix.name}: more than one column is called {listed(twice)}. Average each type's "
            "columns into one, or give each its own name."
        )

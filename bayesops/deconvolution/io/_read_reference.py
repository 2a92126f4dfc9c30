"""Read a reference: annotated single cells, or a signature table."""

import re
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from bayesops import InputError
from bayesops._toolkit import listed
from bayesops.deconvolution.io import _files
from bayesops.deconvolution.io._anndata import elements_of, is_anndata, open_h5ad
from bayesops.deconvolution.io._cells import read_cells
from bayesops.deconvolution.io._files import TableSource
from bayesops.deconvolution.io._formats import read_file, refuse_unused
from bayesops.deconvolution.io._frames import read_frame
from bayesops.deconvolution.io._genes import gene_rows, plan_genes
from bayesops.deconvolution.io._labels import source_key
from bayesops.deconvolution.io._libraries import drop_totals
from bayesops.deconvolution.io._matrix import Matrix, Options
from bayesops.deconvolution.io._notes import Note, counted, of_kind, report
from bayesops.deconvolution.io._reference import MOST_TYPES, Reference, reference_from_signature
from bayesops.deconvolution.io._values import LARGEST_LOG

if TYPE_CHECKING:
    from anndata import AnnData

type ReferenceSource = TableSource | AnnData | Reference

_LOG_RANGE = (2, LARGEST_LOG)  # of a table's largest value; below it lie shares of one
# Expression is skewed, and its logarithm is not: the largest value over the mean tells them apart.
_SKEW_OF_LOGS, _SKEW_OF_EXPRESSION = 8, 50
_FEWEST_GENES_TO_JUDGE = 50  # the largest of n values is at most n times their mean
_OPTIONS = re.compile(r"--(layer|worksheet|decimal)\b")


def read_reference(
    source: ReferenceSource,
    cell_type: str | None = None,
    donor: str | None = None,
    *,
    layer: str | None = None,
    decimal: str | None = None,
    worksheet: str | None = None,
) -> Reference:
    """Read the cell types that bulk samples are to be split into.

    Parameters
    ----------
    source
        An h5ad file or an AnnData of single cells' counts. Or a signature, genes x types, as a
        DataFrame or any table that `read_counts` takes: mean expression, not on a log scale.
    cell_type
        For cells, the column of `obs` that holds their types.
    donor
        For cells, the column that holds their donors, if there is one.
    layer
        For cells, the layer that holds the counts, or "X" or "raw". By default it is the first of
        these that holds whole numbers: a layer called "counts", X, and raw. If none does and one
        other layer does, that layer is used.
    decimal, worksheet
        For a signature, as in `read_counts`.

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
        if any(option is not None for option in (cell_type, donor, layer, decimal, worksheet)):
            raise InputError("That reference has been read already. Leave out its options.")
        return source
    if decimal not in (None, ".", ","):
        raise InputError(f"--reference-decimal (decimal=) is '.' or ',', not {decimal!r}.")
    options = Options(
        layer=layer, allow_normalized=True, decimal=decimal, worksheet=worksheet, column_noun="type"
    )
    try:
        reference = _read(source, cell_type, donor, options)
    except InputError as error:  # the readers name the options of the counts
        raise InputError(_OPTIONS.sub(r"--reference-\1", str(error))) from error.__cause__
    notes = tuple(f"The reference: {note}" for note in dict.fromkeys(reference.notes))
    report(notes)
    return replace(reference, notes=notes)


def _read(
    source: ReferenceSource, cell_type: str | None, donor: str | None, options: Options
) -> Reference:
    if is_anndata(source):
        refuse_unused("an AnnData", "hdf5", options)
        return read_cells(elements_of(source), cell_type, donor, options.layer)
    path = None if isinstance(source, pd.DataFrame) else _files.as_path(source, "the reference")
    name = "the signature" if path is None else str(path)
    if path is not None and path.is_dir():  # such as a Zarr store, or Cell Ranger's output
        raise InputError(
            f"{path} is a folder, and a reference is one file. For single cells, load them with "
            "anndata or Scanpy, and save them with their types by `write_h5ad`."
        )
    if path is not None and _files.kind_of(path) == "hdf5":
        refuse_unused(name, "hdf5", options)
        with open_h5ad(path) as elements:
            reference = read_cells(elements, cell_type, donor, options.layer)
    elif cell_type is not None or donor is not None:
        raise InputError(
            f"--cell-type and --donor (cell_type=, donor=) are for h5ad and AnnData. {name} is a "
            "table, whose columns are taken as the types: leave them out."
        )
    elif path is None:
        refuse_unused("a DataFrame", "frame", options)
        reference = _signature(read_frame(source, options))
    else:
        reference = _signature(read_file(path, path.stem, options))
    return replace(reference, _name=name, _files=() if path is None else (name,))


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
    notes = matrix.notes + label_notes + value_notes + plan.notes
    notes = [note for note in notes if note not in of_kind(notes, "scale_accepted")]
    reference = reference_from_signature(pd.DataFrame(values, plan.genes, matrix.samples))
    return replace(reference, notes=(*notes, *_check_linear(matrix.name, values)))


def _check_types(matrix: Matrix) -> None:
    types = matrix.samples
    if not 2 <= len(types) <= MOST_TYPES:
        raise InputError(
            f"{matrix.name} has {counted(len(types), 'column')} of numbers, and a signature has "
            f"one for each of 2 to {MOST_TYPES} cell types. For single cells, give an h5ad file."
        )
    if "" in types:
        raise InputError(f"{matrix.name}: type {types.index('') + 1} has no name. Give it one.")
    if twice := list(pd.Index(types)[pd.Index(map(source_key, types)).duplicated()]):
        raise InputError(
            f"{matrix.name}: more than one column is called {listed(twice)}. Average each type's "
            "columns into one, or give each its own name."
        )


def _check_linear(name: str, values: np.ndarray) -> list[Note]:
    largest, (low, high) = values.max(), _LOG_RANGE
    may_be_logs = low < largest <= high and (values % 1).any()
    if not may_be_logs or len(values) < _FEWEST_GENES_TO_JUDGE:
        return []
    if largest < _SKEW_OF_LOGS * values.mean():
        raise InputError(
            f"{name} seems to hold log values: the largest is {largest:.3g}, and the mean "
            f"{values.mean():.3g}. Types add up only on the scale of reads, so undo the logarithm. "
            "If they are no logs, multiply them all by 1000."
        )
    text = f"No value exceeds {largest:.3g}. If these are logs, give the expression itself."
    return [Note(text)] if largest < _SKEW_OF_EXPRESSION * values.mean() else []

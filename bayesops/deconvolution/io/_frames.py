"""Counts in a DataFrame, read as its file would be."""

import re

import numpy as np
import pandas as pd

from bayesops import InputError
from bayesops.deconvolution.io._count_table import apply_layout, parse_table
from bayesops.deconvolution.io._id_column import columns_named_as_ids
from bayesops.deconvolution.io._labels import column_key, is_ensembl
from bayesops.deconvolution.io._layout import STAR_SUMMARY_ROWS, find_layout
from bayesops.deconvolution.io._matrix import Matrix, Options, from_array, orient
from bayesops.deconvolution.io._notes import Note
from bayesops.deconvolution.io._numbers import is_gap, is_number
from bayesops.deconvolution.io._table import FrameTable, as_labels

_NAME = "the count table"
_FORMER_INDEX = r"(?i)|Unnamed: 0|index|\.\.\.1"  # as pandas and readr head one


def read_frame(frame: pd.DataFrame, options: Options) -> Matrix:
    if frame.columns.nlevels > 1:
        raise InputError(f"{_NAME} has several levels of column names. Keep the samples' level.")
    if frame.empty:
        raise InputError(f"{_NAME} has no {'samples' if len(frame) else 'genes'}. Check it.")
    if "notes" in frame.attrs and frame.index.nlevels == 1 and all(_numeric(frame)):
        # In a table that was read before, a column such as `GC` is a sample.
        matrix = from_array(_NAME, _values(frame), as_labels(frame.index), as_labels(frame.columns))
        orient(matrix, options)
        return matrix

    frame, notes = _with_ids_as_index(frame.infer_objects())
    numeric = _numeric(frame)
    table = FrameTable(frame, _NAME, index=True)
    if all(numeric):
        table.peek_rows = 50  # the dtypes have told most of what the rows would
    first, *names = table.header
    # pandas may have taken a title for the header, and then finds no column of numbers.
    table.notes, table.header_is_first = notes, any(numeric) or all(names)
    star = len(names) == 3 and frame.index[0] in STAR_SUMMARY_ROWS
    if (star or is_ensembl(first)) and all(map(is_number, names)):
        raise InputError(f"{_NAME} comes from a file with no header. Pass that file's path.")

    layout = find_layout(table)
    columns = [column - 1 for column in layout.columns]
    if table.header_is_first and all(at >= 0 and numeric[at] for at in columns):
        ids = frame.iloc[:, layout.id_column - 1] if layout.id_column else frame.index
        counts = frame if len(columns) == len(numeric) else frame.iloc[:, columns]
        matrix = from_array(_NAME, _values(counts), as_labels(ids), layout.samples)
    else:
        matrix = parse_table(table, layout, options)
    return apply_layout(matrix, table, layout, table.header[layout.columns[0]], options)


def _numeric(frame: pd.DataFrame) -> list[bool]:
    return [dtype.kind in "iuf" for dtype in frame.dtypes]


def _values(frame: pd.DataFrame) -> np.ndarray:
    plain = all(isinstance(dtype, np.dtype) for dtype in frame.dtypes)
    return frame.to_numpy() if plain else frame.to_numpy(float, na_value=np.nan)


def _with_ids_as_index(frame: pd.DataFrame) -> tuple[pd.DataFrame, list[Note]]:
    """Put a column in place of an index that only numbers the rows."""
    if frame.index.nlevels > 1:
        note = Note("Took the gene ids from the first level of the index.")
        return frame.set_axis(frame.index.get_level_values(0)), [note]
    if frame.index.name is not None or not pd.api.types.is_integer_dtype(frame.index):
        return frame, []
    headers = as_labels(frame.columns)
    found = columns_named_as_ids([column_key(header) for header in headers])
    # Only beside row numbers may the first column be one of numbers too, with the ids after it.
    numbered = not found and frame.index.equals(pd.RangeIndex(len(frame)))
    start = as_labels(frame.iloc[:200, : 2 if numbered else 1].to_numpy(object).ravel())
    text = not all(is_number(cell) or is_gap(cell) for cell in start)
    if text or 0 in found or re.fullmatch(_FORMER_INDEX, headers[0]):
        found = [0]
    if not found:
        note = Note("No column holds gene ids, so the row numbers stand in for them.")
        return frame, [note] if frame.index[0] == 0 else []
    others = [at for at in range(len(headers)) if at != found[0]]
    return frame.iloc[:, others].set_axis(pd.Index(frame.iloc[:, found[0]])), []

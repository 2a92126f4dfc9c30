"""Write CSV in which no name runs as a spreadsheet formula, and read it back."""

import csv
import gzip
import os
import re
from io import StringIO
from typing import IO

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from bayesops._errors import InputError

# An apostrophe makes a spreadsheet take the cell as text. Escaping apostrophes too makes
# removing one the exact inverse.
_NEEDS_APOSTROPHE = re.compile(r"[\t\r\n'\ufeff]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_QUOTED = re.compile(r'"\'?([^"]*+(?:""[^"]*+)*+)"')
_LABELS = ("gene", "sample", "source")  # text, even where every cell is empty
# From 3.1 on, pandas always reads floats exactly, and warns of this option.
_EXACT_FLOATS = {"float_precision": "round_trip"} if pd.__version__ < "3.1" else {}


def _quoted(text: str) -> str:
    return '"' + "'" * bool(_NEEDS_APOSTROPHE.match(text)) + text.replace('"', '""') + '"'


def _header_cell(text: str) -> str:
    plain = (
        text.strip() and not _NEEDS_APOSTROPHE.match(text) and not re.search('[",;\t\r\n]', text)
    )
    return text if plain else _quoted(text)


def _cells(column: pd.Series) -> pa.Array:
    """A column as text. Arrow prints floats exactly, several times as fast as Python does."""
    if column.dtype.kind in "iuf":
        cells = pc.cast(pa.array(column, from_pandas=True), pa.string())
        if column.dtype.kind == "f":
            cells = pc.replace_substring_regex(cells, r"^(-?\d+)$", r"\1.0")
    else:
        codes, values = pd.factorize(column)
        texts = [str(v) if column.dtype.kind == "b" else _quoted(str(v)) for v in values.tolist()]
        cells = pa.array(texts, pa.string()).take(pa.array(codes, mask=codes < 0))
    return cells.fill_null('""')


def _open(path: str | os.PathLike[str], mode: str) -> IO[bytes] | gzip.GzipFile:
    return gzip.GzipFile(path, mode) if os.fspath(path).endswith(".gz") else open(path, mode)


def write_csv(frame: pd.DataFrame, path: str | os.PathLike[str]) -> None:
    """Write a table as UTF-8 CSV, compressed if the path ends in `.gz`.

    Text cells are quoted. Text that a spreadsheet would run as a formula, in cells, index labels
    or headers, gains a leading apostrophe. The index is written unless it is unnamed integers.
    """
    if any(frame.index.names) or not pd.api.types.is_integer_dtype(frame.index):
        names = ["" if name is None else name for name in frame.index.names]
        frame = frame.reset_index(names=names, allow_duplicates=True)
    header = ",".join(_header_cell(str(label)) for label in frame.columns)
    rows = pc.binary_join_element_wise(*(_cells(column) for _, column in frame.items()), ",")
    with _open(path, "wb") as stream:
        stream.write("\n".join([header, *rows.to_pylist(), ""]).encode())


def read_written_csv(path: str | os.PathLike[str], *, index: bool = False) -> pd.DataFrame:
    """Read a table from `write_csv`, with every label as it was: `001` and `NA` stay text.

    With `index=True`, the first column becomes the index.
    """
    try:
        with _open(path, "rb") as stream:
            # pandas forgets which cells were quoted, so each gains the apostrophe of text.
            text = StringIO(_QUOTED.sub(r'''"'\1"''', stream.read().decode("utf-8-sig")))
        header = [cell.removeprefix("'") for cell in next(csv.reader(text))]
        frame = pd.read_csv(
            text,
            names=range(len(header)),
            dtype={at: str for at, name in enumerate(header) if name in _LABELS},
            keep_default_na=False,
            na_values=["", "'"],
            low_memory=False,
            **_EXACT_FLOATS,
        )
    except (OSError, EOFError, ValueError, StopIteration, csv.Error) as error:
        raise InputError(
            f"{path} is missing or damaged ({str(error) or 'it is empty'}). Restore it from a copy."
        ) from error
    for at, column in frame.items():
        if pd.api.types.is_string_dtype(column.dropna()):
            frame[at] = column.fillna("").str.removeprefix("'")
    if index:
        frame = frame.set_index(0).rename_axis(header.pop(0) or None)
    return frame.set_axis(header, axis=1)

"""Write CSV in which no name runs as a spreadsheet formula, and read it back."""

import os
import re
from collections.abc import Iterable

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow.csv import ConvertOptions, ParseOptions, read_csv

from bayesops import InputError

# An apostrophe makes a spreadsheet take the cell as text. Escaping apostrophes too makes
# removing one the exact inverse.
_NEEDS_APOSTROPHE = re.compile(r"[\t\r\n'\ufeff]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")


def _quoted(text: str) -> str:
    if _NEEDS_APOSTROPHE.match(text):
        text = f"'{text}"
    return '"' + text.replace('"', '""') + '"'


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


def write_csv(frame: pd.DataFrame, path: str | os.PathLike[str]) -> None:
    """Write a table's columns as UTF-8 CSV.

    Text cells are quoted, and gain a leading apostrophe if a spreadsheet would run them.
    """
    header = ",".join(name if name.isidentifier() else _quoted(name) for name in frame.columns)
    rows = pc.binary_join_element_wise(*(_cells(column) for _, column in frame.items()), ",")
    with pa.output_stream(path) as stream:
        stream.write("\n".join([header, *rows.to_pylist(), ""]).encode())


def read_written_csv(path: str | os.PathLike[str], text_columns: Iterable[str]) -> pd.DataFrame:
    """Read a table from `write_csv`. In any of `text_columns`, even `001` and `NA` stay text."""
    types = dict.fromkeys(text_columns, pa.string())
    try:
        table = read_csv(
            path,
            parse_options=ParseOptions(newlines_in_values=True),
            convert_options=ConvertOptions(column_types=types, null_values=[""]),
        )
    except (OSError, ValueError) as error:
        raise InputError(
            f"{path} is missing or damaged ({error}). Restore it from a copy."
        ) from error
    frame = table.to_pandas()
    for column in table.schema:
        if column.type == pa.string():
            frame[column.name] = frame[column.name].str.removeprefix("'")
        elif column.type == pa.null():
            frame[column.name] = frame[column.name].astype(float)
    return frame

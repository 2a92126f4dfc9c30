"""Write CSV in which no name runs as a spreadsheet formula, and read it back."""

import csv
import os
import re
from itertools import cycle

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow.csv import ConvertOptions, ParseOptions, read_csv

from bayesops._errors import InputError

# An apostrophe makes a spreadsheet take the cell as text. Escaping apostrophes too makes
# removing one the exact inverse.
_NEEDS_APOSTROPHE = re.compile(r"[\t\r\n'\ufeff]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_HEADER = re.compile(rb'(?:"[^"]*"|[^"\n])++\n')
_CELL = re.compile(rb'("(?:[^"]|"")*+"|[^,\n]*)[,\n]')
_LABELS = ("gene", "sample", "source")  # text, even where every cell is empty


def _quoted(text: str) -> str:
    if _NEEDS_APOSTROPHE.match(text):
        text = f"'{text}"
    return '"' + text.replace('"', '""') + '"'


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
    with pa.output_stream(path) as stream:
        stream.write("\n".join([header, *rows.to_pylist(), ""]).encode())


def read_written_csv(path: str | os.PathLike[str], *, index: bool = False) -> pd.DataFrame:
    """Read a table from `write_csv`, with every label as it was: `001` and `NA` stay text.

    With `index=True`, the first column becomes the index.
    """
    try:
        with pa.input_stream(path) as stream:
            data = stream.read()
        if not (line := _HEADER.match(data)):
            raise ValueError("it has no header")
        header = [c.removeprefix("'") for c in next(csv.reader([line[0].decode("utf-8-sig")]))]
        body, keys = data[line.end() :], [str(at) for at in range(len(header))]
        types = {keys[at]: pa.string() for at in _text_columns(header, body)}
        table = read_csv(
            pa.BufferReader(",".join(keys).encode() + b"\n" + body),
            parse_options=ParseOptions(newlines_in_values=True),
            convert_options=ConvertOptions(column_types=types, null_values=[""]),
        )
    except (OSError, ValueError, csv.Error) as error:
        raise InputError(
            f"{path} is missing or damaged ({error}). Restore it from a copy."
        ) from error
    frame = table.to_pandas()
    for key, kind in zip(keys, table.schema.types, strict=True):
        if kind == pa.string():
            frame[key] = frame[key].str.removeprefix("'")
        elif kind == pa.null():
            frame[key] = frame[key].astype(float)
    if index:
        frame = frame.set_index("0").rename_axis(header.pop(0) or None)
    return frame.set_axis(header, axis=1)


def _text_columns(header: list[str], body: bytes) -> list[int]:
    """The labels, and the columns whose first entry is quoted: Arrow ignores quotes for types."""
    is_text = {at: True for at, name in enumerate(header) if name in _LABELS}
    for at, cell in zip(cycle(range(len(header))), _CELL.finditer(body)):
        if cell[1].strip() not in (b"", b'""'):
            is_text.setdefault(at, cell[1].startswith(b'"'))
        if len(is_text) == len(header):
            break
    return [at for at in is_text if is_text[at]]

"""Write CSV in which no name runs as a spreadsheet formula, and read it back."""

import csv
import gzip
import os
import re
from typing import IO, Any

import pandas as pd

from bayesops._errors import InputError

# An apostrophe makes a spreadsheet take the cell as text. Escaping apostrophes too makes
# removing one the exact inverse.
_NEEDS_APOSTROPHE = re.compile(r"[\t\r\n'\ufeff]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_CELL = re.compile(r'("(?:[^"]|"")*"|[^,"\n]*)(,|\n|$)')


def _escape(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and _NEEDS_APOSTROPHE.match(cell) else cell


def _header_cell(label: object) -> str:
    text = _escape(str(label))
    plain = text and not re.search(r'[",;\t\r\n]|^\s*$', text)
    return text if plain else '"' + text.replace('"', '""') + '"'


def _open(path: str | os.PathLike[str], mode: str) -> IO[str]:
    opener: Any = gzip.open if os.fspath(path).endswith(".gz") else open
    return opener(path, mode, encoding="utf-8", newline="")


def write_csv(frame: pd.DataFrame, path: str | os.PathLike[str]) -> None:
    """Write a table as UTF-8 CSV, compressed if the path ends in `.gz`.

    Text cells are quoted. Text that a spreadsheet would run as a formula, in cells, index labels
    or headers, gains a leading apostrophe. The index is written unless it is unnamed integers.
    """
    if any(frame.index.names) or not pd.api.types.is_integer_dtype(frame.index):
        names = ["" if name is None else name for name in frame.index.names]
        frame = frame.reset_index(names=names, allow_duplicates=True)
    body = frame.set_axis(range(frame.shape[1]), axis=1)
    for at, dtype in enumerate(frame.dtypes):
        if dtype.kind not in "iufb":
            body[at] = body[at].astype(object).map(_escape)
    with _open(path, "wt") as stream:
        stream.write(",".join(map(_header_cell, frame.columns)) + "\n")
        body.to_csv(
            stream, header=False, index=False, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n"
        )


def read_written_csv(path: str | os.PathLike[str], *, index: bool = False) -> pd.DataFrame:
    """Read a table from `write_csv`, with every label as it was: `001` and `NA` stay text.

    With `index=True`, the first column becomes the index.
    """
    try:
        with _open(path, "rt") as stream:
            header = [cell.removeprefix("'") for cell in next(csv.reader(stream))]
            text = _text_columns(stream, len(header))
            stream.seek(0)
            frame = pd.read_csv(
                stream,
                header=0,
                names=range(len(header)),
                dtype=dict.fromkeys(text, str),
                keep_default_na=False,
                na_values={at: [""] for at in range(len(header)) if at not in text},
            )
    except (OSError, EOFError, ValueError, StopIteration, csv.Error) as error:
        raise InputError(
            f"{path} is missing or damaged ({error or 'it is empty'}). Restore it from a copy."
        ) from error
    for at in text:
        frame[at] = frame[at].str.removeprefix("'")
    if index:
        frame = frame.set_index(0).rename_axis(header.pop(0) or None)
    return frame.set_axis(header, axis=1)


def _text_columns(stream: IO[str], width: int) -> set[int]:
    """The columns whose first entry is quoted."""
    text: set[int] = set()
    undecided = set(range(width))
    record = ""
    for line in stream:
        record += line
        if record.count('"') % 2:
            continue
        for at, (cell, _) in enumerate(_CELL.findall(record)):
            if at in undecided and cell not in ("", '""'):
                undecided.remove(at)
                text |= {at} if cell.startswith('"') else set()
        record = ""
        if not undecided:
            break
    return text

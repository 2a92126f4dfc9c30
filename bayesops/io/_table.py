"""Delimited text and workbooks as one thing: numbered rows of tab-separated cells."""

import csv
import datetime
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pandas as pd

from bayesops._errors import InputError
from bayesops.io import _files, _limits
from bayesops.io._labels import clean, column_key, listed
from bayesops.io._numbers import is_number

# A row stays one string because wide tables are parsed without splitting it in Python.
Row = tuple[int, str]
Cells = tuple[int, list[str]]

_PEEK_ROWS = 200
_PEEK_CHARACTERS = 1 << 20
_SEPARATOR_LINE = re.compile(r'(?i)"?sep=(.)"?[\t,;]*')
_LONGEST_CELL_LINES = 50


class Table:
    """A text file or a worksheet, which can be read more than once.

    `topic` picks the worksheet whose name contains it, if there is one.
    """

    def __init__(self, path: Path, topic: str, max_bytes: int = _limits.MAX_TEXT_BYTES) -> None:
        self.path = path
        self.notes: list[str] = []
        self._topic = topic
        kind = _files.kind_of(path)
        if kind not in ("text", "xlsx"):
            raise InputError(f"{path} holds a matrix, not a {topic} table. Check the arguments.")
        self.is_workbook = kind == "xlsx"
        self.separator = ","
        if self.is_workbook:
            _check_workbook(path, min(max_bytes, _limits.MAX_WORKBOOK_BYTES))
            self.lines = 0  # a workbook's own statement of its size is often wrong
        else:
            self.lines = _files.count_lines(path, max_bytes, _limits.MAX_LABELS)
            start = _first((0, line) for line in _files.read_lines(path, []) if line.strip())
            self.separator = _find_separator([line for _, line in start])

    def rows(self) -> Iterator[Row]:
        """Every row that holds something."""
        rows = self._sheet_rows() if self.is_workbook else self._text_rows()
        return (row for row in rows if row[1] and not row[1].isspace())

    def peek(self) -> list[Cells]:
        """The first rows, split into cells."""
        rows = [(number, split(row)) for number, row in _first(self.rows())]
        rows = [(number, cells) for number, cells in rows if cells]
        if not rows:
            raise InputError(f"{self.path} is empty. Export or download it again.")
        return rows

    def _text_rows(self) -> Iterator[Row]:
        separator = self.separator
        lines = enumerate(_files.read_lines(self.path, self.notes), 1)
        for number, line in lines:
            if line.startswith(("```", "\x1a")) or (
                number == 1 and _SEPARATOR_LINE.fullmatch(line)
            ):
                continue
            if '"' not in line:
                yield number, _tabbed(line, separator)
                continue
            rest = (more for _, more in islice(lines, _LONGEST_CELL_LINES))
            row = _unquoted(line, separator, () if line.startswith("#") else rest)
            if row is None and not line.startswith("#"):
                raise InputError(
                    f'{self.path}, line {number}: a quote (") opens and never closes. Remove it, '
                    "or copy the file again if it is truncated."
                )
            yield number, line if row is None else row

    def _sheet_rows(self) -> Iterator[Row]:
        import openpyxl

        with self.path.open("rb") as stream:
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")  # about styles and other things never read
                    book = openpyxl.load_workbook(stream, read_only=True, data_only=True)
                width = 0
                for number, values in enumerate(self._choose_sheet(book).values, 1):
                    width = max(width, len(values))
                    _limits.check_shape(str(self.path), number, width)
                    padding = "\t" * (width - max(len(values), 1))
                    yield number, "\t".join(map(cell_text, values)) + padding
            except InputError:
                raise
            except Exception as error:  # openpyxl lets its parsers' many errors through
                raise InputError(
                    f"{self.path} is a damaged workbook ({error}). Save it again as .xlsx or CSV."
                ) from error

    def _choose_sheet(self, book: Any) -> Any:
        sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
        for sheet in sheets:
            sheet.reset_dimensions()
        starts = {sheet: list(chain(*islice(sheet.values, _PEEK_ROWS))) for sheet in sheets}
        filled = [sheet for sheet in sheets if any(starts[sheet])]
        # A workbook often opens with a page of remarks.
        if self._topic == "count":
            sizes = [sum(isinstance(v, int | float) for v in starts[sheet]) for sheet in filled]
            likely = [sheet for sheet, n in zip(filled, sizes, strict=True) if 3 * n >= max(sizes)]
        else:
            likely = [s for s in filled if "source" in (column_key(str(v)) for v in starts[s])]
        named = [sheet for sheet in filled if self._topic in column_key(sheet.title)]
        chosen = ([sheet for sheet in named if sheet in likely] or likely or filled or sheets)[0]
        others = [sheet.title for sheet in filled if sheet is not chosen]
        note = f"Read the worksheet {chosen.title!r} and not {listed(others)}."
        if others and note not in self.notes:
            self.notes.append(note)
        return chosen


def split(row: str) -> list[str]:
    """The row's cleaned cells, without the empty ones at its end."""
    cells = [clean(cell) for cell in row.rstrip().split("\t")]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def read_small_table(source: Any, topic: str) -> tuple[str, list[Cells], list[str]]:
    """The name, rows and notes of a file or DataFrame that is small enough to hold as text."""
    if isinstance(source, pd.DataFrame):
        if any(source.index.names) or not pd.api.types.is_integer_dtype(source.index):
            repeated = set(source.index.names) & set(source.columns)
            source = source.reset_index(
                drop=bool(repeated), names=[name or "" for name in source.index.names]
            )
        values = source.astype(object).where(source.notna(), None).to_numpy()
        rows = [
            (number, split("\t".join(map(cell_text, row))))
            for number, row in enumerate([source.columns, *values], 1)
        ]
        name, notes = f"the {topic} table", []
    else:
        path = _files.as_path(source, f"the {topic} table")
        table = Table(path, topic, _limits.MAX_SMALL_TABLE_BYTES)
        rows = [(number, split(row)) for number, row in table.rows()]
        name, notes = str(path), table.notes
    rows = [(number, cells) for number, cells in rows if cells]
    if not rows:
        raise InputError(f"{name} is empty. Export or download it again.")
    return name, rows, notes


def cell_text(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    return clean(value)


def _check_workbook(path: Path, max_bytes: int) -> None:
    # zipfile never unpacks more than a member declares, so the declared sizes can be trusted.
    if not zipfile.is_zipfile(path):
        raise InputError(f"{path} is a workbook inside a compressed file. Unpack it first.")
    with zipfile.ZipFile(path) as archive:
        unpacked = sum(member.file_size for member in archive.infolist())
    _limits.check_unpacked(str(path), unpacked, path.stat().st_size, max_bytes)


def _first(rows: Iterable[Row]) -> list[Row]:
    taken: list[Row] = []
    size = 0
    for row in islice(rows, _PEEK_ROWS):
        taken.append(row)
        size += len(row[1])
        if size > _PEEK_CHARACTERS and len(taken) >= 10:
            break
    return taken


def _find_separator(lines: list[str]) -> str:
    """The separator that gives the most lines one width."""
    if lines and (stated := _SEPARATOR_LINE.fullmatch(lines[0])):
        return stated[1]
    bare = [re.sub(r'"[^"]*"', "0", line) for line in lines if not line.startswith("#")]

    def agreement(separator: str) -> int:
        widths = Counter(_tabbed(line, separator).count("\t") for line in bare)
        return max((times for width, times in widths.items() if width), default=0)

    def numbers(separator: str) -> bool:
        return any(is_number(cell) for line in bare[-3:] for cell in line.split(separator)[:50])

    # Ties go to the earlier one: commas also mark decimals, and spaces and bars occur in names.
    usual = max("\t;,", key=lambda separator: (agreement(separator), numbers(separator)))
    rare = max(" |", key=agreement)
    clearly_rare = agreement(rare) > 2 * sum(usual in line for line in bare)
    return rare if clearly_rare and rare in bare[0] else usual


def _tabbed(text: str, separator: str) -> str:
    if separator == "\t":
        return text
    if separator == " ":
        return "\t".join(text.split())
    return text.replace("\t", " ").replace(separator, "\t")


def _unquoted(line: str, separator: str, more_lines: Iterable[str]) -> str | None:
    """The row that starts on a line with quotes, or None if a quote never closes."""
    more_lines = iter(more_lines)
    while True:
        # Only labels are quoted as a rule, so the numbers after the last quote skip the parser.
        end = line.find(separator, line.rfind('"'))
        head, tail = (line, "") if end < 0 else (line[:end], line[end + 1 :])
        reader = csv.reader([head, ""], delimiter=separator, skipinitialspace=True)
        try:
            cells = next(reader)
        except csv.Error:  # a cell past the parser's size limit
            return None
        if reader.line_num == 1:
            row = "\t".join(cell.replace("\t", " ") for cell in cells)
            return row if end < 0 else f"{row}\t{_tabbed(tail, separator)}"
        more = next(more_lines, None)
        if more is None:
            return None
        line = f"{line} {more}"

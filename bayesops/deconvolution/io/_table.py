"""Delimited text, worksheets and DataFrames as one thing: numbered rows of tab-separated cells."""

import csv
import datetime
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pandas as pd

from bayesops import InputError
from bayesops._toolkit import listed
from bayesops.deconvolution.io import _limits
from bayesops.deconvolution.io._files import TextFile
from bayesops.deconvolution.io._labels import clean
from bayesops.deconvolution.io._notes import Note, counted
from bayesops.deconvolution.io._numbers import is_number

# Both start with the line's number. A row stays one string, so that a wide table is parsed without
# splitting it in Python.
type Row = tuple[int, str]
type Cells = tuple[int, list[str]]

_PEEK_CHARACTERS = 1 << 20  # bounds the look at the first rows of a very wide table
_SEP_LINE = re.compile(r'(?i)"?sep=(.)"?[\t,;]*')
_LONGEST_CELL_LINES = 50  # a quote that stays open longer is a slip, not a remark


class Table(ABC):
    """A table that can be read more than once."""

    name: str
    notes: list[Note]
    separator = ""  # none where cells hold numbers as numbers
    n_lines = 0  # if known
    peek_rows = 200
    header_is_first = False

    @abstractmethod
    def rows(self, decimal: str = "") -> Iterator[Row]:
        """Every row. See `cell_text` for `decimal`."""

    def peek(self, after_line: int = 0) -> list[Cells]:
        """The first rows that hold something, split into cells."""
        return self.split(self._first(row for row in self.rows() if row[0] > after_line))

    def split(self, rows: Iterable[Row]) -> list[Cells]:
        found = []
        for number, row in rows:
            _limits.check_shape(self.name, number, row.count("\t"))
            if cells := split(row):
                found.append((number, cells))
        return found

    def _first(self, rows: Iterable[Row]) -> list[Row]:
        taken: list[Row] = []
        size = 0
        for row in islice((row for row in rows if row[1].strip()), self.peek_rows):
            taken.append(row)
            size += len(row[1])
            if size > _PEEK_CHARACTERS and len(taken) >= 10:
                break
        return taken


class TextTable(Table):
    def __init__(self, path: Path, max_bytes: int) -> None:
        self._file = TextFile(path, max_bytes)
        self.name, self.notes, self.n_lines = str(path), self._file.notes, self._file.n_lines
        # featureCounts lists every exon in one cell, which can pass the default of 128 KiB.
        csv.field_size_limit(max(csv.field_size_limit(), _limits.MAX_SMALL_TABLE_BYTES))
        start = self._first((0, line) for line in self._file.lines())
        self.separator = _find_separator([line for _, line in start])

    def rows(self, decimal: str = "") -> Iterator[Row]:
        lines, separator = enumerate(self._file.lines(), 1), self.separator
        for number, line in lines:
            if line.startswith(("```", "\x1a")) or (number == 1 and _SEP_LINE.fullmatch(line)):
                continue
            if '"' not in line:
                yield number, _tabbed(line, separator)
                continue
            # Only labels are quoted as a rule, so the numbers after the last quote skip the reader.
            end = -1 if line.count('"') % 2 else line.find(separator, line.rfind('"'))
            quoted, rest = (line, "") if end < 0 else (line[:end], line[end:])
            # The reader asks for more while a quote is open. A comment ends with its line.
            more = (f" {text}" for _, text in islice(lines, _LONGEST_CELL_LINES))
            record = [quoted] if line[0] == "#" else chain([quoted], more, ["\n"])
            cells = next(csv.reader(record, delimiter=separator, skipinitialspace=True))
            if cells[-1].endswith("\n"):
                raise InputError(
                    f'{self.name}, line {number}: a quote (") opens and never closes. Remove it, '
                    "or copy the file again if it is truncated."
                )
            cells = [cell.replace("\t", " ") for cell in cells]
            yield number, "\t".join([*cells, _tabbed(rest[1:], separator)] if rest else cells)


class FrameTable(Table):
    """A DataFrame as `to_csv` would write it, with or without its index."""

    def __init__(self, frame: pd.DataFrame, name: str, *, index: bool) -> None:
        self._frame, self._index, self.name, self.notes = frame, index, name, []
        self.header = [
            re.sub(r"^Unnamed: \d+$", "", clean(cell_text(label)))  # as pandas fills a blank
            for label in chain(frame.index.names if index else (), frame.columns)
        ]

    def rows(self, decimal: str = "") -> Iterator[Row]:
        yield 1, "\t".join(self.header)
        for first in range(0, len(self._frame), self.peek_rows):
            part = self._frame.iloc[first : first + self.peek_rows]
            part = part.reset_index(drop=not self._index, allow_duplicates=True)
            for number, values in enumerate(part.to_numpy(object).tolist(), first + 2):
                yield number, join(values, decimal)


def split(row: str) -> list[str]:
    """The row's cleaned cells, without the empty ones at its end."""
    plain = row.isascii() and row.replace("\t", "").isprintable()
    cells = list(map(str.strip if plain else clean, row.rstrip().split("\t")))
    while cells and not cells[-1]:
        cells.pop()
    return cells


def join(values: Iterable[object], decimal: str = "") -> str:
    return "\t".join([cell_text(value, decimal) for value in values])


def cell_text(value: object, decimal: str = "") -> str:
    """A cell as text. Given a decimal mark, a fraction is written so that it reads one way only."""
    if isinstance(value, str):
        return value.replace("\t", " ")
    if isinstance(value, int):
        return str(value)
    if pd.isna(value) is True:
        return ""
    if isinstance(value, float):
        text = str(int(value) if value.is_integer() else value)
        if decimal and text[-4:-3] == ".":
            text += "0"  # 1.452 could be taken for thousands, and 1.4520 cannot
        return text.replace(".", decimal or ".")
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    return clean(value)


def as_labels(values: pd.Index | pd.Series | np.ndarray) -> list[str]:
    return [clean(cell_text(value)) for value in values.tolist()]


def skipped_notes(rows: list[Cells]) -> list[Note]:
    texts = [" ".join(cells).strip() for _, cells in rows if not cells[0].startswith("#")]
    text = f"Skipped {counted(len(texts), 'line')} above the data: {listed(texts, 3)}."
    return [Note(text)] if texts else []


def _find_separator(lines: list[str]) -> str:
    """The separator that gives the most lines one width."""
    if lines and (stated := _SEP_LINE.fullmatch(lines[0])):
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

"""Parse a table of counts from delimited text or a workbook."""

import re
import warnings
from collections.abc import Iterable, Iterator
from functools import lru_cache, partial
from itertools import batched, chain

import numpy as np

from bayesops import InputError
from bayesops._toolkit import listed
from bayesops.deconvolution.io import _limits
from bayesops.deconvolution.io._header import is_annotation
from bayesops.deconvolution.io._labels import clean, column_key, is_summary_row
from bayesops.deconvolution.io._layout import STRANDS, Layout, find_layout
from bayesops.deconvolution.io._matrix import Matrix, Options, Store, orient
from bayesops.deconvolution.io._notes import Note
from bayesops.deconvolution.io._numbers import find_decimal_mark, is_number, parse_number
from bayesops.deconvolution.io._table import Row, Table, split
from bayesops.deconvolution.io._values import normalized_notes
from bayesops.deconvolution.io._workbook import Worksheet

_NORMALIZED_TITLE = re.compile(r"(?<!un)(?<!non)(?<!not)normali|tpm|cpm|[fr]pkm|log2|vst|scaled")
_COUNT_TITLES = ("^raw($|.*count)|count.*raw$", "^counts$", "count")  # the best comes first


def read_count_table(table: Table, sample: str, options: Options) -> Matrix:
    """Read one table. `sample` names its one sample if the header does not."""
    layout = find_layout(table)
    return apply_layout(parse_table(table, layout, options), table, layout, sample, options)


def count_worksheets(sheets: list[Worksheet]) -> list[Worksheet]:
    """The worksheets that are most likely to hold the raw counts."""
    titles = {sheet: column_key(sheet.title) for sheet in sheets}
    rows = {sheet: [cells for _, cells in sheet.peek()] for sheet in sheets}
    headers = {sheet: max(rows[sheet], key=_number_of_words) for sheet in sheets}
    numbers = {sheet: [*filter(is_number, chain(*rows[sheet][1:]))] for sheet in sheets}

    # Beside the counts there may be a page of remarks, or the sample sheet.
    left = [s for s in sheets if numbers[s] and "source" not in map(column_key, headers[s][:3])]
    most = max((len(numbers[sheet]) for sheet in left), default=0)
    left = [s for s in left if 3 * len(numbers[s]) >= most or titles[s] in ("counts", "rawcounts")]

    def prefer(wanted: Iterable[Worksheet]) -> None:
        left[:] = list(wanted) or left

    def lists_columns(sheet: Worksheet, of: Worksheet) -> bool:
        return any(row[0] in headers[of][1:] for row in rows[sheet][1:])

    def describes_samples(sheet: Worksheet) -> bool:
        """Such a table has another's samples in its rows, and no genes in its header."""
        others = (other for other in left if lists_columns(sheet, of=other))
        return any(not lists_columns(other, of=sheet) for other in others)

    prefer(sheet for sheet in left if not _NORMALIZED_TITLE.search(titles[sheet]))
    if len({tuple(headers[sheet]) for sheet in left}) == 1:
        prefer(sheet for sheet in left if all(map(str.isdecimal, numbers[sheet])))
    for title in _COUNT_TITLES:
        prefer(sheet for sheet in left if re.search(title, titles[sheet]))
    prefer(sheet for sheet in left if not all(map(is_annotation, headers[sheet][1:])))
    prefer(sheet for sheet in left if not describes_samples(sheet))
    return left


def _number_of_words(cells: list[str]) -> int:
    return sum(not is_number(cell) for cell in cells)


def parse_table(table: Table, layout: Layout, options: Options) -> Matrix:
    store = Store(table.name, len(layout.columns), options, table.n_lines)
    parser = _Parser(table, layout, options)
    labels: list[str] = []
    lines: list[int] = []
    at = layout.id_column
    for rows in batched(parser.rows(), _limits.BLOCK_CELLS // (layout.width + 20) + 1):
        labels += [clean(row.split("\t", at + 1)[at]) for _, row in rows]
        lines += [number for number, _ in rows]
        store.append(parser.parse(rows))
    if layout.numeric_ids:
        labels = [_whole_id(label, parser.decimal or ".") for label in labels]
    without_a_total = len(labels) - 1 if is_summary_row(labels[-1]) else len(labels)
    if layout.stated_rows not in (None, len(labels), without_a_total):
        raise InputError(
            f"{table.name} states {layout.stated_rows:,} genes on its second line and holds "
            f"{len(labels):,}. If it is truncated, copy it again; otherwise correct that line."
        )
    matrix = store.matrix(labels, layout.samples)
    matrix.line_of = lambda gene, _: lines[gene]
    return matrix


def apply_layout(
    matrix: Matrix, table: Table, layout: Layout, sample: str, options: Options
) -> Matrix:
    """Apply what the table's header says of its values."""
    matrix.notes = table.notes + layout.notes
    if layout.normalized:
        reason = f"its header says {layout.normalized!r}"
        matrix.notes += normalized_notes(table.name, reason, options.allow_normalized)
    matrix.known_counts = layout.known_counts or bool(layout.normalized)
    matrix.parsed_elsewhere = not table.separator and options.decimal != "."
    if layout.by_strand:
        _choose_strand(matrix, options.strand)
    elif options.strand != "unstranded":
        text = f"The strand {options.strand!r} was ignored: only STAR's files offer a choice."
        matrix.notes.append(Note(text))
    if layout.samples:
        orient(matrix, options)
    elif len(layout.columns) == 1 or layout.by_strand:
        matrix.samples = [sample]
    else:
        matrix.samples = [f"{sample}_{at + 1}" for at in range(len(layout.columns))]
        matrix.notes.append(Note(f"With no header, the samples are {listed(matrix.samples)}."))
    return matrix


def _whole_id(label: str, decimal: str) -> str:
    """An Entrez id that was written as a quantity, as R writes 100000 as 1e+05."""
    value = None if label.isascii() and label.isdigit() else parse_number(label, decimal)
    return str(int(value)) if value is not None and value.is_integer() else label


class _Parser:
    """Turns rows into numbers, by NumPy's parser where it can and cell by cell where not."""

    def __init__(self, table: Table, layout: Layout, options: Options) -> None:
        self._table, self._layout = table, layout
        self._given_decimal, self._column_noun = options.decimal, options.column_noun
        self.decimal = ""  # not looked for while every value is a plain integer

    def rows(self) -> Iterator[Row]:
        """The rows below the header, each with at least the header's width."""
        layout = self._layout
        tabs = layout.width - 1
        last_used = max(layout.id_column, *layout.columns, *layout.numeric)
        for number, row in self._table.rows(self._given_decimal or "."):
            if number < layout.first_line or row.isspace():
                continue
            found = row.count("\t")
            if found == tabs and row[0] != "#":
                yield number, row
                continue
            cells = split(row)
            if not cells or (row[0] == "#" and len(cells) == 1):
                continue
            if found < last_used or len(cells) > layout.width:
                raise InputError(
                    f"{self._table.name}, line {number}: found {found + 1} cells "
                    f"({listed(cells, 3)}) where the table has {layout.width} columns. Mend or "
                    "delete that line; if it is the last one, the file may be truncated."
                )
            yield number, row + "\t" * (tabs - found)

    def parse(self, rows: tuple[Row, ...]) -> np.ndarray:
        if not self.decimal:
            if (whole := self._parse_plain(rows, np.int32)) is not None:
                return whole
            self.decimal = self._given_decimal or self._find_decimal_mark()
        values = self._parse_plain(rows, np.float64) if self.decimal == "." else None
        return self._parse_cells(rows) if values is None else values

    def _parse_plain(self, rows: tuple[Row, ...], dtype: type) -> np.ndarray | None:
        with warnings.catch_warnings():
            # Before NumPy 2.3, reading 1.5 as an integer only warns.
            warnings.simplefilter("error", DeprecationWarning)
            try:
                return np.loadtxt(
                    [row for _, row in rows],
                    dtype,
                    comments=None,
                    delimiter="\t",
                    usecols=self._layout.columns,
                    ndmin=2,
                )
            except (ValueError, DeprecationWarning):
                return None

    def _find_decimal_mark(self) -> str:
        samples = self._layout.columns
        # Numbers that a workbook or DataFrame holds say nothing of how its text is written.
        others = self._layout.numeric if self._table.separator else []
        columns = dict.fromkeys(others) | dict(zip(samples, samples, strict=True))

        def numbered_cells() -> Iterator[tuple[int, int | None, str]]:
            for number, row in self.rows():
                cells = row.split("\t")
                yield from ((number, sample, cells[at].strip()) for at, sample in columns.items())

        mark, notes = find_decimal_mark(self._table.name, numbered_cells(), self._table.separator)
        self._layout.notes += notes
        return mark

    def _parse_cells(self, rows: tuple[Row, ...]) -> np.ndarray:
        layout = self._layout
        parse = lru_cache(1 << 16)(partial(parse_number, decimal=self.decimal))
        values = np.empty((len(rows), len(layout.columns)))
        for at, (number, row) in enumerate(rows):
            cells = row.split("\t")
            parsed = [parse(cells[column]) for column in layout.columns]
            if None in parsed and not is_summary_row(clean(cells[layout.id_column])):
                bad = parsed.index(None)
                sample = f", {self._column_noun} {layout.samples[bad]!r}" if layout.samples else ""
                raise InputError(
                    f"{self._table.name}, line {number}, gene {listed([cells[layout.id_column]])}"
                    f"{sample}: {listed([cells[layout.columns[bad]]])} is not a number with "
                    f"{self.decimal!r} as its decimal mark. Correct the cell, or delete the row."
                )
            values[at] = parsed
        return values


def _choose_strand(matrix: Matrix, strand: str) -> None:
    """Keep one of STAR's three columns, and say so if the library suits another."""
    chosen, strands = STRANDS.index(strand), matrix.take(slice(0, 3))
    matrix.take = lambda _: strands[:, [chosen]]
    genes = [not is_summary_row(gene) for gene in matrix.genes]
    _, forward, reverse = np.nansum(strands[genes], axis=0)
    if forward + reverse < 100:
        return
    share = forward / (forward + reverse)
    suited = "forward" if share > 0.8 else "reverse" if share < 0.2 else "unstranded"
    if suited != strand:
        look = suited if suited == "unstranded" else f"{suited}-stranded"
        advice = f"Consider --strand {suited} (strand={suited!r})."
        text = f"Used the {strand} counts, but the library looks {look}. {advice}"
        matrix.notes.append(Note(text, "samples"))

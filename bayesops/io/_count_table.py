"""Parse a table of counts from delimited text or a workbook."""

import warnings
from collections.abc import Iterator
from functools import lru_cache, partial
from itertools import batched, islice
from pathlib import Path

import numpy as np

from bayesops._errors import InputError
from bayesops.io import _limits
from bayesops.io._labels import clean, listed
from bayesops.io._layout import STRANDS, Layout, find_layout
from bayesops.io._matrix import TRANSPOSED_NOTE, Matrix, Options, Store, looks_transposed
from bayesops.io._numbers import find_decimal_mark, parse_number
from bayesops.io._table import Row, Table, split
from bayesops.io._values import is_summary_row, normalized_notes


def read_count_table(path: Path, sample: str, options: Options) -> Matrix:
    """Read one table. `sample` names its one sample if the header does not."""
    name = str(path)
    table = Table(path, "count")
    start = table.peek()
    complete = next(islice(table.rows(), len(start), None), None) is None
    layout = find_layout(name, start, complete=complete)
    notes = layout.notes
    if layout.normalized:
        reason = f"its header says {layout.normalized!r}"
        notes += normalized_notes(name, reason, options.allow_normalized)

    store = Store(name, len(layout.columns), options, table.lines)
    parser = _Parser(table, layout)
    labels: list[str] = []
    lines: list[int] = []
    at = layout.id_column
    for rows in batched(_data_rows(table, layout), _limits.BLOCK_CELLS // (layout.width + 20) + 1):
        labels += [clean(row.split("\t", at + 1)[at]) for _, row in rows]
        lines += [number for number, _ in rows]
        store.append(parser.parse(rows))
    if layout.numeric_ids:
        labels = [_whole_id(label, parser.decimal or ".") for label in labels]
    total_row = is_summary_row(labels[-1])
    if layout.stated_rows not in (None, len(labels), len(labels) - total_row):
        raise InputError(
            f"{name} states {layout.stated_rows:,} genes on its second line and holds "
            f"{len(labels):,}. If it is truncated, copy it again; otherwise correct that line."
        )

    notes[:0] = table.notes
    matrix = Matrix(name, labels, layout.samples or [sample], store.columns, store.close, notes)
    matrix.line_of = lambda gene, _: lines[gene]
    matrix.known_counts = layout.known_counts or bool(layout.normalized)
    if layout.by_strand:
        _choose_strand(matrix, store.columns(slice(0, 3)), options.strand)
    elif options.strand != "unstranded":
        notes.append(
            f"The strand {options.strand!r} was ignored: only STAR's files offer a choice."
        )
    if looks_transposed(labels, layout.samples, options):
        matrix.genes, matrix.samples, matrix.take = layout.samples, labels, store.rows_transposed
        matrix.line_of = lambda _, sample: lines[sample]
        notes.append(TRANSPOSED_NOTE)
    return matrix


def _whole_id(label: str, decimal: str) -> str:
    """An Entrez id that was written as a quantity, as R writes 100000 as 1e+05."""
    value = None if label.isascii() and label.isdigit() else parse_number(label, decimal)
    return str(int(value)) if value is not None and value.is_integer() else label


def _data_rows(table: Table, layout: Layout) -> Iterator[Row]:
    """The rows below the header, each with at least the header's width."""
    tabs = layout.width - 1
    last_used = max(layout.id_column, *layout.columns, *layout.numeric)
    for number, row in table.rows():
        if number < layout.first_line:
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
                f"{table.path}, line {number}: found {found + 1} cells ({listed(cells, 3)}) where "
                f"the table has {layout.width} columns. Mend or delete that line; if it is the "
                "last one, the file may be truncated."
            )
        yield number, row + "\t" * (tabs - found)


class _Parser:
    """Turns rows into numbers, by NumPy's parser where it can and cell by cell where not."""

    def __init__(self, table: Table, layout: Layout) -> None:
        self._table, self._layout = table, layout
        self.decimal = ""  # not looked for while every value is a plain integer

    def parse(self, rows: tuple[Row, ...]) -> np.ndarray:
        if not self.decimal:
            if (whole := self._parse_plain(rows, np.int32)) is not None:
                return whole
            self.decimal = self._find_decimal_mark()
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
        columns = sorted({*self._layout.numeric, *self._layout.columns})

        def numbered_cells() -> Iterator[tuple[int, str]]:
            for number, row in _data_rows(self._table, self._layout):
                cells = row.split("\t")
                yield from ((number, cells[column].strip()) for column in columns)

        mark, notes = find_decimal_mark(
            str(self._table.path), numbered_cells(), points_are_usual=self._table.separator == ","
        )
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
                sample = f", sample {layout.samples[bad]!r}" if layout.samples else ""
                raise InputError(
                    f"{self._table.path}, line {number}, gene {listed([cells[layout.id_column]])}"
                    f"{sample}: {listed([cells[layout.columns[bad]]])} is not a number with "
                    f"{self.decimal!r} as its decimal mark. Correct the cell, or delete the row."
                )
            values[at] = parsed
        return values


def _choose_strand(matrix: Matrix, strands: np.ndarray, strand: str) -> None:
    """Keep one of STAR's three columns, and say so if the library suits another."""
    chosen = STRANDS.index(strand)
    matrix.take = lambda _: strands[:, [chosen]]
    genes = [not is_summary_row(gene) for gene in matrix.genes]
    _, forward, reverse = np.nansum(strands[genes], axis=0)
    if forward + reverse < 100:
        return
    share = forward / (forward + reverse)
    suited = "forward" if share > 0.8 else "reverse" if share < 0.2 else "unstranded"
    if suited != strand:
        look = suited if suited == "unstranded" else f"{suited}-stranded"
        matrix.notes.append(
            f"Used the {strand} counts, but the library looks {look}. "
            f"Consider --strand {suited} (strand={suited!r})."
        )

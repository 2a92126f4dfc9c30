"""Read what a sample sheet says of the patients: groups, and numbers such as age."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from bayesops import InputError
from bayesops._toolkit import listed
from bayesops.deconvolution.io import _columns
from bayesops.deconvolution.io._alignment import SAMPLE_RULES
from bayesops.deconvolution.io._files import TableSource
from bayesops.deconvolution.io._labels import clean, column_key, match_labels
from bayesops.deconvolution.io._notes import Note, counted, report
from bayesops.deconvolution.io._numbers import is_gap, is_number, parse_number
from bayesops.deconvolution.io._samples import SAMPLE_HEADERS, distinct_rows

# Other marks for a gap among numbers are names of groups: a treatment "none", a receptor "-".
_NO_GROUP = frozenset(("", "na", "n/a", "n.a.", "nan", "<na>", "null", "#n/a", "?"))
_FEW_VALUES = 5  # so few distinct numbers may be codes of groups, such as stages


class Covariates(NamedTuple):
    table: pd.DataFrame  # by sample; a column is float or categorical, with NaN for a gap
    name: str
    notes: list[Note]


def _find(name: str, header: list[str], column: object) -> int:
    exact = [at for at, cell in enumerate(header) if cell == clean(column)]
    key = column_key(str(column))
    found = exact or [at for at, cell in enumerate(header) if key and column_key(cell) == key]
    if len(found) > 1:
        raise InputError(f"{name} has two columns called {column!r}. Keep one.")
    if not found:
        raise InputError(
            f"{name} has no column {column!r}. Choose among {listed(filter(None, header), 20)}."
        )
    return found[0]


def _numbers(place: str, cells: dict[int, str], separator: str) -> np.ndarray | None:
    """The column as numbers, or None if it names groups. `cells` is by line."""
    bare = {line: cell.removesuffix("%").strip() for line, cell in cells.items()}
    numeric = {cell for cell in bare.values() if is_number(cell)}
    words = [line for line, cell in bare.items() if cell not in numeric and not is_gap(cell)]
    if words and len(numeric) > max(_FEW_VALUES, len({bare[line] for line in words})):
        raise InputError(
            f"{place}, line {words[0]}: {cells[words[0]]!r} is not a number, as the others are. "
            "Write a number, or leave the cell empty."
        )
    if words or not numeric:
        return None
    readings = {}
    for mark in ",." if separator == ";" else ".,":  # 1,234 is read as that kind of file has it
        readings[mark] = [parse_number(cell, mark) for cell in bare.values()]
    values = next((v for v in readings.values() if None not in v), None)
    if values is None or np.isinf(np.array(values)).any():
        raise InputError(
            f"{place} mixes decimal points and commas, or has an infinite value. Write all its "
            "numbers like 12.5."
        )
    return np.array(values)


def _groups(column: str, cells: list[str], order: list[str], notes: list[Note]) -> pd.Categorical:
    """Groups come in the given `order`, and otherwise in alphabetical order."""
    usual: dict[str, str] = {}
    keys = {cell: " ".join(cell.casefold().split()) for cell in cells}
    for cell, _ in Counter(cells).most_common():
        if keys[cell] not in _NO_GROUP and usual.setdefault(keys[cell], cell) != cell:
            notes.append(Note(f"Took {cell!r} to be {usual[keys[cell]]!r} under {column!r}."))
    rank = {name: position for position, name in enumerate(order)}
    levels = sorted(usual.values(), key=lambda name: (rank.get(name, len(rank)), name.casefold()))
    return pd.Categorical([usual.get(keys[cell]) for cell in cells], levels)


def read_covariates(
    source: TableSource,
    columns: Sequence[str],
    samples: Sequence[str],
    *,
    worksheet: str | None = None,
) -> Covariates:
    """These columns of a sheet, for those of the `samples` that it lists, in their order."""
    wanted = [SAMPLE_HEADERS, *([column_key(str(column))] for column in columns)]
    file, header, body = _columns.read_columns(source, "sample", wanted, worksheet)
    name, notes = file.name, file.notes
    sample_at = _columns.find_column(name, header, SAMPLE_HEADERS)
    if sample_at is None and header[0]:
        raise InputError(
            f"{name} has no column 'sample' among {listed(header, 8)}. Give that header to the "
            "column of sample names."
        )
    sample_at, places = sample_at or 0, [_find(name, header, column) for column in columns]
    if len({sample_at, *places}) <= len(places):
        raise InputError(
            f"Among {listed(columns)}, a column is given twice, or holds the samples' names. "
            "Give --by and each --adjust (by=, adjust=) a column of its own."
        )
    body = distinct_rows(name, body, sample_at, [*places], notes)
    names = [cells[sample_at] for _, cells in body]
    rows, matching = match_labels(list(samples), names, SAMPLE_RULES, "sample name")
    if rows.max() < 0:
        raise InputError(
            f"No mixture of the result is in {name}. The result has {listed(samples, 3)}, and the "
            f"sheet has {listed(names, 3)}. Use the same names in both."
        )
    notes += matching
    if absent := [sample for sample, row in zip(samples, rows, strict=True) if row < 0]:
        notes.append(
            Note(f"Left out {counted(len(absent), 'mixture')} not listed: {listed(absent)}.")
        )
    if spare := np.delete(names, rows[rows >= 0]).tolist():
        notes.append(
            Note(f"Left out {counted(len(spare), 'row')} naming no mixture: {listed(spare)}.")
        )

    table = pd.DataFrame(index=pd.Index(samples, name="sample")[rows >= 0])
    typed = source.select_dtypes("category") if isinstance(source, pd.DataFrame) else {}
    orders = {clean(c): [clean(level) for level in typed[c].cat.categories] for c in typed}
    for at in places:
        column, cells = header[at], {body[row][0]: body[row][1][at] for row in rows[rows >= 0]}
        place = f"{name}, column {column!r}"
        values = None if column in orders else _numbers(place, cells, file.separator)
        distinct = np.empty(0) if values is None else np.unique(values[~np.isnan(values)])
        if values is None:
            table[column] = _groups(column, list(cells.values()), orders.get(column, []), notes)
        elif len(distinct) <= 2:
            labels = {value: f"{value:.15g}" for value in distinct}
            table[column] = pd.Categorical([labels.get(v) for v in values], list(labels.values()))
        else:
            table[column] = values
            if len(distinct) <= _FEW_VALUES:
                text = f"Took {column!r} as a quantity. If its numbers name groups, add a letter."
                notes.append(Note(text))
    notes = [note.within("Sample sheet: ") for note in notes]
    report(notes)
    return Covariates(table, name, notes)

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
from bayesops.deconvolution.io._number_columns import LABELS, QUANTITY, NumberColumn, names_subjects
from bayesops.deconvolution.io._samples import SAMPLE_HEADERS, distinct_rows

# Other marks for a gap among numbers are names of groups: a treatment "none", a receptor "-".
_NO_GROUP = frozenset(("", "na", "n/a", "n.a.", "nan", "<na>", "null", "#n/a", "?"))


class Covariates(NamedTuple):
    table: pd.DataFrame  # by sample; a column is float or categorical, with NaN for a gap
    name: str
    notes: list[Note]
    unused_subjects: list[str]  # other columns that seem to name patients with several samples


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


def _with_kind(column: object, header: Sequence[str] = ()) -> tuple[str, str | None]:
    """`batch:labels` as the column's name and what it holds, unless a header is just that."""
    name, _, kind = str(column).rpartition(":")
    if name and kind in (LABELS, QUANTITY) and clean(column) not in header:
        return name, kind
    return str(column), None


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


def _has_repeated_labels(cells: list[str]) -> bool:
    """Two labels are rather groups, as under a header `case`."""
    labels = [cell for cell in cells if cell.casefold() not in _NO_GROUP]
    return 2 < len(set(labels)) < len(labels)


def read_covariates(
    source: TableSource,
    columns: Sequence[str],
    samples: Sequence[str],
    *,
    subject: str | None = None,
    worksheet: str | None = None,
) -> Covariates:
    """These columns of a sheet, for those of the `samples` that it lists, in their order.

    The first is the one to test. `subject` holds labels, and comes last.
    """
    columns = [*columns, *([] if subject is None else [subject])]
    wanted = [SAMPLE_HEADERS, *([column_key(_with_kind(column)[0])] for column in columns)]
    file, header, body = _columns.read_columns(source, "sample", wanted, worksheet)
    name, notes = file.name, file.notes
    sample_at = _columns.find_column(name, header, SAMPLE_HEADERS)
    if sample_at is None and header[0]:
        raise InputError(
            f"{name} has no column 'sample' among {listed(header, 8)}. Give that header to the "
            "column of sample names."
        )
    asked = [_with_kind(column, header) for column in columns]
    chosen = [(_find(name, header, column), kind) for column, kind in asked]
    if subject is not None:  # it may be among the covariates too
        at = chosen[-1][0]
        chosen = [chosen[0], *(other for other in chosen[1:] if other[0] != at), (at, LABELS)]
    sample_at, places = sample_at or 0, [at for at, _ in chosen]
    if len({sample_at, *places}) <= len(places):
        raise InputError(
            f"Among {listed(columns)}, a column is given twice, or holds the samples' names. "
            "Give --by, --subject and each --adjust (by=, subject=, adjust=) a column of its own."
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
    for at, kind in chosen:
        column, cells = header[at], {body[row][0]: body[row][1][at] for row in rows[rows >= 0]}
        values = None
        if column not in orders or kind == QUANTITY:
            numbers = NumberColumn(name, column, cells, file.separator)
            values = numbers.read(kind, at == places[0], notes)
        if values is None:
            values = _groups(column, list(cells.values()), orders.get(column, []), notes)
        table[column] = values
    notes = [note.within("Sample sheet: ") for note in notes]
    report(notes)
    unused = [
        column
        for at, column in enumerate(header)
        if at not in (sample_at, *places)
        and names_subjects(column)
        and _has_repeated_labels([body[row][1][at] for row in rows[rows >= 0]])
    ]
    return Covariates(table, name, notes, unused)

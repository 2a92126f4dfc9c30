"""Read a sample sheet."""

import math
import re
import unicodedata
from dataclasses import dataclass

import numpy as np
import pandas as pd

from bayesops import InputError
from bayesops._toolkit import listed
from bayesops.deconvolution.io import _columns
from bayesops.deconvolution.io._files import TableSource
from bayesops.deconvolution.io._labels import source_key
from bayesops.deconvolution.io._notes import Note, counted, report
from bayesops.deconvolution.io._numbers import is_gap, is_number, parse_number
from bayesops.deconvolution.io._table import Cells

SAMPLE_HEADERS = ("sample", "samples", "sampleid", "samplename", "id", "name")
_SOURCE = ("source", "sources", "puresource")
_FRACTION_HEADER = re.compile(
    r"(?i)(?P<kind>estimate|known)d?[\s_.:-]+(?P<source>.+?)(?P<percent>[\s_]*[(\[]?%[)\]]?)?"
)
_MIXTURE_WORDS = ("mixture", "mixed", "mix")
_ROUNDING = 0.02  # three fractions of 0.34 still add up


@dataclass(frozen=True, eq=False)
class SampleSheet:
    """What is known about each sample.

    Attributes
    ----------
    source
        By sample, the one source that it consists of, or "" for a mixture.
    estimates, known
        Samples x sources: rough and measured fractions, with NaN where none is given.
    notes
        What was repaired or ignored.
    name
        The file's name, for messages.
    """

    source: pd.Series
    estimates: pd.DataFrame
    known: pd.DataFrame
    notes: tuple[str, ...]
    name: str


def all_mixtures(counts: pd.DataFrame) -> SampleSheet:
    """The sheet that stands in when none is given."""
    none = pd.DataFrame(index=counts.columns.rename("sample"), dtype=float)
    return SampleSheet(pd.Series("", none.index, name="source"), none, none, (), "the samples")


def read_samples(source: TableSource | SampleSheet, *, worksheet: str | None = None) -> SampleSheet:
    """Read a sample sheet from a file or a DataFrame.

    Its columns are `sample`, `source`, and any number of `estimate_<source>` and
    `known_<source>`. Sources whose names differ only in case or spaces are one source.
    `worksheet` chooses among those of a workbook. A `SampleSheet` comes back as it is.
    """
    if isinstance(source, SampleSheet):
        return source
    wanted = [SAMPLE_HEADERS, _SOURCE]
    file, header, body = _columns.read_columns(source, "sample", wanted, worksheet)
    name, notes = file.name, file.notes
    sample_at, source_at = (_columns.find_column(name, header, names) for names in wanted)
    if sample_at is None and not header[0]:
        sample_at = 0  # row names from R, or a DataFrame's index
    fractions = {
        at: match
        for at, cell in enumerate(header)
        if (match := _FRACTION_HEADER.fullmatch(cell.replace("\uff05", "%")))
    }
    ignored = _columns.ignored_notes(header, [sample_at, source_at, *fractions])
    # Beside unknown columns, a missing `source` is more likely misspelt than meant.
    if sample_at is None or (source_at is None and ignored):
        raise InputError(
            f"{name} has no column {'sample' if sample_at is None else 'source'!r} among "
            f"{listed(header, 8)}. A sample sheet has the columns 'sample' and 'source', with "
            "the source left empty for a mixture."
        )
    notes += ignored
    for at in fractions:
        if file.separator == "," and at + 1 < len(header):
            _refuse_split_decimals(name, header, body, at, source_at)
    percents = [
        (header[at], row[at]) for at in fractions if fractions[at]["percent"] for _, row in body
    ]
    _refuse_fractions_as_percent(name, percents)
    body = distinct_rows(name, body, sample_at, [source_at, *fractions], notes)
    index = pd.Index([cells[sample_at] for _, cells in body], name="sample")

    pure = ["" if source_at is None else cells[source_at] for _, cells in body]
    if source_at is None:
        notes.append(Note("There is no column 'source', so every sample is a mixture."))
    marks = {cell for cell in pure if cell and (is_gap(cell) or source_key(cell) in _MIXTURE_WORDS)}
    if marks:
        notes.append(Note(f"Took the source {listed(sorted(marks))} to mean a mixture."))
    pure = ["" if cell in marks else cell for cell in pure]
    named = [*filter(None, pure), *(match["source"] for match in fractions.values())]
    spelling = _columns.unify_sources(named, notes)
    sources = pd.Series([spelling.get(cell, "") for cell in pure], index, name="source")

    tables: dict[str, dict[str, list[float]]] = {"estimate": {}, "known": {}}
    for at, match in fractions.items():
        table, source_name = tables[match["kind"].lower()], spelling[match["source"]]
        if source_name in table:
            raise InputError(f"{name} has two columns for {header[at]!r}. Keep one.")
        table[source_name] = [
            _fraction(f"{name}, line {number}, sample {sample!r}", match, cells[at])
            for sample, (number, cells) in zip(index, body, strict=True)
        ]
    estimates, known = (pd.DataFrame(table, index, dtype=float) for table in tables.values())
    _check_known(name, known, sources, [number for number, _ in body])
    if over := index[estimates.sum(axis=1) > 1 + _ROUNDING + 1e-9].tolist():
        notes.append(Note(f"The estimates add up to more than 1 for {listed(over)}."))
    notes = [note.within("Sample sheet: ") for note in notes]
    report(notes)
    return SampleSheet(sources, estimates, known, tuple(notes), name)


def distinct_rows(
    name: str, body: list[Cells], sample_at: int, columns: list[int | None], notes: list[Note]
) -> list[Cells]:
    """One row for each sample. A repeated row must agree with the first in those `columns`."""
    first: dict[str, Cells] = {}
    for number, cells in body:
        sample = cells[sample_at]
        if not sample:
            raise InputError(
                f"{name}, line {number}: the sample has no name. Fill it in, or delete the line."
            )
        earlier, before = first.setdefault(sample, (number, cells))
        if any(cells[at] != before[at] for at in columns if at is not None):
            raise InputError(
                f"{name}, lines {earlier} and {number}: sample {sample!r} is listed twice, "
                "with different entries. Keep one line."
            )
    if len(first) < len(body):
        notes.append(Note(f"Left out {counted(len(body) - len(first), 'repeated row')}."))
    return list(first.values())


def _refuse_split_decimals(
    name: str, header: list[str], body: list[Cells], at: int, source_at: int | None
) -> None:
    """Refuse an unquoted `0,7` that has become a 0, with a 7 in the next column."""
    pattern = r"0,\d+%?|1,0+|\d+,\d+%"
    if "%" in header[at] and not all(is_number(cells[at + 1]) for _, cells in body):
        pattern += r"|\d+,\d"
    pairs = {number: f"{cells[at]},{cells[at + 1]}" for number, cells in body}
    split = {
        number
        for number, cells in body
        if re.fullmatch(pattern, pairs[number])
        and (source_at is None or source_at > at or not cells[source_at])  # a mixture
    }
    # Where the next column has numbers of its own, a split would show as a longer row.
    own = any(is_number(cells[at + 1]) for number, cells in body if number not in split)
    widths = {number: len("\t".join(cells).rstrip().split("\t")) for number, cells in body}
    usual = max(widths[number] for number in widths.keys() - split) if own else 0
    for number, text in pairs.items():
        two_shares = text == "0,1" and _FRACTION_HEADER.fullmatch(header[at + 1])
        harmless = re.fullmatch(r"[01],0+", text)  # either reading gives the same fraction
        if number in split and widths[number] > usual and not (two_shares or harmless):
            raise InputError(
                f"{name}, line {number}, column {header[at]!r}: {text!r} could be two cells, or a "
                f"number with a decimal comma and no quotes. Write {text.replace(',', '.')} for "
                f"one number, or {text.replace(',', '.0,')} for two cells."
            )


def _refuse_fractions_as_percent(name: str, cells: list[tuple[str, str]]) -> None:
    """Refuse 0.7 under `(%)`, which is what a percent cell becomes when it loses its format.

    The cells, each with its header, are those of all such columns: a rare source may stay below 1%.
    """
    bare = [
        (parse_number(cell.replace(",", "."), ".") or 0, header)
        for header, cell in cells
        if is_number(cell)
    ]
    largest, header = max(bare, default=(0, ""))
    if 0 < largest <= 1:
        raise InputError(
            f"{name}, column {header!r}: no value is above 1, so {largest:g} could be "
            f"{100 * largest:g}% or {largest:g}%. If they are fractions, take the % out of the "
            "header; otherwise write % after each."
        )


def _fraction(place: str, header: re.Match[str], cell: str) -> float:
    text = unicodedata.normalize("NFKC", cell)
    percent = text.endswith("%") or bool(header["percent"])
    # No fraction needs a thousands separator, so a comma is always the decimal mark.
    value = parse_number(text.removesuffix("%").replace(",", "."), ".")
    if value is not None and percent:
        value = round(value / 100, 15)  # 14.3% is then exactly 0.143
    if value is None or not (math.isnan(value) or 0 <= value <= 1):
        example = f"{value / 100:g} or {value:g}%" if value and 1 < value <= 100 else "0.7 or 70%"
        raise InputError(
            f"{place}, column {header[0]!r}: {cell!r} is not a fraction between 0 and 1. "
            f"Write it like {example}, or leave the cell empty."
        )
    return value


def _check_known(name: str, known: pd.DataFrame, sources: pd.Series, lines: list[int]) -> None:
    for line, (sample, source), row in zip(lines, sources.items(), known.to_numpy(), strict=True):
        place = f"{name}, line {line}, sample {sample!r}"
        if np.nansum(row) > 1 + _ROUNDING + 1e-9:
            raise InputError(
                f"{place}: the known fractions add up to {np.nansum(row):.3g}. "
                "Correct them so that they add up to at most 1."
            )
        if source and np.any(np.abs(row - (known.columns == source)) > _ROUNDING):
            raise InputError(
                f"{place}: its source says that it is pure {source!r}, and its known fractions say "
                "otherwise. Leave the source empty if it is a mixture."
            )

"""Read a sample sheet, and line it up with the counts."""

import math
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bayesops._errors import InputError
from bayesops.io._columns import find_column, ignored_notes, split_header, unify_sources
from bayesops.io._counts import read_counts, report
from bayesops.io._labels import (
    Rule,
    bam_stem,
    counted,
    is_bam,
    listed,
    match_labels,
    one_side_rules,
    r_name,
    source_key,
)
from bayesops.io._matrix import TRANSPOSED_NOTE
from bayesops.io._numbers import is_gap, parse_number
from bayesops.io._table import Cells, read_small_table

_SAMPLE = ("sample", "samples", "sampleid", "samplename", "id", "name")
_SOURCE = ("source", "sources", "puresource")
_FRACTION_HEADER = re.compile(r"(?i)(estimate|known)d?[\s_.:-]+(.+?)([\s_]*[(\[]?%[)\]]?)?")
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


def read_samples(source: Any) -> SampleSheet:
    """Read a sample sheet from a file or a DataFrame.

    Its columns are `sample`, `source`, and any number of `estimate_<source>` and
    `known_<source>`. Sources whose names differ only in case or spaces are one source.
    """
    if isinstance(source, SampleSheet):
        return source
    name, rows, notes = read_small_table(source, "sample")
    header, body = split_header(name, rows, [_SAMPLE, _SOURCE], notes)
    sample_at, source_at = find_column(name, header, _SAMPLE), find_column(name, header, _SOURCE)
    if sample_at is None and not header[0]:
        sample_at = 0  # row names from R, or a DataFrame's index
    fractions = {
        at: match
        for at, cell in enumerate(header)
        if (match := _FRACTION_HEADER.fullmatch(cell.replace("\uff05", "%")))
    }
    ignored = ignored_notes(header, [sample_at, source_at, *fractions])
    # Beside unknown columns, a missing `source` is more likely misspelt than meant.
    if sample_at is None or (source_at is None and ignored):
        raise InputError(
            f"{name} has no column {'sample' if sample_at is None else 'source'!r} among "
            f"{listed(header, 8)}. A sample sheet has the columns 'sample' and 'source', with "
            "the source left empty for a mixture."
        )
    notes += ignored
    body = _distinct_rows(name, body, sample_at, [source_at, *fractions], notes)
    index = pd.Index([cells[sample_at] for _, cells in body], name="sample")

    pure = ["" if source_at is None else cells[source_at] for _, cells in body]
    if source_at is None:
        notes.append("There is no column 'source', so every sample is a mixture.")
    marks = {cell for cell in pure if cell and (is_gap(cell) or source_key(cell) in _MIXTURE_WORDS)}
    if marks:
        notes.append(f"Took the source {listed(sorted(marks))} to mean a mixture.")
    pure = ["" if cell in marks else cell for cell in pure]
    spelling = unify_sources([*filter(None, pure), *(m[2] for m in fractions.values())], notes)
    sources = pd.Series([spelling.get(cell, "") for cell in pure], index, name="source")

    tables: dict[str, dict[str, list[float]]] = {"estimate": {}, "known": {}}
    for at, match in fractions.items():
        table, of = tables[match[1].lower()], spelling[match[2]]
        if of in table:
            raise InputError(f"{name} has two columns for {header[at]!r}. Keep one.")
        table[of] = [
            _fraction(f"{name}, line {number}, sample {sample!r}", match, cells[at])
            for sample, (number, cells) in zip(index, body, strict=True)
        ]
    estimates, known = (pd.DataFrame(table, index, dtype=float) for table in tables.values())
    _check_known(name, known, sources, [number for number, _ in body])
    if over := index[estimates.sum(axis=1) > 1 + _ROUNDING + 1e-9].tolist():
        notes.append(f"The estimates add up to more than 1 for {listed(over)}.")
    notes = [f"Sample sheet: {note}" for note in notes]
    report(notes)
    return SampleSheet(sources, estimates, known, tuple(notes), name)


def _distinct_rows(
    name: str, body: list[Cells], sample_at: int, columns: list[int | None], notes: list[str]
) -> list[Cells]:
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
        notes.append(f"Left out {counted(len(body) - len(first), 'repeated row')}.")
    return list(first.values())


def _fraction(place: str, header: re.Match[str], cell: str) -> float:
    text = unicodedata.normalize("NFKC", cell)
    percent = text.endswith("%") or bool(header[3])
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


def _rewritten_path_endings(column: str) -> Iterator[str]:
    """The names that a path may end in, once R has turned its slashes into dots."""
    if is_bam(column):
        parts = r_name(bam_stem(column)).split(".")
        yield from (r_name(".".join(parts[at:])) for at in range(len(parts)))


def _loosely(name: str) -> str:
    return re.sub(r"[\s_.-]+", ".", re.sub(r"^X(?=\d)", "", bam_stem(name))).casefold()


_SAMPLE_RULES: list[Rule] = [
    *one_side_rules("as R rewrites names", r_name),
    ("by ignoring letter case", str.casefold, None),
    ("by the names of their alignments", bam_stem, None),
    ("by ignoring case and punctuation", _loosely, None),
    ("by the ends of their alignments' paths", r_name, _rewritten_path_endings),
    (
        "by the folders of their alignments",
        str,
        lambda column: re.split(r"[/\\]", column)[:-1] if is_bam(column) else (),
    ),
    ("by ignoring leading zeros", lambda name: re.sub(r"^X?0*(?=\d+$)", "", name), None),
]


def align_samples(counts: pd.DataFrame, sheet: SampleSheet) -> tuple[pd.DataFrame, SampleSheet]:
    """Give the counts the sheet's samples, in its order and under its names.

    A transposed table, names that R rewrote and paths of alignments are matched where that is
    unambiguous. The returned `counts.attrs["notes"]` gains what was matched or left out.
    """
    wanted = sheet.source.index.tolist()

    def match(labels: pd.Index) -> tuple[np.ndarray, list[str]]:
        return match_labels(wanted, [str(label) for label in labels], _SAMPLE_RULES, "sample name")

    positions, notes = match(counts.columns)
    matched = np.count_nonzero(positions >= 0)
    # Numbered samples may turn up among numeric gene ids by chance.
    by_chance = all(sample.isdigit() for sample in wanted) and len(counts) > counts.shape[1]
    may_be_turned = matched < len(wanted) and not by_chance
    if may_be_turned and np.count_nonzero(match(counts.index)[0] >= 0) > matched:
        counts = _transposed(counts)
        positions, notes = match(counts.columns)

    files = counts.attrs.get("files") or ["the count table"]
    where = files[0] if len(files) == 1 else "the count files"
    unused = counts.columns.delete(positions[positions >= 0]).tolist()
    if positions.max() < 0:
        raise InputError(
            f"No sample of {sheet.name} is in {where}. The sheet has {listed(wanted, 3)}, and the "
            f"counts have {listed(counts.columns, 3)}. Use the same names in both."
        )
    if missing := [sample for sample, at in zip(wanted, positions, strict=True) if at < 0]:
        spare = f" Columns that the sheet does not name: {listed(unused)}." if unused else ""
        raise InputError(
            f"{sheet.name} lists {counted(len(missing), 'sample')} with no counts in {where}: "
            f"{listed(missing)}. Correct the names, or delete those rows.{spare}"
        )
    if unused:
        notes.append(
            f"The sheet names {len(wanted):,} of the {counts.shape[1]:,} samples in the counts. "
            f"Left out {listed(unused)}."
        )

    in_order = np.array_equal(positions, np.arange(counts.shape[1]))
    aligned = counts.copy(deep=False) if in_order else counts.take(positions, axis=1)
    aligned.columns = sheet.source.index
    if empty := aligned.columns[~aligned.to_numpy().any(axis=0)].tolist():
        raise InputError(
            f"{where}: every count is zero in {counted(len(empty), 'sample')}, {listed(empty)}. "
            f"Delete such samples from {sheet.name}, or count their reads again."
        )
    report(notes)
    aligned.attrs = {**counts.attrs, "notes": [*counts.attrs.get("notes", ()), *notes]}
    return aligned, sheet


def _transposed(counts: pd.DataFrame) -> pd.DataFrame:
    """The table turned over and checked afresh, since what was said of its samples was of genes."""
    notes = counts.attrs.get("notes", [])
    if summed := [note for note in notes if note.startswith("Summed the rows")]:
        raise InputError(
            f"The counts have samples in rows, and some are listed twice. {summed[0]} "
            "Give each sample its own name."
        )
    turned = counts.T
    kept = [note for note in notes if not note.startswith("Every count is zero")]
    turned.attrs = {**counts.attrs, "notes": [*kept, TRANSPOSED_NOTE]}
    report([TRANSPOSED_NOTE])
    return read_counts(turned, allow_normalized=turned.attrs.get("allow_normalized", False))

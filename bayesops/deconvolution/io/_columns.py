"""Read a sample sheet, marker list or transcript table, and find its columns by name."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

import pandas as pd

from bayesops import InputError
from bayesops._toolkit import listed
from bayesops.deconvolution.io import _files, _limits
from bayesops.deconvolution.io._files import TableSource
from bayesops.deconvolution.io._labels import column_key, source_key
from bayesops.deconvolution.io._notes import Note, counted, left_out
from bayesops.deconvolution.io._table import Cells, FrameTable, Table, TextTable, skipped_notes
from bayesops.deconvolution.io._workbook import Worksheet, open_worksheet

_SHEET_OPTION = "--samples-worksheet, or in Python pass it as a DataFrame"

type Aliases = Sequence[Sequence[str]]  # each wanted column's names, as `column_key` spells them


def read_small_table(
    source: TableSource, topic: str, wanted: Aliases, worksheet: str | None = None
) -> tuple[Table, list[Cells]]:
    """A file or DataFrame that is small enough to hold as text, and its rows."""

    def narrow(sheets: list[Worksheet]) -> list[Worksheet]:
        scores = [max(_n_named(cells, wanted) for _, cells in sheet.peek()) for sheet in sheets]
        best = [sheet for sheet, score in zip(sheets, scores, strict=True) if score == max(scores)]
        return [sheet for sheet in best if topic in column_key(sheet.title)] or best

    table: Table
    if isinstance(source, pd.DataFrame):
        labelled = any(source.index.names) or not pd.api.types.is_integer_dtype(source.index)
        repeated = set(source.index.names) & set(source.columns)
        table = FrameTable(source, f"the {topic} table", index=labelled and not repeated)
    elif (kind := _files.kind_of(path := _files.as_path(source, f"the {topic} table"))) == "xlsx":
        option = _SHEET_OPTION if topic == "sample" else ""
        table = open_worksheet(path, worksheet, narrow, option, _limits.MAX_SMALL_TABLE_BYTES)
    elif kind == "text":
        table = TextTable(path, _limits.MAX_SMALL_TABLE_BYTES)
    else:
        raise InputError(f"{path} holds a matrix, not a {topic} table. Check the arguments.")
    if worksheet is not None and not isinstance(table, Worksheet):
        raise InputError(f"{table.name} is not a workbook. Leave out the worksheet's name.")
    rows = table.split(table.rows_as_shown() if isinstance(table, Worksheet) else table.rows())
    if not rows:
        raise InputError(f"{table.name} is empty. Export or download it again.")
    return table, rows


def _n_named(cells: list[str], wanted: Aliases) -> int:
    keys = {column_key(cell) for cell in cells}
    return sum(not keys.isdisjoint(aliases) for aliases in wanted)


def read_columns(
    source: TableSource, topic: str, wanted: Aliases, worksheet: str | None = None
) -> tuple[Table, list[str], list[Cells]]:
    """A small table, the row that names most of the wanted columns, and the rows below it."""
    table, rows = read_small_table(source, topic, wanted, worksheet)

    def score(cells: list[str]) -> tuple[int, int]:
        """The widest row wins a tie. If no row names a column, the first is the header."""
        named = _n_named(cells, wanted)
        return named, len(cells) if named else 0

    scores = [score(cells) for _, cells in rows[:30]]
    at = scores.index(max(scores))
    header = rows[at][1]
    body = [row for row in rows[at + 1 :] if not row[1][0].startswith("# ") and row[1] != header]
    table.notes += skipped_notes(rows[:at])
    if not body:
        raise InputError(f"{table.name} has no rows below its header {listed(header)}. Add them.")
    if _has_r_row_names(header, body, wanted[0]):
        header = ["", *header]
    for number, cells in body:
        if len(cells) > len(header):
            raise InputError(
                f"{table.name}, line {number}: found {len(cells)} cells ({listed(cells)}) under "
                f"{counted(len(header), 'header')}. Name every column, and put quotes around "
                "values that hold the separator, such as decimal commas."
            )
        cells += [""] * (len(header) - len(cells))
    return table, header, body


def find_column(name: str, header: Sequence[str], aliases: Sequence[str]) -> int | None:
    """The column under the first of the aliases that occurs."""
    keys = [column_key(cell) for cell in header]
    at = next((keys.index(alias) for alias in aliases if alias in keys), None)
    if at is not None and keys.count(keys[at]) > 1:
        raise InputError(f"{name} has two columns called {header[at]!r}. Keep one.")
    return at


def _has_r_row_names(header: list[str], body: list[Cells], id_aliases: Sequence[str]) -> bool:
    if not header[0] or max(len(cells) for _, cells in body) != len(header) + 1:
        return False
    if not any(column_key(cell) in id_aliases for cell in header):
        return True
    return all(
        len(cells) > 1 and (cells[0] == cells[1] or cells[0] == str(at))
        for at, (_, cells) in enumerate(body, 1)
    )


def unify_sources(names: Iterable[str], notes: list[Note]) -> dict[str, str]:
    """Map each spelling of a source to its commonest one; the first wins a tie."""
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for name in names:
        spellings[source_key(name)][name] += 1
    chosen: dict[str, str] = {}
    for counter in spellings.values():
        usual = counter.most_common(1)[0][0]
        chosen |= dict.fromkeys(counter, usual)
        if others := [name for name in counter if name != usual]:
            notes.append(Note(f"Took {listed(others)} to be the source {usual!r}."))
    return chosen


def ignored_notes(header: Sequence[str], used: Iterable[int | None]) -> list[Note]:
    kept = set(used)
    ignored = [cell for at, cell in enumerate(header) if cell and at not in kept]
    return left_out(ignored, "column", "of other data")

"""Find named columns in a sample sheet or marker list, and unify the spelling of sources."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from bayesops._errors import InputError
from bayesops.io._labels import column_key, counted, listed, source_key
from bayesops.io._table import Cells


def find_column(name: str, header: Sequence[str], aliases: Sequence[str]) -> int | None:
    """The column under the first of the aliases that occurs."""
    keys = [column_key(cell) for cell in header]
    alias = next((alias for alias in aliases if alias in keys), None)
    if alias is None:
        return None
    if keys.count(alias) > 1:
        raise InputError(f"{name} has two columns called {header[keys.index(alias)]!r}. Keep one.")
    return keys.index(alias)


def split_header(
    name: str, rows: list[Cells], wanted: Sequence[Sequence[str]], notes: list[str]
) -> tuple[list[str], list[Cells]]:
    """The row that names most of the wanted columns, and the rows below it at its width."""

    def score(at: int) -> tuple[int, int]:
        keys = {column_key(cell) for cell in rows[at][1]}
        found = sum(not keys.isdisjoint(aliases) for aliases in wanted)
        return found, len(rows[at][1]) if found else 0

    at = max(range(min(len(rows), 30)), key=score)
    header = rows[at][1]
    body = [row for row in rows[at + 1 :] if not row[1][0].startswith("# ") and row[1] != header]
    if titles := [" ".join(cells).strip() for _, cells in rows[:at]]:
        notes.append(
            f"Skipped {counted(len(titles), 'line')} above the header: {listed(titles, 3)}."
        )
    if not body:
        raise InputError(f"{name} has no rows below its header {listed(header)}. Add them.")
    if _has_r_row_names(header, body, wanted[0]):
        header = ["", *header]
    for number, cells in body:
        if len(cells) > len(header):
            raise InputError(
                f"{name}, line {number}: found {len(cells)} cells ({listed(cells)}) under "
                f"{counted(len(header), 'header')}. Name every column, and put quotes around "
                "values that hold the separator, such as decimal commas."
            )
    return header, [(number, cells + [""] * (len(header) - len(cells))) for number, cells in body]


def _has_r_row_names(header: list[str], body: list[Cells], id_aliases: Sequence[str]) -> bool:
    if not header[0] or max(len(cells) for _, cells in body) != len(header) + 1:
        return False
    if not any(column_key(cell) in id_aliases for cell in header):
        return True
    return all(
        len(cells) > 1 and (cells[0] == cells[1] or cells[0] == str(at))
        for at, (_, cells) in enumerate(body, 1)
    )


def unify_sources(names: Iterable[str], notes: list[str]) -> dict[str, str]:
    """Map each spelling of a source to its commonest one; the first wins a tie."""
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for name in names:
        spellings[source_key(name)][name] += 1
    chosen: dict[str, str] = {}
    for counter in spellings.values():
        usual = counter.most_common(1)[0][0]
        chosen |= dict.fromkeys(counter, usual)
        if others := [name for name in counter if name != usual]:
            notes.append(f"Took {listed(others)} to be the source {usual!r}.")
    return chosen


def ignored_notes(header: Sequence[str], used: Iterable[int | None]) -> list[str]:
    kept = set(used)
    ignored = [cell for at, cell in enumerate(header) if cell and at not in kept]
    return [f"Ignored {counted(len(ignored), 'column')}: {listed(ignored, 8)}."] if ignored else []

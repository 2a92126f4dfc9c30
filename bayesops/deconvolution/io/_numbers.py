"""Numbers as people write them: decimal commas, grouped thousands and marks for a gap."""

import math
import re
import unicodedata
from collections.abc import Iterable

from bayesops import InputError
from bayesops.deconvolution.io._notes import Note

_GAPS = {"", "-", "--", ".", "?", "na", "n/a", "n.a.", "nan", "<na>", "null", "none", "#n/a", "nd"}
_GROUPED = {
    ".": re.compile(r"[+-]?[1-9]\d{0,2}([, ']\d{3})+(\.\d*)?"),
    ",": re.compile(r"[+-]?[1-9]\d{0,2}([. ']\d{3})+(,\d*)?"),
}
_PLAIN = {
    mark: re.compile(rf"(?i)[+-]?((\d+[{mark}]?\d*|[{mark}]\d+)(e[+-]?\d+)?|inf(inity)?)")
    for mark in ".,"
}
ENOUGH_TO_TELL = 20  # values; so many do not all have the same form by chance


def is_gap(cell: str) -> bool:
    return cell.casefold() in _GAPS


def parse_number(cell: str, decimal: str) -> float | None:
    """The cell's value under that decimal mark: NaN for a gap, and None for anything else."""
    if not cell.isascii():
        cell = unicodedata.normalize("NFKC", cell).replace("\u2212", "-").replace("\u2019", "'")
    cell = cell.strip()
    if _PLAIN[decimal].fullmatch(cell):
        return float(cell.replace(",", "."))
    if _GROUPED[decimal].fullmatch(cell):
        return float(re.sub(rf"[^\d{decimal}+-]", "", cell).replace(",", "."))
    return math.nan if is_gap(cell) else None


def is_number(cell: str) -> bool:
    if cell.isdecimal():
        return True
    return not is_gap(cell) and any(parse_number(cell, mark) is not None for mark in ".,")


def find_decimal_mark(
    name: str, cells: Iterable[tuple[int, int | None, str]], separator: str
) -> tuple[str, list[Note]]:
    """The decimal mark of a table, and a note unless it is plainly a point.

    Each cell comes with its line, and its column if that is a sample. The first that can be read
    only one way decides. `1,234` can be read both ways, and then only the counts are evidence:
    lengths and ids go without separators even in tables whose counts have them.
    """
    ambiguous: list[tuple[int, int, str]] = []
    small_whole = 0
    ungrouped: set[int] = set()  # the columns that write a number such as 5180
    for line, column, cell in cells:
        if cell.isdecimal():
            if column is not None and len(cell) > 3:
                ungrouped.add(column)
            elif column is not None and cell != "0":
                small_whole += 1
        elif ("." in cell or "," in cell) and not is_gap(cell):
            marks = [mark for mark in ".," if parse_number(cell, mark) is not None]
            if len(marks) == 1:
                return marks[0], _mark_notes(marks[0], cell) if marks[0] == "," else []
            if marks and column is not None:
                ambiguous.append((line, column, cell))
                if len(ambiguous) > 50 * ENOUGH_TO_TELL:
                    break
    if not ambiguous:
        return ".", []
    line, _, cell = ambiguous[0]
    mark, other = (".", ",") if "." in cell else (",", ".")
    columns = {column for _, column, _ in ambiguous}
    many = min(len(ambiguous), small_whole) >= ENOUGH_TO_TELL
    if many and not columns & ungrouped:
        # Fractions would not all have three digits while every other value is whole.
        return other, _mark_notes(other, cell)
    usual = separator in {".": (",", "\t", " "), ",": (";",)}[mark]
    fixed_decimals = mark == "." and not small_whole and not ungrouped
    # Spanish and Polish write 5180 beside 12.138, but not beside 1.452.
    would_group = columns <= ungrouped and any(len(cell) == 5 for *_, cell in ambiguous)
    if usual and not many and (fixed_decimals or would_group):
        return mark, _mark_notes(mark, cell)
    raise InputError(
        f"{name}, line {line}: {cell!r} could be {cell.replace(mark, '')} with a thousands "
        f"separator, or a number with three decimals. Pass --decimal {other} (decimal={other!r}) "
        f"for the first, or --decimal {mark} for the second."
    )


def _mark_notes(mark: str, cell: str) -> list[Note]:
    if mark in cell:
        return [Note(f"Read {mark!r} as the decimal mark, as in {cell!r}.")]
    return [Note(f"Read {'.,'.replace(mark, '')!r} as a thousands separator, as in {cell!r}.")]

"""Numbers as people write them: decimal commas, grouped thousands and marks for a gap."""

import math
import re
import unicodedata
from collections.abc import Iterable

from bayesops._errors import InputError

_GAPS = {"", "-", "--", ".", "?", "na", "n/a", "n.a.", "nan", "<na>", "null", "none", "#n/a", "nd"}
_GROUPED = {
    ".": re.compile(r"[+-]?[1-9]\d{0,2}([, ']\d{3})+(\.\d*)?"),
    ",": re.compile(r"[+-]?[1-9]\d{0,2}([. ']\d{3})+(,\d*)?"),
}
_PLAIN = {
    mark: re.compile(rf"(?i)[+-]?((\d+[{mark}]?\d*|[{mark}]\d+)(e[+-]?\d+)?|inf(inity)?)")
    for mark in ".,"
}
_ENOUGH_TO_TELL = 20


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
    name: str, cells: Iterable[tuple[int, str]], *, points_are_usual: bool
) -> tuple[str, list[str]]:
    """The decimal mark of a file, from its numbered cells, and a note if it is unusual.

    The first cell that can be read only one way decides. `1,234` can be read both ways.
    """
    doubtful: list[tuple[int, str]] = []
    small_whole = 0
    ungrouped = False
    for line, cell in cells:
        if cell.isdecimal():
            ungrouped |= len(cell) > 3
            small_whole += len(cell) <= 3
        elif "." in cell or "," in cell:
            marks = [mark for mark in ".," if parse_number(cell, mark) is not None]
            if len(marks) == 1:
                return _decided(marks[0], cell)
            if marks and not is_gap(cell):
                doubtful.append((line, cell))
                if len(doubtful) > 50 * _ENOUGH_TO_TELL:
                    break
    if not doubtful:
        return ".", []
    line, cell = doubtful[0]
    mark, other = (".", ",") if "." in cell else (",", ".")
    if not ungrouped and min(len(doubtful), small_whole) >= _ENOUGH_TO_TELL:
        # Fractions would not all have three digits while every other value is whole.
        return other, [f"Read {mark!r} as a thousands separator, as in {cell!r} on line {line}."]
    if ungrouped or (mark == "." and (points_are_usual or not small_whole)):
        return _decided(mark, cell)
    raise InputError(
        f"{name}, line {line}: {cell!r} could be {cell.replace(mark, '')} or a number with three "
        "decimals. Save the table without thousands separators, or with more decimals."
    )


def _decided(mark: str, cell: str) -> tuple[str, list[str]]:
    return mark, [f"Read ',' as the decimal mark, as in {cell!r}."] if mark == "," else []

"""The worksheets of an xlsx file, and the choice among them."""

import re
import warnings
import zipfile
from collections.abc import Callable, Iterator
from io import BytesIO
from pathlib import Path
from typing import TYPE_CHECKING

from bayesops._errors import InputError
from bayesops.io import _limits
from bayesops.io._files import damage_reported
from bayesops.io._notes import Note, left_out, listed
from bayesops.io._table import Row, Table, join

if TYPE_CHECKING:
    from openpyxl.cell import Cell
    from openpyxl.worksheet.worksheet import Worksheet as OpenpyxlSheet

_SAVE_AGAIN = "Save it again as .xlsx or CSV."


class Worksheet(Table):
    """`as_shown` repeats merged cells down their rows, and writes percent cells as `70%`."""

    def __init__(self, path: Path, sheet: "OpenpyxlSheet", *, as_shown: bool) -> None:
        self.name, self.title, self.notes = str(path), sheet.title, list[Note]()
        self._sheet, self._as_shown = sheet, as_shown
        if as_shown:
            _limits.check_shape(self.name, sheet.max_row, sheet.max_column)
            for merged in list(sheet.merged_cells.ranges):
                sheet.unmerge_cells(merged.coord)
                top = sheet.cell(merged.min_row, merged.min_col)
                for row in range(merged.min_row + 1, merged.max_row + 1):
                    sheet.cell(row, merged.min_col, top.value).number_format = top.number_format
        else:
            sheet.reset_dimensions()  # a workbook's own statement of its size is often wrong

    def rows(self, decimal: str = "") -> Iterator[Row]:
        width = 0
        with damage_reported(self.name, "workbook", _SAVE_AGAIN):
            for number, row in enumerate(self._sheet.iter_rows(values_only=not self._as_shown), 1):
                width = max(width, len(row))
                _limits.check_shape(self.name, number, width)
                text = join(map(_shown, row) if self._as_shown else row, decimal)
                yield number, text + "\t" * (width - max(len(row), 1))


def _shown(cell: "Cell") -> object:
    if cell.data_type != "n" or cell.value is None or "%" not in cell.number_format:
        return cell.value
    # A percent sign that is quoted or escaped is shown without scaling the number.
    scaled = "%" in re.sub(r'"[^"]*"|\\.', "", cell.number_format)
    return f"{cell.value * (100 if scaled else 1):.15g}%"


def open_worksheet(
    path: Path,
    title: str | None,
    narrow: Callable[[list[Worksheet]], list[Worksheet]],
    option: str,
    *,
    small: bool,
) -> Worksheet:
    """The worksheet with that title, or else the only one that `narrow` leaves.

    A small workbook is loaded whole, since only then does openpyxl tell of merged cells.
    """
    import openpyxl

    limit = _limits.MAX_SMALL_TABLE_BYTES if small else _limits.MAX_WORKBOOK_BYTES
    with damage_reported(path, "workbook", _SAVE_AGAIN), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about styles and other things never read
        with zipfile.ZipFile(path) as archive:  # it never unpacks more than a member declares
            unpacked = sum(member.file_size for member in archive.infolist())
        _limits.check_unpacked(str(path), unpacked, path.stat().st_size, limit)
        book = openpyxl.load_workbook(BytesIO(path.read_bytes()), not small, data_only=True)
    if title is not None:
        for sheet in book.worksheets:
            if sheet.title.strip().casefold() == str(title).strip().casefold():
                return Worksheet(path, sheet, as_shown=small)
        raise InputError(
            f"{path} has no worksheet {title!r}. Name one of {listed(book.sheetnames, 20)}."
        )
    visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
    sheets = [Worksheet(path, sheet, as_shown=small) for sheet in visible or book.worksheets]
    filled = [sheet for sheet in sheets if len(sheets) == 1 or sheet.peek()] or sheets[:1]
    chosen, *rivals = filled if len(filled) == 1 else narrow(filled) or filled[:1]
    if rivals:
        titles = listed([sheet.title for sheet in (chosen, *rivals)], 20)
        fix = f"Choose with {option}." if option else "Save the right one as a file of its own."
        raise InputError(f"{path} has several worksheets that could be meant: {titles}. {fix}")
    others = [sheet.title for sheet in filled if sheet is not chosen]
    chosen.notes += left_out(others, "worksheet", f"in favour of {chosen.title!r}")
    return chosen

"""The worksheets of an xlsx file, and the choice among them."""

import re
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from io import BytesIO
from pathlib import Path
from typing import TYPE_CHECKING
from xml.etree.ElementTree import parse

from bayesops import InputError
from bayesops._toolkit import listed
from bayesops.deconvolution.io import _limits
from bayesops.deconvolution.io._files import damage_reported
from bayesops.deconvolution.io._notes import Note, left_out
from bayesops.deconvolution.io._table import Row, Table, join

if TYPE_CHECKING:
    from openpyxl.cell.read_only import ReadOnlyCell
    from openpyxl.worksheet._read_only import ReadOnlyWorksheet

_MERGED = "{*}mergeCells/{*}mergeCell"
_SAVE_AGAIN = "Save it again as .xlsx or CSV."


class Worksheet(Table):
    def __init__(self, path: Path, sheet: "ReadOnlyWorksheet") -> None:
        self.name, self.title, self.notes = str(path), sheet.title, list[Note]()
        self._sheet = sheet
        sheet.reset_dimensions()  # a workbook's own statement of its size is often wrong

    def rows(self, decimal: str = "") -> Iterator[Row]:
        return self._joined(self._sheet.values, decimal)

    def rows_as_shown(self) -> Iterator[Row]:
        """The rows with merged cells repeated downwards, and percent cells as `70%`."""
        return self._joined(self._shown_values(), "")

    def _joined(self, rows: Iterable[Sequence[object]], decimal: str) -> Iterator[Row]:
        width = 0
        with damage_reported(self.name, "workbook", _SAVE_AGAIN):
            for number, row in enumerate(rows, 1):
                width = max(width, len(row))
                _limits.check_shape(self.name, number, width)
                yield number, join(row, decimal) + "\t" * (width - max(len(row), 1))

    def _shown_values(self) -> Iterator[list[object]]:
        from openpyxl.utils import range_boundaries

        # openpyxl tells of merged cells only if it loads every worksheet, large counts included.
        with self._sheet._get_source() as xml:
            merged = [range_boundaries(e.attrib["ref"]) for e in parse(xml).iterfind(_MERGED)]
        above: dict[int, object] = {}
        for number, row in enumerate(self._sheet.rows, 1):
            repeated = {at: above.get(at) for at, top, _, end in merged if top < number <= end}
            above = dict(enumerate(map(_shown, row), 1)) | repeated
            yield [above.get(at) for at in range(1, max(above, default=0) + 1)]


def _shown(cell: "ReadOnlyCell") -> object:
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
    max_bytes: int,
) -> Worksheet:
    """The worksheet with that title, or else the only one that `narrow` leaves."""
    import openpyxl

    with damage_reported(path, "workbook", _SAVE_AGAIN), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about styles and other things never read
        with zipfile.ZipFile(path) as archive:  # it never unpacks more than a member declares
            unpacked = sum(member.file_size for member in archive.infolist())
        _limits.check_unpacked(str(path), unpacked, path.stat().st_size, max_bytes)
        book = openpyxl.load_workbook(BytesIO(path.read_bytes()), read_only=True, data_only=True)
    if title is not None:
        for sheet in book.worksheets:
            if sheet.title.strip().casefold() == str(title).strip().casefold():
                return Worksheet(path, sheet)
        raise InputError(
            f"{path} has no worksheet {title!r}. Name one of {listed(book.sheetnames, 20)}."
        )
    visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
    sheets = [Worksheet(path, sheet) for sheet in visible or book.worksheets]
    filled = [sheet for sheet in sheets if len(sheets) == 1 or sheet.peek()] or sheets[:1]
    chosen, *rivals = filled if len(filled) == 1 else narrow(filled) or filled[:1]
    if rivals:
        titles = listed([sheet.title for sheet in (chosen, *rivals)], 20)
        fix = f"Choose with {option}." if option else "Save the right one as a file of its own."
        raise InputError(f"{path} has several worksheets that could be meant: {titles}. {fix}")
    others = [sheet.title for sheet in filled if sheet is not chosen]
    chosen.notes += left_out(others, "worksheet", f"in favour of {chosen.title!r}")
    return chosen

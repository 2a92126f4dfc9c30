"""Is a column of numbers in a sample sheet a quantity, such as age, or labels, such as batches?"""

import re
from dataclasses import dataclass

import numpy as np
import pandas as pd

from bayesops import InputError
from bayesops.deconvolution.io._notes import Note
from bayesops.deconvolution.io._numbers import is_gap, is_number, parse_number

LABELS, QUANTITY = "labels", "quantity"
_SUBJECTS = "patient|subject|donor|individual|participant|person|pair|case|mouse|animal"
_GROUPS = "batch|plate|run|lane|flowcell|chip|pool|site|cent(er|re)|cohort|study|cluster|group"
_NUMBERED = "( ?(id|code|no|nr|num|number))?"
_QUANTITIES = r"\b(age|years|months|dose|weight|height|bmi|rin|score|count|percent)\b"
_IN_A_PHRASE = r"\b(per|on|in|to|from|since) "  # as in days_on_study, which names no study
_FEW_AMONG_WORDS = 5  # so few distinct numbers may be groups like the words, as in stages 1, 2, 3a
_FEW_VALUES = 12  # a covariate with no more loses little as labels, even if it is a quantity


def _words(header: str) -> str:
    """`PatientID` and `patient_id` as "patient id"."""
    parted = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", header)
    return " ".join(re.findall(r"[^\W\d_]+", parted.casefold()))


def _names(header: str, nouns: str) -> bool:
    """The last word decides, since `patient_age` is an age and `age_group` a group."""
    words = _words(header)
    return bool(re.search(rf"\b({nouns}){_NUMBERED}$", words)) and not re.search(
        _IN_A_PHRASE, words
    )


def names_subjects(header: str) -> bool:
    return _names(header, _SUBJECTS)


def _kind_by_header(header: str) -> str | None:
    if _names(header, f"{_SUBJECTS}|{_GROUPS}|id"):
        return LABELS
    return QUANTITY if re.search(_QUANTITIES, _words(header)) else None


@dataclass(frozen=True)
class NumberColumn:
    sheet: str
    header: str
    cells: dict[int, str]  # by line
    separator: str

    @property
    def _place(self) -> str:
        return f"{self.sheet}, column {self.header!r}"

    @property
    def _ways(self) -> str:
        return f"Name the column as '{self.header}:{LABELS}' or '{self.header}:{QUANTITY}'."

    def read(
        self, kind: str | None, is_tested: bool, notes: list[Note]
    ) -> np.ndarray | pd.Categorical | None:
        """A quantity or numbered labels; or None if the labels are the cells as they are written.

        `kind` is what the user said that the column holds.
        """
        likely = kind or _kind_by_header(self.header)
        values = self._numbers(kind, likely)
        if values is None:
            return None
        distinct = np.unique(values[~np.isnan(values)])
        if likely != QUANTITY and self._spells_labels(values, likely):
            return None
        if kind is None and len(distinct) <= 2:
            kind = LABELS
        elif kind is None and likely != LABELS and (distinct % 1).any():
            kind = QUANTITY
        elif kind is None:
            kind = likely or self._kind_by_values(values, is_tested)
            taken, other = ("labels", QUANTITY) if kind == LABELS else ("a quantity", LABELS)
            notes.append(
                Note(
                    f"Took the numbers under {self.header!r} as {taken}. If that is wrong, name "
                    f"the column as '{self.header}:{other}'."
                )
            )
        if kind == QUANTITY:
            return values
        labels = {value: f"{value:.15g}" for value in distinct}
        if len(set(labels.values())) < len(labels):  # ids with more digits than that
            return None
        return pd.Categorical([labels.get(value) for value in values], list(labels.values()))

    def _numbers(self, kind: str | None, likely: str | None) -> np.ndarray | None:
        """None if the column has words."""
        bare = {line: cell.removesuffix("%").strip() for line, cell in self.cells.items()}
        numeric = {cell for cell in bare.values() if is_number(cell)}
        words = [line for line, cell in bare.items() if cell not in numeric and not is_gap(cell)]
        are_many = len(numeric) > max(_FEW_AMONG_WORDS, len({bare[line] for line in words}))
        if words and (kind == QUANTITY or (are_many and likely != LABELS)):
            raise InputError(
                f"{self._place}, line {words[0]}: {self.cells[words[0]]!r} is not a number. Write "
                f"a number, or leave the cell empty. For groups, name it '{self.header}:{LABELS}'."
            )
        if words or not numeric:
            return None
        marks = ",." if self.separator == ";" else ".,"  # 1,234 is read as that kind of file has it
        readings = ([parse_number(cell, mark) for cell in bare.values()] for mark in marks)
        values = np.array(next((v for v in readings if None not in v), [np.inf]))
        if np.isinf(values).any():
            raise InputError(
                f"{self._place} mixes decimal points and commas, or has an infinite value. Write "
                "all its numbers like 12.5."
            )
        # Zero is the same in either unit.
        cells = zip(self.cells.values(), values, strict=True)
        units = {cell.endswith("%"): cell for cell, value in cells if abs(value) > 0}
        if len(units) > 1 and kind == LABELS:
            return None
        if len(units) > 1:
            raise InputError(
                f"{self._place} has percentages, such as {units[True]!r}, and plain numbers, such "
                f"as {units[False]!r}. Write them all in one way."
            )
        return values

    def _spells_labels(self, values: np.ndarray, likely: str | None) -> bool:
        """Whether labels such as 1.1 and 1.10 would be merged as numbers."""
        written = pd.Series(list(self.cells.values()))[values % 1 > 0]
        spellings = written.groupby(values[values % 1 > 0]).unique()
        alike = next((cells for cells in spellings if len(cells) > 1), None)
        if alike is None:
            return False
        if likely == LABELS or np.nanmin(values) == np.nanmax(values):
            return True
        if 2 * written.nunique() > len(written):  # labels would be repeated
            return False
        raise InputError(
            f"{self._place} has {alike[0]!r} and {alike[1]!r}, which are two labels but one "
            f"number. {self._ways}"
        )

    def _kind_by_values(self, values: np.ndarray, is_tested: bool) -> str:
        """For whole numbers under a header that does not tell.

        A test of a trend is valid even for labels. But a slope does not adjust for them.
        """
        distinct, repeats = np.unique(values[~np.isnan(values)], return_counts=True)
        if is_tested or repeats.max() == 1:
            return QUANTITY
        if len(distinct) <= _FEW_VALUES and repeats.mean() >= 2:
            return LABELS
        if np.median(repeats) == repeats.max() or repeats.min() > 1 or np.diff(distinct).max() == 1:
            raise InputError(
                f"{self._place} has whole numbers that could be labels, as of patients or batches, "
                f"or a quantity. {self._ways}"
            )
        return QUANTITY

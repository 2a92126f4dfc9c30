"""What becomes of each input of an op when its output is cut down to a batch of rows."""

from enum import Enum, auto

from pytensor.graph import Op, Variable

from bayesops.rows.graphs import Values, length_of


class Use(Enum):
    WHOLE = auto()  # all rows share it
    ROW_NUMBERS = auto()  # it counts the rows, as in p[arange(n), y]
    LENGTH = auto()  # it is the length of the axis that holds the rows


# A number is the input's axis to take the same rows from.
type Role = int | Use


class NotRowwiseError(Exception):
    """The message completes the sentence "Cannot batch 'y': ..."."""


class MixedRowsError(NotRowwiseError):
    def __init__(self, op: Op) -> None:
        super().__init__(
            f"its rows are not independent, or cannot be separated, in the operation {op}"
        )


class SummaryError(NotRowwiseError):
    def __init__(self) -> None:
        super().__init__("its rows are not independent: each uses a summary of all")


class NoRuleError(NotRowwiseError):
    def __init__(self, op: Op) -> None:
        super().__init__(
            f"its rows are not known to be independent, since there is no rule for the operation "
            f"{op}. If that treats each row by itself, write it for one row, and apply it to all "
            "with pytensor.tensor.vectorize"
        )


def broadcast_role(source: Variable, axis_from_end: int, known: Values) -> Role:
    """The role of an input that is broadcast against an axis, which is given as negative."""
    own = source.ndim + axis_from_end
    return Use.WHOLE if own < 0 or length_of(source, own, known) == 1 else own

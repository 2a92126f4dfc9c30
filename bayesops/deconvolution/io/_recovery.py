"""Get back the counts of cells that were scaled, or scaled and logged.

Nearly every cell has genes with a single count. So once any logarithm is undone, its smallest
value above zero is one count, and its other values are whole multiples of that.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

type Transform = Callable[[np.ndarray], np.ndarray]

_UNDOING: dict[str, Transform] = {
    "scaled": lambda values: values,
    "scaled and logged": np.expm1,
    "scaled and logged to base 2": lambda values: np.expm1(values * np.log(2)),
    "scaled and logged to base 10": lambda values: np.expm1(values * np.log(10)),
}
_LARGEST_JUDGED = 10  # counts; the rounding of a text file blurs higher multiples
_FEWEST_JUDGED = 20  # so many are not near whole numbers by chance
_NEAR, _LEAST_NEAR = 0.1, 0.9  # a fifth of arbitrary values would be so near; a few cells lack a 1
_SAME = 1e-4  # beyond the error of single precision


class Recovery(NamedTuple):
    description: str
    undo: Transform
    smallest: np.ndarray  # (cells,): each one's least value above zero, as it is stored

    def counts(self, cells: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Unrounded."""
        return self.undo(values) / self.undo(self.smallest[cells])


def _misfit(counts: np.ndarray) -> float:
    """How far the multiples lie from whole numbers. It is infinite if they are not like counts."""
    multiples = counts[(counts > 1 + _SAME) & (counts <= _LARGEST_JUDGED + _NEAR)]
    whole = np.maximum(np.rint(multiples), 2)
    # Twos are not rare in counts. Whole numbers that are wrongly taken for logs give 1, 3, 7.
    if len(multiples) < _FEWEST_JUDGED or 2 * np.sum(whole == 2) < np.sum(whole == 3):
        return np.inf
    distance = np.abs(multiples - whole)
    return float(distance.mean()) if np.mean(distance < _NEAR) >= _LEAST_NEAR else np.inf


def find_recovery(smallest: np.ndarray, cells: np.ndarray, values: np.ndarray) -> Recovery | None:
    """From some entries above zero, and the cell of each. None if they show no counts."""
    recoveries = [Recovery(name, undo, smallest) for name, undo in _UNDOING.items()]
    if np.mean(values % 1 == 0) > 0.5:  # estimated counts, whose halves are not single counts
        recoveries = recoveries[1:]
    with np.errstate(over="ignore", invalid="ignore"):
        misfits = [_misfit(recovery.counts(cells, values)) for recovery in recoveries]
    return recoveries[int(np.argmin(misfits))] if np.isfinite(min(misfits)) else None

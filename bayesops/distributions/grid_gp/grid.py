"""The grid, and where given points lie on it."""

import math
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from pytensor.graph import Constant, Variable
from pytensor.tensor import TensorLike

type Shape = tuple[int, ...]

_ROUNDING = 0.01  # of a cell; months that are written as years to three decimals are within it


@dataclass(frozen=True)
class Grid:
    shape: Shape
    spacing: tuple[float, ...]
    is_periodic: bool

    def cycle(self, axis: int, period: float | None) -> int | None:
        """The fewest cells that hold a whole number of periods, unless too many would."""
        if not period:
            return None
        cells = abs(period) / self.spacing[axis]
        ratio = Fraction(cells).limit_denominator(100)
        return ratio.numerator if math.isclose(ratio, cells, rel_tol=1e-13) else None

    def cells_at(self, X: TensorLike) -> tuple[np.ndarray, ...]:
        """Each point's index along each axis, counted from the least coordinate."""
        if isinstance(X, Variable) and not isinstance(X, Constant):
            raise TypeError(
                "X must be an array, since the grid cannot follow it. For points that change, "
                "leave out X, and index the field with a pm.Data of their cells."
            )
        points = np.asarray(X.data if isinstance(X, Constant) else X, float)
        if points.ndim == len(self.shape) == 1:
            points = points[:, None]
        if points.shape[1:] != (len(self.shape),) or not (
            points.size and np.isfinite(points).all()
        ):
            raise ValueError(
                f"X must hold finite coordinates, with a row for each point and a column for each "
                f"of the grid's {len(self.shape)} axes, but has shape {points.shape}."
            )
        steps = (points - points.min(axis=0)) / self.spacing
        cells = np.rint(steps).astype("int64")
        if (is_between := (abs(steps - cells) > _ROUNDING).any(axis=1)).any():
            raise ValueError(
                f"Row {is_between.argmax()} of X lies between the cells of a grid with spacing "
                f"{self.spacing}. Pass GridGP the points' own spacing, or round X to a fine grid. "
                "For scattered points, use pm.gp.HSGP."
            )
        if self.is_periodic:
            cells %= self.shape
        if (cells >= self.shape).any():
            raise ValueError(
                f"X spans {tuple((cells.max(axis=0) + 1).tolist())} cells, but the grid has shape "
                f"{self.shape}. Pass GridGP a larger shape, or check its spacing."
            )
        return tuple(cells.T)

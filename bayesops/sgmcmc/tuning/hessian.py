"""Products with the Hessian, from differences of the one compiled gradient."""

from collections.abc import Callable

import numpy as np

from bayesops.sgmcmc.kernels.factor import Factor
from bayesops.sgmcmc.preconditioners import colour, force
from bayesops.sgmcmc.target import Target


class Hessian:
    """Of the negative log density at a point, on weighted rows. `sd` is the scale there."""

    def __init__(
        self,
        target: Target,
        point: np.ndarray,
        sd: np.ndarray,
        rows: np.ndarray,
        weights: np.ndarray,
        report: Callable[[], None] = lambda: None,
    ) -> None:
        self._target, self._point, self.sd = target, point, sd
        self._rows, self._weights, self._report = rows, weights, report
        self._nudge = 1e-4 if set(target.dtypes.values()) == {"float64"} else 0.1
        (self.gradient,) = self._gradients(point[np.newaxis])

    def _gradients(self, points: np.ndarray) -> np.ndarray:
        self._report()
        return self._target.evaluate_many(points, self._rows, self._weights)[1]

    def times(self, vectors: np.ndarray, factor: Factor, nudge: float | None = None) -> np.ndarray:
        """Multiply each row by W' H W. A long `nudge` averages over kinks, such as a ReLU's."""
        nudge = nudge or self._nudge
        moved = self._point + nudge * colour(factor, vectors)
        return force(factor, self.gradient - self._gradients(moved)) / nudge


def inverse_root(matrix: np.ndarray) -> tuple[np.ndarray, bool]:
    """A factor of the inverse, with the curvature made positive; and whether it already was."""
    values, vectors = np.linalg.eigh((matrix + matrix.T) / 2)
    floor = 1e-12 * np.abs(values).max()
    return vectors / np.sqrt(np.maximum(np.abs(values), floor)), bool(values[0] > floor)

"""L-BFGS with a preconditioner that may change, and a line search that survives NaNs.

SciPy's offers neither, and a log density far from its centre needs both.
"""

from collections import deque
from collections.abc import Callable

import numpy as np

Objective = Callable[[np.ndarray], tuple[float, np.ndarray]]

_MEMORY = 20
_NEGLIGIBLE_GAIN = 1e-3  # in units of log density


def maximise(
    objective: Objective,
    start: np.ndarray,
    precondition: Callable[[np.ndarray, np.ndarray], np.ndarray],
    iterations: int,
    longest_move: np.ndarray | float = np.inf,
) -> np.ndarray:
    """`precondition(point, vector)` multiplies by a guess at the inverse curvature."""
    point = start
    value, gradient = objective(point)
    history: deque[tuple[np.ndarray, np.ndarray]] = deque(maxlen=_MEMORY)
    for _ in range(iterations):
        direction = gradient.copy()
        shares = []
        for move, change in reversed(history):
            shares.append(move @ direction / (move @ change))
            direction -= shares[-1] * change
        direction = precondition(point, direction)
        if history:
            move, change = history[-1]
            direction *= move @ change / (change @ precondition(point, change))
        for (move, change), share in zip(history, reversed(shares), strict=True):
            direction += (share - change @ direction / (move @ change)) * move
        if max(gradient @ direction, gradient @ precondition(point, gradient)) < _NEGLIGIBLE_GAIN:
            break

        move = direction / max(1.0, np.max(np.abs(direction) / longest_move))
        for _ in range(25):
            new_value, new_gradient = objective(point + move)
            if (
                np.isfinite(new_gradient).all()
                and np.inf > new_value > value + gradient @ move / 1e4
            ):
                break
            move = move / 3
        else:
            if not history:
                break
            history.clear()
            continue
        change = gradient - new_gradient
        if move @ change > 1e-10 * (gradient @ move):
            history.append((move, change))
        else:
            history.clear()  # it no longer describes the curvature here
        point, value, gradient = point + move, new_value, new_gradient
    return point

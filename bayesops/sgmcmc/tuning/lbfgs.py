"""L-BFGS with a preconditioner that may change, and a line search that survives NaNs.

SciPy's offers neither, and a log density far from its centre needs both.
"""

from collections import deque
from collections.abc import Callable
from functools import partial

import numpy as np

type Objective = Callable[[np.ndarray], tuple[float, np.ndarray]]
type History = deque[tuple[np.ndarray, np.ndarray]]  # each move, and the fall in the gradient

_MEMORY = 20  # moves; the top of the 3 to 20 that Nocedal and Wright advise, as gradients are dear
_NEGLIGIBLE_GAIN = 1e-3  # in units of log density


def maximise(
    objective: Objective,
    start: np.ndarray,
    precondition: Callable[[np.ndarray, np.ndarray], np.ndarray],
    iterations: int,
    keep_going: Callable[[], bool],
    longest_move: np.ndarray | float = np.inf,
) -> tuple[np.ndarray, float]:
    """The best point and its value.

    `precondition(point, vector)` multiplies by a guess at the inverse curvature.
    """
    point = start
    value, gradient = objective(point)
    history: History = deque(maxlen=_MEMORY)
    for _ in range(iterations):
        direction = _two_loop_recursion(gradient, history, partial(precondition, point))
        gain = max(gradient @ direction, gradient @ precondition(point, gradient))
        if gain < _NEGLIGIBLE_GAIN or not keep_going():
            break

        move = direction / max(1.0, np.max(np.abs(direction) / longest_move))
        for _ in range(25):  # backtrack until Armijo's condition holds
            new_value, new_gradient = objective(point + move)
            is_better = np.inf > new_value > value + gradient @ move / 1e4
            if is_better and np.isfinite(new_gradient).all():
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
    return point, value


def _two_loop_recursion(
    gradient: np.ndarray, history: History, precondition: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    direction, shares = gradient.copy(), []
    for move, change in reversed(history):
        shares.append(move @ direction / (move @ change))
        direction -= shares[-1] * change
    direction = precondition(direction)
    if history:
        move, change = history[-1]
        direction *= move @ change / (change @ precondition(change))
    for (move, change), share in zip(history, reversed(shares), strict=True):
        direction += (share - change @ direction / (move @ change)) * move
    return direction

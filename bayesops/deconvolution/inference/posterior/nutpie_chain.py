"""One segment of a NUTS chain by nutpie, on a density that is already whitened.

nutpie would estimate a mass matrix afresh in each run, from one gradient at first, and spend
thousands of steps on that. Here its hook for normalising flows is given the identity instead, so
a chain can start at a known step size, stop, and go on later in another process.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import nutpie
import pyarrow

from bayesops._toolkit import model_with_flow

type LogDensity = Callable[[np.ndarray], tuple[float, np.ndarray]]

STATS = ("diverging", "energy", "logp", "depth", "n_steps", "step_size", "maxdepth_reached")


class Segment(NamedTuple):
    draws: np.ndarray  # (draws, n)
    gradients: np.ndarray  # likewise
    acceptance: float
    stats: dict[str, np.ndarray]


class _Identity:
    """nutpie's interface to a flow. Each method returns the position and gradient unchanged."""

    transformation_id = 0

    def __init__(self, log_density: LogDensity) -> None:
        self._log_density = log_density

    def update(self, *draws: object) -> None:
        pass

    def inv_transform(self, position: np.ndarray, gradient: np.ndarray) -> tuple[object, ...]:
        return 0.0, position, gradient

    def init_from_transformed_position(self, position: np.ndarray) -> tuple[object, ...]:
        logp, gradient = self._log_density(position)
        return logp, 0.0, position, gradient, gradient

    def init_from_untransformed_position(self, position: np.ndarray) -> tuple[object, ...]:
        logp, gradient = self._log_density(position)
        return logp, 0.0, gradient, position, gradient


def run_segment(
    log_density: LogDensity, start: np.ndarray, seed: int, draws: int, step_size: float, depth: int
) -> Segment:
    errors: list[BaseException] = []

    def guarded(position: np.ndarray) -> tuple[float, np.ndarray]:
        """nutpie can panic at an error, so the segment ends on a standard normal instead."""
        try:
            if not errors:
                return log_density(position)
        except BaseException as error:
            errors.append(error)
        return -float(position @ position) / 2, -position

    try:
        trace = nutpie.sample(
            model_with_flow(guarded, start, _Identity(guarded)),
            draws=draws,
            tune=0,
            chains=1,
            cores=1,
            seed=seed,
            adaptation="flow",
            exact_normal_trajectory=True,
            step_size_adapt_method=repr(float(step_size)),  # a number stops its adaptation
            maxdepth=depth,
            store_gradient=True,
            progress_bar=False,
            return_raw_trace=True,
        )
    finally:
        if errors:
            raise errors[0]
    (positions,), (stats,) = trace.get_arrow_trace()

    def vectors(column: object) -> np.ndarray:
        return pyarrow.array(column).flatten().to_numpy().reshape(draws, len(start))

    return Segment(
        vectors(positions.column("position")),
        vectors(stats.column("gradient")),
        float(stats.column("mean_tree_accept").to_numpy().mean()),
        {name: np.array(stats.column(name).to_numpy()) for name in STATS},
    )

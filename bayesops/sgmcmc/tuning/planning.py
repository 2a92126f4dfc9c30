"""Turn curvature and gradient noise into a batch size, a friction and a step.

Curvature limits the step for stability. Noise heats the chain, and more friction, a shorter step or
a larger batch each undo that. The formulas are those of the integrator on a Gaussian.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from bayesops.sgmcmc import estimators
from bayesops.sgmcmc.kernels.factor import Factor
from bayesops.sgmcmc.kernels.gradients import Estimator
from bayesops.sgmcmc.target import Target
from bayesops.sgmcmc.tuning.calibration import Noise

_SHIFT_OF_SCALE = 0.1  # in its posterior sds
_WORK_PER_PARAMETER = 25  # in each step, mostly for its random number
_WORTH_A_CHANGE = 0.85  # the most that a later choice may cost, as a fraction of an earlier one


class Dynamics(NamedTuple):
    """One way to step."""

    estimator: Estimator
    friction: float
    step: float


def stable_step(curvature: np.ndarray, gaussian: bool, momentum: bool) -> float:
    """The longest step that follows the density's shape, given curvatures across it.

    A step of 2 / sqrt(curvature) is unstable. Half of that is unbiased for a Gaussian; other
    densities need less, and so does momentum, whose bias is of lower order.
    """
    typical, high = np.quantile(curvature, [0.5, 0.98])
    margin = 1.0 if gaussian else 0.5 if momentum else 0.7
    return float(min(margin / math.sqrt(typical), 1.2 / math.sqrt(high)))


def added_variance(step: float, friction: float, noise: float) -> float:
    """The fraction by which gradient noise of this variance inflates the posterior's."""
    return step**2 * noise / (4 * math.tanh(friction * step / 2))


def noise_limited_step(step: float, friction: float, noise: float, allowance: float) -> float:
    """Shorten a step until noise of this variance adds at most `allowance` to the posterior's."""
    while added_variance(step, friction, noise) > allowance:
        step *= 0.97
    return step


def absorbing_friction(step: float, noise: float, allowance: float) -> float:
    """The friction at which noise adds `allowance`, up to where little momentum is left."""
    return 2 * math.atanh(min(step**2 * noise / (4 * allowance), 0.9)) / step


def shared_scale_allowance(size: int, nonlinearity: float) -> float:
    """What noise may add on average, if a scale is shared by `size` parameters.

    An excess variance e in each pushes on the scale's logarithm with force e * size, and so moves
    it by e * size * sd of its own sds. Their chance spread makes that force's `nonlinearity`
    sqrt(2 size) * sd, which is large in a funnel and small after standardising.
    """
    return _SHIFT_OF_SCALE / (math.sqrt(size / 2) * max(nonlinearity, 1e-9))


def sd_inflation(step: float, friction: float, noise: Noise, thermostat: bool) -> float:
    """The fraction by which gradient noise widens the posterior, where it does so most."""
    ratio = 1 + added_variance(step, friction, noise.largest)
    if thermostat:  # it removes the average heat, and no more
        ratio /= 1 + added_variance(step, friction, noise.mean)
    return math.sqrt(ratio) - 1


def relaxation_steps(dynamics: Dynamics, variance: float) -> float:
    """The steps that a direction of this variance takes to forget where it was."""
    _, friction, step = dynamics
    overdamped = 2.4 * variance / step**2
    if friction == math.inf:
        return overdamped
    return 1.5 * max(friction * variance, 1 / friction) / step


def frictions(lowest: float, step: float) -> list[float]:
    """From `lowest` up to where a step forgets most of its momentum."""
    doublings = max(0.0, math.log2(1 / (step * lowest)))
    return [lowest * 2 ** (k / 2) for k in range(1 + math.ceil(2 * doublings))]


def batches(
    target: Target, estimator: Estimator, noise: Noise, may_grow: bool
) -> Iterator[tuple[Estimator, Noise]]:
    """The estimator and its noise; then, if allowed, those of ever larger batches."""
    yield estimator, noise
    while may_grow and not estimator.rows.reads_all:
        estimator = estimators.resized(target, estimator, 2 * estimator.rows.batch_size)
        noise = noise.times(0.0 if estimator.rows.reads_all else 0.5)
        yield estimator, noise


def step_work(target: Target, estimator: Estimator, factor: Factor) -> float:
    preconditioning = factor.basis.size + 4 * factor.shears.size
    return (
        estimators.work_of(target, estimator) + _WORK_PER_PARAMETER * target.size + preconditioning
    )


def cheapest(choices: Sequence[Dynamics], costs: Sequence[float]) -> Dynamics:
    """The first choice that costs hardly more than the best."""
    enough = min(costs) / _WORTH_A_CHANGE
    return next(choice for choice, cost in zip(choices, costs, strict=True) if cost <= enough)

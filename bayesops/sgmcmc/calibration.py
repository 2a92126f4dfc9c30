"""Measure what limits the step: curvature and gradient noise, in preconditioned coordinates."""

import math
from typing import NamedTuple

import numpy as np

from bayesops.sgmcmc import estimators
from bayesops.sgmcmc.kernels.factor import Factor
from bayesops.sgmcmc.kernels.gradients import Estimator
from bayesops.sgmcmc.preconditioners import colour, force
from bayesops.sgmcmc.target import Target

_POWER_ITERATIONS = 8
_SHIFT_OF_SCALE = 0.15  # in posterior sds, were the scale fixed by those parameters alone


class Noise(NamedTuple):
    """The variance of the gradient estimate: along its worst direction, and on average."""

    largest: float
    mean: float


def largest_variance(vectors: np.ndarray) -> float:
    """The largest eigenvalue of the covariance of centred rows."""
    count, size = vectors.shape
    if count >= 4 * size:
        return float(np.linalg.eigvalsh(vectors.T @ vectors / count)[-1])
    # With few rows that is far too high: find the direction in one half, measure in the other.
    largest = float((vectors**2).mean(0).max())
    first, second = vectors[: count // 2], vectors[count // 2 :]
    for finding, measuring in ((first, second), (second, first)):
        if finding.any():
            direction = np.linalg.eigh(finding @ finding.T)[1][:, -1] @ finding
            along = measuring @ direction / np.linalg.norm(direction)
            largest = max(largest, float(np.mean(along**2)))
    return largest


def gradient_noise(
    target: Target,
    estimator: Estimator,
    factor: Factor,
    points: np.ndarray,
    rng: np.random.Generator,
) -> Noise:
    if not target.n_rows:
        return Noise(0.0, 0.0)
    count = max(400, 4 * target.size) if target.size <= 500 else 400
    points = points[np.arange(count) % len(points)]
    return summarise(force(factor, gradient_errors(target, estimator, points, rng)))


def gradient_errors(
    target: Target, estimator: Estimator, points: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """A vector at each point with the covariance of the estimate's error."""
    first, second = (estimators.estimates(target, estimator, points, rng) for _ in range(2))
    return (first - second) / math.sqrt(2)


def summarise(errors: np.ndarray) -> Noise:
    errors = errors[np.isfinite((errors**2).sum(1))]
    if len(errors) < 2:
        return Noise(0.0, 0.0)
    return Noise(largest_variance(errors), float((errors**2).mean()))


def curvatures(
    target: Target,
    estimator: Estimator,
    factor: Factor,
    points: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """The largest curvature at each point, by power iteration on differences of gradients."""
    found = []
    for point in points:
        rows, weights = estimators.some_rows(target, estimator, estimators.probe_size(target), rng)
        here = target.evaluate(point, rows, weights)[1]
        direction = rng.standard_normal(target.size)
        curvature = 1.0
        for _ in range(_POWER_ITERATIONS):
            # A tenth of the narrowest sd: small, yet well above float32's rounding.
            nudge = 0.1 / math.sqrt(curvature)
            offset = colour(factor, direction * nudge / np.linalg.norm(direction))
            direction = force(factor, here - target.evaluate(point + offset, rows, weights)[1])
            measured = float(np.linalg.norm(direction)) / nudge
            if not np.isfinite(measured):
                direction, curvature = rng.standard_normal(target.size), curvature * 1e4
            elif measured > 0:
                curvature = max(measured, curvature / 1e4)
            else:
                break
        found.append(curvature)
    return np.array(found)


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


def quiet_step(step: float, friction: float, noise: Noise, allowance: float) -> float:
    """Shorten a step until noise adds at most this fraction to the variance in any direction."""
    while added_variance(step, friction, noise.largest) > allowance:
        step *= 0.97
    return step


def cool_step(step: float, friction: float, noise: Noise, size: int) -> float:
    """Shorten a step until a scale that is shared by `size` parameters is not pushed up.

    Such a scale is known to one part in sqrt(2 size), so it feels even a slight widening of
    all of them.
    """
    on_average = Noise(noise.mean, noise.mean)
    return quiet_step(step, friction, on_average, _SHIFT_OF_SCALE / math.sqrt(size / 2))


def sd_inflation(step: float, friction: float, noise: Noise, thermostat: bool) -> float:
    """The fraction by which gradient noise widens the posterior, where it does so most."""
    ratio = 1 + added_variance(step, friction, noise.largest)
    if thermostat:  # it removes the average heat, and no more
        ratio /= 1 + added_variance(step, friction, noise.mean)
    return math.sqrt(ratio) - 1

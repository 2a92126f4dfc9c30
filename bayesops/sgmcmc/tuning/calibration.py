"""Measure curvature and gradient noise, in preconditioned coordinates, and autocorrelation."""

import math
from typing import NamedTuple

import numpy as np
from scipy import fft

from bayesops.sgmcmc import estimators, schedules
from bayesops.sgmcmc.chains import Chain, Run
from bayesops.sgmcmc.kernels.factor import Factor
from bayesops.sgmcmc.kernels.gradients import Estimator
from bayesops.sgmcmc.preconditioners import force, whiten
from bayesops.sgmcmc.target import Target
from bayesops.sgmcmc.tuning.hessian import Hessian

POWER_ITERATIONS = 8  # a step size needs the largest curvature only roughly
# 128 errors in all give a variance to about an eighth.
_STOPS_ALONG_A_CHAIN, _ERRORS_PER_STOP = 32, 4


class Noise(NamedTuple):
    """The variance of the gradient estimate: along its worst direction, and on average."""

    largest: float
    mean: float

    def times(self, multiple: float) -> "Noise":
        return Noise(self.largest * multiple, self.mean * multiple)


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
    most: int = 2000,
) -> Noise:
    if estimator.rows.reads_all:
        return Noise(0.0, 0.0)
    count = max(400, 4 * target.size) if target.size <= 500 else 400
    points = points[np.arange(min(count, most)) % len(points)]
    return summarise(force(factor, gradient_errors(target, estimator, points, rng)))


def noise_along(chain: Chain, factor: Factor, rng: np.random.Generator) -> Noise:
    """Run a chain on for two passes over the data: its noise depends on its anchor's age."""
    target, rows = chain.target, chain.estimator.rows
    if rows.reads_all:
        return Noise(0.0, 0.0)
    thin, chain.thin = (
        chain.thin,
        math.ceil(2 * target.n_rows / rows.batch_size / _STOPS_ALONG_A_CHAIN),
    )
    run, errors = Run(chain, schedules.constant(_STOPS_ALONG_A_CHAIN), tuning=True), []
    while run.done < run.total:
        run.advance(1)
        here = np.tile(chain.state.position, (_ERRORS_PER_STOP, 1))
        errors.append(gradient_errors(target, chain.estimator, here, rng))
    chain.thin = thin
    return summarise(force(factor, np.concatenate(errors)))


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


def hessian_at(
    target: Target,
    estimator: Estimator,
    point: np.ndarray,
    sd: np.ndarray,
    rng: np.random.Generator,
) -> Hessian:
    """On a fresh, large batch."""
    rows = estimators.some_rows(target, estimators.probe_size(target), rng, estimator.rows)
    return Hessian(target, point, sd, *rows)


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
        hessian = hessian_at(target, estimator, point, factor.scale, rng)
        direction = rng.standard_normal(target.size)
        curvature = 1.0
        for _ in range(POWER_ITERATIONS):
            # A tenth of the narrowest sd: small, yet well above float32's rounding.
            nudge = 0.1 / math.sqrt(curvature)
            (direction,) = hessian.times(direction[None] / np.linalg.norm(direction), factor, nudge)
            measured = float(np.linalg.norm(direction))
            if not np.isfinite(measured):
                direction, curvature = rng.standard_normal(target.size), curvature * 1e4
            elif measured > 0:
                curvature = max(measured, curvature / 1e4)
            else:
                break
        found.append(curvature)
    return np.array(found)


def nonlinearity(factor: Factor, offsets: np.ndarray, gradients: np.ndarray) -> np.ndarray:
    """For each coordinate, the sd of its force about a straight line, over that along the line."""
    white, forces = whiten(factor, offsets), force(factor, gradients)
    correlation = (white * forces).mean(0) / (white.std(0) * forces.std(0))
    # A weaker correlation cannot be told from none.
    return np.sqrt(1 / np.clip(np.nan_to_num(correlation**2), 1 / len(offsets), 1) - 1)


def autocorrelation_times(draws: np.ndarray) -> np.ndarray:
    """Of up to 4,000 variables, from (chain, draw, variable).

    Unlike ArviZ's ESS it ignores gaps between chains, which no thinning closes.
    """
    length = draws.shape[1]
    draws = draws[..., :: max(1, draws.shape[2] // 2000)]
    spectrum = np.abs(fft.rfft(draws - draws.mean(1, keepdims=True), 2 * length, axis=1)) ** 2
    covariance = fft.irfft(spectrum.mean(0), axis=0)[:length]
    with np.errstate(all="ignore"):
        correlation = np.nan_to_num(covariance / covariance[0])
    # Sum until it sinks into the noise.
    above = np.logical_and.accumulate(correlation > 2 / math.sqrt(draws.shape[0] * length))
    return 2 * (correlation * above).sum(0) - 1

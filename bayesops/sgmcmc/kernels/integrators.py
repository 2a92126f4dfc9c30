"""One integrator for every stochastic-gradient method: BAOAB Langevin dynamics.

It works in preconditioned coordinates. The splitting is Leimkuhler and Matthews's (2013).

A step of length e is half a kick, half a drift, a refresh of the momentum, half a drift and
half a kick. Finite friction gives SGHMC, and friction steered by a thermostat gives SGNHT.
Infinite friction gives SGLD with step size h = e^2 / 2 and Leimkuhler-Matthews noise:

    position += h W W' gradient + sqrt(2 h) W (noise + next noise) / 2

With exact gradients, a Gaussian is sampled without bias at any stable step.
"""

import math
from typing import NamedTuple

import numpy as np

from bayesops._cpu.jit import kernel, subroutine
from bayesops.sgmcmc.kernels.factor import (
    Factor,
    colour,
    multiply,
    shear_transposed,
    smooth,
    stretch,
)
from bayesops.sgmcmc.kernels.gradients import Density, Estimator, estimate

FINE, STOPPED, NOT_FINITE = range(3)
LOGP, DIVERGING, FRICTION, STEP, STEPS_TAKEN = STATISTICS = range(5)  # their columns
THERMOSTAT, SQUARES_SEEN, ROWS_SINCE_ANCHOR = range(3)  # entries of State.scalars

_RUNAWAY_KICK = 1e12
_THERMOSTAT_RATE = 0.05
RMS_FLOOR = 1e-5


class Dynamics(NamedTuple):
    friction: float
    thermostat: bool
    adapt_diagonal: bool
    clip: bool  # shorten divergent kicks as well as reporting them


class State(NamedTuple):
    position: np.ndarray
    momentum: np.ndarray
    estimate: np.ndarray  # the log density, then its gradient
    force: np.ndarray  # W' gradient
    mean_square: np.ndarray  # pSGLD's running average
    scalars: np.ndarray


@subroutine
def _adapt_diagonal(factor: Factor, state: State) -> None:
    """RMSprop, with a memory that grows so that the diagonal settles before it is frozen."""
    state.scalars[SQUARES_SEEN] += 1
    rate = 1 / max(100.0, state.scalars[SQUARES_SEEN] / 10)
    for k in range(state.force.size):
        state.mean_square[k] += rate * (state.force[k] ** 2 - state.mean_square[k])
        factor.adaptive[k] = 1 / math.sqrt(RMS_FLOOR + math.sqrt(state.mean_square[k]))


@subroutine(fastmath={"reassoc"})
def squared_norm(vector: np.ndarray) -> float:
    total = 0.0
    for k in range(vector.size):
        total += vector[k] * vector[k]
    return total


@subroutine
def update_force(factor: Factor, state: State, adapt_diagonal: bool) -> float:
    """Precondition the latest gradient, and return its length."""
    force = state.force
    for k in range(force.size):
        force[k] = state.estimate[k + 1] * factor.scale[k]
    shear_transposed(factor, force)
    stretch(factor, force)
    if adapt_diagonal:
        _adapt_diagonal(factor, state)
    multiply(force, factor.adaptive)
    smooth(factor, force)
    return math.sqrt(squared_norm(force))


@subroutine
def _move(
    factor: Factor,
    dynamics: Dynamics,
    state: State,
    step: float,
    temperature: float,
    rng: np.random.Generator,
    shift: np.ndarray,
) -> None:
    """Drift, refresh the momentum, and drift again."""
    momentum = state.momentum
    friction = state.scalars[THERMOSTAT] if dynamics.thermostat else dynamics.friction
    variance = -math.expm1(-2 * friction * step)
    if dynamics.thermostat:
        # The injected noise stays as it is, so that more friction takes heat out.
        variance = dynamics.friction * (variance / friction if friction else 2 * step)
    kept, spread = math.exp(-friction * step), math.sqrt(variance * temperature)
    energy = 0.0
    for k in range(momentum.size):
        before = momentum[k]
        after = kept * before + spread * rng.standard_normal()
        momentum[k] = after
        shift[k] = step * (before + after) / 2
        energy += before * before + after * after
    if dynamics.thermostat:
        excess = min(energy / (2 * momentum.size * temperature) - 1, 10.0)
        state.scalars[THERMOSTAT] += step * _THERMOSTAT_RATE * dynamics.friction**2 * excess
    colour(factor, shift)
    for k in range(shift.size):
        state.position[k] += shift[k]


@subroutine
def _update_estimate(
    density: Density, estimator: Estimator, state: State, rng: np.random.Generator
) -> None:
    """Estimate the gradient. When a moving anchor is due, compute it exactly and anchor there."""
    control, scalars = estimator.control, state.scalars
    is_due = control.moves and scalars[ROWS_SINCE_ANCHOR] >= density.table.shape[0]
    estimate(density, estimator, is_due, state.position, rng, state.estimate)
    scalars[ROWS_SINCE_ANCHOR] += estimator.rows.batch_size
    if is_due and math.isfinite(squared_norm(state.estimate)):
        scalars[ROWS_SINCE_ANCHOR] = 0
        for k in range(state.position.size):
            control.anchor[k] = state.position[k]
        for k in range(state.estimate.size):
            control.exact[k] = state.estimate[k]


@kernel
def advance(
    density: Density,
    estimator: Estimator,
    factor: Factor,
    dynamics: Dynamics,
    state: State,
    steps: np.ndarray,
    temperatures: np.ndarray,
    thin: int,
    stale: bool,
    rng: np.random.Generator,
    stop: np.ndarray,
    draws: np.ndarray,
    stats: np.ndarray,
) -> tuple[int, int]:
    """Fill `draws`, taking `thin` steps for each. Return how many were filled, and why no more.

    `stale` says that the state's gradient is out of date. Another thread may set `stop[0]`.
    """
    momentum, force = state.momentum, state.force
    shift = np.empty(force.size)
    if stale:
        _update_estimate(density, estimator, state, rng)
        update_force(factor, state, dynamics.adapt_diagonal)
    length = math.sqrt(squared_norm(force))

    for iteration in range(steps.size):
        step, temperature = steps[iteration], temperatures[iteration]
        # A stable chain's kick is no longer than about twice a fresh momentum.
        limit = 3 * (math.sqrt(force.size) + 3) * math.sqrt(temperature)
        diverging = False
        for _ in range(thin):
            if stop[0]:
                return iteration, STOPPED
            for half in range(2):
                kick = step * length
                if not (kick < _RUNAWAY_KICK or (dynamics.clip and math.isfinite(kick))):
                    return iteration, NOT_FINITE
                diverging |= kick > limit
                push = step / 2 * (limit / kick if dynamics.clip and kick > limit else 1.0)
                for k in range(force.size):
                    momentum[k] += push * force[k]
                if half == 0:
                    _move(factor, dynamics, state, step, temperature, rng, shift)
                    _update_estimate(density, estimator, state, rng)
                    if not math.isfinite(state.estimate[0] + squared_norm(state.position)):
                        return iteration, NOT_FINITE
                    length = update_force(factor, state, dynamics.adapt_diagonal)
        for k in range(force.size):
            draws[iteration, k] = state.position[k]
        stats[iteration, LOGP] = state.estimate[0]
        stats[iteration, DIVERGING] = diverging
        stats[iteration, FRICTION] = state.scalars[THERMOSTAT]
        stats[iteration, STEP], stats[iteration, STEPS_TAKEN] = step, thin
    return steps.size, FINE

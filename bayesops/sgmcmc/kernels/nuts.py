"""The No-U-Turn sampler, on the same compiled density and preconditioner as the other methods.

It is Hoffman and Gelman's (2014), with their dual averaging of the step, and with Betancourt's
(2017) multinomial choice of a draw and criterion for a turn. As in Stan, each join of two halves
is also tested across its seam. A stack takes the place of recursion.
"""

import math

import numpy as np

from bayesops._cpu.jit import kernel, subroutine
from bayesops.sgmcmc.kernels.factor import Factor, colour
from bayesops.sgmcmc.kernels.gradients import Density, Estimator, estimate
from bayesops.sgmcmc.kernels.integrators import (
    DIVERGING,
    FINE,
    LOGP,
    NOT_FINITE,
    STEP,
    STEPS_TAKEN,
    STOPPED,
    State,
    squared_norm,
    update_force,
)

UPDATES, MEAN_SHORTFALL, LOG_STEP, SETTLED_LOG_STEP = range(4)  # entries of `adaptation`
_FIRST, _LAST, _SUM = range(3)  # the momenta that describe a stretch of the trajectory

# These are Stan's.
_DEEPEST_TREE, _DIVERGENT_ENERGY = 10, 1000.0
_SHRINKAGE, _DELAY, _FORGETTING = 0.05, 10, 0.75


@subroutine
def _copy(source: np.ndarray, destination: np.ndarray) -> None:
    for k in range(source.size):
        destination[k] = source[k]


@subroutine
def _save(state: State, point: np.ndarray) -> None:
    _copy(state.position, point[0])
    _copy(state.momentum, point[1])
    _copy(state.force, point[2])


@subroutine
def _restore(point: np.ndarray, state: State) -> None:
    _copy(point[0], state.position)
    _copy(point[1], state.momentum)
    _copy(point[2], state.force)


@subroutine(fastmath={"reassoc"})
def _join(earlier: np.ndarray, later: np.ndarray) -> bool:
    """Extend `later` back over `earlier`. Return whether the result has turned."""
    whole_from = whole_to = early_from = early_to = late_from = late_to = 0.0
    for k in range(later.shape[1]):
        whole = earlier[_SUM, k] + later[_SUM, k]
        early, late = earlier[_SUM, k] + later[_FIRST, k], earlier[_LAST, k] + later[_SUM, k]
        whole_from += whole * earlier[_FIRST, k]
        whole_to += whole * later[_LAST, k]
        early_from += early * earlier[_FIRST, k]
        early_to += early * later[_FIRST, k]
        late_from += late * earlier[_LAST, k]
        late_to += late * later[_LAST, k]
        later[_FIRST, k], later[_SUM, k] = earlier[_FIRST, k], whole
    return min(whole_from, whole_to, early_from, early_to, late_from, late_to) <= 0


@subroutine
def _leapfrog(
    density: Density,
    estimator: Estimator,
    factor: Factor,
    state: State,
    step: float,
    rng: np.random.Generator,
    shift: np.ndarray,
) -> float:
    """Take one step, and return the energy."""
    momentum, force = state.momentum, state.force
    for k in range(shift.size):
        momentum[k] += step / 2 * force[k]
        shift[k] = step * momentum[k]
    colour(factor, shift)
    for k in range(shift.size):
        state.position[k] += shift[k]
    estimate(density, estimator, estimator.rows.reads_all, state.position, rng, state.estimate)
    if state.estimate[0] == -math.inf:
        return math.inf
    update_force(factor, state, False)
    for k in range(shift.size):
        momentum[k] += step / 2 * force[k]
    return squared_norm(momentum) / 2 - state.estimate[0]


@subroutine
def _transition(
    density: Density,
    estimator: Estimator,
    factor: Factor,
    state: State,
    step: float,
    rng: np.random.Generator,
    stop: np.ndarray,
    scratch: np.ndarray,
    stats: np.ndarray,
) -> float:
    """Move the state to the next draw. Return the mean chance of acceptance along the way."""
    ends, draw, candidate, stretch = scratch[:2], scratch[2], scratch[3], scratch[4]
    shift, waiting = scratch[5, 0], scratch[6:]  # waiting[level] is 2^level points long
    for k in range(shift.size):
        state.momentum[k] = rng.standard_normal()
    _save(state, ends[0])
    _save(state, ends[1])
    _save(state, draw)
    for part in range(3):
        _copy(state.momentum, waiting[0, part])
    logp = candidate_logp = state.estimate[0]
    initial_energy = squared_norm(state.momentum) / 2 - logp
    log_weight, acceptance, steps, is_over = 0.0, 0.0, 0, False
    stats[DIVERGING] = False

    for depth in range(_DEEPEST_TREE):
        side = int(rng.random() < 0.5)
        _restore(ends[side], state)
        _copy(ends[1 - side, 1], waiting[depth, _FIRST])
        _copy(ends[side, 1], waiting[depth, _LAST])
        new_log_weight = -math.inf
        for count in range(1, 2**depth + 1):
            signed = step if side else -step
            energy = _leapfrog(density, estimator, factor, state, signed, rng, shift)
            error, steps = energy - initial_energy, steps + 1
            if not error < _DIVERGENT_ENERGY:
                # Leaving the support ends a trajectory, but is no fault of the step's.
                stats[DIVERGING], is_over = state.estimate[0] != -math.inf, True
                break
            acceptance += math.exp(-max(error, 0.0))
            new_log_weight = np.logaddexp(new_log_weight, -error)
            if rng.random() < math.exp(-error - new_log_weight):
                _save(state, candidate)
                candidate_logp = state.estimate[0]
            for part in range(3):
                _copy(state.momentum, stretch[part])
            level = 0
            while count % 2 ** (level + 1) == 0 and not is_over:
                is_over, level = _join(waiting[level], stretch), level + 1
            if is_over or stop[0]:
                is_over = True
                break
            if level < depth:
                _copy(stretch.ravel(), waiting[level].ravel())
        if is_over:
            break
        _save(state, ends[side])
        if rng.random() < math.exp(min(new_log_weight - log_weight, 0.0)):
            _copy(candidate.ravel(), draw.ravel())
            logp = candidate_logp
        log_weight = np.logaddexp(log_weight, new_log_weight)
        if _join(waiting[depth], stretch):
            break
        _copy(stretch[_SUM], waiting[depth + 1, _SUM])

    _restore(draw, state)
    state.estimate[0] = stats[LOGP] = logp
    stats[STEP], stats[STEPS_TAKEN] = step, steps
    return acceptance / steps


@subroutine
def _adapt(adaptation: np.ndarray, first_step: float, shortfall: float) -> None:
    adaptation[UPDATES] += 1
    count = adaptation[UPDATES]
    adaptation[MEAN_SHORTFALL] += (shortfall - adaptation[MEAN_SHORTFALL]) / (count + _DELAY)
    log_step = math.log(first_step) - math.sqrt(count) / _SHRINKAGE * adaptation[MEAN_SHORTFALL]
    adaptation[LOG_STEP] = log_step
    adaptation[SETTLED_LOG_STEP] += (log_step - adaptation[SETTLED_LOG_STEP]) / count**_FORGETTING


@kernel
def advance(
    density: Density,
    estimator: Estimator,
    factor: Factor,
    state: State,
    adaptation: np.ndarray,
    first_step: float,
    acceptance: float,
    tuning: bool,
    stale: bool,
    rng: np.random.Generator,
    stop: np.ndarray,
    draws: np.ndarray,
    stats: np.ndarray,
) -> tuple[int, int]:
    """As `integrators.advance`. While `tuning`, the step moves towards that `acceptance`."""
    scratch = np.empty((7 + _DEEPEST_TREE, 3, state.position.size))
    if stale:
        estimate(density, estimator, estimator.rows.reads_all, state.position, rng, state.estimate)
        if not math.isfinite(state.estimate[0] + update_force(factor, state, False)):
            return 0, NOT_FINITE
    for n in range(len(draws)):
        step = math.exp(adaptation[LOG_STEP if tuning else SETTLED_LOG_STEP])
        found = _transition(density, estimator, factor, state, step, rng, stop, scratch, stats[n])
        if stop[0]:
            return n, STOPPED
        if tuning:
            _adapt(adaptation, first_step, acceptance - found)
        _copy(state.position, draws[n])
    return len(draws), FINE

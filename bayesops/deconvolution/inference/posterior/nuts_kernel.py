"""One segment of a NUTS chain as machine code, on a density that is already whitened.

It is Hoffman and Gelman's (2014) sampler, with Betancourt's (2017) multinomial choice of a draw.
Each step follows the standard normal exactly, between two kicks from the rest of the density.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from bayesops._toolkit import Kernel, address_for, call_address, kernel, subroutine

STATS = {
    "diverging": bool,
    "energy": float,
    "logp": float,
    "depth": np.uint64,
    "n_steps": np.uint64,
    "step_size": float,
    "maxdepth_reached": bool,
}
_DIVERGING, _ENERGY, _LOGP, _DEPTH, _STEPS, _STEP_SIZE, _AT_GREATEST_DEPTH, _ACCEPTANCE = range(8)
_POSITION, _GRADIENT, _MOMENTUM = range(3)  # the rows of a point
_CANDIDATE, _FIRST_CHECKPOINT = 2, 3  # among the points, after the trajectory's two ends
_DIVERGENT_ENERGY = 1000.0  # as in Stan
_JITTER = 0.1  # of the step size, lest some direction return to its start in every trajectory

_subroutine = subroutine(_nrt=False, fastmath={"reassoc"})


class Segment(NamedTuple):
    draws: ndarray  # (draws, n)
    gradients: ndarray  # likewise
    acceptance: float
    stats: dict[str, ndarray]


@_subroutine
def _copy(source: ndarray, target: ndarray) -> None:
    for row in range(min(len(source), len(target))):
        for i in range(source.shape[1]):
            target[row, i] = source[row, i]


@_subroutine
def _kick(point: ndarray, time: float) -> float:
    """Returns the kinetic energy."""
    squares = 0.0
    for i in range(point.shape[1]):
        point[_MOMENTUM, i] += time * (point[_GRADIENT, i] + point[_POSITION, i])
        squares += point[_MOMENTUM, i] * point[_MOMENTUM, i]
    return squares / 2


@_subroutine
def _rotate(point: ndarray, time: float) -> None:
    cosine, sine = math.cos(time), math.sin(time)
    for i in range(point.shape[1]):
        position, momentum = point[_POSITION, i], point[_MOMENTUM, i]
        point[_POSITION, i] = cosine * position + sine * momentum
        point[_MOMENTUM, i] = cosine * momentum - sine * position


@_subroutine
def _has_turned(first: ndarray, last: ndarray, step: float) -> bool:
    """`last` was reached from `first` by steps of that sign."""
    at_first = at_last = 0.0
    for i in range(first.shape[1]):
        gap = last[_POSITION, i] - first[_POSITION, i]
        at_first += gap * first[_MOMENTUM, i]
        at_last += gap * last[_MOMENTUM, i]
    return step * at_first < 0 or step * at_last < 0


@_subroutine
def _log_sum(left: float, right: float) -> float:
    return max(left, right) + math.log1p(math.exp(-abs(left - right)))


@kernel(_nrt=False)
def _transitions(
    address: int,
    context: object,
    momenta: ndarray,
    uniforms: ndarray,
    stop: ndarray,
    points: ndarray,
    draws: ndarray,
    stats: ndarray,
) -> None:
    """`draws` is (1 + draws, 2, n), and comes with the start. `stats` comes with the step sizes."""
    greatest_depth, candidate = len(points) - _FIRST_CHECKPOINT, points[_CANDIDATE]
    logp = call_address(address, (context, draws[0, _POSITION], draws[0, _GRADIENT]))
    for n in range(len(momenta)):
        draw, stat = draws[n + 1], stats[n]
        _copy(draws[n], draw)
        _copy(draw, points[0])
        for i in range(draw.shape[1]):
            points[0, _MOMENTUM, i] = momenta[n, i]
        _copy(points[0], points[1])
        stat[_ENERGY] = first_energy = _kick(points[0], 0.0) - logp
        log_weight, is_over, steps = 0.0, False, 0
        for depth in range(greatest_depth):
            side = int(uniforms[n, 2 * depth] < 0.5)
            end, step = points[side], stat[_STEP_SIZE] * (2 * side - 1)
            new_log_weight, new_logp, new_energy = -math.inf, logp, first_energy
            for count in range(1 << depth):
                if stop[0]:
                    return
                _kick(end, step / 2)
                _rotate(end, step)
                found = call_address(address, (context, end[_POSITION], end[_GRADIENT]))
                energy = _kick(end, step / 2) - found
                error, steps = energy - first_energy, steps + 1
                if not -math.inf < error < _DIVERGENT_ENERGY:
                    stat[_DIVERGING] = is_over = True
                    break
                stat[_ACCEPTANCE] += math.exp(-max(error, 0.0))
                new_log_weight = _log_sum(new_log_weight, -error)
                if uniforms[n, 2 * greatest_depth + steps] < math.exp(-error - new_log_weight):
                    _copy(end, candidate)
                    new_logp, new_energy = found, energy
                # Checkpoint k is where the current subtree of 2^(k + 1) points began.
                for level in range(depth):
                    checkpoint, last = points[_FIRST_CHECKPOINT + level], (2 << level) - 1
                    if count & last == 0:
                        _copy(end, checkpoint)
                    elif count & last == last and _has_turned(checkpoint, end, step):
                        is_over = True
                if is_over:
                    break
            if is_over:
                break
            stat[_DEPTH] = depth + 1
            if uniforms[n, 2 * depth + 1] < math.exp(new_log_weight - log_weight):
                _copy(candidate, draw)
                logp, stat[_ENERGY] = new_logp, new_energy
            log_weight = _log_sum(log_weight, new_log_weight)
            is_over = _has_turned(points[1 - side], end, step)
            if is_over:
                break
        stat[_LOGP], stat[_STEPS], stat[_AT_GREATEST_DEPTH] = logp, steps, not is_over
        stat[_ACCEPTANCE] /= steps


def run_segment(
    log_density: Kernel,
    context: object,
    start: ndarray,
    rng: np.random.Generator,
    length: int,
    step_size: float,
    depth: int,
    stop: ndarray,
) -> Segment:
    """`log_density(context, position, gradient)` writes the gradient, and returns the value.

    Another thread can end the segment at its next step, by setting `stop[0]`.
    """
    draws, stats = np.zeros((1 + length, 2, len(start))), np.zeros((length, 1 + len(STATS)))
    draws[0, _POSITION] = start
    stats[:, _STEP_SIZE] = step_size * rng.uniform(1 - _JITTER, 1 + _JITTER, length)
    _transitions(
        address_for(log_density, context, *draws[0]),
        context,
        rng.standard_normal((length, len(start))),
        rng.random((length, 2 * depth + 2**depth)),
        stop,
        np.zeros((_FIRST_CHECKPOINT + depth, 3, len(start))),
        draws,
        stats,
    )
    if stop[0]:
        raise InterruptedError
    return Segment(
        draws[1:, _POSITION],
        draws[1:, _GRADIENT],
        float(stats[:, _ACCEPTANCE].mean()),
        {name: stats[:, n].astype(kind) for n, (name, kind) in enumerate(STATS.items())},
    )

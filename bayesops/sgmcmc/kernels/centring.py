"""Map partially centred coordinates to the model's own, and pull gradients back.

The map is a sequence of small updates. In each, a scale is e^d times its size at the centre, where
d = rate * (x[scale] - origin), and `share` is the data's share of the target's precision there.

If the source is the target, then the scale multiplies it in the model. Given the scale, its
variance is then q = 1 / (1 - share + share e^2d) times that at the centre, and its mean q e^d:

    x[target] = q e^d mean + sqrt(q) (x[target] - mean)

Otherwise the scale adds a multiple of the source to the target, and

    x[target] -= share d x[source]

Both can be undone, so sampling in the new coordinates leaves the posterior as it is.
"""

import math
from typing import NamedTuple

import numpy as np

from bayesops._cpu.jit import kernel, subroutine


class Centring(NamedTuple):
    """A sequence of no updates is the identity."""

    entries: np.ndarray  # (target, source, scale) for each update
    rates: np.ndarray
    shares: np.ndarray
    centre: np.ndarray  # the means and origins, by position in x


def identity() -> Centring:
    return Centring(np.empty((0, 3), np.int64), np.empty(0), np.empty(0), np.empty(0))


@subroutine
def push_forward(centring: Centring, x: np.ndarray, multiples: np.ndarray) -> float:
    """Update x in place, and keep each update's e^d or its shear. Return the log-Jacobian."""
    entries, centre = centring.entries, centring.centre
    log_jacobian, jacobian, last_d, growth = 0.0, 1.0, 0.0, 1.0
    for n in range(multiples.size):
        target, source, scale = entries[n, 0], entries[n, 1], entries[n, 2]
        d, share = centring.rates[n] * (x[scale] - centre[scale]), centring.shares[n]
        if source != target:
            multiples[n] = -share * d
            x[target] += multiples[n] * x[source]
            continue
        if d != last_d:  # all groups have the same
            last_d, growth = d, math.exp(d)
        multiples[n] = growth
        root = 1 / math.sqrt(1 - share + share * growth**2)
        x[target] = root * (root * growth * centre[target] + x[target] - centre[target])
        jacobian *= root
        if not 1e-100 < jacobian < 1e100:  # a logarithm for each group would cost most of the time
            log_jacobian, jacobian = log_jacobian + math.log(jacobian), 1.0
    return log_jacobian + math.log(jacobian)


@subroutine
def pull_back(
    centring: Centring,
    x: np.ndarray,
    multiples: np.ndarray,
    jacobian_weight: float,
    gradient: np.ndarray,
) -> None:
    """Undo `push_forward`, and apply the chain rule to the gradient, both in place."""
    entries, centre = centring.entries, centring.centre
    for n in range(multiples.size - 1, -1, -1):
        target, source, scale = entries[n, 0], entries[n, 1], entries[n, 2]
        rate, share = centring.rates[n], centring.shares[n]
        if source != target:
            gradient[scale] -= rate * share * gradient[target] * x[source]
            gradient[source] += multiples[n] * gradient[target]
            x[target] -= multiples[n] * x[source]
            continue
        growth = multiples[n]
        q = 1 / (1 - share + share * growth**2)
        root, share_now = math.sqrt(q), q * share * growth**2
        mean = q * growth * centre[target]
        slope = mean * (1 - share_now) - share_now * x[target]
        gradient[scale] += rate * (gradient[target] * slope - jacobian_weight * share_now)
        gradient[target] *= root
        x[target] = centre[target] + (x[target] - mean) / root


@kernel
def to_model(centring: Centring, positions: np.ndarray) -> None:
    """Map each row in place."""
    multiples = np.empty(centring.rates.size)
    for n in range(len(positions)):
        push_forward(centring, positions[n], multiples)

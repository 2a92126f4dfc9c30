"""Fixed frequencies whose waves can make a Gaussian covariance of any width along an axis.

A covariance is the integral of its spectrum times cos(frequency * lag). The midpoint rule on even
frequencies is a circulant embedding, which fails once the spectrum is narrower than their spacing.
Here the rule is even in a smooth function of the frequency. Its nodes are about those of the grid's
own FFT, with some 30 more that crowd towards zero, so it resolves a spectrum however narrow.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy import special

# Each pair adds so many nodes for each factor of e in the frequency, down to so many radians over
# the whole axis. Longer waves differ less from a constant, and need fewer. They are the fewest
# that a search found with an error under 1e-7 of the variance, at every width and lag.
_CROWDING = ((1.13, 0.44), (1.05, 0.024), (1.2, 9e-4))


class Nodes(NamedTuple):
    frequencies: np.ndarray  # ascending, in radians a cell, between 0 and pi
    shares: np.ndarray  # of that range; they sum to one


def node_count(cells: int, cycle: int = 1) -> int:
    return cycle * math.ceil(_position(np.array(np.pi), max(cells / cycle, 1)))


def nodes_for(cells: int, cycle: int = 1) -> Nodes:
    """They crowd around each harmonic of the cycle, and a shift by one maps them to each other."""
    frequencies, shares = _crowding_at_zero(max(cells / cycle, 1))
    once_round = np.concatenate([frequencies, 2 * np.pi - frequencies[::-1]])
    repeated = (once_round + 2 * np.pi * np.arange(cycle)[:, None]).ravel() / cycle
    all_shares = np.tile(np.concatenate([shares, shares[::-1]]), cycle) / cycle
    return Nodes(repeated[: len(repeated) // 2], all_shares[: len(repeated) // 2])


def _density(frequencies: np.ndarray, cells: float) -> np.ndarray:
    """Nodes a radian. It is even about 0 and pi, as the spectrum is."""
    chords = 2 * cells * np.sin(frequencies / 2)
    crowds = [rate / np.hypot(chords, end) for rate, end in _CROWDING]
    return cells * (1 / (2 * np.pi) + np.sum(crowds, axis=0))


def _position(frequencies: np.ndarray, cells: float) -> np.ndarray:
    """The integral of `_density`."""
    position = cells * frequencies / (2 * np.pi)
    for rate, end in _CROWDING:
        ratio = 2 * cells / end
        position = position + rate * ratio * special.ellipkinc(frequencies / 2, -(ratio**2))
    return position


@lru_cache(maxsize=8)
def _crowding_at_zero(cells: float) -> Nodes:
    trials = np.geomspace(1e-6 / cells, np.pi, 2000)
    positions = _position(trials, cells)
    count = math.ceil(positions[-1])
    step = positions[-1] / count
    wanted = (np.arange(count) + 0.5) * step
    frequencies = np.interp(wanted, positions, trials)
    for _ in range(2):  # Newton's method, from about six digits
        frequencies -= (_position(frequencies, cells) - wanted) / _density(frequencies, cells)
    return Nodes(frequencies, step / (np.pi * _density(frequencies, cells)))

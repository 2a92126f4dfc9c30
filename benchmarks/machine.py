"""What one core can do at best: multiply-adds, and bytes read, in a second."""

from benchmarks.harness import best_times, one_core  # isort: skip

from functools import cache

import numba
import numpy as np

from bayesops._cpu.simd import WIDE, fma, full, load_whole, total

_STEPS = 100_000
_CHAINS = 3  # of four registers: enough to hide the latency, and few enough for AVX2's sixteen


@numba.njit
def _multiply_adds(x: float) -> float:
    a, b, c = full(1.0, WIDE), full(2.0, WIDE), full(3.0, WIDE)
    for _ in range(_STEPS):
        a, b, c = fma(a, x, x), fma(b, x, x), fma(c, x, x)
    return total(a + b + c)


@numba.njit
def _read(values: np.ndarray) -> float:
    sums = full(0.0, WIDE)
    for n in range(0, len(values) - WIDE + 1, WIDE):
        sums += load_whole(values, n, WIDE)
    return total(sums)


@cache
def multiply_adds_per_second() -> float:
    with one_core():
        return _STEPS * _CHAINS * WIDE / best_times({"": lambda: _multiply_adds(0.5)})[""]


def seconds_to_read(array: np.ndarray) -> float:
    """From whichever cache holds an array of this size."""
    values = array.reshape(-1)
    with one_core():
        return best_times({"": lambda: _read(values)})[""]

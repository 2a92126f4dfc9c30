"""Kernels that add up waves of uneven frequencies, and their adjoints.

They take (lines, 2 * frequencies) coefficients to (cells, lines) values.
"""

import numpy as np
from numpy import ndarray
from rocket_fft import separable_hartley

from bayesops._cpu.blas import multiply
from bayesops._cpu.jit import kernel, subroutine
from bayesops._cpu.simd import fma, load_whole, store_whole, total

SPREAD = 16  # bins of the FFT that stand in for one frequency
_LAST = np.array([1])
_LINES_AT_ONCE = 8  # DUCC vectorises across the transforms of one call; and they fill a cache line


@kernel
def by_products(coefficients: ndarray, basis: ndarray, cells: int) -> tuple[ndarray]:
    """Cosines are even about the middle and sines are odd, so `basis` has only the first half."""
    (_, half, count), lines = basis.shape, len(coefficients)
    out, odd = np.empty((cells, lines)), np.empty((half, lines))
    multiply(out[:half], basis[0], coefficients[:, :count], False, True, False)
    multiply(odd, basis[1], coefficients[:, count:], False, True, False)
    for t in range(cells // 2):
        first, last, sines = out[t], out[cells - 1 - t], odd[t]
        for line in range(lines):
            last[line] = first[line] - sines[line]
        for line in range(lines):
            first[line] += sines[line]
    return (out,)


@kernel
def adjoint_by_products(values: ndarray, basis: ndarray) -> tuple[ndarray]:
    (_, half, count), (cells, lines) = basis.shape, values.shape
    out, even, odd = np.empty((lines, 2 * count)), np.empty((half, lines)), np.empty((half, lines))
    for t in range(half):
        first, last, sums, differences = values[t], values[cells - 1 - t], even[t], odd[t]
        images = 1.0 if 2 * t + 1 < cells else 0.0  # the middle cell is its own
        for line in range(lines):
            sums[line] = first[line] + images * last[line]
            differences[line] = first[line] - last[line]
    multiply(out[:, :count], even, basis[0], True, False, False)
    multiply(out[:, count:], odd, basis[1], True, False, False)
    return (out,)


@subroutine
def _gather_bins(forward: ndarray, backward: ndarray, bins: ndarray) -> None:
    """`forward` runs upwards from bin -SPREAD, and `backward` downwards from bin SPREAD."""
    length, reach = len(bins), len(forward) - SPREAD
    bins[:] = 0.0
    for k in range(reach):
        bins[k] = forward[np.uintp(SPREAD + k)]
    for k in range(1, reach):
        bins[np.uintp(length - k)] += backward[np.uintp(SPREAD + k)]
    for k in range(1, SPREAD + 1):
        bins[np.uintp(length - k)] += forward[np.uintp(SPREAD - k)]
    for k in range(SPREAD + 1):
        bins[k] += backward[np.uintp(SPREAD - k)]


@subroutine
def _scatter_bins(bins: ndarray, forward: ndarray, backward: ndarray) -> None:
    """The adjoint of `_gather_bins`."""
    length, reach = len(bins), len(forward) - SPREAD
    for k in range(reach):
        forward[np.uintp(SPREAD + k)] = bins[k]
    for k in range(1, reach):
        backward[np.uintp(SPREAD + k)] = bins[np.uintp(length - k)]
    for k in range(1, SPREAD + 1):
        forward[np.uintp(SPREAD - k)] = bins[np.uintp(length - k)]
    for k in range(SPREAD + 1):
        backward[np.uintp(SPREAD - k)] = bins[k]


@kernel
def by_fft(
    coefficients: ndarray, starts: ndarray, spreads: ndarray, gains: ndarray, length: int
) -> tuple[ndarray]:
    """Spread each wave over the bins near it, transform, and undo the spreading's taper."""
    lines, count, cells = len(coefficients), len(starts), len(gains)
    out, bins = np.empty((cells, lines)), np.empty((min(lines, _LINES_AT_ONCE), length))
    sides = np.empty((2, len(bins), length // 2 + 2 * SPREAD))
    for first in range(0, lines, _LINES_AT_ONCE):
        chunk, given = bins[: lines - first], coefficients[first:]
        sides[:] = 0.0
        # Neighbouring waves overlap, and a load of what was just stored stalls: lines take turns.
        for j in range(count):
            start, spread = starts[j], load_whole(spreads, (j, 0), SPREAD)
            for row in range(len(chunk)):
                for side in range(2):
                    place, coefficient = (side, row, start), given[row, np.uintp(side * count + j)]
                    sums = fma(spread, coefficient, load_whole(sides, place, SPREAD))
                    store_whole(sides, place, sums)
        for row in range(len(chunk)):
            _gather_bins(sides[0, row], sides[1, row], chunk[row])
        separable_hartley(chunk, chunk, _LAST, 1.0, 1)
        for t in range(cells):
            source = np.uintp(t - cells // 2 + (length if t < cells // 2 else 0))
            for row in range(len(chunk)):
                out[t, np.uintp(first + row)] = gains[t] * chunk[row, source]
    return (out,)


@kernel
def adjoint_by_fft(
    values: ndarray, starts: ndarray, spreads: ndarray, gains: ndarray, length: int
) -> tuple[ndarray]:
    (cells, lines), count = values.shape, len(starts)
    out, bins = np.empty((lines, 2 * count)), np.empty((min(lines, _LINES_AT_ONCE), length))
    forward, backward = np.empty(length // 2 + 2 * SPREAD), np.empty(length // 2 + 2 * SPREAD)
    for first in range(0, lines, _LINES_AT_ONCE):
        chunk = bins[: lines - first]
        chunk[:] = 0.0
        for t in range(cells):
            target = np.uintp(t - cells // 2 + (length if t < cells // 2 else 0))
            for row in range(len(chunk)):
                chunk[row, target] = gains[t] * values[t, np.uintp(first + row)]
        separable_hartley(chunk, chunk, _LAST, 1.0, 1)
        for row in range(len(chunk)):
            line = out[first + row]
            _scatter_bins(chunk[row], forward, backward)
            for j in range(count):
                start, spread = starts[j], load_whole(spreads, (j, 0), SPREAD)
                line[j] = total(spread * load_whole(forward, start, SPREAD))
                line[count + j] = total(spread * load_whole(backward, start, SPREAD))
    return (out,)

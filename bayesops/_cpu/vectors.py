"""Sums over contiguous float64 vectors, too short to be worth a call to BLAS."""

from numpy import ndarray

from bayesops._cpu.jit import subroutine
from bayesops._cpu.simd import WIDE, fma, full, load, store, total


@subroutine
def dot(left: ndarray, right: ndarray) -> float:
    sums = full(0.0, WIDE)
    for i in range(0, len(left), WIDE):
        sums = fma(load(left, i, WIDE), load(right, i, WIDE), sums)
    return total(sums)


@subroutine
def add_multiple(source: ndarray, factor: float, target: ndarray) -> None:
    for i in range(0, len(target), WIDE):
        store(target, i, fma(load(source, i, WIDE), factor, load(target, i, WIDE)))

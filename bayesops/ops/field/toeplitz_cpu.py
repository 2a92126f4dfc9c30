"""Kernels of noise times a Toeplitz matrix's Cholesky factor, by Schur's algorithm in O(n^2).

Two generators, u and v, start as the first column over its root. Each step drops the last entry of
u and the first of v, and rotates them so that v starts with zero. u is then the factor's next
column. The rotation is in the mixed form, which is stable (Bojanczyk et al. 1995).
"""

import math

import numpy as np
from numpy import ndarray

from bayesops._cpu.jit import kernel, subroutine
from bayesops._cpu.simd import WIDE, fma, full, load, store, total
from bayesops._cpu.vectors import add_multiple, dot

U, V = range(2)


@subroutine
def _start(covariance: ndarray) -> ndarray:
    generators = np.empty((2, len(covariance)))
    for i in range(len(covariance)):
        generators[U, i] = generators[V, i] = covariance[i] / np.sqrt(covariance[0])
    return generators


@subroutine
def _step(before: ndarray, after: ndarray, k: int) -> None:
    """From column k - 1 to column k, of which u has n - k entries and v has those from k on."""
    u, v, new_u, new_v = before[U, :-k], before[V, k:], after[U, :-k], after[V, k:]
    reflection = v[0] / u[0]
    shrink = np.sqrt((1 - reflection) * (1 + reflection))
    for i in range(0, len(u), WIDE):
        old_v = load(v, i, WIDE)
        rotated = fma(old_v, -reflection, load(u, i, WIDE)) * (1 / shrink)
        store(new_u, i, rotated)
        store(new_v, i, fma(rotated, -reflection, old_v * shrink))


@kernel
def value(covariance: ndarray, noise: ndarray) -> tuple[ndarray]:
    generators, out, n = _start(covariance), np.zeros(noise.shape), len(covariance)
    for k in range(n):
        if k:
            _step(generators, generators, k)
        for line in range(len(noise)):
            add_multiple(generators[U, : n - k], noise[line, k], out[line, k:])
    return (out,)


@subroutine
def _step_back(before: ndarray, after: ndarray, k: int, partials: ndarray) -> None:
    """Turn the partials of the generators `after` step k into those of the ones `before` it."""
    u, v, d_u, d_v = after[U, :-k], after[V, k:], partials[U, :-k], partials[V, k:]
    reflection = before[V, k] / before[U, 0]
    stretch, sums = 1 / np.sqrt((1 - reflection) * (1 + reflection)), full(0.0, WIDE)
    for i in range(0, len(u), WIDE):
        by_u, by_v = load(d_u, i, WIDE), load(d_v, i, WIDE)
        sums += fma(by_u, load(v, i, WIDE), by_v * load(u, i, WIDE))
        store(d_u, i, fma(by_v, -reflection, by_u) * stretch)
        store(d_v, i, fma(by_u, -reflection, by_v) * stretch)
    d_reflection = -total(sums) * stretch * stretch
    d_v[0] += d_reflection / before[U, 0]
    d_u[0] -= d_reflection * reflection / before[U, 0]


@kernel
def gradient(
    covariance: ndarray, noise: ndarray, cotangent: ndarray, want_covariance: bool, want_noise: bool
) -> tuple[ndarray, ndarray]:
    """It keeps the generators of every so many steps, and redoes those between on the way back."""
    generators, n = _start(covariance), len(covariance)
    stride = math.ceil(math.sqrt(n))
    kept, d_noise = np.empty((math.ceil(n / stride), 2, n)), np.empty(noise.shape)
    for k in range(n):
        if k % stride == 0:
            kept[k // stride] = generators
        if k:
            _step(generators, generators, k)
        for line in range(len(noise) * want_noise):
            d_noise[line, k] = dot(generators[U, : n - k], cotangent[line, k:])
    if not want_noise:
        d_noise = np.empty((0, 0))
    if not want_covariance:
        return np.empty(0), d_noise

    partials, steps = np.zeros((2, n)), np.empty((stride + 1, 2, n))
    for block in range(len(kept) - 1, -1, -1):
        first, stop = block * stride, min((block + 1) * stride, n)
        steps[0 if block else 1] = kept[block]  # column 0 takes no step
        for k in range(max(first, 1), stop):
            _step(steps[k - first], steps[k - first + 1], k)
        for k in range(stop - 1, first - 1, -1):
            for line in range(len(noise)):
                add_multiple(cotangent[line, k:], noise[line, k], partials[U, : n - k])
            if k:
                _step_back(steps[k - first], steps[k - first + 1], k, partials)
    d_covariance = (partials[U] + partials[V]) / np.sqrt(covariance[0])
    d_covariance[0] -= dot(d_covariance, covariance) / (2 * covariance[0])
    return d_covariance, d_noise

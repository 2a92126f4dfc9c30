"""Kernels of a normal log-density with a Toeplitz covariance, by Levinson's recursion in O(n^2)."""

import numpy as np
from numpy import ndarray

from bayesops._cpu.jit import kernel
from bayesops._cpu.vectors import add_multiple, dot


@kernel
def value(covariance: ndarray, values: ndarray) -> tuple[ndarray, ndarray, ndarray]:
    """Step k finds the filter that predicts a cell from the k before it, and its error variance."""
    n, solutions = len(covariance), np.zeros(values.shape)
    lagged = covariance[::-1].copy()
    # The filter, its mirror image at the far end, and a copy of the filter before the step.
    forward, backward, earlier = np.zeros(n), np.zeros(n), np.empty(n)
    forward[0] = backward[-1] = 1.0
    error, log_determinant = covariance[0], 0.0
    for k in range(n):
        row, mirrored = lagged[n - 1 - k : n - 1], backward[n - 1 - k :]
        if k:
            reflection = -dot(row, forward[:k]) / error
            for i in range(k):
                earlier[i] = forward[i]
            add_multiple(mirrored[1:], reflection, forward[1 : k + 1])
            add_multiple(earlier[:k], reflection, mirrored[:k])
            error *= (1 - reflection) * (1 + reflection)
        log_determinant += np.log(2 * np.pi * error)
        for line in range(len(values)):
            surprise = values[line, k] - dot(row, solutions[line, :k])
            add_multiple(mirrored, surprise / error, solutions[line, : k + 1])
    logp = np.empty(len(values))
    for line in range(len(values)):
        logp[line] = -0.5 * (log_determinant + dot(values[line], solutions[line]))
    for i in range(n):
        forward[i] /= error
    return logp, solutions, forward


@kernel
def gradient(
    covariance: ndarray,
    values: ndarray,
    cotangent: ndarray,
    logp: ndarray,
    solutions: ndarray,
    column: ndarray,
    want_covariance: bool,
    want_values: bool,
) -> tuple[ndarray, ndarray]:
    """The sums of the inverse's diagonals follow from its first `column` (Gohberg and Semencul)."""
    n, weight = len(covariance), 0.0
    d_covariance, ramped = np.empty(n if want_covariance else 0), np.empty(n)
    d_values = np.zeros(values.shape if want_values else (0, 0))
    for line in range(len(values)):
        weight += cotangent[line]
        if want_values:
            add_multiple(solutions[line], -cotangent[line], d_values[line])
    for i in range(n):
        ramped[i] = 2 * i * column[i]
    for lag in range(len(d_covariance)):
        later = column[lag:]
        diagonal = (n - lag) * dot(later, column[: n - lag]) - dot(later, ramped[: n - lag])
        slope = -weight * diagonal / column[0]
        for line in range(len(values)):
            slope += cotangent[line] * dot(solutions[line, lag:], solutions[line, : n - lag])
        d_covariance[lag] = slope if lag else slope / 2
    return d_covariance, d_values

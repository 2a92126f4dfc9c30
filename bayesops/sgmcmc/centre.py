"""Find the centre of the posterior, and a Gaussian around it.

The centre is that of a mean-field variational fit. Where the posterior is near Gaussian this
is the mode; unlike the mode, it also exists in a hierarchical model's funnel.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from bayesops.sgmcmc import estimators, lbfgs, preconditioners
from bayesops.sgmcmc.kernels.factor import Factor
from bayesops.sgmcmc.target import Target

_PAIRS = 8
_VALUES_PER_PASS = 2**21  # of data, in each step of the variational fit
_VALUES_PER_HESSIAN = 2**30


class Centre(NamedTuple):
    position: np.ndarray
    spread: np.ndarray  # the variational sds
    laplace: Factor | None  # None if it is too large, or the curvature is not positive


class _Blurred:
    """The log density averaged over fixed offsets, in opposite pairs, from a mean.

    Each pair sees its own share of the rows, so that the average costs two passes over them.
    """

    def __init__(
        self, target: Target, signs: np.ndarray, size: int, rng: np.random.Generator
    ) -> None:
        rows, weights = estimators.some_rows(target, estimators.plain(target), size, rng)
        self._target, self._signs = target, signs
        if rows.size < 8 * _PAIRS:
            self._shares, self._weight = [rows] * _PAIRS, 1 / (2 * _PAIRS)
        else:
            self._shares = [np.sort(s) for s in np.array_split(rng.permutation(rows), _PAIRS)]
            self._weight = weights[0] / 2

    def __call__(self, mean: np.ndarray, sd: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        """The average, and its gradients for the mean and for log sd."""
        total, by_mean, by_log_sd = 0.0, np.zeros(mean.size), np.zeros(mean.size)
        for signs, rows in zip(self._signs, self._shares, strict=True):
            for offset in (signs * sd, -signs * sd):
                logp, gradient, _ = self._target.evaluate(
                    mean + offset, rows, self._weight, 1 / (2 * _PAIRS)
                )
                total += logp
                by_mean += gradient
                by_log_sd += gradient * offset
        return total, by_mean, by_log_sd


def find_centre(target: Target, start: np.ndarray, dense: bool, rng: np.random.Generator) -> Centre:
    width = max(1, target.table.shape[1])
    signs = rng.choice([-1.0, 1.0], (_PAIRS, target.size))
    sample_size = max(_VALUES_PER_PASS // width, 50 * target.size)
    mean, sd = _variational_fit(target, _Blurred(target, signs, sample_size, rng), start, rng)

    blurred = _Blurred(target, signs, target.n_rows, rng)
    for _ in range(30):  # rows that the fit did not see may rule some offsets out
        if np.isfinite(blurred(mean, sd)[0]):
            break
        mean, sd = (mean + start) / 2, sd / 2
    sample_size = max(_VALUES_PER_HESSIAN // (width * target.size), 50 * target.size)
    rows, weights = estimators.some_rows(target, estimators.plain(target), sample_size, rng)
    factor, positive = preconditioners.diagonal(sd), False
    for _ in range(4 if dense else 1):
        if dense:
            factor, positive = _laplace(target, mean, sd, rows, weights)
        previous = mean
        mean = lbfgs.maximise(
            lambda mean: blurred(mean, sd)[:2], mean, partial(_covariance_times, factor), 30
        )
        if np.abs(preconditioners.whiten(factor, mean - previous)).max() < 1:
            break
    return Centre(mean, sd, factor if positive else None)


def _covariance_times(factor: Factor, _: np.ndarray, vector: np.ndarray) -> np.ndarray:
    return preconditioners.colour(factor, preconditioners.force(factor, vector))


def _variational_fit(
    target: Target, blurred: _Blurred, start: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    size = target.size

    def bound(both: np.ndarray) -> tuple[float, np.ndarray]:
        logp, by_mean, by_log_sd = blurred(both[:size], np.exp(both[size:]))
        return logp + both[size:].sum(), np.concatenate([by_mean, by_log_sd + 1])

    def natural(both: np.ndarray, vector: np.ndarray) -> np.ndarray:
        return vector * np.concatenate([np.exp(2 * both[size:]), np.full(size, 0.5)])

    # A first guess at each scale, from the curvature at the start.
    tiny = 1e-5 * np.maximum(1, np.abs(start))
    curvature = np.abs(blurred(start, tiny)[2]) / tiny**2
    sd = 0.3 / np.sqrt(np.maximum(np.nan_to_num(curvature, nan=1.0, posinf=1e30), 1))
    jitter = rng.uniform(-1, 1, size)  # the start is often a saddle
    for _ in range(60):
        both = np.concatenate([start + sd * jitter, np.log(sd)])
        value, gradient = bound(both)
        if np.isfinite(value) and np.isfinite(gradient).all():
            break
        sd = sd / 2
    longest_move = np.concatenate([np.full(size, np.inf), np.ones(size)])
    both = lbfgs.maximise(bound, both, natural, 400, longest_move)
    # Only a direction in which the density is flat grows this far.
    return both[:size], np.exp(np.minimum(both[size:], 40))


def _laplace(
    target: Target, mean: np.ndarray, sd: np.ndarray, rows: np.ndarray, weights: np.ndarray
) -> tuple[Factor, bool]:
    """A factor of the inverse Hessian, by finite differences, and whether that is positive."""
    nudge = 1e-4 if set(target.dtypes.values()) == {"float64"} else 0.1
    here = target.evaluate(mean, rows, weights)[1]
    hessian = np.empty((target.size, target.size))
    for k in range(target.size):
        moved = mean.copy()
        moved[k] += nudge * sd[k]
        hessian[k] = (here - target.evaluate(moved, rows, weights)[1]) * sd / nudge
    if not (np.isfinite(hessian).all() and hessian.any()):
        return preconditioners.diagonal(sd), False
    values, vectors = np.linalg.eigh((hessian + hessian.T) / 2)
    floor = 1e-12 * np.abs(values).max()
    root = sd[:, None] * vectors / np.sqrt(np.maximum(np.abs(values), floor))
    return preconditioners.dense(root), bool(values[0] > floor)

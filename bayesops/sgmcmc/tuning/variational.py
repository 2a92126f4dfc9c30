"""Find the centre of the posterior, or find that it has several.

The centre is the mean of a mean-field variational fit. Where the posterior is near Gaussian this is
the mode; unlike the mode, it also exists in a hierarchical model's funnel. The fit keeps one fixed
set of random offsets, a sample average approximation, so L-BFGS can maximise it with no step size.
"""

import math
from collections.abc import Callable
from itertools import combinations
from typing import NamedTuple

import numpy as np

from bayesops.sgmcmc import estimators
from bayesops.sgmcmc.target import Target
from bayesops.sgmcmc.tuning import lbfgs

_PAIRS = 8  # of opposite draws, whose errors of first order cancel; each costs two gradients
_VALUES_PER_ITERATION = 2**21  # of data; the fit is only a start, so large data are subsampled
_ROWS_PER_PARAMETER = 50  # but with too few rows it would fit the subsample's noise
_MOST_ITERATIONS = 400  # ends a fit that creeps along a ridge before the budget does
_VARIABLES_TO_MIRROR = 6  # the largest, since every pair of them is tried
# Two fits are apart if the log density between them sags by more than this.
_BARRIER, _BARRIER_PER_OBSERVATION = 10.0, 0.003
# Relabelled units are uncorrelated, and with this many elements seldom reach that by chance.
_ELEMENTS_OF_A_PATTERN, _SAME_PATTERN = 10, 0.4
_STRETCH = 1.25  # a ratio of spreads; two fits of one optimum agree to a few per cent


class MeanField(NamedTuple):
    mean: np.ndarray
    sd: np.ndarray
    elbo: float  # the evidence lower bound, up to a constant


class ExpectedLogDensity:
    """The log density averaged over fixed offsets from a mean, in antithetic pairs.

    Each pair sees its own share of the rows, so that the average costs two passes over them.
    """

    def __init__(self, target: Target, n_rows: int, rng: np.random.Generator) -> None:
        self.rows, self.weights = estimators.some_rows(target, n_rows, rng)
        self._target, self._signs = target, rng.choice([-1.0, 1.0], (_PAIRS, target.size))
        if self.rows.size < 8 * _PAIRS:
            self._shares, self._weight = [self.rows] * _PAIRS, 1 / (2 * _PAIRS)
        else:
            shares = np.array_split(rng.permutation(self.rows), _PAIRS)
            self._shares, self._weight = list(map(np.sort, shares)), self.weights[0] / 2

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


class Fitter:
    """Makes fits that can be compared, since all use one sample of the rows."""

    def __init__(self, target: Target, start: np.ndarray, rng: np.random.Generator) -> None:
        self._target, self._start, self._rng = target, start, rng
        affordable = _VALUES_PER_ITERATION // max(1, target.table.shape[1])
        n_rows = max(affordable, _ROWS_PER_PARAMETER * target.size)
        self._expected = ExpectedLogDensity(target, n_rows, rng)
        self._barrier = _BARRIER + _BARRIER_PER_OBSERVATION * target.n_observations

    def fit(self, keep_going: Callable[[], bool], jitter: bool = False) -> MeanField:
        """Start at the model's initial point, or like PyMC within 1 of it in every coordinate."""
        size = self._target.size

        def natural_gradient(both: np.ndarray, vector: np.ndarray) -> np.ndarray:
            return vector * np.concatenate([np.exp(2 * both[size:]), np.full(size, 0.5)])

        longest_move = np.concatenate([np.full(size, np.inf), np.ones(size)])
        both = self._first_guess(self._jittered() if jitter else self._start)
        both, elbo = lbfgs.maximise(
            self._elbo, both, natural_gradient, _MOST_ITERATIONS, keep_going, longest_move
        )
        # Only a direction in which the density is flat grows this far.
        return MeanField(both[:size], np.exp(np.minimum(both[size:], 40)), elbo)

    def are_apart(self, first: MeanField, second: MeanField) -> bool:
        """Whether a valley parts two fits. A log-concave density has none, converged or not."""
        ends = (self._logp(first.mean) + self._logp(second.mean)) / 2
        return ends - self._logp((first.mean + second.mean) / 2) > self._barrier

    def differ_by_a_stretch(self, first: MeanField, second: MeanField) -> bool:
        """Whether the fits have the same effects, at different scales.

        They then lie on one curved ridge of a hierarchy, which the straight line between them
        leaves.
        """
        pairs = [
            np.array([first.mean[at], second.mean[at]])
            for at in self._target.slices.values()
            if at.stop - at.start >= _ELEMENTS_OF_A_PATTERN
        ]
        is_stretched = any(pair.std(1).max() > _STRETCH * pair.std(1).min() for pair in pairs)
        return is_stretched and all(np.corrcoef(pair)[0, 1] > _SAME_PATTERN for pair in pairs)

    def mirror_image(self, fit: MeanField) -> MeanField | None:
        """An equal fit elsewhere, if two variables can change sign together, as factors can."""
        parts = sorted(self._target.slices.values(), key=lambda part: part.start - part.stop)
        here = self._logp(fit.mean)
        for first, second in combinations(parts[:_VARIABLES_TO_MIRROR], 2):
            image = fit._replace(mean=fit.mean.copy())
            image.mean[first] *= -1
            image.mean[second] *= -1
            if math.isclose(self._logp(image.mean), here) and self.are_apart(fit, image):
                return image
        return None

    def is_far_worse(self, fit: MeanField, other: MeanField) -> bool:
        """Whether a fit has stopped in a place that holds next to none of the posterior."""
        return not fit.elbo > other.elbo - 2 * self._barrier - 3 * np.sqrt(self._target.size)

    def _logp(self, point: np.ndarray) -> float:
        return self._target.evaluate(point, self._expected.rows, self._expected.weights)[0]

    def _elbo(self, both: np.ndarray) -> tuple[float, np.ndarray]:
        mean, log_sd = np.split(both, 2)
        logp, by_mean, by_log_sd = self._expected(mean, np.exp(log_sd))
        return logp + log_sd.sum(), np.concatenate([by_mean, by_log_sd + 1])

    def _jittered(self) -> np.ndarray:
        offset = self._rng.uniform(-1, 1, self._target.size)
        points = (self._start + offset / 4**attempt for attempt in range(10))
        return next((point for point in points if np.isfinite(self._logp(point))), self._start)

    def _first_guess(self, start: np.ndarray) -> np.ndarray:
        """A mean and a log sd, end to end. Each sd comes from the curvature at the start."""
        tiny = 1e-5 * np.maximum(1, np.abs(start))
        curvature = np.abs(self._expected(start, tiny)[2]) / tiny**2
        sd = 0.3 / np.sqrt(np.maximum(np.nan_to_num(curvature, nan=1.0, posinf=1e30), 1))
        nudge = self._rng.uniform(-1, 1, start.size)  # the start is often a saddle
        for _ in range(60):
            both = np.concatenate([start + sd * nudge, np.log(sd)])
            value, gradient = self._elbo(both)
            if np.isfinite(value) and np.isfinite(gradient).all():
                break
            sd = sd / 2
        return both

"""The invertible maps that the whitening is made of, each with the gradient of its inputs.

A map takes points with any leading axes. It returns their images, the logarithm of its Jacobian
determinant up to a constant, and a function for one point that turns the gradient of a log density
at the image into that of the transformed density, Jacobian included. NUTS runs the same maps in
whitening_kernel.py.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from scipy.special import expit, log_expit

type Pullback = Callable[[np.ndarray], np.ndarray]
type Mapped = tuple[np.ndarray, np.ndarray | float, Pullback]

SKEW_WIDTH = 2.0  # in sds: the skew bends the bulk of the draws, and leaves the tails linear
LOWEST_HEIGHT = -500.0  # softplus underflows further down


class Bijection(Protocol):
    def __call__(self, x: np.ndarray, /) -> Mapped: ...


def compose(maps: Sequence[Bijection], x: np.ndarray) -> Mapped:
    log_jacobian: np.ndarray | float = 0.0
    pullbacks = []
    for bijection in maps:
        x, term, pullback = bijection(x)
        log_jacobian = log_jacobian + term
        pullbacks.append(pullback)

    def through_all(gradient: np.ndarray) -> np.ndarray:
        for pullback in reversed(pullbacks):
            gradient = pullback(gradient)
        return gradient

    return x, log_jacobian, through_all


class Affine(NamedTuple):
    shift: np.ndarray
    scale: np.ndarray

    def __call__(self, x: np.ndarray) -> Mapped:
        return self.shift + self.scale * x, 0.0, lambda gradient: gradient * self.scale


class Marginals(NamedTuple):
    """y = shift + scale * (x + skew * (sqrt(x^2 + w^2) - w)), for each coordinate by itself."""

    shift: np.ndarray
    scale: np.ndarray
    skew: np.ndarray

    def __call__(self, x: np.ndarray) -> Mapped:
        radius = np.sqrt(x * x + SKEW_WIDTH**2)
        slope = 1 + self.skew * x / radius

        def pullback(gradient: np.ndarray) -> np.ndarray:
            curvature = self.skew * SKEW_WIDTH**2 / (radius * radius * radius)
            return gradient * self.scale * slope + curvature / slope

        y = self.shift + self.scale * (x + self.skew * (radius - SKEW_WIDTH))
        return y, np.log(slope).sum(axis=-1), pullback


class Linear(NamedTuple):
    root: np.ndarray  # a standard normal gets the covariance root.T @ root

    def __call__(self, x: np.ndarray) -> Mapped:
        return x @ self.root, 0.0, lambda gradient: self.root @ gradient


class Correlated(NamedTuple):
    """`Linear`, at a few positions."""

    positions: np.ndarray
    root: np.ndarray

    def __call__(self, x: np.ndarray) -> Mapped:
        def times(matrix: np.ndarray, points: np.ndarray) -> np.ndarray:
            result = points.copy()
            result[..., self.positions] = points[..., self.positions] @ matrix
            return result

        return times(self.root, x), 0.0, lambda gradient: times(self.root.T, gradient)


@dataclass(frozen=True)
class Subspace:
    """Apply `maps` to the coordinates along a few orthonormal directions, and keep the rest."""

    # Sets of directions, each as the positions where they are not zero, and their values there.
    directions: tuple[tuple[slice | np.ndarray, np.ndarray], ...]
    maps: tuple[Bijection, ...]

    def coordinates(self, x: np.ndarray) -> np.ndarray:
        return np.concatenate([x[..., at] @ rows.T for at, rows in self.directions], axis=-1)

    def moved(self, x: np.ndarray, distances: np.ndarray) -> np.ndarray:
        y, first = np.empty((*distances.shape[:-1], x.shape[-1])), 0
        y[...] = x
        for at, rows in self.directions:
            y[..., at] += distances[..., first : first + len(rows)] @ rows
            first += len(rows)
        return y

    def __call__(self, x: np.ndarray) -> Mapped:
        before = self.coordinates(x)
        after, log_jacobian, within = compose(self.maps, before)

        def pullback(gradient: np.ndarray) -> np.ndarray:
            along = self.coordinates(gradient)
            return self.moved(gradient, within(along) - along)

        return self.moved(x, after - before), log_jacobian, pullback


class Conditionals(NamedTuple):
    """From standard normals to changes in logarithms, for many small blocks of coordinates.

    This is a triangular (Knothe-Rosenblatt) map. Sources trade reads linearly, so within a block
    each relative change r is normal, given those before it, except that it stays above -1:

        w[k]     = regression[k] @ r + sd[k] * x[k]
        1 + r[k] = softplus(height[k] + gain[k] * w[k]) / softplus(height[k])

    Far from the boundary r is w. Near it, r is close to a truncated normal. Arrays are (place in
    the block, block). The places after the first `bounded` are plain normals, with r = w.
    """

    positions: np.ndarray  # of each coordinate in x; -1 for a place that a block does not use
    regression: np.ndarray  # (places, places, blocks), strictly lower triangular
    sd: np.ndarray
    height: np.ndarray
    gain: np.ndarray

    @classmethod
    def from_covariance(
        cls, index: np.ndarray, covariance: np.ndarray, bounded: int
    ) -> "Conditionals":
        """`index` is (blocks, places). The least certain come first, as they meet the boundary."""
        variance = np.diagonal(covariance, axis1=1, axis2=2)
        is_bounded = np.arange(index.shape[1]) < bounded
        order = np.argsort(np.where(is_bounded, -variance, 0), axis=1, kind="stable")
        blocks = np.arange(len(index))[:, None]
        root = np.linalg.cholesky(covariance[blocks[:, None], order[:, :, None], order[:, None]])
        sd = np.diagonal(root, axis1=1, axis2=2)
        regression = np.eye(index.shape[1]) - sd[:, :, None] * np.linalg.inv(root)
        level = 1 / sd[:, :bounded].T  # softplus(height): the boundary is rounded over one sd
        sigmoid = -np.expm1(-level)
        return cls(
            positions=index[blocks, order].T.copy(),
            regression=regression.transpose(1, 2, 0).copy(),
            sd=sd.T.copy(),
            height=level + np.log(sigmoid),
            gain=level / sigmoid,
        )

    def __call__(self, x: np.ndarray) -> Mapped:
        bounded = len(self.height)
        y = np.concatenate([x, np.zeros_like(x[..., :1])], axis=-1)
        r = y[..., self.positions] * self.sd
        height, level = np.empty((2, *r[..., :bounded, :].shape))
        for k in range(len(self.sd)):
            w = r[..., k, :]
            if k:
                w += (self.regression[k, :k] * r[..., :k, :]).sum(axis=-2)
            if k < bounded:
                np.maximum(self.height[k] + self.gain[k] * w, LOWEST_HEIGHT, out=height[..., k, :])
                np.logaddexp(0, height[..., k, :], out=level[..., k, :])
                np.subtract(level[..., k, :] * self.sd[k], 1, out=w)
        r[..., :bounded, :] = log_change = np.log(level * self.sd[:bounded])
        y[..., self.positions] = r

        def pullback(gradient: np.ndarray) -> np.ndarray:
            result = np.append(gradient, 0.0)
            by_w, sigmoid = result[self.positions], np.exp(height - level)
            by_w[:bounded] = self.gain * ((by_w[:bounded] - 1) * sigmoid / level + 1 - sigmoid)
            regression = self.regression.copy()  # on w, where it was on r
            regression[:, :bounded] *= self.gain * sigmoid * self.sd[:bounded]
            for k in range(len(by_w) - 1, 0, -1):
                by_w[:k] += regression[k, :k] * by_w[k]
            result[self.positions] = by_w * self.sd
            return result[:-1]

        return y[..., :-1], (height - level - log_change).sum(axis=(-2, -1)), pullback


class Symmetries(NamedTuple):
    """Magnify the moves that leave every mean unchanged, which are straight lines in logarithms.

    A source's abundances can all rise while its profile falls. A factor's latents can all rise
    while the profile moves against its loadings. How far x has gone along each is measured by
    log(weights @ exp(x)) for abundances, and by weights @ x for latents. Both rise one for one
    along the line, so the Jacobian is constant.
    """

    positions: np.ndarray  # (p, S): of each sample's abundances, then latents
    weights: np.ndarray  # (p, S): rows sum to one
    lines: np.ndarray  # (p, n), times the magnification less one
    sources: int

    def __call__(self, x: np.ndarray) -> Mapped:
        terms, count = x[..., self.positions], self.sources
        terms[..., :count, :] = np.exp(terms[..., :count, :])
        terms *= self.weights
        distance = terms.sum(axis=-1)
        distance[..., :count] = np.log(distance[..., :count])

        def pullback(gradient: np.ndarray) -> np.ndarray:
            slopes = self.weights.copy()
            slopes[:count] = terms[:count] * np.exp(-distance[:count, None])
            result = np.append(gradient, 0.0)
            result[self.positions] += slopes * (self.lines @ gradient)[:, None]
            return result[:-1]

        return x + distance @ self.lines, 0.0, pullback


class Regression(NamedTuple):
    """From a standard normal prior to its posterior, after linear measurements with normal errors.

    Along a direction where the measurements have the singular value d and the residual b, with
    errors of variance v, the posterior has the mean b d / (v + d^2) and the variance v / (v + d^2).
    For anchors v = floor + scatter^2, and the log scatter is linear in one of the coordinates.
    Following it removes the funnel between the scatter and the rest of the scale.
    """

    directions: np.ndarray  # (k, n), orthonormal, and zero at the scatter's coordinate
    singular_values: np.ndarray
    residuals: np.ndarray
    floor: float
    position: int = 0  # of the scatter, if there is one
    intercept: float = -np.inf  # of its logarithm
    slope: float = 0.0

    def __call__(self, x: np.ndarray) -> Mapped:
        position, intercept, slope = self.position, self.intercept, self.slope
        from_scatter = np.exp(2 * (intercept + slope * x[..., position, None]))
        variance = self.floor + from_scatter
        total = variance + self.singular_values**2
        mean, sd = self.residuals * self.singular_values / total, np.sqrt(variance / total)
        along = x @ self.directions.T

        def pullback(gradient: np.ndarray) -> np.ndarray:
            by_direction = self.directions @ gradient
            result = gradient + ((sd - 1) * by_direction) @ self.directions
            log_sd_slope = (1 / variance - 1 / total) / 2
            by_variance = by_direction * (along * sd * log_sd_slope - mean / total) + log_sd_slope
            result[position] += (by_variance * 2 * slope * from_scatter).sum()
            return result

        y = x + (mean + (sd - 1) * along) @ self.directions
        return y, np.log(sd).sum(axis=-1), pullback


class LogitShear(NamedTuple):
    """Make the other coordinates follow a fraction itself, where they had followed its logit.

    The logit is intercept + slope * x[position]. They move by `response` times what the tangent
    at `origin` misses of the log fraction. That coordinate stays, so the Jacobian is 1.
    """

    position: int
    intercept: float
    slope: float
    origin: float
    response: np.ndarray  # per unit of the coordinate, at the origin

    def __call__(self, x: np.ndarray) -> Mapped:
        start, logit = (
            self.intercept + self.slope * at for at in (self.origin, x[..., self.position])
        )
        change = (log_expit(logit) - log_expit(start)) / expit(-start)
        missed = (change - (logit - start)) / self.slope

        def pullback(gradient: np.ndarray) -> np.ndarray:
            result = gradient.copy()
            result[self.position] += (expit(-logit) / expit(-start) - 1) * (
                gradient @ self.response
            )
            return result

        return x + missed[..., None] * self.response, 0.0, pullback

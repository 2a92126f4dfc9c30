"""Build and refine the factor W, where W W' approximates the posterior's covariance."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from bayesops._errors import InputError
from bayesops.sgmcmc.kernels.factor import Factor, apply
from bayesops.sgmcmc.target import Target

LARGEST_DENSE = 1000
_ALWAYS_FULL_RANK = 64
_LOW_RANK = 32


def diagonal(scale: np.ndarray) -> Factor:
    size = scale.size
    return Factor(
        scale=np.array(scale, float),
        basis=np.empty((0, size)),
        gains=np.empty(0),
        adaptive=np.ones(size),
        axes=np.empty((0, 4), np.int64),
        spectrum=np.ones(size),
    )


def dense(root: np.ndarray) -> Factor:
    """The factor with W W' = root root', less directions that it would hardly stretch."""
    scale = np.linalg.norm(root, axis=1)
    directions, stretches, _ = np.linalg.svd(root / scale[:, None])
    keep = (np.abs(np.log(stretches)) > 0.15) | (scale.size <= _ALWAYS_FULL_RANK)
    return _stretched(scale, directions.T[keep], stretches[keep])


def _stretched(scale: np.ndarray, basis: np.ndarray, stretches: np.ndarray) -> Factor:
    return diagonal(scale)._replace(basis=np.ascontiguousarray(basis), gains=stretches - 1)


def _applied(factor: Factor, vectors: np.ndarray, transposed: bool) -> np.ndarray:
    result = np.array(vectors, float, order="C")
    for vector in result.reshape(-1, factor.scale.size):
        apply(factor, vector, transposed)
    return result


def colour(factor: Factor, offsets: np.ndarray) -> np.ndarray:
    """Map offsets from preconditioned coordinates to the model's."""
    return _applied(factor, offsets, False)


def whiten(factor: Factor, offsets: np.ndarray) -> np.ndarray:
    """The inverse of `colour`."""
    inverse = factor._replace(
        scale=1 / factor.scale,
        gains=1 / (1 + factor.gains) - 1,
        adaptive=1 / factor.adaptive,
        spectrum=1 / factor.spectrum,
    )
    return _applied(inverse, offsets, True)


def force(factor: Factor, gradients: np.ndarray) -> np.ndarray:
    """Gradients with respect to the preconditioned coordinates."""
    return _applied(factor, gradients, True)


def nearest_diagonal(factor: Factor) -> Factor:
    """Each scale is the geometric mean of the marginal and the conditional sd."""
    variances, squares = (1 + factor.gains) ** 2, factor.basis**2
    rest = np.maximum(1 - squares.sum(0), 0)
    marginal, precision = rest + variances @ squares, rest + (1 / variances) @ squares
    return diagonal(factor.scale * (marginal / precision) ** 0.25)


def refine(factor: Factor, offsets: np.ndarray, gradients: np.ndarray, full: bool) -> Factor:
    """Fit a new factor to centred draws and their centred gradients.

    The covariance is the geometric mean of the draws' and the inverse of the gradients'. For
    a Gaussian that is right even if the chains have not mixed. It is shrunk towards `factor`
    if `full`, and otherwise is a diagonal plus a few directions.
    """
    count, size = offsets.shape
    if not full:
        with np.errstate(all="ignore"):
            scale = np.sqrt(offsets.std(0) / gradients.std(0))
        scale = np.where(np.isfinite(scale) & (scale > 0), scale, factor.scale)
        factor = diagonal(np.clip(scale, factor.scale / 100, factor.scale * 100))
    draws, forces = whiten(factor, offsets), force(factor, gradients)
    if full:
        directions, stretches = _geometric_mean(draws, forces, size / count)
        return dense(colour(factor, directions * stretches[:, None]).T)

    span, _ = np.linalg.qr(np.concatenate([draws, forces]).T)
    directions, stretches = _geometric_mean(draws @ span, forces @ span, size / count)
    strength = np.abs(np.log(stretches))
    keep = [i for i in np.argsort(-strength)[:_LOW_RANK] if strength[i] > 0.35]
    return _stretched(factor.scale, directions[keep] @ span.T, stretches[keep])


def _geometric_mean(
    draws: np.ndarray, forces: np.ndarray, ridge: float
) -> tuple[np.ndarray, np.ndarray]:
    """Solve S cov(forces) S = cov(draws). Return S's eigenvectors and the eigenvalues' roots."""

    def covariance(vectors: np.ndarray) -> np.ndarray:
        return vectors.T @ vectors / len(vectors) + ridge * np.eye(vectors.shape[1])

    def power(matrix: np.ndarray, exponent: float) -> np.ndarray:
        values, vectors = np.linalg.eigh(matrix)
        return vectors * np.maximum(values, 1e-14 * values[-1]) ** exponent @ vectors.T

    root = power(covariance(draws), 0.5)
    values, vectors = np.linalg.eigh(root @ power(root @ covariance(forces) @ root, -0.5) @ root)
    return vectors.T, np.sqrt(np.clip(values, 1e-8, 1e8))


def smoothing(target: Target, sigmas: Mapping[Any, float] | None) -> dict[str, np.ndarray]:
    """The fields of a `Factor` that smooth the named variables over their own axes."""
    values = {name: value for value, name in target.names.items()}
    axes, spectrum = [], np.ones(target.size)
    for variable, sigma in (sigmas or {}).items():
        name = getattr(variable, "name", variable)
        if name not in values:
            raise InputError(
                f"Cannot smooth '{name}': the sampled free variables are {list(values)}."
            )
        shape, where = target.shapes[values[name]], target.slices[values[name]]
        roughness = np.zeros(shape)
        for axis, length in enumerate(shape):
            if length > 1 and sigma > 0 and roughness.size:
                inner = math.prod(shape[axis + 1 :])
                axes.append((where.start, math.prod(shape[:axis]), length, inner))
                eigenvalues = 2 - 2 * np.cos(2 * np.pi * np.arange(length) / length)
                roughness += eigenvalues.reshape(-1, *[1] * (len(shape) - axis - 1))
        spectrum[where] = (1 + sigma * roughness.ravel()) ** -0.5
    return {"axes": np.array(axes, np.int64).reshape(-1, 4), "spectrum": spectrum}

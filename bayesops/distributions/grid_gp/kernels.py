"""Evaluate PyMC's stationary kernels on a grid of lags."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import pytensor.tensor as pt
from pymc.gp import cov
from pytensor.graph import Constant
from pytensor.tensor import TensorLike, TensorVariable

from bayesops._internals.of_pymc import parts_of
from bayesops.ops.framework.layout import fold, unfold

type Part = cov.BaseCovariance | TensorLike  # sums and products also hold plain numbers


def covariance_at(kernel: cov.BaseCovariance, lags: Sequence[TensorLike]) -> TensorVariable:
    """The covariance with the origin, in float64, at each combination of the axes' lags."""
    axes = range(len(lags))
    mesh = [pt.expand_dims(lags[axis], [a for a in axes if a != axis]) for axis in axes]
    return pt.broadcast_arrays(_evaluate(kernel, mesh), *mesh)[0].astype("float64")


def _evaluate(part: Part, lags: Sequence[TensorVariable]) -> TensorVariable:
    if isinstance(part, cov.Covariance) and part.input_dim != len(lags):
        raise ValueError(
            f"The {type(part).__name__} kernel has input_dim={part.input_dim}, but needs "
            f"input_dim={len(lags)}: one for each axis of the grid."
        )
    match part:
        case cov.Add():
            return sum(_evaluate(term, lags) for term in parts_of(part))
        case cov.Prod():
            return math.prod(_evaluate(factor, lags) for factor in parts_of(part))
        case cov.Kron():
            return math.prod(_evaluate(factor, own) for factor, own in kron_factors(part, lags))
        case cov.Exponentiated():
            return _evaluate(part.kernel, lags) ** part.power
        case cov.Constant():
            return as_scalar(part.c)
        case cov.WhiteNoise():
            return as_scalar(part.sigma) ** 2 * math.prod(pt.eq(lag, 0) for lag in lags)
        case cov.Cosine() if type(part) is cov.Cosine and part.n_dims == 1:
            # PyMC guards a root with 1e-12, which is enough to give this one negative eigenvalues.
            return pt.cos(2 * np.pi * lags[part.active_dims[0]] / as_scalar(part.ls))
        case cov.Stationary() if _depends_on_distance_alone(part):
            return part.full_from_distance(_squared_distance(part, lags), squared=True)
        case cov.Stationary() | cov.WrappedPeriodic() | cov.Circular():
            mesh = pt.broadcast_arrays(*lags)
            points = fold(pt.stack(mesh, axis=-1), mesh[0].ndim, 1)
            return unfold(part(points, np.zeros((1, len(lags))))[:, 0], mesh[0], mesh[0].ndim)
        case cov.BaseCovariance():
            raise ValueError(
                f"GridGP needs a stationary kernel, and {type(part).__name__} is not one. Use "
                "pm.gp.Latent for it, or derive your own kernel from pm.gp.cov.Stationary."
            )
    return as_scalar(part)


def kron_factors[T](kernel: cov.Kron, axes: Sequence[T]) -> Iterator[tuple[Part, Sequence[T]]]:
    start = 0
    for factor, count in zip(parts_of(kernel), kernel.input_dims, strict=True):
        yield factor, axes[start : start + count]
        start += count


def as_scalar(value: TensorLike) -> TensorVariable:
    tensor = pt.as_tensor_variable(value)
    if not all(tensor.broadcastable):
        raise ValueError(
            f"GridGP needs a stationary kernel, but this one holds an array of shape "
            f"{tensor.type.shape} where a scalar belongs. Scale the field itself instead."
        )
    return tensor.squeeze()


def _depends_on_distance_alone(kernel: cov.Stationary) -> bool:
    methods = ("__call__", "full", "square_dist")
    return all(getattr(type(kernel), name) is getattr(cov.Stationary, name) for name in methods)


def _squared_distance(kernel: cov.Stationary, lags: Sequence[TensorVariable]) -> TensorVariable:
    """In length scales. PyMC's own goes through matrix products, which cost several times more."""
    squares = [pt.square(lags[axis]) for axis in kernel.active_dims]
    inverses = inverse_squared_scales(kernel)
    if all(kernel.ls.broadcastable):
        return sum(squares) * inverses[0]
    return sum(square * inverse for square, inverse in zip(squares, inverses, strict=True))


def inverse_squared_scales(kernel: cov.Stationary) -> list[TensorVariable]:
    """1 / ls^2 for each of the kernel's active axes."""
    inverse, count = 1 / pt.square(kernel.ls.astype("float64")), kernel.n_dims
    if all(inverse.broadcastable):
        return [inverse.squeeze()] * count
    if inverse.type.shape not in ((count,), (None,)):
        raise ValueError(
            f"ls has shape {inverse.type.shape}, but must be a scalar or have one entry for each "
            f"of the kernel's {count} axes."
        )
    inverse = pt.specify_shape(inverse, count)
    return [inverse[i] for i in range(count)]


def periods_of(part: Part, axes: Sequence[int]) -> Iterator[tuple[int, float | None]]:
    """Each axis along which a part of the kernel repeats, and the period if it is fixed."""
    match part:
        case cov.Combination():
            for inner in parts_of(part):
                yield from periods_of(inner, axes)
        case cov.Kron():
            for factor, own in kron_factors(part, axes):
                yield from periods_of(factor, own)
        case cov.Exponentiated():
            yield from periods_of(part.kernel, axes)
        case cov.Periodic() | cov.WrappedPeriodic():
            yield from _by_axis(part, axes, part.period)
        case cov.Cosine():
            yield from _by_axis(part, axes, part.ls)
        case cov.Circular():
            yield from _by_axis(part, axes, part.c, times=2)


def _by_axis(
    kernel: cov.Covariance, axes: Sequence[int], period: TensorLike, times: int = 1
) -> Iterator[tuple[int, float | None]]:
    known = pt.as_tensor_variable(period)
    for position, column in enumerate(kernel.active_dims):
        if isinstance(known, Constant):
            yield axes[column], times * float(np.broadcast_to(known.data, kernel.n_dims)[position])
        else:
            yield axes[column], None

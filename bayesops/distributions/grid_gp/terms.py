"""Split a kernel into a sum of terms, each a product of factors along some of the axes."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pytensor.tensor as pt
from pymc.gp import cov
from pytensor.graph import Constant
from pytensor.tensor import TensorLike, TensorVariable

from bayesops._internals.of_pymc import parts_of
from bayesops.distributions.grid_gp.gaussians import Gaussians, as_gaussians, white_noise
from bayesops.distributions.grid_gp.grid import Grid
from bayesops.distributions.grid_gp.kernels import (
    Part,
    as_scalar,
    covariance_at,
    kron_factors,
    periods_of,
)

type Lags = Sequence[np.ndarray]  # along each axis of the grid, in cells

_PERIODIC = (cov.Periodic, cov.WrappedPeriodic, cov.Cosine, cov.Circular)


@dataclass(frozen=True)
class Factor:
    axes: frozenset[int]  # along which it varies
    covariance: Callable[[Lags], TensorVariable]  # at each combination of the lags
    gaussians: Gaussians | None = None
    cycle: int | None = None  # the cells after which it repeats, if it has one axis


@dataclass(frozen=True)
class Term:
    scale: TensorVariable
    factors: tuple[Factor, ...] = ()


def terms_of(kernel: cov.BaseCovariance, grid: Grid) -> list[Term]:
    return _expand(kernel, range(len(grid.shape)), grid)


def as_one_term(kernel: cov.BaseCovariance, grid: Grid) -> Term:
    axes = range(len(grid.shape))
    return _term([Factor(frozenset(axes), partial(_covariance, kernel, axes, grid))], grid)


def _expand(part: Part, axes: Sequence[int], grid: Grid) -> list[Term]:
    """`axes` are the grid's for the part's input columns."""
    match part:
        case cov.Add():
            return [term for inner in parts_of(part) for term in _expand(inner, axes, grid)]
        case cov.Prod():
            return _multiply([_expand(inner, axes, grid) for inner in parts_of(part)])
        case cov.Kron():
            return _multiply([_expand(inner, own, grid) for inner, own in kron_factors(part, axes)])
        case cov.Exponentiated() if _whole_power(part.power):
            if not as_gaussians(part.kernel, part.power, axes, grid.spacing):
                return _multiply([_expand(part.kernel, axes, grid)] * _whole_power(part.power))
        case cov.Constant():
            return [Term(as_scalar(part.c).astype("float64"))]
        case cov.WhiteNoise():
            white = _term([_single_gaussian(white_noise(axis), axis) for axis in axes], grid)
            return [replace(white, scale=as_scalar(part.sigma).astype("float64") ** 2)]
    if isinstance(part, cov.Covariance):
        return [_term(_factors(part, axes, grid), grid)]
    return [Term(as_scalar(part).astype("float64"))]


def _whole_power(power: TensorLike) -> int:
    """2 or 3, or else 0. Higher ones would multiply out to too many terms."""
    known = pt.as_tensor_variable(power)
    return int(known.data) if isinstance(known, Constant) and float(known.data) in (2, 3) else 0


def _multiply(sums: Sequence[Sequence[Term]]) -> list[Term]:
    return [
        Term(math.prod(t.scale for t in chosen), sum((t.factors for t in chosen), ()))
        for chosen in itertools.product(*sums)
    ]


def _term(factors: Sequence[Factor], grid: Grid) -> Term:
    """Nothing varies along an axis of one cell, so a factor with only those is a number."""
    long_axes = {axis for axis, cells in enumerate(grid.shape) if cells > 1}
    scale, origin = pt.constant(1.0, dtype="float64"), [np.zeros(1)] * len(grid.shape)
    for factor in factors:
        if not factor.axes & long_axes:
            scale *= factor.covariance(origin).squeeze()
    varying = (replace(f, axes=f.axes & long_axes) for f in factors if f.axes & long_axes)
    return Term(scale, tuple(varying))


def _factors(kernel: cov.Covariance, axes: Sequence[int], grid: Grid) -> list[Factor]:
    is_power = isinstance(kernel, cov.Exponentiated)
    base, power = (kernel.kernel, kernel.power) if is_power else (kernel, None)
    gaussians = as_gaussians(base, power, axes, grid.spacing)
    if gaussians and type(base) is cov.ExpQuad:
        return [_single_gaussian(gaussians, axis) for axis in gaussians.precisions]
    covariance = partial(_covariance, kernel, axes, grid)
    # With several axes, Periodic is the product of one for each.
    if type(base) is cov.Periodic or (type(base) in _PERIODIC and base.n_dims == 1):
        return [
            Factor(frozenset([a]), partial(_along, a, covariance), cycle=grid.cycle(a, period))
            for a, period in periods_of(base, axes)
        ]
    # PyMC's combinations leave white noise out of their active_dims.
    active = (
        base.active_dims if isinstance(base, (cov.Stationary, *_PERIODIC)) else range(len(axes))
    )
    return [Factor(frozenset(axes[column] for column in active), covariance, gaussians)]


def _along(axis: int, covariance: Callable[[Lags], TensorVariable], lags: Lags) -> TensorVariable:
    return covariance([own if a == axis else np.zeros(1) for a, own in enumerate(lags)])


def _single_gaussian(gaussians: Gaussians, axis: int) -> Factor:
    """Its factor along that axis."""
    precision = gaussians.precisions[axis]
    covariance = partial(_gaussian_covariance, precision[0], axis)
    return Factor(frozenset([axis]), covariance, replace(gaussians, precisions={axis: precision}))


def _gaussian_covariance(precision: TensorVariable, axis: int, lags: Lags) -> TensorVariable:
    return pt.exp(-0.5 * precision * np.square(np.ix_(*lags)[axis].astype(float)))


def _covariance(kernel: Part, axes: Sequence[int], grid: Grid, lags: Lags) -> TensorVariable:
    values = covariance_at(kernel, [pt.constant(lags[a] * grid.spacing[a]) for a in axes])
    return pt.expand_dims(values, [axis for axis in range(len(lags)) if axis not in axes])

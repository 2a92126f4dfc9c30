"""PyMC's decaying kernels as weighted sums of Gaussians.

Each is the mean of a Gaussian whose precision, or variance, has a gamma distribution. The trapezoid
rule in its logarithm gives the sum, to about 1e-9 at every distance.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pytensor.tensor as pt
from pymc.gp import cov
from pytensor.tensor import TensorLike, TensorVariable

from bayesops.distributions.grid_gp.kernels import inverse_squared_scales
from bayesops.distributions.grid_gp.profiles import fit_gaussians

# Each Matern kernel's smoothness, its length scale in those that PyMC is given, and its terms.
_MATERNS = {
    cov.Exponential: (0.5, 2, 80),
    cov.Matern12: (0.5, 1, 80),
    cov.Matern32: (1.5, 1, 44),
    cov.Matern52: (2.5, 1, 32),
}
_RATQUAD_TERMS = 96  # down to precisions of 1e-18 of the largest
_ROOT_GUARD = 1e-12  # PyMC adds it to a squared distance before it takes the root
_WHITE_PRECISION = 2000.0  # the covariance at lag one underflows to zero


@dataclass(frozen=True)
class Gaussians:
    """sum_q weights[q] * prod_axis exp(-precisions[axis][q] * lag[axis]^2 / 2), in cells."""

    count: int
    weights: TensorVariable
    precisions: Mapping[int, TensorVariable]

    def times(self, other: "Gaussians") -> "Gaussians":
        def pairs(axis: int) -> TensorVariable:
            left, right = (g.precisions.get(axis, np.zeros(g.count)) for g in (self, other))
            return (left[:, None] + right).ravel()

        weights = pt.outer(self.weights, other.weights).ravel()
        axes = self.precisions.keys() | other.precisions.keys()
        return Gaussians(self.count * other.count, weights, {axis: pairs(axis) for axis in axes})


def white_noise(axis: int) -> Gaussians:
    return Gaussians(1, pt.ones(1, "float64"), {axis: pt.constant(np.full(1, _WHITE_PRECISION))})


def as_gaussians(
    kernel: cov.Covariance, power: TensorLike | None, axes: Sequence[int], spacing: Sequence[float]
) -> Gaussians | None:
    """The kernel to that power, if it has this form. `axes` are the grid's for its columns."""
    kind = type(kernel)  # a subclass may be anything
    exponent = pt.as_tensor_variable(1 if power is None else power).astype("float64")
    if kind is cov.ExpQuad:
        count, weights, rates = 1, pt.ones(1, "float64"), exponent[None]
    elif kind is cov.RatQuad:
        alpha, count = (
            pt.as_tensor_variable(kernel.alpha).astype("float64").squeeze(),
            _RATQUAD_TERMS,
        )
        weights, ratios = _gamma_rule(alpha * exponent, count)
        rates = exponent * ratios
    elif kind in _MATERNS and (power is None or _MATERNS[kind][0] == 0.5):
        smoothness, stretch, count = _MATERNS[kind]
        weights, ratios = _gamma_rule(pt.constant(smoothness, dtype="float64"), count)
        rates = pt.square(exponent / stretch) / ratios
        weights *= pt.exp(-0.5 * _ROOT_GUARD * rates)
    elif isinstance(kernel, cov.Stationary) and (fit := fit_gaussians(kernel, exponent)):
        count, (weights, rates) = len(fit[0]), (pt.constant(row, dtype="float64") for row in fit)
    else:
        return None
    scales = zip(kernel.active_dims, inverse_squared_scales(kernel), strict=True)
    precisions = {axes[i]: rates * (inverse * spacing[axes[i]] ** 2) for i, inverse in scales}
    return Gaussians(count, weights, precisions)


def _gamma_rule(shape: TensorVariable, count: int) -> tuple[TensorVariable, TensorVariable]:
    """Weights and nodes for a gamma distribution of mean one, from its upper tail downwards."""
    step = 0.46 / pt.sqrt(1 + shape / 4.5)  # the error is about exp(-pi^2 / step) for a small shape
    top = pt.log1p(math.sqrt(2 * 20) / pt.sqrt(shape) + 20 / shape)  # the tail is under exp(-20)
    logs = top - step * np.arange(count)
    weights = pt.exp(shape * (logs - pt.expm1(logs)))
    # Those below the last node would fall geometrically, and it stands for them all.
    weights *= pt.where(np.arange(count) == count - 1, -1 / pt.expm1(-shape * step), 1)
    return weights / weights.sum(), pt.exp(logs)

"""Integrate a field out of observations with normal noise, and draw it given them.

The sampler meets only the marginal likelihood of the kernel's parameters. The field is a draw from
its prior, moved by the regression on what that draw would have observed (Matheron's rule). So its
free variables stay independent standard normals, however small the noise is.
"""

import math
from dataclasses import dataclass

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.dist_math import check_parameters
from pymc.gp.cov import BaseCovariance
from pytensor.graph import Constant, Variable
from pytensor.tensor import TensorLike, TensorVariable

from bayesops.distributions.grid_gp.bases import JITTER
from bayesops.distributions.grid_gp.grid import Grid, Shape
from bayesops.distributions.grid_gp.kernels import covariance_at
from bayesops.ops.field.levinson_op import ToeplitzLogp
from bayesops.ops.field.toeplitz_op import toeplitz
from bayesops.ops.fourier.filter_op import apply_gain
from bayesops.ops.fourier.transforms import rfft

_MOST_SCATTERED = 5000  # their matrix takes 0.2 GB, and a gradient some seconds


@dataclass(frozen=True)
class Observations:
    values: np.ndarray  # (*outputs, points)
    cells: np.ndarray  # (axes, points)
    sigma: TensorVariable

    @property
    def are_evenly_spaced(self) -> bool:
        """Their covariance matrix is then Toeplitz."""
        return not np.diff(self.cells, n=2).any()


def read_observations(
    observed: TensorLike | None, sigma: TensorLike | None, cells: np.ndarray, outputs: Shape
) -> Observations:
    """`cells` has an index for each axis of the grid, and then the shape of one output."""
    if observed is None or sigma is None:
        raise ValueError("Pass observed together with sigma, the sd of its normal noise.")
    if isinstance(observed, Variable) and not isinstance(observed, Constant):
        raise TypeError(
            "observed must be an array. For an unknown level, add pm.gp.cov.Constant to the "
            "kernel. For data that change, leave out observed, and pass the field to pm.Normal."
        )
    given = observed.data if isinstance(observed, Constant) else observed
    values = np.ma.filled(np.ma.asarray(given, float), np.nan)
    if values.shape != (shape := (*outputs, *cells.shape[1:])):
        raise ValueError(
            f"observed has shape {values.shape}, but the field has shape {shape}. Fill the cells "
            "that have no data with NaN."
        )
    values = values.reshape((math.prod(outputs), -1))
    is_seen = ~np.isnan(values)
    if np.isinf(values).any() or not is_seen.any():
        raise ValueError("observed must hold finite values, and NaN only where there are no data.")
    if (is_seen != is_seen[0]).any():
        raise ValueError(
            "The outputs in observed have NaN in different cells. Call prior once for each output."
        )
    sd = pt.as_tensor_variable(sigma).astype("float64")
    if not all(sd.broadcastable):
        raise ValueError(f"sigma must be a scalar, but has shape {sd.type.shape}.")
    if isinstance(sigma, int | float | np.number) and not 0 <= sigma < np.inf:
        raise ValueError(f"sigma is {sigma}, but must be finite and not negative.")
    seen = values[:, is_seen[0]].reshape((*outputs, -1))
    found = Observations(seen, cells.reshape((len(cells), -1))[:, is_seen[0]], sd.squeeze())
    if is_seen[0].sum() > _MOST_SCATTERED and not found.are_evenly_spaced:
        raise ValueError(
            f"observed has {is_seen[0].sum():,} points that are not evenly spaced along one line, "
            f"and their dense matrix is limited to {_MOST_SCATTERED:,}. Leave out observed, and "
            "pass the field to pm.Normal."
        )
    return found


def condition(
    name: str, field: TensorVariable, data: Observations, kernel: BaseCovariance, grid: Grid
) -> TensorVariable:
    """Add the data's marginal likelihood to the model, and return the grid's field given them."""
    lags = [np.arange(n) for n in grid.shape]
    if grid.is_periodic:
        lags = [np.minimum(own, len(own) - own) for own in lags]
    distances = [pt.constant(own * step) for own, step in zip(lags, grid.spacing, strict=True)]
    covariance = pt.specify_shape(covariance_at(kernel, distances), grid.shape)
    noise_variance = pt.square(data.sigma) + JITTER * covariance.ravel()[0]
    noise = pt.sqrt(noise_variance) * pm.Normal(f"{name}_noise_", shape=data.values.shape)
    count, label = data.cells.shape[1], f"{name}_observed"
    residuals = (data.values - field[(..., *data.cells)] - noise).reshape((-1, count))
    if data.are_evenly_spaced:
        column = covariance[tuple(abs(data.cells - data.cells[:, :1]))][0].inc(noise_variance)
        pm.CustomDist(
            label,
            column,
            dist=_toeplitz_normal,
            logp=_toeplitz_logp,
            signature="(n)->(n)",
            observed=data.values,
            class_name="ToeplitzNormal",
        )
        weights = ToeplitzLogp(device="cpu")(column, residuals)[1]
    else:
        offsets = abs(data.cells[:, :, None] - data.cells[:, None])
        matrix = covariance.ravel()[np.ravel_multi_index(tuple(offsets), grid.shape)]
        factor = pt.linalg.cholesky(matrix + noise_variance * pt.eye(count))
        pm.MvNormal(label, np.zeros(count), chol=factor, observed=data.values)
        weights = pt.linalg.cho_solve((factor, True), residuals.T).T
    shift = _spread(weights, data.cells, covariance)
    return field + shift.reshape((*data.values.shape[:-1], *grid.shape)).astype(field.dtype)


def _spread(
    weights: TensorVariable, cells: np.ndarray, covariance: TensorVariable
) -> TensorVariable:
    """Each cell's covariances with the points, times their weights, by FFT on twice the grid."""
    shape = covariance.type.shape
    doubled, axes = [2 * n for n in shape], range(1, len(shape) + 1)
    lags = [np.r_[:n, 0, n - 1 : 0 : -1] for n in shape]  # no two cells are n apart
    gain = rfft(covariance[np.ix_(*lags)][None], tuple(axes), device="cpu")[0]
    placed = pt.zeros((weights.shape[0], *doubled), "float64")[(slice(None), *cells)].inc(weights)
    return apply_gain(placed, gain, None, axes)[(..., *map(slice, shape))]


def _toeplitz_normal(column: TensorVariable, size: TensorVariable) -> TensorVariable:
    return pm.MvNormal.dist(0.0, toeplitz(column.ravel()), size=size)


def _toeplitz_logp(value: TensorVariable, column: TensorVariable) -> TensorVariable:
    lines = value.astype("float64").reshape((-1, value.shape[-1]))
    logp = ToeplitzLogp(device="cpu")(column.ravel(), lines)[0].reshape(value.shape[:-1])
    return check_parameters(logp, ~pt.isnan(logp), msg="the kernel is a covariance")

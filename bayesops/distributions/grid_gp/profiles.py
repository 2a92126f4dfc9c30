"""Find the sum of Gaussians behind a kernel that has no formula for it, such as a user's own.

A function of distance that is a covariance in any number of dimensions is such a sum (Schoenberg).
If only its length scale can vary, one fit of the weights holds at every length scale.
"""

import copy
from functools import lru_cache

import numpy as np
import pytensor.tensor as pt
from pymc.gp import cov
from pytensor.graph import Constant
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor import TensorVariable
from scipy import optimize

from bayesops.distributions.grid_gp.embedding import INTERPRETED

_TOLERANCE = 3e-8  # of the variance, well under the error of the waves
_DISTANCES = np.append(0, np.geomspace(1e-8, 1e8, 1600))  # in length scales
_RATES = np.exp(np.arange(-40, 36, 0.25))  # a step of 0.46 is enough for PyMC's own kernels


def fit_gaussians(
    kernel: cov.Stationary, exponent: TensorVariable
) -> tuple[np.ndarray, np.ndarray] | None:
    """The weights, and the precisions at a length scale of one, if the kernel has that form."""
    rng, count = np.random.default_rng(0), kernel.n_dims
    profile = _values(kernel, exponent, np.ones(count), np.eye(count)[0])
    # It must depend on the point and the length scales through the scaled distance alone.
    other = _values(
        kernel, exponent, rng.uniform(2, 9, count), rng.random((len(_DISTANCES), count))
    )
    if profile is None or other is None or not np.isfinite(profile).all():
        return None
    slack = _TOLERANCE * profile[0]
    if slack <= 0 or np.diff(profile).max() > slack or not abs(other - profile).max() <= slack:
        return None
    fit = _fit(tuple(profile / profile[0]))
    return fit and (profile[0] * fit[0], fit[1])


def _values(
    kernel: cov.Stationary, exponent: TensorVariable, ls: np.ndarray, directions: np.ndarray
) -> np.ndarray | None:
    """At `_DISTANCES` in those directions, unless another of its parameters can vary."""
    scaled, points = copy.copy(kernel), np.zeros((len(_DISTANCES), kernel.input_dim))
    scales = np.full(kernel.ls.type.shape, ls[0]) if all(kernel.ls.broadcastable) else ls
    scaled.ls = pt.constant(scales, dtype="float64")
    units = directions / np.linalg.norm(directions, axis=-1, keepdims=True)
    points[:, kernel.active_dims] = _DISTANCES[:, None] * units * scales
    values = scaled(points, points[:1])[:, 0] ** exponent
    if not all(isinstance(root, Constant) for root in graph_inputs([values])):
        return None
    with np.errstate(all="ignore"):
        return values.eval(mode=INTERPRETED)


@lru_cache(maxsize=8)
def _fit(values: tuple[float, ...]) -> tuple[np.ndarray, np.ndarray] | None:
    """On every other distance, so that the rest test the fit."""
    profile, gaussians = np.array(values), np.exp(-0.5 * np.outer(_DISTANCES**2, _RATES))
    rounded = profile[::2].round(9)  # or the solver goes round in circles after the last digits
    try:
        weights, _ = optimize.nnls(gaussians[::2], rounded, maxiter=30 * len(_RATES))
    except RuntimeError:
        return None
    weights[weights < _TOLERANCE / len(_RATES)] = 0
    if abs(gaussians @ weights - profile).max() > _TOLERANCE:
        return None
    return weights[weights > 0], _RATES[weights > 0]

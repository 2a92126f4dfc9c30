"""The Laplace approximation: a Gaussian with the curvature at the centre."""

from collections.abc import Callable
from enum import Enum
from functools import partial
from typing import NamedTuple

import numpy as np

from bayesops.sgmcmc import estimators, preconditioners
from bayesops.sgmcmc.kernels.factor import Factor
from bayesops.sgmcmc.options import Options
from bayesops.sgmcmc.target import Target
from bayesops.sgmcmc.tuning import blocks, lbfgs
from bayesops.sgmcmc.tuning.budget import Budget
from bayesops.sgmcmc.tuning.hessian import Hessian, inverse_root
from bayesops.sgmcmc.tuning.variational import ExpectedLogDensity, MeanField

_LARGEST_ALWAYS_DENSE = 100  # parameters; up to here the whole Hessian is cheap
_MOST_ROUNDS = 4  # each takes a new Hessian, and Newton's method needs few if it works at all
_ROWS_PER_PARAMETER = 50  # keeps the error of a Hessian from some rows well below its size
_WORK_PER_HESSIAN = 2e9  # a preconditioner need not be exact, so large data are subsampled


class Structure(Enum):
    DENSE = "dense"
    BLOCKS = "block"  # a block for each group, and the directions that tie groups together
    LOW_RANK = "low-rank"  # a diagonal; only pilot chains can find its few directions


class Geometry(NamedTuple):
    structure: Structure
    factor: Factor
    span: np.ndarray | None = None  # with blocks: the subspace in which they are corrected


class Laplace(NamedTuple):
    centre: np.ndarray
    geometry: Geometry
    is_proper: bool  # whether the curvature was found, and is positive


def approximate(
    target: Target,
    options: Options,
    fit: MeanField,
    start: np.ndarray,
    budget: Budget,
    rng: np.random.Generator,
) -> Laplace:
    """Alternate between the curvature and Newton-like steps, which move the centre on all rows."""
    expected, mean, sd = ExpectedLogDensity(target, target.n_rows, rng), fit.mean, fit.sd
    for _ in range(30):  # rows that the fit did not see may rule some offsets out
        if np.isfinite(expected(mean, sd)[0]):
            break
        mean, sd = (mean + start) / 2, sd / 2

    keep_going = budget.allowance(0.5)
    for _ in range(_MOST_ROUNDS):
        found = _at(target, options, mean, sd, budget, rng)
        factor, previous = found.geometry.factor, mean
        mean, _ = lbfgs.maximise(
            lambda mean: expected(mean, sd)[:2], mean, partial(_covariance, factor), 30, keep_going
        )
        has_settled = np.abs(preconditioners.whiten(factor, mean - previous)).max() < 1
        if has_settled or found.geometry.structure is Structure.LOW_RANK or not keep_going():
            break
    return found._replace(centre=mean)


def _covariance(factor: Factor, _: np.ndarray, vector: np.ndarray) -> np.ndarray:
    return preconditioners.colour(factor, preconditioners.force(factor, vector))


def _at(
    target: Target,
    options: Options,
    mean: np.ndarray,
    sd: np.ndarray,
    budget: Budget,
    rng: np.random.Generator,
) -> Laplace:
    """Blocks if the Hessian has them; else a dense matrix if that is small enough."""

    def hessian(products: int) -> Hessian:
        """On as many rows as this number of products can afford."""
        work = min(_WORK_PER_HESSIAN, budget.work_left / 5) / products
        n_rows = max(int(work / target.cost.per_row), _ROWS_PER_PARAMETER * target.size)
        return Hessian(target, mean, sd, *estimators.some_rows(target, n_rows, rng), budget.report)

    is_demanded = options.preconditioner == "laplace"
    if target.size > _LARGEST_ALWAYS_DENSE and not (is_demanded or options.smoothing):
        keep_going: Callable[[], bool] = budget.allowance(0.2)
        if found := blocks.approximate(target, hessian(blocks.TYPICAL_PRODUCTS), keep_going, rng):
            factor, span, is_positive = found
            return Laplace(mean, Geometry(Structure.BLOCKS, factor, span), is_positive)

    diagonal = preconditioners.diagonal(sd)
    least_work = target.size * target.cost.of(min(target.n_rows, _ROWS_PER_PARAMETER * target.size))
    is_affordable = target.size <= _LARGEST_ALWAYS_DENSE or least_work < budget.work_left / 2
    if not (is_demanded or (target.size <= preconditioners.LARGEST_DENSE and is_affordable)):
        return Laplace(mean, Geometry(Structure.LOW_RANK, diagonal), False)
    matrix = hessian(target.size).times(np.eye(target.size), diagonal)
    if not (np.isfinite(matrix).all() and matrix.any()):
        return Laplace(mean, Geometry(Structure.DENSE, diagonal), False)
    root, is_positive = inverse_root(matrix)
    factor = preconditioners.dense(sd[:, None] * root)
    return Laplace(mean, Geometry(Structure.DENSE, factor), is_positive)

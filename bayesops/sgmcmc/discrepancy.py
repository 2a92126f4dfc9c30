"""Measure a sampler's bias with the kernel Stein discrepancy."""

import numpy as np
from pymc import Model, modelcontext
from pymc.pytensorf import compile as compile_graph
from pytensor.graph import Variable
from pytensor.graph.replace import graph_replace
from xarray import Dataset, DataTree

from bayesops._errors import InputError
from bayesops._wording import whole_number
from bayesops.sgmcmc.datasets import free_variable_draws
from bayesops.sgmcmc.target import Target


def kernel_stein_discrepancy(
    idata: DataTree | Dataset,
    *,
    model: Model | None = None,
    max_draws: int = 1000,
    relative: bool = False,
) -> float:
    """Measure how far draws are from the model's posterior, without any reference draws.

    It compares the draws with the exact gradient of the log density at each of them, through
    the inverse multiquadric kernel (Gorham and Mackey, 2017), on unconstrained variables
    whitened by the draws' covariance. Smaller is better. It falls towards zero as correct
    draws are added, but stalls for biased ones. It cannot see a mode that was never visited.

    Parameters
    ----------
    idata
        The result of any sampler, or its posterior group, with every free variable.
    model
        Optional inside a `with` block. One with `pm.Minibatch` is evaluated on all its rows.
    max_draws
        At most this many draws are used, evenly spaced. Each costs a pass over the data.
    relative
        Divide by the value that as many exact, independent draws would give. The result is
        then about 1 for a perfect sampler, and rises with bias and with autocorrelation.

    References
    ----------
    Gorham and Mackey (2017). Measuring sample quality with kernels.

    Examples
    --------
    >>> import arviz as az, numpy as np, pymc as pm, bayesops as bo
    >>> with pm.Model() as model:
    ...     _ = pm.Normal("x")
    >>> exact = np.random.default_rng(0).normal(size=(1, 500))
    >>> good, biased = (az.from_dict({"posterior": {"x": x}}) for x in (exact, exact + 0.5))
    >>> bo.kernel_stein_discrepancy(good, model=model, relative=True) < 2
    True
    >>> bo.kernel_stein_discrepancy(biased, model=model, relative=True) > 5
    True
    """
    model = modelcontext(model)
    whole_number("max_draws", max_draws, least=2)
    point = model.initial_point(0)
    target = Target(model, point)
    positions = _unconstrained_draws(model, target, idata, max_draws)
    scores = np.array([target.evaluate(position)[1] for position in positions])
    if not (finite := np.isfinite(positions + scores).all(1)).all():
        raise InputError(
            f"At one of the draws, {target.blame(positions[finite.argmin()])}. "
            "Check that they come from this model."
        )
    stein = _stein_kernel(*_whiten(positions, scores))
    return float(np.sqrt(max(stein.sum(), 0) / (np.trace(stein) if relative else stein.size)))


def _unconstrained_draws(
    model: Model, target: Target, idata: DataTree | Dataset, max_draws: int
) -> np.ndarray:
    arrays = free_variable_draws(model, idata)
    chains, draws = arrays[0].shape[:2]
    if chains * draws < 2:
        raise InputError("The discrepancy needs at least two draws.")
    chosen = np.linspace(0, chains * draws - 1, min(max_draws, chains * draws)).astype(int)

    inputs = {rv: rv.type() for rv in model.free_RVs}
    outputs = [
        rv if (t := model.rvs_to_transforms[rv]) is None else t.forward(rv, *rv.owner.inputs)
        for rv in model.free_RVs
    ]
    forward = compile_graph(
        list(inputs.values()),
        [inputs.get(output, output) for output in _replaced(outputs, inputs)],
        mode="FAST_COMPILE",
        allow_input_downcast=True,
    )
    positions = []
    for chain, draw in zip(*np.divmod(chosen, draws), strict=True):
        with np.errstate(all="ignore"):
            values = forward(*(array[chain, draw] for array in arrays))
        positions.append(target.flatten(dict(zip(target.shapes, values, strict=True))))
    return np.array(positions)


def _replaced(outputs: list[Variable], inputs: dict[Variable, Variable]) -> list[Variable]:
    return graph_replace([output.copy() for output in outputs], inputs, strict=False)


def _whiten(positions: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Give the draws unit variance, and no correlation if there are enough to measure it."""
    count, size = positions.shape
    sd = np.where(np.ptp(positions, axis=0) > 0, positions.std(0), 1.0)
    positions, scores = (positions - positions.mean(0)) / sd, scores * sd
    if count >= 4 * size:
        variances, directions = np.linalg.eigh(positions.T @ positions / count)
        sd = np.sqrt(np.where(variances > 1e-12, variances, 1.0))
        positions, scores = positions @ directions / sd, scores @ directions * sd
    return positions, scores


def _stein_kernel(positions: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """The Stein kernel of k(x, y) = (1 + |x - y|^2 / size)^-1/2, for each pair of draws."""
    size = positions.shape[1]

    def between(left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """(left[i] - left[j]) . (right[i] - right[j])"""
        products = left @ right.T
        return np.add.outer(products.diagonal(), products.diagonal()) - products - products.T

    distance = np.maximum(between(positions, positions), 0) / size
    k = (1 + distance) ** -0.5
    return (
        k * (scores @ scores.T)
        + k**3 * (1 + between(scores, positions) / size)
        - 3 * k**5 * distance / size
    )

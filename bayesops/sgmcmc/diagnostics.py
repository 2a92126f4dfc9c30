"""Checks on the bias of approximate samplers."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from pymc import modelcontext
from pymc.pytensorf import compile as compile_graph
from pytensor.graph.replace import graph_replace

from bayesops._errors import InputError
from bayesops.sgmcmc import calibration
from bayesops.sgmcmc.chains import Chain
from bayesops.sgmcmc.options import check_count
from bayesops.sgmcmc.target import Target

_TOLERATED_INFLATION = 0.1


def kernel_stein_discrepancy(
    idata: Any, *, model: Any = None, max_draws: int = 1000, relative: bool = False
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
    """
    model = modelcontext(model)
    check_count("max_draws", max_draws, least=2)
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


def _unconstrained_draws(model: Any, target: Target, idata: Any, max_draws: int) -> np.ndarray:
    posterior = idata["posterior"] if "posterior" in getattr(idata, "children", ()) else idata
    if missing := [rv.name for rv in model.free_RVs if rv.name not in posterior]:
        raise InputError(f"The posterior lacks {missing}. Record every free variable.")
    arrays = [posterior[rv.name].transpose("chain", "draw", ...).values for rv in model.free_RVs]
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
        try:
            with np.errstate(all="ignore"):
                values = forward(*(array[chain, draw] for array in arrays))
        except TypeError as error:
            raise InputError(f"The draws do not have the model's shapes: {error}") from None
        point = dict(zip(target.shapes, values, strict=True))
        if wrong := [target.names[n] for n, v in point.items() if v.shape != target.shapes[n]]:
            raise InputError(f"The draws of {wrong} do not have the model's shapes.")
        positions.append(target.flatten(point))
    return np.array(positions)


def _replaced(outputs: list[Any], inputs: dict[Any, Any]) -> list[Any]:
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


def noise_inflation(
    chains: Sequence[Chain], draws: np.ndarray, step_sizes: np.ndarray, rng: np.random.Generator
) -> float:
    """Estimate the fraction by which gradient noise has widened the draws, where it is worst."""
    worst = int(step_sizes.mean(1).argmax())
    chain, options = chains[worst], chains[worst].options
    points = draws.reshape(-1, draws.shape[-1])
    points = points[rng.permutation(len(points))[:2000]]
    with np.errstate(all="ignore"):
        noise = calibration.gradient_noise(
            chain.target, chain.plan.estimator, chain.factor, points, rng
        )
    step = options.to_step(step_sizes[worst].mean())
    return calibration.sd_inflation(step, chain.plan.friction, noise, options.method == "sgnht")


def complaints(chains: Sequence[Chain], inflation: float, diverging: np.ndarray) -> Iterator[str]:
    """What the user should be warned of."""
    if inflation > _TOLERATED_INFLATION:
        yield (
            f"Gradient noise inflates the posterior's sd by an estimated {inflation:.0%} in the "
            "worst direction. Use a smaller step_size, larger batches or control variates."
        )
    if back_offs := max(chain.back_offs for chain in chains):
        yield (
            f"A chain stopped being finite during tuning, so its step size was halved "
            f"{back_offs} time{'s' * (back_offs > 1)}. Check that it still mixes."
        )
    if count := int(diverging.sum()):
        yield (
            f"{count} of {diverging.size} draws met curvature too sharp for the step size, and are "
            "marked as diverging. Reparameterise the model, use a smaller step_size, or use NUTS."
        )

"""Set up gradient estimators: control variates, and rows drawn by their leverage."""

import numpy as np

from bayesops.sgmcmc.kernels import gradients
from bayesops.sgmcmc.kernels.gradients import Estimator
from bayesops.sgmcmc.target import Target

_LEVERAGE_PROBES = 24
_EXTRA_TICKETS_PER_ROW = 4


def plain(target: Target) -> Estimator:
    """Rows drawn uniformly, with replacement."""
    off = np.empty(0)
    return Estimator(int(target.batch_size), np.empty(0, np.int64), off, off, off, off)


def anchored(target: Target, estimator: Estimator, centre: np.ndarray) -> Estimator:
    """Estimate only the change in the gradient since `centre`, where it is known exactly."""
    if not target.n_rows:
        return estimator
    logp, gradient, _ = target.evaluate(centre)
    exact = np.concatenate([[logp], gradient])
    if not np.isfinite(exact).all():  # the mean of a curved posterior can lie outside it
        return estimator
    return estimator._replace(
        anchor=centre.copy(), anchor_fixed=target.fixed.copy(), anchor_exact=exact
    )


def by_leverage(target: Target, estimator: Estimator, points: np.ndarray) -> Estimator:
    """Draw more often the rows whose gradients change most across the posterior.

    A row's score is the second difference of its log-likelihood through the anchor. Every
    row keeps one ticket, and weights undo the preference, so the estimate stays unbiased.
    """
    middle = target.evaluate(estimator.anchor)[2]
    squares = np.zeros(target.n_rows)
    for point in points[:_LEVERAGE_PROBES]:
        opposite = 2 * estimator.anchor - point
        with np.errstate(all="ignore"):
            square = (target.evaluate(point)[2] + target.evaluate(opposite)[2] - 2 * middle) ** 2
        if np.isfinite(square).all():
            squares += square
    scores = np.sqrt(squares)
    if not 0 < scores.mean() < np.inf:
        return estimator
    counts = 1 + np.rint(_EXTRA_TICKETS_PER_ROW * scores / scores.mean()).astype(np.int64)
    return estimator._replace(
        tickets=np.repeat(target.all_rows, counts), inverse_probability=counts.sum() / counts
    )


def probe_size(target: Target) -> int:
    """A batch large enough for tuning to treat its gradient as nearly exact."""
    return max(4 * target.batch_size, min(4096, 2**18 // max(1, target.table.shape[1])))


def estimates(
    target: Target, estimator: Estimator, points: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """A gradient estimate at each point."""
    out, density = np.empty((len(points), target.size + 1)), target.density
    for point, row in zip(np.array(points, order="C"), out, strict=True):
        gradients.estimate(density, estimator, point, rng, row)
    return out[:, 1:]


def close_estimates(
    target: Target, estimator: Estimator, points: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Gradients from large batches, or exact ones where those cost no more."""
    size = probe_size(target)
    if target.n_rows <= 2 * size:
        return np.array([target.evaluate(point)[1] for point in points])
    return estimates(target, estimator._replace(batch_size=int(size)), points, rng)


def some_rows(
    target: Target, estimator: Estimator, size: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """About `size` rows, and the weights with which they stand for all."""
    if target.n_rows <= size:
        return target.all_rows, np.ones(target.n_rows)
    if estimator.tickets.size:
        rows = rng.choice(estimator.tickets, size)
        return rows, estimator.inverse_probability[rows] / size
    rows = np.sort(rng.choice(target.n_rows, size, replace=False))
    return rows, np.full(size, target.n_rows / size)

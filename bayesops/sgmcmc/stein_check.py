"""Test draws against the true posterior, with gradients on all the data.

Integration by parts gives Stein's identities. Under the posterior, with g the gradient of its log
density and c any constant, in every coordinate

    E[g] = 0    and    E[(x - c) g + 1] = 0

Quantities whose true mean is 0 serve as control variates (Mira, Solgi and Imparato, 2013): regress
a function of the draws on them, and the intercept estimates its mean under the true posterior, even
if the draws are a little off. The draws' own mean minus that intercept is their error.

The regressors are a coordinate's own identity, and the second identity summed over each large
variable. Such a sum shows a slight excess spread that many effects share, and its slope says how
far that excess has moved their scale. For a Gaussian the regression is exact, so few draws will do.

Draws fail if an error is both too large to ignore and too large to be chance. Like any test from
gradients, this cannot see a region that no chain has visited.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from scipy import stats

from bayesops.sgmcmc import preconditioners
from bayesops.sgmcmc.kernels.factor import Factor
from bayesops.sgmcmc.target import Target

FEWEST_DRAWS = 200  # over all chains; with fewer, chance alone exceeds the tolerance
FEWEST_GRADIENTS = 32  # enough for a regression on a few terms

_TOLERANCE = 0.1  # for a mean in posterior sds, and for an sd as a fraction of itself
_FALSE_ALARMS = 0.002  # the chance that exact draws fail, for each variable and kind of error
_STRETCHES = 20  # into which the chains are cut, to see how far chance moves a mean
_LARGE_VARIABLE = 10  # elements
_GRADIENTS_PER_REGRESSOR = 8


class Error(NamedTuple):
    """One kind of error in the elements of one variable."""

    variable: str
    wording: str
    sizes: np.ndarray
    standard_errors: np.ndarray

    def failures(self) -> np.ndarray:
        chance = stats.t.isf(_FALSE_ALARMS / (2 * self.sizes.size), _STRETCHES - 1)
        return self.sizes[
            np.abs(self.sizes) > np.maximum(_TOLERANCE, chance * self.standard_errors)
        ]


def find_fault(target: Target, factor: Factor, draws: np.ndarray, gradients: int) -> str | None:
    """The worst error, in words, if any fails. `draws` is (chain, draw, coordinate)."""
    flat = draws.reshape(-1, target.size)
    chosen = np.linspace(0, len(flat) - 1, min(gradients, len(flat))).astype(int)
    scores = target.exact_gradients(flat[chosen])
    if not (finite := np.isfinite(scores).all(1)).all():
        return f"at one draw, {target.blame(flat[chosen[finite.argmin()]])}"
    with np.errstate(all="ignore"):
        failures = [
            (size, error)
            for error in errors(target, factor, draws, chosen, scores)
            for size in error.failures()
        ]
    if not failures:
        return None
    size, error = max(failures, key=lambda failure: abs(failure[0]))
    return error.wording.format(name=error.variable, size=size)


def errors(
    target: Target, factor: Factor, draws: np.ndarray, chosen: np.ndarray, scores: np.ndarray
) -> Iterator[Error]:
    """`scores` holds the gradients at the `chosen` draws, which are counted chain by chain."""
    flat = draws.reshape(-1, target.size)
    offsets = flat[chosen] - _other_halfs_mean(draws, chosen)
    variables = {
        target.names[name]: where
        for name, where in target.slices.items()
        if where.stop > where.start
    }
    excess = {name: -(offsets[:, at] * scores[:, at] + 1).mean(1) for name, at in variables.items()}
    sizes = {name: where.stop - where.start for name, where in variables.items()}
    large = sorted((n for n in sizes if sizes[n] >= _LARGE_VARIABLE), key=lambda n: -sizes[n])
    shared = [excess[name] for name in large[: len(chosen) // _GRADIENTS_PER_REGRESSOR]]

    # The preconditioner makes each identity close to a linear function of what it tests.
    forces, mean = preconditioners.force(factor, scores), flat.mean(0)
    newton_steps = preconditioners.colour(factor, forces)
    shift, shift_se, _, variance = _error(lambda x: x - mean, flat, chosen, newton_steps, shared)
    spread, spread_se, square, _ = _error(
        lambda x: preconditioners.whiten(factor, x - mean) ** 2,
        flat,
        chosen,
        preconditioners.whiten(factor, offsets) * forces + 1,
        shared,
    )
    sd = np.sqrt(variance)
    for name, at in variables.items():
        wording = "the mean of '{name}' is off by {size:+.2f} sd"
        yield Error(name, wording, (shift / sd)[at], (shift_se / sd)[at])
        wording = "the sd of '{name}' is off by {size:+.0%}"
        yield Error(name, wording, (spread / square)[at] / 2, (spread_se / square)[at] / 2)
        # Only an excess counts: a chain that is slow to cross a flat direction shows a deficit.
        widening = np.maximum(excess[name].mean(keepdims=True), 0) / 2
        widening_se = excess[name].std(keepdims=True) / np.sqrt(len(chosen) - 1) / 2
        yield Error(name, "on average, " + wording, widening, widening_se)


def _other_halfs_mean(draws: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """The constant c for each chosen draw: near it, and yet independent of it."""
    chain, draw = np.divmod(chosen, draws.shape[1])
    middle = draws.shape[1] // 2
    means = np.stack([draws[:, :middle].mean(1), draws[:, middle:].mean(1)], axis=1)
    return means[chain, (draw < middle).astype(int)]


def _error(
    function: Callable[[np.ndarray], np.ndarray],
    draws: np.ndarray,
    chosen: np.ndarray,
    own: np.ndarray,
    shared: list[np.ndarray],
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """For each coordinate: the error in the function's mean, its standard error, and the
    function's mean and variance over the draws."""
    stretches = map(function, np.array_split(draws, _STRETCHES))
    means, variances = np.stack([[part.mean(0), part.var(0)] for part in stretches], axis=1)
    mean, variance = means.mean(0), variances.mean(0) + means.var(0)
    values = function(draws[chosen])
    truth, uncertainty = _intercepts(values, own, shared)
    # If the chosen draws have missed a long tail, their residuals are too small as well.
    uncertainty *= np.maximum(1, variance / values.var(0))
    return mean - truth, np.sqrt(uncertainty + means.var(0, ddof=1) / _STRETCHES), mean, variance


def _intercepts(
    values: np.ndarray, own: np.ndarray, shared: list[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Regress each column on its `own` column and the `shared` ones, by least squares.

    Return the intercepts and their variances. The shared regressors are projected out first
    (the Frisch-Waugh theorem), so that all columns are solved at once.
    """
    design = np.column_stack([np.ones(len(values)), *shared])
    solver = np.linalg.pinv(design)
    rest, own_rest = (array - design @ (solver @ array) for array in (values, own))
    own_intercept, own_squares = solver[0] @ own, (own_rest**2).sum(0)
    slope = (rest * own_rest).sum(0) / own_squares
    residuals = rest - slope * own_rest
    weights = solver[0][:, np.newaxis] - own_intercept * own_rest / own_squares
    classical = (weights**2).sum(0) * (residuals**2).sum(0) / (len(values) - design.shape[1] - 1)
    # One draw from a long tail can fix the slope and leave no residual. The jackknife sees that.
    leverage = (design * solver.T).sum(1, keepdims=True) + own_rest**2 / own_squares
    jackknife = ((weights * residuals / (1 - leverage)) ** 2).sum(0)
    return (weights * values).sum(0), np.maximum(classical, jackknife)

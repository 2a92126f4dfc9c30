"""Centre the whitening on the posterior, and fit each coordinate's scale and skew.

If the whitened posterior is a standard normal, its gradient at u is -u, and the residual
`gradient + u` vanishes. Averages over standard normal draws of u, in antithetic pairs, give

    shift += mean(residual)                   natural-gradient steps of variational inference
    skew  += mean(residual * (u^2 - 1)) / 6
    scale *= sqrt(sd(u) / sd(gradient))       as nutpie adapts its mass matrix

The mean squared residual is the Fisher divergence: how far the posterior still is from normal.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from bayesops.deconvolution.inference.posterior.added import fit_gaussian
from bayesops.deconvolution.inference.posterior.bijections import (
    SKEW_WIDTH,
    Correlated,
    Linear,
    Marginals,
)
from bayesops.deconvolution.inference.posterior.measurements import with_measurements
from bayesops.deconvolution.inference.posterior.target import Density, Target
from bayesops.deconvolution.inference.posterior.whitening import Whitening, from_information
from bayesops.deconvolution.model.density import Values
from bayesops.deconvolution.model.specification import COUNT_VARIABLES, SCALE_VARIABLES

# Pairs of draws in each step. The Fisher information is taken afresh for each round of centring.
_CENTRING_STEPS, _LAST_CENTRING_STEPS, _SHAPING_STEPS = (2, 2, 2, 2), (4, 4), (8, 16, 32)
_MOST_ROUNDS, _SETTLED = 12, 3.0  # a round that moves the shared directions fewer sds is the last
_RATE = 0.6  # damped, since a few draws give noisy steps
# Limits of one step, in sds, lest one draw far out in a tail throw it off.
_LONGEST_SHIFT, _LARGEST_RESIDUAL = 1.5, 3.0
_GREATEST_SKEW = 0.7  # at 1, the map would no longer be monotonic
_PRECISION_RANGE = (0.25, 100.0)  # what one step believes of it
# Under a standard normal, the skew term of `Marginals` is about this times (u^2 - 1), plus this.
_SKEW_AS_SQUARE, _SKEW_MEAN = 0.38 / SKEW_WIDTH, 0.44 / SKEW_WIDTH
_ATTEMPTS = 8  # halvings, after which under a percent of the move is left
STAGES = 1 + len(_SHAPING_STEPS)  # of the progress bar


def gradients(whitening: Whitening, density: Density, white: np.ndarray) -> np.ndarray:
    return np.array([whitening.log_density(density, point)[1] for point in white])


def _antithetic_gradients(
    whitening: Whitening, density: Density, white: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The gradient's even and odd parts. A pair where it is not finite moves inwards, in place."""
    even, odd = np.empty((2, *white.shape))
    for n, point in enumerate(white):
        for _ in range(_ATTEMPTS):
            ahead, behind = gradients(whitening, density, np.array([point, -point]))
            if np.isfinite(ahead).all() and np.isfinite(behind).all():
                break
            point /= 2
        else:
            raise FloatingPointError(
                "The model's gradient is not finite near the pilot fit. If the model was extended, "
                "check the added terms at their starting values with `model.debug()`."
            )
        even[n], odd[n] = (ahead + behind) / 2, (ahead - behind) / 2
    return even, odd


def _backtracked(
    whitening: Whitening, density: Density, white: np.ndarray, move: np.ndarray
) -> np.ndarray:
    """The new shift. A move is halved while it lowers the log density at these draws."""
    old = whitening.marginals

    def mean_logp(shift: np.ndarray) -> float:
        moved = replace(whitening, marginals=old._replace(shift=shift))
        return float(np.mean([moved.log_density(density, x)[0] for x in (*white, *-white)]))

    if np.linalg.norm(whitening.shared.coordinates(move)) < _SETTLED / 2:
        return old.shift + move  # only the shared directions are ever so stiff as to overshoot
    before = mean_logp(old.shift)
    for _ in range(_ATTEMPTS):
        if not mean_logp(old.shift + move) < before:
            break
        move = move / 2
    return old.shift + move


def _step(whitening: Whitening, density: Density, white: np.ndarray, reshaped: bool) -> Whitening:
    """Move every coordinate, and if `reshaped`, change its scale and skew too."""
    (even, odd), old = _antithetic_gradients(whitening, density, white), whitening.marginals
    precision = np.sqrt((odd**2).sum(axis=0) / (white**2).sum(axis=0))
    shift = np.clip(even.mean(axis=0) / np.maximum(precision, 1), -_LONGEST_SHIFT, _LONGEST_SHIFT)
    scale = old.scale * np.clip(precision, *_PRECISION_RANGE) ** (-_RATE / 2 * reshaped)
    residuals = np.clip(even - even.mean(axis=0), -_LARGEST_RESIDUAL, _LARGEST_RESIDUAL)
    by_square = (residuals * (white**2 - 1)).mean(axis=0) / 6 * reshaped
    skew = np.clip(old.skew + _RATE * by_square / _SKEW_AS_SQUARE, -_GREATEST_SKEW, _GREATEST_SKEW)
    shift = _backtracked(whitening, density, white[:2], _RATE * old.scale * shift)
    shift -= old.scale * (skew - old.skew) * _SKEW_MEAN
    return replace(whitening, marginals=Marginals(shift, scale, skew))


def _rescale_slow_directions(
    whitening: Whitening, of_counts: Density, base: np.ndarray
) -> Whitening:
    """Correct their precision by secants. The information leaves out the priors' true curvature."""

    def density(values: Values) -> tuple[float, Values]:
        logp, gradient = of_counts({name: values[name] for name in COUNT_VARIABLES})
        return logp, {name: np.zeros_like(value) for name, value in values.items()} | gradient

    shared, slow = whitening.shared, slice(whitening.slow_count)
    if not whitening.slow_count:
        return whitening
    correction, origin = np.eye(whitening.shared_count), -shared.coordinates(base)
    ahead, behind = (
        gradients(whitening, density, shared.moved(base, origin + sign * correction[slow]))
        for sign in (1, -1)
    )
    precision = shared.coordinates(behind - ahead)[:, slow] / 2
    eigenvalues, rotation = np.linalg.eigh((precision + precision.T) / 2)
    correction[slow, slow] = rotation * np.clip(eigenvalues, *_PRECISION_RANGE) ** -0.5 @ rotation.T
    return whitening.with_shared(Linear(correction))


def _with_added_variables(
    target: Target, rng: np.random.Generator
) -> tuple[Values, Values, Correlated | None]:
    """The centre and the sds, and the map that correlates the variables of `extend=`, if any."""
    layout, added, centre = target.layout, target.layout.added, target.layout.join(target.centre)
    if not len(added):
        return dict(target.centre), target.sds, None

    def gradient(values: np.ndarray) -> np.ndarray:
        vector = centre.copy()
        vector[added] = values
        return layout.join(target.log_density(layout.split(vector))[1])[added]

    with np.errstate(all="ignore"):
        centre[added], root = fit_gaussian(gradient, centre[added], rng)
    if root.ndim == 2:
        return layout.split(centre), target.sds, Correlated(added, root)
    sds = layout.join(dict.fromkeys(COUNT_VARIABLES, 1.0) | target.sds)
    sds[added] *= root
    return layout.split(centre), layout.split(sds), None


def calibrate(
    target: Target, rng: np.random.Generator, advance: Callable[[int], None] = lambda done: None
) -> Whitening:
    specification, layout, density = target.specification, target.layout, target.log_density
    centre, sds, of_added = _with_added_variables(target, rng)

    def draws(pairs: int) -> np.ndarray:
        return rng.normal(size=(pairs, layout.size))

    def centred(steps: tuple[int, ...], is_last: bool) -> Whitening:
        whitening = from_information(specification, layout, centre, sds)
        whitening = replace(whitening, added=of_added or whitening.added)
        if is_last:
            whitening = _rescale_slow_directions(whitening, density, draws(1)[0])
        whitening = with_measurements(specification, whitening)
        for pairs in steps:
            whitening = _step(whitening, density, draws(pairs), False)
        return whitening

    for _ in range(_MOST_ROUNDS):
        whitening = centred(_CENTRING_STEPS, is_last=False)
        # The scale's variables stay at their priors, from which the measurements start.
        median = whitening.values(np.zeros(layout.size))
        centre |= {name: median[name] for name in median if name not in SCALE_VARIABLES}
        moved = whitening.shared.coordinates(whitening.marginals.shift)[: whitening.slow_count]
        if np.linalg.norm(moved) < _SETTLED:
            break
    advance(1)
    whitening = centred(_LAST_CENTRING_STEPS, is_last=True)
    for number, pairs in enumerate(_SHAPING_STEPS, 2):
        whitening = _step(whitening, density, draws(pairs), True)
        advance(number)
    return whitening

"""Draws of the purities, for each draw of the counts' model.

Given the few variables that all mixtures share, each purity is a mixture of two Gaussians, for a
tumour and for healthy tissue, and is integrated out by Kalman updates. The shared variables are
drawn by adaptive importance sampling (Cappé et al. 2004, population Monte Carlo). The purities do
not act back on the fractions of the reads: the signature was computed from the same counts, which
would then count twice.
"""

from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import ndtri, softmax, stdtrit
from scipy.stats import multivariate_t, qmc

from bayesops.deconvolution.model.density import Values
from bayesops.deconvolution.model.purity import BIAS_DEGREES, PurityModel

_ROUNDS, _PROPOSALS = 3, 8000  # twenty times the effective draws that a result needs
_PROPOSAL_DEGREES = 4  # heavier tails than the bias's prior has, so that the weights are bounded
_AT_ONCE = 500  # to bound the memory


class Conditional(NamedTuple):
    """The purities given the shared variables. Each array is (tumour or healthy, draw, mixture)."""

    mean: np.ndarray
    variance: np.ndarray
    log_density: np.ndarray  # of that state and the mixture's measurements


def _condition(model: PurityModel, shared: Values, dilution: np.ndarray) -> Conditional:
    of_tumour = dilution * (model.readings - shared["signature_bias"][:, None])
    zeros = np.zeros_like(of_tumour)
    mean = np.stack([of_tumour, zeros])
    variance = np.stack([zeros + dilution**2, zeros + 1]) * model.error**2
    with np.errstate(divide="ignore"):  # a signature may know no healthy tissue
        log_density = np.log([zeros + 1 - model.healthy, zeros + model.healthy])
    for rows, values, intercept, slope, sd in model.measurements(np, shared).values():
        surprise = values - intercept - slope * mean[..., rows]
        spread = slope**2 * variance[..., rows] + sd**2
        log_density[..., rows] -= (surprise**2 / spread + np.log(spread)) / 2
        mean[..., rows] += slope * variance[..., rows] * surprise / spread
        variance[..., rows] *= sd**2 / spread
    return Conditional(mean, variance, log_density)


def _quantiles(draws: int, variables: int, rng: np.random.Generator) -> np.ndarray:
    """Uniform draws from a Latin hypercube, so that the means hardly depend on the seed."""
    return qmc.LatinHypercube(variables, scramble=False, rng=rng).random(draws)


def _named(model: PurityModel, points: np.ndarray) -> Values:
    pairs = zip(model.priors.items(), points.T, strict=True)
    return {name: prior.constrain(value) for (name, prior), value in pairs}


def _draw_shared(
    model: PurityModel, dilution: np.ndarray, count: int, rng: np.random.Generator
) -> tuple[Values, float]:
    """The draws, and the effective size of the importance sample that they come from."""
    families = list(model.priors.values())
    if np.isnan([model.known, model.estimates]).all():
        bias = model.shared_error * stdtrit(BIAS_DEGREES, _quantiles(count, 1, rng))
        return _named(model, bias), np.inf  # these draws are exact

    def log_density(points: np.ndarray) -> np.ndarray:
        prior = sum(family.log_density(x) for family, x in zip(families, points.T, strict=True))
        of_states = _condition(model, _named(model, points), dilution).log_density
        return prior + np.logaddexp(*of_states).sum(axis=1)

    start = np.array([family.mode_and_sd()[0] for family in families])
    mode = minimize(lambda point: -log_density(point[None])[0], start, method="BFGS")
    centre, covariance = mode.x, mode.hess_inv
    for _ in range(_ROUNDS):
        proposal = multivariate_t(centre, covariance, df=_PROPOSAL_DEGREES)
        points = proposal.rvs(_PROPOSALS, rng).reshape(_PROPOSALS, -1)
        with np.errstate(all="ignore"):  # the proposal's tails overflow, and get no weight
            target = np.hstack([log_density(x) for x in np.split(points, _PROPOSALS // _AT_ONCE)])
        weights = softmax(np.nan_to_num(target, nan=-np.inf) - proposal.logpdf(points))
        centre = weights @ points
        # A little of the last proposal stays, lest a few heavy weights collapse the next.
        covariance = 0.1 * covariance + (points - centre).T * weights @ (points - centre)
    return _named(model, rng.choice(points, count, p=weights)), float(1 / (weights @ weights))


def draw_purities(
    model: PurityModel, reads: np.ndarray, rng: np.random.Generator
) -> tuple[Values, float]:
    """The model's variables for each draw of `reads`, and the shared ones' effective draws."""
    dilution, (count, mixtures, _) = model.dilution(np, reads), reads.shape
    shared, effective = _draw_shared(model, dilution.mean(axis=0), count, rng)
    mean, variance, log_density = _condition(model, shared, dilution)
    is_healthy = _quantiles(count, mixtures, rng) < softmax(log_density, axis=0)[1]
    as_tumour, as_healthy = mean + np.sqrt(variance) * ndtri(_quantiles(count, mixtures, rng))
    tissue = np.where(
        is_healthy, as_healthy - model.angle_if_healthy(shared, 0.0), as_tumour / dilution
    )
    draws = shared | {
        "tissue_angle": tissue,
        "is_healthy": is_healthy.astype(np.int8),
        "proportion": model.proportions(np, np.where(is_healthy, as_healthy, as_tumour), reads),
    }
    return draws, effective

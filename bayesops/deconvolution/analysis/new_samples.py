"""The proportions in new samples, from the draws of an earlier fit.

Given the genes' parameters, each sample has a small posterior of its own, which an independence
sampler explores. Its proposals are bent at the boundary at zero, as in the whitening.
The uncertainty of the profiles is then added to first order.
"""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pytensor
import pytensor.tensor as pt
import xarray as xr
from scipy.special import softmax

from bayesops._toolkit import one_blas_thread
from bayesops.deconvolution.analysis import checks
from bayesops.deconvolution.analysis.similar import summarise_sums
from bayesops.deconvolution.analysis.summary import summarise
from bayesops.deconvolution.inference.pilot.scoring import fit_samples
from bayesops.deconvolution.inference.posterior.bijections import Conditionals
from bayesops.deconvolution.inputs.cohort import MIXTURE, Evidence
from bayesops.deconvolution.model import priors, scale
from bayesops.deconvolution.model.information import sample_features
from bayesops.deconvolution.model.mean import Point, factor_arguments, factors_of
from bayesops.deconvolution.model.specification import Specification
from bayesops.ops import mixture_logp

_CHAINS, _DRAWS = 4, 1000  # as in pm.sample
_FIT_DRAWS = 400  # about as many as the fit has effective draws
_STARTING_PROPOSALS = 100  # a chain starts at the best of these, in place of a warm-up
# Heavy tails bound the weights, but with many parameters they would waste most proposals.
_PROPOSAL_DEGREES, _DEGREES_PER_PARAMETER = 8, 4
# Adapting stops once half of the trial draws count. At most, it costs half of what sampling does.
_ADAPTATIONS, _TRIAL_DRAWS, _ENOUGH_EFFECTIVE = 4, 500, 0.5
_SCALE_VARIABLES = ("reads_per_abundance", "stretch", "mrna_content", "log_yield", "scatter")


@dataclass(frozen=True)
class EarlierFit:
    """What a worker needs of the fit."""

    point: Point  # at the posterior mean of the profiles
    own_dispersion: np.ndarray  # which the fit scores go by
    profile_errors: np.ndarray  # (learnt sources x G, draws), relative
    scale: dict[str, np.ndarray]  # each (draws,) or (draws, J)
    unknown: np.ndarray
    alike: np.ndarray
    sources: list[str]
    groups: list[list[str]]  # those that are reported as a sum too
    seed: int


def earlier_fit(
    specification: Specification,
    posterior: xr.Dataset,
    groups: list[list[str]],
    genes: np.ndarray,
    seed: int,
) -> EarlierFit:
    design, pilot = specification.design, specification.pilot
    n_fixed = specification.n_fixed
    draws = checks.some_draws(posterior, _FIT_DRAWS)
    logs = np.zeros((draws.sizes["thinned"], 0, len(genes)))
    if "log_profile" in draws:
        logs = draws["log_profile"].to_numpy()[:, :, genes].astype(float)
    # Scaling a profile up and its abundances down changes nothing, so that is no error.
    level = np.median(logs - logs.mean(axis=0), axis=2)
    reads = draws["reads_per_abundance"] * np.exp(-np.pad(level, ((0, 0), (n_fixed, 0))))
    draws = draws.assign(reads_per_abundance=reads)
    profiles = np.exp(logs - level[:, :, None])
    mean, profile = profiles.mean(axis=0), pilot.profile[:, genes]
    profile[n_fixed:] = np.where(np.isfinite(profile[n_fixed:]), np.log(mean), -np.inf)
    point = replace(
        pilot.of_samples(slice(0)),
        profile=profile,
        basis=pilot.basis[:, :, genes],
        dispersion=pilot.dispersion[:, genes],
    )
    return EarlierFit(
        point=point,
        own_dispersion=specification.with_own_noise(pilot).dispersion[:, genes],
        profile_errors=(profiles / mean - 1).reshape(len(profiles), -1).T.astype("float32"),
        scale={name: draws[name].to_numpy() for name in _SCALE_VARIABLES if name in draws},
        unknown=design.defined_by(Evidence.NONE).astype(float),
        alike=specification.data.scale.alike,
        sources=list(design.sources),
        groups=groups,
        seed=seed,
    )


class SampleDensity:
    """The model's log density of one mixture's abundances and latents, given the profiles."""

    def __init__(self, point: Point) -> None:
        self._sources, self._concentrations = len(point.profile), point.concentrations
        x, counts, dispersion = pt.dmatrix(), pt.dmatrix(), pt.dvector()
        latents = x[:, self._sources :] if point.ranks.any() else None
        logp = mixture_logp(
            counts,
            x[:, : self._sources],
            point.profile,
            **factor_arguments(latents, factors_of(point)),
            dispersion=dispersion,
            normalize=False,
            device="cpu",
        )
        # Nearly all the time is the kernel's, so the rest is not worth compiling.
        self._likelihood = pytensor.function([x, counts, dispersion], logp, mode="FAST_COMPILE")

    def __call__(
        self, x: np.ndarray, counts: np.ndarray, exposure: float, dispersion: np.ndarray
    ) -> np.ndarray:
        """For each row of `x`, which holds the log abundances and then the latents."""
        logs, latents = x[:, : self._sources], x[:, self._sources :]
        prior = priors.abundance(counts.sum(keepdims=True) / exposure, self._concentrations)
        logp = self._likelihood(
            np.hstack([exposure * np.exp(logs), latents]), np.tile(counts, (len(x), 1)), dispersion
        )
        return (
            logp
            + prior.log_density(logs).sum(axis=1)
            + priors.LATENT.log_density(latents).sum(axis=1)
        )


def _metropolis(log_weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Independence Metropolis-Hastings, from the proposals' log weights (chains, steps).

    Returns the flat position of the proposal that each chain holds at each step. A chain starts at
    the best of its first proposals.
    """
    states, minus_log_uniforms = [], rng.exponential(size=log_weights.shape).tolist()
    for chain, weights in enumerate(log_weights.tolist()):
        current = int(np.argmax(weights[:_STARTING_PROPOSALS]))
        for step, minus_log_uniform in enumerate(minus_log_uniforms[chain]):
            if weights[step] + minus_log_uniform > weights[current]:
                current = step
            states.append(chain * len(weights) + current)
    return np.array(states)


def _abundances(
    log_density: Callable[[np.ndarray], np.ndarray],
    mode: Point,
    covariance: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """Draws of one sample's abundances. Its proposals are Student's t in whitened variables.

    With many sources near zero, the whitening is off centre. A few rounds of importance sampling
    then move and stretch it.
    """
    sources, size = len(mode.profile), len(covariance)
    whitening = Conditionals.from_covariance(np.arange(size)[None], covariance[None], sources)
    centre = np.hstack([mode.abundance, mode.latents[:, *mode.active]])
    degrees = max(_PROPOSAL_DEGREES, _DEGREES_PER_PARAMETER * size)
    shift, sd = np.zeros(size), np.ones(size)

    def propose(count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        steps = rng.normal(size=(count, size)) / np.sqrt(
            rng.chisquare(degrees, (count, 1)) / degrees
        )
        white = shift + sd * steps
        changes, log_jacobian, _ = whitening(white)
        x = centre + changes
        log_proposal = -(degrees + size) / 2 * np.log1p((steps**2).sum(axis=1) / degrees)
        log_target = np.hstack([log_density(rows) for rows in np.split(x, _CHAINS)])
        return white, np.exp(x[:, :sources]), log_target + log_jacobian - log_proposal

    for _ in range(_ADAPTATIONS):
        white, _, log_weights = propose(_TRIAL_DRAWS)
        weights = softmax(log_weights)
        effective = 1 / (weights @ weights)
        if effective > _ENOUGH_EFFECTIVE * _TRIAL_DRAWS:
            break
        trust, mean = effective / (effective + size), weights @ white
        sd = np.sqrt(sd**2 + trust * (weights @ (white - mean) ** 2 - sd**2))
        shift = shift + trust * (mean - shift)
    _, abundance, log_weights = propose(_CHAINS * _DRAWS)
    return abundance[_metropolis(log_weights.reshape(_CHAINS, -1), rng)]


def _draw_sample(
    fit: EarlierFit, logp: SampleDensity, name: str, observed: np.ndarray, exposure: float
) -> tuple[dict[str, np.ndarray], float]:
    """Draws of its abundances, with a draw of the fit and of the noise for each; and its score."""
    # Seeded by name, so that neither chunks nor order nor workers change a sample's result.
    rng = np.random.default_rng([fit.seed, *hashlib.sha256(name.encode()).digest()[:8]])
    counts = observed / exposure
    mode, (covariance,) = fit_samples(fit.point, counts[None], np.array([MIXTURE]))
    expected, sources = mode.expected(), len(mode.profile)
    (dispersion,) = expected.dispersion_at(np.array([exposure]))
    abundance = _abundances(
        lambda x: logp(x, observed, exposure, dispersion), mode, covariance, rng
    )

    # To first order, how the mode would follow each draw of the profiles that were learnt.
    learnt = slice(sources - len(fit.profile_errors) // len(counts), None)
    weighted = sample_features(mode, expected)[0] * expected.information
    coupling = (weighted[:, None] * expected.shares[learnt, 0]).reshape(len(covariance), -1)
    shifts = covariance[:sources] @ coupling @ fit.profile_errors
    fit_draws = rng.integers(shifts.shape[1], size=len(abundance))
    draws = {name: values[fit_draws] for name, values in fit.scale.items()}
    draws["abundance"] = np.abs(abundance - np.exp(mode.abundance) * shifts.T[fit_draws])[:, None]
    draws["scatter_noise"] = priors.SCATTER_NOISE.draw(rng, abundance.shape)[:, None]
    if fit.alike.sum() > sources:
        draws["split"] = np.exp(priors.SPLIT.draw(rng, abundance.shape))[:, None]
    own_noise = replace(mode, dispersion=fit.own_dispersion)
    return draws, checks.fit_scores(own_noise, counts[None])[0]


def score_samples(
    fit: EarlierFit, names: list[str], counts: np.ndarray, exposure: np.ndarray
) -> tuple[pd.DataFrame, pd.DataFrame, np.ndarray]:
    """The tables of proportions and of sums, and the fit scores."""
    logp, scores = SampleDensity(fit.point), np.empty(len(names))
    draws = np.empty((_CHAINS * _DRAWS, len(names), len(fit.sources)))
    with one_blas_thread():
        for n, name in enumerate(names):
            # Each sample has its own draws of the scale, so it stands as a cohort of one.
            variables, scores[n] = _draw_sample(fit, logp, name, counts[n], exposure[n])
            _, expected = scale.fractions(np, fit.unknown, variables["abundance"], variables)
            draws[:, n] = scale.proportions(np, fit.alike, expected, variables)[:, 0]
    labelled = xr.DataArray(
        draws.reshape(_CHAINS, _DRAWS, len(names), -1),
        {"mixture": names, "source": fit.sources},
        ("chain", "draw", "mixture", "source"),
    )
    return summarise(labelled), summarise_sums(labelled, fit.groups, True), scores

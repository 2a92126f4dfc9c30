"""The proportions in new samples, from the draws of an earlier fit.

Given the genes' parameters, each sample has a small posterior of its own, which an independence
sampler explores. The uncertainty of the profiles is then added to first order.
"""

import hashlib
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pytensor
import pytensor.tensor as pt
import xarray as xr
from threadpoolctl import threadpool_limits

from bayesops.deconvolution.analysis import checks
from bayesops.deconvolution.analysis.summary import summarise
from bayesops.deconvolution.inference.scoring import fit_samples
from bayesops.deconvolution.inputs.cohort import MIXTURE, Evidence
from bayesops.deconvolution.model import priors, scale
from bayesops.deconvolution.model.information import sample_features
from bayesops.deconvolution.model.mean import Point, factors_of, mixture_arguments
from bayesops.deconvolution.model.specification import Specification
from bayesops.ops.mixture.op import mixture_logp

_CHAINS, _DRAWS = 4, 1000
_FIT_DRAWS = 400
_PROPOSAL_DEGREES = 8
_SCALE_VARIABLES = ("reads_per_abundance", "stretch", "log_yield", "scatter")


@dataclass(frozen=True)
class Reference:
    """What a worker needs of the fit."""

    point: Point  # at the posterior mean of the profiles
    profile_errors: np.ndarray  # (J G, picks), relative
    scale: dict[str, np.ndarray]  # each (picks,) or (picks, J)
    unknown: np.ndarray
    sources: list[str]
    seed: int


def reference_from(
    specification: Specification, posterior: xr.Dataset, genes: np.ndarray, seed: int
) -> Reference:
    design, pilot = specification.design, specification.pilot
    draws = checks.some_draws(posterior, _FIT_DRAWS)
    logs = draws["log_profile"].to_numpy()[:, :, genes].astype(float)
    # Scaling a profile up and its abundances down changes nothing, so that is no error.
    level = np.median(logs - logs.mean(axis=0), axis=2)
    draws = draws.assign(reads_per_abundance=draws["reads_per_abundance"] * np.exp(-level))
    profiles = np.exp(logs - level[:, :, None])
    mean = profiles.mean(axis=0)
    point = replace(
        pilot.of_samples(slice(0)),
        profile=np.where(np.isfinite(pilot.profile[:, genes]), np.log(mean), -np.inf),
        basis=pilot.basis[:, :, genes],
        dispersion=pilot.dispersion[:, genes],
    )
    return Reference(
        point=point,
        profile_errors=(profiles / mean - 1).reshape(len(profiles), -1).T.astype("float32"),
        scale={name: draws[name].to_numpy() for name in _SCALE_VARIABLES if name in draws},
        unknown=design.defined_by(Evidence.NONE).astype(float),
        sources=list(design.sources),
        seed=seed,
    )


class SampleDensity:
    """The model's log density of one mixture's abundances and latents, given the profiles."""

    def __init__(self, point: Point) -> None:
        self._sources = len(point.profile)
        x, counts, dispersion = pt.dmatrix(), pt.dmatrix(), pt.dvector()
        latents = x[:, self._sources :] if point.ranks.any() else None
        arguments = mixture_arguments(
            pt, x[:, : self._sources], pt.constant(point.profile), latents, factors_of(point)
        )
        logp = mixture_logp(counts, dispersion=dispersion, device="cpu", **arguments)
        # Nearly all the time is the kernel's, so the rest is not worth compiling.
        self._likelihood = pytensor.function([x, counts, dispersion], logp, mode="FAST_COMPILE")

    def __call__(self, x: np.ndarray, counts: np.ndarray, dispersion: np.ndarray) -> np.ndarray:
        """For each row of `x`, which holds the abundances themselves and then the latents."""
        logs, latents = np.log(x[:, : self._sources]), x[:, self._sources :]
        prior = priors.abundance(counts.sum(), self._sources).log_density(logs) - logs
        logp = self._likelihood(x, np.tile(counts, (len(x), 1)), dispersion)
        return logp + prior.sum(axis=1) + priors.LATENT.log_density(latents).sum(axis=1)


def _metropolis(log_weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Which proposal each chain holds at each step. Chains start at their best proposal."""
    held, hurdles = [], (log_weights + rng.exponential(size=log_weights.shape)).tolist()
    for chain, weights in enumerate(log_weights.tolist()):
        current = int(np.argmax(weights[:100]))
        for step, hurdle in enumerate(hurdles[chain]):
            current = step if hurdle > weights[current] else current
            held.append(chain * len(weights) + current)
    return np.array(held)


def _draw_sample(
    reference: Reference, logp: SampleDensity, name: str, counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, float]:
    """Draws of its abundances, the draw of the fit that goes with each, noise, and its score."""
    # Seeded by name, so that neither chunks nor order nor workers change a sample's result.
    rng = np.random.default_rng([reference.seed, *hashlib.sha256(name.encode()).digest()[:8]])
    mode, (covariance,) = fit_samples(reference.point, counts[None], np.array([MIXTURE]))
    expected, sources, total = mode.expected(), len(mode.profile), _CHAINS * _DRAWS

    # The likelihood is nearly Gaussian in the abundances themselves, not in their logarithms.
    steps = rng.normal(size=(total, len(covariance)))
    steps /= np.sqrt(rng.chisquare(_PROPOSAL_DEGREES, (total, 1)) / _PROPOSAL_DEGREES)
    log_proposal = np.log1p((steps**2).sum(axis=1) / _PROPOSAL_DEGREES)
    log_proposal *= -(_PROPOSAL_DEGREES + len(covariance)) / 2
    x = steps @ np.linalg.cholesky(covariance).T
    x[:, :sources] = np.exp(mode.abundance) * (1 + x[:, :sources])
    x[:, sources:] += mode.latents[:, *mode.active]
    log_weights = np.full(total, -np.inf)
    for rows in np.array_split(np.flatnonzero((x[:, :sources] > 0).all(axis=1)), _CHAINS):
        log_weights[rows] = logp(x[rows], counts, expected.dispersion[0])
    abundance = x[_metropolis((log_weights - log_proposal).reshape(_CHAINS, -1), rng), :sources]

    pull = (sample_features(mode, expected)[0] * expected.information)[:, None] * expected.shares[
        :, 0
    ]
    shifts = covariance[:sources] @ pull.reshape(len(covariance), -1) @ reference.profile_errors
    picks = rng.integers(shifts.shape[1], size=total)
    score = checks.fit_scores(mode, counts[None])[0]
    return (
        np.abs(abundance - np.exp(mode.abundance) * shifts.T[picks]),
        picks,
        priors.SCATTER_NOISE.draw(rng, abundance.shape),
        score,
    )


def score_samples(
    reference: Reference, names: list[str], counts: np.ndarray
) -> tuple[pd.DataFrame, np.ndarray]:
    logp = SampleDensity(reference.point)
    with threadpool_limits(1):
        results = [
            _draw_sample(reference, logp, *sample) for sample in zip(names, counts, strict=True)
        ]
    abundance, picks, noise = (np.stack([r[n] for r in results], axis=1) for n in range(3))
    # Each sample has its own draws of the scale, so it stands as a cohort of one.
    variables = {name: draws[picks] for name, draws in reference.scale.items()}
    variables["scatter_noise"] = noise[:, :, None]
    _, expected = scale.fractions(np, reference.unknown, abundance[:, :, None], variables)
    draws = scale.proportions(np, expected, variables).reshape(_CHAINS, _DRAWS, len(names), -1)
    labelled = xr.DataArray(
        draws,
        {"mixture": names, "source": reference.sources},
        ("chain", "draw", "mixture", "source"),
    )
    return summarise(labelled), np.array([r[3] for r in results])

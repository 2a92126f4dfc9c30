"""From abundances in the chosen genes to the proportions that are reported.

1. Each source's reads in all genes, per unit of abundance, follow from the library sizes.
2. Counts cannot tell a pure unknown source from one diluted by the others, so its fractions
   are stretched by a factor that only priors, estimates and anchors inform.
3. A yield per source converts fractions of reads to the anchors' unit.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy.special import logsumexp, softmax

from bayesops.deconvolution.cohort import Evidence
from bayesops.deconvolution.design import Design
from bayesops.deconvolution.point import update_samples

_CONVERSION_SPREAD = 1.0  # prior sd of a source's log reads per abundance, about the cohort's
_PUREST_AT_MOST, _PUREST_CONCENTRATION = 0.9, 12.0
_YIELD_SPREAD, _MARKER_YIELD_SPREAD = 0.7, 0.4
# Errors of estimates and anchors are on the arcsine scale: 0.1 there is 0.1 at a half.
_ESTIMATE_ERROR, _ESTIMATE_BIAS = 0.2, 0.1
_TYPICAL_SCATTER, _ANCHOR_PRECISION = 0.02, 0.004
# An anchor's error is at least this part of its sample's own uncertainty. A sharper one would pin
# the sample whenever the scatter is small, and chains would stick there.
_ANCHOR_SLACK = 0.5
_DEGREES = 5


@dataclass(frozen=True)
class _Conversion:
    """A regression of library size on abundances, linearised at the pilot fit."""

    log_reads: np.ndarray  # (J,)
    residuals: np.ndarray  # (S,)
    response: np.ndarray  # (J, S): to a change in the residuals
    error: np.ndarray  # (J, J): a square root of the covariance


def _fit_conversion(design: Design) -> _Conversion:
    abundance, log_totals = design.pilot.abundance, np.log(design.totals)
    samples, sources = abundance.shape
    overall = np.median(log_totals - logsumexp(abundance, axis=1))
    log_reads, variance = np.full(sources, overall), 0.01
    for _ in range(20):
        shares = softmax(abundance + log_reads, axis=1)
        residuals = log_totals - logsumexp(abundance + log_reads, axis=1)
        # Counting noise is all there is to go by when no sample is left over.
        poisson = np.mean(1 / design.counts.sum(axis=1))
        variance = (residuals @ residuals + poisson) / (max(samples - sources, 0) + 1)
        covariance = np.linalg.inv(
            shares.T @ shares / variance + np.eye(sources) / _CONVERSION_SPREAD**2
        )
        pull = shares.T @ residuals / variance + (overall - log_reads) / _CONVERSION_SPREAD**2
        log_reads = log_reads + np.clip(covariance @ pull, -0.5, 0.5)
    response = covariance @ shares.T / variance
    return _Conversion(log_reads, residuals, response, np.linalg.cholesky(covariance))


def _normalised(parts: Any) -> Any:
    return parts / parts.sum(axis=-1, keepdims=True)


def _angle(fraction: Any) -> Any:
    return pt.arcsin(pt.sqrt(pt.clip(fraction, 1e-9, 1 - 1e-9)))


def fractions(
    unknown: np.ndarray, abundance: Any, scale: dict[str, Any], noise: Any
) -> tuple[Any, ...]:
    """Fractions of reads, expected proportions, and proportions with their scatter.

    `abundance` and `noise` are (..., samples, J). `scale` holds the model's variables of the
    same names, which broadcast with them. `unknown` marks the source without pure samples.
    """
    reads = _normalised(abundance * scale["reads_per_abundance"])
    if "stretch" in scale:
        own = (reads * unknown).sum(axis=-1, keepdims=True) * scale["stretch"]
        own -= pt.softplus(200 * (own - 1)) / 200  # a rounded min(own, 1)
        reads = pt.where(unknown, own, _normalised(reads * ~unknown) * pt.maximum(1 - own, 1e-12))
    if "log_yield" not in scale:
        return reads, reads, reads
    expected = _normalised(reads * pt.exp(-scale["log_yield"]))
    if "scatter" not in scale:
        return expected, expected, expected
    return reads, expected, _normalised((pt.sqrt(expected) + scale["scatter"] * noise) ** 2)


VARIABLES = ("reads_per_abundance", "stretch", "log_yield", "scatter")


def _angle_uncertainty(design: Design, log_reads: np.ndarray) -> np.ndarray:
    """(mixtures, J): the sd that the counts leave in each fraction, on the arcsine scale."""
    pilot, sources = design.pilot.copy().of_samples(design.is_mixture), len(log_reads)
    shares = softmax(pilot.abundance + log_reads, axis=1)
    covariance = update_samples(pilot, design.counts[design.is_mixture])[1][:, :sources, :sources]
    slopes = np.eye(sources) - shares[:, None]  # of log shares, along log abundances
    variance = ((slopes @ covariance) * slopes).sum(axis=2)
    return np.sqrt(variance * shares / np.maximum(1 - shares, 1e-9)) / 2


def _observe(name: str, given: np.ndarray, expected: Any, error: Any, bias: Any = None) -> None:
    rows, columns = np.nonzero(np.isfinite(given))
    # A full row's last fraction follows from the others, and must not count again.
    weight = np.where(np.isfinite(given).all(axis=1), 1 - 1 / given.shape[1], 1)[rows]
    angle = _angle(expected[rows, columns]) + (0 if bias is None else bias[columns])
    sigma = pt.broadcast_to(error, given.shape)[rows, columns]
    distribution = pm.StudentT.dist(nu=_DEGREES, mu=angle, sigma=sigma)
    pm.Potential(name, weight * pm.logp(distribution, np.arcsin(np.sqrt(given[rows, columns]))))


def add_proportions(design: Design, abundance: Any) -> None:
    """Add `read_fraction` and `proportion` to the model in context."""
    conversion, mixed = _fit_conversion(design), design.is_mixture
    guess = np.exp(conversion.log_reads)
    change = np.log(design.totals) - conversion.residuals - pt.log((abundance * guess).sum(axis=1))
    error = conversion.error @ pm.Normal("conversion_error", dims="source")
    log_reads = conversion.log_reads + conversion.response @ change + error
    scale = {
        "reads_per_abundance": pm.Deterministic(
            "reads_per_abundance", pt.exp(log_reads), dims="source"
        )
    }

    unknown, by_markers = design.defined_by(Evidence.NONE), design.defined_by(Evidence.MARKERS)
    anchored = np.isfinite(design.known).any()
    if unknown.any():
        top = softmax(design.pilot.abundance[mixed] + np.log(guess), axis=1)[:, unknown].max()
        mean = min(top, _PUREST_AT_MOST)
        purest = pm.Beta("purest", mean * _PUREST_CONCENTRATION, (1 - mean) * _PUREST_CONCENTRATION)
        scale["stretch"] = pm.Deterministic("stretch", purest / top)
    if anchored or by_markers.any():
        spread = _YIELD_SPREAD if anchored else _MARKER_YIELD_SPREAD * by_markers
        standard = pm.Normal("standard_log_yield", dims="source")
        scale["log_yield"] = pm.Deterministic("log_yield", spread * standard, dims="source")
    noise = None
    if anchored:
        scale["scatter"] = pm.LogNormal("scatter", np.log(_TYPICAL_SCATTER), 1)
        noise = pm.StudentT("scatter_noise", nu=_DEGREES, dims=("mixture", "source"))

    reads, expected, reported = fractions(unknown, abundance[: mixed.sum()], scale, noise)
    pm.Deterministic("read_fraction", reads, dims=("mixture", "source"))
    pm.Deterministic("proportion", reported, dims=("mixture", "source"))
    if anchored:
        slack = _ANCHOR_SLACK * _angle_uncertainty(design, conversion.log_reads)
        error = pt.sqrt(scale["scatter"] ** 2 + (slack**2 + _ANCHOR_PRECISION**2))
        _observe("known", design.known, expected, error)
    if np.isfinite(design.estimates).any():
        bias = pm.Normal("estimate_bias", sigma=_ESTIMATE_BIAS, dims="source")
        _observe("estimates", design.estimates, expected, _ESTIMATE_ERROR, bias)


def scatter_noise(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return rng.standard_t(_DEGREES, shape)

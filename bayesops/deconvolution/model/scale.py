"""From abundances in the chosen genes to the proportions that are reported.

1. Each source's reads in all genes, per unit of abundance, follow from the library sizes.
2. Counts cannot tell a pure unknown source from one diluted by the others, so its fractions
   are stretched by a factor that only priors, estimates and anchors inform.
3. A reference's mRNA contents convert fractions of reads to fractions of cells, and a yield per
   source converts either to the anchors' unit.
4. Sources that cannot be told apart divide their sum by a flat Dirichlet.

Functions that take `xp` run on NumPy arrays, with any leading axes, and on PyTensor variables.
"""

from collections.abc import Mapping
from types import ModuleType
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp, softmax

from bayesops.deconvolution.inputs.cohort import Evidence
from bayesops.deconvolution.inputs.design import Design
from bayesops.deconvolution.model import priors
from bayesops.deconvolution.model.mean import Point, Tensor
from bayesops.deconvolution.model.platform import Platform

# An anchor's error is at least this part of its sample's own uncertainty. A sharper one would pin
# the sample whenever the scatter is small, and chains would stick there.
_ANCHOR_SLACK = 0.5
_CAP_SHARPNESS = 200.0  # rounds the cap at 1 over half a percent, so that its gradient is smooth
_REGRESSION_STEPS, _LONGEST_STEP = 20, 0.5  # together they reach ten prior sds from the start


class Conversion(NamedTuple):
    """A regression of library size on the abundances, linearised at the pilot fit.

    log_reads = intercept - response @ log(abundance @ estimate) + error @ conversion_error
    """

    estimate: Tensor  # (J,): reads per unit of abundance
    intercept: Tensor  # (J,)
    response: Tensor  # (J, S)
    error: Tensor  # (J, J): a square root of the covariance


class Measurements(NamedTuple):
    """The sheet's values in its `known_` or its `estimate_` columns."""

    rows: Tensor
    columns: Tensor
    angles: Tensor  # arcsin(sqrt(fraction)), which evens out the variance
    weights: Tensor
    variance: Tensor  # of each one's error, without the scatter


class ScaleData(NamedTuple):
    conversion: Conversion
    unknown: Tensor  # (J,): one for the source without pure samples
    purest_in_pilot: Tensor  # ()
    log_yield_sd: Tensor  # (J,)
    content: Tensor  # (J,)
    log_content_sd: Tensor  # (J,)
    alike: Tensor  # (J, J): one for each pair that cannot be told apart, and on the diagonal
    known: Measurements
    estimates: Measurements


def _fit_conversion(
    design: Design, abundance: np.ndarray, prior: tuple[np.ndarray, np.ndarray] | None = None
) -> Conversion:
    """Gauss-Newton steps for log(total) ~ Normal(log(abundance @ reads_per_abundance), sd).

    `prior` is the mean and the sd of the log reads per abundance.
    """
    log_totals, (samples, sources) = np.log(design.totals), abundance.shape
    typical = np.median(log_totals - logsumexp(abundance, axis=1))
    overall, sd = prior or (typical, priors.LOG_READS_SD)
    prior_precision = sd**-2
    # Counting noise is all there is to go by when no sample is left over.
    poisson = np.mean(1 / design.counts.sum(axis=1))
    log_reads = np.full(sources, overall)
    for _ in range(_REGRESSION_STEPS):
        shares = softmax(abundance + log_reads, axis=1)
        residuals = log_totals - logsumexp(abundance + log_reads, axis=1)
        variance = (residuals @ residuals + poisson) / (max(samples - sources, 0) + 1)
        covariance = np.linalg.inv(shares.T @ shares / variance + prior_precision * np.eye(sources))
        gradient = shares.T @ residuals / variance + prior_precision * (overall - log_reads)
        log_reads = log_reads + np.clip(covariance @ gradient, -_LONGEST_STEP, _LONGEST_STEP)
    response = covariance @ shares.T / variance
    intercept = log_reads + response @ (log_totals - residuals)
    return Conversion(np.exp(log_reads), intercept, response, np.linalg.cholesky(covariance))


def _reference_conversion(design: Design, pilot: Point, platform: Platform) -> Conversion:
    """The reference says how its types' reads compare.

    Library sizes set them beside an unknown source, unless the pilot fit has done so.
    """
    sources, n_cell_types = len(design.sources), design.n_cell_types
    if n_cell_types == sources or not platform.log_reads_sd.any():
        covariance = platform.level_covariance + np.outer(platform.blur, platform.blur)
        ones, error = np.ones(sources), np.linalg.cholesky(covariance)
        shift = -platform.blur * priors.BLUR.mu / priors.BLUR.sigma
        return Conversion(ones, shift, np.zeros((sources, len(design.samples))), error)
    of_types = logsumexp(pilot.abundance[:, :n_cell_types], axis=1)
    abundance = np.column_stack([of_types, pilot.abundance[:, n_cell_types]])
    prior = platform.log_reads[-2:], platform.log_reads_sd[-2:]
    rows = (np.arange(sources) == n_cell_types).astype(int)
    *parts, error = (part[rows] for part in _fit_conversion(design, abundance, prior))
    estimate, intercept, response = parts
    error = np.linalg.cholesky(error @ error.T + platform.level_covariance)
    return Conversion(estimate, intercept, response, error)


def _alike(design: Design) -> np.ndarray:
    """A source that the sheet measures is told from the others by that."""
    sources = np.arange(len(design.sources))
    is_measured = np.isfinite([design.known, design.estimates]).any(axis=(0, 1))
    labels = np.where(is_measured, -1 - sources, sources if design.alike is None else design.alike)
    return (labels[:, None] == labels).astype(float)


def angle_variance(shares: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """Of each share's angle, by the delta method, from the covariance of the log abundances."""
    slopes = np.eye(shares.shape[1]) - shares[:, None]  # of log shares, along log abundances
    variance = ((slopes @ covariance) * slopes).sum(axis=2)
    return variance * shares / np.maximum(1 - shares, 1e-9) / 4


def _measurements(given: np.ndarray, variance: np.ndarray | float) -> Measurements:
    rows, columns = np.nonzero(np.isfinite(given))
    # A full row's last fraction follows from the others, and must not count again.
    weights = np.where(np.isfinite(given).all(axis=1), 1 - 1 / given.shape[1], 1.0)[rows]
    angles = np.arcsin(np.sqrt(given[rows, columns]))
    variances = np.broadcast_to(variance, given.shape)[rows, columns]
    return Measurements(rows, columns, angles, weights, variances)


def _estimates(given: np.ndarray) -> Measurements:
    """Together, a source's estimates count for no more than a few independent ones.

    Hundreds that order the samples badly would otherwise be fitted best by squeezing all
    fractions together, at 0 or at 1, whatever their average says.
    """
    estimates = _measurements(given, priors.ESTIMATE_ERROR**2)
    count = np.isfinite(given).sum(axis=0)[estimates.columns]
    weights = estimates.weights * np.minimum(priors.INDEPENDENT_ESTIMATES / count, 1)
    return estimates._replace(weights=weights)


def scale_data(
    design: Design, pilot: Point, covariance: np.ndarray, platform: Platform | None
) -> ScaleData:
    """`covariance` is that of each sample's log abundances, given the profiles."""
    mixed, ones = design.is_mixture, np.ones(len(design.sources))
    if platform is None:
        conversion = _fit_conversion(design, pilot.abundance)
    else:
        conversion = _reference_conversion(design, pilot, platform)
    shares = softmax(pilot.abundance[mixed] + np.log(conversion.estimate), axis=1)
    unknown = design.defined_by(Evidence.NONE)
    yield_sd = priors.MARKER_LOG_YIELD_SD * design.defined_by(Evidence.MARKERS)
    if design.has_anchors:
        # A reference gives a unit, which the types that were not measured keep.
        is_free = np.isfinite(design.known).any(axis=0) | (platform is None)
        yield_sd = priors.LOG_YIELD_SD * is_free
    slack = _ANCHOR_SLACK**2 * angle_variance(shares, covariance[mixed])
    return ScaleData(
        conversion=conversion,
        unknown=unknown.astype(float),
        purest_in_pilot=np.asarray(shares[:, unknown].max() if unknown.any() else 1.0),
        log_yield_sd=yield_sd,
        content=platform.content if platform else ones,
        log_content_sd=platform.log_content_sd if platform else 0 * ones,
        alike=_alike(design),
        known=_measurements(design.known, slack + priors.ANCHOR_ERROR**2),
        estimates=_estimates(design.estimates),
    )


def _times(matrix: Tensor, vector: Tensor) -> Tensor:
    """Their product, in a form that compiles several times faster than `@`."""
    return (matrix * vector[..., None, :]).sum(axis=-1)


def derived_variables(
    xp: ModuleType, data: ScaleData, abundance: Tensor, variables: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """What follows from the scale's free variables, and from all samples' abundances."""
    conversion = data.conversion
    log_reads = (
        conversion.intercept
        - _times(conversion.response, xp.log(_times(abundance, conversion.estimate)))
        + _times(conversion.error, variables["conversion_error"])
    )
    derived = {"reads_per_abundance": xp.exp(log_reads)}
    if "purest" in variables:
        derived["stretch"] = variables["purest"] / data.purest_in_pilot
    if "standard_log_yield" in variables:
        derived["log_yield"] = variables["standard_log_yield"] * data.log_yield_sd
    if "content_error" in variables:
        error = variables["content_error"] * data.log_content_sd
        derived["mrna_content"] = data.content * xp.exp(error)
    return derived


def _normalised(parts: Tensor) -> Tensor:
    return parts / parts.sum(axis=-1, keepdims=True)


def _softplus(xp: ModuleType, x: Tensor) -> Tensor:
    """log(1 + exp(x)). Unlike logaddexp, it takes the complex steps of the NumPy gradient."""
    positive = xp.maximum(x, 0.0)
    return positive + xp.log1p(xp.exp(x - 2 * positive))


def fractions(
    xp: ModuleType, unknown: Tensor, abundance: Tensor, variables: Mapping[str, Tensor]
) -> tuple[Tensor, Tensor]:
    """Fractions of the reads, and expected proportions, from the mixtures' abundances."""
    reads = _normalised(abundance * variables["reads_per_abundance"][..., None, :])
    if "stretch" in variables:
        own = (reads * unknown).sum(axis=-1, keepdims=True) * variables["stretch"][..., None, None]
        # What is left for the other sources: max(1 - own, 0), with its corner rounded.
        left = _softplus(xp, _CAP_SHARPNESS * (1 - own)) / _CAP_SHARPNESS
        reads = unknown * (1 - left) + _normalised(reads * (1 - unknown)) * xp.maximum(left, 1e-12)
    cells = reads
    if "mrna_content" in variables:
        cells = _normalised(reads / variables["mrna_content"][..., None, :])
    if "log_yield" not in variables:
        return reads, cells
    expected = _normalised(cells * xp.exp(-variables["log_yield"])[..., None, :])
    # Without anchors, the yields only stand for the uncertainty of the marker sources' reads.
    return reads if "scatter" in variables else expected, expected


def proportions(
    xp: ModuleType, alike: Tensor, expected: Tensor, variables: Mapping[str, Tensor]
) -> Tensor:
    """With anchors, each mixture departs from its expected proportions as the anchors do."""
    if "split" in variables:
        expected = expected @ alike * variables["split"] / (variables["split"] @ alike)
    if "scatter" not in variables:
        return expected
    departure = variables["scatter"][..., None, None] * variables["scatter_noise"]
    return _normalised((xp.sqrt(expected) + departure) ** 2)


def measurement_errors(
    xp: ModuleType, data: ScaleData, expected: Tensor, variables: Mapping[str, Tensor]
) -> dict[str, tuple[Tensor, Tensor]]:
    """For the anchors and for the estimates: each one's error, and the scale of that error."""

    def errors(given: Measurements) -> Tensor:
        fraction = xp.clip(expected[..., given.rows, given.columns], 1e-9, 1 - 1e-9)
        return given.angles - xp.arcsin(xp.sqrt(fraction))

    found = {}
    if "scatter" in variables:
        variance = variables["scatter"][..., None] ** 2 + data.known.variance
        found["known"] = errors(data.known), xp.sqrt(variance)
    if "estimate_bias" in variables:
        bias = variables["estimate_bias"][..., data.estimates.columns]
        found["estimates"] = errors(data.estimates) - bias, xp.sqrt(data.estimates.variance)
    return found

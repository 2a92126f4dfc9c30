"""The pilot fit: the posterior mode, with the dispersions and loadings that the model holds fixed.

It is block coordinate ascent. Fisher scoring steps (`scoring.py`) for the samples and for the
genes take turns with steps for the dispersions (`dispersion.py`). Factors then start from the
principal components of the Pearson residuals. For n samples and G genes of pure noise, the
largest singular value is about sqrt(n) + sqrt(G), the edge of the Marchenko-Pastur law, and a
component is kept only if it lies clearly beyond that.
"""

import numpy as np
from scipy.special import logsumexp

from bayesops.deconvolution.inference.pilot.dispersion import update_dispersion, update_independence
from bayesops.deconvolution.inference.pilot.marker_profiles import learn_marker_profiles
from bayesops.deconvolution.inference.pilot.scoring import fit_samples, update_genes, update_samples
from bayesops.deconvolution.inputs.cohort import MIXTURE, Evidence, Roles
from bayesops.deconvolution.inputs.design import Design
from bayesops.deconvolution.inputs.subsets import log_mean_profile, representative_samples
from bayesops.deconvolution.model import priors
from bayesops.deconvolution.model.mean import Point, without_factors
from bayesops.deconvolution.model.specification import Specification

# Each factor of a source without pure samples can take over some of the purity axis.
_MOST_FACTORS = {Evidence.PURE: 2, Evidence.NONE: 1, Evidence.MARKERS: 0}
_SAMPLES_PER_FACTOR = 8  # with fewer, a factor would only describe single samples
# The edge holds for large matrices of normal noise, and these are neither.
_NOISE_EDGE_MARGIN = 1.15


def _start(roles: Roles, counts: np.ndarray, pure_source: np.ndarray, centre: np.ndarray) -> Point:
    (samples, _), sources = counts.shape, len(roles.sources)
    totals, mixed = np.maximum(counts.sum(axis=1), 1), pure_source == MIXTURE
    profile, weights = centre.copy(), np.ones((samples, sources))
    bulk = log_mean_profile(counts[mixed], totals[mixed])
    for j, evidence in enumerate(roles.evidence):
        if evidence is Evidence.PURE:
            profile[j] = log_mean_profile(counts[pure_source == j], totals[pure_source == j])
        elif evidence is Evidence.NONE:
            profile[j] = np.where(np.isfinite(centre[j]), bulk, -np.inf)
            weights[:, j] = 2 * sources
    weights[~mixed] = np.eye(sources)[pure_source[~mixed]]
    with np.errstate(divide="ignore"):
        abundance = np.log(weights / weights.sum(axis=1, keepdims=True) * totals[:, None])
    return without_factors(abundance, profile)


def _coordinate_ascent(
    point: Point, counts: np.ndarray, centre: np.ndarray, spread: np.ndarray, rounds: int
) -> None:
    for round_ in range(rounds):
        update_samples(point, counts)
        covariance = update_genes(point, counts, centre, spread)
        _normalise(point, (spread > priors.FIXED_PROFILE_SPREAD).any(axis=1))
        if round_ >= 6 and round_ % 2 == 0:
            update_independence(point, counts, covariance)
        if round_ < 10 or round_ % 2 == 0:
            update_dispersion(point, counts, covariance)


def _normalise(point: Point, sources: np.ndarray) -> None:
    total = logsumexp(point.profile, axis=1) * sources
    point.profile -= total[:, None]
    point.abundance += total


def _add_factors(
    roles: Roles, point: Point, counts: np.ndarray, pure_source: np.ndarray, factors: int | None
) -> None:
    """Start each source's factors from the residuals' components that stand out from noise."""
    expected, (samples, genes) = point.expected(), counts.shape
    residuals = np.clip(expected.score(counts) / np.sqrt(expected.information), -4, 4)
    latents = np.zeros((samples, len(point.profile), factors or max(_MOST_FACTORS.values())))
    usual = _MOST_FACTORS.copy()
    if {Evidence.MARKERS, Evidence.NONE} <= set(roles.evidence):
        # Normal tissue's factors would stand in for its immune cells, and chains would mix slowly.
        usual[Evidence.PURE] = 0
    for j, evidence in enumerate(roles.evidence):
        rows = pure_source == (j if evidence is Evidence.PURE else MIXTURE)
        most = usual[evidence] if factors is None else factors
        most = min(most, rows.sum() // _SAMPLES_PER_FACTOR, genes // 20)
        if evidence is Evidence.MARKERS or most == 0:
            continue
        centred = residuals[rows] - residuals[rows].mean(axis=0)
        centred /= np.sqrt(np.maximum((centred**2).mean(axis=0), 1e-3))
        scores, strengths, _ = np.linalg.svd(centred, full_matrices=False)
        edge = _NOISE_EDGE_MARGIN * (np.sqrt(rows.sum()) + np.sqrt(genes))
        rank = point.ranks[j] = (strengths[:most] > edge).sum()
        latents[rows, j, :rank] = scores[:, :rank] * np.sqrt(rows.sum())
    point.latents = latents[:, :, : point.ranks.max()].copy()
    point.basis = np.zeros((len(point.profile), point.ranks.max(), genes))


def fit_pilot(design: Design, factors: int | None) -> Specification:
    rows = representative_samples(design)
    counts, pure_source = design.counts[rows], design.pure_source[rows]
    reads, is_mixture = counts.sum(axis=1), pure_source == MIXTURE
    centre = priors.profile_centre(design, design.marker_source, counts, reads, is_mixture)
    spread = np.ones_like(centre)
    if design.marker_shares is not None:
        is_marked = design.defined_by(Evidence.MARKERS)
        centre[is_marked] = learn_marker_profiles(design, design.marker_shares, centre)
        spread[is_marked] = priors.FIXED_PROFILE_SPREAD
    point = _start(design, counts, pure_source, centre)
    for _ in range(3):
        update_samples(point, counts)
    _coordinate_ascent(
        point, counts, centre, spread, 15 if design.defined_by(Evidence.PURE).all() else 25
    )
    # The fractions have had the first claim on the variation; factors get what is left.
    _add_factors(design, point, counts, pure_source, factors)
    if point.ranks.any():
        for _ in range(4):
            covariance = update_genes(point, counts, centre, spread, with_loadings=True)
            update_dispersion(point, counts, covariance[:, : len(centre), : len(centre)])
        _coordinate_ascent(point, counts, centre, spread, 6)
    pilot, _ = fit_samples(point, design.counts, design.pure_source)
    return Specification(design, pilot, centre, spread)

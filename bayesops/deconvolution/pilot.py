"""The pilot fit: what the Bayesian model holds fixed, and where its chains start.

It settles the dispersions and each source's factors, by alternating Fisher scoring.
"""

import numpy as np
from scipy.special import logsumexp

from bayesops.deconvolution.cohort import MIXTURE, Cohort, Evidence
from bayesops.deconvolution.dispersion import update_dispersion, update_independence
from bayesops.deconvolution.point import (
    Expected,
    Point,
    update_genes,
    update_samples,
    without_factors,
)

# Each factor of a source without pure samples can take over some of the purity axis.
_MOST_FACTORS = {Evidence.PURE: 2, Evidence.NONE: 1, Evidence.MARKERS: 0}
_SAMPLES_PER_FACTOR = 8
_MOST_PER_GROUP = 300  # more samples than this add nothing to the pilot but time
_NOISE_EDGE_MARGIN = 1.15
_MARKER_SOURCE_SHARE = 0.2  # of a mixture's reads, a priori
_SAMPLES_AT_ONCE = 256


def pilot_samples(cohort: Cohort) -> np.ndarray:
    """Evenly spaced samples of each source, and of the mixtures."""
    groups = (np.flatnonzero(cohort.pure_source == j) for j in np.unique(cohort.pure_source))
    return np.sort(np.concatenate([spread(group, _MOST_PER_GROUP) for group in groups]))


def spread(items: np.ndarray, count: int) -> np.ndarray:
    """At most `count` of the items, evenly spaced."""
    return items[np.linspace(0, len(items) - 1, min(count, len(items))).round().astype(int)]


def log_mean_profile(counts: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """Deep samples count for more, but less than their depth."""
    weight = totals**-0.5
    return np.log((weight @ counts + 0.3 * weight.mean()) / (weight @ totals))


def prior_centre(
    cohort: Cohort, counts: np.ndarray, totals: np.ndarray, genes: np.ndarray | slice
) -> np.ndarray:
    """(J, G): every source is expected to resemble the cohort, apart from the markers."""
    centre = np.tile(log_mean_profile(counts, totals), (len(cohort.sources), 1))
    owner = cohort.marker_source[genes]
    centre[np.ix_(~cohort.defined_by(Evidence.PURE), owner >= 0)] = -np.inf
    markers = np.flatnonzero(owner >= 0)
    centre[owner[markers], markers] = log_mean_profile(counts[:, markers], totals) - np.log(
        _MARKER_SOURCE_SHARE
    )
    return centre


def _start(
    cohort: Cohort, counts: np.ndarray, pure_source: np.ndarray, centre: np.ndarray
) -> Point:
    (samples, _), sources = counts.shape, len(cohort.sources)
    totals, mixed = np.maximum(counts.sum(axis=1), 1), pure_source == MIXTURE
    profile, weights = centre.copy(), np.ones((samples, sources))
    bulk = log_mean_profile(counts[mixed], totals[mixed])
    for j, evidence in enumerate(cohort.evidence):
        if evidence is Evidence.PURE:
            profile[j] = log_mean_profile(counts[pure_source == j], totals[pure_source == j])
        elif evidence is Evidence.NONE:
            profile[j] = np.where(np.isfinite(centre[j]), bulk, -np.inf)
            weights[:, j] = 2 * sources
    weights[~mixed] = np.eye(sources)[pure_source[~mixed]]
    with np.errstate(divide="ignore"):
        abundance = np.log(weights / weights.sum(axis=1, keepdims=True) * totals[:, None])
    return without_factors(abundance, profile)


def leverage(point: Point, expected: Expected, gene_covariance: np.ndarray) -> np.ndarray:
    """Each count's pull on its fitted value: through its gene's profiles, and roughly the rest."""
    genes = expected.mean.shape[1]
    shares = expected.shares.transpose(2, 1, 0)
    own = ((shares @ gene_covariance) * shares).sum(axis=2).T
    present = np.isfinite(point.abundance)
    per_sample = present @ (1 + point.ranks) / genes
    loadings = np.einsum(
        "jsg,j->sg", expected.shares, point.ranks / np.maximum(present.sum(axis=0), 1)
    )
    return own * expected.information + per_sample[:, None] + loadings


def refresh_dispersion(point: Point, counts: np.ndarray, gene_covariance: np.ndarray) -> None:
    expected = point.expected()
    update_dispersion(point, counts, expected, leverage(point, expected, gene_covariance))


def _alternate(point: Point, counts: np.ndarray, centre: np.ndarray, rounds: int) -> None:
    for round_ in range(rounds):
        update_samples(point, counts)
        covariance = update_genes(point, counts, centre)
        _normalise(point)
        if round_ >= 6 and round_ % 2 == 0:
            expected = point.expected()
            update_independence(point, counts, expected, leverage(point, expected, covariance))
        if round_ < 10 or round_ % 2 == 0:
            refresh_dispersion(point, counts, covariance)


def _normalise(point: Point) -> None:
    total = logsumexp(point.profile, axis=1)
    point.profile -= total[:, None]
    point.abundance += total


def _add_factors(
    cohort: Cohort, point: Point, counts: np.ndarray, pure_source: np.ndarray, factors: int | None
) -> None:
    """Start each source's factors from the residuals' components that stand out from noise."""
    expected, (samples, genes) = point.expected(), counts.shape
    residuals = np.clip(expected.score(counts) / np.sqrt(expected.information), -4, 4)
    latents = np.zeros((samples, len(point.profile), factors or max(_MOST_FACTORS.values())))
    for j, evidence in enumerate(cohort.evidence):
        rows = pure_source == (j if evidence is Evidence.PURE else MIXTURE)
        most = _MOST_FACTORS[evidence] if factors is None else factors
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


def fit_samples(
    point: Point, counts: np.ndarray, pure_source: np.ndarray
) -> tuple[Point, np.ndarray]:
    """Fit any samples to the genes' parameters of `point`. Also returns their covariances."""
    sources = len(point.profile)
    weights = np.where(pure_source[:, None] == MIXTURE, 1 / sources, np.eye(sources)[pure_source])
    with np.errstate(divide="ignore"):
        abundance = np.log(weights * np.maximum(counts.sum(axis=1), 1)[:, None])
    fitted = point.of_samples(slice(0))
    fitted.abundance, fitted.latents = abundance, np.zeros((len(counts), *point.latents.shape[1:]))
    covariances = []
    for first in range(0, len(counts), _SAMPLES_AT_ONCE):
        rows = slice(first, first + _SAMPLES_AT_ONCE)
        for _ in range(30):
            change, covariance = update_samples(fitted.of_samples(rows), counts[rows])
            if change < 1e-3:
                break
        covariances.append(covariance)
    return fitted, np.concatenate(covariances)


def fit_pilot(cohort: Cohort, genes: np.ndarray, factors: int | None) -> tuple[Point, np.ndarray]:
    """The estimate for all samples, and the centre of the profiles' prior."""
    rows, all_counts = pilot_samples(cohort), cohort.counts_of(genes)
    counts, pure_source = all_counts[rows], cohort.pure_source[rows]
    centre = prior_centre(cohort, counts, np.maximum(counts.sum(axis=1), 1), genes)
    point = _start(cohort, counts, pure_source, centre)
    for _ in range(3):
        update_samples(point, counts)
    _alternate(point, counts, centre, 15 if cohort.defined_by(Evidence.PURE).all() else 25)
    # The fractions have had the first claim on the variation; factors get what is left.
    _add_factors(cohort, point, counts, pure_source, factors)
    if point.ranks.any():
        for _ in range(4):
            covariance = update_genes(point, counts, centre, learn_basis=True)
            refresh_dispersion(point, counts, covariance[:, : len(centre), : len(centre)])
        _alternate(point, counts, centre, 6)
    return fit_samples(point, all_counts, cohort.pure_source)[0], centre

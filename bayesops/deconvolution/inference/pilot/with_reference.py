"""The pilot fit against a reference: the platform effect, the dispersions and the abundances.

The types' levels come from the mixtures' mean alone (`levels.py`). How the markers vary together
between mixtures would seem to inform them too. But in real cohorts markers also vary together for
other reasons, and a joint fit follows those.
"""

from dataclasses import replace

import numpy as np
from scipy.special import logsumexp

from bayesops.deconvolution.inference.pilot import gene_dispersion
from bayesops.deconvolution.inference.pilot.levels import Levels, fit_levels, pooled
from bayesops.deconvolution.inference.pilot.scoring import fit_samples, update_samples
from bayesops.deconvolution.inputs.atlas import Atlas
from bayesops.deconvolution.inputs.cohort import Cohort
from bayesops.deconvolution.inputs.design import Design, design_of
from bayesops.deconvolution.inputs.reference_cohort import exposures
from bayesops.deconvolution.inputs.subsets import log_mean_profile, representative_samples
from bayesops.deconvolution.inputs.type_markers import choose_markers
from bayesops.deconvolution.model import priors
from bayesops.deconvolution.model.expected import Expected
from bayesops.deconvolution.model.mean import TYPICAL_DISPERSION, Point, without_factors
from bayesops.deconvolution.model.platform import Platform
from bayesops.deconvolution.model.specification import Specification

_ROUNDS, _ROUNDS_WITH_UNKNOWN = 12, 15
_LEAST_WEIGHT = 1e-3
_UNKNOWN_SHARE = (0.02, 0.98)  # the range of its first estimate


def marker_weights(shares: np.ndarray, marker_source: np.ndarray, alike: np.ndarray) -> np.ndarray:
    """The square of its own type's share of each marker, beside that type's best marker.

    Where other types give most of a marker's reads, its changes are mostly theirs, and the
    smallest error in their profiles passes for a change in its own type.
    """
    weights = np.ones(len(marker_source))
    for j in np.unique(marker_source[marker_source < len(shares)]):
        own = shares[alike[: len(shares)] == alike[j]][:, marker_source == j].sum(axis=0)
        weights[marker_source == j] = (own / own.max()) ** 2
    return np.maximum(weights, _LEAST_WEIGHT)


def _types_reads(cohort: Cohort, slope: float, fit: Levels) -> tuple[float, float]:
    """The types' log reads in all genes, per unit of level, and its sd."""
    assert cohort.atlas is not None
    atlas = cohort.atlas.of_genes(np.flatnonzero(cohort.atlas.is_usable))
    blend = (
        fit.levels[: cohort.n_cell_types] @ atlas.profile / fit.levels[: cohort.n_cell_types].sum()
    )
    # The genes that the reference lacks are taken to divide as the others do.
    unseen = np.log(cohort.totals.sum() / cohort.counts[atlas.rows].sum(dtype=float))
    mean = np.log(blend @ np.exp(slope * atlas.log_length)) + fit.size**2 / 2 + unseen
    return mean, np.hypot(fit.size, unseen) / 2


def _update_unknown(point: Point, counts: np.ndarray, centre: np.ndarray) -> np.ndarray:
    """One scoring step for the unknown source's profile, given the types'.

    Returns the change in the log of the types' part of each gene that would fit best, with the
    unknown's profile free to follow, and the variance of that change.
    """
    abundance, profile = np.exp(point.abundance), np.exp(point.profile)
    parts = np.array([abundance[:, :-1] @ profile[:-1], np.outer(abundance[:, -1], profile[-1])])
    expected, prior = Expected(parts, point.dispersion[:2], 0.0), priors.log_profile(centre)
    score, fisher = (
        expected.by_gene(expected.score(counts)),
        expected.pairs_by_gene(expected.information),
    )
    own = fisher[:, 1, 1] + prior.precision(point.profile[-1])
    step = (score[:, 1] + prior.gradient(point.profile[-1])) / own
    variance = 1 / (fisher[:, 0, 0] - fisher[:, 0, 1] ** 2 / own + 1e-6)
    point.profile[-1] += np.clip(step, -1, 1)
    return np.array([np.clip((score[:, 0] - fisher[:, 0, 1] * step) * variance, -1, 1), variance])


class _Fit:
    """The state of the pilot fit. Abundances are in reads of the reference's protocol."""

    def __init__(
        self, design: Design, atlas: Atlas, slope: float, marker_source: np.ndarray
    ) -> None:
        self.design, self.atlas, self.marker_source = design, atlas, marker_source
        self.rows = representative_samples(design.pure_source)
        self.counts, self.of_types = design.counts[self.rows], marker_source < design.n_cell_types
        self.bulk = pooled(self.counts)
        self.depth = self.counts.sum(axis=1) / self.bulk.sum()
        self.reference = atlas.profile * np.exp(slope * atlas.log_length)
        self.effect, self.dispersion = (
            np.zeros(len(marker_source)),
            np.full(len(marker_source), TYPICAL_DISPERSION),
        )

    def set_levels(self, counts: np.ndarray, noise: np.ndarray, *others: np.ndarray) -> None:
        """`others` are rough profiles of further sources."""
        genes, error = self.of_types, np.vstack([self.atlas.error, *map(np.ones_like, others)])
        profile = np.vstack([self.reference, *others])
        self.levels = fit_levels(counts[genes], noise[genes], profile[:, genes], error[:, genes])
        self.effect[genes] = self.levels.effect

    def set_mixtures(self, point: Point, rounds: int) -> None:
        n_cell_types = self.design.n_cell_types
        shares = np.exp(point.abundance).mean(axis=0)[:, None] * np.exp(point.profile)
        shares = (shares / shares.sum(axis=0))[:n_cell_types]
        assert self.design.alike is not None
        weights = marker_weights(shares, self.marker_source, self.design.alike)
        between_donors = (shares**2 * self.atlas.donor_variance).sum(axis=0)
        self.dispersion = gene_dispersion.fit_mixtures(
            point, self.counts, between_donors, weights, rounds
        )

    def of_types_alone(self) -> Point:
        for _ in range(2):  # the second time, with the dispersions known
            self.set_levels(self.bulk, self.dispersion / len(self.counts))
            abundance = np.log(np.outer(self.depth, self.levels.levels))
            point = self.normalised(abundance, np.log(self.reference) + self.effect)
            self.set_mixtures(point, _ROUNDS)
        return point

    def normalised(self, abundance: np.ndarray, profile: np.ndarray) -> Point:
        """With abundances that add up to about the reads of the markers, as their prior expects."""
        self.log_unit = logsumexp(abundance) - np.log(self.counts.sum())
        return without_factors(abundance - self.log_unit, profile + self.log_unit)

    def with_unknown(self, cohort: Cohort, slope: float) -> tuple[Point, np.ndarray]:
        """Also returns the centre of the unknown's prior: it has a type's markers as others do."""
        n_cell_types, totals = self.design.n_cell_types, self.design.totals[self.rows]
        centre = np.sort(self.reference, axis=0)[(n_cell_types - 1) // 2]
        self.set_levels(self.bulk, self.dispersion / len(self.counts), centre)
        abundance = np.outer(self.depth, self.levels.levels[:n_cell_types])
        of_types = abundance.sum(axis=1) * np.exp(_types_reads(cohort, slope, self.levels)[0])
        share = np.clip(1 - np.mean(of_types / totals), *_UNKNOWN_SHARE)
        own = log_mean_profile(self.counts, totals) - np.log(share)
        centre = np.where(self.of_types, np.log(centre), own)
        profile = np.vstack([np.log(self.reference) + self.effect, centre])
        point = self.normalised(np.log(np.column_stack([abundance, share * totals])), profile)
        centre = centre + self.log_unit
        for round_ in range(_ROUNDS_WITH_UNKNOWN):
            if round_ % 5 == 2:
                self.set_mixtures(point, 6)
            update_samples(point, self.counts)
            _update_unknown(point, self.counts, centre)
            change, variance = _update_unknown(point, self.counts, centre)
            levels = (np.exp(point.abundance[:, :n_cell_types]) / self.depth[:, None]).mean(axis=0)
            self.set_levels(levels @ np.exp(point.profile[:n_cell_types] + change), variance)
            point.abundance[:, :n_cell_types] += np.log(self.levels.levels / levels) - self.log_unit
            point.profile[:n_cell_types] = np.log(self.reference) + self.effect + self.log_unit
        for _ in range(3):
            _update_unknown(point, self.counts, centre)
            update_samples(point, self.counts)
        return point, centre


def _content(atlas: Atlas, has_unknown: bool) -> tuple[np.ndarray, np.ndarray]:
    """Each source's mRNA per cell, and the sd of its log. An unknown's is a typical type's."""
    if atlas.unit == "reads":
        return np.ones(len(atlas.content) + has_unknown), np.zeros(len(atlas.content) + has_unknown)
    prior_sd = priors.LOG_CONTENT_SD if atlas.has_content else priors.UNMEASURED_LOG_CONTENT_SD
    content, sd = atlas.content, np.hypot(prior_sd, atlas.content_error)
    if has_unknown:
        content = np.append(content, np.exp(np.log(content).mean()))
        sd = np.append(sd, priors.UNMEASURED_LOG_CONTENT_SD)
    return content, sd


def fit_reference_pilot(
    cohort: Cohort, alike: np.ndarray, slope: float, n_genes: int | None
) -> Specification:
    """`slope` is that of the platform effect on gene length, from all well-expressed genes."""
    assert cohort.atlas is not None
    atlas, n_cell_types = cohort.atlas, cohort.n_cell_types
    has_unknown = len(cohort.sources) > n_cell_types
    bulk = None
    if has_unknown:
        rows = representative_samples(cohort.pure_source)
        bulk = np.exp(log_mean_profile(cohort.counts_of(atlas.rows, rows), cohort.totals[rows]))
    marker_source = choose_markers(atlas, alike[:n_cell_types], bulk, n_genes)
    genes = np.flatnonzero(marker_source >= 0)
    atlas = atlas.of_genes(genes)
    design = design_of(cohort, atlas.rows)
    exposure = exposures(design.totals)
    counts, totals = design.counts / exposure[:, None], design.totals / exposure
    design = replace(design, counts=counts, totals=totals, alike=alike)
    fit = _Fit(design, atlas, slope, marker_source[genes])
    point, of_unknown = (
        fit.with_unknown(cohort, slope) if bulk is not None else (fit.of_types_alone(), None)
    )
    sources = len(cohort.sources)
    pilot, _ = fit_samples(point, design.counts, design.pure_source)

    centre, covariance = pilot.profile.copy(), np.zeros((sources, sources))
    in_common = (priors.MARKERS_IN_COMMON * fit.levels.size) ** 2 * np.eye(n_cell_types)
    covariance[:n_cell_types, :n_cell_types] = fit.levels.covariance + in_common
    log_reads, log_reads_sd = (np.full(sources, x) for x in _types_reads(cohort, slope, fit.levels))
    log_reads += fit.log_unit
    if of_unknown is not None:
        centre[-1], abundance = of_unknown, np.exp(pilot.abundance).sum(axis=0)
        left = design.totals.sum() - abundance[:n_cell_types] @ np.exp(log_reads[:n_cell_types])
        in_markers = np.exp(pilot.profile[-1]).sum()
        log_reads[-1] = np.log(max(left / abundance[-1], in_markers))
        log_reads_sd[-1] = priors.LOG_READS_SD
        covariance[-1, -1] = (priors.UNKNOWN_LEVEL * fit.levels.size) ** 2
    platform = Platform(
        fit.effect,
        fit.levels.size,
        slope,
        covariance,
        fit.dispersion,
        log_reads,
        log_reads_sd,
        *_content(atlas, has_unknown),
    )
    return Specification(design, pilot, centre, np.ones_like(centre), platform)

"""The pilot fit against a reference: the platform effect, the dispersions and the abundances.

The types' levels come from the mixtures' mean alone (`levels.py`). How the markers vary together
between mixtures would seem to inform them too. But in real cohorts markers also vary together for
other reasons, and a joint fit follows those.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

from bayesops.deconvolution.inference.pilot.gene_dispersion import fit_mixtures
from bayesops.deconvolution.inference.pilot.levels import Levels, fit_levels, pooled
from bayesops.deconvolution.inference.pilot.scoring import fit_samples, update_samples
from bayesops.deconvolution.inputs.atlas import Atlas
from bayesops.deconvolution.inputs.cohort import Cohort
from bayesops.deconvolution.inputs.design import Design, design_of
from bayesops.deconvolution.inputs.moments import TYPICAL_DISPERSION
from bayesops.deconvolution.inputs.reference_cohort import exposures
from bayesops.deconvolution.inputs.subsets import log_mean_profile, representative_samples
from bayesops.deconvolution.inputs.type_markers import choose_markers
from bayesops.deconvolution.model import priors
from bayesops.deconvolution.model.expected import Expected
from bayesops.deconvolution.model.mean import Point, without_factors
from bayesops.deconvolution.model.platform import Platform
from bayesops.deconvolution.model.specification import Specification

_ROUNDS = 12  # of `fit_mixtures`, from a start that only has the types' mean levels
_LEAST_WEIGHT = 1e-3  # weights are divided by
# With an unknown source, the mixtures' dispersions are refitted before each of these stretches of
# rounds. Not before the first rounds: the rough start would pass for noise.
_FIRST_ROUNDS, _LATER_ROUNDS = 2, (5, 5, 3)
_REFIT_ROUNDS, _SETTLING_ROUNDS = 6, 3  # few, since each starts near its answer
_UNKNOWN_SHARE = (0.02, 0.98)  # the range of its first estimate: logarithms need room either side


@dataclass(frozen=True, eq=False)
class _Markers:
    """The markers' counts in some mixtures, and what the reference expects of them."""

    counts: np.ndarray  # (S, G)
    totals: np.ndarray  # (S,)
    atlas: Atlas
    slope: float
    source: np.ndarray  # (G,): whose marker each gene is
    alike: np.ndarray  # (J,)

    @cached_property
    def reference(self) -> np.ndarray:
        """(types, G): with the part of the platform effect that gene length explains."""
        return self.atlas.profile * np.exp(self.slope * self.atlas.log_length)

    @cached_property
    def of_types(self) -> np.ndarray:
        return self.source < len(self.reference)

    @cached_property
    def bulk(self) -> np.ndarray:
        return pooled(self.counts)

    @cached_property
    def depth(self) -> np.ndarray:
        return self.counts.sum(axis=1) / self.bulk.sum()

    def effect(self, levels: Levels) -> np.ndarray:
        """(G,): the rest of the platform effect. An unknown source's markers have none."""
        effect = np.zeros(len(self.source))
        effect[self.of_types] = levels.effect
        return effect

    def log_profiles(self, levels: Levels) -> np.ndarray:
        return np.log(self.reference) + self.effect(levels)


class _Fit(NamedTuple):
    point: Point
    centre: np.ndarray  # (J, G): of the log profiles' prior
    levels: Levels
    dispersion: np.ndarray  # (G,): before the markers are weighted
    log_unit: float  # of the abundances, in reads of the reference's protocol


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


def _fit_levels(
    markers: _Markers, counts: np.ndarray, noise: np.ndarray, *others: np.ndarray
) -> Levels:
    """From pooled counts and their dispersions. `others` are rough profiles of further sources."""
    genes, error = markers.of_types, np.vstack([markers.atlas.error, *map(np.ones_like, others)])
    profile = np.vstack([markers.reference, *others])
    return fit_levels(counts[genes], noise[genes], profile[:, genes], error[:, genes])


def _fit_mixtures(markers: _Markers, point: Point, rounds: int) -> np.ndarray:
    """Update the point's abundances and dispersions. Returns the unweighted dispersions."""
    shares = np.exp(point.abundance).mean(axis=0)[:, None] * np.exp(point.profile)
    shares = (shares / shares.sum(axis=0))[: len(markers.reference)]
    weights = marker_weights(shares, markers.source, markers.alike)
    between_donors = (shares**2 * markers.atlas.donor_variance).sum(axis=0)
    return fit_mixtures(point, markers.counts, between_donors, weights, rounds)


def _start(markers: _Markers, abundance: np.ndarray, profile: np.ndarray) -> tuple[Point, float]:
    """A point and its log unit. Its abundances add up to the reads, as their prior expects."""
    log_unit = logsumexp(np.log(abundance)) - np.log(markers.counts.sum())
    return without_factors(np.log(abundance) - log_unit, profile + log_unit), log_unit


def _fit_types_alone(markers: _Markers) -> _Fit:
    dispersion = np.full(len(markers.source), TYPICAL_DISPERSION)
    for _ in range(2):  # the second time, with the dispersions known
        levels = _fit_levels(markers, markers.bulk, dispersion / len(markers.counts))
        abundance = np.outer(markers.depth, levels.levels)
        point, log_unit = _start(markers, abundance, markers.log_profiles(levels))
        dispersion = _fit_mixtures(markers, point, _ROUNDS)
    return _Fit(point, point.profile.copy(), levels, dispersion, log_unit)


def _start_with_unknown(markers: _Markers, cohort: Cohort) -> tuple[Point, float]:
    """The unknown source has the reads that the types leave, and their markers as others do."""
    types = len(markers.reference)
    typical = np.sort(markers.reference, axis=0)[(types - 1) // 2]
    noise = np.full(len(markers.source), TYPICAL_DISPERSION / len(markers.counts))
    levels = _fit_levels(markers, markers.bulk, noise, typical)
    abundance = np.outer(markers.depth, levels.levels[:types])
    reads = abundance.sum(axis=1) * np.exp(_types_reads(cohort, markers.slope, levels)[0])
    share = np.clip(1 - np.mean(reads / markers.totals), *_UNKNOWN_SHARE)
    own = log_mean_profile(markers.counts, markers.totals) - np.log(share)
    unknown = np.where(markers.of_types, np.log(typical), own)
    abundance = np.column_stack([abundance, share * markers.totals])
    return _start(markers, abundance, np.vstack([markers.log_profiles(levels), unknown]))


def _take_turns(markers: _Markers, point: Point, centre: np.ndarray, log_unit: float) -> Levels:
    """Update the point's abundances, then the unknown's profile, then the types' levels."""
    update_samples(point, markers.counts)
    _update_unknown(point, markers.counts, centre)
    change, variance = _update_unknown(point, markers.counts, centre)
    current = (np.exp(point.abundance[:, :-1]) / markers.depth[:, None]).mean(axis=0)
    levels = _fit_levels(markers, current @ np.exp(point.profile[:-1] + change), variance)
    point.abundance[:, :-1] += np.log(levels.levels / current) - log_unit
    point.profile[:-1] = markers.log_profiles(levels) + log_unit
    return levels


def _fit_with_unknown(markers: _Markers, cohort: Cohort) -> _Fit:
    point, log_unit = _start_with_unknown(markers, cohort)
    centre = point.profile[-1].copy()
    for _ in range(_FIRST_ROUNDS):
        _take_turns(markers, point, centre, log_unit)
    for rounds in _LATER_ROUNDS:
        dispersion = _fit_mixtures(markers, point, _REFIT_ROUNDS)
        for _ in range(rounds):
            levels = _take_turns(markers, point, centre, log_unit)
    for _ in range(_SETTLING_ROUNDS):
        _update_unknown(point, markers.counts, centre)
        update_samples(point, markers.counts)
    return _Fit(point, np.vstack([point.profile[:-1], centre]), levels, dispersion, log_unit)


def _content(atlas: Atlas, has_unknown: bool) -> tuple[np.ndarray, np.ndarray]:
    """Each source's mRNA per cell, and the sd of its log. An unknown's is a typical type's."""
    if atlas.unit == "reads":
        return np.ones(len(atlas.content) + has_unknown), np.zeros(len(atlas.content) + has_unknown)
    content, sd = atlas.content, np.hypot(priors.LOG_CONTENT_SD, atlas.content_error)
    if has_unknown:
        content = np.append(content, np.exp(np.log(content).mean()))
        sd = np.append(sd, priors.UNMEASURED_LOG_CONTENT_SD)
    return content, sd


def _platform(
    cohort: Cohort, design: Design, markers: _Markers, fit: _Fit, pilot: Point
) -> Platform:
    sources, types, size = len(cohort.sources), cohort.n_cell_types, fit.levels.size
    covariance = np.zeros((sources, sources))
    in_common = (priors.MARKERS_IN_COMMON * size) ** 2 * np.eye(types)
    covariance[:types, :types] = fit.levels.covariance + in_common
    mean, sd = _types_reads(cohort, markers.slope, fit.levels)
    log_reads, log_reads_sd = np.full(sources, mean + fit.log_unit), np.full(sources, sd)
    if has_unknown := sources > types:
        abundance = np.exp(pilot.abundance).sum(axis=0)
        left = design.totals.sum() - abundance[:types] @ np.exp(log_reads[:types])
        in_markers = np.exp(pilot.profile[-1]).sum()
        log_reads[-1] = np.log(max(left / abundance[-1], in_markers))
        log_reads_sd[-1] = priors.LOG_READS_SD
        covariance[-1, -1] = (priors.UNKNOWN_LEVEL * size) ** 2
    content, log_content_sd = _content(markers.atlas, has_unknown)
    return Platform(
        effect=markers.effect(fit.levels),
        size=size,
        length_slope=markers.slope,
        level_covariance=covariance,
        dispersion=fit.dispersion,
        log_reads=log_reads,
        log_reads_sd=log_reads_sd,
        content=content,
        log_content_sd=log_content_sd,
    )


def fit_reference_pilot(
    cohort: Cohort, alike: np.ndarray, slope: float, n_genes: int | None
) -> Specification:
    """`slope` is that of the platform effect on gene length, from all well-expressed genes."""
    assert cohort.atlas is not None
    atlas, rows = cohort.atlas, representative_samples(cohort.pure_source)
    bulk = None
    if has_unknown := len(cohort.sources) > cohort.n_cell_types:
        bulk = np.exp(log_mean_profile(cohort.counts_of(atlas.rows, rows), cohort.totals[rows]))
    source = choose_markers(atlas, alike[: cohort.n_cell_types], bulk, n_genes)
    genes = np.flatnonzero(source >= 0)
    atlas = atlas.of_genes(genes)
    design = design_of(cohort, atlas.rows)
    exposure = exposures(design.totals)
    counts, totals = design.counts / exposure[:, None], design.totals / exposure
    design = replace(design, counts=counts, totals=totals, alike=alike)

    markers = _Markers(counts[rows], totals[rows], atlas, slope, source[genes], alike)
    fit = _fit_with_unknown(markers, cohort) if has_unknown else _fit_types_alone(markers)
    pilot, _ = fit_samples(fit.point, counts, design.pure_source)
    platform = _platform(cohort, design, markers, fit, pilot)
    return Specification(design, pilot, fit.centre, np.ones_like(fit.centre), platform)

"""The pilot fit against a reference: the platform effect, the dispersions and the abundances.

The types' levels come from the mixtures' mean alone (`levels.py`). How the markers vary together
between mixtures would seem to inform them too. But in real cohorts markers also vary together for
other reasons, and a joint fit follows those.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag

from bayesops.deconvolution.inference.pilot.concentration import (
    LEAST_CONCENTRATION,
    learn_concentration,
)
from bayesops.deconvolution.inference.pilot.gene_dispersion import fit_mixtures, marker_weights
from bayesops.deconvolution.inference.pilot.levels import Levels, level_errors
from bayesops.deconvolution.inference.pilot.other_source import OtherSource
from bayesops.deconvolution.inference.pilot.panel import Panel
from bayesops.deconvolution.inference.pilot.scoring import fit_samples
from bayesops.deconvolution.inputs.cohort import Cohort
from bayesops.deconvolution.inputs.design import design_of
from bayesops.deconvolution.inputs.reference_cohort import exposures
from bayesops.deconvolution.model import priors
from bayesops.deconvolution.model.mean import Point, without_factors
from bayesops.deconvolution.model.platform import Platform
from bayesops.deconvolution.model.specification import Specification

_ROUNDS = 12  # of `fit_mixtures`, from a start that only has the types' mean levels
# The size of the platform effect from which markers get their whole weights. In a reference without
# one, the other types' levels of a marker can be trusted, and it needs no weight.
_OF_ANOTHER_PROTOCOL = 0.5
_JITTER = 1e-6  # types that are alike share one error, which would leave its covariance singular


class _Sources(NamedTuple):
    """Those of a panel, and perhaps one that it lacks. A unit of each has the same reads."""

    profile: np.ndarray  # (J, G)
    levels: np.ndarray  # (J,)
    covariance: np.ndarray  # (J, J): of the log levels
    blur: np.ndarray  # (J,)
    fit: Levels


def _types_alone(panel: Panel, source: np.ndarray) -> _Sources:
    fit = panel.levels()
    return _Sources(panel.profile * np.exp(fit.effect), fit.levels, *level_errors(fit, source), fit)


def _with_other(panel: Panel, source: np.ndarray, other: OtherSource) -> _Sources:
    fit, level = other.fit, other.fit.levels.sum() * other.share / (1 - other.share)
    profile = np.vstack([panel.profile * np.exp(fit.residuals), other.profile / level])
    covariance, blur = level_errors(fit, source)
    covariance += (priors.BESIDE_OTHER_SD * other.share) ** 2 * np.eye(len(blur))
    own = other.share_sd**2 + priors.OTHER_LEVEL_SD**2 + fit.size**2
    levels = np.append(fit.levels, level)
    return _Sources(profile, levels, block_diag(covariance, own), np.append(blur, 0), fit)


def _fit_mixtures(panel: Panel, source: np.ndarray, sources: _Sources) -> tuple[Point, np.ndarray]:
    """Also returns the dispersions before the markers are weighted."""
    # The abundances add up to the reads, as their prior expects.
    parts = sources.levels[:, None] * sources.profile
    abundance = np.outer(panel.counts.sum(axis=1), sources.levels / sources.levels.sum())
    profile = sources.profile * sources.levels.sum() / parts.sum()
    point, shares = without_factors(np.log(abundance + 1e-9), np.log(profile)), parts / parts.sum(0)
    weights = marker_weights(shares, source) ** min(sources.fit.size / _OF_ANOTHER_PROTOCOL, 1)
    between_donors = (shares[: len(panel.profile)] ** 2 * panel.donor_variance).sum(axis=0)
    dispersion = fit_mixtures(point, panel.counts, between_donors, weights, _ROUNDS)
    learn_concentration(point, panel.counts)
    return point, dispersion


def _of_each_type(point: Point, alike: np.ndarray) -> Point:
    """Types that are alike have their group's profile, and divide its abundance and its prior."""
    members = np.bincount(alike)[alike]
    divided = without_factors(point.abundance[:, alike] - np.log(members), point.profile[alike])
    concentration = np.maximum(point.concentrations[alike] / members, LEAST_CONCENTRATION)
    return replace(divided, dispersion=point.dispersion[alike], concentration=concentration)


def _content(cohort: Cohort) -> tuple[np.ndarray, np.ndarray]:
    """Each source's mRNA per cell, and the sd of its log."""
    atlas = cohort.atlas
    if atlas is None or cohort.reference is None or atlas.unit == "reads":
        return np.ones(len(cohort.sources)), np.zeros(len(cohort.sources))
    content, sd = atlas.content, np.hypot(priors.LOG_CONTENT_SD, atlas.content_error)
    if len(content) == len(cohort.sources):
        return content, sd
    if given := cohort.reference._unknown_content:
        return np.append(content, given), np.append(sd, priors.LOG_CONTENT_SD)
    typical = np.exp(np.log(content).mean())  # a prior, which the sheet's known_ values correct
    return np.append(content, typical), np.append(sd, priors.UNMEASURED_LOG_CONTENT_SD)


def fit_reference_pilot(
    cohort: Cohort,
    whole: Panel,
    marker_source: np.ndarray,
    other: OtherSource | None,
    alike: np.ndarray,
    length_slope: float,
) -> Specification:
    """`alike` has the position of each of the cohort's sources among the panel's."""
    genes = np.flatnonzero(marker_source >= 0)
    panel, source = whole.of_genes(genes), marker_source[genes]
    design = design_of(cohort, panel.rows)
    exposure = exposures(design.totals)
    counts, totals = design.counts / exposure[:, None], design.totals / exposure
    design = replace(design, counts=counts, totals=totals, alike=alike)

    sources = _with_other(panel, source, other) if other else _types_alone(panel, source)
    point, dispersion = _fit_mixtures(panel, source, sources)
    pilot, _ = fit_samples(_of_each_type(point, alike), counts, design.pure_source)
    content, log_content_sd = _content(cohort)
    platform = Platform(
        effect=sources.fit.effect,
        size=sources.fit.size,
        length_slope=length_slope,
        level_covariance=sources.covariance[np.ix_(alike, alike)] + _JITTER * np.eye(len(alike)),
        blur=sources.blur[alike],
        dispersion=dispersion,
        log_reads=np.zeros(len(alike)),
        log_reads_sd=np.zeros(len(alike)),
        content=content,
        log_content_sd=log_content_sd,
    )
    return Specification(design, pilot, pilot.profile, np.zeros_like(pilot.profile), platform)

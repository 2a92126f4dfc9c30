"""A source that the reference lacks: its profile and its size.

Of each gene's mean count, that source has some part, and the types have the rest. Three things
inform the part, which is summed over a grid:

- the rest must match the reference, but for the platform effect;
- the source is expected to resemble a typical type, with heavy tails;
- the more of a gene it has, the more that gene follows it from mixture to mixture.

Its size follows from two things. The types' levels say how many reads they leave. And the shares
add up to one, so the larger of two parts must vary less, in proportion, than the smaller.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit, softmax

from bayesops.deconvolution.inference.pilot.gene_dispersion import fit_mixtures, marker_weights
from bayesops.deconvolution.inference.pilot.levels import Levels, next_size
from bayesops.deconvolution.inference.pilot.panel import Panel, median_type
from bayesops.deconvolution.inputs.moments import TYPICAL_DISPERSION
from bayesops.deconvolution.model import priors
from bayesops.deconvolution.model.mean import Point, without_factors

_LOGITS, _SPACING = np.linspace(-5, 5, 15, retstep=True)  # of its part of a gene: 1% to 99%
_SILENT_ELSEWHERE = 1e-5  # of its reads, in a gene that the types lack: a faint gene's
_ROUNDS, _LEVEL_STEPS, _SAMPLE_STEPS = 8, 6, 6  # few, since each starts near its answer
_RATE = 0.8  # damped, since the parts change with every step
_LEAST_CURVATURE = 0.2  # of what it would be if the parts were known: it can come out negative
_SHARE_RANGE = (0.02, 0.98)  # of what the types leave: a logit needs room either side
_SD_BY_LEVELS, _LEAST_SD_BY_VARIATION = 0.7, 0.2  # of the logit of its share, by either evidence


class OtherSource(NamedTuple):
    fit: Levels  # of the types, to their part of the counts
    profile: np.ndarray  # (G,): its own part of the pooled counts
    share: float  # of the reads
    share_sd: float  # of its logit


def _log_likelihoods(panel: Panel, point: Point, dispersion: np.ndarray) -> np.ndarray:
    """(grid, G): of the mixtures' departures from their mean, at each part."""
    depth = np.maximum(panel.counts.sum(axis=1, keepdims=True), 1) / panel.bulk.sum()
    parts = point.parts()
    types, own = (x / (x / depth).mean(axis=0) for x in (parts[:-1].sum(axis=0), parts[-1]))
    sums = []
    for part in expit(_LOGITS):
        mean = (panel.bulk + 0.5) * (types + part * (own - types))
        terms = panel.counts * np.log(mean / (1 + dispersion * mean))
        sums.append((terms - np.log1p(dispersion * mean) / dispersion).sum(axis=0))
    return np.array(sums)


def _update_levels(
    panel: Panel,
    fit: Levels,
    expected: np.ndarray,
    of_mixtures: np.ndarray | float,
    is_marker: np.ndarray,
) -> tuple[Levels, np.ndarray]:
    """One scoring step, given the counts `expected` of the source. Also returns its parts."""
    blend, parts = fit.levels @ panel.profile, expit(_LOGITS)[:, None]
    shares = fit.levels[:, None] * panel.profile / blend
    residuals = np.log((1 - parts) * (panel.bulk + 0.5) / blend)
    spread = fit.size**2 + (shares**2 * panel.error).sum(axis=0)
    noise = 1 / (panel.bulk + 0.5) + panel.dispersion / len(panel.counts)
    variance = spread + noise + (parts * _SPACING / 2) ** 2
    platform, own = priors.platform(np.sqrt(variance)), priors.OTHER_PROFILE
    surplus = _LOGITS[:, None] - np.log(expected / blend)
    logps = platform.log_density(residuals) - np.log(variance) / 2 + own.log_density(surplus)
    chances = softmax(logps + of_mixtures, axis=0)

    def average(values: np.ndarray) -> np.ndarray:
        return (chances * values).sum(axis=0)

    slopes = own.gradient(surplus) - platform.gradient(residuals)
    score, curvature = (
        average(slopes),
        average(platform.precision(residuals) + own.precision(surplus)),
    )
    curvature = np.maximum(curvature - average((slopes - score) ** 2), _LEAST_CURVATURE * curvature)
    gradient = shares @ (score * is_marker) + 1 - len(shares) * fit.levels / fit.levels.sum()
    information = shares * (curvature * is_marker) @ shares.T + np.eye(len(shares))
    levels = fit.levels * np.exp(_RATE * np.clip(np.linalg.solve(information, gradient), -1, 1))
    part = expit(average(_LOGITS[:, None]))
    updated = fit._replace(
        levels=levels,
        size=next_size(fit.size, residuals, variance, chances * is_marker),
        shares=shares,
        residuals=np.log((1 - part) * (panel.bulk + 0.5) / (levels @ panel.profile)),
        spread=spread,
        noise=noise,
    )
    return updated, part


def _share(of_types: np.ndarray, own: np.ndarray) -> tuple[float, float]:
    """Its mean share and the sd of that logit. `own` is in proportion to each mixture's share."""
    estimates = [
        (priors.OTHER_SHARE.mu, priors.OTHER_SHARE.sigma),
        (logit(np.clip(1 - of_types.mean(), *_SHARE_RANGE)), _SD_BY_LEVELS),
    ]
    types, own = of_types / of_types.mean() - 1, own / own.mean() - 1
    if len(own) > 2 and types @ own < 0:
        # The two regressions of one on the other bracket the truth.
        explained = (types @ own) ** 2 / (types @ types * (own @ own))
        variance = np.log(explained) ** 2 + (1 - explained) / len(own) + _LEAST_SD_BY_VARIATION**2
        estimates.append((np.log(types.std() / own.std()), np.sqrt(variance)))
    means, sds = np.array(estimates).T
    return float(expit(np.average(means, weights=sds**-2))), float((sds**-2).sum() ** -0.5)


def fit_other_source(whole: Panel, marker_source: np.ndarray) -> OtherSource:
    """On the genes that have a `marker_source`. Its own markers have the last."""
    whole, genes = whole.of_a_few(), np.flatnonzero(marker_source >= 0)
    panel, source, reads = whole.of_genes(genes), marker_source[genes], whole.profile.sum(axis=1)
    is_marker, total = source < len(reads), whole.bulk.sum()
    typical = median_type(whole.profile) + _SILENT_ELSEWHERE * reads.mean()
    typical = total * typical[genes] / typical.sum()
    depth = np.maximum(whole.counts.sum(axis=1), 1) / total

    share, share_sd = float(expit(priors.OTHER_SHARE.mu)), np.inf
    fit = panel.of_genes(np.flatnonzero(is_marker)).levels(typical[is_marker], TYPICAL_DISPERSION)
    fit = fit._replace(levels=fit.levels[:-1] * (1 - share) * total / (fit.levels[:-1] @ reads))
    abundance = np.outer(depth, np.ones(len(reads) + 1))  # in multiples of the mean mixture's
    of_mixtures: np.ndarray | float = 0.0
    for _ in range(_ROUNDS):
        for _ in range(_LEVEL_STEPS):
            fit, part = _update_levels(panel, fit, share * typical, of_mixtures, is_marker)
        own = part * (panel.bulk + 0.5)
        parts = np.vstack([fit.levels[:, None] * panel.profile * np.exp(fit.residuals), own])
        units = np.append(fit.levels * reads, share * total) * panel.bulk.sum() / total
        point = without_factors(np.log(abundance * units), np.log(parts / units[:, None]))
        weights = marker_weights(parts / parts.sum(axis=0), source)
        dispersion = fit_mixtures(point, panel.counts, 0 * own, weights, _SAMPLE_STEPS)
        of_mixtures = _log_likelihoods(panel, point, dispersion)
        relative = np.exp(point.abundance) / units / depth[:, None]
        share, share_sd = _share(relative[:, :-1] @ (fit.levels * reads) / total, relative[:, -1])
        abundance = relative / relative.mean(axis=0) * depth[:, None]
    return OtherSource(fit, own, share, share_sd)

"""Whether the evidence asks for a source that the reference lacks.

Such a source has the genes that all types share, but not their markers, so the median type can
stand in for it. The mixtures' mean may need much of that, or their amounts of it may differ. And
what the mean has beyond every blend may come and go. No platform effect can feign the last two,
since it is the same in every mixture.
"""

import numpy as np

from bayesops.deconvolution.inference.pilot.gene_dispersion import fit_mixtures
from bayesops.deconvolution.inference.pilot.levels import Levels
from bayesops.deconvolution.inference.pilot.panel import Panel, median_type
from bayesops.deconvolution.inputs.moments import TYPICAL_DISPERSION
from bayesops.deconvolution.model import priors
from bayesops.deconvolution.model.mean import without_factors

# In the mean, it must improve the log-likelihood by this much, and have this share of the reads.
# Genes are not independent, so a sound cohort can reach the first with a tenth of its reads.
_LEAST_GAIN, _LEAST_SHARE = 20.0, 0.15
# Its share must have this sd between mixtures, where sound real cohorts have up to 0.06, and stand
# so many standard errors above the noise. And the mean must not speak against it.
_LEAST_SWING, _SWING_SDS, _GREATEST_LOSS = 0.07, 3.5, 3.0
# Or the mean's surplus must vary by this much of itself, where sound cohorts have up to 0.12.
_LEAST_SWING_OF_SURPLUS = 0.2
# Once fitted, it must have lessened the platform effect, unless that is too small to measure.
# Otherwise it has only taken the place of a type.
_SIZE_LEFT, _TOO_SMALL_TO_MEASURE = 0.9, 0.06
_ROUNDS = 10  # of `fit_mixtures`, from a start that only has the types' mean levels
_LARGEST_RESIDUAL = 4.0  # in sds: a mixture is judged by many genes, not by one
_OPEN = 3.0  # the prior sd of an abundance, over its estimate: it only keeps rare types in bounds


def _amounts(panel: Panel, fit: Levels, stand_in: np.ndarray) -> tuple[np.ndarray, ...]:
    """By one scoring step: each mixture's amount of a profile, its sd, and the types' shares."""
    profile = np.vstack([panel.profile, stand_in]) * np.exp(fit.residuals)
    profile *= fit.levels.sum() / (fit.levels @ profile[:-1]).sum()
    start = np.outer(np.maximum(panel.counts.sum(axis=1), 1), fit.levels / fit.levels.sum())
    point = without_factors(np.log(start), np.log(profile[:-1]))
    fit_mixtures(point, panel.counts, np.zeros_like(panel.bulk), 1.0, _ROUNDS)
    expected, abundance = point.expected(), np.exp(point.abundance)
    precision, total = expected.information / expected.mean**2, abundance.sum(axis=1)
    residuals = (panel.counts - expected.mean) * np.sqrt(precision)
    score = np.sqrt(precision) * residuals.clip(-_LARGEST_RESIDUAL, _LARGEST_RESIDUAL) @ profile.T
    information = np.array([profile * weights @ profile.T for weights in precision])
    information += np.column_stack([_OPEN * abundance, total])[:, None] ** -2 * np.eye(len(profile))
    covariance = np.linalg.inv(information)[:, -1]
    share, sd = np.vecdot(covariance, score), np.sqrt(covariance[:, -1])
    return share / total, sd / total, abundance / total[:, None]


def _swing(panel: Panel, fit: Levels, stand_in: np.ndarray) -> float:
    """The amount's sd between mixtures beyond what the types' shares explain; zero if in doubt."""
    if len(panel.counts) < 3:
        return 0.0
    share, sd, of_types = _amounts(panel.of_a_few(), fit, stand_in)
    features = of_types / sd[:, None]
    gram = features.T @ features + priors.MARKERS_IN_COMMON**-2 * np.eye(len(panel.profile))
    hat = features @ np.linalg.solve(gram, features.T)
    residuals, freedom = share / sd - hat @ (share / sd), len(sd) - np.trace(hat)
    excess = residuals @ residuals / freedom - 1
    is_clear = excess > _SWING_SDS * np.sqrt(2 / freedom)
    return float(np.sqrt(excess / np.mean(sd**-2))) if is_clear else 0.0


def size_to_beat(panel: Panel) -> float:
    """The size below which a further source must bring the platform effect; zero if none fits."""
    plain, median = panel.levels(), median_type(panel.profile)
    mean_blend = plain.levels @ panel.profile / plain.levels.sum()
    surplus = mean_blend * np.maximum(-np.expm1(-plain.residuals), -1)
    is_missing = (
        plain.size > _TOO_SMALL_TO_MEASURE
        and _swing(panel, plain, surplus) > _LEAST_SWING_OF_SURPLUS
    )
    if not is_missing and len(panel.profile) > 1:  # a lone type is its own median
        fit = panel.levels(median, TYPICAL_DISPERSION)
        gain, share = fit.log_likelihood - plain.log_likelihood, fit.levels[-1] / fit.levels.sum()
        is_missing = (gain > _LEAST_GAIN and share > _LEAST_SHARE) or (
            gain > -_GREATEST_LOSS and _swing(panel, plain, median) > _LEAST_SWING
        )
    return float(np.hypot(_SIZE_LEFT * plain.size, _TOO_SMALL_TO_MEASURE)) if is_missing else 0.0

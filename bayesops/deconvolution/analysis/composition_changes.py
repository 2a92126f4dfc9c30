"""Does a source's fraction differ between groups, or follow a quantity?

The posterior mean fractions are regressed on the sheet's columns (regression.py). Each sample's own
error is part of the scatter that the test sees, so it is not added again. What the scatter cannot
show is an error that all samples share, such as that of the scale. It stretches an effect, but
cannot make one. So it leaves the p-value alone, and widens the interval, which is that of

    stretch[d] * (effect + error * t)

over the posterior draws d and Student's t. `stretch[d]` is the slope of draw d on the means.
"""

import numpy as np
from scipy.optimize.elementwise import find_root
from scipy.special import stdtr, stdtrit

from bayesops.deconvolution.analysis.noise import Noise
from bayesops.deconvolution.analysis.q_values import adjusted_p_values
from bayesops.deconvolution.analysis.regression import regress, uncertainty
from bayesops.deconvolution.analysis.summary import INTERVAL
from bayesops.deconvolution.inputs.contrasts import Contrasts

_LEAST_ERROR = 1e-12  # for a fraction that is the same in all samples


def _stretches(draws: np.ndarray) -> np.ndarray:
    """(draws, sources), with a mean of 1."""
    means = draws.mean(axis=0)
    centred = means - means.mean(axis=0)
    return 1 + ((draws - means) * centred).sum(axis=1) / ((centred**2).sum(axis=0) + _LEAST_ERROR)


def _quantile(
    level: float, centres: np.ndarray, errors: np.ndarray, degrees: np.ndarray
) -> np.ndarray:
    """(tests,): of even mixtures of Student's t, whose centres and errors are (draws, tests)."""

    def excess(value: np.ndarray, at: np.ndarray) -> np.ndarray:
        return stdtr(degrees[at], (value - centres[:, at]) / errors[:, at]).mean(axis=0) - level

    ends = centres + errors * stdtrit(degrees, level)
    bracket = (ends - errors).min(axis=0), (ends + errors).max(axis=0)
    return find_root(excess, bracket, args=(np.arange(len(degrees)),)).x


def compare_composition(draws: np.ndarray, contrasts: Contrasts) -> dict[str, np.ndarray]:
    """From (draws, samples, sources), the table's columns, each (sources, contrasts)."""
    means, count = draws.mean(axis=0).T, len(contrasts.names)
    terms = np.column_stack([contrasts.tested, np.ones(means.shape[1]), contrasts.adjusted])
    design = np.broadcast_to(terms, (len(means), *terms.shape))
    noise = Noise(np.ones_like(means), contrasts.subjects, np.zeros(len(means)))
    centred = means - means.mean(axis=1, keepdims=True)
    fit = regress(design, centred, noise.fitted_to(design, centred))
    _, variance, degrees = uncertainty(fit, np.eye(terms.shape[1])[None, :, :count])
    effect, error = fit.coefficients[:, :count], np.sqrt(variance) + _LEAST_ERROR
    p_values = 2 * stdtr(degrees, -np.abs(effect / error))

    stretches = _stretches(draws).repeat(count, axis=1)
    mixture = stretches * effect.ravel(), np.abs(stretches) * error.ravel(), degrees.ravel()
    lower, upper = (_quantile(level, *mixture).reshape(effect.shape) for level in INTERVAL)
    baseline_mean, group_mean = contrasts.means(means)
    return {
        "effect": effect,
        "lower": lower,
        "upper": upper,
        "p_value": p_values,
        "q_value": adjusted_p_values(p_values),
        "baseline_mean": baseline_mean,
        "group_mean": group_mean,
    }

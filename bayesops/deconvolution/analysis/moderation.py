"""Lend each gene's variance the evidence of the others, as limma does (Smyth 2004).

The true variances are taken to follow a scaled inverse chi-square distribution, whose scale
depends on the genes' abundance (Law et al. 2014). It is fitted to the moments of their logarithms.
"""

import numpy as np
from scipy.optimize import brentq
from scipy.special import digamma, polygamma
from scipy.stats import rankdata

_FEWEST_GENES = 50  # fewer say too little about the distribution
_TREND_DEGREE = 3  # of a polynomial in the rank of abundance, which no extreme gene can bend
# The most is a limit on what is lent, since a few genes are always far noisier than the rest.
_PRIOR_DEGREES = (0.01, 10.0)
_LEAST_VARIANCE = 1e-12  # gives a constant gene a logarithm


def _log_bias(degrees: np.ndarray | float) -> np.ndarray:
    """The mean of log(chi-square / degrees)."""
    return digamma(degrees / 2) - np.log(degrees / 2)


def moderate(
    variances: np.ndarray, degrees: np.ndarray, abundance: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The posterior variances, and their degrees of freedom. All are (genes,)."""
    variances = np.maximum(variances, _LEAST_VARIANCE)
    if len(variances) < _FEWEST_GENES:
        return variances, degrees
    logs = np.log(variances) - _log_bias(degrees)
    powers = np.vander(rankdata(abundance) / len(logs), _TREND_DEGREE + 1)
    trend = powers @ np.linalg.lstsq(powers, logs)[0]
    excess = (logs - trend).var(ddof=powers.shape[1]) - polygamma(1, degrees / 2).mean()

    def mismatch(prior_degrees: float) -> float:
        return float(polygamma(1, prior_degrees / 2) - excess)

    most = _PRIOR_DEGREES[1]
    prior_degrees = most if mismatch(most) >= 0 else brentq(mismatch, *_PRIOR_DEGREES)
    prior = np.exp(trend + _log_bias(prior_degrees))
    total = prior_degrees + degrees
    return (prior_degrees * prior + degrees * variances) / total, total

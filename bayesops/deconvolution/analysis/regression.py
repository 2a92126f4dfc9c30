"""Batches of generalised least-squares fits, with errors that hold for unequal noise.

For balanced designs the tests are the textbook ones: Student's for two groups, the paired t-test
for pairs, and the t-test on the subjects' means if each subject is in one group.
"""

from typing import NamedTuple

import numpy as np

from bayesops.deconvolution.analysis.noise import RIDGE, Noise

_GREATEST_LEVERAGE = 0.95  # a subject that alone fixes a term leaves no residual to scale up
_TINY = np.finfo(float).tiny


class Regression(NamedTuple):
    coefficients: np.ndarray  # (fits, terms)
    root: np.ndarray  # (fits, terms, terms): root root' = (X' V^-1 X)^-1
    basis: np.ndarray  # (fits, samples, terms): the whitened design times `root`; orthonormal
    residuals: np.ndarray  # (fits, samples), whitened
    noise: Noise

    @property
    def degrees(self) -> int:
        return self.basis.shape[1] - self.basis.shape[2]

    @property
    def scale(self) -> np.ndarray:
        """(fits, 1): the factor by which V falls short of the noise's covariance."""
        return (self.residuals**2).sum(axis=1, keepdims=True) / self.degrees


class Uncertainty(NamedTuple):
    """Of some linear combinations of the coefficients."""

    influence: np.ndarray  # (fits, samples, combinations): each is influence' responses
    variance: np.ndarray  # (fits, combinations)
    degrees: np.ndarray  # (fits, combinations): of the variance


def regress(design: np.ndarray, responses: np.ndarray, noise: Noise) -> Regression:
    """Of `responses` (fits, samples) on `design` (fits, samples, terms)."""
    whitened, targets = noise.whiten(design), noise.whiten(responses[:, :, None])
    gram = whitened.mT @ whitened
    gram += np.eye(design.shape[2]) * (RIDGE * gram + _TINY)
    root = np.linalg.inv(np.linalg.cholesky(gram)).mT
    basis = whitened @ root
    projection = basis.mT @ targets
    residuals = targets - basis @ projection
    return Regression((root @ projection)[:, :, 0], root, basis, residuals[:, :, 0], noise)


def unscaled_variance(fit: Regression, combinations: np.ndarray) -> np.ndarray:
    """(fits, combinations): c' (X' V^-1 X)^-1 c."""
    return ((fit.root.mT @ combinations) ** 2).sum(axis=1)


def model_variance(fit: Regression, combinations: np.ndarray) -> np.ndarray:
    """(fits, combinations): the variance that holds if V is right."""
    return fit.scale * unscaled_variance(fit, combinations)


def _sandwich_variance(fit: Regression, influence: np.ndarray) -> np.ndarray:
    """The sum of each subject's squared contribution, which holds whatever V is.

    Residuals are smaller than the noise, so each square is scaled to be unbiased under V. For
    independent samples this is HC2 (MacKinnon and White 1985). `influence` is whitened.
    """
    by_subject, variances = fit.noise.by_subject, []
    for column in np.moveaxis(influence, 2, 0):
        fitted_away = (by_subject(column[:, :, None] * fit.basis) ** 2).sum(axis=2)
        leverage = np.minimum(fitted_away / (by_subject(column**2) + _TINY), _GREATEST_LEVERAGE)
        variances.append((by_subject(column * fit.residuals) ** 2 / (1 - leverage)).sum(axis=1))
    return np.column_stack(variances)


def _degrees(fit: Regression, influence: np.ndarray) -> np.ndarray:
    """Satterthwaite's (1946), from the expected REML information on the two variances.

    With B = W Z Z' W', the residual projector M, d = tr(M), m = tr(M B) / d and the whitened
    influence a, it is 1 / degrees = 1 / d + (a' B a / a' a - m)^2 / (tr(M B M B) - d m^2).
    """
    noise, residual = fit.noise, fit.degrees
    if noise.subjects is None:
        return np.full((len(influence), influence.shape[2]), float(residual))
    totals = noise.by_subject(noise.weights)
    eigenvalues = totals / (1 + noise.ratio[:, None] * totals)  # of B, one for each subject
    overlap = noise.by_subject(noise.whiten_transposed(fit.basis))
    fitted_away = (overlap**2).sum(axis=2)
    mean = (eigenvalues - fitted_away).sum(axis=1, keepdims=True) / residual
    square = (eigenvalues * (eigenvalues - 2 * fitted_away)).sum(axis=1)
    square += ((overlap.mT @ overlap) ** 2).sum(axis=(1, 2))
    spread = np.maximum(square[:, None] - residual * mean**2, _TINY**0.5)
    between = (noise.by_subject(noise.whiten_transposed(influence)) ** 2).sum(axis=1)
    share = between / ((influence**2).sum(axis=1) + _TINY)
    # Subjects may also differ in their response, and the sandwich has only them to tell by.
    return np.clip(1 / (1 / residual + (share - mean) ** 2 / spread), 1, totals.shape[1] - 1)


def uncertainty(fit: Regression, combinations: np.ndarray) -> Uncertainty:
    """Of combinations' coefficients, for `combinations` (fits or 1, terms, combinations).

    The variance is the larger of the model's and the sandwich. The first is too small if the
    smaller group is the noisier, and the second if a few samples carry a coefficient and happen to
    lie close to the fit.
    """
    influence = fit.basis @ (fit.root.mT @ combinations)
    variance = np.maximum(model_variance(fit, combinations), _sandwich_variance(fit, influence))
    return Uncertainty(fit.noise.whiten_transposed(influence), variance, _degrees(fit, influence))

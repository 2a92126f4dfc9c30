"""The noise of a batch of regressions, with a random intercept for each subject.

    V = diag(1 / weights) + ratio * Z Z'

is the samples' covariance, up to a factor. Z (samples, subjects) marks each subject's samples, and
`ratio` is the variance between subjects over that within them. Arrays of values are
(fits, samples, columns).
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize.elementwise import find_minimum

# From subjects that hardly differ, to samples of a subject that are all but copies.
_LOG_RATIOS = np.arange(-6.0, 11.0, 2.0)
_LOG_RATIO_TOLERANCE = 0.02  # far below the error of any estimate of a variance
RIDGE = 1e-10  # keeps a fit with collinear terms finite; their errors come out huge


@dataclass(frozen=True, eq=False)
class Noise:
    weights: np.ndarray  # (fits, samples), with a mean near 1
    subjects: np.ndarray | None  # (samples,): codes from 0, or None if the samples are independent
    ratio: np.ndarray  # (fits,)

    def by_subject(self, values: np.ndarray) -> np.ndarray:
        """Z' values: the sums over each subject's samples. An independent sample stands alone."""
        if self.subjects is None:
            return values
        order = np.argsort(self.subjects, kind="stable")
        starts = np.flatnonzero(np.diff(self.subjects[order], prepend=-1))
        return np.add.reduceat(values[:, order], starts, axis=1)

    def whiten(self, values: np.ndarray) -> np.ndarray:
        """W values, where W V W' = I."""
        return self._decorrelate(np.sqrt(self.weights)[:, :, None] * values)

    def whiten_transposed(self, values: np.ndarray) -> np.ndarray:
        """W' values."""
        return np.sqrt(self.weights)[:, :, None] * self._decorrelate(values)

    def _decorrelate(self, values: np.ndarray) -> np.ndarray:
        """Take a part of its subject's weighted mean from each sample (Fuller and Battese 1973)."""
        if self.subjects is None or not self.ratio.any():
            return values
        roots, totals = np.sqrt(self.weights)[:, :, None], self.by_subject(self.weights)
        part = 1 - (1 + self.ratio[:, None] * totals) ** -0.5
        taken = self.by_subject(roots * values) * (part / totals)[:, :, None]
        return values - roots * taken[:, self.subjects]

    def covariance(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """first' V second, column by column: (fits, columns)."""
        within = (first * second / self.weights[:, :, None]).sum(axis=1)
        between = (self.by_subject(first) * self.by_subject(second)).sum(axis=1)
        return within + self.ratio[:, None] * between

    def fitted_to(self, design: np.ndarray, responses: np.ndarray) -> "Noise":
        """With the `ratio` of greatest restricted likelihood (REML; Patterson and Thompson 1971).

        With the common factor profiled out, minus twice its logarithm is
        log|V| + log|X' V^-1 X| + (samples - terms) log(r' V^-1 r), for the residuals r.
        """
        if self.subjects is None:
            return self
        fits, samples, terms = design.shape
        columns = np.concatenate([design, responses[:, :, None]], axis=2)
        columns /= np.linalg.norm(columns, axis=1, keepdims=True) + np.finfo(float).tiny
        weighted, totals = self.weights[:, :, None] * columns, self.by_subject(self.weights)
        means = self.by_subject(weighted) / totals[:, :, None]
        within = weighted.mT @ (columns - means[:, self.subjects]) + RIDGE * np.eye(terms + 1)

        def deviance(log_ratio: np.ndarray, at: np.ndarray | slice) -> np.ndarray:
            inflation = 1 + np.exp(log_ratio)[:, None] * totals[at]
            between = means[at].mT @ (means[at] * (totals[at] / inflation)[:, :, None])
            # The factor's diagonal holds the determinant, and last the residuals' length.
            logs = 2 * np.log(np.linalg.cholesky(within[at] + between).diagonal(0, 1, 2))
            of_noise, of_design = np.log(inflation).sum(axis=1), logs[:, :-1].sum(axis=1)
            return of_noise + of_design + (samples - terms) * logs[:, -1]

        on_grid = [deviance(np.full(fits, value), slice(None)) for value in _LOG_RATIOS]
        best = _LOG_RATIOS[np.argmin(on_grid, axis=0)]
        step = _LOG_RATIOS[1] - _LOG_RATIOS[0]
        refined = find_minimum(
            deviance,
            (best - step, best, best + step),
            args=(np.arange(fits),),
            tolerances={"xatol": _LOG_RATIO_TOLERANCE},
        )
        # It has no bracket where the best ratio is at an end of the grid.
        return replace(self, ratio=np.exp(np.where(refined.success, refined.x, best)))

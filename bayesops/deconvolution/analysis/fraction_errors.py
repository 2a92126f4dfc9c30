"""The errors of the fractions that a regression's residuals cannot show.

Each sample's own error adds to the scatter, so a test allows for it already. Two kinds do not:

- An error that all samples share, as of the scale, moves one source's changes to another.
- If the groups differ in composition, noisy fractions correct for only a part of that difference.
  This is regression dilution, and the rest looks like a change in the sources' marker genes.
"""

import numpy as np

from bayesops.deconvolution.inputs.contrasts import Contrasts
from bayesops.deconvolution.inputs.subsets import evenly_spaced

_DRAWS = 64  # they only give a variance, so few will do
_SINGULAR = 1e-6  # fractions sum to one, so one direction holds only rounding errors


def systematic_moves(draws: np.ndarray, contrasts: Contrasts) -> np.ndarray:
    """(moves, samples, sources), from draws (draws, samples, sources).

    The squares of how far these would move an estimate add up to its mean squared error.
    """
    means = draws.mean(axis=0)
    errors = draws[evenly_spaced(np.arange(len(draws)), _DRAWS)] - means
    shared = means @ (np.linalg.pinv(means) @ errors)
    own = (errors - shared).reshape(-1, means.shape[1])
    own_covariance = own.T @ own / len(own)

    design = np.column_stack([contrasts.tested, np.ones(len(means)), contrasts.adjusted])
    coefficients = np.linalg.lstsq(design, means)[0]
    scatter = means - design @ coefficients
    total_covariance = own_covariance + scatter.T @ scatter / len(means)
    unreliability = np.linalg.pinv(total_covariance, rtol=_SINGULAR) @ own_covariance
    uncorrected = contrasts.tested @ coefficients[: len(contrasts.names)] @ unreliability
    return np.concatenate([shared / np.sqrt(len(shared)), uncorrected[None]])

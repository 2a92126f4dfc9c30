"""Batches of least-squares fits, with standard errors that hold for outliers and unequal noise."""

from typing import NamedTuple

import numpy as np

_RIDGE = 1e-10  # keeps a fit with collinear terms finite; their errors come out huge
_GREATEST_LEVERAGE = 0.95  # a sample that alone fixes a term leaves no residual to scale up


class Regression(NamedTuple):
    coefficients: np.ndarray  # (fits, terms)
    influence: np.ndarray  # (fits, tested, samples): those coefficients are influence @ responses
    variance: np.ndarray  # (fits, tested)
    degrees: int


def regress(design: np.ndarray, responses: np.ndarray, tested: slice) -> Regression:
    """Of `responses` (fits, samples) on `design` (fits or 1, samples, terms).

    The variance is the larger of the classical one and the sandwich HC3 (MacKinnon and White 1985).
    The first is too small if the smaller group is the noisier, and the second if a few samples
    carry a coefficient and happen to lie close to the fit.
    """
    lengths = np.linalg.norm(design, axis=1, keepdims=True) + np.finfo(float).tiny
    unit = (design / lengths).transpose(0, 2, 1)
    gram = unit @ unit.transpose(0, 2, 1) + _RIDGE * np.eye(design.shape[2])
    solver = np.linalg.inv(gram) @ unit
    leverage = np.einsum("fts,fts->fs", solver, unit)
    solver /= lengths.transpose(0, 2, 1)
    coefficients = solver @ responses[:, :, None]
    residuals = responses - (design @ coefficients)[:, :, 0]
    degrees, squares = design.shape[1] - design.shape[2], solver[:, tested] ** 2
    classical = squares.sum(axis=2) * (residuals**2).sum(axis=1, keepdims=True) / degrees
    left_out = residuals / (1 - np.minimum(leverage, _GREATEST_LEVERAGE))
    sandwich = (squares @ left_out[:, :, None] ** 2)[:, :, 0]
    variance = np.maximum(classical, sandwich)
    return Regression(coefficients[:, :, 0], solver[:, tested], variance, degrees)

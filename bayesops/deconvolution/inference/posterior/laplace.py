"""An approximation that needs no sampler: draws from a Gaussian in the whitened variables.

The whitening starts as Laplace's approximation, a Gaussian with the Fisher information as its
precision. It bends that Gaussian at the boundary at zero, and `calibration.py` centres it. So
standard normal draws, sent through the whitening, are approximate draws of every variable.
"""

from typing import NamedTuple

import numpy as np
import xarray as xr

from bayesops.deconvolution.inference.posterior.draws import Recorder
from bayesops.deconvolution.inference.posterior.target import Density
from bayesops.deconvolution.inference.posterior.whitening import Whitening

_BATCH = 50  # draws at once, to bound the memory
_CHECKED_DRAWS = 48  # a mean of so many squares has an error of about a fifth
_FAR_OFF = 1e3  # it fails the check, and its square is finite


class FisherDivergence(NamedTuple):
    """The Fisher divergence from the Gaussian to the posterior: zero if they are the same."""

    of_mixtures: np.ndarray  # in each mixture's least normal abundance
    # In the least normal of the added variables, and of the directions that move all mixtures.
    shared: float


def check(whitening: Whitening, density: Density, rng: np.random.Generator) -> FisherDivergence:
    """Compare the two gradients at fresh draws."""
    layout = whitening.layout
    white = rng.normal(size=(_CHECKED_DRAWS, layout.size))
    logps, slopes = zip(*(whitening.log_density(density, point) for point in white), strict=True)
    # A draw that the model rules out is as far off as can be.
    residuals = np.where(np.isfinite(logps)[:, None], slopes + white, np.nan)
    residuals = np.nan_to_num(residuals, nan=_FAR_OFF).clip(-_FAR_OFF, _FAR_OFF)
    squares = layout.split((residuals**2).mean(axis=0))
    of_all = np.hstack([whitening.shared.coordinates(residuals), residuals[:, layout.added]])
    shared = (of_all**2).mean(axis=0).max(initial=0)
    return FisherDivergence(squares["abundance"].max(axis=1), float(shared))


def draw(
    whitening: Whitening, recorder: Recorder, draws: int, rng: np.random.Generator
) -> xr.DataTree:
    sizes = [min(_BATCH, draws - done) for done in range(0, draws, _BATCH)]
    batches = [
        recorder.variables(whitening, rng.normal(size=(size, whitening.layout.size)), rng)
        for size in sizes
    ]
    return xr.DataTree.from_dict({"posterior": recorder.dataset([batches])})

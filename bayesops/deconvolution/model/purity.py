"""DNA purity, from the signature's reading of each mixture. All fractions here are angles.

    reading[s]    ~ Normal(tissue[s] + signature_bias, error)     with a flat prior on tissue[s]
    is_healthy[s] ~ Bernoulli(healthy[s])
    purity[s]     = tissue[s] * dilution[s], or if healthy tissue[s] + signature_bias - reading[s]
    known[s]      ~ Normal(purity[s], KNOWN_ERROR)
    estimate[s]   ~ Normal(c + offset + estimate_slope * (purity[s] - c), ESTIMATE_ERROR)

where c is the mean reading. The reading takes each sample for a tumour, and the signature says
apart from it how likely the sample is to be healthy: its purity is then zero, up to the `error`.
The `dilution` holds the purity below what the reads of the sheet's normal tissue leave room for.
The estimates' slope is learnt: if they do not follow the readings, both their order and their
average count for little. Functions that take `xp` run on NumPy arrays, with any leading axes, and
on PyTensor variables.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import NamedTuple

import numpy as np

from bayesops.deconvolution.model import priors
from bayesops.deconvolution.model.families import Family, Normal, StudentT
from bayesops.deconvolution.model.mean import Tensor

KNOWN_ERROR = 0.03  # a purity from DNA is itself an estimate
BIAS_DEGREES = 5.0  # few cohorts measured the bias, so its prior has heavy tails
_OFFSET_OF_FLAT_ESTIMATES = 3.0  # estimates that are flat may have this many times the usual offset
_LEAST_READING = 0.1  # readings are divided by


class Measurement(NamedTuple):
    """values ~ Normal(intercept + slope * purity[rows], sd)"""

    rows: np.ndarray
    values: np.ndarray
    intercept: Tensor
    slope: Tensor
    sd: float


@dataclass(frozen=True, eq=False)
class PurityModel:
    readings: np.ndarray  # (mixtures,)
    healthy: np.ndarray  # (mixtures,): the chance of holding no tumour
    error: float  # of a reading, within a cohort
    shared_error: float  # the root mean square bias of the cohorts that were left out of training
    estimates: np.ndarray  # (mixtures,), NaN for gaps
    known: np.ndarray  # likewise
    is_tumour: np.ndarray  # (sources,)
    is_normal: np.ndarray  # (sources,): those with pure samples

    @property
    def needs_two_stages(self) -> bool:
        """Whether, in one model, the measurements would act on the reads through the dilution."""
        return bool(self.is_normal.any() and np.isfinite([self.known, self.estimates]).any())

    @property
    def priors(self) -> dict[str, Family]:
        """Of the variables that all mixtures share."""
        bias = StudentT(BIAS_DEGREES, 0.0, self.shared_error)
        shared: dict[str, Family] = {"signature_bias": bias}
        if np.isfinite(self.estimates).any():
            shared["estimate_offset"] = priors.ESTIMATE_BIAS
            shared["estimate_slope"] = Normal(1.0, 0.5)
        return shared

    def dilution(self, xp: ModuleType, reads: Tensor) -> Tensor:
        """(mixtures,), from the fractions of the reads. It is 1 without normal tissue."""
        tumour = (reads * self.is_tumour).sum(axis=-1) + 1e-12
        room = xp.arctan(xp.sqrt(tumour / ((reads * self.is_normal).sum(axis=-1) + 1e-24)))
        return xp.minimum(room / np.clip(self.readings, _LEAST_READING, 1.5), 1.0)

    def angle_if_healthy(self, shared: Mapping[str, Tensor], tissue: Tensor) -> Tensor:
        return tissue + shared["signature_bias"][..., None] - self.readings

    def measurements(self, xp: ModuleType, shared: Mapping[str, Tensor]) -> dict[str, Measurement]:
        found = {}
        if len(rows := np.flatnonzero(np.isfinite(self.known))):
            found["known_purity"] = Measurement(rows, self.known[rows], 0.0, 1.0, KNOWN_ERROR)
        if len(rows := np.flatnonzero(np.isfinite(self.estimates))):
            offset, slope = (shared[f"estimate_{name}"][..., None] for name in ("offset", "slope"))
            offset = offset * xp.sqrt(1 + (_OFFSET_OF_FLAT_ESTIMATES * (1 - slope)) ** 2)
            intercept = offset + (1 - slope) * self.readings[rows].mean()
            found["estimated_purity"] = Measurement(
                rows, self.estimates[rows], intercept, slope, priors.ESTIMATE_ERROR
            )
        return found

    def proportions(self, xp: ModuleType, purity: Tensor, reads: Tensor) -> Tensor:
        """The other sources share what the tumour leaves, as they share its reads."""
        tumour = xp.sin(xp.clip(purity, 0, np.pi / 2))[..., None] ** 2
        others = (reads + 1e-12) * ~self.is_tumour
        return tumour * self.is_tumour + (1 - tumour) * others / others.sum(axis=-1, keepdims=True)

"""The counts' mean and dispersion, for sample s, gene g and source j.

    counts[s, g] ~ NegativeBinomial(mean[s, g], dispersion[s, g])
    mean[s, g]   = exposure[s] * sum_j abundance[s, j] * exp(logits[s, j, g])
    logits[s, j] = profile[j] + latents[s, j] @ basis[j]

`Point` computes this in NumPy, for an exposure of one. The PyMC model has the fused likelihood.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from bayesops.deconvolution.inputs.moments import TYPICAL_DISPERSION
from bayesops.deconvolution.model.expected import Expected, ExpectedWithoutFactors

type Tensor = Any  # a NumPy array or a PyTensor variable, to go with `xp`: numpy or pytensor.tensor


@dataclass
class Point:
    """A value for every parameter of the counts."""

    abundance: np.ndarray  # (S, J), logarithms; -inf where a sample lacks a source
    latents: np.ndarray  # (S, J, K)
    profile: np.ndarray  # (J, G), logarithms; -inf where a source lacks a gene
    basis: np.ndarray  # (J, K, G); zero beyond a source's rank
    ranks: np.ndarray  # (J,)
    dispersion: np.ndarray  # (J, G)
    independence: float = 0.0  # the part of the noise that each source draws for itself
    concentration: np.ndarray | float = 1.0  # (J,): of the fractions' Dirichlet prior

    def of_samples(self, samples: np.ndarray | slice) -> "Point":
        return replace(self, abundance=self.abundance[samples], latents=self.latents[samples])

    @property
    def active(self) -> tuple[np.ndarray, np.ndarray]:
        """The (source, factor) pairs in use."""
        sources, factors = np.nonzero(np.arange(self.basis.shape[1]) < self.ranks[:, None])
        return sources, factors

    @property
    def concentrations(self) -> np.ndarray:
        return np.full(len(self.profile), self.concentration)

    def parts(self) -> np.ndarray:
        """Each source's expected counts, (J, S, G)."""
        parts = np.exp(self.abundance.T)[:, :, None] * np.exp(self.profile)[:, None]
        for j in np.flatnonzero(self.ranks):
            parts[j] *= np.exp(self.latents[:, j] @ self.basis[j])
        return parts

    def expected(self) -> Expected:
        noise = self.dispersion, self.independence
        if self.ranks.any():
            return Expected(self.parts(), *noise)
        return ExpectedWithoutFactors(np.exp(self.abundance), np.exp(self.profile), *noise)


def without_factors(abundance: np.ndarray, profile: np.ndarray) -> Point:
    sources, genes = profile.shape
    return Point(
        abundance=abundance,
        latents=np.zeros((len(abundance), sources, 0)),
        profile=profile,
        basis=np.zeros((sources, 0, genes)),
        ranks=np.zeros(sources, int),
        dispersion=np.full(profile.shape, TYPICAL_DISPERSION),
    )


class Factors(NamedTuple):
    basis: Tensor  # (J, K, G)
    selection: Tensor  # (F, J, K): one at the source and the number of each factor in use


def factors_of(point: Point) -> Factors:
    sources, numbers = point.active
    selection = np.zeros((len(sources), *point.basis.shape[:2]))
    selection[np.arange(len(sources)), sources, numbers] = 1
    return Factors(point.basis, selection)


def factor_arguments(latents: Tensor | None, factors: Factors) -> dict[str, Tensor]:
    """The fused likelihood's `latents` (S, J, K) and `basis`, from the latents in use (S, F)."""
    if latents is None:
        return {}
    # A sum of products compiles several times faster than a matrix product, and this one is small.
    by_source = (latents[:, :, None, None] * factors.selection).sum(axis=1)
    return {"latents": by_source, "basis": factors.basis}


def all_abundances(xp: ModuleType, variables: Mapping[str, Tensor], pure: Tensor) -> Tensor:
    """(S, J): the mixtures', then the references'. `pure` has a one at each reference's source."""
    if "reference_abundance" not in variables:
        return variables["abundance"]
    of_references = variables["reference_abundance"][..., None] * pure
    return xp.concatenate([variables["abundance"], of_references], axis=-2)

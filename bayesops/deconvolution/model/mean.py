"""The counts' mean and dispersion, for sample s, gene g and source j.

    counts[s, g] ~ NegativeBinomial(mean[s, g], dispersion[s, g])
    mean[s, g]   = exposure[s] * sum_j abundance[s, j] * exp(logits[s, j, g])
    logits[s, j] = profile[j] + latents[s, j] @ basis[j]

`Point` computes this in NumPy, for an exposure of one.
`mixture_arguments` gives it to the fused likelihood.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from scipy.special import softmax

from bayesops.deconvolution.model.expected import Expected, ExpectedWithoutFactors

type Tensor = Any  # a NumPy array or a PyTensor variable, to go with `xp`: numpy or pytensor.tensor

TYPICAL_DISPERSION = 0.1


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

    def of_samples(self, samples: np.ndarray | slice) -> "Point":
        return replace(self, abundance=self.abundance[samples], latents=self.latents[samples])

    @property
    def active(self) -> tuple[np.ndarray, np.ndarray]:
        """The (source, factor) pairs in use."""
        sources, factors = np.nonzero(np.arange(self.basis.shape[1]) < self.ranks[:, None])
        return sources, factors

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
    covariance: Tensor  # (J, K, K): of the loadings, weighted by the pilot fit's profile


def factors_of(point: Point) -> Factors:
    (sources, numbers), weights = point.active, softmax(point.profile, axis=1)[:, None]
    selection = np.zeros((len(sources), *point.basis.shape[:2]))
    selection[np.arange(len(sources)), sources, numbers] = 1
    centred = point.basis - (point.basis * weights).sum(axis=2, keepdims=True)
    return Factors(point.basis, selection, (centred * weights) @ centred.transpose(0, 2, 1))


def mixture_arguments(
    xp: ModuleType, abundance: Tensor, offset: Tensor, latents: Tensor | None, factors: Factors
) -> dict[str, Tensor]:
    """The likelihood's arguments, from abundances (S, J), log profiles and latents (S, F).

    The likelihood divides each profile by its sum. Multiplying the sum back in keeps one large
    gene from moving every sample's weights, which would slow the sampler. The factors' effect on
    the log of that sum is expanded to second order, in the loadings' mean and covariance.
    """
    profile = xp.exp(offset)
    sums = profile.sum(axis=1)
    reads, arguments = abundance * sums, {}
    if latents is not None:
        # Sums of products compile several times faster than matrix products, and these are small.
        z = (latents[:, :, None, None] * factors.selection).sum(axis=1)
        mean = (factors.basis * profile[:, None]).sum(axis=2) / sums[:, None]
        slope = mean + (factors.covariance * z[:, :, None]).sum(axis=3) / 2
        reads = reads * xp.exp((z * slope).sum(axis=2))
        arguments = {"latents": z, "basis": factors.basis}
    exposure = reads.sum(axis=1)
    weights = reads / exposure[:, None]
    return {"exposure": exposure, "weights": weights, "offset": offset, **arguments}


def all_abundances(xp: ModuleType, variables: Mapping[str, Tensor], pure: Tensor) -> Tensor:
    """(S, J): the mixtures', then the references'. `pure` has a one at each reference's source."""
    if "reference_abundance" not in variables:
        return variables["abundance"]
    of_references = variables["reference_abundance"][..., None] * pure
    return xp.concatenate([variables["abundance"], of_references], axis=-2)

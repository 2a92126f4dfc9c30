"""The PyMC model."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy.special import softmax

from bayesops.deconvolution.design import Design
from bayesops.deconvolution.point import PROFILE_DEGREES, PROFILE_SCALE, Point
from bayesops.deconvolution.scale import add_proportions
from bayesops.distributions.count_mixture import MixtureNegativeBinomial


def mixture_arguments(pilot: Point, abundance: Any, latents: Any, offset: Any) -> dict[str, Any]:
    """The likelihood's arguments, from abundances (S, J), latents (S, factors) and log profiles.

    The likelihood normalises each profile. Multiplying the normaliser back in keeps one large
    gene from moving every sample's weights, which would slow the sampler.
    """
    reads, factors = abundance * pt.exp(offset).sum(axis=1), {}
    if pilot.ranks.any():
        sources, numbers = pilot.active
        placing = np.zeros((len(sources), *pilot.basis.shape[:2]))
        placing[np.arange(len(sources)), sources, numbers] = 1
        z = (latents[:, :, None, None] * placing).sum(axis=1)
        # The factors' effect on the log normaliser, to second order.
        profile = softmax(pilot.profile, axis=1)[:, None]
        mean = (pilot.basis * profile).sum(axis=2)
        centred = pilot.basis - mean[:, :, None]
        covariance = (centred * profile) @ centred.transpose(0, 2, 1)
        slope = mean + (covariance * z[:, :, None]).sum(axis=3) / 2
        reads *= pt.exp((z * slope).sum(axis=2))
        factors = {"latents": z, "basis": pilot.basis}
    exposure = reads.sum(axis=1)
    return {"exposure": exposure, "weights": reads / exposure[:, None], "offset": offset, **factors}


def build_model(design: Design, device: str | None, likelihood: Any = None) -> pm.Model:
    """`likelihood` stands in for `MixtureNegativeBinomial`, to compare the two."""
    pilot, mixed, likelihood = (
        design.pilot,
        design.is_mixture,
        likelihood or MixtureNegativeBinomial,
    )
    reads, present = design.counts.sum(axis=1), np.isfinite(design.centre)
    axes = ("library", "gene")
    with pm.Model(coords={name: v for name, v in design.coords.items() if v}) as model:
        log_profile = pm.StudentT(
            "log_profile",
            nu=PROFILE_DEGREES,
            mu=np.where(present, design.centre, 0),
            sigma=PROFILE_SCALE,
            dims=("source", "gene"),
        )
        offset = log_profile + np.where(present, 0, -np.inf)
        # Independent exponentials put a flat Dirichlet on the fractions.
        abundance = pm.Exponential(
            "abundance", len(design.sources) / reads[mixed, None], dims=("mixture", "source")
        )
        reference_abundance = pm.Exponential(
            "reference_abundance", 1 / reads[~mixed], dims="reference"
        )
        pure = (
            reference_abundance[:, None] * np.eye(len(design.sources))[design.pure_source[~mixed]]
        )
        abundances = pt.concatenate([abundance, pure])
        latents = pm.Normal("latents", dims=("library", "factor")) if pilot.ranks.any() else None
        likelihood(
            "counts",
            dispersion=pm.Data("dispersion", pilot.expected().dispersion, dims=axes),
            **mixture_arguments(pilot, abundances, latents, offset),
            observed=pm.Data("observed_counts", design.counts, dims=axes),
            dims=axes,
            device=device,
        )
        add_proportions(design, abundances)
    return model

"""All that defines the model of one cohort, in NumPy: its variables, their priors, and its data."""

from collections.abc import Callable
from dataclasses import dataclass, is_dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from bayesops.deconvolution.inputs.cohort import Evidence
from bayesops.deconvolution.inputs.design import Design
from bayesops.deconvolution.model import priors
from bayesops.deconvolution.model.families import Exponential, Family, StudentT
from bayesops.deconvolution.model.information import sample_precision
from bayesops.deconvolution.model.mean import Factors, Point, Tensor, factors_of
from bayesops.deconvolution.model.platform import Platform
from bayesops.deconvolution.model.scale import ScaleData, scale_data

COUNT_VARIABLES = ("log_profile", "abundance", "reference_abundance", "latents")
# Those that anchors and estimates inform.
SCALE_VARIABLES = (
    "conversion_error",
    "purest",
    "standard_log_yield",
    "scatter",
    "estimate_bias",
    "content_error",
)
# Those that no observation depends on, even then.
NOISE_VARIABLES = ("scatter_noise", "split")
# ArviZ keeps the name "sample" for itself, so samples are "library", "mixture" and "reference".
DIMS: dict[str, tuple[str, ...]] = {
    "log_profile": ("source", "gene"),
    "abundance": ("mixture", "source"),
    "reference_abundance": ("reference",),
    "latents": ("library", "factor"),
    "conversion_error": ("source",),
    "purest": (),
    "standard_log_yield": ("source",),
    "scatter": (),
    "scatter_noise": ("mixture", "source"),
    "estimate_bias": ("source",),
    "content_error": ("source",),
    "split": ("mixture", "source"),
    "mrna_content": ("source",),
    "reads_per_abundance": ("source",),
    "stretch": (),
    "log_yield": ("source",),
    "read_fraction": ("mixture", "source"),
    "proportion": ("mixture", "source"),
}


class ModelData(NamedTuple):
    """Every array that differs between cohorts. None of them is a constant of the graph."""

    observed_counts: Tensor  # (S, G)
    exposure: Tensor  # (S,)
    dispersion: Tensor  # (S, G)
    fixed_profiles: Tensor  # (H, G): those of a reference; `log_profile` has the others
    absent: Tensor  # (J - H, G): -inf where a source lacks a gene, and 0 elsewhere
    pure: Tensor  # (references, J): one at each pure sample's source
    factors: Factors
    scale: ScaleData
    priors: dict[str, Family]  # of every variable that some cohort has


def map_arrays(function: Callable[[str, np.ndarray], Tensor], data: Any, path: str = "") -> Any:
    """A copy of `ModelData` with function(name, array) for each array, as "factors.basis"."""
    if isinstance(data, np.ndarray):
        return function(path, data)
    if isinstance(data, float):
        return data
    parts = data if isinstance(data, dict) else vars(data) if is_dataclass(data) else data._asdict()
    return type(data)(
        **{n: map_arrays(function, part, f"{path}.{n}".lstrip(".")) for n, part in parts.items()}
    )


@dataclass(frozen=True, eq=False)
class Specification:
    design: Design
    pilot: Point  # it fixes the dispersions and the loadings
    centre: np.ndarray  # (J, G): of the log profiles' prior
    spread: np.ndarray  # (J, G): its scale; zero for a profile that is fixed
    platform: Platform | None = None  # with a reference

    @cached_property
    def n_fixed(self) -> int:
        """How many sources, from the first, have fixed profiles.

        Beside a reference, all do. Only in saved results is an unknown source's profile sampled.
        """
        return self.design.n_cell_types if self.spread.any() else len(self.spread)

    @cached_property
    def coords(self) -> dict[str, list[str]]:
        design, factors = self.design, zip(*self.pilot.active, strict=True)
        return {
            "library": list(design.samples),
            "mixture": list(design.mixtures),
            "reference": list(design.samples[~design.is_mixture]),
            "source": list(design.sources),
            "learnt_source": list(design.sources[self.n_fixed :]),
            "gene": list(design.genes),
            "factor": [f"{design.sources[j]} {k + 1}" for j, k in factors],
        }

    @property
    def profile_prior(self) -> StudentT:
        learnt = slice(self.n_fixed, None)
        return priors.log_profile(self.centre[learnt], self.spread[learnt])

    @cached_property
    def dims(self) -> dict[str, tuple[str, ...]]:
        return (
            DIMS | {"log_profile": ("learnt_source", "gene")} if self.design.n_cell_types else DIMS
        )

    def shape_of(self, variable: str) -> tuple[int, ...]:
        return tuple(len(self.coords[dim]) for dim in self.dims[variable])

    @cached_property
    def variables(self) -> tuple[str, ...]:
        """The free variables that this cohort needs."""
        design = self.design
        # Markers show what is in the unknown source's purest sample, so it needs no stretch.
        has_markers = design.marker_shares is not None or design.n_cell_types > 0
        is_bounded = has_markers and not design.has_measurements
        optional = {
            "log_profile": self.n_fixed < len(design.sources),
            "reference_abundance": not design.n_cell_types,
            "content_error": self.data.scale.log_content_sd.any(),
            "split": (self.data.scale.alike.sum(axis=1) > 1).any(),
            "latents": self.pilot.ranks.any(),
            "purest": Evidence.NONE in design.evidence and not is_bounded,
            "standard_log_yield": design.has_anchors or Evidence.MARKERS in design.evidence,
            "scatter": design.has_anchors,
            "scatter_noise": design.has_anchors,
            "estimate_bias": design.has_estimates,
        }
        return tuple(name for name in self.data.priors if optional.get(name, True))

    @cached_property
    def sample_covariance(self) -> np.ndarray:
        """(S, J, J): of each sample's log abundances at the pilot fit, given the profiles."""
        sources, expected = len(self.design.sources), self.pilot.expected()
        precision = sample_precision(self.pilot, expected)
        return np.linalg.inv(precision)[:, :sources, :sources]

    @cached_property
    def data(self) -> ModelData:
        design, mixed, sources = self.design, self.design.is_mixture, len(self.design.sources)
        reads = design.counts.sum(axis=1)
        scale = scale_data(design, self.pilot, self.sample_covariance, self.platform)
        return ModelData(
            observed_counts=design.observed,
            exposure=design.exposure,
            dispersion=self.pilot.expected().dispersion_at(design.exposure),
            fixed_profiles=self.pilot.profile[: self.n_fixed],
            absent=np.where(np.isfinite(self.centre[self.n_fixed :]), 0.0, -np.inf),
            pure=np.eye(sources)[design.pure_source[~mixed]],
            factors=factors_of(self.pilot),
            scale=scale,
            priors={
                "log_profile": self.profile_prior,
                "abundance": priors.abundance(reads[mixed], self.pilot.concentrations),
                "reference_abundance": Exponential(1 / reads[~mixed]),
                "latents": priors.LATENT,
                "conversion_error": priors.CONVERSION_ERROR,
                "purest": priors.purest(float(scale.purest_in_pilot)),
                "standard_log_yield": priors.STANDARD_LOG_YIELD,
                "scatter": priors.SCATTER,
                "scatter_noise": priors.SCATTER_NOISE,
                "estimate_bias": priors.ESTIMATE_BIAS,
                "content_error": priors.CONTENT_ERROR,
                "split": priors.SPLIT,
            },
        )

    def point_at(self, values: dict[str, np.ndarray]) -> Point:
        """The counts' parameters at these unconstrained values of the model's variables."""
        pilot, mixed = self.pilot, self.design.is_mixture
        abundance, latents = pilot.abundance.copy(), pilot.latents.copy()
        abundance[mixed] = values["abundance"]
        abundance[~mixed, self.design.pure_source[~mixed]] = values["reference_abundance"]
        latents[:, *pilot.active] = values["latents"]
        profile = np.vstack([self.data.fixed_profiles, values["log_profile"] + self.data.absent])
        return replace(pilot, abundance=abundance, latents=latents, profile=profile)

    def with_own_noise(self, point: Point) -> Point:
        """With the dispersions of the counts, and not those that weight a reference's markers."""
        if self.platform is None:
            return point
        return replace(point, dispersion=np.tile(self.platform.dispersion, (len(point.profile), 1)))

    def values_at(self, point: Point) -> dict[str, np.ndarray]:
        """The inverse of `point_at`."""
        mixed, learnt = self.design.is_mixture, point.profile[self.n_fixed :]
        return {
            "log_profile": np.where(np.isfinite(learnt), learnt, 0.0),
            "abundance": point.abundance[mixed],
            "reference_abundance": point.abundance[~mixed, self.design.pure_source[~mixed]],
            "latents": point.latents[:, *point.active],
        }

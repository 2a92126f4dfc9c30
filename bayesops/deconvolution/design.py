"""Everything that the model is built from: the chosen genes' counts, and the pilot fit."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import xarray as xr

from bayesops._errors import InputError
from bayesops.deconvolution.cohort import Cohort, Evidence, Roles
from bayesops.deconvolution.genes import choose_genes
from bayesops.deconvolution.pilot import fit_pilot
from bayesops.deconvolution.point import Point

_AXES = {
    "counts": ("library", "gene"),
    "totals": ("library",),
    "pure_source": ("library",),
    "centre": ("source", "gene"),
    "estimates": ("mixture", "source"),
    "known": ("mixture", "source"),
}
_PILOT_AXES = {
    "abundance": ("library", "source"),
    "latents": ("library", "source", "rank"),
    "profile": ("source", "gene"),
    "basis": ("source", "rank", "gene"),
    "ranks": ("source",),
    "dispersion": ("source", "gene"),
    "independence": (),
}


@dataclass(frozen=True, eq=False)
class Design(Roles):
    """Its samples are the mixtures, then the pure samples."""

    genes: pd.Index
    counts: np.ndarray
    totals: np.ndarray  # over all genes, chosen or not
    centre: np.ndarray
    estimates: np.ndarray
    known: np.ndarray
    pilot: Point

    @property
    def coords(self) -> dict[str, list[str]]:
        """ArviZ keeps the name "sample" for itself, so samples are "library" and "mixture"."""
        factors = zip(*self.pilot.active, strict=True)
        return {
            "library": list(self.samples),
            "mixture": list(self.mixtures),
            "reference": list(self.samples[~self.is_mixture]),
            "source": list(self.sources),
            "gene": list(self.genes),
            "factor": [f"{self.sources[j]} {k + 1}" for j, k in factors],
        }

    def to_dataset(self) -> xr.Dataset:
        arrays = {name: (axes, getattr(self, name)) for name, axes in _AXES.items()}
        arrays |= {f"pilot_{n}": (axes, getattr(self.pilot, n)) for n, axes in _PILOT_AXES.items()}
        arrays["evidence"] = (("source",), [kind.value for kind in self.evidence])
        coords = {name: self.coords[name] for name in ("library", "mixture", "source", "gene")}
        return xr.Dataset(arrays, coords)

    @classmethod
    def from_dataset(cls, data: xr.Dataset) -> "Design":
        pilot = {name: data[f"pilot_{name}"].to_numpy()[()] for name in _PILOT_AXES}
        return cls(
            samples=pd.Index(data["library"].to_numpy().tolist(), name="sample"),
            genes=pd.Index(data["gene"].to_numpy().tolist(), name="gene"),
            sources=pd.Index(data["source"].to_numpy().tolist(), name="source"),
            evidence=tuple(map(Evidence, data["evidence"].to_numpy().tolist())),
            pilot=Point(**pilot),
            **{name: data[name].to_numpy() for name in _AXES},
        )


def make_design(cohort: Cohort, n_genes: int, factors: int | None) -> Design:
    genes = choose_genes(cohort, n_genes)
    counts = cohort.counts_of(genes)
    order = np.argsort(~cohort.is_mixture, kind="stable")
    if (empty := counts.sum(axis=1) == 0).any():
        raise InputError(
            f"The sample {cohort.samples[empty][0]!r} has no reads in the {len(genes)} chosen "
            "genes. Drop it from the sheet, or raise --genes (n_genes=)."
        )
    pilot, centre = fit_pilot(cohort, genes, factors)
    return Design(
        samples=cohort.samples[order],
        genes=cohort.genes[genes],
        sources=cohort.sources,
        evidence=cohort.evidence,
        counts=counts[order],
        totals=cohort.totals[order],
        pure_source=cohort.pure_source[order],
        centre=centre,
        estimates=cohort.estimates,
        known=cohort.known,
        pilot=pilot.of_samples(order),
    )

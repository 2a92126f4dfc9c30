"""The groups "design" and "observed_data" of posterior.nc, from which the model is built again."""

import numpy as np
import pandas as pd
import xarray as xr

from bayesops.deconvolution.inputs.cohort import Evidence
from bayesops.deconvolution.inputs.design import Design
from bayesops.deconvolution.model.mean import Point
from bayesops.deconvolution.model.platform import Platform
from bayesops.deconvolution.model.specification import Specification

_DESIGN_AXES = {
    "counts": ("library", "gene"),
    "totals": ("library",),
    "pure_source": ("library",),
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
_PLATFORM_AXES = {
    "effect": ("gene",),
    "size": (),
    "length_slope": (),
    "level_covariance": ("source", "other_source"),
    "dispersion": ("gene",),
} | dict.fromkeys(("blur", "log_reads", "log_reads_sd", "content", "log_content_sd"), ("source",))


def to_groups(specification: Specification) -> dict[str, xr.DataTree]:
    design, pilot = specification.design, specification.pilot
    arrays = {name: (axes, getattr(design, name)) for name, axes in _DESIGN_AXES.items()}
    arrays |= {f"pilot_{name}": (axes, getattr(pilot, name)) for name, axes in _PILOT_AXES.items()}
    arrays["pilot_concentration"] = (("source",), pilot.concentrations)
    arrays["centre"] = (("source", "gene"), specification.centre)
    arrays["spread"] = (("source", "gene"), specification.spread)
    arrays["marker_source"] = (("gene",), design.marker_source)
    if design.marker_shares is not None:
        arrays["marker_shares"] = (("mixture", "marked_source"), design.marker_shares)
    if design.alike is not None:
        arrays["alike"] = (("source",), design.alike)
    if platform := specification.platform:
        arrays |= {f"platform_{n}": (a, getattr(platform, n)) for n, a in _PLATFORM_AXES.items()}
    arrays["evidence"] = (("source",), [kind.value for kind in design.evidence])
    dims = ("library", "mixture", "source", "gene")
    data = xr.Dataset(arrays, {dim: specification.coords[dim] for dim in dims})
    observed = xr.Dataset({"counts": data["counts"].copy(data=design.observed)})
    return {"design": xr.DataTree(data), "observed_data": xr.DataTree(observed)}


def from_groups(idata: xr.DataTree) -> Specification:
    data = idata["design"].to_dataset()
    centre = data["centre"].to_numpy()
    # In formats 1 and 2, the sources share one prior for a gene, unless it is a marker. Its own
    # source's is then highest.
    implied = np.where((centre != centre[0]).any(axis=0), centre.argmax(axis=0), -1)
    design = Design(
        samples=pd.Index(data["library"].to_numpy().tolist(), name="sample"),
        genes=pd.Index(data["gene"].to_numpy().tolist(), name="gene"),
        sources=pd.Index(data["source"].to_numpy().tolist(), name="source"),
        evidence=tuple(map(Evidence, data["evidence"].to_numpy().tolist())),
        observed=idata["observed_data"]["counts"].to_numpy(),
        marker_source=np.asarray(data.get("marker_source", implied)),
        marker_shares=data["marker_shares"].to_numpy() if "marker_shares" in data else None,
        alike=data["alike"].to_numpy() if "alike" in data else None,
        **{name: data[name].to_numpy() for name in _DESIGN_AXES},
    )
    pilot = Point(**{name: data[f"pilot_{name}"].to_numpy()[()] for name in _PILOT_AXES})
    pilot.concentration = np.asarray(data.get("pilot_concentration", 1.0))
    spread, platform = np.asarray(data.get("spread", np.ones_like(centre))), None
    if design.n_cell_types:
        data["platform_blur"] = data.get("platform_blur", xr.zeros_like(data["platform_content"]))
        platform = Platform(**{n: data[f"platform_{n}"].to_numpy()[()] for n in _PLATFORM_AXES})
    return Specification(design, pilot, centre, spread, platform)

"""The group "purity" of posterior.nc: the signature's readings, and what the sheet said."""

from dataclasses import fields

import pandas as pd
import xarray as xr

from bayesops.deconvolution.inputs.signature import TRAITS
from bayesops.deconvolution.model.purity import PurityModel

_AXES: dict[str, tuple[str, ...]] = dict.fromkeys(
    ("readings", "healthy", "estimates", "known"), ("mixture",)
)
_AXES |= dict.fromkeys(("is_tumour", "is_normal"), ("source",))


def to_dataset(model: PurityModel, readings: pd.DataFrame, sources: pd.Index) -> xr.Dataset:
    arrays = {f.name: (_AXES.get(f.name, ()), getattr(model, f.name)) for f in fields(model)}
    arrays["traits"] = (("mixture", "trait"), readings[list(TRAITS)].to_numpy())
    coords = {"mixture": list(readings.index), "source": list(sources), "trait": list(TRAITS)}
    return xr.Dataset(arrays, coords)


def from_dataset(data: xr.Dataset) -> PurityModel:
    if "healthy" not in data:  # before format 4, every mixture was taken for a tumour
        data = data.assign(healthy=xr.zeros_like(data["readings"]))
    return PurityModel(**{f.name: data[f.name].to_numpy()[()] for f in fields(PurityModel)})

"""From whitened draws to those of the model's own variables, as ArviZ reads them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import xarray as xr

from bayesops.deconvolution.inference.posterior.whitening import Whitening
from bayesops.deconvolution.model import scale
from bayesops.deconvolution.model.density import Values, constrained
from bayesops.deconvolution.model.specification import Specification

if TYPE_CHECKING:
    from bayesops.deconvolution.inference.posterior.extension import Extension

_SINGLE_PRECISION = ("log_profile", "latents", "scatter_noise", "split")  # these are large


@dataclass(frozen=True)
class Recorder:
    specification: Specification
    extension: "Extension | None"

    @property
    def added(self) -> list[str]:
        return self.extension.free if self.extension else []

    def variables(
        self, whitening: Whitening, white: np.ndarray, rng: np.random.Generator
    ) -> Values:
        """Every free variable and deterministic, for a batch of whitened draws."""
        specification, data = self.specification, self.specification.data
        values = whitening.values(white)
        added = self.extension.draws(values) if self.extension else {}
        for name in specification.variables:
            if name not in values:  # no observation depends on it
                values[name] = data.priors[name].draw(
                    rng, (len(white), *specification.shape_of(name))
                )
        draws = constrained(specification, {name: values[name] for name in specification.variables})
        draws["read_fraction"], expected = scale.fractions(
            np, data.scale.unknown, draws["abundance"], draws
        )
        draws["proportion"] = scale.proportions(np, data.scale.alike, expected, draws)
        return {
            name: array.astype("float32" if name in _SINGLE_PRECISION else array.dtype)
            for name, array in (draws | added).items()
        }

    def dataset(self, batches: Sequence[Sequence[Values]]) -> xr.Dataset:
        """`batches` holds each chain's batches in order. They are emptied, to save memory."""
        model = self.extension.model if self.extension else None
        named, labels = (
            (model.named_vars_to_dims, model.coords)
            if model
            else (self.specification.dims, self.specification.coords)
        )
        variables, chains = {}, len(batches)
        for name in list(batches[0][0]):
            array = np.concatenate([batch.pop(name) for chain in batches for batch in chain])
            dims = named.get(name) or [None] * (array.ndim - 1)
            axes = ["chain", "draw", *(dim or f"{name}_dim_{n}" for n, dim in enumerate(dims))]
            variables[name] = (axes, array.reshape(chains, len(array) // chains, *array.shape[1:]))
        dataset = xr.Dataset(variables)
        labels = {axis: range(dataset.sizes[axis]) for axis in ("chain", "draw")} | labels
        return dataset.assign_coords({d: list(labels[d]) for d in dataset.dims if labels.get(d)})

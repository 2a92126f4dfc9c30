"""The PyMC model."""

from collections.abc import Callable, Collection
from dataclasses import fields, replace
from functools import partial

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt

from bayesops import MixtureNegativeBinomial
from bayesops.deconvolution.model import priors, scale
from bayesops.deconvolution.model.families import Family
from bayesops.deconvolution.model.mean import Tensor, all_abundances, factor_arguments
from bayesops.deconvolution.model.purity import PurityModel
from bayesops.deconvolution.model.specification import (
    DIMS,
    ModelData,
    Specification,
    map_arrays,
)

_COUNT_DIMS = ("library", "gene")
_LIKELIHOOD_DATA = ("dispersion", "exposure", "factors.basis")  # besides the counts


def _distribution(prior: Family) -> tuple[type[pm.Distribution], dict[str, Tensor]]:
    parameters = {field.name: getattr(prior, field.name) for field in fields(prior)}
    return getattr(pm, type(prior).__name__), parameters


def _as_tensor(is_replaceable: bool, dtype: str, name: str, array: np.ndarray) -> Tensor:
    """Only two are registered, so that no other name is closed to a model's extensions.

    The others are constants where they can be: PyMC's predictive sampling takes a shared variable
    that it does not know to have changed since the fit.
    """
    if name in _LIKELIHOOD_DATA:
        array = array.astype(dtype, copy=False)
    if name in ("observed_counts", "dispersion") and not is_replaceable:
        return pm.Data(name, array, dims=_COUNT_DIMS)
    return pytensor.shared(array, name=name) if is_replaceable else pt.constant(array, name=name)


def _add_purity(purity: PurityModel, reads: Tensor) -> Tensor:
    """The signature's part of the model. Returns the proportions."""
    shared = {}
    for name, prior in purity.priors.items():
        family, parameters = _distribution(prior)
        shared[name] = family(name, **parameters)
    tissue = pm.Flat("tissue_angle", dims="mixture")
    mean = tissue + shared["signature_bias"]
    pm.Normal("signature", mean, purity.error, observed=purity.readings, dims="mixture")
    angle = tissue * purity.dilution(pt, reads)
    if purity.healthy.any():
        is_healthy = pm.Bernoulli("is_healthy", purity.healthy, dims="mixture")
        angle = pt.where(is_healthy, purity.angle_if_healthy(shared, tissue), angle)
    for name, (rows, values, intercept, slope, sd) in purity.measurements(pt, shared).items():
        pm.Normal(name, intercept + slope * angle[rows], sd, observed=values)
    return purity.proportions(pt, angle, reads)


def _add_proportions(
    data: ModelData, abundance: Tensor, variables: dict[str, Tensor], purity: PurityModel | None
) -> None:
    for name, value in scale.derived_variables(pt, data.scale, abundance, variables).items():
        variables[name] = pm.Deterministic(name, value, dims=DIMS[name] or None)
    reads, expected = scale.fractions(pt, data.scale.unknown, variables["abundance"], variables)
    pm.Deterministic("read_fraction", reads, dims=DIMS["read_fraction"])
    reported = (
        _add_purity(purity, reads)
        if purity
        else scale.proportions(pt, data.scale.alike, expected, variables)
    )
    pm.Deterministic("proportion", reported, dims=DIMS["proportion"])
    for name, (error, sigma) in scale.measurement_errors(
        pt, data.scale, expected, variables
    ).items():
        family, parameters = _distribution(replace(priors.MEASUREMENT_ERROR, sigma=sigma))
        weights = getattr(data.scale, name).weights
        pm.Potential(name, weights * pm.logp(family.dist(**parameters), error))


def build_model(
    specification: Specification,
    device: str | None,
    names: Collection[str] | None = None,
    likelihood: Callable[..., object] = MixtureNegativeBinomial,
    purity: PurityModel | None = None,
    dtype: str = "float64",
) -> pm.Model:
    """The model of this cohort. It stands apart from any that the caller is building.

    With `names` it has those free variables, and its graph holds no length and no number of the
    cohort, so that its code serves every other. A variable that a cohort does not need has no
    effect on the density of the others.

    `dtype` is that of the likelihood alone. The variables and their priors keep theirs.
    """
    as_tensor = partial(_as_tensor, names is not None, dtype)
    names = specification.variables if names is None else names
    coords = {
        dim: labels
        for dim, labels in specification.coords.items()
        if (dim != "factor" or "latents" in names)
        and (dim != "learnt_source" or specification.design.n_cell_types)
    }
    with pm.Model(coords=coords, model=None) as model:
        data, variables = map_arrays(as_tensor, specification.data), {}
        for name in names:
            family, parameters = _distribution(data.priors[name])
            variables[name] = family(name, **parameters, dims=specification.dims[name] or None)
        abundance = all_abundances(pt, variables, data.pure)
        offset = data.fixed_profiles
        if "log_profile" in variables:
            offset = pt.concatenate([offset, variables["log_profile"] + data.absent])
        latents = variables.get("latents")
        sampled = {"weights": abundance, "offset": offset} | factor_arguments(latents, data.factors)
        likelihood(
            "counts",
            dispersion=data.dispersion,
            exposure=data.exposure,
            **{name: value.astype(dtype) for name, value in sampled.items()},
            normalize=False,
            observed=data.observed_counts,
            dims=_COUNT_DIMS,
            device=device,
        )
        _add_proportions(data, abundance, variables, purity)
    return model

"""Turn flat draws into the DataTree that pm.sample would return."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from pymc.backends import arviz
from pymc.pytensorf import compile as compile_graph
from pytensor.graph import Variable
from xarray import DataTree

from bayesops._errors import InputError
from bayesops._version import __version__
from bayesops.sgmcmc.likelihood import uses_minibatch
from bayesops.sgmcmc.target import Target


def recorded_variables(model: Any, var_names: Sequence[str] | None) -> list[Variable]:
    available = {variable.name: variable for variable in [*model.free_RVs, *model.deterministics]}
    if isinstance(var_names, str):
        var_names = [var_names]
    if unknown := [name for name in var_names or () if name not in available]:
        raise InputError(f"var_names has {unknown}, but the model can record {list(available)}.")
    chosen = [v for name, v in available.items() if var_names is None or name in var_names]
    if random := [variable.name for variable in chosen if uses_minibatch(variable)]:
        warnings.warn(
            f"{random} will not be recorded: a value for a random pm.Minibatch of rows means "
            "nothing. To record it for all rows, write the model on the full data and pass "
            "batch_dim.",
            stacklevel=3,
        )
    return [variable for variable in chosen if variable.name not in random]


def to_datatree(
    model: Any,
    target: Target,
    variables: Sequence[Variable],
    draws: np.ndarray,
    stats: Mapping[str, np.ndarray],
    attrs: Mapping[str, Any],
) -> DataTree:
    """`draws` is (chain, draw, size), and each statistic is (chain, draw)."""
    coords, dims = arviz.coords_and_dims_for_inferencedata(model)
    attrs = {"inference_library": "bayesops", "inference_library_version": __version__, **attrs}

    def dataset(arrays: Mapping[str, np.ndarray], **options: Any) -> Any:
        with warnings.catch_warnings():  # the axes are known, however short the run
            warnings.filterwarnings("ignore", ".*chain dimension to be longer")
            return arviz.dict_to_dataset_drop_incompatible_coords(
                arrays, coords=coords, **{"dims": dims, "attrs": attrs, **options}
            )

    groups = {
        "posterior": dataset(_constrain(model, target, variables, draws)),
        "sample_stats": dataset(stats, dims={}),
    }
    data = {
        "observed_data": arviz.find_observations(model),
        "constant_data": arviz.find_constants(model),
    }
    groups |= {name: dataset(arrays, sample_dims=[]) for name, arrays in data.items() if arrays}
    return DataTree.from_dict(groups)


def _constrain(
    model: Any, target: Target, variables: Sequence[Variable], draws: np.ndarray
) -> dict[str, np.ndarray]:
    """Undo the transforms, and compute the deterministics."""
    values = target.unflatten(draws)
    derived = [variable for variable in variables if variable.name not in values]
    results = dict(values)
    if derived:
        with model:
            function = compile_graph(
                model.value_vars, model.replace_rvs_by_values(derived), on_unused_input="ignore"
            )
        for index in np.ndindex(draws.shape[:2]):
            outputs = function(*(values[value.name][index] for value in model.value_vars))
            for variable, output in zip(derived, outputs, strict=True):
                if variable.name not in results:
                    results[variable.name] = np.empty(draws.shape[:2] + output.shape, output.dtype)
                results[variable.name][index] = output
    return {variable.name: results[variable.name] for variable in variables}

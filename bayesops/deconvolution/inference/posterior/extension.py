"""What `extend=` added to the PyMC model: its free variables, and its draws."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pytensor.graph import vectorize_graph
from pytensor.graph.traversal import ancestors
from pytensor.tensor.sharedvar import TensorSharedVariable

from bayesops import InputError
from bayesops.deconvolution.inference.posterior.target import Target, key_of, numpy_target
from bayesops.deconvolution.model.density import Values
from bayesops.deconvolution.model.pymc_model import build_model
from bayesops.deconvolution.model.specification import Specification


def _definitions(model: pm.Model) -> dict[str, list[object]]:
    """For each named variable, all that decides its term of the density. Arrays are as bytes."""
    roles = (model.free_RVs, model.observed_RVs, model.potentials, model.deterministics)
    definitions = {}
    for name, variable in model.named_vars.items():
        value, transform = model.rvs_to_values.get(variable), model.rvs_to_transforms.get(variable)
        parts: list[object] = [transform, *(role.count(variable) for role in roles)]
        for part in ancestors([variable] if value is None else [variable, value]):
            parts += [part, part.owner and part.owner.op]
            if isinstance(part, TensorSharedVariable):
                array = part.get_value(borrow=True)
                parts += [array.shape, array.tobytes()]
        definitions[name] = parts
    return definitions


def _extend_by_adding(model: pm.Model, extend: Callable[[pm.Model], object]) -> None:
    """The pilot fit, the whitening and the expression all rest on the model as it was built."""
    before = _definitions(model)
    with model:
        returned = extend(model)
    advice = (
        "Add variables and potentials to the model that it is given. To change that model, take it "
        "from `deconvolution_model`, and sample it with `pm.sample`."
    )
    if isinstance(returned, pm.Model) and returned.root is not model:
        raise InputError(
            "extend= returned another model, as pm.do and pm.observe do, and that one cannot be "
            f"fitted here. {advice}"
        )
    after = _definitions(model)
    if changed := [name for name in before if after.get(name) != before[name]]:
        raise InputError(
            f"extend= changed {changed[0]!r}, on which the rest of the fit relies. To fit other "
            f"counts, pass them to `deconvolve`. {advice}"
        )


class Extension:
    def __init__(
        self, specification: Specification, device: str, extend: Callable[[pm.Model], object]
    ) -> None:
        self.model = model = build_model(specification, device)
        self._keys = partial(key_of, specification)
        original = set(model.named_vars)
        _extend_by_adding(model, extend)
        if discrete := [model.values_to_rvs[value].name for value in model.discrete_value_vars]:
            raise InputError(
                f"extend= added the discrete variable {discrete[0]!r}, which has no gradient. "
                "Observe it, or sum it out of the model."
            )
        self._added = [
            v for v in (*model.free_RVs, *model.deterministics) if v.name not in original
        ]
        self.free = [rv.name for rv in model.free_RVs if rv.name not in original]
        target, start = numpy_target(specification, every_variable=True), model.initial_point(0)
        added = {
            self._keys(rv.name): np.asarray(start[model.rvs_to_values[rv].name], float)
            for rv in model.free_RVs
            if rv.name not in original
        }
        # Its density is still to be replaced, by one that has the added terms.
        self.target: Target = replace(
            target,
            centre=target.centre | added,
            sds=target.sds | {name: np.ones(value.shape) for name, value in added.items()},
        )
        batches = {
            value: pt.tensor(dtype=value.dtype, shape=(None, *value.type.shape))
            for value in map(model.rvs_to_values.get, model.free_RVs)
        }
        outputs = vectorize_graph(model.replace_rvs_by_values(self._added), batches)
        # It runs a few times on whole batches, which is not worth compiling.
        self._function = pytensor.function(
            list(batches.values()),
            outputs,
            "FAST_COMPILE",
            on_unused_input="ignore",
            allow_input_downcast=True,
        )

    def draws(self, values: Values) -> Values:
        """The added variables, from unconstrained values with one leading axis."""
        count = len(values["abundance"])
        arrays = self._function(*(values[self._keys(rv.name)] for rv in self.model.free_RVs))
        return {
            # A deterministic of the data alone has no axis of draws.
            variable.name: np.broadcast_to(
                array, (count, *array.shape[array.ndim - variable.ndim :])
            )
            for variable, array in zip(self._added, arrays, strict=True)
        }

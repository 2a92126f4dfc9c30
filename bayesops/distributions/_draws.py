"""Check a distribution's parameters before drawing, as its `logp` does."""

from collections.abc import Callable, Mapping

import pytensor.tensor as pt
from pymc.distributions.shape_utils import rv_size_is_none
from pymc.logprob.utils import ParameterValueError
from pytensor.graph import Variable
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor import TensorVariable

from bayesops.ops.framework.checks import checked
from bayesops.ops.framework.shapes import Axes

type Parameters = Mapping[str, TensorVariable]
# What each condition demands, in words, and where it holds.
type Conditions = Mapping[str, TensorVariable]

_SIZE = "size (from shape, dims or observed)"


def batch_size(params: Parameters, core_axes: Mapping[str, Axes], size: Variable) -> Variable:
    """`size`, or else the parameters' own. Whether they agree is left to `checked_parameters`."""
    if not rv_size_is_none(size):
        return size
    lengths: dict[int, TensorVariable | int] = {}
    for name, param in params.items():
        batch_ndim = param.ndim - len(core_axes[name])
        for axis, static in enumerate(param.type.shape[:batch_ndim]):
            if lengths.get(axis - batch_ndim, 1) == 1:
                lengths[axis - batch_ndim] = param.shape[axis] if static is None else static
    return pt.as_tensor([lengths[axis] for axis in sorted(lengths)], dtype="int64", ndim=1)


def checked_parameters(
    params: Parameters,
    core_axes: Mapping[str, Axes],
    size: TensorVariable,
    conditions: Callable[[Parameters], Conditions],
) -> Parameters:
    """The parameters, which can be had only if their shapes agree and the conditions hold."""
    layouts = {
        name: (param, (*_batch_axes(param, len(core_axes[name])), *core_axes[name]))
        for name, param in params.items()
    }
    draws = pt.empty(tuple(size), "int8")
    layouts[_SIZE] = (draws, tuple(map(_batch_label, range(-draws.ndim, 0))))
    for name, param in params.items():
        if param.ndim - len(core_axes[name]) > draws.ndim:
            raise ValueError(
                f"{name} has shape {param.type.shape}, with more leading axes than "
                f"{_SIZE}, {draws.type.shape}."
            )
    gate = checked(weights=layouts.pop("weights"), **layouts)
    for demand, holds in conditions({**params, "weights": gate}).items():
        check = CheckAndRaise(ParameterValueError, f"Cannot draw unless {demand}.")
        gate = check(gate, holds.all())
    # The rest wait for these checks, or an op that uses them might fail first and name nothing.
    wait = CheckAndRaise(ParameterValueError)
    return {
        name: gate if name == "weights" else wait(param, (gate >= 0).all())
        for name, param in params.items()
    }


def _batch_axes(param: TensorVariable, core_ndim: int) -> Axes:
    lengths = param.type.shape[: param.ndim - core_ndim]
    return tuple(1 if n == 1 else _batch_label(i) for i, n in enumerate(lengths, -len(lengths)))


def _batch_label(axis_from_end: int) -> str:
    return "samples" if axis_from_end == -1 else f"batch{-axis_from_end}"

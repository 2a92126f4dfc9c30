"""Which inputs of a node are data, and so stay the same from one step to the next."""

from enum import Enum, auto

import numpy as np
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph import Constant, Variable
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor import TensorType, TensorVariable

from bayesops._internals.of_pytensor import watch


class Source(Enum):
    CONSTANT = auto()
    DATA = auto()  # a shared variable, or a view of one
    DERIVED = auto()  # computed from constants and data at each step
    PARAMETER = auto()


class DataInput(TensorVariable):
    """A function's argument that stands for a shared variable. Its caller seals the array."""

    @staticmethod
    def like(variable: Variable) -> Variable:
        if not isinstance(variable.type, TensorType):
            return variable.type(variable.name)
        return DataInput(variable.type, None, name=variable.name)


def _is_held(root: Variable) -> bool:
    # A random generator is shared too, but each step changes it.
    return isinstance(root, SharedVariable | DataInput) and isinstance(root.type, TensorType)


def _viewed(variable: Variable) -> Variable:
    """The variable whose memory this one shows."""
    while variable.owner and (views := variable.owner.op.view_map.get(variable.index)):
        variable = variable.owner.inputs[views[0]]
    return variable


def source_of(variable: Variable) -> Source:
    if isinstance(variable, Constant):
        return Source.CONSTANT
    if not all(isinstance(root, Constant) or _is_held(root) for root in graph_inputs([variable])):
        return Source.PARAMETER
    return Source.DATA if _is_held(_viewed(variable)) else Source.DERIVED


def current_value(variable: Variable) -> np.ndarray | None:
    """What a constant or a shared variable holds, unless that is not an array. Do not keep it."""
    value = variable.data if isinstance(variable, Constant) else None
    if isinstance(variable, SharedVariable):
        value = variable.get_value(borrow=True)
    return value if isinstance(value, np.ndarray) else None


def watch_data(*variables: object) -> None:
    """Start early: once any graph is compiled with an array, it looks as if it were borrowed."""
    for root in (_viewed(variable) for variable in variables if isinstance(variable, Variable)):
        if isinstance(root, SharedVariable) and _is_held(root):
            watch(root)

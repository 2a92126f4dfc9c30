"""Which inputs of a node are data, and so stay the same from one step to the next."""

from enum import Enum, auto

import numpy as np
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph import Apply, Constant, Variable
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor import TensorType, TensorVariable


class Source(Enum):
    CONSTANT = auto()
    FROZEN = auto()  # a `FrozenInput`, or a view of one: known by its address
    DATA = auto()  # a shared variable, or anything computed from data: compared at each step
    PARAMETER = auto()


class FrozenInput(TensorVariable):
    """A function's argument, whose caller passes only private arrays that it never writes to.

    Unlike a constant, it lets one compiled function serve any data.
    """

    @staticmethod
    def like(variable: Variable) -> Variable:
        if not isinstance(variable.type, TensorType):
            return variable.type(variable.name)
        return FrozenInput(variable.type, None, name=variable.name)


def _is_shared_array(root: Variable) -> bool:
    # A random generator is shared too, but each step changes it.
    return isinstance(root, SharedVariable) and isinstance(root.type, TensorType)


def _viewed(variable: Variable) -> Variable:
    """The variable whose memory this one shows."""
    while variable.owner and (views := variable.owner.op.view_map.get(variable.index)):
        variable = variable.owner.inputs[views[0]]
    return variable


def source_of(variable: Variable) -> Source:
    if isinstance(variable, Constant):
        return Source.CONSTANT
    roots = graph_inputs([variable])
    if not all(
        isinstance(root, Constant | FrozenInput) or _is_shared_array(root) for root in roots
    ):
        return Source.PARAMETER
    return Source.FROZEN if isinstance(_viewed(variable), FrozenInput) else Source.DATA


def holders_of(node: Apply) -> list[object]:
    """Objects that tell this node's data from an equal node's, and that live as long as those."""
    roots = list(graph_inputs(node.inputs))
    if any(isinstance(root, FrozenInput) for root in roots):
        return [node]  # each node may read another part of the same argument
    return [root.container for root in roots if _is_shared_array(root)]


def current_value(variable: Variable) -> np.ndarray | None:
    """What a constant or a shared variable holds, unless that is not an array. Do not keep it."""
    value = variable.data if isinstance(variable, Constant) else None
    if isinstance(variable, SharedVariable):
        value = variable.get_value(borrow=True)
    return value if isinstance(value, np.ndarray) else None

"""Run and simplify PyTensor graphs without compiling them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.compile import SharedVariable
from pytensor.compile.builders import OpFromGraph, SymbolicOp
from pytensor.compile.ops import ViewOp
from pytensor.graph import Apply, Constant, Variable
from pytensor.graph.op import HasInnerGraph
from pytensor.graph.traversal import toposort
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.shape import Shape, Shape_i
from pytensor.tensor.type import DenseTensorType

from bayesops.ops._layout import Length

Values = dict[Variable, Any]


def evaluate(variable: Variable, known: Values) -> Any:
    """Compute a variable with NumPy, adding each intermediate result to `known`."""
    for node in toposort([variable], blockers=known):
        outputs = _run(node, [_value(source, known) for source in node.inputs])
        known.update(zip(node.outputs, outputs, strict=True))
    return _value(variable, known)


def _value(variable: Variable, known: Values) -> Any:
    if variable in known:
        return known[variable]
    return variable.get_value() if isinstance(variable, SharedVariable) else variable.data


def _run(node: Apply, inputs: Sequence[Any]) -> list[Any]:
    if isinstance(node.op, OpFromGraph):
        inner = dict(zip(node.op.inner_inputs, inputs, strict=True))
        return [evaluate(output, inner) for output in node.op.inner_outputs]
    storage = {source: [value] for source, value in zip(node.inputs, inputs, strict=True)}
    storage |= {output: [None] for output in node.outputs}
    with np.errstate(all="ignore"):
        node.op.make_thunk(node, storage, {v: [False] for v in storage}, [], impl="py")()
    return [storage[output][0] for output in node.outputs]


def shape_of(variable: Variable, known: Values) -> tuple[int, ...]:
    static = getattr(variable.type, "shape", ())
    return evaluate(variable, known).shape if None in static else static


def is_array(variable: Variable) -> bool:
    return isinstance(variable, Constant) and isinstance(variable.type, DenseTensorType)


def constant(value: Any, like: Variable) -> Constant:
    """A constant with a static shape, which shares the memory of `value`."""
    if not isinstance(like.type, DenseTensorType):
        return like.type.make_constant(value)
    array = np.asarray(value, like.dtype)
    return pt.TensorConstant(pt.TensorType(like.dtype, array.shape), array)


def rebuild(node: Apply, inputs: Sequence[Variable]) -> list[Variable]:
    """Apply a node's op to inputs of other shapes."""
    if isinstance(node.op, SymbolicOp):
        return node.op(*inputs, return_list=True)
    return node.op.make_node(*inputs).outputs


def freeze(
    outputs: Sequence[Variable], replacements: Mapping[Variable, Variable], known: Values
) -> list[Variable]:
    """Copy a graph, with every shape and every function of the data alone made a constant.

    `known` holds a value for each remaining input, from which shapes are found.
    """
    new = dict(replacements)

    def lookup(variable: Variable) -> Variable:
        if variable not in new:
            if isinstance(variable, SharedVariable) and not isinstance(variable.type, RandomType):
                new[variable] = constant(variable.get_value(borrow=True), variable)
            else:
                new[variable] = variable
        return new[variable]

    for node in toposort(outputs, blockers=replacements):
        results = _freeze_node(node, [lookup(source) for source in node.inputs], known)
        new.update(zip(node.outputs, results, strict=True))
    return [lookup(output) for output in outputs]


def _freeze_node(node: Apply, inputs: list[Variable], known: Values) -> list[Variable]:
    op = node.op
    if type(op) is ViewOp:
        return inputs
    if isinstance(op, Shape | Shape_i):
        shape = shape_of(inputs[0], known)
        return [constant(shape if isinstance(op, Shape) else shape[op.i], node.outputs[0])]
    if isinstance(op, Length):
        return [constant(shape_of(inputs[0], known)[op.axis], node.outputs[0])]
    if all(isinstance(source, Constant) for source in inputs):
        values = _run(node, [source.data for source in inputs])
        return [constant(*pair) for pair in zip(values, node.outputs, strict=True)]
    if _is_plain_subgraph(op):
        return freeze(op.inner_outputs, dict(zip(op.inner_inputs, inputs, strict=True)), known)
    if isinstance(op, HasInnerGraph) and not isinstance(op, SymbolicOp):
        return node.clone_with_new_inputs(inputs).outputs
    return rebuild(node, inputs)


def _is_plain_subgraph(op: Any) -> bool:
    """Whether the op can be inlined without losing a gradient of its own."""
    return (
        isinstance(op, OpFromGraph)
        and not isinstance(op, SymbolicOp)
        and type(op).pullback is OpFromGraph.pullback
        and op.pullback_overrides is None
    )

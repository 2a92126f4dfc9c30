"""Run and simplify PyTensor graphs without compiling them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.compile import SharedVariable
from pytensor.compile.builders import OpFromGraph, SymbolicOp
from pytensor.compile.ops import ViewOp
from pytensor.conditional.op import IfElse
from pytensor.graph import Apply, Constant, Op, Variable
from pytensor.graph.op import HasInnerGraph
from pytensor.graph.traversal import ancestors, toposort, walk
from pytensor.scan.op import Scan
from pytensor.tensor.basic import Alloc, AllocEmpty, ARange, Eye, Nonzero, Split
from pytensor.tensor.extra_ops import Repeat, Unique
from pytensor.tensor.pad import Pad
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.reshape import SplitDims
from pytensor.tensor.shape import Reshape, Shape, Shape_i
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor
from pytensor.tensor.type import DenseTensorType

from bayesops.ops.framework.rules import ShapeOp

Values = dict[Variable, Any]

_SHAPE_READERS = (Shape, Shape_i, ShapeOp)
_LARGEST_CONSTANT = 16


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
    # A lazy op, such as ifelse, computes nothing until its inputs are marked as ready.
    ready = {variable: [variable not in node.outputs] for variable in storage}
    with np.errstate(all="ignore"):
        node.op.make_thunk(node, storage, ready, [], impl="py")()
    return [storage[output][0] for output in node.outputs]


def shape_of(variable: Variable, known: Values) -> tuple[int, ...]:
    static = getattr(variable.type, "shape", ())
    return evaluate(variable, known).shape if None in static else static


def length_of(variable: Variable, axis: int, known: Values) -> int:
    static = variable.type.shape[axis]
    return shape_of(variable, known)[axis] if static is None else static


def has_fixed_shape(variable: Variable) -> bool:
    """Whether a frozen variable has one shape for all inputs, unlike x[x > threshold]."""

    def unsettled(source: Variable) -> bool:
        return source.owner is not None and None in getattr(source.type, "shape", ())

    sources = walk([variable], lambda source: source.owner.inputs if unsettled(source) else None)
    return all(
        isinstance(size, Constant)
        for source in filter(unsettled, sources)
        for size in _sizing_inputs(source.owner)
    )


def _sizing_inputs(node: Apply) -> Sequence[Variable]:
    """The inputs whose values, and not only whose shapes, decide the shape of the outputs."""
    op, inputs = node.op, node.inputs
    if isinstance(op, AllocEmpty | ARange | Eye | Nonzero | Unique):
        return inputs
    if isinstance(op, Alloc | Reshape | SplitDims | Repeat | Split):
        return inputs[1:]
    if isinstance(op, Subtensor | AdvancedSubtensor):
        numbers = {entry for entry in op.idx_list if not isinstance(entry, slice)}
        return [v for i, v in enumerate(inputs[1:]) if i not in numbers or v.dtype == "bool"]
    if isinstance(op, Pad):
        return inputs[1:2]
    if isinstance(op, Scan):
        return inputs if op.info.as_while else inputs[:1]
    if isinstance(op, IfElse) and len({branch.type.shape for branch in inputs[1:]}) > op.n_outs:
        return inputs[:1]
    return []


def is_array(variable: Variable) -> bool:
    return isinstance(variable, Constant) and isinstance(variable.type, DenseTensorType)


def large_constants(outputs: Sequence[Variable]) -> list[Constant]:
    """The arrays to pass in as arguments, so that PyTensor's cached code serves new data too."""
    return [v for v in ancestors(outputs) if is_array(v) and v.data.size > _LARGEST_CONSTANT]


def constant(value: Any, like: Variable) -> Constant:
    """A constant with a static shape, which shares the memory of `value`."""
    if not isinstance(like.type, DenseTensorType):
        return like.type.make_constant(value)
    array = np.asarray(value, like.dtype)
    return pt.TensorConstant(pt.TensorType(like.dtype, array.shape), array)


def stand_in(value: np.ndarray, known: Values, name: str | None = None) -> Variable:
    """An input with the type of `value`, which becomes its known value."""
    value = np.asarray(value)
    variable = pt.TensorType(value.dtype.name, value.shape)(name)
    known[variable] = value
    return variable


def rebuild(op: Op, inputs: Sequence[Variable]) -> list[Variable]:
    """Apply an op to inputs of other shapes."""
    if isinstance(op, SymbolicOp):
        return op(*inputs, return_list=True)
    return op.make_node(*inputs).outputs


def freeze(
    outputs: Sequence[Variable], replacements: Mapping[Variable, Variable], known: Values
) -> list[Variable]:
    """Copy a graph, with every fixed shape and every function of the data alone made a constant.

    `known` holds a value for each remaining input, from which those shapes are found.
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


def inline(op: OpFromGraph, inputs: Sequence[Variable], known: Values) -> list[Variable]:
    return freeze(op.inner_outputs, dict(zip(op.inner_inputs, inputs, strict=True)), known)


def _freeze_node(node: Apply, inputs: list[Variable], known: Values) -> list[Variable]:
    op = node.op
    if type(op) is ViewOp:
        return inputs
    if isinstance(op, _SHAPE_READERS) and all(map(has_fixed_shape, inputs)):
        shapes = [shape_of(source, known) for source in inputs]
        if isinstance(op, ShapeOp):
            return freeze([op.given_shapes(inputs, shapes)], {v: v for v in inputs}, known)
        return [constant(shapes[0] if isinstance(op, Shape) else shapes[0][op.i], node.outputs[0])]
    if all(isinstance(source, Constant) for source in inputs):
        values = _run(node, [source.data for source in inputs])
        if isinstance(op, AllocEmpty):  # stray bytes would pass for data that differ by row
            values[0].fill(0)
        return [constant(*pair) for pair in zip(values, node.outputs, strict=True)]
    if isinstance(op, OpFromGraph) and not isinstance(op, SymbolicOp) and not has_own_gradient(op):
        return inline(op, inputs, known)
    if isinstance(op, HasInnerGraph) and not isinstance(op, SymbolicOp):
        # Its inner graph was built for the old types.
        pairs = zip(node.inputs, inputs, strict=True)
        inputs = [old.type.filter_variable(new) for old, new in pairs]
    return rebuild(op, inputs)


def has_own_gradient(op: OpFromGraph) -> bool:
    return type(op).pullback is not OpFromGraph.pullback or op.pullback_overrides is not None


def reads_shapes(outputs: Sequence[Variable]) -> bool:
    """Whether a graph may use a length as a number."""
    return any(isinstance(node.op, (*_SHAPE_READERS, HasInnerGraph)) for node in toposort(outputs))

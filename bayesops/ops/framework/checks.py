"""Check arguments in the shapes that the user gave, before they are folded for a kernel."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import ClassVar

import numba
import numpy as np
from pytensor.gradient import disconnected_type
from pytensor.graph import Apply, Op, Variable
from pytensor.tensor import TensorVariable

from bayesops._cpu.jit import kernel, link_by_name
from bayesops._internals.of_pytensor import (
    function_from_source,
    register_batching,
    register_lowering,
)
from bayesops.ops.framework import jax_lowering
from bayesops.ops.framework.base import SymbolicShapes, Variables
from bayesops.ops.framework.jax_lowering import JaxFunction
from bayesops.ops.framework.node_call import Cell
from bayesops.ops.framework.numba_lowering import Lowering
from bayesops.ops.framework.shapes import Axes, check_shapes, mismatch_tests, requirements


def numbered_axes(ndim: int) -> tuple[str, ...]:
    return tuple(f"axis{i}" for i in range(ndim))


def checked(**arguments: tuple[TensorVariable, Axes]) -> TensorVariable:
    """Return the first argument, once all of them are known to fit their named axes.

    An op that gets reshaped arguments cannot report the shapes that the user passed.
    """
    values = [value for value, _ in arguments.values()]
    layouts = {name: axes for name, (_, axes) in arguments.items()}
    check_shapes(layouts, [value.type.shape for value in values])
    if any(values[i].type.shape[axis] is None for i, axis in _constrained_axes(layouts)):
        return CheckShapes(tuple(layouts.items()))(*values)
    return values[0]


def _constrained_axes(layouts: Mapping[str, Axes]) -> set[tuple[int, int]]:
    rules = list(requirements(layouts))
    others = {rule.required for rule in rules if isinstance(rule.required, tuple)}
    return others | {(rule.position, rule.axis) for rule in rules}


class CheckShapes(Op):
    """Passes its first input on, if all inputs fit their `layouts`."""

    __props__ = ("layouts",)
    view_map: ClassVar = {0: [0]}
    device = "cpu"

    def __init__(self, layouts: tuple[tuple[str, Axes], ...]) -> None:
        self.layouts = layouts

    def input_axes(self) -> dict[str, Axes]:
        return dict(self.layouts)

    def make_node(self, *inputs: TensorVariable) -> Apply:
        return Apply(self, inputs, [inputs[0].type()])

    def perform(
        self, node: Apply, inputs: Sequence[np.ndarray], output_storage: Sequence[Cell]
    ) -> None:
        check_shapes(self.input_axes(), [array.shape for array in inputs])
        output_storage[0][0] = inputs[0]

    def output_shape(self, shapes: Sequence[Sequence[int]]) -> Sequence[int]:
        check_shapes(self.input_axes(), shapes)
        return shapes[0]

    def given_shapes(
        self, inputs: Sequence[TensorVariable], shapes: Sequence[tuple[int, ...]]
    ) -> TensorVariable:
        check_shapes(self.input_axes(), shapes)
        return inputs[0]

    def jax_function(self, node: Apply) -> JaxFunction:
        return lambda *arrays: arrays[:1]

    def infer_shape(self, node: Apply, input_shapes: SymbolicShapes) -> SymbolicShapes:
        return input_shapes[:1]

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[position == 0] for position in range(len(node.inputs))]

    def pullback(
        self, inputs: Variables, outputs: Variables, cotangents: Variables
    ) -> list[Variable]:
        return [cotangents[0], *(disconnected_type() for _ in inputs[1:])]

    def pushforward(
        self, inputs: Variables, outputs: Variables, tangents: Variables
    ) -> list[Variable]:
        return [tangents[0]]


@register_batching(CheckShapes)
def _vectorize(op: CheckShapes, node: Apply, *inputs: TensorVariable) -> Apply:
    layouts = tuple(
        (name, (*(f"{name}_batch{value.ndim - i}" for i in range(value.ndim - len(axes))), *axes))
        for (name, axes), value in zip(op.layouts, inputs, strict=True)
    )
    return CheckShapes(layouts).make_node(*inputs)


_checks_by_token: dict[int, dict[str, Axes]] = {}


def _raise_mismatch(token: int, flat_shapes: np.ndarray) -> None:
    layouts, numbers = _checks_by_token[token], iter(flat_shapes.tolist())
    check_shapes(layouts, [[next(numbers) for _ in axes] for axes in layouts.values()])


@kernel(nogil=False)
def _refuse(token: int, flat_shapes: np.ndarray) -> int:
    """Cached code cannot raise a message with numbers in it, so Python does."""
    with numba.objmode():
        _raise_mismatch(token, flat_shapes)
    return 0


@register_lowering(CheckShapes)
def _lower(op: CheckShapes, node: Apply, **_: object) -> Lowering:
    token = int(hashlib.sha256(repr(op.layouts).encode()).hexdigest()[:15], 16)
    _checks_by_token[token] = op.input_axes()
    refuse, symbol = link_by_name(_refuse, [numba.int64, numba.int64[::1]])
    names = [f"x{position}" for position in range(len(node.inputs))]
    shapes = " + ".join(f"{x}.shape" for x, v in zip(names, node.inputs, strict=True) if v.ndim)
    source = f"""
def check({", ".join(names)}):
    if {" or ".join(mismatch_tests(op.input_axes()))}:
        refuse(({token}, np.array({shapes})))
    return x0
"""
    function = function_from_source(source, "check", {"np": np, "refuse": refuse})
    return function, hashlib.sha256((source + symbol).encode()).hexdigest()


jax_lowering.register_on_first_use(CheckShapes)

"""Bring arguments of any rank to the fixed ranks that kernels take, and back.

PyTensor's own `reshape` and `shape` do badly when lengths are unknown: JAX cannot trace their
shape arithmetic, and `vectorize_graph` batches it, so that graphs take minutes to compile.
"""

import hashlib
import operator
from collections.abc import Sequence
from functools import reduce
from typing import ClassVar, cast

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import disconnected_type
from pytensor.graph import Apply, FunctionGraph, Op, Variable
from pytensor.graph.rewriting.basic import node_rewriter
from pytensor.tensor import TensorVariable
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.rewriting.basic import register_canonicalize, register_specialize

from bayesops._internals.of_pytensor import (
    function_from_source,
    register_batching,
    register_lowering,
)
from bayesops.ops.framework import jax_lowering
from bayesops.ops.framework.base import SymbolicShapes, Variables, connected
from bayesops.ops.framework.jax_lowering import JaxFunction
from bayesops.ops.framework.node_call import Cell
from bayesops.ops.framework.numba_lowering import Lowering
from bayesops.ops.framework.shapes import AxisLength


def fold(x: TensorVariable, *runs: int) -> TensorVariable:
    """Merge each run of that many axes into one. A run of 0 adds an axis of length 1."""
    return x if set(runs) == {1} else Fold(runs)(x)


def unfold(x: TensorVariable, like: TensorVariable, *runs: int) -> TensorVariable:
    """Undo `fold(like, *runs)`. Where a run is 1, x keeps its own length."""
    return x if set(runs) == {1} else Unfold(runs)(x, like)


def channel_runs(x: TensorVariable) -> tuple[int, int, int]:
    """The runs that turn (N, C, ...) into (N, C, P)."""
    if x.ndim < 2:
        raise ValueError(f"x has shape {x.type.shape}, but must have (N, C, ...).")
    return 1, 1, x.ndim - 2


def lengths(x: TensorVariable) -> list[int | TensorVariable]:
    """The shape, with a number wherever the length is static."""
    return [Length(i - x.ndim)(x) if n is None else n for i, n in enumerate(x.type.shape)]


def length_carrier(*shape: int | TensorVariable) -> TensorVariable:
    """An empty array that hands lengths to an op, so that they are inferred like any shape."""
    return pt.zeros((*shape, 0), "int8")


def ramp(length: int | TensorVariable, dtype: str) -> TensorVariable:
    """`arange`, which JAX would refuse for a computed length."""
    if isinstance(length, int):
        return pt.constant(np.arange(length, dtype=dtype))
    return _RunningSum(axis=0)(pt.ones((length,), dtype)[:1].set(0))


class _RunningSum(CumOp):
    """`cumsum`, with the pushforward that PyTensor's lacks."""

    def pushforward(
        self, inputs: Variables, outputs: Variables, tangents: Variables
    ) -> list[Variable]:
        return [self(tangents[0]) if connected(tangents[0]) else disconnected_type()]


class Length(Op):
    """The length of an axis counted from the end, which batching leaves alone."""

    __props__ = ("axis",)

    def __init__(self, axis: int) -> None:
        self.axis = axis

    def make_node(self, x: TensorVariable) -> Apply:
        return Apply(self, [x], [pt.lscalar()])

    def perform(
        self, node: Apply, inputs: Sequence[np.ndarray], output_storage: Sequence[Cell]
    ) -> None:
        output_storage[0][0] = np.array(inputs[0].shape[self.axis], "int64")

    def given_shapes(
        self, inputs: Sequence[TensorVariable], shapes: Sequence[tuple[int, ...]]
    ) -> TensorVariable:
        return pt.constant(shapes[0][self.axis], dtype="int64")

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[False]]

    def pullback(
        self, inputs: Variables, outputs: Variables, cotangents: Variables
    ) -> list[Variable]:
        return [disconnected_type()]

    pushforward = pullback


register_batching(Length, lambda op, node, x: op.make_node(x))


@register_specialize
@register_canonicalize("fast_compile")
@node_rewriter([Length])
def length_from_shape(graph: FunctionGraph, node: Apply) -> list[TensorVariable]:
    (x,) = node.inputs
    return [x.shape[x.ndim + node.op.axis]]


class _Regroup(Op):
    """A reshape of the first input, to products of the inputs' lengths."""

    __props__ = ("runs",)
    view_map: ClassVar = {0: [0]}
    device = "cpu"

    def __init__(self, runs: tuple[int, ...]) -> None:
        self.runs = runs

    def factors(self) -> list[list[tuple[int, int]]]:
        """For each output axis, the (input, axis from the end) of each length in its product."""
        raise NotImplementedError

    def _run_axes(self) -> list[range]:
        ends = [-sum(self.runs[i + 1 :]) for i in range(len(self.runs))]
        return [range(end - run, end) for run, end in zip(self.runs, ends, strict=True)]

    def output_shape[N: AxisLength](self, shapes: Sequence[Sequence[N]]) -> tuple[N, ...]:
        groups = [[shapes[i][axis] for i, axis in group] for group in self.factors()]
        products = (
            None if any(n is None for n in group) else reduce(operator.mul, group) if group else 1
            for group in groups
        )
        return cast(tuple[N, ...], tuple(products))

    def _apply(self, *arrays: np.ndarray) -> np.ndarray:
        """It takes JAX's arrays too."""
        return arrays[0].reshape(self.output_shape([array.shape for array in arrays]))

    def make_node(self, *inputs: TensorVariable) -> Apply:
        shape = self.output_shape([value.type.shape for value in inputs])
        return Apply(self, inputs, [pt.tensor(dtype=inputs[0].dtype, shape=shape)])

    def perform(
        self, node: Apply, inputs: Sequence[np.ndarray], output_storage: Sequence[Cell]
    ) -> None:
        output_storage[0][0] = self._apply(*inputs)

    def infer_shape(self, node: Apply, input_shapes: SymbolicShapes) -> SymbolicShapes:
        return [self.output_shape(input_shapes)]

    def given_shapes(
        self, inputs: Sequence[TensorVariable], shapes: Sequence[tuple[int, ...]]
    ) -> TensorVariable:
        return inputs[0].reshape(self.output_shape(shapes))

    def jax_function(self, node: Apply) -> JaxFunction:
        return lambda *arrays: [self._apply(*arrays)]

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[position == 0] for position in range(len(node.inputs))]

    def pushforward(
        self, inputs: Variables, outputs: Variables, tangents: Variables
    ) -> list[Variable]:
        return [self(tangents[0], *inputs[1:]) if connected(tangents[0]) else disconnected_type()]


class Fold(_Regroup):
    def factors(self) -> list[list[tuple[int, int]]]:
        return [[(0, axis) for axis in axes] for axes in self._run_axes()]

    def pullback(
        self, inputs: Variables, outputs: Variables, cotangents: Variables
    ) -> list[Variable]:
        return [Unfold(self.runs)(cotangents[0], inputs[0])]


class Unfold(_Regroup):
    def factors(self) -> list[list[tuple[int, int]]]:
        return [
            [(0, own) if len(axes) == 1 else (1, axis)]
            for own, axes in enumerate(self._run_axes(), -len(self.runs))
            for axis in axes
        ]

    def pullback(
        self, inputs: Variables, outputs: Variables, cotangents: Variables
    ) -> list[Variable]:
        return [Fold(self.runs)(cotangents[0]), disconnected_type()]


@register_batching(_Regroup)
def _vectorize(op: _Regroup, node: Apply, *inputs: TensorVariable) -> Apply:
    batch = (1,) * (inputs[0].ndim - node.inputs[0].ndim)
    return type(op)(batch + op.runs).make_node(*inputs)


@register_lowering(_Regroup)
def _lower(op: _Regroup, node: Apply, **_: object) -> Lowering:
    names = ", ".join(f"x{position}" for position in range(len(node.inputs)))
    shape = "".join(
        (" * ".join(f"x{i}.shape[{axis}]" for i, axis in group) or "1") + ", "
        for group in op.factors()
    )
    source = f"def regroup({names}):\n    return np.ascontiguousarray(x0).reshape(({shape}))"
    function = function_from_source(source, "regroup", {"np": np})
    return function, hashlib.sha256(source.encode()).hexdigest()


jax_lowering.register_on_first_use(_Regroup)

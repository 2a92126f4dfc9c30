"""Gradients as native ops that compute only the partials that a graph uses."""

from collections.abc import Sequence
from typing import ClassVar

import pytensor.tensor as pt
from pytensor.compile.mode import optdb
from pytensor.gradient import disconnected_type
from pytensor.graph import Apply, Constant, FunctionGraph, Op, Variable
from pytensor.graph.rewriting.basic import copy_stack_trace, graph_rewriter
from pytensor.graph.traversal import ancestors
from pytensor.tensor import TensorVariable
from pytensor.tensor.blockwise import Blockwise

from bayesops.ops.framework.base import FusedOp, Variables, connected, formula_pullback
from bayesops.ops.framework.shapes import Axes


def _only(entries: Variables, kept: Sequence[bool]) -> list[Variable]:
    """Disconnect the others."""
    return [e if keep else disconnected_type() for e, keep in zip(entries, kept, strict=True)]


class DifferentiableOp(FusedOp):
    """An op with a `GradientOp`. Its first output is the value; others only save work there."""

    # Float inputs come first; any after these carry data, indices or lengths.
    differentiable_inputs: ClassVar[int]

    def gradient_type(self) -> type["GradientOp"]:
        raise NotImplementedError

    def has_partial(self, position: int) -> bool:
        return position < self.differentiable_inputs

    def _with_partials(self) -> list[bool]:
        return [self.has_partial(position) for position in range(len(self.input_axes()))]

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[live] * len(node.outputs) for live in self._with_partials()]

    def pullback(
        self, inputs: Variables, outputs: Variables, cotangents: Variables
    ) -> list[Variable]:
        count, live = self.differentiable_inputs, self._with_partials()
        if any(map(connected, cotangents[1:])) or not connected(cotangents[0]):
            return _only(formula_pullback(self.formula, inputs, cotangents), live)
        gradient = self.gradient_type()(**self._props_dict(), wanted=tuple(live[:count]))
        saved = outputs if len(outputs) > 1 else []
        cotangent = cotangents[0].astype(outputs[0].dtype)
        partials = gradient(*inputs, cotangent, *saved, return_list=True)
        return _only([*partials[:count], *inputs[count:]], live)

    def pushforward(
        self, inputs: Variables, outputs: Variables, tangents: Variables
    ) -> list[Variable]:
        return super().pushforward(inputs, outputs, _only(tangents, self._with_partials()))


class GradientOp(FusedOp):
    """The partials of a `DifferentiableOp`, whose props it has, followed by `wanted`.

    Inputs: the forward op's, its value's cotangent, and its outputs if it has several.
    Outputs: one for each differentiable input, and then the value if the op `gives_value`. One
    that is not `wanted` has length 0 along every axis, so that a single compiled kernel serves
    every choice.
    """

    forward_type: ClassVar[type[DifferentiableOp]]
    gives_value: ClassVar[bool] = False
    wanted: tuple[bool, ...]

    @property
    def forward(self) -> DifferentiableOp:
        props = self._props_dict()
        del props["wanted"]
        return self.forward_type(**props)

    def input_axes(self) -> dict[str, Axes]:
        outputs = self.forward.output_axes()
        saved = {f"output {i}": axes for i, axes in enumerate(outputs) if len(outputs) > 1}
        return {**self.forward.input_axes(), "cotangent": outputs[0], **saved}

    def output_axes(self) -> list[Axes]:
        layouts = zip(self.forward.input_axes().values(), self.wanted, strict=False)
        partials = [axes if wanted else (0,) * len(axes) for axes, wanted in layouts]
        return partials + self.forward.output_axes()[: self.gives_value]

    def computes(self, output: int) -> bool:
        return (*self.wanted, True)[output]  # a scalar cannot be left empty

    def independent_axes(self) -> Axes:
        return self.forward.independent_axes()

    def formula(self, *inputs: TensorVariable) -> list[TensorVariable]:
        count = len(self.forward.input_axes())
        cotangents = [inputs[count], *(disconnected_type() for _ in self.forward.output_axes()[1:])]
        partials = formula_pullback(self.forward.formula, inputs[:count], cotangents)
        partials = [
            partial.astype(value.dtype) if wanted else pt.zeros((0,) * value.ndim, value.dtype)
            for value, partial, wanted in zip(inputs, partials, self.wanted, strict=False)
        ]
        return partials + (self.forward.formula(*inputs[:count])[:1] if self.gives_value else [])

    def _with_partials(self) -> list[bool]:
        # The formula recomputes the saved outputs, so they must not count a second time.
        forward, inputs = self.forward, range(len(self.input_axes()))
        return [forward.has_partial(n) or n == len(forward.input_axes()) for n in inputs]

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[live] * len(node.outputs) for live in self._with_partials()]

    def pullback(
        self, inputs: Variables, outputs: Variables, cotangents: Variables
    ) -> list[Variable]:
        return _only(super().pullback(inputs, outputs, cotangents), self._with_partials())

    def pushforward(
        self, inputs: Variables, outputs: Variables, tangents: Variables
    ) -> list[Variable]:
        return super().pushforward(inputs, outputs, _only(tangents, self._with_partials()))


def _core(node: Apply) -> Op:
    """The op, without the batch axes that vectorising added."""
    return node.op.core_op if isinstance(node.op, Blockwise) else node.op


def _drop_unwanted_partials(graph: FunctionGraph, node: Apply) -> None:
    op, used = _core(node), [bool(graph.clients[output]) for output in node.outputs]
    if (wanted := tuple(used[: len(op.wanted)])) != op.wanted:
        lean = op.with_props(wanted=wanted)
        outputs = (lean if node.op is op else Blockwise(lean))(*node.inputs, return_list=True)
        copy_stack_trace(node.outputs, outputs)
        pairs = zip(node.outputs, outputs, used, strict=True)
        graph.replace_all([(old, new) for old, new, live in pairs if live], reason="unwanted")


def _same_arguments(first: Sequence[TensorVariable], second: Sequence[TensorVariable]) -> bool:
    return all(
        a is b or (isinstance(a, Constant) and isinstance(b, Constant) and a.equals(b))
        for a, b in zip(first, second, strict=True)
    )


def _take_value_from(graph: FunctionGraph, gradient: Apply) -> None:
    *arguments, cotangent = gradient.inputs
    for node in graph.toposort():
        if (
            _core(node) == _core(gradient).forward
            and node.outputs[0].type.is_super(gradient.outputs[-1].type)
            and _same_arguments(node.inputs, arguments)
            # A cotangent that needs the value, as under logsumexp, forces two passes.
            and node.outputs[0] not in ancestors([cotangent])
        ):
            graph.replace(node.outputs[0], gradient.outputs[-1], reason="value with gradient")


@graph_rewriter
def compute_only_what_is_used(graph: FunctionGraph) -> None:
    """Drop the partials that nothing uses, and the passes whose value a gradient gives anyway."""

    def gradients() -> list[Apply]:
        return [node for node in graph.toposort() if isinstance(_core(node), GradientOp)]

    for node in gradients():
        _drop_unwanted_partials(graph, node)
    for node in gradients():
        if _core(node).gives_value:
            _take_value_from(graph, node)


# After specialisation, which frees the cotangent of a sum from the value's shape.
optdb.register("bayesops_one_pass", compute_only_what_is_used, "fast_run", position=2.5)

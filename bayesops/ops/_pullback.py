"""Gradients as native ops that compute only the partials that a graph uses."""

from typing import Any, ClassVar

import pytensor.tensor as pt
from pytensor.gradient import disconnected_type
from pytensor.graph import Apply, FunctionGraph
from pytensor.graph.rewriting.basic import copy_stack_trace, node_rewriter
from pytensor.tensor import TensorVariable
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.rewriting.basic import register_specialize

from bayesops.ops._base import FusedOp, connected, formula_pullback
from bayesops.ops._shapes import Axes


def _of_floats(inputs: Any, tangents: Any) -> list[Any]:
    pairs = zip(inputs, tangents, strict=True)
    return [t if value.dtype.startswith("float") else disconnected_type() for value, t in pairs]


class DifferentiableOp(FusedOp):
    """An op with a `GradientOp`. Its first output is the value; others only save work there."""

    # Float inputs come first; any after these carry indices or lengths.
    differentiable_inputs: ClassVar[int]

    def gradient_type(self) -> type["GradientOp"]:
        raise NotImplementedError

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [
            [position < self.differentiable_inputs] * len(node.outputs)
            for position in range(len(node.inputs))
        ]

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Any]:
        count = self.differentiable_inputs
        if any(map(connected, cotangents[1:])):
            partials = formula_pullback(self.formula, inputs, cotangents)[:count]
        else:
            gradient = self.gradient_type()(**self._props_dict(), wanted=(True,) * count)
            saved = outputs if len(outputs) > 1 else []
            cotangent = cotangents[0].astype(outputs[0].dtype)
            partials = gradient(*inputs, cotangent, *saved, return_list=True)
        return [*partials, *(disconnected_type() for _ in inputs[count:])]

    def pushforward(self, inputs: Any, outputs: Any, tangents: Any) -> list[Any]:
        return super().pushforward(inputs, outputs, _of_floats(inputs, tangents))


class GradientOp(FusedOp):
    """The partials of a `DifferentiableOp`, whose props it has, followed by `wanted`.

    Inputs: the forward op's, its value's cotangent, and its outputs if it has several.
    Outputs: one for each differentiable input. One that is not `wanted` has length 0 along
    every axis, so that a single compiled kernel serves every choice.
    """

    forward_type: ClassVar[type[DifferentiableOp]]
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
        return [axes if wanted else (0,) * len(axes) for axes, wanted in layouts]

    def independent_axes(self) -> Axes:
        return self.forward.independent_axes()

    def formula(self, *inputs: TensorVariable) -> list[TensorVariable]:
        count = len(self.forward.input_axes())
        cotangents = [inputs[count], *(disconnected_type() for _ in self.forward.output_axes()[1:])]
        partials = formula_pullback(self.forward.formula, inputs[:count], cotangents)
        return [
            partial.astype(value.dtype) if wanted else pt.zeros((0,) * value.ndim, value.dtype)
            for value, partial, wanted in zip(inputs, partials, self.wanted, strict=False)
        ]

    def _depends_on(self, position: int) -> bool:
        # The formula recomputes the saved outputs, so they must not count a second time.
        return position < len(self.wanted) or position == len(self.forward.input_axes())

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[self._depends_on(i)] * len(node.outputs) for i in range(len(node.inputs))]

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Any]:
        partials = super().pullback(inputs, outputs, cotangents)
        return [p if self._depends_on(i) else disconnected_type() for i, p in enumerate(partials)]

    def pushforward(self, inputs: Any, outputs: Any, tangents: Any) -> list[Any]:
        return super().pushforward(inputs, outputs, _of_floats(inputs, tangents))


@register_specialize
@node_rewriter([GradientOp, Blockwise])
def drop_unwanted_partials(graph: FunctionGraph, node: Apply) -> dict[Any, Any] | None:
    op = node.op.core_op if isinstance(node.op, Blockwise) else node.op
    if not isinstance(op, GradientOp):
        return None
    wanted = tuple(bool(graph.clients[output]) for output in node.outputs)
    if wanted == op.wanted:
        return None
    leaner = op.with_props(wanted=wanted)
    if isinstance(node.op, Blockwise):
        leaner = Blockwise(leaner)
    outputs = leaner(*node.inputs, return_list=True)
    copy_stack_trace(node.outputs, outputs)
    return {old: new for old, new, used in zip(node.outputs, outputs, wanted, strict=True) if used}

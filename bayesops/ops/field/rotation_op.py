"""Rotate the coefficients of the slowest waves along an axis."""

import pytensor.tensor as pt
from pytensor.gradient import disconnected_type
from pytensor.graph import Apply, Variable
from pytensor.tensor import TensorVariable

from bayesops._cpu.jit import Kernel
from bayesops.ops.field import rotation_cpu
from bayesops.ops.framework.base import FusedOp, Variables
from bayesops.ops.framework.shapes import Axes


class LowRankRotation(FusedOp):
    """I + left.T @ right, on the first `reach` entries of each half of the middle axis."""

    __props__ = ("device", "count", "reach")
    count: int  # of the entries in a half
    reach: int

    def input_axes(self) -> dict[str, Axes]:
        table = (2, "rank", self.reach)
        return {"x": self.output_axes()[0], "left": table, "right": table}

    def output_axes(self) -> list[Axes]:
        return [("before", 2 * self.count, "after")]

    def formula(self, *inputs: TensorVariable) -> list[TensorVariable]:
        x, left, right = inputs
        pieces = []
        for half, start in enumerate((0, self.count)):
            moved = x[:, start : start + self.reach]
            pieces.append(moved + left[half].T @ (right[half] @ moved))
            pieces.append(x[:, start + self.reach : start + self.count])
        return [pt.concatenate(pieces, axis=1)]

    def cpu_kernel(self) -> tuple[Kernel, tuple[object, ...]]:
        return rotation_cpu.rotate, ()

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[True], [False], [False]]

    def pullback(
        self, inputs: Variables, outputs: Variables, cotangents: Variables
    ) -> list[Variable]:
        _, left, right = inputs
        rotated_back = self(cotangents[0].astype("float64"), right, left)
        return [rotated_back, disconnected_type(), disconnected_type()]

    def pushforward(
        self, inputs: Variables, outputs: Variables, tangents: Variables
    ) -> list[Variable]:
        return [self(tangents[0], *inputs[1:])]

"""The weighted sum of a formula over a batch of rows, as an op."""

from pytensor.gradient import disconnected_type, grad_not_implemented
from pytensor.graph import Apply, Variable

from bayesops._cpu.jit import Kernel
from bayesops.ops.framework.base import FusedOp, Variables, connected
from bayesops.ops.framework.node_call import digest
from bayesops.ops.framework.shapes import Axes
from bayesops.ops.rowwise import batches
from bayesops.ops.rowwise.listing import Listing
from bayesops.ops.rowwise.op import listing_of
from bayesops.ops.rowwise.steps import Formula


class BatchSum(FusedOp):
    """Its outputs are the total, the total's gradient, and each row's value before weighting.

    It serves the samplers, which compile with Numba and differentiate only the total, once.
    """

    __props__ = ("device", "steps", "lengths")
    steps: Formula
    lengths: tuple[int, int]  # of the parameters and the lookups, which the indices were made for

    def __str__(self) -> str:
        return f"{type(self).__name__}{{{digest(self.steps)[:8]}}}"

    def listing(self) -> Listing:
        return listing_of(self.steps, True)

    def input_axes(self) -> dict[str, Axes]:
        axes: dict[str, Axes] = {"parameters": self.lengths[:1], "lookups": self.lengths[1:]}
        return axes | {"lines": ("values",), "weights": ("rows",)}  # the lines lie end to end

    def output_axes(self) -> list[Axes]:
        return [(1,), self.lengths[:1], ("rows",)]

    def cpu_kernel(self) -> tuple[Kernel, tuple[object, ...]]:
        return batches.kernel_for(self.listing()), ()

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[position == 0] * len(node.outputs) for position in range(len(node.inputs))]

    def pullback(
        self, inputs: Variables, outputs: Variables, cotangents: Variables
    ) -> list[Variable]:
        others = [disconnected_type() for _ in inputs[1:]]
        if any(map(connected, cotangents[1:])):
            return [grad_not_implemented(self, 0, inputs[0]), *others]
        return [cotangents[0] * outputs[1], *others]

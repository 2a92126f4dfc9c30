"""The sum of a formula over the rows of its tables, as an op."""

from collections.abc import Sequence
from functools import cache, cached_property

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from bayesops._cpu.jit import Kernel
from bayesops.ops.framework.base import FusedOp
from bayesops.ops.framework.node_call import digest
from bayesops.ops.framework.numba_lowering import as_kernel_input
from bayesops.ops.framework.on_device import Launches
from bayesops.ops.framework.pullback import DifferentiableOp, GradientOp
from bayesops.ops.framework.shapes import Axes
from bayesops.ops.rowwise import cpu, derivatives, gpu
from bayesops.ops.rowwise.listing import COLUMNS, Listing, make_listing
from bayesops.ops.rowwise.scalars import in_pytensor
from bayesops.ops.rowwise.steps import Builder, Formula, Step, Value, translate
from bayesops.ops.rowwise.tables import BLOCK, lay_out

_ONE = as_kernel_input(np.ones(()))
_SINGLES, _ROUTES = 3, 5  # the positions of the table with the weights, and of a device's inputs


@cache
def listing_of(formula: Formula, has_gradient: bool) -> Listing:
    builder = Builder()
    values: list[Value] = translate(
        formula, lambda s, xs: builder.add(s.name, *xs, detail=s.detail)
    )
    return make_listing(values[-1], derivatives.gradient(values[-1]) if has_gradient else None)


def row_sum(
    result: Value, columns: Sequence[np.ndarray], rows: int, lengths: tuple[int, int], device: str
) -> tuple["RowSum", list[np.ndarray], int]:
    """The op that sums a result over rows, its inputs of data, and how many rows are distinct."""
    formula, tables, distinct = lay_out(result, columns, rows)
    routes = () if device == "cpu" else gpu.route(listing_of(formula, True), tables[2], lengths[0])
    return RowSum(device=device, steps=formula, lengths=lengths), [*tables, *routes], distinct


class _OnePass(FusedOp):
    """What the value and the gradient share: one kernel computes both, or the value alone."""

    steps: Formula
    lengths: tuple[int, int]  # of the parameters and the lookups, which the indices were made for

    def __str__(self) -> str:
        return f"{type(self).__name__}{{{digest(self.steps)[:8]}}}"

    def listing(self) -> Listing:
        raise NotImplementedError

    def _missing_cotangent(self) -> tuple[np.ndarray, ...]:
        return () if "cotangent" in self.input_axes() else (_ONE,)

    @cached_property
    def _widths(self) -> dict[str, int]:
        """Kept, since a call on several threads checks its shapes while the others wait."""
        numbers = {t: [int(s.detail) for s in self.steps if s.name == t] for t in COLUMNS}
        return {table: max(numbers[table], default=-1) + 1 for table in COLUMNS}

    def output_dtype(self, inputs: Sequence[TensorVariable]) -> str:
        return "float64"

    def cpu_kernel(self) -> tuple[Kernel, tuple[object, ...]]:
        return cpu.kernel_for(self.listing()), self._missing_cotangent()

    def threaded_above(self) -> tuple[int, int]:
        return _SINGLES, cpu.FEWEST_ROWS_IN_A_CHUNK * self._widths["single"]

    def gpu_launches(self) -> Launches:
        return gpu.launches(self.listing())

    def run(self, *arrays: np.ndarray) -> tuple[np.ndarray, ...]:
        if self.device != "cpu":
            return super().run(*arrays)
        # A device is checked against this with its own inputs, whose routes are of no use here.
        inputs = [*arrays[:_ROUTES], (*arrays, *self._missing_cotangent())[-1]]
        outputs = cpu.sum_on_threads(self.listing(), list(map(as_kernel_input, inputs)))
        return outputs[-len(self.output_axes()) :]


class RowSum(_OnePass, DifferentiableOp):
    __props__ = ("device", "steps", "lengths")
    differentiable_inputs = 1

    def listing(self) -> Listing:
        return listing_of(self.steps, False)

    def input_axes(self) -> dict[str, Axes]:
        axes: dict[str, Axes] = {"parameters": self.lengths[:1], "lookups": self.lengths[1:]}
        axes |= {table: ("blocks", width, BLOCK) for table, width in self._widths.items()}
        if self.device != "cpu":
            axes |= {"order": ("terms",), "pieces": ("pieces",), "targets": (self.lengths[0] + 1,)}
        return axes

    def output_axes(self) -> list[Axes]:
        return [()]

    def formula(self, *inputs: TensorVariable) -> list[TensorVariable]:
        parameters, lookups, *tables = inputs[:_ROUTES]

        def rule(step: Step, operands: list[TensorVariable]) -> TensorVariable:
            if step.name == "number":
                return pt.constant(np.float64(step.detail))
            if step.name == "parameter":
                return parameters[step.detail]
            if step.name in COLUMNS:
                column = tables[COLUMNS.index(step.name)][:, step.detail]
                return column if step.name == "index" else column.astype("float64")
            if step.name in ("gather", "lookup"):
                return (parameters if step.name == "gather" else lookups)[operands[0] + step.detail]
            return in_pytensor(step.name, operands)

        return [translate(self.steps, rule)[-1].sum()]

    def gradient_type(self) -> type[GradientOp]:
        return RowSumGradient


class RowSumGradient(_OnePass, GradientOp):
    __props__ = (*RowSum.__props__, "wanted")
    forward_type = RowSum
    gives_value = True

    def listing(self) -> Listing:
        return listing_of(self.steps, self.wanted[0])

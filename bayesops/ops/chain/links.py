"""GPU versions of the plain PyTensor ops that may stand between two fused ops."""

from collections.abc import Sequence
from functools import reduce
from pathlib import Path

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable
from pytensor.tensor.elemwise import Elemwise

from bayesops._gpu import linalg
from bayesops._gpu.device import Array
from bayesops._gpu.runtime import Runtime, groups_for
from bayesops.ops.framework.base import FusedOp
from bayesops.ops.framework.checks import numbered_axes
from bayesops.ops.framework.on_device import Launches
from bayesops.ops.framework.shapes import Axes

_SOURCE = Path(__file__).with_name("kernel.cu")
OPERATIONS = (
    *(ps.identity, ps.add, ps.sub, ps.mul, ps.true_div, ps.pow, ps.neg, ps.sqr, ps.reciprocal),
    *(ps.sqrt, ps.exp, ps.log, ps.abs),
)


def _launch(
    gpu: Runtime,
    operation: int,
    operands: tuple[Array, Array],
    shape: tuple[int, ...],
    steps: Sequence[Sequence[int]],
) -> Array:
    out = gpu.empty(shape, operands[0].dtype)
    in_order = all(list(own) == linalg.steps_of(shape) for own in steps)
    table = (None, 0) if in_order else linalg.axis_table(gpu, shape, *steps)
    kernel = gpu.kernels(_SOURCE, out.dtype).arithmetic
    kernel(groups_for(out.size), *operands, out, out.size, *table, operation)
    return out


class Arithmetic(FusedOp):
    """One of OPERATIONS. `stretched` has each input's pattern of broadcasting."""

    __props__ = ("device", "operation", "stretched")
    operation: int
    stretched: tuple[tuple[bool, ...], ...]

    @staticmethod
    def _axes(pattern: Sequence[bool]) -> Axes:
        names = numbered_axes(len(pattern))
        return tuple(1 if flag else name for flag, name in zip(pattern, names, strict=True))

    def input_axes(self) -> dict[str, Axes]:
        return {f"operand {n}": self._axes(flags) for n, flags in enumerate(self.stretched, 1)}

    def output_axes(self) -> list[Axes]:
        return [self._axes([all(flags) for flags in zip(*self.stretched, strict=True)])]

    def formula(self, *inputs: TensorVariable) -> list[TensorVariable]:
        return [Elemwise(OPERATIONS[self.operation])(*inputs)]

    def gpu_launches(self) -> Launches:
        return Launches(Arithmetic._run)

    def _run(self, gpu: Runtime, *arrays: Array) -> list[Array]:
        def combine(left: Array, right: Array) -> Array:
            shape = np.broadcast_shapes(left.shape, right.shape)
            steps = [linalg.steps_of(left.shape), linalg.steps_of(right.shape)]
            return _launch(gpu, self.operation, (left, right), shape, steps)

        return [reduce(combine, arrays if len(arrays) > 1 else arrays * 2)]


class Shuffle(FusedOp):
    """`dimshuffle`. It moves nothing if the axes keep their order."""

    __props__ = ("device", "ndim", "order")
    ndim: int
    order: tuple[int | str, ...]

    def input_axes(self) -> dict[str, Axes]:
        names = enumerate(numbered_axes(self.ndim))
        return {"x": tuple(name if axis in self.order else 1 for axis, name in names)}

    def output_axes(self) -> list[Axes]:
        return [tuple(numbered_axes(self.ndim)[a] if isinstance(a, int) else 1 for a in self.order)]

    def formula(self, *inputs: TensorVariable) -> list[TensorVariable]:
        return [inputs[0].dimshuffle(self.order)]

    def gpu_launches(self) -> Launches:
        return Launches(Shuffle._run)

    def _run(self, gpu: Runtime, x: Array) -> list[Array]:
        (shape,) = self.output_shapes([x.shape])
        steps = [linalg.steps_of(x.shape)[a] if isinstance(a, int) else 0 for a in self.order]
        if steps == linalg.steps_of(shape):
            return [x.reshape(*shape)]
        return [_launch(gpu, 0, (x, x), shape, [steps, steps])]


class Total(FusedOp):
    """A sum over some axes."""

    __props__ = ("device", "ndim", "axes")
    ndim: int
    axes: tuple[int, ...]

    def input_axes(self) -> dict[str, Axes]:
        return {"x": numbered_axes(self.ndim)}

    def output_axes(self) -> list[Axes]:
        return [tuple(a for n, a in enumerate(numbered_axes(self.ndim)) if n not in self.axes)]

    def formula(self, *inputs: TensorVariable) -> list[TensorVariable]:
        return [pt.sum(inputs[0], self.axes)]

    def gpu_launches(self) -> Launches:
        return Launches(Total._run)

    def _run(self, gpu: Runtime, x: Array) -> list[Array]:
        (shape,) = self.output_shapes([x.shape])
        if not x.size:
            return [linalg.zeros(gpu, shape, x.dtype)]
        for axis in self.axes:
            x = linalg.sum_axis(gpu, x, axis)
        return [x.reshape(*shape)]

"""The Op that runs a chain."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Apply
from pytensor.tensor import TensorLike, TensorType
from pytensor.tensor.exceptions import ShapeError

from bayesops._gpu.device import Array
from bayesops._gpu.runtime import Runtime
from bayesops.ops.framework.base import FusedOp, SymbolicShapes
from bayesops.ops.framework.checks import CheckShapes
from bayesops.ops.framework.layout import Fold, Unfold
from bayesops.ops.framework.on_device import Launches
from bayesops.ops.framework.shapes import Axes

# Those that are not fused only change or check the shape of their first input.
type LinkOp = FusedOp | Fold | Unfold | CheckShapes


class Link(NamedTuple):
    """An op of a chain. Arrays are numbered: the chain's inputs, and then each link's outputs."""

    op: LinkOp
    inputs: tuple[int, ...]
    dtypes: tuple[str, ...]


class Chain(FusedOp):
    """Runs its `links` in turn, and returns the arrays whose numbers are in `results`.

    A rewrite makes it after all gradients are taken, so it needs no formula.
    The `carriers` are inputs that stand for the shape of an array, as `length_carrier` makes them.
    """

    __props__ = ("device", "ranks", "carriers", "links", "results", "result_types")
    ranks: tuple[int, ...]
    carriers: tuple[int, ...]
    links: tuple[Link, ...]
    results: tuple[int, ...]
    result_types: tuple[TensorType, ...]

    def _fused(self) -> list[Link]:
        return [link for link in self.links if isinstance(link.op, FusedOp)]

    def __str__(self) -> str:
        return f"Chain{{{self.device}: {', '.join(type(k.op).__name__ for k in self._fused())}}}"

    def identity(self) -> object:
        links = [(type(op), op._props_dict(), *rest) for op, *rest in self.links]
        return self.device, self.ranks, self.carriers, links, self.results

    def input_axes(self) -> dict[str, Axes]:
        return {f"x{n}": tuple(f"x{n}_{a}" for a in range(r)) for n, r in enumerate(self.ranks)}

    def output_ranks(self) -> list[int]:
        return [kind.ndim for kind in self.result_types]

    def make_node(self, *values: TensorLike) -> Apply:
        inputs = [pt.as_tensor_variable(value) for value in values]
        return Apply(self, inputs, [kind() for kind in self.result_types])

    def infer_shape(self, node: Apply, input_shapes: SymbolicShapes) -> SymbolicShapes:
        raise ShapeError

    def check_device(self, dtypes: tuple[str, ...]) -> float:
        return max(link.op.check_device(link.dtypes) for link in self._fused())

    def gpu_launches(self) -> Launches:
        guards: dict[int, list[Callable[[np.ndarray], None]]] = {}
        for link in self._fused():
            for position, guard in link.op.gpu_launches().guards.items():
                guards.setdefault(link.inputs[position], []).append(guard)
        return Launches(Chain._run, {n: _all_of(own) for n, own in guards.items()})

    def _run(self, gpu: Runtime, *inputs: Array) -> list[Array]:
        arrays = [
            Array(None, array.shape[:-1], array.dtype) if n in self.carriers else array
            for n, array in enumerate(inputs)
        ]
        for op, positions, _ in self.links:
            arguments = [arrays[n] for n in positions]
            shapes = [array.shape for array in arguments]
            if isinstance(op, FusedOp):
                op.check_shapes(shapes)
                arrays += op.gpu_launches().run(op, gpu, *arguments)
            else:
                arrays.append(arguments[0].reshape(*op.output_shape(shapes)))
        return [arrays[n] for n in self.results]


def _all_of(guards: Sequence[Callable[[np.ndarray], None]]) -> Callable[[np.ndarray], None]:
    def refuse_bad(array: np.ndarray) -> None:
        for guard in guards:
            guard(array)

    return refuse_bad

"""What an op declares so that a sampler can run it on a batch of rows."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from pytensor.tensor import TensorVariable

from bayesops.ops.framework.shapes import Axes


@runtime_checkable
class SeparableOp(Protocol):
    """An op with named axes, along some of which it treats each entry by itself."""

    def input_axes(self) -> dict[str, Axes]: ...

    def output_axes(self) -> list[Axes]: ...

    def independent_axes(self) -> Axes: ...


@runtime_checkable
class ShapeOp(Protocol):
    """An op that only reads, checks or changes shapes."""

    def given_shapes(
        self, inputs: Sequence[TensorVariable], shapes: Sequence[tuple[int, ...]]
    ) -> TensorVariable:
        """The output in plain PyTensor, for inputs of these shapes."""

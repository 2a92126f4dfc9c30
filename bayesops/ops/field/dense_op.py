"""Exact draws for the few kernel parameters at which a torus gives the wrong covariance."""

from collections.abc import Sequence

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import disconnected_type
from pytensor.graph import Apply, Variable
from pytensor.tensor import TensorVariable

from bayesops._cpu.jit import Kernel
from bayesops.ops.field import dense_cpu
from bayesops.ops.framework.base import FusedOp
from bayesops.ops.framework.shapes import Axes


class DenseIfInexact(FusedOp):
    """`field` if it `is_exact`, and else the same noise through the grid's Cholesky factor.

    It raises where that cannot be had. JAX can do neither, and gives NaN.
    """

    __props__ = ("device", "is_periodic")
    is_periodic: bool

    def input_axes(self) -> dict[str, Axes]:
        return {
            "is_exact": (),
            "covariance": ("h0", "h1", "h2"),
            "noise": ("m0", "m1", "m2"),
            "field": ("n0", "n1", "n2"),
        }

    def output_axes(self) -> list[Axes]:
        return [("n0", "n1", "n2")]

    def formula(self, *inputs: TensorVariable) -> list[TensorVariable]:
        is_exact, *_, field = inputs
        return [pt.switch(is_exact, field, np.asarray(np.nan, field.dtype))]

    def cpu_kernel(self) -> tuple[Kernel, tuple[object, ...]]:
        return dense_cpu.keep_or_redraw, (self.is_periodic,)

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[False], [False], [False], [True]]

    def pullback(
        self,
        inputs: Sequence[Variable],
        outputs: Sequence[Variable],
        cotangents: Sequence[Variable],
    ) -> list[Variable]:
        """NaN at the points that samplers reject."""
        return [*(disconnected_type() for _ in range(3)), *self.formula(inputs[0], cotangents[0])]

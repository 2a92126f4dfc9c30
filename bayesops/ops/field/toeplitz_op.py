"""Give noise a stationary covariance along one axis, through the exact Cholesky factor."""

import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from bayesops._cpu.jit import Kernel
from bayesops.ops.field import toeplitz_cpu
from bayesops.ops.framework.layout import lengths, ramp
from bayesops.ops.framework.pullback import DifferentiableOp, GradientOp
from bayesops.ops.framework.shapes import Axes


def toeplitz(covariance: TensorVariable) -> TensorVariable:
    cells = ramp(lengths(covariance)[0], "int64")
    return covariance[abs(cells[:, None] - cells)]


class ToeplitzProduct(DifferentiableOp):
    """noise @ cholesky(toeplitz(covariance)).T, or NaN if that has no factor."""

    differentiable_inputs = 2

    def input_axes(self) -> dict[str, Axes]:
        return {"covariance": ("cells",), "noise": ("lines", "cells")}

    def output_axes(self) -> list[Axes]:
        return [("lines", "cells")]

    def formula(self, *inputs: TensorVariable) -> list[TensorVariable]:
        covariance, noise = inputs
        return [noise @ pt.linalg.cholesky(toeplitz(covariance)).T]

    def cpu_kernel(self) -> tuple[Kernel, tuple[object, ...]]:
        return toeplitz_cpu.value, ()

    def gradient_type(self) -> type[GradientOp]:
        return ToeplitzProductGradient


class ToeplitzProductGradient(GradientOp):
    __props__ = ("device", "wanted")
    forward_type = ToeplitzProduct

    def cpu_kernel(self) -> tuple[Kernel, tuple[object, ...]]:
        return toeplitz_cpu.gradient, self.wanted

"""The log-density of evenly spaced values of a stationary Gaussian process."""

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from bayesops._cpu.jit import Kernel
from bayesops.ops.field import levinson_cpu
from bayesops.ops.field.toeplitz_op import toeplitz
from bayesops.ops.framework.layout import lengths
from bayesops.ops.framework.pullback import DifferentiableOp, GradientOp
from bayesops.ops.framework.shapes import Axes


class ToeplitzLogp(DifferentiableOp):
    """Each line's log-density, the inverse matrix times each line, and that inverse's first column.

    The log-density is NaN if toeplitz(covariance) is not positive definite.
    """

    differentiable_inputs = 2

    def input_axes(self) -> dict[str, Axes]:
        return {"covariance": ("cells",), "values": ("lines", "cells")}

    def output_axes(self) -> list[Axes]:
        return [("lines",), ("lines", "cells"), ("cells",)]

    def formula(self, *inputs: TensorVariable) -> list[TensorVariable]:
        covariance, values = inputs
        factor = pt.linalg.cholesky(toeplitz(covariance))
        solutions = pt.linalg.cho_solve((factor, True), values.T).T
        first = pt.zeros(lengths(covariance), covariance.dtype)[0].set(1)
        normaliser = pt.log(np.sqrt(2 * np.pi) * pt.diagonal(factor)).sum()
        logp = -0.5 * (values * solutions).sum(axis=1) - normaliser
        return [logp, solutions, pt.linalg.cho_solve((factor, True), first)]

    def cpu_kernel(self) -> tuple[Kernel, tuple[object, ...]]:
        return levinson_cpu.value, ()

    def gradient_type(self) -> type[GradientOp]:
        return ToeplitzLogpGradient


class ToeplitzLogpGradient(GradientOp):
    __props__ = ("device", "wanted")
    forward_type = ToeplitzLogp

    def cpu_kernel(self) -> tuple[Kernel, tuple[object, ...]]:
        return levinson_cpu.gradient, self.wanted

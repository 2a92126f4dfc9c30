"""How a sum of Gaussian covariances shares its variance among given frequencies."""

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from bayesops._cpu.jit import Kernel
from bayesops.ops.field import spectrum_cpu
from bayesops.ops.field.spectrum_cpu import FREQUENCY, LAGS, NARROW_ABOVE, SHARE
from bayesops.ops.framework.pullback import DifferentiableOp, GradientOp
from bayesops.ops.framework.shapes import Axes


def gaussian_spectra(
    weights: TensorVariable, precisions: TensorVariable, frequencies: np.ndarray, shares: np.ndarray
) -> TensorVariable:
    """For each row, the v >= 0 with sum_j v[j] cos(frequencies[j] t) = sum_q w exp(-p t^2 / 2).

    That holds at the whole lags t for which the ascending `frequencies` and their `shares` of
    (0, pi) are a good quadrature rule.
    """
    nodes = np.stack([frequencies, shares, np.cos(frequencies)])
    least = frequencies[0] ** 2 / 30  # so that an infinitely wide one still reaches the first node
    return GaussianSpectra(device="cpu")(weights, precisions + least, nodes)


class GaussianSpectra(DifferentiableOp):
    differentiable_inputs = 2

    def input_axes(self) -> dict[str, Axes]:
        terms = ("rows", "terms")
        return {"weights": terms, "precisions": terms, "nodes": (3, "nodes")}

    def output_axes(self) -> list[Axes]:
        return [("rows", "nodes")]

    def formula(self, *inputs: TensorVariable) -> list[TensorVariable]:
        weights, precisions, nodes = inputs
        frequencies, shares, lags = nodes[FREQUENCY], nodes[SHARE], np.arange(LAGS, dtype=float)
        is_narrow, precisions = precisions > NARROW_ABOVE, precisions[:, :, None]
        values = pt.where(is_narrow, weights, 0)[:, :, None] * pt.exp(-0.5 * precisions * lags**2)
        cosines = np.where(lags, 2.0, 1.0)[:, None] * pt.cos(lags[:, None] * frequencies)
        masses = shares * pt.exp(-0.5 * pt.square(frequencies) / precisions)
        factors = pt.where(is_narrow, 0, weights) / masses.sum(axis=2)
        spectra = shares * (values.sum(axis=1) @ cosines) + (factors[:, :, None] * masses).sum(1)
        return [pt.maximum(spectra, 0)]

    def cpu_kernel(self) -> tuple[Kernel, tuple[object, ...]]:
        return spectrum_cpu.value, ()

    def gradient_type(self) -> type[GradientOp]:
        return GaussianSpectraGradient


class GaussianSpectraGradient(GradientOp):
    __props__ = ("device", "wanted")
    forward_type = GaussianSpectra

    def cpu_kernel(self) -> tuple[Kernel, tuple[object, ...]]:
        return spectrum_cpu.gradient, self.wanted

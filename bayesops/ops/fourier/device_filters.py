"""The filters as single Ops, so that on a GPU their spectra never come back to the host.

They have no CPU kernel. The functions in `spectral` serve the CPU, and are their formulas.
"""

from collections.abc import Container

from pytensor.tensor import TensorVariable

from bayesops.ops.fourier import gpu, spectral
from bayesops.ops.framework.checks import numbered_axes
from bayesops.ops.framework.on_device import Launches
from bayesops.ops.framework.pullback import DifferentiableOp, GradientOp
from bayesops.ops.framework.shapes import Axes


def _other_axes(ndim: int, filtered: tuple[int, ...]) -> Axes:
    return tuple(name for axis, name in enumerate(numbered_axes(ndim)) if axis not in filtered)


class Convolve(DifferentiableOp):
    """Both inputs have the output's rank, and `broadcast` lists where each is stretched."""

    __props__ = ("device", "ndim", "axes", "broadcast")
    ndim: int
    axes: tuple[int, ...]
    broadcast: tuple[tuple[int, ...], tuple[int, ...]]
    differentiable_inputs = 2

    def _axes(self, stretched: Container[int]) -> Axes:
        return tuple(1 if i in stretched else a for i, a in enumerate(numbered_axes(self.ndim)))

    def input_axes(self) -> dict[str, Axes]:
        return dict(zip("xy", map(self._axes, self.broadcast), strict=True))

    def output_axes(self) -> list[Axes]:
        return [self._axes(set(self.broadcast[0]) & set(self.broadcast[1]))]

    def independent_axes(self) -> Axes:
        return _other_axes(self.ndim, self.axes)

    def formula(self, *inputs: TensorVariable) -> list[TensorVariable]:
        x, y = inputs
        return [spectral.convolve(x, y, self.axes)]

    def gpu_launches(self) -> Launches:
        return Launches(gpu.convolve)

    def gradient_type(self) -> type[GradientOp]:
        return ConvolveGradient


class ConvolveGradient(GradientOp):
    __props__ = (*Convolve.__props__, "wanted")
    axes: tuple[int, ...]
    forward_type = Convolve

    def gpu_launches(self) -> Launches:
        return Launches(gpu.convolve_gradient)


def convolve(
    x: TensorVariable, y: TensorVariable, axes: tuple[int, ...], device: str
) -> TensorVariable:
    ndim = max(x.ndim, y.ndim)
    x, y = (v.dimshuffle(*"x" * (ndim - v.ndim), *range(v.ndim)) for v in (x, y))
    broadcast = tuple(
        tuple(i for i in range(ndim) if v.broadcastable[i] and i not in axes) for v in (x, y)
    )
    return Convolve(device=device, ndim=ndim, axes=axes, broadcast=broadcast)(x, y)


class Smooth(DifferentiableOp):
    __props__ = ("device", "ndim", "axes")
    ndim: int
    axes: tuple[int, ...]
    differentiable_inputs = 3

    def input_axes(self) -> dict[str, Axes]:
        return {"x": numbered_axes(self.ndim), "sigma": (), "power": ()}

    def output_axes(self) -> list[Axes]:
        return [numbered_axes(self.ndim)]

    def independent_axes(self) -> Axes:
        return _other_axes(self.ndim, self.axes)

    def formula(self, *inputs: TensorVariable) -> list[TensorVariable]:
        x, sigma, power = inputs
        return [spectral.smooth(x, sigma, power, self.axes)]

    def gpu_launches(self) -> Launches:
        return Launches(gpu.smooth)

    def gradient_type(self) -> type[GradientOp]:
        return SmoothGradient


class SmoothGradient(GradientOp):
    __props__ = (*Smooth.__props__, "wanted")
    axes: tuple[int, ...]
    forward_type = Smooth

    def gpu_launches(self) -> Launches:
        return Launches(gpu.smooth_gradient)

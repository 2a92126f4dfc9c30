"""The eigenvalues of a covariance on a torus, and the field that has them."""

from collections.abc import Sequence

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Variable
from pytensor.tensor import TensorVariable

from bayesops._cpu.jit import Kernel
from bayesops.ops.field import cpu, gpu
from bayesops.ops.fourier.transforms import rfft
from bayesops.ops.framework.base import FusedOp
from bayesops.ops.framework.on_device import Launches
from bayesops.ops.framework.pullback import DifferentiableOp, GradientOp
from bayesops.ops.framework.shapes import Axes


def half_of(torus: Sequence[int]) -> tuple[int, ...]:
    return tuple(length // 2 + 1 for length in torus)


def _along(axis: int, part: slice) -> tuple[slice, ...]:
    return (slice(None),) * axis + (part,)


def _mirror_images(x: TensorVariable, axis: int, length: int) -> TensorVariable:
    """What follows a half along an axis of that length."""
    return x[_along(axis, slice((length - 1) // 2, 0, -1))]


def _complete(half: TensorVariable, axis: int, length: int) -> TensorVariable:
    return half if length < 3 else pt.concatenate([half, _mirror_images(half, axis, length)], axis)


def mirrored(half: TensorVariable, torus: Sequence[int]) -> TensorVariable:
    """The values on the whole torus."""
    for axis, length in enumerate(torus):
        half = _complete(half, axis, length)
    return half


class Eigenvalues(FusedOp):
    """lambda[k] = the sum over the torus of c[j] * prod cos(2 pi j k / m), from half to half."""

    __props__ = ("device", "torus")
    torus: tuple[int, ...]

    def input_axes(self) -> dict[str, Axes]:
        return {"covariance": half_of(self.torus)}

    def output_axes(self) -> list[Axes]:
        return [half_of(self.torus)]

    def formula(self, *inputs: TensorVariable) -> list[TensorVariable]:
        (values,) = inputs
        for axis, length in enumerate(self.torus):
            if length > 1:
                values, _ = rfft(_complete(values, axis, length), axis=axis, device="cpu")
        return [values]

    def cpu_kernel(self) -> tuple[Kernel, tuple[object, ...]]:
        return cpu.eigenvalues, (self.torus,)

    def gpu_launches(self) -> Launches:
        return Launches(gpu.eigenvalues)

    def pullback(
        self,
        inputs: Sequence[Variable],
        outputs: Sequence[Variable],
        cotangents: Sequence[Variable],
    ) -> list[Variable]:
        """The op is symmetric, but for the number of cells that each entry stands for."""
        cells = 1
        for axis, length in enumerate(self.torus):
            counts = np.bincount(np.minimum(np.arange(length), length - np.arange(length)))
            cells *= pt.shape_padright(counts.astype(inputs[0].dtype), 2 - axis)
        return [cells * self(cotangents[0].astype(inputs[0].dtype) / cells)]


class Synthesis(DifferentiableOp):
    """The Hartley transform of amplitudes * noise, cut to the grid at the torus's corner."""

    __props__ = ("device", "torus", "grid")
    torus: tuple[int, ...]
    grid: tuple[int, ...]
    differentiable_inputs = 2

    def input_axes(self) -> dict[str, Axes]:
        return {"amplitudes": half_of(self.torus), "noise": self.torus}

    def output_axes(self) -> list[Axes]:
        return [self.grid]

    def formula(self, *inputs: TensorVariable) -> list[TensorVariable]:
        amplitudes, noise = inputs
        field = mirrored(amplitudes, self.torus) * noise
        for axis, length in reversed(list(enumerate(self.torus))):
            if length > 1:
                re, im = rfft(field, axis=axis, device="cpu")
                field = re + im
                if self.grid[axis] > length // 2 + 1:
                    field = pt.concatenate([field, _mirror_images(re - im, axis, length)], axis)
                field = field[_along(axis, slice(self.grid[axis]))]
        return [field]

    def cpu_kernel(self) -> tuple[Kernel, tuple[object, ...]]:
        return cpu.synthesise, (self.grid,)

    def gpu_launches(self) -> Launches:
        return Launches(gpu.synthesise)

    def gradient_type(self) -> type[GradientOp]:
        return SynthesisGradient


class SynthesisGradient(GradientOp):
    __props__ = (*Synthesis.__props__, "wanted")
    forward_type = Synthesis

    def cpu_kernel(self) -> tuple[Kernel, tuple[object, ...]]:
        return cpu.synthesis_gradient, self.wanted

    def gpu_launches(self) -> Launches:
        return Launches(gpu.synthesis_gradient)

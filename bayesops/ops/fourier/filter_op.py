"""The Op that transforms a signal, multiplies by a gain and transforms back.

It serves the CPU and JAX. On a GPU, the Ops in `device_filters` compute the gain as well.
"""

from collections.abc import Sequence

import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from bayesops._cpu.jit import Kernel
from bayesops.ops.fourier import filter_cpu
from bayesops.ops.fourier.pairing import Pairing
from bayesops.ops.fourier.transforms import real_signal, rfft
from bayesops.ops.framework.checks import numbered_axes
from bayesops.ops.framework.layout import lengths
from bayesops.ops.framework.pullback import DifferentiableOp, GradientOp
from bayesops.ops.framework.shapes import Axes


def apply_gain(
    x: TensorVariable,
    gain_re: TensorVariable,
    gain_im: TensorVariable | None,
    axes: Sequence[int],
) -> TensorVariable:
    """``irfftn(rfftn(x) * gain)`` over `axes`. The gain has x's rank; other axes broadcast."""
    pairing = Pairing(x, gain_re, axes)
    op = Filter(device="cpu", rank=pairing.rank, is_real=gain_im is None)
    absent = pt.zeros((0,) * (pairing.rank + 2), x.dtype)
    imaginary = absent if gain_im is None else pairing.fold_y(gain_im)
    filtered, _ = op(pairing.fold_x(x), pairing.fold_y(gain_re), imaginary)
    return pairing.unfold(filtered)


class Filter(DifferentiableOp):
    """Filters over the last `rank` axes. Its second output keeps x's spectrum for the gradient."""

    __props__ = ("device", "rank", "is_real")
    rank: int
    is_real: bool
    differentiable_inputs = 3

    def _bins(self) -> Axes:
        return *numbered_axes(self.rank - 1), "bins"

    def input_axes(self) -> dict[str, Axes]:
        gain = ("S", "Q", *self._bins())
        return {
            "x": ("S", "P", *numbered_axes(self.rank)),
            "gain_re": gain,
            "gain_im": (0,) * len(gain) if self.is_real else gain,
        }

    def output_axes(self) -> list[Axes]:
        return [("S", "P", "Q", *numbered_axes(self.rank)), ("S", "P", *self._bins(), 2)]

    def independent_axes(self) -> Axes:
        return "S", "P", "Q"

    def has_partial(self, position: int) -> bool:
        return position < (2 if self.is_real else 3)

    def formula(self, *inputs: TensorVariable) -> list[TensorVariable]:
        x, gain_re, gain_im = inputs
        axes = [a for a in range(-self.rank, -1) if x.type.shape[a] != 1] + [-1]
        spectrum = rfft(x, axes, "forward", device="cpu")
        re, im = (part[:, :, None] for part in spectrum)
        product_re, product_im = re * gain_re[:, None], im * gain_re[:, None]
        if not self.is_real:
            product_re -= im * gain_im[:, None]
            product_im += re * gain_im[:, None]
        positions = [axis + re.ndim for axis in axes]
        filtered = real_signal(product_re, product_im, lengths(x)[-1], positions, "forward", "cpu")
        return [filtered, pt.stack(spectrum, axis=-1)]

    def cpu_kernel(self) -> tuple[Kernel, tuple[object, ...]]:
        return filter_cpu.value, ()

    def gradient_type(self) -> type[GradientOp]:
        return FilterGradient


class FilterGradient(GradientOp):
    __props__ = (*Filter.__props__, "wanted")
    rank: int
    forward_type = Filter

    def cpu_kernel(self) -> tuple[Kernel, tuple[object, ...]]:
        return filter_cpu.gradient, ((0,) * (self.rank + 2), *self.wanted)

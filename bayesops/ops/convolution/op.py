"""`convolve` and its Ops."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import pytensor.tensor as pt
from pytensor.graph import Apply
from pytensor.tensor import TensorLike, TensorVariable

from bayesops._cpu.jit import Kernel
from bayesops.ops.convolution import cpu, gpu
from bayesops.ops.convolution.cpu import MODES
from bayesops.ops.fourier import spectral
from bayesops.ops.fourier.arguments import AxesLike, Length
from bayesops.ops.fourier.pairing import Pairing, broadcast_pair
from bayesops.ops.fourier.transforms import resized
from bayesops.ops.framework.base import as_floats
from bayesops.ops.framework.device import resolve_device
from bayesops.ops.framework.layout import lengths, ramp
from bayesops.ops.framework.on_device import Launches
from bayesops.ops.framework.pullback import DifferentiableOp, GradientOp
from bayesops.ops.framework.shapes import Axes, Shape

if TYPE_CHECKING:
    import jax

_X_AXES = ("x depth", "x height", "x width")
_Y_AXES = ("y depth", "y height", "y width")
_OUT_AXES = ("depth", "height", "width")
# A case for the check on a GPU, in which x covers y.
_EXAMPLE_LENGTHS = dict(zip(_X_AXES + _Y_AXES, (3, 4, 5, 2, 2, 3), strict=True))


def convolve(
    x: TensorLike,
    y: TensorLike,
    axes: AxesLike = (-1,),
    mode: str = "full",
    *,
    device: str | None = None,
) -> TensorVariable:
    """Convolve two real tensors, as `scipy.signal.convolve`: ``out[t] = sum_j y[j] * x[t - j]``.

    Nothing wraps around: `x` is zero beyond its ends. The result is that of the direct sum, also
    where a long filter is applied by FFT: zeros stay zero, and a NaN spoils only the sums it is in.

    Parameters
    ----------
    x, y : tensors
        The signal and the filter. They have any lengths along `axes`, and broadcast along the
        others.
    axes : int or sequence of int
        One to three axes to convolve over, counted in the result.
    mode : "full", "same", "valid" or "causal"
        Which part to return, for lengths n and k: all ``n + k - 1`` values; the middle n; the
        ``abs(n - k) + 1`` in which one input covers the other; or the first n, as
        ``scipy.signal.lfilter(y, 1, x)``.
    device : "cpu", "cuda[:n]" or "opencl[:n]", optional

    Examples
    --------
    Spending in week 1 has an effect that halves each week, and none before it:

    >>> import bayesops as bo
    >>> bo.ops.convolve([0.0, 8.0, 0.0, 0.0, 0.0], [1.0, 0.5, 0.25], mode="causal").eval()
    array([0., 8., 4., 2., 0.])
    """
    if isinstance(axes, str):
        raise ValueError(f"The third argument is axes. Pass mode={axes!r} by name.")
    if mode not in MODES:
        raise ValueError(f"mode must be one of {', '.join(MODES)}, not {mode!r}.")
    x, y = as_floats(x, y)
    x, y, positions = broadcast_pair(x, y, axes, same_lengths=False)
    if len(positions) > len(_OUT_AXES):
        raise ValueError(f"convolve takes one to three axes, but axes has {len(positions)}.")
    if mode == "valid":
        _check_cover(x.type.shape, y.type.shape, positions)
    pairing = Pairing(x, y, sorted(positions))
    op = Convolution(device=resolve_device(device), mode=mode)
    return pairing.unfold(op(pairing.fold_x(x), pairing.fold_y(y)))


def _check_cover(x_shape: Shape, y_shape: Shape, axes: Sequence[int]) -> None:
    pairs = [(x_shape[axis], y_shape[axis]) for axis in axes]
    gaps = [n - k for n, k in pairs if n is not None and k is not None]
    if gaps and min(gaps) < 0 < max(gaps):
        raise ValueError(
            f'x has shape {tuple(x_shape)} and y has shape {tuple(y_shape)}, but for mode="valid" '
            "one of them must be the longer along all of axes."
        )


class Convolution(DifferentiableOp):
    """Convolves over the last three axes. `Pairing` describes the others."""

    __props__ = ("device", "mode")
    mode: str
    differentiable_inputs = 2

    def input_axes(self) -> dict[str, Axes]:
        return {"x": ("S", "P", *_X_AXES), "y": ("S", "Q", *_Y_AXES)}

    def output_axes(self) -> list[Axes]:
        return [("S", "P", "Q", *(_X_AXES if self.mode in ("same", "causal") else _OUT_AXES))]

    def independent_axes(self) -> Axes:
        return "S", "P", "Q"

    def derived_lengths(self, lengths: dict[str, Length | None]) -> dict[str, Length | None]:
        def along(n: Length | None, k: Length | None) -> Length | None:
            return None if n is None or k is None else cpu.output_length(MODES[self.mode], n, k)

        names = zip(_OUT_AXES, _X_AXES, _Y_AXES, strict=True)
        return {str(out): along(lengths[n], lengths[k]) for out, n, k in names}

    def check_shapes(self, shapes: Sequence[Shape]) -> None:
        super().check_shapes(shapes)
        if self.mode == "valid":
            x_shape, y_shape = shapes
            _check_cover(x_shape, y_shape, (2, 3, 4))

    def formula(self, *inputs: TensorVariable) -> list[TensorVariable]:
        """A circular convolution, padded so that nothing wraps around."""
        x, y = inputs[0][:, :, None], inputs[1][:, None]
        axes = (*(a for a in (3, 4) if not x.broadcastable[a] or not y.broadcastable[a]), 5)
        pairs = [(lengths(x)[axis], lengths(y)[axis]) for axis in axes]
        padded = [n + k for n, k in pairs]
        out = spectral.convolve(resized(x, axes, padded), resized(y, axes, padded), axes)
        mode = MODES[self.mode]
        for axis, (n, k) in zip(axes, pairs, strict=True):
            start = pt.minimum(n, k) - 1 if mode == cpu.VALID else cpu.output_start(mode, n, k)
            out = pt.take(out, start + ramp(cpu.output_length(mode, n, k), "int64"), axis=axis)
        return [out]

    def cpu_kernel(self) -> tuple[Kernel, tuple[object, ...]]:
        return cpu.value, (MODES[self.mode],)

    def gpu_launches(self) -> Launches:
        return Launches(gpu.value, example_lengths=_EXAMPLE_LENGTHS)

    def jax_function(self, node: Apply) -> Callable[..., Sequence["jax.Array"]]:
        from bayesops.ops.convolution import in_jax

        def convolved(x: "jax.Array", y: "jax.Array") -> list["jax.Array"]:
            self.check_shapes([x.shape, y.shape])
            (shape,) = self.output_shapes([x.shape, y.shape])
            return [in_jax.convolve(x, y, MODES[self.mode], shape)]

        return convolved

    def gradient_type(self) -> type[GradientOp]:
        return ConvolutionGradient


class ConvolutionGradient(GradientOp):
    __props__ = (*Convolution.__props__, "wanted")
    mode: str
    forward_type = Convolution

    def cpu_kernel(self) -> tuple[Kernel, tuple[object, ...]]:
        return cpu.gradient, (MODES[self.mode], *self.wanted)

    def gpu_launches(self) -> Launches:
        return Launches(gpu.gradient, example_lengths=_EXAMPLE_LENGTHS)

    def jax_function(self, node: Apply) -> Callable[..., Sequence["jax.Array"]]:
        import jax

        def pull_back(x: jax.Array, y: jax.Array, cotangent: jax.Array) -> list[jax.Array]:
            partials = jax.vjp(self.forward.jax_function(node), x, y)[1]([cotangent])
            pairs = zip(partials, self.wanted, strict=True)
            return [partial if wanted else jax.numpy.zeros((0,) * 5) for partial, wanted in pairs]

        return pull_back

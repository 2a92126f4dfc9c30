"""`local_response_norm` and its Ops."""

import pytensor.tensor as pt
from pytensor.tensor import TensorLike, TensorVariable

from bayesops._cpu.jit import Kernel
from bayesops._wording import whole_number
from bayesops.ops.framework.base import as_floats
from bayesops.ops.framework.device import resolve_device
from bayesops.ops.framework.layout import channel_runs, fold, unfold
from bayesops.ops.framework.on_device import Launches
from bayesops.ops.framework.pullback import DifferentiableOp, GradientOp
from bayesops.ops.framework.shapes import Axes
from bayesops.ops.lrn import cpu, gpu


def local_response_norm(
    x: TensorLike,
    size: int,
    alpha: TensorLike = 1e-4,
    beta: TensorLike = 0.75,
    k: TensorLike = 1.0,
    *,
    device: str | None = None,
) -> TensorVariable:
    """Divide each channel by a power of the energy in the channels around it.

    ``out = x * (k + alpha / size * S) ** -beta``, where ``S`` sums ``x**2`` over the channels
    from ``c - size // 2`` to ``c + (size - 1) // 2`` that exist.

    Parameters
    ----------
    x : (N, C, ...)
    size : int
        The window's length. It may be even, and may exceed C.
    alpha, beta, k : scalar
        The base of the power must be positive; a negative one gives NaN.
    device : "cpu", "cuda[:n]" or "opencl[:n]", optional

    Returns
    -------
    A tensor with the shape of `x`.

    References
    ----------
    Krizhevsky, Sutskever and Hinton (2012) introduced it for image classification.

    Examples
    --------
    With these settings, each row is scaled to length 1:

    >>> import bayesops as bo
    >>> bo.ops.local_response_norm([[3.0, 4.0]], size=3, alpha=3.0, beta=0.5, k=0.0).eval()
    array([[0.6, 0.8]])
    """
    x, alpha, beta, k = as_floats(x, alpha, beta, k)
    op = Lrn(device=resolve_device(device), size=whole_number("size", size))
    runs = channel_runs(x)
    return unfold(op(fold(x, *runs), alpha, beta, k), x, *runs)


class Lrn(DifferentiableOp):
    __props__ = ("device", "size")
    size: int
    differentiable_inputs = 4

    def input_axes(self) -> dict[str, Axes]:
        return {"x": ("N", "C", "P"), "alpha": (), "beta": (), "k": ()}

    def output_axes(self) -> list[Axes]:
        return [("N", "C", "P")]

    def independent_axes(self) -> Axes:
        return "N", "P"

    def formula(self, *inputs: TensorVariable) -> list[TensorVariable]:
        x, alpha, beta, k = inputs
        squares = energy = pt.square(x)
        channels = self.size if x.type.shape[1] is None else x.type.shape[1]
        for shift in range(1, min(self.size // 2 + 1, channels)):
            energy = energy[:, shift:].inc(squares[:, :-shift])
            if shift <= (self.size - 1) // 2:
                energy = energy[:, :-shift].inc(squares[:, shift:])
        return [x * pt.exp(-beta * pt.log(k + alpha / self.size * energy))]

    def cpu_kernel(self) -> tuple[Kernel, tuple[object, ...]]:
        return cpu.value, (self.size,)

    def gpu_launches(self) -> Launches:
        return Launches(gpu.value)

    def gradient_type(self) -> type[GradientOp]:
        return LrnGradient


class LrnGradient(GradientOp):
    __props__ = ("device", "size", "wanted")
    size: int
    forward_type = Lrn

    def cpu_kernel(self) -> tuple[Kernel, tuple[object, ...]]:
        return cpu.gradient, (self.size, self.wanted[0])

    def gpu_launches(self) -> Launches:
        return Launches(gpu.gradient)

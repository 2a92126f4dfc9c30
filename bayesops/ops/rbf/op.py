"""`gaussian_rbf` and its Ops."""

import pytensor.tensor as pt
from pytensor.tensor import TensorLike, TensorVariable

from bayesops._cpu.jit import Kernel
from bayesops.ops.framework.base import as_floats
from bayesops.ops.framework.checks import checked, numbered_axes
from bayesops.ops.framework.device import resolve_device
from bayesops.ops.framework.layout import channel_runs, fold, unfold
from bayesops.ops.framework.on_device import Launches
from bayesops.ops.framework.pullback import DifferentiableOp, GradientOp
from bayesops.ops.framework.shapes import Axes
from bayesops.ops.rbf import cpu, gpu


def gaussian_rbf(
    x: TensorLike,
    weights: TensorLike,
    mu: TensorLike,
    sigma: TensorLike,
    *,
    device: str | None = None,
) -> TensorVariable:
    """Pass every entry of `x` through a weighted sum of Gaussian bumps.

    ``out = sum_j weights[j] * exp(-(x - mu[j])**2 / (2 * sigma[j]**2))``

    Parameters
    ----------
    x : tensor
        Of any shape, or (N, C, ...) if each of C channels has its own weights.
    weights : (nodes,) or (C, nodes)
    mu : (nodes,)
        The centres, evenly spaced or not, in any order.
    sigma : scalar or (nodes,)
        The width of every bump, or of each.
    device : "cpu", "cuda[:n]" or "opencl[:n]", optional

    Returns
    -------
    A tensor with the shape of `x`.

    References
    ----------
    Chen and Pock (2017). Trainable nonlinear reaction diffusion.

    Examples
    --------
    >>> import bayesops as bo
    >>> curve = bo.ops.gaussian_rbf([0.0, 1.0, 5.0], [1.0, 2.0], mu=[0.0, 5.0], sigma=[1.0, 0.1])
    >>> curve.eval().round(3)
    array([1.   , 0.607, 2.   ])
    """
    x, weights, mu, sigma = as_floats(x, weights, mu, sigma)
    if sigma.ndim > 1:
        raise ValueError(f"sigma has shape {sigma.type.shape}, but must be a scalar or (nodes,).")
    if weights.ndim == 1:
        runs = (min(x.ndim, 1), 0, max(x.ndim - 1, 0))
        weights = checked(weights=(weights, ("nodes",)), mu=(mu, ("nodes",)))[None]
    elif x.ndim < 2:
        raise ValueError(
            f"x has shape {x.type.shape} and weights has shape {weights.type.shape}. "
            "Pass weights as (nodes,), or x as (N, C, ...)."
        )
    else:
        runs, x_axes = channel_runs(x), ("N", "C", *numbered_axes(x.ndim)[2:])
        x = checked(x=(x, x_axes), weights=(weights, ("C", "nodes")))
    op = Rbf(device=resolve_device(device), shares_width=sigma.type.shape in ((), (1,)))
    return unfold(op(fold(x, *runs), weights, mu, pt.atleast_1d(sigma)), x, *runs)


class Rbf(DifferentiableOp):
    __props__ = ("device", "shares_width")
    shares_width: bool
    differentiable_inputs = 4

    def input_axes(self) -> dict[str, Axes]:
        return {
            "x": ("N", "C", "P"),
            "weights": ("C", "nodes"),
            "mu": ("nodes",),
            "sigma": (1 if self.shares_width else "nodes",),
        }

    def output_axes(self) -> list[Axes]:
        return [("N", "C", "P")]

    def independent_axes(self) -> Axes:
        return "N", "C", "P"

    def formula(self, *inputs: TensorVariable) -> list[TensorVariable]:
        x, weights, mu, sigma = inputs
        bumps = pt.exp(-0.5 * pt.square((x[..., None] - mu) / sigma))
        return [(bumps * weights[:, None, :]).sum(axis=-1)]

    def cpu_kernel(self) -> tuple[Kernel, tuple[object, ...]]:
        return cpu.value, ()

    def gpu_launches(self) -> Launches:
        return Launches(gpu.value)

    def gradient_type(self) -> type[GradientOp]:
        return RbfGradient


class RbfGradient(GradientOp):
    __props__ = (*Rbf.__props__, "wanted")
    forward_type = Rbf

    def cpu_kernel(self) -> tuple[Kernel, tuple[object, ...]]:
        return cpu.gradient, self.wanted

    def gpu_launches(self) -> Launches:
        return Launches(gpu.gradient)

"""`gaussian_mixture_logp` and its Ops."""

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorLike, TensorVariable

from bayesops._cpu.jit import Kernel
from bayesops.ops.framework.base import as_floats
from bayesops.ops.framework.device import resolve_device
from bayesops.ops.framework.on_device import Launches
from bayesops.ops.framework.pullback import DifferentiableOp, GradientOp
from bayesops.ops.framework.shapes import Axes
from bayesops.ops.gmm import cpu, gpu

PARAMETER_AXES: dict[str, Axes] = {
    "weights": ("components",),
    "means": ("components", "dimensions"),
    "chol": ("components", "dimensions", "dimensions"),
}


def gaussian_mixture_logp(
    x: TensorLike,
    weights: TensorLike,
    means: TensorLike,
    chol: TensorLike,
    *,
    device: str | None = None,
) -> TensorVariable:
    """The log-density of each row of `x` under a mixture of multivariate normals.

    ``log(sum_m weights[m] * N(x | means[m], chol[m] @ chol[m].T))``

    Parameters
    ----------
    x : (N, D)
    weights : (M,)
        Used as given, without normalising. Zeros are allowed, and a negative one gives -inf.
    means : (M, D)
    chol : (M, D, D)
        Cholesky factors of the covariances. Only the lower triangle is read, and a zero on
        the diagonal gives -inf.
    device : "cpu", "cuda[:n]" or "opencl[:n]", optional

    Returns
    -------
    (N,)

    Examples
    --------
    Two unit normals on a line, centred at -1 and 1:

    >>> import numpy as np
    >>> import bayesops as bo
    >>> x, means, chol = np.array([[0.0], [1.0]]), np.array([[-1.0], [1.0]]), np.ones((2, 1, 1))
    >>> bo.ops.gaussian_mixture_logp(x, np.array([0.5, 0.5]), means, chol).eval().round(3)
    array([-1.419, -1.485])
    """
    return Gmm(device=resolve_device(device))(*as_floats(x, weights, means, chol))[0]


class Gmm(DifferentiableOp):
    """Outputs the mixture's log-density, and each component's without its weight."""

    __props__ = ("device",)
    differentiable_inputs = 4

    def input_axes(self) -> dict[str, Axes]:
        return {"x": ("points", "dimensions"), **PARAMETER_AXES}

    def output_axes(self) -> list[Axes]:
        return [("points",), ("components", "points")]

    def independent_axes(self) -> Axes:
        return ("points",)

    def formula(self, *inputs: TensorVariable) -> list[TensorVariable]:
        x, weights, means, chol = inputs
        impossible = np.asarray(-np.inf, x.dtype)
        z = pt.linalg.solve_triangular(chol, x.T - means[..., None], lower=True, b_ndim=2)
        diagonal = pt.diagonal(chol, axis1=1, axis2=2)
        constants = (pt.log(pt.abs(diagonal)) + np.asarray(cpu.LOG_SQRT_TAU, x.dtype)).sum(axis=1)
        components = -0.5 * pt.square(z).sum(axis=1) - constants[:, None]

        # Weights stay outside the exponent, so that one of zero has a finite gradient.
        candidates = pt.switch(weights[:, None] > 0, components, impossible)
        lowest = pt.full((1, x.shape[0]), -np.sqrt(np.finfo(x.dtype).max), x.dtype)
        peak = pt.concatenate([candidates, lowest]).max(axis=0)
        largest = np.floor(np.log(np.finfo(x.dtype).max))
        ratios = pt.exp(pt.minimum(components - peak, largest))
        logp = peak + pt.log((weights[:, None] * ratios).sum(axis=0))
        invalid = pt.any(weights < 0) | pt.any(pt.eq(diagonal, 0))
        # Differentiation takes outputs to be ends of the graph, hence the copy.
        return [pt.switch(invalid, impossible, logp), components.copy()]

    def cpu_kernel(self) -> tuple[Kernel, tuple[object, ...]]:
        return cpu.value, ()

    def gpu_launches(self) -> Launches:
        return Launches(gpu.run, adapt_example=gpu.adapt_example)

    def gradient_type(self) -> type[GradientOp]:
        return GmmGradient


class GmmGradient(GradientOp):
    __props__ = ("device", "wanted")
    forward_type = Gmm

    def cpu_kernel(self) -> tuple[Kernel, tuple[object, ...]]:
        return cpu.gradient, self.wanted

    def gpu_launches(self) -> Launches:
        return Launches(gpu.gradient, adapt_example=gpu.adapt_example)

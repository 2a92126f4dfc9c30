"""Exact draws for the few kernel parameters at which a torus gives the wrong covariance."""

from collections.abc import Sequence

import numba
import numpy as np
import pytensor.tensor as pt
from numpy import ndarray
from pytensor.gradient import disconnected_type
from pytensor.graph import Apply, Variable
from pytensor.tensor import TensorVariable
from scipy import linalg

from bayesops._cpu.jit import Kernel, kernel
from bayesops.ops.framework.base import FusedOp
from bayesops.ops.framework.shapes import Axes

MOST_CELLS = 6000  # the dense matrix then takes 0.3 GB
JITTER = 1e-10  # of the variance


def _draw_densely(covariance: ndarray, noise: ndarray, is_periodic: bool, out: ndarray) -> None:
    if is_periodic:
        raise ValueError(
            "With these parameters the kernel is not a covariance on the periodic grid: it has "
            "negative eigenvalues. Give the length scale a prior on shorter values."
        )
    if out.size > MOST_CELLS:
        raise ValueError(
            "With these parameters the kernel's embedding has negative eigenvalues. Pass GridGP a "
            "larger embedding_shape, or give the length scale a prior with a shorter tail."
        )
    l0, l1, l2 = (abs(np.arange(n)[:, None] - np.arange(n)) for n in out.shape)
    matrix = covariance[
        l0[:, None, None, :, None, None], l1[:, None, None, :, None], l2[:, None, None, :]
    ].reshape(out.size, out.size)
    matrix[np.diag_indices(out.size)] *= 1 + JITTER
    try:
        factor = linalg.cholesky(matrix.T, lower=True, overwrite_a=True)
    except ValueError as error:
        raise ValueError(
            "With these parameters the kernel is not a covariance: its matrix on the grid is not "
            "finite and positive definite. Check the priors of the kernel's parameters."
        ) from error
    out.flat = factor @ noise.ravel()[: out.size]


@kernel(nogil=False)
def _keep_or_redraw(
    is_exact: ndarray, covariance: ndarray, noise: ndarray, field: ndarray, is_periodic: bool
) -> tuple[ndarray]:
    out = field.copy()
    if not is_exact[()]:
        with numba.objmode():
            _draw_densely(covariance, noise, is_periodic, out)
    return (out,)


class DenseIfInexact(FusedOp):
    """`field` if it `is_exact`, and else the same noise through the grid's Cholesky factor.

    It raises where that cannot be had. JAX can do neither, and gives NaN.
    """

    __props__ = ("device", "is_periodic")
    is_periodic: bool

    def input_axes(self) -> dict[str, Axes]:
        return {
            "is_exact": (),
            "covariance": ("h0", "h1", "h2"),
            "noise": ("m0", "m1", "m2"),
            "field": ("n0", "n1", "n2"),
        }

    def output_axes(self) -> list[Axes]:
        return [("n0", "n1", "n2")]

    def formula(self, *inputs: TensorVariable) -> list[TensorVariable]:
        is_exact, *_, field = inputs
        return [pt.switch(is_exact, field, np.asarray(np.nan, field.dtype))]

    def cpu_kernel(self) -> tuple[Kernel, tuple[object, ...]]:
        return _keep_or_redraw, (self.is_periodic,)

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[False], [False], [False], [True]]

    def pullback(
        self,
        inputs: Sequence[Variable],
        outputs: Sequence[Variable],
        cotangents: Sequence[Variable],
    ) -> list[Variable]:
        """NaN at the points that samplers reject."""
        return [*(disconnected_type() for _ in range(3)), *self.formula(inputs[0], cotangents[0])]

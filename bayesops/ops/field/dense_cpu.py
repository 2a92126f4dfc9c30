"""The kernel that keeps an exact field, and draws any other through a dense Cholesky factor."""

import numba
import numpy as np
from numpy import ndarray
from scipy import linalg

from bayesops._cpu.jit import kernel

MOST_CELLS = 6000  # the dense matrix then takes 0.3 GB
JITTER = 1e-10  # of the variance; a smooth kernel's matrix is singular to rounding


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
def keep_or_redraw(
    is_exact: ndarray, covariance: ndarray, noise: ndarray, field: ndarray, is_periodic: bool
) -> tuple[ndarray]:
    out = field.copy()
    if not is_exact[()]:
        with numba.objmode():
            _draw_densely(covariance, noise, is_periodic, out)
    return (out,)

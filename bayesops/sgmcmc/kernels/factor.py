"""Apply the square root of a preconditioner.

It is W = diag(scale) R diag(adaptive) S, with R = I + basis' diag(gains) basis and
S = (I - sigma L)^-1/2. The drift is W W' times the gradient and the noise is W times white
noise, so the two agree whichever factors are in use.
"""

from typing import NamedTuple

import numpy as np
from rocket_fft import r2r_separable_hartley

from bayesops._cpu.jit import kernel, subroutine


class Factor(NamedTuple):
    scale: np.ndarray
    basis: np.ndarray  # orthonormal rows
    gains: np.ndarray
    adaptive: np.ndarray  # pSGLD's own diagonal
    axes: np.ndarray  # per smoothed axis: its variable's offset, then (outer, length, inner)
    spectrum: np.ndarray  # the eigenvalues of S; 1 where a variable is not smoothed


@subroutine(fastmath={"reassoc", "contract"})
def stretch(factor: Factor, vector: np.ndarray) -> None:
    """Multiply by R in place. Orthogonal directions can be stretched one after another."""
    basis = factor.basis
    for direction in range(basis.shape[0]):
        along = 0.0
        for k in range(vector.size):
            along += basis[direction, k] * vector[k]
        along *= factor.gains[direction]
        for k in range(vector.size):
            vector[k] += along * basis[direction, k]


@subroutine
def multiply(vector: np.ndarray, diagonal: np.ndarray) -> None:
    for k in range(vector.size):
        vector[k] *= diagonal[k]


@subroutine
def smooth(factor: Factor, vector: np.ndarray) -> None:
    """Multiply by S in place.

    The Hartley transform is the real, self-inverse form of the FFT. It diagonalises L, whose
    spectrum is even along each axis.
    """
    if not factor.axes.size:
        return
    middle = np.empty(1, np.int64)
    middle[0] = 1
    for transform in range(2):
        for axis in range(factor.axes.shape[0]):
            offset, outer = factor.axes[axis, 0], factor.axes[axis, 1]
            length, inner = factor.axes[axis, 2], factor.axes[axis, 3]
            block = vector[offset : offset + outer * length * inner].reshape(outer, length, inner)
            r2r_separable_hartley(block, block, middle, 1 / np.sqrt(length), 1)
        if transform == 0:
            multiply(vector, factor.spectrum)


@kernel
def apply(factor: Factor, vector: np.ndarray, transposed: bool) -> None:
    """Multiply by W, or by W', in place."""
    if transposed:
        multiply(vector, factor.scale)
        stretch(factor, vector)
        multiply(vector, factor.adaptive)
        smooth(factor, vector)
    else:
        smooth(factor, vector)
        multiply(vector, factor.adaptive)
        stretch(factor, vector)
        multiply(vector, factor.scale)

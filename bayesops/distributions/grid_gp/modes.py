"""Give each of a field's coarsest modes a free variable of its own.

The waves that crowd towards zero look alike on the grid. Data fix a few sums of their coefficients,
such as the field's level, and leave each coefficient almost free. A diagonal mass matrix cannot see
such a sum, so NUTS needs short steps, and sticks where the amplitude is large. A fixed rotation
makes those sums coordinates. Standard normals stay standard, so the field's law is the same.
"""

import math
from functools import lru_cache

import numpy as np
from pytensor.tensor import TensorVariable

from bayesops.distributions.grid_gp.frequencies import nodes_for
from bayesops.ops.field.rotation_op import LowRankRotation

_MODES = 4  # even ones, and as many odd; the waves of finer modes hardly crowd
_REACH = 36  # the frequencies of which those modes are made
# The modes are those of Matern 3/2 fields with these length scales, as shares of the axis.
_SCALES = 0.5 ** np.arange(5)


def from_modes(noise: TensorVariable, axis: int, cells: int) -> TensorVariable:
    """The coefficients of the cosines and then the sines, along that axis of `noise`."""
    shape, (left, right) = noise.type.shape, _rotation(cells)
    lines = noise.reshape((math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])))
    op = LowRankRotation(device="cpu", count=shape[axis] // 2, reach=left.shape[-1])
    return op(lines, left, right).reshape(shape)


@lru_cache(maxsize=8)
def _rotation(cells: int) -> tuple[np.ndarray, np.ndarray]:
    """It takes the first unit vectors, whose own waves carry next to nothing, to the modes."""
    frequencies, shares = (values[:_REACH] for values in nodes_for(cells))
    spectra = shares / (3 + (frequencies * cells * _SCALES[:, None]) ** 2) ** 2
    amplitudes = np.sqrt(spectra / spectra.sum(axis=1, keepdims=True))
    phases = np.outer(np.arange(cells) - (cells - 1) / 2, frequencies)
    units, left, right = np.eye(min(_MODES, cells // 2), len(frequencies)), [], []
    for waves in (np.cos(phases), np.sin(phases)):
        modes = np.linalg.svd(np.vstack(amplitudes[:, None] * waves), full_matrices=False).Vh
        modes = modes[: len(units)]
        # LAPACK's signs vary, and saved draws must mean the same field on every machine.
        modes *= np.sign(np.take_along_axis(modes, abs(modes).argmax(axis=1)[:, None], axis=1))
        left.append(modes - units)
        right.append(np.linalg.solve(np.eye(len(units)) - modes @ units.T, units - modes))
    return np.array(left), np.array(right)

"""The filters as products of spectra on the CPU, for checked arguments of one rank."""

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from bayesops.ops.fourier.filter_op import apply_gain
from bayesops.ops.fourier.transforms import rfft
from bayesops.ops.framework.layout import lengths, ramp


def convolve(x: TensorVariable, y: TensorVariable, axes: tuple[int, ...]) -> TensorVariable:
    return apply_gain(x, *rfft(y, axes, device="cpu"), axes)


def smooth(
    x: TensorVariable, sigma: TensorVariable, power: TensorVariable, axes: tuple[int, ...]
) -> TensorVariable:
    eigenvalues = 0  # of -L
    for axis in axes:
        n = lengths(x)[axis]
        frequencies = ramp(n // 2 + 1 if axis == axes[-1] else n, "float64") / pt.maximum(n, 1)
        # 2 - 2 cos would cancel at low frequencies.
        along_axis = 4 * pt.square(pt.sin(np.pi * frequencies))
        eigenvalues += pt.expand_dims(along_axis, [a for a in range(x.ndim) if a != axis])
    return apply_gain(x, (1 + sigma * pt.cast(eigenvalues, x.dtype)) ** power, None, axes)

"""The kernel of a rotation that moves only the first coefficients of each half of an axis."""

import numpy as np
from numpy import ndarray

from bayesops._cpu.blas import multiply
from bayesops._cpu.jit import kernel


@kernel
def rotate(x: ndarray, left: ndarray, right: ndarray) -> tuple[ndarray]:
    (before, length, after), (_, rank, reach) = x.shape, left.shape
    out = x.copy()
    for half in range(2):
        start = half * (length // 2)
        if after == 1:
            rows, shares = out.reshape((before, length)), np.empty((before, rank))
            multiply(shares, rows[:, start : start + reach], right[half], False, True, False)
            multiply(rows[:, start : start + reach], shares, left[half], False, False, True)
            continue
        shares = np.empty((rank, after))
        for i in range(before):
            multiply(shares, right[half], out[i, start : start + reach], False, False, False)
            multiply(out[i, start : start + reach], left[half], shares, True, False, True)
    return (out,)

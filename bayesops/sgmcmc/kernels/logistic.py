"""The logistic function and its integral, with no branches and no calls."""

import numba

from bayesops._cpu.lanes import Lanes
from bayesops._cpu.simd import lanewise
from bayesops._cpu.special import exp, fast_log1p

# The caller's fast-math flags would reorder the exact steps of exp and log.
_inlined = numba.njit(
    fastmath=False, forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True
)


@lanewise
def _sigmoid(x: Lanes) -> Lanes:
    tail = exp(-abs(x))
    return x.equals(x).select((x < 0.0).select(tail, 1.0) / (tail + 1.0), x)


@lanewise
def _softplus(x: Lanes) -> Lanes:
    return x.equals(x).select(x.at_least(0.0) + fast_log1p(exp(-abs(x))), x)


@_inlined
def sigmoid(x: float) -> float:
    return _sigmoid(x)


@_inlined
def softplus(x: float) -> float:
    return _softplus(x)

"""Linear convolution in JAX. As on the CPU, results that are in doubt are summed again."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy import signal

from bayesops.ops.convolution import cpu

_SUMS_AT_ONCE = 64  # enough to hide the cost of a step of the loop


def convolve(x: jax.Array, y: jax.Array, mode: int, shape: Sequence[int]) -> jax.Array:
    """x is (S, P, ...) and y is (S, Q, ...). The result has that `shape`: (S, P, Q, ...)."""
    if not x.size * y.size:
        return jnp.zeros(shape, x.dtype)
    n, k = x.shape[2:], y.shape[2:]
    is_direct = cpu.is_direct(math.prod(n), math.prod(k))
    unused = tuple(axis for axis in (0, 1) if n[axis] == k[axis] == 1)

    def one_pair(data: jax.Array, taps: jax.Array) -> jax.Array:
        if cpu.slides_x(mode, data.size, taps.size):
            data, taps = taps, data
        padding = []
        for axis, count in enumerate(shape[3:]):
            start = cpu.output_start(mode, n[axis], k[axis])
            padding.append((taps.shape[axis] - 1 - start, start + count - data.shape[axis], 0))
        frame, has_data = (
            lax.pad(values, jnp.zeros((), values.dtype), padding).squeeze(unused)
            for values in (data, jnp.ones(data.shape, bool))
        )
        return _valid_part(frame, has_data, taps.squeeze(unused), is_direct).reshape(shape[3:])

    return jax.vmap(jax.vmap(jax.vmap(one_pair, (None, 0)), (0, None)))(x, y)


def _valid_part(
    frame: jax.Array, has_data: jax.Array, taps: jax.Array, is_direct: bool
) -> jax.Array:
    finite = (jnp.where(jnp.isfinite(values), values, 0) for values in (frame, taps))
    fast = signal.convolve(*finite, "valid", "direct" if is_direct else "fft", precision="highest")
    frame, taps, rough = lax.stop_gradient((frame, taps, fast))
    scale = jnp.linalg.norm(frame.ravel()) * jnp.linalg.norm(taps.ravel())
    is_trusted = jnp.full(rough.shape, jnp.isfinite(scale))
    if not is_direct:
        # In float32 the same margin would leave nothing, so the FFT keeps fewer digits there.
        is_trusted &= abs(rough) > max(cpu.LEAST_TRUSTED, 8 * jnp.finfo(rough.dtype).eps) * scale
    exact = _summed_again(rough, ~is_trusted, frame, has_data, jnp.flip(taps))
    return exact + jnp.where(jnp.isfinite(rough), fast - rough, 0)  # zero, with the derivatives


def _summed_again(
    rough: jax.Array, in_doubt: jax.Array, frame: jax.Array, has_data: jax.Array, taps: jax.Array
) -> jax.Array:
    """The loop takes as many steps as there are results in doubt, and so usually none."""
    (places,) = jnp.nonzero(in_doubt.ravel(), size=rough.size + _SUMS_AT_ONCE)

    def sum_at(place: jax.Array) -> jax.Array:
        corner = jnp.unravel_index(place, rough.shape)
        window, is_inside = (lax.dynamic_slice(a, corner, taps.shape) for a in (frame, has_data))
        return jnp.where(is_inside, window * taps, 0).sum()

    def step(number: jax.Array, results: jax.Array) -> jax.Array:
        chunk = lax.dynamic_slice_in_dim(places, number * _SUMS_AT_ONCE, _SUMS_AT_ONCE)
        return results.at[chunk].set(jax.vmap(sum_at)(chunk))

    steps = -(-in_doubt.sum() // _SUMS_AT_ONCE)
    return lax.fori_loop(0, steps, step, rough.ravel()).reshape(rough.shape)

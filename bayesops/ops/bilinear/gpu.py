"""The launches of compact bilinear pooling, which multiply the spectra of two sketches."""

from pathlib import Path
from typing import Protocol

import numpy as np

from bayesops._gpu import linalg
from bayesops._gpu.device import Array
from bayesops._gpu.fft import transform_rows
from bayesops._gpu.runtime import Runtime, groups_for
from bayesops.ops.framework.on_device import Launches

_SOURCE = Path(__file__).with_name("kernel.cu")


class _Options(Protocol):
    output_dim: int
    wanted: tuple[bool, ...]  # of the gradient's op alone


def _adapt_example(op: _Options, arrays: list[np.ndarray], rng: np.random.Generator) -> None:
    for at in (2, 4):  # h1 and h2, each followed by its signs
        arrays[at] = rng.integers(op.output_dim, size=arrays[at].shape)
        arrays[at + 1] = rng.choice([-1, 1], arrays[at].shape)


def launches(output_dim: int) -> Launches:
    def refuse_bad(buckets: np.ndarray) -> None:
        if buckets.size and not 0 <= buckets.min() <= buckets.max() < output_dim:
            raise ValueError("h1 and h2 must hold integers from 0 to output_dim - 1.")

    return Launches(run, {2: refuse_bad, 4: refuse_bad}, adapt_example=_adapt_example)


def run(op: _Options, gpu: Runtime, x1: Array, x2: Array, *others: Array) -> list[Array]:
    h1, s1, h2, s2, *cotangent = others
    (samples, pixels, _), size, rows = x1.shape, op.output_dim, x1.shape[0] * x1.shape[1]
    kernels, real = gpu.kernels(_SOURCE, x1.dtype), x1.dtype

    def spectra(x: Array, buckets: Array, signs: Array) -> Array:
        features = x.shape[2]
        order, starts = gpu.empty((features,), np.int64), gpu.empty((size + 1,), np.int64)
        kernels.sort_buckets(
            groups_for(features + size + 1), buckets, order, starts, features, size
        )
        out = gpu.empty((rows, size, 1), real)
        kernels.sketch(groups_for(out.size), x, signs, order, starts, out, rows, features, size)
        return transform_rows(gpu, "real_forward", size, out)

    def multiply(left: Array, right: Array, repeats: int, conjugate: bool) -> Array:
        groups = groups_for(left.size // 2)
        kernels.multiply_spectra(groups, left, right, rows, repeats, size, conjugate)
        return left

    sides = ((x1, h1, s1), (x2, h2, s2))
    if not cotangent:
        product = multiply(spectra(*sides[0]), spectra(*sides[1]), 1, False)
        if pixels != 1:
            pooled = gpu.empty((samples, *product.shape[1:]), real)
            folded = product.reshape(samples, pixels, 2 * product.shape[1])
            product = linalg.sum_rows(gpu, folded, pooled)
        return [transform_rows(gpu, "real_inverse", size, product).reshape(samples, size)]

    # Each gradient is the cotangent's correlation with the other input's sketch.
    d_spectra = linalg.copy(gpu, cotangent[0], real).reshape(samples, size, 1)
    d_spectra = transform_rows(gpu, "real_forward", size, d_spectra)
    partials = gpu.partials(op.wanted, x1, x2)
    for out, (_, buckets, signs), other in zip(partials, sides, sides[::-1], strict=True):
        if out.size:
            product = multiply(spectra(*other), d_spectra, pixels, True)
            signal = transform_rows(gpu, "real_inverse", size, product)
            groups = groups_for(out.size)
            kernels.unsketch(groups, signal, buckets, signs, out, rows, out.shape[2], size)
    return partials

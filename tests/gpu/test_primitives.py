"""Sums, matrix products and transforms against NumPy."""

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from bayesops._gpu import fft, linalg
from bayesops._gpu.device import Matrices, Product
from tests.ops.driver import assert_close

pytestmark = pytest.mark.slow

TOLERANCE = {"float64": 1e-13, "float32": 1e-5}
dtypes = st.sampled_from(sorted(TOLERANCE))
lengths = st.integers(0, 4) | st.integers(30, 70)


def normal(dtype, *shape):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


@pytest.fixture(scope="module", params=["default", "without libraries"])
def gpu(gpu, request):
    with pytest.MonkeyPatch.context() as patch:
        if request.param != "default":
            patch.setattr(gpu.device, "matmul_library", None)
            patch.setattr(gpu.device, "fft_library", None)
        yield gpu


@given(st.integers(0, 3), lengths, lengths, dtypes)
@example(1, 5000, 1, "float64")
@example(2, 700, 40, "float32")
def test_sums(gpu, outer, rows, columns, dtype):
    def twice(gpu, x):
        out = linalg.sum_rows(gpu, x, gpu.empty((outer, columns), dtype))
        return [linalg.sum_rows(gpu, x, out, accumulate=True)]

    x = normal(dtype, outer, rows, columns)
    assert_close(gpu.call(twice, [x])[0], 2 * x.sum(axis=1, dtype="f8"), TOLERANCE[dtype])


def test_float32_is_summed_in_float64(gpu):
    x = np.ones(100_002, "float32")
    x[0], x[-1] = 2.0**30, -(2.0**30)
    assert gpu.call(lambda gpu, x: [linalg.total(gpu, x, x.dtype)], [x])[0] == 100_000


@given(lengths, lengths, lengths, st.integers(1, 3), st.tuples(*[st.booleans()] * 3), dtypes)
@example(5, 3, 1500, 2, (False, True, True), "float64")
@example(1, 1, 1, 1, (True, True, False), "float32")
@example(4, 1, 3, 2, (True, True, False), "float64")
def test_products(gpu, rows, columns, depth, batch, flags, dtype):
    *transposed, accumulate = flags
    left, right = normal(dtype, batch, rows, depth), normal(dtype, batch, depth, columns)
    before = normal(dtype, batch, rows, columns)

    def matrices(array):
        return Matrices(array, array.shape[2], batch_step=array.shape[1] * array.shape[2])

    def multiply(gpu, *arrays):
        a, b = (
            matrices(x).T if t else matrices(x) for x, t in zip(arrays, transposed, strict=False)
        )
        out = linalg.copy(gpu, arrays[2], arrays[2].dtype)
        linalg.multiply(gpu, Product(a, b, matrices(out), rows, columns, depth, batch, accumulate))
        return [out]

    stored = [x.mT if t else x for x, t in zip((left, right), transposed, strict=True)]
    expected = left.astype("f8") @ right + accumulate * before
    assert_close(gpu.call(multiply, [*stored, before])[0], expected, TOLERANCE[dtype])


@given(st.integers(1, 3), st.integers(1, 140), st.sampled_from([1, 2, 3, 17]), dtypes)
@example(2, 1, 1, "float64")
@example(1, 61 * 6, 2, "float64")
@example(2, 1009, 1, "float64")
@example(3, 4096, 1, "float32")
def test_transforms(gpu, before, n, after, dtype):
    def transforms(gpu, re, im):
        half = fft.transform_axis(gpu, "real_forward", n, [re], 1)
        return [
            *fft.transform_axis(gpu, "forward", n, [re, im], 1),
            *fft.transform_axis(gpu, "inverse", n, [re, im], 1),
            *fft.transform_axis(gpu, "real_inverse", n, half, 1, fft.Scaling(n, 1 / n, 1 / n)),
            *half,
        ]

    re, im = normal(dtype, 2, before, n, after)
    a, b, c, d, restored, e, f = gpu.call(transforms, [re, im])
    z = re + 1j * im.astype("f8")
    assert_close(a + 1j * b, np.fft.fft(z, axis=1), TOLERANCE[dtype])
    assert_close(c + 1j * d, n * np.fft.ifft(z, axis=1), TOLERANCE[dtype])
    assert_close(e + 1j * f, np.fft.rfft(z.real, axis=1), TOLERANCE[dtype])
    assert_close(restored, re, TOLERANCE[dtype])


def test_an_array_of_the_wrong_type_is_refused(gpu):
    with pytest.raises(TypeError, match="got int64"):
        gpu.call(lambda gpu, x: [linalg.copy(gpu, x, np.dtype("f8"))], [np.arange(3)])

"""Non-finite and extreme inputs, bounds, memory and randomness."""

import os
import subprocess
import sys
import tracemalloc

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.signal import lfilter

from bayesops import ops
from bayesops.ops.bilinear import cpu as bilinear
from tests.ops import references
from tests.ops.cases import CASES, TYPICAL, Case
from tests.ops.driver import PYTHON, call, check_case, variable


def both_ways(out, inputs, arrays):
    """The value and gradients from the kernels, once the plain formula is seen to agree."""
    results = []
    for value in (out, out.owner.op.formula(*out.owner.inputs)[0]):
        gradients = pytensor.grad(None, inputs, known_grads={value: value.ones_like()})
        with np.errstate(all="ignore"):
            results.append(pytensor.function(inputs, [value, *gradients], mode=PYTHON)(*arrays))
    for native, plain in zip(*results, strict=True):
        assert_allclose(native, plain, rtol=1e-9, atol=1e-12)
    return results[0]


@pytest.mark.slow
def test_float32_and_wild_inputs_under_bounds_checks(tmp_path, pytestconfig):
    finished = subprocess.run(
        [sys.executable, "-m", "tests.ops.bounds_run"],
        env=os.environ | {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(tmp_path)},
        cwd=pytestconfig.rootpath,
        capture_output=True,
        text=True,
        check=False,
    )
    assert finished.stdout.endswith(f"{len(CASES)} cases stayed in bounds\n"), (
        finished.stdout[-100:] + finished.stderr
    )


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
@pytest.mark.parametrize(
    ("padding", "expected"),
    [
        ("zeros", [np.nan, 0, 0, 0, 0]),
        ("border", [np.nan, 7, 4, 7, 4]),
        ("reflection", [np.nan, np.nan, np.nan, 4, 4]),
    ],
)
def test_wild_coordinates(mode, padding, expected):
    image = np.arange(12.0).reshape(1, 1, 3, 4)
    far = 2.0**1000  # a multiple of the period
    points = np.zeros((1, 1, 5, 2))
    points[..., 0] = np.nan, np.inf, -np.inf, far, -far
    inputs = [variable("x", image), variable("grid", points)]
    out = ops.grid_sample(*inputs, mode, padding, align_corners=True)
    value, d_x, d_grid = both_ways(out, inputs, [image, points])
    assert_allclose(value.ravel(), expected)
    assert np.isfinite(d_x).all()
    assert np.isfinite(d_grid).all()


def test_zero_padding_does_not_spread_a_missing_pixel():
    out = ops.grid_sample(np.full((1, 1, 2, 2), np.nan), np.full((1, 1, 1, 2), 5.0))
    assert out.eval(mode=PYTHON).item() == 0


def test_nearest_ties_go_to_even():
    points = np.zeros((1, 1, 4, 2))
    points[..., 0] = -0.75, -0.25, 0.25, 0.75
    out = ops.grid_sample(np.arange(5.0).reshape(1, 1, 1, 5), points, "nearest", align_corners=True)
    assert_array_equal(out.eval(mode=PYTHON).ravel(), [0, 2, 2, 4])


def test_rbf_keeps_a_non_finite_point_to_itself():
    x = np.linspace(-1, 1, 40).reshape(1, 1, -1)
    x[0, 0, [0, 20, 39]] = np.nan, np.inf, 1e200
    arguments = x, np.ones((1, 9)), np.linspace(-1, 1, 9), 0.3
    with np.errstate(over="ignore"):
        want = references.gaussian_rbf(*arguments)
    assert_allclose(ops.gaussian_rbf(*arguments).eval(mode=PYTHON), want, rtol=1e-12)


@pytest.mark.parametrize("mode", [PYTHON, "JAX"])
def test_a_causal_filter_keeps_zeros_and_ignores_the_future(mode):
    spending, x, weights = np.zeros(5000), pt.vector(), 0.99 ** np.arange(256)
    spending[[1000, -1]] = 1e6, np.nan
    effect = ops.convolve(x, weights, mode="causal").eval({x: spending}, mode=mode)
    assert_array_equal(np.flatnonzero(effect), [*range(1000, 1256), 4999])
    assert_allclose(effect[:-1], lfilter(weights, 1, spending[:-1]))


def check_against_the_direct_sum(mode, device="cpu"):
    """Long filters, with stretches of zeros, values of very different sizes, and NaN."""
    x, y = pt.vectors("x", "y")
    function = pytensor.function([x, y], ops.convolve(x, y, mode="causal", device=device), mode)
    spending, weights = np.zeros(5000), 0.9 ** np.arange(400)
    spending[[1000, 1200, 3000]] = 1e6, 3.0, 1e-9
    for signal, taps in [
        (spending, weights),
        (np.append(spending[1:], np.nan), weights),
        (np.where(spending == 3, np.inf, spending), weights),
        (spending, np.append(weights[1:], np.nan)),
        (spending[990:1010], np.array([1.0, 0.5, np.nan])),
    ]:
        assert_allclose(function(signal, taps), np.convolve(signal, taps)[: len(signal)], 1e-7)


@pytest.mark.parametrize("mode", [PYTHON, pytest.param("JAX", marks=pytest.mark.slow)])
def test_a_long_filter_gives_the_direct_sum(mode):
    check_against_the_direct_sum(mode)


def mixture(weights, x=((0.0, 1.0), (3.0, 3.0)), diagonal=1.0):
    arrays = [np.array(x), np.array(weights), np.array([[0.0, 0], [3, 3]])]
    arrays.append(np.array([np.eye(2), [[diagonal, np.nan], [0.5, 1]]]))
    inputs = [variable(None, array) for array in arrays]
    return ops.gaussian_mixture_logp(*inputs), inputs, arrays


def test_a_zero_weight_has_its_exact_gradient():
    out, inputs, arrays = mixture([1.0, 0.0])
    value, _, d_weights, d_means, _ = both_ways(out, inputs, arrays)
    other = references.gaussian_mixture_logp(arrays[0], np.array([0.0, 1.0]), *arrays[2:])
    assert_allclose(value, references.gaussian_mixture_logp(*arrays))
    assert_allclose(d_weights, [2, np.exp(other - value).sum()])
    assert_array_equal(d_means[1], 0)


def test_a_point_far_from_every_component():
    out, inputs, arrays = mixture([0.3, 0.7], x=[[1e5, -1e5]])
    assert_allclose(both_ways(out, inputs, arrays)[0], references.gaussian_mixture_logp(*arrays))


@pytest.mark.parametrize("mode", [PYTHON, "JAX"])
@pytest.mark.parametrize(
    ("weights", "diagonal"), [([1.1, -0.1], 1), ([0.5, 0.5], 0), ([0.0, 0], 1)]
)
def test_an_impossible_mixture(weights, diagonal, mode):
    out, inputs, arrays = mixture(weights, diagonal=diagonal)
    assert_array_equal(pytensor.function(inputs, out, mode=mode)(*arrays), -np.inf)


@pytest.mark.parametrize(
    ("pixels", "d1", "d2", "size", "sum_pool", "by_spectra"),
    [
        ((2, 3, 3), 700, 600, 2100, True, True),  # several chunks in a sample
        ((3, 1, 2), 700, 600, 1400, True, True),  # several samples in a chunk
        ((2, 3, 3), 700, 600, 2100, False, True),
        ((2, 6, 7), 450, 400, 4001, True, False),  # several bands
    ],
)
def test_bilinear_pooling_across_chunks(pixels, d1, d2, size, sum_pool, by_spectra):
    pooled = pixels[1] * pixels[2] if sum_pool else 1
    assert bilinear._spectra_are_faster.py_func(pooled, d1 * d2, size) == by_spectra
    rng = np.random.default_rng(0)
    options = {"h1": rng.integers(size, size=d1), "s1": rng.choice([-1, 1], d1)}
    options |= {"h2": rng.integers(size, size=d2), "s2": rng.choice([-1, 1], d2)}
    inputs = {"x1": rng.normal(size=(*pixels, d1)), "x2": rng.normal(size=(*pixels, d2))}
    options |= {"output_dim": size, "sum_pool": sum_pool}
    check_case(Case("compact_bilinear_pooling", "", inputs, options), PYTHON)


def test_drawn_sketches_depend_on_the_seed_alone():
    x = np.random.default_rng(0).normal(size=(1, 1, 2, 30))
    state, unknown = np.random.get_state()[1].copy(), pt.tensor4()  # noqa: NPY002
    first, again, other = (
        ops.compact_bilinear_pooling(x, x, 16, random_seed=seed).eval(mode=PYTHON)
        for seed in (5, 5, 6)
    )
    assert_array_equal(first, again)
    assert not np.allclose(first, other)
    for mode in (PYTHON, "JAX"):
        out = ops.compact_bilinear_pooling(unknown, unknown, 16, random_seed=5)
        assert_allclose(out.eval({unknown: x}, mode=mode), first, atol=1e-12)
    assert_array_equal(np.random.get_state()[1], state)  # noqa: NPY002


def test_drawn_sketches_preserve_inner_products():
    """Without bias, and within the variance bound 8 / output_dim of a product of two sketches."""
    x = np.full((2, 1, 1, 64), 1 / 8)
    x[1, ..., :16] *= -1
    sketches = [
        ops.compact_bilinear_pooling(x, x, 256, random_seed=seed, sum_pool=True)
        for seed in range(60)
    ]
    products = [a @ b for a, b in pytensor.function([], sketches, mode=PYTHON)()]
    assert np.mean(products) == pytest.approx(0.5**2, abs=0.04)
    assert np.var(products) < 8 / 256


def test_float_signs_have_a_gradient():
    x, signs = np.array([2.0, 3.0]).reshape(1, 1, 1, 2), pt.vector()
    out = ops.compact_bilinear_pooling(x, x, 3, s1=signs, s2=[1, 1])
    assert_allclose(pytensor.grad(out.sum(), signs).eval({signs: [1, -1]}, mode=PYTHON), [10, 15])


@pytest.mark.parametrize(
    ("shape", "build"),
    [
        ((1, 1, 20_000), lambda x: ops.gaussian_rbf(x, np.ones((1, 200)), np.arange(200.0), 1.0)),
        ((1, 20, 20, 50), lambda x: ops.compact_bilinear_pooling(x, x, 8192, sum_pool=True)),
        ((1, 20, 20, 600), lambda x: ops.compact_bilinear_pooling(x, x, 512, sum_pool=True)),
    ],
)
def test_memory_stays_near_the_size_of_the_input(shape, build):
    array, x = np.ones(shape), pt.tensor(shape=shape)
    function = pytensor.function([x], pytensor.grad(pt.square(build(x)).sum(), x), mode=PYTHON)
    function(array)
    tracemalloc.start()
    function(array)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert array.nbytes < peak < 4 * array.nbytes + 1e6


@pytest.mark.parametrize("case", TYPICAL, ids=str)
def test_python_numbers_keep_float32(case):
    inputs = {n: a.astype("float32") if a.ndim else float(a) for n, a in case.inputs.items()}
    assert {out.dtype for out in call(case, inputs)} == {"float32"}

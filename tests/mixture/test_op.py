import json
import os
import pickle
import subprocess
import sys
import threading

import mpmath as mp
import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytensor.compile.mode import Mode
from pytensor.graph import vectorize_graph
from scipy import linalg, stats

import bayesops as bo
from bayesops.ops.mixture import cpu
from tests.mixture import reference
from tests.mixture.driver import PARAMETERS, PYTHON, assert_close, evaluate, likelihood, passes
from tests.mixture.reference import problem

# Both are interpreted, since compiling would take seconds.
OPTIMISED, UNOPTIMISED = Mode("py", "fast_run"), Mode("py", None)

# Between them, these take every argument in every layout, and each way through the kernel.
SMALL_CASES = {
    "multinomial": {},
    "one profile for all sources": {"offset": 1, "rank": 2, "basis": 3, "dispersion": 0},
    "each sample's own": {"offset": 3, "rank": 2, "dispersion": 2, "log_jacobian": True},
    "masked signatures": {"sources": 5, "profiles": True, "mask": True},
    "masked Poisson": {"rank": 2, "poisson": True, "profiles": True, "mask": True},
    "masked log-determinant": {"dispersion": 1, "mask": True, "log_jacobian": True},
}


@pytest.mark.parametrize(
    ("case", "mode"),
    [(case, mode) for case in SMALL_CASES for mode in (PYTHON, "JAX")]
    + [("masked Poisson", "NUMBA")],
)
def test_small_cases_with_every_gradient(case, mode):
    shape = {"samples": 4, "sources": 3, "genes": 7, "log_jacobian": False} | SMALL_CASES[case]
    options = {"log_jacobian": shape.pop("log_jacobian")}
    data, cotangent = problem(**shape), np.array([1.0, -0.5, 2.0, 0.3])
    data["counts"][0] += 0.25
    data["counts"][3] *= 1e5
    data["weights"][1, -1] = 0
    results = evaluate(data, cotangent, mode, **options)
    assert_close(results.pop("logp"), reference.logp(**data, **options), 1e-12)
    for name, gradient in results.items():
        assert_close(gradient, reference.gradient(data, name, cotangent, **options), 1e-9)


def test_reference_vectors(shared):
    vectors = np.load(shared / "vectors" / "mixture_logp.npz")
    for case in sorted({key.split("/")[0] for key in vectors}):
        data = {key.split("/")[1]: vectors[key] for key in vectors if key.startswith(f"{case}/")}
        results = evaluate(data, data["cot"], **json.loads(str(data["options"])))
        assert_close(results.pop("logp"), data["out"], 1e-9)
        for name, gradient in results.items():
            assert_close(gradient, data[f"grad_{name}"], 1e-9)


NOISES = [{}, {}, {"poisson": True}, {"dispersion": 0}, {"dispersion": 1}, {"dispersion": 2}]


@settings(max_examples=300)
@given(
    samples=st.sampled_from([1, 2, 5, 53]),
    sources=st.sampled_from([1, 2, 3, 4, 5, 7, 30]),
    genes=st.sampled_from([1, 2, 15, 16, 33, 512, 600]),
    rank=st.sampled_from([0, 0, 1, 3, 8, 45]),
    offset=st.integers(1, 3),
    basis=st.integers(2, 3),
    noise=st.sampled_from(NOISES),
    profiles=st.booleans(),
    mask=st.booleans(),
    log_jacobian=st.booleans(),
    in_log_space=st.sampled_from([False, False, True]),
)
def test_matches_scipy_and_its_derivatives(noise, log_jacobian, in_log_space, **shape):
    if shape["samples"] * shape["sources"] * shape["genes"] > 200_000:
        shape["samples"] = 5  # or the reference takes seconds
    data, rng = problem(**shape, **noise), np.random.default_rng(1)
    options = {"log_jacobian": log_jacobian and "poisson" not in noise}
    # Either change cancels in the softmax, and takes its total out of the vector path's range.
    if in_log_space and shape["profiles"]:
        data["profiles"] *= 1e100
    elif in_log_space:
        data["offset"] += 300
    cotangent = rng.normal(size=shape["samples"])
    results = evaluate(data, cotangent, **options)
    assert_close(results.pop("logp"), reference.logp(**data, **options), 1e-10)
    for name, gradient in results.items():
        direction = rng.normal(size=gradient.shape) * np.abs(data[name]).mean()
        expected = cotangent @ reference.slope(data, name, direction, **options)
        steps = gradient * direction
        assert abs(expected - steps.sum()) <= 1e-9 * np.abs(steps).sum() + 1e-7, name


@pytest.mark.parametrize("mode", [PYTHON, "JAX"])
@pytest.mark.parametrize("dispersion", [None, 1e-8, 1e-3, 1.0, 1e3])
@pytest.mark.parametrize(("depth", "spread"), [(30, 1), (1e9, 1), (1e3, 800)])
def test_extremes_against_mpmath(depth, spread, dispersion, mode):
    rng = np.random.default_rng(2)
    offset = rng.uniform(-1, 1, (3, 6)) * spread
    offset[0, :2] = -np.inf, spread
    weights = np.array([0.3, 0.7, 0.0] if spread == 1 else [0.3, 0.6, 0.1])
    counts = rng.multinomial(depth, [0.3, 0.3, 0.2, 0.1, 0.1, 0]).astype(float)
    noise = {} if dispersion is None else {"dispersion": dispersion, "exposure": 1.1 * depth}
    data = {"counts": counts[None], "weights": weights[None], "offset": offset} | noise
    results = evaluate(data | ({"exposure": [noise["exposure"]]} if noise else {}), mode=mode)

    def oracle(**changes):
        arguments = {"weights": weights, "offset": offset} | noise | changes
        return reference.precise_logp(counts, **arguments)

    def slope(name, index=()):
        def moved(step):
            value = np.array(data[name] if name == "offset" else weights, object)
            value[index] += step
            return oracle(**{name: noise[name] + step if name in noise else value})

        return float(mp.diff(moved, 0, h=mp.mpf(10) ** -25))

    with mp.workdps(80):
        assert results["logp"][0] == pytest.approx(float(oracle()), rel=1e-12, abs=2e-14 * depth)
        for name, index in [("weights", 1), ("weights", 2), ("offset", (1, 3))]:
            actual = results[name].squeeze()[index]
            assert actual == pytest.approx(slope(name, index), rel=1e-9, abs=1e-13 * depth)
        for name in noise:
            assert results[name].item() == pytest.approx(slope(name), rel=1e-6)


def test_log_determinant_gives_a_dirichlet_density():
    data = problem(1, 2, 5)
    w = reference.mixture(data["weights"], data["offset"])[0]
    coordinates = linalg.helmert(5).T
    jacobian = ((np.diag(w) - np.outer(w, w)) @ coordinates)[:-1]
    density = stats.dirichlet(data["counts"][0] + 1).logpdf(w) + np.linalg.slogdet(jacobian)[1]
    constant = np.log(data["counts"].sum() + np.arange(1, 5)).sum()
    assert evaluate(data, log_jacobian=True)["logp"][0] == pytest.approx(density - constant)


@pytest.mark.parametrize("mode", [PYTHON, "JAX"])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("weights", -0.1),
        ("dispersion", 0),
        ("dispersion", -1),
        ("counts", -1),
        ("exposure", -1),
        ("exposure", 0),
    ],
)
def test_an_invalid_sample_is_impossible_and_spares_the_rest(name, value, mode):
    data = problem(6, 2, 20, rank=2, dispersion=2)
    expected = evaluate(data, np.array([1.0, 0, 1, 1, 1, 1]))
    data[name].reshape(6, -1)[1, 0] = value
    results = evaluate(data, mode=mode)
    assert results["logp"][1] == -np.inf
    assert_close(np.delete(results["logp"], 1), np.delete(expected["logp"], 1), 1e-12)
    assert_close(results["basis"], expected["basis"], 1e-10)


@pytest.mark.parametrize("rank", [2, 45])
@pytest.mark.parametrize("name", ["counts", "weights", "latents", "dispersion", "exposure"])
def test_nan_stays_in_its_sample(name, rank):
    data = problem(101, 2, 20, rank=rank, dispersion=2)
    expected = evaluate(data)
    data[name].reshape(101, -1)[1, 0] = np.nan
    results = evaluate(data)
    assert np.isnan(results["logp"][1])
    for output in ("logp", "latents"):
        assert_close(np.delete(results[output], 1, 0), np.delete(expected[output], 1, 0), 1e-12)


@pytest.mark.parametrize("mode", [PYTHON, "JAX"])
@pytest.mark.parametrize("noise", [{}, {"dispersion": 0.1, "exposure": [7.0, 7.0]}])
def test_features_that_no_present_source_has(noise, mode):
    data = {
        "counts": [[3.0, 4, 0], [3, 4, 1]],
        "weights": np.array([[1.0, 0], [1, 0]]),
        "offset": [[0, 0, -np.inf], [0.0, 0, 0]],
    }
    results = evaluate(data | noise, mode=mode)
    arrays = {name: np.asarray(value) for name, value in (data | noise).items()}
    assert results["logp"] == pytest.approx([reference.logp(**arrays)[0], -np.inf])
    assert all(np.isfinite(results[name]).all() for name in ("weights", "offset"))


@pytest.mark.parametrize("dispersion", [None, 1])
def test_counts_and_dispersion_edited_in_place_are_noticed(dispersion):
    data = problem(3, 2, 700, dispersion=dispersion)
    held = {name: pytensor.shared(array, borrow=True) for name, array in data.items()}
    function = pytensor.function([], bo.ops.mixture_logp(**held))
    counts = data["counts"]
    for gene in range(0, 188, 7):
        counts[0, [gene, gene + 512]] = counts[0, [gene + 512, gene]]
        counts[1, gene] += 0.5
        assert_close(function(), reference.logp(**data), 1e-12)
        if dispersion:
            data["dispersion"][gene] *= 2
            assert_close(function(), reference.logp(**data), 1e-12)


@pytest.mark.parametrize("offset", [2, 3])
def test_sources_of_different_ranks(offset):
    """Rows of zeros are skipped. Rows that are as good as zero are not, and must give the same."""
    rng = np.random.default_rng(0)
    basis = rng.normal(size=(4, 3, 70))
    data = {
        "counts": rng.poisson(9.0, (6, 70)).astype(float),
        "weights": rng.dirichlet(np.ones(4), 6),
        "offset": rng.normal(size=(6, 4, 70)[-offset:]),
        "latents": rng.normal(size=(6, 4, 3)),
    }
    used = np.array([[0, 0, 0], [1, 0, 0], [0, 1, 0], [1, 1, 1]])[:, :, None]
    found, expected = (evaluate(data | {"basis": basis * (used + tiny)}) for tiny in (0, 1e-30))
    for name, value in expected.items():
        assert_close(found[name], value, 1e-13)


def test_exposure_defaults_to_the_row_totals():
    data = problem(3, 2, 9, dispersion=1)
    del data["exposure"]
    data["counts"][0] = 0
    assert_close(evaluate(data)["logp"], reference.logp(**data), 1e-12)


@pytest.mark.extra
@pytest.mark.slow
@settings(max_examples=50)
@given(
    samples=st.sampled_from([1, 6, 53]),
    sources=st.sampled_from([2, 3, 13]),
    genes=st.sampled_from([33, 1100]),
    rank=st.sampled_from([0, 3, 45]),
    noise=st.sampled_from(NOISES),
    profiles=st.booleans(),
    mask=st.booleans(),
    depth=st.sampled_from([1, 300]),
    spread=st.sampled_from([1, 1, 40]),
)
def test_the_float32_kernel_keeps_five_digits(noise, depth, spread, **shape):
    data = problem(**shape, **noise)
    for name, factor in {"counts": depth, "exposure": depth, "offset": spread}.items():
        if name in data:
            data[name] *= factor
    mask, results = data.pop("mask", None), []
    for dtype in ("float32", "float64"):
        arrays = {name: array.astype("float32").astype(dtype) for name, array in data.items()}
        free = {
            name: pt.tensor(dtype=dtype, shape=array.shape)
            for name, array in arrays.items()
            if name not in ("counts", "dispersion")
        }
        logp = likelihood(**arrays | free, mask=mask)
        outputs = [logp, *pytensor.grad(logp.sum(), [*free.values()])]
        results.append(pytensor.function([*free.values()], outputs, PYTHON)(*map(arrays.get, free)))
    for narrow, wide in zip(*results, strict=True):
        assert narrow.dtype == "float32"
        assert np.linalg.norm(narrow - wide) <= 1e-5 * np.linalg.norm(wide)


@pytest.mark.slow
@pytest.mark.parametrize("mode", [PYTHON, "JAX"])
def test_float32_at_thirty_million_reads(mode):
    rng = np.random.default_rng(0)
    profiles, weights = rng.dirichlet(np.ones(2000), 3), rng.dirichlet(np.ones(3), 8)
    counts = rng.multinomial(30_000_000, weights @ profiles)
    exact = stats.multinomial(30_000_000, weights @ profiles).logpmf(counts)
    free = pt.fmatrix()
    logp = bo.ops.mixture_logp(counts.astype("float32"), free, np.log(profiles).astype("float32"))
    got = logp.eval({free: weights.astype("float32")}, mode=mode)
    assert got.dtype == "float32"
    np.testing.assert_allclose(got, exact, rtol=0, atol=0.01)


@pytest.mark.slow
def test_float32_stays_float32():
    data = problem(5, 2, 40, rank=2, dispersion=1)
    single = {name: array.astype("float32") for name, array in data.items()}
    expected = evaluate(data)
    for name, result in evaluate(single).items():
        assert result.dtype == "float32"
        assert_close(result, expected[name], 1e-5)


@pytest.mark.parametrize("shape", [(0, 2, 5), (3, 2, 0)])
@pytest.mark.parametrize("rank", [0, 2, 45])
@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"dispersion": 1},
        {"offset": 3, "dispersion": 2},
        {"offset": 1, "dispersion": 0},
        {"profiles": True, "mask": True},
    ],
)
def test_empty(shape, rank, layout):
    data = problem(*shape, rank=rank, **layout)
    for name, result in evaluate(data).items():
        expected = np.zeros(shape[0] if name == "logp" else data[name].shape)
        np.testing.assert_array_equal(result, expected, strict=True)


@pytest.mark.parametrize("mode", ["NUMBA", "CVM"])
def test_non_contiguous_arrays_and_pickling(mode):
    data = problem(5, 2, 21, rank=3, mask=True)
    variables = {name: pt.tensor(dtype=a.dtype, shape=(None,) * a.ndim) for name, a in data.items()}
    function = pytensor.function([*variables.values()], bo.ops.mixture_logp(**variables), mode=mode)
    strided = [np.asfortranarray(np.repeat(a, 2, axis=-1))[..., ::2] for a in data.values()]
    assert_close(pickle.loads(pickle.dumps(function))(*strided), reference.logp(**data), 1e-12)


def test_value_and_gradient_take_one_pass_with_only_the_needed_partials():
    data = problem(5, 2, 21, rank=3, dispersion=1)
    basis = pt.matrix()
    logp = bo.ops.mixture_logp(**data | {"basis": basis})
    mode = OPTIMISED
    summed = pytensor.function([basis], [logp.sum(), pytensor.grad(logp.sum(), basis)], mode=mode)
    assert passes(summed) == [("basis",)]
    assert passes(pytensor.function([basis], logp, mode=mode)) == [()]

    pooled = pt.logsumexp(logp / 100)
    function = pytensor.function([basis], pytensor.grad(pooled, basis), mode=mode)
    values = np.exp(reference.logp(**data) / 100)
    assert_close(
        function(data["basis"]), evaluate(data, values / values.sum() / 100)["basis"], 1e-12
    )


def test_vectorises_in_one_pass():
    data = problem(4, 2, 9, dispersion=0, profiles=True, mask=True)
    weights, batch = pt.matrix(), pt.tensor3()
    logp = vectorize_graph(bo.ops.mixture_logp(**data | {"weights": weights}), {weights: batch})
    function = pytensor.function([batch], [logp, pytensor.grad(logp.sum(), batch)], OPTIMISED)
    assert passes(function) == [("weights",)]
    stack = np.stack([data["weights"], data["weights"][::-1]])
    for rows, value, gradient in zip(stack, *function(stack), strict=True):
        expected = evaluate(data | {"weights": rows})
        assert_close(value, expected["logp"], 1e-12)
        assert_close(gradient, expected["weights"], 1e-12)


@pytest.mark.parametrize(
    ("name", "layout"),
    [("latents", {"dispersion": 1}), ("profiles", {"profiles": True, "mask": True})],
)
def test_second_and_forward_derivatives(name, layout):
    data = problem(3, 2, 7, rank=2, **layout)
    data[name] = data[name] + 0.01  # so that a profile can move both ways
    direction = np.random.default_rng(0).normal(size=data[name].shape)
    moving = pt.tensor(shape=(None,) * direction.ndim)
    logp = bo.ops.mixture_logp(**data | {name: moving})
    curvature = pytensor.grad((pytensor.grad(logp.sum(), moving) * direction).sum(), moving)
    slope = pytensor.gradient.pushforward(logp, moving, pt.constant(direction))
    outputs = pytensor.function([moving], [curvature, slope], mode=UNOPTIMISED)(data[name])
    up, down = (evaluate(data | {name: data[name] + h * direction}) for h in (1e-6, -1e-6))
    assert_close(outputs[0], (up[name] - down[name]) / 2e-6, 1e-7)
    assert_close(outputs[1], reference.slope(data, name, direction), 1e-10)


@pytest.mark.parametrize("name", [*PARAMETERS, "mask"])
def test_wrong_shapes_name_the_argument_and_both_shapes(name):
    with_both = name in ("profiles", "mask")
    data = problem(4, 2, 9, rank=3, dispersion=1, profiles=with_both, mask=with_both)
    assert bo.ops.mixture_logp(**data).type.shape == (4,)
    data[name] = data[name][:-1]
    message = (
        rf"(?=.*{name} has shape \({len(data[name])},)(?=.* and \w+ has shape \()"
        r".*, since both count the (samples|sources|factors|features)\."
    )
    with pytest.raises(ValueError, match=message):
        bo.ops.mixture_logp(**data)
    for mode in (PYTHON, "JAX") if with_both else ("NUMBA", PYTHON, "JAX"):
        with pytest.raises(ValueError, match=message):
            evaluate(data, np.ones(4), mode)


def test_arguments_that_need_each_other():
    data = problem(4, 2, 9)
    with pytest.raises(ValueError, match="latents and basis go together"):
        bo.ops.mixture_logp(**data, latents=np.ones((4, 2, 1)))
    for sources in ({"offset": None}, {"profiles": np.full(9, 1 / 9)}):
        with pytest.raises(ValueError, match=r"exactly one of offset .* and profiles"):
            bo.ops.mixture_logp(**data | sources)
    with pytest.raises(ValueError, match="pass a dispersion"):
        bo.ops.mixture_logp(**data, exposure=np.ones(4))
    with pytest.raises(ValueError, match=r"weights has shape \(2,\), but must have \(samples, s"):
        bo.ops.mixture_logp(**data | {"weights": np.ones(2)})


@pytest.mark.parametrize(
    ("shape", "mode"),
    [
        ({"dispersion": 0, "profiles": True, "mask": True}, PYTHON),
        ({"rank": 3, "dispersion": 1}, "NUMBA"),
        ({"rank": 3, "basis": 3, "profiles": True}, PYTHON),
        ({"rank": 45, "offset": 3, "dispersion": 2}, PYTHON),
    ],
)
def test_threads_give_the_same_bits(shape, mode, monkeypatch):
    data = problem(211, 2, 500, **shape)
    cotangent = np.random.default_rng(0).normal(size=211)
    expected = evaluate(data, cotangent, mode)
    kernel, calls = cpu.likelihood_kernel("float64"), []

    def noting_its_thread(weights, *arguments):
        calls.append((threading.get_ident(), len(weights)))
        return kernel(weights, *arguments)

    monkeypatch.setattr(cpu, "likelihood_kernel", lambda precision: noting_its_thread)
    try:
        for threads in (2, 3, 64):
            bo.set_num_threads(threads)
            calls.clear()
            for name, result in evaluate(data, cotangent, mode).items():
                np.testing.assert_array_equal(result, expected[name], strict=True)
            identities, samples = zip(*calls, strict=True)
            assert len(set(identities)) > 1
            assert max(samples) < 211 and sum(samples) % 211 == 0
    finally:
        bo.set_num_threads(1)
    with pytest.raises(ValueError, match="1 or more"):
        bo.set_num_threads(0)


def test_a_second_process_reuses_the_kernel():
    evaluate(problem(2, 2, 3))
    script = """
import sys, numpy as np, bayesops as bo
from bayesops.ops.mixture.cpu import likelihood_kernel
evaluate = likelihood_kernel("float64")
bo.ops.mixture_logp(np.ones((1, 2)), np.ones((1, 1)), np.ones(2)).eval()
assert evaluate.stats.cache_hits and not evaluate.stats.cache_misses
assert not {"jax", "matplotlib", "pymc", "pycuda", "pyopencl"} & set(sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", script], env=os.environ).returncode == 0

"""The mixture likelihood on a device: its values, and how it uses a card."""

from functools import cache

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import bayesops as bo
from bayesops._gpu.device import DeviceError
from bayesops._gpu.runtime import Kernels
from bayesops.ops.mixture import gpu as launches
from tests.gpu.tools import cost_of, forget_steps
from tests.mixture import reference
from tests.mixture.driver import PARAMETERS, likelihood
from tests.mixture.reference import problem, unnormalized_problem
from tests.ops.driver import PYTHON, assert_close

pytestmark = pytest.mark.slow


@cache
def compiled(device, layout, log_jacobian, wanted, normalize):
    inputs = {name: pt.tensor(name, dtype=dtype, shape=(None,) * n) for name, n, dtype in layout}
    logp = likelihood(**inputs, log_jacobian=log_jacobian, device=device, normalize=normalize)
    cotangent = logp.type("cotangent")
    gradients = pytensor.grad(None, [inputs[n] for n in wanted], known_grads={logp: cotangent})
    mode = PYTHON.including("bayesops_one_pass")
    return pytensor.function([*inputs.values(), cotangent], [logp, *gradients], mode=mode)


def evaluate(device, data, log_jacobian=False, wanted=None, normalize=True):
    layout = tuple((name, array.ndim, array.dtype.name) for name, array in data.items())
    wanted = wanted or tuple(name for name in data if name in PARAMETERS)
    cotangent = np.cos(np.arange(len(data["counts"]))).astype(data["weights"].dtype)
    results = compiled(device, layout, log_jacobian, wanted, normalize)(*data.values(), cotangent)
    return dict(zip(("logp", *wanted), results, strict=True))


def assert_same(got, want, tolerance=1e-10):
    for name, result in got.items():
        scale = np.abs(want[name])[np.isfinite(want[name])].max(initial=1)
        np.testing.assert_allclose(result, want[name], 0, tolerance * scale, err_msg=name)


@settings(max_examples=80)
@given(
    samples=st.sampled_from([0, 1, 2, 37]),
    sources=st.sampled_from([1, 2, 5]),
    genes=st.sampled_from([0, 1, 33, 256, 600, 1900]),
    rank=st.sampled_from([0, 0, 1, 3, 45]),
    offset=st.integers(1, 3),
    basis=st.integers(2, 3),
    noise=st.sampled_from([{}, {}, {"poisson": True}, *({"dispersion": n} for n in range(3))]),
    profiles=st.booleans(),
    mask=st.booleans(),
    log_jacobian=st.booleans(),
)
def test_every_layout(device, noise, log_jacobian, **shape):
    data, log_jacobian = problem(**shape, **noise), log_jacobian and "poisson" not in noise
    results = evaluate(device, data, log_jacobian)
    assert_same(results, evaluate("cpu", data, log_jacobian))
    if data["counts"].size:
        expected = reference.logp(**data, log_jacobian=log_jacobian)
        assert_same({"logp": results["logp"]}, {"logp": expected})


@settings(max_examples=40)
@given(
    samples=st.sampled_from([1, 2, 37]),
    sources=st.sampled_from([1, 2, 5]),
    genes=st.sampled_from([1, 33, 1900]),
    rank=st.sampled_from([0, 3, 45]),
    offset=st.integers(2, 3),
    noise=st.sampled_from([{"poisson": True}, {"dispersion": 0}, {"dispersion": 2}]),
    profiles=st.booleans(),
    mask=st.booleans(),
    scale=st.sampled_from([1.0, 1e-150, 1e100]),
)
def test_without_normalising(device, noise, scale, **shape):
    """The scale leaves the first sample's means as they are, but sends it by logarithms."""
    data = unnormalized_problem(**shape, **noise)
    data["weights"][0] *= scale
    data["exposure"][0] /= scale
    results, on_cpu = (evaluate(where, data, normalize=False) for where in (device, "cpu"))
    assert_same(results, on_cpu)
    assert_same({"logp": results["logp"]}, {"logp": reference.logp(**data, normalize=False)})


@pytest.mark.parametrize(("dtype", "tolerance"), [("f8", 1e-10), ("f4", 1e-4)])
@pytest.mark.parametrize("noise", [{"poisson": True}, {"dispersion": 1}])
def test_unnormalised_means_that_overflow(device, noise, dtype, tolerance):
    data = unnormalized_problem(3, 2, 9, offset=3, **noise)
    data["offset"][1, 0, :2] = 800
    results = evaluate(device, {k: a.astype(dtype) for k, a in data.items()}, normalize=False)
    assert_same(results, evaluate("cpu", data, normalize=False), tolerance)


@pytest.mark.parametrize(
    "name", ["weights", "offset", "latents", "basis", "dispersion", "exposure"]
)
def test_each_gradient_alone(device, name):
    data = problem(4, 3, 300, rank=2, dispersion=1)
    assert_same(evaluate(device, data, wanted=(name,)), evaluate("cpu", data))


@pytest.mark.parametrize("counts", ["float32", "float64", "int32", "int64"])
@pytest.mark.parametrize("dispersion", [None, 1])
def test_float32_with_any_counts(device, dispersion, counts):
    data = {k: a.astype("f4") for k, a in problem(5, 2, 3000, 4, dispersion=dispersion).items()}
    results = evaluate(device, data | {"counts": data["counts"].astype(counts)})
    assert {result.dtype.name for result in results.values()} == {"float32"}
    expected = evaluate("cpu", {name: array.astype("f8") for name, array in data.items()})
    assert_same(results, expected, 1e-5)
    np.testing.assert_allclose(results["logp"], expected["logp"], rtol=2e-7)


def test_float32_at_thirty_million_reads(device):
    rng = np.random.default_rng(0)
    profiles, weights = rng.dirichlet(np.ones(2000), 3), rng.dirichlet(np.ones(3), 8)
    counts = rng.multinomial(30_000_000, weights @ profiles)
    data = {"counts": counts, "weights": weights, "offset": np.log(profiles)}
    found = evaluate(device, {name: array.astype("f4") for name, array in data.items()})["logp"]
    exact = stats.multinomial(30_000_000, weights @ profiles).logpmf(counts)
    np.testing.assert_allclose(found, exact, rtol=0, atol=0.01)


@pytest.mark.parametrize("dispersion", [None, 1e-8, 1e-3, 1.0, 1e3])
@pytest.mark.parametrize(("depth", "spread"), [(30, 1), (1e9, 1), (1e3, 800)])
def test_extremes(device, depth, spread, dispersion):
    rng = np.random.default_rng(2)
    offset = rng.uniform(-1, 1, (3, 6)) * spread
    offset[0, :2] = -np.inf, spread
    data = {
        "counts": rng.multinomial(depth, [0.3, 0.3, 0.2, 0.1, 0.1, 0], 2).astype(float),
        "weights": np.array([[0.3, 0.7, 0.0], [0.3, 0.6, 0.1]]),
        "offset": offset,
    }
    if dispersion:
        data |= {"dispersion": np.array(dispersion), "exposure": np.full(2, 1.1 * depth)}
    expected = evaluate("cpu", data)
    for name, result in evaluate(device, data).items():
        np.testing.assert_allclose(result, expected[name], 1e-6, 1e-13 * depth, err_msg=name)


@pytest.mark.parametrize("genes", [300, 2000], ids=["one tile", "several"])
@pytest.mark.parametrize("value", [-1, 0, np.nan])
@pytest.mark.parametrize("name", ["counts", "weights", "dispersion", "exposure"])
def test_a_bad_sample_spares_the_rest(device, name, value, genes):
    data = problem(4, 2, genes, rank=2, dispersion=2)
    data[name].reshape(4, -1)[1, 0] = value
    results, expected = evaluate(device, data), evaluate("cpu", data)
    if np.isnan(value):
        results = {"logp": results["logp"], "latents": np.delete(results["latents"], 1, 0)}
        expected["latents"] = np.delete(expected["latents"], 1, 0)
    assert_same(results, expected)


@pytest.mark.parametrize("noise", [{}, {"dispersion": 0.1, "exposure": [7.0, 7.0, 0.0]}])
def test_features_that_no_present_source_has(device, noise):
    data = {
        "counts": [[3.0, 4, 0], [3, 4, 1], [0, 0, 0]],
        "weights": [[1.0, 0]] * 3,
        "offset": [[0, 0, -np.inf], [0.0, 0, 0]],
    }
    data = {name: np.array(value) for name, value in (data | noise).items()}
    assert_same(evaluate(device, data), evaluate("cpu", data))


@pytest.mark.parametrize("dispersion", [None, 1])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("shape", [(7, 3, 40), (7, 3, 2100), (2, 400, 9)], ids=str)
def test_samples_by_logarithms_beside_ordinary_ones(device, shape, dtype, dispersion):
    data = problem(*shape, rank=2, dispersion=dispersion)
    data["latents"][1::3] *= 60 if dtype == "float32" else 2000
    data = {name: array.astype(dtype) for name, array in data.items()}
    expected = evaluate("cpu", {name: array.astype("f8") for name, array in data.items()})
    assert_same(evaluate(device, data), expected, 1e-4 if dtype == "float32" else 1e-9)


@pytest.mark.parametrize("noise", [{}, {"poisson": True}, {"dispersion": 1}], ids=str)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("float64", 1e-9)])
@pytest.mark.parametrize("genes", [40, 3000], ids=["one tile", "several"])
def test_masks_and_profiles_in_and_out_of_range(device, genes, dtype, tolerance, noise):
    data = problem(7, 3, genes, rank=2, profiles=True, mask=True, **noise)
    data["latents"][1::3] = 40 if dtype == "float32" else 300
    data["basis"] = 1 + data["basis"] / 100  # so that no gradient dwarfs the others

    def converted(dtype):
        return {name: a if name == "mask" else a.astype(dtype) for name, a in data.items()}

    data = converted(dtype)
    assert_same(evaluate(device, data), evaluate("cpu", converted("float64")), tolerance)


@pytest.mark.parametrize("name", ["profiles", "dispersion"])
def test_a_mask_hides_no_negative_parameter(device, name):
    data = problem(4, 3, 40, rank=2, offset=3, dispersion=2, profiles=True, mask=True)
    data["mask"][1, 0], data[name].reshape(4, -1)[1, 0] = False, -1e-3
    results = evaluate(device, data)
    assert np.isfinite(results["logp"]).tolist() == [True, False, True, True]
    assert_same(results, evaluate("cpu", data))


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float64", 1e-10)])
@pytest.mark.parametrize("genes", [300, 2000])
def test_a_dispersion_that_is_data(device, genes, dtype, tolerance):
    data = {k: a.astype(dtype) for k, a in problem(5, 3, genes, rank=2, dispersion=1).items()}
    free = {name: pt.tensor(dtype=dtype, shape=data[name].shape) for name in ("weights", "offset")}
    logp = bo.ops.mixture_logp(**data | free, device=device)
    gradients = pytensor.grad(logp @ np.cos(np.arange(5)).astype(dtype), [*free.values()])
    step = pytensor.function([*free.values()], [logp, *gradients], mode=PYTHON)
    results = dict(zip(("logp", *free), step(*map(data.get, free)), strict=True))
    assert_same(results, evaluate("cpu", {k: a.astype("f8") for k, a in data.items()}), tolerance)


def test_a_step_has_few_launches_one_wait_and_no_allocation(device, gpu):
    costs = []
    for samples in (3, 200):
        data = problem(samples, 2, 200, rank=3)

        def step(data=data):
            data["latents"] += 0.01
            return evaluate(device, data, wanted=("weights", "latents"))

        step()
        costs.append(cost_of(gpu, step))
    for cost in costs:
        assert (cost["launches"], cost["waits"], cost["allocations"]) == (7, 1, 0)


@pytest.mark.parametrize("shape", [(300, 4, 640), (16, 2, 60_000), (10_000, 2, 500)], ids=str)
def test_usual_wide_and_tall_problems_fill_a_card(device, monkeypatch, shape):
    data, wanted, groups = problem(*shape, rank=2), ("weights", "latents"), {}
    evaluate(device, problem(1, 2, 3, rank=2), wanted=wanted)
    launch = Kernels.launch_by_name

    def noting(kernels, name, count, arguments):
        groups[name] = count
        launch(kernels, name, count, arguments)

    monkeypatch.setattr(Kernels, "launch_by_name", noting)
    assert_same(evaluate(device, data, wanted=wanted), evaluate("cpu", data, wanted=wanted))
    over_counts = [groups[name] for name in ("exponentiate", "score_counts", "pull_back")]
    assert min(over_counts) >= 132  # the multiprocessors of an H100


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float64", 1e-10)])
@pytest.mark.parametrize(
    "layout",
    [
        {"rank": 16, "basis": 3, "dispersion": 1},
        {"rank": 17, "offset": 3, "dispersion": 2},
        {"rank": 9, "profiles": True, "mask": True},
    ],
    ids=str,
)
def test_the_widest_tiles(device, monkeypatch, layout, dtype, tolerance):
    """Only a very large problem has them, unless a single group counts as a full card."""
    monkeypatch.setattr(launches, "FULL_CARD", 1)
    data = problem(35, 3, 4500, **layout)
    data = {name: a if name == "mask" else a.astype(dtype) for name, a in data.items()}
    exact = {name: a if name == "mask" else a.astype("f8") for name, a in data.items()}
    assert_same(evaluate(device, data), evaluate("cpu", exact), tolerance)


@pytest.mark.parametrize("dispersion", [1e-9, 1e-5, 1e-2, 0.4, 3.0, 1e4])
@pytest.mark.parametrize("mean", [0.3, 4.0, 300.0, 1e6])
def test_a_sampled_dispersion_keeps_its_digits_in_float32(device, mean, dispersion):
    """With one gene a sample, no sum hides a count's error."""
    rng = np.random.default_rng(0)
    means = mean * rng.uniform(0.5, 2, 50)
    data = {
        "counts": rng.poisson(means * rng.gamma(1 / dispersion, dispersion, 50))[:, None],
        "weights": np.ones((50, 1)),
        "offset": np.zeros((1, 1)),
        "dispersion": np.full((50, 1), dispersion),
        "exposure": means,
    }
    data = {name: array.astype("f4") for name, array in data.items()}
    results = evaluate(device, data)
    expected = evaluate("cpu", {name: array.astype("f8") for name, array in data.items()})
    # Rounding a mean to float32 moves logp by its slope along the mean's logarithm, times 1e-7.
    allowed = 1e-6 * (np.abs(expected["logp"]).max() + np.abs(expected["weights"]).max())
    np.testing.assert_allclose(results["logp"], expected["logp"], 0, allowed)
    # Along the logarithm of the dispersion, as a sampler moves it.
    found, exact = (dispersion * both["dispersion"] for both in (results, expected))
    np.testing.assert_allclose(found, exact, 1e-5, 1e-6)


def test_results_repeat_bit_for_bit(device):
    data = problem(40, 3, 1500, rank=3, dispersion=1)
    first = evaluate(device, data)
    evaluate(device, problem(40, 3, 1500, rank=3, dispersion=1, seed=1))
    assert_same(evaluate(device, data), first, tolerance=0)


@pytest.mark.parametrize(("offset", "basis", "dispersion"), [(1, 2, 0), (2, 3, 1), (3, 3, 2)])
def test_work_that_does_not_fit_is_split(device, gpu, monkeypatch, offset, basis, dispersion):
    data = problem(23, 2, 300, 3, offset, basis, dispersion)
    evaluate(device, data)
    whole = cost_of(gpu, lambda: evaluate(device, data))
    held = 2 * sum(array.nbytes for array in data.values())
    forget_steps(gpu)
    monkeypatch.setattr(gpu.device, "capacity", held + 120_000)
    results = evaluate(device, data)
    split = cost_of(gpu, lambda: results.update(evaluate(device, data)))
    assert split["launches"] > 2 * whole["launches"]
    assert split["waits"] == 1
    assert_same(results, evaluate("cpu", data))


def test_data_that_do_not_fit_are_refused_with_their_sizes(device, gpu, monkeypatch):
    data = problem(50, 2, 1001)
    evaluate(device, problem(1, 2, 3))
    with monkeypatch.context() as patch:
        patch.setattr(gpu.device, "capacity", 100_000)
        with pytest.raises(DeviceError, match=r"needs 4\d\d.\d kB.* 100.0 kB in all"):
            evaluate(device, data)
    assert_close(evaluate(device, data)["logp"], reference.logp(**data), 1e-10)

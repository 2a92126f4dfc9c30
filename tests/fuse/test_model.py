"""What a user can do with a fused model, and what fuse leaves alone."""

import logging

import cloudpickle
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.graph.traversal import toposort

import bayesops as bo
from bayesops.ops.framework.base import FusedOp
from bayesops.ops.rowwise.cpu import kernel_for
from bayesops.ops.rowwise.op import listing_of
from tests.fuse.helpers import (
    PYTHON,
    assert_close,
    assert_same_density,
    density,
    kernels_in,
    points,
    start_of,
)

FREE = ["spread", "effect", "slope"]


def counts_model(rows=1000, x=None, initval=None):
    """One formula, so that these tests share a kernel."""
    rng = np.random.default_rng(0)
    x, group = rng.normal(size=rows) if x is None else x, rng.integers(3, size=rows)
    counts = rng.poisson(np.exp(0.5 * x + 0.3 * group))
    with pm.Model(coords={"group": list("abc"), "row": range(rows)}) as model:
        effect = pm.Normal("effect", 0, pm.HalfNormal("spread", initval=initval), dims="group")
        eta = effect[group] + pm.Normal("slope") * pm.Data("x", x, dims="row")
        pm.Poisson("y", pm.Deterministic("rate", pt.exp(eta)), observed=counts, dims="row")
    return model


@pytest.fixture(scope="module")
def pair():
    model = counts_model(initval=0.7)
    return bo.fuse(model), model


@pytest.fixture
def messages(caplog):
    caplog.set_level(logging.INFO, "pymc")
    return caplog


def test_it_has_the_same_variables(pair):
    fused, model = pair
    assert kernels_in(fused) and not kernels_in(model)
    assert list(fused.named_vars) == list(model.named_vars)
    assert [v.name for v in fused.value_vars] == [v.name for v in model.value_vars]
    assert (fused.coords, fused.named_vars_to_dims) == (model.coords, model.named_vars_to_dims)
    np.testing.assert_equal(start_of(fused), start_of(model))


def test_it_keeps_the_data_of_the_call():
    with counts_model() as model:
        fused, point = bo.fuse(), next(points(model, [1]))
        before = density(model)(point)
        pm.set_data({"x": np.zeros(1000)})
    assert_close(density(fused)(point), before)
    with pytest.raises(bo.InputError, match="fuse again"):
        pm.set_data({"x": np.zeros(1000)}, model=fused)


def test_it_pickles(pair):
    copy = cloudpickle.loads(cloudpickle.dumps(pair[0]))
    assert kernels_in(copy)
    assert_same_density(copy, pair[1])


def test_the_value_and_the_gradient_take_one_pass(pair):
    logp, values = pair[0].logp(), pair[0].value_vars
    function = pytensor.function(values, [logp, *pytensor.grad(logp, values)], mode=PYTHON)
    assert (
        sum(isinstance(node.op, FusedOp) for node in toposort(function.maker.fgraph.outputs)) == 1
    )


def test_identical_rows_are_merged(messages):
    model = counts_model(5000, x=np.tile([0.1, 0.7], 2500))
    fused = bo.fuse(model)
    columns = [model["x"].get_value(), np.random.default_rng(0).integers(3, size=5000)]
    distinct = len(set(zip(*columns, model.rvs_to_values[model["y"]].data, strict=True)))
    assert f"Fused 'y': 5,000 rows, {distinct} of them distinct." in messages.text
    assert_same_density(fused, model)


def test_any_number_of_threads_gives_the_same_bits():
    model = counts_model(330_001)
    evaluate, point = density(bo.fuse(model)), next(points(model, [0.3]))
    expected = evaluate(point)
    assert_close(expected, density(model)(point))
    for threads in (2, 3):
        previous = bo.set_num_threads(threads)
        try:
            np.testing.assert_equal(evaluate(point), expected)
        finally:
            bo.set_num_threads(previous)


def test_a_second_run_compiles_no_kernel(pair):
    (op,) = kernels_in(pair[0])
    density(pair[0])(start_of(pair[0]))
    kernel_for.cache_clear()  # as in a new process
    other_data = bo.fuse(counts_model(1500))
    density(other_data)(start_of(other_data))
    statistics = kernel_for(listing_of(op.steps, True)).stats
    assert statistics.cache_hits and not statistics.cache_misses


def few_rows(b):
    pm.Normal("y", b * np.arange(3.0), observed=np.ones(3))


def only_arithmetic(b):
    pm.Normal("y", b * np.arange(20_000.0), observed=np.ones(20_000))


def no_rows(b):
    pm.Normal("y", b * np.zeros(0), observed=np.zeros(0))


def unknown_function(b):
    pm.Potential("y", pt.gammainc(2, pt.exp(b * np.linspace(0, 1, 500))))


def minibatch(b):
    x, y = pm.Minibatch(np.arange(500.0), np.ones(500), batch_size=200)
    pm.Normal("y", b * x, observed=y, total_size=500)


def data_from_outside(b):
    x = pm.Data("x", np.linspace(0, 1, 5000))
    pm.CustomDist("y", b, logp=lambda value, b: -pt.softplus(value - b * x), observed=np.ones(5000))


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (few_rows, "no faster on its 3 rows"),
        (only_arithmetic, "no faster on its 20,000 rows"),
        (no_rows, "it has no rows"),
        (unknown_function, "there is no kernel for gammainc"),
        (minibatch, "pm.Minibatch"),
        (data_from_outside, "reads the data 'x' from outside the distribution"),
        (lambda b: pm.Potential("y", -(b**2)), "not a sum over rows"),
    ],
)
def test_it_says_why_a_term_is_left(build, reason, messages):
    with pm.Model():
        build(pm.Normal("b"))
        assert not kernels_in(bo.fuse())
    assert "Left 'y' as it was" in messages.text
    assert reason in messages.text


@pytest.mark.slow
def test_second_derivatives(pair):
    point = next(points(pair[1], [0.3]))

    def curvature(model):
        slope = pytensor.grad(model.logp(), model.rvs_to_values[model["slope"]])
        parts = pytensor.grad(slope, model.value_vars, disconnected_inputs="ignore")
        row = pt.concatenate([part.ravel() for part in parts])
        return model.compile_fn(row, inputs=model.value_vars, mode=PYTHON)(point)

    found, expected = map(curvature, pair)
    np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-12)


@pytest.mark.extra
@pytest.mark.parametrize("mode", ["NUMBA", "JAX"])
def test_linkers(mode):
    model = counts_model(20_000)
    assert_same_density(bo.fuse(model), model, mode=mode)


@pytest.mark.extra
def test_float32():
    with pytensor.config.change_flags(floatX="float32"):
        model = counts_model()
        fused = bo.fuse(model)
        assert kernels_in(fused)
        assert fused.logp().dtype == model.logp().dtype
        assert_same_density(fused, model, points(model, [0.3]), tolerance=1e-3)


@pytest.mark.extra
@pytest.mark.parametrize("sampler", ["nutpie", "pymc"])
def test_sampling_prediction_and_pointwise_terms(sampler):
    model = counts_model(10_000)
    options = {"progressbar": False, "random_seed": 1}
    with bo.fuse(model):
        idata = pm.sample(
            200, tune=300, chains=2, cores=2, nuts_sampler=sampler, var_names=FREE, **options
        )
        few = idata.isel(draw=slice(5), missing_dims="ignore")
        predicted = pm.sample_posterior_predictive(few, **options).posterior_predictive
        ours = pm.compute_log_likelihood(few, extend_inferencedata=False, progressbar=False)
    with model:
        theirs = pm.compute_log_likelihood(few, extend_inferencedata=False, progressbar=False)
    assert idata.posterior["slope"].mean() == pytest.approx(0.5, abs=0.03)
    assert predicted["y"].dims == ours["y"].dims == ("chain", "draw", "row")
    np.testing.assert_allclose(ours["y"], theirs["y"], rtol=1e-9)
    np.testing.assert_array_equal(idata.constant_data["x"], model["x"].get_value())

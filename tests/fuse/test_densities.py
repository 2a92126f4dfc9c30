"""A fused model has plain PyMC's log-density and gradient."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bayesops as bo
from tests.fuse.helpers import (
    assert_close,
    assert_same_density,
    density,
    kernels_in,
    points,
    start_of,
)
from tests.fuse.models import LIKELIHOODS, PREDICTORS, factors, linear, regression, simulate

MARKS = {
    "negative binomial": (),
    **dict.fromkeys(["ordered logistic", "censored weibull", "summed potential"], pytest.mark.slow),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=MARKS.get(name, pytest.mark.extra)) for name in LIKELIHOODS]
)
def test_each_likelihood_is_fused(name):
    predictor = PREDICTORS[list(LIKELIHOODS).index(name) % len(PREDICTORS)]
    if name in ("log-normal", "laplace"):  # too cheap to be worth a kernel with a simple predictor
        predictor = factors
    model = regression(name, predictor)
    fused = bo.fuse(model)
    assert kernels_in(fused)
    assert_same_density(fused, model, points(model, (0, 0.3, 1, 1, 3)))


def check_random_model(likelihood, predictors, rows, seed):
    def predictor(data):
        parts = []
        for number, part in enumerate(predictors):
            with pm.Model(f"part{number}"):
                parts.append(part(data))
        return sum(parts)

    model = regression(likelihood, predictor, simulate(rows, seed))
    assert_same_density(bo.fuse(model), model, points(model, (0.1, 0.5, 1), seed))


random_models = given(
    st.sampled_from(sorted(LIKELIHOODS)),
    st.lists(st.sampled_from(PREDICTORS), min_size=1, max_size=2),
    st.sampled_from([3000, 1, 640, 2049, 8000]),
    st.integers(0, 1000),
)
test_random_models = pytest.mark.slow(settings(max_examples=3)(random_models(check_random_model)))
test_many_random_models = pytest.mark.extra(random_models(check_random_model))


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("logit", marks=pytest.mark.slow),
        *(
            pytest.param(name, marks=pytest.mark.extra)
            for name in (
                *("poisson", "negative binomial", "probit", "student", "ordered logistic"),
                *("censored normal", "censored weibull", "zero-inflated poisson", "categorical"),
            )
        ),
    ],
)
def test_the_tails(name):
    model = regression(name, linear)
    start = start_of(model) | {"beta": np.array([0.3, -0.2, 0.1])}
    far = (-1e4, -800, -300, -40, -12, 12, 40, 300, 800, 1e4, np.inf, np.nan)
    at = [start | {"intercept": np.array(float(x))} for x in far]
    assert_same_density(bo.fuse(model), model, at)


@pytest.mark.parametrize(
    ("rate", "intercepts"),
    [
        pytest.param(lambda eta, t: t * pt.exp(eta), (-740, -720), marks=pytest.mark.slow),
        pytest.param(lambda eta, t: t / pt.exp(-eta), (-700, 500), marks=pytest.mark.extra),
    ],
    ids=["product", "quotient"],
)
def test_an_exponential_cancels_out_of_a_gradient(rate, intercepts):
    """The rate's reciprocal, or its square, is beyond the largest float."""
    d = simulate()
    with pm.Model() as model:
        pm.Poisson("y", rate(linear(d), pm.HalfNormal("level") * (1 + d.share)), observed=d.count)
    fused, start = bo.fuse(model), start_of(model) | {"beta": np.array([0.3, -0.2, 0.1])}
    ours, theirs = density(fused), density(model)
    assert kernels_in(fused)
    for intercept in (0, *intercepts):
        point = start | {"intercept": np.array(float(intercept))}
        assert np.isfinite(np.hstack(theirs(point))).all()
        assert_close(ours(point), theirs(point), 1e-6)  # a subnormal rate has few digits


@pytest.mark.parametrize(
    ("dtype", "is_fused", "tolerance"),
    [
        ("float16", False, 1e-9),
        pytest.param("float32", True, 1e-5, marks=pytest.mark.extra),
        pytest.param("int32", True, 1e-9, marks=pytest.mark.extra),
    ],
)
def test_a_cast_of_each_row_counts_unless_it_only_rounds_to_float32(dtype, is_fused, tolerance):
    d = simulate()
    with pm.Model() as model:
        eta = linear(d)
        pm.StudentT("y", nu=4, mu=eta + (3 * eta).astype(dtype), observed=d.real)
    fused = bo.fuse(model)
    assert bool(kernels_in(fused)) == is_fused
    assert_same_density(fused, model, tolerance=tolerance)


@pytest.mark.parametrize("check_bounds", [True, pytest.param(False, marks=pytest.mark.extra)])
def test_one_invalid_row_gives_what_pymc_gives(check_bounds):
    x = np.linspace(0, 1, 4000)
    with pm.Model(check_bounds=check_bounds) as model:
        pm.Poisson("y", pm.Normal("a") + pm.Normal("b") * x, observed=np.arange(4000) % 3)
    fused = bo.fuse(model)
    at = [{"a": np.array(1.0), "b": np.array(b)} for b in (0.5, -0.999, -1.0, -1.001)]
    assert kernels_in(fused)
    assert_same_density(fused, model, at)
    assert (density(fused)(at[-1])[0] == -np.inf) == check_bounds


def coupled_rows(d):
    eta = linear(d)
    pm.Poisson("y", pt.exp((eta - eta.mean()).cumsum() / 100), observed=d.count)


def discrete_parameters(d):
    means = pm.Normal("means", shape=2)[pm.Bernoulli("class", 0.5, shape=d.rows)]
    pm.StudentT("y", nu=pm.Poisson("nu", 4) + 1, mu=means + linear(d), observed=d.real)


def missing_values(d):
    with pytest.warns(pm.exceptions.ImputationWarning):
        pm.StudentT("y", nu=4, mu=linear(d), observed=np.where(d.flag, np.nan, d.real))


def a_table(d):
    logits = pm.Normal("person", shape=(800, 1)) - pm.Normal("item", shape=10)
    pm.Bernoulli("y", logit_p=logits, observed=d.flag.reshape(800, 10))


def paired_comparisons(d):
    skill = pm.Normal("skill", shape=11)
    pm.Bernoulli("y", logit_p=skill[d.group] - skill[-d.item] + skill[0], observed=d.flag)


def a_dropped_sum(d):
    total = pm.logp(pm.Gamma.dist(pm.Normal("a") + d.x, 1), d.positive).sum()
    pm.Potential("y", pt.maximum(total, -1e6))


def named_dims(d):
    import pymc.dims as pmd

    pm.modelcontext(None).add_coord("row", range(d.rows))
    mean = pmd.Normal("b") * pmd.Data("x", d.x, dims="row")
    observed = pmd.as_xtensor(d.real, dims=["row"])
    pmd.StudentT("y", nu=4, mu=mean, sigma=pmd.HalfNormal("s"), observed=observed)


def nanoseconds(d):
    times = 1_700_000_000_000_000_000 + np.arange(d.rows)
    is_later = times >= times[0] + pm.DiscreteUniform("change", 0, d.rows)
    pm.Poisson("y", pt.exp(pt.switch(is_later, pm.Normal("a"), linear(d))), observed=d.count)


def integers_that_wrap_around(d):
    unsigned = pt.as_tensor(d.level.astype("uint8")) - (d.x > pm.Normal("knot"))
    short = pm.Poisson("k", 60_000).astype("int32") * (30_000 * d.count).astype("int32")
    LIKELIHOODS["negative binomial"](linear(d) + unsigned / 300 + (short < 0), d)


def a_total_size_and_narrow_negative_indices(d):
    effects = pm.Normal("effects", shape=(7, 11))[(d.group - 7).astype("int8"), -d.item]
    pm.Poisson("y", pt.exp(effects + linear(d)), observed=d.count, total_size=12_345)


@pytest.mark.parametrize(
    "build",
    [
        *(
            pytest.param(f, marks=pytest.mark.slow)
            for f in (nanoseconds, integers_that_wrap_around)
        ),
        *(
            pytest.param(f, marks=pytest.mark.extra)
            for f in (
                coupled_rows,
                discrete_parameters,
                missing_values,
                a_table,
                paired_comparisons,
                a_dropped_sum,
                named_dims,
                a_total_size_and_narrow_negative_indices,
            )
        ),
    ],
)
def test_other_shapes_of_model(build):
    with pm.Model() as model:
        build(simulate())
    fused = bo.fuse(model)
    assert kernels_in(fused)
    assert_same_density(fused, model)


@pytest.mark.parametrize(
    ("formula", "family"),
    [
        pytest.param("flag ~ x + (x|group) + (1|item)", "bernoulli", marks=pytest.mark.slow),
        pytest.param(
            "count ~ bs(x, df=4) + (1|group)", "negativebinomial", marks=pytest.mark.extra
        ),
        pytest.param("real ~ x * C(item)", "t", marks=pytest.mark.extra),
        pytest.param("level ~ x + flag", "cumulative", marks=pytest.mark.extra),
        pytest.param("level ~ x + (1|group)", "categorical", marks=pytest.mark.extra),
        pytest.param("share ~ x + (1|group)", "beta", marks=pytest.mark.extra),
    ],
)
def test_bambi(formula, family):
    import bambi
    import pandas as pd

    table = pd.DataFrame({k: v for k, v in vars(simulate()).items() if np.ndim(v) == 1})
    table = table.astype({"flag": int, "level": pd.CategoricalDtype(ordered=True)})
    built = bambi.Model(formula, table, family=family)
    built.build()
    fused = bo.fuse(built.backend.model)
    assert kernels_in(fused)
    assert_same_density(fused, built.backend.model)

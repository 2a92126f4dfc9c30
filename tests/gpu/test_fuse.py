"""Fused models on a device, against plain PyMC."""

import numpy as np
import pymc as pm
import pytest

import bayesops as bo
from tests.fuse.helpers import PYTHON, assert_same_density, density, kernels_in, points
from tests.fuse.models import factors, intercepts, nonlinear, regression, repeated_rows, simulate
from tests.fuse.test_functions import check_function
from tests.gpu.tools import cost_of

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def pair(device):
    model = regression("negative binomial", intercepts, simulate(1000))
    return bo.fuse(model, device=device), model


def test_the_density_and_its_gradient(pair, device):
    assert [op.device for op in kernels_in(pair[0])] == [device]
    assert_same_density(*pair)


def test_the_data_stay_on_the_card_and_sums_repeat(pair, gpu):
    evaluate, (first, second) = density(pair[0]), points(pair[1], (0.3, 1))
    expected = evaluate(first)
    cost = cost_of(gpu, lambda: evaluate(second))
    assert 0 < cost["bytes uploaded"] < 2000  # one column takes 8,000
    assert cost["waits"] == 1
    np.testing.assert_equal(evaluate(first), expected)


@pytest.mark.extra
@pytest.mark.parametrize(
    ("name", "predictor"),
    [
        ("ordered logistic", factors),
        ("censored normal", nonlinear),
        ("zero-inflated poisson", repeated_rows),
        ("beta", intercepts),
    ],
)
def test_other_models(device, name, predictor):
    model = regression(name, predictor)
    assert_same_density(bo.fuse(model, device=device), model)


@pytest.mark.extra
@pytest.mark.parametrize("name", ["log1mexp", "erfcx", "gammaln"])
def test_functions(device, name):
    check_function(name, device)


@pytest.mark.extra
def test_one_invalid_row_and_the_value_alone(device):
    with pm.Model() as model:
        pm.Poisson("y", 1 + pm.Normal("b") * np.linspace(0, 1, 400), observed=np.arange(400) % 2)
    at = [{"b": np.array(b)} for b in (0.5, -1.001, -0.5)]
    fused = bo.fuse(model, device=device)
    assert_same_density(fused, model, at)
    found, expected = (list(map(m.compile_logp(mode=PYTHON), at)) for m in (fused, model))
    np.testing.assert_allclose(found, expected, rtol=1e-9)
    assert found[1] == -np.inf


@pytest.mark.extra
def test_nuts(device):
    x = np.linspace(-1, 1, 2000)
    with pm.Model() as model:
        counts = np.random.default_rng(0).poisson(np.exp(2 * x))
        pm.Poisson("y", pm.math.exp(pm.Normal("b") * x), observed=counts)
    with bo.fuse(model, device=device):
        idata = pm.sample(50, tune=100, chains=2, cores=2, random_seed=1, quiet=True)
    assert idata.posterior["b"].mean() == pytest.approx(2, abs=0.06)


def test_fusing_nothing_is_an_error(device):
    with pm.Model():
        pm.Potential("y", -(pm.Normal("b") ** 2))
        with pytest.raises(bo.InputError, match=r"Nothing in this model.*not a sum over rows"):
            bo.fuse(device=device)

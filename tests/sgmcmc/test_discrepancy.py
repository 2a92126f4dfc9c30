import arviz as az
import numpy as np
import pymc as pm
import pytest

import bayesops as bo
from tests.sgmcmc.helpers import minibatch_regression, regression, regression_data, sample


@pytest.fixture(scope="module")
def model():
    with pm.Model() as model:
        pm.Normal("x", 1, 2)
        pm.Gamma("rate", 5, 1)
    return model


def draws(count, shift=0.0, scale=1.0, shape=5):
    rng = np.random.default_rng(0)
    x, rate = rng.normal(1 + 2 * shift, 2 * scale, (1, count)), rng.gamma(shape, size=(1, count))
    return az.from_dict({"posterior": {"x": x, "rate": rate}})


def test_it_equals_the_stein_operator_applied_by_finite_differences(model):
    idata = draws(7)
    x, rate = (idata.posterior[name].values[0] for name in ("x", "rate"))
    points, scores = np.c_[x, np.log(rate)], np.c_[(1 - x) / 4, 5 - rate]
    points, scores = points / points.std(0), scores * points.std(0)

    def k(a, b):
        return (1 + ((a[:, None] - b) ** 2).sum(-1) / 2) ** -0.5

    total, h = 0, 1e-4
    for axis, e in enumerate(h * np.eye(2)):
        score = scores[:, axis]
        left = [(points + e, 0.5 / h), (points - e, -0.5 / h), (points, score)]
        for a, u in left:
            for b, v in left:
                total += (np.reshape(u, (-1, 1)) * k(a, b) * v).mean()
    found = bo.kernel_stein_discrepancy(idata, model=model)
    np.testing.assert_allclose(found, np.sqrt(total), rtol=1e-5)


def test_it_falls_for_exact_draws_and_not_for_biased_ones(model):
    def discrepancy(count, relative=False, **bias):
        return bo.kernel_stein_discrepancy(draws(count, **bias), model=model, relative=relative)

    assert discrepancy(1000) < discrepancy(30) / 2
    assert 0.5 < discrepancy(1000, relative=True) < 1.5
    for bias in (dict(shift=0.3), dict(scale=1.3), dict(scale=0.7), dict(shape=6)):
        assert discrepancy(1000, relative=True, **bias) > 2.5


def test_it_uses_all_rows_of_a_minibatch():
    data = regression_data()
    batched = minibatch_regression(*data)
    idata = sample(batched)
    with batched:
        found = bo.kernel_stein_discrepancy(idata.posterior, relative=True)
    full = bo.kernel_stein_discrepancy(idata, model=regression(*data), relative=True)
    assert found == pytest.approx(full) and found < 2


@pytest.mark.parametrize(
    "posterior, message",
    [
        (dict(x=np.ones((1, 3))), "lacks.*'rate'"),
        (dict(x=np.ones((1, 1)), rate=np.ones((1, 1))), "at least two"),
        (dict(x=np.ones((1, 3)), rate=-np.ones((1, 3))), "'rate' is not finite"),
        (dict(x=np.ones((1, 3, 2)), rate=np.ones((1, 3))), "model's shapes"),
    ],
)
def test_draws_that_do_not_fit_the_model(model, posterior, message):
    with pytest.raises(bo.InputError, match=message):
        bo.kernel_stein_discrepancy(az.from_dict({"posterior": posterior}), model=model)

"""SGLD and SGHMC under pm.sample."""

import cloudpickle
import numpy as np
import pymc as pm
import pytest
from scipy import special

import bayesops as bo
from tests.sgmcmc.helpers import (
    assert_matches,
    exact_regression,
    minibatch_regression,
    pooled,
    regression,
    regression_data,
)

DATA = regression_data()
QUICK = dict(tune=300, chains=2, random_seed=1, progressbar=False, compute_convergence_checks=False)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("method", ["SGLD", "SGHMC"])
def test_chains_are_calibrated_independent_and_repeatable(method):
    with minibatch_regression(*DATA):
        step = getattr(bo, method)()
        serial, forked = (pm.sample(step=step, cores=cores, **QUICK) for cores in (1, 2))
    beta = serial.posterior["beta"].values
    assert_matches(pooled(serial, "beta"), *exact_regression(*DATA))
    np.testing.assert_allclose(beta, forked.posterior["beta"], rtol=1e-6)
    assert abs(np.corrcoef(beta[..., 0])[0, 1]) < 0.15
    assert {"lp", "step_size", "n_steps", "diverging"} <= set(serial.sample_stats.data_vars)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["SGLD", "SGHMC"])
def test_beside_a_sampler_of_a_discrete_variable(method):
    y = np.random.default_rng(0).normal(0.4, 1.22, 200)
    scales = np.array([1.0, 1.4])
    with pm.Model(coords={"row": np.arange(y.size)}):
        wide, mu = pm.Bernoulli("wide", 0.5), pm.Normal("mu")
        pm.Normal("y", mu, 1 + 0.4 * wide, observed=y, dims="row")
        step = getattr(bo, method)([mu], batch_dim="row", batch_size=20)
        idata = pm.sample(2000, step=step, cores=1, **QUICK)

    grid = np.linspace(-1, 2, 3000)
    misfit = ((y - grid[:, None]) ** 2).sum(1)[:, None] / scales**2
    joint = special.softmax(-(grid[:, None] ** 2 + misfit) / 2 - y.size * np.log(scales))
    mean = grid @ joint.sum(1)
    assert_matches(pooled(idata, "mu"), mean, np.sqrt((grid - mean) ** 2 @ joint.sum(1)))
    assert 0.05 < joint[:, 1].sum() < 0.95
    assert abs(idata.posterior["wide"].mean() - joint[:, 1].sum()) < 0.04


def test_tuning_follows_the_other_variables():
    """sigma starts at 1 and settles near 0.01, so mu's curvature grows 10,000-fold."""
    y = np.random.default_rng(0).normal(3, 0.01, 200)
    with pm.Model():
        mu, sigma = pm.Flat("mu"), pm.HalfNormal("sigma")
        pm.Normal("y", mu, sigma, observed=y)
        idata = pm.sample(step=[bo.SGLD([mu]), pm.Slice([sigma])], cores=1, **QUICK)
    assert_matches(pooled(idata, "mu"), y.mean(), y.std() / np.sqrt(196))


def test_a_pickled_step_and_a_saved_state_continue_alike():
    with regression(*DATA) as model:
        step = bo.SGHMC(batch_dim="row", batch_size=100, smoothing={"beta": 0.5}, rng=0)
    point, _ = step.step(model.initial_point())
    state, copy = step.sampling_state, cloudpickle.loads(cloudpickle.dumps(step))
    expected = step.step(point)[0]["beta"]
    step.sampling_state = state
    for continued in (step, copy):
        np.testing.assert_array_equal(continued.step(point)[0]["beta"], expected)


def test_a_step_follows_new_data():
    x, y = DATA
    with pm.Model(coords={"row": np.arange(len(y))}):
        beta = pm.Normal("beta", shape=3)
        pm.Normal("y", x @ beta, 1, observed=pm.Data("data", y), dims="row")
        step = bo.SGLD(batch_dim="row", batch_size=100)
        pm.set_data({"data": -y})
        idata = pm.sample(step=step, cores=1, **QUICK)
    assert_matches(pooled(idata, "beta"), *exact_regression(x, -y))


def test_noisy_steps_warn():
    with regression(*DATA), pytest.warns(UserWarning, match="Gradient noise inflates"):
        step = bo.SGLD(batch_dim="row", batch_size=100, step_size=0.2, control_variates=False)
        pm.sample(10, step=step, cores=1, **QUICK)


def test_discrete_variables_are_refused():
    with pm.Model(), pytest.raises(bo.InputError, match="'k' is discrete"):
        pm.Normal("x", pm.Poisson("k", 2))
        bo.SGLD()

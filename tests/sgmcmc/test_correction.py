"""A run at the defaults notices wrong draws, and replaces them."""

import logging
import re

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from pymc.exceptions import SamplingError
from scipy import stats

import bayesops as bo
from bayesops.sgmcmc import diagnostics, stein_check
from bayesops.sgmcmc.tuning import centred
from tests.sgmcmc.helpers import (
    assert_matches,
    exact_regression,
    pooled,
    regression,
    regression_data,
    sample,
)

DATA = regression_data()
NOISY = dict(batch_dim="row", batch_size=20, control_variates=False)


@pytest.fixture(scope="module")
def model():
    return regression(*DATA)


def test_a_model_without_batches_is_sampled_exactly(model):
    idata = sample(model)
    found = idata.sample_stats.attrs
    assert (found["method"], found["check"], found["corrections"]) == ("nuts", "passed", "")
    assert sample(model, thin=3).sample_stats.attrs["method"] == "sgld"


@pytest.mark.parametrize("work_of_nuts, method", [(np.inf, "sgld"), (0, "nuts")])
def test_noisy_draws_are_replaced(model, monkeypatch, caplog, work_of_nuts, method):
    """Tuning is made to allow far too much noise, and the cheaper remedy is taken."""
    monkeypatch.setattr(centred, "_NOISE_IF_GAUSSIAN", 0.4)
    monkeypatch.setattr(centred.exact, "work_per_draw", lambda *_: work_of_nuts)
    with caplog.at_level(logging.INFO, "pymc"):
        idata, again = (sample(model, cores=cores, **NOISY) for cores in (1, 2))
    assert_matches(pooled(idata, "beta"), *exact_regression(*DATA))
    np.testing.assert_array_equal(idata.posterior["beta"], again.posterior["beta"])
    found = idata.sample_stats.attrs
    assert (found["method"], found["check"]) == (method, "passed")
    assert "since the sd of 'beta' is off by +" in found["corrections"].replace("on average, ", "")
    assert found["corrections"] in caplog.messages
    assert re.findall(r"Method: (\w+)", caplog.text)[-1] == method


@pytest.mark.slow
@pytest.mark.parametrize("work_of_nuts", [np.inf, 0])
def test_a_step_method_corrects_itself_before_its_first_draw(model, monkeypatch, work_of_nuts):
    monkeypatch.setattr(centred, "_NOISE_IF_GAUSSIAN", 0.8)
    monkeypatch.setattr(centred.exact, "work_per_draw", lambda *_: work_of_nuts)
    with model:
        options = dict(chains=1, random_seed=1, progressbar=False, compute_convergence_checks=False)
        idata = pm.sample(2000, tune=200, step=bo.SGLD(**NOISY), **options)
    assert_matches(pooled(idata, "beta"), *exact_regression(*DATA), sd_tolerance=0.15)
    assert (idata.sample_stats["exact"] == (work_of_nuts == 0)).all()


def test_a_given_step_is_left_alone(model):
    with pytest.warns(UserWarning, match="Gradient noise inflates"):
        found = sample(model, step_size=0.1, **NOISY).sample_stats.attrs
    assert (found["method"], found["check"], found["corrections"]) == ("sgld", "skipped", "")


def test_draws_that_no_remedy_mends_are_refused(model, monkeypatch):
    judge = stein_check.find_fault
    monkeypatch.setattr(stein_check, "find_fault", lambda t, f, x, n: judge(t, f, x + x.std(), n))
    monkeypatch.setattr("bayesops.sgmcmc.tuning.exact.tune", lambda chains, *_: overstep(chains))

    def overstep(chains):
        for chain in chains:
            chain.step_adaptation[:] = np.log(3.0)

    with pytest.raises(SamplingError, match="The draws are wrong: the mean of 'beta'") as caught:
        sample(model, 200)
    assert caught.value.idata.posterior.sizes["draw"] == 200


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, dict(method="sghmc")], ids=str)
def test_a_hard_boundary(options):
    with pm.Model() as model:
        pm.Potential("wall", pt.switch(pm.Normal("x") < 1, 0, -np.inf))
    with pytest.warns(UserWarning, match="a hard boundary, gradients cannot judge it"):
        idata, truth = sample(model, 3000, **options), stats.truncnorm(-np.inf, 1)
    assert_matches(pooled(idata, "x"), truth.mean(), truth.std())
    found = idata.sample_stats.attrs
    assert (found["method"], found["check"]) == ("nuts", "inconclusive")


@pytest.mark.slow
def test_nuts_has_no_bias_in_the_tails():
    shapes = np.array([0.5, 1, 5])
    with pm.Model() as model:
        pm.Gamma("x", shapes, 1)
    uniform = stats.gamma(shapes).cdf(pooled(sample(model, 50_000), "x"))
    for level in (0.01, 0.2, 0.5, 0.8, 0.99):
        error = 4 * np.sqrt(level * (1 - level) / 20_000)  # if a fifth of the draws count
        np.testing.assert_allclose((uniform < level).mean(0), level, atol=error)


def test_the_forecast_leaves_out_compiling(monkeypatch, caplog):
    clock = iter([30.0, 32.0])
    monkeypatch.setattr(diagnostics, "perf_counter", lambda: next(clock))
    report = diagnostics.forecasting(lambda done: None)
    with caplog.at_level(logging.INFO, "pymc"):
        for done in (0.001, 0.011, 0.051, 0.5, 1.0):
            report(done)
    assert caplog.messages == ["Sampling should take about 40 s."]

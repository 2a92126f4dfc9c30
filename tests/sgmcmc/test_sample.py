"""sample_sgmcmc as its users meet it."""

import logging
import signal
import warnings

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pymc.dims as pmd
import pytensor
import pytensor.tensor as pt
import pytest
import xarray as xr
from numba.core import event
from pymc.exceptions import SamplingError

import bayesops as bo
from bayesops.sgmcmc import chains
from bayesops.sgmcmc.tuning import centred
from benchmarks import sgmcmc_hierarchies as hierarchies
from tests.sgmcmc.helpers import (
    assert_matches,
    exact_regression,
    minibatch_regression,
    pooled,
    regression,
    regression_data,
    sample,
)

pytestmark = pytest.mark.starts_first

DATA = regression_data()
BATCHES = dict(batch_dim="row", batch_size=100)
MANUAL = dict(preconditioner=None, control_variates=False)


@pytest.fixture(scope="module")
def model():
    return regression(*DATA)


@pytest.mark.filterwarnings("error", "ignore::ResourceWarning")
@pytest.mark.parametrize(
    "options",
    [
        {},
        dict(batch_dim="row", batch_size=5000),
        *(dict(method=method, **BATCHES) for method in ("sgld", "psgld", "sghmc", "sgnht")),
        dict(control_variates=False, **BATCHES),
        dict(tune=0, **BATCHES),
    ],
    ids=str,
)
def test_regression_is_calibrated(model, options):
    assert_matches(pooled(sample(model, **options), "beta"), *exact_regression(*DATA))


@pytest.mark.parametrize("copies", [1, 4])
def test_total_size_scales_the_likelihood(copies):
    idata = sample(minibatch_regression(*DATA, copies))
    assert_matches(pooled(idata, "beta"), *exact_regression(*DATA, copies))
    np.testing.assert_array_equal(idata.observed_data["y"], DATA[1])


@pytest.mark.slow
def test_a_model_with_named_axes():
    with pm.Model(coords={"row": np.arange(len(DATA[1])), "term": ["a", "b", "c"]}) as model:
        x = pmd.Data("x", DATA[0], dims=("row", "term"))
        beta = pmd.Normal("beta", dims="term")
        pmd.Normal("y", (x * beta).sum("term"), 1, observed=pmd.as_xtensor(DATA[1], dims=["row"]))
    idata = sample(model, **BATCHES)
    assert_matches(pooled(idata, "beta"), *exact_regression(*DATA))
    assert bo.kernel_stein_discrepancy(idata, model=model, relative=True) < 2


@pytest.mark.slow
def test_float32():
    x, y = (array.astype("float32") for array in DATA)
    with pytensor.config.change_flags(floatX="float32"):
        idata = sample(regression(x, y), **BATCHES)
    assert idata.posterior["beta"].dtype == "float32"
    assert_matches(pooled(idata, "beta"), *exact_regression(*DATA))


def test_the_result_is_what_pm_sample_returns(tmp_path):
    labels = np.random.default_rng(0).choice(3, 600, p=[0.2, 0.3, 0.5])
    with pm.Model(coords={"row": np.arange(600), "kind": ["x", "y", "z"]}) as model:
        p = pm.Dirichlet("p", pm.Data("prior", np.ones(3), dims="kind"), dims="kind")
        pm.Deterministic("odds", p / (1 - p), dims="kind")
        pm.Categorical("label", p, observed=labels, dims="row")
        idata = bo.sample_sgmcmc(500, tune=200, random_seed=0, **BATCHES)

    assert isinstance(idata, xr.DataTree)
    assert set(idata.children) == {"posterior", "sample_stats", "observed_data", "constant_data"}
    assert list(idata.posterior.data_vars) == ["p", "odds"]
    assert dict(idata.posterior.sizes) == {"chain": 4, "draw": 500, "kind": 3}
    assert set(idata.sample_stats.data_vars) == {"lp", "step_size", "n_steps", "diverging"}
    p = idata.posterior["p"]
    xr.testing.assert_allclose(idata.posterior["odds"], p / (1 - p))
    mean = (np.bincount(labels) + 1) / 603
    assert_matches(pooled(idata, "p"), mean, np.sqrt(mean * (1 - mean) / 604))
    assert az.summary(idata, round_to=3).loc["p[y]", "r_hat"] < 1.01

    few = idata.isel(draw=slice(5))
    predicted = pm.sample_posterior_predictive(few, model, progressbar=False, random_seed=0)
    assert predicted.posterior_predictive["label"].shape == (4, 5, 600)
    idata.to_netcdf(tmp_path / "fit.nc")
    assert list(sample(model, 5, var_names=["odds"], **BATCHES).posterior.data_vars) == ["odds"]

    with event.install_recorder("numba:compile") as compilations:
        again = sample(model, 5, idata_kwargs={"include_transformed": True}, **BATCHES)
    assert not compilations.buffer
    assert again.posterior["p_simplex__"].shape == (2, 5, 2)


def test_a_deterministic_of_a_minibatch_is_left_out():
    with minibatch_regression(*DATA) as model:
        pm.Deterministic("fitted", pm.Minibatch(DATA[0], batch_size=100) @ model["beta"])
    with pytest.warns(UserWarning, match="'fitted'.*will not be recorded"):
        assert list(sample(model, 5).posterior.data_vars) == ["beta"]


@pytest.mark.parametrize("method", ["psgld", "sgnht"])
def test_a_seed_fixes_the_draws_whatever_the_cores(model, method):
    first, second, other = (
        sample(model, 500, method=method, random_seed=seed, cores=cores, **BATCHES)
        for seed, cores in ((3, 1), (3, 2), (4, 2))
    )
    beta = first.posterior["beta"].values
    np.testing.assert_array_equal(beta, second.posterior["beta"])
    assert not np.isin(beta, other.posterior["beta"]).any()
    assert abs(np.corrcoef(beta[..., 0])[0, 1]) < 0.2


def test_schedules_set_the_step_size(model):
    def steps(schedule):
        idata = sample(model, 100, step_size=0.2, schedule=schedule, cycle_length=25, **BATCHES)
        return idata.sample_stats["step_size"].values[0]

    np.testing.assert_allclose(steps("constant"), 0.2)
    assert (np.diff(steps("decaying")) < 0).all()
    assert np.flatnonzero(np.diff(steps("cyclical")) > 0).tolist() == [24, 49, 74]


@pytest.fixture
def interruptible():
    """A process started in the background inherits an order to ignore Ctrl-C."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


@pytest.mark.usefixtures("interruptible")
@pytest.mark.parametrize("cores", [1, 2])
def test_ctrl_c_returns_the_draws_so_far(model, monkeypatch, cores):
    whole = sample(model, 20_000, tune=0, **BATCHES).posterior["beta"].values
    advance, sent = chains.Run.advance, []

    def interrupted(run, count, stop):
        if run.total == 20_000 and run.done > 10 and not sent:
            sent.append(True)
            signal.raise_signal(signal.SIGINT)
        advance(run, count, stop)

    monkeypatch.setattr(chains.Run, "advance", interrupted)
    part = sample(model, 20_000, tune=0, cores=cores, **BATCHES).posterior["beta"].values
    assert 10 < part.shape[1] < 20_000
    np.testing.assert_array_equal(part, whole[:, : part.shape[1]])


def test_progress_bar(model, capsys):
    sample(model, 10, progressbar=True, **BATCHES)
    printed = capsys.readouterr().err
    assert all(stage in printed for stage in ("Compiling", "Set-up", "Tuning", "Sampling"))
    sample(model, 10, progressbar=False, **BATCHES)
    assert capsys.readouterr() == ("", "")


def test_the_plan_and_its_time_are_logged(model, caplog):
    with caplog.at_level(logging.INFO, "pymc"):
        sample(model, 10, tune=10, **BATCHES)
    plan, forecast = caplog.messages
    assert "near-Gaussian. Method: sgld" in plan and "100 rows a step" in plan
    assert "should take about" in forecast


@pytest.mark.parametrize(
    "options, advice",
    [
        (
            dict(control_variates=False),
            "step_size, or a batch_size above 4, or control_variates=True",
        ),
        ({}, "step_size, or a batch_size above 4"),
    ],
)
def test_advice_is_open_to_the_user(model, options, advice):
    with pytest.warns(UserWarning) as caught:
        sample(model, 200, batch_dim="row", batch_size=4, step_size=0.4, **options)
    assert str(caught.pop(UserWarning).message).endswith(f"Use a smaller {advice}.")


def test_a_cap_on_thinning_is_reported(model, monkeypatch):
    monkeypatch.setattr(centred, "_LONGEST_THIN", 30)
    with pytest.warns(UserWarning, match=r"Thinning has hit its cap of 30 steps.*thin=\d+"):
        sample(model, 10, preconditioner=None, **BATCHES)


def test_a_minibatch_grows_unless_its_size_is_given():
    model = minibatch_regression(*DATA)
    chosen, given = (
        sample(model, 10, control_variates=False, batch_size=size).sample_stats.attrs["batch_size"]
        for size in (None, 30)
    )
    assert chosen > 100 and given == 30


@pytest.mark.parametrize("method", ["sgld", "sghmc"])
def test_a_chain_backs_off_during_tuning(model, method):
    with pytest.warns(UserWarning, match="step size was halved"):
        idata = sample(model, method=method, step_size=1400.0)
    assert_matches(pooled(idata, "beta"), *exact_regression(*DATA))


def test_a_chain_that_blows_up_after_tuning_names_the_variable(model):
    with pytest.raises(SamplingError, match=r"after tuning.*'beta'") as caught:
        sample(model, tune=0, step_size=3.0)
    assert np.isfinite(caught.value.idata.posterior["beta"]).all()


def test_a_hard_boundary_and_a_bad_start_name_the_variable():
    with pm.Model() as model:
        pm.Normal("harmless")
        pm.Potential("wall", pt.switch(pm.Normal("walled") < 2, 0, -np.inf))
    with pytest.raises(SamplingError, match="'wall', which depends on 'walled', is not finite"):
        sample(model, tune=0, step_size=0.5, **MANUAL)
    with pytest.raises(SamplingError, match=r"At the initial point.*'wall'"):
        sample(model, initvals={"walled": 3.0})


@pytest.mark.parametrize("method, step_size", [("sgld", 0.1), ("sghmc", 0.1)])
def test_the_noise_warning_predicts_the_inflation(model, method, step_size):
    options = dict(method=method, step_size=step_size, control_variates=False, **BATCHES)
    with pytest.warns(UserWarning, match="Gradient noise inflates"):
        idata = sample(model, 3000, **options)
    measured = (pooled(idata, "beta").std(0) / exact_regression(*DATA)[1]).max()
    assert measured > 1.3
    np.testing.assert_allclose(1 + idata.sample_stats.attrs["noise_inflation"], measured, rtol=0.1)


def test_the_thermostat_absorbs_that_noise(model):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Gradient noise")
        idata = sample(
            model, 3000, method="sgnht", step_size=0.1, control_variates=False, **BATCHES
        )
    assert_matches(pooled(idata, "beta"), *exact_regression(*DATA))
    assert idata.sample_stats["friction"].mean() > 1.5


@pytest.mark.parametrize(
    "options, message",
    [
        (dict(method="nuts"), "method must be one of 'sgld'"),
        (dict(schedule="cosine"), "schedule must be one of"),
        (dict(preconditioner="dense"), "preconditioner must be one of"),
        (dict(draws=0), "draws must be a whole number"),
        (dict(tune=-1), "tune must be"),
        (dict(chains=1.5), "chains must be"),
        (dict(thin=0), "thin must be"),
        (dict(cores=0), "cores must be"),
        (dict(step_size=np.nan), "step_size must be a finite number"),
        (dict(friction=1.0), "friction applies only"),
        (dict(peak_temperature=0.5), "peak_temperature must be 1 or more"),
        (dict(batch_size=10), "batch_size needs batch_dim"),
        (dict(batch_dim="row", batch_size=0), "batch_size must be"),
        (dict(batch_dim="rows"), "'rows' is not a dimension"),
        (dict(batch_dim="term"), "No observed variable"),
        (dict(smoothing=1.0), "smoothing must name variables"),
        (dict(smoothing={"beta": -1}), "smoothing of 'beta'"),
        (dict(smoothing={"y": 1}), r"Cannot smooth 'y'.*\['beta'\]"),
        (dict(var_names=["gamma"]), "var_names has.*gamma"),
        (dict(initvals={"gamma": 0}), "initvals has.*gamma"),
        (dict(idata_kwargs={"save_warmup": True}), "idata_kwargs has.*save_warmup"),
        (dict(idata_kwargs={"log_likelihood": ["beta"]}), r"log_likelihood has.*beta.*\['y'\]"),
        (dict(idata_kwargs={"log_likelihood": True}, var_names=[]), r"needs \['beta'\]"),
    ],
    ids=str,
)
def test_bad_options(model, options, message):
    with pytest.raises(bo.InputError, match=message):
        sample(model, **options)


@pytest.mark.parametrize("name", ["long", "1|g_sigma", "float32"])
def test_any_name_of_a_variable_works(name):
    x, y = DATA
    with pm.Model(coords={"row": np.arange(len(y)), "term": ["a", "b", "c"]}) as model:
        pm.Normal("y", x @ pm.Normal(name, dims="term"), 1, observed=y, dims="row")
    idata = sample(model, 200, **BATCHES)
    mean, sd = exact_regression(x, y)
    assert (abs(pooled(idata, name).mean(axis=0) - mean) < sd / 2).all()
    assert bo.compute_log_likelihood(idata, model=model).log_likelihood["y"].shape[-1] == len(y)


@pytest.mark.slow
@pytest.mark.parametrize("noncentered", [True, False])
def test_a_bambi_model_with_a_group_term(noncentered):
    bambi = pytest.importorskip("bambi")
    group, y = hierarchies.one_way_data(np.full(40, 50), tau=0.1)
    priors = {
        "1|g": bambi.Prior("Normal", mu=0, sigma=bambi.Prior("HalfNormal", sigma=1)),
        "sigma": 1.0,
    }
    data = pd.DataFrame({"g": pd.Categorical(group), "y": y})
    formula = bambi.Model("y ~ 0 + (1|g)", data, priors=priors, noncentered=noncentered)
    formula.build()
    idata = sample(formula.backend.model, 2000, batch_dim="__obs__", var_names=["1|g_sigma", "1|g"])
    draws = np.hstack([pooled(idata, "1|g_sigma"), pooled(idata, "1|g")])
    assert_matches(draws, *hierarchies.exact_one_way(group, y))

"""Missing cells that reach shared counts are left out or refused, by every route."""

import numpy as np
import pymc as pm
import pytensor
import pytest
from pymc.model.transform.optimization import freeze_dims_and_data
from scipy import stats

import bayesops as bo
from tests.mixture.driver import PYTHON
from tests.mixture.test_observations import COMPLETE, KEPT, PROFILES, WEIGHTS, WITH_NAN

MODES = [PYTHON, *(pytest.param(mode, marks=pytest.mark.slow) for mode in ("NUMBA", "CVM"))]
HIDING = np.ma.array(np.where(KEPT, COMPLETE, 9999), mask=~KEPT)
CELLS = stats.poisson(20 * WEIGHTS @ PROFILES).logpmf(COMPLETE)


def poisson_model(counts):
    with pm.Model() as model:
        exposure = pm.Normal("exposure", 20)
        observed = pm.Data("counts", counts)
        bo.MixturePoisson("y", exposure, WEIGHTS, profiles=PROFILES, observed=observed)
    return model


def compiled(model, mode):
    function = model.compile_logp(model.observed_RVs, mode=mode)
    return lambda: function({"exposure": np.array(20.0)})


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", ["float64", pytest.param("int32", marks=pytest.mark.slow)])
def test_a_mask_that_comes_after_compiling_is_refused(mode, dtype):
    counts = COMPLETE.astype(dtype)
    model = poisson_model(counts)
    logp = compiled(model, mode)
    assert logp() == pytest.approx(CELLS.sum())
    # The second has the very bytes that the function has seen.
    for masked in (HIDING.astype(dtype), np.ma.array(counts, mask=~KEPT)):
        model.set_data("counts", masked)
        with pytest.raises(ValueError, match=r"counts holds a masked array.* mask="):
            logp()
    model.set_data("counts", counts)
    assert logp() == pytest.approx(CELLS.sum())


@pytest.mark.parametrize("mode", MODES)
def test_nan_that_comes_after_compiling_is_refused(mode):
    model = poisson_model(1.0 * COMPLETE)
    logp = compiled(model, mode)
    logp()
    model["counts"].set_value(WITH_NAN)
    with pytest.raises(ValueError, match=r"NaN in cells that are not left out.* mask="):
        logp()


@pytest.mark.parametrize("mode", [*MODES, pytest.param("JAX", marks=pytest.mark.slow)])
def test_a_mask_that_comes_before_is_left_out_and_the_data_stay_as_they_were(mode):
    if mode == "JAX":
        pytest.importorskip("jax")
    model = poisson_model(1.0 * COMPLETE)
    model.set_data("counts", 1.0 * HIDING)
    held = model["counts"].get_value(borrow=True)
    logp = compiled(model, mode)
    assert logp() == pytest.approx(CELLS[KEPT].sum())
    assert model["counts"].get_value(borrow=True) is held

    model.set_data("counts", np.where(KEPT, np.nan, COMPLETE))
    assert logp() == pytest.approx(CELLS[~KEPT].sum())
    model.set_data("counts", 1.0 * COMPLETE)
    assert logp() == pytest.approx(CELLS.sum())


def test_frozen_data_keep_their_mask():
    model = poisson_model(1.0 * COMPLETE)
    model.set_data("counts", 1.0 * HIDING)
    assert compiled(freeze_dims_and_data(model), PYTHON)() == pytest.approx(CELLS[KEPT].sum())


def test_minibatches_of_masked_data_are_refused():
    with pm.Model() as model:
        batch = pm.Minibatch(pm.Data("counts", 1.0 * COMPLETE), batch_size=2)
        bo.MixturePoisson("y", 20, WEIGHTS[0], profiles=PROFILES, observed=batch, total_size=3)
        assert np.isfinite(model.compile_logp(mode=PYTHON)({}))
        pm.set_data({"counts": WITH_NAN})
    with pytest.raises(ValueError, match="counts holds a masked array"):
        model.logp()


def test_masked_integers_are_refused():
    model = poisson_model(COMPLETE)
    model.set_data("counts", HIDING)
    with pytest.raises(ValueError, match="counts holds a masked array"):
        model.logp()


@pytest.mark.parametrize("mode", MODES)
def test_the_op_refuses_them_behind_other_ops_too(mode):
    def logp():
        return bo.ops.mixture_logp(2.0 * counts.T, WEIGHTS, profiles=PROFILES)

    counts = pytensor.shared(1.0 * COMPLETE.T, "table")
    function = pytensor.function([], logp(), mode=mode)
    assert np.isfinite(function()).all()
    counts.set_value(WITH_NAN.T)
    with pytest.raises(ValueError, match="NaN in cells"):
        function()
    counts.set_value(1.0 * HIDING.T)
    for use in (function, logp):
        with pytest.raises(ValueError, match="table holds a masked array"):
            use()


@pytest.mark.slow
def test_sampling_and_predicting_after_nan_was_set():
    model = poisson_model(1.0 * COMPLETE)
    model.set_data("counts", WITH_NAN)
    idata = pm.sample(200, tune=200, chains=1, random_seed=0, progressbar=False, model=model)
    frozen = freeze_dims_and_data(model)
    predicted = pm.sample_posterior_predictive(idata, frozen, progressbar=False)
    grid = np.linspace(15, 25, 201)
    cells = stats.poisson(grid[:, None] * (WEIGHTS @ PROFILES)[KEPT]).logpmf(COMPLETE[KEPT])
    mean = np.average(grid, weights=np.exp(cells.sum(axis=1)) * stats.norm(20).pdf(grid))
    assert float(idata.posterior["exposure"].mean()) == pytest.approx(mean, abs=0.35)
    assert np.isfinite(predicted.posterior_predictive["y"]).all()

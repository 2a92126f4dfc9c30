"""What the count distributions take as observations, and what a model shows of them."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytest
from pymc.logprob.utils import ParameterValueError
from scipy import sparse, stats

import bayesops as bo
from tests.mixture import reference
from tests.mixture.driver import PYTHON, fused_ops

PROFILES = np.array([[0.5, 0.2, 0.3, 0.0], [0.0, 0.6, 0.1, 0.3]])
WEIGHTS = np.array([[0.2, 0.8], [0.6, 0.4], [0.5, 0.5]])
COMPLETE = np.array([[1, 10, 3, 6], [7, 6, 7, 0], [5, 8, 4, 3]])
KEPT = np.array([[1, 0, 1, 1], [1, 1, 1, 1], [0, 0, 0, 0]], bool)
WITH_NAN = np.where(KEPT, COMPLETE, np.nan)
FAMILIES = {
    bo.MixtureMultinomial: {},
    bo.MixturePoisson: {"exposure": np.array(20)},
    bo.MixtureNegativeBinomial: {"exposure": np.array(20), "dispersion": 0.1},
}


def observe(family, observed, **options):
    noise = FAMILIES[family] or {"n": 20}
    return family("y", **noise, weights=WEIGHTS, profiles=PROFILES, observed=observed, **options)


def expected(family, mask=None):
    sources = {"weights": WEIGHTS, "profiles": PROFILES}
    return reference.logp(COMPLETE, mask=mask, **sources, **FAMILIES[family])


def pointwise(model):
    return pytensor.function([], model.logp(sum=False)[0], mode=PYTHON)


MISSING = {
    "NaN": lambda: {"observed": WITH_NAN},
    "a list": lambda: {"observed": WITH_NAN.tolist()},
    "a masked array": lambda: {"observed": np.ma.array(COMPLETE, mask=~KEPT)},
    "pandas": lambda: {"observed": pd.DataFrame(WITH_NAN).astype("Int64")},
    "a mask": lambda: {"observed": pm.Data("c", 1.0 * COMPLETE), "mask": pm.Data("m", KEPT)},
    "both": lambda: {
        "observed": np.where([[1], [1], [0]], COMPLETE, np.nan),
        "mask": KEPT[[0, 1, 1]],
    },
}


@pytest.mark.filterwarnings("error", "ignore::ResourceWarning")
@pytest.mark.parametrize(
    ("family", "given"),
    [(family, "NaN") for family in FAMILIES]
    + [(bo.MixtureMultinomial, given) for given in MISSING if given != "NaN"],
)
def test_missing_cells_are_left_out_and_not_imputed(family, given):
    with pm.Model() as model:
        observe(family, **MISSING[given]())
    assert not model.free_RVs
    np.testing.assert_allclose(pointwise(model)(), expected(family, KEPT), atol=1e-12)


def test_predictions_fill_the_missing_cells_and_observations_keep_them_empty():
    with pm.Model():
        observe(bo.MixtureMultinomial, WITH_NAN)
        idata = pm.sample_prior_predictive(2, random_seed=0, compile_kwargs={"mode": PYTHON})
    np.testing.assert_array_equal(idata.observed_data["y"], WITH_NAN)
    assert (idata.prior_predictive["y"].values.sum(axis=-1) == 20).all()


def test_n_is_at_least_the_total_of_the_kept_cells():
    def logp(n):
        dist = bo.MixtureMultinomial.dist(n, WEIGHTS, profiles=PROFILES, mask=KEPT)
        return pm.logp(dist, pytensor.shared(1.0 * COMPLETE)).eval(mode=PYTHON)

    masked = np.ma.array(COMPLETE, mask=~KEPT)
    np.testing.assert_array_equal(logp(masked.sum(axis=1)), logp(20))
    assert np.isfinite(logp([9, 21, 5])).tolist() == [False, False, True]
    with pytest.raises(ValueError, match=r"n has NaN.* np.nansum"):
        logp(WITH_NAN.sum(axis=1))


def test_only_data_with_missing_cells_get_a_mask():
    with pm.Model() as model:
        observe(bo.MixturePoisson, pm.Data("counts", 1.0 * COMPLETE))
        assert [op.is_masked for op in fused_ops(pointwise(model))] == [False]
        for counts in (WITH_NAN, np.ma.array(1.0 * COMPLETE, mask=~KEPT)):
            pm.set_data({"counts": counts})
            np.testing.assert_allclose(pointwise(model)(), expected(bo.MixturePoisson, KEPT))


def test_float32_counts_add_up_to_their_float32_totals():
    rng = np.random.default_rng(0)
    profiles = rng.dirichlet(np.ones(2000))
    counts = rng.multinomial(30_000_001, profiles, size=6).astype("f4")

    def logp(n):
        with pm.Model() as model:
            bo.MixtureMultinomial("y", n, [1.0], profiles=profiles, observed=counts)
        return pointwise(model)()

    exact = stats.multinomial(30_000_001, profiles).logpmf(counts.astype(int))
    np.testing.assert_allclose(logp(counts.sum(axis=1)), exact, rtol=1e-9)
    assert (logp(30_000_000.0) == -np.inf).all()


def test_observe_and_logp_take_fractions_and_nan():
    with pm.Model() as model:
        observe(bo.MixturePoisson, None)
    sources = {"weights": WEIGHTS, "profiles": PROFILES, "exposure": np.array(20)}
    exact = reference.logp(COMPLETE + 0.9, mask=KEPT, **sources)
    np.testing.assert_allclose(pointwise(pm.observe(model, {"y": WITH_NAN + 0.9}))(), exact)
    dist = bo.MixturePoisson.dist(20, WEIGHTS, profiles=PROFILES)
    np.testing.assert_allclose(pm.logp(dist, (WITH_NAN + 0.9).tolist()).eval(mode=PYTHON), exact)
    whole = pointwise(pm.observe(model, {"y": COMPLETE}))()
    np.testing.assert_allclose(whole, expected(bo.MixturePoisson))


@pytest.mark.slow
def test_sampled_counts_are_whole():
    with pm.Model():
        bo.MixturePoisson("y", 2.0, [1.0], profiles=[0.25, 0.75])
        options = {"progressbar": False, "compile_kwargs": {"mode": PYTHON}, "random_seed": 0}
        draws = pm.sample(1000, tune=100, chains=1, **options).posterior["y"].values[0]
    assert (draws == draws.round()).all()
    np.testing.assert_allclose((draws == 0).mean(axis=0), np.exp([-0.5, -1.5]), atol=0.06)


def test_minibatches_may_have_missing_cells():
    with pm.Model() as model:
        batch = pm.Minibatch(np.tile(WITH_NAN[0], (30, 1)), batch_size=5)
        bo.MixturePoisson("y", 20, WEIGHTS[0], profiles=PROFILES, observed=batch, total_size=30)
    logp = model.compile_logp(mode=PYTHON)({})
    assert logp == pytest.approx(30 * expected(bo.MixturePoisson, KEPT)[0])


@pytest.mark.parametrize("matrix", [sparse.csr_array, sparse.csc_matrix])
def test_sparse_poisson_counts_have_scipys_logp(matrix):
    with pm.Model() as model:
        assert observe(bo.MixturePoisson, matrix(COMPLETE)).dtype == "int64"
    logpmf = stats.poisson(20 * WEIGHTS @ PROFILES).logpmf(COMPLETE)
    np.testing.assert_allclose(pointwise(model)(), logpmf.sum(axis=1))


def test_profiles_must_sum_to_one():
    dist = bo.MixturePoisson.dist(20, WEIGHTS, profiles=2 * PROFILES)
    with pytest.raises(ParameterValueError, match=r"sum\(profiles\) = 1"):
        pm.logp(dist, pytensor.shared(1.0 * COMPLETE)).eval(mode=PYTHON)


@pytest.mark.slow
def test_a_model_shows_only_what_was_passed():
    with pm.Model() as model:
        weights = pm.Dirichlet("weights", np.ones(2), shape=(3, 2))
        offset, basis = pm.Normal("offset", shape=4), pm.Normal("basis", shape=(1, 4))
        latents = pm.Normal("latents", shape=(3, 2, 1))
        plain = bo.MixtureNegativeBinomial("plain", 20, 0.1, weights, offset, observed=WITH_NAN)
        full = bo.MixturePoisson("full", 20, weights, offset, latents, basis, observed=COMPLETE)
    assert plain.str_repr() == "plain ~ MixtureNegativeBinomial(20, 0.1, weights, offset)"
    assert full.str_repr() == "full ~ MixturePoisson(20, weights, offset, latents, basis)"
    graph = pm.model_to_mermaid(model)
    assert "plain ~ MixtureNegativeBinomial]" in graph
    parents = {line.split()[0] for line in graph.splitlines() if line.endswith("--> plain")}
    assert parents == {"weights", "offset"}

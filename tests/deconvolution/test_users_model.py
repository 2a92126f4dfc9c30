"""The PyMC model that a user gets is the one that was fitted."""

import logging
from functools import cache

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import stats

import bayesops as bo
from bayesops.deconvolution.simulate import simulate_cohort, simulate_tissue

QUIET = {"random_seed": 1, "progressbar": False}
DEPTH = 2e7  # a fit to a reference weighs such a library as a twentieth of its reads


@cache
def inputs(kind):
    """The counts, and the other arguments."""
    if kind == "reference":
        tissue = simulate_tissue(types=3, mixtures=4, genes=200, cells=10, depth=DEPTH)
        return tissue.counts, {"reference": tissue.cells, "cell_type": "cell_type", "n_genes": 60}
    counts, sheet, _, _ = simulate_cohort(mixtures=4, references=3, genes=300, depth=DEPTH)
    if kind == "another batch":
        pure = sheet["sample"][sheet["source"] != ""]
        effect = np.random.default_rng(1).lognormal(0, 0.5, (len(counts), 1))
        counts[pure] = (counts[pure] * effect).round().astype(int)
    return counts, {"samples": sheet, "n_genes": 40}


@cache
def quick(kind):
    counts, options = inputs(kind)
    return bo.deconvolve(counts, **options, method="laplace", draws=200, **QUIET)


def model_of(kind):
    counts, options = inputs(kind)
    return bo.deconvolution_model(counts, **options)


@pytest.mark.parametrize("kind", ["pure samples", "another batch", "reference"])
def test_it_observes_the_files_counts(kind, caplog):
    result = quick(kind)
    observed = result.idata["observed_data"]["counts"].to_pandas()
    np.testing.assert_array_equal(observed, inputs(kind)[0].T.loc[observed.index, observed.columns])
    caplog.clear()
    with caplog.at_level(logging.WARNING):
        model = model_of(kind)
    assert ("observes the mixtures alone" in caplog.text) == (kind == "another batch")
    assert ("between batches or protocols" in caplog.text) == (kind != "pure samples")
    assert list(model.named_vars) == list(result.model.named_vars)
    for name in ("observed_counts", "dispersion"):
        np.testing.assert_array_equal(model[name].get_value(), result.model[name].get_value())
    np.testing.assert_array_equal(model["observed_counts"].get_value(), observed)


def test_it_adds_nothing_to_a_model_that_the_user_is_building():
    counts, options = inputs("pure samples")
    result = bo.deconvolve(counts, **options, method="laplace", draws=10, **QUIET)
    with pm.Model("mine") as mine:
        models = result.model, model_of("pure samples")
    assert (mine.named_vars, mine.coords) == ({}, {})
    assert all("proportion" in model.named_vars and model.parent is None for model in models)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:The following trace variables")
def test_predictive_draws_and_log_likelihoods_are_of_the_files_counts():
    result = quick("reference")
    idata, options = result.idata.copy(), {"progressbar": False, "model": result.model}
    options["compile_kwargs"] = {"mode": "FAST_COMPILE"}
    observed = idata["observed_data"]["counts"]
    drawn = pm.sample_posterior_predictive(idata, random_seed=1, **options)
    drawn = drawn["posterior_predictive"]["counts"]
    low, high = drawn.quantile([0.05, 0.95], ("chain", "draw"))
    assert ((low <= observed) & (observed <= high)).mean() > 0.85
    assert np.median(drawn.mean(("chain", "draw")) / observed) == pytest.approx(1, abs=0.1)

    found = pm.compute_log_likelihood(idata, **options)["log_likelihood"]["counts"][0, 0]
    design = idata["design"]
    exposure = inputs("reference")[0].sum().to_numpy()[:, None] / 1e6
    mean = exposure * idata["posterior"]["abundance"].values[0, 0]
    mean = mean @ np.exp(design["pilot_profile"].values)
    size = 1 / result.model["dispersion"].get_value()
    expected = stats.nbinom.logpmf(observed, size, size / (size + mean)).sum(axis=1)
    np.testing.assert_allclose(found, expected, rtol=1e-8)


def test_a_type_that_a_deep_library_lacks_stays_near_zero():
    """Its markers have no background here, so only their counts of zero limit it."""
    rng = np.random.default_rng(0)
    profiles = np.kron(np.eye(3), np.ones((150, 1))) * rng.lognormal(0, 1, (450, 1))
    signature = pd.DataFrame(1e8 * profiles / profiles.sum(axis=0), columns=list("abc"))
    signature = signature.rename(index="gene_{}".format)
    means = signature @ np.array([[0.3, 0.7, 0], [0.5, 0.2, 0.3], [0.2, 0.2, 0.6]]).T
    counts = (means * rng.gamma(50, 1 / 50, means.shape)).round().add_prefix("sample_")
    result = bo.deconvolve(counts, reference=signature, unit="reads", method="laplace", **QUIET)
    scores = bo.apply(result, counts[["sample_0"]], **QUIET)
    assert result.proportions["upper"][2] < 1e-3
    assert scores.proportions["upper"][2] < 1e-3
    np.testing.assert_allclose(scores.proportions["mean"], [0.3, 0.7, 0], atol=0.02)


def _other_counts(model):
    pm.set_data({"observed_counts": model["observed_counts"].get_value() + 1})


def _other_dispersion_in_place(model):
    model["dispersion"].get_value(borrow=True)[0, 0] *= 2


@pytest.mark.parametrize(
    ("extend", "words"),
    [
        (lambda model: pm.do(model, {"conversion_error": np.zeros(3)}), "returned another model"),
        (lambda model: pm.observe(model, {"conversion_error": np.zeros(3)}), "another model"),
        (_other_counts, "changed 'observed_counts'"),
        (_other_dispersion_in_place, "changed 'dispersion'"),
        (lambda model: model.rvs_to_transforms.update({model["abundance"]: None}), "'abundance'"),
        (lambda model: model.observed_RVs.clear(), "changed 'counts'"),
    ],
)
def test_extend_may_only_add(extend, words):
    counts, options = inputs("pure samples")
    with pytest.raises(bo.InputError, match=f"{words}.*deconvolution_model"):
        bo.deconvolve(counts, **options, extend=extend, **QUIET)


@pytest.mark.slow
def test_extend_may_set_its_own_data_and_return_its_own_model():
    def extend(model):
        pm.Normal("level", pm.Data("centre", 0.0), 0.1)
        pm.set_data({"centre": 5.0})
        return model

    counts, options = inputs("pure samples")
    result = bo.deconvolve(counts, **options, extend=extend, method="laplace", **QUIET)
    assert result.idata["posterior"]["level"].mean() == pytest.approx(5, abs=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["pure samples", "another batch", "reference"])
def test_plain_pm_sample_gives_our_draws(kind):
    counts, options = inputs(kind)
    ours = bo.deconvolve(counts, **options, draws=500, chains=2, **QUIET).idata
    theirs = pm.sample(500, tune=500, chains=2, cores=1, model=model_of(kind), **QUIET)
    ours, theirs = (
        az.summary(idata, var_names="proportion", round_to="none") for idata in (ours, theirs)
    )
    for name in ("mean", "sd"):
        error = np.hypot(ours[f"mcse_{name}"], theirs[f"mcse_{name}"])
        assert (error < 0.15 * ours["sd"]).all()
        assert (abs(ours[name] - theirs[name]) < 4 * error).all()

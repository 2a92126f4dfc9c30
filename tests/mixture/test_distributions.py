import arviz as az
import numpy as np
import pymc as pm
import pytest
from pymc.logprob.utils import ParameterValueError
from scipy import stats
from scipy.special import softmax

import bayesops as bo
from tests.mixture import reference
from tests.mixture.driver import PYTHON, passes

pytestmark = [pytest.mark.slow, pytest.mark.starts_first]

SAMPLES, GENES, DEPTH, DISPERSION = 12, 40, 4000, 0.02
OFFSET = np.random.default_rng(0).normal(0, 1.5, (2, GENES))
SHARE = np.linspace(0.15, 0.85, SAMPLES)


def simulate(noise, share=SHARE, offset=OFFSET):
    rng = np.random.default_rng(1)
    w = reference.mixture(np.stack([share, 1 - share], axis=1), offset)
    if noise == "multinomial":
        return rng.multinomial(DEPTH, w)
    return rng.poisson(DEPTH * w * rng.gamma(1 / DISPERSION, DISPERSION, w.shape))


def family(noise):
    if noise == "multinomial":
        return bo.MixtureMultinomial, (DEPTH,)
    return bo.MixtureNegativeBinomial, (DEPTH, DISPERSION)


def build(noise, offset=OFFSET, share=SHARE):
    distribution, first = family(noise)
    with pm.Model(coords={"sample": range(len(share)), "gene": range(offset.shape[1])}) as model:
        counts = pm.Data("counts", simulate(noise, share, offset) * 1.0, dims=("sample", "gene"))
        share = pm.Beta("share", 1, 1, dims="sample")
        weights = pm.math.stack([share, 1 - share], axis=1)
        distribution("y", *first, weights, offset, observed=counts, dims=("sample", "gene"))
    return model


@pytest.mark.parametrize(
    ("noise", "sampler"),
    [("negative binomial", "nutpie"), ("multinomial", "pymc"), ("negative binomial", "numpyro")],
)
def test_nuts_recovers_the_shares(noise, sampler):
    with build(noise):
        idata = pm.sample(
            200,
            tune=200,
            chains=1,
            nuts_sampler=sampler,
            random_seed=0,
            progressbar=False,
            compute_convergence_checks=False,
        )
    share = idata.posterior["share"]
    assert (abs(share.mean(("chain", "draw")) - SHARE) < 4 * share.std(("chain", "draw"))).all()
    assert share.std(("chain", "draw")).max() < 0.04


@pytest.mark.parametrize(
    "noise", ["multinomial", pytest.param("negative binomial", marks=pytest.mark.extra)]
)
def test_map_advi_predictions_loo_and_new_data(noise):
    with build(noise) as model:
        assert passes(model.logp_dlogp_function(ravel_inputs=True)._pytensor_function) == [
            ("weights",)
        ]
        np.testing.assert_allclose(pm.find_MAP(progressbar=False)["share"], SHARE, atol=0.07)
        optimizer = pm.adam(learning_rate=0.02)
        idata = pm.fit(2000, obj_optimizer=optimizer, random_seed=0, progressbar=False).sample(
            300, random_seed=0
        )
        np.testing.assert_allclose(
            idata.posterior["share"].mean(("chain", "draw")), SHARE, atol=0.07
        )

        pm.compute_log_likelihood(idata, progressbar=False)
        assert idata.log_likelihood["y"].dims == ("chain", "draw", "sample")
        assert az.loo(idata, pointwise=True).elpd_i.shape == (SAMPLES,)
        predicted = pm.sample_posterior_predictive(idata, random_seed=0, progressbar=False)
        mean = predicted.posterior_predictive["y"].mean(("chain", "draw")).values
        assert np.corrcoef(mean.ravel(), simulate(noise).ravel())[0, 1] > 0.97
        assert pm.sample_prior_predictive(3).prior_predictive["y"].shape == (1, 3, SAMPLES, GENES)

        pm.set_data({"counts": simulate(noise, SHARE[::-1]) * 1.0})
        np.testing.assert_allclose(pm.find_MAP(progressbar=False)["share"], SHARE[::-1], atol=0.07)


@pytest.mark.parametrize("sampler", ["nutpie", "pymc"])
def test_threads_are_safe_under_parallel_chains(sampler):
    offset = np.random.default_rng(0).normal(0, 1.5, (2, 2200))
    draws = []
    with build("multinomial", offset, np.linspace(0.2, 0.8, 48)) as model:
        for threads in (1, 2):
            bo.set_num_threads(threads)
            try:
                model.point_logps()  # the pool is running before any fork
                idata = pm.sample(
                    10,
                    tune=30,
                    chains=2,
                    cores=2,
                    nuts_sampler=sampler,
                    random_seed=0,
                    progressbar=False,
                    compute_convergence_checks=False,
                )
            finally:
                bo.set_num_threads(1)
            draws.append(idata.posterior["share"].values)
    np.testing.assert_array_equal(*draws)


def test_logp_is_scipys():
    data = reference.problem(3, 2, 6, rank=2, dispersion=1)
    counts, dispersion, exposure = (data.pop(k) for k in ("counts", "dispersion", "exposure"))
    w = reference.mixture(**data)
    logp = pm.logp(bo.MixtureMultinomial.dist(counts.sum(1), **data), counts).eval(mode=PYTHON)
    np.testing.assert_allclose(logp, stats.multinomial(counts.sum(1), w).logpmf(counts))
    dist = bo.MixtureNegativeBinomial.dist(exposure, dispersion, **data)
    expected = stats.nbinom(1 / dispersion, 1 / (1 + exposure[:, None] * w * dispersion))
    np.testing.assert_allclose(
        pm.logp(dist, counts).eval(mode=PYTHON), expected.logpmf(counts).sum(1)
    )


@pytest.mark.parametrize(
    ("value", "weights", "offset", "dispersion"),
    [
        ((), (), (2,), ()),
        ((3,), (), (), (5,)),
        ((), (3,), (3, 1), (3, 1)),
        ((4, 3), (3,), (2,), (5,)),
        ((3,), (4, 1), (3, 2), (3, 5)),
    ],
)
def test_batch_axes_broadcast(value, weights, offset, dispersion):
    rng = np.random.default_rng(0)
    counts, weights = rng.poisson(9, (*value, 5)) * 1.0, rng.dirichlet([1, 1], weights)
    offset, dispersion = rng.normal(size=(*offset, 5)), rng.uniform(0.1, 1, dispersion)
    dist = bo.MixtureNegativeBinomial.dist(40, dispersion, weights, offset)
    batch = np.broadcast_shapes(weights.shape[:-1], offset.shape[:-2], dispersion.shape[:-1])
    weights = np.broadcast_to(weights, (*batch, 2))
    expected = reference.logp(counts, dispersion, np.array(40), weights=weights, offset=offset)
    np.testing.assert_allclose(pm.logp(dist, counts).eval(mode=PYTHON), expected, strict=True)
    assert pm.draw(dist, mode=PYTHON).shape == (*batch, 5)


def test_draws_have_the_right_moments():
    w = reference.mixture(np.array([0.3, 0.7]), OFFSET[:, :4])
    for dist, variance in [
        (bo.MixtureMultinomial.dist(50, [0.3, 0.7], OFFSET[:, :4], size=20000), 50 * w * (1 - w)),
        (
            bo.MixtureNegativeBinomial.dist(50, 0.2, [0.3, 0.7], OFFSET[:, :4], size=20000),
            50 * w * (1 + 10 * w),
        ),
        (
            bo.MixturePoisson.dist(50, [0.3, 0.7], profiles=softmax(OFFSET[:, :4], 1), size=20000),
            50 * w,
        ),
    ]:
        draws = pm.draw(dist, random_seed=0, mode=PYTHON)
        np.testing.assert_allclose(draws.mean(0), 50 * w, rtol=0.03)
        np.testing.assert_allclose(draws.var(0), variance, rtol=0.06)
        point = pm.distributions.distribution.support_point(dist)
        assert np.isfinite(pm.logp(dist, point.astype(float)).eval(mode=PYTHON)).all()


def test_parameters_are_checked():
    counts = np.array([2.0, 3.0])
    with pytest.raises(ParameterValueError, match=r"sum\(weights\) = 1"):
        pm.logp(bo.MixtureMultinomial.dist(5, [0.5, 0.6], np.zeros(2)), counts).eval(mode=PYTHON)
    wrong_total = bo.MixtureMultinomial.dist(6, [0.5, 0.5], np.zeros(2))
    assert pm.logp(wrong_total, counts).eval(mode=PYTHON) == -np.inf


def test_the_support_point_avoids_features_that_no_source_has():
    dist = bo.MixtureMultinomial.dist(5, [1.0], profiles=[0, 0.3, 0.7])
    point = pm.distributions.distribution.support_point(dist).eval(mode=PYTHON)
    assert point.tolist() == [0, 1, 4]


@pytest.mark.parametrize("counts", [[0.5, 2.25], [3_000_000_000, 1]])
def test_observed_counts_are_not_cut(counts):
    counts = np.array(counts)
    with pm.Model() as model:
        bo.MixtureNegativeBinomial("y", 9.0, 0.5, [1.0], np.zeros(2), observed=counts)
    expected = reference.logp(counts, 0.5, np.array(9), weights=np.ones(1), offset=np.zeros(2))
    assert model.logp().eval(mode=PYTHON) == pytest.approx(expected)


def test_minibatches_are_scaled_to_the_whole():
    counts = np.tile(simulate("multinomial")[:1], (30, 1)) * 1.0
    with pm.Model() as model:
        batch = pm.Minibatch(counts, batch_size=5)
        bo.MixtureMultinomial("y", DEPTH, [0.2, 0.8], OFFSET, observed=batch, total_size=30)
    expected = reference.logp(counts, weights=np.array([0.2, 0.8]), offset=OFFSET).sum()
    assert model.compile_logp(mode=PYTHON)({}) == pytest.approx(expected)

"""`bo.GaussianMixture` as a PyMC distribution."""

import cloudpickle
import numpy as np
import pymc as pm
import pytensor
import pytest
from numpy.testing import assert_allclose
from pymc.distributions.distribution import support_point
from pymc.distributions.shape_utils import change_dist_size
from pymc.logprob.utils import ParameterValueError

import bayesops as bo
from tests.ops import references
from tests.ops.driver import PYTHON

WEIGHTS, MEANS = np.array([0.3, 0.7]), np.array([[-4.0, 0.0], [4.0, 1.0]])
CHOL = np.array([[[1.0, 9.0], [0.8, 0.5]], [[0.5, 9.0], [-0.3, 1.0]]])  # the 9s are ignored
COVARIANCES = np.tril(CHOL) @ np.tril(CHOL).mT


def draws_from_truth(count, rng):
    component = rng.choice(2, count, p=WEIGHTS)
    noise = np.tril(CHOL)[component] @ rng.normal(size=(count, 2, 1))
    return MEANS[component] + noise[..., 0]


@pytest.mark.parametrize(
    ("value", "weights", "means"),
    [
        ((), (), ()),
        ((5,), (), ()),
        ((3, 4), (), ()),
        ((4,), (4,), ()),
        ((3, 4), (), (3, 1)),
        ((), (3,), (2, 1)),
    ],
)
def test_logp_broadcasts_batch_axes(value, weights, means):
    rng = np.random.default_rng(0)
    value, weights = rng.normal(size=(*value, 2)), rng.dirichlet([1, 1], weights)
    means = rng.normal(size=(*means, 2, 2))
    want = np.vectorize(
        lambda x, w, m: references.gaussian_mixture_logp(x[None], w, m, CHOL)[0],
        signature="(d),(m),(m,d)->()",
    )(value, weights, means)
    dist = bo.GaussianMixture.dist(weights, means, CHOL)
    assert_allclose(pm.logp(dist, value).eval(mode=PYTHON), want, strict=True)
    assert pm.draw(dist, mode=PYTHON).shape == np.broadcast(weights, means[..., 0]).shape


def test_draws_have_each_component_s_weight_mean_and_covariance():
    dist = change_dist_size(bo.GaussianMixture.dist(WEIGHTS, MEANS, CHOL), 20_000)
    draws = pm.draw(cloudpickle.loads(cloudpickle.dumps(dist)), random_seed=0, mode=PYTHON)
    for m, members in enumerate([draws[:, 0] < 0, draws[:, 0] > 0]):
        assert members.mean() == pytest.approx(WEIGHTS[m], abs=0.02)
        assert_allclose(draws[members].mean(axis=0), MEANS[m], atol=0.05)
        assert_allclose(np.cov(draws[members].T), COVARIANCES[m], atol=0.07)


def test_it_starts_at_the_heaviest_mean():
    dist = bo.GaussianMixture.dist(WEIGHTS, MEANS, CHOL, shape=(3, 2))
    assert_allclose(support_point(dist).eval(mode=PYTHON), [MEANS[1]] * 3)


@pytest.mark.parametrize(
    ("weights", "chol"), [([0.3, 0.3], CHOL), ([2, -1], CHOL), (WEIGHTS, -CHOL)]
)
def test_invalid_parameters(weights, chol):
    with pytest.raises(ParameterValueError):
        pm.logp(bo.GaussianMixture.dist(weights, MEANS, chol), MEANS).eval(mode=PYTHON)


def test_mismatched_parameters():
    with pytest.raises(ValueError, match=r"means has shape \(3, 2\) and weights has shape \(2,\)"):
        bo.GaussianMixture.dist(WEIGHTS, np.zeros((3, 2)), CHOL)


def test_data_can_be_swapped_and_minibatched():
    data = draws_from_truth(12, np.random.default_rng(0))
    want = references.gaussian_mixture_logp(data, WEIGHTS, MEANS, CHOL)
    with pm.Model() as model:
        bo.GaussianMixture("x", WEIGHTS, MEANS, CHOL, observed=pm.Data("data", data[:3]))
        logp = model.compile_logp(mode=PYTHON)
        pm.set_data({"data": data})
    assert logp({}) == pytest.approx(want.sum())
    with pm.Model() as model:
        batch = pm.Minibatch(np.tile(data[0], (12, 1)), batch_size=4)
        bo.GaussianMixture("x", WEIGHTS, MEANS, CHOL, observed=batch, total_size=12)
    assert model.compile_logp(mode=PYTHON)({}) == pytest.approx(12 * want[0])


def test_as_a_prior_over_the_latents_of_a_count_mixture():
    rng = np.random.default_rng(0)
    basis, counts = rng.normal(size=(2, 6)), rng.multinomial(50, [1 / 6] * 6, 4)

    def gradient(prior):
        with pm.Model() as model:
            latents = prior("latents", pm.Normal("means", shape=(2, 2)))
            bo.MixtureMultinomial("y", 50, WEIGHTS, np.zeros(6), latents, basis, observed=counts)
        point = {"means": MEANS / 4, "latents": np.linspace(-1, 1, 16).reshape(4, 2, 2)}
        return model.compile_dlogp(mode=PYTHON)(point)

    fused = gradient(lambda name, m: bo.GaussianMixture(name, WEIGHTS, m, CHOL, size=(4, 2)))
    plain = gradient(
        lambda name, m: pm.Mixture(name, WEIGHTS, pm.MvNormal.dist(m, COVARIANCES), size=(4, 2))
    )
    assert_allclose(fused, plain)


@pytest.mark.extra
def test_nuts_recovers_a_mixture_with_lkj_factors():
    data = draws_from_truth(400, np.random.default_rng(0))
    with pm.Model(coords={"point": range(400), "axis": ["a", "b"]}):
        weights = pm.Dirichlet("weights", np.ones(2))
        means = pm.Normal("means", [[-3, 0], [3, 0]], 1.0)
        scale = pm.HalfNormal.dist(2.0)
        packed = [
            pm.LKJCholeskyCov(f"packed{m}", n=2, eta=1, sd_dist=scale, compute_corr=False)
            for m in range(2)
        ]
        factors = [pm.math.expand_packed_triangular(2, values) for values in packed]
        bo.GaussianMixture("x", weights, means, factors, observed=data, dims=("point", "axis"))
        trace = pm.sample(200, tune=200, chains=1, random_seed=0, progressbar=False)
        with pytensor.config.change_flags(mode=PYTHON):
            few = trace.isel(draw=slice(3))
            pointwise = pm.compute_log_likelihood(few, progressbar=False).log_likelihood["x"]
            predicted = pm.sample_posterior_predictive(few, random_seed=0, progressbar=False)
    assert pointwise.dims == ("chain", "draw", "point")
    assert predicted.posterior_predictive["x"].shape == (1, 3, 400, 2)
    assert not trace.sample_stats["diverging"].any()
    truth = {"weights": WEIGHTS, "means": MEANS}
    truth |= {f"packed{m}": CHOL[m][np.tril_indices(2)] for m in range(2)}
    for name, want in truth.items():
        draws = trace.posterior[name].values[0]
        assert (draws.std(axis=0) < 0.15).all()
        assert (np.abs(draws.mean(axis=0) - want) < 4 * draws.std(axis=0)).all()

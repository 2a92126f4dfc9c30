"""Changing the coordinates of effects must change the density by the Jacobian alone."""

import numpy as np
import pymc as pm
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bayesops.sgmcmc.kernels.centring import Centring, identity
from bayesops.sgmcmc.target import Target
from bayesops.sgmcmc.tuning import centring
from bayesops.sgmcmc.tuning.variational import MeanField
from benchmarks import sgmcmc_hierarchies as hierarchies

pytestmark = pytest.mark.slow


def derivatives(function, point):
    steps = 1e-6 * np.eye(point.size)
    return np.array([function(point + step) - function(point - step) for step in steps]) / 2e-6


@pytest.fixture(scope="module")
def targets():
    with pm.Model() as model:
        scale = pm.HalfNormal("scale")
        upper = pm.StudentT("upper", nu=4, mu=pm.Normal("fixed"), sigma=scale, shape=2)
        pm.LogNormal("lower", upper[[0, 0, 1]], scale)
        pm.Gamma("gamma", 1 / scale, 2)
        pm.Beta("beta", 1 / scale, 2)
        pm.ZeroSumNormal("contrast", scale, shape=3)
        pm.MvNormal("pairs", upper, scale * np.array([[1, 0.5], [0.5, 2]]), shape=(2, 2))
    point = model.initial_point()
    return Target(model, point, may_standardise=True), model.compile_logp(mode="FAST_COMPILE")


@pytest.mark.extra
@settings(max_examples=3)
@given(st.integers(0, 2**32))
def test_the_density_and_its_gradient_follow_the_map(targets, seed):
    (target, logp), rng = targets, np.random.default_rng(seed)
    standardised = [target.names[name] for name in target.effects]
    assert standardised == ["upper", "lower", "gamma", "beta", "contrast", "pairs"]
    for name in target.effects:
        size = int(np.prod(target.shapes[name]))
        target.standardise(name, rng.exponential(size=size), rng.normal(size=size))
    entries = np.array([[2, 2, 0], [3, 3, 0], [3, 2, 1], [3, 3, 1]])
    point, centre = rng.normal(0, 0.5, (2, target.size))
    target.centring = Centring(entries, rng.normal(size=4), rng.random(4), centre)

    jacobian = derivatives(lambda x: target.flatten(target.unflatten(x)), point)
    found, gradient, _ = target.evaluate(point)
    assert found == pytest.approx(logp(target.unflatten(point)) + np.linalg.slogdet(jacobian)[1])
    expected = derivatives(lambda x: target.evaluate(x)[0], point)
    np.testing.assert_allclose(gradient, expected, atol=1e-5)
    target.centring = identity()


@pytest.mark.parametrize("centred", [True, False])
def test_either_form_of_the_effects_becomes_independent_of_their_scale(centred):
    sizes, tau = np.geomspace(1, 1000, 40).astype(int), 0.2
    group, y = hierarchies.one_way_data(sizes, tau)
    model = hierarchies.one_way(group, y, centred)
    target = Target(model, model.initial_point(), batch_dim="row", may_standardise=True)
    means = np.bincount(group, y) / (sizes + tau**-2) / (1 if centred else tau)
    fit = MeanField(np.r_[np.log(tau), means], np.full(target.size, 0.1), 0)
    centre = centring.reparameterise(target, fit, np.random.default_rng(0))

    def force_on_effects(change_in_scale):
        return target.evaluate(centre + np.r_[change_in_scale, np.full(40, 0.5)])[1][1:]

    for change in (-5, 2):
        np.testing.assert_allclose(force_on_effects(change), force_on_effects(0), rtol=1e-3)

import numpy as np
import pymc as pm
import pytensor
import pytest
from hypothesis import given
from hypothesis import strategies as st

import bayesops as bo
from tests.sgmcmc.helpers import smoothing_matrix


def descend(optimizer, centre, steps, dtype="float64"):
    """Minimise |x - centre|^2 / 2, from ones."""
    x = pytensor.shared(np.ones_like(centre, dtype))
    updates = optimizer(((x - centre) ** 2).sum() / 2, [x])
    step = pytensor.function([], updates=updates, mode="FAST_COMPILE")
    for _ in range(steps):
        step()
    return x.get_value()


@given(
    shape=st.sampled_from([(), (1,), (2,), (5,), (3, 4)]),
    sigma=st.sampled_from([0, 1, 2.5]),
    momentum=st.sampled_from([0, 0.9]),
    dampening=st.sampled_from([0, 0.3]),
    decay=st.sampled_from([0, 0.5]),
    nesterov=st.booleans(),
)
def test_updates(shape, sigma, momentum, dampening, decay, nesterov):
    nesterov = nesterov and momentum > 0 and dampening == 0
    centre = np.random.default_rng(0).normal(size=shape)
    x, velocity = np.ones(centre.size), None
    for _ in range(4):
        gradient = np.linalg.solve(smoothing_matrix(shape, sigma), x - centre.ravel() + decay * x)
        if momentum:
            first = velocity is None
            velocity = gradient if first else momentum * velocity + (1 - dampening) * gradient
            gradient = gradient + momentum * velocity if nesterov else velocity
        x = x - 0.1 * gradient
    optimizer = bo.laplacian_sgd(0.1, sigma, momentum, dampening, decay, nesterov)
    np.testing.assert_allclose(descend(optimizer, centre, 4).ravel(), x, atol=1e-12)


def test_smoothing_does_not_move_the_optimum_under_weight_decay():
    centre = np.array([3.0, -1, 4, -1, 5])
    found = descend(bo.laplacian_sgd(0.3, 2.0, 0.5, weight_decay=1), centre, 200, "float32")
    assert found.dtype == "float32"
    np.testing.assert_allclose(found, centre / 2, atol=1e-4)


@pytest.mark.slow
def test_pm_fit():
    y = np.sin(np.arange(8.0))
    with pm.Model():
        pm.Normal("y", pm.Normal("x", shape=8), observed=y)
        optimizer = bo.laplacian_sgd(5e-4, 1.0, momentum=0.8, nesterov=True)
        fit = pm.fit(10_000, obj_optimizer=optimizer, random_seed=0, progressbar=False)
    np.testing.assert_allclose(fit.mean.eval(mode="FAST_COMPILE"), y / 2, atol=0.1)
    np.testing.assert_allclose(fit.std.eval(mode="FAST_COMPILE"), 0.5**0.5, atol=0.1)


@pytest.mark.parametrize(
    "options, message",
    [
        (dict(learning_rate=0), "learning_rate"),
        (dict(sigma=-1), "sigma"),
        (dict(weight_decay=np.inf), "weight_decay"),
        (dict(momentum=1), "momentum must be below 1"),
        (dict(nesterov=True), "nesterov needs"),
        (dict(nesterov=True, momentum=0.5, dampening=0.1), "nesterov needs"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(bo.InputError, match=message):
        bo.laplacian_sgd(**dict(learning_rate=0.1, sigma=1) | options)

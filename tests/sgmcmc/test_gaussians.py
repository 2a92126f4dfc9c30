"""Every method must leave a Gaussian's covariance as it is."""

from functools import cache

import arviz as az
import numpy as np
import pymc as pm
import pytest
import scipy.linalg
from hypothesis import given
from hypothesis import strategies as st

from bayesops.sgmcmc import preconditioners
from benchmarks import sgmcmc_models
from tests.sgmcmc.helpers import pooled, sample, smoothing_matrix

pytestmark = pytest.mark.slow

METHODS = ["sgld", "psgld", "sghmc", "sgnht"]
MANUAL = dict(preconditioner=None, control_variates=False)
gaussian = cache(sgmcmc_models.gaussian)


def has_covariance(draws, covariance):
    return sgmcmc_models.covariance_error(draws, covariance) < 0.1


@pytest.mark.parametrize("sigma", [0, 1.0])
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("size", [1, 2, 3, 64])
def test_stationary_covariance(size, method, sigma):
    model, covariance = gaussian(size)
    idata = sample(model, 8000, method=method, smoothing={"x": sigma} if sigma else None)
    assert has_covariance(pooled(idata, "x"), covariance)
    assert not idata.sample_stats["diverging"].any()


@pytest.mark.parametrize(
    "options",
    [
        *(dict(method=method, step_size=0.1, thin=30, **MANUAL) for method in METHODS),
        *(dict(method=method, schedule="decaying") for method in ("sgld", "sghmc")),
        *(dict(method=method, schedule="cyclical") for method in METHODS),
        *(dict(preconditioner=kind) for kind in ("laplace", "diagonal", None)),
        dict(method="psgld", preconditioner=None),
        dict(method="sghmc", friction=5.0),
    ],
    ids=str,
)
def test_covariance_under_other_settings(options):
    model, covariance = gaussian(3)
    idata = sample(model, 8000, smoothing={"x": 1.0}, **options)
    assert has_covariance(pooled(idata, "x"), covariance)


@pytest.mark.parametrize("mistake", [None, "noise times step", "late decay", "plain momentum"])
def test_the_check_catches_the_usual_mistakes(mistake):
    _, covariance = gaussian(3)
    likelihood = np.linalg.inv(covariance) - np.eye(3)
    inverse = np.linalg.inv(smoothing_matrix((3,), 1.0))
    root, step = scipy.linalg.sqrtm(inverse), 0.02
    rng = np.random.default_rng(0)
    x = velocity = np.zeros((8000, 3))
    for _ in range(600):
        drift = x @ likelihood @ inverse + (x if mistake == "late decay" else x @ inverse)
        noise = np.sqrt(2 * step) * rng.standard_normal(x.shape) @ root
        move = -step * drift + noise * (step if mistake == "noise times step" else 1)
        velocity = move + (0.9 * velocity if mistake == "plain momentum" else 0)
        x = x + velocity
    assert has_covariance(x, covariance) == (mistake is None)


def test_smoothed_sgld_takes_the_published_step():
    """The covariance alone would pass if smoothing did nothing; the dynamics would not."""
    model, covariance = gaussian(3)
    step = 0.1
    idata = sample(model, 200_000, thin=1, step_size=step, smoothing={"x": 2.0}, **MANUAL)
    x = idata.posterior["x"].values[0]
    # Successive steps share noise, so compare lags two and one.
    decay = (x[2:].T @ x[:-2]) @ np.linalg.inv(x[1:-1].T @ x[:-2])
    drift = np.linalg.inv(smoothing_matrix((3,), 2.0)) @ np.linalg.inv(covariance)
    np.testing.assert_allclose((np.eye(3) - decay) / step, drift, atol=0.06)


class Layout:
    def __init__(self, shape):
        size = int(np.prod(shape))
        self.size, self.names = size + 3, {"a": "a", "x_log__": "x"}
        self.shapes = {"a": (3,), "x_log__": shape}
        self.slices = {"a": slice(0, 3), "x_log__": slice(3, 3 + size)}


@given(st.lists(st.integers(1, 5), min_size=1, max_size=3).map(tuple), st.floats(0, 20))
def test_smoothing_acts_on_one_variable_over_its_own_axes(shape, sigma):
    layout = Layout(shape)
    scale = np.linspace(0.5, 2, layout.size)
    factor = preconditioners.smoothed(preconditioners.diagonal(scale), layout, {"x": sigma})
    identity = np.eye(layout.size)
    root = preconditioners.colour(factor, identity).T
    inverse = scipy.linalg.block_diag(np.eye(3), np.linalg.inv(smoothing_matrix(shape, sigma)))
    np.testing.assert_allclose(root @ root.T, inverse * np.outer(scale, scale), atol=1e-12)
    np.testing.assert_allclose(preconditioners.force(factor, identity), root, atol=1e-12)
    np.testing.assert_allclose(preconditioners.whiten(factor, root.T), identity, atol=1e-10)


def test_smoothing_doubles_the_ess_of_a_smooth_field():
    model, sd = sgmcmc_models.smooth_field()
    ess = []
    for smoothing in (None, {"field": 10.0}):
        idata = sample(model, 20_000, thin=1, preconditioner="diagonal", smoothing=smoothing)
        np.testing.assert_allclose(pooled(idata, "field").std(0) / sd, 1, atol=0.1)
        ess.append(float(az.ess(idata)["field"].min()))
    assert ess[1] > 2 * ess[0]


def test_only_the_cyclical_schedule_visits_both_modes():
    model = sgmcmc_models.two_modes()
    assert (sample(model).posterior["x"] > 0).all()
    x = sample(model, schedule="cyclical").posterior["x"].values
    share = (x[..., 0] > 0).mean(1)
    assert ((share > 0.1) & (share < 0.9)).all()
    np.testing.assert_allclose((np.abs(x) - 5).std(), 0.5, rtol=0.1)


def test_a_model_too_large_for_a_dense_matrix():
    """Scales span four decades, and one direction is 10 times wider than the rest."""
    size = 1500
    scale = np.logspace(-2, 2, size)
    with pm.Model() as model:
        white = pm.Flat("x", shape=size) / scale - 3
        pm.Potential("p", -((white**2).sum() - 0.99 * white.sum() ** 2 / size) / 2)
    white = pooled(sample(model, 1000, tune=400), "x") / scale - 3
    np.testing.assert_allclose(white.std(0), np.sqrt(1 + 99 / size), rtol=0.1)
    np.testing.assert_allclose(white.mean(0), 0, atol=0.15)
    np.testing.assert_allclose(white.sum(1).std() / np.sqrt(size), 10, rtol=0.15)

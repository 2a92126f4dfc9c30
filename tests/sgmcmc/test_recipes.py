"""What set-up finds in a model, and what it spends on that."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bayesops.sgmcmc import preconditioners
from bayesops.sgmcmc.target import Target
from bayesops.sgmcmc.tuning import blocks, centring
from bayesops.sgmcmc.tuning.budget import Budget
from bayesops.sgmcmc.tuning.hessian import Hessian
from bayesops.sgmcmc.tuning.variational import Fitter, MeanField
from benchmarks import sgmcmc_hierarchies as hierarchies
from tests.sgmcmc.helpers import pooled, sample


class Quadratic:
    """Stands in for a compiled Gaussian model."""

    def __init__(self, precision, **shapes):
        self.precision, self.shapes, self.size = precision, shapes, len(precision)
        ends = np.cumsum([0, *(int(np.prod(shape)) for shape in shapes.values())])
        self.slices = {name: slice(*ends[n : n + 2]) for n, name in enumerate(shapes)}
        self.dtypes = dict.fromkeys(shapes, "float64")

    def evaluate_many(self, points, rows, weights):
        return None, -points @ self.precision

    def approximate(self, rng):
        sd = np.diag(self.precision) ** -0.5
        return blocks.approximate(self, Hessian(self, 0 * sd, sd, None, None), lambda: True, rng)


@settings(max_examples=10)
@given(st.integers(0, 2**32), st.integers(1, 3), st.sampled_from([25, 40]))
def test_blocks_whiten_random_slopes_and_crossed_effects(seed, width, raters):
    rng, rows, groups = np.random.default_rng(seed), 8000, 40
    x = np.c_[np.ones(rows), rng.normal(3, 1, (rows, width - 1))]
    group = np.eye(groups)[rng.choice(groups, rows, p=rng.dirichlet(np.full(groups, 2)))]
    slopes = (x[:, :, None] * group[:, None]).reshape(rows, -1)
    design = np.c_[x, slopes, np.eye(raters)[rng.integers(raters, size=rows)]]
    precision = design.T @ design + np.eye(design.shape[1])
    target = Quadratic(precision, mean=(width,), slopes=(width, groups), rater=(raters,))
    factor, _, is_positive = target.approximate(rng)

    identity = np.eye(target.size)
    root = preconditioners.colour(factor, identity).T
    assert is_positive and np.linalg.cond(root.T @ precision @ root) < 2.5
    assert len(factor.gains) < target.size / 3
    np.testing.assert_allclose(preconditioners.force(factor, identity), root, atol=1e-12)
    np.testing.assert_allclose(preconditioners.whiten(factor, root.T), identity, atol=1e-9)


def test_correlated_coefficients_are_not_taken_for_groups():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, 120)) + rng.normal(size=(300, 1))
    assert Quadratic(x.T @ x, beta=(120,)).approximate(rng) is None


@pytest.mark.slow
def test_centring_holds_correlated_effects_still_as_their_scales_move():
    rng, sizes = np.random.default_rng(0), np.r_[np.full(5, 3000), 0]
    group = np.repeat(np.arange(6), sizes)
    x, y = rng.normal(size=(2, group.size))

    def effects(z, log_variance, lean, log_sd, exp):
        return exp(log_variance / 2) * z[:, 0], lean * z[:, 0] + exp(log_sd) * z[:, 1]

    with pm.Model(coords={"row": np.arange(y.size)}) as model:
        z, scales = pm.Normal("z", shape=(6, 2)), pm.Normal("scales", shape=3)
        intercept, slope = effects(z, scales[0], scales[1], scales[2], pt.exp)
        pm.Normal(
            "y", pm.Normal("mean") + intercept[group] + slope[group] * x, observed=y, dims="row"
        )
    target = Target(model, model.initial_point(), batch_dim="row")
    centre, without_data = rng.normal(0, 0.5, target.size), slice(10, 12)
    centre[without_data] = 0  # the prior's mean
    target.centring = centring.find(target, MeanField(centre, np.full(target.size, 0.02), 0), rng)

    centre[without_data] = 0.7
    moved = centre.copy()
    moved[target.slices["scales"]] += 0.01
    before, after = map(target.unflatten, (centre, moved))
    old, new = (np.array(effects(at["z"], *at["scales"], np.exp)) for at in (before, after))
    assert np.abs(new - old)[:, :5].max() < 2e-4
    np.testing.assert_allclose(after["z"][5], before["z"][5])


@pytest.fixture(scope="module")
def factorisation():
    """Drawn from its own prior, so that exact intervals cover at their nominal rate."""
    rng = np.random.default_rng(0)
    truth = rng.normal(size=(60, 2)) @ rng.normal(size=(2, 80))
    user, item = rng.integers(60, size=4000), rng.integers(80, size=4000)
    with pm.Model(coords={"row": np.arange(4000)}) as model:
        u, v = pm.Normal("u", shape=(60, 2)), pm.Normal("v", shape=(80, 2))
        pm.Normal(
            "y", (u[user] * v[item]).sum(1), observed=rng.normal(truth[user, item]), dims="row"
        )
    return model, truth


@pytest.mark.slow
@pytest.mark.filterwarnings("error", "ignore::ResourceWarning")
@pytest.mark.parametrize("options", [{}, dict(batch_size=400), dict(method="psgld")], ids=str)
def test_a_factorisation_is_calibrated_and_judged_on_its_predictions(factorisation, options):
    model, truth = factorisation
    draws = 600 if "method" in options else 300  # by seed, 300 of pSGLD have an ESS of 90 to 260
    idata = sample(model, draws, batch_dim="row", compute_convergence_checks=True, **options)
    u, v = (pooled(idata, name).reshape(2 * draws, -1, 2) for name in "uv")
    means = u @ v.mT
    assert np.std((means.mean(0) - truth) / means.std(0)) == pytest.approx(1, abs=0.1)
    found = idata.sample_stats.attrs
    assert (found["recipe"], found["preconditioner"]) == ("no single centre", "diagonal")
    assert found["method"] == options.get("method", "sghmc")
    assert found["prediction_r_hat"] < 1.03 and found["prediction_ess"] > 100


def test_a_seed_repeats_adaptive_chains_whatever_the_cores(factorisation):
    first, second = (
        sample(factorisation[0], 20, tune=50, batch_dim="row", batch_size=400, cores=cores)
        for cores in (1, 2)
    )
    np.testing.assert_array_equal(first.posterior["u"], second.posterior["u"])
    assert first.sample_stats.attrs["setup_passes"] == second.sample_stats.attrs["setup_passes"]


def test_chains_that_predict_differently_are_reported(factorisation):
    with pytest.warns(UserWarning, match="predictions disagree"):
        options = dict(step_size=1e-4, thin=1, compute_convergence_checks=True)
        sample(factorisation[0], 50, tune=0, batch_dim="row", **options)


@pytest.mark.parametrize("seed", [2, 4])  # with these, both variational fits end at one optimum
def test_a_factorisation_is_recognised_by_its_mirror_image(factorisation, seed):
    idata = sample(factorisation[0], 5, tune=0, thin=1, batch_dim="row", random_seed=seed)
    assert idata.sample_stats.attrs["recipe"] == "no single centre"


@pytest.mark.extra
@pytest.mark.parametrize("seed", range(8))
def test_fits_at_two_scales_of_a_hierarchy_are_not_taken_for_two_centres(shared, seed):
    model = hierarchies.irt_2pl(shared / "data" / "irt_2pl", centred=True)
    idata = sample(model, 5, tune=0, thin=1, batch_dim="row", random_seed=seed)
    assert idata.sample_stats.attrs["recipe"] == "one centre"


def test_a_stretch_of_the_effects_is_told_from_a_relabelling(factorisation):
    model, rng = factorisation[0], np.random.default_rng(0)
    target = Target(model, model.initial_point(), batch_dim="row")
    mean = rng.normal(size=target.size)
    fitter, fit = Fitter(target, mean, rng), MeanField(mean, np.ones(target.size), 0)
    assert fitter.differ_by_a_stretch(fit, fit._replace(mean=3 * mean + 1))
    for other in (mean, -3 * mean, 3 * rng.permutation(mean)):
        assert not fitter.differ_by_a_stretch(fit, fit._replace(mean=other))


def test_set_up_keeps_to_a_budget_that_grows_with_the_run(factorisation, monkeypatch):
    model, _ = factorisation
    target = Target(model, model.initial_point(), batch_dim="row")
    assert Budget(target, 8000).passes == pytest.approx(4 * Budget(target, 2000).passes, abs=4)

    def spent():  # pilot chains, which cannot suit this model, would go on for long
        idata = sample(model, 5, tune=0, batch_dim="row", preconditioner="laplace", thin=1)
        return idata.sample_stats.attrs["setup_passes"]

    monkeypatch.setattr("bayesops.sgmcmc.tuning.budget._PASSES_PER_ITERATION", 6)
    assert 300 < spent() < Budget(target, 10).passes == 3000

"""Default settings on posteriors that are not Gaussian, or not well scaled."""

import numpy as np
import pymc as pm
import pytest
from scipy import special

from benchmarks import sgmcmc_models
from tests.sgmcmc.helpers import assert_matches, pooled, sample

pytestmark = pytest.mark.slow

DEFAULTS = dict(tune=1000, chains=4)


@pytest.mark.parametrize("name, batch_size", [("diamonds", None), ("kidiq", 64)])
def test_published_posteriors(shared, name, batch_size):
    model = getattr(sgmcmc_models, name)(shared / "data" / name)
    idata = sample(model, batch_dim="row", batch_size=batch_size, **DEFAULTS)
    draws = np.hstack([pooled(idata, rv.name) for rv in model.free_RVs])
    assert_matches(draws, *sgmcmc_models.published_reference(shared / "data" / name))


def exact_hierarchy(group, y):
    """The means and sds of tau and the effects. These integrate out, so quadrature will do."""
    tau, sizes = np.linspace(1e-3, 2, 4000)[:, None], np.bincount(group)
    means, variance = np.bincount(group, y) / sizes, tau**2 + 1 / sizes
    weight = special.softmax(
        -(tau[:, 0] ** 2 + (means**2 / variance + np.log(variance)).sum(1)) / 2
    )
    shrinkage = tau**2 / variance
    first = weight @ np.hstack([tau, shrinkage * means])
    second = weight @ np.hstack([tau**2, (shrinkage * means) ** 2 + shrinkage / sizes])
    return first, np.sqrt(second - first**2)


@pytest.mark.parametrize(
    "sizes, centred, options",
    [
        (np.full(40, 25), True, DEFAULTS),
        # With many groups, tau feels gradient noise that is too slight to show in any one effect.
        (np.full(1100, 12), True, {}),
        # Without partial centring, these large groups would need a thousand steps for each draw.
        (np.geomspace(2, 10_000, 120).astype(int), False, dict(draws=2000)),
    ],
    ids=["few groups", "many groups", "non-centred"],
)
def test_a_hierarchical_model_with_no_mode(sizes, centred, options):
    rng = np.random.default_rng(0)
    group = np.repeat(np.arange(sizes.size), sizes)
    y = rng.normal(rng.normal(0, 0.4, sizes.size)[group])
    with pm.Model(coords={"row": np.arange(y.size)}) as model:
        tau = pm.HalfNormal("tau")
        if centred:
            effect = pm.Normal("effect", 0, tau, shape=sizes.size)
        else:
            effect = pm.Deterministic("effect", tau * pm.Normal("z", shape=sizes.size))
        pm.Normal("y", effect[group], observed=y, dims="row")
    idata = sample(model, batch_dim="row", batch_size=400, **options)

    draws = np.hstack([pooled(idata, "tau"), pooled(idata, "effect")])
    assert_matches(draws, *exact_hierarchy(group, y))
    assert idata.sample_stats.attrs["preconditioner"] == ("block" if sizes.size > 100 else "dense")
    assert centred or idata.sample_stats["n_steps"].max() < 50


def test_skewed_rates_of_rare_groups():
    """Some groups have two rows in 3,000, so uniform batches would seldom see them."""
    rng = np.random.default_rng(0)
    group = np.repeat(np.arange(8), [2, 2, 3, 5, 10, 78, 900, 2000])
    y = rng.poisson(2.0, group.size)
    with pm.Model(coords={"row": np.arange(y.size)}) as model:
        pm.Poisson("y", pm.Gamma("rate", 2, 1, shape=8)[group], observed=y, dims="row")
    idata = sample(model, batch_dim="row", batch_size=50, **DEFAULTS)
    shape, rate = 2 + np.bincount(group, y), 1 + np.bincount(group)
    assert_matches(pooled(idata, "rate"), shape / rate, np.sqrt(shape) / rate)
    assert idata.sample_stats["n_steps"].max() < 100

"""Default settings on posteriors that are not Gaussian, or not well scaled."""

import numpy as np
import pymc as pm
import pytest

from benchmarks import sgmcmc_hierarchies as hierarchies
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


@pytest.mark.parametrize(
    "sizes, tau, centred, options",
    [
        (np.full(40, 25), 0.4, True, DEFAULTS | dict(batch_size=400)),
        # With many groups, tau feels gradient noise that is too slight to show in any one effect.
        (np.full(1100, 12), 0.4, True, dict(batch_size=400)),
        # The data cannot tell these groups apart, so the centred form is a funnel.
        (np.full(1100, 12), 0.02, True, {}),
        # Without partial centring, these large groups would need a thousand steps for each draw.
        (np.geomspace(2, 10_000, 120).astype(int), 0.4, False, dict(draws=2000, batch_size=400)),
    ],
    ids=["few groups", "many groups", "funnel", "non-centred"],
)
def test_a_hierarchical_model_with_no_mode(sizes, tau, centred, options):
    data = hierarchies.one_way_data(sizes, tau)
    idata = sample(hierarchies.one_way(*data, centred), batch_dim="row", **options)

    draws = np.hstack([pooled(idata, "tau"), pooled(idata, "effect")])
    assert_matches(draws, *hierarchies.exact_one_way(*data), sd_tolerance=0.13)
    assert idata.sample_stats.attrs["preconditioner"] == ("block" if sizes.size > 100 else "dense")
    assert centred or idata.sample_stats["n_steps"].max() < 50


@pytest.mark.extra
def test_item_responses_agree_in_both_forms(shared):
    centred, non_centred = (
        sample(hierarchies.irt_2pl(shared / "data" / "irt_2pl", form), 2000, batch_dim="row")
        for form in (True, False)
    )
    for name in ("sigma_theta", "sigma_a", "sigma_b", "theta", "b"):
        expected = pooled(non_centred, name)
        assert_matches(pooled(centred, name), expected.mean(0), expected.std(0), sd_tolerance=0.15)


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

"""Every form of the model has the density of the PyMC model that users get."""

from functools import cache

import numpy as np
import pytensor
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytensor.compile.mode import Mode
from scipy import stats
from scipy.special import logsumexp, softmax

from bayesops.deconvolution.analysis.new_samples import SampleDensity
from bayesops.deconvolution.inference.pilot.scoring import update_genes, update_samples
from bayesops.deconvolution.inference.posterior.compiled import CompiledDensity
from bayesops.deconvolution.inference.posterior.target import numpy_target
from bayesops.deconvolution.model import families, scale
from bayesops.deconvolution.model.density import log_density
from bayesops.deconvolution.model.expected import Expected, ExpectedWithoutFactors
from bayesops.deconvolution.model.pymc_model import build_model
from tests.deconvolution.cohorts import KINDS, nearby, specification_of


@cache
def pymc_density(kind):
    model = build_model(specification_of(kind), "cpu")
    names, inputs = zip(*((rv.name, model.rvs_to_values[rv]) for rv in model.free_RVs), strict=True)
    logp = model.logp()
    mode = Mode(linker="py", optimizer="fast_compile")
    function = pytensor.function(inputs, [logp, *pytensor.grad(logp, list(inputs))], mode)
    centre = numpy_target(specification_of(kind), every_variable=True).centre

    def density(values):
        value, *gradient = function(*((centre | values)[name] for name in names))
        return value, dict(zip(names, gradient, strict=True))

    return density


def assert_same_density(found, expected, centre, tolerance):
    points = [nearby(centre, seed) for seed in (0, 1)]
    (first, gradient), (second, _) = map(found, points)
    (true_first, true_gradient), (true_second, _) = map(expected, points)
    assert first - second == pytest.approx(
        true_first - true_second, abs=tolerance * abs(true_first)
    )
    for name, slope in true_gradient.items():
        if name in centre and slope.size:
            assert np.abs(gradient[name] - slope).max() <= tolerance * np.abs(slope).max(), name


@pytest.mark.parametrize("kind", KINDS)
def test_the_numpy_density(kind):
    target = numpy_target(specification_of(kind))
    assert_same_density(target.log_density, pymc_density(kind), target.centre, 1e-9)


@pytest.mark.parametrize("kind", KINDS)
def test_the_compiled_density(kind):
    specification = specification_of(kind)
    density, centre = CompiledDensity(specification, "cpu"), numpy_target(specification).centre
    assert_same_density(density, pymc_density(kind), centre, 1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["plain", "factors", "reference"])
def test_the_compiled_density_in_float32(kind):
    specification = specification_of(kind)
    density = CompiledDensity(specification, "cpu", dtype="float32")
    target = numpy_target(specification)
    assert_same_density(density, target.log_density, target.centre, 1e-5)
    logps = [density(nearby(target.centre, seed))[0] for seed in range(5)]
    errors = [target.log_density(nearby(target.centre, n))[0] - x for n, x in enumerate(logps)]
    assert 1e-7 < np.std(errors) < 1e-3  # NUTS bears errors of about 0.1


def test_the_numpy_density_of_the_counts_is_scipys():
    specification = specification_of("factors")
    data, gaps = specification.data, []
    for seed in (0, 1):
        values = nearby(numpy_target(specification).centre, seed)
        point = specification.point_at(values)
        logs = np.einsum("sjk,jkg->sjg", point.latents, point.basis) + point.profile
        means = np.exp(logs + point.abundance[:, :, None]).sum(axis=1)
        size, reads = 1 / data.dispersion, data.observed_counts.sum(axis=1)
        expected = stats.nbinom.logpmf(data.observed_counts, size, size / (size + means)).sum()
        expected += stats.t.logpdf(values["log_profile"], 3, specification.centre).sum()
        expected += stats.norm.logpdf(values["latents"]).sum()
        for name, sizes in (
            ("abundance", reads[:24, None] / 3),
            ("reference_abundance", reads[24:]),
        ):
            expected += (stats.expon.logpdf(np.exp(values[name]), scale=sizes) + values[name]).sum()
        gaps.append(log_density(specification, values)[0] - expected)
    assert gaps[0] == pytest.approx(gaps[1], abs=1e-6)


@given(st.integers(0, 1000), st.integers(1, 2), st.integers(1, 2))
def test_sums_by_matrix_products_are_those_over_the_shares(seed, first, second):
    rng = np.random.default_rng(seed)
    abundance, profile = rng.lognormal(8, 3, (5, 3)), rng.lognormal(-8, 3, (3, 7))
    abundance[0, 0] = profile[1, 0] = 0
    dispersions, weights, matrices = rng.random((3, 7)), rng.random((5, 7)), rng.random((7, 3, 3))
    plain = Expected(abundance.T[:, :, None] * profile[:, None], dispersions, 0.3)
    fast = ExpectedWithoutFactors(abundance, profile, dispersions, 0.3)
    for result in (
        lambda e: e.shares,
        lambda e: e.information,
        lambda e: e.blend_pairs(matrices),
        lambda e: e.by_gene(weights, first),
        lambda e: e.pairs_by_gene(weights, first, second),
    ):
        np.testing.assert_allclose(result(fast), result(plain), rtol=1e-10)


def test_the_pilots_steps_stand_still_only_at_the_models_mode():
    specification = specification_of("plain")
    point, counts = (
        specification.point_at(nearby(numpy_target(specification).centre, 0)),
        specification.design.counts,
    )
    point.dispersion = np.full_like(point.dispersion, 0.05)  # then no step changes the dispersions
    point.independence = 0.0
    model = build_model(specification, "cpu")
    model["dispersion"].set_value(np.full(counts.shape, 0.05))

    def gradient(name):
        values = specification.values_at(point) | {"conversion_error": np.zeros(3)}
        slope = pytensor.grad(model.logp(), model.rvs_to_values[model[name]])
        at = {model.rvs_to_values[rv]: values[rv.name] for rv in model.free_RVs}
        return slope.eval(at, mode=Mode("py", "fast_compile"), on_unused_input="ignore")

    assert np.abs(gradient("abundance")).max() > 1
    for _ in range(60):
        update_samples(point, counts)
    assert np.abs(gradient("abundance")).max() < 1e-4
    for _ in range(60):
        update_genes(point, counts, specification.centre)
    assert np.abs(gradient("log_profile")).max() < 1e-4


def test_applys_density_of_one_sample():
    specification = specification_of("factors")
    centre = numpy_target(specification).centre
    rows = np.hstack([centre["abundance"][0], centre["latents"][0]]) + np.array([[0.0], [0.1]])
    expected = []
    for row in rows:
        values = {name: value.copy() for name, value in centre.items()}
        values["abundance"][0], values["latents"][0] = row[:3], row[3:]
        expected.append(pymc_density("factors")(values)[0])
    found = SampleDensity(specification.pilot)(
        rows, specification.design.counts[0], 1.0, specification.data.dispersion[0]
    )
    assert np.diff(found) == pytest.approx(np.diff(expected), rel=1e-8)


@pytest.mark.parametrize(
    "family",
    [
        families.Normal(1.0, 2.0),
        families.LogNormal(-3.0, 1.0),
        families.StudentT(5.0, 1.0, 0.5),
        families.Exponential(np.array(0.1)),
        families.Gamma(np.array(0.4), np.array(0.1)),
        families.Beta(np.array(9.0), np.array(3.0)),
    ],
    ids=lambda family: type(family).__name__,
)
def test_a_familys_draws_follow_its_density(family):
    grid = np.linspace(-30, 30, 60_001)
    log_density = family.log_density(grid)
    cdf = np.exp(log_density - logsumexp(log_density)).cumsum()
    draws = family.draw(np.random.default_rng(0), (4000,))
    assert stats.kstest(draws, lambda x: np.interp(x, grid, cdf)).pvalue > 0.01
    assert family.mode_and_sd()[0] == pytest.approx(grid[log_density.argmax()], abs=1e-3)


def test_an_anchors_slack_follows_the_uncertainty_of_its_sample():
    """The delta method beside draws from the sample's own covariance."""
    specification = specification_of("anchors")
    logs, covariance = specification.pilot.abundance[:5], specification.sample_covariance[:5]
    noise = np.linalg.cholesky(covariance) @ np.random.default_rng(0).normal(size=(3, 4000))
    expected = np.arcsin(np.sqrt(softmax(logs[..., None] + noise, axis=1))).std(axis=2)
    found = scale.angle_variance(softmax(logs, axis=1), covariance) ** 0.5
    np.testing.assert_allclose(found, expected, rtol=0.15)

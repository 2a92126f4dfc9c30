"""The whitening changes the variables, and not the posterior."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax

from bayesops.deconvolution.inference.posterior import calibration, laplace
from bayesops.deconvolution.inference.posterior.added import fit_gaussian
from bayesops.deconvolution.inference.posterior.bijections import (
    Affine,
    Conditionals,
    Correlated,
    Regression,
)
from bayesops.deconvolution.inference.posterior.compiled import CompiledDensity
from bayesops.deconvolution.inference.posterior.nuts_kernel import run_segment
from bayesops.deconvolution.inference.posterior.target import numpy_target
from bayesops.deconvolution.inference.posterior.whitening_kernel import log_density
from tests.deconvolution.cohorts import KINDS, specification_of


def numerical_jacobian(function, point, step=1e-6):
    nudges = step * np.eye(len(point))
    return (function(point + nudges) - function(point - nudges)) / (2 * step)


def assert_exact(bijection, points, direction):
    """Its log Jacobian is right up to a constant, and so is the gradient that it gives."""
    gaps = []
    for point in points:
        jacobian = numerical_jacobian(lambda x: bijection(x)[0], point)
        _, log_jacobian, pullback = bijection(point)
        gaps.append(log_jacobian - np.linalg.slogdet(jacobian)[1])
        expected = jacobian @ direction + numerical_jacobian(lambda x: bijection(x)[1], point)
        np.testing.assert_allclose(pullback(direction), expected, rtol=1e-4, atol=1e-4)
    assert gaps[0] == pytest.approx(gaps[1], abs=1e-4)


@pytest.mark.parametrize("kind", ["plain", "everything"])
def test_the_whole_whitening(kind):
    rng = np.random.default_rng(0)
    whitening = calibration.calibrate(numpy_target(specification_of(kind)), rng)
    assert sum(isinstance(m, Regression) for m in whitening.shared.maps) == 2 * (
        kind == "everything"
    )
    *points, direction = rng.normal(size=(3, whitening.layout.size))
    assert_exact(whitening, points, direction)


@pytest.mark.parametrize("kind", KINDS)
def test_the_compiled_step_is_the_numpy_one(kind):
    specification, rng = specification_of(kind), np.random.default_rng(0)
    whitening = calibration.calibrate(numpy_target(specification), rng)
    shift, scale = 0.1 * rng.normal(size=(2, whitening.layout.size))
    correlated = Correlated(np.array([4, 1, 2]), np.eye(3) + 0.2 * rng.normal(size=(3, 3)))
    whitening = replace(whitening, adapted=Affine(shift, 1 + scale), added=correlated)
    density = CompiledDensity(specification, "cpu")
    posterior, start = density.whitened(whitening), rng.normal(size=len(shift))
    chain = run_segment(log_density, posterior, start, rng, 3, 0.01, 3, np.zeros(1, bool))
    for draw, logp, gradient in zip(chain.draws, chain.stats["logp"], chain.gradients, strict=True):
        expected = whitening.log_density(density, draw)
        assert logp == pytest.approx(expected[0], rel=1e-12)
        np.testing.assert_allclose(gradient, expected[1], rtol=1e-7, atol=1e-7)


@given(st.integers(0, 1000), st.integers(1, 4), st.integers(0, 2), st.floats(0.01, 1))
def test_any_blocks(seed, bounded, others, spread):
    rng, places = np.random.default_rng(seed), bounded + others
    roots = spread * (np.eye(places) + 0.3 * rng.normal(size=(3, places, places)))
    covariance = roots @ roots.transpose(0, 2, 1) + 0.1 * spread**2 * np.eye(places)
    index = rng.permutation(3 * places + 2)[2:].reshape(3, places)
    conditionals = Conditionals.from_covariance(index, covariance, bounded)
    *points, direction = rng.normal(size=(3, index.size + 2))
    assert_exact(conditionals, points, direction)
    slopes = numerical_jacobian(lambda x: conditionals(x)[0], np.zeros(index.size + 2))
    found = (slopes.T @ slopes)[index[:, :, None], index[:, None]]
    np.testing.assert_allclose(found, covariance, atol=1e-6)


def test_a_source_that_is_absent_gets_a_posterior_against_zero():
    """The approximation beside NUTS, which is exact whatever the whitening."""
    target, rng = numpy_target(specification_of("absent")), np.random.default_rng(0)
    whitening = calibration.calibrate(target, rng)
    white = rng.normal(size=(1500, target.layout.size))
    posterior = CompiledDensity(target.specification, "cpu").whitened(whitening)
    chain = run_segment(log_density, posterior, white[0], rng, 800, 0.4, 3, np.zeros(1, bool))
    found, exact = (
        softmax(whitening.values(draws)["abundance"][:, 0], axis=1)[:, 2]
        for draws in (white, chain.draws)
    )
    assert exact.mean() < 2.5 * exact.std()  # a plain Gaussian would cross zero
    assert found.min() > 0
    ends = [0.05, 0.5, 0.95]
    np.testing.assert_allclose(
        np.quantile(found, ends), np.quantile(exact, ends), atol=0.3 * exact.std()
    )


def test_the_check_measures_the_departure_from_a_normal():
    target, rng = numpy_target(specification_of("plain")), np.random.default_rng(0)
    whitening = calibration.calibrate(target, rng)

    def twice_as_precise(values):
        logp, gradient = target.log_density(values)
        return 2 * logp, {name: 2 * slope for name, slope in gradient.items()}

    assert laplace.check(whitening, target.log_density, rng).of_mixtures.max() < 0.2
    # The residual is then -u, whose mean square is one.
    assert laplace.check(whitening, twice_as_precise, rng).of_mixtures.min() > 0.7


@pytest.mark.parametrize("size", [1, 5, 80])
def test_added_variables_are_found_however_far_and_narrow(size):
    rng = np.random.default_rng(size)
    mean, sds = rng.normal(0, 100, size), 10 ** rng.uniform(-2, 1, size)
    correlation = 0.95 * (size < 80)
    covariance = np.outer(sds, sds) * (correlation + (1 - correlation) * np.eye(size))
    precision = np.linalg.inv(covariance)
    found, root = fit_gaussian(lambda x: precision @ (mean - x), np.zeros(size), rng)
    np.testing.assert_allclose((found - mean) / sds, 0, atol=0.3)
    np.testing.assert_allclose(np.linalg.norm(np.atleast_2d(root), axis=0), sds, rtol=0.1)


def test_the_check_fails_where_the_model_rules_draws_out():
    target, rng = numpy_target(specification_of("plain")), np.random.default_rng(0)
    whitening = calibration.calibrate(target, rng)

    def constrained(values):
        logp, gradient = target.log_density(values)
        return logp if values["abundance"][0, 0] > target.centre["abundance"][
            0, 0
        ] else -np.inf, gradient

    assert laplace.check(whitening, constrained, rng).of_mixtures.min() > 1

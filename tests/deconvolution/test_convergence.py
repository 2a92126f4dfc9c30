"""R-hat, ESS, and the rule that ends a run."""

import arviz as az
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.signal import lfilter

from bayesops.deconvolution.inference.posterior.convergence import Monitor, diagnose, r_hat_limit


def chains_of(seed, shape, correlation):
    return lfilter([1], [1, -correlation], np.random.default_rng(seed).normal(size=shape), axis=1)


@given(st.integers(0, 99), st.integers(2, 4), st.integers(20, 301), st.floats(-0.5, 0.99))
def test_the_diagnostics_are_arvizs(seed, chains, length, correlation):
    draws = np.exp(chains_of(seed, (chains, length, 3), correlation))
    draws[0, :, 1] *= 2
    draws[:, 1::3, 2] = draws[:, :-1:3, 2]  # as after rejected moves
    r_hat, ess = diagnose(draws)
    np.testing.assert_allclose(r_hat, [az.rhat(x) for x in draws.transpose(2, 0, 1)], rtol=1e-10)
    expected = [az.ess(x, method="bulk") for x in draws.transpose(2, 0, 1)]
    np.testing.assert_allclose(ess, expected, rtol=1e-10)


def test_what_has_no_r_hat():
    assert np.isnan(diagnose(chains_of(0, (1, 50, 2), 0))[0]).all()
    assert np.isnan(diagnose(chains_of(0, (4, 3, 2), 0))).all()
    np.testing.assert_array_equal(diagnose(np.ones((4, 50))), [np.nan, 200])


@pytest.mark.parametrize("quantities", [1, 20, 200])
def test_the_limit_on_r_hat_is_no_stricter_for_many_quantities(quantities):
    """At an ESS of about 400, a single R-hat meets 1.01 in two runs of three."""
    draws = chains_of(0, (4, 300, 30, quantities), 0.5)
    passed = diagnose(draws)[0].max(axis=1) <= r_hat_limit(quantities, 4)
    assert r_hat_limit(1, 4) == 1.01
    assert 0.45 < passed.mean() < 0.95


@pytest.mark.parametrize("slow", [0, 150, 299])
def test_the_monitor_misses_no_chain_that_stands_apart(slow):
    draws, monitor = chains_of(0, (4, 200, 300), 0), Monitor(300, 4)
    assert monitor.shortfall(draws) == 1
    draws[0, :, slow] += 0.7
    assert monitor.shortfall(draws) > 1

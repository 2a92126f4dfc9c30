"""The stretches that nutpie runs, and the rule that ends them."""

import arviz as az
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import bayesops as bo
from bayesops.deconvolution.inference.posterior import nuts
from bayesops.deconvolution.inference.posterior.convergence import Monitor
from bayesops.deconvolution.inference.posterior.nutpie_chain import run_segment
from bayesops.deconvolution.inference.posterior.nuts import Trajectory
from bayesops.deconvolution.simulate import simulate_cohort


def standard_normal(x):
    return -x @ x / 2, -x


def test_nutpie_keeps_our_step_and_follows_a_standard_normal_exactly():
    segment = run_segment(standard_normal, np.linspace(-1, 1, 200), 0, 30, 0.8, 2)
    assert segment.acceptance == pytest.approx(1)
    np.testing.assert_allclose(segment.stats["step_size"], 0.8, rtol=0.11)  # it has some jitter
    assert segment.stats["n_steps"].max() == 3
    np.testing.assert_array_equal(segment.gradients, -segment.draws)


def test_stretches_in_a_row_sample_a_density_that_is_not_normal():
    def log_gamma(x):
        return (3 * x - np.exp(x)).sum(), 3 - np.exp(x)

    position, draws = np.zeros(20), []
    for seed in range(20):
        draws.append(run_segment(log_gamma, position, seed, 25, 0.3, 3).draws)
        position = draws[-1][-1]
    assert stats.kstest(np.concatenate(draws[1:])[::5].ravel(), stats.loggamma(3).cdf).pvalue > 0.01


def test_an_error_in_the_density_reaches_the_caller():
    def failing(x):
        if x[0] != 1:
            raise ZeroDivisionError("as it was raised")
        return standard_normal(x)

    with pytest.raises(ZeroDivisionError, match="as it was raised"):
        run_segment(failing, np.ones(3), 0, 10, 0.4, 3)


def test_a_density_that_is_not_finite_is_a_divergence():
    def walled(x):
        return (np.nan if x[0] > 1 else -x @ x / 2), -x

    segment = run_segment(walled, np.full(3, 0.5), 0, 100, 0.4, 3)
    assert segment.stats["diverging"].any()
    assert segment.draws[:, 0].max() <= 1


@given(st.floats(0.003, 10))
def test_a_trajectory_lasts_about_pi(longest_step):
    step, depth = Trajectory.within(longest_step)
    assert step <= longest_step
    assert 2.4 <= step * 2**depth <= 3.4


@pytest.mark.parametrize("slow", [0, 50, 99])
def test_the_monitor_misses_no_quantity(slow):
    draws, monitor = np.random.default_rng(0).normal(size=(4, 400, 100)), Monitor(100)
    assert monitor.shortfall(draws) == 1
    draws[0, :, slow] += 0.5
    assert monitor.shortfall(draws) == pytest.approx((az.rhat(draws[:, :, slow]) - 1) / 0.01)


@pytest.mark.parametrize("tune", [None, 100])
def test_chains_that_diverge_start_again_with_shorter_steps(tune, monkeypatch):
    def diverging_at_long_steps(*arguments):
        segment = run_segment(*arguments)
        segment.stats["diverging"][0] = arguments[4] > 0.25
        return segment

    monkeypatch.setattr(nuts, "run_segment", diverging_at_long_steps)
    monkeypatch.setattr(nuts, "_warm_up", lambda *_: Trajectory(0.4, 3))
    cohort = simulate_cohort(mixtures=2, genes=30)
    result = bo.deconvolve(
        cohort.counts, cohort.samples, tune=tune, random_seed=0, progressbar=False
    )
    assert result.run["options"]["tune"] == (tune or 150)
    assert result.idata["sample_stats"]["diverging"].any() == (tune is not None)
    assert ("--target-accept" in result.run["convergence"]) == (tune is not None)

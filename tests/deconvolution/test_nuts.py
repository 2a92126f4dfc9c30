"""The segments of a chain."""

import numba
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import bayesops as bo
from bayesops.deconvolution.inference.posterior import nuts
from bayesops.deconvolution.inference.posterior.nuts import Trajectory
from bayesops.deconvolution.inference.posterior.nuts_kernel import run_segment
from bayesops.deconvolution.simulate import simulate_cohort

NORMAL, LOG_GAMMA, WALLED, FAILING, STOPPING = range(5)


@numba.njit(nogil=True)
def log_density(context, x, gradient):
    kind, sds, stop = context
    logp = 0.0
    for i in range(len(x)):
        z = x[i] / sds[i]
        logp += 3 * z - np.exp(z) if kind == LOG_GAMMA else -z * z / 2
        gradient[i] = (3 - np.exp(z) if kind == LOG_GAMMA else -z) / sds[i]
    if x[0] > 1 and kind == FAILING:
        raise ZeroDivisionError("as it was raised")
    stop[0] |= x[0] > 1 and kind == STOPPING
    return np.nan if x[0] > 1 and kind == WALLED else logp


def segment_of(kind, sds, length, step_size, depth):
    stop, rng = np.zeros(1, bool), np.random.default_rng(0)
    context, start = (kind, np.array(sds, float), stop), np.full(len(sds), 0.5)
    return run_segment(log_density, context, start, rng, length, step_size, depth, stop)


def test_a_standard_normal_is_followed_exactly():
    segment = segment_of(NORMAL, np.ones(200), 30, 0.8, 2)
    assert segment.acceptance == pytest.approx(1)
    np.testing.assert_allclose(segment.stats["step_size"], 0.8, rtol=0.1)  # it has some jitter
    assert (segment.stats["n_steps"] == 3).all()
    np.testing.assert_array_equal(segment.gradients, -segment.draws)
    np.testing.assert_allclose(segment.stats["logp"], -(segment.draws**2).sum(axis=1) / 2)


def test_a_trajectory_ends_where_it_turns():
    found = segment_of(NORMAL, np.ones(200), 30, 0.15, 10).stats
    assert (found["n_steps"][5:] == 31).all()  # the first length that lasts over pi
    assert not found["maxdepth_reached"].any()


@pytest.mark.parametrize(("step_size", "depth"), [(0.1, 8), (0.45, 3), (0.5, 6)])
@pytest.mark.parametrize(
    ("kind", "exact"), [(NORMAL, stats.norm()), (LOG_GAMMA, stats.loggamma(3))]
)
def test_the_draws_are_those_of_the_density(kind, exact, step_size, depth):
    """Unequal scales make the subtrees turn, and long steps make the weights unequal."""
    sds = [0.6, 1, 2]
    draws = segment_of(kind, sds, 60_000, step_size, depth).draws / sds
    for column in draws.T:
        assert stats.kstest(column[::10], exact.cdf).pvalue > 0.001
    np.testing.assert_allclose(draws.std(axis=0), exact.std(), rtol=0.02)


def test_an_error_in_the_density_reaches_the_caller():
    with pytest.raises(ZeroDivisionError, match="as it was raised"):
        segment_of(FAILING, np.ones(3), 100, 0.4, 3)


def test_a_segment_that_was_stopped_returns_no_draws():
    with pytest.raises(InterruptedError):
        segment_of(STOPPING, np.ones(3), 100, 0.4, 3)


def test_a_density_that_is_not_finite_is_a_divergence():
    segment = segment_of(WALLED, np.ones(3), 100, 0.4, 3)
    assert segment.stats["diverging"].any()
    assert segment.draws[:, 0].max() <= 1


@given(st.floats(0.003, 10))
def test_a_trajectory_lasts_about_pi(longest_step):
    step, depth = Trajectory.within(longest_step)
    assert step <= longest_step
    assert 2.4 <= step * 2**depth <= 3.4


@pytest.mark.parametrize("tune", [None, 100])
def test_chains_that_diverge_start_again_with_shorter_steps(tune, monkeypatch):
    def diverging_at_long_steps(*arguments):
        segment = run_segment(*arguments)
        segment.stats["diverging"][0] = arguments[5] > 0.25
        return segment

    monkeypatch.setattr(nuts, "run_segment", diverging_at_long_steps)
    monkeypatch.setattr(nuts, "_warm_up", lambda *_: Trajectory(0.4, 3))
    cohort = simulate_cohort(mixtures=2, genes=30)
    result = bo.deconvolve(
        cohort.counts, cohort.samples, tune=tune, random_seed=0, progressbar=False
    )
    assert result.run["options"]["tune"] == (tune or 125)
    assert result.idata["sample_stats"]["diverging"].any() == (tune is not None)
    assert ("--target-accept" in result.run["convergence"]) == (tune is not None)

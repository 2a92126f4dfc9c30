"""The check, on independent draws whose errors are known."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bayesops.sgmcmc import preconditioners, stein_check

DRAWS = 4000


class Density:
    """Stands in for a compiled model."""

    def __init__(self, gradient, **sizes):
        ends = np.cumsum([0, *sizes.values()])
        self.slices = {name: slice(*ends[n : n + 2]) for n, name in enumerate(sizes)}
        self.names, self.size, self.exact_gradients = {n: n for n in sizes}, ends[-1], gradient

    def fault(self, draws, gradients=stein_check.FEWEST_GRADIENTS):
        factor = preconditioners.diagonal(draws.std(0))
        return stein_check.find_fault(self, factor, draws.reshape(4, -1, self.size), gradients)


@pytest.mark.parametrize(
    "shift, stretch, message",
    [
        (0.2, 1, "the mean of 'b' is off by +0.2"),
        (0, 0.85, "the sd of 'b' is off by -1"),
        (0, 1.2, "the sd of 'b' is off by +1"),
    ],
)
def test_a_few_gradients_measure_the_error_of_a_gaussian(shift, stretch, message):
    draws, normal = np.random.default_rng(0).normal(size=(DRAWS, 5)), Density(np.negative, a=4, b=1)
    assert normal.fault(draws) is None
    draws[:, 4] = shift + stretch * (draws[:, 4] - draws[:, 4].mean()) / draws[:, 4].std()
    assert normal.fault(draws).startswith(message)


@settings(max_examples=15)
@given(st.integers(0, 2**32), st.sampled_from([0.5, 2, 20]), st.sampled_from([32, 300]))
def test_exact_draws_of_skewed_variables_pass(seed, shape, gradients):
    draws = np.log(np.random.default_rng(seed).gamma(shape, size=(DRAWS, 201)))
    assert Density(lambda x: shape - np.exp(x), a=1, b=200).fault(draws, gradients) is None


@pytest.mark.parametrize("excess", [0, 0.005])
def test_a_slight_excess_in_many_effects_is_traced_to_their_scale(excess):
    """In a funnel, the excess pushes the scale by excess * size * variance, here half an sd."""
    rng, size, sd = np.random.default_rng(0), 500, 0.2

    def gradient(x):
        precision = np.exp(-2 * x[:, :1])
        by_scale = precision[:, 0] * (x[:, 1:] ** 2).sum(1) - size - x[:, 0] / sd**2
        return np.c_[by_scale, -precision * x[:, 1:]]

    scale = rng.normal(excess * size * sd**2, sd, (DRAWS, 1))
    effects = rng.normal(0, np.exp(scale) * np.sqrt(1 + excess), (DRAWS, size))
    draws = np.hstack([scale, effects])
    assert abs(gradient(draws)[:, 0].mean() * sd) < 0.3  # the first identity cannot tell
    fault = Density(gradient, scale=1, effects=size).fault(draws, 200)
    if excess:
        assert fault.startswith("the mean of 'scale'")
        assert float(fault.split()[-2]) == pytest.approx(0.5, abs=0.1)
    else:
        assert fault is None

"""The vector maths against mpmath, over the whole range of float64."""

import mpmath as mp
import numba
import numpy as np
import pytest

from bayesops._cpu import special
from bayesops._cpu.simd import WIDE, lanewise, load, store

EPS = np.finfo(float).eps
RNG = np.random.default_rng(0)
POSITIVE = np.concatenate(
    [10 ** RNG.uniform(-323, 308, 600), RNG.uniform(0, 20, 600), 1 + RNG.normal(0, 1e-6, 50)]
)
POSITIVE = np.append(POSITIVE, [5e-324, 2.3e-308, 1, 2, np.nextafter(8, 0), 8, 1.79e308])
LOGITS = np.concatenate([RNG.uniform(-750, 712, 800), RNG.normal(0, 1, 400), [0, 709.78, -745]])


@lanewise
def digamma(x):
    """From the parts that the likelihood combines in its own way."""
    small = x < special.SHIFT
    shifted = small.select(x + special.SHIFT, x)
    product, slope = special.rising_factorial(x)
    series = special.log(shifted) + special.digamma_series(1.0 / shifted)
    return series - small.select(slope / product, 0.0)


def apply(function, x):
    @numba.njit(error_model="numpy")
    def both_ways(x):
        vector, scalar = np.empty_like(x), np.empty_like(x)
        for i in range(0, len(x), WIDE):
            store(vector, i, function(load(x, i, WIDE)))
        for i in range(len(x)):
            scalar[i] = function(x[i])
        return vector, scalar

    vector, scalar = both_ways(np.asarray(x, float))
    np.testing.assert_array_equal(vector, scalar)
    return vector


def within(x, low, high):
    return x[(x > low) & (x < high)]


@pytest.mark.parametrize(
    ("function", "oracle", "x", "relative", "absolute"),
    [
        (special.exp, mp.exp, LOGITS, 2 * EPS, 5e-324),
        (special.fast_exp, mp.exp, within(LOGITS, -708, 709), 3e-14, 0),
        (special.log, mp.log, POSITIVE, 3 * EPS, 0),
        (special.fast_log, mp.log, within(POSITIVE, 1e-307, 1e307), 3 * EPS, 0),
        (special.fast_log1p, mp.log1p, within(POSITIVE, 1e-307, 1e307), 3 * EPS, 0),
        (special.lgamma, mp.loggamma, POSITIVE, 4 * EPS, 2e-14),
        (digamma, mp.digamma, POSITIVE, 4 * EPS, 4e-15),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_matches_mpmath(function, oracle, x, relative, absolute):
    with mp.workdps(40):
        expected = np.array([float(oracle(mp.mpf(value))) for value in x])
    np.testing.assert_allclose(apply(function, x), expected, rtol=relative, atol=absolute)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (special.exp, [0, 1, np.inf, np.nan]),
        (special.fast_exp, [0, 1, np.inf, np.nan]),
        (special.log, [np.nan, -np.inf, np.inf, np.nan]),
        (special.lgamma, [np.nan, np.inf, np.inf, np.nan]),
    ],
)
def test_special_values(function, expected):
    np.testing.assert_array_equal(apply(function, [-np.inf, 0, np.inf, np.nan]), expected)

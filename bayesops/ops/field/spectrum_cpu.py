"""Kernels of the spectrum of a sum of Gaussians, exp(-precision * lag^2 / 2), on whole lags.

A narrow Gaussian's spectrum is a short cosine series, with its values as the coefficients. A wide
one's is a Gaussian again, and is normalised by its sum over the nodes.
"""

import numpy as np
from numpy import ndarray

from bayesops._cpu.jit import kernel, subroutine
from bayesops._cpu.simd import (
    REGISTER,
    WIDE,
    fma,
    full,
    load,
    load_whole,
    store,
    store_whole,
    total,
)
from bayesops._cpu.special import fast_exp

FREQUENCY, SHARE, COSINE = range(3)  # the rows of `nodes`
# At this precision a Gaussian is under 1e-15 from LAGS on, and so is its spectrum from pi on.
NARROW_ABOVE = 1 / 2.7**2
LAGS = 24
_LAG_EXPONENTS = -0.5 * np.arange(LAGS) ** 2.0
_REACH = 10.0  # standard deviations, beyond which a wide one's spectrum is under 1e-21


@subroutine
def _wide_spectrum(precision: float, nodes: ndarray, out: ndarray) -> tuple[int, float]:
    """Fill `out` as far as it is not negligible. Returns how far that is, and the sum."""
    count = np.searchsorted(nodes[FREQUENCY], _REACH * np.sqrt(precision))
    sums, rate = full(0.0, WIDE), -0.5 / precision
    for j in range(0, count, WIDE):
        frequency = load(nodes, (FREQUENCY, j), WIDE)
        mass = load(nodes, (SHARE, j), WIDE) * fast_exp(frequency * frequency * rate)
        store_whole(out, j, mass)
        sums += mass
    return count, total(sums)


@subroutine
def _sum_cosines(coefficients: ndarray, nodes: ndarray, out: ndarray) -> None:
    """Add the series of an even sequence, by Clenshaw's recurrence."""
    terms = LAGS
    while terms and coefficients[terms - 1] == 0:
        terms -= 1
    for j in range(0, len(out) if terms else 0, WIDE):
        twice = load(nodes, (COSINE, j), WIDE) * 2.0
        near = far = full(0.0, WIDE)
        for lag in range(terms - 1, 0, -1):
            near, far = fma(twice, near, 2 * coefficients[lag] - far), near
        series = fma(twice * 0.5, near, coefficients[0] - far)
        store(out, j, fma(series, load(nodes, (SHARE, j), WIDE), load(out, j, WIDE)))


@subroutine
def _project_on_cosines(values: ndarray, nodes: ndarray, sums: ndarray, out: ndarray) -> None:
    """The adjoint of `_sum_cosines`. `sums` is scratch, with a vector for each lag."""
    sums[:] = 0.0
    for j in range(0, len(values), WIDE):
        cosine = load(nodes, (COSINE, j), WIDE)
        current = load(values, j, WIDE) * load(nodes, (SHARE, j), WIDE)
        previous, twice = current * cosine, cosine * 2.0
        for lag in range(LAGS):
            store_whole(sums, (lag, 0), load_whole(sums, (lag, 0), WIDE) + current)
            previous, current = current, twice * current - previous
    for lag in range(LAGS):
        out[lag] = (2.0 if lag else 1.0) * total(load_whole(sums, (lag, 0), WIDE))


@kernel
def value(weights: ndarray, precisions: ndarray, nodes: ndarray) -> tuple[ndarray]:
    out = np.zeros((len(weights), nodes.shape[1]))
    masses, by_lag = np.empty(nodes.shape[1] + WIDE), np.empty(LAGS)
    exponents = _LAG_EXPONENTS.copy()
    for row in range(len(weights)):
        by_lag[:] = 0.0
        for weight, precision in zip(weights[row], precisions[row]):  # noqa: B905
            if precision > NARROW_ABOVE:
                for lag in range(0, LAGS, REGISTER):
                    values = fast_exp(load_whole(exponents, lag, REGISTER) * precision)
                    store_whole(by_lag, lag, fma(values, weight, load_whole(by_lag, lag, REGISTER)))
                continue
            count, mass = _wide_spectrum(precision, nodes, masses)
            for j in range(0, count, WIDE):
                sums = fma(load_whole(masses, j, WIDE), weight / mass, load(out, (row, j), WIDE))
                store(out, (row, j), sums)
        _sum_cosines(by_lag, nodes, out[row])
        for j in range(out.shape[1]):
            out[row, j] = 0.0 if out[row, j] < 0 else out[row, j]  # rounding; NaN stays
    return (out,)


@kernel
def gradient(
    weights: ndarray,
    precisions: ndarray,
    nodes: ndarray,
    cotangent: ndarray,
    want_weights: bool,
    want_precisions: bool,
) -> tuple[ndarray, ndarray]:
    d_weights, d_precisions = np.empty(weights.shape), np.empty(weights.shape)
    masses, by_lag, scratch = (
        np.empty(nodes.shape[1] + WIDE),
        np.empty(LAGS),
        np.empty((LAGS, WIDE)),
    )
    exponents = _LAG_EXPONENTS.copy()
    for row in range(len(weights)):
        is_projected = False
        for q, precision in enumerate(precisions[row]):
            if precision > NARROW_ABOVE:
                if not is_projected:
                    _project_on_cosines(cotangent[row], nodes, scratch, by_lag)
                    is_projected = True
                terms = slopes = full(0.0, REGISTER)
                for lag in range(0, LAGS, REGISTER):
                    exponent = load_whole(exponents, lag, REGISTER)
                    term = fast_exp(exponent * precision) * load_whole(by_lag, lag, REGISTER)
                    terms, slopes = terms + term, fma(term, exponent, slopes)
                d_weight, slope = total(terms), total(slopes)
            else:
                count, mass = _wide_spectrum(precision, nodes, masses)
                products = moments = product_moments = full(0.0, WIDE)
                for j in range(0, count, WIDE):
                    frequency, own = load(nodes, (FREQUENCY, j), WIDE), load_whole(masses, j, WIDE)
                    product, square = own * load(cotangent, (row, j), WIDE), frequency * frequency
                    products, moments = products + product, fma(own, square, moments)
                    product_moments = fma(product, square, product_moments)
                d_weight = total(products) / mass
                slope = total(product_moments) - d_weight * total(moments)
                slope /= 2 * mass * precision * precision
            d_weights[row, q], d_precisions[row, q] = d_weight, weights[row, q] * slope
    nothing = np.empty((0, 0))
    return d_weights if want_weights else nothing, d_precisions if want_precisions else nothing

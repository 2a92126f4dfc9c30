"""Branch-free exp, log, lgamma and the parts of digamma, for numbers and vectors in kernels.

Numba's own versions are calls into the C library, one element at a time. The polynomials are
Chebyshev fits, and the series are Stirling's.
"""

import math

from bayesops._cpu.lanes import Lanes
from bayesops._cpu.simd import lanewise

LN2 = math.log(2.0)
_LN2_HIGH = float.fromhex("0x1.62e42fee00000p-1")  # short, so that k times it is exact
_LN2_LOW = 1.9082149292705877e-10
_EXPONENT = 0x7FF << 52
_BITS_OF_ONE = 0x3FF << 52
_BITS_OF_TWO_TO_52 = 0x433 << 52
_ROUND_UP_AT_SQRT2 = 0x95F619980C433  # it carries into the exponent from a mantissa of sqrt(2) on
_ROUNDER = 1.5 * 2.0**52  # adding it leaves the nearest integer in the low bits

# exp(r) for |r| <= log(2) / 2
_EXP = (
    *(1.0, 1.0, 0.5000000000000001, 0.16666666666666669, 0.04166666666662413),
    *(0.008333333333330062, 0.0013888888917213717, 0.00019841269863053618),
    *(2.4801521295954376e-05, 2.7557268459997064e-06, 2.7620088445409746e-07),
    2.510038549551032e-08,
)
_SINGLE_EXP = (1.0, 1.0, 0.500000001, 0.16666577, 0.041666465, 0.00836317556, 0.0013933641)
# 2 atanh(s) / s as a polynomial in s^2, for |s| <= 0.2
_ATANH = (
    *(2.0, 0.6666666666666694, 0.39999999999341623, 0.28571428834022206, 0.22222183019419894),
    *(0.18184597248989443, 0.15284021225563285, 0.15115603634104344),
)
_SINGLE_ATANH = (2.0, 2 / 3, 2 / 5, 2 / 7, 2 / 9)
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)
_LGAMMA_SERIES = tuple(b / (2 * n * (2 * n - 1)) for n, b in enumerate(_BERNOULLI, 1))
_DIGAMMA_SERIES = tuple(-b / (2 * n) for n, b in enumerate(_BERNOULLI, 1))
SHIFT = 8.0  # from here on the series are exact to rounding


def _nearest_exponent(x: Lanes) -> tuple[Lanes, Lanes]:
    """k = round(x / log(2)), and a float with k + 1023 in its low bits."""
    rounded = x.fma(1 / LN2, _ROUNDER + 1023)
    return rounded - (_ROUNDER + 1023), rounded


def _power_of_two(rounded: Lanes) -> Lanes:
    return (rounded.to_bits() << 52).to_float()


@lanewise
def fast_exp(x: Lanes) -> Lanes:
    """`exp` to within the effect of rounding x; 0 below -708.8, and inf above 709.4.

    In float32 those limits are -87.7 and 88.4.
    """
    if x.is_single:
        x, rounder = x.at_least(-88.0).at_most(89.0), 1.5 * 2.0**23 + 127
        rounded = x.fma(1 / LN2, rounder)
        mantissa = (rounded - rounder).fma(-LN2, x).polynomial(_SINGLE_EXP)
        return mantissa * (rounded.to_bits() << 23).to_float()
    x = x.at_least(-709.0).at_most(710.0)
    k, rounded = _nearest_exponent(x)
    return k.fma(-LN2, x).polynomial(_EXP) * _power_of_two(rounded)


@lanewise
def exp(x: Lanes) -> Lanes:
    x = x.at_least(-746.0).at_most(710.0)
    k, rounded = _nearest_exponent(x)
    mantissa = k.fma(-_LN2_LOW, k.fma(-_LN2_HIGH, x)).polynomial(_EXP)
    # Two factors reach the subnormal and the largest numbers, which one 2^k cannot.
    shift = (x < 0.0).select(-64.0, 64.0)
    return mantissa * _power_of_two(rounded - shift) * (x < 0.0).select(2.0**-64, 2.0**64)


def _exponent_value(bits: Lanes, bias: int) -> Lanes:
    """The exponent field as a float, without the conversion from int64 that AVX2 lacks."""
    return ((bits >> 52) | _BITS_OF_TWO_TO_52).to_float() - (2.0**52 + bias)


def nearest_power_of_two(x: Lanes) -> tuple[Lanes, Lanes]:
    """(k, 2^k) with x / 2^k between 1 / sqrt(2) and sqrt(2)."""
    bits = x.to_bits() + _ROUND_UP_AT_SQRT2
    return _exponent_value(bits, 1023), (bits & _EXPONENT).to_float()


def exponent_and_mantissa(x: Lanes) -> tuple[Lanes, Lanes]:
    """(k, x / 2^k), for the k of `nearest_power_of_two`."""
    k, power = nearest_power_of_two(x)
    return k, (x.to_bits() - power.to_bits() + _BITS_OF_ONE).to_float()


def scale_to_meet(small: Lanes, large: Lanes) -> tuple[Lanes, Lanes]:
    """(k, small 2^k) with the second within a factor 1.5 of `large`."""
    bits = large.to_bits() - small.to_bits() + (1 << 51)
    return _exponent_value(bits, 0), (small.to_bits() + (bits & _EXPONENT)).to_float()


def log_of_ratio(s: Lanes) -> Lanes:
    """log((1 + s) / (1 - s)) for |s| <= 0.2."""
    return s * (s * s).polynomial(_SINGLE_ATANH if s.is_single else _ATANH)


def log_from_parts(k: Lanes, s: Lanes) -> Lanes:
    return k.fma(LN2, log_of_ratio(s))


def single_log_of_quotient(top: Lanes, bottom: Lanes, difference: Lanes) -> Lanes:
    """log(top / bottom) in float32. Near 1 it keeps its digits, by using their `difference`."""
    # The gap between their exponents, rounded, and left in the bits of the exponent field.
    gap = (top.to_bits() - bottom.to_bits() + (1 << 22)) & -(1 << 23)
    k, scaled = gap.signed_value(), (bottom.to_bits() + gap).to_float()
    s = k.equals(0.0).select(difference, top - scaled) / (top + scaled)
    return k.fma(LN2 / 2**23, log_of_ratio(s))


@lanewise
def fast_log(x: Lanes) -> Lanes:
    """`log` for x between 1e-307 and 1e307."""
    k, power = nearest_power_of_two(x)
    return log_from_parts(k, (x - power) / (x + power))


@lanewise
def fast_log1p(x: Lanes) -> Lanes:
    """log(1 + x) for x between 0 and 1e307."""
    k, power = nearest_power_of_two(x + 1.0)
    return log_from_parts(k, (x + (1.0 - power)) / (x + (1.0 + power)))


@lanewise
def log(x: Lanes) -> Lanes:
    tiny, huge = x < 2.0**-1000, x > 2.0**1000
    scaled = x * tiny.select(2.0**64, huge.select(2.0**-64, 1.0))
    k, power = nearest_power_of_two(scaled)
    k = k + tiny.select(-64.0, huge.select(64.0, 0.0))
    value = (x < math.inf).select(log_from_parts(k, (scaled - power) / (scaled + power)), x)
    return (x > 0.0).select(value, x.equals(0.0).select(-math.inf, math.nan))


def lgamma_series(reciprocal: Lanes) -> Lanes:
    """lgamma(x) - (x - 1/2) log(x) + x - log(2 pi) / 2, from 1 / x, for x >= SHIFT."""
    return reciprocal * (reciprocal * reciprocal).polynomial(_LGAMMA_SERIES)


def digamma_series(reciprocal: Lanes) -> Lanes:
    """digamma(x) - log(x), from 1 / x, for x >= SHIFT."""
    return reciprocal * reciprocal.fma((reciprocal * reciprocal).polynomial(_DIGAMMA_SERIES), -0.5)


def rising_factorial(x: Lanes) -> tuple[Lanes, Lanes]:
    """x (x + 1) ... (x + SHIFT - 1), and its derivative."""
    y = x * (x + 7.0)  # the factors pair up as y, y + 6, y + 10 and y + 12
    product = y * (y + 28.0).fma(y, 252.0).fma(y, 720.0)
    return product, y.polynomial((720.0, 504.0, 84.0, 4.0)) * x.fma(2.0, 7.0)


@lanewise
def lgamma(x: Lanes) -> Lanes:
    """For x >= 0. Near its zeros at 1 and 2 the error is absolute, about 1e-14."""
    small = x < SHIFT
    shifted = small.select(x + SHIFT, x)
    value = (shifted - 0.5).fma(log(shifted) - 1.0, lgamma_series(1.0 / shifted))
    value = value + (0.5 * math.log(2 * math.pi) - 0.5)
    value = value - log(small.select(rising_factorial(x)[0], 1.0))
    return (x < 0.0).select(math.nan, value)

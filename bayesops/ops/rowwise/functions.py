"""Special functions, written with the few steps that both the CPU and the devices have.

Written so, they share their parts: a logistic row needs one exponential for its value and its
derivative. A costly step that only one branch of a switch needs is skipped where no row takes it.
"""

import math
from collections.abc import Callable
from typing import Any

from bayesops._cpu import special
from bayesops.ops.rowwise.steps import Value

# The steps that call the C library, by their names there.
LIBRARY = {
    **{name: name for name in ("sin", "cos", "tan", "sinh", "cosh")},
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    "library_pow": "pow",
}

_special: Any = special  # its series take anything that computes as `Lanes` do
_LARGEST_MULTIPLIED_POWER = 8
_EXPM1_SERIES = tuple(1 / math.factorial(n) for n in range(1, 15))  # exact below 0.35
_ERF_SERIES = tuple(  # exact below 0.5
    2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(13)
)
# A Chebyshev fit of (1 + 2 x) erfcx(x) in (x - 4) / (x + 4), after Shepherd and Laframboise (1981).
_ERFCX = (
    *(1.2329951186255526, -0.13962111684056228, 0.015379652102619974, 0.06809705425466839),
    *(-0.10103906603631811, 0.09373283499911264, -0.06633036581186058, 0.037167515526338006),
    *(-0.01619773406293477, 0.005031970069102256, -0.0007577732435942576, -0.0001992571524726518),
    *(0.00015062142608651945, -2.4397731143023292e-05, -1.1221135665965907e-05),
    *(5.70657829924074e-06, 2.9173425573089733e-07, -8.210647933297337e-07, 7.771943241086912e-08),
    *(1.0631817593818149e-07, -2.0725802488181963e-08, -1.2338731403798444e-08),
    *(3.2323973445082033e-09, 9.297625263709659e-10, -2.764120233734578e-10),
)


def exp(x: Value) -> Value:
    return x.apply("exp")


def log(x: Value) -> Value:
    return x.apply("log")


def sigmoid(x: Value) -> Value:
    small = exp(-abs(x))
    return (x >= 0).select(1, small) / (1 + small)


def softplus(x: Value) -> Value:
    return (x > 0).select(x, 0) + exp(-abs(x)).apply("log1p_of_fraction")


def expm1(x: Value) -> Value:
    return (abs(x) < 0.35).select(x * x.polynomial(_EXPM1_SERIES), exp(x) - 1)


def log1mexp(x: Value) -> Value:
    return (x < math.log(0.5)).select((-exp(x)).apply("log1p"), log(-expm1(x)))


def tanh(x: Value) -> Value:
    less_one = expm1(-2 * abs(x))
    return (x < 0).select(less_one, -less_one) / (less_one + 2)


def power(x: Value, y: Value) -> Value:
    if (
        y.number is not None
        and abs(y.number) <= _LARGEST_MULTIPLIED_POWER
        and 2 * y.number % 1 == 0
    ):
        result = x.apply("sqrt") if y.number % 1 else x.builder.number(1)
        for _ in range(int(abs(y.number))):
            result *= x
        return 1 / result if y.number < 0 else result
    is_one = y.equals(0) | x.equals(1)
    return (x < 0).select(x.apply("library_pow", y), is_one.select(1, exp(y * log(x))))


def _erfcx_of_magnitude(x: Value) -> Value:
    return (1 - 8 / (abs(x) + 4)).polynomial(_ERFCX) / abs(x).fma(2, 1)


def erfcx(x: Value) -> Value:
    return (x < 0).select(2 * exp(x * x) - _erfcx_of_magnitude(x), _erfcx_of_magnitude(x))


def erfc(x: Value) -> Value:
    tail = exp(-(x * x)) * _erfcx_of_magnitude(x)
    return (x < 0).select(2 - tail, tail)


def erf(x: Value) -> Value:
    far = 1 - exp(-(x * x)) * _erfcx_of_magnitude(x)
    return (abs(x) < 0.5).select(x * (x * x).polynomial(_ERF_SERIES), (x < 0).select(-far, far))


class _GammaArgument:
    """x, reflected to 1 - x if it is negative, and then raised until Stirling's series is exact."""

    def __init__(self, x: Value) -> None:
        self.is_negative = x < 0
        self.angle = math.pi * (x - (x + 0.5).apply("floor"))
        positive = self.is_negative.select(1 - x, x)
        self.is_small = positive < special.SHIFT
        self.large = self.is_small.select(positive + special.SHIFT, positive)
        self.rising, self.rising_slope = _special.rising_factorial(positive)


def gammaln(x: Value) -> Value:
    z = _GammaArgument(x)
    value = (z.large - 0.5).fma(log(z.large) - 1, _special.lgamma_series(1 / z.large))
    value = value + (math.log(2 * math.pi) - 1) / 2 - z.is_small.select(log(z.rising), 0)
    return z.is_negative.select(log(math.pi / abs(z.angle.apply("sin"))) - value, value)


def psi(x: Value) -> Value:
    z = _GammaArgument(x)
    value = log(z.large) + _special.digamma_series(1 / z.large)
    value -= z.is_small.select(z.rising_slope / z.rising, 0)
    return z.is_negative.select(value - math.pi / z.angle.apply("tan"), value)


_UNARY = sigmoid, softplus, expm1, log1mexp, tanh, erf, erfc, erfcx, gammaln, psi
EXPANSIONS: dict[str, Callable[..., Value]] = {
    "pow": power,
    **{function.__name__: function for function in _UNARY},
}
# All of PyTensor's functions that a formula may use.
FUNCTIONS = ("exp", "log", "log1p", "sqrt", *EXPANSIONS, *(set(LIBRARY) - {"library_pow"}))

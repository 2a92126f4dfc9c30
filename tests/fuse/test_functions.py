"""The functions that a formula may use, and their derivatives, against mpmath."""

import mpmath as mp
import numpy as np
import pytest

from bayesops.ops.rowwise.op import row_sum
from bayesops.ops.rowwise.steps import Builder

_POSITIVE = np.array([1e-200, 1e-9, 0.01, 0.34, 0.36, 0.49, 0.51, 0.9, 1.3, 3.3, 7.9, 8.1, 25, 600])
_REAL = np.concatenate([-_POSITIVE, _POSITIVE])
_NO_POLES = np.array([-7.5, -2.3, -0.4, *_POSITIVE[1:], 1e9])
CASES = {
    "exp": (mp.exp, _REAL),
    "log": (mp.log, _POSITIVE),
    "log1p": (mp.log1p, np.array([-0.999, -0.3, -1e-9, *_POSITIVE, 1e305])),
    "expm1": (mp.expm1, _REAL),
    "sigmoid": (lambda x: 1 / (1 + mp.exp(-x)), _REAL),
    "softplus": (lambda x: mp.log1p(mp.exp(x)), _REAL),
    "log1mexp": (lambda x: mp.log(-mp.expm1(x)), -_POSITIVE),
    "tanh": (mp.tanh, _REAL),
    "erf": (mp.erf, _REAL),
    "erfc": (mp.erfc, _REAL),
    "erfcx": (lambda x: mp.erfc(x) * mp.exp(x * x), _REAL[_REAL > -20]),
    "gammaln": (lambda x: mp.log(abs(mp.gamma(x))), _NO_POLES),
    "arctan": (mp.atan, _REAL),
}


@pytest.mark.extra
@pytest.mark.parametrize("name", CASES)
def test_values_and_slopes(name):
    check_function(name, "cpu")


def check_function(name, device):
    (reference, arguments), builder = CASES[name], Builder()
    x = builder.add("gather", builder.add("index"))
    op, tables, _ = row_sum(x.apply(name), [np.zeros(1, np.int64)], 1, (1, 0), device)
    gradient = op.gradient_type()(**op._props_dict(), wanted=(True,))
    for argument in arguments:
        slope, value = gradient.run(np.array([argument]), np.empty(0), *tables, np.ones(()))
        with mp.workdps(300):
            exact = mp.mpf(argument)
            expected = reference(exact), mp.diff(reference, exact, h=abs(exact) * 1e-40)
        assert value == pytest.approx(float(expected[0]), rel=1e-12, abs=1e-290)
        # PyTensor's own derivatives, such as 1 - tanh(x)^2, cancel in the tails.
        assert slope[0] == pytest.approx(float(expected[1]), rel=1e-9, abs=1e-15)

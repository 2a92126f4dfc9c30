import numpy as np
import pytensor
import pytensor.tensor as pt
from scipy import special

from bayesops.sgmcmc.inline_maths import numba_mode


def test_logistic_functions_are_inlined_and_accurate_in_both_tails():
    x = pt.dvector()
    outputs = [pt.sigmoid(x), -pt.log(pt.sigmoid(-x))]
    function = pytensor.function([x], outputs, mode=numba_mode())
    graph = function.dprint(file="str")
    assert "inline_sigmoid" in graph and "inline_softplus" in graph

    values = np.r_[np.linspace(-700, 700, 3001), np.linspace(-5, 5, 1001), 1e300, np.inf, np.nan]
    values = np.r_[values, -values]
    sigmoid, softplus = function(values)
    np.testing.assert_allclose(sigmoid, special.expit(values), rtol=1e-14)
    np.testing.assert_allclose(softplus, -special.log_expit(-values), rtol=1e-14)

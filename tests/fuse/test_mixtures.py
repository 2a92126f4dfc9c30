"""Counts whose means are a product of two matrices."""

import numpy as np
import pymc as pm
import pytest

import bayesops as bo
from bayesops.ops.mixture.op import MixtureLogp
from tests.fuse.helpers import assert_same_density, kernels_in

pytestmark = pytest.mark.slow

_rng = np.random.default_rng(0)
PROFILES = _rng.dirichlet(np.ones(120), 3)
READS = np.arange(40) * 20
COUNTS = _rng.multinomial(READS, PROFILES.mean(axis=0))


def fractions():
    return pm.Dirichlet("weights", np.ones(3), shape=(40, 3))


def multinomial(profiles, n=READS):
    pm.Multinomial("y", n, pm.Deterministic("p", fractions() @ profiles), observed=COUNTS)


def poisson(weights):
    pm.Poisson("y", pm.math.dot(weights, pm.Gamma("H", 2, 2, shape=(3, 120))), observed=COUNTS)


CASES = {
    "known profiles": (lambda: multinomial(PROFILES), True),
    "rounded profiles": (lambda: multinomial(PROFILES.round(8)), True),
    "profiles that do not sum to one": (lambda: multinomial(PROFILES * 1.1), True),
    "topics": (lambda: multinomial(pm.Dirichlet("topics", np.ones((3, 120)))), True),
    "factorisation": (lambda: poisson(pm.HalfNormal("W", shape=(40, 3))), True),
    "weights of either sign": (lambda: poisson(pm.Normal("W", [3, 3, -0.1], shape=(40, 3))), False),
    "the wrong n": (lambda: multinomial(PROFILES, READS + 1), False),
}


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name == "topics" else pytest.mark.extra) for name in CASES],
)
def test_it_is_the_mixture_op_where_that_has_the_same_density(name):
    build, is_mixture = CASES[name]
    with pm.Model() as model:
        build()
    fused = bo.fuse(model)
    assert any(isinstance(op, MixtureLogp) for op in kernels_in(fused)) == is_mixture
    assert_same_density(fused, model)

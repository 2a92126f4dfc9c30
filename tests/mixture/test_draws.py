"""Drawing refuses what `logp` refuses, and names the argument."""

import numpy as np
import pymc as pm
import pytensor
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pymc.logprob.utils import ParameterValueError

import bayesops as bo
from bayesops.rows.graphs import evaluate

S, J, K, G = 5, 2, 3, 4
PROFILES = {
    "weights": np.full((S, J), 1 / J),
    "offset": np.zeros((J, G)),
    "latents": np.zeros((S, J, K)),
    "basis": np.zeros((J, K, G)),
}
VALID = {
    bo.MixtureMultinomial: {"n": np.full(S, 8), **PROFILES},
    bo.MixtureNegativeBinomial: {
        "exposure": np.full(S, 8.0),
        "dispersion": np.full((S, G), 0.2),
        **PROFILES,
    },
    bo.MixturePoisson: {
        "exposure": np.full(S, 8.0),
        "weights": PROFILES["weights"],
        "profiles": np.full((J, G), 1 / G),
        "mask": np.ones((S, G), bool),
    },
    bo.GaussianMixture: {
        "weights": PROFILES["weights"],
        "means": np.zeros((S, J, G)),
        "chol": np.tile(np.eye(G), (J, 1, 1)),
    },
}
AXES = [
    (family, name, axis)
    for family, params in VALID.items()
    for name, value in params.items()
    for axis in range(value.ndim)
]


def draw(dist):
    """Interpreted, since compiling would take seconds."""
    return evaluate(dist, {})


def test_one_weight_does_not_broadcast_over_sources():
    with pytest.raises(ValueError, match=r"offset has shape \(6, 8\) and weights .* \(6, 1\)"):
        bo.MixtureNegativeBinomial.dist(np.full(6, 100.0), 0.2, np.ones((6, 1)), np.zeros((6, 8)))


@given(st.sampled_from(AXES), st.sampled_from([1, 7]), st.booleans())
def test_draws_and_logp_take_the_same_shapes(choice, length, static):
    family, name, axis = choice
    value = VALID[family][name].take(np.zeros(length, int), axis)
    value = value / value.sum(-1, keepdims=True) if name in ("weights", "profiles") else value
    params = VALID[family] | {name: value if static else pytensor.shared(value)}
    # The axes that may have a static length of 1, to be shared.
    shared = {"latents": [0, 1], "dispersion": [0, 1], "chol": []}
    if static and length == 1 and axis in shared.get(name, [0]):
        dist = family.dist(**params)
        assert pm.logp(dist, draw(dist)).type.shape == (S,)
    else:
        with pytest.raises(ValueError, match=rf"\b{name} has shape"):
            draw(family.dist(**params))


@pytest.mark.parametrize("family", VALID)
@pytest.mark.parametrize("size", [(1,), (S, 3), ()])
def test_size_must_fit_the_parameters(family, size):
    with pytest.raises(ValueError, match=r"size.* has shape|has shape .* size"):
        family.dist(**VALID[family], size=size)


@pytest.mark.parametrize(
    ("name", "value", "demand"),
    [
        ("weights", [0.5, 0.6], r"sum\(weights\) = 1"),
        ("weights", [1.5, -0.5], "weights >= 0"),
        ("weights", [np.nan, 1.0], "weights >= 0"),
        ("profiles", [0.5, 0.6, 0, 0], r"sum\(profiles\) = 1"),
        ("profiles", [1.5, -0.5, 0, 0], "profiles >= 0"),
        ("n", -0.2, "n >= 0"),
        ("exposure", -1.0, "exposure >= 0"),
        ("dispersion", 0.0, "dispersion > 0"),
        ("chol", -VALID[bo.GaussianMixture]["chol"], r"diag\(chol\) > 0"),
    ],
)
def test_values_are_checked(name, value, demand):
    for family in (family for family, params in VALID.items() if name in params):
        with pytest.raises(ParameterValueError, match=f"Cannot draw unless {demand}"):
            draw(family.dist(**VALID[family] | {name: value}))

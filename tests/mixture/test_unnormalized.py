"""`normalize=False`: the means are weighted sums of exp(logits), and nothing sums to one."""

import mpmath as mp
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pymc.distributions.distribution import support_point
from pymc.distributions.shape_utils import change_dist_size
from pymc.logprob.utils import ParameterValueError
from scipy import stats

import bayesops as bo
from tests.mixture import reference
from tests.mixture.driver import PYTHON, assert_close, evaluate, likelihood
from tests.mixture.reference import unnormalized_problem

NOISES = [{"poisson": True}, *({"dispersion": ndim} for ndim in range(3))]
WEIGHTS = np.array([[3.0, 0.0], [0.5, 7.0]])
PROFILES = np.array([[5.0, 2.0, 0.0], [0.0, 6.0, 1.0]])
MEANS = 2 * WEIGHTS @ PROFILES


def assert_matches_the_reference(data, results, tolerance):
    assert_close(results["logp"], reference.logp(**data, normalize=False), tolerance)
    rng = np.random.default_rng(1)
    for name in sorted(results.keys() - {"logp"}):
        direction = rng.normal(size=data[name].shape)
        if name in ("weights", "exposure"):
            direction *= data[name].max()
        slope = reference.slope(data, name, direction, normalize=False).sum()
        terms = results[name] * direction
        assert abs(terms.sum() - slope) <= tolerance * max(np.abs(terms).sum(), 1), name


@settings(max_examples=25)
@given(
    samples=st.sampled_from([1, 5, 50]),
    sources=st.sampled_from([1, 3, 5]),
    genes=st.sampled_from([1, 33, 600]),
    rank=st.sampled_from([0, 0, 3, 45]),
    offset=st.integers(2, 3),
    noise=st.sampled_from(NOISES),
    profiles=st.booleans(),
    mask=st.booleans(),
    scale=st.sampled_from([1.0, 1e-100, 1e100]),
)
def test_every_layout(noise, scale, **shape):
    """The scale leaves the means as they are, but sends each sample to the log-space path."""
    data = unnormalized_problem(**shape, **noise)
    data["weights"] *= scale
    data["exposure"] /= scale
    assert_matches_the_reference(data, evaluate(data, normalize=False), 1e-9)


@pytest.mark.parametrize("sources", [2, 5])
@pytest.mark.parametrize("logit", [-800.0, 150.0, 800.0])
def test_means_beyond_the_range_of_floats(logit, sources):
    data = unnormalized_problem(1, sources, 4, dispersion=0)
    data["offset"][:, 1] += logit
    data["counts"][0] = 3, 5, 0, 0
    data["offset"][0, 2] = abs(logit)

    def exact(step=0, gene=0):
        offset = [[mp.mpf(x) for x in row] for row in data["offset"]]
        offset[0][gene] += step
        noise = float(data["dispersion"]), data["exposure"][0]
        return reference.precise_logp(data["counts"][0], data["weights"][0], offset, *noise, False)

    results = evaluate(data, normalize=False)
    with mp.workdps(50):
        assert results["logp"][0] == pytest.approx(float(exact()), rel=1e-12)
        slopes = [float((exact(1e-20, g) - exact()) / 1e-20) for g in range(4)]
    assert_close(results["offset"][0], slopes, 1e-10)


def test_a_poisson_mean_that_overflows_spares_the_other_samples():
    data = unnormalized_problem(3, 2, 9, rank=1, poisson=True)
    clean = evaluate(data, normalize=False)
    data["latents"][1] = 1e4
    results = evaluate(data, normalize=False)
    assert results["logp"][1] == -np.inf
    assert not results["latents"][1].any()
    assert_close(results["latents"][::2], clean["latents"][::2], 1e-12)
    assert np.isfinite(results["offset"]).all()


def test_a_source_may_lack_every_feature():
    data = unnormalized_problem(3, 3, 9, dispersion=2)
    data["offset"][2] = -np.inf
    assert_matches_the_reference(data, evaluate(data, normalize=False), 1e-10)


@pytest.mark.slow
@pytest.mark.parametrize("scale", [1.0, 1e13])
def test_float32(scale):
    data = unnormalized_problem(5, 3, 700, rank=2, poisson=True, mask=True)
    data["weights"] *= scale
    data["exposure"] /= scale
    single = {name: x if name == "mask" else x.astype("f4") for name, x in data.items()}
    results = evaluate(single, normalize=False)
    assert {result.dtype.name for result in results.values()} == {"float32"}
    assert_matches_the_reference(data, results, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["NUMBA", "JAX"])
@pytest.mark.parametrize(("rank", "profiles"), [(2, False), (2, True), (0, True)])
def test_other_linkers(mode, rank, profiles):
    if mode == "JAX":
        pytest.importorskip("jax")
    data = unnormalized_problem(4, 3, 9, rank=rank, dispersion=2, profiles=profiles, mask=True)
    assert_matches_the_reference(data, evaluate(data, mode=mode, normalize=False), 1e-9)


def test_second_derivatives():
    data, weights = unnormalized_problem(2, 3, 5, poisson=True), pt.matrix("weights")
    logp = likelihood(**data | {"weights": weights}, normalize=False).sum()
    curvature = pytensor.grad(pytensor.grad(logp, weights)[0, 0], weights)[0]
    rates = np.exp(data["offset"])
    expected = -rates @ (rates[0] * data["counts"][0] / (data["weights"][0] @ rates) ** 2)
    assert_close(curvature.eval({weights: data["weights"]}, mode=PYTHON), expected, 1e-10)


def test_threads_change_no_bit():
    data = unnormalized_problem(100, 3, 1100, rank=2, dispersion=2)
    alone = evaluate(data, normalize=False)
    bo.set_num_threads(2)
    try:
        np.testing.assert_equal(evaluate(data, normalize=False), alone)
    finally:
        bo.set_num_threads(1)


def test_the_exposure_defaults_to_one():
    counts = np.array([[20.0, 9, 0], [4, 80, 11]])
    logp = bo.ops.mixture_logp(
        counts, 2 * WEIGHTS, profiles=PROFILES, dispersion=0.25, normalize=False
    )
    expected = stats.nbinom(4, 4 / (4 + MEANS)).logpmf(counts).sum(axis=1)
    assert_close(logp.eval(mode=PYTHON), expected, 1e-12)


def test_what_needs_the_simplex_is_refused():
    given = {"weights": WEIGHTS, "profiles": PROFILES, "normalize": False}
    with pytest.raises(ValueError, match="no multinomial form: pass a dispersion"):
        bo.ops.mixture_logp(MEANS, **given)
    with pytest.raises(ValueError, match="no multinomial form"):
        bo.MixtureMultinomial.dist(10, **given)
    with pytest.raises(ValueError, match=r"log_jacobian .* normalize=False"):
        bo.ops.mixture_logp(MEANS, **given, dispersion=0.1, log_jacobian=True)


@pytest.mark.parametrize("dispersion", [0, 0.25])
def test_the_distributions(dispersion):
    def dist(weights):
        given = {"weights": weights, "profiles": PROFILES, "normalize": False}
        if dispersion:
            return bo.MixtureNegativeBinomial.dist(2.0, dispersion, **given)
        return bo.MixturePoisson.dist(2.0, **given)

    exact = stats.nbinom(4, 4 / (4 + MEANS)) if dispersion else stats.poisson(MEANS)
    counts = pytensor.shared(MEANS.round())
    logp = pm.logp(dist(WEIGHTS), counts).eval(mode=PYTHON)
    assert_close(logp, exact.logpmf(MEANS.round()).sum(axis=1), 1e-12)
    assert_close(support_point(dist(WEIGHTS)).eval(mode=PYTHON), MEANS, 0.02)

    many = change_dist_size(dist(WEIGHTS), 4000, expand=True)
    draws = pm.draw(many, random_seed=0, mode=PYTHON)
    np.testing.assert_allclose(draws.mean(axis=0), MEANS, rtol=0.04)
    np.testing.assert_allclose(draws.var(axis=0), MEANS + dispersion * MEANS**2, rtol=0.12)
    with pytest.raises(ParameterValueError, match="weights >= 0"):
        pm.logp(dist(-WEIGHTS), counts).eval(mode=PYTHON)

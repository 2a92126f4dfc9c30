"""Counts that are mostly zeros: the kernel over the others, and what users do with such models."""

import pickle
from functools import cache

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pymc.model.transform.optimization import freeze_dims_and_data
from scipy import sparse, stats

import bayesops as bo
from bayesops.ops.mixture.nonzeros_op import NonzeroGradient, NonzeroLogp
from tests.mixture import reference
from tests.mixture.driver import PARAMETERS, PYTHON, assert_close, evaluate, likelihood

RNG = np.random.default_rng(0)
PROFILES, WEIGHTS = RNG.dirichlet(np.full(400, 0.3), 3), RNG.dirichlet(np.ones(3), 30)
COUNTS = RNG.poisson(15 * WEIGHTS @ PROFILES)
LOGPMF = stats.poisson(15 * WEIGHTS @ PROFILES).logpmf(COUNTS).sum(axis=1)
KINDS = {
    "multinomial": {},
    "Poisson": {"poisson": True},
    "unnormalized": {"poisson": True},
}


def skips_zeros(variable):
    nodes = (v.owner for v in pytensor.graph.traversal.ancestors([variable]) if v.owner)
    return any(isinstance(node.op, NonzeroLogp | NonzeroGradient) for node in nodes)


@cache
def compiled(names, offset_ndim, normalize):
    """Its shared counts start as zeros, so it skips zeros whatever they become."""
    ranks = {"weights": 2, "exposure": 1}
    free = {name: pt.tensor(name, shape=(None,) * ranks.get(name, offset_ndim)) for name in names}
    counts = pytensor.shared(np.zeros((100, 100)))
    logp = likelihood(counts, **free, normalize=normalize)
    assert skips_zeros(logp)
    cotangent = logp.type()
    partials = pytensor.grad(None, [*free.values()], known_grads={logp: cotangent})
    return counts, pytensor.function([*free.values(), cotangent], [logp, *partials], mode=PYTHON)


def over_nonzeros(data, cotangent, normalize):
    names = tuple(name for name in PARAMETERS if name in data)
    counts, function = compiled(names, data[names[1]].ndim, normalize)
    counts.set_value(data["counts"])
    return dict(zip(["logp", *names], function(*map(data.get, names), cotangent), strict=True))


def problem(kind, *shape, **layout):
    make = reference.unnormalized_problem if kind == "unnormalized" else reference.problem
    data = make(*shape, **layout, **KINDS[kind])
    data["counts"] *= np.random.default_rng(1).random(data["counts"].shape) < 0.3
    return data


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("profiles", "offset"), [(False, 2), (True, 2), (False, 1)])
@given(
    shape=st.tuples(st.integers(0, 5), st.integers(1, 19), st.integers(1, 80)),
    seed=st.integers(0, 99),
)
def test_values_and_slopes_are_the_references(kind, profiles, offset, shape, seed):
    data = problem(kind, *shape, offset=offset, profiles=profiles, seed=seed)
    rng, normalize = np.random.default_rng(seed), kind != "unnormalized"
    cotangent = rng.normal(size=shape[0])
    got = over_nonzeros(data, cotangent, normalize)
    assert_close(got.pop("logp"), reference.logp(**data, normalize=normalize), 1e-12)
    for name, partial in got.items():
        direction = rng.normal(size=partial.shape)
        slope = cotangent @ reference.slope(data, name, direction, normalize=normalize)
        assert_close((partial * direction).sum(), slope, 1e-9)


def _far_below(data, sources):
    if "offset" in data:
        sources[:, 2] -= 800
    else:
        sources[:, 2] *= 1e-250


def _huge_weight(data, sources):
    data["weights"][0, 0] = 1e40
    data.get("exposure", np.ones(1))[0] = 1e-38


EXTREMES = {
    "a count where every source underflows": _far_below,
    "a count that no source has": lambda d, p: p[:, 2].fill(-np.inf if "offset" in d else 0),
    "a weight of zero": lambda d, p: d["weights"][:, 1].fill(0),
    "a huge weight": _huge_weight,
    "a negative weight": lambda d, p: d["weights"][0, :1].fill(-1),
    "a negative count": lambda d, p: d["counts"][0, :1].fill(-1),
    "a negative entry": lambda d, p: p[1, :1].fill(-1),
    "no exposure": lambda d, p: d.get("exposure", np.ones(1)).fill(0),
    "a negative exposure": lambda d, p: d.get("exposure", np.ones(1))[:1].fill(-1),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("profiles", [False, True])
@pytest.mark.parametrize("extreme", EXTREMES)
def test_extreme_and_invalid_values_are_as_in_the_dense_kernel(kind, profiles, extreme):
    data, normalize = problem(kind, 4, 3, 20, profiles=profiles), kind != "unnormalized"
    data["counts"][:2, 2], data["counts"][2, 2], data["counts"][3] = 3, 0, 0
    EXTREMES[extreme](data, data["profiles" if profiles else "offset"])
    cotangent = np.array([1.0, -2, 0.5, 3])
    got = over_nonzeros(data, cotangent, normalize)
    for name, expected in evaluate(data, cotangent, normalize=normalize).items():
        rounding = 1e-12 * np.abs(data["counts"]).sum()
        np.testing.assert_allclose(got[name], expected, rtol=1e-9, atol=rounding, equal_nan=False)


def poisson(observed, **options):
    with pm.Model() as model:
        weights = pm.Dirichlet("weights", np.ones(3), shape=(observed.shape[0], 3))
        bo.MixturePoisson("y", 15, weights, profiles=PROFILES, observed=observed, **options)
    return model


def pointwise(model, mode=PYTHON):
    value = model.rvs_to_values[model["weights"]]
    point = pm.distributions.transforms.simplex.forward(WEIGHTS).eval(mode=PYTHON)
    return model.logp(model["y"], sum=False)[0].eval({value: point}, mode=mode)


def with_duplicates(counts):
    cells = sparse.coo_array(counts)
    values = np.concatenate([cells.data + 2, np.full(cells.nnz, -2)])
    return sparse.coo_array((values, np.tile(cells.coords, 2)), counts.shape)


@pytest.mark.parametrize(
    "convert", [sparse.csr_array, sparse.csc_matrix, sparse.lil_array, with_duplicates, np.array]
)
def test_each_form_skips_zeros_and_is_left_as_it_was(convert):
    counts = convert(COUNTS)
    before = pickle.dumps(counts)
    model = poisson(counts)
    assert skips_zeros(model.logp())
    np.testing.assert_allclose(pointwise(model), LOGPMF)
    assert pickle.dumps(counts) == before


def test_float32_keeps_its_dtype():
    weights, profiles = WEIGHTS.astype("float32"), PROFILES.astype("float32")
    logp = bo.ops.mixture_logp(sparse.csr_array(COUNTS), weights, profiles=profiles)
    assert skips_zeros(logp) and logp.dtype == "float32"
    assert_close(
        logp.eval(mode=PYTHON), reference.logp(COUNTS, weights=WEIGHTS, profiles=PROFILES), 1e-6
    )


def test_missing_cells_of_a_sparse_matrix_are_left_out():
    counts, kept = sparse.lil_array(1.0 * COUNTS), np.ones(COUNTS.shape, bool)
    counts[0, 5], kept[0, 5] = np.nan, False
    expected = (stats.poisson(15 * WEIGHTS @ PROFILES).logpmf(COUNTS) * kept).sum(axis=1)
    np.testing.assert_allclose(pointwise(poisson(counts)), expected)
    np.testing.assert_allclose(pointwise(poisson(sparse.csr_array(COUNTS), mask=kept)), expected)


def test_wrong_shapes_and_indices_are_refused():
    counts, free = sparse.csr_array(COUNTS), pt.matrix()
    message = r"profiles has shape \(3, 399\) and counts has shape \(30, 400\)"
    with pytest.raises(ValueError, match=message):
        bo.ops.mixture_logp(counts, WEIGHTS, profiles=PROFILES[:, 1:])
    with pytest.raises(ValueError, match=message):
        logp = bo.ops.mixture_logp(counts, WEIGHTS, profiles=free)
        logp.eval({free: PROFILES[:, 1:]}, mode=PYTHON)
    counts.indices[3] = 400
    with pytest.raises(ValueError, match="indices must be <"):
        bo.ops.mixture_logp(counts, WEIGHTS, profiles=PROFILES)


def test_a_matrix_too_large_to_expand_works_or_names_the_fix():
    counts = sparse.csr_array(([2], ([7], [3])), (100_000, 100_000))
    weights, profiles = np.ones((100_000, 1)), np.full(100_000, 1e-5)
    with pm.Model() as model:
        bo.MixturePoisson("y", 1.0, weights[0], profiles=profiles, observed=counts)
    expected = -100_000 + np.log(1e-10 / 2)
    assert model.logp().eval(mode=PYTHON) == pytest.approx(expected, rel=1e-12)
    assert skips_zeros(bo.fuse(model).logp())
    with pytest.warns(UserWarning, match="Could not extract data"):
        assert not pm.backends.arviz.find_observations(model)
    with pytest.raises(MemoryError, match=r"80.0 GB.*toarray"):
        bo.ops.mixture_logp(counts, weights, profiles=profiles, dispersion=0.1)


@pytest.mark.slow
def test_jax_and_second_derivatives_follow_the_formula():
    offset, data = pt.matrix(), {"counts": COUNTS, "weights": WEIGHTS, "offset": np.log(PROFILES)}
    logp = bo.ops.mixture_logp(sparse.csr_array(COUNTS), WEIGHTS, offset).sum()
    direction = np.random.default_rng(0).normal(size=PROFILES.shape)
    slope = (pytensor.grad(logp, offset) * direction).sum()
    curvature = (pytensor.grad(slope, offset) * direction).sum()
    got = pytensor.function([offset], [logp, slope, curvature], mode="JAX")(data["offset"])
    below, at, above = (
        reference.slope(
            data | {"offset": data["offset"] + h * direction}, "offset", direction
        ).sum()
        for h in (-1e-5, 0, 1e-5)
    )
    np.testing.assert_allclose(
        got, [reference.logp(**data).sum(), at, (above - below) / 2e-5], 1e-6
    )


@pytest.mark.extra
def test_sampling_and_all_that_follows_it():
    model = freeze_dims_and_data(poisson(sparse.csr_array(COUNTS)))
    idata = pm.sample(100, tune=200, chains=2, model=model, random_seed=0, progressbar=False)
    np.testing.assert_array_equal(idata.observed_data["y"], COUNTS)
    weights = idata.posterior["weights"].to_numpy()
    assert np.corrcoef(weights.mean(axis=(0, 1)).ravel(), WEIGHTS.ravel())[0, 1] > 0.7
    pm.compute_log_likelihood(idata, model=model, progressbar=False)
    expected = stats.poisson(15 * weights[0, 0] @ PROFILES).logpmf(COUNTS).sum(axis=1)
    np.testing.assert_allclose(idata.log_likelihood["y"][0, 0], expected)
    drawn = pm.sample_posterior_predictive(idata, model, random_seed=0, progressbar=False)
    assert drawn.posterior_predictive["y"].shape == (2, 100, *COUNTS.shape)
    assert float(drawn.posterior_predictive["y"].mean()) == pytest.approx(15 / 400, rel=0.02)

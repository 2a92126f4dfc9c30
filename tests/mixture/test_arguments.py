"""Masks, profiles and sparse counts, where they differ from what they stand for."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.sparse
import pytensor.tensor as pt
import pytest
from scipy import sparse, stats

import bayesops as bo
from tests.mixture import reference
from tests.mixture.driver import PYTHON, assert_close, evaluate
from tests.mixture.reference import problem

SIGNATURES = {"sources": 5, "profiles": True, "mask": True}  # a layout that JAX has compiled


def test_a_masked_multinomial_is_scipys_of_the_cells_that_remain():
    data = problem(2, 3, 9, mask=True)
    w = reference.mixture(data["weights"], data["offset"])
    for logp, counts, p, kept in zip(
        evaluate(data)["logp"], data["counts"], w, data["mask"], strict=True
    ):
        conditional = stats.multinomial(counts[kept].sum(), p[kept] / p[kept].sum())
        assert logp == pytest.approx(conditional.logpmf(counts[kept]), rel=1e-12)


@pytest.mark.parametrize("filling", [0, -1, np.inf, 1e300])
@pytest.mark.parametrize("noise", [{}, {"poisson": True}, {"dispersion": 1}])
def test_what_masked_cells_hold_changes_no_bit(noise, filling):
    data = problem(4, 2, 37, mask=True, **noise)
    filled = evaluate(data | {"counts": np.nan_to_num(data["counts"], nan=filling)})
    for name, expected in evaluate(data).items():
        np.testing.assert_array_equal(filled[name], expected)
    assert filled["logp"][2] == 0 and not filled["weights"][2].any()


def test_the_default_exposure_is_the_total_of_the_kept_cells():
    data = problem(4, 2, 9, dispersion=1, mask=True)
    del data["exposure"]
    assert_close(evaluate(data)["logp"], reference.logp(**data), 1e-12)


@pytest.mark.parametrize("gap", [30, 100, 800])
def test_kept_cells_may_hold_a_tiny_share_of_the_mixture(gap):
    data = problem(2, 2, 6)
    data["offset"][:] = data["offset"][0]  # so that the answer is the same for any gap
    without = evaluate(data | {name: data[name][:, 1:] for name in ("counts", "offset")})
    data["offset"][:, 0] += gap
    results = evaluate(data | {"mask": np.tile(np.arange(6) > 0, (2, 1))})
    assert_close(results["logp"], without["logp"], 1e-12)
    assert_close(results["offset"], np.pad(without["offset"], [(0, 0), (1, 0)]), 1e-11)


@pytest.mark.parametrize("mode", [PYTHON, "JAX"])
def test_a_feature_that_every_profile_lacks(mode):
    data = problem(4, genes=7, **SIGNATURES)
    data["profiles"][:, 0], data["mask"][:, 0] = 0, [True, True, False, False]
    data["counts"][:, 0] = 0, 1, 1, 1
    results = evaluate(data, mode=mode)
    assert np.isfinite(results["logp"]).tolist() == [True, False, True, True]
    data["counts"][1, 0] = 0
    expected = reference.gradient(data, "profiles", np.array([1.0, 0, 1, 1]))
    assert expected[:, 0].max() < -1
    assert_close(results["profiles"], expected, 1e-10)


@pytest.mark.parametrize(("rank", "mode"), [(0, PYTHON), (2, PYTHON), (0, "JAX")])
def test_a_negative_profile_is_impossible(rank, mode):
    data = problem(4, genes=7, rank=rank, **SIGNATURES)
    data["profiles"][1, 1] = -1e-3
    results = evaluate(data, mode=mode)
    assert (results.pop("logp") == -np.inf).all()
    assert not any(gradient.any() for gradient in results.values())


def test_the_slope_at_a_zero_profile_stays_finite():
    data = problem(1, 2, 3, rank=1, profiles=True)
    data["latents"][:], data["basis"][:] = [[0], [1]], [0, 900, 0]
    results = evaluate(data)
    assert all(np.isfinite(result).all() for result in results.values())
    assert abs(results["profiles"][1, 1]) > 1e280


@pytest.mark.parametrize(
    "convert",
    [
        sparse.csr_array,
        sparse.csc_matrix,
        lambda counts: sparse.coo_array(counts.astype("uint16")),
        lambda counts: pytensor.shared(sparse.csr_matrix(counts)),
    ],
)
def test_sparse_counts(convert):
    data = problem(4, 2, 9, dispersion=1)
    data["counts"][data["counts"] < 10] = 0
    logp = bo.ops.mixture_logp(**data | {"counts": convert(data["counts"])})
    assert_close(logp.eval(mode=PYTHON), reference.logp(**data), 1e-12)


def test_a_masked_array_adds_to_the_mask():
    data = problem(4, 2, 9, mask=True)
    counts, both = np.ma.masked_invalid(data["counts"]), data["mask"] & (np.arange(9) > 1)
    for given, kept in [(None, data["mask"]), (np.tile(np.arange(9) > 1, (4, 1)), both)]:
        logp = bo.ops.mixture_logp(**data | {"counts": counts, "mask": given})
        assert_close(logp.eval(mode=PYTHON), reference.logp(**data | {"mask": kept}), 1e-12)


def test_a_mask_is_boolean_and_has_a_row_for_each_sample():
    data = problem(4, 2, 9)
    with pytest.raises(TypeError, match="mask must be boolean"):
        bo.ops.mixture_logp(**data, mask=np.ones((4, 9)))
    with pytest.raises(ValueError, match=r"mask has shape \(9,\).* counts has shape \(4, 9\)"):
        bo.ops.mixture_logp(**data, mask=np.ones(9, bool))


PROFILES = np.array([[0.333, 0.333, 0.333], [0.0, 0.1, 0.9]])
BUILDERS = [
    lambda offset: bo.ops.mixture_logp(np.ones((1, 3)), np.full((1, 2), 0.5), offset),
    lambda offset: bo.MixturePoisson("y", 3, [0.5, 0.5], offset, observed=np.ones((1, 3))),
]


@pytest.mark.parametrize("build", BUILDERS)
@pytest.mark.parametrize(
    "offset",
    [PROFILES, pytensor.shared(PROFILES[1]), pm.Dirichlet.dist(np.ones((2, 3)))],
    ids=["array", "data", "Dirichlet"],
)
def test_probabilities_as_the_offset_are_refused(build, offset):
    with pm.Model(), pytest.raises(ValueError, match="Pass profiles="):
        build(offset)


@pytest.mark.parametrize("offset", [np.zeros(3), PROFILES * 2, np.array([2.0, -2, 1]), pt.vector()])
def test_other_offsets_are_taken(offset):
    assert BUILDERS[0](offset).type.shape == (1,)

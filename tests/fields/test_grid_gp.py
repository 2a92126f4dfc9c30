"""GridGP against PyMC's dense covariance."""

import cloudpickle
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from pymc.gp import cov
from pytensor.graph.traversal import applys_between
from scipy import stats

import bayesops as bo
from bayesops.ops.field import dense_cpu, dense_op
from tests.fields.test_circulant_normal import INTERPRETED, dense
from tests.ops.driver import PYTHON, assert_close


def points(shape, spacing=1.0):
    return np.indices(shape).reshape(len(shape), -1).T * np.asarray(spacing, float)


def field_of_values(model, mode=INTERPRETED):
    (field,) = model.replace_rvs_by_values([model["f"]])
    return pytensor.function(model.value_vars, field, mode=mode, on_unused_input="ignore")


def covariance_of(model, gp, *parameters):
    """The field is A @ noise, so its covariance is A @ A.T."""
    noise = model.value_vars[-1]
    (field,) = model.replace_rvs_by_values([model["f"]])
    cotangent = field.type()
    row = pytensor.grad(None, noise, known_grads={field: cotangent})
    inputs = [*model.value_vars, cotangent]
    function = pytensor.function(inputs, row, mode=INTERPRETED, on_unused_input="ignore")
    zeros, cells = np.zeros(gp.embedding_shape), np.eye(np.prod(gp.shape))
    rows = np.array([function(*parameters, zeros, e.reshape(gp.shape)).ravel() for e in cells])
    return rows @ rows.T


def check_covariance(kernel, shape, spacing=1.0, **options):
    with pm.Model() as model:
        gp = bo.GridGP(kernel, shape, spacing, **options)
        gp.prior("f")
    expected = kernel(points(shape, spacing)).eval(mode=INTERPRETED)
    assert_allclose(covariance_of(model, gp), expected, rtol=0, atol=1e-8)
    return gp


# PyTensor 3.3 holds these as float32 if it can, and PyMC's own kernel then rounds their inverses.
SHORT, MIDDLING, LONG = np.array([1.5, 3.0, 7.0])
KERNELS = {
    "long and smooth": (cov.ExpQuad(1, 20.0), (13,)),
    "heavy tails": (cov.RatQuad(2, alpha=1.5, ls=2.0), (4, 5)),
    "own scales": (2.5 * cov.Matern52(3, [1.0, 4.0, 2.0]), (2, 3, 4), (0.5, 1.0, 2.0)),
    "sum": (cov.Matern32(2, MIDDLING) ** 2 + cov.WhiteNoise(0.3) + 0.7, (7, 2)),
    "one active axis": (cov.Exponential(2, MIDDLING, active_dims=[1]), (3, 5)),
    "Kronecker": (cov.Kron([cov.Matern32(1, 2.0), cov.Periodic(1, 3.5, 1.0)]), (3, 9)),
    "seasons and trend": (cov.Periodic(1, 1.0, 0.7) + cov.Matern52(1, SHORT), (31,), 1 / 12),
    "cosine": (cov.Cosine(1, LONG), (10,)),
    "circular": (cov.Circular(1, period=5), (8,)),
    "any period": (cov.Periodic(1, np.pi, 1.0), (8,)),
    "one cell": (cov.Matern32(2, 1.0), (1, 1)),
}


@pytest.mark.parametrize("arguments", KERNELS.values(), ids=KERNELS)
def test_the_covariance_is_exact(arguments):
    check_covariance(*arguments)


@settings(max_examples=6)
@given(st.lists(st.integers(1, 5), min_size=1, max_size=3), st.floats(0.3, 3))
def test_the_covariance_on_any_grid(shape, ls):
    check_covariance(cov.Matern32(len(shape), np.float64(ls)), tuple(shape))


def test_an_odd_embedding():
    check_covariance(cov.Matern32(2, 1.0), (3, 4), embedding_shape=(11, 13))


@pytest.mark.parametrize("shape", [(11,), (5, 6)])
def test_a_periodic_grid_measures_the_shorter_way_round(shape):
    kernel = cov.Matern32(len(shape), 0.7)
    with pm.Model() as model:
        gp = bo.GridGP(kernel, shape, periodic=True)
        gp.prior("f")
    lags = np.minimum(points(shape), shape - points(shape))
    expected = dense(kernel(lags, lags[:1]).eval(mode=INTERPRETED).reshape(shape))
    assert_allclose(covariance_of(model, gp), expected, atol=1e-10)


def test_padding_goes_where_the_kernel_reaches():
    with pm.Model():
        gp = bo.GridGP(cov.Matern52(2, [0.5, 30.0]), (40, 6))
        gp.prior("f", reparameterize=False)
    short, long = gp.embedding_shape
    assert short <= 90 and long > 60


@pytest.fixture(scope="module")
def random_scale():
    """On an embedding that the user asked for."""
    with pm.Model(coords={"row": range(3), "column": range(4)}) as model:
        kernel = cov.Matern52(2, pm.LogNormal("ls", 0, 0.3, shape=2))
        gp = bo.GridGP(kernel, (3, 4), embedding_shape=(24, 24))
        field = gp.prior("f", dims=("row", "column"))
        pm.Normal("y", field[[0, 2], [1, 3]], 0.5, observed=[1.0, -1.0])
    return model, gp


def test_a_random_length_scale(random_scale):
    expected = cov.Matern52(2, [1.5, 0.8])(points((3, 4))).eval(mode=INTERPRETED)
    assert_allclose(covariance_of(*random_scale, np.log([1.5, 0.8])), expected, atol=1e-8)


def test_gradients_and_rejected_points_on_both_back_ends(random_scale):
    model, gp = cloudpickle.loads(cloudpickle.dumps(random_scale))
    logp, values = model.logp(), model.value_vars
    assert not any(isinstance(n.op, dense_op.DenseIfInexact) for n in applys_between([], [logp]))
    outputs = [logp, *pytensor.grad(logp, values)]
    native, in_jax = (pm.compile(values, outputs, mode=mode) for mode in (PYTHON, "JAX"))
    rng = np.random.default_rng(0)
    point = [rng.normal(0, 0.2, 2), rng.normal(size=gp.embedding_shape)]
    for got, want in zip(in_jax(*point), native(*point), strict=True):
        assert_close(got, want, 1e-9)
    for i, gradient in enumerate(native(*point)[1:]):
        step = 1e-6 * rng.normal(size=gradient.shape)
        ahead, behind = (
            native(*point[:i], point[i] + h, *point[i + 1 :])[0] for h in (step, -step)
        )
        assert_allclose(np.sum(gradient * step), (ahead - behind) / 2, rtol=1e-5)
    too_long = np.log([30.0, 30.0]), point[1]
    assert native(*too_long)[0] == in_jax(*too_long)[0] == -np.inf


def test_draws_beyond_the_embedding_are_still_exact(random_scale, monkeypatch):
    model, gp = random_scale
    field, ls = field_of_values(model), np.log([30.0, 20.0])
    units = np.eye(12, np.prod(gp.embedding_shape)).reshape(12, *gp.embedding_shape)
    columns = np.array([field(ls, unit).ravel() for unit in units])
    expected = cov.Matern52(2, np.exp(ls))(points((3, 4))).eval(mode=INTERPRETED)
    assert_allclose(columns.T @ columns, expected, atol=1e-8)
    monkeypatch.setattr(dense_cpu, "MOST_CELLS", 11)
    with pytest.raises(ValueError, match="larger embedding_shape"):
        field(ls, units[0])


def test_predictive_draws_have_dims(random_scale):
    options = {"model": random_scale[0], "random_seed": 0, "compile_kwargs": {"mode": PYTHON}}
    prior = pm.sample_prior_predictive(300, **options).prior
    assert prior["f"].dims == ("chain", "draw", "row", "column")
    assert prior["f"].var() == pytest.approx(1, abs=0.15)
    predicted = pm.sample_posterior_predictive(prior.to_dataset(), progressbar=False, **options)
    residuals = predicted.posterior_predictive["y"].values[..., 0] - prior["f"].values[..., 0, 1]
    assert residuals.std() == pytest.approx(0.5, abs=0.08)


def test_the_field_itself_as_the_free_variable():
    kernel, rng = cov.Matern32(2, 1.2), np.random.default_rng(0)
    with pm.Model() as model:
        gp = bo.GridGP(kernel, (3, 2))
        gp.prior("f", reparameterize=False)
    covariance = model["f_embedded_"].owner.inputs[-1].eval(mode=INTERPRETED)
    expected = kernel(points((3, 2))).eval(mode=INTERPRETED)[0].reshape(3, 2)
    assert_allclose(covariance[:3, :2], expected, atol=1e-12)
    embedded = rng.normal(size=gp.embedding_shape)
    assert_allclose(field_of_values(model)(embedded), embedded[:3, :2])


def test_a_prior_that_outruns_the_embedding_is_reported():
    with pm.Model():
        with pytest.warns(UserWarning, match=r"for \d+% of its parameters' prior"):
            bo.GridGP(cov.ExpQuad(1, pm.LogNormal("a", 0, 1)), 12, embedding_shape=24)
        with pytest.raises(ValueError, match="for most of its parameters' prior"):
            bo.GridGP(cov.ExpQuad(1, pm.LogNormal("b", 3, 0.1)), 12, periodic=True)
        improper = cov.ExpQuad(1, pm.HalfFlat("c"))
        with pytest.raises(ValueError, match="proper priors, or pass embedding_shape"):
            bo.GridGP(improper, 12).prior("f", reparameterize=False)
        assert bo.GridGP(improper, 12, embedding_shape=50).embedding_shape == (50,)


class Spherical(cov.Stationary):
    def full_from_distance(self, dist, squared=False):
        reached = pt.minimum(pt.sqrt(dist) if squared else dist, 1)
        return 1 - 1.5 * reached + 0.5 * reached**3


@pytest.mark.slow
def test_an_embedding_that_could_cut_off_a_posterior_must_be_asked_for():
    with pm.Model():
        ls, sd = pm.LogNormal("ls", 0, 0.1), pm.HalfNormal("sd")
        season = cov.Periodic(2, np.pi, 1.0, active_dims=[0])
        for kernel in (Spherical(2, ls), cov.Matern32(2, ls) * season):
            with pytest.raises(ValueError, match=r"cut off .* embedding_shape=\(80, 80\)"):
                bo.GridGP(kernel, (41, 41)).prior("f")
        bo.GridGP(kernel, (41, 41), embedding_shape=(80, 80)).prior("accepted")
        scaled = bo.GridGP(sd**2 * Spherical(2, 5.0) + cov.WhiteNoise(ls) + sd, (41, 41))
        assert scaled.prior("exact at any scales").type.shape == (41, 41)
        assert scaled.embedding_shape == (80, 80)


def test_the_data_can_take_the_length_scale_far_beyond_its_prior():
    x = np.arange(60.0)
    y = 1.5 * np.sin(x / 40) + np.random.default_rng(0).normal(0, 0.1, 60)
    with pm.Model() as model:
        ls = pm.LogNormal("ls", np.log(5), 0.3)
        bo.GridGP(cov.ExpQuad(1, ls), 60).prior("f", n_outputs=200)
    field, log_density = field_of_values(model), model.compile_logp(mode=INTERPRETED)
    units = np.eye(*model["f_rotated_"].type.shape)
    assert np.isfinite(log_density({"ls_log__": np.log(60), "f_rotated_": units}))
    for scale in np.geomspace(3, 60, 12):
        columns = field(np.log(scale), units)
        got, want = (
            stats.multivariate_normal(cov=matrix + 0.01 * np.eye(60)).logpdf(y)
            for matrix in (columns.T @ columns, np.exp(-0.5 * ((x - x[:, None]) / scale) ** 2))
        )
        assert got == pytest.approx(want, abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "options"),
    [
        (lambda ls: cov.Matern32(2, ls) + cov.Periodic(2, np.e, ls, active_dims=[1]) + 1.0, {}),
        (lambda ls: cov.Matern12(2, ls), {"periodic": True}),
    ],
)
def test_several_outputs_are_fields_of_their_own(kernel, options):
    def build(**outputs):
        with pm.Model(coords={"series": range(3), "row": range(20), "column": range(12)}) as model:
            gp = bo.GridGP(kernel(pm.LogNormal("ls", -1, 0.1)), (20, 12), **options)
            gp.prior("f", **outputs)
        return model, gp

    model, gp = build(dims=("series", "row", "column"), n_outputs=3)
    noise = np.random.default_rng(0).normal(size=(3, *gp.embedding_shape))
    one = field_of_values(build()[0])
    assert_allclose(field_of_values(model)(-1, noise), [one(-1, own) for own in noise], atol=1e-10)
    with model:
        pm.Normal("y", model["f"], observed=np.zeros((3, 20, 12)))
    assert "DenseIfInexact" not in pytensor.dprint(model.logp(), file="str")


def test_points_on_the_grid():
    X = np.array([[1990.25, 3.0], [1990.0, 7.0], [1990.083, 5.0], [1990.25, 3.0]])
    with pm.Model(coords={"point": range(4), "series": range(2)}) as model:
        gp = bo.GridGP(cov.Matern32(2, 1.0), (4, 3), spacing=(1 / 12, 2))
        gp.prior("f", X, dims="point")
        assert gp.prior("g", X=X, n_outputs=2, dims=("series", "point")).type.shape == (2, 4)
        assert gp.prior("h", None, 5).type.shape == (5, 4, 3)
        assert gp.prior("j", X, 5).type.shape == (5, 4)
        assert gp.prior("i", n_outputs=2, reparameterize=False).type.shape == (2, 4, 3)
        for points_, message in [
            (X * [1, 0.7], "Row 1 of X lies between"),
            (X * [1, 2], r"spans \(4, 5\) cells"),
            (X[:, 0], "a column for each"),
            (pm.Data("moving", X), "must be an array"),
        ]:
            with pytest.raises((ValueError, TypeError), match=message):
                gp.prior("bad", points_)
        with pytest.raises(ValueError, match="Name each of its axes"):
            gp.prior("bad", "point", 2)
    draws = pm.draw(model["f"], 2000, random_seed=0, mode=INTERPRETED)
    assert_allclose(np.cov(draws.T), cov.Matern32(2, 1.0)(X).eval(mode=INTERPRETED), atol=0.1)


class Sheared(cov.ExpQuad):
    def square_dist(self, X, Xs):
        return super().square_dist(*(pt.cumsum(x, axis=1) for x in (X, Xs)))


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((cov.Linear(1, 0.0), 5), {}, "Linear is not one"),
        ((cov.ExpQuad(1, 1.0) * pt.ones((5, 5)), 5), {}, r"array of shape \(5, 5\)"),
        ((cov.ExpQuad(1, 1.0), (5, 5)), {}, "needs input_dim=2"),
        ((cov.ExpQuad(2, [1.0, 2.0, 3.0]), (5, 5)), {}, r"ls has shape \(3,\)"),
        ((cov.ExpQuad(1, np.nan), 5), {}, "not finite"),
        ((Sheared(2, 1.0), (5, 5)), {}, "any one axis is reversed"),
        ((cov.ExpQuad(1, 5.0), 12), {"periodic": True}, "negative eigenvalues.*periodic=False"),
        ((cov.ExpQuad(1, 5.0), 12), {"embedding_shape": 22}, "a larger embedding_shape"),
        ((cov.ExpQuad(1, 1.0), 12), {"embedding_shape": 20}, r"at least \(22,\)"),
        ((cov.ExpQuad(1, 1.0), 12, 1, True), {"embedding_shape": 30}, "its own embedding"),
        ((cov.Cosine(2, 3.0), (5, 5)), {}, "not a covariance on this grid"),
        ((cov.ExpQuad(4, 1.0), (2, 2, 2, 2)), {}, "one to three lengths"),
        ((cov.ExpQuad(1, 1.0), 0), {}, "Each length in shape"),
        ((cov.ExpQuad(1, 1.0), 5, -1.0), {}, "spacing must be"),
        ((cov.ExpQuad(1, 1.0), 5, (1.0, 1.0)), {}, "spacing must be"),
    ],
)
def test_bad_arguments(arguments, options, message):
    with pytest.raises(ValueError, match=message):
        bo.GridGP(*arguments, **options)

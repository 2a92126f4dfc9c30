"""Batches must add up to PyMC's own log density, or the model must be refused."""

import copy

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

import bayesops as bo
from bayesops.sgmcmc import estimators, likelihood
from bayesops.sgmcmc.kernels.centring import Centring
from bayesops.sgmcmc.target import Target
from tests.sgmcmc.helpers import regression, regression_data, sample

N = 24
rng = np.random.default_rng(0)
X, Y = rng.normal(size=(N, 3)), rng.normal(size=N)
SQUARE = rng.normal(size=(N, N))
LABEL, COUNTS = rng.integers(3, size=N), rng.poisson(4, (N, 3))
IMAGES = rng.normal(size=(N, 2, 3, 4))


def observe(mean, sigma=1, name="y"):
    pm.Normal(name, mean, sigma, observed=Y, dims="row")


def as_many_features_and_groups_as_rows():
    groups = pm.Normal("groups", shape=N)[LABEL]
    observe(SQUARE @ pm.Normal("beta", shape=N) + groups + np.arange(N) * pm.Normal("trend"))


def data_containers_and_summaries_of_data():
    x = pm.Data("x", X, dims=("row", "term"))
    hidden = pt.tanh((x - x.mean(0)) @ pm.Normal("w", shape=(3, 2)))
    sigma = pt.exp(hidden[:, 0])
    pm.StudentT(
        "y", 4, mu=hidden.sum(1) / x.shape[0], sigma=sigma, observed=pm.Data("d", Y, dims="row")
    )


def categories():
    logits = pt.concatenate([pt.zeros((N, 1)), X @ pm.Normal("w", shape=(3, 2))], axis=1)
    pm.Categorical("y", logit_p=logits, observed=LABEL, dims="row")


def ordered_categories():
    cuts = pm.Normal("cuts", [-1, 1], transform=pm.distributions.transforms.ordered)
    pm.OrderedLogistic("y", X[:, 0] * pm.Normal("b"), cuts, observed=LABEL, dims="row")


def rows_on_the_second_axis_a_potential_and_an_unbatched_term():
    w = pm.Normal("w", shape=(3, 3))
    pm.Poisson("y", pt.exp(pt.einsum("ij,nj->in", w, X)), observed=COUNTS.T, dims=("term", "row"))
    pm.Potential("extra", -((X @ w[0]) ** 2), dims="row")
    pm.Normal("side", w[0, 0], observed=[0.3, 0.1])


def vectors_in_each_row():
    chol = pt.diag(pm.HalfNormal("sd", shape=3)) + np.tri(3, k=-1) * pm.Normal("c")
    pm.MvNormal("y", Y[:, None] * pm.Normal("b"), chol=chol, observed=X, dims=("row", "term"))


def mixtures_and_censoring():
    mu = pm.Normal("mu", shape=2)
    pm.NormalMixture("y", pm.Dirichlet("w", [1, 1]), X[:, :1] * mu, observed=Y, dims="row")
    clipped = np.minimum(Y, 0.5)
    pm.Censored("z", pm.Normal.dist(mu[0] * X[:, 0]), None, 0.5, observed=clipped, dims="row")


def fused_count_mixture():
    bo.MixtureNegativeBinomial(
        "y",
        exposure=COUNTS.sum(1) + 1.0,
        dispersion=pm.LogNormal("dispersion", shape=3),
        weights=np.random.default_rng(1).dirichlet([1, 1], N),
        offset=pm.Normal("offset", shape=(2, 3)),
        observed=COUNTS,
        dims=("row", "term"),
    )


def fused_count_mixture_of_shared_counts():
    counts, offset = pm.Data("counts", 1.0 * COUNTS), pm.Normal("offset", shape=(2, 3))
    bo.MixturePoisson("y", 12, [0.3, 0.7], offset, observed=counts, dims=("row", "term"))


def fused_count_mixture_of_sparse_counts():
    counts = sparse.csr_array(COUNTS * (np.arange(N) % 15 == 1)[:, None])
    offset = pm.Normal("offset", shape=(2, 3))
    bo.MixturePoisson("y", 2, [0.3, 0.7], offset, observed=counts, dims=("row", "term"))


def observe_images(images):
    observe(pt.tanh(images).sum(axis=tuple(range(1, images.ndim))))


def reshapes_that_merge_rows_with_other_axes():
    hidden = pt.tanh(pt.tensordot(IMAGES, pm.Normal("w", shape=(4, 2)), 1))
    flat = hidden.reshape((-1, 2)) * np.arange(N * 6)[:, None] / 100
    observe_images(flat.reshape((N, 3, 4)))


def fourier_ops():
    images = pm.Data("images", IMAGES) * pm.Normal("gain", shape=4)
    images = bo.ops.circular_convolve(images, pm.Normal("kernel", shape=(3, 4)), axes=(2, 3))
    images = bo.ops.laplacian_smooth(images, pm.HalfNormal("sigma"), axes=(1, 3))
    re, im = bo.ops.fft(*bo.ops.rfft(images), axes=1)
    observe_images(bo.ops.irfft(re, im, (2, 5), axes=(2, 3)))


def image_ops():
    theta = np.eye(2, 3) + Y[:, None, None] * pm.Normal("warp", shape=(2, 3))
    images = bo.ops.grid_sample(IMAGES, bo.ops.affine_grid(theta, (N, 2, 2, 5)), "bicubic")
    images = bo.ops.gaussian_rbf(images, pm.Normal("w", shape=(2, 3)), [-1.0, 0.0, 1.0], 1.0)
    images = bo.ops.local_response_norm(images, 2, alpha=1.0)
    observe_images(bo.ops.compact_bilinear_pooling(images, images, 8, sum_pool=True))
    observe(bo.ops.compact_bilinear_pooling(images, images, 8)[:, 0, 1, 2], name="z")


def build(definition):
    with pm.Model(coords={"row": np.arange(N), "term": np.arange(3)}) as model:
        definition()
    return model


def assert_same_density(target, reference):
    """Compare with the plain model, and check that a row's value does not depend on its batch."""
    position = np.random.default_rng(1).normal(0, 0.3, target.size)
    point = target.unflatten(position)
    logp, gradient, pointwise = target.evaluate(position)
    exact = reference.compile_fn(
        [reference.logp(), reference.dlogp()], inputs=reference.value_vars, mode="FAST_COMPILE"
    )(point)
    np.testing.assert_allclose(logp, exact[0], rtol=1e-7)
    np.testing.assert_allclose(gradient, exact[1], rtol=1e-7, atol=1e-9)
    for rows in ([5], [7, 2, 2, 23]):
        np.testing.assert_allclose(target.evaluate(position, np.array(rows))[2], pointwise[rows])


@pytest.mark.parametrize(
    "definition",
    [
        as_many_features_and_groups_as_rows,
        categories,
        ordered_categories,
        rows_on_the_second_axis_a_potential_and_an_unbatched_term,
        vectors_in_each_row,
        mixtures_and_censoring,
        fused_count_mixture,
        fused_count_mixture_of_shared_counts,
        fused_count_mixture_of_sparse_counts,
        reshapes_that_merge_rows_with_other_axes,
        fourier_ops,
        image_ops,
    ],
)
def test_batches_add_up_to_the_model(definition):
    """The graphs are interpreted: compiling each would take many seconds."""
    model, rng = build(definition), np.random.default_rng(1)
    point = {name: rng.normal(0, 0.3, x.shape) for name, x in model.initial_point().items()}
    inputs = {v: pt.tensor(v.name, shape=point[v.name].shape) for v in model.value_vars}
    known = {variable: point[variable.name] + 0.1 for variable in inputs.values()}
    count = pt.lscalar()
    split = likelihood.split(model, inputs, known, count, "row", 4)
    function = pytensor.function(
        [*inputs.values(), count, *(column.batch for column in split.columns)],
        [sum(term.sum() for term in split.whole), sum(split.pointwise).sum()],
        mode="FAST_COMPILE",
        on_unused_input="ignore",
    )
    parts = [
        function(*point.values(), rows.size, *(column.data[rows] for column in split.columns))
        for rows in np.split(rng.permutation(N), [1, 5])
    ]
    total = parts[0][0] + sum(part[1] for part in parts)
    np.testing.assert_allclose(total, model.compile_logp(mode="FAST_COMPILE")(point))


@pytest.mark.slow
def test_compiled_batches_of_a_dimension():
    model = build(data_containers_and_summaries_of_data)
    target = Target(model, model.initial_point(), batch_dim="row", batch_size=4)
    assert (target.n_rows, target.batch_size) == (N, 4)
    assert_same_density(target, model)


@pytest.mark.slow
def test_minibatches_of_two_data_sets():
    def model(batched):
        def rows(*arrays):
            return pm.Minibatch(*arrays, batch_size=5) if batched else arrays

        with pm.Model() as model:
            beta = pm.Normal("beta", shape=3)
            x, y, label = rows(pm.Data("x", X), Y, LABEL)
            pm.Normal("y", x @ beta + beta[label], observed=y, total_size=N)
            x, z = rows(X[:7], X[7:14])
            pm.Normal("z", x * beta, observed=z, total_size=7)
        return model

    batched = model(True)
    assert_same_density(Target(batched, batched.initial_point()), model(False))


def minibatch(*arrays):
    return pm.Minibatch(*arrays, batch_size=4)


def summary_of_a_minibatch():
    x, y = minibatch(X[:, 0], Y)
    pm.Normal("y", (x - x.mean()) * pm.Normal("b"), observed=y, total_size=N)


def summary_of_all_rows():
    mean = pt.exp(X @ pm.Normal("beta", shape=3))
    observe(mean / mean.sum())


def recurrence():
    rho = pm.Normal("rho")
    states = pytensor.scan(
        lambda x, last, rho: rho * last + x,
        [pt.as_tensor(Y)],
        [pt.zeros(())],
        [rho],
        return_updates=False,
    )
    observe(states)


REFUSED_BY_DIMENSION = {
    "'k' is discrete": lambda: observe(pm.Poisson("k", 3)),
    "'y'.*one value of 'z' per row": lambda: observe(pm.Normal("z", dims="row")),
    "'y'.*'walk' per row": lambda: observe(
        pm.GaussianRandomWalk("walk", init_dist=pm.Normal.dist(), dims="row")
    ),
    "'y': its rows are not independent, since": lambda: pm.MvNormal(
        "y", pm.Normal("m") * np.ones(N), np.eye(N) + 1, observed=Y, dims="row"
    ),
    "'series': its rows are not independent": lambda: pm.AR(
        "series", pm.Normal("rho", shape=1), init_dist=pm.Normal.dist(), observed=Y, dims="row"
    ),
    "'y'.*not independent.*Cum": lambda: observe(pt.cumsum(X @ pm.Normal("beta", shape=3))),
    "'y'.*not independent.*Sort": lambda: observe(pt.sort(X @ pm.Normal("beta", shape=3))),
    "'y'.*not independent.*Softmax": lambda: observe(pm.math.softmax(Y * pm.Normal("b"), axis=0)),
    "'y': a reshape mixes its rows": lambda: observe_images((X * pm.Normal("b")).reshape((3, N)).T),
    "'y'.*not independent.*Fft": lambda: observe_images(bo.ops.fft(X * pm.Normal("b"), axes=0)[0]),
    "'y'.*not independent.*summary": summary_of_all_rows,
    "'y'.*not independent": recurrence,
    r"No observed variable.*\['y'\]": lambda: pm.Normal("y", pm.Normal("m"), observed=Y),
    "already uses pm.Minibatch": summary_of_a_minibatch,
}
REFUSED_MINIBATCHES = {
    "'y' uses pm.Minibatch without total_size": lambda: pm.Normal(
        "y", pm.Normal("m"), observed=minibatch(Y)
    ),
    "'y'.*separate pm.Minibatch calls": lambda: pm.Normal(
        "y", minibatch(X) @ pm.Normal("beta", shape=3), observed=minibatch(Y), total_size=N
    ),
    "'y'.*do not come from pm.Minibatch": lambda: pm.Normal(
        "y", Y[:4] * pm.Normal("b"), observed=minibatch(Y), total_size=N
    ),
    "'p'.*not observed": lambda: pm.Potential("p", -((minibatch(Y) - pm.Normal("m")) ** 2)),
    "'y'.*not independent": summary_of_a_minibatch,
    "'y'.*one value of 'z' per row": lambda: pm.Normal(
        "y", pm.Normal("z", shape=4), observed=minibatch(Y), total_size=N
    ),
    "batch_size of 2 or more": lambda: pm.Normal(
        "y", pm.Normal("m", shape=3), observed=pm.Minibatch(X, batch_size=1), total_size=N
    ),
    "'y' is itself random": lambda: pm.Potential("y", pm.Normal("m") * pm.Normal.dist()),
}


@pytest.mark.filterwarnings("ignore:RandomVariables")
@pytest.mark.parametrize("message", [*REFUSED_BY_DIMENSION])
def test_refused_by_dimension(message):
    with pytest.raises(bo.InputError, match=message):
        sample(build(REFUSED_BY_DIMENSION[message]), batch_dim="row", batch_size=4)


@pytest.mark.parametrize("message", [*REFUSED_MINIBATCHES])
def test_refused_minibatches(message):
    with pytest.raises(bo.InputError, match=message):
        sample(build(REFUSED_MINIBATCHES[message]))


@pytest.fixture(scope="module")
def target():
    model = regression(*regression_data())
    return Target(model, model.initial_point(), batch_dim="row", batch_size=100)


@given(st.integers(0, 2**32), st.integers(1, 6))
def test_any_partial_centring_keeps_the_density(target, seed, updates):
    """The Jacobian and the gradient come from finite differences."""
    rng = np.random.default_rng(seed)
    entries = np.array([rng.permutation(3) for _ in range(updates)])
    entries[::2, 1] = entries[::2, 0]
    centred = copy.copy(target)
    centred.centring = Centring(
        entries, rng.normal(0, 0.3, updates), rng.random(updates), rng.normal(0, 0.3, target.size)
    )
    position, nudges = rng.normal(size=3), 1e-5 * np.eye(3)

    def derivative(function):
        return np.array([function(position + h) - function(position - h) for h in nudges]) / 2e-5

    def beta(position):
        return centred.unflatten(position)["beta"]

    logp, gradient, _ = centred.evaluate(position)
    log_jacobian = logp - target.evaluate(beta(position))[0]
    np.testing.assert_allclose(log_jacobian, np.linalg.slogdet(derivative(beta))[1], atol=1e-6)
    np.testing.assert_allclose(gradient, derivative(lambda x: centred.evaluate(x)[0]), rtol=1e-5)


@given(st.integers(0, 2**32), st.sampled_from(["plain", "anchored", "by leverage"]))
def test_gradient_estimates_are_unbiased(target, seed, kind):
    rng = np.random.default_rng(seed)
    position, anchor, *points = rng.normal(size=(6, 3))
    estimator = estimators.plain(target)
    if kind != "plain":
        estimator = estimators.anchored(target, estimator, anchor)
    if kind == "by leverage":
        estimator = estimators.by_leverage(target, estimator, anchor, np.array(points))
        assert np.ptp(estimator.rows.inverse_probability) > 0
    found = estimators.estimates(target, estimator, np.tile(position, (1000, 1)), rng)
    x, y = regression_data()
    error = found.mean(0) - (x.T @ (y - x @ position) - position)
    assert (np.abs(error) < 4.5 * found.std(0) / np.sqrt(1000)).all()

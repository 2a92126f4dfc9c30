"""The samplers' kernels give PyMC's own terms, for any rows and weights."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytensor.graph.traversal import toposort
from scipy import stats

import bayesops as bo
from bayesops.ops.rowwise.batch_op import BatchSum
from bayesops.ops.rowwise.op import RowSum, RowSumGradient
from bayesops.rows import graphs
from bayesops.sgmcmc import fused_terms, likelihood
from bayesops.sgmcmc.target import Target
from tests.fuse.helpers import assert_close, density, points, start_of
from tests.fuse.models import LIKELIHOODS, PREDICTORS, regression, simulate
from tests.sgmcmc.helpers import assert_matches, pooled, sample

ROWS = 8000
DATA = simulate(ROWS)


def by_rows(build, **options):
    with pm.Model(coords={"row": range(ROWS)}, **options) as model:
        build(DATA)
    return model


def counts(d):
    """The rate is negative in some rows at some points, which PyMC's check turns to -inf."""
    rate = pm.Normal("level", 2, shape=7)[d.group] + d.X @ pm.Normal("beta", shape=3)
    pm.Poisson("y", rate, observed=d.count, dims="row")


def kernels_of(target):
    nodes = target._function.maker.fgraph.apply_nodes
    return [type(n.op) for n in nodes if isinstance(n.op, BatchSum | RowSum | RowSumGradient)]


@pytest.fixture(scope="module")
def target():
    model = bo.fuse(by_rows(counts))
    return Target(model, start_of(model), batch_dim="row")


@pytest.mark.slow
@given(st.integers(0, 2**32), st.integers(0, 200), st.booleans())
def test_a_batch_of_any_length(target, seed, length, is_in_order):
    assert kernels_of(target) == [BatchSum]
    rng = np.random.default_rng(seed)
    rows = np.arange(ROWS - length, ROWS) if is_in_order else rng.integers(ROWS, size=length)
    weights, level, beta = rng.gamma(2, size=length), rng.normal(3, 0.1, 7), rng.normal(0, 0.1, 3)
    logp, gradient, pointwise = target.evaluate(np.r_[level, beta], rows, weights, prior_weight=0)

    X, group, count = DATA.X[rows], DATA.group[rows], DATA.count[rows]
    rate = level[group] + X @ beta
    slopes, expected = weights * (count / rate - 1), stats.poisson.logpmf(count, rate)
    np.testing.assert_allclose(pointwise, expected, rtol=1e-12)
    np.testing.assert_allclose(logp, weights @ expected, rtol=1e-12)
    np.testing.assert_allclose(
        gradient, np.r_[np.bincount(group, slopes, 7), slopes @ X], atol=1e-9
    )


@pytest.mark.slow
def test_a_batch_with_an_invalid_row(target):
    position = np.r_[-1.0, np.ones(6), np.zeros(3)]
    valid, invalid = np.flatnonzero(DATA.group > 0)[:70], np.flatnonzero(DATA.group == 0)[:1]
    assert np.isfinite(target.evaluate(position, valid)[0])
    for rows in (np.r_[valid, invalid], np.r_[invalid, valid], invalid):
        assert target.evaluate(position, rows)[0] == -np.inf


def assert_is_pymcs(target, reference, scales=(0.1, 0.3)):
    expected = density(reference)
    for point in points(reference, scales):
        assert_close(target.evaluate(target.flatten(point))[:2], expected(point))


@pytest.mark.slow
def test_without_batches():
    model = by_rows(counts)
    target = Target(bo.fuse(model), start_of(model))
    assert kernels_of(target) == [RowSumGradient]
    assert_is_pymcs(target, model)


def split_with_kernels(model, batch_dim):
    known, weights, point = {}, pt.dvector("weights"), start_of(model)
    inputs = {v: graphs.stand_in(point[v.name], known, v.name) for v in model.value_vars}
    split = likelihood.split(model, inputs, dict(known), weights.shape[0], batch_dim, None)
    return fused_terms.with_kernels(model, split, inputs, known, weights), inputs, weights


def on_rows(mean):
    return lambda d: pm.StudentT("y", nu=3, mu=mean(d), observed=d.real, dims="row")


def expanded_minibatch(d):
    x, y = pm.Minibatch(d.x, d.real, batch_size=100)
    features = pt.exp(-((x[:, None] - np.linspace(-1, 1, 25)) ** 2))
    pm.Normal("y", features @ pm.Normal("w", shape=25), observed=y, total_size=ROWS)


LEFT = {
    "no kernel for a function": on_rows(lambda d: pt.i0(d.x * pm.Normal("b"))),
    "an op that would see all rows": on_rows(
        lambda d: pt.sort(d.X * pm.Normal("b", shape=3), axis=1)[:, 0]
    ),
    "wide rows": on_rows(lambda d: np.tile(d.X, 20) @ pm.Normal("b", shape=60)),
    "data that a batch expands": expanded_minibatch,
}


@pytest.mark.parametrize("name", LEFT)
def test_what_is_left_to_pytensor(name):
    batch_dim = None if LEFT[name] is expanded_minibatch else "row"
    terms, *_ = split_with_kernels(by_rows(LEFT[name]), batch_dim)
    assert (len(terms.plain), len(terms.fused)) == (1, 0)


@pytest.mark.extra
@pytest.mark.parametrize("name", sorted(set(LIKELIHOODS) - {"summed potential"}))
def test_each_likelihood_by_batches(name):
    """The graph around the kernel is interpreted: compiling each would take many seconds."""
    model = regression(name, PREDICTORS[list(LIKELIHOODS).index(name) % len(PREDICTORS)], DATA)
    model.add_coord("row", length=ROWS)
    model.named_vars_to_dims["y"] = ("row",)
    terms, inputs, weights = split_with_kernels(model, "row")
    (fused,), point = terms.fused, next(points(model, [0.3]))
    rows = np.random.default_rng(0).integers(ROWS, size=333)
    known = {new: point[old.name] for old, new in inputs.items()}
    known |= {weights: np.ones(len(rows)), fused.column.batch: fused.column.data[rows]}
    (term,) = model.logp([model["y"]], sum=False)
    expected = graphs.evaluate(term, {value: point[value.name] for value in model.value_vars})
    assert sum(isinstance(node.op, BatchSum) for node in toposort([fused.total])) == 1
    np.testing.assert_allclose(graphs.evaluate(fused.pointwise, known), expected[rows], rtol=1e-9)


@pytest.mark.extra
def test_fused_plain_and_unbatched_terms_together():
    def build(batched):
        def rows(*arrays):
            return pm.Minibatch(*arrays, batch_size=50) if batched else arrays

        with pm.Model() as model:
            beta, spread = pm.Normal("beta", shape=3), pm.HalfNormal("spread")
            X, flag, y = rows(DATA.X, DATA.flag.astype("int32"), DATA.real)
            pm.Bernoulli("flag", logit_p=X @ beta, observed=flag, total_size=ROWS)
            pm.Normal("y", pt.sort(X * beta, axis=1)[:, 0], observed=y, total_size=ROWS)
            x, z = rows(DATA.x[:3000], DATA.real[:3000])
            pm.StudentT("z", nu=4, mu=x * beta[0], sigma=spread, observed=z, total_size=3000)
            pm.Poisson("whole", pt.exp(DATA.X @ beta), observed=DATA.count)
        return model

    target = Target(bo.fuse(build(True)), start_of(build(False)))
    assert sorted(kernels_of(target), key=str) == [BatchSum, BatchSum, RowSumGradient]
    assert_is_pymcs(target, build(False))


@pytest.mark.extra
@pytest.mark.parametrize("batch_dim", ["row", None])
def test_sampling_a_fused_model(batch_dim):
    """Each group's rate has a gamma posterior."""
    with pm.Model(coords={"row": range(ROWS)}) as model:
        rate = pm.Gamma("rate", 2, 1, shape=7)[pm.Data("group", DATA.group)]
        pm.Poisson("y", rate * DATA.positive, observed=DATA.count, dims="row")
    idata = sample(bo.fuse(model), batch_dim=batch_dim, idata_kwargs={"log_likelihood": True})
    shape, rate = (
        2 + np.bincount(DATA.group, DATA.count),
        1 + np.bincount(DATA.group, DATA.positive),
    )
    assert_matches(pooled(idata, "rate"), shape / rate, np.sqrt(shape) / rate)
    mean = pooled(idata, "rate")[0, DATA.group] * DATA.positive
    np.testing.assert_allclose(
        idata.log_likelihood["y"][0, 0], stats.poisson.logpmf(DATA.count, mean)
    )

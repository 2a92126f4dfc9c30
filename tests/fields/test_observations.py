"""A field that is integrated out of its observations, against dense formulas."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from pymc.gp import cov
from scipy import linalg, stats

import bayesops as bo
from bayesops.ops.field.levinson_op import ToeplitzLogp
from tests.fields.test_circulant_normal import INTERPRETED
from tests.fields.test_grid_gp import field_of_values, points
from tests.ops.driver import assert_close

SIGMA = 0.2
# The grid, the cells that have data, and other arguments.
CASES = {
    "forecast": ((9,), [0, 1, 2, 3, 4, 5], {}),
    "every other cell": ((9,), [3, 5, 7], {"n_outputs": 2}),
    "gaps": ((9,), [0, 1, 4, 8], {"n_outputs": 2}),
    "image": ((3, 4), [0, 1, 2, 5, 11], {}),
    "repeated points": ((9,), [4, 0, 4, 7], {"X": 0.5 * np.array([4, 0, 4, 7, 2])}),
}


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "seen", "options"), CASES.values(), ids=CASES)
def test_the_likelihood_and_the_field_given_the_data(shape, seen, options):
    kernel, lines = cov.Matern32(len(shape), np.float64(1.3)) + 0.5, options.get("n_outputs", 1)
    X = options["X"][:, None] if "X" in options else points(shape, 0.5)
    seen = list(range(len(seen))) if "X" in options else seen
    y = np.full((lines, len(X)), np.nan)
    y[:, seen] = np.random.default_rng(0).normal(size=(lines, len(seen)))
    with pm.Model() as model:
        observed = y.reshape(shape) if not options else y.squeeze()
        gp = bo.GridGP(kernel, shape, 0.5)
        gp.prior("f", **options, observed=observed, sigma=SIGMA)
    matrix = kernel(X).eval(mode=INTERPRETED)
    marginal = matrix[np.ix_(seen, seen)] + SIGMA**2 * np.eye(len(seen))
    likelihood = pm.logp(model["f_observed"], y[:, seen].squeeze()).eval(mode=INTERPRETED)
    assert_allclose(likelihood, stats.multivariate_normal(cov=marginal).logpdf(y[:, seen]), 1e-6)

    function, shapes = field_of_values(model), [gp.embedding_shape, (len(seen),)]
    shapes = [(lines, *own) for own in shapes] if lines > 1 else shapes
    sizes = [int(np.prod(own)) for own in shapes]

    def field(flat):
        return function(*map(np.reshape, np.split(flat, sizes[:1]), shapes)).ravel()

    mean, regression = field(np.zeros(sum(sizes))), linalg.solve(marginal, matrix[seen])
    columns = np.array([field(unit) - mean for unit in np.eye(sum(sizes))])
    assert_allclose(mean, (y[:, seen] @ regression).ravel(), atol=1e-6)
    expected = np.kron(np.eye(lines), matrix - matrix[:, seen] @ regression)
    assert_allclose(columns.T @ columns, expected, atol=1e-6)


@pytest.mark.slow
@settings(max_examples=8)
@given(cells=st.integers(1, 70), decay=st.floats(0.1, 0.99), lines=st.integers(1, 3))
def test_levinsons_recursion_and_its_gradients(cells, decay, lines):
    lags, op = np.arange(cells), ToeplitzLogp(device="cpu")
    arrays = [2 * decay**lags * np.cos(lags), np.random.default_rng(0).normal(size=(lines, cells))]
    inputs, results = [pt.tensor(shape=array.shape) for array in arrays], []
    for outputs in (op(*inputs), op.formula(*inputs)):
        slopes = pytensor.grad(outputs[0] @ np.arange(1.0, lines + 1), inputs)
        results.append(pytensor.function(inputs, [*outputs, *slopes], mode=INTERPRETED)(*arrays))
    normal = stats.multivariate_normal(cov=linalg.toeplitz(arrays[0]))
    assert_allclose(results[0][0], normal.logpdf(arrays[1]), rtol=1e-10)
    for got, want in zip(*results, strict=True):
        assert_close(got, want, 1e-10)


@pytest.mark.extra
@pytest.mark.parametrize("backend", ["numba", "jax"])
def test_nuts_finds_the_exact_posterior_of_precise_data(backend):
    x = np.arange(60.0)
    y = 1.5 * np.sin(x / 40) + np.random.default_rng(0).normal(0, 0.01, 60)
    with pm.Model():
        gp = bo.GridGP(cov.ExpQuad(1, pm.LogNormal("ls", np.log(5), 0.3)), 70)
        field = gp.prior("f", observed=np.append(y, [np.nan] * 10), sigma=0.01)
        idata = pm.sample(chains=2, cores=1, random_seed=0, progressbar=False, backend=backend)
        pm.Normal("again", field[:60], 0.01)
        options = {"var_names": ["again", "f_observed"], "progressbar": False, "random_seed": 0}
        predicted = pm.sample_posterior_predictive(idata, backend=backend, **options)
    scales = np.geomspace(5, 80, 400)
    log_density = stats.norm.logpdf(np.log(scales), np.log(5), 0.3)
    for i, ls in enumerate(scales):
        matrix = linalg.toeplitz(np.exp(-0.5 * (x / ls) ** 2) + 1e-4 * (x == 0))
        log_density[i] += stats.multivariate_normal(cov=matrix).logpdf(y)
    mass, levels = np.exp(log_density - log_density.max()).cumsum(), [0.05, 0.5, 0.95]
    exact = np.interp(levels, mass / mass[-1], scales)
    assert_allclose(np.quantile(idata.posterior["ls"], levels), exact, rtol=0.04)
    draws = predicted.posterior_predictive
    assert np.std(draws["again"].values - y) < 0.02
    assert draws["f_observed"].std() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"observed": np.zeros(5)}, "together with sigma"),
        ({"sigma": 1.0}, "together with sigma"),
        ({"observed": np.zeros(4), "sigma": 1.0}, r"shape \(4,\), but the field has shape \(5,\)"),
        ({"observed": pt.vector(), "sigma": 1.0}, "must be an array"),
        ({"observed": np.ma.masked_all(5), "sigma": 1.0}, "must hold finite values"),
        ({"observed": np.full(5, np.inf), "sigma": 1.0}, "must hold finite values"),
        ({"observed": np.zeros(5), "sigma": np.ones(5)}, "must be a scalar"),
        ({"observed": np.zeros(5), "sigma": -1.0}, "not negative"),
        ({"observed": np.where(np.eye(5), np.nan, 0), "sigma": 1.0, "n_outputs": 5}, "different"),
        ({"X": np.arange(6000) % 5, "observed": np.zeros(6000), "sigma": 1.0}, "limited to 5,000"),
    ],
)
def test_bad_observations(options, message):
    with pm.Model() as model, pytest.raises((ValueError, TypeError), match=message):
        bo.GridGP(cov.ExpQuad(1, 1.0), 5).prior("f", **options)
    assert not model.named_vars

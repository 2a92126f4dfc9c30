"""Small models with known answers. Most share one graph, which is then compiled once."""

import numpy as np
import pymc as pm

import bayesops as bo


def sample(model, draws=1000, **options):
    defaults = dict(
        tune=200, chains=2, random_seed=1, progressbar=False, compute_convergence_checks=False
    )
    return bo.sample_sgmcmc(draws, model=model, **defaults | options)


def pooled(idata, name):
    values = idata.posterior[name].values
    return values.reshape(values.shape[0] * values.shape[1], -1)


def regression_data(rows=2000):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, 3)) @ np.array([[1, 0.9, 0], [0, 0.3, 0], [0, 0, 20]])
    return x, rng.normal(x @ [1.0, -2.0, 0.05])


def exact_regression(x, y, copies=1):
    """The posterior's mean and sd under unit priors and unit noise."""
    covariance = np.linalg.inv(np.eye(x.shape[1]) + copies * x.T @ x)
    return covariance @ (copies * x.T @ y), np.sqrt(np.diag(covariance))


def regression(x, y):
    with pm.Model(coords={"row": np.arange(len(y)), "term": ["a", "b", "c"]}) as model:
        beta = pm.Normal("beta", dims="term")
        pm.Normal("y", x @ beta, 1, observed=y, dims="row")
    return model


def minibatch_regression(x, y, copies=1):
    with pm.Model(coords={"term": ["a", "b", "c"]}) as model:
        beta = pm.Normal("beta", dims="term")
        x_batch, y_batch = pm.Minibatch(x, y, batch_size=100)
        pm.Normal("y", x_batch @ beta, 1, observed=y_batch, total_size=copies * len(y))
    return model


def assert_matches(draws, mean, sd, sd_tolerance=0.1):
    np.testing.assert_allclose((draws.mean(0) - mean) / sd, 0, atol=0.15)
    np.testing.assert_allclose(draws.std(0) / sd, 1, atol=sd_tolerance)


def smoothing_matrix(shape, sigma):
    """I - sigma L, from the periodic second difference along each axis."""
    identity = np.eye(int(np.prod(shape))).reshape(-1, *shape)
    laplacian = sum(
        np.roll(identity, 1, axis) + np.roll(identity, -1, axis) - 2 * identity
        for axis in range(1, len(shape) + 1)
    )
    return (identity - sigma * laplacian).reshape(len(identity), -1)

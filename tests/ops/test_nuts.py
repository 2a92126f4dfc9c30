"""NUTS recovers known parameters through every op.

The ops are independent blocks of one model, which is compiled and sampled once.
"""

import arviz as az
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

from bayesops import ops
from tests.ops import references

pytestmark = pytest.mark.slow

rng = np.random.default_rng(0)
X, Y = rng.normal(size=(2, 2, 4, 3, 3))
SIGNAL, RAMP = rng.normal(size=16), np.arange(16.0)
ROWS, COLUMNS = np.mgrid[-1:1:10j, -1:1:10j]
IMAGE = np.exp(-3 * (ROWS**2 + 2 * COLUMNS**2))[None, None]
SKETCH = {"h1": np.array([0, 2, 3]), "s1": np.array([1, -1, 1])}
SKETCH |= {"h2": np.array([1, 0, 3]), "s2": np.array([-1, 1, 1])}


def warp(library, p):
    shifts = np.array([[[0, 0, 1], [0, 0, 0]], [[0, 0, 0], [0, 0, 1.0]]])
    theta = np.eye(2, 3) + 0.2 * (p[:, None, None] * shifts).sum(0)
    return library.grid_sample(IMAGE, library.affine_grid(theta[None], IMAGE.shape), "bicubic")


# Each maps the library (ops or references) and two parameters to the mean of the data.
BLOCKS = {
    "gaussian_rbf": lambda library, p: library.gaussian_rbf(
        X.reshape(1, 1, -1), p[0] * RAMP[None, :7] * (RAMP[:7] % 2), RAMP[:7] - 3, p[1]
    ),
    "local_response_norm": lambda library, p: library.local_response_norm(
        3 * X, 3, p[0] ** 2, p[1]
    ),
    "affine_grid and grid_sample": warp,
    "fft and ifft": lambda library, p: library.ifft(
        *(part * (p[1] + np.sin(RAMP)) for part in library.fft(p[0] * SIGNAL, RAMP / 8))
    )[0],
    "rfft and irfft": lambda library, p: library.irfft(
        *(part * (p[1] + np.sin(RAMP[:9])) for part in library.rfft(p[0] * SIGNAL))
    ),
    "circular_convolve": lambda library, p: library.circular_convolve(
        SIGNAL, p[0] * (RAMP == 1) + p[1] * (RAMP == 4)
    ),
    "laplacian_smooth": lambda library, p: library.laplacian_smooth(3 * p[0] * SIGNAL, p[1] ** 2),
    "compact_bilinear_pooling": lambda library, p: library.compact_bilinear_pooling(
        X + p[0], Y + p[1], 4, **SKETCH
    ),
}
TRUTH, NOISE = np.array([0.8, 0.6]), 0.03


@pytest.fixture(scope="module")
def posterior():
    with pm.Model():
        p = pm.Normal("p", 1, 0.3, shape=(len(BLOCKS), 2))
        means = [block(ops, p[i]).ravel() for i, block in enumerate(BLOCKS.values())]
        data = np.concatenate([block(references, TRUTH).ravel() for block in BLOCKS.values()])
        pm.Normal("y", pt.concatenate(means), NOISE, observed=rng.normal(data, NOISE))
        trace = pm.sample(
            300, tune=300, chains=2, cores=1, random_seed=1, progressbar=False,
            nuts_sampler="pymc", init="adapt_diag", compute_convergence_checks=False,
        )  # fmt: skip
    assert not trace.sample_stats["diverging"].any()
    assert az.rhat(trace)["p"].max() < 1.05
    return trace.posterior["p"].values.reshape(-1, len(BLOCKS), 2)


@pytest.mark.extra
@pytest.mark.parametrize("name", BLOCKS)
def test_recovers_the_truth(posterior, name):
    draws = posterior[:, list(BLOCKS).index(name)]
    assert (draws.std(axis=0) < 0.05).all()
    assert (np.abs(draws.mean(axis=0) - TRUTH) < 4 * draws.std(axis=0)).all()

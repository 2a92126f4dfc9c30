"""GridGP's posteriors under NUTS: against exact ones, and on the carbon dioxide at Mauna Loa.

python -m benchmarks.fields_posteriors [length_scale] [carbon_dioxide]

BAYESOPS_TEST_DATA names the folder that holds data/co2.
"""

from benchmarks.harness import print_table, run_checks  # isort: skip

import math
import os
import time
from pathlib import Path

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
from pymc.gp import cov
from pytensor.tensor import TensorVariable
from scipy import integrate, linalg, stats

import bayesops as bo

type Shape = tuple[int, ...]

EXTENT, NOISE = 60, 0.1
LOG_MEDIAN, LOG_SD = math.log(5), 0.3  # of the length scale's prior
LEVELS = (0.05, 0.5, 0.95)
MONTHS = 528


def slow_wave(shape: Shape) -> np.ndarray:
    """Data that ask for a length scale far beyond its prior."""
    first, *others = np.indices(shape) * EXTENT / shape[0]
    wave = 1.5 * np.sin(first / 40) * math.prod(np.cos(axis / 40) for axis in others)
    return wave + np.random.default_rng(0).normal(0, NOISE, shape)


def log_evidence(y: np.ndarray, length_scale: float) -> float:
    """With the field integrated out, for a line or a square, and up to a constant."""
    column = np.exp(-0.5 * (np.arange(len(y)) * EXTENT / len(y) / length_scale) ** 2)
    if y.ndim == 1:
        column[0] += NOISE**2
        factor = linalg.cholesky(linalg.toeplitz(column), lower=True)
        whitened = linalg.solve_triangular(factor, y, lower=True)
        return -0.5 * whitened @ whitened - np.log(factor.diagonal()).sum()
    values, vectors = linalg.eigh(linalg.toeplitz(column))
    variances = np.outer(values, values) + NOISE**2
    return -0.5 * ((vectors.T @ y @ vectors) ** 2 / variances + np.log(variances)).sum()


def exact_quantiles(y: np.ndarray) -> np.ndarray:
    logs = np.linspace(math.log(4), math.log(80), 80)
    log_density = stats.norm.logpdf(logs, LOG_MEDIAN, LOG_SD)
    log_density += [log_evidence(y, math.exp(log)) for log in logs]
    mass = integrate.cumulative_simpson(np.exp(log_density - log_density.max()), initial=0)
    return np.exp(np.interp(LEVELS, mass / mass[-1], logs))


def length_scale_row(shape: Shape, draws: int) -> list[object]:
    y = slow_wave(shape)
    with pm.Model():
        kernel = cov.ExpQuad(len(shape), pm.LogNormal("ls", LOG_MEDIAN, LOG_SD))
        field = bo.GridGP(kernel, shape, EXTENT / shape[0]).prior("f")
        pm.Normal("y", field, NOISE, observed=y)
        idata = pm.sample(draws, chains=2, random_seed=0, var_names=["ls"], progressbar=False)
    both = np.quantile(idata.posterior["ls"], LEVELS), exact_quantiles(y)
    listed = [", ".join(f"{value:.1f}" for value in quantiles) for quantiles in both]
    error = abs(both[0] / both[1] - 1).max()
    divergences = int(idata.sample_stats["diverging"].sum())
    return [shape, *listed, f"{error:.1%}", round(float(az.ess(idata)["ls"])), divergences]


def length_scale() -> None:
    header = ["Grid", "GridGP", "Exact", "Largest error", "ESS", "Divergences"]
    rows = [length_scale_row(shape, 1000) for shape in [(60,), (2000,), (64, 64)]]
    print_table("The length scale's 5%, 50% and 95% points", header, rows)


def carbon_dioxide_model(ppm: np.ndarray, integrates_out: bool) -> pm.Model:
    """A trend, a season that decays, and irregularities, in years and parts per million."""

    def around(name: str, median: float) -> TensorVariable:
        return pm.LogNormal(name, math.log(median), 0.5)

    with pm.Model() as model:
        trend = around("trend_sd", 30) ** 2 * cov.ExpQuad(1, around("trend_ls", 40))
        season = around("season_sd", 2) ** 2 * cov.Periodic(1, 1.0, around("season_ls", 1))
        decay = cov.Matern52(1, around("decay_ls", 100))
        rest = cov.RatQuad(1, around("alpha", 1), around("rest_ls", 1))
        kernel = trend + season * decay + around("rest_sd", 0.5) ** 2 * rest
        gp, noise, centred = (
            bo.GridGP(kernel, MONTHS, 1 / 12),
            around("noise", 0.3),
            ppm - ppm.mean(),
        )
        if integrates_out:
            padded = np.pad(centred, (0, MONTHS - len(ppm)), constant_values=np.nan)
            field = gp.prior("f", observed=padded, sigma=noise)
        else:
            field = gp.prior("f")
            pm.Normal("ppm", field[: len(ppm)], noise, observed=centred)
        pm.Deterministic("mean", ppm.mean() + field)
    return model


def carbon_dioxide_row(ppm: np.ndarray, integrates_out: bool) -> list[object]:
    start = time.perf_counter()
    model = carbon_dioxide_model(ppm, integrates_out)
    built = time.perf_counter()
    names = ["mean", *(rv.name for rv in model.free_RVs if rv.ndim == 0)]
    idata = pm.sample(
        chains=2, cores=2, model=model, var_names=names, random_seed=0, progressbar=False
    )
    row = [
        integrates_out,
        sum(value.size for value in model.initial_point().values()),
        built - start,
    ]
    rhat, ess = az.rhat(idata, var_names=names), az.ess(idata, var_names=names)
    row += [round(time.perf_counter() - built), f"{max(rhat[n].values.max() for n in names):.3f}"]
    row += [round(min(ess[name].values.min() for name in names))]
    return [*row, int(idata.sample_stats["diverging"].sum())]


def carbon_dioxide() -> None:
    if not (shared := os.environ.get("BAYESOPS_TEST_DATA")):
        print("Skipping the carbon dioxide: BAYESOPS_TEST_DATA is not set.")
        return
    ppm = pd.read_csv(Path(shared) / "data/co2/co2.csv")["co2"].to_numpy()
    header = ["Integrated out", "Free parameters", "Seconds to build", "Seconds to fit"]
    header += ["Largest R-hat", "Smallest ESS", "Divergences"]
    rows = [carbon_dioxide_row(ppm, integrates_out) for integrates_out in (False, True)]
    print_table("Carbon dioxide", header, rows)


if __name__ == "__main__":
    run_checks(length_scale, carbon_dioxide)

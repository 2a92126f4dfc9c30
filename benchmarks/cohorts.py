"""The real cohorts, and the classical estimates that bayesops is compared with."""

import os
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.optimize import nnls
from scipy.special import softmax

import bayesops as bo


def data_folder(name: str) -> Path:
    if "BAYESOPS_TEST_DATA" not in os.environ:
        sys.exit("Set BAYESOPS_TEST_DATA to the folder that holds data/.")
    return Path(os.environ["BAYESOPS_TEST_DATA"], "data", name).resolve()


def real_cohort(name: str) -> tuple[pd.DataFrame, pd.DataFrame, pd.DataFrame]:
    """Counts, the sheet without any estimates, and the truth."""
    folder = data_folder(name)
    sheet = pd.read_csv(folder / "samples.csv")[["sample", "source"]]
    truth = pd.read_csv(folder / "truth.csv", index_col=0)
    return bo.read_counts(folder / "counts.csv.gz"), sheet, truth


def write_large_cohort(folder: Path, samples: int, genes: int = 60_000) -> None:
    """counts.csv and sheet.csv: two sources, with ten pure samples each."""
    rng = np.random.default_rng(0)
    profiles = softmax(rng.normal(0, 2.5, genes) + rng.normal(0, 0.6, (2, genes)), axis=1)
    weights = np.vstack([np.repeat(np.eye(2), 10, axis=0), rng.dirichlet([2, 2], samples - 20)])
    names = [f"s{n}" for n in range(samples)]
    sources = ["a"] * 10 + ["b"] * 10 + [""] * (samples - 20)
    pd.DataFrame({"sample": names, "source": sources}).to_csv(folder / "sheet.csv", index=False)
    with open(folder / "counts.csv", "w") as table:
        print("gene", *names, sep=",", file=table)
        for g, profile in enumerate(profiles.T):
            counts = rng.poisson(2e7 * (weights @ profile) * rng.gamma(20, 0.05, samples))
            table.write(f"g{g},{','.join(map(str, counts.tolist()))}\n")


def classical(
    counts: pd.DataFrame, sheet: pd.DataFrame, truth: pd.DataFrame
) -> dict[str, np.ndarray]:
    """Non-negative least squares and multinomial maximum likelihood, on all genes."""
    pooled = [
        counts[sheet["sample"][sheet["source"] == s]].sum(axis=1) + 0.5 for s in truth.columns
    ]
    profiles = np.array([profile / profile.sum() for profile in pooled])
    mixtures = counts[truth.index].to_numpy(float).T
    mixtures = mixtures / mixtures.sum(axis=1, keepdims=True)
    squares = np.array([nnls(profiles.T, mixture)[0] for mixture in mixtures])
    weights = np.full(squares.shape, 1 / len(profiles))
    for _ in range(500):
        weights *= (mixtures / (weights @ profiles)) @ profiles.T
    return {"NNLS": squares / squares.sum(axis=1, keepdims=True), "maximum likelihood": weights}

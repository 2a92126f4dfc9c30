"""The real cohorts, and the classical estimates that bayesops is compared with."""

import os
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.optimize import nnls

import bayesops as bo


def real_cohort(name: str) -> tuple[pd.DataFrame, pd.DataFrame, pd.DataFrame]:
    """Counts, the sheet without any estimates, and the truth."""
    if "BAYESOPS_TEST_DATA" not in os.environ:
        sys.exit("Set BAYESOPS_TEST_DATA to the folder that holds data/.")
    folder = Path(os.environ["BAYESOPS_TEST_DATA"], "data", name)
    sheet = pd.read_csv(folder / "samples.csv")[["sample", "source"]]
    truth = pd.read_csv(folder / "truth.csv", index_col=0)
    return bo.read_counts(folder / "counts.csv.gz"), sheet, truth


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

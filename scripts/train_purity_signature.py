"""Train the purity signature on tumours with DNA purities.

    python -m scripts.train_purity_signature DATA [--cohorts lusc gbm read] [-o FILE]

Each cohort is one cancer type: a folder in DATA with counts.csv.gz (genes x samples) and truth.csv
(the columns `sample` and `absolute`). Without -o, the built-in signature is replaced. Another file
is for `bayesops purity --signature FILE`.

The weights are a ridge regression, in which a gene is penalised less the better it goes with
purity within cohorts. The intercept and the aneuploidy are not penalised. The errors come from
training again without each cohort in turn.
"""

import argparse
from collections.abc import Mapping
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

import bayesops as bo
from bayesops.deconvolution import io
from bayesops.deconvolution.inputs.signature import (
    BUILT_IN,
    TRAITS,
    Signature,
    by_ensembl_id,
    log_cpm,
    to_angle,
)

CREDITS = {
    "lusc": "TCGA-LUSC open-access HTSeq counts",
    "gbm": "TCGA-GBM open-access HTSeq counts",
    "read": "TCGA-READ as requantified by Wang et al., Sci Data 2018",
}
PURITY_CREDIT = "ABSOLUTE purities of the TCGA PanCanAtlas"
AUTOSOMES = [str(number) for number in range(1, 23)]
PENALTY_PER_GENE = 0.5
SD_FLOOR = 0.1  # so that a gene that hardly varies gets no large weight
PROGRAMMES = 5
RANGE = (0.01, 0.15, 0.99)  # the quantiles that count as a trait's least, low and greatest values


class Tumours(NamedTuple):
    counts: pd.DataFrame  # by Ensembl id
    angles: np.ndarray  # of the purities


def read_tumours(folder: Path) -> Tumours:
    purity = pd.read_csv(folder / "truth.csv", index_col="sample")["absolute"].dropna()
    counts = by_ensembl_id(bo.read_counts(folder / "counts.csv.gz")[purity.index])
    return Tumours(counts, to_angle(purity.to_numpy()))


def _standardised(values: np.ndarray) -> np.ndarray:
    return (values - values.mean(axis=0)) / (values.std(axis=0) + 1e-6)


def _without_weights(genes: pd.Index, logs: list[np.ndarray]) -> Signature:
    """All that needs no purities: the genes' means, and how aneuploidy is measured."""
    mean = np.mean([values.mean(axis=0) for values in logs], axis=0)
    within = np.vstack([values - values.mean(axis=0) for values in logs])
    within -= within.mean(axis=1, keepdims=True)
    sd = within.std(axis=0)
    chromosome = pd.Index(AUTOSOMES).get_indexer(io.annotate_genes(genes)["chromosome"])
    steady = np.flatnonzero((mean > mean.mean()) & (sd < np.median(sd)) & (chromosome >= 0))
    # Programmes are the principal components of what the chromosomes leave.
    scaled = within[:, steady] / sd[steady]
    dosage = np.eye(len(AUTOSOMES))[chromosome[steady]] / sd[steady, None]
    left = scaled - scaled @ dosage @ np.linalg.pinv(dosage)
    scores = np.linalg.svd(left, full_matrices=False)[0][:, :PROGRAMMES]
    return Signature(
        genes=genes.to_numpy(str),
        mean=mean,
        weights=np.zeros(len(genes)),
        importance=np.full(len(genes), 1 / len(genes)),
        steady=steady,
        steady_sd=sd[steady],
        chromosome=chromosome[steady],
        programmes=scaled.T @ scores / np.sqrt(len(scores)),
        intercept=0.0,
        aneuploidy_weight=0.0,
        ranges=np.tile([[-np.inf], [0], [np.inf]], len(TRAITS)),
        error=np.nan,
        shared_error=np.nan,
        trained_on=np.array([], str),
        credit="",
    )


def _fit(cohorts: list[Tumours], genes: pd.Index) -> Signature:
    counts = [cohort.counts.loc[genes].to_numpy(float).T for cohort in cohorts]
    blank = _without_weights(genes, [log_cpm(values) for values in counts])
    traits = pd.concat([blank.read(cohort.counts) for cohort in cohorts])[list(TRAITS)]
    ranges = traits.quantile(RANGE)
    departures = [blank.departures(values, np.ones(len(genes), bool)) for values in counts]
    within = np.vstack([values - values.mean(axis=0) for values in departures])
    correlations = [
        _standardised(cohort.angles) @ _standardised(values) / len(values)
        for cohort, values in zip(cohorts, departures, strict=True)
    ]
    relevance = np.abs(np.mean(correlations, axis=0))
    scale = relevance / np.sqrt(np.mean(relevance**2)) / (within.std(axis=0) + SD_FLOOR)

    # Ridge regression in its dual form, with generalised least squares for the free terms.
    features, angles = np.vstack(departures) * scale, np.concatenate([c.angles for c in cohorts])
    least, _, greatest = ranges["aneuploidy"]
    free = np.column_stack([np.ones(len(angles)), traits["aneuploidy"].clip(least, greatest)])
    penalty = PENALTY_PER_GENE * len(genes) * np.eye(len(angles))
    precision = np.linalg.inv(features @ features.T + penalty)
    terms = np.linalg.solve(free.T @ precision @ free, free.T @ precision @ angles)
    weights = scale * (features.T @ precision @ (angles - free @ terms))
    importance = weights * (within.T @ (within @ weights))
    return replace(
        blank,
        weights=weights,
        importance=importance / importance.sum(),
        intercept=terms[0],
        aneuploidy_weight=terms[1],
        ranges=ranges.to_numpy(),
    )


def train(cohorts: Mapping[str, Tumours]) -> Signature:
    if len(cohorts) < 2:
        raise ValueError("Give at least two cohorts, so that one can be left out.")
    genes = reduce(pd.Index.intersection, (cohort.counts.index for cohort in cohorts.values()))
    errors, resemblances = [], []
    for name, left_out in cohorts.items():
        signature = _fit([cohort for other, cohort in cohorts.items() if other != name], genes)
        readings = signature.read(left_out.counts)
        errors.append(readings["angle"].to_numpy() - left_out.angles)
        resemblances.extend(readings["resemblance"])
    signature = _fit(list(cohorts.values()), genes)
    # A new cancer type resembles the training data less than they resemble themselves.
    ranges = signature.ranges.copy()
    ranges[:, TRAITS.index("resemblance")] = np.quantile(resemblances, RANGE)
    credits = [CREDITS.get(name, name) for name in cohorts]
    if CREDITS.keys() & cohorts.keys():
        credits.append(PURITY_CREDIT)
    return replace(
        signature,
        ranges=ranges,
        error=np.sqrt(np.mean([error.var(ddof=1) for error in errors])),
        shared_error=np.sqrt(np.mean([error.mean() ** 2 for error in errors])),
        trained_on=np.array(list(cohorts)),
        credit="; ".join(credits),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--cohorts", nargs="+", default=list(CREDITS))
    parser.add_argument("-o", "--output", type=Path, default=BUILT_IN)
    arguments = parser.parse_args()
    trained = train({name: read_tumours(arguments.data / name) for name in arguments.cohorts})
    trained.save(arguments.output)
    print(
        f"Wrote {arguments.output}: {len(trained.genes):,} genes, with errors of "
        f"{trained.error:.3f} in a sample and {trained.shared_error:.3f} in a cohort."
    )

"""Train the purity signature on tumours with DNA purities, and on normal tissue.

    python -m scripts.train_purity_signature DATA [--cohorts lusc gbm read] [-o FILE]

Each cohort is one cancer type: a folder in DATA with counts.csv.gz (genes x samples) and truth.csv
(the columns `sample` and `absolute`). An optional samples.csv names normal tissue, by `normal` in
its column `source`. Without -o, the built-in signature is replaced. Another file is for
`bayesops purity --signature FILE`.

The purity is a ridge regression, and healthy against tumour a logistic one. In both, a gene is
penalised less the better it goes with the outcome within cohorts, and the less it differs between
them. The errors come from training again without each tissue in turn. The constants were chosen
with all the built-in cohorts in view, by the accuracy on those left out.
"""

import argparse
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.linalg import eigh, solve
from scipy.special import expit

import bayesops as bo
from bayesops.deconvolution import io
from bayesops.deconvolution.inputs.signature import (
    BUILT_IN,
    TRAITS,
    Signature,
    by_ensembl_id,
    enlargement,
    per_million,
    to_angle,
)

CREDITS = {
    "lusc": "TCGA-LUSC",
    "gbm": "TCGA-GBM",
    "paad": "TCGA-PAAD",
    "coad": "TCGA-COAD",
    "read": "TCGA-READ (requantified by Wang et al. 2018)",
    "kich": "TCGA-KICH (requantified by Wang et al. 2018)",
    "uvm": "TCGA-UVM (through LinkedOmics)",
    "dlbc": "TCGA-DLBC (through LinkedOmics)",
    "luad_panel": "TCGA-LUAD (through MetaGSCA)",
    "prad_panel": "TCGA-PRAD (through MetaGSCA)",
    "kirc_panel": "TCGA-KIRC (through MetaGSCA)",
    "hnsc_panel": "TCGA-HNSC (through MetaGSCA)",
    "thca_panel": "TCGA-THCA (through MetaGSCA)",
}
PURITY_CREDIT = "TCGA's ABSOLUTE purities"
SAME_TISSUE = {"coad": "read", "luad_panel": "lusc", "kirc_panel": "kich"}  # left out together
AUTOSOMES = [str(number) for number in range(1, 23)]

PSEUDOCOUNT = 0.25  # CPM: about ten reads in a usual library
BOUND = 2.0  # of a departure, in the gene's sds within a cohort
SD_FLOOR = 0.1  # so that a gene that hardly varies gets no large weight
PROGRAMMES = 5
HEALTH_TERM_SDS = np.array([10.0, 3.0, 1.0])  # of the intercept, the angle and log aneuploidy
# A mean halfway between zero and a tumour's purity would suit neither, so the odds are sharpened.
SHARPNESS = 3.0
NEWTON_STEPS = 10
RANGE = (0.01, 0.15, 0.99)  # the quantiles that count as a trait's least, low and greatest values


class Ridge(NamedTuple):
    penalty: float  # beside features whose variances sum to one
    features: int  # the most that get a weight
    power: float  # of a feature's correlation with the outcome, in its weight's prior sd


OF_PURITY = Ridge(penalty=3.0, features=8000, power=1.0)
OF_HEALTH = Ridge(penalty=0.01, features=1200, power=1.5)


class Cohort(NamedTuple):
    counts: pd.DataFrame  # by Ensembl id: the tumours, and then any normals
    angles: np.ndarray  # of the tumours' purities

    @property
    def tumours(self) -> pd.DataFrame:
        return self.counts.iloc[:, : len(self.angles)]

    @property
    def is_normal(self) -> np.ndarray:
        return np.arange(self.counts.shape[1]) >= len(self.angles)


def read_cohort(folder: Path) -> Cohort:
    purity = pd.read_csv(folder / "truth.csv", index_col="sample")["absolute"].dropna()
    samples = list(purity.index)
    if (folder / "samples.csv").exists():
        source = io.read_samples(folder / "samples.csv").source
        samples += list(source.index[source == "normal"].difference(samples))
    counts = by_ensembl_id(bo.read_counts(folder / "counts.csv.gz")[samples])
    return Cohort(counts, to_angle(purity.to_numpy()))


def tissues(names: Mapping[str, object]) -> list[list[str]]:
    """The cohorts' names, in the groups that are left out together."""
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(SAME_TISSUE.get(name, name), []).append(name)
    return list(groups.values())


def _without_weights(cohorts: list[Cohort]) -> Signature:
    """All that needs no purities: the genes, their levels, and how aneuploidy is measured.

    These come from the whole transcriptomes, and a gene must be in three quarters of them.
    """
    most = max(len(cohort.counts) for cohort in cohorts)
    tables = [cohort.tumours for cohort in cohorts if len(cohort.counts) > most / 2]
    share = pd.concat([table.iloc[:, 0] for table in tables], axis=1).notna().mean(axis=1)
    known = io.annotate_genes(share.index[share >= 0.75].sort_values()).dropna(subset="length")
    genes, in_all = known.index, (share[known.index] == 1).to_numpy()

    means, within = [], []
    for table in tables:
        cpm = per_million(table.reindex(genes, fill_value=0).to_numpy(float).T)
        logs = np.where(genes.isin(table.index), np.log2(cpm + PSEUDOCOUNT), np.nan)
        means.append(logs.mean(axis=0))
        logs -= means[-1]
        within.append(logs - logs[:, in_all].mean(axis=1, keepdims=True))
    mean = np.nanmean(means, axis=0)
    sd = np.sqrt(np.nanmean([values.var(axis=0) for values in within], axis=0))

    chromosome = pd.Index(AUTOSOMES).get_indexer(known["chromosome"])
    is_steady = in_all & (mean > mean.mean()) & (sd < np.median(sd)) & (chromosome >= 0)
    steady = np.flatnonzero(is_steady)
    # Programmes are the principal components of what the chromosomes leave.
    scaled = np.vstack([values[:, steady] for values in within]) / sd[steady]
    dosage = np.eye(len(AUTOSOMES))[chromosome[steady]] / sd[steady, None]
    left = scaled - scaled @ dosage @ np.linalg.pinv(dosage)
    _, scores = eigh(left @ left.T, subset_by_index=[len(left) - PROGRAMMES, len(left) - 1])
    zeros = np.zeros(len(genes))
    return Signature(
        genes=genes.to_numpy(str),
        pseudocount=PSEUDOCOUNT,
        mean=mean,
        bound=BOUND * (sd + SD_FLOOR),
        typical_size=zeros,
        steady=steady,
        steady_sd=sd[steady],
        chromosome=chromosome[steady],
        programmes=scaled.T @ scores / np.sqrt(len(scores)),
        weights=zeros,
        size_weights=zeros,
        importance=zeros,
        intercept=0.0,
        aneuploidy_weight=0.0,
        health_genes=zeros > 0,
        health_weights=zeros,
        health_importance=zeros,
        health_terms=np.zeros(3),
        ranges=np.zeros((len(RANGE), len(TRAITS))),
        error=np.nan,
        shared_error=np.nan,
        trained_on=np.array([], str),
        credit="",
    )


def _departures(signature: Signature, counts: pd.DataFrame, present: np.ndarray) -> np.ndarray:
    values = counts.reindex(signature.genes, fill_value=0).to_numpy(float).T
    return signature.departures(signature.as_reads(values, present)[0], present)


def _mean_where(rows: list[np.ndarray], present: list[np.ndarray]) -> np.ndarray:
    """Over the cohorts that have each gene."""
    return np.sum(rows, axis=0, where=np.array(present)) / np.maximum(np.sum(present, axis=0), 1)


def _scales(
    features: list[np.ndarray], outcomes: list[np.ndarray], present: list[np.ndarray], ridge: Ridge
) -> tuple[np.ndarray, np.ndarray]:
    """Each feature's prior sd of its weight, and its expected part in the prediction."""
    means, variances = [x.mean(axis=0) for x in features], [x.var(axis=0) for x in features]
    within, centre = _mean_where(variances, present), _mean_where(means, present)
    between = _mean_where([(mean - centre) ** 2 for mean in means], present)
    correlations, informed = [], []
    for x, y, variance, there in zip(features, outcomes, variances, present, strict=True):
        if np.ptp(y) > 0:
            correlations.append((y - y.mean()) @ x / (len(y) * y.std() * np.sqrt(variance) + 1e-9))
            informed.append(there)
    relevance = np.abs(_mean_where(correlations, informed))
    scale = relevance**ridge.power / (np.sqrt(within + between) + SD_FLOOR)
    scale[np.argsort(-(scale**2) * within)[ridge.features :]] = 0
    scale /= np.sqrt(scale**2 @ within)
    importance = scale**2 * within * relevance**2
    return scale, importance / importance.sum()


def fit_purity(cohorts: Mapping[str, Cohort]) -> Signature:
    """Enough of a signature to read the angles of tumours."""
    signature = _without_weights(list(cohorts.values()))
    angles = [cohort.angles for cohort in cohorts.values()]
    present, departures, aneuploidies = [], [], []
    for cohort in cohorts.values():
        present.append(pd.Index(signature.genes).isin(cohort.counts.index))
        found = _departures(signature, cohort.tumours, present[-1])
        aneuploidies.append(signature.aneuploidy(found, present[-1]))
        departures.append(signature.bounded(found))
    typical_size = _mean_where([np.abs(x).mean(axis=0) for x in departures], present)
    features = [
        np.hstack([x, np.abs(x) - typical_size * there])
        for x, there in zip(departures, present, strict=True)
    ]
    scale, importance = _scales(
        features, angles, [np.tile(there, 2) for there in present], OF_PURITY
    )
    importance, used = importance.reshape(2, -1).sum(axis=0), scale > 0
    factors = [enlargement(importance, there) for there in present]
    design = np.vstack([x[:, used] * f for x, f in zip(features, factors, strict=True)])
    design *= scale[used]

    aneuploidy, ranges = np.concatenate(aneuploidies), signature.ranges.copy()
    ranges[:, TRAITS.index("aneuploidy")] = np.quantile(aneuploidy, RANGE)
    signature = replace(signature, ranges=ranges)
    free = np.column_stack([np.ones(len(design)), signature.within_training(aneuploidy)])

    # Ridge regression in its dual form, with generalised least squares for the free terms. The
    # tumours of a cohort with few genes are noisier, and count for less.
    noise = OF_PURITY.penalty * np.repeat(np.sqrt(factors), list(map(len, angles)))
    covariance = design @ design.T + np.diag(noise)
    solved = solve(covariance, np.column_stack([np.concatenate(angles), free]), assume_a="pos")
    terms = np.linalg.solve(free.T @ solved[:, 1:], free.T @ solved[:, 0])
    weights = np.zeros(len(scale))
    weights[used] = scale[used] * (design.T @ (solved[:, 0] - solved[:, 1:] @ terms))
    of_departures, of_sizes = weights.reshape(2, -1)
    return replace(
        signature,
        typical_size=typical_size,
        weights=of_departures,
        size_weights=of_sizes,
        importance=importance,
        intercept=terms[0],
        aneuploidy_weight=terms[1],
    )


def _logistic(design: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The weights of a ridge logistic regression, by Newton's method in the dual form."""
    kernel, log_odds = design @ design.T, np.zeros(len(labels))
    for _ in range(NEWTON_STEPS):
        chance = expit(log_odds)
        curvature = chance * (1 - chance) + 1e-6
        working = log_odds + (labels - chance) / curvature
        dual = solve(kernel + np.diag(OF_HEALTH.penalty / curvature), working, assume_a="pos")
        log_odds = kernel @ dual
    return design.T @ dual


def _with_health(
    signature: Signature, cohorts: Mapping[str, Cohort], readings: pd.DataFrame
) -> Signature:
    """From the genes that all cohorts have, so that each gene is judged in every tissue.

    The `readings` were made without each sample's tissue, as those of a new tissue will be.
    """
    labels = [cohort.is_normal.astype(float) for cohort in cohorts.values()]
    if not any(map(np.any, labels)):
        return signature
    tables = [cohort.counts for cohort in cohorts.values()]
    genes = np.all([pd.Index(signature.genes).isin(table.index) for table in tables], axis=0)
    features = [signature.bounded(_departures(signature, table, genes)) for table in tables]
    scale, importance = _scales(features, labels, [genes] * len(tables), OF_HEALTH)
    used = scale > 0
    others = signature.health_covariates(readings["angle"], readings["aneuploidy"])
    of_genes = np.vstack([x[:, used] for x in features]) * scale[used]
    found = _logistic(np.hstack([others * HEALTH_TERM_SDS, of_genes]), np.concatenate(labels))
    terms, weights = np.split(SHARPNESS * found, [others.shape[1]])
    all_weights = np.zeros(len(genes))
    all_weights[used] = scale[used] * weights
    return replace(
        signature,
        health_genes=genes,
        health_weights=all_weights,
        health_importance=importance,
        health_terms=terms * HEALTH_TERM_SDS,
    )


def train(
    cohorts: Mapping[str, Cohort], fit: Callable[[Mapping[str, Cohort]], Signature] = fit_purity
) -> Signature:
    """`fit` lets a caller that trains on many subsets keep the fits that they share."""
    if len(groups := tissues(cohorts)) < 2:
        raise ValueError("Give cohorts of at least two tissues, so that one can be left out.")
    readings, errors, resemblances = {}, [], []
    for left_out in groups:
        signature = fit({name: cohort for name, cohort in cohorts.items() if name not in left_out})
        for name in left_out:
            readings[name] = signature.read(cohorts[name].counts)
            of_tumours = readings[name][~cohorts[name].is_normal]
            errors.append(of_tumours["angle"].to_numpy() - cohorts[name].angles)
            resemblances.extend(of_tumours["resemblance"])

    signature = _with_health(fit(cohorts), cohorts, pd.concat([readings[n] for n in cohorts]))
    traits = pd.concat([signature.read(cohort.tumours) for cohort in cohorts.values()])
    ranges = traits[list(TRAITS)].quantile(RANGE)
    # A new cancer type resembles the training data less than they resemble themselves.
    ranges["resemblance"] = np.quantile(resemblances, RANGE)
    credits = [CREDITS.get(name, name) for name in cohorts]
    if CREDITS.keys() & cohorts.keys():
        credits.append(PURITY_CREDIT)
    return replace(
        signature,
        ranges=ranges.to_numpy(),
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
    trained = train({name: read_cohort(arguments.data / name) for name in arguments.cohorts})
    trained.save(arguments.output)
    print(
        f"Wrote {arguments.output}: {len(trained.genes):,} genes, with errors of "
        f"{trained.error:.3f} in a sample and {trained.shared_error:.3f} in a cohort."
    )

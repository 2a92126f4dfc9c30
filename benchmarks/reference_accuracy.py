"""Accuracy against references from other protocols, beside EM and DWLS.

Name checks to run only those. Add `laplace` to use that method in place of NUTS.
"""

import logging
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from benchmarks.harness import print_table  # isort: skip

import numpy as np
import pandas as pd

import bayesops as bo
from bayesops.deconvolution.inputs.atlas import match_reference
from bayesops.deconvolution.simulate import simulate_cohort, simulate_tissue
from benchmarks.cohorts import data_folder, real_cohort
from benchmarks.reference_peers import PEERS

METHOD = "laplace" if "laplace" in sys.argv[1:] else "nuts"
MISLABELLED = "L19"
# The bulk, the reference and the truth's unit.
REAL = {
    "pancreas": ("counts.csv.gz", "signature.csv.gz", "cells"),
    "hadaca": ("counts.csv.gz", "signature.csv.gz", "cells"),
    "linsley": ("tpm.csv.gz", "signature.csv.gz", "cells"),
    "seqfish": ("counts.csv.gz", "signature.csv.gz", "cells"),
    "spotless_cortex": ("counts.csv.gz", "reference.h5ad", "cells"),
    "newman": ("tpm.csv.gz", "reference.h5ad", "cells"),
    "finotello": ("counts.csv.gz", "reference.h5ad", "cells"),
    "retina": ("counts.csv.gz", "signature.csv.gz", "cells"),
    "rnamix_dropseq": ("../rnamix/counts.csv.gz", "reference.h5ad", "reads"),
}
PSEUDOBULK = ("pseudobulk.csv.gz", "signature.csv.gz", "cells")  # of the retina
# No interval starts at exactly zero, so coverage is also given for truths this near to one.
ROUNDING = 0.005
COVERAGES = ["Coverage", f"To {ROUNDING}"]
PEER_COLUMNS = ["EM", "DWLS", *(f"Best {name}" for name in PEERS)]
HEADER = ["Data", *PEER_COLUMNS, "bayesops", *COVERAGES, "Width / RMSE", "R-hat", "Warnings"]


class Score(NamedTuple):
    r: float  # across samples, averaged over the types
    rmse: float
    coverage: float = np.nan
    rounded_coverage: float = np.nan
    width: float = np.nan

    def __str__(self) -> str:
        return f"{self.r:.2f} / {self.rmse:.3f}"


def fit(counts: Any, samples: Any = None, **options: Any) -> Any:
    options = {"method": METHOD, "random_seed": 1, "progressbar": False} | options
    return bo.deconvolve(counts, samples, **options)


def rescaled(fractions: Any) -> np.ndarray:
    fractions = np.asarray(fractions) + 1e-12
    return fractions / fractions.sum(axis=-1, keepdims=True)


def score_estimate(estimate: np.ndarray, truth: np.ndarray) -> Score:
    """A type whose estimate never varies has an r of zero."""
    x, y = estimate - estimate.mean(axis=0), truth - truth.mean(axis=0)
    norms = np.maximum(np.linalg.norm(x, axis=0) * np.linalg.norm(y, axis=0), 1e-9)
    return Score(np.mean((x * y).sum(axis=0) / norms), np.sqrt(np.mean((estimate - truth) ** 2)))


def score(result: Any, truth: pd.DataFrame) -> Score:
    """On the types that were measured, with each draw rescaled to add up to one."""
    draws = result.idata["posterior"]["proportion"]
    draws = rescaled(draws.sel(mixture=list(truth.index), source=list(truth.columns)))
    true, (lower, upper) = rescaled(truth), np.quantile(draws, [0.05, 0.95], axis=(0, 1))
    return score_estimate(draws.mean(axis=(0, 1)), true)._replace(
        coverage=np.mean((lower <= true) & (true <= upper)),
        rounded_coverage=np.mean((lower - ROUNDING <= true) & (true <= upper + ROUNDING)),
        width=np.mean(upper - lower),
    )


def score_peers(
    counts: pd.DataFrame, reference: bo.Reference, unit: str, truth: pd.DataFrame
) -> list[Score]:
    """EM and DWLS on all common genes, and then each peer's lowest RMSE among its variants.

    Each variant runs on all common genes, on those that bayesops may use, and on those less the
    outliers that BayesPrism drops. Peers get the same conversion from reads to cells as bayesops.
    """
    unit = unit if reference._content_from else "reads"
    atlas = match_reference(reference, counts, unit, [])
    bulk = counts[truth.index].to_numpy()[atlas.rows].T
    columns = reference.types.index.get_indexer(truth.columns)
    is_outlier = (rescaled(bulk) > 0.01).mean(axis=0) > 0.1

    def scored(peer: Callable[..., np.ndarray], genes: Any) -> Score:
        profiles = atlas.profile[:, genes]
        shares = peer(rescaled(profiles), rescaled(bulk[:, genes])) / profiles.sum(axis=1)
        shares /= atlas.content if unit == "cells" else 1
        return score_estimate(rescaled(rescaled(shares)[:, columns]), rescaled(truth))

    sets = slice(None), atlas.is_usable, atlas.is_usable & ~is_outlier
    scores = {
        name: [scored(peer, genes) for peer in variants for genes in sets]
        for name, variants in PEERS.items()
    }
    best = [min(variants, key=lambda score: score.rmse) for variants in scores.values()]
    return [scores["EM"][0], scores["DWLS"][0], *best]


def ours(result: Any, truth: pd.DataFrame) -> list[str]:
    found = score(result, truth)
    return [
        str(found),
        f"{found.coverage:.2f}",
        f"{found.rounded_coverage:.2f}",
        f"{found.width / found.rmse:.1f}",
        f"{result.proportions['r_hat'].max():.3f}",
        ", ".join(result.warning_codes) or "none",
    ]


def read_real(name: str, bulk: str, cells: str) -> tuple[pd.DataFrame, bo.Reference, pd.DataFrame]:
    folder = data_folder(name)
    truth = pd.read_csv(folder / "truth.csv", index_col=0).rename(index=str)
    counts = bo.read_counts(folder / bulk, allow_normalized=True)[truth.index]
    reference = bo.read_reference(folder / cells, "cell_type" if cells.endswith("h5ad") else None)
    return counts, reference, truth


def real_row(name: str, bulk: str, cells: str, unit: str) -> list[str]:
    counts, reference, truth = read_real(name, bulk, cells)
    peers = map(str, score_peers(counts, reference, unit, truth))
    result = fit(counts, reference=reference, unit=unit)
    return [name, *peers, *ours(result, truth)]


def real() -> None:
    rows = [real_row(name, *files) for name, files in REAL.items()]
    print_table("Real data: mean r of a type / RMSE", HEADER, rows)


def with_content() -> None:
    """linsley's signature is in TPM, and its truth in cells. newman's cells give the content."""
    counts, reference, truth = read_real("linsley", *REAL["linsley"][:2])
    of_cells = read_real("newman", *REAL["newman"][:2])[1].types["content"]
    content = {"Monocytes": of_cells["Monocyte"], "Neutrophils": of_cells["Neutrophil"]}
    content["Lymphocytes"] = of_cells.drop(["Monocyte", "Neutrophil"]).mean()
    row = ["linsley", *ours(fit(counts, reference=reference, content=content), truth)]
    print_table("With --content", [HEADER[0], *HEADER[-6:]], [row])


def crossed() -> None:
    """Each blood cohort with the other's cells, on the five types that both have."""
    names = {"NK cells": "NK", "B cells": "B", "Monocytes": "Monocyte"}
    names |= {"T cells CD8": "CD8T", "T cells CD4 conv": "CD4T"}
    blood = {name: read_real(name, *REAL[name][:2]) for name in ("newman", "finotello")}
    rows = []
    for bulk, cells in [("finotello", "newman"), ("newman", "finotello")]:
        (counts, _, truth), reference = blood[bulk], blood[cells][1]
        renamed = names if bulk == "finotello" else {new: old for old, new in names.items()}
        truth = truth[list(renamed)].rename(columns=renamed)
        peers = map(str, score_peers(counts, reference, "cells", truth))
        rows.append(
            [f"{bulk}, {cells}'s cells", *peers, *ours(fit(counts, reference=reference), truth)]
        )
    print_table("References exchanged", HEADER, rows)


def left_out() -> None:
    """The most abundant type is taken out of a reference. This check always uses laplace."""
    rows = []
    names = ("pancreas", "newman", "finotello", "retina", "rnamix_dropseq")
    for name, (bulk, cells, _) in [*((n, REAL[n]) for n in names), ("retina", PSEUDOBULK)]:
        counts, reference, truth = read_real(name, bulk, cells)
        gone, content = truth.mean().idxmax(), reference.types["content"]
        options = {"unit": "reads", "method": "laplace"}
        options["reference"] = reference.expression.drop(columns=gone)
        is_added = "missing_source" in fit(counts, **options).warning_codes
        table = fit(counts, unknown=gone, **options).proportions
        table, reads = table[table["source"] == gone].set_index("sample"), truth * content
        true = reads[gone] / reads.sum(axis=1)
        covered = true.between(table["lower"], table["upper"]).mean()
        figures = true.mean(), table["mean"].mean(), table["mean"].corr(true), covered
        rows.append([f"{name}, {bulk}", gone, is_added, *(f"{x:.2f}" for x in figures)])
    header = ["Data", "Left out", "Adds other", "True mean", "With --unknown", "r", "Coverage"]
    print_table("A type left out of the reference: shares of the reads", header, rows)


def simulated() -> None:
    rows = []
    for types, mixtures, platform in [(4, 12, 0.0), (4, 12, 0.5), (10, 12, 1.0), (10, 1, 0.5)]:
        scores = []
        for seed in range(4):
            counts, cells, truth, _ = simulate_tissue(
                types=types, mixtures=mixtures, genes=5000, platform=platform, seed=seed
            )
            reference = bo.read_reference(cells, "cell_type", "donor")
            peers = score_peers(counts, reference, "cells", truth)
            result = fit(counts, reference=reference, method="laplace")
            scores.append([*peers, score(result, truth)])
        means = [Score(*mean) for mean in np.mean(scores, axis=0)]
        last = means[-1]
        errors = [f"{mean.rmse:.3f}" for mean in means]
        rows.append([types, mixtures, platform, *errors, last.coverage, last.width / last.rmse])
    header = ["Types", "Mixtures", "Platform's sd", *PEER_COLUMNS, "bayesops", "Coverage"]
    header.append("Width / RMSE")
    print_table("Simulated tissues, four of each kind, by laplace: RMSE", header, rows)


def hard_references() -> None:
    cases, rows = data_folder("../cases/cohorts"), []

    def add(name: str, case: str, signature: str = "signature.csv.gz", **options: Any) -> None:
        truth = pd.read_csv(cases / case / "truth.csv", index_col=0)
        try:
            result = fit(
                cases / case / "bulk.csv.gz", reference=cases / case / signature, **options
            )
        except bo.InputError:
            rows.append([name, "refused", "", "", ""])
            return
        if "unknown_content" in result.warning_codes:  # the fractions are shares of the RNA
            truth = (truth * content).div((truth * content).sum(axis=1), axis=0)
        table = pd.concat([result.proportions, result.sums])
        table["source"] = table["source"].replace(r"^CD8T_0 \+.*", "CD8T", regex=True)
        rows.append([name, *error_and_coverage(table, truth), ", ".join(result.warning_codes)])

    content = pd.read_csv(cases / "unknown_tumour/control.csv.gz", index_col=0).sum()
    add("A retina, on blood cells", "wrong_tissue")
    add("Blood, on 5,000 genes", "log_mean_signature", "control.csv.gz")
    add("The same, with CD8 cells split into ten; their sum", "subclusters")
    add("Spots of eight cells", "spots")
    add("Pure samples", "sorted_pure", unit="reads")
    add("A tumour, by --unknown, in shares of the RNA", "unknown_tumour", unknown="tumor")
    add("The same, with its --content", "unknown_tumour", unknown="tumor", content=content)
    print_table("Hard references", ["Case", "RMSE", *COVERAGES, "Warnings"], rows)


def error_and_coverage(table: pd.DataFrame, truth: pd.DataFrame) -> list[float]:
    table = table.join(truth.stack().rename("true"), on=["sample", "source"], how="inner")
    coverages = [
        table["true"].between(table["lower"] - margin, table["upper"] + margin).mean()
        for margin in (0, ROUNDING)
    ]
    return [np.sqrt(np.mean((table["mean"] - table["true"]) ** 2)), *coverages]


def faults() -> None:
    cases, rows = data_folder("../cases/cohorts"), []

    def add(name: str, case: str, files: list[str], **options: Any) -> None:
        truth = pd.read_csv(cases / case / "truth.csv", index_col=0)
        counts = [cases / case / file for file in files]
        result = fit(counts, cases / case / "samples.csv", **options)
        truth = truth.drop(MISLABELLED, errors="ignore")
        table = pd.concat([result.proportions, result.sums]).replace("H1975a + H1975b", "H1975")
        truth = truth.rename(columns=lambda line: line if line in {*table["source"]} else "other")
        codes = ", ".join(result.warning_codes) or "none"
        rows.append([name, *error_and_coverage(table, truth), codes])

    add("Pure samples of the same batch", "other_batch", ["bulk.csv.gz", "reference_clean.csv.gz"])
    add("Pure samples of another batch", "other_batch", ["bulk.csv.gz", "reference.csv.gz"])
    add("The same, and one line has four shallow wells", "shallow_reference", ["counts.csv.gz"])
    add("A line has no pure samples, in shallow wells", "missing_quietly", ["counts.csv.gz"])
    add("A line has no pure samples", "missing_source", ["counts.csv.gz"])
    add("The same, with --unknown", "missing_source", ["counts.csv.gz"], unknown="HCC827")
    add("A line has two names; their sum", "twins", ["counts.csv.gz"])
    print_table("Faults put into rnamix", ["Case", "RMSE", *COVERAGES, "Warnings"], rows)


def false_alarms() -> None:
    cohorts = {name: real_cohort(name)[:2] for name in ("seqc", "rnamix")}
    for seed in range(12):
        cohorts[f"simulated {seed}"] = simulate_cohort(
            mixtures=(1, 6, 24)[seed % 3],
            references=1 + seed % 4,
            depth=10.0 ** (5 + seed // 4),
            own_noise=seed % 2 == 1,
            seed=seed,
        )[:2]
    rows = [
        [name, ", ".join(fit(*cohort, method="laplace").warning_codes) or "none"]
        for name, cohort in cohorts.items()
    ]
    print_table("Sound cohorts", ["Cohort", "Warnings"], rows)


CHECKS = (real, with_content, crossed, left_out, simulated, hard_references, faults, false_alarms)

if __name__ == "__main__":
    logging.getLogger("bayesops").setLevel(logging.ERROR)
    for check in [check for check in CHECKS if check.__name__ in sys.argv[1:]] or CHECKS:
        check()

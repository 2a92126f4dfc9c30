"""Tumour purity and the marker model, on real cohorts. Name checks to run only those."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

from benchmarks.harness import print_table, run_checks  # isort: skip

import numpy as np
import pandas as pd

import bayesops as bo
from bayesops.deconvolution import io
from bayesops.deconvolution.inputs.markers import MARKER_SETS
from benchmarks.cohorts import data_folder, real_cohort
from benchmarks.deconvolution_accuracy import convergence, fit, rmse
from scripts.train_purity_signature import read_tumours, train

COHORTS = ("lusc", "gbm", "read")
PEERS = {"estimate": "ESTIMATE", "demixt": "DeMixT", "puree": "PUREE"}
ANCHORS, ANCHOR_DRAWS = 10, 3
_scratch = tempfile.TemporaryDirectory()


def tumour(result: bo.Deconvolution) -> pd.DataFrame:
    return result.proportions.query("source == 'tumor'").set_index("sample")


def log_cpm(counts: pd.DataFrame) -> pd.DataFrame:
    return np.log2(1e6 * counts / counts.sum() + 1)


def marker_score(counts: pd.DataFrame) -> pd.Series:
    """Minus the mean z-score of the genes of `--markers human`."""
    rows, _ = io.match_genes(list(chain(*MARKER_SETS["human"].values())), counts.index)
    levels = log_cpm(counts).iloc[rows[rows >= 0]].T
    return -((levels - levels.mean()) / levels.std()).mean(axis=1)


def versus(estimate: pd.Series, truth: pd.Series) -> str:
    pairs = pd.concat([estimate, truth], axis=1).dropna().to_numpy().T
    return f"{np.corrcoef(pairs)[0, 1]:.3f} / {rmse(*pairs):.3f}"


def coverage(table: pd.DataFrame, truth: pd.Series) -> float:
    table = table.loc[truth.index]
    return float(truth.between(table["lower"], table["upper"]).mean())


@cache
def signature_without(name: str) -> Path:
    """Its errors too come from the other two cohorts alone."""
    path = Path(_scratch.name, f"{name}.npz")
    train({other: read_tumours(data_folder(other)) for other in COHORTS if other != name}).save(
        path
    )
    return path


def purity(
    counts: pd.DataFrame, sheet: pd.DataFrame | None = None, **options: Any
) -> bo.Deconvolution:
    return bo.estimate_purity(counts, sheet, random_seed=1, progressbar=False, **options)


def held_out() -> None:
    rows = []
    for name in COHORTS:
        counts, _, truth = real_cohort(name)
        counts, absolute = counts[truth.index], truth["absolute"]
        result = purity(counts, signature=signature_without(name))
        table = tumour(result)
        remarks = (
            f"coverage {coverage(table, absolute):.2f}, width "
            f"{(table['upper'] - table['lower']).mean():.2f}, bias "
            f"{(table['mean'] - absolute).mean():+.3f}, warnings {result.warning_codes}"
        )
        rows.append([name, "bayesops purity", len(table), versus(table["mean"], absolute), remarks])
        for column in truth.columns.intersection(list(PEERS)):
            peer = truth[column].dropna()
            ours = f"bayesops on the same: {versus(table['mean'][peer.index], absolute)}"
            rows.append([name, PEERS[column], len(peer), versus(peer, absolute), ours])
        score = marker_score(counts).corr(absolute)
        rows.append([name, "marker z-score", len(table), score, ""])
    header = ["Cohort", "Method", "Tumours", "r / RMSE", ""]
    print_table("Purity against ABSOLUTE, trained on the other two cohorts", header, rows)


def _sheets(name: str) -> Iterator[tuple[str, pd.DataFrame]]:
    given = pd.read_csv(data_folder(name) / "samples.csv")
    tumours, absolute = given[given["source"].isna()], real_cohort(name)[2]["absolute"]
    if len(tumours) < len(given):
        yield "normals", given[["sample", "source"]]
    if "estimate_tumor" in given:
        yield "the pathologists' estimates", tumours
    for seed in range(ANCHOR_DRAWS):
        known = absolute.sample(ANCHORS, random_state=seed).rename("known_tumor")
        yield (
            f"{ANCHORS} known, draw {seed}",
            tumours[["sample", "source"]].join(known, on="sample"),
        )


def with_a_sheet() -> None:
    rows = []
    for name in COHORTS:
        counts, _, truth = real_cohort(name)
        for label, sheet in _sheets(name):
            result = purity(counts[sheet["sample"]], sheet, signature=signature_without(name))
            known = sheet["sample"][sheet["known_tumor"].notna()] if "known_tumor" in sheet else []
            table, absolute = tumour(result).drop(known), truth["absolute"].drop(known)
            figures = versus(table["mean"], absolute), coverage(table, absolute)
            width = (table["upper"] - table["lower"]).mean()
            rows.append([name, label, *figures, width, result.warning_codes])
    header = ["Cohort", "Sheet", "r / RMSE", "Coverage", "Width", "Warnings"]
    print_table("The same, with a sheet", header, rows)


def unlike_training() -> None:
    cases = {name: (data_folder(name) / "counts.csv.gz") for name in ("seqc", "finotello", "pdx")}
    cases["pdx, human reads"] = data_folder("pdx") / "tumor_counts.csv.gz"
    tables = {name: bo.read_counts(path) for name, path in cases.items()}
    tables["pdx"] = tables["pdx"][real_cohort("pdx")[2].index]
    counts, sheet, _ = real_cohort("rnamix")
    tables["rnamix, pure"] = counts[sheet.dropna()["sample"][:30]]
    rows = []
    for name, table in tables.items():
        result = purity(table)
        rows.append([name, tumour(result)["mean"].mean(), result.warnings])
    for name in ("lusc", "read"):
        counts, sheet, _ = real_cohort(name)
        result = purity(counts[sheet.dropna()["sample"]], signature=signature_without(name))
        rows.append([f"{name}, normals", tumour(result)["mean"].mean(), result.warnings])
    print_table("Samples unlike the training data", ["Samples", "Mean purity", "Warnings"], rows)


def wait() -> None:
    counts, _, truth = real_cohort("lusc")
    path, output = Path(_scratch.name, "counts.csv.gz"), Path(_scratch.name, "result")
    counts[truth.index].to_csv(path)
    start = time.perf_counter()
    command = [sys.executable, "-m", "bayesops", "purity", str(path), "-o", str(output), "--quiet"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    print_table("bayesops purity on lusc", ["Seconds"], [[time.perf_counter() - start]])


def xenografts() -> None:
    counts, sheet, truth = real_cohort("pdx")
    truth, rows = truth["tumor"], []
    true = log_cpm(bo.read_counts(data_folder("pdx") / "tumor_counts.csv.gz")[truth.index])
    rates = counts / counts.sum()
    stroma = rates[sheet.dropna()["sample"]].mean(axis=1)
    left = (rates[truth.index] - np.outer(stroma, 1 - truth)).clip(lower=0)
    rows.append(["the bulk", "", "", rmse(log_cpm(counts[truth.index]), true), ""])
    rows.append(
        ["less the mean stroma, by the true fractions", "", "", rmse(log_cpm(left), true), ""]
    )
    rows.append(["marker z-score", marker_score(counts[truth.index]).corr(truth), "", "", ""])
    means = tumour(purity(counts[truth.index]))["mean"]
    rows.append(["bayesops purity", means.corr(truth), means.mean(), "", ""])
    for label, given, markers in (
        ("--markers human", sheet, "human"),
        ("--markers human, no pure stroma", sheet[sheet["source"].isna()], "human"),
    ):
        result = fit(counts[given["sample"]], given, unknown="tumor", markers=markers)
        means = tumour(result)["mean"]
        error = rmse(log_cpm(result.expression.sel(source="tumor").to_pandas())[truth.index], true)
        rows.append([label, means.corr(truth), means.mean(), error, convergence("", result)[1]])
    header = ["Method", "r", f"Mean (truth {truth.mean():.3f})", "RMSE of log2 CPM", "Chains"]
    print_table("pdx", header, rows)


def _share_of_reads(result: bo.Deconvolution, gene: str, sources: list[str]) -> float:
    (row,), _ = io.match_genes([gene], result.expression.indexes["gene"])
    reads = result.expression.isel(gene=row).sum("sample").to_pandas()
    return float(reads[reads.index.isin(sources)].sum() / reads.sum())


def _marker_row(name: str, markers: str | Path, normals: bool, **options: Any) -> list[object]:
    counts, _, truth = real_cohort(name)
    sheet = pd.read_csv(data_folder(name) / "samples.csv")
    sheet = sheet if normals else sheet[sheet["source"].isna()]
    sheet = sheet if options.pop("estimates", False) else sheet[["sample", "source"]]
    result = fit(counts[sheet["sample"]], sheet, unknown="tumor", markers=markers, **options)
    means, stroma = tumour(result)["mean"], ["stromal", "fibroblast"]
    return [
        f"{name}, {getattr(markers, 'name', markers)}, {'with' if normals else 'no'} normals"
        + ", estimates" * ("estimate_tumor" in sheet),
        versus(means, truth["absolute"]),
        f"{means.mean():.3f} ({means.min():.2f} to {means.max():.2f})",
        _share_of_reads(result, "COL1A1", stroma),
        _share_of_reads(result, "KRT6A", ["tumor"]) if name == "lusc" else "",
        options.get("method") or convergence("", result)[1],
        result.warning_codes,
    ]


_MARKER_HEADER = [
    "Run",
    "r / RMSE with ABSOLUTE",
    "Mean (range)",
    "COL1A1 in stroma",
    "KRT6A in tumour",
    "Chains",
    "Warnings",
]


def marker_sets() -> None:
    fine = data_folder("lusc").parents[1] / "cases" / "cohorts" / "fine_markers.csv"
    rows = [_marker_row("lusc", markers, True, method="laplace") for markers in ("human", fine)]
    rows.append(_marker_row("lusc", "human", True))
    print_table("Marker sets", _MARKER_HEADER, rows)


def markers_by_laplace() -> None:
    rows = [_marker_row(name, "human", False, method="laplace") for name in COHORTS]
    rows.append(_marker_row("lusc", "human-immune", True, method="laplace"))
    rows.append(_marker_row("lusc", "human", True, estimates=True, method="laplace"))
    print_table("Markers, with --method laplace", _MARKER_HEADER, rows)


if __name__ == "__main__":
    run_checks(
        held_out,
        with_a_sheet,
        unlike_training,
        wait,
        xenografts,
        marker_sets,
        markers_by_laplace,
    )

"""Tumour purity and the marker model, on real cohorts. Name checks to run only those."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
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
from bayesops.deconvolution.inputs.signature import Signature, by_ensembl_id, to_fraction
from benchmarks.cohorts import data_folder, real_cohort
from benchmarks.deconvolution_accuracy import convergence, fit, rmse
from scripts import train_purity_signature as training

COHORTS = tuple(training.CREDITS)
WITH_SHEETS = ("lusc", "gbm", "read")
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
def cohort(name: str) -> training.Cohort:
    return training.read_cohort(data_folder(name))


def truth_of(name: str) -> pd.DataFrame:
    """ABSOLUTE's purities, beside any that other tools published."""
    paths = [data_folder(name) / file for file in ("truth.csv", "published.csv")]
    tables = [pd.read_csv(path, index_col=0) for path in paths if path.exists()]
    return pd.concat(tables, axis=1).dropna(subset="absolute")


@cache
def _fit_on(names: tuple[str, ...]) -> Signature:
    return training.fit_purity({name: cohort(name) for name in names})


def _fit_once(cohorts: Mapping[str, training.Cohort]) -> Signature:
    return _fit_on(tuple(cohorts))


def signature_without(name: str) -> Path:
    """Its weights and its errors come from the other tissues alone."""
    (tissue,) = (group for group in training.tissues(training.CREDITS) if name in group)
    path = Path(_scratch.name, f"{tissue[0]}.npz")
    if not path.exists():
        others = {other: cohort(other) for other in COHORTS if other not in tissue}
        training.train(others, _fit_once).save(path)
    return path


def purity(
    counts: pd.DataFrame, sheet: pd.DataFrame | None = None, **options: Any
) -> bo.Deconvolution:
    return bo.estimate_purity(counts, sheet, random_seed=1, progressbar=False, **options)


@cache
def unseen(name: str) -> pd.DataFrame:
    """The purities of a cohort's tumours and normals, with no sheet."""
    # Without a sheet's normals, the purities are the same by either method.
    return tumour(purity(cohort(name).counts, signature=signature_without(name), method="laplace"))


def held_out() -> None:
    rows, peers = {}, []
    for name in COHORTS:
        truth = truth_of(name)
        table, absolute = unseen(name).loc[truth.index], truth["absolute"]
        rows[name] = {
            "Tumours": len(table),
            "r": table["mean"].corr(absolute),
            "RMSE": rmse(table["mean"], absolute),
            "Bias": (table["mean"] - absolute).mean(),
            "Slope of the truth": np.polyfit(table["mean"], absolute, 1)[0],
            "Coverage": coverage(table, absolute),
            "Width": (table["upper"] - table["lower"]).mean(),
            "r of the z-score": marker_score(cohort(name).tumours).corr(absolute),
        }
        for column in truth.columns.intersection(list(PEERS)):
            peer = truth[column].dropna()
            ours = versus(table["mean"][peer.index], absolute)
            peers.append([name, PEERS[column], len(peer), versus(peer, absolute), ours])
    found = pd.DataFrame(rows).T
    over_all = np.average(found["Coverage"], weights=found["Tumours"])
    found.loc["mean of the absolute values"] = found.abs().mean()
    title = f"Purity against ABSOLUTE, each tissue left out. Over all, {over_all:.1%} are covered"
    print_table(title, ["Cohort", *found], found.reset_index().to_numpy().tolist())
    header = ["Cohort", "Method", "Tumours", "r / RMSE", "bayesops on the same"]
    print_table("Published purities", header, peers)


def healthy_tissue() -> None:
    rows = []
    for name in COHORTS:
        means, is_normal = unseen(name)["mean"], cohort(name).is_normal
        normals = means[is_normal]
        of_normals = [normals.median(), (normals < 0.1).mean()] if is_normal.any() else ["", ""]
        rows.append([name, len(normals), *of_normals, (means[~is_normal] < 0.1).mean()])
    header = ["Cohort", "Normals", "Their median", "Normals under 0.1", "Tumours under 0.1"]
    print_table("Healthy tissue with no sheet, each tissue left out", header, rows)


def other_units() -> None:
    """A real TPM is by effective lengths, which finotello's counts and TPM give away."""
    blood, tpm = (
        by_ensembl_id(bo.read_counts(data_folder("finotello") / file, allow_normalized=True))
        for file in ("counts.csv.gz", "tpm.csv.gz")
    )
    effective = (blood.sum(axis=1) / tpm.sum(axis=1))[blood.mean(axis=1) > 5]
    rng, rows = np.random.default_rng(0), []
    for name in ("lusc", "gbm", "paad", "coad", "kich"):
        counts, signature = (
            cohort(name).tumours.iloc[:, :25],
            Signature.load(signature_without(name)),
        )
        exons = io.annotate_genes(counts.index)["length"]
        logs = np.log(pd.concat([exons, effective], axis=1)).replace(np.inf, np.nan).dropna()
        usual = np.exp(np.polyval(np.polyfit(*logs.to_numpy().T, 1), np.log(exons)))
        lengths = np.exp(logs.iloc[:, 1]).reindex(exons.index).fillna(pd.Series(usual, exons.index))
        tables = [
            counts,
            counts.div(exons, axis=0).dropna(),
            counts.div(lengths, axis=0).dropna(),
            counts * 2 ** rng.normal(size=(len(counts), 1)),
            (2e6 * counts / counts.sum()).apply(rng.poisson),
        ]
        usual_mean, *means = (to_fraction(signature.read(t)["angle"]).mean() for t in tables)
        rows.append([name, *(mean - usual_mean for mean in means)])
    header = ["Cohort", "By exon lengths", "By effective lengths", "Twofold noise", "2M reads"]
    print_table("The change in the mean reading of 25 tumours", header, rows)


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
    for name in WITH_SHEETS:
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
    cases = {
        name: (data_folder(name) / "counts.csv.gz") for name in ("seqc", "finotello", "rnamix")
    }
    cases["pdx, human reads"] = data_folder("pdx") / "tumor_counts.csv.gz"
    rows: list[list[object]] = []
    for name, path in cases.items():
        try:
            result = purity(bo.read_counts(path), method="laplace")
        except bo.InputError as error:
            rows.append([name, "refused", error])
        else:
            rows.append([name, tumour(result)["mean"].mean(), result.warning_codes])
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
    rows = [_marker_row(name, "human", False, method="laplace") for name in WITH_SHEETS]
    rows.append(_marker_row("lusc", "human-immune", True, method="laplace"))
    rows.append(_marker_row("lusc", "human", True, estimates=True, method="laplace"))
    print_table("Markers, with --method laplace", _MARKER_HEADER, rows)


if __name__ == "__main__":
    run_checks(
        held_out,
        healthy_tissue,
        other_units,
        with_a_sheet,
        unlike_training,
        wait,
        xenografts,
        marker_sets,
        markers_by_laplace,
    )

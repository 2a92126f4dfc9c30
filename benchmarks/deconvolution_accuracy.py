"""Accuracy and calibration of `deconvolve`, at its defaults. Name checks to run only those."""

import tempfile
from collections.abc import Callable, Iterator
from functools import partial, wraps
from pathlib import Path
from typing import Any

from benchmarks.harness import print_table, run_checks  # isort: skip

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

import bayesops as bo
from bayesops.deconvolution.simulate import simulate_cohort
from benchmarks.cohorts import classical, data_folder, real_cohort, write_large_cohort

Rows = Iterator[tuple[str, object]]


def fit(counts: pd.DataFrame, sheet: pd.DataFrame, **options: Any) -> bo.Deconvolution:
    return bo.deconvolve(counts, sheet, random_seed=1, progressbar=False, **options)


def column(result: bo.Scores, name: str, truth: pd.DataFrame) -> np.ndarray:
    table = result.proportions.pivot(index="sample", columns="source", values=name)
    return table.loc[truth.index, truth.columns].to_numpy()


def rmse(estimate: ArrayLike, truth: ArrayLike) -> float:
    return float(np.sqrt(np.mean((np.asarray(estimate) - np.asarray(truth)) ** 2)))


def covered(result: bo.Scores, truth: pd.DataFrame) -> np.ndarray:
    lower, upper = (column(result, end, truth) for end in ("lower", "upper"))
    return ((lower <= truth) & (truth <= upper)).to_numpy().ravel()


def coverage(name: str, hits: list[np.ndarray]) -> Rows:
    rates = np.mean(hits, axis=1)
    yield f"{name}: coverage", rates.mean()
    yield f"{name}: its standard error", rates.std(ddof=1) / np.sqrt(len(rates))
    yield f"{name}: by cohort", " ".join(f"{rate:.2f}" for rate in rates)


def convergence(name: str, result: bo.Deconvolution) -> tuple[str, str]:
    table, diverging = result.proportions, result.idata["sample_stats"]["diverging"]
    figures = f"{table['r_hat'].max():.3f}, {table['ess_bulk'].min():.0f}, {int(diverging.sum())}"
    figures += f", in {diverging.sizes['draw']} draws a chain"
    return f"{name}: largest R-hat, smallest ESS, divergences", figures


def agreement(quick: bo.Scores, exact: bo.Scores) -> tuple[float, float]:
    """The shares of laplace's means within 0.3 sd of NUTS's, and of its sds within 0.8 to 1.25."""
    quick, exact = quick.proportions, exact.proportions
    errors = (quick["mean"] - exact["mean"]).abs() / exact["sd"]
    return float((errors < 0.3).mean()), float(
        (quick["sd"] / exact["sd"]).between(0.8, 1.25).mean()
    )


def laplace(name: str, exact: bo.Scores, *cohort: pd.DataFrame, **options: Any) -> Rows:
    quick = fit(*cohort, method="laplace", **options)
    means, sds = agreement(quick, exact)
    yield f"{name}: laplace's means within 0.3 sd", means
    yield f"{name}: laplace's sds within 0.8 to 1.25", sds
    yield f"{name}: laplace's own check", quick.run["approximation_check"]


def with_known(sheet: pd.DataFrame, known: pd.DataFrame) -> pd.DataFrame:
    return sheet.join(known.add_prefix("known_"), on="sample")


def rnamix() -> Rows:
    counts, sheet, truth = real_cohort("rnamix")
    result = fit(counts, sheet)
    yield "rnamix: RMSE", rmse(column(result, "mean", truth), truth)
    for name, estimate in classical(counts, sheet, truth).items():
        yield f"rnamix: RMSE of {name}", rmse(estimate, truth)
    yield "rnamix: coverage of the design, without anchors", covered(result, truth).mean()
    yield convergence("rnamix", result)
    yield from laplace("rnamix", result, counts, sheet)

    held_out = truth[::4]
    earlier = fit(counts, sheet[~sheet["sample"].isin(held_out.index)])
    scores = bo.apply(earlier, counts[held_out.index], random_seed=1, progressbar=False)
    difference = rmse(column(scores, "mean", held_out), column(result, "mean", held_out))
    yield "rnamix: RMSE between `apply` on a held-out quarter and the joint fit", difference


def rnamix_known() -> Rows:
    counts, sheet, truth = real_cohort("rnamix")
    known = truth.sample(30, random_state=0)
    result, others = fit(counts, with_known(sheet, known)), truth.drop(known.index)
    yield "rnamix, 30 known: coverage of the others", covered(result, others).mean()
    yield "rnamix, 30 known: RMSE", rmse(column(result, "mean", others), others)
    yield convergence("rnamix, 30 known", result)
    yield from laplace("rnamix, 30 known", result, counts, with_known(sheet, known))


def seqc() -> Rows:
    counts, sheet, truth = real_cohort("seqc")
    reads = np.where(truth["UHRR"] > 0.5, 0.793, 0.295)
    for genes in (500, 2000, 5000):
        result = fit(counts, sheet, n_genes=genes)
        error = np.abs(column(result, "mean", truth)[:, 0] - reads).max()
        yield f"seqc, {genes} genes: furthest from the read fractions", error
        yield convergence(f"seqc, {genes} genes", result)
    yield from laplace("seqc", fit(counts, sheet), counts, sheet)
    for name, estimate in classical(counts, sheet, truth).items():
        yield f"seqc: the same for {name}", np.abs(estimate[:, 0] - reads).max()


def seqc_known() -> Rows:
    counts, sheet, truth = real_cohort("seqc")
    sheet, others = with_known(sheet, truth.loc[["C_1", "D_1"]]), truth.drop(["C_1", "D_1"])
    without_uhrr = sheet[sheet["source"] != "UHRR"]
    for name, result in {
        "seqc, 2 known": fit(counts, sheet),
        "seqc, 2 known, no pure UHRR": fit(counts, without_uhrr, unknown="UHRR"),
    }.items():
        yield f"{name}: RMSE", rmse(column(result, "mean", others), others)
        yield convergence(name, result)


def lusc_laplace() -> Rows:
    """benchmarks.purity_accuracy has the accuracy on this cohort."""
    counts, sheet, _ = real_cohort("lusc")
    result = fit(counts, sheet, unknown="tumor")
    yield convergence("lusc without markers", result)
    yield from laplace("lusc without markers", result, counts, sheet, unknown="tumor")


def lusc_normals() -> Rows:
    counts, sheet, _ = real_cohort("lusc")
    disguised = sheet["sample"][sheet["source"] == "normal"][::4]
    sheet.loc[disguised.index, "source"] = None
    result = fit(counts, sheet, unknown="tumor", markers="human")
    tumour = result.proportions.query("source == 'tumor'").set_index("sample")["mean"]
    yield (
        "lusc: median tumour fraction of normals passed off as mixtures",
        tumour[disguised].median(),
    )
    yield convergence("the same", result)


def simulated() -> Rows:
    hits = []
    for seed in range(8):
        cohort = simulate_cohort(
            mixtures=24,
            references=3 + seed % 3,
            genes=5000,
            depth=10.0 ** (5 + seed % 3),
            own_noise=seed % 2 == 1,
            seed=seed,
        )
        hits.append(covered(fit(cohort.counts, cohort.samples), cohort.truth))
    yield from coverage("8 simulated cohorts", hits)
    small = [simulate_cohort(mixtures=8, seed=seed) for seed in range(60)]
    hits = [covered(fit(cohort.counts, cohort.samples), cohort.truth) for cohort in small]
    yield from coverage("60 cohorts like the demo's", hits)


def simulated_tumours() -> Rows:
    """A cohort's intervals all rest on its few anchors, so coverage needs many cohorts."""
    hits, errors, anchors, approximations, divergences = [], [], 5, [], 0
    for seed in range(24):
        cohort = simulate_cohort(
            sources=("tumor", "normal"),
            mixtures=40,
            references=8,
            unknown=True,
            own_noise=True,
            anchors=anchors,
            seed=seed,
        )
        result = fit(cohort.counts, cohort.samples, unknown="tumor")
        hits.append(covered(result, cohort.truth[anchors:]))
        divergences += int(result.idata["sample_stats"]["diverging"].sum())
        quick = fit(cohort.counts, cohort.samples, unknown="tumor", method="laplace")
        check, held = quick.run["approximation_check"], covered(quick, cohort.truth[anchors:])
        approximations.append((check["passed"], *agreement(quick, result), held.mean()))
        true, *estimates = (
            np.log2(1e6 * counts / counts.sum(axis=0) + 1)
            for counts in (
                cohort.parts[0],
                result.expression.sel(source="tumor").values,
                cohort.parts.sum(axis=0),
            )
        )
        errors.append([rmse(estimate, true) for estimate in estimates])
    inferred, bulk = np.mean(errors, axis=0)
    yield from coverage("24 simulated tumour cohorts, 5 known", hits)
    yield "the same: divergences in all", divergences
    table = pd.DataFrame(approximations, columns=["passed", "means", "sds", "coverage"])
    yield "the same: laplace's coverage", table["coverage"].mean()
    for passed, group in table.groupby("passed"):
        name = (
            f"the same, the {len(group)} where laplace {'passed' if passed else 'failed'} its check"
        )
        yield f"{name}: its means within 0.3 sd", group["means"].mean()
        yield f"{name}: its sds within 0.8 to 1.25", group["sds"].mean()
    yield "the same: RMSE of the tumour's log2 expression", inferred
    yield "the same: that of the bulk", bulk


def float32() -> None:
    """float32 with another seed, beside float64 with another seed, which shows chance alone."""
    cells = {"reference": data_folder("newman") / "reference.h5ad", "cell_type": "cell_type"}
    tumours = {"unknown": "tumor", "markers": "human"}
    with tempfile.TemporaryDirectory() as scratch:
        write_large_cohort(Path(scratch), 3000, 2000)
        large = bo.read_counts(Path(scratch, "counts.csv")), pd.read_csv(Path(scratch, "sheet.csv"))
    cohorts = {
        "seqc": (real_cohort("seqc")[:2], {}),
        "rnamix": (real_cohort("rnamix")[:2], {}),
        "newman": ([data_folder("newman") / "tpm.csv.gz"], cells),
        "lusc": (real_cohort("lusc")[:2], tumours),
        "3,000 simulated samples": (large, {}),
    }

    def rows() -> Iterator[list[object]]:
        for name, (cohort, options) in cohorts.items():
            sample = partial(bo.deconvolve, *cohort, progressbar=False, **options)
            first = sample(random_seed=1).proportions
            for dtype in ("float64", "float32"):
                result = sample(random_seed=2, dtype=dtype)
                table = result.proportions
                gaps = (table["mean"] - first["mean"]) / first["sd"]
                sds = np.quantile(table["sd"] / first["sd"], [0.05, 0.5, 0.95]).round(2)
                spread = rmse(gaps, 0), float(gaps.abs().max())
                yield [name, dtype, *spread, sds, convergence(name, result)[1], result.converged]

    header = ["Cohort", "dtype", "RMS gap of the means, in sds", "Largest", "Ratio of sds"]
    print_table(
        "Beside float64 with seed 1", [*header, "R-hat, ESS, divergences", "Converged"], rows()
    )


def _tabled(check: Callable[[], Rows]) -> Callable[[], None]:
    return wraps(check)(lambda: print_table(check.__name__, ["Check", "Result"], list(check())))


if __name__ == "__main__":
    real = rnamix, rnamix_known, seqc, seqc_known, lusc_laplace, lusc_normals
    run_checks(*map(_tabled, (*real, simulated, simulated_tumours)), float32)

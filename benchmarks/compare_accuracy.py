"""False calls, power and time of `compare`. Name checks to run only those."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.harness import print_table, run_checks  # isort: skip

import numpy as np
import pandas as pd
from scipy.stats import false_discovery_control, ttest_ind, ttest_rel

import bayesops as bo
from bayesops.deconvolution.simulate import simulate_cohort
from benchmarks.cohorts import real_cohort
from benchmarks.deconvolution_accuracy import fit

COHORTS, PLANTED, SHUFFLES = 5, 100, 20
ONE_WAY_COHORTS, NULL_COHORTS = 10, 20
N = np.arange(48)
# Each has the groups, the column of numbers that samples share noise by, and the options.
DESIGNS = {
    "independent": (N % 2, N, {}),
    "paired": (N % 2, N // 2, {"subject": "unit"}),
    "nested: four samples a patient": (N // 4 % 2, N // 4, {"subject": "unit"}),
    "six numbered batches, unevenly in the groups": (
        N % 8 < 2 + N // 8 % 2 * 4,
        N // 8,
        {"adjust": "unit"},
    ),
}


class Setting(NamedTuple):
    sources: tuple[str, ...] = ("tumor", "stroma")
    changed: tuple[str, ...] = ("tumor", "stroma")  # each in its own genes
    dispersion: float = 0.05  # of each source, between patients
    purity_differs: bool = False  # between the groups


SETTINGS = {
    "two sources": Setting(),
    "changes in the stroma alone": Setting(changed=("stroma",)),
    "noisier patients": Setting(dispersion=0.2),
    "groups that differ in purity": Setting(purity_differs=True),
    "three sources": Setting(sources=("tumor", "stroma", "immune")),
}


def _compare(result: bo.Deconvolution, sheet: pd.DataFrame, **options: Any) -> bo.Comparison:
    return bo.compare(result, sheet, by="group", progressbar=False, **options)


def _changes(own: np.ndarray, in_group: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The reads that a source's counts gain or lose by threefold rises and falls."""
    folds = np.where(in_group, rng.choice([3, 1 / 3], (len(own), 1)), 1)
    return rng.poisson(own * np.maximum(folds - 1, 0)) - rng.binomial(own, np.maximum(1 - folds, 0))


def _t_tests(result: bo.Deconvolution, in_group: np.ndarray, source: str) -> pd.Index:
    """The genes that testing expression.nc would call."""
    parts = result.expression.sel(source=source).to_pandas()
    logs = np.log2(1e6 * parts / parts.sum() + 1).to_numpy()
    p_values = np.nan_to_num(ttest_ind(logs[:, in_group], logs[:, ~in_group], axis=1).pvalue, nan=1)
    return parts.index[false_discovery_control(p_values) < 0.05]


def _calls(setting: Setting, seed: int) -> np.ndarray:
    """(method, source, true and false): the numbers of calls in one cohort."""
    cohort = simulate_cohort(
        sources=setting.sources,
        mixtures=100,
        references=10,
        dispersion=setting.dispersion,
        own_noise=True,
        unknown=True,
        seed=seed,
    )
    rng, counts = np.random.default_rng([seed, 1]), cohort.counts
    order = setting.purity_differs * cohort.truth["tumor"].to_numpy() + rng.normal(0, 0.3, 100)
    in_group = order > np.median(order)
    genes = rng.choice(len(counts), (len(setting.sources), PLANTED), replace=False)
    for j in map(setting.sources.index, setting.changed):
        counts.iloc[genes[j], :100] += _changes(cohort.parts[j, genes[j]], in_group, rng)
    result = fit(counts, cohort.samples, unknown="tumor", method="laplace")
    sheet = pd.DataFrame({"sample": cohort.truth.index, "group": in_group})
    called = _compare(result, sheet).expression.query("q_value < 0.05")
    found = np.zeros((2, len(setting.sources), 2), int)
    for j, name in enumerate(setting.sources):
        lists = called["gene"][called["source"] == name], _t_tests(result, in_group, name)
        for method, calls in enumerate(lists):
            true = calls.isin(counts.index[genes[j]]).sum() * (name in setting.changed)
            found[method, j] = true, len(calls) - true
    return found


def planted() -> None:
    rows = []
    for label, setting in SETTINGS.items():
        found = np.mean([_calls(setting, 100 + n) for n in range(COHORTS)], axis=0)
        for name, calls in zip(setting.sources, found.transpose(1, 0, 2), strict=True):
            rows.append([label, name, *calls.ravel()])
    header = ["Setting", "Source", "Found", "False calls", "t-tests: found", "false calls"]
    print_table(f"{PLANTED} threefold changes a source; means of {COHORTS} cohorts", header, rows)


def _any_calls(comparison: bo.Comparison) -> list[bool]:
    tables = comparison.composition, comparison.expression, comparison.genes
    return [(table["q_value"] < 0.05).any() for table in tables]


def one_way() -> None:
    scores = []
    for seed in range(200, 200 + ONE_WAY_COHORTS):
        cohort = simulate_cohort(
            sources=("tumor", "stroma"), mixtures=100, genes=1500, own_noise=True, seed=seed
        )
        rng, counts = np.random.default_rng([seed, 1]), cohort.counts
        in_group, genes = np.arange(100) % 2, rng.choice(1500, 150, replace=False)
        counts.iloc[genes, :100] += rng.poisson(2 * cohort.parts[0, genes] * in_group)
        sheet = pd.DataFrame({"sample": cohort.truth.index, "group": in_group})
        found = _compare(fit(counts, cohort.samples, method="laplace"), sheet)
        lists = found.genes, found.expression.query("source == 'tumor'")
        true = [t["gene"][t["q_value"] < 0.05].isin(counts.index[genes]) for t in lists]
        scores.append([[100 * t.sum() / len(genes), 100 * (~t).mean()] for t in true])
    rows = [[n, *v] for n, v in zip(["genes", "tumor"], np.mean(scores, axis=0), strict=True)]
    title = f"A tenth of the genes tripled in the tumour; means of {ONE_WAY_COHORTS} cohorts"
    print_table(title, ["List", "Found, %", "False, % of the calls"], rows)


def null_designs() -> None:
    """One fit serves all designs: each has its own part of the cohort."""
    calls = []
    for seed in range(300, 300 + NULL_COHORTS):
        size = len(N) * len(DESIGNS)
        cohort = simulate_cohort(sources=("tumor", "stroma"), mixtures=size, genes=1000, seed=seed)
        rng, counts, sheets = np.random.default_rng([seed, 1]), cohort.counts, []
        for at, (group, unit, _) in zip(
            np.split(np.arange(size), 4), DESIGNS.values(), strict=True
        ):
            shared = rng.lognormal(0, 0.3, (2, 1000, len(N)))[:, :, unit]
            counts.iloc[:, at] = rng.poisson((cohort.parts[:, :, at] * shared).sum(axis=0))
            sheets.append(
                pd.DataFrame({"sample": counts.columns[at], "group": group, "unit": unit})
            )
        result = fit(counts, cohort.samples, method="laplace")
        for sheet, (*_, options) in zip(sheets, DESIGNS.values(), strict=True):
            calls.append(_any_calls(_compare(result, sheet, **options)))
    by_design = np.reshape(calls, (NULL_COHORTS, len(DESIGNS), 3)).swapaxes(0, 1)
    rows = [
        [n, *c.sum(axis=0), c.any(axis=1).sum()] for n, c in zip(DESIGNS, by_design, strict=True)
    ]
    header = ["Design", "Composition", "Expression", "Genes", "Any"]
    print_table(f"Of {NULL_COHORTS} cohorts with no change, those with any call", header, rows)


def pairs() -> None:
    """Twelve real tumours, each measured twice with 20% of noise."""
    counts, sheet, _ = real_cohort("read")
    rng, is_normal = np.random.default_rng(0), sheet["source"].notna()
    tumours = counts[sheet["sample"][~is_normal][:12]]
    changed = counts.index.isin(rng.choice(counts.index[tumours.mean(axis=1) > 50], 300, False))
    means = np.hstack([tumours, tumours * np.where(changed, 3, 1)[:, None]])
    twice = pd.DataFrame(rng.poisson(means * rng.gamma(25, 0.04, means.shape)), counts.index)
    twice, patients = twice.add_prefix("s"), np.arange(24)
    groups = pd.DataFrame(
        {"sample": twice.columns, "group": patients // 12, "patient": patients % 12}
    )
    both = twice.join(counts[sheet["sample"][is_normal]])
    samples = pd.concat([groups[["sample"]], sheet[is_normal]])
    result = fit(both, samples, unknown="tumor", markers="human", method="laplace")
    logs = np.log2(1e6 * twice / twice.loc[~changed].sum() + 1).to_numpy()
    paired = np.nan_to_num(ttest_rel(logs[:, :12], logs[:, 12:], axis=1).pvalue, nan=1)
    q_values = {
        "--subject patient": _compare(result, groups, subject="patient").genes["q_value"],
        "unpaired": _compare(result, groups).genes["q_value"],
        "paired t-test of the bulk": false_discovery_control(paired),
    }
    rows = [[n, (q[changed] < 0.05).sum(), (q[~changed] < 0.05).sum()] for n, q in q_values.items()]
    print_table(
        "12 pairs from read, with 300 genes tripled", ["Test", "Found", "False calls"], rows
    )


def shuffled() -> None:
    counts, sheet, truth = real_cohort("lusc")
    by_markers = fit(counts, sheet, unknown="tumor", markers="human", method="laplace")
    by_purity = bo.estimate_purity(counts[truth.index], random_seed=1, progressbar=False)
    rows = []
    for label, result in {"--markers human": by_markers, "purity": by_purity}.items():
        calls = []
        for seed in range(SHUFFLES):
            group = np.random.default_rng(seed).permutation(len(truth)) < len(truth) // 2
            found = _compare(result, pd.DataFrame({"sample": truth.index, "group": group}))
            calls.append(_any_calls(found))
        rows.append([label, *np.sum(calls, axis=0), np.any(calls, axis=1).sum()])
    header = ["Fit", "Composition", "Expression", "Genes", "Any"]
    print_table(f"lusc: of {SHUFFLES} shuffles, those with any call", header, rows)


def wait() -> None:
    cohort = simulate_cohort(mixtures=300, genes=20_000, depth=2e7, own_noise=True)
    rng = np.random.default_rng(0)
    columns = {"group": rng.choice(["a", "b"], 300), "age": rng.normal(60, 10, 300)}
    columns["unit"], rows = np.arange(300) // 2, []
    with tempfile.TemporaryDirectory() as folder:
        fit(cohort.counts, cohort.samples, method="laplace").save(Path(folder, "fit"))
        pd.DataFrame({"sample": cohort.truth.index, **columns}).to_csv(Path(folder, "sheet.csv"))
        command = [sys.executable, "-m", "bayesops", "compare", f"{folder}/fit", "--quiet"]
        command += ["--samples", f"{folder}/sheet.csv", "--by", "group", "--adjust", "age"]
        for design, options in {"independent": [], "150 pairs": ["--subject", "unit"]}.items():
            start, output = os.times(), ["-o", f"{folder}/{design}"]
            subprocess.run([*command, *options, *output], check=True, stdout=subprocess.DEVNULL)
            _, _, user, system, elapsed = np.subtract(os.times(), start)
            rows.append([design, elapsed, user + system])
    title = "20,000 genes x 300 samples, three sources, one covariate"
    print_table(title, ["Design", "Seconds", "CPU seconds"], rows)


if __name__ == "__main__":
    run_checks(planted, one_way, null_designs, pairs, shuffled, wait)

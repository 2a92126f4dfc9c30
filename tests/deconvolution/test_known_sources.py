"""The main job from the command line, then apply and Dask against that result."""

import hashlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
from html.parser import HTMLParser
from types import SimpleNamespace

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from distributed import Client, LocalCluster

import bayesops as bo
from bayesops.deconvolution.inference.posterior.convergence import r_hat_limit
from bayesops.deconvolution.simulate import simulate_cohort

pytestmark = [pytest.mark.slow, pytest.mark.starts_first]

SOURCES = ("<script>alert(1)</script>", "$x^$ [red]/b", "=1+1")
OPTIONS = {"n_genes": 150, "chains": 3, "random_seed": 3}
NAMES = {"mixture_1": "001", "mixture_2": "=SUM(A1)", "mixture_3": "NA", "mixture_4": "<b>é$$"}


def command(*arguments):
    finished = subprocess.run(
        [sys.executable, "-m", "bayesops", *map(str, arguments)], capture_output=True, text=True
    )
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


def means(result):
    return result.proportions.pivot(index="sample", columns="source", values="mean")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("known")
    cohort = simulate_cohort(sources=SOURCES, mixtures=50, genes=600, seed=1)
    counts, truth = cohort.counts.rename(columns=NAMES), cohort.truth.rename(NAMES)
    sheet = cohort.samples.replace({"sample": NAMES}).drop(range(30, 50))
    noise = np.random.default_rng(0).lognormal(0, 0.7, len(counts))
    counts["mixture_30"] = (counts["mixture_30"] * noise).round().astype(int)
    counts[sheet["sample"]].to_csv(folder / "counts.tsv.gz", sep="\t")
    sheet.to_csv(folder / "sheet.csv", index=False)
    printed = command(
        *("deconvolve", folder / "counts.tsv.gz", "--samples", folder / "sheet.csv"),
        *("-o", folder / "out", "--genes", 150, "--chains", 3, "--seed", 3),
    )
    result = bo.load(folder / "out")
    return SimpleNamespace(
        folder=folder, counts=counts, truth=truth, printed=printed, result=result
    )


def test_recovers_the_truth_with_honest_intervals(run):
    table = run.result.proportions.query("sample != 'mixture_30'")
    assert list(table) == ["sample", "source", "mean", "sd", "lower", "upper", "r_hat", "ess_bulk"]
    truth = run.truth.stack().loc[list(zip(table["sample"], table["source"], strict=True))].values
    assert np.sqrt(np.mean((table["mean"] - truth) ** 2)) < 0.025
    assert 0.78 < np.mean((table["lower"] < truth) & (truth < table["upper"])) < 0.99
    assert not run.result.idata["sample_stats"]["diverging"].any()
    np.testing.assert_allclose(means(run.result).sum(axis=1), 1)


def test_samples_until_the_proportions_converge_and_no_further(run):
    draws = run.result.idata["posterior"]["proportion"]

    def converged(draws):
        limit = r_hat_limit(draws[0, 0].size, 4)
        return bool(az.rhat(draws).max() <= limit and az.ess(draws, method="bulk").min() >= 400)

    assert converged(draws)
    assert not converged(draws.isel(draw=slice(-25)))
    assert run.result.run["options"]["draws"] == draws.sizes["draw"] < 1000
    np.testing.assert_allclose(run.result.proportions["r_hat"], az.rhat(draws).values.ravel())
    np.testing.assert_allclose(run.result.proportions["ess_bulk"], az.ess(draws).values.ravel())


def test_given_draws_are_made_and_the_cores_do_not_matter(run):
    files = run.folder / "counts.tsv.gz", run.folder / "sheet.csv"
    short = bo.deconvolve(*files, **OPTIONS, draws=100, threads=1, progressbar=False)
    expected = run.result.idata["posterior"].to_dataset().isel(draw=slice(100))
    xr.testing.assert_equal(short.idata["posterior"].to_dataset(), expected)

    odd = bo.deconvolve(*files, n_genes=40, draws=57, tune=13, chains=1, progressbar=False)
    assert odd.idata["sample_stats"]["energy"].shape == (1, 57)
    assert "one chain" in odd.run["convergence"]


def test_a_higher_target_acceptance_takes_shorter_steps(run):
    files = run.folder / "counts.tsv.gz", run.folder / "sheet.csv"
    careful = bo.deconvolve(*files, **OPTIONS, draws=10, target_accept=0.99, progressbar=False)
    steps = [result.idata["sample_stats"]["step_size"].mean() for result in (careful, run.result)]
    assert steps[0] < steps[1] / 2


def test_laplace_agrees_with_nuts_and_loads_no_compiler(run):
    script = """
import sys
sys.modules["sparse"] = None  # comes with Bambi; xarray would import it, and it Numba
from bayesops.cli import main
try:
    main()
finally:
    assert not {"pymc", "pytensor", "numba", "nutpie", "arviz_stats"} & set(sys.modules)
"""
    files = [run.folder / "counts.tsv.gz", "--samples", run.folder / "sheet.csv"]
    options = ["-o", run.folder / "quick", "--genes", "150", "--method", "laplace", "--seed", "3"]
    finished = subprocess.run(
        [sys.executable, "-c", script, "deconvolve", *files, *options],
        capture_output=True,
        text=True,
    )
    assert finished.returncode == 0, finished.stderr
    assert "Approximate" in finished.stdout
    assert "passed its own check" in finished.stdout

    quick, exact = bo.load(run.folder / "quick"), run.result
    errors = (quick.proportions["mean"] - exact.proportions["mean"]) / exact.proportions["sd"]
    assert errors.abs().max() < 0.3
    np.testing.assert_allclose(quick.proportions["sd"], exact.proportions["sd"], rtol=0.2)
    assert not quick.converged
    assert set(quick.idata["posterior"]) == set(exact.idata["posterior"])
    assert set(os.listdir(run.folder / "quick")) == set(os.listdir(run.folder / "out"))
    assert "(approximate)" in (run.folder / "quick" / "report.html").read_text("utf-8")
    scores = bo.apply(quick, run.counts.iloc[:, 40:43], random_seed=0, progressbar=False)
    assert (means(scores) - run.truth).abs().max(axis=None) < 0.06


def test_says_what_it_found(run):
    for words in (
        "The sampler converged",
        "shares of the reads",
        "pure samples fixed the scale",
        "[red]/b",
    ):
        assert words in run.printed
    assert run.result.fit.query("outlier")["sample"].tolist() == ["mixture_30"]
    assert "poorly: 'mixture_30'" in run.printed


def test_records_the_run(run):
    record = json.loads((run.folder / "out" / "run.json").read_text())
    assert (record["format_version"], record["seed"], record["options"]["n_genes"]) == (4, 3, 150)
    assert record["versions"]["pymc"] == pm.__version__
    files = [run.folder / "counts.tsv.gz", run.folder / "sheet.csv"]
    digests = [hashlib.sha256(path.read_bytes()).hexdigest() for path in files]
    assert [entry["sha256"] for entry in record["inputs"]] == digests


def test_parts_add_up_to_the_counts(run):
    total = run.result.expression.sum("source").to_pandas()
    assert run.result.expression.min() >= 0
    np.testing.assert_allclose(total, run.counts[total.columns], rtol=1e-6)


def test_names_stay_text(run):
    assert run.result.proportions["sample"].unique()[:4].tolist() == list(NAMES.values())
    cells = pd.read_csv(run.folder / "out" / "proportions.csv", dtype=str, keep_default_na=False)
    assert not cells.map(lambda cell: cell.startswith("=")).any(axis=None)

    tags, text, parser = [], [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = text.append
    parser.feed((run.folder / "out" / "report.html").read_text("utf-8"))
    assert not {"script", "b", "link"} & {tag for tag, _ in tags}
    assert all(attributes["src"].startswith("data:") for tag, attributes in tags if tag == "img")
    assert all(name in "".join(text) for name in (*SOURCES, *NAMES.values()))


def test_a_loaded_result_has_its_model(run):
    assert [rv.name for rv in run.result.model.observed_RVs] == ["counts"]
    posterior = run.result.idata["posterior"].to_dataset().isel(chain=[0], draw=[0, 1])
    again = pm.compute_deterministics(
        posterior.astype(float),
        model=run.result.model,
        progressbar=False,
        compile_kwargs={"mode": "FAST_COMPILE"},
    )
    xr.testing.assert_allclose(again["proportion"], posterior["proportion"])


@pytest.fixture(scope="module")
def applied(run):
    run.counts.iloc[:, 25:50].assign(blank=0).to_csv(run.folder / "new.csv")
    command(
        "apply", run.folder / "out", run.folder / "new.csv", "-o", run.folder / "new", "--seed", 5
    )
    return bo.load(run.folder / "new")


def test_apply_agrees_with_the_fit_and_the_truth(run, applied):
    both = applied.proportions.merge(run.result.proportions, on=["sample", "source"])
    both = both.query("sample != 'mixture_30'")
    assert np.abs(both["mean_x"] - both["mean_y"]).max() < 0.006
    np.testing.assert_allclose(both["sd_x"], both["sd_y"], rtol=0.25)
    assert np.sqrt(((means(applied) - run.truth).drop("mixture_30") ** 2).stack().mean()) < 0.025
    assert applied.fit.query("outlier")["sample"].tolist() == ["mixture_30"]
    assert any("blank" in warning for warning in applied.warnings)


def test_apply_copes_with_a_few_missing_genes_only(run, applied):
    new = run.counts.iloc[:, 40:43]
    partial = bo.apply(run.result, new[:-30], random_seed=0, progressbar=False)
    np.testing.assert_allclose(means(partial), means(applied).loc[new.columns], atol=0.025)
    assert any("are missing" in note for note in partial.run["notes"])
    with pytest.raises(bo.InputError, match="of the fit's 150 genes"):
        bo.apply(run.result, new[:300])


def kill_a_busy_worker(client, killed, stop):
    pids = client.run(os.getpid)
    while not stop.is_set():
        if busy := [worker for worker, tasks in client.processing().items() if tasks]:
            time.sleep(0.5)
            os.kill(pids[busy[0]], getattr(signal, "SIGKILL", signal.SIGTERM))
            killed.append(busy[0])
            return
        time.sleep(0.05)


@pytest.mark.extra
def test_a_cluster_gives_the_same_result_though_a_worker_dies(run, applied):
    killed, stop = [], threading.Event()
    with (
        LocalCluster(
            n_workers=2, threads_per_worker=1, dashboard_address=None, host="127.0.0.1"
        ) as cluster,
        Client(cluster) as client,
    ):
        killer = threading.Thread(target=kill_a_busy_worker, args=(client, killed, stop))
        killer.start()
        try:
            files = run.folder / "counts.tsv.gz", run.folder / "sheet.csv"
            result = bo.deconvolve(*files, **OPTIONS, client=client, progressbar=False)
        finally:
            stop.set()
            killer.join()
        address = cluster.scheduler_address
        scores = bo.apply(
            result,
            run.folder / "new.csv",
            chunk_size=7,
            random_seed=5,
            client=address,
            progressbar=False,
        )
    assert killed
    xr.testing.assert_equal(result.idata, run.result.idata)
    xr.testing.assert_equal(result.expression, run.result.expression)
    for name in ("proportions", "profiles", "fit"):
        pd.testing.assert_frame_equal(
            getattr(result, name), getattr(run.result, name), check_exact=True
        )
    pd.testing.assert_frame_equal(scores.proportions, applied.proportions, rtol=1e-12)

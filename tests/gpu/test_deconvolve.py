import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import bayesops as bo
from bayesops._gpu import registry
from bayesops.cli import _commands
from bayesops.deconvolution.simulate import simulate_cohort, simulate_tissue
from tests.gpu.tools import cost_of

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("dtype", ["float64", pytest.param("float32", marks=pytest.mark.extra)])
def test_the_command_on_a_device_agrees_with_the_cpu(device, gpu, tmp_path, dtype):
    cohort = simulate_cohort(sources=("tumor", "normal"), mixtures=4, references=3, genes=200)
    counts, sheet, out = tmp_path / "counts.csv", tmp_path / "samples.csv", tmp_path / "out"
    cohort.counts.to_csv(counts)
    cohort.samples.to_csv(sheet, index=False)
    options = f"--genes 40 --draws 200 --tune 100 --chains 1 --seed 1 --quiet --device {device}"
    options += f" --dtype {dtype}"
    command = ["deconvolve", str(counts), "--samples", str(sheet), "-o", str(out), *options.split()]
    cost = cost_of(gpu, lambda: CliRunner().invoke(_commands, command, catch_exceptions=False))
    assert cost["waits"] > 300
    assert bo.load(out).run["options"]["dtype"] == dtype

    found = pd.read_csv(out / "proportions.csv")
    expected = bo.deconvolve(
        counts, sheet, n_genes=40, draws=200, tune=100, chains=1, random_seed=1, progressbar=False
    ).proportions
    # Rounding makes the chains part ways, so they agree only to Monte Carlo error.
    error = expected["sd"] * np.sqrt(1 / found["ess_bulk"] + 1 / expected["ess_bulk"])
    assert (abs(found["mean"] - expected["mean"]) < 4 * error).all()
    np.testing.assert_allclose(found["sd"], expected["sd"], rtol=0.4)


def test_a_client_without_a_card_sends_work_to_one(device, monkeypatch):
    distributed = pytest.importorskip("distributed")

    def no_card(name):
        raise bo.DeviceError("This is a login node.")

    cohort = simulate_cohort(sources=("tumor", "normal"), mixtures=2, references=2, genes=30)
    options = {"draws": 10, "tune": 10, "chains": 1, "progressbar": False, "device": device}
    cluster = distributed.LocalCluster(n_workers=1, dashboard_address=None, host="127.0.0.1")
    with cluster, distributed.Client(cluster) as client:
        monkeypatch.setattr(registry, "_runtimes", {})
        monkeypatch.setattr(registry, "_back_end", no_card)
        result = bo.deconvolve(cohort.counts, cohort.samples, client=client, **options)
        [waits] = client.run(lambda: registry.get_runtime(device).work_done()["waits"]).values()
    assert waits > 20
    assert result.model.free_RVs


def test_a_reference_on_a_device_agrees_with_the_cpu(device, gpu):
    counts, cells, _, _ = simulate_tissue(mixtures=2, genes=300, cells=10)
    options = {"cell_type": "cell_type", "method": "laplace", "draws": 100, "random_seed": 1}
    tables = []

    def fit(device):
        result = bo.deconvolve(counts, reference=cells, device=device, progressbar=False, **options)
        tables.append(result.proportions[["mean", "sd"]])

    assert cost_of(gpu, lambda: fit(device))["waits"] > 100
    fit("cpu")
    np.testing.assert_allclose(*tables, atol=1e-4)

"""Default settings against nutpie, on a large hierarchy, a network and a matrix factorisation.

Run with `python -m benchmarks.sgmcmc_large [hierarchy] [network] [factorisation]`. Each fit runs
in a process of its own, on one core, with empty caches. `--results FOLDER` keeps each fit's summary
and reuses those that it finds; `--fit NAME` makes just one.

Four default chains of nutpie would take hours, so it makes shorter runs. Its time is projected from
its own count of gradients and its own time for each.
"""

from benchmarks.harness import print_table  # isort: skip

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import arviz as az
import numpy as np
import pymc as pm
from scipy import special
from xarray import DataTree

import bayesops as bo
from benchmarks import sgmcmc_models as models

type Summary = dict[str, np.ndarray]

CHAINS, NUTPIE_TUNE, DRAWS = 4, 400, 1000  # the defaults
SMALL, LARGE, MOONS, RATINGS = 200_000, 2_000_000, 20_000, 100_000
HIERARCHY_VARIABLES = ["mean", "sd", "effect", "slopes"]


def hierarchy_model(rows: int, centred: bool) -> pm.Model:
    return models.grouped_logistic(*models.grouped_data(rows), centred)


def network_model(batch_size: int | None) -> pm.Model:
    return models.network(*models.moons(MOONS, seed=0), batch_size)


def factorisation_model() -> pm.Model:
    user, item, _, rating = (array[:RATINGS] for array in models.ratings())
    return models.factorisation(user, item, rating, (943, 1682))


def pooled(idata: DataTree, name: str) -> np.ndarray:
    values = idata.posterior[name].values
    return values.reshape(-1, *values.shape[2:])


def summarise_hierarchy(idata: DataTree) -> Summary:
    draws = np.column_stack([pooled(idata, name) for name in HIERARCHY_VARIABLES])
    ess = np.hstack([values.values for values in az.ess(idata).data_vars.values()])
    return {"mean": draws.mean(0), "sd": draws.std(0), "ess": ess}


def summarise_network(idata: DataTree) -> Summary:
    points, labels = models.moons(2000, seed=1)
    w1, w2, w3 = (pooled(idata, name) for name in ("w1", "w2", "w3"))
    p = special.expit(np.einsum("drk,dk->dr", np.tanh(np.tanh(points @ w1) @ w2), w3))
    return {"log_loss": -np.log(abs(1 - labels - p.mean(0))).mean(), "sd": p.std(0)}


def summarise_factorisation(idata: DataTree) -> Summary:
    user, item, truth, rating = (array[RATINGS:] for array in models.ratings())
    draws = zip(pooled(idata, "tastes"), pooled(idata, "traits"), strict=True)
    means = np.array([(tastes[user] * traits[item]).sum(1) for tastes, traits in draws])
    lower, upper = np.quantile(means, [0.05, 0.95], axis=0)
    return {
        "rmse": np.sqrt(np.mean((means.mean(0) - rating) ** 2)),
        "coverage": np.mean((lower < truth) & (truth < upper)),
    }


def ours(model: pm.Model, summarise: Callable[[DataTree], Summary], **options: str) -> Summary:
    began = time.process_time()
    idata = bo.sample_sgmcmc(model=model, cores=1, random_seed=0, progressbar=False, **options)
    return {"seconds": np.array(time.process_time() - began)} | summarise(idata)


def gradient_counts(idata: DataTree) -> Summary:
    """The gradients that one chain takes to tune, and for each draw."""
    return {
        "tuning": idata["warmup_sample_stats"]["n_steps"].sum("draw").mean().values,
        "per_draw": idata["sample_stats"]["n_steps"].mean().values,
    }


def nuts(
    model: pm.Model, summarise: Callable[[DataTree], Summary] | None, **options: int
) -> Summary:
    """One chain of nutpie."""
    import nutpie

    began = time.process_time()
    compiled = nutpie.compile_pymc_model(model)
    compiling = time.process_time() - began
    idata = nutpie.sample(compiled, chains=1, seed=0, progress_bar=False, **options)
    sampling, counts = time.process_time() - began - compiling, gradient_counts(idata)
    per_gradient = sampling / (counts["tuning"] + options["draws"] * counts["per_draw"])
    timing = {"compiling": np.array(compiling), "per_gradient": per_gradient}
    return timing | counts | (summarise(idata) if summarise else {})


def network_reference() -> Summary:
    """Two chains of nutpie, on a faster gradient and with trees of depth 8 in place of 10."""
    import nutpie

    from benchmarks.sgmcmc_references import fast_network

    options = dict(draws=400, tune=200, chains=2, cores=1, maxdepth=8, seed=0, progress_bar=False)
    idata = nutpie.sample(fast_network(network_model(None)), **options)
    return gradient_counts(idata) | summarise_network(idata)


def hierarchy_reference(rows: int) -> Summary:
    from benchmarks.sgmcmc_references import nested_laplace

    return dict(zip(("mean", "sd"), nested_laplace(*models.grouped_data(rows)), strict=True))


FITS: dict[str, Callable[[], Summary]] = {
    "small": lambda: ours(hierarchy_model(SMALL, False), summarise_hierarchy, batch_dim="row"),
    "small-nutpie": lambda: nuts(hierarchy_model(SMALL, True), summarise_hierarchy, draws=DRAWS),
    "small-laplace": partial(hierarchy_reference, SMALL),
    "large": lambda: ours(hierarchy_model(LARGE, False), summarise_hierarchy, batch_dim="row"),
    "large-timing": lambda: nuts(hierarchy_model(LARGE, True), None, tune=20, draws=5, maxdepth=4),
    "large-laplace": partial(hierarchy_reference, LARGE),
    "network": lambda: ours(network_model(50), summarise_network),
    "network-nutpie": network_reference,
    "network-timing": lambda: nuts(network_model(None), None, tune=20, draws=5, maxdepth=7),
    "factorisation": lambda: ours(factorisation_model(), summarise_factorisation, batch_dim="row"),
    "factorisation-nutpie": lambda: nuts(factorisation_model(), summarise_factorisation, draws=300),
}


def result(folder: Path, name: str) -> Summary:
    if not (folder / f"{name}.npz").exists():
        with tempfile.TemporaryDirectory() as caches:
            empty = {"PYTENSOR_FLAGS": f"base_compiledir={caches}", "NUMBA_CACHE_DIR": caches}
            command = ["-m", "benchmarks.sgmcmc_large", "--results", str(folder), "--here", name]
            subprocess.run([sys.executable, *command], env=os.environ | empty, check=True)
    return dict(np.load(folder / f"{name}.npz"))


def projected_seconds(counts: Summary, timing: Summary) -> float:
    gradients = CHAINS * (counts["tuning"] + DRAWS * counts["per_draw"])
    return float(timing["compiling"] + gradients * timing["per_gradient"])


def agreement(found: Summary, reference: Summary) -> list[object]:
    ratio = found["sd"] / reference["sd"]
    error = np.abs((found["mean"] - reference["mean"]) / reference["sd"]).max()
    return [float(error), f"{ratio.min():.2f} to {ratio.max():.2f}"]


def hierarchy(get: Callable[[str], Summary]) -> None:
    peer, rows = get("small-nutpie"), []
    peer_ess = CHAINS * peer["ess"].min()
    for size, name, timing in ((SMALL, "small", peer), (LARGE, "large", get("large-timing"))):
        reference = get(f"{name}-laplace")
        fit, peer_seconds = get(name), projected_seconds(peer, timing)
        seconds, ess = float(fit["seconds"]), fit["ess"].min()
        ratio = ess / seconds / (peer_ess / peer_seconds)
        counts = map(round, (seconds, ess, peer_seconds, peer_ess))
        rows.append([f"{size:,}", *counts, ratio, *agreement(fit, reference)])
    header = ["Rows", "CPU s", "Smallest ESS", "nutpie's CPU s", "nutpie's ESS", "ESS a second, x"]
    print_table("Hierarchy", [*header, "Worst mean error (sd)", "Sd ratio"], rows)
    error, ratio = agreement(get("small-laplace"), peer)
    print(f"\nNested Laplace against nutpie: means within {error:.2f} sd; sds {ratio}.")


def network(get: Callable[[str], Summary]) -> None:
    fit, peer = get("network"), get("network-nutpie")
    seconds = fit["seconds"], projected_seconds(peer, get("network-timing"))
    rows = [
        [name, round(float(cpu)), f"{one['log_loss']:.4f}", float(one["sd"].mean())]
        for name, cpu, one in zip(("bayesops", "nutpie"), seconds, (fit, peer), strict=True)
    ]
    print_table("Network", ["Sampler", "CPU s", "Held-out log loss", "Mean predictive sd"], rows)
    low, middle, high = np.quantile(fit["sd"] / peer["sd"], [0.05, 0.5, 0.95])
    print(f"\nRatio of sds by point: median {middle:.2f}; 90% from {low:.2f} to {high:.2f}.")


def factorisation(get: Callable[[str], Summary]) -> None:
    fit, peer = get("factorisation"), get("factorisation-nutpie")
    seconds = fit["seconds"], projected_seconds(peer, peer)
    rows = [
        [name, round(float(cpu)), f"{one['rmse']:.4f}", f"{one['coverage']:.1%}"]
        for name, cpu, one in zip(("bayesops", "nutpie"), seconds, (fit, peer), strict=True)
    ]
    print_table("Factorisation", ["Sampler", "CPU s", "Held-out RMSE", "90% coverage"], rows)


def main() -> None:
    tables = {table.__name__: table for table in (hierarchy, network, factorisation)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", choices=list(tables))
    parser.add_argument("--results", type=Path)
    parser.add_argument("--fit", choices=list(FITS))
    parser.add_argument("--here", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.results or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        if arguments.here:
            np.savez(folder / f"{arguments.here}.npz", **FITS[arguments.here]())
        elif arguments.fit:
            result(folder, arguments.fit)
        else:
            for name in arguments.tables or tables:
                tables[name](partial(result, folder))


if __name__ == "__main__":
    main()

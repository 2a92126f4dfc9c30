"""How close the stochastic-gradient samplers come to known posteriors, with default settings.

Run with `python -m benchmarks.sgmcmc_accuracy [posteriors] [scale] [gaussians] [field] [modes]`.
BAYESOPS_TEST_DATA names the folder that holds data/. Most of the time goes to NUTS, whose
summaries `--references FOLDER` keeps for the next run. `--models` chooses among the posteriors.
"""

from benchmarks.harness import print_table  # isort: skip

import argparse
import os
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import arviz as az
import numpy as np
import nutpie
import pymc as pm
from xarray import DataTree

import bayesops as bo
from benchmarks import sgmcmc_hierarchies as groups
from benchmarks import sgmcmc_models as models

type Reference = tuple[np.ndarray, np.ndarray, str]  # the means, the sds and their source

METHODS = ("sgld", "psgld", "sghmc", "sgnht")
NUTS_DRAWS = 5000


class Case(NamedTuple):
    model: pm.Model
    reference: Reference
    batch_size: int | None = None


def sample(model: pm.Model, draws: int = 1000, **options: object) -> DataTree:
    return bo.sample_sgmcmc(
        draws,
        model=model,
        cores=1,
        random_seed=0,
        progressbar=False,
        compute_convergence_checks=False,
        **options,
    )


def pooled(idata: DataTree, model: pm.Model) -> np.ndarray:
    """One row per draw, with the model's free variables side by side."""
    arrays = [idata.posterior[rv.name].values for rv in model.free_RVs]
    return np.hstack([array.reshape(array.shape[0] * array.shape[1], -1) for array in arrays])


def smallest_ess(idata: DataTree, model: pm.Model) -> int:
    ess = az.ess(idata, var_names=[rv.name for rv in model.free_RVs])
    return round(min(float(values.min()) for values in ess.data_vars.values()))


def by_nuts(
    name: str, model: pm.Model, folder: Path | None, easier_form: pm.Model | None = None
) -> Reference:
    path = folder / f"{name}.npz" if folder else None
    if path and path.exists():
        summary = dict(np.load(path))
    else:
        idata = nutpie.sample(
            nutpie.compile_pymc_model(easier_form or model),
            draws=NUTS_DRAWS,
            tune=1000,
            chains=1,
            seed=0,
            adaptation="low_rank",
            target_accept=0.95 if easier_form else 0.8,
            progress_bar=False,
        )
        draws = pooled(idata, model)
        summary = {"mean": draws.mean(0), "sd": draws.std(0), "ess": smallest_ess(idata, model)}
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
            np.savez(path, **summary)
    return summary["mean"], summary["sd"], f"NUTS, ESS {summary['ess']}"


def cases(references: Path | None) -> dict[str, Callable[[str], Case]]:
    """By name, a function of that name which builds the model and finds its reference."""

    def against_nuts(model: Callable[[], pm.Model], batch_size: int) -> Callable[[str], Case]:
        def case(name: str) -> Case:
            built = model()
            return Case(built, by_nuts(name, built, references), batch_size)

        return case

    def against_non_centred(model: Callable[[bool], pm.Model]) -> Callable[[str], Case]:
        return lambda name: Case(model(True), by_nuts(name, model(True), references, model(False)))

    def exact(data: Callable, model: Callable, moments: Callable) -> Callable[[str], Case]:
        return lambda name: Case(model(*data()), (*moments(*data()), "quadrature"))

    def one_way(sizes: np.ndarray, tau: float) -> Callable[[str], Case]:
        data, model = partial(groups.one_way_data, sizes, tau), groups.one_way
        return exact(data, partial(model, centred=True), groups.exact_one_way)

    def published(batch_size: int) -> Callable[[str], Case]:
        def case(name: str) -> Case:
            reference = *models.published_reference(data / name), "posteriordb"
            return Case(getattr(models, name)(data / name), reference, batch_size)

        return case

    def election88(name: str) -> Case:
        polls = groups.election88_data(data / name)
        return Case(groups.election88(*polls), groups.exact_election88(*polls))

    found = {
        "eight-groups": one_way(np.arange(2, 10), 0.3),
        "uneven-groups": one_way(np.geomspace(2, 10_000, 120).astype(int), 0.4),
        "nested": exact(groups.nested_data, groups.nested, groups.exact_nested),
        "gamma-poisson": exact(
            groups.gamma_poisson_data, groups.gamma_poisson, groups.exact_gamma_poisson
        ),
        "correlated-slopes": against_non_centred(groups.correlated_slopes),
        "hierarchical": against_nuts(models.hierarchical, 512),
        "count-mixture": against_nuts(models.count_mixture, 32),
    }
    if not (shared := os.environ.get("BAYESOPS_TEST_DATA")):
        print("Skipping the real data: BAYESOPS_TEST_DATA is not set.")
        return found
    data = Path(shared) / "data"
    return found | {
        "irt_2pl": against_non_centred(partial(groups.irt_2pl, data / "irt_2pl")),
        "election88": election88,
        "diamonds": published(512),
        "kidiq": published(64),
        "adult": against_nuts(partial(models.adult, data / "adult"), 512),
    }


def posteriors(references: Path | None, names: Sequence[str] | None) -> None:
    rows, known = [], cases(references)
    for name in names or known:
        model, (mean, sd, source), batch_size = known[name](name)
        began = time.process_time()
        idata = sample(model, batch_dim="row", batch_size=batch_size)
        seconds = time.process_time() - began
        draws = pooled(idata, model)
        ratio = draws.std(0) / sd
        rows.append(
            [
                name,
                idata.sample_stats.attrs["method"],
                source,
                float(np.abs((draws.mean(0) - mean) / sd).max()),
                f"{ratio.min():.2f} to {ratio.max():.2f}",
                smallest_ess(idata, model),
                seconds,
            ]
        )
    header = ["Model", "Method", "Reference", "Worst mean error (sd)", "Sd ratio"]
    print_table("Posteriors, default settings", [*header, "Smallest ESS", "CPU s"], rows)


def shared_scale() -> None:
    rows = []
    for tau, centred in product((0.04, 0.01), (True, False)):
        data = groups.one_way_data(np.full(2000, 50), tau)
        began = time.process_time()
        idata = sample(groups.one_way(*data, centred), batch_dim="row", var_names=["tau"])
        seconds = time.process_time() - began
        (grid, weights), draws = groups.one_way_scale(*data), idata.posterior["tau"].values
        mean, sd = groups.mixed(weights, grid, 0 * grid)
        exact = np.r_[mean, np.interp([0.05, 0.95], weights.cumsum() - weights / 2, grid)]
        errors = (np.r_[draws.mean(), np.quantile(draws, [0.05, 0.95])] - exact) / sd
        form, method = "centred" if centred else "non-centred", idata.sample_stats.attrs["method"]
        rows.append([tau, form, method, *map(float, errors), seconds])
    print_table(
        "2,000 groups of 50 rows: errors in their scale, in its posterior sds",
        ["True scale", "Form", "Method", "Mean", "5% point", "95% point", "CPU s"],
        rows,
    )


def gaussians() -> None:
    rows = []
    for size in (1, 2, 3, 64):
        model, covariance = models.gaussian(size)
        for smoothing in (None, {"x": 1.0}):
            fits = (sample(model, 5000, method=method, smoothing=smoothing) for method in METHODS)
            errors = [models.covariance_error(pooled(fit, model), covariance) for fit in fits]
            rows.append([size, "sigma 1" if smoothing else "none", *errors])
    print_table(
        "Gaussians: the largest error in the covariance, relative to the true sds",
        ["Size", "Smoothing", *METHODS],
        rows,
    )


def field() -> None:
    """Every step is kept, so that ESS is compared at an equal number of gradients."""
    model, sd = models.smooth_field()
    settings = {
        "diagonal": dict(preconditioner="diagonal"),
        "diagonal, smoothing 1": dict(smoothing={"field": 1.0}),
        "diagonal, smoothing 10": dict(smoothing={"field": 10.0}),
        "dense (the default up to 1,000 parameters)": {},
    }
    rows: list[list[object]] = []
    sizes: list[float] = []
    for name, options in settings.items():
        idata = sample(model, 10_000, thin=1, **options)
        bias = (pooled(idata, model).std(0) / sd).mean() - 1
        ess = float(az.ess(idata)["field"].median())
        sizes.append(ess)
        rows.append([name, f"{bias:+.1%}", round(ess), ess / sizes[0]])
    print_table(
        "A smooth field of 128 points: SGLD, 40,000 steps",
        ["Preconditioner", "Mean bias in sd", "Median ESS", "Ratio"],
        rows,
    )


def modes() -> None:
    model, rows = models.two_modes(), []
    for schedule in ("constant", "cyclical"):
        shares = (sample(model, schedule=schedule).posterior["x"].values[..., 0] > 0).mean(1)
        rows.append([schedule, ", ".join(f"{share:.2f}" for share in shares)])
    print_table("Two equal modes, 28 sds apart", ["Schedule", "Each chain's share in one"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    tables = {
        "posteriors": lambda: posteriors(arguments.references, arguments.models),
        "scale": shared_scale,
        "gaussians": gaussians,
        "field": field,
        "modes": modes,
    }
    parser.add_argument("tables", nargs="*", choices=list(tables))
    parser.add_argument("--references", type=Path)
    parser.add_argument("--models", nargs="+")
    arguments = parser.parse_args()
    for name in arguments.tables or tables:
        tables[name]()


if __name__ == "__main__":
    main()

"""Draw from the model: NUTS chains, here or on a Dask cluster, or ADVI for a quick look."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import nutpie
import pymc as pm
import pytensor
import xarray as xr
from pytensor.graph.replace import graph_replace
from threadpoolctl import threadpool_limits

from bayesops.deconvolution import cluster
from bayesops.deconvolution.design import Design
from bayesops.deconvolution.progress import Reporter
from bayesops.deconvolution.whitening import whitened_model

_STATS = ("diverging", "energy", "logp", "depth", "n_steps", "step_size", "maxdepth_reached")
_ADVI_STEPS = 1500
_LARGE = ("log_profile", "latents", "scatter_noise")  # stored as float32
_flags_in_use = threading.Lock()  # PyTensor's flags are shared by a Dask worker's threads


@dataclass(frozen=True)
class Chain:
    draws: dict[str, np.ndarray]
    stats: dict[str, np.ndarray]


@contextmanager
def _repeatable() -> Iterator[None]:
    """Under fast-math, code from the compile cache rounds differently from fresh code."""
    with _flags_in_use, pytensor.config.change_flags(numba__fastmath=False):
        yield


def _run_chains(
    model: pm.Model,
    seeds: Sequence[int],
    draws: int,
    tune: int,
    cores: int = 1,
    advance: Callable[[int], None] = lambda done: None,
) -> list[Chain]:
    """Each chain has a sampler of its own, so its draws do not depend on where it runs."""
    with _repeatable():
        compiled = nutpie.compile_pymc_model(model)
    # The variables are centred and scaled, so PyMC's starting points need not be compiled.
    compiled = replace(
        compiled,
        initial_point_func=lambda seed: np.random.default_rng(seed).uniform(-1, 1, compiled.n_dim),
    )
    finished = [0] * len(seeds)
    running: dict[int, Any] = {}
    traces: dict[int, xr.DataTree] = {}

    def launch(chain: int) -> Any:
        def record(progress: Any) -> None:
            finished[chain] = progress[0].finished_draws

        return nutpie.sample(
            compiled,
            draws=draws,
            tune=tune,
            chains=1,
            cores=1,
            seed=seeds[chain],
            save_warmup=False,
            progress_bar=False,
            progress_callback=record,
            blocking=False,
        )

    with threadpool_limits(1):
        try:
            while len(traces) < len(seeds):
                while len(running) < cores and (chain := len(running) + len(traces)) < len(seeds):
                    running[chain] = launch(chain)
                for chain, sampler in list(running.items()):
                    try:
                        traces[chain] = sampler.wait(timeout=0.1)
                    except TimeoutError:
                        continue
                    finished[chain] = draws + tune
                    del running[chain]
                advance(sum(finished))
        finally:
            for sampler in running.values():
                sampler.cancel()
    return [
        Chain(
            {rv.name: trace["posterior"][rv.name].to_numpy()[0] for rv in model.free_RVs},
            {name: trace["sample_stats"][name].to_numpy()[0] for name in _STATS},
        )
        for _, trace in sorted(traces.items())
    ]


def _advi(model: pm.Model, seed: int, draws: int, advance: Callable[[int], None]) -> list[Chain]:
    """Mean field in the whitened variables, which keeps the main correlations."""
    rate = pytensor.shared(0.05)

    def anneal(approximation: Any, losses: Any, step: int) -> None:
        rate.set_value(0.05 * 0.05 ** (step / _ADVI_STEPS))
        advance(step)

    with model, threadpool_limits(1), _repeatable():
        spreads = {name: np.full_like(start, 0.3) for name, start in model.initial_point().items()}
        fit = pm.ADVI(random_seed=seed, start_sigma=spreads).fit(
            _ADVI_STEPS,
            obj_optimizer=pm.adam(learning_rate=rate),
            callbacks=[anneal],
            progressbar=False,
        )
    white = np.random.default_rng(seed).normal(fit.mean.eval(), fit.std.eval(), (draws, fit.ddim))
    layout = fit.groups[0].ordering.values()
    return [Chain({n: white[:, part].reshape(draws, *shape) for n, part, shape, _ in layout}, {})]


def model_draws(
    model: pm.Model, whitened: pm.Model, replacements: dict[Any, Any], chains: list[Chain]
) -> xr.Dataset:
    """The draws of `model`'s own variables."""
    variables = [*model.free_RVs, *model.deterministics]
    outputs = graph_replace(model.replace_rvs_by_values(variables), replacements, strict=False)
    outputs = whitened.replace_rvs_by_values(outputs)
    # Compiling this would take longer than interpreting it.
    function = pytensor.function(
        whitened.value_vars, outputs, on_unused_input="ignore", mode="FAST_COMPILE"
    )
    shape, arrays = (len(chains), len(chains[0].draws["white"])), {}
    with threadpool_limits(1):
        for chain, draw in np.ndindex(shape):
            point = [np.asarray(chains[chain].draws[rv.name][draw]) for rv in whitened.free_RVs]
            for variable, value in zip(variables, function(*point), strict=True):
                if variable.name not in arrays:
                    dtype = "float32" if variable.name in _LARGE else value.dtype
                    arrays[variable.name] = np.empty(shape + np.shape(value), dtype)
                arrays[variable.name][chain, draw] = value

    def axes(name: str) -> list[str]:
        named = model.named_vars_to_dims.get(name) or [None] * (arrays[name].ndim - 2)
        return ["chain", "draw", *(axis or f"{name}_dim_{n}" for n, axis in enumerate(named))]

    posterior = xr.Dataset({name: (axes(name), array) for name, array in arrays.items()})
    labels = {"chain": range(shape[0]), "draw": range(shape[1])} | model.coords
    return posterior.assign_coords({d: list(labels[d]) for d in posterior.dims if labels.get(d)})


def draw(
    model: pm.Model,
    design: Design,
    *,
    method: str,
    chains: int,
    draws: int,
    tune: int,
    seed: int,
    cores: int,
    client: Any,
    reporter: Reporter,
) -> xr.DataTree:
    with threadpool_limits(1):
        whitened, replacements = whitened_model(model, design)
    seeds = [int(n) for n in np.random.SeedSequence(seed).generate_state(chains)]
    if method == "advi":
        with reporter.task("Fitting by ADVI", _ADVI_STEPS) as advance:
            results = _advi(whitened, seeds[0], draws, advance)
    elif client is None:
        with reporter.task("Compiling and sampling", chains * (tune + draws)) as advance:
            results = _run_chains(whitened, seeds, draws, tune, cores, advance)
    else:
        jobs = ((whitened, [seed], draws, tune) for seed in seeds)
        with reporter.task("Sampling on the cluster", chains) as advance:
            results = []
            for chain in cluster.ordered_map(client, _run_chains, jobs):
                results += chain
                advance(len(results))
    groups = {"posterior": model_draws(model, whitened, replacements, results)}
    if results[0].stats:
        stats = {n: (("chain", "draw"), np.stack([c.stats[n] for c in results])) for n in _STATS}
        coords = {axis: groups["posterior"][axis] for axis in ("chain", "draw")}
        groups["sample_stats"] = xr.Dataset(stats, coords)
    return xr.DataTree.from_dict(groups)

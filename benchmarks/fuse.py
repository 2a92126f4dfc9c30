"""bo.fuse beside the same models in plain PyMC: `python -m benchmarks.fuse [CHECK ...]`."""

from benchmarks.harness import Contender, best_times, print_table, race, run_checks  # isort: skip

import gc
import json
import logging
import os
import subprocess
import sys
import tempfile
import tracemalloc
from functools import partial

import numpy as np
import pymc as pm
import pytensor
from pymc.pytensorf import join_nonshared_inputs, rewrite_pregrad

import bayesops as bo
from benchmarks import fuse_models
from benchmarks.fuse_models import BY_ROWS, ROWS

FLIGHTS = ("Bernoulli", "Poisson", "Negative binomial")
OTHERS = ("Student-t", "Ordered logistic", "Censored Weibull", "Zero-inflated Poisson")
OTHERS += ("Item response", "Rank-10 factorisation")

logging.getLogger("pymc").setLevel(logging.ERROR)


def start_and_point(model: pm.Model) -> tuple[dict[str, np.ndarray], np.ndarray]:
    with pytensor.config.change_flags(mode="FAST_COMPILE"):
        start = model.initial_point(0)
    return start, 0.1 * np.random.default_rng(0).normal(size=sum(x.size for x in start.values()))


def by_default(model: pm.Model) -> Contender:
    start, point = start_and_point(model)
    function = model.logp_dlogp_function(initial_point=start, ravel_inputs=True)
    return lambda: function(point)


def jax_step(model: pm.Model) -> object:
    """The model's own graph, with JAX's gradient, as PyMC gives it to NumPyro."""
    import jax
    from pymc.sampling.jax import get_jaxified_graph

    logp, start = rewrite_pregrad(model.logp()), start_and_point(model)[0]
    outputs, joined = join_nonshared_inputs(start, [logp], model.value_vars)
    function = get_jaxified_graph([joined], outputs)
    return jax.jit(jax.value_and_grad(lambda x: function(x)[0]))


def in_jax(model: pm.Model) -> Contender:
    step, point = jax_step(model), start_and_point(model)[1]
    return lambda: list(map(np.asarray, step(point)))


def compare(model: pm.Model, with_jax: bool = False) -> list[object]:
    """Milliseconds, and then how many times faster the fused model is."""
    contenders = {"PyMC": by_default(model), "fused": by_default(bo.fuse(model))}
    times = race(contenders | ({"JAX": in_jax(model)} if with_jax else {}))
    peers = [times.get(name) for name in ("PyMC", "JAX")]
    ratios = [time / times["fused"] if time else "" for time in peers]
    return [*(1e3 * time if time else "" for time in (times["fused"], *peers)), *ratios]


HEADER = ["Model", "Fused", "PyMC", "JAX", "x PyMC", "x JAX"]


def flights() -> None:
    rows = [[name, *compare(BY_ROWS[name](), with_jax=True)] for name in FLIGHTS]
    print_table(f"{ROWS:,} flights: value and gradient, ms", HEADER, rows)


def families() -> None:
    rows = [[name, *compare(BY_ROWS[name]())] for name in OTHERS]
    rows.append(["Geometric mean", "", "", "", np.exp(np.log([r[4] for r in rows]).mean()), ""])
    rows.append(["election88, by Bambi", *compare(fuse_models.election88())])
    print_table("Other models: value and gradient, ms", HEADER, rows)


def small() -> None:
    cases = [("Straight line", 100), ("Straight line", 20_000), ("Poisson", 100), ("Poisson", 1000)]
    cases += [("Item response", 100), ("Item response", 300), ("Normal", 2000)]
    rows = [[f"{name}, {n:,} rows", *compare(BY_ROWS[name](n))] for name, n in cases]
    print_table("Small models: value and gradient, ms", HEADER, rows)


def mixtures() -> None:
    rows = [
        [f"{build.__name__}, {shape}", *compare(build(*shape))]
        for build in (fuse_models.topics, fuse_models.signatures)
        for shape in ((40, 100, 5), (200, 2000, 5))
    ]
    print_table("Mixtures of (samples, features, sources): ms", HEADER, rows)


def scaling() -> None:
    def on_threads(step: Contender, count: int) -> None:
        previous = bo.set_num_threads(count)
        step()
        bo.set_num_threads(previous)

    rows, fuse = [], bo.fuse  # its first use imports modules, whose memory must not count
    for count in (500_000, 2_000_000):
        model = BY_ROWS["Negative binomial"](count)
        tracemalloc.start()
        fused = fuse(model)
        gc.collect()
        held, peak = (size / count for size in tracemalloc.get_traced_memory())
        tracemalloc.stop()
        step = by_default(fused)
        times = best_times({str(n): partial(on_threads, step, n) for n in (1, 2)}, rounds=15)
        rows.append([f"{count:,}", 1e9 * times["1"] / count, held, peak, times["1"] / times["2"]])
    header = ["Rows", "ns a row", "Bytes held a row", "Peak bytes a row", "Two threads over one"]
    print_table("The negative binomial, fused", header, rows)


_SAMPLE = """
import json, os, sys, time, arviz as az, pymc as pm, bayesops as bo
from benchmarks.fuse_models import BY_ROWS
name, way, rows, options = sys.argv[1:]
model = BY_ROWS[name](int(rows))
began, before = time.perf_counter(), sum(os.times()[:4])
with bo.fuse(model) if way == "fused" else model:
    idata = pm.sample(random_seed=1, quiet=True, discard_tuned_samples=False, **json.loads(options))
seconds = time.perf_counter() - began, sum(os.times()[:4]) - before
stats = [idata[group]["n_steps"] for group in ("warmup_sample_stats", "sample_stats")]
length = f"{len(stats[0])} x ({stats[0].shape[1]} + {stats[1].shape[1]})"
ess = min(float(values.min()) for values in az.ess(idata).values())
print(json.dumps([length, int(sum(steps.sum() for steps in stats)), round(ess), *seconds]))
"""


def sampling() -> None:
    """`pm.sample()` with its defaults, each time in a new process. It may take an hour.

    For a shorter run, set FUSE_ROWS, FUSE_CHAINS, FUSE_TUNE or FUSE_DRAWS.
    """
    count = os.environ.get("FUSE_ROWS", str(ROWS))
    given = {name: os.environ.get(f"FUSE_{name.upper()}") for name in ("chains", "tune", "draws")}
    options = json.dumps({name: int(value) for name, value in given.items() if value})

    def from_empty_caches(name: str, way: str) -> list:
        with tempfile.TemporaryDirectory() as caches:
            variables = dict.fromkeys(("NUMBA_CACHE_DIR", "BAYESOPS_CACHE_DIR"), caches)
            variables["PYTENSOR_FLAGS"] = f"base_compiledir={caches}"
            command = [sys.executable, "-c", _SAMPLE, name, way, count, options]
            output = subprocess.check_output(command, env=os.environ | variables)
        row = [name, way, *json.loads(output.splitlines()[-1])]
        print(*row, file=sys.stderr, flush=True)  # since the table is long in coming
        return row

    rows, gains = [], []
    for name in FLIGHTS:
        fused, plain = (from_empty_caches(name, way) for way in ("fused", "PyMC"))
        gains.append(plain[-2] / fused[-2])
        rows += [[*fused, gains[-1]], [*plain, ""]]
    rows.append(["Geometric mean", *[""] * 6, np.exp(np.log(gains).mean())])
    header = ["Model", "Way", "Chains x (tuning + draws)", "Gradients", "Smallest ESS"]
    header += ["Seconds", "CPU seconds", "x PyMC"]
    print_table(f"pm.sample from empty caches, on {int(count):,} flights", header, rows)


if __name__ == "__main__":
    run_checks(flights, families, small, mixtures, scaling, sampling)

"""bo.fuse beside the same models in plain PyMC: `python -m benchmarks.fuse [CHECK ...]`."""

from benchmarks.harness import Contender, best_times, print_table, race, run_checks  # isort: skip

import gc
import logging
import os
import subprocess
import sys
import tempfile
import tracemalloc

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

    rows = []
    for count in (500_000, 2_000_000):
        model = BY_ROWS["Negative binomial"](count)
        tracemalloc.start()
        fused = bo.fuse(model)
        gc.collect()
        held, peak = (size / count for size in tracemalloc.get_traced_memory())
        tracemalloc.stop()
        step = by_default(fused)
        times = best_times({str(n): lambda n=n, step=step: on_threads(step, n) for n in (1, 2)})
        rows.append([f"{count:,}", 1e9 * times["1"] / count, held, peak, times["1"] / times["2"]])
    header = ["Rows", "ns a row", "Bytes held a row", "Peak bytes a row", "Two threads over one"]
    print_table("The negative binomial, fused", header, rows)


_SAMPLE = """
import sys, time, pymc as pm, bayesops as bo
from benchmarks.fuse_models import BY_ROWS
name, way, rows, draws = sys.argv[1:]
options = {"random_seed": 1, "quiet": True, "discard_tuned_samples": False}
model, start = BY_ROWS[name](int(rows)), time.process_time()
with bo.fuse(model) if way == "fused" else model:
    idata = pm.sample(int(draws), tune=int(draws), chains=1, **options)
steps = (idata[group]["n_steps"].sum() for group in ("warmup_sample_stats", "sample_stats"))
print(time.process_time() - start, int(sum(steps)))
"""


def sampling() -> None:
    """Set FUSE_ROWS and FUSE_DRAWS for a shorter run than the default, which may take an hour."""
    size = os.environ.get("FUSE_ROWS", str(ROWS)), os.environ.get("FUSE_DRAWS", "1000")

    def seconds_and_gradients(name: str, way: str) -> tuple[float, int]:
        with tempfile.TemporaryDirectory() as caches:
            variables = dict.fromkeys(("NUMBA_CACHE_DIR", "BAYESOPS_CACHE_DIR"), caches)
            variables["PYTENSOR_FLAGS"] = f"base_compiledir={caches}"
            command = [sys.executable, "-c", _SAMPLE, name, way, *size]
            words = subprocess.check_output(command, env=os.environ | variables).split()
        return float(words[-2]), int(words[-1])

    rows = []
    for name in FLIGHTS:
        fused, plain = (seconds_and_gradients(name, way) for way in ("fused", "plain"))
        rows.append([name, *fused, *plain, plain[0] / fused[0]])
        print(*rows[-1], file=sys.stderr)  # since the table is long in coming
    rows.append(["Geometric mean", *[""] * 4, np.exp(np.log([row[-1] for row in rows]).mean())])
    title = "pm.sample from empty caches: {} rows, one chain of twice {} draws, CPU seconds"
    header = ["Model", "Fused", "Its gradients", "PyMC", "Its gradients", "x PyMC"]
    print_table(title.format(*size), header, rows)


if __name__ == "__main__":
    run_checks(flights, families, small, mixtures, scaling, sampling)

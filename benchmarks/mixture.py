"""Speed, scaling and compile time of the mixture likelihood. Name parts to run only those."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness import Contender, best_times, one_core, print_table, race  # isort: skip

import numpy as np
import pymc as pm
from pytensor.tensor import TensorVariable
from scipy import sparse
from scipy.special import gammaln

import bayesops as bo
from benchmarks import machine
from benchmarks.mixture_peers import SOURCES, Arrays, Work, compile_graph, fused, peers, simulate

NOISES = {"multinomial": "multinomial", "fixed": "NB, fixed", "sampled": "NB, sampled"}


_COLUMNS = ["bayesops", "PyTensor", "JAX", "PyTorch", "x PyTensor", "x JAX or PyTorch"]
_COLUMNS += ["Arithmetic", "Reading"]
# Multiply-adds, with the degrees of the polynomials in float64.
_EXP, _LOG, _GAMMA_SERIES = 14, 11, 22
_WITH_LATENTS, _WITHOUT = [(500, 1000, 8), (200, 20000, 16)], [(500, 1000, 0), (200, 20000, 0)]
CASES = [
    (noise, shape)
    for noise in NOISES
    for shape in _WITH_LATENTS + _WITHOUT * (noise != "multinomial")
]


def _multiply_adds(work: Work) -> int:
    """The fewest that the kernel's formulas need. Additions and divisions have their own units."""
    (_, sources), cells = work.data["weights"].shape, work.data["counts"].size
    per_source = 3  # to mix, and for the partials of the weights and of the logits
    if "basis" in work.data:
        per_source += 2 * len(work.data["basis"]) + _EXP
    noise = _LOG * (2 if "dispersion" in work.data else 1)
    if "dispersion" in work.free:
        noise += 2 * _LOG + _GAMMA_SERIES
    return cells * (sources * per_source + noise)


def _beside_peers(work: Work) -> list[object]:
    others = peers(work)
    times = race({"bayesops": fused(work)} | {str(k): v for k, v in others.items()})
    best: dict[str, float] = {}
    for key in others:
        best[key[0]] = min(best.get(key[0], np.inf), times[str(key)])
    ours, plain = times["bayesops"], best.pop("PyTensor")
    torch = 1e3 * best["PyTorch"] if "PyTorch" in best else "not installed"
    milliseconds = [1e3 * ours, 1e3 * plain, 1e3 * best["JAX"], torch]
    arithmetic = _multiply_adds(work) / machine.multiply_adds_per_second()
    limits = arithmetic, machine.seconds_to_read(work.data["counts"])
    shares = [f"{limit / ours:.0%}" for limit in limits]
    return [*milliseconds, plain / ours, min(best.values()) / ours, *shares]


def two_sources() -> None:
    rows = [
        [NOISES[noise], shape, *_beside_peers(simulate(*shape, noise))] for noise, shape in CASES
    ]
    print_table("Two sources: value and gradient, ms", ["Noise", "S, G, K", *_COLUMNS], rows)


def many_sources() -> None:
    rows = [
        [shape, sources, *_beside_peers(simulate(*shape, 0, "multinomial", sources))]
        for shape in ((200, 2000), (40, 96))
        for sources in (10, 20, 30)
    ]
    print_table("Shared profiles: value and gradient, ms", ["S, G", "Sources", *_COLUMNS], rows)


def precision() -> None:
    rows = []
    for noise, shape in CASES:
        single = simulate(*shape, noise).astype("float32")
        calls = {"float64": fused(single.astype("float64")), "float32": fused(single)}
        pairs = list(zip(calls["float64"](), calls["float32"](), strict=True))[1:]
        error = max(np.linalg.norm(got - want) / np.linalg.norm(want) for want, got in pairs)
        with one_core():
            wide, narrow = best_times(calls).values()
        rows.append([NOISES[noise], shape, 1e3 * wide, 1e3 * narrow, wide / narrow, f"{error:.0e}"])
    header = ["Noise", "S, G, K", "float64", "float32", "Times faster", "Error of a gradient"]
    print_table("Precision: value and gradient, ms", header, rows)


def mask() -> None:
    """A fifth of the cells, chosen at random, are left out."""
    cases = [(noise, shape, SOURCES) for noise, shape in CASES]
    cases += [("multinomial", (500, 1000, 0), SOURCES)]
    cases += [("multinomial", (200, 2000, 0), 10), ("multinomial", (40, 96, 0), 30)]
    rows = []
    for noise, shape, sources in cases:
        whole = simulate(*shape, noise, sources)
        kept = np.random.default_rng(0).random(shape[:2]) >= 0.2
        calls = {
            "whole": fused(whole),
            "masked": fused(Work(whole.data | {"mask": kept}, whole.free)),
        }
        with one_core():
            plain, masked = best_times(calls).values()
        extra = f"{masked / plain - 1:.0%}"
        rows.append([NOISES[noise], shape, sources, 1e3 * plain, 1e3 * masked, extra])
    header = ["Noise", "S, G, K", "Sources", "Without", "With a mask", "Extra time"]
    print_table("A mask: value and gradient, ms", header, rows)


def minibatch() -> None:
    """The same 100 samples of 2,000 genes, as fixed data and as a new batch at each step."""
    rows = []
    for noise, label in NOISES.items():
        work = simulate(100, 2000, 8, noise)
        batch = pm.Minibatch(work.data["counts"], batch_size=100)
        calls = {
            "fixed": fused(work),
            "batch": compile_graph(
                work, lambda v, batch=batch: bo.ops.mixture_logp(**v | {"counts": batch}).sum()
            ),
        }
        with one_core():
            fixed, batched = best_times(calls).values()
        rows.append([label, 1e3 * fixed, 1e3 * batched, batched / fixed])
    header = ["Noise", "Fixed counts", "`pm.Minibatch`", "Times slower"]
    print_table("Minibatches: value and gradient, ms", header, rows)


def _topic_model(counts: sparse.csr_array, topics: int, form: str) -> Contender:
    """The value and gradient of a whole model, with Dirichlet priors."""
    (documents, words), cells, reads = counts.shape, counts.tocoo(), counts.sum(axis=1)
    observed = counts if form == "sparse" else counts.toarray()
    with pm.Model() as model:
        weights = pm.Dirichlet("weights", np.ones(topics), shape=(documents, topics))
        profiles = pm.Dirichlet("profiles", np.ones(words), shape=(topics, words))
        if form == "plain":
            terms = cells.data * pm.math.log((weights[cells.row] * profiles.T[cells.col]).sum(1))
            constant = gammaln(reads + 1).sum() - gammaln(cells.data + 1).sum()
            pm.Potential("y", terms.sum() + constant)
        else:
            observed = pm.Data("table", observed) if form == "data" else observed
            bo.MixtureMultinomial("y", reads, weights, profiles=profiles, observed=observed)
    function = model.logp_dlogp_function(ravel_inputs=True)
    function.set_extra_values({})
    size = documents * (topics - 1) + topics * (words - 1)
    point = np.random.default_rng(0).normal(size=size)
    return lambda: function(point)


def _topic_likelihood(counts: sparse.csr_array, topics: int, form: str) -> Contender:
    """The likelihood alone, without priors or transforms."""
    rng, cells, reads = np.random.default_rng(0), counts.tocoo(), counts.sum(axis=1)
    data = {
        "weights": rng.dirichlet(np.ones(topics), counts.shape[0]),
        "profiles": rng.dirichlet(np.ones(counts.shape[1]), topics),
    }

    def logp(v: Arrays) -> TensorVariable:
        if form == "plain":
            w = (v["weights"][cells.row] * v["profiles"].T[cells.col]).sum(1)
            constant = gammaln(reads + 1).sum() - gammaln(cells.data + 1).sum()
            return (cells.data * pm.math.log(w)).sum() + constant
        observed = counts if form == "sparse" else pm.Data("y", counts.toarray(), model=pm.Model())
        return bo.ops.mixture_logp(observed, **v).sum()

    call = compile_graph(Work(data, ("weights", "profiles")), logp)
    return lambda: call()[:2]  # the op also normalises the profiles, which shifts their gradient


def _print_sparse_memory() -> None:
    """Run in a new process: 100,000 x 30,000 counts, of which 0.5% are not zero, and 20 topics."""
    rng, (rows, words, per_row) = np.random.default_rng(0), (100_000, 30_000, 150)
    columns = rng.integers(words // per_row, size=(rows, per_row), dtype="int32")
    columns += np.arange(0, words, words // per_row, dtype="int32")
    starts = np.arange(0, columns.size + 1, per_row, dtype="int32")
    counts = sparse.csr_array(
        (1.0 + rng.poisson(1, columns.size), columns.ravel(), starts), (rows, words)
    )
    with pm.Model() as model:
        weights = pm.Dirichlet("weights", np.ones(20), shape=(rows, 20))
        profiles = pm.Dirichlet("profiles", np.ones(words), shape=(20, words))
        bo.MixtureMultinomial("y", counts.sum(axis=1), weights, profiles=profiles, observed=counts)
    function = model.logp_dlogp_function(ravel_inputs=True)
    function.set_extra_values({})
    point = rng.normal(size=rows * 19 + 20 * (words - 1))
    assert all(np.isfinite(part).all() for part in function(point))
    seconds = best_times({"": lambda: function(point)}, rounds=1)[""]
    gigabytes = 1024e-9 * _status_kilobytes("VmHWM")
    print(f"A gradient takes {seconds:.2f} s, and the process peaks at {gigabytes:.2f} GB.")


def sparse_counts() -> None:
    """The words in 2,025 paragraphs of Pride and Prejudice."""
    if folder := os.environ.get("BAYESOPS_TEST_DATA"):
        counts = sparse.csr_array(sparse.load_npz(Path(folder, "data/pride/counts.npz")))
        rows = []
        for label, build in (("Likelihood", _topic_likelihood), ("Model", _topic_model)):
            for topics in (5, 20):
                forms = ("sparse", "data", "plain")
                ours, shared, plain = race({f: build(counts, topics, f) for f in forms}).values()
                rows.append([label, topics, 1e3 * ours, 1e3 * shared, 1e3 * plain, plain / ours])
        header = [
            "Timed",
            "Topics",
            "bayesops",
            "With `pm.Data`",
            "PyMC over the non-zeros",
            "x PyMC",
        ]
        print_table("Sparse counts: value and gradient, ms", header, rows)
    if sys.platform == "linux":
        print("\n" + _output_of("_print_sparse_memory"))


def high_rank() -> list[object]:
    work = simulate(300, 20000, 275, "multinomial")
    basis, latents = work.data["basis"], work.data["latents"].reshape(-1, 275)
    logits = np.empty((300 * SOURCES, 20000))

    def products() -> None:
        np.dot(np.dot(latents, basis, out=logits), basis.T)

    with one_core():
        times = best_times({"fused": fused(work), "products": products}, rounds=3)
    ratio = times["fused"] / times["products"]
    return ["Time at (300, 20000, 275) over its matrix products alone", ratio]


def two_threads(shape: tuple[int, int, int], noise: str) -> list[object]:
    call = fused(simulate(*shape, noise))

    def on(threads: int) -> None:
        bo.set_num_threads(threads)
        call()
        bo.set_num_threads(1)

    times = best_times({"one": lambda: on(1), "two": lambda: on(2)})
    return [f"Two threads over one, {NOISES[noise]} {shape}", times["one"] / times["two"]]


def _status_kilobytes(field: str) -> int:
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith(field))


def _print_extra_memory() -> None:
    """Run in a new process that maps every large allocation afresh."""
    fused(simulate(8, 64, 16, "multinomial"))()
    work = simulate(2000, 20000, 16, "multinomial")
    call = fused(work)
    call()
    with open("/proc/self/clear_refs", "w") as peak:
        peak.write("5")
    before = _status_kilobytes("VmRSS")
    call()
    print(1024 * (_status_kilobytes("VmHWM") - before) / work.data["counts"].nbytes)


def _print_compile_time() -> None:
    work = simulate(50, 100, 4, "sampled")
    assert bo.ops.mixture_logp  # imports stay outside the timing
    start = time.perf_counter()
    fused(work)()
    print(time.perf_counter() - start)


def _output_of(function: str, **environment: str) -> str:
    command = [sys.executable, "-c", f"import benchmarks.mixture as m; m.{function}()"]
    return subprocess.check_output(command, env=os.environ | environment, text=True)


def _in_new_process(function: str, **environment: str) -> float:
    return float(_output_of(function, **environment))


def more_samples() -> list[list[object]]:
    calls = {str(s): fused(simulate(s, 20000, 16, "multinomial")) for s in (200, 2000)}
    with one_core():
        times = best_times(calls)
    rows: list[list[object]] = [["Time at 2,000 samples over 200", times["2000"] / times["200"]]]
    if sys.platform == "linux":
        extra = _in_new_process("_print_extra_memory", MALLOC_MMAP_THRESHOLD_="65536")
        rows.append(["Extra memory at 2,000 samples over the counts' size", extra])
    return rows


def compile_times() -> list[list[object]]:
    with tempfile.TemporaryDirectory() as cache:
        environment = {"NUMBA_CACHE_DIR": cache, "PYTENSOR_FLAGS": f"base_compiledir={cache}"}
        return [
            [f"Compile time, {state} (s)", _in_new_process("_print_compile_time", **environment)]
            for state in ("cold", "second process")
        ]


_FIRST_MODEL = """
import sys, numpy as np, pymc as pm
profiles = np.random.default_rng(0).dirichlet(np.ones(1000), size=2)
counts = np.random.default_rng(1).multinomial(50_000, [0.3, 0.7] @ profiles, size=8)
with pm.Model():
    weights = pm.Dirichlet("weights", np.ones(2), shape=(8, 2))
    if sys.argv[1] == "bayesops":
        import bayesops as bo
        bo.MixtureMultinomial("counts", 50_000, weights, profiles=profiles, observed=counts)
    else:
        pm.Multinomial("counts", 50_000, weights @ profiles, observed=counts)
    pm.sample(progressbar=False)
"""


def first_run() -> None:
    """The README's model, from starting Python to the end of sampling."""
    rows = []
    for name in ("bayesops", "PyMC"):
        with tempfile.TemporaryDirectory() as cache:
            empty = {"NUMBA_CACHE_DIR": cache, "PYTENSOR_FLAGS": f"base_compiledir={cache}"}
            command, start = [sys.executable, "-c", _FIRST_MODEL, name], time.perf_counter()
            subprocess.run(command, env=os.environ | empty, check=True, capture_output=True)
            rows.append([name, time.perf_counter() - start])
    print_table("From empty caches", ["Likelihood", "Seconds"], rows)


def scaling() -> None:
    rows = [
        high_rank(),
        two_threads((200, 20000, 16), "multinomial"),
        two_threads((200, 20000, 16), "sampled"),
        two_threads((300, 20000, 275), "multinomial"),
        *more_samples(),
        *compile_times(),
    ]
    print_table("Scaling", ["Measure", "Result"], rows)


if __name__ == "__main__":
    gradients = (two_sources, many_sources, precision, mask, minibatch, sparse_counts)
    parts = {part.__name__: part for part in (*gradients, first_run, scaling)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=parts)
    for name in parser.parse_args().parts or parts:
        parts[name]()

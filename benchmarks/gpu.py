"""The ops on a GPU, against PyTorch and JAX on that card and against the card's own limits.

    python -m benchmarks.gpu DEVICE [--only PART] [--dtype float32] [--small] [--peers-on-cpu]

Each time is for the value and the gradients, from parameters on the host to results on the host,
as a sampler needs them. Parameters change between calls, and data stay on the card.
"""

from benchmarks.harness import HAS_TORCH, Contender, best_times, print_table, race  # isort: skip

import argparse
import itertools
import os
from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # or JAX takes most of the card

import jax
import numpy as np
import pytensor
import pytensor.tensor as pt

import bayesops as bo
from bayesops._gpu import linalg
from bayesops._gpu.device import Array, DeviceError, Matrices, Product
from bayesops._gpu.registry import get_runtime
from bayesops._gpu.runtime import Runtime
from bayesops.ops.framework.device import resolve_device
from benchmarks import fuse, fuse_models, mixture_peers, ops

if HAS_TORCH:
    import torch

Step = Callable[..., Sequence[Any]]  # from arrays on the host to arrays on the host
SHAPES = [(16, 60_000, 16), (10_000, 500, 16), (300, 20_000, 16), (300, 20_000, 275)]
SMALL_SHAPES = [(16, 600, 4)]
PRODUCTS = [(2, 16, 60_000), (32, 16, 4096), (32, 16, 60_000), (32, 32, 10**6), (64, 64, 60_000)]
PEERS = ("PyTorch", "JAX")


class Limits(NamedTuple):
    """Per second, as measured with bayesops' own copies and matrix product."""

    link_bytes: float
    memory_bytes: float
    operations: float


def measure_limits(gpu: Runtime, dtype: np.dtype, side: int) -> Limits:
    count, repeats = 2 * side * side, 8
    nbytes = count * dtype.itemsize
    with gpu.device.activated():
        staging = gpu.device.allocate_host(nbytes)

    def link(gpu: Runtime) -> list[Array]:
        gpu.device.write(gpu.empty((count,), dtype).buffer, staging)
        return []

    def memory(gpu: Runtime) -> list[Array]:
        for _ in range(repeats):
            linalg.zeros(gpu, (count,), dtype)
        return []

    def product(gpu: Runtime) -> list[Array]:
        factor, out = (Matrices(linalg.zeros(gpu, (side, side), dtype), side) for _ in range(2))
        linalg.multiply(gpu, Product(factor, factor, out, side, side, side))
        return []

    probes = {f.__name__: partial(gpu.call, f, []) for f in (link, memory, product)}
    times = best_times(probes, rounds=3)
    rates = (nbytes, repeats * nbytes, 2 * side**3)
    return Limits(*(amount / time for amount, time in zip(rates, times.values(), strict=True)))


def find_peers(device: str, on_cpu: bool) -> dict[str, Any]:
    """Each peer's name for the card, if that peer is installed with support for it."""
    kind, _, index = device.partition(":")
    if on_cpu:
        return {"JAX": jax.devices("cpu")[0]} | ({"PyTorch": "cpu"} if HAS_TORCH else {})
    places: dict[str, Any] = {}
    if kind == "cuda" and HAS_TORCH and torch.cuda.is_available():
        places["PyTorch"] = device
    if kind == "cuda" and jax.default_backend() == "gpu":
        places["JAX"] = jax.devices()[int(index)]
    return places


def in_pytensor(function: ops.Function, arrays: Sequence[Any], seeds: Sequence[Any]) -> Step:
    inputs = [pt.tensor(dtype=array.dtype, shape=array.shape) for array in arrays]
    outputs = ops._as_list(function(*inputs))
    known = {output: pt.constant(seed) for output, seed in zip(outputs, seeds, strict=True)}
    gradients = pytensor.grad(None, inputs, known_grads=known)
    return pytensor.function(inputs, [*outputs, *gradients], trust_input=True)


def in_jax(place: Any, function: ops.Function, seeds: Sequence[Any], data: Any) -> Step:
    @jax.jit
    def step(inputs: list[Any], seeds: list[Any], data: Any) -> list[Any]:
        outputs, pullback = jax.vjp(lambda *free: ops._as_list(function(*free, **data)), *inputs)
        return [*outputs, *pullback(seeds)]

    placed = jax.device_put((list(seeds), data), place)
    return lambda *arrays: jax.device_get(step(jax.device_put(list(arrays), place), *placed))


def in_torch(place: str, function: ops.Function, seeds: Sequence[Any], data: Any) -> Step:
    cotangents = [torch.tensor(seed, device=place) for seed in seeds]
    placed = {name: torch.tensor(array, device=place) for name, array in data.items()}

    def step(*arrays: np.ndarray) -> list[Any]:
        inputs = [torch.as_tensor(array, device=place).requires_grad_() for array in arrays]
        with torch.device(place):
            outputs = ops._as_list(function(*inputs, **placed))
        gradients = torch.autograd.grad(outputs, inputs, cotangents)
        return [result.detach().cpu().numpy() for result in (*outputs, *gradients)]

    return step


BUILDERS = {"JAX": in_jax, "PyTorch": in_torch}


def milliseconds(steps: dict[str, Step], arrays: Sequence[np.ndarray]) -> dict[str, float]:
    """The best time of each library's fastest version. Two sets of inputs take turns."""
    other = [np.asarray(array * array.dtype.type(0.999)) for array in arrays]

    def alternating(step: Step) -> Contender:
        turns = itertools.cycle((arrays, other))
        return lambda: step(*next(turns))

    tolerance = 1e-8 if arrays[0].dtype == np.float64 else 1e-2
    best: dict[str, float] = {}
    for name, time in race({n: alternating(s) for n, s in steps.items()}, tolerance).items():
        library = name.partition(":")[0]
        best[library] = min(best.get(library, np.inf), 1e3 * time)
    return best


def _namespace(library: str) -> SimpleNamespace:
    if library == "JAX":
        xp, lgamma, softmax = jax.numpy, jax.lax.lgamma, jax.nn.softmax
    else:
        xp, lgamma, softmax = torch, torch.lgamma, partial(torch.softmax, dim=-1)
    return SimpleNamespace(exp=xp.exp, log=xp.log, lgamma=lgamma, softmax=softmax)


def mixture_row(
    shape: tuple[int, int, int], noise: str, options: Any, limits: Limits
) -> list[object]:
    work = mixture_peers.simulate(*shape, noise)
    constant = float(mixture_peers._unchanging_terms(work))
    data = {name: array.astype(options.dtype) for name, array in work.data.items()}
    arrays, seeds = [data.pop(name) for name in work.free], [np.ones((), options.dtype)]

    def ours(device: str, hold: Callable[..., Any], *free: Any) -> Any:
        held = {name: hold(array) for name, array in data.items()}
        held |= dict(zip(work.free, free, strict=True))
        return bo.ops.mixture_logp(**held, device=device).sum()

    def theirs(library: str, stacked: bool, *free: Any, **placed: Any) -> Any:
        values = placed | dict(zip(work.free, free, strict=True))
        sampled = "dispersion" in work.free
        return mixture_peers._formula(_namespace(library), values, sampled, stacked) + constant

    versions = {
        "CPU": ("cpu", pytensor.shared),
        "bayesops": (options.device, pt.constant),
        "pm.Data": (options.device, pytensor.shared),
    }
    steps = {name: in_pytensor(partial(ours, *v), arrays, seeds) for name, v in versions.items()}
    for (library, place), stacked in itertools.product(options.peers.items(), (False, True)):
        function = partial(theirs, library, stacked)
        steps[f"{library}: {stacked}"] = BUILDERS[library](place, function, seeds, data)
    times = milliseconds(steps, arrays)

    # Parameters and gradients cross once; data are read once; two products; no exp or log.
    crossing = 2 * sum(array.nbytes for array in arrays) / limits.link_bytes
    reading = sum(array.nbytes for array in data.values()) / limits.memory_bytes
    products = 4 * mixture_peers.SOURCES * np.prod(shape) / limits.operations
    floor = 1e3 * (crossing + max(reading, products))
    measured = [times.get(name, "not run") for name in ("bayesops", "pm.Data", *PEERS, "CPU")]
    label = "NB, sampled" if noise == "sampled" else noise
    return [label, shape, *measured, float(floor), float(times["bayesops"] / floor)]


def op_row(work: ops.Work, options: Any, limits: Limits) -> list[object]:
    arrays, function = [np.array(a, options.dtype) for a in work.inputs], work.versions["bayesops"]
    shapes = [output.type.shape for output in ops._as_list(function(*arrays))]
    seeds = [ops.rng.normal(size=shape).astype(options.dtype) for shape in shapes]
    steps = {"CPU": in_pytensor(function, arrays, seeds)}
    with bo.use_device(options.device):
        steps["bayesops"] = in_pytensor(function, arrays, seeds)
    for name, version in work.versions.items():
        if (library := name.partition(":")[0]) in options.peers:
            steps[name] = BUILDERS[library](options.peers[library], version, seeds, {})
    times = milliseconds(steps, arrays)
    floor = 1e3 * sum(a.nbytes for a in (*arrays, *arrays, *seeds)) / limits.link_bytes
    measured = [times.get(name, "not run") for name in ("bayesops", *PEERS, "CPU")]
    return [work.name, *measured, floor, times["bayesops"] / floor]


def fused_row(name: str, rows: int, options: Any) -> list[object]:
    model = fuse_models.BY_ROWS[name](rows)
    start, point = fuse.start_and_point(model)
    steps = {
        label: bo.fuse(model, device=device).logp_dlogp_function(
            initial_point=start, ravel_inputs=True
        )
        for label, device in (("CPU", "cpu"), ("bayesops", options.device))
    }
    if "JAX" in options.peers:
        step, place = fuse.jax_step(model), options.peers["JAX"]
        steps["JAX"] = lambda x: jax.device_get(step(jax.device_put(x, place)))
    times = milliseconds(steps, [point])
    return [name, f"{rows:,}", *(times.get(n, "not run") for n in ("bayesops", "JAX", "CPU"))]


def long_sum_row(gpu: Runtime, shape: tuple[int, int, int], dtype: str) -> list[object]:
    """A tiny output with a long inner dimension, which `linalg.multiply` keeps from the library."""
    (rows, columns, depth), repeats = shape, 10

    def products(multiply: Callable[[Product], None], gpu: Runtime) -> list[Array]:
        left, right = (Matrices(linalg.zeros(gpu, (n, depth), dtype), depth) for n in shape[:2])
        out = Matrices(gpu.empty((rows, columns), dtype), columns)
        for _ in range(repeats):
            multiply(Product(left, right.T, out, rows, columns, depth))
        return []

    ways = {"clearing": lambda product: None, "own": partial(linalg.multiply_by_tiles, gpu)}
    if gpu.device.matmul_library:
        ways["library"] = gpu.device.matmul_library.multiply
    calls = {name: partial(gpu.call, partial(products, way), []) for name, way in ways.items()}
    times = best_times(calls, rounds=3)
    each = {name: 1e3 * (time - times["clearing"]) / repeats for name, time in times.items()}
    return [shape, each["own"], each.get("library", "not run")]


def main() -> None:
    parser = argparse.ArgumentParser(description="Time the ops on a GPU.")
    parser.add_argument("device", help="cuda[:n] or opencl[:n]")
    parser.add_argument("--only", choices=["mixture", "ops", "fuse"], help="some of the tables")
    parser.add_argument("--dtype", choices=["float32", "float64"], default="float64")
    parser.add_argument("--small", action="store_true", help="tiny problems, to try the script")
    parser.add_argument("--peers-on-cpu", action="store_true", help="for a device that is a CPU")
    options = parser.parse_args()
    try:
        options.device = resolve_device(options.device)
    except (DeviceError, ValueError) as error:
        parser.error(str(error))
    if options.device == "cpu":
        parser.error("name a GPU; the other benchmarks time the CPU")
    gpu = get_runtime(options.device)
    options.peers = find_peers(options.device, options.peers_on_cpu)
    jax.config.update("jax_default_matmul_precision", "highest")
    for missing in sorted(set(PEERS) - set(options.peers)):
        print(f"{missing} is not run: no build of it for {options.device} is installed.")

    limits = measure_limits(gpu, np.dtype(options.dtype), 256 if options.small else 4096)
    title = f"{gpu.device.description}, {options.dtype}"
    product = "cuBLAS" if gpu.device.matmul_library else "bayesops' own matrix product"
    header = ["Host to card, GB/s", "Card's memory, GB/s", f"{product}, GFLOP/s"]
    print_table(title, header, [[rate / 1e9 for rate in limits]])
    peers = [name + " on the CPU" * options.peers_on_cpu for name in PEERS]
    columns = [*peers, "bayesops, one CPU core", "Floor", "x floor"]
    if options.only in (None, "mixture"):
        rows = [
            mixture_row(shape, noise, options, limits)
            for noise in ("multinomial", "sampled")
            for shape in (SMALL_SHAPES if options.small else SHAPES)
        ]
        header = ["Noise", "S, G, K", "bayesops", "bayesops, pm.Data", *columns]
        print_table("Mixture likelihood: value and gradient, ms", header, rows)
        shapes = [(2, 2, 4096)] if options.small else PRODUCTS
        rows = [long_sum_row(gpu, shape, options.dtype) for shape in shapes]
        print_table("Long sums, ms", ["Rows, columns, depth", "Summed in parts", "cuBLAS"], rows)
    if options.only in (None, "ops"):
        works = ops.small_works() if options.small else ops.large_works()
        rows = [op_row(work, options, limits) for work in works]
        print_table("Other ops: value and gradients, ms", ["Op", "bayesops", *columns], rows)
    if options.only in (None, "fuse"):
        names = ["Item response", "Rank-10 factorisation"][: 1 if options.small else None]
        sizes = [1000] if options.small else [200_000, 2_000_000]
        rows = [fused_row(name, size, options) for name in names for size in sizes]
        header = ["Model", "Rows", "bayesops", peers[1], "bayesops, one CPU core"]
        print_table("bo.fuse: value and gradient in float64, ms", header, rows)


if __name__ == "__main__":
    main()

"""The signal and image ops beside the card's own limits, and two ways to a long sum."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import NamedTuple

import numpy as np

import bayesops as bo
from bayesops._gpu import linalg
from bayesops._gpu.device import Array, Matrices, Product
from bayesops._gpu.registry import get_runtime
from bayesops._gpu.runtime import Runtime
from benchmarks import ops
from benchmarks.gpu.contenders import BUILDERS, Setting, Table, compared, in_pytensor, milliseconds
from benchmarks.harness import best_times

PRODUCTS = [(2, 16, 60_000), (32, 16, 4096), (32, 16, 60_000), (32, 32, 10**6), (64, 64, 60_000)]


class Limits(NamedTuple):
    """Per second, as measured with bayesops' own copies and matrix product."""

    link_bytes: float
    memory_bytes: float
    operations: float


@cache
def limits_of(setting: Setting) -> Limits:
    gpu, dtype = get_runtime(setting.device), np.dtype(setting.dtype)
    side = 256 if setting.is_small else 4096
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


def op_row(work: ops.Work, setting: Setting) -> list[object]:
    arrays, function = [np.array(a, setting.dtype) for a in work.inputs], work.versions["bayesops"]
    shapes = [output.type.shape for output in ops.as_list(function(*arrays))]
    seeds = [ops.rng.normal(size=shape).astype(setting.dtype) for shape in shapes]
    steps = {"CPU": in_pytensor(function, arrays, seeds)}
    with bo.use_device(setting.device):
        steps["bayesops"] = in_pytensor(function, arrays, seeds)
    peers = setting.peers()
    for name, version in work.versions.items():
        if (library := name.partition(":")[0]) in peers:
            steps[name] = BUILDERS[library](peers[library], version, seeds, {})
    times = milliseconds(steps, arrays)
    floor = 1e3 * sum(a.nbytes for a in (*arrays, *arrays, *seeds)) / limits_of(setting).link_bytes
    return [work.name, *compared(times), floor, times["bayesops"] / floor]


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


def prepare(setting: Setting) -> list[Table]:
    gpu = get_runtime(setting.device)

    def rates() -> Iterator[list[float]]:
        yield [rate / 1e9 for rate in limits_of(setting)]

    product = "cuBLAS" if gpu.device.matmul_library else "bayesops' own matrix product"
    works = ops.small_works() if setting.is_small else ops.large_works()
    shapes = [(2, 2, 4096)] if setting.is_small else PRODUCTS
    return [
        Table(
            f"The card's limits in {setting.dtype}",
            ["Host to card, GB/s", "Card's memory, GB/s", f"{product}, GFLOP/s"],
            rates(),
        ),
        Table(
            f"Other ops: value and gradients in {setting.dtype}, ms",
            ["Op", *setting.columns(), "Copying alone", "Over that"],
            (op_row(work, setting) for work in works),
        ),
        Table(
            "Long sums, ms",
            ["Rows, columns, depth", "Summed in parts", "cuBLAS"],
            (long_sum_row(gpu, shape, setting.dtype) for shape in shapes),
        ),
    ]

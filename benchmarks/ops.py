"""The signal, image and Gaussian-mixture ops against PyTensor, JAX and PyTorch.

    python -m benchmarks.ops [--only WORD] [--tables small float64 float32]

Each time is for the value and every gradient, on one core. Where a peer can be written in
several ways, its time is that of the fastest.
"""

from benchmarks.harness import HAS_TORCH, Contender, print_table, race  # isort: skip

import argparse
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import jax
import numpy as np
import pytensor
import pytensor.tensor as pt

import bayesops as bo
from benchmarks import ops_peers as peers
from benchmarks.ops_peers import Tensor

if HAS_TORCH:
    import torch

    torch.set_num_threads(1)
jax.config.update("jax_enable_x64", True)

Function = Callable[..., Tensor | tuple[Tensor, ...]]
Arrays = Sequence[np.ndarray]
PEERS = ("PyTensor", "JAX", "PyTorch")
rng = np.random.default_rng(0)


@dataclass
class Work:
    """`versions` maps "Library" or "Library: variant" to a function of the inputs."""

    name: str
    inputs: list[np.ndarray | float]
    versions: dict[str, Function]


def everywhere(formula: Function, variant: str = "", **options: object) -> dict[str, Function]:
    libraries = {"PyTensor": pt, "JAX": jax.numpy} | ({"PyTorch": torch} if HAS_TORCH else {})
    return {name + variant: partial(formula, xp, **options) for name, xp in libraries.items()}


def built_into_torch(name: str, **options: object) -> dict[str, Function]:
    return {"PyTorch": partial(getattr(torch.nn.functional, name), **options)} if HAS_TORCH else {}


def rbf(shape: tuple[int, ...], nodes: int, even: bool) -> Work:
    mu = np.linspace(-3, 3, nodes) if even else rng.uniform(-3, 3, nodes)
    inputs = [rng.normal(size=shape), rng.normal(size=(shape[1], nodes)), mu, 6 / (nodes - 1)]
    versions = {"bayesops": bo.ops.gaussian_rbf} | everywhere(peers.rbf_by_node)
    versions |= {"PyTensor": partial(peers.rbf, pt), "JAX: at once": partial(peers.rbf, jax.numpy)}
    versions["JAX: product"] = partial(peers.rbf_by_product, jax.numpy)
    name = f"gaussian_rbf {shape}, {nodes} {'even' if even else 'uneven'} nodes"
    return Work(name, inputs, versions)


def lrn(shape: tuple[int, ...]) -> Work:
    versions = {"bayesops": lambda x, *scalars: bo.ops.local_response_norm(x, 5, *scalars)}
    versions |= everywhere(peers.lrn, size=5)
    if HAS_TORCH:
        native = torch.nn.functional.local_response_norm
        versions["PyTorch"] = lambda x, *scalars: native(x, 5, *scalars)
    inputs = [rng.normal(size=shape), 1.0, 0.75, 2.0]
    return Work(f"local_response_norm {shape}, size 5", inputs, versions)


def affine(size: tuple[int, ...]) -> Work:
    versions = {"bayesops": partial(bo.ops.affine_grid, size=size)}
    versions |= everywhere(peers.affine_grid, size=size)
    versions |= built_into_torch("affine_grid", size=size, align_corners=False)
    return Work(f"affine_grid {size}", [rng.normal(size=(size[0], 2, 3))], versions)


def sampling(shape: tuple[int, ...], mode: str) -> Work:
    theta = np.eye(2, 3) + 0.15 * rng.normal(size=(shape[0], 2, 3))
    inputs = [rng.normal(size=shape), peers.affine_grid(np, theta, size=shape)]
    versions = {"bayesops": partial(bo.ops.grid_sample, mode=mode)}
    versions |= everywhere(peers.grid_sample, mode=mode)
    versions |= built_into_torch("grid_sample", mode=mode, align_corners=False)
    return Work(f"grid_sample {shape}, {mode}", inputs, versions)


def signals(shape: tuple[int, int]) -> Iterator[Work]:
    x, y = rng.normal(size=(2, *shape))
    spectrum = np.fft.rfft(x)
    arguments = {
        "rfft": [x],
        "irfft": [spectrum.real, spectrum.imag],
        "fft": [x, y],
        "circular_convolve": [x, y],
        "laplacian_smooth": [x, 2.0],
    }
    for name, inputs in arguments.items():
        versions = {"bayesops": getattr(bo.ops, name)} | everywhere(getattr(peers, name))
        yield Work(f"{name} {shape}", inputs, versions)


def bilinear(shape: tuple[int, ...], size: int) -> Work:
    options: dict[str, int | np.ndarray] = {"output_dim": size}
    for side in "12":
        options["h" + side] = rng.integers(size, size=shape[-1])
        options["s" + side] = rng.choice([-1, 1], size=shape[-1])
    versions = {"bayesops": partial(bo.ops.compact_bilinear_pooling, sum_pool=True, **options)}
    versions |= everywhere(peers.bilinear_by_fft, ": FFT", **options)
    versions |= everywhere(peers.bilinear_by_product, ": matrix product", **options)
    name = f"compact_bilinear_pooling {shape} to {size}"
    return Work(name, list(rng.normal(size=(2, *shape))), versions)


def mixture(points: int, components: int, dims: int) -> Work:
    """The components overlap, so that no point's work on any of them can be skipped."""
    noise = np.tril(rng.normal(size=(components, dims, dims)))
    inputs = [rng.normal(size=(points, dims)), np.full(components, 1 / components)]
    inputs += [rng.normal(size=(components, dims)) / dims**0.5, np.eye(dims) + 0.3 * noise / dims]
    versions = {"bayesops": bo.ops.gaussian_mixture_logp}
    versions |= everywhere(peers.gaussian_mixture) | {"PyTensor: pm.Mixture": peers.pymc_mixture}
    name = f"gaussian_mixture_logp {points} x {dims}, {components} components"
    return Work(name, inputs, versions)


def small_works() -> Iterator[Work]:
    yield from (rbf((1, 1, 10, 10), 10, even) for even in (True, False))
    yield lrn((4, 8, 4, 4))
    yield affine((1, 1, 16, 16))
    yield from (sampling((1, 1, 16, 16), mode) for mode in ("bilinear", "bicubic"))
    yield from signals((1, 128))
    yield bilinear((8, 2, 2, 8), 16)
    yield mixture(100, 3, 2)


def large_works() -> Iterator[Work]:
    yield from (rbf((2, 24, 64, 64), 31, even) for even in (True, False))
    yield lrn((8, 64, 32, 32))
    yield affine((4, 3, 128, 128))
    yield from (sampling((4, 3, 128, 128), mode) for mode in ("bilinear", "bicubic"))
    yield from signals((256, 1024))
    yield next(signals((200, 1500)))
    yield bilinear((2, 14, 14, 512), 8192)
    yield from (mixture(500, 10, dims) for dims in (20, 200))


def as_list(outputs: Tensor | tuple[Tensor, ...]) -> list[Tensor]:
    return list(outputs) if isinstance(outputs, tuple) else [outputs]


def in_pytensor(function: Function, arrays: Arrays, seeds: Arrays) -> Contender:
    inputs, cotangents = (
        [pt.tensor(dtype=a.dtype, shape=a.shape) for a in group] for group in (arrays, seeds)
    )
    outputs = as_list(function(*inputs))
    gradients = pytensor.grad(None, inputs, known_grads=dict(zip(outputs, cotangents, strict=True)))
    compiled = pytensor.function([*inputs, *cotangents], [*outputs, *gradients], trust_input=True)
    return partial(compiled, *arrays, *seeds)


def in_jax(function: Function, arrays: Arrays, seeds: Arrays) -> Contender:
    @jax.jit
    def value_and_gradient(inputs: list[Tensor], cotangents: list[Tensor]) -> list[Tensor]:
        outputs, pullback = jax.vjp(lambda *values: as_list(function(*values)), *inputs)
        return [*outputs, *pullback(cotangents)]

    placed = jax.device_put((arrays, seeds))
    return lambda: jax.block_until_ready(value_and_gradient(*placed))


def in_torch(function: Function, arrays: Arrays, seeds: Arrays) -> Contender:
    inputs = [torch.tensor(array, requires_grad=True) for array in arrays]
    cotangents = [torch.tensor(seed) for seed in seeds]

    def value_and_gradient() -> list[Tensor]:
        outputs = as_list(function(*inputs))
        return [*(o.detach() for o in outputs), *torch.autograd.grad(outputs, inputs, cotangents)]

    return value_and_gradient


def measure(work: Work, dtype: str, libraries: tuple[str, ...]) -> dict[str, float]:
    arrays = [np.array(array, dtype) for array in work.inputs]
    outputs = as_list(work.versions["bayesops"](*arrays))
    seeds = [rng.normal(size=out.type.shape).astype(dtype) for out in outputs]
    builders = {"JAX": in_jax, "PyTorch": in_torch}
    contenders = {
        name: builders.get(library, in_pytensor)(function, arrays, seeds)
        for name, function in work.versions.items()
        if (library := name.partition(":")[0]) in ("bayesops", *libraries)
    }
    return race(contenders, 1e-8 if dtype == "float64" else 1e-2)


def fastest(times: dict[str, float], library: str) -> float | None:
    return min((time for name, time in times.items() if name.startswith(library)), default=None)


def small_row(work: Work) -> list[object]:
    times = measure(work, "float64", ("PyTensor",))
    ours, plain = times.pop("bayesops"), min(times.values())
    return [work.name, 1e6 * ours, 1e6 * plain, plain / ours]


def large_row(work: Work, dtype: str) -> list[object]:
    times = measure(work, dtype, PEERS if dtype == "float64" else PEERS[1:])
    ours, *others = (fastest(times, name) for name in ("bayesops", *PEERS))
    cells = (1e3 * time if time else "" for time in (ours, *others))
    return [work.name, *cells, min(filter(None, others)) / ours]


def main() -> None:
    tables = ["small", "float64", "float32"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run the rows whose names hold this word")
    parser.add_argument("--tables", nargs="+", choices=tables, default=tables)
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "Numba will use object mode")  # pytensor.tensor.fft
    for table in arguments.tables:
        works = small_works() if table == "small" else large_works()
        chosen = [work for work in works if arguments.only in work.name]
        if table == "small":
            header = ["Op", "bayesops", "PyTensor", "Speed-up"]
            print_table("Ops at small shapes, float64, µs", header, [*map(small_row, chosen)])
        else:
            header = ["Op", "bayesops", *PEERS, "Speed-up over the fastest"]
            rows = [large_row(work, table) for work in chosen]
            print_table(f"Ops at large shapes, {table}, ms", header, rows)


if __name__ == "__main__":
    main()

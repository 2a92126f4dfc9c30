"""One function as a step of bayesops, PyTorch or JAX, and the race between such steps."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
import pytensor
import pytensor.tensor as pt

from benchmarks.harness import HAS_TORCH, Contender, best_times, check_agreement
from benchmarks.ops import Function, as_list

if HAS_TORCH:
    import torch

Step = Callable[..., Sequence[Any]]  # from arrays on the host to arrays on the host
PEERS = ("PyTorch", "JAX")


@dataclass(frozen=True)
class Setting:
    device: str
    dtype: str
    is_small: bool
    peers_on_cpu: bool
    model: str | None  # one of those that are fused, or all

    def peers(self) -> dict[str, Any]:
        """Each peer's name for the card, if that peer is installed with support for it."""
        kind, _, index = self.device.partition(":")
        if self.peers_on_cpu:
            return {"JAX": jax.devices("cpu")[0]} | ({"PyTorch": "cpu"} if HAS_TORCH else {})
        places: dict[str, Any] = {}
        if kind == "cuda" and HAS_TORCH and torch.cuda.is_available():
            places["PyTorch"] = self.device
        if kind == "cuda" and jax.default_backend() == "gpu":
            places["JAX"] = jax.devices()[int(index)]
        return places

    def columns(self) -> list[str]:
        """The header for `compared`."""
        peers = [name + " on the CPU" * self.peers_on_cpu for name in PEERS]
        return ["bayesops", *peers, "bayesops, one CPU core", "x the faster peer"]


class Table(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Iterable[Sequence[object]]  # nothing is timed until these are read


def in_pytensor(function: Function, arrays: Sequence[Any], seeds: Sequence[Any]) -> Step:
    inputs = [pt.tensor(dtype=array.dtype, shape=array.shape) for array in arrays]
    outputs = as_list(function(*inputs))
    known = {output: pt.constant(seed) for output, seed in zip(outputs, seeds, strict=True)}
    gradients = pytensor.grad(None, inputs, known_grads=known)
    return pytensor.function(inputs, [*outputs, *gradients], trust_input=True)


def in_jax(place: Any, function: Function, seeds: Sequence[Any], data: Any) -> Step:
    @jax.jit
    def step(inputs: list[Any], seeds: list[Any], data: Any) -> list[Any]:
        outputs, pullback = jax.vjp(lambda *free: as_list(function(*free, **data)), *inputs)
        return [*outputs, *pullback(seeds)]

    placed = jax.device_put((list(seeds), data), place)
    return lambda *arrays: jax.device_get(step(jax.device_put(list(arrays), place), *placed))


def in_torch(place: str, function: Function, seeds: Sequence[Any], data: Any) -> Step:
    cotangents = [torch.tensor(seed, device=place) for seed in seeds]
    placed = {name: torch.tensor(array, device=place) for name, array in data.items()}

    def step(*arrays: np.ndarray) -> list[Any]:
        inputs = [torch.as_tensor(array, device=place).requires_grad_() for array in arrays]
        with torch.device(place):
            outputs = as_list(function(*inputs, **placed))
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

    contenders = {name: alternating(step) for name, step in steps.items()}
    check_agreement(contenders, 1e-8 if arrays[0].dtype == np.float64 else 1e-2)
    best: dict[str, float] = {}
    # They are not pinned to one core, since a peer may drive the card from several threads.
    for name, time in best_times(contenders, rounds=3).items():
        library = name.partition(":")[0]
        best[library] = min(best.get(library, np.inf), 1e3 * time)
    return best


def compared(times: dict[str, float]) -> list[object]:
    peers = [times[name] for name in PEERS if name in times]
    gain = min(peers) / times["bayesops"] if peers else ""
    return [*(times.get(name, "not run") for name in ("bayesops", *PEERS, "CPU")), gain]

"""The mixture likelihood in bayesops and in its peers, as value-and-gradient callables.

Peers get every help: terms that do not change are computed once outside, nothing guards
against overflow, and the faster of two layouts counts.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from numpy.typing import ArrayLike
from scipy.special import gammaln, softmax

import bayesops as bo
from benchmarks.harness import HAS_TORCH, Contender

SOURCES = 2

type Arrays = dict[str, ArrayLike]  # of PyTensor, JAX or PyTorch


class Functions(NamedTuple):
    """What the formula needs of an array library."""

    exp: Callable[..., ArrayLike]
    log: Callable[..., ArrayLike]
    lgamma: Callable[..., ArrayLike]
    softmax: Callable[..., ArrayLike]  # over the last axis


@dataclass
class Work:
    data: dict[str, np.ndarray]
    free: tuple[str, ...]  # the arguments that get gradients

    def astype(self, dtype: str) -> "Work":
        return Work({name: array.astype(dtype) for name, array in self.data.items()}, self.free)


def simulate(samples: int, genes: int, rank: int, noise: str, sources: int = SOURCES) -> Work:
    """`noise` is "multinomial", or "fixed" or "sampled" for the negative binomial's dispersion."""
    rng = np.random.default_rng(0)
    data = {
        "weights": rng.dirichlet(np.full(sources, 3.0), samples),
        "offset": rng.normal(0, 1.5, (sources, genes)),
    }
    mean = 300 * genes * data["weights"] @ softmax(data["offset"], axis=1)
    data["counts"] = rng.poisson(mean * rng.gamma(10, 0.1, mean.shape)).astype(float)
    free: tuple[str, ...] = ("weights", "offset")
    if rank:
        data["latents"] = rng.normal(size=(samples, sources, rank))
        data["basis"] = rng.normal(0, 0.3 / np.sqrt(rank), (rank, genes))
        free = ("weights", "latents")
    if noise != "multinomial":
        data["dispersion"] = rng.lognormal(-2, 0.5, genes)
        data["exposure"] = data["counts"].sum(axis=1)
    return Work(data, (*free, "dispersion") if noise == "sampled" else free)


def unchanging_terms(work: Work) -> float:
    counts = work.data["counts"]
    constant = -gammaln(counts + 1).sum()
    if "dispersion" not in work.data:
        return constant + gammaln(counts.sum(axis=1) + 1).sum()
    constant += counts.sum(axis=1) @ np.log(work.data["exposure"])
    if "dispersion" not in work.free:
        size = 1 / work.data["dispersion"]
        constant += (gammaln(counts + size) - gammaln(size) + size * np.log(size)).sum()
    return constant


def formula(
    xp: Functions, v: Arrays, sampled: bool, stacked: bool, sources: int = SOURCES
) -> ArrayLike:
    """The `stacked` layout has an axis of sources, and the other loops over them."""
    if "latents" not in v:
        w = v["weights"] @ xp.softmax(v["offset"])
    elif stacked:
        p = xp.softmax(v["offset"] + v["latents"] @ v["basis"])
        w = (v["weights"][:, :, None] * p).sum(1)
    else:
        parts = []
        for j in range(sources):
            unscaled = xp.exp(v["offset"][j] + v["latents"][:, j] @ v["basis"])
            parts.append(unscaled * (v["weights"][:, j] / unscaled.sum(1))[:, None])
        w = sum(parts[1:], parts[0])
    if "dispersion" not in v:
        return (v["counts"] * xp.log(w)).sum()
    size = 1 / v["dispersion"]
    terms = v["counts"] * xp.log(w)
    terms = terms - (v["counts"] + size) * xp.log(v["exposure"][:, None] * w + size)
    if not sampled:
        return terms.sum()
    per_gene = size * xp.log(size) - xp.lgamma(size)
    return (terms + xp.lgamma(v["counts"] + size)).sum() + per_gene.sum() * v["counts"].shape[0]


def compile_graph(work: Work, logp: Callable[[Arrays], pt.TensorVariable]) -> Contender:
    """Data are shared variables, as `pm.Data` makes them."""
    variables = {
        name: pt.tensor(name, dtype=array.dtype, shape=array.shape)
        if name in work.free
        else pytensor.shared(array, shape=array.shape)
        for name, array in work.data.items()
    }
    free, value = [variables[name] for name in work.free], logp(variables)
    function = pm.pytensorf.compile(free, [value, *pytensor.grad(value, free)], trust_input=True)
    arguments = [work.data[name] for name in work.free]
    return lambda: function(*arguments)


def fused(work: Work) -> Contender:
    return compile_graph(work, lambda variables: bo.ops.mixture_logp(**variables).sum())


def _pytensor(work: Work, constant: float, stacked: bool) -> Contender:
    xp = Functions(
        exp=pt.exp, log=pt.log, lgamma=pt.gammaln, softmax=lambda x: pt.special.softmax(x, axis=-1)
    )
    sampled = "dispersion" in work.free
    return compile_graph(work, lambda v: formula(xp, v, sampled, stacked) + constant)


def _jax(work: Work, constant: float, stacked: bool) -> Contender:
    import jax

    jax.config.update("jax_enable_x64", True)
    xp = Functions(
        exp=jax.numpy.exp, log=jax.numpy.log, lgamma=jax.lax.lgamma, softmax=jax.nn.softmax
    )
    fixed = {name: jax.numpy.asarray(array) for name, array in work.data.items()}
    free = [fixed.pop(name) for name in work.free]

    @jax.jit
    @jax.value_and_grad
    def function(free: Sequence[jax.Array], fixed: Arrays) -> jax.Array:
        variables = fixed | dict(zip(work.free, free, strict=True))
        return formula(xp, variables, "dispersion" in work.free, stacked) + constant

    return lambda: jax.block_until_ready(jax.tree.leaves(function(free, fixed)))


def _torch(work: Work, constant: float, stacked: bool) -> Contender:
    import torch

    torch.set_num_threads(1)
    xp = Functions(
        exp=torch.exp, log=torch.log, lgamma=torch.lgamma, softmax=lambda x: torch.softmax(x, -1)
    )
    v = {name: torch.tensor(a, requires_grad=name in work.free) for name, a in work.data.items()}

    def function() -> Sequence[torch.Tensor]:
        value = formula(xp, v, "dispersion" in work.free, stacked) + constant
        return [value.detach(), *torch.autograd.grad(value, [v[name] for name in work.free])]

    return function


def peers(work: Work) -> dict[tuple[str, bool], Contender]:
    """Contenders by (library, layout)."""
    builders = {"PyTensor": _pytensor, "JAX": _jax} | ({"PyTorch": _torch} if HAS_TORCH else {})
    constant = unchanging_terms(work)
    return {
        (name, stacked): build(work, constant, stacked)
        for name, build in builders.items()
        for stacked in ((False, True) if "latents" in work.data else (False,))
    }

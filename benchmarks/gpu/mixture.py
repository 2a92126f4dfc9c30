"""The mixture likelihood."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
import pytensor
import pytensor.tensor as pt

import bayesops as bo
from benchmarks import mixture_peers
from benchmarks.gpu.contenders import BUILDERS, Setting, Table, compared, in_pytensor, milliseconds


class Case(NamedTuple):
    noise: str
    shape: tuple[int, int, int]  # samples, genes and latents
    sources: int


# benchmarks.gpu_step counts the bounds of the first two. The rest are wide, tall or of high rank.
CASES = (
    Case("fixed", (3000, 20_000, 16), 4),
    Case("fixed", (300, 640, 2), 4),
    Case("sampled", (16, 60_000, 16), 2),
    Case("multinomial", (10_000, 500, 16), 2),
    Case("sampled", (300, 20_000, 16), 2),
    Case("multinomial", (300, 20_000, 275), 2),
)
SMALL_CASES = (Case("fixed", (16, 600, 4), 4), Case("sampled", (16, 600, 4), 2))


def _simulate(case: Case) -> mixture_peers.Work:
    """A fixed dispersion is as in `deconvolve`: one for each count, beside a sampled offset."""
    work = mixture_peers.simulate(*case.shape, case.noise, case.sources)
    if case.noise == "fixed":
        work.data["dispersion"] = np.tile(work.data["dispersion"], (case.shape[0], 1))
        work.free = (*work.free, "offset")
    return work


def _functions(library: str) -> mixture_peers.Functions:
    if library == "JAX":
        return mixture_peers.Functions(jax.numpy.exp, jax.numpy.log, jax.lax.lgamma, jax.nn.softmax)
    import torch

    softmax = partial(torch.softmax, dim=-1)
    return mixture_peers.Functions(torch.exp, torch.log, torch.lgamma, softmax)


def _prepared(case: Case, setting: Setting) -> Callable[[], list[object]]:
    work = _simulate(case)
    constant = float(mixture_peers.unchanging_terms(work))
    data = work.astype(setting.dtype).data
    arrays, seeds = [data.pop(name) for name in work.free], [np.ones((), setting.dtype)]
    free = work.free

    def ours(device: str, hold: Callable[..., Any], *parameters: Any) -> Any:
        held = {name: hold(array) for name, array in data.items()}
        held |= dict(zip(free, parameters, strict=True))
        return bo.ops.mixture_logp(**held, device=device).sum()

    def theirs(library: str, stacked: bool, *parameters: Any, **placed: Any) -> Any:
        values = placed | dict(zip(free, parameters, strict=True))
        layout = "dispersion" in free, stacked, case.sources
        return mixture_peers.formula(_functions(library), values, *layout) + constant

    versions = {
        "CPU": ("cpu", pt.constant),
        "bayesops": (setting.device, pt.constant),
        "pm.Data": (setting.device, pytensor.shared),
    }
    steps = {name: in_pytensor(partial(ours, *v), arrays, seeds) for name, v in versions.items()}
    for step in steps.values():
        step(*arrays)

    def row() -> list[object]:
        # The peers compile only now, since JAX chooses among kernels by timing them.
        peers = {
            f"{library}: {stacked}": BUILDERS[library](
                place, partial(theirs, library, stacked), seeds, data
            )
            for (library, place), stacked in itertools.product(
                setting.peers().items(), (False, True)
            )
        }
        times = milliseconds(steps | peers, arrays)
        noise = case.noise if case.noise == "multinomial" else f"NB, {case.noise}"
        return [noise, case.shape, case.sources, *compared(times), times["pm.Data"]]

    return row


def prepare(setting: Setting) -> list[Table]:
    rows = [_prepared(case, setting) for case in (SMALL_CASES if setting.is_small else CASES)]
    header = ["Noise", "S, G, K", "Sources", *setting.columns(), "bayesops, with pm.Data"]
    title = f"Mixture likelihood: value and gradient in {setting.dtype}, ms"
    return [Table(title, header, (row() for row in rows))]

"""One step, as `deconvolve` has it: four sources, and a fixed dispersion for each count.

Run as a script, it prints the host's milliseconds on a stand-in driver that does nothing.
"""

import ctypes
import itertools
from collections.abc import Callable, Sequence

from benchmarks.harness import best_times, one_core  # isort: skip

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt

import bayesops as bo

SOURCES = 4
SHAPES = [(300, 640, 2), (3000, 20_000, 16)]
GRADIENTS = ("weights", "latents", "offset")
FORMS = ("the op", "the distribution", "the distribution, with pm.Data")
_WORK = (
    *("cuLaunchKernel", "cuFuncSetBlockShape", "cuGraphLaunch", "cuStreamSynchronize"),
    *("cuMemcpyHtoDAsync_v2", "cuMemcpyDtoHAsync_v2", "cublasDgemmStridedBatched_64"),
)
_CONTEXTS = ("cuCtxPushCurrent_v2", "cuCtxPopCurrent_v2")


def shapes_of(samples: int, genes: int, rank: int) -> dict[str, tuple[int, ...]]:
    return {
        "counts": (samples, genes),
        "weights": (samples, SOURCES),
        "offset": (SOURCES, genes),
        "latents": (samples, SOURCES, rank),
        "basis": (SOURCES, rank, genes),
        "dispersion": (samples, genes),
        "exposure": (samples,),
    }


def compile_step(
    shape: Sequence[int], device: str, gradients: Sequence[str], form: str = "the op"
) -> Callable[[], object]:
    """Two sets of parameters take turns."""
    rng = np.random.default_rng(0)
    arrays = {name: rng.uniform(0.1, 0.5, size) for name, size in shapes_of(*shape).items()}
    arrays["counts"] = np.round(100 * arrays["counts"])
    arrays["weights"] /= arrays["weights"].sum(axis=1, keepdims=True)
    free = {name: pt.tensor(name, shape=(None,) * arrays[name].ndim) for name in gradients}
    with pm.Model(), bo.use_device(device):
        inputs = arrays | free
        if "pm.Data" in form:
            inputs |= {name: pm.Data(name, a) for name, a in arrays.items() if name not in free}
        if "distribution" in form:
            counts = inputs.pop("counts")
            logp = pm.logp(bo.MixtureNegativeBinomial.dist(**inputs), counts).sum()
        else:
            logp = bo.ops.mixture_logp(**inputs).sum()
    outputs = [logp, *pytensor.grad(logp, [*free.values()])]
    function = pm.pytensorf.compile([*free.values()], outputs, trust_input=True)
    turns = itertools.cycle([[arrays[name][::n].copy() for name in free] for n in (1, -1)])
    return lambda: function(*next(turns))


def _set_idle(names: Sequence[str], idle: bool) -> None:
    driver = ctypes.CDLL("libcuda.so.1")
    for name in names:
        ctypes.c_int.in_dll(driver, f"idle_{name}").value = idle


def print_host_times() -> None:
    from tests.gpu.standin.driver import Card

    Card.memory = 80 * 10**9
    for form in FORMS:
        compile_step((2, 3, 2), "cuda", GRADIENTS, form)()  # the first-use check is real
    _set_idle(_WORK, True)
    for form, shape in itertools.product(FORMS, SHAPES):
        step = compile_step(shape, "cuda", GRADIENTS, form)
        step(), step()
        _set_idle(_CONTEXTS, True)
        with one_core():
            print(1e3 * best_times({"step": step})["step"])
        _set_idle(_CONTEXTS, False)


if __name__ == "__main__":
    print_host_times()

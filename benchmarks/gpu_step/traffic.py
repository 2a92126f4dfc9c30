"""Count the bytes of a step from its launches, with a runtime that only takes notes.

Each launch counts every array that it uses once, and twice if it adds to an earlier launch's sums.
So the card's caches are taken to hold what one launch uses again. No sample goes by logarithms.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt

import bayesops as bo
from bayesops._gpu.device import Array
from bayesops._gpu.source import Source
from bayesops.ops.framework.pullback import GradientOp

_COUNTS = {"counts", "dispersion"}
# What `likelihood` is given but leaves alone, by its phases.
_UNUSED = {1: {*_COUNTS, "by_offset", "dots", "sums"}, 4: {*_COUNTS, "sums"}}
_WRITTEN_AND_READ = {4: {"by_offset"}}


class _Notes:
    def __init__(self) -> None:
        self.nbytes = 0
        self.memory = SimpleNamespace(spare=lambda: 70 * 10**9)
        self.device = SimpleNamespace(largest_buffer=70 * 10**9)

    def empty(self, shape: Sequence[int], dtype: Any) -> Array:
        return Array(None, tuple(shape), np.dtype(dtype))

    def kernels(self, path: Path, real: np.dtype, **macros: int) -> Any:
        notes, source = self, Source(path, real.name)

        class Kernels:
            def __getattr__(self, name: str) -> Callable[..., None]:
                return partial(notes.launch, source, name)

        return Kernels()

    def launch(self, source: Source, kernel: str, groups: int, *values: Any) -> None:
        given = {p.name: value for p, value in zip(source.parameters(kernel), values, strict=True)}
        phases = given.get("phases", 0)
        used = {"troubled"} if kernel == "in_log_space" else given.keys() - _UNUSED.get(phases, ())
        for name in used:
            if isinstance(given[name], Array):
                self.nbytes += given[name].nbytes * (
                    1 + (name in _WRITTEN_AND_READ.get(phases, ()))
                )


def bytes_moved(shapes: dict[str, tuple[int, ...]], gradients: Sequence[str]) -> int:
    """With the copies of the parameters and the results."""
    inputs = {
        name: pt.tensor(shape=shape)
        if name in gradients
        else pytensor.shared(np.broadcast_to(1.0, shape), shape=shape, borrow=True)
        for name, shape in shapes.items()
    }
    free = [inputs[name] for name in gradients]
    partials = pytensor.grad(bo.ops.mixture_logp(**inputs).sum(), free)
    node = partials[0].owner
    assert isinstance(node.op, GradientOp)
    names = list(node.op.input_axes())
    op = node.op.with_props(
        wanted=tuple(name in gradients for name in names[: len(node.op.wanted)])
    )
    notes = _Notes()
    arrays = [notes.empty(variable.type.shape, variable.dtype) for variable in node.inputs]
    results = op.gpu_launches().run(op, notes, *arrays)
    parameters = sum(8 * math.prod(shapes[name]) for name in gradients)
    return notes.nbytes + parameters + sum(array.nbytes for array in results)

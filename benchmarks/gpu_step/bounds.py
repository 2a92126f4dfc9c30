"""What bounds each kernel of a step on an H100, counted from its SASS.

To count another op, add a `Case` for it to `cases`.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from benchmarks.harness import print_table  # isort: skip

import numpy as np
import pytensor
import pytensor.tensor as pt

import bayesops as bo
from bayesops.ops.rowwise.op import RowSumGradient
from bayesops.ops.rowwise.tables import BLOCK
from benchmarks import fuse_models
from benchmarks.gpu_step.launches import Launch, launches_of
from benchmarks.gpu_step.step import GRADIENTS, SHAPES, shapes_of
from benchmarks.gpu_step.walk import count
from tests.fuse.helpers import kernels_in

# What an H100 SXM can do in a second: 132 multiprocessors at 1.98 GHz, with so many lanes each.
_CYCLES = 132 * 1.98e9
_RATES = {
    "instructions": 128 * _CYCLES,
    "FP64": 64 * _CYCLES,
    "loads and stores": 32 * _CYCLES,
    "bytes": 3.35e12,
}
_FP64 = ("DADD", "DMUL", "DFMA", "DSETP")


class Case(NamedTuple):
    title: str
    launches: Sequence[Launch]  # without those that ordinary data leave idle
    items: int  # the figures are for each of these


def _likelihood(shape: tuple[int, int, int], gradients: Sequence[str], dtype: str) -> Case:
    inputs = {
        name: pt.tensor(shape=size, dtype=dtype)
        if name in gradients
        else pytensor.shared(np.broadcast_to(np.ones((), dtype), size), shape=size, borrow=True)
        for name, size in shapes_of(*shape).items()
    }
    logp = bo.ops.mixture_logp(**inputs).sum()
    node = pytensor.grad(logp, inputs[gradients[0]]).owner
    names = list(node.op.input_axes())[: len(node.op.wanted)]
    op = node.op.with_props(wanted=tuple(name in gradients for name in names))
    title = f"The likelihood at {shape} in {dtype}, by {', '.join(gradients)}, for each count"
    launches = launches_of(op, *((given.type.shape, given.dtype) for given in node.inputs))
    busy = [launch for launch in launches if launch.kernel != "in_log_space"]
    return Case(title, busy, math.prod(shape[:2]))


def _fused(name: str, rows: int) -> Case:
    """The formula and the parameters are those of a small model. Only its rows are scaled up."""
    (value,) = kernels_in(bo.fuse(fuse_models.BY_ROWS[name](50_000)))
    op = RowSumGradient(device="cpu", steps=value.steps, lengths=value.lengths, wanted=(True,))
    widths = [axes[1] for axes in list(value.input_axes().values())[2:]]
    tables = zip(((rows // BLOCK, n, BLOCK) for n in widths), ("f8", "f4", "i4"), strict=True)
    parameters, terms = op.lengths[0], rows * len(op.listing().indexed())
    routes = (terms + parameters, math.isqrt(terms * parameters) + parameters, parameters + 1)
    launches = launches_of(
        op,
        *(((n,), "f8") for n in op.lengths),
        *tables,
        *(((n,), "i8") for n in routes),
        ((), "f8"),
    )
    busy = [one for one in launches if one.kernel != "add_rows" or not one.arguments[-1]]
    return Case(f"bo.fuse: {name}, at {rows:,} rows, for each row", busy, rows)


def cases() -> Iterator[Case]:
    yield _likelihood(SHAPES[0], GRADIENTS, "float64")
    yield _likelihood(SHAPES[1], GRADIENTS, "float64")
    yield _likelihood(SHAPES[1], GRADIENTS, "float32")
    yield _fused("Item response", 10_000_000)
    yield _fused("Rank-10 factorisation", 10_000_000)


def _work(launch: Launch) -> Counter[str]:
    if launch.kernel == "add_runs":  # its loops follow the indices, so only its bytes are known
        return Counter({"bytes": sum(buffer.nbytes for buffer in launch.buffers())})
    issued, nbytes = count(launch)
    return Counter(
        {
            "instructions": issued.total(),
            "FP64": sum(issued[name] for name in _FP64),
            "global loads": issued["LDG"],
            "loads and stores": sum(issued[name] for name in ("LDG", "STG", "LDS", "STS")),
            "bytes": nbytes,
        }
    )


def print_bounds(case: Case) -> None:
    work: dict[str, Counter[str]] = {}
    blocks: dict[str, int] = {}
    walked: dict[tuple[object, ...], Counter[str]] = {}  # batches of equal size do equal work
    for launch in case.launches:
        if (
            key := (launch.kernel, launch.groups, *(b.nbytes for b in launch.buffers()))
        ) not in walked:
            walked[key] = _work(launch)
        work.setdefault(launch.kernel, Counter()).update(walked[key])
        blocks.setdefault(launch.kernel, launch.groups)
    columns = ("instructions", "FP64", "global loads", "bytes")
    rows = []
    for kernel, amounts in work.items():
        seconds, bound = max((amounts[name] / rate, name) for name, rate in _RATES.items())
        figures = [amounts[name] / case.items for name in columns]
        rows.append([kernel, blocks[kernel], *figures, 1e3 * seconds, bound])
    sums = (sum(row[column] for row in rows) for column in range(2, 7))
    header = ["Kernel", "Blocks", "Instructions", "FP64", "Global loads", "Bytes", "ms", "Bound by"]
    print_table(case.title, header, [*rows, ["all", "", *sums, ""]])


if __name__ == "__main__":
    for case in cases():
        print_bounds(case)

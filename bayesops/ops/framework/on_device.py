"""Run a fused op on a GPU, after checking it there against the CPU kernel."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import cycle
from typing import TYPE_CHECKING

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.compile.mode import Mode

from bayesops._gpu.device import Array, DeviceError
from bayesops._gpu.memory import Origin
from bayesops._gpu.recording import Recording
from bayesops._gpu.registry import get_runtime
from bayesops.ops.framework.data import Source
from bayesops.ops.framework.replay import Replayer, Step

if TYPE_CHECKING:
    from bayesops.ops.framework.base import FusedOp

_TOLERANCES = {"float32": 1e-3, "float64": 1e-9}  # relative to an output's largest entry


@dataclass(frozen=True)
class Launches:
    """How an op runs on CUDA and OpenCL: what `FusedOp.gpu_launches` returns."""

    # From (op, runtime, *inputs) to the outputs, all on the device. It only queues work, and
    # which work depends on the shapes alone, so that it can be recorded.
    run: Callable[..., Sequence[Array]]
    # For the positions of inputs such as indices: a function that refuses bad values on the host.
    guards: Mapping[int, Callable[[np.ndarray], None]] = field(default_factory=dict)
    # The first-use check takes small positive inputs. These set some lengths, and replace the
    # inputs that must be otherwise, given (op, arrays, rng).
    example_lengths: Mapping[str, int] = field(default_factory=dict)
    adapt_example: Callable[..., None] = lambda op, arrays, rng: None


def _guard(launches: Launches, arrays: Sequence[np.ndarray]) -> None:
    for position, refuse_bad in launches.guards.items():
        refuse_bad(arrays[position])


def launch(
    op: FusedOp, arrays: Sequence[np.ndarray], origins: Sequence[Origin]
) -> tuple[np.ndarray, ...]:
    """The plain path: Python uploads what has changed, launches each kernel, and waits."""
    launches = op.gpu_launches()
    _guard(launches, arrays)
    return get_runtime(op.device).call(partial(launches.run, op), arrays, origins)


class Recorded:
    """The path without Python: the data stay on the card, and each step is a CUDA graph."""

    def __init__(
        self, op: FusedOp, sources: Sequence[Source], arrays: Sequence[np.ndarray]
    ) -> None:
        op.check_shapes([array.shape for array in arrays])
        self._launches = op.gpu_launches()
        _guard(self._launches, arrays)
        data = [n for n, source in enumerate(sources) if source is not Source.PARAMETER]
        function = partial(self._launches.run, op)
        self._recording = Recording(get_runtime(op.device), function, arrays, data)

    def load(self, arrays: Sequence[np.ndarray], changed: Sequence[int]) -> None:
        _guard(self._launches, arrays)
        self._recording.load(arrays, changed)

    def new_step(self, arrays: Sequence[np.ndarray]) -> Step:
        lane = self._recording.new_lane(arrays)
        return Step(lane.staging, lane.outputs, lane.times_run, lane.launch)

    def close(self) -> None:
        self._recording.close()


def _example(op: FusedOp) -> list[np.ndarray]:
    """Small inputs for the first-use check."""
    launches, rng = op.gpu_launches(), np.random.default_rng(0)
    lengths, others = dict(launches.example_lengths), cycle((3, 4, 5))
    shapes = [
        [a if isinstance(a, int) else lengths.setdefault(a, next(others)) for a in axes]
        for axes in op.input_axes().values()
    ]
    arrays = [rng.uniform(0.1, 1.0, shape) for shape in shapes]
    launches.adapt_example(op, arrays, rng)
    return arrays


def _on_cpu(op: FusedOp, arrays: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
    """The outputs in float64. An op that only GPUs use has a formula made of CPU ops."""
    op = op.on_cpu_in_float64()
    try:
        op.cpu_kernel()
    except NotImplementedError:
        inputs = [pt.tensor(dtype=array.dtype, shape=array.shape) for array in arrays]
        mode = Mode(linker="py", optimizer=None)
        formula = pytensor.function(inputs, op.formula(*inputs), mode, on_unused_input="ignore")
        return formula(*arrays)
    return op.run(*arrays)


def _on_gpu(op: FusedOp, arrays: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
    """The outputs, by the path that a sampler's steps will take."""
    gpu = get_runtime(op.device)
    if not gpu.device.records_graphs:
        return launch(op, arrays, [Origin(("example", n)) for n in range(len(arrays))])
    sources = [Source.PARAMETER] * len(arrays)
    ranks = [array.ndim for array in arrays], op.output_ranks()
    replayer = Replayer(sources, ranks, partial(Recorded, op, sources))
    try:
        # Other values first, or a graph that did nothing would pass on its rehearsal's results.
        gpu.check_status(replayer.run([np.zeros_like(array) for array in arrays])[0])
        status, outputs = replayer.run(arrays)
        gpu.check_status(status)
        return outputs
    finally:
        replayer.give_up_memory()


@cache
def compare_with_cpu(op: FusedOp, dtypes: tuple[str, ...]) -> float:
    """Run one small case on the op's device and on the CPU. Return the gap, or raise."""
    example = _example(op)
    arrays = [array.astype(dtype) for array, dtype in zip(example, dtypes, strict=True)]
    # The example's own dtypes, since each further one would cost another compilation.
    widened = [array.astype(like.dtype) for array, like in zip(arrays, example, strict=True)]
    pairs = zip(_on_gpu(op, arrays), _on_cpu(op, widened), strict=True)
    largest = 0.0
    for position, (found, expected) in enumerate(pairs):
        if not op.computes(position):
            continue
        gap = np.inf
        if found.shape == expected.shape:
            # The example may lie outside the domain of a user's formula.
            counts = np.isfinite(found) | np.isfinite(expected)
            found, expected = found[counts], expected[counts]
            gap = np.abs(found - expected).max(initial=0) / np.abs(expected).max(initial=0.1)
        if not gap <= _TOLERANCES[found.dtype.name]:
            raise DeviceError(
                f"{type(op).__name__} in {found.dtype} gives wrong results on {op.device} "
                f"({get_runtime(op.device).device.description}): on a small test case it differs "
                f"from the CPU by {gap:.1e} of the largest value. Update the driver or use "
                'device="cpu", and report this with the output of `bayesops doctor`.'
            )
        largest = max(largest, float(gap))
    return largest

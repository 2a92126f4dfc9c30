"""Run a fused op on a GPU, after checking it there against the CPU kernel.

The `gpu.py` beside an op's module has `run(op, gpu, *arrays)`, which takes and returns arrays on
the device. It may also have:

- `validate(op, *arrays)`, which refuses bad values before they are uploaded;
- `EXAMPLE_LENGTHS` and `adapt_example(op, arrays, rng)`, if not any small positive inputs will do
  for that check.
"""

import hashlib
from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib import import_module
from itertools import cycle
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.compile.mode import Mode
from pytensor.graph import Apply, Constant
from pytensor.graph.traversal import graph_inputs

from bayesops._gpu.device import DeviceError
from bayesops._gpu.memory import Origin
from bayesops._gpu.registry import get_runtime
from bayesops.ops._nutpie import Mailbox
from bayesops.ops._shapes import check_shapes

_TOLERANCES = {"float32": 1e-3, "float64": 1e-9}  # relative to an output's largest entry


@cache
def _launches(op: Any) -> Any:
    name = f"{type(op).__module__.rpartition('.')[0]}.gpu"
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        if error.name != name:
            raise
        raise DeviceError(f'{type(op).__name__} has no GPU kernel. Pass device="cpu".') from None


def _run(
    op: Any, arrays: Sequence[np.ndarray], origins: Sequence[Origin]
) -> tuple[np.ndarray, ...]:
    launches = _launches(op)
    if hasattr(launches, "validate"):
        launches.validate(op, *arrays)
    return get_runtime(op.device).call(partial(launches.run, op), arrays, origins)


def _example(op: Any) -> list[np.ndarray]:
    launches, rng = _launches(op), np.random.default_rng(0)
    lengths, others = dict(getattr(launches, "EXAMPLE_LENGTHS", {})), cycle((3, 4, 5))
    shapes = [
        [a if isinstance(a, int) else lengths.setdefault(a, next(others)) for a in axes]
        for axes in op.input_axes().values()
    ]
    arrays = [rng.uniform(0.1, 1.0, shape) for shape in shapes]
    if hasattr(launches, "adapt_example"):
        launches.adapt_example(op, arrays, rng)
    return arrays


def _on_cpu(op: Any, arrays: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
    """The outputs in float64. An op that only GPUs use has a formula made of CPU ops."""
    op = op.with_props(device="cpu")
    # Counts too: every further dtype would cost another compilation.
    arrays = [
        array.astype(np.float64) if array.dtype.kind == "f" or name == "counts" else array
        for name, array in zip(op.input_axes(), arrays, strict=True)
    ]
    try:
        op.cpu_kernel()
    except NotImplementedError:
        inputs = [pt.tensor(dtype=array.dtype, shape=array.shape) for array in arrays]
        mode = Mode(linker="py", optimizer=None)
        formula = pytensor.function(inputs, op.formula(*inputs), mode, on_unused_input="ignore")
        return formula(*arrays)
    return op.run(*arrays)


@cache
def compare_with_cpu(op: Any, dtypes: tuple[str, ...]) -> float:
    """Run one small case on the op's device and on the CPU. Return the gap, or raise."""
    arrays = [array.astype(dtype) for array, dtype in zip(_example(op), dtypes, strict=True)]
    outputs = _run(op, arrays, [Origin(("example", n)) for n in range(len(arrays))])
    largest = 0.0
    wanted = getattr(op, "wanted", ())
    for position, (found, expected) in enumerate(zip(outputs, _on_cpu(op, arrays), strict=True)):
        if not found.ndim and wanted[position : position + 1] == (False,):
            continue  # a scalar cannot be left empty, so it may hold anything
        gap = np.inf
        if found.shape == expected.shape:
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


def run(op: Any, arrays: Sequence[np.ndarray]) -> tuple[np.ndarray, ...]:
    """Compute the outputs, knowing nothing of the graph that the arrays come from."""
    compare_with_cpu(op, tuple(array.dtype.name for array in arrays))
    return _run(op, arrays, [Origin(name) for name in op.input_axes()])


def _origin(name: str, variable: Any) -> Origin:
    if isinstance(variable, Constant):
        return Origin(hashlib.sha256(np.ascontiguousarray(variable.data)).hexdigest(), fixed=True)
    # Nodes that read the same data share its place on the device, and others keep apart.
    sources = {root.name for root in graph_inputs([variable]) if root.name}
    return Origin((name, *sorted(sources)))


class NodeCall:
    """One node of a compiled graph. Its constants go to the device once and are never reread."""

    def __init__(self, node: Apply) -> None:
        self._op = node.op
        self._checked_shapes: list[tuple[int, ...]] = []
        self.origins = list(map(_origin, node.op.input_axes(), node.inputs))
        self._mailbox = Mailbox()
        # Now, while errors reach the user directly and before a sampler starts its threads.
        compare_with_cpu(node.op, tuple(variable.dtype for variable in node.inputs))

    def __call__(self, *arrays: np.ndarray) -> tuple[np.ndarray, ...]:
        shapes = [array.shape for array in arrays]
        if shapes != self._checked_shapes:
            check_shapes(self._op.input_axes(), shapes)
            self._checked_shapes = shapes
        return _run(self._op, arrays, self.origins)

    def from_sampler(self, *arrays: np.ndarray) -> tuple[np.ndarray, ...]:
        """A call whose errors would be swallowed. After one, the chains run out at once."""
        try:
            if self._mailbox.error:
                raise DeviceError("Stopped after an earlier error.")
            return self(*arrays)
        except Exception as error:
            self._mailbox.post(error)
            raise


def make_thunk(node: Apply, storage_map: Any, compute_map: Any) -> Callable[[], None]:
    """The node as the C and Python linkers run it."""
    call = NodeCall(node)
    inputs = [storage_map[variable] for variable in node.inputs]
    outputs = [storage_map[variable] for variable in node.outputs]
    computed = [compute_map[variable] for variable in node.outputs] if compute_map else []

    def thunk() -> None:
        arrays = (np.asarray(c[0], v.dtype) for c, v in zip(inputs, node.inputs, strict=True))
        for cell, output in zip(outputs, call(*arrays), strict=True):
            cell[0] = output
        for flag in computed:
            flag[0] = True

    vars(thunk).update(inputs=inputs, outputs=outputs, lazy=False)
    return thunk

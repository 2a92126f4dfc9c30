"""One node of a compiled graph, with what it keeps from one step to the next."""

from __future__ import annotations

import hashlib
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from pytensor.graph import Apply, Constant, Variable
from pytensor.graph.traversal import graph_inputs

from bayesops._cpu.replay import publish
from bayesops._gpu.memory import Origin
from bayesops._gpu.registry import get_runtime
from bayesops.ops.framework import on_device
from bayesops.ops.framework.data import Source, holders_of, source_of
from bayesops.ops.framework.replay import Replayer, Step
from bayesops.ops.framework.snapshots import Place

if TYPE_CHECKING:
    from bayesops.ops.framework.base import FusedOp

# PyTensor's linkers keep each variable's value, or whether it is computed, in a list of one item.
type Cell = list[object]
type Cells = Mapping[Variable, Cell]

# Equal nodes share compiled code, so they share one of these.
_calls: dict[int, NodeCall] = {}
_creating = threading.Lock()


class _Remembered:
    """The outputs of a CPU node that depends on data alone."""

    def __init__(self, op: FusedOp, arrays: Sequence[np.ndarray]) -> None:
        self._op = op
        self._outputs = op.check_and_run(*arrays)

    def load(self, arrays: Sequence[np.ndarray], changed: Sequence[int]) -> None:
        for output, new in zip(self._outputs, self._op.run(*arrays), strict=True):
            output[...] = new

    def new_step(self, arrays: Sequence[np.ndarray]) -> Step:
        return Step({}, self._outputs, np.zeros(1, np.int64))

    def close(self) -> None:
        pass


def _sources(node: Apply) -> list[Source]:
    sources = [source_of(variable) for variable in node.inputs]
    if node.op.device != "cpu":
        for position in node.op.gpu_launches().guards:
            if sources[position] is Source.PARAMETER:
                sources[position] = Source.DATA  # so that Python sees each new value
    return sources


def keeps_state(node: Apply) -> bool:
    """Whether it runs on a GPU, or remembers its outputs until its data change."""
    if node.op.device != "cpu":
        return True
    # A node of constants alone is being folded.
    sources = set(_sources(node)) - {Source.CONSTANT} if node.op.is_remembered else set()
    return bool(sources) and Source.PARAMETER not in sources


def _origin(name: str, variable: Variable) -> Origin:
    if isinstance(variable, Constant):
        digest = hashlib.sha256(np.ascontiguousarray(variable.data)).hexdigest()
        return Origin((digest, variable.data.shape), version=0)
    # Nodes that read the same data share its place on the device, and others keep apart.
    sources = {root.name for root in graph_inputs([variable]) if root.name}
    return Origin((name, *sorted(sources)))


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def token_of(op: FusedOp, *details: object) -> int:
    """A number that names the op, and is the same in every process."""
    return int(digest(op.identity(), details)[:15], 16)


class NodeCall:
    """Runs a node that keeps state: by replaying a prepared step, or else launch by launch."""

    def __init__(
        self, op: FusedOp, sources: list[Source], origins: list[Origin], token: int
    ) -> None:
        self.op, self.token, self._origins = op, token, origins
        self._checked_shapes: list[tuple[int, ...]] = []
        self._gpu = None if op.device == "cpu" else get_runtime(op.device)
        prepare = (
            partial(on_device.Recorded, op, sources) if self._gpu else partial(_Remembered, op)
        )
        self.replayer = Replayer(sources, (op.input_ranks(), op.output_ranks()), prepare)
        publish(token, self.replayer.table)
        self.replays = self._gpu is None or self._gpu.device.records_graphs
        if self._gpu and self.replays:
            self._gpu.memory.borrowers.append(self.replayer.give_up_memory)

    @staticmethod
    def of(node: Apply) -> NodeCall:
        op, sources = node.op, _sources(node)
        dtypes = tuple(variable.dtype for variable in node.inputs)
        if op.device != "cpu":
            # Now, while errors reach the user directly and before a sampler starts its threads.
            op.check_device(dtypes)
        origins = list(map(_origin, op.input_axes(), node.inputs))
        token = token_of(op, dtypes, sources, origins)
        with _creating:
            for call in _calls.values():
                call.replayer.close_if_abandoned()
            if token not in _calls:
                _calls[token] = NodeCall(op, sources, origins, token)
        _calls[token].replayer.serve(holders_of(node))
        return _calls[token]

    def __call__(self, *arrays: np.ndarray, status: int = 0) -> tuple[np.ndarray, ...]:
        """`status` is the driver's, if compiled code has tried this step already."""
        if not self.replays:
            return self._launch(arrays)
        if not status:
            status, outputs = self.replayer.run(arrays)
        if status:
            get_runtime(self.op.device).check_status(status)
        return outputs

    def _launch(self, arrays: Sequence[np.ndarray]) -> tuple[np.ndarray, ...]:
        shapes = [array.shape for array in arrays]
        if shapes != self._checked_shapes:
            self.op.check_shapes(shapes)
            self._checked_shapes = shapes
        origins = list(self._origins)
        for n, source in enumerate(self.replayer.sources):
            if source is Source.FROZEN:
                origins[n] = Origin(origins[n].key, version=Place.of(arrays[n]))
        return on_device.launch(self.op, arrays, origins)


def _after_fork() -> None:
    global _creating
    _creating = threading.Lock()
    for call in _calls.values():
        call.replayer.after_fork(keep_steps=call.op.device == "cpu")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def make_thunk(node: Apply, storage_map: Cells, compute_map: Cells | None) -> Callable[[], None]:
    """The node as the C and Python linkers run it."""
    call = NodeCall.of(node)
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

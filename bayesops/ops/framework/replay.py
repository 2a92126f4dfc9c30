"""Prepare a node's step once for each set of data, so that compiled code can repeat it."""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from bayesops._cpu import replay
from bayesops._seals import Snapshot
from bayesops.ops.framework.data import Source

_MOST_PREPARATIONS = 8  # for one node; each is for other data or other shapes


class Step(NamedTuple):
    """Where a step takes its parameters and leaves its results, and how it is launched."""

    staging: dict[int, np.ndarray]  # by the input's position
    outputs: Sequence[np.ndarray]
    times_run: np.ndarray
    launch: tuple[int, ...] = (0,) * (replay.HEAD - replay.GRAPH)


class Preparation(Protocol):
    """What a node has made of one set of data."""

    def load(self, arrays: Sequence[np.ndarray], changed: Sequence[int]) -> None:
        """Take new values for some of the inputs. Their shapes are the same as before."""

    def new_step(self, arrays: Sequence[np.ndarray]) -> Step:
        """A step that can run beside the others."""

    def close(self) -> None: ...


@dataclass(eq=False)
class _Entry:
    preparation: Preparation
    shapes: list[tuple[int, ...]]
    snapshots: dict[int, Snapshot]
    steps: dict[int, Step] = field(default_factory=dict)  # by row

    def is_current(self) -> bool:
        return all(snapshot.is_current[0] for snapshot in self.snapshots.values())


class Replayer:
    """Owns the table that `_cpu/replay.py` reads. Python runs only if no row serves a call."""

    def __init__(
        self,
        sources: Sequence[Source],
        ranks: tuple[Sequence[int], Sequence[int]],
        prepare: Callable[[Sequence[np.ndarray]], Preparation],
    ) -> None:
        self.sources, self._prepare, (inputs, outputs) = sources, prepare, ranks
        self._counts = len(inputs), len(outputs)
        layouts = sum(rank * len(self.described(n)) for n, rank in enumerate(inputs))
        self.shapes_at = replay.HEAD + replay.INPUT_WORDS * len(inputs) + 2 * len(outputs) + layouts
        self.width = self.shapes_at + sum(outputs)
        self.table = np.zeros((replay.ROWS, self.width), np.int64)
        self._entries: list[_Entry] = []  # from the oldest
        self._steps: dict[int, Step] = {}
        self._growing: _Entry | None = None
        self._lock = threading.RLock()  # a new step may need the memory of this node's old ones

    def described(self, position: int) -> tuple[str, ...]:
        """What a call says of an input. A parameter is contiguous, and a constant is known."""
        varying = {Source.CONSTANT: (), Source.PARAMETER: ("shape",)}
        return varying.get(self.sources[position], ("shape", "strides"))

    def run(self, arrays: Sequence[np.ndarray]) -> tuple[int, tuple[np.ndarray, ...]]:
        """The driver's status, and the outputs."""
        arrays = [
            np.asarray(array, order="C") if source is Source.PARAMETER else array
            for array, source in zip(arrays, self.sources, strict=True)
        ]
        call = np.array([*(a.ctypes.data for a in arrays), *self._layouts(arrays)], np.int64)
        while not (row := replay.claim(self.table.ctypes.data, self.width, call, *self._counts)):
            with self._lock:
                if row := self._add_step(arrays):
                    break
            time.sleep(1e-4)  # every row is in use
        outputs = tuple(np.empty(like.shape, like.dtype) for like in self._steps[row].outputs)
        targets = np.array([output.ctypes.data for output in outputs], np.int64)
        return replay.finish(row, call, len(arrays), targets), outputs

    def _layouts(self, arrays: Sequence[np.ndarray]) -> list[int]:
        parts = (getattr(a, name) for n, a in enumerate(arrays) for name in self.described(n))
        return [number for part in parts for number in part]

    def _rows(self) -> range:
        start = self.table.ctypes.data
        return range(start, start + self.table.nbytes, self.table.strides[0])

    def _add_step(self, arrays: Sequence[np.ndarray]) -> int:
        """A row for this call, which is held."""
        shapes = [array.shape for array in arrays]
        alike = [entry for entry in self._entries if entry.shapes == shapes]
        changes = {
            entry: [n for n, snapshot in entry.snapshots.items() if not snapshot.matches(arrays[n])]
            for entry in alike
        }
        found = next((entry for entry in alike if not changes[entry]), None)
        for entry in alike if found is None else ():
            wanted_elsewhere = any(s.is_of_another(arrays[n]) for n, s in entry.snapshots.items())
            if not wanted_elsewhere and self._hold(entry):
                return self._reload(entry, arrays, changes[entry])

        for entry in tuple(self._entries):
            if not entry.is_current() and self._hold(entry):
                self._close(entry)
        self._growing = found
        try:
            return self._grow(found, arrays)
        finally:
            self._growing = None

    def _grow(self, found: _Entry | None, arrays: Sequence[np.ndarray]) -> int:
        if len(self._steps) == replay.ROWS and not self._close_one():
            return 0
        if found is None and len(self._entries) >= _MOST_PREPARATIONS:
            self._close_one()
        entry = found or self._new_entry(arrays)
        try:
            step = entry.preparation.new_step(arrays)
        except BaseException:
            if found is None:
                entry.preparation.close()
            raise
        row = next(row for row in self._rows() if row not in self._steps)
        self._steps[row] = entry.steps[row] = step
        self._write(row, entry, arrays)
        if found is None:
            self._entries.append(entry)
        return row

    def _snapshot(self, arrays: Sequence[np.ndarray], position: int) -> Snapshot:
        return Snapshot(arrays[position], moves=self.sources[position] is Source.DERIVED)

    def _new_entry(self, arrays: Sequence[np.ndarray]) -> _Entry:
        preparation = self._prepare(arrays)
        snapshots = {
            n: self._snapshot(arrays, n)
            for n, source in enumerate(self.sources)
            if source in (Source.DATA, Source.DERIVED) and arrays[n].size
        }
        return _Entry(preparation, [array.shape for array in arrays], snapshots)

    def _reload(self, entry: _Entry, arrays: Sequence[np.ndarray], changed: list[int]) -> int:
        """New data of the old shapes keep the old steps."""
        entry.snapshots |= {n: self._snapshot(arrays, n) for n in changed}
        try:
            entry.preparation.load(arrays, changed)
        except BaseException:
            self._close(entry)
            raise
        first, *others = entry.steps
        for row in entry.steps:
            self._write(row, entry, arrays)
        for row in others:
            replay.change_state(row, replay.HELD, replay.READY)
        return first

    def _write(self, row: int, entry: _Entry, arrays: Sequence[np.ndarray]) -> None:
        step = entry.steps[row]
        words = [replay.HELD, step.times_run.ctypes.data, *step.launch]
        for n, array in enumerate(arrays):
            fields = [0] * replay.INPUT_WORDS
            if snapshot := entry.snapshots.get(n):
                fields[replay.IS_CURRENT] = snapshot.is_current.ctypes.data
                fields[replay.ADDRESS] = snapshot.address
                if (copy := snapshot.copy) is not None:
                    fields[replay.COPY], fields[replay.NBYTES] = copy.ctypes.data, copy.nbytes
                    fields[replay.FIRST_BYTE] = snapshot.first_byte
            elif n in step.staging:
                fields[replay.STAGING] = step.staging[n].ctypes.data
                fields[replay.NBYTES] = array.nbytes
            words += fields
        words += (number for out in step.outputs for number in (out.ctypes.data, out.nbytes))
        words += (*self._layouts(arrays), *(n for out in step.outputs for n in out.shape))
        self.table[self._rows().index(row)] = words

    def _hold(self, entry: _Entry) -> bool:
        """Claim all of an entry's rows, or none."""
        held = [row for row in entry.steps if replay.change_state(row, replay.READY, replay.HELD)]
        for row in held if len(held) < len(entry.steps) else ():
            replay.change_state(row, replay.HELD, replay.READY)
        return len(held) == len(entry.steps)

    def _close(self, entry: _Entry) -> None:
        self._entries.remove(entry)
        for row in entry.steps:
            del self._steps[row]
        entry.preparation.close()

    def _close_one(self) -> bool:
        for entry in sorted(self._entries, key=_Entry.is_current):
            if entry is not self._growing and self._hold(entry):
                self._close(entry)
                return True
        return False

    def give_up_memory(self) -> bool:
        """Close one idle preparation, if there is one. It never waits."""
        if not self._lock.acquire(blocking=False):
            return False
        try:
            return self._close_one()
        finally:
            self._lock.release()

    def after_fork(self, keep_steps: bool) -> None:
        self._lock = threading.RLock()
        if not keep_steps:
            self.table[:, replay.STATE] = replay.HELD
            # The parent's buffers must not be freed here.
            self._inherited, self._entries, self._steps = self._entries, [], {}

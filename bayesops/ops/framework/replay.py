"""Prepare a node's step once for each set of data, so that compiled code can repeat it."""

import threading
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from bayesops._cpu import replay
from bayesops.ops.framework.data import Source
from bayesops.ops.framework.snapshots import Copy, Place

# Each is for other data or other shapes, and may hold a copy of the data.
_MOST_PREPARATIONS = 8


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
    snapshots: dict[int, Copy | Place]
    steps: dict[int, Step] = field(default_factory=dict)  # by row

    def changed(self, arrays: Sequence[np.ndarray]) -> list[int]:
        return [n for n, snapshot in self.snapshots.items() if not snapshot.matches(arrays[n])]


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
        self._data_sets: set[tuple[int, ...]] = set()  # the ids of each one's holders
        self._is_abandoned = False
        self._lock = threading.RLock()  # a new step may need the memory of this node's old ones

    def serve(self, holders: Sequence[object]) -> None:
        """Keep room for one more set of data, for as long as these objects live."""
        key = tuple(map(id, holders))
        if holders and key not in self._data_sets:
            self._data_sets.add(key)
            for holder in holders:
                weakref.finalize(holder, self._forget, key).atexit = False

    def _forget(self, key: tuple[int, ...]) -> None:
        self._data_sets.discard(key)
        # Nothing is closed yet: the collector may call this in the middle of a device's work.
        self._is_abandoned = not self._data_sets

    def close_if_abandoned(self) -> None:
        """Free the copies of data whose holders have all gone."""
        while self._is_abandoned and self.give_up_memory():
            pass
        self._is_abandoned = False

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
        changes = {entry: entry.changed(arrays) for entry in self._entries}
        found = next((e for e in self._entries if e.shapes == shapes and not changes[e]), None)
        of_other_data = [entry for entry in self._entries if changes[entry]]
        # With one for every set of data already, the oldest is likely of data that are gone.
        is_full = len(of_other_data) >= max(len(self._data_sets), 1)
        if found is None and is_full and (old := next(filter(self._hold, of_other_data), None)):
            if old.shapes == shapes:
                return self._reload(old, arrays, changes[old])
            self._close(old)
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

    def _snapshot(self, arrays: Sequence[np.ndarray], position: int) -> Copy | Place:
        array = arrays[position]
        return Place.of(array) if self.sources[position] is Source.FROZEN else Copy(array)

    def _new_entry(self, arrays: Sequence[np.ndarray]) -> _Entry:
        preparation = self._prepare(arrays)
        snapshots = {
            n: self._snapshot(arrays, n)
            for n, source in enumerate(self.sources)
            if source in (Source.FROZEN, Source.DATA) and arrays[n].size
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
        self._entries.remove(entry)
        self._entries.append(entry)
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
            snapshot = entry.snapshots.get(n)
            if isinstance(snapshot, Place):
                fields[replay.ADDRESS] = snapshot.address
            elif isinstance(snapshot, Copy):
                fields[replay.COPY] = snapshot.bytes.ctypes.data
                fields[replay.NBYTES] = snapshot.bytes.size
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
        if len(held) == len(entry.steps):
            return True
        for row in held:
            replay.change_state(row, replay.HELD, replay.READY)
        return False

    def _close(self, entry: _Entry) -> None:
        self._entries.remove(entry)
        for row in entry.steps:
            del self._steps[row]
        entry.preparation.close()

    def _close_one(self) -> bool:
        for entry in self._entries:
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

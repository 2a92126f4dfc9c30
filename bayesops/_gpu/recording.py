"""Record a function of device arrays as graphs, which a sampler's threads launch without Python.

The data go to the device once, and all chains share them. Each chain that runs at the same time
as others gets a `Lane`.
"""

import copy
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import cast

import numpy as np
from numpy.typing import DTypeLike

from bayesops._gpu.device import Array, Buffer, Queue
from bayesops._gpu.memory import Memory, Origin, as_bytes
from bayesops._gpu.runtime import Runtime, ceil_div

_ALIGNMENT = 256  # bytes, as the driver's own allocations have


@dataclass(eq=False)
class Lane:
    """A recorded graph with its own stream and scratch memory.

    It has one page-locked buffer for its parameters and one for its results.
    """

    queue: Queue
    staging: dict[int, np.ndarray]  # each parameter's bytes, by its position
    outputs: list[np.ndarray]
    launch: tuple[int, ...]
    buffers: list[Array]
    cost: Counter[str]  # of one step
    times_run: np.ndarray = field(default_factory=lambda: np.zeros(1, np.int64))

    def work_done(self) -> Counter[str]:
        return Counter({name: n * int(self.times_run[0]) for name, n in self.cost.items()})


class _ReplayingMemory:
    """Stands in for the memory, and gives a function's second run the results that its first got.

    So nothing is allocated or uploaded while a graph is recorded.
    """

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._results: deque[object] = deque()
        self.is_replaying = False

    def _call[T](self, method: Callable[..., T], *arguments: object) -> T:
        if self.is_replaying:
            return cast(T, self._results.popleft())
        result = method(*arguments)
        self._results.append(result)
        return result

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        return self._call(self._memory.empty, shape, dtype)

    def workspace(self) -> Array:
        return self._call(self._memory.workspace)

    def upload(self, values: np.ndarray, origin: Origin) -> Array:
        return self._call(self._memory.upload, values, origin)

    def spare(self) -> int:
        return self._call(self._memory.spare)


class _Packed:
    """Arrays that lie end to end, both on the device and in page-locked memory."""

    def __init__(self, gpu: Runtime, arrays: Sequence[Array | np.ndarray]) -> None:
        spans = (_ALIGNMENT * ceil_div(array.nbytes, _ALIGNMENT) for array in arrays)
        self._starts = [0, *accumulate(spans)]
        size = self._starts[-2] + arrays[-1].nbytes if arrays else 0
        self._device, self._arrays = gpu.device, arrays
        self.on_device = gpu.empty((size,), np.uint8)
        self.on_host = gpu.device.allocate_host(max(size, 1))[:size]

    def buffers(self) -> Iterator[Buffer | None]:
        for array, start in zip(self._arrays, self._starts, strict=False):
            yield self._device.part_of(self.on_device.buffer, start) if array.size else None

    def host_bytes(self) -> Iterator[np.ndarray]:
        for array, start in zip(self._arrays, self._starts, strict=False):
            yield self.on_host[start : start + array.nbytes]


class Recording:
    """`function(gpu, *arrays)` for arrays of these shapes. `data` lists those that stay."""

    def __init__(
        self,
        gpu: Runtime,
        function: Callable[..., Sequence[Array]],
        arrays: Sequence[np.ndarray],
        data: Sequence[int],
    ) -> None:
        self._gpu, self._function = gpu, function
        self._lanes: list[Lane] = []
        with gpu.turn():
            self._data = {n: gpu.empty(arrays[n].shape, arrays[n].dtype) for n in data}
            self._send(arrays, data)
            self._buffers = gpu.memory.keep()

    def _send(self, arrays: Sequence[np.ndarray], positions: Sequence[int]) -> None:
        sources = {n: as_bytes(arrays[n]) for n in positions if arrays[n].size}
        for n, source in sources.items():
            self._gpu.device.write(self._data[n].buffer, source)
            self._gpu.totals["bytes uploaded"] += source.size
        self._gpu.device.synchronize()  # the lanes' streams do not wait for this one

    def load(self, arrays: Sequence[np.ndarray], changed: Sequence[int]) -> None:
        """Replace some of the data, while no lane runs."""
        with self._gpu.turn():
            self._send(arrays, changed)

    def new_lane(self, arrays: Sequence[np.ndarray]) -> Lane:
        with self._gpu.turn():
            for kept in (self._buffers, *(lane.buffers for lane in self._lanes)):
                self._gpu.memory.count_as_held(kept)
            queue = self._gpu.device.new_queue()
            try:
                with self._gpu.device.using(queue):
                    lane = self._record(queue, arrays)
            except BaseException:
                queue.close()
                raise
            self._lanes.append(lane)
            self._gpu.lanes.add(lane)
            return lane

    def _record(self, queue: Queue, arrays: Sequence[np.ndarray]) -> Lane:
        gpu, device = self._gpu, self._gpu.device
        positions = [n for n in range(len(arrays)) if n not in self._data]
        sent = _Packed(gpu, [arrays[n] for n in positions])
        staging = dict(zip(positions, sent.host_bytes(), strict=True))
        placed = dict(self._data)
        for n, buffer in zip(positions, sent.buffers(), strict=True):
            staging[n][:] = as_bytes(arrays[n])
            placed[n] = Array(buffer, arrays[n].shape, arrays[n].dtype)
        replaying_gpu, memory = copy.copy(gpu), _ReplayingMemory(gpu.memory)
        replaying_gpu.memory = cast(Memory, memory)

        def run() -> Sequence[Array]:
            if sent.on_host.size:
                device.write(sent.on_device.buffer, sent.on_host)
            return self._function(replaying_gpu, *(placed[n] for n in range(len(arrays))))

        # A first run loads the kernels, plans the transforms and finds the scratch memory.
        outputs = run()
        device.synchronize()

        # From now on, outputs are computed straight into their places in one buffer.
        read_apart, moved = [], {}
        for position, output in enumerate(outputs):
            if output.size and (array := gpu.memory.withdraw(output)):
                moved[position] = array
            elif output.size:
                read_apart.append(position)  # an input, or an earlier output again
        fetched = _Packed(gpu, outputs)
        for position, place in enumerate(fetched.buffers()):
            if position in moved:
                moved[position].buffer = place
        host_bytes = list(fetched.host_bytes())
        memory.is_replaying = True

        def step() -> None:
            results = run()
            if fetched.on_host.size:
                device.read(fetched.on_device.buffer, fetched.on_host)
            for position in read_apart:
                device.read(results[position].buffer, host_bytes[position])

        # Counted in this run, since the first may close other lanes, which adds theirs.
        launches = gpu.totals["launches"]
        launch = queue.record(step)
        launches = gpu.totals["launches"] - launches
        gpu.totals["launches"] -= 2 * launches  # the lane counts its own
        cost = Counter({"launches": launches, "waits": 1})
        cost["bytes uploaded"] = sum(part.size for part in staging.values())
        cost["bytes downloaded"] = sum(part.size for part in host_bytes)
        results = [
            part.view(output.dtype).reshape(output.shape)
            for part, output in zip(host_bytes, outputs, strict=True)
        ]
        return Lane(queue, staging, results, launch, gpu.memory.keep(), cost)

    def close(self) -> None:
        """Give the memory back, while no lane runs."""
        with self._gpu.locked():
            for lane in self._lanes:
                self._gpu.totals.update(lane.work_done())
                self._gpu.lanes.remove(lane)
                lane.queue.close()
                self._buffers += lane.buffers
            self._gpu.memory.take_back(self._buffers)
            self._lanes, self._buffers, self._data = [], [], {}

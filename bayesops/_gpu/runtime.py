"""The plain host path: upload, launch and download, with one wait for each call."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import DTypeLike

from bayesops._gpu.device import FULL_CARD, GROUP, Array, Buffer, Device, DeviceError
from bayesops._gpu.memory import Memory, Origin
from bayesops._gpu.source import Source

_MOST_GROUPS = 2**31 - 1


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def groups_for(count: int) -> int:
    """How many groups a kernel with `FOR_EACH(i, count)` should get."""
    return min(ceil_div(count, GROUP), 2**20)


def groups_for_sum(count: int) -> int:
    """Fewer groups, for such a kernel if each group also leaves a sum."""
    return min(ceil_div(count, GROUP), 2 * FULL_CARD)


class Kernels:
    """The kernels of one source, as attributes: `kernels.name(groups, *arguments)`."""

    def __init__(self, device: Device, source: Source, totals: Counter[str]) -> None:
        self._device = device
        self._source = source
        self._totals = totals
        self._program = device.compile(source.text())

    def launch_by_name(
        self, kernel: str, groups: int, arguments: Mapping[str, Array | float | None]
    ) -> None:
        """Give a kernel those of the arguments that it has a parameter for."""
        values = (arguments[parameter.name] for parameter in self._source.parameters(kernel))
        getattr(self, kernel)(groups, *values)

    def __getattr__(self, name: str) -> Callable[..., None]:
        if name.startswith("_"):
            raise AttributeError(name)
        parameters = self._source.parameters(name)
        dtypes = [np.dtype(p.dtype) if p.dtype else None for p in parameters]
        scalar_types = [None if p.is_array else np.dtype(p.dtype).type for p in parameters]
        launcher = self._device.launcher(self._program, name, scalar_types)

        def launch(groups: int, *arguments: Array | float | None) -> None:
            values: list[Buffer | float | None] = []
            for parameter, dtype, value in zip(parameters, dtypes, arguments, strict=True):
                if not parameter.is_array or value is None:
                    values.append(value)
                elif isinstance(value, Array) and (dtype is None or value.dtype == dtype):
                    values.append(value.buffer)
                else:
                    found = value.dtype if isinstance(value, Array) else repr(value)
                    raise TypeError(f"{name} takes {parameter}, but got {found}.")
            if groups > _MOST_GROUPS:
                raise DeviceError(f"{name} needs {groups} groups; the limit is {_MOST_GROUPS}.")
            if groups:
                launcher(groups, values)
                self._totals["launches"] += 1

        setattr(self, name, launch)
        return launch


class _CountsItsWork(Protocol):
    def work_done(self) -> Counter[str]: ...


class Runtime:
    """A device with its memory and kernels. Threads take turns, a whole call at a time."""

    def __init__(self, name: str, device: Device) -> None:
        self.name = name
        self.device = device
        self.totals: Counter[str] = Counter()  # launches, waits, allocations and bytes so far
        self.memory = Memory(device, self.totals)
        self._kernels: dict[Source, Kernels] = {}
        self._staging = np.empty(0, np.uint8)
        self.lanes: set[_CountsItsWork] = set()  # the recorded graphs, which Python does not launch
        self._lock = threading.RLock()

    def work_done(self) -> Counter[str]:
        return sum((lane.work_done() for lane in tuple(self.lanes)), self.totals.copy())

    @contextmanager
    def _as_device_errors(self) -> Iterator[None]:
        try:
            yield
        except self.device.errors as error:
            raise DeviceError(
                f"{self.name} ({self.device.description}) failed: {error}. Restart Python, since "
                "a device may not recover, and run `bayesops doctor`."
            ) from error

    def check_status(self, status: int) -> None:
        with self._as_device_errors():
            self.device.check_status(status)

    @contextmanager
    def locked(self) -> Iterator[None]:
        with self._as_device_errors(), self._lock, self.device.activated():
            yield

    @contextmanager
    def turn(self) -> Iterator[None]:
        """One call's use of the device, at whose end the memory that it was lent is free."""
        with self.locked():
            succeeded = False
            try:
                yield
                succeeded = True
            finally:
                if not succeeded:
                    with suppress(*self.device.errors):
                        self.device.synchronize()  # queued work may still use the buffers
                self.memory.release(succeeded)

    def call(
        self,
        function: Callable[..., Sequence[Array]],
        inputs: Sequence[np.ndarray],
        origins: Sequence[Origin] | None = None,
    ) -> tuple[np.ndarray, ...]:
        """Return `function(self, *inputs)`, which takes and gives arrays on the device."""
        origins = origins or [Origin(position) for position in range(len(inputs))]
        with self.turn():
            return self._download(function(self, *map(self.memory.upload, inputs, origins)))

    def empty(self, shape: Sequence[int], dtype: DTypeLike) -> Array:
        """An uninitialised array, which lasts until the end of the call."""
        return self.memory.empty(tuple(shape), dtype)

    def partials(self, wanted: Sequence[bool], *values: Array) -> list[Array]:
        """An array like each value, with length 0 along every axis if it is not wanted."""
        return [
            self.empty(value.shape if is_wanted else [0] * len(value.shape), value.dtype)
            for is_wanted, value in zip(wanted, values, strict=True)
        ]

    def table(self, rows: tuple[tuple[int, ...], ...]) -> Array:
        """A few whole numbers for a kernel to read, sent to the device once."""
        return self.memory.upload(np.array(rows, np.int64), Origin(rows, version=0))

    def kernels(self, path: Path, real: np.dtype, **macros: int | str) -> Kernels:
        """The kernels of a file, compiled on first use."""
        source = Source(path, f"float{8 * real.itemsize}", tuple(macros.items()))
        if not (kernels := self._kernels.get(source)):
            kernels = self._kernels[source] = Kernels(self.device, source, self.totals)
        return kernels

    def _download(self, arrays: Sequence[Array]) -> tuple[np.ndarray, ...]:
        """Copies into ordinary memory would each wait, so all pass through one staging area."""
        spans = [8 * ceil_div(array.nbytes, 8) for array in arrays]
        if self._staging.size < sum(spans):
            self._staging = self.device.allocate_host(sum(spans))
        views, start = [], 0
        for array, span in zip(arrays, spans, strict=True):
            view = self._staging[start : start + array.nbytes]
            if array.size:
                self.device.read(array.buffer, view)
                self.totals["bytes downloaded"] += view.size
            views.append(view.view(array.dtype).reshape(array.shape))
            start += span
        self.device.synchronize()
        self.totals["waits"] += 1
        return tuple(np.array(view) for view in views)

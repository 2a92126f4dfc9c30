"""Device memory: buffers that are reused, and inputs that stay on the device between calls."""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from bayesops._bytes import same_bytes
from bayesops._gpu.device import Array, Buffer, Device, DeviceError

_MOST_IDLE_BUFFERS = 128
_MOST_RESIDENTS = 128
_LEAST_WORKSPACE, _FULL_WORKSPACE = 2**14, 2**25  # bytes that cuBLAS needs, and that it advises


class Origin(NamedTuple):
    """Where an input comes from. Given a `version`, it changes only when that does."""

    key: Hashable
    version: Hashable = None


@dataclass(slots=True)
class _Resident:
    """An input that stays on the device between calls."""

    array: Array
    host_copy: np.ndarray | None = None  # the bytes that the device holds, unless it has a version
    version: Hashable = None


def as_bytes(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _format_bytes(nbytes: int) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if nbytes >= size:
            return f"{nbytes / size:.1f} {unit}"
    return f"{nbytes} bytes"


class Memory:
    """Lends buffers to one call at a time, and frees the least recently used when short."""

    def __init__(self, device: Device, totals: Counter[str]) -> None:
        self._device = device
        self._totals = totals
        self._allocated = 0
        # Each of these is ordered from the least to the most recently used.
        self._idle: list[Array] = []
        self._residents: dict[Hashable, _Resident] = {}
        # Each of these can be asked to give back memory that it has kept, and says if it did.
        self.borrowers: list[Callable[[], bool]] = []
        # What the call in progress holds.
        self._held = 0
        self._lent: list[Array] = []
        self._inputs: dict[Hashable, _Resident] = {}
        self._workspace: Array | None = None

    def spare(self) -> int:
        """The most that the call in progress could still allocate."""
        return self._device.capacity - self._held

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        """An uninitialised array that lasts until `release`."""
        array = self._give_buffer(Array(None, shape, np.dtype(dtype)))
        self._lent.append(array)
        return array

    def workspace(self) -> Array:
        """Scratch for a library, which all its work in one call shares."""
        if self._workspace is None:
            nbytes = min(max(self.spare() // 8, _LEAST_WORKSPACE), _FULL_WORKSPACE)
            self._workspace = self.empty((nbytes,), np.uint8)
        return self._workspace

    def upload(self, values: np.ndarray, origin: Origin) -> Array:
        """The values on the device. They are sent only if it does not hold them already.

        An input without a version is compared byte for byte: its address says nothing about an
        array that was changed in place.
        """
        layout = Array(None, values.shape, values.dtype)
        if not values.size:
            return layout
        key = (origin.key, values.shape, values.dtype)
        resident = self._inputs.get(key)
        if not resident and (resident := self._residents.pop(key, None)):
            self._held += layout.nbytes
        resident = self._inputs[key] = resident or _Resident(self._give_buffer(layout))
        if origin.version is not None and origin.version == resident.version:
            return resident.array

        source = as_bytes(values)
        resident.version = origin.version
        if origin.version is not None:
            resident.host_copy = None
        else:
            if resident.host_copy is None:
                resident.host_copy = self._device.allocate_host(source.size)
            elif same_bytes(source, resident.host_copy):
                return resident.array
            resident.host_copy[:] = source
            source = resident.host_copy
        self._device.write(resident.array.buffer, source)
        self._totals["bytes uploaded"] += source.size
        return resident.array

    def withdraw(self, view: Array) -> Array | None:
        """Take a buffer back early, if `view` shows all of a lent array. Returns that array."""
        buffer = view.buffer
        array = next((a for a in self._lent if a.buffer is buffer and a.size == view.size), None)
        if array:
            self._lent.remove(array)
            self._idle.append(Array(buffer, array.shape, array.dtype))
            self._held -= array.nbytes
            array.buffer = None
        return array

    def count_as_held(self, arrays: list[Array]) -> None:
        """The call in progress also needs these, which were kept earlier."""
        self._held += sum(array.nbytes for array in arrays)

    def keep(self) -> list[Array]:
        """Take all that the call in progress holds out of the pool, until `take_back`."""
        kept = [*self._lent, *(resident.array for resident in self._inputs.values())]
        self._lent, self._inputs = [], {}
        return kept

    def take_back(self, arrays: list[Array]) -> None:
        self._idle += (array for array in arrays if array.size)

    def release(self, succeeded: bool) -> None:
        """End a call. After a failure, nobody knows which of its uploads arrived."""
        self._idle += (array for array in reversed(self._lent) if array.size)
        if succeeded:
            self._residents |= self._inputs
        else:
            self._idle += (resident.array for resident in self._inputs.values())
        self._held, self._lent, self._inputs, self._workspace = 0, [], {}, None
        while len(self._residents) > _MOST_RESIDENTS:
            self._retire_oldest_resident()
        while len(self._idle) > _MOST_IDLE_BUFFERS:
            self._free_oldest()

    def _give_buffer(self, layout: Array) -> Array:
        """Reuse an idle buffer of the array's size, or allocate one."""
        nbytes = layout.nbytes
        if not nbytes:
            return layout
        if nbytes > min(self.spare(), self._device.largest_buffer):
            raise self._out_of_memory(layout)
        for position in reversed(range(len(self._idle))):
            if self._idle[position].nbytes == nbytes:
                layout.buffer = self._idle.pop(position).buffer
                break
        else:
            layout.buffer = self._allocate(layout)
        self._held += nbytes
        return layout

    def _allocate(self, layout: Array) -> Buffer:
        nbytes = layout.nbytes
        while self._allocated + nbytes > self._device.capacity and self._free_oldest():
            pass
        try:
            buffer = self._device.allocate(nbytes)
        except MemoryError:
            # All at once: PyCUDA runs the garbage collector on every failure.
            if not self._free_oldest():
                raise self._out_of_memory(layout, "Other programs hold the rest. ") from None
            while self._free_oldest():
                pass
            return self._allocate(layout)
        self._allocated += nbytes
        self._totals["allocations"] += 1
        return buffer

    def _retire_oldest_resident(self) -> None:
        self._idle.append(self._residents.pop(next(iter(self._residents))).array)

    def _free_oldest(self) -> bool:
        if not self._idle and self._residents:
            self._retire_oldest_resident()
        while not self._idle and any(give_back() for give_back in self.borrowers):
            pass
        if not self._idle:
            return False
        self._allocated -= self._idle.pop(0).nbytes
        return True

    def _out_of_memory(self, layout: Array, note: str = "") -> DeviceError:
        device, what = self._device, f"a {layout.dtype} array of shape {layout.shape}"
        if layout.dtype == np.uint8:
            what = "a buffer for the op's parameters, results or scratch"
        return DeviceError(
            f"Out of memory on {device.description}: {what} "
            f"needs {_format_bytes(layout.nbytes)}, on top of "
            f"{_format_bytes(self._held)} for the op's other arrays. The device "
            f"offers {_format_bytes(device.capacity)} in all, and at most "
            f"{_format_bytes(min(device.largest_buffer, device.capacity))} for one array. {note}"
            'Use float32, minibatches or device="cpu".'
        )

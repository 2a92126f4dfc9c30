"""Tell whether an array is still the one that some result was computed from."""

from dataclasses import dataclass, field

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.lib.stride_tricks import as_strided

from bayesops._bytes import same_bytes


@dataclass(frozen=True)
class Place:
    """Where a frozen array lies. It holds the array, so that no other can get that address."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    array: np.ndarray = field(compare=False)

    @classmethod
    def of(cls, array: np.ndarray) -> "Place":
        return cls(array.ctypes.data, array.shape, array.strides, array)

    def matches(self, array: np.ndarray) -> bool:
        return self == Place.of(array)


class Copy:
    """The bytes of an array that may change."""

    def __init__(self, array: np.ndarray) -> None:
        self._layout = array.shape, array.strides
        self.first_byte = byte_bounds(array)[0] - array.ctypes.data  # negative for a reversed view
        self.bytes = _spanned_bytes(array).copy()

    def matches(self, array: np.ndarray) -> bool:
        layout = array.shape, array.strides
        return layout == self._layout and same_bytes(self.bytes, _spanned_bytes(array))


def _spanned_bytes(array: np.ndarray) -> np.ndarray:
    """All memory from the array's lowest entry to its highest, whatever its strides."""
    start, stop = byte_bounds(array)
    reversed_axes = tuple(axis for axis, stride in enumerate(array.strides) if stride < 0)
    ascending = np.flip(array, reversed_axes) if reversed_axes else array
    entries = as_strided(ascending, ((stop - start) // array.itemsize,), (array.itemsize,))
    return entries.view(np.uint8)

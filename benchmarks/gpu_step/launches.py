"""Find what an op launches on a card, with a device that only takes notes."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from bayesops._gpu.device import Device, Launcher
from bayesops._gpu.runtime import Runtime
from bayesops.ops.framework.base import FusedOp

_SPACING = 2**40  # between the buffers' addresses


class Buffer(NamedTuple):
    address: int
    nbytes: int


class Launch(NamedTuple):
    source: str
    kernel: str
    groups: int
    scalar_types: Sequence[type | None]
    arguments: Sequence[Buffer | float | None]

    def buffers(self) -> list[Buffer]:
        return [value for value in self.arguments if isinstance(value, Buffer)]

    def words(self) -> list[bytes]:
        """The arguments, as the kernel receives them."""
        values = (a.address if isinstance(a, Buffer) else a or 0 for a in self.arguments)
        pairs = zip(self.scalar_types, values, strict=True)
        return [struct.pack("<d" if kind is np.float64 else "<q", value) for kind, value in pairs]


class _Notes(Device):
    description = "an H100, on paper"
    capacity = largest_buffer = 70 * 10**9
    errors = ()

    def __init__(self) -> None:
        self.launches: list[Launch] = []
        self._buffers = 0

    def allocate(self, nbytes: int) -> Buffer:
        self._buffers += 1
        return Buffer(self._buffers * _SPACING, nbytes)

    def write(self, buffer: Buffer, source: np.ndarray) -> None:
        pass

    def read(self, buffer: Buffer, target: np.ndarray) -> None:
        pass

    def synchronize(self) -> None:
        pass

    def compile(self, source: str) -> str:
        return source

    def launcher(self, program: str, name: str, scalar_types: Sequence[type | None]) -> Launcher:
        return lambda groups, arguments: self.launches.append(
            Launch(program, name, groups, scalar_types, arguments)
        )


def paper_runtime() -> Runtime:
    """Its `device.launches` lists what it was asked to run."""
    return Runtime("cuda:0", _Notes())


def launches_of(op: FusedOp, *inputs: tuple[Sequence[int], DTypeLike]) -> list[Launch]:
    """For inputs of these shapes and dtypes."""
    gpu = paper_runtime()
    op.gpu_launches().run(op, gpu, *(gpu.empty(*layout) for layout in inputs))
    return gpu.device.launches

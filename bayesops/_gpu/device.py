"""What the host path needs from a back end."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol

import numpy as np

if TYPE_CHECKING:
    import pyopencl
    from pycuda import driver

GROUP = 256  # threads in a group: a block in CUDA, and a work-group in OpenCL
FULL_CARD = 1024  # groups that keep the largest cards busy; fixed, so that sums keep one order

type Buffer = driver.DeviceAllocation | pyopencl.Buffer | int  # an int is an address in CUDA
type Program = driver.Module | pyopencl.Program
type Launcher = Callable[[int, Sequence[Buffer | float | None]], None]  # groups, and arguments
Transform = Literal["forward", "inverse", "real_forward", "real_inverse"]


class DeviceError(RuntimeError):
    """A GPU cannot be used, has failed, or disagrees with the CPU.

    The message says what to install or change. Nothing falls back to the CPU by itself.

    Examples
    --------
    >>> import numpy as np
    >>> import bayesops as bo
    >>> try:
    ...     spectrum = bo.ops.rfft(np.ones(8), device="cuda:99")
    ... except bo.DeviceError:
    ...     print("That card cannot be used.")
    That card cannot be used.
    """


class Array:
    """A C-contiguous array in device memory. An empty one has no buffer."""

    __slots__ = ("buffer", "dtype", "nbytes", "shape", "size")

    def __init__(self, buffer: Buffer | None, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.buffer = buffer
        self.shape = shape
        self.dtype = dtype
        self.size: int = math.prod(shape)
        self.nbytes: int = self.size * dtype.itemsize

    @property
    def address(self) -> int:
        """Where it starts in a CUDA card's memory."""
        return 0 if self.buffer is None else int(self.buffer)

    def reshape(self, *shape: int) -> "Array":
        assert math.prod(shape) == self.size, (self.shape, shape)
        return Array(self.buffer, shape, self.dtype)


class Matrices(NamedTuple):
    """Matrices inside an array. Steps count elements, and the row or the column step is 1."""

    array: Array
    row_step: int
    column_step: int = 1
    batch_step: int = 0
    start: int = 0

    @property
    def T(self) -> "Matrices":
        return self._replace(row_step=self.column_step, column_step=self.row_step)


class Product(NamedTuple):
    """`out = left @ right` for each of `batch` matrices, or `+=` with `accumulate`."""

    left: Matrices
    right: Matrices
    out: Matrices  # its column step is 1
    rows: int
    columns: int
    depth: int
    batch: int = 1
    accumulate: bool = False


class MatmulLibrary(Protocol):
    def multiply(self, product: Product, workspace: Array) -> None: ...


class FFTLibrary(Protocol):
    def transform(
        self,
        kind: Transform,
        length: int,
        source: Array,
        target: Array,
        workspace: Callable[[int], Array],
    ) -> None: ...


class Queue(Protocol):
    """An in-order queue that runs beside the device's others."""

    def record(self, work: Callable[[], None]) -> tuple[int, ...]:
        """Make a graph of what `work` queues. Returns the words that `_cpu/replay.py` needs."""

    def close(self) -> None: ...


class Device(ABC):
    """One card with an in-order queue. Copies and launches return before they are done."""

    description: str
    capacity: int  # bytes that may be allocated in all
    largest_buffer: int
    errors: tuple[type[Exception], ...]  # what its driver and libraries raise
    matmul_library: MatmulLibrary | None = None
    fft_library: FFTLibrary | None = None
    records_graphs = False  # if so, it implements `new_queue` and the methods below that

    def activated(self) -> AbstractContextManager[None]:
        """Let this thread use the device. Every other method is called inside it."""
        return nullcontext()

    @abstractmethod
    def allocate(self, nbytes: int) -> Buffer:
        """Return a buffer, which is freed with its last reference, or raise MemoryError."""

    def allocate_host(self, nbytes: int) -> np.ndarray:
        """Bytes on the host that the device copies to and from at full speed."""
        return np.empty(nbytes, np.uint8)

    @abstractmethod
    def write(self, buffer: Buffer, source: np.ndarray) -> None: ...

    @abstractmethod
    def read(self, buffer: Buffer, target: np.ndarray) -> None: ...

    @abstractmethod
    def synchronize(self) -> None: ...

    @abstractmethod
    def compile(self, source: str) -> Program:
        """Build a program, or load it from the disk cache."""

    @abstractmethod
    def launcher(
        self, program: Program, name: str, scalar_types: Sequence[type | None]
    ) -> Launcher:
        """A kernel of the program. A type of None marks a buffer, which may itself be None."""

    def new_queue(self) -> Queue:
        raise NotImplementedError

    def using(self, queue: Queue) -> AbstractContextManager[None]:
        """Send copies, launches and the libraries' work to another queue."""
        raise NotImplementedError

    def part_of(self, buffer: Buffer, start: int) -> Buffer:
        """A buffer that begins so many bytes into another, and lasts as long as that one."""
        raise NotImplementedError

    def check_status(self, status: int) -> None:
        """Raise one of `errors` for the status of a graph that failed."""
        raise NotImplementedError

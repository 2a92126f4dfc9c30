"""The CUDA adapter, through PyCUDA. Nothing that it uses calls nvcc."""

import os
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

import numpy as np

from bayesops._gpu import cuda_graphs, nvrtc
from bayesops._gpu.cuda_libraries import load_cublas, load_cufft
from bayesops._gpu.device import GROUP, Buffer, Device, DeviceError, Launcher, Queue

try:
    from pycuda import driver
except ImportError as error:
    if "libcuda" in str(error):
        raise DeviceError(
            f'device="cuda" needs NVIDIA\'s driver ({error}). Install it, or use device="cpu".'
        ) from error
    raise DeviceError(f'device="cuda" needs PyCUDA ({error}). {nvrtc.INSTALL_HINT}') from error

_NON_BLOCKING = 1  # a stream that does not wait for other libraries' work on the default stream


def list_devices() -> list[str]:
    try:
        driver.init()
        cards = [driver.Device(index) for index in range(driver.Device.count())]
        if cards:
            return [_describe(card) for card in cards]
        reason = "the driver lists none"
    except driver.Error as error:
        reason = str(error)
    raise DeviceError(
        f"PyCUDA found no usable card ({reason}). Check `nvidia-smi` and CUDA_VISIBLE_DEVICES, "
        'or use device="cpu".'
    )


def _architecture(card: driver.Device) -> int:
    major, minor = card.compute_capability()
    return 10 * major + minor


def _describe(card: driver.Device) -> str:
    return f"{card.name()}, sm_{_architecture(card)}"


def open_device(index: int) -> Device:
    try:
        return CudaDevice(driver.Device(index))
    except driver.Error as error:
        raise DeviceError(f"cuda:{index} cannot be opened: {error}") from error


def _wants_graphs() -> bool:
    setting = os.environ.get("BAYESOPS_CUDA_GRAPHS") or "1"
    if setting not in ("0", "1"):
        raise DeviceError(
            f"BAYESOPS_CUDA_GRAPHS is {setting!r}. Set it to 0 for plain PyCUDA launches, or to 1."
        )
    return setting == "1"


class _Queue:
    """A stream with its own cuBLAS and cuFFT, whose work areas no other stream may share."""

    def __init__(self, context: driver.Context) -> None:
        self._context = context
        self.stream = driver.Stream(_NON_BLOCKING)
        self.cublas, self.cufft = load_cublas(self.stream.handle), load_cufft(self.stream.handle)
        self.errors = [library.error for library in (self.cublas, self.cufft) if library]
        self._graph = 0

    def record(self, work: Callable[[], None]) -> tuple[int, ...]:
        self._graph = cuda_graphs.record(self.stream.handle, work)
        return self._graph, self._context.handle, self.stream.handle, *cuda_graphs.step_functions()

    def close(self) -> None:
        # After a fault, every call fails. That fault has been reported already.
        with suppress(driver.Error, cuda_graphs.GraphError, *self.errors):
            self.stream.synchronize()
            if self._graph:
                cuda_graphs.destroy(self._graph)
            for library in (self.cublas, self.cufft):
                if library:
                    library.close()
        del self.stream  # PyCUDA destroys it now, while the context is active


class CudaDevice(Device):
    def __init__(self, card: driver.Device) -> None:
        self.records_graphs = _wants_graphs()
        self.description = _describe(card)
        self._architecture = _architecture(card)
        nvrtc.require_support(self._architecture, driver.get_driver_version())
        # The primary context is the one that cuBLAS, cuFFT, PyTorch and JAX use too.
        self._context = card.retain_primary_context()
        self._unused_host_memory: deque[driver.PagelockedHostAllocation] = deque()
        with self.activated():
            queue = _Queue(self._context)
            self._stream = queue.stream
            self.matmul_library, self.fft_library = queue.cublas, queue.cufft
            if queue.cublas:
                queue.cublas.start()  # now, so that its memory is not counted as free
            free, _ = driver.mem_get_info()
        self.capacity = self.largest_buffer = free * 9 // 10
        self.errors = (driver.Error, cuda_graphs.GraphError, *queue.errors)

    @contextmanager
    def activated(self) -> Iterator[None]:
        # Samplers call from threads of their own, and one that ends with a context pushed aborts.
        self._context.push()
        try:
            yield
            while self._unused_host_memory:
                self._unused_host_memory.popleft().free()
        finally:
            driver.Context.pop()

    def allocate(self, nbytes: int) -> driver.DeviceAllocation:
        try:
            return driver.mem_alloc(nbytes)
        except driver.MemoryError as error:
            raise MemoryError from error

    def allocate_host(self, nbytes: int) -> np.ndarray:
        # Its last view may go on a sampler's thread, outside the context, where PyCUDA would leak
        # it. So `activated` frees it. The memoryview makes NumPy's views hold `array` itself.
        owner = driver.pagelocked_empty(nbytes, np.uint8)
        array = np.asarray(memoryview(owner))
        weakref.finalize(array, self._unused_host_memory.append, owner.base).atexit = False
        return array

    def write(self, buffer: Buffer, source: np.ndarray) -> None:
        # The driver has taken its own copy of memory that is not page-locked when this returns.
        driver.memcpy_htod_async(buffer, source, self._stream)

    def read(self, buffer: Buffer, target: np.ndarray) -> None:
        driver.memcpy_dtoh_async(target, buffer, self._stream)

    def synchronize(self) -> None:
        self._stream.synchronize()

    def compile(self, source: str) -> driver.Module:
        return driver.module_from_buffer(nvrtc.cached_cubin(source, self._architecture))

    def launcher(
        self, program: driver.Module, name: str, scalar_types: Sequence[type | None]
    ) -> Launcher:
        struct_codes: dict[type | None, str] = {None: "P", np.int64: "q", np.float64: "d"}
        function = program.get_function(name).prepare([struct_codes[kind] for kind in scalar_types])

        def launch(groups: int, arguments: Sequence[Buffer | float | None]) -> None:
            values = (0 if value is None else value for value in arguments)
            function.prepared_async_call((groups, 1, 1), (GROUP, 1, 1), self._stream, *values)

        return launch

    def new_queue(self) -> _Queue:
        return _Queue(self._context)

    @contextmanager
    def using(self, queue: Queue) -> Iterator[None]:
        assert isinstance(queue, _Queue)
        before = self._stream, self.matmul_library, self.fft_library
        self._stream = queue.stream
        self.matmul_library = self.matmul_library and queue.cublas
        self.fft_library = self.fft_library and queue.cufft
        try:
            yield
        finally:
            self._stream, self.matmul_library, self.fft_library = before

    def part_of(self, buffer: Buffer, start: int) -> int:
        return int(buffer) + start

    def check_status(self, status: int) -> None:
        cuda_graphs.check(status, "A step's CUDA graph")

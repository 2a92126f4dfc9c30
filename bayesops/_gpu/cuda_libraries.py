"""cuBLAS and cuFFT on PyCUDA's buffers, through NVIDIA's nvmath bindings."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from types import ModuleType

import numpy as np

from bayesops._gpu.device import Array, DeviceError, Matrices, Product, Transform

_MOST_PLANS = 64
_PLAIN, _TRANSPOSED = 0, 1
_FORWARD, _INVERSE = -1, 1
# cuFFT's name for each transform, in float32 and in float64.
_FFT_TYPES = {
    "forward": ("C2C", "Z2Z"),
    "inverse": ("C2C", "Z2Z"),
    "real_forward": ("R2C", "D2Z"),
    "real_inverse": ("C2R", "Z2D"),
}


@cache
def _bindings(name: str) -> ModuleType | None:
    """The bindings of a library, or None if either is not installed."""
    try:
        bindings = import_module(f"nvmath.bindings.{name}")
        from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib
    except ImportError:
        return None
    try:
        load_nvidia_dynamic_lib(name)
    except DynamicLibNotFoundError:
        return None
    return bindings


def load_cublas(stream: int) -> "CuBLAS | None":
    bindings = _bindings("cublas")
    return CuBLAS(bindings, stream) if bindings else None


def load_cufft(stream: int) -> "CuFFT | None":
    bindings = _bindings("cufft")
    return CuFFT(bindings, stream) if bindings else None


def _transpose_of(matrices: Matrices, rows: int, columns: int) -> tuple[int, int, int, int]:
    """How column-major cuBLAS reads the transpose: operation, address, leading and batch steps."""
    array = matrices.array
    address = array.address + matrices.start * array.dtype.itemsize
    # Along an axis of length one the step is arbitrary, but cuBLAS checks it all the same.
    if matrices.column_step == 1 and (matrices.row_step >= columns or rows == 1):
        return _PLAIN, address, max(matrices.row_step, columns), matrices.batch_step
    return _TRANSPOSED, address, max(matrices.column_step, rows), matrices.batch_step


class CuBLAS:
    def __init__(self, bindings: ModuleType, stream: int) -> None:
        self.error: type[Exception] = bindings.cuBLASError
        self._bindings = bindings
        self._stream = stream
        self._handle = 0

    def start(self) -> None:
        """A handle takes tens of megabytes, so a stream gets one only if it needs it."""
        if self._handle:
            return
        try:
            self._handle = self._bindings.create()
            self._bindings.set_stream(self._handle, self._stream)
        except self.error as error:
            raise DeviceError(
                f"cuBLAS is installed but does not start ({error}). Check that the card has free "
                "memory, and that the driver is no older than cuBLAS."
            ) from error

    def close(self) -> None:
        if self._handle:
            self._bindings.destroy(self._handle)

    def multiply(self, product: Product, workspace: Array) -> None:
        """Row-major `left @ right` is column-major `right.T @ left.T`."""
        self.start()
        # Without one, cuBLAS would record allocations of its own in a graph.
        self._bindings.set_workspace(self._handle, workspace.address, workspace.nbytes)
        rows, columns, depth = product.rows, product.columns, product.depth
        right_operation, *right = _transpose_of(product.right, depth, columns)
        left_operation, *left = _transpose_of(product.left, rows, depth)
        _, *out = _transpose_of(product.out, rows, columns)
        dtype = product.out.array.dtype
        factors = np.array([1, product.accumulate], dtype)
        alpha, beta = factors.ctypes.data, factors[1:].ctypes.data
        precision = "s" if dtype == np.float32 else "d"
        getattr(self._bindings, f"{precision}gemm_strided_batched_64")(
            *(self._handle, right_operation, left_operation, columns, rows, depth),
            *(alpha, *right, *left, beta, *out, product.batch),
        )


class CuFFT:
    def __init__(self, bindings: ModuleType, stream: int) -> None:
        self.error: type[Exception] = bindings.cuFFTError
        self._bindings = bindings
        self._stream = stream
        self._plans: dict[tuple[str, int, int], tuple[int, int]] = {}  # the most recent is last

    def transform(
        self,
        kind: Transform,
        length: int,
        source: Array,
        target: Array,
        workspace: Callable[[int], Array],
    ) -> None:
        """Transform each row, without normalising. It may overwrite the source."""
        single, double = _FFT_TYPES[kind]
        name = double if source.dtype == np.float64 else single
        key = (name, length, source.shape[0])
        found = self._plans.pop(key) if key in self._plans else self._plan(*key)
        plan, work_bytes = self._plans[key] = found
        if work_bytes:
            self._bindings.set_work_area(plan, workspace(work_bytes).address)
        direction = {"forward": [_FORWARD], "inverse": [_INVERSE]}.get(kind, [])
        execute = getattr(self._bindings, f"exec_{name.lower()}")
        execute(plan, source.address, target.address, *direction)

    def close(self) -> None:
        while self._plans:
            self._bindings.destroy(self._plans.popitem()[1][0])

    def _plan(self, name: str, length: int, batch: int) -> tuple[int, int]:
        bindings = self._bindings
        if len(self._plans) >= _MOST_PLANS:
            bindings.destroy(self._plans.pop(next(iter(self._plans)))[0])
        plan = bindings.create()
        try:
            bindings.set_auto_allocation(plan, 0)  # work areas come from our own memory
            half = length // 2 + 1
            read = half if name in _FFT_TYPES["real_inverse"] else length
            written = half if name in _FFT_TYPES["real_forward"] else length
            work_bytes = bindings.make_plan_many64(
                *(plan, 1, [length], [read], 1, read, [written], 1, written),
                *(bindings.Type[name], batch),
            )
            bindings.set_stream(plan, self._stream)
        except self.error:
            bindings.destroy(plan)
            raise
        return plan, work_bytes

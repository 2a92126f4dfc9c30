"""`bayesops doctor`: what is installed, and whether each GPU agrees with the CPU."""

import os
import platform
from collections.abc import Callable, Iterator
from functools import partial
from importlib import metadata

import pytensor
import pytensor.tensor as pt
from llvmlite import binding
from pytensor.graph.traversal import applys_between
from pytensor.tensor import TensorVariable

from bayesops import ops
from bayesops._caches import cache_folder
from bayesops._gpu.device import DeviceError
from bayesops._gpu.registry import BACK_ENDS, get_runtime, list_devices
from bayesops._version import __version__
from bayesops.ops.framework.base import FusedOp
from bayesops.ops.framework.device import resolve_device

_PACKAGES = ("pymc", "pytensor", "nutpie", "numba", "numpy", "scipy", "jax", "pyopencl", "pycuda")
_CUDA_PACKAGES = ("cuda-bindings", "nvidia-cuda-nvrtc", "nvidia-cuda-nvrtc-cu12", "nvmath-python")
_LIBRARIES_HINT = ' (the extra "cuda-libraries" or "cuda12-libraries" is faster)'
_VECTOR_FEATURES = ("sse4.2", "avx", "avx2", "fma", "avx512f", "neon", "sve")


def _negative_binomial(*parameters: TensorVariable, device: str) -> TensorVariable:
    return ops.mixture_logp(*parameters[:-1], dispersion=parameters[-1], device=device)


def _fixed_dispersion(*parameters: TensorVariable, device: str) -> TensorVariable:
    return ops.mixture_logp(*parameters, dispersion=0.1, device=device)


type _Op = Callable[..., TensorVariable | tuple[TensorVariable, ...]]

# A call of each op, and the number of axes of each of its arguments.
_CALLS: dict[str, tuple[_Op, tuple[int, ...]]] = {
    "mixture_logp, multinomial": (ops.mixture_logp, (2, 2, 2, 3, 2)),
    "mixture_logp, negative binomial": (_negative_binomial, (2, 2, 2, 3, 3, 1)),
    "mixture_logp, fixed dispersion": (_fixed_dispersion, (2, 2, 2, 3, 3)),
    "gaussian_mixture_logp": (ops.gaussian_mixture_logp, (2, 1, 2, 3)),
    "gaussian_rbf": (ops.gaussian_rbf, (3, 2, 1, 0)),
    "local_response_norm": (partial(ops.local_response_norm, size=3), (3,)),
    "affine_grid": (partial(ops.affine_grid, size=(1, 1, 2, 2)), (3,)),
    "grid_sample": (ops.grid_sample, (4, 4)),
    "fft, ifft": (ops.fft, (2, 2)),
    "rfft, irfft": (ops.rfft, (2,)),
    "convolve": (ops.convolve, (2, 1)),
    "circular_convolve": (ops.circular_convolve, (2, 1)),
    "laplacian_smooth": (ops.laplacian_smooth, (2, 0)),
    "compact_bilinear_pooling": (partial(ops.compact_bilinear_pooling, output_dim=6), (4, 4)),
}


def _line(label: str, text: str) -> None:
    print(f"  {label:<34}{text}", flush=True)


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _gaps(label: str, device: str, dtype: str) -> Iterator[float]:
    """How far the op, and its gradient, are from the CPU."""
    function, ranks = _CALLS[label]
    inputs = [pt.tensor(dtype=dtype, shape=(None,) * rank) for rank in ranks]
    result = function(*inputs, device=device)
    cost = (result[0] if isinstance(result, tuple) else result).sum()
    gradients = pytensor.grad(cost, inputs, disconnected_inputs="ignore")
    for node in applys_between(inputs, [cost, *gradients]):
        if isinstance(node.op, FusedOp) and node.op.device != "cpu":
            yield node.op.check_device(tuple(value.dtype for value in node.inputs))


def _check_device(name: str, description: str) -> bool:
    """Whether nothing went wrong; a device that is merely unsuitable passes."""
    print(f"\n{name}: {description}")
    try:
        device = get_runtime(name).device
    except DeviceError as error:
        print(f"  {error}")
        return not name.startswith("cuda")
    _line("memory", f"{device.capacity / 1e9:.1f} GB")
    _line("steps", "CUDA graphs" if device.records_graphs else "plain launches, from Python")
    hint = _LIBRARIES_HINT if name.startswith("cuda") else ""
    _line("matrix products", "cuBLAS" if device.matmul_library else f"own kernels{hint}")
    _line("Fourier transforms", "cuFFT" if device.fft_library else f"own kernels{hint}")
    print("  Largest relative gap to the CPU, in float32 and float64 (the first run compiles):")
    healthy = True
    for label in _CALLS:
        try:
            gaps = [max(_gaps(label, name, dtype)) for dtype in ("float32", "float64")]
            _line(label, "ok  " + "  ".join(f"{gap:.0e}" for gap in gaps))
        except DeviceError as error:
            _line(label, f"FAILED: {error}")
            healthy = False
    return healthy


def run_doctor() -> int:
    """Print the report. Return 1 if a device fails or BAYESOPS_DEVICE names none, else 0."""
    print(f"bayesops {__version__}")
    _line("python", f"{platform.python_version()} on {platform.platform()}")
    for package in (*_PACKAGES, *_CUDA_PACKAGES):
        _line(package, _version(package))
    _line("GPU kernel cache", str(cache_folder("kernels")))

    features = binding.get_host_cpu_features()
    print(f"\ncpu: {binding.get_host_cpu_name()}")
    _line("cores", str(os.cpu_count()))
    _line("vector features", " ".join(filter(features.get, _VECTOR_FEATURES)) or "none known")

    healthy = True
    for kind in BACK_ENDS:
        try:
            descriptions = list_devices(kind)
        except DeviceError as error:
            print(f"\n{kind}: not available\n  {error}")
            continue
        for index, description in enumerate(descriptions):
            healthy &= _check_device(f"{kind}:{index}", description)
    try:
        print(f"\nDefault device: {resolve_device(None)}")
    except (DeviceError, ValueError) as error:
        print(f"\nBAYESOPS_DEVICE cannot be used. {error}")
        healthy = False
    return 0 if healthy else 1

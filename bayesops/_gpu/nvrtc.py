"""Compile CUDA C with NVRTC, which needs neither a toolkit nor a driver."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from bayesops._caches import cache_folder, read_cached, write_cached
from bayesops._gpu.device import DeviceError

if TYPE_CHECKING:
    from cuda.bindings.nvrtc import nvrtcProgram

_EXTRAS = {12: "cuda12", 13: "cuda"}  # by CUDA's major release
_OLDEST_ARCHITECTURE = 60  # the first that adds float64 atomically
INSTALL_HINT = (
    'In the bayesops folder, run `pip install ".[cuda]"` if nvidia-smi shows CUDA 13 or later, and '
    '`pip install ".[cuda12]"` if it shows CUDA 12. Or use device="cpu".'
)
# NVIDIA's loader takes the newest release that is installed.
_REMOVE_13 = "First run `pip uninstall nvidia-cuda-nvrtc nvidia-cublas nvidia-cufft`."


def _install(release: int) -> str:
    extra = _EXTRAS[release]
    return (
        f'Install the "{extra}" extra, with `pip install ".[{extra}]"` in the bayesops folder, or '
        'use device="cpu".'
    )


def _call(function: str, *arguments: object, hint: str = INSTALL_HINT) -> list[Any]:
    """Call one of NVRTC's functions, and return what it gives after its status."""
    try:
        from cuda.bindings import nvrtc

        status, *results = getattr(nvrtc, function)(*arguments)
    except (ImportError, RuntimeError) as error:
        reason = str(error).partition("\n")[0]
        raise DeviceError(f'device="cuda" needs NVRTC ({reason}). {hint}') from error
    if status:
        raise DeviceError(f"{function} failed with {status.name}.")
    return results


def require_support(architecture: int, driver_version: int) -> None:
    """Raise unless this NVRTC makes code that a card, such as 90, and its driver can run.

    A driver, such as 12080 for CUDA 12.8, loads the machine code of its own major release and of
    earlier ones.
    """
    driver = f"The driver is for CUDA {driver_version // 1000}.{driver_version % 1000 // 10}"
    if driver_version // 1000 < min(_EXTRAS):
        raise DeviceError(
            f"{driver}, but bayesops needs CUDA {min(_EXTRAS)} or later. Update the driver, or use "
            'device="cpu".'
        )
    suitable = min(driver_version // 1000, max(_EXTRAS))
    major, minor = _call("nvrtcVersion", hint=_install(suitable))
    if major > driver_version // 1000:
        raise DeviceError(
            f"{driver}, and cannot load what NVRTC {major}.{minor} compiles. {_REMOVE_13} "
            f"{_install(suitable)}"
        )
    [supported] = _call("nvrtcGetSupportedArchs")
    if architecture < _OLDEST_ARCHITECTURE:
        raise DeviceError(
            f"This card is sm_{architecture}, but bayesops needs sm_{_OLDEST_ARCHITECTURE} or "
            'later. Use device="cpu".'
        )
    if architecture in supported:
        return
    if architecture < min(supported):
        fix = f"{_REMOVE_13} {_install(12)}"
    elif major < suitable:
        fix = _install(suitable)
    else:
        fix = f"Upgrade the package nvidia-cuda-nvrtc{'-cu12' if major == 12 else ''}."
    raise DeviceError(
        f"NVRTC {major}.{minor} compiles for sm_{min(supported)} to sm_{max(supported)}, but this "
        f"card is sm_{architecture}. {fix}"
    )


def _fetch(program: "nvrtcProgram", item: str) -> bytes:
    [size] = _call(f"nvrtcGet{item}Size", program)
    content = bytearray(size)
    _call(f"nvrtcGet{item}", program, content)
    return bytes(content)


def compile_cubin(source: str, architecture: int, flags: Sequence[str] = ()) -> tuple[bytes, str]:
    """Return the machine code and the compiler's log."""
    options = [flag.encode() for flag in (f"--gpu-architecture=sm_{architecture}", *flags)]
    [program] = _call("nvrtcCreateProgram", source.encode(), b"kernels.cu", 0, [], [])
    try:
        try:
            _call("nvrtcCompileProgram", program, len(options), options)
        except DeviceError as error:
            raise DeviceError(f"{error}\n{_log(program)}") from None
        return _fetch(program, "CUBIN"), _log(program)
    finally:
        _call("nvrtcDestroyProgram", program)


def _log(program: "nvrtcProgram") -> str:
    return _fetch(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")


def cached_cubin(source: str, architecture: int) -> bytes:
    """The machine code, kept on disk with its source beside it."""
    key = hashlib.sha256(repr((source, _call("nvrtcVersion"))).encode()).hexdigest()[:32]
    path = cache_folder("kernels") / f"{key}.sm_{architecture}.cubin"
    if cubin := read_cached(path):
        return cubin
    cubin, _ = compile_cubin(source, architecture)
    with suppress(OSError):
        path.with_suffix(".cu").write_text(source, encoding="utf-8")
    write_cached(path, cubin)
    return cubin

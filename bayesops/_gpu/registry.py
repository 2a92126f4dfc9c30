"""Find devices, open each once, and refuse them to a forked child."""

import ctypes
import os
import threading
from importlib import import_module
from types import ModuleType

from bayesops._gpu.device import DeviceError
from bayesops._gpu.runtime import Runtime

BACK_ENDS = ("cuda", "opencl")

_runtimes: dict[str, Runtime] = {}
_started: set[str] = set()  # back ends whose driver this process has loaded
_inherited: set[str] = set()  # those that a parent loaded before it forked
_lock = threading.Lock()


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()
    _inherited.update(_started)
    # Freeing the parent's buffers or queues, even at exit, could hang on the driver's lost threads.
    for runtime in _runtimes.values():
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(runtime))
    _runtimes.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def _back_end(kind: str) -> ModuleType:
    if kind in _inherited:
        raise DeviceError(
            f"This process was forked after its parent had used {kind}, and a GPU driver does not "
            'survive a fork. Pass mp_ctx="spawn" or cores=1 to pm.sample, or nuts_sampler="nutpie"'
            ', which uses threads. With multiprocessing, use the "spawn" start method.'
        )
    return import_module(f"bayesops._gpu.{kind}")


def list_devices(kind: str) -> list[str]:
    """Describe a back end's devices, or raise an error that says what to install."""
    descriptions = _back_end(kind).list_devices()
    _started.add(kind)
    return descriptions


def get_runtime(name: str) -> Runtime:
    """The runtime of "cuda:n" or "opencl:n"."""
    if runtime := _runtimes.get(name):
        return runtime
    kind, index = name.split(":")
    with _lock:
        if name not in _runtimes:
            found = list_devices(kind)
            if int(index) >= len(found):
                choices = ", ".join(f'"{kind}:{n}" ({text})' for n, text in enumerate(found))
                raise DeviceError(f"There is no device {name!r}. This machine has {choices}.")
            _runtimes[name] = Runtime(name, _back_end(kind).open_device(int(index)))
        return _runtimes[name]

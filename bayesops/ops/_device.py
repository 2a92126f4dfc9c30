"""Which device an op runs on."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from bayesops._gpu.registry import get_runtime

_default: ContextVar[str | None] = ContextVar("bayesops_device", default=None)


def resolve_device(device: str | None) -> str:
    """Return "cpu", "cuda:n" or "opencl:n", or raise if that device cannot be used."""
    if device is None:
        device = _default.get() or os.environ.get("BAYESOPS_DEVICE") or "cpu"
    if device == "cpu":
        return device
    match = re.fullmatch(r"(cuda|opencl)(?::(\d+))?", str(device))
    if not match:
        raise ValueError(
            f'Unknown device {device!r}. Pass "cpu", "cuda[:n]" or "opencl[:n]", '
            "as the argument or in BAYESOPS_DEVICE."
        )
    return get_runtime(f"{match[1]}:{int(match[2] or 0)}").name


@contextmanager
def use_device(device: str | None) -> Iterator[None]:
    """Build the ops inside this block for `device`: "cpu", "cuda[:n]" or "opencl[:n]".

    An op's own `device` argument wins over this, and this wins over `BAYESOPS_DEVICE`. None
    keeps the device that is in force.
    """
    token = _default.set(resolve_device(device))
    try:
        yield
    finally:
        _default.reset(token)

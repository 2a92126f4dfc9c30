"""Which device an op runs on."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib import import_module

from bayesops._gpu.registry import get_runtime

_default: ContextVar[str | None] = ContextVar("bayesops_device", default=None)
_opens: ContextVar[bool] = ContextVar("bayesops_opens_devices", default=True)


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
    name = f"{match[1]}:{int(match[2] or 0)}"
    if _opens.get():
        get_runtime(name)
    import_module("bayesops.ops.chain.rewrite")  # which graphs for the CPU can do without
    return name


@contextmanager
def devices_elsewhere(are_elsewhere: bool = True) -> Iterator[None]:
    """Take a device's name on trust, for graphs that another machine will compile."""
    token = _opens.set(not are_elsewhere)
    try:
        yield
    finally:
        _opens.reset(token)


@contextmanager
def use_device(device: str | None) -> Iterator[None]:
    """Build the ops inside this block for `device`: "cpu", "cuda[:n]" or "opencl[:n]".

    An op's own `device` argument wins over this, and this wins over `BAYESOPS_DEVICE`. None
    keeps the device that is in force.

    Examples
    --------
    >>> import numpy as np
    >>> import bayesops as bo
    >>> with bo.use_device("cpu"):
    ...     logp = bo.ops.mixture_logp(np.ones((1, 2)), np.ones((1, 1)), np.zeros(2))
    >>> logp.owner.op.device
    'cpu'
    """
    token = _default.set(resolve_device(device))
    try:
        yield
    finally:
        _default.reset(token)

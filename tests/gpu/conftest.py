"""The tests here run on PoCL, or on the device that BAYESOPS_TEST_DEVICE names."""

import os

import pytest

from bayesops._gpu.registry import get_runtime, list_devices
from bayesops.ops.framework.device import resolve_device
from tests.gpu.tools import POCL, TOOLS, need

CHOSEN = os.environ.get("BAYESOPS_TEST_DEVICE")
if not CHOSEN and (TOOLS / "installed").exists():
    os.environ.update(POCL)  # before anything loads the OpenCL driver


@pytest.fixture(scope="session")
def device():
    if CHOSEN:
        return resolve_device(CHOSEN)
    need("PoCL", "pyopencl")
    names = list_devices("opencl")
    return next(f"opencl:{n}" for n, name in enumerate(names) if "Portable Computing" in name)


@pytest.fixture(scope="session")
def gpu(device):
    return get_runtime(device)

"""What `.ci/gpu-tools` installs, and running Python with it."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.gpu import standin

ROOT = Path(__file__).parents[2]
TOOLS = ROOT / ".cache" / "gpu-tools"
NVDISASM = TOOLS / "nvdisasm/nvidia/cu13/bin/nvdisasm"
CUDA_12 = TOOLS / "nvrtc12"
POCL = {"OCL_ICD_VENDORS": str(TOOLS / "conda/etc/OpenCL/vendors")}
OCLGRIND = {
    "OCL_ICD_VENDORS": str(TOOLS / "oclgrind/vendors"),
    "OCLGRIND_DATA_RACES": "1",
    "OCLGRIND_UNIFORM_WRITES": "1",
    "OCLGRIND_NUM_THREADS": "1",
}


def standin_environment(folder, cache, libraries=True):
    """Build the stand-in driver in a folder, and give the variables of a process that uses it."""
    standin.build(folder, TOOLS / "pycuda" / "pycuda", libraries)
    # conda-forge's PyCUDA needs a newer C++ library than the system's, which NumPy would load.
    (folder / "libstdc++.so.6").symlink_to(TOOLS / "conda/lib/libstdc++.so.6")
    return POCL | {
        "LD_LIBRARY_PATH": str(folder),
        "PYTHONPATH": os.pathsep.join(map(str, (TOOLS / "pycuda", ROOT))),
        "BAYESOPS_CACHE_DIR": str(cache),
        "BAYESOPS_TEST_DEVICE": "cuda",
    }


def with_cuda_12(environment):
    """The variables of a process that finds the packages of the `cuda12` extra first."""
    return environment | {
        "PYTHONPATH": os.pathsep.join([str(CUDA_12), environment.get("PYTHONPATH", str(ROOT))]),
        "LD_PRELOAD": str(CUDA_12 / "nvidia/cuda_nvrtc/lib/libnvrtc.so.12"),
    }


def need(layer, *modules, installed=TOOLS / "installed"):
    """Skip a layer whose tools are missing, except in CI, where every layer must run."""
    missing = [name for name in modules if not find_spec(name)]
    if missing or (installed and not installed.exists()):
        reason = f"the {layer} tests need their tools: run .ci/gpu-tools"
        if os.environ.get("CI", "").lower() in ("1", "true"):
            pytest.fail(reason, pytrace=False)
        pytest.skip(reason)


def run_python(*arguments, environment=(), timeout=600):
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | dict(environment),
        capture_output=True,
        text=True,
        timeout=timeout,
        check=False,
    )


def succeeded(process):
    assert process.returncode == 0, process.stdout[-6000:] + process.stderr[-6000:]
    return process.stdout


def forget_steps(gpu):
    """Have each node prepare its next step afresh."""
    while any(give_back() for give_back in gpu.memory.borrowers):
        pass


def cost_of(gpu, action):
    """The launches, waits, allocations and bytes that an action takes."""
    before = gpu.work_done()
    action()
    return gpu.work_done() - before

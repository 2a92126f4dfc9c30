"""What `.ci/gpu-tools` installs, and running Python with it."""

import os
import subprocess
import sys
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TOOLS = ROOT / ".cache" / "gpu-tools"
POCL = {
    "OCL_ICD_VENDORS": str(TOOLS / "conda/etc/OpenCL/vendors"),
    "POCL_WORK_GROUP_METHOD": "cbs",
    "POCL_CPU_MAX_CU_COUNT": "1",
}


def need(layer, *modules, installed=True):
    """Skip a layer whose tools are missing, except in CI, where every layer must run."""
    missing = [name for name in modules if not find_spec(name)]
    if missing or (installed and not (TOOLS / "installed").exists()):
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


def cost_of(gpu, action):
    """The launches, waits, allocations and bytes that an action takes."""
    before = Counter(gpu.totals)
    action()
    return gpu.totals - before

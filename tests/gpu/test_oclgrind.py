"""The kernels under Oclgrind, which finds races and stray accesses but always exits with 0."""

import re

import pytest

from bayesops._caches import read_cached
from tests.gpu.tools import OCLGRIND, ROOT, need, run_python, succeeded

pytestmark = pytest.mark.slow

PLANTED = {
    "a missing barrier": (
        "SHARED double tile[GROUP]; tile[THREAD] = THREAD;"
        "if (GROUP_INDEX == 0) out[THREAD] = tile[GROUP - 1 - THREAD];",
        "data race at local memory",
    ),
    "a sum that is not atomic": ("out[THREAD] += 1;", "data race at global memory"),
    "an overrun": ("out[GROUP_INDEX * GROUP + THREAD] = 1;", "Invalid write"),
}


def simulate(tmp_path, *arguments):
    """What the run printed, and what Oclgrind found."""
    need("Oclgrind", "pyopencl")
    log = tmp_path / "oclgrind.log"
    environment = OCLGRIND | {"OCLGRIND_LOG": str(log), "BAYESOPS_CACHE_DIR": str(tmp_path)}
    process = run_python(
        "-m", "tests.gpu.exercise", "opencl:0", *arguments, environment=environment
    )
    assert "Oclgrind" in succeeded(process)
    return process.stdout, log.read_text()


@pytest.mark.parametrize(("body", "finding"), PLANTED.values(), ids=PLANTED)
def test_a_planted_fault_is_caught(tmp_path, body, finding):
    source = tmp_path / "planted.cu"
    source.write_text(f"KERNEL planted(GLOBAL double* out) {{ {body} }}")
    assert finding in simulate(tmp_path, source)[1]


def test_a_binary_is_kept_and_a_damaged_one_is_rebuilt(tmp_path):
    """Unlike PoCL, Oclgrind has no cache of its own."""
    body, finding = PLANTED["an overrun"]
    source = tmp_path / "planted.cu"
    source.write_text(f"KERNEL planted(GLOBAL double* out) {{ {body} }}")
    simulate(tmp_path, source)
    damaged, intact = (tmp_path / "kernels").iterdir()
    written = intact.stat().st_mtime_ns
    damaged.write_bytes(damaged.read_bytes()[:500])
    assert finding in simulate(tmp_path, source)[1]
    assert read_cached(damaged) and intact.stat().st_mtime_ns == written


def test_every_kernel_is_free_of_races_and_overruns(tmp_path):
    printed, findings = simulate(tmp_path)
    assert not findings, findings[:3000]
    kernels = {
        f"{path.parent.name}:{name}"
        for path in (ROOT / "bayesops").rglob("*.cu")
        for name in re.findall(r"^KERNEL (\w+)", path.read_text(), re.MULTILINE)
    }
    assert kernels - set(printed.split()) == set()

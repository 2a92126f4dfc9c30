"""The stages. Each takes the arguments that follow the results' folder, and gives its jobs."""

import os
import shutil
import sys
from collections.abc import Sequence

from .jobs import Job

PYTHON = sys.executable
LAYERS_WITHOUT_A_CARD = (
    *("test_counting.py", "test_cuda.py", "test_nvrtc.py", "test_oclgrind.py"),
    "standin",
)
_SANITIZER_TOOLS = ("memcheck", "initcheck", "synccheck", "racecheck")
# Each fused model takes over a minute to prepare, so it has a process of its own.
_CORE_BENCHMARKS = {
    "mixture": "--only mixture",
    "fuse-responses": "--only fuse --model responses",
    "fuse-factorisation": "--only fuse --model factorisation",
    "deconvolution": "--only deconvolution",
}
_MOST_WORKERS = 16  # each has a context of its own on the card


def _cores() -> int:
    return min(len(os.sched_getaffinity(0)), _MOST_WORKERS)


def _sanitizer(tool: str) -> list[str]:
    if not shutil.which("compute-sanitizer"):
        raise OSError("compute-sanitizer is not on the PATH. Add the CUDA toolkit's bin folder.")
    # PyCUDA raises for a call that fails, and some tests make calls fail on purpose.
    options = "--error-exitcode 1 --target-processes all --report-api-errors no"
    return ["compute-sanitizer", "--tool", tool, *options.split()]


def _pytest(name: str, arguments: Sequence[object], launcher: Sequence[str] = ()) -> Job:
    command = (
        *(*launcher, PYTHON, "-m", "pytest", "-v", "--tb=short", "--durations=10"),
        *("-p", "xdist.plugin", "-n", _cores(), "--dist=worksteal", "-o", "testpaths=tests/gpu"),
        *(f"--ignore=tests/gpu/{name}" for name in LAYERS_WITHOUT_A_CARD),
        "--maxfail=30",  # after a fault on the card, every later test of that process fails
        *arguments,
    )
    variables = {
        "BAYESOPS_TEST_DEVICE": "cuda",
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # the node's plugins are not ours
    }
    return Job(name, command, variables)


def _benchmark(name: str, arguments: Sequence[str]) -> Job:
    return Job(name, (PYTHON, "-m", "benchmarks.gpu", "cuda", "--wait", *arguments), is_timed=True)


def core(arguments: Sequence[str]) -> list[Job]:
    """The default: the doctor, memcheck, the quicker tests and the main benchmarks."""
    others = [
        *doctor([]),
        *(sanitizer(["memcheck"]) if shutil.which("compute-sanitizer") else []),
        *(_benchmark(name, [*part.split(), *arguments]) for name, part in _CORE_BENCHMARKS.items()),
    ]
    workers = max(_cores() - len(others), 2)
    return [_pytest("tests", ["-m", "not extra", "-n", workers]), *others]


def doctor(arguments: Sequence[str]) -> list[Job]:
    """Compare every op on the card with the CPU."""
    # Without this variable, a node whose card cannot be opened would pass.
    return [Job("doctor", (PYTHON, "-m", "bayesops", "doctor"), {"BAYESOPS_DEVICE": "cuda"})]


def tests(arguments: Sequence[str]) -> list[Job]:
    """Run tests/gpu on the card. Takes pytest's arguments, such as a file."""
    return [_pytest("tests", arguments)]


def sanitized_tests(arguments: Sequence[str]) -> list[Job]:
    """The same, under compute-sanitizer's memcheck."""
    return [_pytest("sanitized-tests", arguments, _sanitizer("memcheck"))]


def sanitizer(arguments: Sequence[str]) -> list[Job]:
    """Launch every kernel under compute-sanitizer's four tools, or under those named."""
    exercise = (PYTHON, "-m", "tests.gpu.exercise", "cuda:0")
    return [Job(tool, (*_sanitizer(tool), *exercise)) for tool in arguments or _SANITIZER_TOOLS]


def benchmarks(arguments: Sequence[str]) -> list[Job]:
    """Time the ops and a deconvolution. Takes the options of benchmarks.gpu."""
    return [_benchmark("benchmarks", arguments)]


STAGES = {
    stage.__name__.replace("_", "-"): stage
    for stage in (core, doctor, tests, sanitized_tests, sanitizer, benchmarks)
}

"""The stages. Each takes the arguments that follow its name, and returns whether it passed."""

import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from . import scratch
from .log import Log

PYTHON = sys.executable
LAYERS_WITHOUT_A_CARD = ("test_counting.py", "test_cuda.py", "test_oclgrind.py", "standin")
_SANITIZER_TOOLS = ("memcheck", "initcheck", "synccheck", "racecheck")
_MOST_WORKERS = 16


@dataclass(frozen=True)
class Node:
    bundle: Path
    scratch: Path
    log: Log

    def run(self, *command: object, folder: Path | None = None, **variables: str) -> bool:
        """Run a command with the bundle's packages, by default in the checkout."""
        environment = scratch.environment(self.scratch) | variables
        return self.log.run(command, folder or scratch.checkout(self.scratch), environment)


def _sanitizer(tool: str) -> list[str]:
    if not shutil.which("compute-sanitizer"):
        raise OSError("compute-sanitizer is not on the PATH. Add the CUDA toolkit's bin folder.")
    # PyCUDA raises for a call that fails, and some tests make calls fail on purpose.
    options = "--error-exitcode 1 --target-processes all --report-api-errors no"
    return ["compute-sanitizer", "--tool", tool, *options.split()]


def check(node: Node, arguments: Sequence[str]) -> bool:
    """Only unpack, and check versions, as every stage does first."""
    return True


def doctor(node: Node, arguments: Sequence[str]) -> bool:
    """Describe the card, and compare every op on it with the CPU."""
    if shutil.which("nvidia-smi"):
        node.run("nvidia-smi")
    else:
        node.log.say("nvidia-smi is not on the PATH.")
    # Without this variable, a node whose card cannot be opened would pass.
    return node.run(PYTHON, "-m", "bayesops", "doctor", *arguments, BAYESOPS_DEVICE="cuda")


def tests(node: Node, arguments: Sequence[str], launcher: Sequence[str] = ()) -> bool:
    """Run tests/gpu on the card. Takes pytest's arguments, such as a file."""
    workers = min(len(os.sched_getaffinity(0)), _MOST_WORKERS)
    return node.run(
        *(*launcher, PYTHON, "-m", "pytest", "-v", "--tb=short", "--durations=10"),
        *("-p", "xdist.plugin", "-n", workers, "--dist=worksteal", "-o", "testpaths=tests/gpu"),
        *(f"--ignore=tests/gpu/{name}" for name in LAYERS_WITHOUT_A_CARD),
        *arguments,
        BAYESOPS_TEST_DEVICE="cuda",
        OMP_NUM_THREADS="1",
        OPENBLAS_NUM_THREADS="1",
        PYTEST_DISABLE_PLUGIN_AUTOLOAD="1",  # the node's plugins are not ours
    )


def sanitized_tests(node: Node, arguments: Sequence[str]) -> bool:
    """The same, under compute-sanitizer's memcheck."""
    return tests(node, arguments, _sanitizer("memcheck"))


def sanitizer(node: Node, arguments: Sequence[str]) -> bool:
    """Launch every kernel under compute-sanitizer's four tools, or under those named."""
    exercise = (PYTHON, "-m", "tests.gpu.exercise", "cuda:0")
    passed = [node.run(*_sanitizer(tool), *exercise) for tool in arguments or _SANITIZER_TOOLS]
    return all(passed)


def benchmarks(node: Node, arguments: Sequence[str]) -> bool:
    """Time the ops beside PyTorch and JAX. Takes the options of benchmarks/gpu.py."""
    return node.run(PYTHON, "-m", "benchmarks.gpu", "cuda", *arguments)


def deconvolution(node: Node, arguments: Sequence[str]) -> bool:
    """Time 3,000 samples on the card and on four cores. Takes --size SAMPLES GENES."""
    return node.run(PYTHON, "-m", "node.deconvolution", node.scratch / "cohorts", *arguments)


def _toolkit() -> Path:
    """PyCUDA looks beside the nvcc on the PATH, which may be a link or a wrapper. Ask nvcc."""
    if not shutil.which("nvcc"):
        raise OSError("nvcc is not on the PATH. Add the CUDA toolkit's bin folder.")
    command = ["nvcc", "--dryrun", "-E", "-x", "cu", os.devnull]
    settings = subprocess.run(command, capture_output=True, text=True).stderr
    if not (here := re.search(r"_HERE_=(.*)", settings)):
        raise OSError(f"nvcc does not name its folder. Mend the toolkit. It says: {settings}")
    return Path(here[1]).parent


def build_pycuda(node: Node, arguments: Sequence[str]) -> bool:
    """Compile PyCUDA, where the bundle's does not load. Takes its configure.py's options."""
    configure = ("configure.py", f"--cuda-root={_toolkit()}", "--no-cuda-enable-curand", *arguments)
    with tempfile.TemporaryDirectory(dir=node.scratch) as temporary:
        with tarfile.open(node.bundle / "pycuda-source.tar.gz") as tar:
            tar.extractall(temporary, filter="data")
        [source] = Path(temporary).iterdir()
        install = ("-m", "pip", "install", "--no-index", "--no-deps", "--no-build-isolation")
        target = ("--upgrade", "--target", node.scratch / scratch.BUILT_PYCUDA, ".")
        return node.run(PYTHON, *configure, folder=source) and node.run(
            PYTHON, *install, *target, folder=source
        )


STAGES = {
    stage.__name__.replace("_", "-"): stage
    for stage in (
        *(check, doctor, tests, sanitizer, sanitized_tests),
        *(benchmarks, deconvolution, build_pycuda),
    )
}

"""Run the bundle as a node would, with no network and on the stand-in driver.

    python -m scripts.gpu_bundle.rehearse [STAGE [ARGUMENT ...]]

Without a stage it runs them all. The environment and the compiled code are kept in
.cache/gpu-rehearsal, and the results are in its folder `results`.
"""

import os
import shutil
import subprocess
import sys
import venv
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from scripts.gpu_bundle.build import BUNDLE, PARTS
from scripts.gpu_bundle.contents import NODE, ROOT
from scripts.gpu_bundle.fetch import uv_pip
from scripts.gpu_bundle.node.scratch import BUILT_PYCUDA
from tests.gpu import standin
from tests.gpu.tools import POCL, TOOLS

WORK = (ROOT / ".cache" / "gpu-rehearsal").resolve()
_CARD, _SCRATCH = WORK / "card", WORK / "scratch"
_PYTHON = WORK / "node" / "bin" / "python"
# An image from this day, whose Numba and SciPy are too old. PyTorch is left out for its size, and
# so are cuBLAS and cuFFT, which have stand-ins.
_IMAGE_DATE = "2026-09-30"
_IMAGE = (
    *("numpy==2.4.6", "jax==0.11.2", "numba<0.65", "scipy<1.18", "numba-cuda", "pip", "wheel"),
    *("cuda-bindings==13.0.*", "nvidia-cuda-nvrtc==13.0.*", "nvidia-curand==10.4.0.*"),
    *(name for names in NODE["parts"].values() for name in names),
)
_TOO_OLD = ("numba", "scipy")
_FEW_TESTS = "tests/gpu/test_primitives.py"
_SMALL_FIT = "--size 24 300 --genes 40 --draws 50 --tune 50 --chains 2"
_STAGES = (
    "doctor",
    "tests",
    "sanitizer memcheck",
    f"sanitized-tests {_FEW_TESTS}",
    "benchmarks --small --peers-on-cpu",
    f"deconvolution {_SMALL_FIT}",
    "build-pycuda --cxxflags=-O0",
)
# The stand-in is far slower than a card, and a rehearsal seldom has a node's cores.
_SECONDS = "3600"
_SANITIZER = """#!/bin/sh
echo "Not compute-sanitizer: the rehearsal drops its options, and checks nothing."
while [ "${1#--}" != "$1" ]; do shift 2; done
exec "$@"
"""


def _install_image() -> None:
    stamp, wanted = WORK / "node" / "installed", repr((_IMAGE_DATE, _IMAGE, str(_PYTHON)))
    if not stamp.exists() or stamp.read_text() != wanted:
        venv.create(WORK / "node", clear=True, symlinks=True)
        uv_pip("install", "--python", _PYTHON, "--exclude-newer", _IMAGE_DATE, *_IMAGE)
        stamp.write_text(wanted)


def _stand_in_for_the_card() -> dict[str, str]:
    """The node's whole environment. Only the driver, and the PoCL under it, come from outside."""
    _CARD.mkdir(exist_ok=True)
    standin.build(_CARD, TOOLS / "pycuda" / "pycuda")
    options = ("--no-deps", "--constraint", "constraints.txt", "--target", _CARD / "site")
    uv_pip("install", "--python", _PYTHON, *options, "pyopencl")
    (_CARD / "compute-sanitizer").write_text(_SANITIZER)
    (_CARD / "compute-sanitizer").chmod(0o755)
    (WORK / "home").mkdir(exist_ok=True)
    return POCL | {
        "PATH": os.pathsep.join([str(_PYTHON.parent), str(_CARD), os.defpath]),
        "HOME": str(WORK / "home"),
        "LD_LIBRARY_PATH": str(_CARD),
        "PYTHONPATH": str(_CARD / "site"),
    }


def _without_network() -> list[str]:
    """The start of a command whose only network is a loopback device that is down."""
    prefix = [shutil.which("unshare") or "unshare", "--map-root-user", "--net"]
    try:
        subprocess.run([*prefix, "true"], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"The network cannot be cut ({error}). This needs unshare and user namespaces.")
    return prefix


class Rehearsal:
    def __init__(self) -> None:
        self._prefix = _without_network()
        _install_image()
        self._environment = _stand_in_for_the_card()
        for name in ("copied", "results", "scratch/unpacked", f"scratch/{BUILT_PYCUDA}"):
            shutil.rmtree(WORK / name, ignore_errors=True)
        shutil.copytree(BUNDLE, WORK / "copied" / BUNDLE.name)

    def run(self, stage: str, *arguments: str) -> int:
        options = ["--scratch", str(_SCRATCH), "--seconds", _SECONDS]
        command = [f"copied/{BUNDLE.name}/run", *options, stage, "results", *arguments]
        return subprocess.call([*self._prefix, *command], cwd=WORK, env=self._environment)

    def build_pycuda(self, *arguments: str) -> int:
        """Compile it against this machine's toolkit, and run a few tests through it."""
        if not (nvcc := shutil.which("nvcc")):
            print("build-pycuda is not rehearsed, since nvcc is not on the PATH.")
            return 0
        for name, target in {"nvcc": nvcc, "libcuda.so": "libcuda.so.1"}.items():
            (_CARD / name).unlink(missing_ok=True)
            (_CARD / name).symlink_to(target)
        if status := self.run("build-pycuda", f"--cudadrv-lib-dir={_CARD}", *arguments):
            return status
        standin.build(_CARD, _SCRATCH / BUILT_PYCUDA / "pycuda")  # it binds other symbols
        return self.run("tests", _FEW_TESTS)

    def bring_parts(self, parts: Sequence[str]) -> None:
        """Bring one part at a time, once `run` has asked for it, and take it away again."""
        folder, log = WORK / "copied" / PARTS.name, WORK / "results" / "check.txt"
        folder.mkdir()
        status = self.run("check")
        for part in parts:
            last_check = log.read_text().rpartition("bayesops at")[2]
            if not status or f"{PARTS.name}/{part}.tar.xz" not in last_check:
                sys.exit(f"The node's {part} is too old, and `run` did not ask for that part.")
            brought = Path(shutil.copy(PARTS / f"{part}.tar.xz", folder))
            status = self.run("check")
            brought.unlink()
        if status:
            sys.exit(f"The node is still unfit, with the parts {' and '.join(parts)}.")


def main() -> None:
    if not BUNDLE.exists() or not (TOOLS / "installed").exists():
        sys.exit("The bundle or the stand-in's tools are missing. Run `make gpu-rehearsal`.")
    rehearsal = Rehearsal()
    rehearsal.bring_parts(_TOO_OLD)
    stages = [sys.argv[1:]] if sys.argv[1:] else [line.split() for line in _STAGES]
    failed = []
    for stage, *arguments in stages:
        run = rehearsal.build_pycuda if stage == "build-pycuda" else partial(rehearsal.run, stage)
        if run(*arguments):
            failed.append(stage)
    print(f"The results are in {WORK / 'results'}.")
    sys.exit(f"These stages failed: {', '.join(failed)}." if failed else 0)


if __name__ == "__main__":
    main()

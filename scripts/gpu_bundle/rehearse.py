"""Run the bundle as a node would, with no network and on the stand-in driver.

    python -m scripts.gpu_bundle.rehearse [STAGE [ARGUMENT ...]]

Without a stage it runs the default one, at small sizes. The environment and the compiled code
are kept in .cache/gpu-rehearsal, and the results are in its folder `results`.
"""

import os
import shutil
import subprocess
import sys
import venv

from scripts.gpu_bundle.build import BUNDLE
from scripts.gpu_bundle.contents import NODE, ROOT
from scripts.gpu_bundle.fetch import uv_pip
from tests.gpu import standin
from tests.gpu.tools import POCL, TOOLS

WORK = (ROOT / ".cache" / "gpu-rehearsal").resolve()
_CARD, _SCRATCH = WORK / "card", WORK / "scratch"
_PYTHON = WORK / "node" / "bin" / "python"
# An image from this day. PyTorch is left out for its size, and so are cuBLAS and cuFFT, which have
# stand-ins.
_IMAGE_DATE = "2026-11-17"
_IMAGE = (
    *("numpy==2.5.2", "jax==0.11.2", "numba<0.68", "numba-cuda", "pip", "wheel"),
    *("cuda-bindings==13.0.*", "nvidia-cuda-nvrtc==13.0.*", "nvidia-curand==10.4.0.*"),
    *NODE["common"],
)
_DEFAULT = ("core", "--small", "--peers-on-cpu")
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


def main() -> None:
    if not BUNDLE.exists() or not (TOOLS / "installed").exists():
        sys.exit("The bundle or the stand-in's tools are missing. Run `make gpu-rehearsal`.")
    prefix = _without_network()
    _install_image()
    environment = _stand_in_for_the_card()
    for name in ("copied", "results", "scratch/unpacked"):
        shutil.rmtree(WORK / name, ignore_errors=True)
    shutil.copytree(BUNDLE, WORK / "copied")
    stage, *arguments = sys.argv[1:] or _DEFAULT
    options = ["--scratch", str(_SCRATCH), "--seconds", _SECONDS]
    command = [*prefix, "copied/run", *options, stage, "results", *arguments]
    status = subprocess.call(command, cwd=WORK, env=environment)
    print(f"The results are in {WORK / 'results'}.")
    sys.exit(status)


if __name__ == "__main__":
    main()

"""Fetch packages for the node's platform, with uv and micromamba."""

import hashlib
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from scripts.gpu_bundle.contents import NODE, ROOT

CACHE = ROOT / ".cache" / "gpu-bundle"
_PYCUDA = "2025.1.2"
_BOOST = "1.88"
_ABI = NODE["python"].replace(".", "")
CONDA_PACKAGES = (
    f"pycuda={_PYCUDA}=py{_ABI}*",
    f"libboost-python={_BOOST}=py{_ABI}*",
    f"libboost={_BOOST}",
    "libstdcxx>=14",  # PyCUDA needs CXXABI 1.3.15
)
_LIBRARIES = (
    *(
        f"libboost_{name}.so.{_BOOST}.0"
        for name in (f"python{_ABI}", "thread", "graph", "container")
    ),
    "libstdc++.so.6",
)
_FOR_THE_NODE = (
    *("--python", sys.executable, "--python-version", NODE["python"]),
    *("--python-platform", NODE["platform"], "--only-binary", ":all:"),
)


def uv_pip(*arguments: object, lines: Sequence[str] = ()) -> str:
    command = [sys.executable, "-m", "uv", "pip", "--quiet", *map(str, arguments)]
    return subprocess.check_output(command, input="\n".join(lines), text=True, cwd=ROOT)


def cached(name: str, key: Sequence[str], fill: Callable[[Path], object]) -> Path:
    """A folder that `fill` has filled, now or in an earlier build with the same key."""
    folder = CACHE / f"{name}-{hashlib.sha256(repr(key).encode()).hexdigest()[:12]}"
    if not folder.exists():
        unfinished = folder.with_suffix(".unfinished")
        shutil.rmtree(unfinished, ignore_errors=True)
        unfinished.mkdir(parents=True)
        fill(unfinished)
        unfinished.rename(folder)
    return folder


def resolve(requirements: Sequence[str]) -> list[str]:
    """Pins for the requirements and all that they need, at the versions of constraints.txt."""
    options = ("--constraint", "constraints.txt", "--no-header", "--no-annotate", *_FOR_THE_NODE)
    return uv_pip("compile", "-", *options, lines=requirements).split()


def wheels(pins: Sequence[str], folder: Path) -> None:
    uv_pip("install", "--no-deps", "--target", folder, *_FOR_THE_NODE, *pins)
    shutil.rmtree(folder / "bin", ignore_errors=True)  # launchers name this machine's Python


def built_pycuda(folder: Path) -> None:
    """conda-forge's PyCUDA, and in `lib` what it links to, apart from the driver and cuRAND."""
    with tempfile.TemporaryDirectory() as scratch:
        prefix = Path(scratch, "conda")
        options = ["--yes", "--quiet", "--no-deps", "--channel", "conda-forge"]
        command = ["micromamba", "create", "--prefix", prefix, "--platform", "linux-64", *options]
        subprocess.run([*command, *CONDA_PACKAGES], check=True)
        site = prefix / f"lib/python{NODE['python']}/site-packages"
        unwanted = shutil.ignore_patterns("__pycache__")
        shutil.copytree(site, folder, ignore=unwanted, dirs_exist_ok=True)
        (folder / "lib").mkdir()
        for name in _LIBRARIES:
            strip = ["strip", "--strip-debug", "-o", folder / "lib" / name, prefix / "lib" / name]
            subprocess.run(strip, check=True)

"""Which packages the stages need, and which of those travel in the bundle."""

import tomllib
from collections.abc import Iterable
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from scripts.gpu_bundle.node.stages import LAYERS_WITHOUT_A_CARD

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
NODE = tomllib.loads((HERE / "packages.toml").read_text("utf-8"))
# bayesops has kernels of its own for a node without these.
_OPTIONAL = ("nvidia-cublas", "nvidia-cufft")


def name_of(requirement: str) -> str:
    return canonicalize_name(Requirement(requirement).name)


def requirements() -> list[str]:
    """What the stages import, with the ranges that pyproject.toml allows."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    extras = project["optional-dependencies"]
    listed = [*project["dependencies"], *extras["cuda"], *extras["cuda-libraries"], *NODE["tools"]]
    return [line for line in listed if name_of(line) not in (project["name"], *_OPTIONAL)]


def entry_points() -> list[Path]:
    """The files that the stages start from."""
    tests = [*(ROOT / "tests" / "gpu").glob("*.py"), ROOT / "tests" / "conftest.py"]
    return [
        *(file for file in tests if file.name not in LAYERS_WITHOUT_A_CARD),
        *(ROOT / "bayesops" / name for name in ("cli.py", "_doctor.py", "deconvolution/fit.py")),
        *(ROOT / "benchmarks" / "gpu").glob("*.py"),
    ]


def travelling(pins: Iterable[str]) -> list[str]:
    """Of pins such as `scipy==1.18.1`, those that a node lacks."""
    return [pin for pin in pins if name_of(pin) not in (*NODE["native"], *NODE["common"])]

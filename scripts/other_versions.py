"""Print the oldest set of dependencies that pyproject.toml allows, as a requirements file.

    python scripts/lowest_versions.py > lowest.txt

It fails if a lower bound cannot be installed together with the others, since such a bound promises
a version that nobody can have tested.
"""

import subprocess
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

PYPROJECT = Path(__file__).parents[1] / "pyproject.toml"


def versions_after(operator: str, requirements: list[str]) -> dict[str, Version]:
    """For each package, the version that follows the operator in its requirement."""
    return {
        canonicalize_name(requirement.name): Version(clause.version)
        for requirement in map(Requirement, requirements)
        for clause in requirement.specifier
        if clause.operator == operator
    }


def main() -> None:
    project = tomllib.loads(PYPROJECT.read_text("utf-8"))["project"]
    options = ["--quiet", "--no-header", "--no-annotate", "--resolution", "lowest-direct"]
    command = [sys.executable, "-m", "uv", "pip", "compile", *options, PYPROJECT]
    pins = subprocess.check_output(command, text=True).splitlines()
    resolved = versions_after("==", pins)
    unreachable = [
        f"{name}>={bound} resolves to {resolved[name]}. Raise the bound in pyproject.toml."
        for name, bound in versions_after(">=", project["dependencies"]).items()
        if resolved[name] != bound
    ]
    if unreachable:
        sys.exit("\n".join(unreachable))
    print(*pins, sep="\n")


if __name__ == "__main__":
    main()

"""Make an environment for the tests, with other versions than those in constraints.txt.

With `floors` it has the oldest dependencies that pyproject.toml allows. With the name of a package
it has that package's newest release. A resolver that meets a conflict would quietly take another
version, so here that is an error.
"""

import argparse
import subprocess
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

ROOT = Path(__file__).parents[1]
PYPROJECT = ROOT / "pyproject.toml"


def versions_after(operator: str, requirements: list[str]) -> dict[str, Version]:
    """For each package, the version that follows the operator in its requirement."""
    return {
        canonicalize_name(requirement.name): Version(clause.version)
        for requirement in map(Requirement, requirements)
        for clause in requirement.specifier
        if clause.operator == operator
    }


def uv(*arguments: str | Path, given: str = "") -> str:
    command = [sys.executable, "-m", "uv", "--quiet", *map(str, arguments)]
    return subprocess.check_output(command, input=given, text=True, cwd=ROOT)


def pinned(*arguments: str | Path, given: str = "") -> list[str]:
    return uv("pip", "compile", "--no-header", "--no-annotate", *arguments, given=given).split()


def floors() -> list[str]:
    project = tomllib.loads(PYPROJECT.read_text("utf-8"))["project"]
    pins = pinned("--resolution", "lowest-direct", PYPROJECT)
    resolved = versions_after("==", pins)
    unreachable = [
        f"{name}>={bound} resolves to {resolved[name]}. Raise the bound in pyproject.toml."
        for name, bound in versions_after(">=", project["dependencies"]).items()
        if resolved[name] != bound
    ]
    if unreachable:
        sys.exit("\n".join(unreachable))
    return pins


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("versions", help="floors, or a package such as pymc-marketing")
    parser.add_argument("folder", type=Path)
    options = parser.parse_args()
    if not options.versions:
        parser.error("Name the versions, as in: make test-versions WITH=floors")
    if options.versions == "floors":
        pins = floors()
    else:
        pins = [options.versions, *pinned("--no-deps", "-", given=options.versions)]
    folder = options.folder.resolve()
    uv("venv", "--clear", "--python", sys.executable, folder)
    uv("pip", "install", "--python", folder, "--editable", ".[test]", *pins)
    print(*uv("pip", "freeze", "--python", folder, "--exclude-editable").split())
    if options.versions != "floors":
        module = Requirement(options.versions).name.replace("-", "_")
        subprocess.check_call([folder / "bin" / "python", "-c", f"import {module}, bayesops.ops"])


if __name__ == "__main__":
    main()

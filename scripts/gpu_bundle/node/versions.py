"""Compare the packages on the import path with what bayesops, and they themselves, ask for."""

import json
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

_SHOWN = ("jax", "numba", "numpy", "nvidia-cuda-nvrtc", "pymc", "pytensor", "torch")
Demand = tuple[str, SpecifierSet]  # the package that has a requirement, and its versions


def survey(
    requirements: Iterable[str], path: list[str]
) -> tuple[dict[str, str], dict[str, list[Demand]]]:
    """The version of each package that is needed and present, and the unmet demands on each."""
    found: dict[str, str] = {}
    unmet = defaultdict(list)
    followed = set()
    pending = [("bayesops", Requirement(line), "") for line in requirements]
    while pending:
        dependent, wanted, extra_of_dependent = pending.pop(0)
        if wanted.marker and not wanted.marker.evaluate({"extra": extra_of_dependent}):
            continue
        name = canonicalize_name(wanted.name)
        package = next(iter(metadata.distributions(name=name, path=path)), None)
        if package is None or not wanted.specifier.contains(package.version, prereleases=True):
            unmet[name].append((dependent, wanted.specifier))
        if package is not None:
            found[name] = package.version
            for extra in {"", *wanted.extras}:
                if (name, extra) not in followed:
                    followed.add((name, extra))
                    pending += [(name, Requirement(line), extra) for line in package.requires or ()]
    return found, {name: list(dict.fromkeys(demands)) for name, demands in unmet.items()}


def _fault(version: str | None, demands: Iterable[Demand]) -> str:
    if version is None:
        return "is missing"
    broken = [bound for _, wanted in demands for bound in wanted if version not in bound]
    floors = [bound.version.removesuffix(".*") for bound in broken if bound.operator != "!="]
    too_old = any(Version(version) < Version(floor) for floor in floors)
    return f"{version} is too old" if too_old else f"{version} does not suit"


def complaints(found: Mapping[str, str], unmet: Mapping[str, list[Demand]]) -> list[str]:
    return [
        f"{name} {_fault(found.get(name), demands)}: "
        + ", and ".join(f"{dependent} needs {wanted or 'it'}" for dependent, wanted in demands)
        + "."
        for name, demands in sorted(unmet.items())
    ]


if __name__ == "__main__":
    manifest = json.loads(Path(sys.argv[1]).read_text())
    found, unmet = survey(manifest["requirements"], sys.path)
    shown, _ = survey(_SHOWN, sys.path)
    print("Packages:", ", ".join(f"{name} {shown.get(name, 'missing')}" for name in _SHOWN) + ".")
    sys.exit("\n".join(complaints(found, unmet)) or 0)

"""Write dist/gpu-bundle/. See docs/gpu-node.md."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Collection, Iterable, Sequence
from importlib import metadata
from pathlib import Path

from scripts.gpu_bundle import contents, fetch
from scripts.gpu_bundle.contents import HERE, NODE, ROOT, name_of, requirements
from scripts.gpu_bundle.imports import unprovided

BUNDLE = ROOT / "dist" / "gpu-bundle"
_TRANSFER_MIB = 64  # for the bundle and the checkout together


def pack(archive: Path, folder: Path, names: Iterable[str] | None = None) -> None:
    # The fastest setting that is still far smaller than wheels.
    with tarfile.open(archive, "w:xz", preset=1, dereference=True) as tar:
        for name in sorted(os.listdir(folder) if names is None else names):
            tar.add(folder / name, name)


def _packed_wheels(pins: Sequence[str]) -> Path:
    """Installed already, so that the node needs no installer."""
    name = "packages.tar.xz"

    def fill(folder: Path) -> None:
        print(f"Packing {name}", flush=True)
        with tempfile.TemporaryDirectory() as site:
            fetch.wheels(pins, Path(site))
            pack(folder / name, Path(site))

    return fetch.cached("packages", [NODE["python"], NODE["platform"], *pins], fill) / name


def _git(*arguments: str) -> str:
    return subprocess.check_output(["git", *arguments], cwd=ROOT, text=True).strip()


def _working_tree() -> list[str]:
    """With its uncommitted changes."""
    names = _git("ls-files", "-z", "--cached", "--others", "--exclude-standard").split("\0")
    return [name for name in names if (ROOT / name).is_file()]


def _add_checkout() -> None:
    """The working tree, and the reference vectors."""
    pack(BUNDLE / "checkout.tar.xz", ROOT, _working_tree())
    data = os.environ.get("BAYESOPS_TEST_DATA")
    if not data:
        print("BAYESOPS_TEST_DATA is not set, so the node will skip the reference vectors' tests.")
    elif Path(data, "vectors").is_dir():
        pack(BUNDLE / "data.tar.xz", Path(data), ["vectors"])
    else:
        sys.exit(f"BAYESOPS_TEST_DATA names {data}, which has no vectors/. Mend it, or unset it.")


def check_imports(packages: Collection[str]) -> None:
    missing = unprovided(contents.entry_points(), ROOT, packages)
    if missing:
        sys.exit(
            "Neither the node nor the bundle has "
            + ", or ".join(f"{module}, which {file} imports" for module, file in missing.items())
            + ". Add it to the dependencies in pyproject.toml, or to `tools` in "
            "scripts/gpu_bundle/packages.toml, and it will travel in the bundle."
        )


def _add_packages() -> None:
    pycuda = fetch.cached("pycuda", fetch.CONDA_PACKAGES, fetch.built_pycuda)
    pack(BUNDLE / "pycuda.tar.xz", pycuda)
    [installed] = metadata.distributions(path=[str(pycuda)])
    wanted = [line for line in requirements() if name_of(line) != "pycuda"]
    resolved = fetch.resolve([*wanted, *installed.requires])
    check_imports({"pycuda", *map(name_of, resolved)})
    pins = contents.travelling(resolved)
    print("The node is taken to lack:", ", ".join(map(name_of, pins)))
    shutil.copy(_packed_wheels(pins), BUNDLE)


def check_size(paths: Iterable[Path], most_mib: int) -> None:
    sizes = {path: path.stat().st_size for path in paths if path.is_file()}
    mib = sum(sizes.values()) / 2**20
    if mib > most_mib:
        sys.exit(
            f"The bundle and the checkout take {mib:.1f} MiB, and the limit is {most_mib}. The "
            f"largest file is {max(sizes, key=sizes.__getitem__).name}. If nodes have a package, "
            "list it in scripts/gpu_bundle/packages.toml."
        )
    print(f"The bundle and the checkout take {mib:.1f} MiB.")


def main() -> None:
    if missing := [tool for tool in ("git", "micromamba", "strip") if not shutil.which(tool)]:
        sys.exit(f"The bundle is built with {' and '.join(missing)}. Put that on the PATH.")
    shutil.rmtree(BUNDLE, ignore_errors=True)
    BUNDLE.mkdir(parents=True)
    _add_checkout()
    try:
        _add_packages()
    except subprocess.CalledProcessError:
        sys.exit(
            "A package could not be fetched for the node; the lines above name it. This needs a "
            f"network, and a wheel of each dependency for Python {NODE['python']} on "
            f"{NODE['platform']}, at the version in constraints.txt."
        )
    manifest = {
        "commit": _git("describe", "--always", "--dirty"),
        "python": NODE["python"],
        "requirements": requirements(),
    }
    (BUNDLE / "manifest.json").write_text(json.dumps(manifest, indent=1))
    shutil.copytree(HERE / "node", BUNDLE / "node", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(HERE / "run", BUNDLE)
    shutil.copy(ROOT / "docs" / "gpu-node.md", BUNDLE / "README.md")
    check_size([*BUNDLE.rglob("*"), *(ROOT / name for name in _working_tree())], _TRANSFER_MIB)


if __name__ == "__main__":
    main()

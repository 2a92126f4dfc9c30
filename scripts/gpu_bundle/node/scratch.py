"""The scratch folder: the archives unpacked, and the environment that finds them."""

import hashlib
import os
import shutil
import tarfile
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

_CURAND = "libcurand.so.10"


def unpack(archives: Iterable[Path], scratch: Path) -> list[str]:
    """Give each archive a folder of its name. Return the names of those that were new."""
    fresh = []
    for archive in archives:
        name = archive.name.removesuffix(".tar.xz")
        folder, stamp = scratch / "unpacked" / name, scratch / "unpacked" / f"{name}.sha256"
        digest = hashlib.sha256(archive.read_bytes()).hexdigest()
        if folder.exists() and stamp.exists() and stamp.read_text() == digest:
            continue
        stamp.unlink(missing_ok=True)
        shutil.rmtree(folder, ignore_errors=True)
        try:
            with tarfile.open(archive, "r:xz") as tar:
                tar.extractall(folder, filter="data")
        except (tarfile.TarError, EOFError) as error:
            shutil.rmtree(folder, ignore_errors=True)
            raise OSError(f"{archive} is damaged ({error}). Copy it again.") from error
        stamp.write_text(digest)
        fresh.append(name)
    return fresh


def checkout(scratch: Path) -> Path:
    return scratch / "unpacked" / "checkout"


def import_path(scratch: Path) -> list[str]:
    """The folders that come before the node's own packages."""
    return [str(scratch / "unpacked" / name) for name in ("checkout", "packages", "pycuda")]


def _libraries(scratch: Path) -> list[str]:
    """PyCUDA's libraries. cuRAND is the node's: in NVIDIA's wheel, or where the loader looks."""
    folder = scratch / "unpacked" / "pycuda" / "lib"
    (folder / _CURAND).unlink(missing_ok=True)
    wheel = next(iter(metadata.distributions(name="nvidia-curand")), None)
    for file in wheel.files if wheel else ():
        if file.name == _CURAND:
            (folder / _CURAND).symlink_to(file.locate())
    return [str(folder)]


def environment(scratch: Path) -> dict[str, str]:
    def before(variable: str, values: list[str], separator: str = os.pathsep) -> dict[str, str]:
        return {variable: separator.join(filter(None, [*values, os.environ.get(variable)]))}

    caches, data = scratch / "caches", scratch / "unpacked" / "data"
    # The first makes skipped tests fail, and the second has each process compile PyMC's source.
    unwanted = ("CI", "PYTHONDONTWRITEBYTECODE")
    return {
        **{name: value for name, value in os.environ.items() if name not in unwanted},
        **before("PYTHONPATH", import_path(scratch)),
        **before("LD_LIBRARY_PATH", _libraries(scratch)),
        **before("PYTENSOR_FLAGS", [f"base_compiledir={caches / 'pytensor'}"], ","),
        **({"BAYESOPS_TEST_DATA": str(data)} if data.exists() else {}),
        "BAYESOPS_CACHE_DIR": str(caches / "bayesops"),
        "NUMBA_CACHE_DIR": str(caches / "numba"),
        "PYTHONUNBUFFERED": "1",
    }

"""Output folders that appear whole or not at all, and never replace anyone's own files."""

import os
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from bayesops import InputError
from bayesops.deconvolution.output.record import read_record

_DESKTOP_LITTER = {".DS_Store", "Thumbs.db"}


def _refuse_to_replace(folder: Path, force: bool) -> None:
    if not folder.exists():
        return
    if not folder.is_dir():
        raise InputError(f"{folder} is a file. Name a new folder for the result.")
    contents = {path.name for path in folder.iterdir()} - _DESKTOP_LITTER
    if not contents:
        return
    try:
        written = set(read_record(folder).get("files", ()))
    except InputError:
        raise InputError(
            f"{folder} holds files that bayesops did not write, so it is never replaced. "
            "Name a new or empty folder."
        ) from None
    if not force:
        raise InputError(
            f"{folder} already holds a result. Name another folder, or pass --force "
            "(force=True) to replace it."
        )
    if foreign := sorted(contents - written):
        raise InputError(
            f"{folder} also holds {foreign[0]!r}, which bayesops did not write. Move that "
            "elsewhere, or name another folder."
        )


def refuse_to_replace_a_fit(folder: str | os.PathLike[str]) -> None:
    """For what is derived from a fit: a slip with --force must not lose the fit."""
    try:
        kind = read_record(Path(folder).expanduser()).get("kind")
    except InputError:
        return
    if kind == "deconvolution":
        raise InputError(f"{folder} holds a fit, which this never replaces. Name another folder.")


def refuse_to_replace_inputs(folder: str | os.PathLike[str], inputs: Iterable[str]) -> None:
    """A table of an earlier result can be an input, and --force would delete it."""
    destination = Path(folder).expanduser().resolve()
    for name in inputs:
        path = Path(name).expanduser()
        if os.path.exists(path) and destination in path.resolve().parents:
            raise InputError(
                f"The input {name} would be lost if {folder} were replaced. Name another folder."
            )


def check_destination(folder: str | os.PathLike[str], force: bool) -> Path:
    """Refuse now what could not be saved later. Nothing is left behind."""
    path = Path(folder).expanduser().resolve()
    try:
        _refuse_to_replace(path, force)
        if path == Path.cwd() or os.path.ismount(path):
            raise InputError(
                f"{path} is the current folder or a mount point, and cannot be replaced in one "
                "step. Name a new folder inside it."
            )
        nearest = next(parent for parent in path.parents if parent.exists())
        with tempfile.TemporaryDirectory(dir=nearest) as trial:
            nested = Path(trial, path.relative_to(nearest))
            nested.mkdir(parents=True)
            (nested / "trial").write_bytes(bytes(1 << 16))
    except OSError as error:
        raise InputError(
            f"Cannot write to {path}: {error.strerror}. Name a folder that you can write to."
        ) from error
    return path


def _publish(staging: Path, folder: Path) -> None:
    """An earlier result is only moved aside, and comes back unless the new one took its place."""
    earlier = staging.with_suffix(".earlier")
    try:
        if folder.exists():
            folder.rename(earlier)
        staging.rename(folder)
    finally:
        if earlier.exists():
            earlier.rename(staging if folder.exists() else folder)


@contextmanager
def writing(destination: str | os.PathLike[str], force: bool) -> Iterator[Path]:
    """Yields a hidden folder to fill, which then takes the destination's place."""
    folder = check_destination(destination, force)
    folder.parent.mkdir(parents=True, exist_ok=True)
    staging = folder.with_name(f".{folder.name[:100]}.{uuid.uuid4().hex[:8]}.partial")
    staging.mkdir()
    try:
        yield staging
        for path in staging.iterdir():
            with path.open("rb+") as stream:
                os.fsync(stream.fileno())
        _refuse_to_replace(folder, force)
        _publish(staging, folder)
    finally:
        shutil.rmtree(staging, ignore_errors=True)

"""run.json: what a result is, and how it came about."""

import hashlib
import json
import os
import platform
from collections.abc import Iterable, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path

import numpy as np

from bayesops import InputError, __version__
from bayesops.deconvolution.analysis.cautions import Caution
from bayesops.deconvolution.output import checksums
from bayesops.deconvolution.output.checksums import Record

FORMAT_VERSION = 4
NAME = "run.json"
_PACKAGES = ("pymc", "pytensor", "numba", "numpy", "scipy", "arviz")


def new_record(kind: str, seed: int, options: Mapping[str, object], files: Iterable[str]) -> Record:
    versions = {"bayesops": __version__, "python": platform.python_version()}
    inputs = []
    for path in map(Path, files):
        if path.is_file():  # a pipe cannot be read again
            inputs.append({"path": str(path), "sha256": checksums.sha256_of(path)})
    return {
        "producer": "bayesops",
        "format_version": FORMAT_VERSION,
        "kind": kind,
        "versions": versions | {package: version(package) for package in _PACKAGES},
        "seed": seed,
        "options": options,
        "inputs": inputs,
    }


def of_warnings(cautions: Sequence[Caution]) -> dict[str, list[str]]:
    """The record's warnings in words, and the code of each in the same order."""
    return {
        "warnings": [str(caution) for caution in cautions],
        "warning_codes": [caution.code for caution in cautions],
    }


def fell_short(run: Record) -> bool:
    """Whether chains have not converged, or an approximation has failed its own check."""
    if run["kind"] == "scores":
        return "rough_intervals" in run["warning_codes"] or fell_short(run["fit"])
    if run.get("rough_purities"):
        return True
    return not (run["converged"] or run.get("approximation_check", {}).get("passed"))


def plain(option: object) -> object:
    """An option as JSON can hold it. A table is only said to be there."""
    if isinstance(option, os.PathLike):
        return os.fspath(option)
    return option if option is None or isinstance(option, str | int | float) else "given"


def checksum(array: np.ndarray) -> str:
    """Of the values, whatever their dtype and memory order."""
    digest = hashlib.sha256()
    for row in range(0, len(array), 1000):
        digest.update(np.ascontiguousarray(array[row : row + 1000], "<f8").data)
    return digest.hexdigest()


def write_record(record: Record, folder: Path) -> None:
    """Comes last, and lists the folder's files with their checksums."""
    files = sorted({NAME, *(path.name for path in folder.iterdir())})
    complete = checksums.with_checksums(record | {"files": files}, folder)
    (folder / NAME).write_text(json.dumps(complete, indent=2) + "\n", "utf-8")


def read_record(folder: Path) -> Record:
    try:
        record = json.loads((folder / NAME).read_text("utf-8"))
    except (OSError, ValueError):
        record = None
    if not isinstance(record, dict) or record.get("producer") != "bayesops":
        raise InputError(
            f"{folder} is not a result of bayesops, or its {NAME} is missing or damaged. "
            "Give the folder that `bayesops deconvolve` or `result.save` wrote."
        )
    return record

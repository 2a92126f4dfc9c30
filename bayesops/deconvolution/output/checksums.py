"""The size and checksum of each file of a result, kept in run.json."""

import hashlib
import json
from pathlib import Path
from typing import Any

from bayesops import InputError

type Record = dict[str, Any]  # the contents of run.json

_OF_FILES, _OF_RECORD = "checksums", "record_sha256"
_FIRST_FORMAT_WITH_CHECKSUMS = 2


def damaged(path: Path, cause: str) -> InputError:
    return InputError(
        f"{path} is missing or damaged, or was edited ({cause}). Restore it from a copy, or run "
        "bayesops again. To change a table, save it under another name."
    )


def sha256_of(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _of_record(record: Record) -> str:
    return hashlib.sha256(json.dumps(record, sort_keys=True).encode()).hexdigest()


def with_checksums(record: Record, folder: Path) -> Record:
    """The record, with the checksums of the folder's files and of the record itself."""
    files = {
        path.name: {"bytes": path.stat().st_size, "sha256": sha256_of(path)}
        for path in sorted(folder.iterdir())
    }
    record = json.loads(json.dumps(record | {_OF_FILES: files}))  # as it will be read back
    return record | {_OF_RECORD: _of_record(record)}


def verified(record: Record, path: Path) -> Record:
    """The record from `path` without its checksums, if all of them hold.

    A file that is gone passes here, so that a figure may be deleted. Reading it would fail.
    """
    has_checksums = _OF_FILES in record or _OF_RECORD in record
    if not has_checksums and record["format_version"] < _FIRST_FORMAT_WITH_CHECKSUMS:
        return record
    record = dict(record)
    if record.pop(_OF_RECORD, None) != _of_record(record):
        raise damaged(path, "its checksum differs")
    for name, saved in record.pop(_OF_FILES).items():
        if not (file := path.with_name(name)).is_file():
            continue
        if (size := file.stat().st_size) != saved["bytes"]:
            raise damaged(file, f"it has {size:,} bytes, and was saved with {saved['bytes']:,}")
        if sha256_of(file) != saved["sha256"]:
            raise damaged(file, "its checksum differs")
    return record

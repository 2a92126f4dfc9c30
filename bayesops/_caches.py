"""Our cache folders, and cache files that may be damaged."""

import atexit
import hashlib
import logging
import os
import shutil
import stat
import sys
import tempfile
import uuid
from contextlib import suppress
from functools import cache
from pathlib import Path

import platformdirs

_CHECKSUM_LENGTH = 64  # SHA-256, in hexadecimal

_log = logging.getLogger(__name__)


def cache_folder(name: str) -> Path:
    """A writable folder of the user's own: in their cache, or else a temporary one."""
    root = Path(os.environ.get("BAYESOPS_CACHE_DIR") or platformdirs.user_cache_dir("bayesops"))
    has_no_home = root.parts[:1] == ("~",)
    folder = (_temporary_root() if has_no_home or not is_writable(root / name) else root) / name
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


def is_writable(folder: Path) -> bool:
    """Try it: permissions say nothing of a full disk or a spent quota."""
    folder = folder.absolute()
    nearest = next((path for path in (folder, *folder.parents) if os.path.lexists(path)), folder)
    # Not `tempfile`: on Windows it tries name after name in a folder that it may not write to.
    probe = nearest / f".{uuid.uuid4().hex}.tmp"
    try:
        probe.write_bytes(b"\0")
    except OSError:
        return False
    finally:
        with suppress(OSError):
            probe.unlink()
    return True


@cache
def _temporary_root() -> Path:
    root = _lasting_temporary_root()
    if root is None:
        root = Path(tempfile.mkdtemp(prefix="bayesops-"))
        atexit.register(shutil.rmtree, root, ignore_errors=True)
    _log.warning(
        "Note: The usual cache folder cannot be written, so bayesops uses a temporary one, "
        f"{root}. To keep compiled code for good, set BAYESOPS_CACHE_DIR to a writable folder."
    )
    return root


def _lasting_temporary_root() -> Path | None:
    """The same folder for each run, unless others could put code in it."""
    if sys.platform == "win32":
        return None
    root = Path(tempfile.gettempdir()) / f"bayesops-{os.getuid()}"
    with suppress(FileExistsError):
        root.mkdir(mode=0o700)
    status = root.lstat()
    private = stat.S_ISDIR(status.st_mode) and status.st_mode & 0o777 == 0o700
    return root if private and status.st_uid == os.getuid() else None


def write_cached(path: Path, content: bytes) -> None:
    """Write a whole cache file or none, with a checksum at its end. A failure costs only time."""
    partial = path.with_name(f"{uuid.uuid4().hex}.tmp")
    try:
        partial.write_bytes(content + _checksum(content))
        os.replace(partial, path)
    except OSError as error:
        _report_unsaved(path.parent, error.strerror)
    finally:
        with suppress(OSError):
            partial.unlink()


def read_cached(path: Path) -> bytes | None:
    """What `write_cached` wrote, or None if the file is missing or damaged."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    content = stored[:-_CHECKSUM_LENGTH]
    return content if _checksum(content) == stored[-_CHECKSUM_LENGTH:] else None


@cache
def _report_unsaved(folder: Path, reason: str | None) -> None:
    _log.warning(
        f"Note: Compiled code cannot be kept in {folder} ({reason}), so the next run compiles it "
        "again."
    )


def _checksum(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()

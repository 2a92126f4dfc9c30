"""Caches for the libraries that the command uses. The process is the command's own to set up."""

import os
import shlex
from pathlib import Path

import platformdirs

from bayesops._caches import cache_folder, is_writable


def set_up_caches() -> None:
    """Let the command run in a read-only home. Call it before those libraries are imported."""
    if os.path.expanduser("~") == "~":  # a container's user may have no home at all
        os.environ["HOME"] = str(cache_folder("home"))
    caches, settings = platformdirs.user_cache_path(), platformdirs.user_config_path()
    for variable, library, defaults in (
        ("NUMBA_CACHE_DIR", "numba", [caches]),
        ("MPLCONFIGDIR", "matplotlib", [caches, settings]),
        ("POCL_CACHE_DIR", "pocl", [caches]),
    ):
        chosen = os.environ.get(variable)
        folders = [Path(chosen)] if chosen else [default / library for default in defaults]
        if not all(map(is_writable, folders)):
            os.environ[variable] = str(cache_folder(library))
    # The command keeps its model in a cache of its own, and needs neither of PyTensor's. PyTensor
    # crashes on a damaged one, and on a folder that it cannot make.
    compiledir = shlex.quote(str(cache_folder("pytensor")))
    flags = os.environ.get("PYTENSOR_FLAGS", ""), f"base_compiledir={compiledir}"
    os.environ["PYTENSOR_FLAGS"] = ",".join([*filter(None, flags), "cxx=", "numba__cache=False"])

"""A compiled log density, and its cache. Loading one neither imports PyMC nor builds a graph."""

import hashlib
import pickle
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import numba
import numpy as np

from bayesops._caches import cache_folder, read_cached, write_cached
from bayesops._cpu.arrays import CACHE_LINE
from bayesops._internals.of_numba import address_of, processor
from bayesops.ops.framework.machine_code import MachineCode

_LIBRARIES = ("pymc", "pytensor", "numba", "llvmlite", "numpy", "scipy")
_MOST_ENTRIES = 32  # room for several environments and devices, at a few megabytes each


class CompiledTerms(NamedTuple):
    code: MachineCode  # takes the free variables and then the data; gives logp and gradients
    free: list[str]
    data: list[str]


class BoundTerms:
    """Compiled terms with a copy of their data.

    Their code, at `address`, takes (table, data, vector, gradient). It returns the log density at
    the variables in `vector`, and adds to `gradient`. It checks no type and no length.
    """

    def __init__(self, terms: CompiledTerms, data: Sequence[np.ndarray]) -> None:
        self.free, self._code = terms.free, terms.code
        self.address, self.call = address_of(terms.code.entry), terms.code.entry.entry_point
        dtypes = terms.code.dtypes[len(self.free) :]
        arrays = [np.asarray(array, dtype) for array, dtype in zip(data, dtypes, strict=True)]
        self.data = np.zeros(sum(array.nbytes + CACHE_LINE for array in arrays), np.uint8)
        self._places: list[int] = []
        start = 0
        for array in arrays:
            start += -(self.data.ctypes.data + start) % CACHE_LINE
            np.ndarray(array.shape, array.dtype, self.data, start)[...] = array
            self._places += [start, *array.shape]
            start += array.nbytes

    def table(
        self, slices: Mapping[str, slice], shapes: Mapping[str, tuple[int, ...]]
    ) -> np.ndarray:
        """For a vector that holds each free variable in its slice."""
        free = [word for n in self.free for word in (8 * slices[n].start, *shapes[n])]
        return np.array([address_of(self._code.graph), *free, *self._places], np.int64)


def digest_of_files(paths: Iterable[Path]) -> str:
    """Call it on import, lest a later edit be taken for the code that is running."""
    digests = (hashlib.sha256(path.read_bytes()).digest() for path in sorted(paths))
    return hashlib.sha256(b"".join(digests)).hexdigest()


_SOURCES = ("_densities.py", "_saved_densities.py")
_SOURCE_FOLDERS = ("distributions", "ops", "_cpu", "_gpu", "_internals")
_SOURCE_DIGEST = digest_of_files(
    [Path(__file__).with_name(name) for name in _SOURCES]
    + [path for name in _SOURCE_FOLDERS for path in Path(__file__).with_name(name).rglob("*.py")]
)
_loaded: dict[str, CompiledTerms] = {}


@cache
def _environment() -> str:
    versions = [version(name) for name in _LIBRARIES]
    return repr((sys.version, versions, processor(), numba.config.BOUNDSCHECK))


class CacheEntry:
    """The `repr` of `identity` must cover all of the model that is not in its shared variables.

    The key adds this library's source, the other libraries' versions and the processor.
    """

    def __init__(self, identity: object) -> None:
        covered = identity, _SOURCE_DIGEST, _environment()
        self.key = hashlib.sha256(repr(covered).encode()).hexdigest()

    def _read(self) -> bytes | None:
        """An entry starts with its key, so one that was copied from elsewhere is never run."""
        saved = read_cached(cache_folder("models") / self.key)
        return saved[len(self.key) :] if saved and saved.startswith(self.key.encode()) else None

    def _write(self, terms: CompiledTerms) -> None:
        folder, content = cache_folder("models"), pickle.dumps((terms.code.dumps(), *terms[1:]))
        write_cached(folder / self.key, self.key.encode() + content)
        with suppress(FileNotFoundError):  # another process may be tidying too
            by_age = sorted(folder.iterdir(), key=lambda path: path.stat().st_mtime)
            for old in by_age[:-_MOST_ENTRIES]:
                old.unlink()

    def exists(self) -> bool:
        return self.key in _loaded or self._read() is not None

    def load_or(self, compile_terms: Callable[[], CompiledTerms]) -> CompiledTerms:
        if self.key not in _loaded:
            if saved := self._read():
                code, free, data = pickle.loads(saved)
                _loaded[self.key] = CompiledTerms(MachineCode.loads(code), free, data)
            else:
                _loaded[self.key] = compile_terms()
                self._write(_loaded[self.key])
        return _loaded[self.key]

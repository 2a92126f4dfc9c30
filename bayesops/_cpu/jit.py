"""Compile kernels once, keep them on disk, and call them from other compiled code."""

import hashlib
import pickle
import sys
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numba
from llvmlite import binding
from numba.core import caching, cgutils, config, serialize
from numba.extending import intrinsic

from bayesops._caches import read_cached, report_unsaved, write_cached

Kernel = Any  # a Numba dispatcher

_HELPERS = Path(__file__).parent


@cache
def source_digest(folder: Path) -> str:
    """Hash the Python files of a folder, with the helpers that kernels there may inline."""
    digest = hashlib.sha256(
        repr((sys.version_info[:2], numba.__version__, numba.config.BOUNDSCHECK)).encode()
    )
    for path in sorted({*folder.glob("*.py"), *_HELPERS.glob("*.py")} - {*folder.glob("gpu*")}):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def _closure(function: Any) -> str:
    """What tells apart the kernels that one factory makes; each value needs a stable repr."""
    return repr([cell.cell_contents for cell in function.__closure__ or ()])


class _KernelFiles:
    """Stands in for Numba's cache index, with one file per signature.

    Numba's own index misses edits to a helper in another file, and two processes that
    compile different signatures at once can write to the same numbered file.
    """

    def __init__(self, folder: str, function: Any) -> None:
        source = Path(function.__code__.co_filename)
        self._folder = Path(folder)
        self._name = f"{source.stem}.{function.__name__}"
        self._digest = source_digest(source.parent)
        self._closure = _closure(function)

    def _path(self, key: Any) -> Path:
        argument_types, processor, _ = key
        identity = repr((argument_types, processor, self._closure))
        signature = hashlib.sha256(identity.encode()).hexdigest()[:16]
        return self._folder / f"{self._name}.{self._digest}.{signature}.nbc"

    def load(self, key: object) -> Any:
        content = read_cached(self._path(key))
        return content and pickle.loads(content)

    def save(self, key: object, data: object) -> None:
        for stale in self._folder.glob(f"{self._name}.*.nbc"):
            if self._digest not in stale.name:
                stale.unlink(missing_ok=True)
        write_cached(self._path(key), serialize.dumps(data))


class _RepairingFiles(caching.IndexDataCacheFile):
    """Numba's cache files, which hold PyTensor's graphs. A damaged one counts as missing."""

    def save(self, key: object, data: object) -> None:
        try:
            super().save(key, data)
        except OSError as error:
            report_unsaved(Path(self._cache_path), error.strerror)

    def _load_index(self) -> dict[object, str]:
        try:
            return super()._load_index()
        except Exception:  # unpickling damaged bytes may raise anything
            return {}

    def _save_data(self, name: str, data: object) -> None:
        path = Path(self._data_path(name))
        path.unlink(missing_ok=True)  # a rebuilt index may have given this name to other code
        # Programs without bayesops can still read it: pickle stops before the checksum.
        write_cached(path, self._dump(data))

    def _load_data(self, name: str) -> object:
        path = Path(self._data_path(name))
        if content := read_cached(path):
            return pickle.loads(content)
        try:  # those programs' own entries have no checksum
            return super()._load_data(name) if path.read_bytes().endswith(pickle.STOP) else None
        except Exception:
            return None


caching.IndexDataCacheFile = _RepairingFiles
config.reload_config()  # NUMBA_CACHE_DIR may have moved since Numba was imported


def kernel(function: Callable[..., Any] | None = None, **options: Any) -> Kernel:
    """Compile an entry point: cached on disk, free of the GIL, with IEEE division."""
    if function is None:
        return lambda function: kernel(function, **options)
    options = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True} | options
    dispatcher = numba.njit(**options)(function)
    dispatcher._cache = caching.FunctionCache(function)
    dispatcher._cache._cache_file = _KernelFiles(dispatcher._cache.cache_path, function)
    return dispatcher


def subroutine(function: Callable[..., Any] | None = None, **options: Any) -> Kernel:
    """Compile a function that only kernels call."""
    if function is None:
        return lambda function: subroutine(function, **options)
    return numba.njit(
        error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, **options
    )(function)


def link_by_name(entry: Kernel, argument_types: Sequence[Any]) -> tuple[Any, str]:
    """Return an intrinsic that calls the compiled kernel on a tuple, and its symbol.

    A direct call would copy the kernel into the caller and optimise it again, which costs
    seconds for every new model. The symbol is stable, so callers stay cacheable.
    """
    argument_types = tuple(argument_types)
    entry.compile(argument_types)
    compiled = entry.overloads[argument_types]
    returns = compiled.signature.return_type
    function = entry.py_func
    identity = (
        function.__module__,
        function.__qualname__,
        _closure(function),
        argument_types,
        source_digest(Path(function.__code__.co_filename).parent),
    )
    symbol = "bayesops_" + hashlib.sha256(repr(identity).encode()).hexdigest()[:32]
    binding.add_symbol(
        symbol, compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)
    )

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        convention = context.call_conv
        callee = cgutils.get_or_insert_function(
            builder.module, convention.get_function_type(returns, argument_types), symbol
        )
        arguments = [
            context.cast(builder, value, have, want)
            for value, have, want in zip(
                cgutils.unpack_tuple(builder, values[0]),
                signature.args[0],
                argument_types,
                strict=True,
            )
        ]
        status, result = convention.call_function(
            builder, callee, returns, argument_types, arguments
        )
        with cgutils.if_unlikely(builder, status.is_error):
            convention.return_status_propagate(builder, status)
        return result

    @intrinsic
    def call(typing_context: Any, arguments: Any) -> Any:
        return returns(arguments), codegen

    return call, symbol

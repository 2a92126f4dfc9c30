"""Compile kernels once, keep them on disk, and call them from other compiled code."""

import hashlib
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
from llvmlite import binding, ir
from numba.core import cgutils, types
from numba.core.compiler import CompileResult
from numba.core.dispatcher import Dispatcher
from numba.extending import intrinsic

from bayesops._caches import cache_folder, is_writable, read_cached, write_cached
from bayesops._internals import of_numba
from bayesops._internals.of_numba import (
    Lowering,
    Signature,
    TargetContext,
    TypingContext,
    Values,
)

type Kernel = Dispatcher

_HELPERS = Path(__file__).parent
_LIBRARIES = ("numba", "llvmlite", "numpy", "rocket-fft")  # whose code can end up in a kernel
# Code from other source is kept for a day: environments may share a folder, and edits get undone.
_SECONDS_TO_KEEP_STALE = 24 * 3600


@cache
def _environment() -> str:
    versions = [version(name) for name in _LIBRARIES]
    return repr((sys.version_info[:2], versions, numba.config.BOUNDSCHECK))


@cache
def source_digest(folder: Path) -> str:
    """Hash the Python files of a folder, with the helpers that kernels there may inline."""
    digest = hashlib.sha256(_environment().encode())
    helpers = {*_HELPERS.glob("*.py"), Path(of_numba.__file__)}
    not_compiled = {*folder.glob("gpu*"), *folder.glob("*op.py")}
    for path in sorted({*folder.glob("*.py"), *helpers} - not_compiled):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def _closure(function: FunctionType) -> str:
    """What tells apart the kernels that one factory makes; each value needs a stable repr."""
    return repr([cell.cell_contents for cell in function.__closure__ or ()])


@cache
def _kernel_folder(source_folder: Path) -> Path:
    """Where Numba would keep the code, if that can be written."""
    chosen = numba.config.CACHE_DIR
    folder = Path(chosen, "bayesops") if chosen else source_folder / "__pycache__"
    if not is_writable(folder):
        return cache_folder("cpu_kernels")
    folder.mkdir(parents=True, exist_ok=True)
    return folder


class _KernelCache(of_numba.Cache):
    """One kernel's machine code, with a checksummed file for each signature.

    Numba's own cache misses edits to a helper in another file, and two processes that
    compile different signatures at once can write to the same numbered file.
    """

    def __init__(self, function: FunctionType) -> None:
        self._source_folder = Path(function.__code__.co_filename).parent
        self._name = f"{function.__module__}.{function.__name__}"
        self._digest = source_digest(self._source_folder)
        self._closure = _closure(function)

    @property
    def cache_path(self) -> Path:
        return _kernel_folder(self._source_folder)

    def _path(self, argument_types: Sequence[types.Type]) -> Path:
        identity = repr((argument_types, of_numba.processor(), self._closure))
        signature = hashlib.sha256(identity.encode()).hexdigest()[:16]
        return self.cache_path / f"{self._name}.{self._digest}.{signature}.nbc"

    def load_overload(
        self, argument_types: Sequence[types.Type], context: TargetContext
    ) -> CompileResult | None:
        saved = read_cached(self._path(argument_types))
        return of_numba.load_code(saved) if saved else None

    def save_overload(self, argument_types: Sequence[types.Type], compiled: CompileResult) -> None:
        expiry = time.time() - _SECONDS_TO_KEEP_STALE
        for path in self.cache_path.glob(f"{self._name}.*.nbc"):
            with suppress(OSError):  # another process may be tidying too
                if self._digest not in path.name and path.stat().st_mtime < expiry:
                    path.unlink()
        write_cached(self._path(argument_types), of_numba.save_code(compiled))


def kernel(
    function: Callable[..., object] | None = None,
    cached_as: Any = None,
    **options: object,
) -> Kernel:
    """Compile an entry point: cached on disk, free of the GIL, with IEEE division.

    A mere wrapper is `cached_as` the function that it calls, whose name and folder make the key.
    """
    if function is None:
        return lambda function: kernel(function, cached_as, **options)
    options = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True} | options
    dispatcher = numba.njit(**options)(function)
    of_numba.set_cache(dispatcher, _KernelCache(cached_as or dispatcher.py_func))
    return dispatcher


def subroutine(function: Callable[..., object] | None = None, **options: object) -> Kernel:
    """Compile a function that only kernels call."""
    if function is None:
        return lambda function: subroutine(function, **options)
    return numba.njit(
        error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, **options
    )(function)


def link_by_name(entry: Kernel, argument_types: Sequence[types.Type]) -> tuple[Kernel, str]:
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
    binding.add_symbol(symbol, of_numba.address_of(compiled))

    def codegen(
        context: TargetContext, builder: ir.IRBuilder, signature: Signature, values: Values
    ) -> ir.Value:
        arguments = [
            context.cast(builder, value, have, want)
            for value, have, want in zip(
                cgutils.unpack_tuple(builder, values[0]),
                signature.args[0],
                argument_types,
                strict=True,
            )
        ]
        return of_numba.emit_call(context, builder, symbol, returns(*argument_types), arguments)

    @intrinsic
    def call(typing_context: TypingContext, arguments: types.Type) -> Lowering:
        return returns(arguments), codegen

    return call, symbol

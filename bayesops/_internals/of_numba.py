"""Numba's calling convention, saved machine code and BLAS."""

import pickle
from collections.abc import Callable, Sequence

from llvmlite import ir
from numba.core import base, caching, cgutils, serialize, types, typing
from numba.core.compiler import CompileResult
from numba.core.dispatcher import Dispatcher
from numba.core.registry import cpu_target
from numba.np.linalg import _BLAS

# A Numba intrinsic takes the types of its arguments. It returns a `Lowering`: its signature, and
# a function that writes its LLVM instructions.
type TypingContext = typing.Context
type TargetContext = base.BaseContext
type Signature = typing.Signature
type Values = Sequence[ir.Value]
type Codegen = Callable[[TargetContext, ir.IRBuilder, Signature, Values], ir.Value]
type Lowering = tuple[Signature, Codegen]

# It keeps nothing. A subclass overrides `cache_path`, `load_overload` and `save_overload`.
Cache = caching.NullCache


def set_cache(dispatcher: Dispatcher, cache: caching.NullCache) -> None:
    """For one of our own dispatchers."""
    dispatcher._cache = cache


def address_of(compiled: CompileResult) -> int:
    """Where the code starts that `emit_call` calls."""
    return compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)


def emit_call(
    context: TargetContext,
    builder: ir.IRBuilder,
    callee: str | ir.Value,
    signature: Signature,
    arguments: Values,
) -> ir.Value:
    """Call compiled code by its symbol or its address, and pass its exceptions on."""
    convention, returns = context.call_conv, signature.return_type
    kind = convention.get_function_type(returns, signature.args)
    if isinstance(callee, str):
        function = cgutils.get_or_insert_function(builder.module, kind, callee)
    else:
        function = builder.inttoptr(callee, kind.as_pointer())
    status, result = convention.call_function(builder, function, returns, signature.args, arguments)
    with cgutils.if_unlikely(builder, status.is_error):
        convention.return_status_propagate(builder, status)
    return result


def emit_python_call(
    context: TargetContext,
    builder: ir.IRBuilder,
    function: Callable[..., object],
    signature: Signature,
    values: Values,
) -> ir.Value:
    """Call a module's function under the GIL. `numba.objmode` would compile in every process."""
    python = context.get_python_api(builder)
    state, environment = python.gil_ensure(), context.get_env_manager(builder)
    objects = [python.unserialize(python.serialize_object(function))]
    for kind, value in zip(signature.args, values, strict=True):
        context.nrt.incref(builder, kind, value)  # boxing takes a reference
        objects.append(python.from_native_value(kind, value, environment))
    returned = python.call_function_objargs(objects[0], objects[1:])
    for item in objects:
        python.decref(item)

    def leave_if(failed: ir.Value) -> None:
        with cgutils.if_unlikely(builder, failed):
            python.gil_release(state)
            context.call_conv.return_exc(builder)

    leave_if(cgutils.is_null(builder, returned))
    result = python.to_native_value(signature.return_type, returned)
    python.decref(returned)
    leave_if(result.is_error)
    python.gil_release(state)
    return result.value


def save_code(compiled: CompileResult) -> bytes:
    """It is valid only for these versions and this processor."""
    if compiled.library.has_dynamic_globals:
        raise ValueError("The code refers to this process's memory, so it cannot be saved.")
    return serialize.dumps(compiled._reduce())


def load_code(saved: bytes) -> CompileResult:
    cpu_target.target_context.refresh()
    return CompileResult._rebuild(cpu_target.target_context, *pickle.loads(saved))


def processor() -> str:
    """What Numba generates code for."""
    return repr(cpu_target.target_context.codegen().magic_tuple())


def gemm(dtype: types.Float) -> types.ExternalFunction:
    """BLAS's matrix product for compiled code. Its first argument is the letter of the dtype."""
    return _BLAS().numba_xxgemm(dtype)

"""Numba's calling convention, its compiler's steps, saved machine code and BLAS."""

import inspect
import pickle
from collections.abc import Callable, Sequence

from llvmlite import binding, ir
from numba.core import base, caching, cgutils, compiler, imputils, serialize, types, typing
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import CompileResult
from numba.core.dispatcher import Dispatcher
from numba.core.registry import cpu_target
from numba.core.typing import templates
from numba.np.arrayobj import populate_array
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


def emit_once(context: TargetContext, builder: ir.IRBuilder, find: Callable[[], int]) -> ir.Value:
    """An address, which the first call gets from Python under the GIL. `find` must pickle."""
    word, name = context.get_value_type(types.intp), builder.module.get_unique_name("found")
    slot = cgutils.add_global_variable(builder.module, word, name)
    slot.linkage, slot.initializer, size = "internal", word(0), word.width // 8
    is_unknown = cgutils.is_null(builder, builder.load_atomic(slot, "acquire", size))
    with cgutils.if_unlikely(builder, is_unknown):
        python = context.get_python_api(builder)
        state = python.gil_ensure()
        function = python.unserialize(python.serialize_object(find))
        returned = python.call_function_objargs(function, [])
        python.decref(function)
        with cgutils.if_unlikely(builder, cgutils.is_null(builder, returned)):
            python.gil_release(state)
            context.call_conv.return_exc(builder)
        builder.store_atomic(python.number_as_ssize_t(returned), slot, "release", size)
        python.decref(returned)
        python.gil_release(state)
    return builder.load_atomic(slot, "acquire", size)


def define_call(
    function: Callable[..., object],
    lowering: Callable[..., Lowering | None],
    cases: Sequence[Sequence[object]] = ((types.VarArg(types.Any),),),
) -> None:
    """Let compiled code call a Python function, as an intrinsic of any number of arguments.

    Unlike an overload, it compiles no function of its own. `cases` are the kinds of arguments.
    """

    class Typing(templates.AbstractTemplate):
        key = staticmethod(function)

        def generic(self, arguments: Sequence[types.Type], keywords: object) -> Signature | None:
            lowered = None if keywords else lowering(*map(types.unliteral, arguments))
            return lowered[0] if lowered else None

    def codegen(
        context: TargetContext, builder: ir.IRBuilder, signature: Signature, values: Values
    ) -> ir.Value:
        lowered = lowering(*signature.args)
        assert lowered
        return lowered[1](context, builder, signature, values)

    templates.infer_global(function, types.Function(Typing))
    for case in cases:
        imputils.lower_builtin(function, *case)(codegen)


def define_fields(
    kind: type, field: Callable[..., tuple[types.Type, Callable[..., ir.Value]]]
) -> None:
    """For a Numba type and a name, `field` gives the attribute's type and how to read it."""

    @templates.infer_getattr
    class Typing(templates.AttributeTemplate):
        key = kind

        def generic_resolve(self, owner: types.Type, name: str) -> types.Type:
            return field(owner, name)[0]

    @imputils.lower_getattr_generic(kind)
    def codegen(
        context: TargetContext, builder: ir.IRBuilder, owner: types.Type, value: ir.Value, name: str
    ) -> ir.Value:
        returns, read = field(owner, name)
        return imputils.impl_ret_borrowed(context, builder, returns, read(builder, value))


class _Instructions(JITCodeLibrary):
    """LLVM instructions for callers to copy. Nothing is optimised, or made into machine code."""

    def _optimize_functions(self, module: binding.ModuleRef) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


def translate(
    function: Callable[..., object], counts_references: bool, *arguments: types.Type
) -> Lowering:
    """A call of the function that will be inlined, with IEEE division."""
    flags, target = compiler.Flags(), cpu_target.target_context
    flags.nrt, flags.error_model, flags.forceinline = counts_references, "numpy", True
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    library = _Instructions(target.codegen(), function.__qualname__)
    folded = _folded(function, arguments)
    translated = compiler.compile_extra(
        cpu_target.typing_context, target, function, folded, None, flags, {}, library
    )

    def codegen(
        context: TargetContext, builder: ir.IRBuilder, signature: Signature, values: Values
    ) -> ir.Value:
        context.add_linking_libs([library])
        if function.__code__.co_flags & inspect.CO_VARARGS:
            named = function.__code__.co_argcount
            rest = context.make_tuple(builder, translated.signature.args[-1], values[named:])
            values = [*values[:named], rest]
        return context.call_internal(builder, translated.fndesc, translated.signature, values)

    return translated.signature.return_type(*arguments), codegen


def _folded(
    function: Callable[..., object], arguments: tuple[types.Type, ...]
) -> tuple[types.Type, ...]:
    """Numba takes a starred parameter as one tuple."""
    if not function.__code__.co_flags & inspect.CO_VARARGS:
        return arguments
    named = function.__code__.co_argcount
    return *arguments[:named], types.Tuple(arguments[named:])


def new_array(
    context: TargetContext, builder: ir.IRBuilder, kind: types.Array, shape: Values, alignment: int
) -> ir.Value:
    """A C-contiguous array that is not initialised. Raises MemoryError if there is no room."""
    element = context.get_data_type(kind.dtype)
    size = context.get_constant(types.intp, context.get_abi_sizeof(element))
    for length in shape:
        product = builder.umul_with_overflow(size, length)
        with cgutils.if_unlikely(builder, builder.extract_value(product, 1)):
            context.call_conv.return_user_exc(builder, MemoryError, ("The array is too large.",))
        size = builder.extract_value(product, 0)
    owner = context.nrt.meminfo_alloc_aligned(builder, size, alignment)
    return array_at(context, builder, kind, context.nrt.meminfo_data(builder, owner), shape, owner)


def array_at(
    context: TargetContext,
    builder: ir.IRBuilder,
    kind: types.Array,
    data: ir.Value,
    shape: Values,
    owner: ir.Value | None = None,
) -> ir.Value:
    """A C-contiguous array over this memory, which it keeps alive only if it has an `owner`."""
    element = context.get_data_type(kind.dtype)
    strides = [context.get_constant(types.intp, context.get_abi_sizeof(element))]
    for length in reversed(shape):
        strides.insert(0, builder.mul(strides[0], length))
    array = context.make_array(kind)(context, builder)
    data = builder.bitcast(data, element.as_pointer())
    populate_array(array, data, list(shape), strides[1:], strides[-1], owner)
    return array._getvalue()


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

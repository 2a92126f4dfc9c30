"""Put a large kernel together from parts, so that a model compiles only those that it runs.

Numba optimises each function with all that it calls, and makes machine code of it, so a loop at the
end of six calls is compiled seven times. An `inlined` function is only translated, and its caller
optimises it. A `deferred` one is a kernel of its own, which its first call compiles or loads.
"""

import hashlib
from collections.abc import Callable, Sequence
from functools import cache, partial, wraps
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, models, register_model

from bayesops._cpu.jit import kernel
from bayesops._cpu.lanes import INTEGER
from bayesops._internals import of_numba
from bayesops._internals.of_numba import Lowering, Signature, TargetContext, TypingContext, Values

type Part = Callable[..., Any]
type Types = Sequence[types.Type]

_ORIGINAL, _LOCAL = range(2)  # the two addresses of a `_Reference`


def inlined[F: Part](function: F, *, allocates: bool = False) -> F:
    """Let kernels call a function, with positional arguments.

    Unless it `allocates`, it counts no references, and must not return an array to one that does.
    """
    of_numba.define_call(function, cache(partial(of_numba.translate, function, allocates)))
    return function


def allocating[F: Part](function: F) -> F:
    """`inlined`, for a function that makes or returns arrays."""
    return inlined(function, allocates=True)


def by_type(choose: Callable[..., Part], *, allocates: bool = False) -> Part:
    """A function whose body `choose` gives from the types of its arguments."""

    def function(*arguments: object) -> object:
        raise NotImplementedError("compiled code only")

    def lowering(*arguments: types.Type) -> Lowering:
        return of_numba.translate(choose(*arguments), allocates, *arguments)

    of_numba.define_call(function, cache(lowering))
    return function


def by_precision(double: Part, single: Part) -> Part:
    """A function of (array, *arguments) that compiles only the one for that array's dtype."""

    def choose(like: types.Array, *arguments: types.Type) -> Part:
        chosen = single if like.dtype == types.float32 else double
        return lambda like, *arguments: chosen(*arguments)

    return by_type(choose)


class _Reference(types.Type):
    """A named tuple in a caller's memory. Its arrays would take hundreds of words to pass.

    Fields are read from a local copy, which LLVM knows that no store can change.
    """

    def __init__(self, target: types.BaseNamedTuple) -> None:
        self.target = target
        digest = hashlib.sha256(str(target).encode()).hexdigest()[:16]
        super().__init__(f"{target.instance_class.__name__}_{digest}")


@register_model(_Reference)
class _ReferenceModel(models.PrimitiveModel):
    def __init__(self, manager: Any, reference: _Reference) -> None:
        address = manager[reference.target].get_value_type().as_pointer()
        super().__init__(manager, reference, ir.ArrayType(address, 2))


def _field(reference: _Reference, name: str) -> tuple[types.Type, Callable[..., ir.Value]]:
    position = reference.target.fields.index(name)

    def read(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
        local = builder.extract_value(value, _LOCAL)
        return builder.load(cgutils.gep_inbounds(builder, local, 0, position))

    return reference.target[position], read


of_numba.define_fields(_Reference, _field)


@intrinsic
def _with_local_copies(typing_context: TypingContext, arguments: types.Type) -> Lowering:
    def codegen(
        context: TargetContext, builder: ir.IRBuilder, signature: Signature, values: Values
    ) -> ir.Value:
        copies = cgutils.unpack_tuple(builder, values[0])
        for n, kind in enumerate(arguments):
            if isinstance(kind, _Reference):
                original = builder.extract_value(copies[n], _ORIGINAL)
                local = cgutils.alloca_once(builder, original.type.pointee)
                cgutils.memcpy(builder, local, original, INTEGER(1))
                copies[n] = builder.insert_value(copies[n], local, _LOCAL)
        return context.make_tuple(builder, arguments, copies)

    return arguments(arguments), codegen


def _pass_on(builder: ir.IRBuilder, kind: types.Type, value: ir.Value) -> ir.Value:
    """An argument as a deferred function takes it. The caller's local copy must stay its own."""
    if isinstance(kind, _Reference):
        original = builder.extract_value(value, _ORIGINAL)
    elif isinstance(kind, types.BaseNamedTuple):
        original = cgutils.alloca_once_value(builder, value)
    else:
        return value
    return cgutils.pack_array(builder, [original, original])


def _address(part: Any, signature: Signature) -> int:
    part.kernel.compile(signature.args)
    compiled = part.kernel.overloads[signature.args]
    if types.unliteral(compiled.signature.return_type) != signature.return_type:
        raise TypeError(f"{part.__name__} is annotated to return {signature.return_type}.")
    return of_numba.address_of(compiled)


def deferred(function: Any = None, *, allocates: bool = False) -> Part:
    """Let kernels call a module's function, which is not compiled until a call reaches it.

    Its annotation says whether it returns a float or None. It gets named
    tuples by reference, and can only read their fields or pass them on.
    """
    if function is None:
        return partial(deferred, allocates=allocates)
    returns = {float: types.float64, None: types.none}[function.__annotations__["return"]]
    body = inlined(function, allocates=allocates)

    def entry(*arguments: object) -> object:
        return body(*_with_local_copies(arguments))

    @wraps(function)
    def part(*arguments: object) -> object:
        raise NotImplementedError("compiled code only")

    def lowering(*arguments: types.Type) -> Lowering:
        passed = [_Reference(a) if isinstance(a, types.BaseNamedTuple) else a for a in arguments]
        inner = returns(types.Tuple(passed))

        def codegen(
            context: TargetContext, builder: ir.IRBuilder, signature: Signature, values: Values
        ) -> ir.Value:
            address = of_numba.emit_once(context, builder, partial(_address, part, inner))
            given = [_pass_on(builder, *pair) for pair in zip(arguments, values, strict=True)]
            together = context.make_tuple(builder, inner.args[0], given)
            return of_numba.emit_call(context, builder, address, inner, [together])

        return returns(*arguments), codegen

    # Its symbol has its name, and must differ from that of every other part.
    entry.__module__, entry.__qualname__ = function.__module__, function.__qualname__
    vars(part)["kernel"] = kernel(entry, cached_as=function, no_cpython_wrapper=True, _nrt=False)
    of_numba.define_call(part, lowering)
    return part

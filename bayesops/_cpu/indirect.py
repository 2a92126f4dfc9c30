"""Call compiled code by its address, so that one cached kernel serves any function."""

import itertools

import numba
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.compiler import CompileResult
from numba.extending import intrinsic

from bayesops._cpu.jit import Kernel
from bayesops._cpu.lanes import DOUBLE, INTEGER
from bayesops._internals import of_numba
from bayesops._internals.numba_arrays import emit_addition
from bayesops._internals.of_numba import Lowering, Signature, TargetContext, TypingContext, Values


def address_for(function: Kernel, *arguments: object) -> int:
    """Of its code for arguments like these, which is compiled if need be."""
    kinds = tuple(map(numba.typeof, arguments))
    function.compile(kinds)
    return of_numba.address_of(function.overloads[kinds])


@intrinsic
def call_address(
    typing_context: TypingContext, address: types.Type, arguments: types.BaseTuple
) -> Lowering:
    """The function must take exactly these types, and return a float."""

    def codegen(
        context: TargetContext, builder: ir.IRBuilder, signature: Signature, values: Values
    ) -> ir.Value:
        given = cgutils.unpack_tuple(builder, values[1])
        return of_numba.emit_call(context, builder, values[0], types.float64(*arguments), given)

    return types.float64(types.int64, arguments), codegen


def flattened(signature: Signature, variables: int) -> CompileResult:
    """Code that gives a log density of any arrays the form (table, data, vector, gradient).

    The log density takes that many float64 `variables` and then its data, and returns its value
    and their gradients. The new code returns the value, and adds to `gradient`. The table holds the
    log density's address, and for each argument its first byte in `vector` or `data` and its shape.
    """

    def codegen(
        context: TargetContext, builder: ir.IRBuilder, outer: Signature, values: Values
    ) -> ir.Value:
        table, data, vector, gradient = (
            context.make_array(kind)(context, builder, value)
            for kind, value in zip(outer.args, values, strict=True)
        )
        words = (builder.load(builder.gep(table.data, [INTEGER(n)])) for n in itertools.count())
        callee, arguments, places = next(words), [], []
        for n, kind in enumerate(signature.args):
            start, shape = next(words), [next(words) for _ in range(kind.ndim)]
            base = vector if n < variables else data
            first = cgutils.pointer_add(builder, base.data, start)
            arguments.append(of_numba.array_at(context, builder, kind, first, shape, base.meminfo))
            places.append((start, shape))
        result = of_numba.emit_call(context, builder, callee, signature, arguments)
        logp, *slopes = zip(
            signature.return_type, cgutils.unpack_tuple(builder, result), strict=True
        )
        total = cgutils.alloca_once_value(builder, DOUBLE(0))
        emit_addition(context, builder, *logp, [], total)
        for slope, (start, shape) in zip(slopes, places, strict=False):
            target = cgutils.pointer_add(builder, gradient.data, start)
            emit_addition(context, builder, *slope, shape, target)
        context.nrt.decref(builder, signature.return_type, result)
        return builder.load(total)

    outer = types.float64(types.int64[::1], types.uint8[::1], *[types.float64[::1]] * 2)

    @intrinsic
    def call(
        typing_context: TypingContext,
        table: types.Array,
        data: types.Array,
        vector: types.Array,
        gradient: types.Array,
    ) -> Lowering:
        return outer, codegen

    function = numba.njit(outer, nogil=True, no_cfunc_wrapper=True)(
        lambda table, data, vector, gradient: call(table, data, vector, gradient)
    )
    return function.overloads[outer.args]

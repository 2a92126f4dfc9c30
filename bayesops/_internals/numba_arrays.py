"""Arrays as Numba lays them out: their memory, and the Python object that is their `parent`."""

import numpy as np
from llvmlite import binding, ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from bayesops._internals.of_numba import Lowering, Signature, TargetContext, TypingContext, Values

_MASKED_ARRAY = "bayesops_masked_array_type"
binding.add_symbol(_MASKED_ARRAY, id(np.ma.MaskedArray))  # a name, so that code can be cached


@intrinsic
def came_masked(typing_context: TypingContext, array: types.Array) -> Lowering:
    """Whether Python passed this argument as a masked array. It only reads, so needs no GIL."""

    def codegen(
        context: TargetContext, builder: ir.IRBuilder, signature: Signature, values: Values
    ) -> ir.Value:
        parent = context.make_array(array)(context, builder, values[0]).parent
        masked_type = context.get_c_value(builder, parent.type.pointee, _MASKED_ARRAY)
        prototype = ir.FunctionType(ir.IntType(32), [parent.type] * 2)
        is_subtype = cgutils.get_or_insert_function(builder.module, prototype, "PyType_IsSubtype")
        result = cgutils.alloca_once_value(builder, cgutils.false_bit)
        with builder.if_then(cgutils.is_not_null(builder, parent)):
            own_type = context.get_python_api(builder).get_type(parent)
            answer = builder.call(is_subtype, [own_type, masked_type])
            builder.store(cgutils.is_not_null(builder, answer), result)
        return builder.load(result)

    return types.boolean(array), codegen


def emit_addition(
    context: TargetContext,
    builder: ir.IRBuilder,
    kind: types.Array,
    source: ir.Value,
    shape: Values,
    target: ir.Value,
) -> None:
    """Add an array, which must have that shape, to the float64 that start at `target`."""
    array = context.make_array(kind)(context, builder, source)
    for have, want in zip(cgutils.unpack_tuple(builder, array.shape), shape, strict=True):
        with cgutils.if_unlikely(builder, builder.icmp_signed("!=", have, want)):
            message = "A gradient has another shape than its variable."
            context.call_conv.return_user_exc(builder, ValueError, (message,))
    cursor = cgutils.alloca_once_value(builder, target)
    with cgutils.loop_nest(builder, list(shape), cgutils.intp_t) as index:
        entry = builder.load(cgutils.get_item_pointer(context, builder, kind, array, index))
        entry, place = context.cast(builder, entry, kind.dtype, types.float64), builder.load(cursor)
        builder.store(builder.fadd(builder.load(place), entry), place)
        builder.store(builder.gep(place, [cgutils.intp_t(1)]), cursor)

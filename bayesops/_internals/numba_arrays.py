"""The Python object behind an array in compiled code, which Numba keeps as its `parent`."""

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

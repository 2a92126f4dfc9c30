"""Make and reshape arrays in kernels. Numba's NumPy compiles several functions for each."""

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from bayesops._internals import of_numba
from bayesops._internals.of_numba import Lowering, Signature, TargetContext, TypingContext, Values

CACHE_LINE = 64  # bytes; a vector that straddles two takes twice as long to load


def _allocation(shape: types.BaseTuple, dtype: types.DTypeSpec, is_cleared: bool) -> Lowering:
    returns = types.Array(dtype.dtype, len(shape), "C")

    def codegen(
        context: TargetContext, builder: ir.IRBuilder, signature: Signature, values: Values
    ) -> ir.Value:
        lengths = cgutils.unpack_tuple(builder, values[0])
        value = of_numba.new_array(context, builder, returns, lengths, CACHE_LINE)
        if is_cleared:
            array = context.make_array(returns)(context, builder, value)
            cgutils.memset(builder, array.data, builder.mul(array.nitems, array.itemsize), 0)
        return value

    return returns(types.UniTuple(types.intp, len(shape)), dtype), codegen


@intrinsic
def empty(typing_context: TypingContext, shape: types.Type, dtype: types.Type) -> Lowering:
    """`np.empty`, starting on a cache line. The shape is a tuple."""
    return _allocation(shape, dtype, is_cleared=False)


@intrinsic
def zeros(typing_context: TypingContext, shape: types.Type, dtype: types.Type) -> Lowering:
    return _allocation(shape, dtype, is_cleared=True)


@intrinsic
def view(typing_context: TypingContext, array: types.Type, shape: types.Type) -> Lowering | None:
    """The start of a contiguous array in another shape, which must fit. It owns no memory."""
    if array.layout != "C":
        return None
    returns = array.copy(ndim=len(shape))

    def codegen(
        context: TargetContext, builder: ir.IRBuilder, signature: Signature, values: Values
    ) -> ir.Value:
        data = context.make_array(array)(context, builder, values[0]).data
        lengths = cgutils.unpack_tuple(builder, values[1])
        return of_numba.array_at(context, builder, returns, data, lengths)

    return returns(array, types.UniTuple(types.intp, len(shape))), codegen


@intrinsic
def read_only(typing_context: TypingContext, array: types.Type) -> Lowering:
    """The array with the type of a kernel's argument, so that the same compiled code serves it."""
    returns = array.copy(readonly=True)

    def codegen(
        context: TargetContext, builder: ir.IRBuilder, signature: Signature, values: Values
    ) -> ir.Value:
        context.nrt.incref(builder, returns, values[0])
        return values[0]

    return returns(array), codegen

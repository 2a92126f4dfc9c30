"""Explicit SIMD for Numba kernels: vectors of floats, and formulas over their lanes.

LLVM's loop vectoriser will not keep a tile of sums in registers, and gives up on a loop
without saying so. With these vectors a kernel states what it wants.

A `width` is a number of float64 lanes, or one of the examples that `vectors_for` gives.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numba
from llvmlite import binding, ir
from numba.core import cgutils, types
from numba.extending import intrinsic, models, register_model

from bayesops._cpu.arrays import CACHE_LINE
from bayesops._cpu.lanes import DOUBLE, INDEX, INTEGER, SINGLE, Lanes, declare, splat
from bayesops._internals.of_numba import (
    Lowering,
    Signature,
    TargetContext,
    TypingContext,
    Values,
    define_call,
)

# It takes and gives `Lanes` within other formulas, and numbers or vectors within kernels.
type Formula = Callable[..., Any]

_FEATURES = numba.config.CPU_FEATURES
if _FEATURES is None:
    _FEATURES = binding.get_host_cpu_features().flatten()

REGISTER = 8 if "+avx512f" in _FEATURES else 4  # float64 lanes in one register; NEON uses two
WIDE = 4 * REGISTER  # enough independent lanes to hide the latency of a polynomial


class Vector(types.Type):
    """The Numba type of a SIMD vector."""

    def __init__(self, width: int, dtype: types.Float = types.float64) -> None:
        self.width, self.dtype = width, dtype
        self.kind = ir.VectorType(SINGLE if dtype == types.float32 else DOUBLE, width)
        super().__init__(f"{dtype}x{width}")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: object, vector: Vector) -> None:
        super().__init__(manager, vector, vector.kind)


def _vector_of(width: types.Type) -> Vector | None:
    if isinstance(width, types.IntegerLiteral):
        return Vector(width.literal_value)
    return width if isinstance(width, Vector) else None


@intrinsic
def vectors_for(typing_context: TypingContext, array: types.Type) -> Lowering:
    """Zeros of the array's dtype that fill one, two and four registers. `len` gives the lanes."""
    lanes = REGISTER * 64 // array.dtype.bitwidth
    returns = types.Tuple([Vector(registers * lanes, array.dtype) for registers in (1, 2, 4)])

    def codegen(
        context: TargetContext, builder: ir.IRBuilder, signature: Signature, values: Values
    ) -> ir.Value:
        return context.make_tuple(builder, returns, [vector.kind(None) for vector in returns])

    return returns(array), codegen


def _length(*arguments: types.Type) -> Lowering | None:
    if len(arguments) != 1 or not isinstance(vector := arguments[0], Vector):
        return None
    return types.int64(vector), lambda *_: INTEGER(vector.width)


define_call(len, _length, [(Vector,)])


def _convert(
    builder: ir.IRBuilder, value: ir.Value, have: types.Number, want: types.Float
) -> ir.Value:
    """From lanes of one Numba type to floats of another."""
    kind = Vector(value.type.count, want).kind
    if not isinstance(have, types.Float):  # a boolean is stored as a byte
        return (builder.sitofp if have in types.signed_domain else builder.uitofp)(value, kind)
    if have == want:
        return value
    return (builder.fpext if want == types.float64 else builder.fptrunc)(value, kind)


def lanewise(formula: Formula | None = None, *, outputs: int = 1) -> Formula:
    """Make a branch-free formula callable from kernels, on numbers and vectors alike.

    The formula runs once, at compile time, on `Lanes`, and its instructions land inline.
    It computes in the dtype of its vectors, or in float64. Formulas may call each other.
    """
    if formula is None:
        return lambda formula: lanewise(formula, outputs=outputs)

    define_call(formula, partial(_trace, formula, outputs))
    return formula


def _trace(formula: Formula, outputs: int, *arguments: types.Type) -> Lowering:
    lane = next((kind for kind in arguments if isinstance(kind, Vector)), types.float64)
    returns = lane if outputs == 1 else types.UniTuple(lane, outputs)

    def codegen(
        context: TargetContext, builder: ir.IRBuilder, signature: Signature, values: Values
    ) -> ir.Value:
        traced = []
        for kind, value in zip(arguments, values, strict=True):
            if not isinstance(kind, Vector):
                value = context.cast(builder, value, kind, getattr(lane, "dtype", lane))
                value = splat(builder, value, getattr(lane, "width", None))
            traced.append(Lanes(builder, value))
        result = formula(*traced)
        if outputs == 1:
            return result.value
        return context.make_tuple(builder, returns, [part.value for part in result])

    return returns(*arguments), codegen


def _register_operator(*operators: Formula) -> None:
    def lowering(*operands: types.Type) -> Lowering | None:
        has_vector = any(isinstance(operand, Vector) for operand in operands)
        return _trace(operators[0], 1, *operands) if has_vector else None

    for symbol in operators:
        define_call(symbol, lowering, [(Vector, types.Any), (types.Number, Vector)])


_register_operator(operator.add, operator.iadd)
_register_operator(operator.sub, operator.isub)
_register_operator(operator.mul, operator.imul)
_register_operator(operator.truediv, operator.itruediv)


@lanewise
def fma(a: Lanes, b: Lanes, c: Lanes) -> Lanes:
    """a * b + c."""
    return a.fma(b, c)


@intrinsic(prefer_literal=True)
def full(typing_context: TypingContext, value: types.Type, width: types.Type) -> Lowering | None:
    """A vector with `value` in every lane."""
    if not (vector := _vector_of(width)):
        return None

    def codegen(
        context: TargetContext, builder: ir.IRBuilder, signature: Signature, values: Values
    ) -> ir.Value:
        return splat(builder, context.cast(builder, values[0], value, vector.dtype), vector.width)

    return vector(value, width), codegen


@intrinsic
def total(typing_context: TypingContext, vector: types.Type) -> Lowering:
    """The sum of the lanes, by halving."""

    def codegen(
        context: TargetContext, builder: ir.IRBuilder, signature: Signature, values: Values
    ) -> ir.Value:
        value, width = values[0], vector.width
        while width > 1:
            width //= 2
            low, high = (
                builder.shuffle_vector(
                    value, value, ir.VectorType(INDEX, width)(list(range(start, start + width)))
                )
                for start in (0, width)
            )
            value = builder.fadd(low, high)
        first = builder.extract_element(value, INDEX(0))
        return context.cast(builder, first, vector.dtype, types.float64)

    return types.float64(vector), codegen


@intrinsic
def nonzero_lanes(typing_context: TypingContext, vector: types.Type) -> Lowering:
    """A bit for each of up to 64 lanes, which is set unless the lane is zero."""

    def codegen(
        context: TargetContext, builder: ir.IRBuilder, signature: Signature, values: Values
    ) -> ir.Value:
        flags = builder.fcmp_unordered("!=", values[0], vector.kind(None))
        return builder.zext(builder.bitcast(flags, ir.IntType(vector.width)), INTEGER)

    return types.int64(vector), codegen


@intrinsic
def lowest_bit(typing_context: TypingContext, bits: types.Type) -> Lowering:
    """The position of the lowest bit that is set."""

    def codegen(
        context: TargetContext, builder: ir.IRBuilder, signature: Signature, values: Values
    ) -> ir.Value:
        return builder.cttz(values[0], cgutils.false_bit)

    return types.int64(types.int64), codegen


class _Span:
    """The lanes that start at `array[index]`, cut off where the last axis ends."""

    def __init__(
        self,
        context: TargetContext,
        builder: ir.IRBuilder,
        signature: Signature,
        values: Values,
        width: int,
    ) -> None:
        array_type, index_type = signature.args[:2]
        array = context.make_array(array_type)(context, builder, values[0])
        if isinstance(index_type, types.BaseTuple):
            parts = zip(cgutils.unpack_tuple(builder, values[1]), index_type, strict=True)
        else:
            parts = zip([values[1]], [index_type], strict=True)
        index = [context.cast(builder, value, kind, types.intp) for value, kind in parts]
        self.builder, self.width = builder, width
        self.kind = ir.VectorType(context.get_data_type(array_type.dtype), width)
        self.align = context.get_abi_sizeof(self.kind.element)
        item = cgutils.get_item_pointer(context, builder, array_type, array, index)
        self.pointer = builder.bitcast(item, self.kind.as_pointer())
        *leading, length = cgutils.unpack_tuple(builder, array.shape)
        self.remaining = builder.sub(length, index[-1])
        if context.enable_boundscheck:
            # The last axis may be overrun, since those lanes are masked.
            for axis, limit in enumerate([*leading, INTEGER(2**62)]):
                cgutils.do_boundscheck(context, builder, index[axis], limit, axis)
        self.whole = builder.icmp_signed(">=", self.remaining, INTEGER(width))

    def masked(self, operation: str, returns: ir.Type, before: Values, after: Values) -> ir.Value:
        positions = ir.VectorType(INTEGER, self.width)(list(range(self.width)))
        mask = self.builder.icmp_signed(
            "<", positions, splat(self.builder, self.remaining, self.width)
        )
        arguments = [*before, self.pointer, INDEX(self.align), mask, *after]
        name = f"llvm.masked.{operation}"
        return self.builder.call(
            declare(self.builder, name, self.kind, returns, arguments, ".p0"), arguments
        )


def _can_index(array: types.Type, index: types.Type) -> bool:
    """Whether the array is C-contiguous, and the index has an entry for each of its axes."""
    depth = len(index) if isinstance(index, types.BaseTuple) else 1
    return isinstance(array, types.Array) and array.layout == "C" and array.ndim == depth


def _load(
    context: TargetContext, builder: ir.IRBuilder, signature: Signature, values: Values
) -> ir.Value:
    dtype, width = signature.args[0].dtype, signature.return_type.width
    span = _Span(context, builder, signature, values, width)
    padding = span.kind(None)
    if len(values) == 4:  # from `load_padded`
        padding = splat(builder, context.cast(builder, values[3], signature.args[3], dtype), width)
    with builder.if_else(span.whole, likely=True) as (whole, partial):
        with whole:
            plain = builder.load(span.pointer, align=span.align), builder.block
        with partial:
            masked = span.masked("load", span.kind, [], [padding]), builder.block
    value = builder.phi(span.kind)
    value.add_incoming(*plain)
    value.add_incoming(*masked)
    return _convert(builder, value, dtype, signature.return_type.dtype)


@intrinsic(prefer_literal=True)
def load(
    typing_context: TypingContext, array: types.Type, index: types.Type, width: types.Type
) -> Lowering | None:
    """Read `width` lanes along the last axis from `array[index]`; zeros past its end."""
    if not ((vector := _vector_of(width)) and _can_index(array, index)):
        return None
    return vector(array, index, width), _load


@intrinsic(prefer_literal=True)
def load_padded(
    typing_context: TypingContext,
    array: types.Type,
    index: types.Type,
    width: types.Type,
    padding: types.Type,
) -> Lowering | None:
    """`load`, with `padding` past the end of the axis."""
    if not ((vector := _vector_of(width)) and _can_index(array, index)):
        return None
    return vector(array, index, width, padding), _load


@intrinsic
def store(
    typing_context: TypingContext, array: types.Type, index: types.Type, vector: types.Type
) -> Lowering | None:
    """Write the lanes to a float array from `array[index]` on, as far as its last axis goes."""
    if not (isinstance(vector, Vector) and _can_index(array, index)):
        return None

    def codegen(
        context: TargetContext, builder: ir.IRBuilder, signature: Signature, values: Values
    ) -> ir.Value:
        span = _Span(context, builder, signature, values, vector.width)
        value = _convert(builder, values[2], vector.dtype, array.dtype)
        with builder.if_else(span.whole, likely=True) as (whole, partial):
            with whole:
                builder.store(value, span.pointer, align=span.align)
            with partial:
                span.masked("store", ir.VoidType(), [value], [])
        return context.get_dummy_value()

    return types.void(array, index, vector), codegen


@intrinsic(prefer_literal=True)
def prefetch(
    typing_context: TypingContext, array: types.Type, index: types.Type, width: types.Type
) -> Lowering | None:
    """Start fetching `width` lanes from `array[index]` on. Past the array's end it does no harm."""
    if not ((vector := _vector_of(width)) and _can_index(array, index)):
        return None

    def codegen(
        context: TargetContext, builder: ir.IRBuilder, signature: Signature, values: Values
    ) -> ir.Value:
        span = _Span(context, builder, signature, values, 1)
        start = builder.bitcast(span.pointer, cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, INDEX, INDEX, INDEX])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        to_read, keep, is_data = INDEX(0), INDEX(3), INDEX(1)
        for offset in range(0, vector.width * span.align, CACHE_LINE):
            builder.call(function, [builder.gep(start, [INTEGER(offset)]), to_read, keep, is_data])
        return context.get_dummy_value()

    return types.void(array, index, width), codegen


def _whole_span(
    context: TargetContext, builder: ir.IRBuilder, signature: Signature, values: Values, width: int
) -> _Span:
    span = _Span(context, builder, signature, values, width)
    if context.enable_boundscheck:
        with cgutils.if_unlikely(builder, builder.not_(span.whole)):
            context.call_conv.return_user_exc(builder, IndexError, ("vector is out of bounds",))
    return span


@intrinsic(prefer_literal=True)
def load_whole(
    typing_context: TypingContext, array: types.Type, index: types.Type, width: types.Type
) -> Lowering | None:
    """`load` from scratch of the same dtype, padded to whole vectors: no test for the end."""
    if not ((vector := _vector_of(width)) and _can_index(array, index)):
        return None

    def codegen(
        context: TargetContext, builder: ir.IRBuilder, signature: Signature, values: Values
    ) -> ir.Value:
        span = _whole_span(context, builder, signature, values, vector.width)
        return builder.load(span.pointer, align=span.align)

    return vector(array, index, width), codegen


@intrinsic
def store_whole(
    typing_context: TypingContext, array: types.Type, index: types.Type, vector: types.Type
) -> Lowering | None:
    """The counterpart of `load_whole`."""
    if not (isinstance(vector, Vector) and _can_index(array, index)):
        return None

    def codegen(
        context: TargetContext, builder: ir.IRBuilder, signature: Signature, values: Values
    ) -> ir.Value:
        span = _whole_span(context, builder, signature, values, vector.width)
        builder.store(values[2], span.pointer, align=span.align)
        return context.get_dummy_value()

    return types.void(array, index, vector), codegen

"""Run a prepared step from compiled code: check the data, launch, and copy the results out.

Each node has a table, with a row for each step that Python has prepared for it. A thread claims a
row, so chains never share one. A call is described by the addresses of its arrays, followed by
their shapes and strides.
"""

import numba
import numpy as np
from llvmlite import binding, ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from bayesops._cpu.jit import Kernel, kernel, subroutine
from bayesops._cpu.lanes import INDEX, INTEGER
from bayesops._internals.of_numba import Lowering, Signature, TargetContext, TypingContext, Values

ROWS = 64  # the most threads that can run one node at once; others wait
_WORD_BYTES = 8
# A row is a list of 64-bit words, and these constants are positions in it. It has four parts.
#
# 1. The head: the row's state, the address of its count of steps, the CUDA graph with its context
#    and stream, and the driver's four functions. With no GRAPH, the results are computed already.
STATE, STEPS, GRAPH, CONTEXT, STREAM, PUSH, LAUNCH, WAIT, POP, HEAD = range(10)
HELD, READY = range(2)
# 2. For each input: the address that a frozen array must have, the copy that other data must equal,
#    or where to copy a parameter. A zero leaves out that check or copy.
ADDRESS, COPY, FIRST_BYTE, STAGING, NBYTES, INPUT_WORDS = range(6)
# 3. For each output: its address and its size in bytes.
_OUTPUT_WORDS = 2
# 4. The shapes and strides of the inputs, and then the shapes of the outputs.

_tables: dict[int, np.ndarray] = {}  # never freed, since compiled code has their addresses


def _symbol(token: int) -> str:
    return f"bayesops_steps_{token}"


def publish(token: int, table: np.ndarray) -> None:
    _tables[token] = table
    binding.add_symbol(_symbol(token), table.ctypes.data)


def table_reader(token: int) -> Kernel:
    """An intrinsic that gives the table's address. It goes by name, so callers stay cacheable."""

    @intrinsic
    def address(typing_context: TypingContext) -> Lowering:
        def codegen(
            context: TargetContext, builder: ir.IRBuilder, signature: Signature, values: Values
        ) -> ir.Value:
            return builder.ptrtoint(context.get_c_value(builder, INTEGER, _symbol(token)), INTEGER)

        return types.int64(), codegen

    return address


@intrinsic
def address_of(typing_context: TypingContext, array: types.Type) -> Lowering:
    def codegen(
        context: TargetContext, builder: ir.IRBuilder, signature: Signature, values: Values
    ) -> ir.Value:
        return builder.ptrtoint(
            context.make_array(array)(context, builder, values[0]).data, INTEGER
        )

    return types.int64(array), codegen


@intrinsic
def _pointer(typing_context: TypingContext, address: types.Type) -> Lowering:
    def codegen(
        context: TargetContext, builder: ir.IRBuilder, signature: Signature, values: Values
    ) -> ir.Value:
        return builder.inttoptr(values[0], INTEGER.as_pointer())

    return types.CPointer(types.int64)(types.int64), codegen


@intrinsic
def word(typing_context: TypingContext, row: types.Type, index: types.Type) -> Lowering:
    """One word of the row at that address."""

    def codegen(
        context: TargetContext, builder: ir.IRBuilder, signature: Signature, values: Values
    ) -> ir.Value:
        return builder.load(
            builder.gep(builder.inttoptr(values[0], INTEGER.as_pointer()), [values[1]])
        )

    return types.int64(types.int64, types.int64), codegen


@intrinsic
def _compare_and_swap(
    typing_context: TypingContext, address: types.Type, old: types.Type, new: types.Type
) -> Lowering:
    """Atomically replace `old` by `new`, and say whether that happened."""

    def codegen(
        context: TargetContext, builder: ir.IRBuilder, signature: Signature, values: Values
    ) -> ir.Value:
        pointer = builder.inttoptr(values[0], INTEGER.as_pointer())
        return builder.extract_value(builder.cmpxchg(pointer, *values[1:], "seq_cst"), 1)

    return types.boolean(types.int64, types.int64, types.int64), codegen


@intrinsic
def _call(typing_context: TypingContext, function: types.Type, arguments: types.Type) -> Lowering:
    """Call a C function of pointers that returns an int."""

    def codegen(
        context: TargetContext, builder: ir.IRBuilder, signature: Signature, values: Values
    ) -> ir.Value:
        kind = ir.FunctionType(INDEX, [INTEGER] * len(arguments))
        callee = builder.inttoptr(values[0], kind.as_pointer())
        return builder.call(callee, cgutils.unpack_tuple(builder, values[1]))

    return types.int32(types.int64, types.UniTuple(types.int64, len(arguments))), codegen


@intrinsic
def _copy(
    typing_context: TypingContext, target: types.Type, source: types.Type, nbytes: types.Type
) -> Lowering:
    def codegen(
        context: TargetContext, builder: ir.IRBuilder, signature: Signature, values: Values
    ) -> ir.Value:
        pointers = (builder.inttoptr(value, cgutils.voidptr_t) for value in values[:2])
        cgutils.raw_memcpy(builder, *pointers, values[2], 1)
        return context.get_dummy_value()

    return types.void(types.int64, types.int64, types.int64), codegen


_memcmp = types.ExternalFunction("memcmp", types.int32(types.int64, types.int64, types.int64))


@subroutine
def _has_this_layout(row: int, call: np.ndarray, inputs: int, outputs: int) -> bool:
    """The checks that read the row alone, and so need no claim."""
    layouts = HEAD + INPUT_WORDS * inputs + _OUTPUT_WORDS * outputs
    for n in range(inputs, len(call)):
        if call[n] != word(row, layouts + n - inputs):
            return False
    for n in range(inputs):
        address = word(row, HEAD + INPUT_WORDS * n + ADDRESS)
        if address != 0 and address != call[n]:
            return False
    return True


@subroutine
def _has_these_data(row: int, call: np.ndarray, inputs: int) -> bool:
    for n in range(inputs):
        at = HEAD + INPUT_WORDS * n
        copy = word(row, at + COPY)
        if copy and _memcmp(copy, call[n] + word(row, at + FIRST_BYTE), word(row, at + NBYTES)):
            return False
    return True


@kernel
def claim(table: int, width: int, call: np.ndarray, inputs: int, outputs: int) -> int:
    """The address of a row that serves this call, which `finish` must follow; or 0."""
    for row in range(table, table + _WORD_BYTES * width * ROWS, _WORD_BYTES * width):
        if (
            word(row, STATE) == READY
            and _has_this_layout(row, call, inputs, outputs)
            and _compare_and_swap(row, READY, HELD)
        ):
            # Python may have rewritten the row before the claim.
            if _has_this_layout(row, call, inputs, outputs) and _has_these_data(row, call, inputs):
                return row
            _compare_and_swap(row, HELD, READY)
    return 0


@kernel
def finish(row: int, call: np.ndarray, inputs: int, targets: np.ndarray) -> int:
    """Fill the arrays at the addresses in `targets`, and free the row. Returns CUDA's status."""
    status = 0
    if word(row, GRAPH):
        for n in range(inputs):
            at = HEAD + INPUT_WORDS * n
            if word(row, at + STAGING):
                _copy(word(row, at + STAGING), call[n], word(row, at + NBYTES))
        status = _call(word(row, PUSH), (word(row, CONTEXT),))
        if status == 0:
            launched = _call(word(row, LAUNCH), (word(row, GRAPH), word(row, STREAM)))
            waited = _call(word(row, WAIT), (word(row, STREAM),))
            # Popping writes the context to an address. This one holds that context already.
            popped = _call(word(row, POP), (row + _WORD_BYTES * CONTEXT,))
            status = launched or waited or popped
        numba.carray(_pointer(word(row, STEPS)), 1)[0] += 1
    if status == 0:
        for n in range(len(targets)):
            at = HEAD + INPUT_WORDS * inputs + _OUTPUT_WORDS * n
            _copy(targets[n], word(row, at), word(row, at + 1))
    _compare_and_swap(row, HELD, READY)
    return status


@kernel
def change_state(row: int, old: int, new: int) -> bool:
    return _compare_and_swap(row, old, new)

"""The CPU kernel of a listing, on one thread or on several.

The rows are added up in chunks, and the chunks in their order. A chunk's size depends on the shapes
alone, so any number of threads gives the same bits.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from bayesops._cpu.jit import Kernel, kernel, subroutine
from bayesops._cpu.lanes import INTEGER
from bayesops._cpu.threads import num_threads, run_together
from bayesops._internals.of_numba import Lowering, Signature, TargetContext, TypingContext, Values
from bayesops.ops.rowwise.listing import Listing
from bayesops.ops.rowwise.tables import BLOCK
from bayesops.ops.rowwise.vectors import Pointers, RowLoop

FEWEST_ROWS_IN_A_CHUNK = 2**15  # they take longer than handing them to a thread does
_ROWS_PER_PARAMETER = 8  # each chunk also clears a gradient, and adds it to the total
_GAP = 16  # doubles between two chunks' sums, so that threads share no cache line


def _blocks_per_chunk(parameters: int) -> int:
    return max(FEWEST_ROWS_IN_A_CHUNK, _ROWS_PER_PARAMETER * parameters) // BLOCK


_compiled_blocks_per_chunk = subroutine(_blocks_per_chunk)


def _row_loop(listing: Listing, name: str) -> Callable[..., None]:
    """An intrinsic of the arrays that `Pointers` lists, and the first and the stop block."""

    def codegen(
        context: TargetContext, builder: ir.IRBuilder, signature: Signature, values: Values
    ) -> ir.Value:
        pairs = zip(signature.args[0], cgutils.unpack_tuple(builder, values[0]), strict=True)
        arrays = [context.make_array(kind)(context, builder, value) for kind, value in pairs]
        shapes = [cgutils.unpack_tuple(builder, table.shape) for table in arrays[2:5]]
        pointers = Pointers(*(array.data for array in arrays))
        RowLoop(builder, listing, pointers).emit(shapes, *values[1:])
        return context.get_dummy_value()

    def add_rows(
        typing_context: TypingContext, arrays: types.Type, first: types.Type, stop: types.Type
    ) -> Lowering:
        return types.void(arrays, types.int64, types.int64), codegen

    add_rows.__name__ = name  # the kernel cache knows a closure by its repr
    return intrinsic(add_rows)


@cache
def kernel_for(listing: Listing) -> Kernel:
    """It returns the listing's sums, then the gradient times the cotangent, and the total."""
    name = "rows_" + listing.digest()
    add_rows, head, has_gradient = (
        _row_loop(listing, name),
        1 + listing.checks,
        listing.has_gradient,
    )

    def sum_rows(
        parameters: np.ndarray,
        lookups: np.ndarray,
        doubles: np.ndarray,
        singles: np.ndarray,
        indices: np.ndarray,
        cotangent: np.ndarray,
    ) -> tuple[np.ndarray, ...]:
        size, blocks = head + has_gradient * len(parameters), len(doubles)
        length = _compiled_blocks_per_chunk(len(parameters))
        failures = np.zeros(head)
        while True:
            sums = np.zeros(size)
            for first in range(0, blocks, length):
                part = np.zeros(size) if first else sums
                arrays = parameters, lookups, doubles, singles, indices, failures, part
                add_rows(arrays, first, min(first + length, blocks))
                for n in range(size if first else 0):
                    sums[n] += part[n]
            is_settled = True
            for n in range(1, head):
                is_settled &= sums[n] == failures[n]
            if is_settled:
                break
            failures = sums
        gradient, total = np.zeros(size - head), np.empty(())
        if cotangent[()] != 0:  # a sum that the graph drops may have NaN for a gradient
            for n in range(size - head):
                gradient[n] = cotangent[()] * sums[head + n]
        total[()] = sums[0]
        return sums, gradient, total

    sum_rows.__qualname__ = name  # Numba makes the symbol of this, and cached code keeps its symbol
    return kernel(sum_rows)


@intrinsic
def _count_up(typing_context: TypingContext, counter: types.Type) -> Lowering:
    """Atomically add one to an array's first entry, and return what it held."""

    def codegen(
        context: TargetContext, builder: ir.IRBuilder, signature: Signature, values: Values
    ) -> ir.Value:
        first = context.make_array(counter)(context, builder, values[0]).data
        return builder.atomic_rmw("add", first, INTEGER(1), "monotonic")

    return types.int64(counter), codegen


@cache
def _kernel_for_threads(listing: Listing) -> Kernel:
    """It takes chunks until none is left, and adds each to its own row of `parts`."""
    name = "chunks_" + listing.digest()
    add_rows = _row_loop(listing, name)

    def take_chunks(
        inputs: tuple[np.ndarray, ...], length: int, taken: np.ndarray, parts: np.ndarray
    ) -> None:
        parameters, lookups, doubles, singles, indices, failures = inputs
        chunk = _count_up(taken)
        while chunk < len(parts):
            arrays = parameters, lookups, doubles, singles, indices, failures, parts[chunk]
            add_rows(arrays, chunk * length, min((chunk + 1) * length, len(doubles)))
            chunk = _count_up(taken)

    take_chunks.__qualname__ = name
    return kernel(take_chunks)


def sum_on_threads(listing: Listing, arrays: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The gradient and the total, from the kernel's arguments."""
    parameters, _, doubles, *_, cotangent = arrays
    length, head = _blocks_per_chunk(len(parameters)), 1 + listing.checks
    chunks, size = math.ceil(len(doubles) / length), head + listing.has_gradient * len(parameters)
    if (threads := min(num_threads(), chunks)) > 1 and cotangent != 0:
        parts, no_failures = np.zeros((chunks, size + _GAP)), np.zeros(head)
        arguments = (*arrays[:-1], no_failures), length, np.zeros(1, np.int64), parts
        run_together([partial(_kernel_for_threads(listing), *arguments)] * threads)
        with np.errstate(all="ignore"):
            sums = parts.sum(axis=0)  # along this axis, NumPy adds in order
            if not sums[1:head].any():  # a row that fails a check also changes the other chunks
                return cotangent * sums[head:size], np.array(sums[0])
    return kernel_for(listing)(*arrays)[1:]

"""The CPU kernel of a listing for a batch, which has a line of doubles for each row.

A sampler draws its rows at random, so it keeps each in one stretch of memory. The kernel turns a
block of lines into columns, and goes on as it does for tables.
"""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from bayesops._cpu.jit import Kernel, kernel
from bayesops._cpu.lanes import DOUBLE, INDEX, INTEGER, splat
from bayesops._cpu.simd import REGISTER
from bayesops._internals.of_numba import Lowering, Signature, TargetContext, TypingContext, Values
from bayesops.ops.rowwise.listing import COLUMNS, Listing
from bayesops.ops.rowwise.steps import Step
from bayesops.ops.rowwise.tables import BLOCK
from bayesops.ops.rowwise.vectors import Pointers, RowLoop, runs_of, transpose


def _width_of(listing: Listing) -> int:
    return max(int(step.detail) for step in listing.steps if step.name in COLUMNS)


class BatchLoop(RowLoop):
    """A column's number is its place in a line. The weight is the last, and is not in the line."""

    def __init__(
        self, builder: ir.IRBuilder, listing: Listing, arrays: Sequence[ir.Value], count: ir.Value
    ) -> None:
        parameters, lookups, self._lines, self._weights, self._values, failures, sums = arrays
        self._count, steps = count, listing.steps
        self._columns = {int(step.detail): step for step in steps if step.name in COLUMNS}
        self._width = _width_of(listing)
        self._weight = self._columns.pop(self._width)
        factors = steps[listing.sums[0].term].operands
        (self._unweighted,) = (n for n in factors if steps[n] != self._weight)
        doubles, indices = (
            cgutils.alloca_once(builder, kind, (self._width + 1) * BLOCK)
            for kind in (DOUBLE, INDEX)
        )
        doubles.align = indices.align = 8 * REGISTER
        pointers = Pointers(parameters, lookups, doubles, None, indices, failures, sums)
        super().__init__(builder, listing, pointers)

    def emit_batch(self) -> None:
        rounded_up = self.builder.add(self._count, INTEGER(BLOCK - 1))
        blocks = self.builder.udiv(rounded_up, INTEGER(BLOCK))
        self._emit_blocks(INTEGER(0), blocks, {self._unweighted})

    def _start_block(self) -> None:
        """Copies of the batch's last row fill its vector."""
        builder = self.builder
        self._first = builder.mul(self._block, INTEGER(BLOCK))
        self._rows_in_a_block = self._lesser(builder.sub(self._count, self._first), INTEGER(BLOCK))
        last = builder.sub(self._count, INTEGER(1))
        with self._each_vector():
            rows = [self._lesser(self._ahead(lane), last) for lane in range(REGISTER)]
            self._store(self._weights_of(rows, last), self._entry(self._weight))
            for _, first, count in runs_of((0, number) for number in self._columns):
                kind = ir.VectorType(DOUBLE, count)
                parts = [self._load(kind, self._in_line(row, first)) for row in rows]
                for number, vector in enumerate(transpose(builder, parts), first):
                    if (column := self._columns[number]).name == "index":
                        vector = builder.fptosi(vector, ir.VectorType(INDEX, REGISTER))
                    self._store(vector, self._entry(column))

    def _weights_of(self, rows: Sequence[ir.Value], last: ir.Value) -> ir.Value:
        """The last row's copies share its weight. A weight of 0 would turn -inf to NaN."""
        builder, one = self.builder, ir.VectorType(DOUBLE, 1)
        (weights,) = transpose(builder, [self._load(one, self._at(self._weights, n)) for n in rows])
        copies = builder.sub(INTEGER(REGISTER), builder.urem(last, INTEGER(REGISTER)))
        share = builder.fdiv(DOUBLE(1), builder.uitofp(copies, DOUBLE))
        lanes = ir.VectorType(INTEGER, REGISTER)(list(range(REGISTER)))
        its_lane = splat(builder, builder.sub(last, rows[0]), REGISTER)
        shared = builder.fmul(weights, splat(builder, share, REGISTER))
        return builder.select(builder.icmp_signed(">=", lanes, its_lane), shared, weights)

    def _end_block(self) -> None:
        with self._each_vector():
            self._store(self._floats(self._unweighted), self._at(self._values, self._ahead(0)))

    def _entry(self, column: Step, blocks_ahead: int = 0) -> ir.Value:
        table, number = getattr(self.pointers, column.name), int(column.detail)
        if blocks_ahead:  # a vector's lines hold a vector for each column, so each prefetches one
            return self._in_line(self._ahead(blocks_ahead * BLOCK), number * REGISTER)
        return self._at(self._at(table, number * BLOCK), self._row)

    def _ahead(self, rows: int) -> ir.Value:
        """The number in the batch of the row so far past this vector's first."""
        return self.builder.add(self.builder.add(self._first, self._row), INTEGER(rows))

    def _in_line(self, row: ir.Value, place: int) -> ir.Value:
        return self._at(self._at(self._lines, self.builder.mul(row, INTEGER(self._width))), place)

    def _lesser(self, x: ir.Value, y: ir.Value) -> ir.Value:
        return self.builder.select(self.builder.icmp_signed("<", x, y), x, y)


def _batch_loop(listing: Listing, name: str) -> Callable[..., None]:
    def codegen(
        context: TargetContext, builder: ir.IRBuilder, signature: Signature, values: Values
    ) -> ir.Value:
        pairs = zip(signature.args[0], cgutils.unpack_tuple(builder, values[0]), strict=True)
        arrays = [context.make_array(kind)(context, builder, value).data for kind, value in pairs]
        BatchLoop(builder, listing, arrays, values[1]).emit_batch()
        return context.get_dummy_value()

    def add_rows(typing_context: TypingContext, arrays: types.Type, count: types.Type) -> Lowering:
        return types.void(arrays, types.int64), codegen

    add_rows.__name__ = name  # the kernel cache knows a closure by its repr
    return intrinsic(add_rows)


@cache
def kernel_for(listing: Listing) -> Kernel:
    """It returns the weighted total, its gradient, and each row's value before weighting."""
    name, head = "batch_" + listing.digest(), 1 + listing.checks
    add_rows, width = _batch_loop(listing, name), _width_of(listing)

    def sum_batch(
        parameters: np.ndarray, lookups: np.ndarray, lines: np.ndarray, weights: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        size, count = head + len(parameters), len(weights)
        if len(lines) != count * width:
            raise ValueError("A batch needs one line for each weight.")
        memory = np.empty(head + size + count + REGISTER)
        failures, sums, values = memory[:head], memory[head : head + size], memory[head + size :]
        for n in range(head):
            failures[n] = 0
        is_settled = False
        while not is_settled:
            for n in range(size):
                sums[n] = 0
            add_rows((parameters, lookups, lines, weights, values, failures, sums), count)
            is_settled = True
            for n in range(1, head):
                is_settled &= sums[n] == failures[n]
                failures[n] = sums[n]
        return sums[:1], sums[head:], values[:count]

    sum_batch.__qualname__ = name  # Numba makes the symbol of this
    return kernel(sum_batch)

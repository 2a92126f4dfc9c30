"""Write a listing as LLVM instructions, which take a SIMD vector of rows at a time."""

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import reduce
from itertools import batched
from typing import NamedTuple

from llvmlite import ir
from numba.core import cgutils

from bayesops._cpu import special
from bayesops._cpu.lanes import DOUBLE, INDEX, INTEGER, SINGLE, Lanes, declare, splat
from bayesops._cpu.simd import REGISTER
from bayesops.ops.rowwise.functions import LIBRARY
from bayesops.ops.rowwise.listing import COLUMNS, Condition, Listing, Sum
from bayesops.ops.rowwise.stages import Stage, make_stages
from bayesops.ops.rowwise.steps import Step
from bayesops.ops.rowwise.tables import BLOCK

_FLOATS, _MASKS = ir.VectorType(DOUBLE, REGISTER), ir.VectorType(INTEGER, REGISTER)
_SIDE_BY_SIDE = 4  # neighbouring parameters that one instruction gathers, or adds to
# The stages read a block in a burst, which the processor's own prefetching does not foresee.
_BLOCKS_AHEAD = 2


def _log1p(x: Lanes) -> Lanes:
    is_huge = x > 2.0**1000
    x_scaled = is_huge.select(x * 2.0**-64, x)
    k, power = special.nearest_power_of_two(x_scaled + 1.0)
    ratio = (x_scaled + (1.0 - power)) / ((x_scaled + 1.0) + power)
    value = special.log_from_parts(is_huge.select(k + 64.0, k), ratio)
    value = (x < math.inf).select(value, x)
    return (x > -1.0).select(value, x.equals(-1.0).select(-math.inf, math.nan))


_OF_FLOATS: dict[str, Callable[..., Lanes]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "lt", "le")},
    **{"true_div": operator.truediv, "eq": Lanes.equals, "fma": Lanes.fma},
    **{"exp": special.exp, "log": special.log},
    **{"log1p": _log1p, "log1p_of_fraction": special.fast_log1p},
}


class Pointers(NamedTuple):
    """Where each of a kernel's arrays starts."""

    parameters: ir.Value
    lookups: ir.Value
    double: ir.Value
    single: ir.Value
    index: ir.Value
    failures: ir.Value  # the sums of an earlier pass
    sums: ir.Value


class RowLoop:
    """Within a stage a truth value stays a vector of bits, and an index stays a pointer."""

    def __init__(self, builder: ir.IRBuilder, listing: Listing, pointers: Pointers) -> None:
        self.builder, self.listing, self.pointers = builder, listing, pointers
        self._constant: dict[int, ir.Value] = {}  # the steps that are the same in every row
        self._current: dict[int, ir.Value] = {}  # those at hand for the rows of this vector
        # For each step's values in a block: where they are, and whether they are truth values.
        self._kept: dict[int, tuple[ir.Value, bool]] = {}
        self._gathered: dict[tuple[int, int], ir.Value] = {}  # by index and position

    def emit(self, shapes: Sequence[Sequence[ir.Value]], first: ir.Value, stop: ir.Value) -> None:
        """Add the blocks from `first` to `stop` to the sums, given the tables' shapes."""
        self._widths = {table: shape[1] for table, shape in zip(COLUMNS, shapes, strict=True)}
        # Given it as a constant, LLVM would unroll every stage, and take long to compile them.
        self._rows_in_a_block = shapes[0][2]
        self._emit_blocks(first, stop, set())

    def _start_block(self) -> None:
        """For a loop whose tables have to be filled first."""

    def _end_block(self) -> None:
        """For a loop that has more outputs than the sums."""

    def _emit_blocks(self, first: ir.Value, stop: ir.Value, used_at_the_end: set[int]) -> None:
        builder, listing, stages = self.builder, self.listing, make_stages(self.listing)
        self._totals = {
            target: cgutils.alloca_once_value(builder, _FLOATS(None))
            for stage in stages
            for target in stage.sums
        }
        for position, varies in enumerate(listing.varies()):
            if not varies:
                self._constant[position] = self._compute(listing.steps[position])
        scattered = listing.indexed()
        used_at_the_end = used_at_the_end | {target.term for target in scattered}
        columns = [step for step in listing.steps if step.name in COLUMNS]
        always = [number for number, stage in enumerate(stages) if not stage.guard]
        shares = {number: columns[n :: len(always)] for n, number in enumerate(always)}
        with cgutils.for_range_slice(builder, first, stop, INTEGER(1)) as (self._block, _):
            self._start_block()
            for number, stage in enumerate(stages):
                used = _used_by(listing, stages[number + 1 :]) | used_at_the_end
                with builder.if_then(self._is_needed(stage.guard)):
                    self._emit_stage(stage, used, shares.get(number, []))
            self._emit_scatters(scattered)
            self._end_block()
        for target, total in self._totals.items():
            place = self._at(self.pointers.sums, target.position)
            arguments = [builder.load(place), builder.load(total)]
            add_lanes = declare(builder, "llvm.vector.reduce.fadd", _FLOATS, DOUBLE, arguments)
            builder.store(builder.call(add_lanes, arguments), place)

    @contextmanager
    def _each_vector(self) -> Iterator[None]:
        bounds = INTEGER(0), self._rows_in_a_block, INTEGER(REGISTER)
        with cgutils.for_range_slice(self.builder, *bounds) as (self._row, _):
            self._current, self._gathered = {}, {}
            yield

    def _is_needed(self, guard: Sequence[Condition]) -> ir.Value:
        builder = self.builder
        if not guard:
            return cgutils.true_bit
        is_uniform = all(position in self._constant for position, _ in guard)
        found = cgutils.alloca_once_value(builder, _MASKS(None))
        with nullcontext() if is_uniform else self._each_vector():
            meets = reduce(builder.and_, (self._truths(*condition) for condition in guard))
            builder.store(builder.or_(builder.load(found), builder.sext(meets, _MASKS)), found)
        lanes = builder.icmp_signed("<", builder.load(found), _MASKS(None))
        bits = builder.bitcast(lanes, ir.IntType(REGISTER))
        return builder.icmp_unsigned("!=", bits, bits.type(0))

    def _emit_stage(self, stage: Stage, used_later: set[int], prefetched: Sequence[Step]) -> None:
        builder, steps = self.builder, self.listing.steps
        with self._each_vector():
            for column in prefetched:
                self._prefetch(self._entry(column, _BLOCKS_AHEAD))
            gathers = (steps[n] for n in stage.steps if steps[n].name == "gather")
            for index, start, count in runs_of((s.operands[0], int(s.detail)) for s in gathers):
                vectors = self._gather(self.pointers.parameters, index, start, count)
                self._gathered |= {(index, start + n): x for n, x in enumerate(vectors)}
            for position in stage.steps:
                value = self._current[position] = self._compute(steps[position])
                if position in used_later:
                    self._keep(position, value)
            for target in stage.sums:
                total = self._totals[target]
                builder.store(builder.fadd(builder.load(total), self._floats(target.term)), total)

    def _prefetch(self, place: ir.Value) -> None:
        """It cannot fault, so it may reach past the end of a table."""
        to_read, into_every_cache, as_data = INDEX(0), INDEX(3), INDEX(1)
        address = self.builder.bitcast(place, cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [address.type, *[INDEX] * 3])
        prefetch = cgutils.get_or_insert_function(self.builder.module, kind, "llvm.prefetch.p0")
        self.builder.call(prefetch, [address, to_read, into_every_cache, as_data])

    def _entry(self, column: Step, blocks_ahead: int = 0) -> ir.Value:
        """Where a block has this vector's rows of a column."""
        builder, (table, _, number) = self.builder, column
        block = builder.add(self._block, INTEGER(blocks_ahead))
        number = builder.add(builder.mul(block, self._widths[table]), INTEGER(number))
        start = self._at(getattr(self.pointers, table), builder.mul(number, INTEGER(BLOCK)))
        return self._at(start, self._row)

    def _keep(self, position: int, value: ir.Value) -> None:
        builder, is_truth = self.builder, value.type != _FLOATS
        with builder.goto_entry_block():
            # Zeros, since what a skipped stage leaves is still read, though never chosen.
            room = builder.alloca(ir.ArrayType(_FLOATS, BLOCK // REGISTER))
            cgutils.memset(builder, room, INTEGER(8 * BLOCK), 0)
            self._kept[position] = builder.bitcast(room, DOUBLE.as_pointer()), is_truth
        value = builder.sext(value, _MASKS) if is_truth else value
        self._store(value, self._at(self._kept[position][0], self._row))

    def _at(self, pointer: ir.Value, offset: int | ir.Value) -> ir.Value:
        return self.builder.gep(pointer, [INTEGER(offset) if isinstance(offset, int) else offset])

    def _load(self, kind: ir.Type, place: ir.Value) -> ir.Value:
        return self.builder.load(self.builder.bitcast(place, kind.as_pointer()), align=4)

    def _store(self, value: ir.Value, place: ir.Value) -> None:
        self.builder.store(value, self.builder.bitcast(place, value.type.as_pointer()), align=8)

    def _value(self, position: int) -> ir.Value:
        if position in self._constant:
            return self._constant[position]
        if position not in self._current:
            self._current[position] = self._fetch(position)
        return self._current[position]

    def _fetch(self, position: int) -> ir.Value:
        builder, step = self.builder, self.listing.steps[position]
        if position in self._kept:
            room, is_truth = self._kept[position]
            value = self._load(_MASKS if is_truth else _FLOATS, self._at(room, self._row))
            return builder.icmp_signed("<", value, _MASKS(None)) if is_truth else value
        place = self._entry(step)
        if step.name == "single":
            return builder.fpext(self._load(ir.VectorType(SINGLE, REGISTER), place), _FLOATS)
        return place if step.name == "index" else self._load(_FLOATS, place)

    def _floats(self, position: int) -> ir.Value:
        value = self._value(position)
        return value if value.type == _FLOATS else self.builder.uitofp(value, _FLOATS)

    def _truths(self, position: int, wanted: bool = True) -> ir.Value:
        value = self._value(position)
        if value.type == _FLOATS:
            value = self.builder.fcmp_unordered("!=", value, _FLOATS(None))
        return value if wanted else self.builder.not_(value)

    def _compute(self, step: Step) -> ir.Value:
        builder, pointers, (name, operands, detail) = self.builder, self.pointers, step
        match name:
            case "number":
                return _FLOATS([DOUBLE(float(detail))] * REGISTER)
            case "parameter":
                return splat(builder, builder.load(self._at(pointers.parameters, detail)), REGISTER)
            case "holds":
                failures = builder.load(self._at(pointers.failures, 1 + int(detail)))
                return splat(builder, builder.fcmp_ordered("==", failures, DOUBLE(0)), REGISTER)
            case "gather":
                return self._gathered[operands[0], int(detail)]
            case "lookup":
                return self._gather(pointers.lookups, operands[0], int(detail), 1)[0]
            case "and_" | "or_":
                return getattr(builder, name)(*map(self._truths, operands))
            case "invert":
                return self._truths(operands[0], False)
            case "switch":
                return builder.select(self._truths(operands[0]), *map(self._floats, operands[1:]))
        return _call(builder, name, list(map(self._floats, operands)))

    def _places(self, array: ir.Value, index: int, start: int) -> list[ir.Value]:
        builder, lanes = self.builder, range(REGISTER)
        offsets = (builder.load(self._at(self._value(index), lane)) for lane in lanes)
        return [self._at(self._at(array, start), builder.zext(n, INTEGER)) for n in offsets]

    def _gather(self, array: ir.Value, index: int, start: int, count: int) -> list[ir.Value]:
        kind = ir.VectorType(DOUBLE, count)
        rows = [self._load(kind, place) for place in self._places(array, index, start)]
        return transpose(self.builder, rows)

    def _emit_scatters(self, sums: Sequence[Sum]) -> None:
        """Lane by lane, since two lanes may add to one place."""
        builder, terms = self.builder, {(s.offset or 0, s.position): s.term for s in sums}
        for runs in batched(runs_of(terms), 3):  # so many overlap their waits for memory
            with self._each_vector():
                for index, start, count in runs:
                    vectors = [self._floats(terms[index, start + n]) for n in range(count)]
                    places = self._places(self.pointers.sums, index, start)
                    for place, row in zip(places, transpose(builder, vectors), strict=True):
                        self._store(builder.fadd(self._load(row.type, place), row), place)


def _used_by(listing: Listing, stages: Sequence[Stage]) -> set[int]:
    used = {x for stage in stages for n in stage.steps for x in listing.steps[n].operands}
    used |= {position for stage in stages for position, _ in stage.guard}
    return used | {target.term for stage in stages for target in stage.sums}


def runs_of(places: Iterable[tuple[int, int]]) -> Iterator[tuple[int, int, int]]:
    """From pairs of an index and a position, to (index, first position, 1, 2 or 4 positions)."""
    left = set(places)
    for index, start in sorted(left):
        count = _SIDE_BY_SIDE
        while count and not left >= (run := {(index, start + n) for n in range(count)}):
            count //= 2
        if count:
            left -= run
            yield index, start, count


def transpose(builder: ir.IRBuilder, vectors: list[ir.Value]) -> list[ir.Value]:
    """The number of vectors is a power of two."""

    def shuffle(first: ir.Value, second: ir.Value, lanes: range) -> ir.Value:
        return builder.shuffle_vector(first, second, ir.VectorType(INDEX, len(lanes))(list(lanes)))

    length = vectors[0].type.count
    while len(vectors) > 1:
        vectors = [shuffle(x, y, range(2 * x.type.count)) for x, y in batched(vectors, 2)]
    (joined,) = vectors
    return [shuffle(joined, joined, range(n, joined.type.count, length)) for n in range(length)]


def _call(builder: ir.IRBuilder, name: str, operands: list[ir.Value]) -> ir.Value:
    if name in _OF_FLOATS:
        return _OF_FLOATS[name](*(Lanes(builder, operand) for operand in operands)).value
    if name not in LIBRARY:
        return builder.call(declare(builder, f"llvm.{name}", _FLOATS, _FLOATS, operands), operands)
    kind = ir.FunctionType(DOUBLE, [DOUBLE] * len(operands))
    function = cgutils.get_or_insert_function(builder.module, kind, LIBRARY[name])
    vector = _FLOATS(None)
    for lane in map(INDEX, range(REGISTER)):
        result = builder.call(function, [builder.extract_element(x, lane) for x in operands])
        vector = builder.insert_element(vector, result, lane)
    return vector

"""Lay a formula's data out for its kernels, with identical rows merged.

Each table has the axes (blocks, columns, rows of a block), so that a kernel reads it once from end
to end, whether by SIMD vectors or by the threads of a warp.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from bayesops.ops.rowwise.listing import COLUMNS
from bayesops.ops.rowwise.steps import Builder, Formula, Value, extract, needed_for

BLOCK = 64  # rows, so few that all their steps stay in the first cache
_CONDITION_BITS, _TILE_BITS, _HASH_BITS = 4, 21, 39  # of the key by which rows are sorted
_TILE = 1024  # parameters that rows next to each other gather from: 8 kB, and as much gradient
_LINES_AT_ONCE = 2048  # they stay in the cache while one column after another is written
_ODD = np.uint64(0x9E3779B97F4A7C15)  # Knuth's multiplier for hashing


class Tables(NamedTuple):
    doubles: np.ndarray
    singles: np.ndarray  # the columns that float32 holds exactly, such as counts and indicators
    indices: np.ndarray


def distinct_rows(columns: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """One row of each kind, and the kind of each row."""
    order = np.argsort(_hash(columns), kind="stable")
    is_first = _starts_a_run(columns, order)
    kinds = np.empty(len(order), np.int64)
    kinds[order] = np.cumsum(is_first) - 1
    return order[is_first], kinds


def lay_out(result: Value, columns: Sequence[np.ndarray], rows: int) -> tuple[Formula, Tables, int]:
    """The formula whose sum over the tables is the result's over the rows, and the distinct rows.

    The result reads the 64-bit `columns` by its `double` and `index` steps.
    """
    data = _read_by(result, columns)
    order = np.argsort(_sort_key(needed_for([result]), data, rows), kind="stable")
    starts = np.flatnonzero(_starts_a_run(list(data.values()), order))
    kept, weights = _fill_last_block(order[starts], np.diff(starts, append=rows))

    builder = Builder()
    parts: dict[str, list[np.ndarray]] = {"double": [], "single": [], "index": []}

    def place(column: np.ndarray) -> Value:
        with np.errstate(over="ignore"):
            narrow = column.astype(np.float32 if column.dtype == float else np.int32)
        name = "index"
        if column.dtype == float:
            name = "single" if np.array_equal(narrow, column) else "double"
        parts[name].append(column if name == "double" else narrow)
        return _marked(builder.add(name, detail=len(parts[name]) - 1), column)

    formula = _weighted(result, place(weights), lambda value: place(data[value][kept]))
    dtypes = (np.float64, np.float32, np.int32)
    tables = (_blocks(*pair, len(kept)) for pair in zip(parts.values(), dtypes, strict=True))
    return formula, Tables(*tables), len(starts)


def as_lines(result: Value, columns: Sequence[np.ndarray], rows: int) -> tuple[Formula, np.ndarray]:
    """For batches: a line of doubles for each row, and a formula whose last column is a weight."""
    data, builder = _read_by(result, columns), Builder()
    numbers = {value: number for number, value in enumerate(data)}
    lines = np.empty((rows, len(data)))
    for start in range(0, rows, _LINES_AT_ONCE):
        part = slice(start, start + _LINES_AT_ONCE)
        for value, column in data.items():
            lines[part, numbers[value]] = column[part]

    def place(value: Value) -> Value:
        return _marked(builder.add(value.name, detail=numbers[value]), data[value])

    return _weighted(result, builder.add("double", detail=len(data)), place), lines


def _read_by(result: Value, columns: Sequence[np.ndarray]) -> dict[Value, np.ndarray]:
    return {v: columns[int(v.detail)] for v in needed_for([result]) if v.name in COLUMNS}


def _marked(value: Value, column: np.ndarray) -> Value:
    return value if np.isfinite(column).all() else value.apply("detach")


def _weighted(result: Value, weight: Value, place: Callable[[Value], Value]) -> Formula:
    """The result times a weight, with its columns in their new places."""
    new: dict[Value, Value] = {}
    for value in needed_for([result]):
        if value.name in COLUMNS:
            new[value] = place(value)
        else:
            operands = (new[operand] for operand in value.operands)
            new[value] = weight.builder.add(value.name, *operands, detail=value.detail)
    return extract([new[result].apply("weigh", weight)])[0]


def _hash(columns: Sequence[np.ndarray]) -> np.ndarray:
    mixed = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        mixed ^= column.view(np.uint64)
        mixed ^= mixed >> np.uint64(32)
        mixed *= _ODD
    return mixed


def _starts_a_run(columns: Sequence[np.ndarray], order: np.ndarray) -> np.ndarray:
    """Whether each row, in this order, differs from the one before."""
    same = np.arange(1, len(order))
    for column in columns:
        bits = column.view(np.uint64)
        same = same[bits[order[same]] == bits[order[same - 1]]]
    is_first = np.ones(len(order), bool)
    is_first[same] = False
    return is_first


def _sort_key(values: Sequence[Value], data: dict[Value, np.ndarray], rows: int) -> np.ndarray:
    """Rows that take the same branches come together, so that a kernel can skip the others.

    Then come rows that gather from one stretch of a long vector, which stays in the cache. Beyond
    that the order is a hash's: twins meet, and neighbours seldom wait for each other's sums.
    """
    key = np.zeros(rows, np.uint64)
    conditions = (v.operands[0] for v in values if v.name == "switch" and v.operands[0] in data)
    for condition in list(dict.fromkeys(conditions))[:_CONDITION_BITS]:
        key = 2 * key + (data[condition] != 0)
    key <<= np.uint64(_TILE_BITS)
    if indices := [column for value, column in data.items() if value.name == "index"]:
        key += (max(indices, key=np.max) // _TILE).astype(np.uint64)
    key <<= np.uint64(_HASH_BITS)
    return key + (_hash(list(data.values())) >> np.uint64(64 - _HASH_BITS)) if data else key


def _fill_last_block(rows: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Copies of the last row share its weight. A weight of 0 would turn -inf to NaN."""
    copies = -len(rows) % BLOCK
    shares = np.full(copies + 1, 1 / BLOCK)
    shares[0] = 1 - copies / BLOCK
    return np.pad(rows, (0, copies), "edge"), np.concatenate([counts[:-1], counts[-1] * shares])


def _blocks(columns: Sequence[np.ndarray], dtype: type, rows: int) -> np.ndarray:
    table: np.ndarray = np.empty((rows // BLOCK, len(columns), BLOCK), dtype)
    for number, column in enumerate(columns):
        table[:, number] = column.reshape(-1, BLOCK)
    return table

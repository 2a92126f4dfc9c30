"""Remember each row's log-gamma terms, which cost as much as the rest and seldom change.

Rows are recognised by their contents, so `pm.set_data`, minibatches and edits in place are all
safe. A row's fingerprint hashes its projections on a random vector, which the kernel computes
as it reads the counts.
"""

from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba.core import types
from numba.extending import intrinsic

from bayesops._cpu.lanes import INTEGER
from bayesops.ops.mixture.layout import TILE, stage

PROJECTION = np.random.default_rng(0).uniform(1.0, 2.0, TILE)
_MULTIPLIERS = np.random.default_rng(1).integers(2**64, size=TILE, dtype=np.uint64) | np.uint64(1)

_SLOTS, _WAYS = 1 << 17, 4
_SYMBOL = "bayesops_mixture_memo"
# Each slot holds (fingerprint ^ value, value): one that two threads tore matches no row.
_table = np.zeros(2 * _SLOTS, np.uint64)
binding.add_symbol(_SYMBOL, _table.ctypes.data)


@intrinsic
def _words(typing_context: Any) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        symbol = context.get_c_value(builder, INTEGER, _SYMBOL)
        return builder.bitcast(symbol, ir.PointerType(INTEGER))

    return types.CPointer(types.uint64)(), codegen


@stage
def absorb(fingerprint: Any, number: float) -> Any:
    """Fold a float's bits into a fingerprint, with SplitMix64's mixer."""
    x = (fingerprint ^ np.float64(number).view(np.uint64)) + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


@stage
def fingerprint_of(values: np.ndarray) -> Any:
    """Hashes every bit: dispersions span too many orders of magnitude for a projection."""
    fingerprint = np.uint64(1)
    for start in range(0, len(values), TILE):
        words, mixed = values[start : start + TILE].view(np.uint64), np.uint64(0)
        for n in range(len(words)):
            mixed += (words[n] ^ (words[n] >> np.uint64(32))) * _MULTIPLIERS[n]
        fingerprint = absorb(fingerprint ^ mixed, 0.0)
    return fingerprint


@stage
def _bucket(fingerprint: Any) -> Any:
    return 2 * (np.int64(fingerprint) & (_SLOTS - _WAYS))


@stage
def recall(fingerprint: Any) -> float:
    """The value remembered, or NaN."""
    words, first = _words(), _bucket(fingerprint)
    for slot in range(first, first + 2 * _WAYS, 2):
        bits = words[slot + 1]
        if words[slot] ^ bits == fingerprint:
            return np.uint64(bits).view(np.float64)
    return np.nan


@stage
def remember(fingerprint: Any, value: float) -> None:
    """Put the value first in its bucket, and forget the bucket's oldest."""
    words, first = _words(), _bucket(fingerprint)
    for word in range(first + 2 * _WAYS - 1, first + 1, -1):
        words[word] = words[word - 2]
    bits = np.float64(value).view(np.uint64)
    words[first], words[first + 1] = fingerprint ^ bits, bits

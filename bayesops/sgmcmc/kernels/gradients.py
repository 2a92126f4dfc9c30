"""Evaluate a compiled model on chosen rows, and estimate its gradient from a minibatch."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.extending import intrinsic

from bayesops._cpu.arrays import CACHE_LINE
from bayesops._cpu.jit import kernel, subroutine
from bayesops._cpu.simd import prefetch
from bayesops._internals.of_numba import emit_call
from bayesops.sgmcmc.kernels.centring import Centring, pull_back, push_forward

_VECTOR = numba.float64[::1]
# Position, row weights, prior weight, the batch's data, all other data, others' variables.
MODEL_ARGUMENTS = (_VECTOR,) * 6
# The log density, its gradient and each row's log-likelihood, end to end.
_MODEL_RESULT = types.UniTuple(numba.float64[:], 1)

_CACHE_LINES_AHEAD = 128  # so many are copied in the time that one takes to come from memory
_VALUES_AHEAD = 64  # of each row; the processor foresees the rest of a longer one
_VALUES_PER_CACHE_LINE = CACHE_LINE // 8


class Density(NamedTuple):
    """A compiled log density and its data."""

    address: int
    table: np.ndarray  # one line per row of data, so that a row is one stretch of memory
    edges: np.ndarray  # where each of the model's arrays starts and ends within a line
    unbatched: np.ndarray  # the other data
    others: np.ndarray  # the variables that other samplers update
    rows_per_call: int  # few enough for the model's arrays to stay in the cache
    centring: Centring


class RowSampler(NamedTuple):
    """Which rows a step reads. Batches are drawn with replacement."""

    batch_size: int
    reads_all: bool  # then the gradient is exact
    is_weighted: bool  # whether rows come from the pool, or are equally likely
    pool: np.ndarray  # row numbers, each repeated in proportion to its probability
    inverse_probability: np.ndarray


class ControlVariate(NamedTuple):
    """Estimate only the change in the gradient since an anchor (Baker et al., 2019)."""

    is_on: bool
    moves: bool  # with the chain, once in each pass over the data: SVRG (Dubey et al., 2016)
    anchor: np.ndarray
    others: np.ndarray  # the other samplers' variables when the anchor was set
    exact: np.ndarray  # the full log density and gradient there


class Estimator(NamedTuple):
    rows: RowSampler
    control: ControlVariate


@intrinsic
def _call_model(
    typing_context: Context, address: types.Type, arguments: types.Type
) -> tuple[Signature, Callable[..., ir.Value]]:
    """Call a function that Numba compiled, knowing only its address."""

    def codegen(
        context: BaseContext, builder: ir.IRBuilder, _: Signature, values: Sequence[ir.Value]
    ) -> ir.Value:
        arguments = cgutils.unpack_tuple(builder, values[1])
        return emit_call(context, builder, values[0], _MODEL_RESULT(*MODEL_ARGUMENTS), arguments)

    return _MODEL_RESULT(numba.int64, types.UniTuple(_VECTOR, len(MODEL_ARGUMENTS))), codegen


@subroutine
def _on_batch(
    density: Density,
    position: np.ndarray,
    weights: np.ndarray,
    prior_weight: float,
    batch: np.ndarray,
    others: np.ndarray,
) -> np.ndarray:
    """The model's result, in the sampler's coordinates."""
    size, updates = position.size, density.centring.rates.size
    scratch = np.empty(size + updates + 1)
    x, multiples, prior = scratch[:size], scratch[size:-1], scratch[-1:]
    for k in range(size):
        x[k] = position[k]
    prior[0] = prior_weight
    log_jacobian = push_forward(density.centring, x, multiples)
    (result,) = _call_model(density.address, (x, weights, prior, batch, density.unbatched, others))
    result[0] += prior_weight * log_jacobian
    pull_back(density.centring, x, multiples, prior_weight, result[1:])
    return result


@subroutine
def _gather(table: np.ndarray, edges: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Copy rows out of the table, so that each of the model's arrays is contiguous."""
    count, width = rows.size, table.shape[1]
    in_order = 0
    while in_order < count and rows[in_order] == rows[0] + in_order:
        in_order += 1
    if edges.size == 2 and 0 < in_order == count:  # the table has them as they are needed
        return table[rows[0] : rows[0] + count].reshape(count * width)
    batch = np.empty(count * width)
    fetched = min(width, _VALUES_AHEAD)
    rows_ahead = _CACHE_LINES_AHEAD // (fetched // _VALUES_PER_CACHE_LINE + 2)
    for i in range(-rows_ahead if count else 0, count):
        if i + rows_ahead < count:
            ahead = rows[i + rows_ahead]
            for offset in range(0, fetched, _VALUES_PER_CACHE_LINE):
                prefetch(table, (ahead, offset), 1)
            prefetch(table, (ahead, max(width - 1, 0)), 1)
        if i < 0:
            continue
        # Unsigned indices spare Numba's test for negative ones.
        row = np.uint64(rows[i])
        for array in range(edges.size - 1):
            first, length = edges[array], edges[array + 1] - edges[array]
            source, destination = np.uint64(first), np.uint64(first * count + i * length)
            if length == 1:
                batch[destination] = table[row, source]
            else:
                for k in range(np.uint64(length)):
                    batch[destination + k] = table[row, source + k]
    return batch


@kernel
def evaluate(
    density: Density,
    positions: np.ndarray,
    rows: np.ndarray,
    weights: np.ndarray,
    prior_weight: float,
    totals: np.ndarray,
    pointwise: np.ndarray,
) -> None:
    """Add the weighted log density and gradient at each position to its line of `totals`.

    `pointwise` gets each row's log-likelihood at the last position.
    """
    chunk, width = density.rows_per_call, totals.shape[1]
    for start in range(0, max(1, rows.size), chunk):
        prior = prior_weight if start == 0 else 0.0
        batch = _gather(density.table, density.edges, rows[start : start + chunk])
        own_weights = weights[start : start + chunk]
        for n in range(len(positions)):
            result = _on_batch(density, positions[n], own_weights, prior, batch, density.others)
            for k in range(width):
                totals[n, k] += result[k]
            for k in range(result.size - width):
                pointwise[start + k] = result[width + k]


@subroutine
def _choose_rows(
    sampler: RowSampler,
    n_rows: int,
    start: int,
    rng: np.random.Generator,
    rows: np.ndarray,
    weights: np.ndarray,
) -> None:
    """Fill in a batch's rows from number `start` on, and the weights that scale them to all."""
    if sampler.reads_all:
        for i in range(rows.size):
            rows[i], weights[i] = start + i, 1.0
        return
    choices = sampler.pool.size if sampler.is_weighted else n_rows
    for i in range(rows.size):
        rows[i], weights[i] = int(rng.random() * choices), n_rows / sampler.batch_size
    if sampler.is_weighted:  # short loops let the cache misses overlap
        for i in range(rows.size):
            rows[i] = sampler.pool[rows[i]]
        for i in range(rows.size):
            weights[i] = sampler.inverse_probability[rows[i]] / sampler.batch_size


@kernel
def estimate(
    density: Density,
    estimator: Estimator,
    exactly: bool,
    position: np.ndarray,
    rng: np.random.Generator,
    out: np.ndarray,
) -> None:
    """Write an unbiased estimate of the log density, and then of its gradient, to `out`."""
    sampler, control = estimator
    n_rows = density.table.shape[0]
    if exactly:
        sampler = RowSampler(n_rows, exactly, sampler[2], sampler[3], sampler[4])
    subtract = control.is_on and not sampler.reads_all
    for k in range(out.size):
        out[k] = control.exact[k] if subtract else 0.0
    for start in range(0, max(1, sampler.batch_size), density.rows_per_call):
        count = min(density.rows_per_call, sampler.batch_size - start)
        rows, weights = np.empty(count, np.int64), np.empty(count)
        _choose_rows(sampler, n_rows, start, rng, rows, weights)
        batch = _gather(density.table, density.edges, rows)
        prior = 1.0 if start == 0 else 0.0
        here = _on_batch(density, position, weights, prior, batch, density.others)
        for k in range(out.size):
            out[k] += here[k]
        if subtract:
            there = _on_batch(density, control.anchor, weights, prior, batch, control.others)
            for k in range(out.size):
                out[k] -= there[k]

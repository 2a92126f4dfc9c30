"""Give the terms of a split log density the kernels of `bo.fuse`, where those would gain."""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from pymc import Model
from pytensor.graph import Variable, clone_replace
from pytensor.graph.traversal import ancestors, toposort

from bayesops.fusion.batches import FusedBatch, fuse_batch
from bayesops.fusion.model import as_differentiated, fuse_factor
from bayesops.ops.rowwise.steps import NoKernelError
from bayesops.rows import Column, graphs
from bayesops.sgmcmc import resident, work
from bayesops.sgmcmc.likelihood import Split

_LEAST_WORK = 10_000  # in a gradient on all rows; so little takes only some microseconds
_MOST_COLUMNS = 32  # on wider rows, BLAS is as fast as a kernel, which must first transpose them
_MOST_WORK_PER_ROW = 500  # the formula would be too long, which takes time and memory to find out
# What a batch computes from its data alone is done for all rows at once, and must fit in memory.
_MOST_WORK_ON_DATA = 100


class Terms(NamedTuple):
    whole: dict[str, Variable]  # by name, those that each step evaluates in full
    plain: list[Variable]  # the batched ones that PyTensor computes, with a value for each row
    fused: list[FusedBatch]
    columns: list[Column]


def with_kernels(
    model: Model,
    split: Split,
    inputs: dict[Variable, Variable],
    known: graphs.Values,
    weights: Variable,
) -> Terms:
    """`inputs` replaces the value variables, and `weights` has the length of a batch."""

    def cost_of(whole: list[Variable], pointwise: list[Variable]) -> work.Cost:
        return work.estimate(split._replace(whole=whole, pointwise=pointwise), weights, known)

    def is_worth_a_look(term: Variable) -> bool:
        of_data = list(_of_data_alone(term, set(inputs.values())))
        return (
            sum(column.data[0].size for column in _read_by([term], split.columns)) <= _MOST_COLUMNS
            and _LEAST_WORK / split.n_rows <= cost_of([], [term]).per_row <= _MOST_WORK_PER_ROW
            and cost_of([], of_data).per_row <= _MOST_WORK_ON_DATA
        )

    def for_batches(term: Variable) -> FusedBatch:
        data = {
            column.batch: graphs.constant(column.repeated_to(split.n_rows), column.batch)
            for column in _read_by([term], split.columns)
        }
        data[weights] = graphs.constant(np.ones(split.n_rows), weights)
        # Rewrites are quick while the data are still symbols.
        stable = as_differentiated(clone_replace([term]), model.check_bounds)
        (stable,) = graphs.freeze(stable, data, dict(known))
        return fuse_batch(stable, dict(known), weights, split.batch_size)

    whole = {name: term for name, term in split.terms.items() if term in split.whole}
    for factor in [*model.observed_RVs, *model.potentials]:
        term = whole.get(factor.name)
        if term is not None and cost_of([term], []).fixed >= _LEAST_WORK:
            with suppress(NoKernelError):
                total = fuse_factor(model, factor, term, inputs, dict(known), "cpu").total
                (whole[factor.name],) = graphs.freeze([total], {}, dict(known))

    fused: dict[Variable, FusedBatch] = {}
    if not resident.uses_gpu(split):
        for term in filter(is_worth_a_look, split.pointwise):
            with suppress(NoKernelError):
                fused[term] = for_batches(term)
    plain = [term for term in split.pointwise if term not in fused]
    columns = _read_by(plain, split.columns) + [batch.column for batch in fused.values()]
    return Terms(whole, plain, list(fused.values()), columns)


def _read_by(terms: list[Variable], columns: list[Column]) -> list[Column]:
    used = set(ancestors(terms))
    return [column for column in columns if column.batch in used]


def _of_data_alone(term: Variable, moving: set[Variable]) -> Iterator[Variable]:
    """The results that none of the moving variables reaches."""
    for node in toposort([term]):
        if moving.isdisjoint(node.inputs):
            yield from node.outputs
        else:
            moving.update(node.outputs)

"""A kernel for a term whose rows a sampler draws in batches."""

from typing import NamedTuple

import pytensor.tensor as pt
from pytensor.graph import Variable
from pytensor.graph.traversal import ancestors

from bayesops.fusion.elements import Elements
from bayesops.ops.rowwise.batch_op import BatchSum
from bayesops.ops.rowwise.steps import NoKernelError
from bayesops.ops.rowwise.tables import as_lines
from bayesops.rows import Column, graphs

_MOST_STEPS = 1000  # a longer kernel takes longer to compile than the graph that it replaces


class FusedBatch(NamedTuple):
    total: Variable  # of the batch, weighted
    pointwise: Variable
    column: Column  # all the data that the kernel reads


def fuse_batch(
    term: Variable, known: graphs.Values, weights: Variable, batch_size: int
) -> FusedBatch:
    """From a frozen term with one value for each row of all the data."""
    elements = Elements(graphs.shape_of(term, known), known, rows_at_once=batch_size)
    result, leaves = elements.row_of(term), elements.leaves
    parameters = leaves.parameters.vector()
    for source in ancestors(leaves.parameters.starts):
        if elements.rows in graphs.shape_of(source, known):
            raise NoKernelError("each step would compute a part of it for all rows")
    formula, lines = as_lines(result, leaves.columns, elements.rows)
    lengths = leaves.parameters.size, leaves.lookups.size
    op = BatchSum(device="cpu", steps=formula, lengths=lengths)
    if len(op.listing().steps) > _MOST_STEPS:
        raise NoKernelError("the formula of one row is too long")
    column = Column(lines, pt.tensor(dtype="float64", shape=(None, lines.shape[1])))
    total, _, pointwise = op(parameters, leaves.lookups.vector(), column.batch.ravel(), weights)
    return FusedBatch(total[0], pointwise, column)

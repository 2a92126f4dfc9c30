"""Replace the sums over rows in one term of a log-density by kernels."""

import math
from typing import NamedTuple

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.graph import Variable
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import walk
from pytensor.tensor.math import Dot, Sum

from bayesops.fusion import costs
from bayesops.fusion.elements import Elements
from bayesops.ops.rowwise.op import listing_of, row_sum
from bayesops.ops.rowwise.steps import NoKernelError
from bayesops.rows import graphs

# PyTensor writes a constant into the code, which saves passing it, but caches none over 1 MB.
_LARGEST_CONSTANT = 2**16  # bytes


class Fused(NamedTuple):
    total: Variable
    summary: str  # completes the sentence "Fused 'y': ..."


def fuse_sums(term: Variable, known: graphs.Values, device: str) -> Fused:
    """The sum of a frozen term's elements. A potential may have made sums of its own."""

    def is_scalar(variable: Variable) -> bool:
        return set(getattr(variable.type, "shape", ())) <= {1}

    def scalar_inputs(variable: Variable) -> list[Variable]:
        return list(filter(is_scalar, variable.owner.inputs)) if variable.owner else []

    total, found = term.sum(), {}
    reason = NoKernelError("it is not a sum over rows")
    for variable in walk([total], scalar_inputs):
        op, sources = (variable.owner.op, variable.owner.inputs) if variable.owner else (None, [])
        if isinstance(op, Sum | Dot) and not is_scalar(sources[0]):
            rows = sources[0] if isinstance(op, Sum) else sources[0].T * sources[1]
            try:
                found[variable] = _fuse_sum(rows, known, device)
            except NoKernelError as error:
                reason = error
    if not found:
        raise reason
    new = {old: pt.atleast_Nd(f.total.astype(old.dtype), n=old.ndim) for old, f in found.items()}
    summary = "; ".join(fused.summary for fused in found.values())
    return Fused(new[total] if total in new else graph_replace(total, new), summary)


def _fuse_sum(rows: Variable, known: graphs.Values, device: str) -> Fused:
    shape = graphs.shape_of(rows, known)
    if not math.prod(shape):
        raise NoKernelError("it has no rows")
    elements = Elements(shape, known)
    result, leaves = elements.row_of(rows), elements.leaves
    lengths = leaves.parameters.size, leaves.lookups.size
    op, tables, distinct = row_sum(result, leaves.columns, elements.rows, lengths, device)
    if not costs.would_gain(elements, listing_of(op.steps, True), distinct, device):
        raise NoKernelError(_why_no_gain(elements))

    held = [_hold(table, device) for table in tables]
    summary = f"{elements.rows:,} rows"
    if distinct < elements.rows:
        summary += f", {distinct:,} of them distinct"
    return Fused(op(leaves.parameters.vector(), leaves.lookups.vector(), *held), summary)


def _hold(table: np.ndarray, device: str) -> Variable:
    """Each step compares a shared variable with what a device holds, but not a constant."""
    if device != "cpu" or table.nbytes <= _LARGEST_CONSTANT:
        return pt.TensorConstant(pt.TensorType(table.dtype.name, table.shape), table)
    return pytensor.shared(table, borrow=True, shape=(None, *table.shape[1:]))


def _why_no_gain(elements: Elements) -> str:
    largest = max(elements.leaves.parameters.starts, key=elements.size_of)
    if 2 * elements.size_of(largest) <= elements.rows:
        return f"a kernel would be no faster on its {elements.rows:,} rows"
    source = f"the result of {largest.owner.op}" if largest.owner else f"'{largest.name}'"
    return f"a kernel would be no faster, since each row reads its own part of {source}"

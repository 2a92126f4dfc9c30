"""Keep the data of an op on a GPU there, so that a step sends only its batch's row numbers."""

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph import Apply, Variable
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.shape import SpecifyShape

from bayesops.ops.framework.base import FusedOp
from bayesops.ops.framework.layout import Fold
from bayesops.rows import Column
from bayesops.rows.graphs import rebuild
from bayesops.sgmcmc.likelihood import Split
from bayesops.sgmcmc.resident.op import TakeRows


def uses_gpu(split: Split) -> bool:
    return any(map(_is_on_gpu, toposort(split.pointwise)))


def _is_on_gpu(node: Apply) -> bool:
    return isinstance(node.op, FusedOp) and node.op.device != "cpu"


def gather_on_gpu(split: Split) -> Split:
    """Give each op on a GPU its rows from a copy there. The host keeps what it still reads."""
    data = {column.batch: column for column in split.columns}
    numbers = Column(np.arange(split.n_rows, dtype=float), pt.dvector("rows"))

    def gathered(variable: Variable, device: str) -> Variable | None:
        """The same values from the device, if they are a batch of data and no more."""
        dtype = "float32" if variable.dtype == "float32" else "float64"
        node = variable.owner
        if (
            node
            and isinstance(getattr(node.op, "scalar_op", None), ps.Cast)
            and dtype == variable.dtype
        ):
            variable, node = node.inputs[0], node.inputs[0].owner
        if variable in data:
            rows = data[variable].repeated_to(split.n_rows).astype(float, order="C")
            op = TakeRows(device=device, ndim=rows.ndim, dtype=dtype)
            return op(pt.constant(rows, dtype="float64"), numbers.batch)
        if node and isinstance(node.op, DimShuffle | Fold | SpecifyShape):
            source = gathered(node.inputs[0], device)
            if source is not None and source.dtype == dtype:
                return rebuild(node.op, [source, *node.inputs[1:]])[0]
        return None

    new: dict[Variable, Variable] = {}
    for node in toposort(split.pointwise):
        inputs = [new.get(source, source) for source in node.inputs]
        if _is_on_gpu(node):
            found = [gathered(source, node.op.device) for source in inputs]
            inputs = [old if own is None else own for old, own in zip(inputs, found, strict=True)]
        if inputs != node.inputs:
            new.update(zip(node.outputs, rebuild(node.op, inputs), strict=True))
    pointwise = [new.get(term, term) for term in split.pointwise]
    used = set(ancestors(pointwise))
    columns = [column for column in [*split.columns, numbers] if column.batch in used]
    return split._replace(pointwise=pointwise, columns=columns)

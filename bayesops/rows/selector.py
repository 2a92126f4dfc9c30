"""Rewrite a pointwise log-likelihood so that it computes only the rows of a batch.

Selecting rows is pushed back through the graph, by each op's rule, until it reaches the data.
That finds the arrays to batch, and along which axis, even where they carry no dims. It fails
where one row's result needs another row, or an op has no rule. A reshape may merge the rows with
the axes after them, so along an axis each row owns a stretch of one or more entries.
"""

import math
from typing import NamedTuple

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.assumptions.specify import SpecifyAssumptions
from pytensor.compile.builders import OpFromGraph
from pytensor.conditional.op import IfElse
from pytensor.graph import Constant, Op, Variable
from pytensor.graph.traversal import ancestors
from pytensor.raise_op import CheckAndRaise
from pytensor.scan.op import Scan
from pytensor.tensor.basic import MakeVector, ScalarFromTensor, TensorFromScalar
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import All
from pytensor.tensor.reshape import JoinDims, SplitDims
from pytensor.tensor.shape import Reshape, SpecifyShape

from bayesops.rows.graphs import (
    Values,
    constant,
    has_fixed_shape,
    is_array,
    length_of,
    rebuild,
    shape_of,
    stand_in,
)
from bayesops.rows.roles import MixedRowsError, NotRowwiseError, Role, SummaryError, Use
from bayesops.rows.rules import has_rule, input_roles
from bayesops.rows.subgraphs import take_from_loop, take_from_subgraph


class Column(NamedTuple):
    """An array with its rows first, and the variable that stands for a batch of them."""

    data: np.ndarray
    batch: Variable

    def repeated_to(self, rows: int) -> np.ndarray:
        """A shorter data set is repeated, to go beside a longer one."""
        return self.data if len(self.data) == rows else self.data[np.arange(rows) % len(self.data)]


class RowSelector:
    """Builds batch versions of frozen variables, and collects the data that they need.

    `minibatches` maps each stand-in for a `pm.Minibatch` to its full data. If there are any,
    rows can come only from them. `known` serves only to find shapes.
    """

    def __init__(self, count: Variable, known: Values, minibatches: Values) -> None:
        self.columns: list[Column] = []
        self.known = known
        self._count = count
        self._minibatches = minibatches
        self._arguments: set[Variable] = set()
        self._taken: dict[tuple[Variable, int], Variable] = {}
        self._rows = 0

    def select(self, variable: Variable, axis: int) -> Variable:
        """The batch version of a variable whose rows lie along `axis`."""
        if (rows := length_of(variable, axis, self.known)) != self._rows:
            self._rows, self._taken = rows, {}
        batch = self.take(variable, axis)
        per_row = {source for source, _ in self._taken if not is_array(source)}
        if per_row.union(self._minibatches).intersection(ancestors([batch])):
            raise SummaryError
        return batch

    def column(self, data: np.ndarray, axis: int = 0) -> Variable:
        data = np.moveaxis(data, axis, 0)
        batch = pt.tensor(dtype=data.dtype.name, shape=(None, *data.shape[1:]))
        self.columns.append(Column(data, batch))
        return pt.moveaxis(batch, 0, axis)

    def in_batch(self, length: int) -> Variable:
        """What becomes of the length of an axis that holds the rows."""
        return self._count if length == self._rows else self._count * (length // self._rows)

    def argument(self, value: np.ndarray) -> Variable:
        """An input for an inner graph. Whoever builds that supplies the `versions` of it."""
        variable = stand_in(value, self.known)
        self._arguments.add(variable)
        return variable

    def versions(self, argument: Variable) -> dict[Role, Variable]:
        axes = (axis for axis in range(argument.ndim) if (argument, axis) in self._taken)
        return {Use.WHOLE: argument, **{axis: self._taken[argument, axis] for axis in axes}}

    def take(self, variable: Variable, role: Role) -> Variable:
        if role is Use.WHOLE:
            return variable
        if isinstance(role, Use):
            count = self.in_batch(variable.data.size)
            shape = [1 if length == 1 else count for length in variable.data.shape]
            return pt.arange(count, dtype="int64").reshape(shape)
        if (variable, role) not in self._taken:
            batch = (self._take_output if variable.owner else self._take_leaf)(variable, role)
            # Later ops may broadcast only the axes that are known to have length 1.
            lost = np.flatnonzero(np.greater(variable.broadcastable, batch.broadcastable))
            self._taken[variable, role] = pt.specify_broadcastable(batch, *lost.tolist())
        return self._taken[variable, role]

    def _take_leaf(self, variable: Variable, axis: int) -> Variable:
        if variable in self._minibatches and axis == 0:
            return self.column(self._minibatches[variable])
        if variable in self._arguments:
            shape = [None if i == axis else n for i, n in enumerate(variable.type.shape)]
            return pt.tensor(dtype=variable.dtype, shape=shape)
        if not isinstance(variable, Constant):
            raise NotRowwiseError(
                f"it needs one value of '{variable.name}' per row, and only data can be batched"
            )
        if not is_array(variable):
            raise NotRowwiseError("its rows are a sparse matrix's, and only dense data are batched")
        rows = np.moveaxis(variable.data, axis, 0)
        shape = [self.in_batch(len(rows)), *rows.shape[1:]]
        if (rows[:8] == rows[0]).all() and (rows == rows[0]).all():
            return pt.moveaxis(pt.broadcast_to(constant(rows[0], variable), shape), 0, axis)
        if self._minibatches:
            raise NotRowwiseError("some of its per-row data do not come from pm.Minibatch")
        if len(rows) == self._rows:
            return self.column(variable.data, axis)
        return pt.moveaxis(self.column(rows.reshape(self._rows, -1)).reshape(shape), 0, axis)

    def _take_output(self, variable: Variable, axis: int) -> Variable:
        op, sources = variable.owner.op, variable.owner.inputs
        length = length_of(variable, axis, self.known)
        if isinstance(op, SpecifyShape | SpecifyAssumptions):  # a batch need not bear these out
            return self.take(sources[0], axis)
        if isinstance(op, CheckAndRaise):
            conditions = [self._condition(check, length) for check in sources[1:]]
            return op(self.take(sources[0], axis), *conditions)
        if isinstance(op, Reshape | JoinDims | SplitDims):
            return self._take_reshaped(variable, axis)
        if isinstance(op, IfElse):
            branches = sources[1 + variable.index :: op.n_outs]
            return IfElse(1)(sources[0], *(self.take(branch, axis) for branch in branches))
        if isinstance(op, Scan):
            return take_from_loop(self, variable, axis)
        if isinstance(op, OpFromGraph) and not has_rule(op):
            return take_from_subgraph(self, variable, axis)
        roles = input_roles(op, variable, axis, self.known)
        inputs = [
            self.in_batch(length) if role is Use.LENGTH else self.take(source, role)
            for source, role in zip(sources, roles, strict=True)
        ]
        return rebuild(op, inputs)[variable.index]

    def _take_reshaped(self, variable: Variable, axis: int) -> Variable:
        source = variable.owner.inputs[0]
        if not (has_fixed_shape(source) and has_fixed_shape(variable)):
            raise MixedRowsError(variable.owner.op)
        old, new = shape_of(source, self.known), shape_of(variable, self.known)
        for own, length in enumerate(old):
            if length % self._rows == 0 and math.prod(old[:own]) == math.prod(new[:axis]):
                shape = (*new[:axis], self.in_batch(new[axis]), *new[axis + 1 :])
                return self.take(source, own).reshape(shape)
        raise NotRowwiseError("a reshape mixes its rows with another axis")

    def _condition(self, check: Variable, n_rows: int) -> Variable:
        """Restrict a parameter check such as all(sigma > 0) to the batch."""
        if check.owner is None or not _is_conjunction(check.owner.op):
            return check
        op, sources = check.owner.op, check.owner.inputs
        if isinstance(op, All) and check.ndim == 0:
            for axis, length in enumerate(shape_of(sources[0], self.known)):
                if length == n_rows:
                    before = list(self.columns), dict(self._taken)
                    try:
                        return pt.all(self.take(sources[0], axis))
                    except NotRowwiseError:  # another axis of the same length
                        self.columns, self._taken = before
        return rebuild(op, [self._condition(source, n_rows) for source in sources])[0]


def _is_conjunction(op: Op) -> bool:
    """Whether the op, given truth values, is true only if all of them are."""
    moves = DimShuffle | MakeVector | ScalarFromTensor | TensorFromScalar
    return isinstance(getattr(op, "scalar_op", op), ps.AND | ps.Cast | moves)

"""Rewrite a pointwise log-likelihood so that it computes only the rows of a batch.

Selecting rows is pushed back through the graph, op by op, until it reaches the data. That
finds the arrays to batch, and along which axis, even where they carry no dims. It fails
exactly where one row's result needs another row. A reshape may merge the rows with the axes
after them, so along an axis each row owns a stretch of one or more entries.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Apply, Variable
from pytensor.graph.traversal import ancestors
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.basic import Alloc
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.math import All, Dot
from pytensor.tensor.shape import Reshape, SpecifyShape
from pytensor.tensor.special import LogAddExp, XLog1PY, XLogY
from pytensor.tensor.type import DenseTensorType

from bayesops.ops._layout import Fold, Unfold
from bayesops.sgmcmc.graphs import Values, constant, evaluate, freeze, is_array, rebuild, shape_of

# What becomes of one input of an op: an axis to take rows from, or one of these.
_WHOLE = None
_ROW_NUMBERS = -1  # the input counts the rows, as in p[arange(n), y]
Role = int | None

_MOST_TRIALS = 256


class NotRowwiseError(Exception):
    """The message completes the sentence "Cannot batch 'y': ..."."""


class Column(NamedTuple):
    """An array with its rows first, and the variable that stands for a batch of them."""

    data: np.ndarray
    batch: Variable


class RowSelector:
    """Builds batch versions of frozen variables, and collects the data that they need.

    `minibatches` maps each stand-in for a `pm.Minibatch` to its full data. If there are any,
    rows can come only from them.
    """

    def __init__(self, count: Variable, known: Values, minibatches: Values) -> None:
        self.columns: list[Column] = []
        self._count = count
        self._known = known
        self._minibatches = minibatches
        self._taken: dict[tuple[Variable, int], Variable] = {}
        self._rows = 0

    def select(self, variable: Variable, axis: int) -> Variable:
        """The batch version of a variable whose rows lie along `axis`."""
        if (rows := shape_of(variable, self._known)[axis]) != self._rows:
            self._rows, self._taken = rows, {}
        batch = self._take(variable, axis)
        per_row = {source for source, _ in self._taken if not is_array(source)}
        if per_row.union(self._minibatches).intersection(ancestors([batch])):
            raise NotRowwiseError("its rows are not independent: each uses a summary of all")
        return batch

    def column(self, data: np.ndarray, axis: int = 0) -> Variable:
        data = np.moveaxis(data, axis, 0)
        batch = pt.tensor(dtype=data.dtype.name, shape=(None, *data.shape[1:]))
        self.columns.append(Column(data, batch))
        return pt.moveaxis(batch, 0, axis)

    def _in_batch(self, length: int) -> Variable:
        """What becomes of the length of an axis that holds the rows."""
        return self._count if length == self._rows else self._count * (length // self._rows)

    def _take(self, variable: Variable, axis: int) -> Variable:
        if (variable, axis) not in self._taken:
            if variable.owner is None:
                batch = self._take_leaf(variable, axis)
            else:
                batch = self._take_output(variable, axis)
            self._taken[variable, axis] = batch
        return self._taken[variable, axis]

    def _take_leaf(self, variable: Variable, axis: int) -> Variable:
        if variable in self._minibatches and axis == 0:
            return self.column(self._minibatches[variable])
        if not is_array(variable):
            raise NotRowwiseError(
                f"it needs one value of '{variable.name}' per row, and only data can be batched"
            )
        rows = np.moveaxis(variable.data, axis, 0)
        shape = (self._in_batch(len(rows)), *rows.shape[1:])
        if (rows[:8] == rows[0]).all() and (rows == rows[0]).all():
            return pt.moveaxis(pt.broadcast_to(constant(rows[0], variable), shape), 0, axis)
        if self._minibatches:
            raise NotRowwiseError("some of its per-row data do not come from pm.Minibatch")
        if len(rows) == self._rows:
            return self.column(variable.data, axis)
        return pt.moveaxis(self.column(rows.reshape(self._rows, -1)).reshape(shape), 0, axis)

    def _take_output(self, variable: Variable, axis: int) -> Variable:
        node = variable.owner
        op, first = node.op, node.inputs[0]
        if isinstance(op, SpecifyShape):
            return self._take(first, axis)
        if isinstance(op, CheckAndRaise):
            length = shape_of(variable, self._known)[axis]
            conditions = [self._condition(check, length) for check in node.inputs[1:]]
            return op(self._take(first, axis), *conditions)
        if isinstance(op, Alloc | Reshape | Fold | Unfold):
            shape: list[Any] = list(shape_of(variable, self._known))
            source = self._reshaped_source(op, first, shape, axis)
            shape[axis] = self._in_batch(shape[axis])
            return pt.alloc(source, *shape) if isinstance(op, Alloc) else source.reshape(shape)
        inputs = [
            self._input(source, role)
            for source, role in zip(node.inputs, self._roles(variable, axis), strict=True)
        ]
        return rebuild(node, inputs)[variable.index]

    def _input(self, source: Variable, role: Role) -> Variable:
        if role is _WHOLE:
            return source
        if role == _ROW_NUMBERS:
            count = self._in_batch(source.data.size)
            shape = [1 if length == 1 else count for length in source.data.shape]
            return pt.arange(count, dtype="int64").reshape(shape)
        return self._take(source, role)

    def _reshaped_source(self, op: Any, source: Variable, shape: list[int], axis: int) -> Variable:
        old = shape_of(source, self._known)
        if isinstance(op, Alloc):
            own = axis - (len(shape) - len(old))
            return source if own < 0 or old[own] == 1 else self._take(source, own)
        for own, length in enumerate(old):
            if length % self._rows == 0 and math.prod(old[:own]) == math.prod(shape[:axis]):
                return self._take(source, own)
        raise NotRowwiseError("a reshape mixes its rows with another axis")

    def _condition(self, check: Variable, n_rows: int) -> Variable:
        """Restrict a parameter check such as all(sigma > 0) to the batch."""
        node = check.owner
        if node is None:
            return check
        if _joins_checks(node):
            inputs = [self._condition(source, n_rows) for source in node.inputs]
            return rebuild(node, inputs)[check.index]
        if isinstance(node.op, All) and check.ndim == 0:
            for axis, length in enumerate(shape_of(node.inputs[0], self._known)):
                if length == n_rows:
                    before = list(self.columns), dict(self._taken)
                    try:
                        return pt.all(self._take(node.inputs[0], axis))
                    except NotRowwiseError:  # another axis of the same length
                        self.columns, self._taken = before
        return check

    def _roles(self, variable: Variable, axis: int) -> Sequence[Role]:
        node = variable.owner
        op = node.op
        if isinstance(op, Elemwise | XLogY | XLog1PY | LogAddExp):
            owns = [axis - variable.ndim + source.ndim for source in node.inputs]
            return [
                _WHOLE if own < 0 or source.type.shape[own] == 1 else own
                for source, own in zip(node.inputs, owns, strict=True)
            ]
        if isinstance(op, DimShuffle):
            return [op.new_order[axis]]
        if isinstance(op, CAReduce):
            return [[a for a in range(node.inputs[0].ndim) if a not in op.axis][axis]]
        if isinstance(op, Dot) and all(source.ndim == 2 for source in node.inputs):
            return [0, _WHOLE] if axis == 0 else [_WHOLE, 1]
        return self._roles_by_trial(variable, axis)

    def _roles_by_trial(self, variable: Variable, axis: int) -> Sequence[Role]:
        """Find the roles under which the op, given shuffled parts of the rows, still agrees."""
        node = variable.owner
        expected = evaluate(variable, self._known)
        values = [evaluate(source, self._known) for source in node.inputs]
        n_rows = expected.shape[axis]
        shuffled = np.random.default_rng(0).permutation(n_rows)
        parts = [shuffled[[0, 0, -1]], *np.array_split(shuffled, 2)]
        options = [
            list(_possible_roles(*pair, n_rows)) for pair in zip(node.inputs, values, strict=True)
        ]
        for roles in itertools.islice(itertools.product(*options), _MOST_TRIALS):
            if all(
                _agree(_try(variable, values, roles, rows), expected.take(rows, axis))
                for rows in parts
            ):
                return roles
        raise NotRowwiseError(
            f"its rows are not independent, or cannot be separated, in the operation {node.op}"
        )


def _joins_checks(node: Apply) -> bool:
    """Whether the node combines scalars, or is the all() of a vector of them."""
    if isinstance(node.op, All) and node.inputs[0].owner:
        node = node.inputs[0].owner
    return all(getattr(source, "ndim", 0) == 0 for source in node.inputs)


def _possible_roles(source: Variable, value: Any, n_rows: int) -> Iterator[Role]:
    if isinstance(source.type, DenseTensorType):
        if (
            is_array(source)
            and value.dtype.kind in "iu"
            and value.size == n_rows == max(value.shape, default=0)
            and np.array_equal(value.ravel(), np.arange(n_rows))
        ):
            yield _ROW_NUMBERS
        yield from (axis for axis, length in enumerate(value.shape) if length == n_rows)
    yield _WHOLE


def _try(variable: Variable, values: list[Any], roles: Sequence[Role], rows: np.ndarray) -> Any:
    """The op's result on some rows, or None if it rejects those inputs."""
    inputs = []
    for source, value, role in zip(variable.owner.inputs, values, roles, strict=True):
        if role == _ROW_NUMBERS:
            value = np.arange(rows.size).reshape([1 if n == 1 else -1 for n in value.shape])
        elif role is not _WHOLE:
            value = value.take(rows, role)
        inputs.append(constant(value, source))
    try:
        return freeze([rebuild(variable.owner, inputs)[variable.index]], {}, {})[0].data
    except Exception:  # a wrong guess may raise anything, from any op
        return None


def _agree(result: Any, expected: np.ndarray) -> bool:
    if result is None or result.shape != expected.shape:
        return False
    tolerance = 1e-4 if expected.dtype == "float32" else 1e-9
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    # NaNs prove nothing, but they do arise in branches that a later switch discards.
    informative = not np.isnan(expected).all()
    return informative and np.allclose(
        result, expected, tolerance, 1e-3 * tolerance * largest, True
    )

"""Write one element of a graph's output as a formula, by following it back through the graph.

Every element is a row. A rule for an op says which elements of its inputs one element of its output
needs, and how it combines them. Where a variable is small, or its op has no rule, PyTensor computes
it as before and the formula reads it. That is right whatever the variable is, so rows that are not
independent cost speed, and never change the answer.
"""

import math
import operator
from collections.abc import Iterator, Sequence
from functools import reduce, singledispatchmethod

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc.logprob.utils import CheckParameterValue
from pytensor.graph import Apply, Constant, Op, Variable
from pytensor.graph.traversal import walk
from pytensor.tensor.basic import (
    Alloc,
    ExtractDiag,
    Join,
    MakeVector,
    ScalarFromTensor,
    Split,
    TensorFromScalar,
)
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.extra_ops import CumOp, Repeat
from pytensor.tensor.math import All, Dot
from pytensor.tensor.reshape import JoinDims, SplitDims
from pytensor.tensor.shape import Reshape, SpecifyShape
from pytensor.tensor.special import LogAddExp, LogSoftmax, LogSumExp, Softmax, XLog1PY, XLogY
from pytensor.tensor.subtensor import (
    AdvancedIncSubtensor,
    AdvancedSubtensor,
    IncSubtensor,
    Subtensor,
)

from bayesops.fusion.leaves import Column, Index, Leaves, as_arrays
from bayesops.ops.rowwise.functions import exp, log
from bayesops.ops.rowwise.scalars import apply_op
from bayesops.ops.rowwise.steps import NoKernelError, Value, is_infinite, needed_for
from bayesops.rows import graphs

_MOST_PER_ROW = 256  # elements of one variable; beyond that, BLAS does as well as a kernel
_MOST_STEPS = 6000  # a longer formula takes more than some seconds to compile
_LARGEST_EXACT_INTEGER = 2**53  # in float64


class Elements:
    """`shape` is that of the rows. `known` serves only to find the shapes of a frozen graph.

    A call of the kernel takes `rows_at_once`, by default all.
    """

    def __init__(
        self, shape: tuple[int, ...], known: graphs.Values, rows_at_once: int | None = None
    ) -> None:
        self.shape, self.rows, self.known = shape, math.prod(shape), known
        self.leaves = Leaves(self.rows, rows_at_once or self.rows)
        self.every_row = self.leaves.unravel(np.arange(self.rows), shape)
        self.followed: set[Variable] = set()
        self._found: dict[tuple[Variable, Index], Value] = {}
        self._origins: dict[Variable, np.ndarray] = {}
        self._shapes: dict[Variable, tuple[int, ...]] = {}

    def shape_of(self, variable: Variable) -> tuple[int, ...]:
        if variable not in self._shapes:
            if not graphs.has_fixed_shape(variable):
                raise NoKernelError("the shape of one of its arrays depends on the parameters")
            self._shapes[variable] = graphs.shape_of(variable, self.known)
        return self._shapes[variable]

    def size_of(self, variable: Variable) -> int:
        return math.prod(self.shape_of(variable))

    def row_of(self, variable: Variable) -> Value:
        """The formula of a variable that has the rows' shape."""
        try:
            result = self.at(variable, self.every_row)
        except RecursionError:
            raise NoKernelError("the formula of one row is too long") from None
        if not any(value.name in ("parameter", "gather") for value in needed_for([result])):
            raise NoKernelError("it does not depend on the parameters")
        return result

    def at(self, variable: Variable, index: Index) -> Value:
        """The index is broadcast to the variable, from the right."""
        shape = self.shape_of(variable)
        own = zip(index[len(index) - len(shape) :], shape, strict=True)
        index = tuple(0 if length == 1 else entry for entry, length in own)
        if (variable, index) not in self._found:
            self._found[variable, index] = self._find(variable, index)
            if len(self.leaves.builder.values) > _MOST_STEPS:
                raise NoKernelError("the formula of one row is too long")
        return self._found[variable, index]

    def _find(self, variable: Variable, index: Index) -> Value:
        if graphs.is_array(variable):
            return self.leaves.data(variable.data[as_arrays(index)])
        is_large = self._is_large(variable)
        if variable.owner and is_large:
            value = self._follow(variable.owner.op, variable, index)
            if value is not None:
                self.followed.add(variable)
                return value
        return self.leaves.read(variable, self.shape_of(variable), index)

    def _is_large(self, variable: Variable) -> bool:
        """If not, computing each element once is cheaper than computing one for each row."""
        return 2 * self.size_of(variable) > self.rows

    def _along(self, variable: Variable, index: Index, axes: Sequence[int]) -> list[Value]:
        """The elements at every position along some axes, and at the index along the others."""
        shape = self.shape_of(variable)
        places = (dict(zip(axes, p, strict=True)) for p in np.ndindex(*(shape[a] for a in axes)))
        return [self.at(variable, tuple((dict(enumerate(index)) | p).values())) for p in places]

    def _is_short(self, variable: Variable, axes: Sequence[int]) -> bool:
        return 0 < math.prod(self.shape_of(variable)[axis] for axis in axes) <= _MOST_PER_ROW

    @singledispatchmethod
    def _follow(self, op: Op, output: Variable, index: Index) -> Value | None:
        """An element of the op's output, or None to leave the op to PyTensor."""
        return None

    @_follow.register(Elemwise)
    def _elementwise(self, op: Op, output: Variable, index: Index) -> Value | None:
        node = output.owner
        if _needs_long_integers(node):
            return None
        operands = [self.at(source, index) for source in node.inputs]
        if op.scalar_op == ps.gammaln:
            return self.leaves.gammaln(*operands)
        try:
            return apply_op(op.scalar_op, operands, [v.dtype for v in (*node.inputs, output)])
        except NoKernelError:
            # Its gradient may be NaN in rows that a switch drops, which only a kernel would know.
            if output.dtype.startswith("float"):
                raise
            return None

    @_follow.register(XLogY | XLog1PY)
    def _times_log(self, op: Op, output: Variable, index: Index) -> Value | None:
        x, y = (self.at(source, index) for source in output.owner.inputs)
        logarithm = y.apply("log" if isinstance(op, XLogY) else "log1p")
        return (x.equals(0) & ~(abs(logarithm) < math.inf)).select(0, x * logarithm)

    @_follow.register(LogAddExp)
    def _log_add_exp(self, op: Op, output: Variable, index: Index) -> Value | None:
        return _log_sum_exp([self.at(source, index) for source in output.owner.inputs])

    @_follow.register(Softmax | LogSoftmax)
    def _softmax(self, op: Op, output: Variable, index: Index) -> Value | None:
        (source,) = output.owner.inputs
        axes = range(source.ndim) if op.axis is None else [a % source.ndim for a in op.axis]
        if not self._is_short(source, axes):
            return None
        logits = self._along(source, index, axes)
        largest = _largest(logits)
        total = _sum([exp(logit - largest) for logit in logits])
        own = self.at(source, index) - largest
        return exp(own) / total if isinstance(op, Softmax) else own - log(total)

    @_follow.register(CAReduce | LogSumExp)
    def _reduction(self, op: Op, output: Variable, index: Index) -> Value | None:
        (source,) = output.owner.inputs
        axes = range(source.ndim) if op.axis is None else [a % source.ndim for a in op.axis]
        # The gradient of a maximum goes to all that tie for it, which pairs would not do.
        combine = getattr(op, "scalar_op", None)
        if combine not in (None, ps.add, ps.mul, ps.and_, ps.or_) or not self._is_short(
            source, axes
        ):
            return None
        kept = iter(index)
        terms = self._along(
            source, tuple(0 if a in axes else next(kept) for a in range(source.ndim)), axes
        )
        if combine is None:
            return _log_sum_exp(terms)
        return apply_op(combine, terms, [source.dtype, output.dtype])

    @_follow.register(CumOp)
    def _running(self, op: Op, output: Variable, index: Index) -> Value | None:
        (source,) = output.owner.inputs
        last = index[op.axis]
        if isinstance(last, Column) or not self._is_short(source, [op.axis]):
            return None
        terms = self._along(source, index, [op.axis % source.ndim])[: last + 1]
        return apply_op(getattr(ps, op.mode), terms, [source.dtype, output.dtype])

    @_follow.register(Dot)
    def _product(self, op: Op, output: Variable, index: Index) -> Value | None:
        left, right = output.owner.inputs
        if not all(hasattr(factor.type, "shape") and factor.ndim == 2 for factor in (left, right)):
            return None
        depth, (row, column) = self.shape_of(left)[1], index
        # Where neither factor has a row for each of ours, BLAS uses each of their entries often.
        is_by_row = 2 * max(self.size_of(left), self.size_of(right)) > self.rows * depth
        if not (is_by_row and 0 < depth * self.size_of(output) <= _MOST_PER_ROW * self.rows):
            return None
        return _sum([self.at(left, (row, k)) * self.at(right, (k, column)) for k in range(depth)])

    @_follow.register(DimShuffle)
    def _transposition(self, op: Op, output: Variable, index: Index) -> Value | None:
        (source,) = output.owner.inputs
        places = dict(zip(op.new_order, index, strict=True))
        return self.at(source, tuple(places.get(axis, 0) for axis in range(source.ndim)))

    @_follow.register(Subtensor | AdvancedSubtensor | ExtractDiag | Split | Alloc | Repeat)
    @_follow.register(Reshape | JoinDims | SplitDims | SpecifyShape)
    def _rearrangement(self, op: Op, output: Variable, index: Index) -> Value | None:
        return self._moved(output, index, output.owner.inputs[:1])

    @_follow.register(Join)
    def _concatenation(self, op: Op, output: Variable, index: Index) -> Value | None:
        return self._moved(output, index, output.owner.inputs)

    @_follow.register(IncSubtensor | AdvancedIncSubtensor)
    def _assignment(self, op: Op, output: Variable, index: Index) -> Value | None:
        return (
            self._moved(output, index, output.owner.inputs[:2]) if op.set_instead_of_inc else None
        )

    def _moved(self, output: Variable, index: Index, sources: Sequence[Variable]) -> Value | None:
        """For an op that only moves its first inputs' elements. It is run on their numbers."""
        settings = output.owner.inputs[len(sources) :]
        if not all(isinstance(setting, Constant) for setting in settings):
            return None
        edges = np.cumsum([0, *map(self.size_of, sources)])
        if output not in self._origins:
            numbers = [
                pt.constant(np.arange(start, stop).reshape(self.shape_of(source)), dtype="int64")
                for source, start, stop in zip(sources, edges, edges[1:], strict=False)
            ]
            moved = graphs.rebuild(output.owner.op, [*numbers, *settings])[output.index]
            self._origins[output] = graphs.evaluate(moved, {})
        origins = np.atleast_1d(self._origins[output][as_arrays(index)])
        owners = np.searchsorted(edges, origins, "right") - 1
        choices = {}
        for owner in np.flatnonzero(np.bincount(owners)).tolist():
            own = np.where(owners == owner, origins, origins[np.argmax(owners == owner)])
            place = self.leaves.unravel(own - edges[owner], self.shape_of(sources[owner]))
            choices[owner] = self._picked(sources[owner], place)
        return self._choose(owners, choices)

    def _picked(self, variable: Variable, index: Index) -> Value:
        """Of a row's few alternatives, as in p[arange(n), y], all are computed and one is chosen.

        A normalisation or a check needs them all anyway.
        """
        shape, last = self.shape_of(variable), index[-1] if index else 0
        has_few_per_row = shape[:-1] == self.shape and shape[-1] <= _MOST_PER_ROW
        if isinstance(last, Column) and variable.owner and has_few_per_row:
            alternatives = self._along(variable, index, [len(shape) - 1])
            return self._choose(last.data, dict(enumerate(alternatives)))
        return self.at(variable, index)

    def _choose(self, keys: np.ndarray, choices: dict[int, Value]) -> Value:
        (_, chosen), *others = choices.items()
        column = self.leaves.data(keys)
        for key, choice in others:
            chosen = column.equals(float(key)).select(choice, chosen)
        return chosen

    @_follow.register(CheckParameterValue)
    def _check(self, op: Op, output: Variable, index: Index) -> Value | None:
        """As PyMC compiles it: if it fails anywhere, then every element is -inf."""
        if not op.can_be_replaced_by_ninf:
            raise NoKernelError(f"its check '{op.msg}' has to raise an error")
        value, *conditions = output.owner.inputs
        true = self.leaves.builder.number(1)
        once, in_each_row = true, true
        for part in (part for condition in conditions for part in _conjuncts(condition)):
            shape = self.shape_of(part)
            extra = range(len(self.shape), len(shape))
            if graphs.is_array(part):
                once &= float(part.data.all())
            elif shape[: len(self.shape)] == self.shape and self._is_short(part, extra):
                start = (*self.every_row, *(0 for _ in extra))
                in_each_row = reduce(operator.and_, self._along(part, start, extra), in_each_row)
            else:
                once &= self.leaves.read(part.all(), (), ())
        return (once & in_each_row.apply("all")).select(self.at(value, index), -math.inf)


def _needs_long_integers(node: Apply) -> bool:
    """Whether it computes with integers that a float would round, such as times in nanoseconds."""

    def integer_inputs(variable: Variable) -> list[Variable]:
        sources = variable.owner.inputs if variable.owner else []
        return [source for source in sources if "int" in getattr(source.type, "dtype", "")]

    if any(variable.dtype.startswith("float") for variable in (*node.inputs, *node.outputs)):
        return False
    arrays = filter(graphs.is_array, walk(node.outputs, integer_inputs))
    return any(abs(array.data).max(initial=0) > _LARGEST_EXACT_INTEGER for array in arrays)


def _conjuncts(condition: Variable) -> Iterator[Variable]:
    """Arrays of truth values, all of whose elements are true just if the condition is."""
    node = condition.owner
    joins = node and isinstance(node.op, All | MakeVector | ScalarFromTensor | TensorFromScalar)
    if joins and all(source.dtype == "bool" for source in node.inputs):
        for source in node.inputs:
            yield from _conjuncts(source)
    else:
        yield pt.as_tensor(condition).astype("bool")


def _sum(terms: Sequence[Value]) -> Value:
    return reduce(operator.add, terms)


def _largest(terms: Sequence[Value]) -> Value:
    """A shift that keeps exponentials in range, and cancels out."""
    return reduce(lambda x, y: (x < y).select(y, x), terms).apply("detach")


def _log_sum_exp(terms: Sequence[Value]) -> Value:
    largest = _largest(terms)
    shift = is_infinite(largest).select(0, largest)
    return log(_sum([exp(term - shift) for term in terms])) + shift

"""A rule for each op: which part of its inputs one row of its output uses.

A rule reads shapes and constants, and never a value that depends on the parameters.
"""

from collections.abc import Collection
from functools import singledispatch

import numpy as np
from pymc.distributions.dist_math import SplineWrapper
from pymc.math import BatchedDiag
from pytensor.compile.ops import DeepCopyOp, ViewOp
from pytensor.graph import Constant, Op, Variable
from pytensor.printing import Print
from pytensor.sparse.math import Dot as SparseDot
from pytensor.sparse.math import StructuredDot
from pytensor.tensor.basic import Alloc, Choose, ExtractDiag, Join, PermuteRowElements, Split
from pytensor.tensor.blas import BatchedDot
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.extra_ops import (
    CpuContiguous,
    CumOp,
    RavelMultiIndex,
    Repeat,
    SearchsortedOp,
    UnravelIndex,
)
from pytensor.tensor.fft import IRFFTOp, RFFTOp
from pytensor.tensor.linalg.solvers.core import SolveBase
from pytensor.tensor.math import Argmax, Dot
from pytensor.tensor.pad import Pad
from pytensor.tensor.sort import ArgSortOp, SortOp
from pytensor.tensor.special import LogAddExp, LogSoftmax, LogSumExp, Softmax, XLog1PY, XLogY
from pytensor.tensor.subtensor import (
    AdvancedIncSubtensor,
    AdvancedSubtensor,
    IncSubtensor,
    Subtensor,
)

from bayesops.ops.framework.rules import SeparableOp
from bayesops.rows import indexing
from bayesops.rows.graphs import Values, constant, evaluate, is_array, rebuild, stand_in
from bayesops.rows.roles import MixedRowsError, NoRuleError, Role, Use, broadcast_role


@singledispatch
def input_roles(op: Op, output: Variable, axis: int, known: Values) -> list[Role]:
    """The role of each input, if the rows lie along `axis` of this output of the op."""
    if not isinstance(op, SeparableOp):
        raise NoRuleError(op)
    label = op.output_axes()[output.index][axis]
    if label not in op.independent_axes():
        raise MixedRowsError(op)
    return [axes.index(label) if label in axes else Use.WHOLE for axes in op.input_axes().values()]


def has_rule(op: Op) -> bool:
    return input_roles.dispatch(type(op)) is not input_roles.dispatch(object)


input_roles.register(Subtensor | AdvancedSubtensor, indexing.reading_roles)
input_roles.register(IncSubtensor | AdvancedIncSubtensor, indexing.writing_roles)


def _only(output: Variable, position: int, role: Role) -> list[Role]:
    """One input holds the rows, and the others are shared."""
    return [role if i == position else Use.WHOLE for i in range(len(output.owner.inputs))]


def _require_apart(op: Op, axis: int, joined: Collection[int]) -> None:
    if axis in joined:
        raise MixedRowsError(op)


@input_roles.register(Elemwise | XLogY | XLog1PY | LogAddExp | SplineWrapper)
@input_roles.register(ViewOp | DeepCopyOp | CpuContiguous | Print)
def _elementwise(op: Op, output: Variable, axis: int, known: Values) -> list[Role]:
    return [broadcast_role(source, axis - output.ndim, known) for source in output.owner.inputs]


@input_roles.register(DimShuffle)
def _transposition(op: Op, output: Variable, axis: int, known: Values) -> list[Role]:
    return [op.new_order[axis]]


@input_roles.register(Alloc)
def _broadcast(op: Op, output: Variable, axis: int, known: Values) -> list[Role]:
    value, *lengths = output.owner.inputs
    if not isinstance(lengths[axis], Constant):
        raise MixedRowsError(op)
    roles = _only(output, 1 + axis, Use.LENGTH)
    roles[0] = broadcast_role(value, axis - output.ndim, known)
    return roles


@input_roles.register(CAReduce | Argmax | LogSumExp)
def _reduction(op: Op, output: Variable, axis: int, known: Values) -> list[Role]:
    (source,) = output.owner.inputs
    return [int(np.delete(np.arange(source.ndim), op.axis)[axis])]


@input_roles.register(Softmax | LogSoftmax | CumOp | SortOp | ArgSortOp | Repeat | Split)
def _along_other_axes(op: Op, output: Variable, axis: int, known: Values) -> list[Role]:
    axes = range(output.ndim) if op.axis is None else np.atleast_1d(op.axis) % output.ndim
    _require_apart(op, axis, axes)
    return _only(output, 0, axis)


@input_roles.register(Join)
def _concatenation(op: Op, output: Variable, axis: int, known: Values) -> list[Role]:
    _require_apart(op, axis, [op.axis])
    return [axis] * len(output.owner.inputs)


@input_roles.register(Pad)
def _padding(op: Op, output: Variable, axis: int, known: Values) -> list[Role]:
    if op.static_pad_width is None or any(op.static_pad_width[axis]):
        raise MixedRowsError(op)
    return _only(output, 0, axis)


@input_roles.register(ExtractDiag)
def _diagonal(op: Op, output: Variable, axis: int, known: Values) -> list[Role]:
    _require_apart(op, axis, [output.ndim - 1])
    return [int(np.delete(np.arange(output.ndim + 1), [op.axis1, op.axis2])[axis])]


@input_roles.register(RFFTOp | IRFFTOp | BatchedDiag)
def _first_axis_only(op: Op, output: Variable, axis: int, known: Values) -> list[Role]:
    _require_apart(op, axis, range(1, output.ndim))
    return _only(output, 0, 0)


@input_roles.register(PermuteRowElements)
def _permutation(op: Op, output: Variable, axis: int, known: Values) -> list[Role]:
    _require_apart(op, axis, [output.ndim - 1])
    return _elementwise(op, output, axis, known)


@input_roles.register(SearchsortedOp)
def _search(op: Op, output: Variable, axis: int, known: Values) -> list[Role]:
    return _only(output, 1, axis)


@input_roles.register(RavelMultiIndex | UnravelIndex)
def _index_arithmetic(op: Op, output: Variable, axis: int, known: Values) -> list[Role]:
    *indices, _shape = output.owner.inputs
    return [*(broadcast_role(index, axis - output.ndim, known) for index in indices), Use.WHOLE]


@input_roles.register(Choose)
def _choice(op: Op, output: Variable, axis: int, known: Values) -> list[Role]:
    index, choices = output.owner.inputs
    if not hasattr(choices.type, "shape"):  # a typed list
        raise NoRuleError(op)
    own = broadcast_role(choices, axis - output.ndim, known)
    return [broadcast_role(index, axis - output.ndim, known), Use.WHOLE if own == 0 else own]


@input_roles.register(Dot | SparseDot | StructuredDot)
def _product(op: Op, output: Variable, axis: int, known: Values) -> list[Role]:
    left, _ = output.owner.inputs
    return [0, Use.WHOLE] if axis == 0 and left.ndim == 2 else [Use.WHOLE, 1]


@input_roles.register(BatchedDot)
def _batched_product(op: Op, output: Variable, axis: int, known: Values) -> list[Role]:
    return [0, 0] if axis == 0 else _only(output, axis - 1, axis)


@input_roles.register(SolveBase)
def _solution(op: Op, output: Variable, axis: int, known: Values) -> list[Role]:
    _require_apart(op, axis, [0])
    return [Use.WHOLE, 1]


@input_roles.register(Blockwise)
def _vectorised(op: Op, output: Variable, axis: int, known: Values) -> list[Role]:
    """Entries of the leading axes are independent by definition; the core op rules the rest."""
    sources, leading = output.owner.inputs, op.batch_ndim(output.owner)
    if axis < leading:
        return [broadcast_role(source, axis - source.ndim, known) for source in sources]
    cores = []
    for source in sources:
        first = evaluate(source, known)[(0,) * leading]
        shared = is_array(source) and set(source.type.shape[:leading]) <= {1}
        cores.append(constant(first, source) if shared else stand_in(first, known))
    core_output = rebuild(op.core_op, cores)[output.index]
    roles = input_roles(op.core_op, core_output, axis - leading, known)
    return [role if isinstance(role, Use) else role + leading for role in roles]

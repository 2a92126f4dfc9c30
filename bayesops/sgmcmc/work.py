"""Estimate the cost of a gradient from the model's graph.

Tuning weighs one plan against another, and stops when its budget is spent. A clock would make the
draws differ from run to run, so it counts work instead. A unit is about one number read or written.
"""

import math
from typing import NamedTuple

import numpy as np
from pytensor.graph import Apply, Variable
from pytensor.graph.traversal import toposort
from pytensor.scalar.basic import Exp, Log, Log1p, Tanh
from pytensor.scalar.math import Erf, Erfc, GammaLn, Sigmoid, Softplus
from pytensor.tensor.math import Dot
from pytensor.tensor.subtensor import AdvancedSubtensor
from pytensor.tensor.type import DenseTensorType

from bayesops.ops.framework.base import FusedOp
from bayesops.rows import graphs
from bayesops.sgmcmc.likelihood import Split

_WORK_PER_CALL = 1000
_SPECIAL_FUNCTIONS = (Exp, Log, Log1p, Tanh, Erf, Erfc, GammaLn, Sigmoid, Softplus)
_SPECIAL_FUNCTION_WEIGHT, _FUSED_OP_WEIGHT, _PRODUCT_WEIGHT = 4, 8, 2
_MULTIPLICATIONS_PER_UNIT = 4


class Cost(NamedTuple):
    fixed: float
    per_row: float

    def of(self, rows: float) -> float:
        return self.fixed + self.per_row * rows


def estimate(split: Split, weights: Variable, point: graphs.Values) -> Cost:
    """`weights` has the length of a batch, and `point` holds a value for each free variable."""

    def work(terms: list[Variable], rows: int) -> float:
        batch = {column.batch: np.take(column.data, [0] * rows, 0) for column in split.columns}
        known = point | batch | {weights: np.ones(rows)}
        return sum(_work_of(node, known) for node in toposort(terms))

    two, three = work(split.pointwise, 2), work(split.pointwise, 3)
    per_row = max(1.0, three - two)
    return Cost(_WORK_PER_CALL + work(split.whole, 0) + max(0.0, two - 2 * per_row), per_row)


def _work_of(node: Apply, known: graphs.Values) -> float:
    op = getattr(node.op, "core_op", node.op)
    if op.view_map or all(output.type.ndim == 0 for output in _tensors(node.outputs)):
        return 0.0

    def largest(variables: list[Variable]) -> int:
        return max((math.prod(graphs.shape_of(v, known)) for v in _tensors(variables)), default=0)

    written = largest(node.outputs)
    if isinstance(op, AdvancedSubtensor):
        return written
    touched = max(written, largest(node.inputs))
    if isinstance(op, Dot):
        multiplications = written * graphs.shape_of(node.inputs[0], known)[-1]
        return max(_PRODUCT_WEIGHT * written, touched) + multiplications / _MULTIPLICATIONS_PER_UNIT
    if isinstance(op, FusedOp):
        return _FUSED_OP_WEIGHT * touched
    is_special = isinstance(getattr(op, "scalar_op", None), _SPECIAL_FUNCTIONS)
    return touched * (_SPECIAL_FUNCTION_WEIGHT if is_special else 1)


def _tensors(variables: list[Variable]) -> list[Variable]:
    return [variable for variable in variables if isinstance(variable.type, DenseTensorType)]

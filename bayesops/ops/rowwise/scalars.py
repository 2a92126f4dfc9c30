"""From PyTensor's elementwise ops to steps, and back."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce

import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad
from pytensor.tensor import TensorVariable

from bayesops.ops.rowwise.functions import FUNCTIONS
from bayesops.ops.rowwise.steps import NoKernelError, Value, is_infinite

_ARITHMETIC = ("sub", "true_div", "neg", "abs", "floor", "ceil", "switch", "lt", "le", "eq")
_NAMES = {getattr(ps, name): name for name in (*_ARITHMETIC, *FUNCTIONS)}

# Ops that are written with others. At a tie, the first operand gets the gradient, as in PyTensor.
_REWRITTEN: dict[ps.ScalarOp, Callable[..., Value]] = {
    ps.add: lambda *terms: reduce(operator.add, terms),
    ps.mul: lambda *factors: reduce(operator.mul, factors),
    ps.gt: operator.gt,
    ps.ge: operator.ge,
    ps.neq: lambda x, y: ~x.equals(y),
    ps.isnan: lambda x: ~x.equals(x),
    ps.isinf: is_infinite,
    ps.maximum: lambda x, y: (x >= y).select(x, (x < y).select(y, math.nan)),
    ps.minimum: lambda x, y: (x <= y).select(x, (x > y).select(y, math.nan)),
    ps.clip: lambda x, low, high: (x < low).select(low, (x > high).select(high, x)),
    ps.sign: lambda x: (x > 0).select(1, (x < 0).select(-1, x.apply("detach"))),
    ps.second: lambda _, y: y,
    ps.identity: lambda x: x,
    ps.sqr: lambda x: x * x,
    ps.reciprocal: lambda x: 1 / x,
    ps.log2: lambda x: x.apply("log") / math.log(2),
    ps.log10: lambda x: x.apply("log") / math.log(10),
    ps.exp2: lambda x: (x * math.log(2)).apply("exp"),
}
# What ops mean where all their inputs and their output are truth values.
_LOGICAL: dict[ps.ScalarOp, Callable[..., Value]] = {
    **dict.fromkeys((ps.and_, ps.mul), lambda *truths: reduce(operator.and_, truths)),
    **dict.fromkeys((ps.or_, ps.add), lambda *truths: reduce(operator.or_, truths)),
    ps.xor: lambda x, y: ~x.equals(y),
    ps.invert: operator.invert,
}
# Floats would not wrap around as these do.
_SHORT_INTEGERS = ("int8", "int16", "int32", "uint8", "uint16", "uint32", "uint64")
_KEEP_THEIR_RANGE = (ps.switch, ps.second, ps.maximum, ps.minimum, ps.clip, ps.sign)


def apply_op(op: ps.ScalarOp, operands: Sequence[Value], dtypes: Sequence[str]) -> Value:
    """`dtypes` are those of the op's inputs, and then that of its output."""
    *inputs, output = dtypes
    if any(dtype.startswith("complex") for dtype in dtypes):
        raise NoKernelError("it computes with complex numbers")
    if output == "float16":  # float64 may stand in for float32, but this keeps only three digits
        raise NoKernelError(f"there is no kernel for {op} in {output}")
    if isinstance(op, ps.Cast):
        if output == "bool":
            return ~operands[0].equals(0)
        is_wider = output == "int64" and "int" in inputs[0]
        if output.startswith("float") or inputs[0] == "bool" or is_wider:
            return operands[0]
    elif output == "bool" and op in _LOGICAL:
        return _LOGICAL[op](*operands)
    elif not _may_wrap_around(op, inputs, output):
        if op in _REWRITTEN:
            return _REWRITTEN[op](*operands)
        if op in _NAMES:
            return operands[0].apply(_NAMES[op], *operands[1:])
    raise NoKernelError(f"there is no kernel for {op} in {output}")


def _may_wrap_around(op: ps.ScalarOp, inputs: Sequence[str], output: str) -> bool:
    if output not in _SHORT_INTEGERS or op in _KEEP_THEIR_RANGE:
        return False
    # A truth value moves a number by one at most, but that takes an unsigned 0 out of its range.
    return "bool" not in inputs or (output.startswith("uint") and op != ps.mul)


def in_pytensor(name: str, operands: Sequence[TensorVariable]) -> TensorVariable:
    """A step that has operands, and reads no table."""
    if name == "detach":
        return disconnected_grad(operands[0])
    if name == "weigh":
        return pt.mul(*operands)
    if name == "known_gammaln":
        return pt.gammaln(operands[0])
    if name in ("and_", "or_", "invert", "all"):
        operands = [pt.neq(operand, 0) for operand in operands]
    return getattr(pt, name)(*operands).astype("float64")

"""Differentiate a row's formula in reverse, with the pullbacks of PyTensor's scalar ops.

The branch that a switch does not take may be NaN, and so may its derivative, which a cotangent of
zero would not cancel. So a cotangent carries the conditions under which it counts, and those are
applied as late as possible. PyTensor's rewrites do the same for PyMC.
"""

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache, reduce
from typing import NamedTuple

import pytensor.scalar as ps
from pytensor.graph import Constant, Variable
from pytensor.graph.traversal import toposort

from bayesops.ops.rowwise.scalars import apply_op
from bayesops.ops.rowwise.steps import Value, needed_for

_SOURCES = ("parameter", "gather")
_FLAT = ("lt", "le", "eq", "and_", "or_", "invert", "all", "floor", "ceil", "detach", "lookup")

# From the cotangent, the result and the operands. PyTensor's quotient rule squares y, and leaves it
# to later rewrites to cancel that.
_STABLE: dict[str, Callable[..., Sequence[Value]]] = {
    "true_div": lambda cotangent, result, x, y: [cotangent / y, -(cotangent / y) * result],
    "weigh": lambda cotangent, result, x, weight: [cotangent * weight],
    "known_gammaln": lambda cotangent, result, x, value, slope: [cotangent * slope],
}


class _Cotangent(NamedTuple):
    value: Value
    conditions: tuple[tuple[Value, bool], ...] = ()  # it is zero unless each has that truth

    def resolved(self, besides: Sequence[tuple[Value, bool]] = ()) -> Value:
        value = self.value
        # Nested as in the formula, so that a branch which no row takes needs no test of its own.
        for condition, truth in reversed(self.conditions):
            if (condition, truth) not in besides:
                value = condition.select(value, 0) if truth else condition.select(0, value)
        return value


def gradient(result: Value) -> dict[Value, Value]:
    """The derivative of the result by each parameter and each gathered value that moves it."""
    values = needed_for([result])
    moving: set[Value] = set()
    for value in values:
        if value.name in _SOURCES or (value.name not in _FLAT and moving & set(value.operands)):
            moving.add(value)
    linear, bounds, steep = _linear(values, moving), _bounds(values), _steep(values)
    received = defaultdict(list, {result: [_Cotangent(result.builder.number(1))]})
    derivatives = {}
    for value in reversed(values):
        if value not in moving or not received[value]:
            continue
        cotangent = _add(received[value])
        if value in linear:  # nothing can be NaN from here on, so once is enough for all terms
            cotangent = _Cotangent(cotangent.resolved())
        if value.name in _SOURCES:
            derivatives[value] = cotangent.value
        elif value.name == "switch":
            condition, *branches = value.operands
            for branch, truth in zip(branches, (True, False), strict=True):
                own = () if value in bounds else ((condition, truth),)
                received[branch].append(_Cotangent(cotangent.value, cotangent.conditions + own))
        else:
            for operand, part in _parts(value, cotangent.value, steep):
                received[operand].append(_Cotangent(part, cotangent.conditions))
    return derivatives


def _linear(values: Sequence[Value], moving: set[Value]) -> set[Value]:
    """The sums of parameters times finite data."""
    linear: set[Value] = set()
    for value in values:
        others = [x for x in value.operands if x not in linear]
        is_sum = value.name in ("add", "sub", "neg") and moving.isdisjoint(others)
        is_multiple = value.name == "mul" and [x.name for x in others] in (["double"], ["single"])
        if value.name in _SOURCES or (value in moving and (is_sum or is_multiple)):
            linear.add(value)
    return linear


def _bounds(values: Sequence[Value]) -> set[Value]:
    """The switches that either pass a value on or make the result -inf, which has no gradient."""
    bounds = set()
    softened: set[Value] = set()  # those that can be -inf while the result is not
    for value in reversed(values):
        if value in softened or value.name not in ("weigh", "add", "switch"):
            softened.update(value.operands)
        elif value.name == "switch":
            condition, *branches = value.operands
            softened.add(condition)
            if -math.inf in (branch.number for branch in branches):
                bounds.add(value)
    return bounds


def _steep(values: Sequence[Value]) -> set[Value]:
    """Exponentials and normal tails, and their multiples. One over any of them may overflow."""
    steep: set[Value] = set()
    for value in values:
        is_multiple = value.name in ("mul", "true_div") and not steep.isdisjoint(value.operands)
        if is_multiple or value.name in ("exp", "erfc"):
            steep.add(value)
    return steep


def _parts(value: Value, cotangent: Value, steep: set[Value]) -> Iterator[tuple[Value, Value]]:
    """What a step adds to the cotangents of earlier ones."""
    match value.name, value.operands:
        case "log", (x,) if x in steep:
            yield from _through_logarithm(x, cotangent, steep)
        case "true_div", (x, y) if y in steep:
            yield x, cotangent / y
            yield from _through_logarithm(y, -(cotangent * value), steep)
        case _:
            yield from zip(value.operands, _pull(value, cotangent), strict=False)


def _through_logarithm(
    product: Value, cotangent: Value, steep: set[Value]
) -> Iterator[tuple[Value, Value]]:
    """From the cotangent of log |product|, without dividing by a factor that would then cancel."""
    waiting = [(product, cotangent)]
    while waiting:
        factor, part = waiting.pop()
        match factor.name, factor.operands:
            case "exp", (x,):
                yield x, part
            case "erfc", (x,):
                yield x, part * (-2 / math.sqrt(math.pi) / x.apply("erfcx"))
            case "mul" | "true_div", (x, y) if factor in steep:
                waiting += [(x, part), (y, part if factor.name == "mul" else -part)]
            case _:
                yield factor, part / factor


def _add(parts: Sequence[_Cotangent]) -> _Cotangent:
    shared = tuple(c for c in parts[0].conditions if all(c in part.conditions for part in parts))
    return _Cotangent(reduce(operator.add, (part.resolved(shared) for part in parts)), shared)


@cache
def _pullback_graph(name: str, arity: int) -> tuple[list[Variable], list[Variable]]:
    """The cotangent, the result and the operands; and the operands' cotangents."""
    op, (cotangent, result, *operands) = getattr(ps, name), [ps.float64() for _ in range(arity + 2)]
    return [cotangent, result, *operands], list(op.pullback(operands, [result], [cotangent]))


def _pull(value: Value, cotangent: Value) -> Sequence[Value]:
    given = [cotangent, value, *value.operands]
    if value.name in _STABLE:
        return _STABLE[value.name](*given)
    if value.name == "pow" and (power := value.operands[1].number) is not None:
        return [cotangent * power * value.operands[0].apply("pow", power - 1)]
    inputs, outputs = _pullback_graph(value.name, len(value.operands))
    known = dict(zip(inputs, given, strict=True))

    def find(variable: Variable) -> Value:
        is_number = isinstance(variable, Constant)
        return value.builder.number(variable.data) if is_number else known[variable]

    for node in toposort(outputs):
        dtypes = [variable.dtype for variable in (*node.inputs, *node.outputs)]
        known[node.outputs[0]] = apply_op(node.op, list(map(find, node.inputs)), dtypes)
    return list(map(find, outputs))

"""The description of one row: a list of steps, each of which computes one float from earlier ones.

True and false are 1 and 0. Most steps are named after PyTensor's elementwise ops. The others:

| Step | Its value |
|---|---|
| number | `float(detail)` |
| parameter | `parameters[detail]` |
| double, single, index | this row's entry in column `detail`; detached, unless all are finite |
| weigh(x, weight) | their product, for a positive weight without a gradient |
| gather(index) | `parameters[index + detail]` |
| lookup(index) | `lookups[index + detail]`, which has no gradient |
| known_gammaln(x, value, slope) | `gammaln(x)`, whose value and derivative are at hand |
| detach(x) | x, without a gradient |
| all(x) | whether x is true in every row, as PyMC's checks of parameters ask |
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple


class NoKernelError(Exception):
    """The message completes the sentence "Left 'y' as it was: ..."."""


class Step(NamedTuple):
    name: str
    operands: tuple[int, ...] = ()  # the positions of earlier steps
    detail: int | str = 0  # a number is kept as text, so that NaN equals itself


# Its value is that of the last step.
type Formula = tuple[Step, ...]
type Operand = Value | float


@dataclass(frozen=True, eq=False)
class Value:
    """A step's result. Arithmetic on it adds steps to its builder."""

    builder: Builder
    position: int
    name: str
    operands: tuple[Value, ...]
    detail: int | str

    @property
    def number(self) -> float | None:
        return float(self.detail) if self.name == "number" else None

    def apply(self, name: str, *others: Operand) -> Value:
        return self.builder.add(name, self, *others)

    def __add__(self, other: Operand) -> Value:
        return self.apply("add", other)

    def __sub__(self, other: Operand) -> Value:
        return self.apply("sub", other)

    def __rsub__(self, other: float) -> Value:
        return self.builder.add("sub", other, self)

    def __mul__(self, other: Operand) -> Value:
        return self.apply("mul", other)

    def __truediv__(self, other: Operand) -> Value:
        return self.apply("true_div", other)

    def __rtruediv__(self, other: float) -> Value:
        return self.builder.add("true_div", other, self)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Value:
        return self.apply("neg")

    def __abs__(self) -> Value:
        return self.apply("abs")

    def __lt__(self, other: Operand) -> Value:
        return self.apply("lt", other)

    def __le__(self, other: Operand) -> Value:
        return self.apply("le", other)

    def __gt__(self, other: Operand) -> Value:
        return self.builder.add("lt", other, self)

    def __ge__(self, other: Operand) -> Value:
        return self.builder.add("le", other, self)

    def equals(self, other: Operand) -> Value:
        return self.apply("eq", other)

    def __and__(self, other: Operand) -> Value:
        return self.apply("and_", other)

    def __or__(self, other: Operand) -> Value:
        return self.apply("or_", other)

    def __invert__(self) -> Value:
        return self.apply("invert")

    def select(self, if_true: Operand, if_false: Operand) -> Value:
        return self.apply("switch", if_true, if_false)

    def fma(self, factor: Operand, addend: Operand) -> Value:
        return self.apply("fma", factor, addend)

    def polynomial(self, coefficients: Sequence[float]) -> Value:
        """Horner's rule, with the constant term first."""
        result = self.builder.number(coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            result = result.fma(self, coefficient)
        return result


class Builder:
    """Collects steps. Equal steps are one step, and those that change nothing are left out."""

    def __init__(self) -> None:
        self.values: list[Value] = []
        self._known: dict[Step, Value] = {}

    def number(self, value: float) -> Value:
        return self.add("number", detail=repr(float(value)))

    def add(self, name: str, *given: Operand, detail: int | str = 0) -> Value:
        operands = tuple(x if isinstance(x, Value) else self.number(x) for x in given)
        if (simpler := _simplify(name, operands)) is not None:
            return simpler
        if name in ("add", "mul", "eq"):
            operands = tuple(sorted(operands, key=lambda operand: operand.position))
        step = Step(name, tuple(operand.position for operand in operands), detail)
        if step not in self._known:
            self._known[step] = Value(self, len(self.values), name, operands, detail)
            self.values.append(self._known[step])
        return self._known[step]


def _simplify(name: str, operands: Sequence[Value]) -> Value | None:
    """Only what rounds no differently, so that PyMC's values stay, cancellation and all."""
    for x, y in (operands, operands[::-1]) if len(operands) == 2 else ():
        if (name, y.number) in (("add", 0), ("mul", 1), ("and_", 1), ("or_", 0)):
            return x
        if (name, y.number) in (("and_", 0), ("or_", 1)):
            return y
        if (name, y.number) == ("mul", -1):
            return -x
    match name, operands:
        case "neg" | "invert", (x,) if x.name == name:
            return x.operands[0]
        case "neg", (x,) if x.number is not None:
            return x.builder.number(-x.number)
        case "invert", (x,) if x.number is not None:
            return x.builder.number(not x.number)
        case "abs", (x,) if x.name in ("neg", "abs"):
            return abs(x.operands[0])
        case "all", (x,) if x.number is not None:
            return x
        case "switch", (condition, x, y) if condition.number is not None or x is y:
            return y if condition.number == 0 else x
        case "eq", (x, y) if x.number is not None and y.number is not None:
            return x.builder.number(x.number == y.number)
    return None


def needed_for(results: Iterable[Value]) -> list[Value]:
    """These values and all that they use, in the order of their steps."""
    found = set(waiting := list(results))
    while waiting:
        new = set(waiting.pop().operands) - found
        found |= new
        waiting += new
    return sorted(found, key=lambda value: value.position)


def extract(results: Sequence[Value]) -> tuple[Formula, dict[Value, int]]:
    """The steps that some results need, and each value's position among them."""
    positions = {value: n for n, value in enumerate(needed_for(results))}
    steps = (Step(v.name, tuple(positions[x] for x in v.operands), v.detail) for v in positions)
    return tuple(steps), positions


def translate[T](formula: Formula, rule: Callable[[Step, list[T]], T]) -> list[T]:
    """Give each step a counterpart, from the counterparts of its operands."""
    results: list[T] = []
    for step in formula:
        results.append(rule(step, [results[position] for position in step.operands]))
    return results


def is_infinite(x: Value) -> Value:
    return abs(x).equals(math.inf)

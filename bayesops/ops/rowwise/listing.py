"""What a kernel does for each row: elementary steps, and the sums to which their values are added.

The sums are one vector: the formula's total, the number of rows that fail each `all`, and then the
gradient. A kernel first assumes that no row fails, and goes through the rows again if one does.
"""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

from bayesops.ops.rowwise.functions import EXPANSIONS, LIBRARY
from bayesops.ops.rowwise.steps import Builder, NoKernelError, Step, Value, extract, needed_for

COLUMNS = ("double", "single", "index")
COSTLY = ("exp", "log", "log1p", "log1p_of_fraction", *LIBRARY)

type Condition = tuple[int, bool]  # a step, and the truth that it must have


class Sum(NamedTuple):
    """`sums[position + offset] += term`. The term is a step, and the offset an `index` step."""

    term: int
    position: int
    offset: int | None = None


class Listing(NamedTuple):
    """Besides a formula's steps it has `holds`: whether no row fails the `all` number `detail`."""

    steps: tuple[Step, ...]
    sums: tuple[Sum, ...]
    checks: int
    has_gradient: bool

    def digest(self) -> str:
        return hashlib.sha256(repr(self).encode()).hexdigest()[:32]

    def totals(self) -> list[Sum]:
        """The sums to which every row adds."""
        return [target for target in self.sums if target.offset is None]

    def indexed(self) -> list[Sum]:
        return [target for target in self.sums if target.offset is not None]

    def varies(self) -> list[bool]:
        """Whether each step can differ from row to row."""
        found: list[bool] = []
        for step in self.steps:
            found.append(step.name in COLUMNS or any(found[x] for x in step.operands))
        return found

    def guards(self) -> list[list[Condition]]:
        """For each step, conditions on earlier steps that hold in every row that needs it."""
        needs: dict[int, frozenset[Condition]] = {
            step: frozenset() for s in self.sums for step in (s.term, s.offset) if step is not None
        }
        for position, step in reversed(list(enumerate(self.steps))):
            for place, operand in enumerate(step.operands):
                need = needs[position]
                if step.name == "switch" and place:
                    need |= {(step.operands[0], place == 1)}
                needs[operand] = needs.get(operand, need) & need
        return [sorted(c for c in needs[n] if c[0] < n) for n in range(len(self.steps))]


def make_listing(result: Value, derivatives: dict[Value, Value] | None) -> Listing:
    """For a formula's result, and its derivative by each parameter if the gradient is wanted."""
    checks = [value for value in needed_for([result]) if value.name == "all"]
    conditions = [check.operands[0] for check in checks]
    if set(checks) & set(needed_for(conditions)):
        raise NoKernelError("one check of its parameters depends on another")
    sums: list[tuple[Value, int, Value | None]] = [(result, 0, None)]
    sums += ((holds.select(0, 1), 1 + n, None) for n, holds in enumerate(conditions))
    for source, derivative in (derivatives or {}).items():
        index = source.operands[0] if source.name == "gather" else None
        sums.append((derivative, 1 + len(checks) + int(source.detail), index))

    used = [value for term, _, index in sums for value in (term, index) if value is not None]
    elementary = _expand(used, checks)
    steps, positions = extract([elementary[value] for value in used])
    found = {value: positions[elementary[value]] for value in used}
    placed = (Sum(found[term], at, found[index] if index else None) for term, at, index in sums)
    return Listing(steps, tuple(placed), len(checks), derivatives is not None)


def _expand(results: Sequence[Value], checks: Sequence[Value]) -> dict[Value, Value]:
    builder = Builder()
    new = {check: builder.add("holds", detail=n) for n, check in enumerate(checks)}
    for value in needed_for(results):
        operands = [new[operand] for operand in value.operands]
        if value.name in EXPANSIONS:
            new[value] = EXPANSIONS[value.name](*operands)
        elif value.name == "detach":
            new[value] = operands[0]
        elif value.name == "weigh":
            new[value] = operands[0] * operands[1]
        elif value.name == "known_gammaln":
            new[value] = operands[1]
        elif value.name != "all":
            new[value] = builder.add(value.name, *operands, detail=value.detail)
    return new

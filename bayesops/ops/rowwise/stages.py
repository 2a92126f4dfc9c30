"""Cut a listing into short loops, each of which goes through one block of rows.

In one long loop a row's steps wait for each other, and its values do not fit in the registers. In
a short one the processor overlaps many rows. A loop that no row of the block needs is skipped.
"""

from dataclasses import dataclass, field
from itertools import groupby

from bayesops.ops.rowwise.listing import COLUMNS, COSTLY, Condition, Listing, Sum

# In instructions, roughly. A stage has room for one costly step and the cheap ones around it.
_LONGEST_STAGE, _COSTLY_STEP, _SUM = 45, 25, 4
_WORTH_A_TEST = 10  # fewer are done sooner than it is known whether they are needed


@dataclass
class Stage:
    guard: list[Condition]  # it is skipped unless some row of the block meets all of these
    steps: list[int] = field(default_factory=list)
    sums: list[Sum] = field(default_factory=list)  # none has an index


def make_stages(listing: Listing) -> list[Stage]:
    """They leave out the columns, the steps that are the same in every row, and indexed sums."""
    steps, varies, guards = listing.steps, listing.varies(), listing.guards()
    computed = [n for n, step in enumerate(steps) if varies[n] and step.name not in COLUMNS]
    sums_of: dict[int, list[Sum]] = {n: [] for n in computed}
    last = Stage([])
    for target in listing.totals():
        sums_of.get(target.term, last.sums).append(target)

    def length_of(position: int) -> int:
        own = _COSTLY_STEP if steps[position].name in COSTLY else 1
        return own + _SUM * len(sums_of[position])

    stages: list[Stage] = []
    room = 0
    for guard, same_guard in groupby(computed, guards.__getitem__):
        run = list(same_guard)
        if sum(map(length_of, run)) < _WORTH_A_TEST:
            guard = []
        for position in run:
            if length_of(position) > room or guard != stages[-1].guard:
                stages.append(Stage(guard))
                room = _LONGEST_STAGE
            room -= length_of(position)
            stages[-1].steps.append(position)
            stages[-1].sums += sums_of[position]
    return [*stages, last] if last.sums else stages

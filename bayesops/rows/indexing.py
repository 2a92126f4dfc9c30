"""The rules for x[indices], and for setting or incrementing it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from pytensor.graph import Constant, Variable
from pytensor.tensor.subtensor import BaseSubtensor

from bayesops.rows.graphs import Values, is_array, length_of
from bayesops.rows.roles import MixedRowsError, Role, Use, broadcast_role


class _Slice(NamedTuple):
    axis: int  # of x
    bounds: slice  # of positions among the index inputs


class _Indexing:
    """How NumPy lays out x[indices], and the roles of the index inputs as they are found.

    Each slice gives one axis. The other indices broadcast into one group of axes, which stands
    where they stood, or first if slices part them.
    """

    def __init__(
        self, op: BaseSubtensor, x: Variable, indices: Sequence[Variable], known: Values
    ) -> None:
        self.op, self.x, self.indices, self.known = op, x, indices, known
        self.roles: list[Role] = [Use.WHOLE] * len(indices)
        self.arrays: dict[int, range] = {}  # the axes of x that each array or number indexes
        slices, places, axis = [], set(), 0
        for entry in op.idx_list:
            if isinstance(entry, slice):
                slices.append(_Slice(axis, entry))
                axis += 1
            else:
                width = indices[entry].ndim if self.is_mask(entry) else 1
                self.arrays[entry] = range(axis, axis + width)
                places.add(len(slices))
                axis += width
        slices += [_Slice(rest, slice(None)) for rest in range(axis, x.ndim)]
        start = min(places) if len(places) == 1 else 0
        ndim = max(map(self._ndim, self.arrays), default=0)
        # An axis of the group is counted from the group's end.
        self.axes: list[_Slice | int] = [*slices[:start], *range(-ndim, 0), *slices[start:]]

    def is_mask(self, position: int) -> bool:
        return self.indices[position].dtype == "bool"

    def _ndim(self, position: int) -> int:
        return 1 if self.is_mask(position) else getattr(self.indices[position].type, "ndim", 0)

    def keep_all(self, part: _Slice, in_any_order: bool = False) -> None:
        """A slice along the rows must keep each of them, and as a rule in its place."""
        positions = (part.bounds.start, part.bounds.stop, part.bounds.step)
        bounds = [None if position is None else self.indices[position] for position in positions]
        if not all(bound is None or isinstance(bound, Constant) for bound in bounds):
            raise MixedRowsError(self.op)
        start, stop, step = (None if bound is None else int(bound.data) for bound in bounds)
        if in_any_order and (start, stop, step) == (None, None, -1):
            return
        rows = range(length_of(self.x, part.axis, self.known))
        if start or rows[start:stop:step] != rows:
            raise MixedRowsError(self.op)
        if stop is not None:
            self.roles[part.bounds.stop] = Use.LENGTH

    def counted_axis(self, position: int) -> int | None:
        """The axis of the group along which an index runs 0, 1, ... over all of its axis of x."""
        index = self.indices[position]
        if not is_array(index) or len(self.arrays[position]) > 1:
            return None
        numbers = np.flatnonzero(index.data) if self.is_mask(position) else index.data
        rows = np.arange(length_of(self.x, self.arrays[position].start, self.known))
        if not np.array_equal(numbers.squeeze(), rows):
            return None
        return numbers.shape.index(rows.size) - numbers.ndim

    def follow(self, group_axis: int, counter: int | None) -> None:
        """Take rows from each array that varies along an axis of the group."""
        for position in filter(self._ndim, self.arrays):
            index = self.indices[position]
            if position == counter:
                self.roles[position] = Use.ROW_NUMBERS
            elif not self.is_mask(position):
                self.roles[position] = broadcast_role(index, group_axis, self.known)
            elif group_axis == -1 and not (is_array(index) and index.data.sum() == 1):
                raise MixedRowsError(self.op)

    def is_paired(self, mask: int) -> bool:
        """Whether another index has an entry for each of those that a mask selects."""
        return any(
            self.is_mask(other) or length_of(self.indices[other], -1, self.known) != 1
            for other in self.arrays
            if other != mask and self._ndim(other)
        )


def reading_roles(op: BaseSubtensor, output: Variable, axis: int, known: Values) -> list[Role]:
    x, *indices = output.owner.inputs
    indexing = _Indexing(op, x, indices, known)
    origin = indexing.axes[axis]
    if isinstance(origin, _Slice):
        indexing.keep_all(origin)
        return [origin.axis, *indexing.roles]
    counter = next((p for p in indexing.arrays if indexing.counted_axis(p) == origin), None)
    indexing.follow(origin, counter)
    return [Use.WHOLE if counter is None else indexing.arrays[counter].start, *indexing.roles]


def writing_roles(op: BaseSubtensor, output: Variable, axis: int, known: Values) -> list[Role]:
    x, values, *indices = output.owner.inputs
    indexing = _Indexing(op, x, indices, known)

    def role_of_values(origin: _Slice | int) -> Role:
        return broadcast_role(values, indexing.axes.index(origin) - len(indexing.axes), known)

    for origin in indexing.axes:
        if isinstance(origin, _Slice) and origin.axis == axis:
            indexing.keep_all(origin, in_any_order=role_of_values(origin) is Use.WHOLE)
            return [axis, role_of_values(origin), *indexing.roles]
    position = next(position for position, axes in indexing.arrays.items() if axis in axes)
    if (group_axis := indexing.counted_axis(position)) is not None:
        indexing.follow(group_axis, position)
        return [axis, role_of_values(group_axis), *indexing.roles]
    # Whatever is paired with a mask's entries would depend on how many came before.
    alone = indexing.is_mask(position) and not indexing.is_paired(position)
    if not alone or role_of_values(-1) is not Use.WHOLE:
        raise MixedRowsError(op)
    indexing.roles[position] = indexing.arrays[position].index(axis)
    return [axis, Use.WHOLE, *indexing.roles]

"""Named axes: one description of an op's inputs, checked statically and at run time."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from pytensor.tensor import TensorVariable

# A name ties axes together, and a whole number fixes an axis's length. If the name is a plural
# noun, such as "samples", error messages use it.
Axes = tuple[str | int, ...]
Shape = Sequence[int | None]
# A number, a symbolic length, or None if it is unknown.
type AxisLength = int | TensorVariable | None

_ORDINALS = ("first", "second", "third", "fourth", "fifth", "sixth")


class _Padding(int):
    pass


# An axis of length 1 that brings an argument to its op's rank; messages leave it out.
PADDING = _Padding(1)


def padded(axes: Axes, rank: int | None) -> Axes:
    """For an argument that has only the last `rank` of these axes. An absent one is empty."""
    if rank is None:
        return (0,) * len(axes)
    return (PADDING,) * (len(axes) - rank) + axes[len(axes) - rank :]


class Requirement(NamedTuple):
    """What one axis of one input must be as long as."""

    position: int  # of the input
    axis: int
    required: int | tuple[int, int]  # a length, or another (position, axis)
    label: str | int


def requirements(inputs: Mapping[str, Axes]) -> Iterator[Requirement]:
    seen: dict[str, list[tuple[int, int]]] = {}
    for position, axes in enumerate(inputs.values()):
        for axis, label in enumerate(axes):
            if isinstance(label, int):
                yield Requirement(position, axis, int(label), label)
                continue
            for earlier in seen.setdefault(label, []):
                yield Requirement(position, axis, earlier, label)
            seen[label].append((position, axis))


def mismatch_tests(inputs: Mapping[str, Axes]) -> list[str]:
    """Python conditions on arrays x0, x1, ..., of which one holds if `check_shapes` would raise."""
    tests = {}
    for position, axis, required, _ in requirements(inputs):
        length = required if isinstance(required, int) else "x{}.shape[{}]".format(*required)
        tests[position, axis] = f"x{position}.shape[{axis}] != {length}"
    return list(tests.values())


def layout_text(axes: Axes) -> str:
    return f"({', '.join(str(label) for label in axes if label is not PADDING)})"


def _is_noun(label: str | int) -> bool:
    return isinstance(label, str) and label.isalpha() and len(label) > 1 and label.endswith("s")


class _Argument(NamedTuple):
    """An input, in the words of an error message."""

    name: str
    axes: Axes
    shape: Shape

    def _padding(self) -> int:
        return sum(label is PADDING for label in self.axes)

    def has_shape(self) -> str:
        return f"{self.name} has shape {tuple(self.shape[self._padding() :])}"

    def axis_name(self, axis: int) -> str:
        axis, rank = axis - self._padding(), len(self.axes) - self._padding()
        if rank == 1:
            return self.name
        if axis == rank - 1:
            return f"the last axis of {self.name}"
        if 0 <= axis < len(_ORDINALS):
            return f"the {_ORDINALS[axis]} axis of {self.name}"
        return f"axis {axis} of {self.name}"


def check_shapes(inputs: Mapping[str, Axes], shapes: Sequence[Shape]) -> None:
    """Raise if the shapes contradict the axes. Unknown lengths (None) pass."""
    arguments = [_Argument(*item, s) for item, s in zip(inputs.items(), shapes, strict=True)]
    for argument in arguments:
        if len(argument.shape) != len(argument.axes):
            raise ValueError(_wrong_rank(argument, arguments))
    for position, axis, required, label in requirements(inputs):
        argument = arguments[position]
        if (length := argument.shape[axis]) is None:
            continue
        if isinstance(required, int):
            if length != required:
                demand = f"{argument.axis_name(axis)} must have length {required}"
                raise ValueError(f"{argument.has_shape()}, but {demand}.")
            continue
        other, other_axis = arguments[required[0]], required[1]
        if other.shape[other_axis] not in (None, length):
            raise ValueError(_disagreement(argument, axis, other, other_axis, label))


def _wrong_rank(argument: _Argument, arguments: Sequence[_Argument]) -> str:
    rank = len(argument.axes)
    demand = {0: "be a scalar", 1: "have one axis"}.get(rank, f"have {rank} axes")
    message = f"{argument.name} has shape {tuple(argument.shape)}, but must {demand}"
    if rank and all(isinstance(label, int) or label.isalpha() for label in argument.axes):
        message += f": {layout_text(argument.axes)}"
    for other in arguments:
        if rank and other.axes == argument.axes and len(other.shape) == rank:
            return f"{message}; {other.has_shape()}."
    return f"{message}."


def _disagreement(
    argument: _Argument, axis: int, other: _Argument, other_axis: int, label: str | int
) -> str:
    shapes = " and ".join(dict.fromkeys([argument.has_shape(), other.has_shape()]))
    first, second = argument.axis_name(axis), other.axis_name(other_axis)
    reason = f", since both count the {label}" if _is_noun(label) else ""
    return f"{shapes}, but {first} must be as long as {second}{reason}."


def axis_lengths(
    inputs: Mapping[str, Axes], shapes: Sequence[Sequence[AxisLength]]
) -> dict[str, AxisLength]:
    """Map each axis name to its first known length."""
    lengths: dict[str, AxisLength] = {}
    for axes, shape in zip(inputs.values(), shapes, strict=True):
        for label, length in zip(axes, shape, strict=True):
            if isinstance(label, str) and lengths.get(label) is None:
                lengths[label] = length
    return lengths

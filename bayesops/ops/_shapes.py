"""Named axes: one description of an op's inputs, checked statically and at run time."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

# A name ties axes together, and a whole number fixes an axis's length.
Axes = tuple[str | int, ...]
Shape = Sequence[int | None]


def requirements(inputs: Mapping[str, Axes]) -> Iterator[tuple[int, int, Any, str]]:
    """Yield (input, axis, required, message); `required` is a length or an (input, axis).

    The message has a slot for the input's shape, then one for the other input's.
    """
    names = list(inputs)
    seen: dict[str, list[tuple[int, int]]] = {}
    for position, (name, axes) in enumerate(inputs.items()):
        for axis, label in enumerate(axes):
            if isinstance(label, int):
                layout = ", ".join(map(str, axes))
                yield position, axis, label, f"{name} has shape {{}}, but must have ({layout})."
                continue
            for other, other_axis in seen.setdefault(label, []):
                yield (
                    position,
                    axis,
                    (other, other_axis),
                    f"{name} has shape {{}} and {names[other]} has shape {{}}, but axis {axis} "
                    f"of {name} must match axis {other_axis} of {names[other]} ({label}).",
                )
            seen[label].append((position, axis))


def check_shapes(inputs: Mapping[str, Axes], shapes: Sequence[Shape]) -> None:
    """Raise if the shapes contradict the axes. Unknown lengths (None) pass."""
    for (name, axes), shape in zip(inputs.items(), shapes, strict=True):
        if len(shape) != len(axes):
            layout = ", ".join(map(str, axes))
            raise ValueError(f"{name} has shape {tuple(shape)}, but must have ({layout}).")
    for position, axis, required, message in requirements(inputs):
        other: Shape = ()
        if not isinstance(required, int):
            other = shapes[required[0]]
            required = other[required[1]]
        length = shapes[position][axis]
        if None not in (length, required) and length != required:
            raise ValueError(message.format(tuple(shapes[position]), tuple(other)))


def axis_lengths(inputs: Mapping[str, Axes], shapes: Sequence[Sequence[Any]]) -> dict[Any, Any]:
    """Map each axis name to its first known length."""
    lengths: dict[Any, Any] = {}
    for axes, shape in zip(inputs.values(), shapes, strict=True):
        for label, length in zip(axes, shape, strict=True):
            if lengths.get(label) is None:
                lengths[label] = length
    return lengths

"""Read the arguments that the Fourier functions share with NumPy's: axes, lengths and norm."""

from collections.abc import Sequence
from typing import cast

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from pytensor.tensor import TensorVariable

from bayesops._wording import whole_number
from bayesops.ops.framework.layout import lengths

type AxesLike = Sequence[int] | int | None
type Length = int | TensorVariable
type LengthsLike = Sequence[Length] | np.ndarray | Length | None

_FORWARD_EXPONENTS = {None: 0.0, "backward": 0.0, "ortho": 0.5, "forward": 1.0}


class _NotGiven(tuple[int, ...]):
    """Tells the default `axes` from an equal value that the caller passed."""


LAST_AXIS = _NotGiven((-1,))


def as_axes(axes: AxesLike, ndim: int) -> tuple[int, ...]:
    """Positions from 0. None is every axis, as in NumPy."""
    positions = normalize_axis_tuple(range(ndim) if axes is None else axes, ndim, "axes")
    if not positions:
        raise ValueError("axes is empty. Name at least one axis to transform.")
    return positions


def axes_and_lengths(
    x: TensorVariable, axes: AxesLike, s: LengthsLike, axis: int | None, n: Length | None
) -> tuple[tuple[int, ...], list[Length] | None]:
    """The axes to transform, and the signal's length along each if the caller set it."""
    if axis is not None and axes is not LAST_AXIS:
        raise ValueError("Pass axis or axes, not both.")
    if n is not None and s is not None:
        raise ValueError("Pass n or s, not both.")
    if axis is not None:
        axes = (axis,)
    if n is not None:
        name, sizes = "n", [_length("n", n)]
    elif s is None:
        return as_axes(axes, x.ndim), None
    else:
        is_several = isinstance(s, Sequence) or getattr(s, "ndim", 0) > 0
        name, sizes = "s", list(cast(Sequence[Length], s)) if is_several else [s]
    if axes is LAST_AXIS or axes is None:
        if len(sizes) > x.ndim:
            raise ValueError(f"s has {len(sizes)} lengths, but the input has {x.ndim} axes.")
        axes = range(-len(sizes), 0)
    positions = as_axes(axes, x.ndim)
    if len(sizes) != len(positions):
        raise ValueError(
            f"{name} has {len(sizes)} lengths, but axes has {len(positions)}. "
            "Give one for each in s."
        )
    return positions, [
        lengths(x)[position] if _is_whole_axis(size) else _length("Each length in s", size)
        for position, size in zip(positions, sizes, strict=True)
    ]


def _is_whole_axis(length: Length) -> bool:
    return isinstance(length, int | np.integer) and length == -1


def _length(name: str, length: Length) -> Length:
    if not isinstance(length, TensorVariable):
        return whole_number(name, length)
    if length.ndim or "int" not in length.dtype:
        raise ValueError(f"{name} must be an integer scalar, not of type {length.type}.")
    return length


def forward_exponent(norm: str) -> float:
    """The forward transform of n values is divided by n to this power."""
    if norm not in _FORWARD_EXPONENTS:
        raise ValueError(f'norm must be "backward", "ortho" or "forward", not {norm!r}.')
    return _FORWARD_EXPONENTS[norm]

"""Bring a signal and a filter that broadcast against each other to the ranks that kernels take."""

from collections.abc import Sequence

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from bayesops.ops.fourier.arguments import AxesLike, as_axes
from bayesops.ops.framework.checks import checked, numbered_axes
from bayesops.ops.framework.layout import fold, length_carrier, lengths, unfold
from bayesops.ops.framework.shapes import Axes

LEAST_RANK = 3  # one compiled kernel then serves series, images and volumes


def broadcast_pair(
    x: TensorVariable, y: TensorVariable, axes: AxesLike, *, same_lengths: bool
) -> tuple[TensorVariable, TensorVariable, tuple[int, ...]]:
    """Check that x and y broadcast along all but `axes`, and give them one rank.

    `same_lengths` demands that they also agree along `axes`, which are returned as positions.
    """
    ndim = max(x.ndim, y.ndim)
    positions = as_axes(axes, ndim)
    from_end = [axis - ndim for axis in positions]
    if -min(from_end) > min(x.ndim, y.ndim):
        raise ValueError(
            f"x has shape {x.type.shape} and y has shape {y.type.shape}, but both must have "
            f"each of axes={axes}."
        )

    def layout(name: str, value: TensorVariable) -> tuple[TensorVariable, Axes]:
        def is_free(axis: int) -> bool:
            return not same_lengths if axis in from_end else value.broadcastable[axis]

        return value, tuple(
            f"{name}{-axis}" if is_free(axis) else numbered_axes(ndim)[axis]
            for axis in range(-value.ndim, 0)
        )

    x = checked(x=layout("x", x), y=layout("y", y))
    return pt.atleast_Nd(x, n=ndim), pt.atleast_Nd(y, n=ndim), positions


class Pairing:
    """Lays out x as (S, P, *axes) and y, of the same rank, as (S, Q, *axes).

    S gathers the other axes that both have, P those of x alone, and Q those of y alone. Axes of
    length 1 go before `axes` to make up `rank`. A result is (S, P, Q, *axes).
    """

    def __init__(self, x: TensorVariable, y: TensorVariable, axes: Sequence[int]) -> None:
        others = [axis for axis in range(x.ndim) if axis not in axes]
        self._of_x = [a for a in others if y.broadcastable[a] and not x.broadcastable[a]]
        self._of_y = [a for a in others if x.broadcastable[a] and not y.broadcastable[a]]
        self._shared = [axis for axis in others if axis not in self._of_x + self._of_y]
        self._axes = list(axes)
        self.rank = max(len(axes), LEAST_RANK)
        self._axis_runs = [0] * (self.rank - len(axes)) + [1] * len(axes)
        self._batch_lengths = [
            *(lengths(x)[axis] for axis in self._shared + self._of_x),
            *(lengths(y)[axis] for axis in self._of_y),
        ]

    def _fold(self, value: TensorVariable, own: list[int]) -> TensorVariable:
        arranged = value.dimshuffle(self._shared + own + self._axes)
        return fold(arranged, len(self._shared), len(own), *self._axis_runs)

    def fold_x(self, x: TensorVariable) -> TensorVariable:
        return self._fold(x, self._of_x)

    def fold_y(self, y: TensorVariable) -> TensorVariable:
        return self._fold(y, self._of_y)

    def unfold(self, result: TensorVariable) -> TensorVariable:
        groups = self._shared, self._of_x, self._of_y
        # The carrier's own last axis stands for the last of `axes`, whose lengths are not read.
        like = length_carrier(*self._batch_lengths, *[1] * (len(self._axes) - 1))
        arranged = unfold(result, like, *map(len, groups), *self._axis_runs)
        order = self._shared + self._of_x + self._of_y + self._axes
        return arranged.dimshuffle(np.argsort(order).tolist())

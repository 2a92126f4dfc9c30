"""The terms of the likelihood that depend on the data alone, in a node of their own.

PyTensor folds it if the data are constants. For shared variables it runs once after each change.
"""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import disconnected_type
from pytensor.graph import Apply, Variable
from pytensor.tensor import TensorVariable

from bayesops._cpu.jit import Kernel
from bayesops.ops.framework.base import FusedOp, Variables
from bayesops.ops.framework.shapes import Axes, padded
from bayesops.ops.mixture import gammas
from bayesops.ops.mixture.arguments import FEATURES, SAMPLES
from bayesops.ops.mixture.formula import plain_terms
from bayesops.ops.mixture.layout import TERMS


class DataTerms(FusedOp):
    """Gives the columns that layout.py lists. `dispersion` is empty unless it is fixed."""

    __props__ = ("device", "noise", "is_masked", "dispersion_ndim", "saturated")
    is_remembered: ClassVar[bool] = True
    noise: int
    is_masked: bool
    dispersion_ndim: int | None
    saturated: bool  # whether to fill that column

    def input_axes(self) -> dict[str, Axes]:
        cells = (SAMPLES, FEATURES)
        return {
            "counts": cells,
            "mask": padded(cells, 2 if self.is_masked else None),
            "dispersion": padded(cells, self.dispersion_ndim),
        }

    def output_axes(self) -> list[Axes]:
        return [(SAMPLES, TERMS)]

    def independent_axes(self) -> Axes:
        return (SAMPLES,)

    def output_dtype(self, inputs: Sequence[TensorVariable]) -> str:
        return "float64"

    def formula(self, *inputs: TensorVariable) -> list[TensorVariable]:
        counts, mask, dispersion = inputs
        mask = mask if self.is_masked else None
        fixed = None if self.dispersion_ndim is None else dispersion.astype("float64")
        return [plain_terms(counts.astype("float64"), mask, fixed, self.noise, self.saturated)]

    def cpu_kernel(self) -> tuple[Kernel, tuple[object, ...]]:
        return gammas.data_terms, (self.noise, self.saturated)

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[False] for _ in node.inputs]  # the likelihood's own gradient covers these terms

    def pullback(
        self, inputs: Variables, outputs: Variables, cotangents: Variables
    ) -> list[Variable]:
        return [disconnected_type() for _ in inputs]

    def pushforward(
        self, inputs: Variables, outputs: Variables, tangents: Variables
    ) -> list[Variable]:
        return [disconnected_type()]


def data_terms(
    counts: TensorVariable,
    mask: TensorVariable | None,
    fixed_dispersion: TensorVariable | None,
    noise: int,
    saturated: bool,
) -> TensorVariable:
    op = DataTerms(
        device="cpu",
        noise=noise,
        is_masked=mask is not None,
        dispersion_ndim=None if fixed_dispersion is None else fixed_dispersion.ndim,
        saturated=saturated,
    )
    return op(
        counts,
        np.empty((0, 0), bool) if mask is None else mask,
        np.empty((0, 0)) if fixed_dispersion is None else pt.atleast_2d(fixed_dispersion),
    )

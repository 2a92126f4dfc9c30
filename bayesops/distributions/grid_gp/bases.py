"""The linear maps from coefficients to cells, each along one axis or a group of them."""

import math
from dataclasses import dataclass

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from bayesops.distributions.grid_gp.frequencies import node_count, nodes_for
from bayesops.distributions.grid_gp.grid import Shape
from bayesops.ops.field.toeplitz_op import ToeplitzProduct
from bayesops.ops.field.waves_op import sum_waves

JITTER = 1e-9  # of the variance; a smooth kernel's matrix is singular to rounding
# A wave takes about as long as so many of a factor's steps, of which there are n^3 or n^2.
_DENSE_STEPS, _TOEPLITZ_STEPS = 200, 16
_CELLS_FOR_EACH_LINE = 8  # with fewer, a dense factor and one matrix product beat Schur's algorithm


@dataclass(frozen=True)
class Basis:
    axes: Shape
    shape: Shape  # of the grid along them

    @property
    def cells(self) -> int:
        return math.prod(self.shape)

    @property
    def noise_shape(self) -> Shape:
        return self.shape

    @property
    def cost(self) -> float:
        """The time that it takes besides that of its coefficients, in that of one wave."""
        return 0

    def apply(self, lines: TensorVariable, device: str) -> TensorVariable:
        """From (lines, coefficients) to (cells, lines)."""
        raise NotImplementedError


@dataclass(frozen=True)
class Waves(Basis):
    """For a sum of Gaussians, times any kernel that repeats after `cycle` cells."""

    cycle: int

    @property
    def noise_shape(self) -> Shape:
        return (2 * node_count(self.cells, self.cycle),)

    def apply(self, lines: TensorVariable, device: str) -> TensorVariable:
        return sum_waves(lines, nodes_for(self.cells, self.cycle).frequencies, self.cells, device)


@dataclass(frozen=True)
class Harmonics(Basis):
    """For a kernel that repeats after `cycle` cells."""

    cycle: int

    @property
    def noise_shape(self) -> Shape:
        return (2 * (self.cycle // 2 + 1),)

    def apply(self, lines: TensorVariable, device: str) -> TensorVariable:
        frequencies = 2 * np.pi * np.arange(self.cycle // 2 + 1) / self.cycle
        return sum_waves(lines, frequencies, self.cells, device)


@dataclass(frozen=True)
class Cholesky(Basis):
    """For any kernel, from its `covariance` at each lag."""

    covariance: TensorVariable

    @property
    def cost(self) -> float:
        cells = self.cells
        dense = cells**3 / _DENSE_STEPS
        return min(dense, cells**2 / _TOEPLITZ_STEPS) if len(self.axes) == 1 else dense

    def apply(self, lines: TensorVariable, device: str) -> TensorVariable:
        cells = self.cells
        covariance = self.covariance.ravel() * (1 + JITTER * (np.arange(cells) == 0))
        if len(self.axes) == 1 and cells > _CELLS_FOR_EACH_LINE * lines.type.shape[0]:
            return ToeplitzProduct(device="cpu")(covariance, lines).T
        indices = np.indices(self.shape).reshape(len(self.shape), cells)
        lags = np.ravel_multi_index(abs(indices[:, :, None] - indices[:, None]), self.shape)
        return pt.linalg.cholesky(covariance[lags]) @ lines.T

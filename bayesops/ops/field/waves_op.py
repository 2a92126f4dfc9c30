"""Add up waves of uneven frequencies along an axis."""

import math
from collections.abc import Sequence

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import disconnected_type
from pytensor.graph import Apply, Variable
from pytensor.tensor import TensorVariable
from scipy import fft, special

from bayesops._cpu.jit import Kernel
from bayesops.ops.field import waves_cpu
from bayesops.ops.field.waves_cpu import SPREAD
from bayesops.ops.fourier.transforms import rfft
from bayesops.ops.framework.base import FusedOp, Variables, formula_pullback
from bayesops.ops.framework.shapes import Axes

# A matrix product beats the FFT up to about so many frequencies: for each line, and in all.
_FEW_FOR_EACH_LINE, _FEW = 40, 150
_OVERSAMPLING = 1.25  # with SPREAD bins, it leaves an error of about 1e-10


def sum_waves(
    coefficients: TensorVariable, frequencies: np.ndarray, cells: int, device: str
) -> TensorVariable:
    """From (lines, 2 * frequencies) to (cells, lines). Frequencies are radians a cell, 0 to pi.

    Each frequency has two waves in quadrature. If both their coefficients have variance v, they
    add v cos(frequency * lag) to the covariance.
    """
    lines, count = coefficients.type.shape[0], len(frequencies)
    sizes = {"device": "cpu", "cells": cells, "count": count, "is_adjoint": False}
    if device == "cpu" and count <= min(_FEW_FOR_EACH_LINE * lines, _FEW):
        phases = np.outer(np.arange((cells + 1) // 2) - (cells - 1) / 2, frequencies)
        return WavesByProducts(**sizes)(coefficients, np.stack([np.cos(phases), np.sin(phases)]))
    length = fft.next_fast_len(max(math.ceil(_OVERSAMPLING * cells), 4 * SPREAD), real=True)
    op = WavesByFFT(**sizes, length=length)
    tables = [pt.constant(table) for table in _spreading(frequencies, cells, length)]
    return op(coefficients, *tables) if device == "cpu" else op.on(device, coefficients, *tables)


def _spreading(frequencies: np.ndarray, cells: int, length: int) -> list[np.ndarray]:
    """A Kaiser-Bessel window around each frequency, and the gains that undo its transform."""
    sharpness = np.pi * SPREAD * (1 - 0.5 / _OVERSAMPLING)
    centres = frequencies * length / (2 * np.pi)
    starts = np.floor(centres).astype("int64") + 1 - SPREAD // 2
    offsets = (starts[:, None] + np.arange(SPREAD) - centres[:, None]) * (2 / SPREAD)
    spreads = special.i0(sharpness * np.sqrt(np.maximum(1 - offsets**2, 0)))
    root = np.sqrt(sharpness**2 - (np.pi * SPREAD * (np.arange(cells) - cells // 2) / length) ** 2)
    # The waves are cos - sin and cos + sin, which together have twice the variance.
    return [starts + SPREAD, spreads, root / (SPREAD * np.sinh(root) * np.sqrt(2))]


class _Waves(FusedOp):
    """Linear in its first input. The others are tables."""

    __props__: tuple[str, ...] = ("device", "cells", "count", "is_adjoint")
    cells: int
    count: int
    is_adjoint: bool

    def table_axes(self) -> dict[str, Axes]:
        raise NotImplementedError

    def on(self, device: str, coefficients: TensorVariable, *tables: TensorVariable) -> Variable:
        """The sum in plain PyTensor, with any transform on that device."""
        raise NotImplementedError

    def _sides(self) -> Sequence[Axes]:
        sides: list[Axes] = [("lines", 2 * self.count), (self.cells, "lines")]
        return sides[::-1] if self.is_adjoint else sides

    def input_axes(self) -> dict[str, Axes]:
        return {"x": self._sides()[0], **self.table_axes()}

    def output_axes(self) -> list[Axes]:
        return [self._sides()[1]]

    def formula(self, *inputs: TensorVariable) -> list[TensorVariable]:
        x, *tables = inputs
        if not self.is_adjoint:
            return [self.on("cpu", x, *tables)]
        zeros = pt.zeros((x.type.shape[1] or x.shape[1], 2 * self.count), x.dtype)
        return formula_pullback(lambda c: [self.on("cpu", c, *tables)], [zeros], [x])

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[position == 0] for position in range(len(node.inputs))]

    def pullback(
        self, inputs: Variables, outputs: Variables, cotangents: Variables
    ) -> list[Variable]:
        adjoint, tables = self.with_props(is_adjoint=not self.is_adjoint), inputs[1:]
        cotangent = cotangents[0].astype("float64")
        return [adjoint(cotangent, *tables), *(disconnected_type() for _ in tables)]

    def pushforward(
        self, inputs: Variables, outputs: Variables, tangents: Variables
    ) -> list[Variable]:
        return [self(tangents[0], *inputs[1:])]


class WavesByProducts(_Waves):
    def table_axes(self) -> dict[str, Axes]:
        return {"basis": (2, (self.cells + 1) // 2, self.count)}

    def on(self, device: str, coefficients: TensorVariable, *tables: TensorVariable) -> Variable:
        (basis,) = tables
        even = basis[0] @ coefficients[:, : self.count].T
        odd = basis[1] @ coefficients[:, self.count :].T
        return pt.concatenate([even + odd, (even - odd)[: self.cells // 2][::-1]])

    def cpu_kernel(self) -> tuple[Kernel, tuple[object, ...]]:
        if self.is_adjoint:
            return waves_cpu.adjoint_by_products, ()
        return waves_cpu.by_products, (self.cells,)


class WavesByFFT(_Waves):
    """A non-uniform FFT, through a Hartley transform of that `length`."""

    __props__ = (*_Waves.__props__, "length")
    length: int

    def table_axes(self) -> dict[str, Axes]:
        return {"starts": (self.count,), "spreads": (self.count, SPREAD), "gains": (self.cells,)}

    def on(self, device: str, coefficients: TensorVariable, *tables: TensorVariable) -> Variable:
        starts, spreads, gains = tables
        near = starts[:, None] + np.arange(-SPREAD, 0)
        places = pt.concatenate([near, -near]) % self.length
        addends = coefficients.T[:, None] * pt.concatenate([spreads, spreads])[:, :, None]
        lines = coefficients.type.shape[0] or coefficients.shape[0]
        bins = pt.zeros((self.length, lines), "float64")[places].inc(addends)
        re, im = rfft(bins, axis=0, device=device)
        before = self.cells // 2
        return gains[:, None] * pt.concatenate(
            [(re - im)[before:0:-1], (re + im)[: self.cells - before]]
        )

    def cpu_kernel(self) -> tuple[Kernel, tuple[object, ...]]:
        return waves_cpu.adjoint_by_fft if self.is_adjoint else waves_cpu.by_fft, (self.length,)

"""Build a field as a sum of independent components, each exact at any value of the parameters.

A term of the kernel is a Kronecker product over groups of axes. Each group takes the cheaper of two
constructions: waves of fixed frequencies, whose amplitudes carry the kernel, or a Cholesky factor.
Terms with the same waves add their spectra, and so share one set of free variables.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.gp.cov import BaseCovariance
from pytensor.tensor import TensorVariable

from bayesops.distributions.grid_gp.bases import JITTER, Basis, Cholesky, Harmonics, Waves
from bayesops.distributions.grid_gp.frequencies import nodes_for
from bayesops.distributions.grid_gp.gaussians import Gaussians
from bayesops.distributions.grid_gp.grid import Grid, Shape
from bayesops.distributions.grid_gp.modes import from_modes
from bayesops.distributions.grid_gp.terms import Factor, Term, as_one_term, terms_of
from bayesops.ops.field.spectrum_op import gaussian_spectra
from bayesops.ops.fourier.transforms import rfft

_MOST_GAUSSIANS = 10_000  # any two kernels' product has fewer
_LONGEST_DRIFTING_CYCLE = 400  # cells; shifting a spectrum costs its square
# Cells. Beyond about here a rotation still lengthens NUTS's steps, but the kernel's parameters then
# mix more slowly for each draw, and no faster for each second.
_LONGEST_ROTATED_AXIS = 48
# A Cholesky factor ties each coefficient to all the cells after it, so NUTS takes more steps.
_SLOWER_MIXING = 3
_SMALL_COST = 5000  # a few hundredths of a millisecond: one factor then serves a whole sum
_LEAST_VARIANCE = 1e-12  # of the whole, shared among the waves: the root has no slope at zero


@dataclass(frozen=True)
class Component:
    """Noise, times the root of `spectrum`, through each basis. It is constant along other axes."""

    bases: tuple[Basis, ...]
    spectrum: TensorVariable  # each wave's variance, with the grid's axes
    variance: TensorVariable

    @property
    def noise_shape(self) -> Shape:
        lengths = {a: n for b in self.bases for a, n in zip(b.axes, b.noise_shape, strict=True)}
        return tuple(lengths.get(axis, 1) for axis in range(self.spectrum.ndim))

    @property
    def cost(self) -> float:
        return _cost(self.bases)

    def field(self, noise: TensorVariable, device: str) -> TensorVariable:
        """`noise` has a leading axis of outputs, and then `noise_shape`."""
        values, order = self._scaled(self._rotated(noise)), list(range(-1, self.spectrum.ndim))
        # Each basis reads the last axes and writes the first, so that none needs a transpose.
        for basis in sorted(self.bases, key=lambda basis: -basis.axes[-1]):
            others = [axis for axis in order if axis not in basis.axes]
            values = values.transpose([order.index(axis) for axis in (*others, *basis.axes)])
            kept = values.type.shape[: len(others)]
            lines = values.reshape((math.prod(kept), math.prod(basis.noise_shape)))
            values, order = basis.apply(lines, device), [*basis.axes, *others]
            values = values.reshape((*basis.shape, *kept))
        return values.transpose(np.argsort(order))

    def _rotated(self, noise: TensorVariable) -> TensorVariable:
        """The waves that look alike multiply across axes. Along one alone, NUTS gains little."""
        waves = [basis for basis in self.bases if isinstance(basis, Waves)]
        if len(waves) > 1 and all(b.cycle == 1 and b.cells <= _LONGEST_ROTATED_AXIS for b in waves):
            for basis in waves:
                noise = from_modes(noise, 1 + basis.axes[0], basis.cells)
        return noise

    def _scaled(self, noise: TensorVariable) -> TensorVariable:
        """Along an axis of waves, each amplitude serves two of them."""
        paired = {basis.axes[0] for basis in self.bases if not isinstance(basis, Cholesky)}
        noise_shape, amplitude_shape = [noise.type.shape[0]], [1]
        for axis, length in enumerate(self.noise_shape):
            noise_shape += [2, length // 2] if axis in paired else [length]
            amplitude_shape += [1, length // 2] if axis in paired else [1]
        least = _LEAST_VARIANCE * self.variance / math.prod(amplitude_shape)
        amplitudes = pt.sqrt(self.spectrum + least).reshape(amplitude_shape)
        return (noise.reshape(noise_shape) * amplitudes).reshape(noise.type.shape)


class ComponentSum:
    """The whole field. Several components take their noise from one flat free variable."""

    def __init__(self, kernel: BaseCovariance, grid: Grid, device: str) -> None:
        self._components, self._grid, self._device = _components(kernel, grid), grid, device
        shapes = [component.noise_shape for component in self._components]
        self.shape = shapes[0] if len(shapes) == 1 else (sum(map(math.prod, shapes)),)
        self.cost = sum(component.cost for component in self._components)
        bases = [basis for component in self._components for basis in component.bases]
        self.factors = [basis for basis in bases if isinstance(basis, Cholesky)]

    def from_noise(self, name: str, outputs: Shape) -> TensorVariable:
        """Add a free variable of shape (*outputs, *shape), and return the grid's field."""
        return self.field(pm.Normal(name, shape=(*outputs, *self.shape)), outputs)

    def field(self, noise: TensorVariable, outputs: Shape) -> TensorVariable:
        count, pieces = math.prod(outputs), [noise.astype("float64")]
        if len(self._components) > 1:
            sizes = [math.prod(component.noise_shape) for component in self._components]
            pieces = pt.split(pieces[0], sizes, n_splits=len(sizes), axis=noise.ndim - 1)
        total = pt.add(
            *(
                component.field(piece.reshape((count, *component.noise_shape)), self._device)
                for component, piece in zip(self._components, pieces, strict=True)
            )
        )
        if total.type.shape[1:] != self._grid.shape:
            total = pt.broadcast_to(total, (count, *self._grid.shape))
        return (total if outputs else total[0]).astype(noise.dtype)


def _components(kernel: BaseCovariance, grid: Grid) -> list[Component]:
    merged: dict[tuple[Basis, ...], Component] = {}
    for term in terms_of(kernel, grid):
        own = _component(term, grid)
        if other := merged.get(own.bases):  # no two terms have the same Cholesky factor
            own = Component(own.bases, own.spectrum + other.spectrum, own.variance + other.variance)
        merged[own.bases] = own
    parts, whole = list(merged.values()), _component(as_one_term(kernel, grid), grid)
    return [whole] if whole.cost <= min(_SMALL_COST, sum(part.cost for part in parts)) else parts


def _component(term: Term, grid: Grid) -> Component:
    groups = _groups(term.factors)
    options = [_constructions(axes, factors, grid) for axes, factors in groups]
    chosen = min(itertools.product(*options), key=lambda bases: _cost(sum(bases, ())))
    spectrum = pt.shape_padleft(term.scale, len(grid.shape))
    for (_, factors), bases in zip(groups, chosen, strict=True):
        if waves := [basis for basis in bases if isinstance(basis, Waves | Harmonics)]:
            spectrum *= _spectrum(waves, factors, len(grid.shape))
    ordered = sorted(sum(chosen, ()), key=lambda basis: basis.axes)
    return Component(tuple(ordered), spectrum, term.scale)


def _cost(bases: Sequence[Basis]) -> float:
    """About the time of a draw from the posterior, in that of one wave."""
    coefficients = math.prod(math.prod(basis.noise_shape) for basis in bases)
    factors = sum(isinstance(basis, Cholesky) for basis in bases)
    return (coefficients + sum(basis.cost for basis in bases)) * _SLOWER_MIXING**factors


def _groups(factors: Sequence[Factor]) -> list[tuple[Shape, list[Factor]]]:
    """The sets of axes that factors join, each with its factors."""
    sets: list[frozenset[int]] = []
    for factor in factors:
        joined = factor.axes.union(*(axes for axes in sets if axes & factor.axes))
        sets = [*(axes for axes in sets if not axes & joined), joined]
    return [(tuple(sorted(axes)), [f for f in factors if f.axes <= axes]) for axes in sets]


def _product(factors: Sequence[Factor], lengths: dict[int, int], ndim: int) -> TensorVariable:
    """Their covariance at the first so many lags along those axes, and at lag zero along others."""
    lags = [np.arange(lengths.get(axis, 1), dtype=float) for axis in range(ndim)]
    return reduce(pt.mul, (f.covariance(lags) for f in factors)).reshape((*lengths.values(),))


def _constructions(axes: Shape, factors: Sequence[Factor], grid: Grid) -> list[tuple[Basis, ...]]:
    """A Cholesky factor, and waves along each axis if the factors' spectrum is known."""
    lengths = {axis: grid.shape[axis] for axis in axes}
    exact = Cholesky(axes, tuple(lengths.values()), _product(factors, lengths, len(grid.shape)))
    counts = [factor.gaussians.count for factor in factors if factor.gaussians]
    cycles = {a: math.lcm(*(f.cycle for f in factors if f.cycle and a in f.axes)) for a in axes}
    if (
        not all(factor.gaussians or factor.cycle for factor in factors)
        or math.prod(counts) > _MOST_GAUSSIANS
        or (counts and max(cycles.values()) > _LONGEST_DRIFTING_CYCLE)
    ):
        return [(exact,)]
    kind = Waves if counts else Harmonics
    return [(exact,), tuple(kind((axis,), (lengths[axis],), cycles[axis]) for axis in axes)]


def _spectrum(
    waves: Sequence[Waves | Harmonics], factors: Sequence[Factor], ndim: int
) -> TensorVariable:
    """Each wave's variance, with the grid's axes."""

    def harmonics_of(basis: Waves | Harmonics) -> TensorVariable:
        """The variance at each frequency 2 pi h / cycle, for h up to half the cycle."""
        repeating = [f for f in factors if f.cycle and basis.axes[0] in f.axes]
        covariance = _product(repeating, {basis.axes[0]: basis.cycle}, ndim)
        return (rfft(covariance, device="cpu")[0] + JITTER * covariance[0]) / basis.cycle

    if isinstance(only := waves[0], Harmonics):
        spectrum = harmonics_of(only) * np.bincount(_folded(np.arange(only.cycle), only.cycle))
    else:
        gaussians = reduce(Gaussians.times, [f.gaussians for f in factors if f.gaussians])
        # With one axis the op sums the terms. With more, each is an outer product.
        layout = (1, gaussians.count) if len(waves) == 1 else (gaussians.count, 1)
        along_axes = []
        for basis in waves:
            weights = gaussians.weights.reshape(layout) if len(waves) == 1 else np.ones(layout)
            precisions = gaussians.precisions[basis.axes[0]].reshape(layout)
            spectra = gaussian_spectra(weights, precisions, *nodes_for(basis.cells, basis.cycle))
            if basis.cycle > 1:
                spectra = _shifted(spectra, harmonics_of(basis), basis.cycle)
            along_axes.append(spectra)
        spectrum = spectra if len(waves) == 1 else _sum_of_products(gaussians.weights, along_axes)
    lengths = {basis.axes[0]: basis.noise_shape[0] // 2 for basis in waves}
    return spectrum.reshape([lengths.get(axis, 1) for axis in range(ndim)])


def _folded(harmonics: np.ndarray, cycle: int) -> np.ndarray:
    return np.minimum(harmonics % cycle, -harmonics % cycle)


def _shifted(spectra: TensorVariable, harmonics: TensorVariable, cycle: int) -> TensorVariable:
    """The spectra of a product with a periodic kernel: a copy around each of its harmonics."""
    rows, count = spectra.type.shape
    whole = pt.concatenate([spectra, spectra[:, ::-1]], axis=1).T.reshape((cycle, -1))
    shifts = np.arange((cycle + 1) // 2)[:, None] - np.arange(cycle)
    return (harmonics[_folded(shifts, cycle)] @ whole).reshape((-1, rows))[:count].T


def _sum_of_products(
    weights: TensorVariable, along_axes: Sequence[TensorVariable]
) -> TensorVariable:
    products = weights[:, None] * along_axes[0]
    for spectra in along_axes[1:-1]:
        products = (products[:, :, None] * spectra[:, None]).reshape((spectra.type.shape[0], -1))
    return products.T @ along_axes[-1]

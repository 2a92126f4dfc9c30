"""`GridGP`."""

import math
from collections.abc import Sequence

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.gp.cov import BaseCovariance
from pytensor.tensor import TensorLike, TensorVariable

from bayesops._wording import whole_number
from bayesops.distributions.grid_gp.components import ComponentSum
from bayesops.distributions.grid_gp.embedding import INTERPRETED, Embedder
from bayesops.distributions.grid_gp.grid import Grid, Shape
from bayesops.distributions.grid_gp.observations import condition, read_observations
from bayesops.distributions.grid_gp.terms import terms_of
from bayesops.distributions.grid_gp.torus import Torus
from bayesops.ops.framework.device import resolve_device

type Dims = str | Sequence[str | None]

_MOST_DENSE_CELLS = 1600  # a gradient through their Cholesky factor takes about half a second
_CUT_OFF = (
    "A factor of this kernel joins several axes with over {cells:,} cells, and has no waves: it is "
    "not a fixed sum of Gaussians in distance, or has a period that is random or fits no cycle of "
    "cells. So it needs a circulant embedding, which would cut off the posterior at long length "
    "scales. Use PyMC's own decaying kernels, or a product of kernels of one axis each. Or accept "
    "the limit: pass GridGP embedding_shape={shape}, which suits the prior, or a larger one."
)


class GridGP:
    """A Gaussian process on a regular grid.

    The field is a sum of waves of fixed frequencies, whose amplitudes carry the kernel. Short axes,
    and kernels whose spectrum is not known, take a Cholesky factor instead. Both hold at any value
    of the kernel's parameters, wherever the data take them.

    Parameters
    ----------
    cov_func : pm.gp.cov kernel
        A stationary kernel, or sums and products of such, with `input_dim` equal to the number of
        axes. Its parameters may be random.
    shape : int or sequence of int
        The number of cells along each of one to three axes.
    spacing : float or sequence of float
        The distance between neighbouring cells, along all axes or along each.
    periodic : bool
        Whether every axis wraps around. Distances are then measured the shorter way round.
    embedding_shape : int or sequence of int, optional
        Asks for a circulant embedding of this size, at least ``2 * (n - 1)`` for an axis of n
        cells. Samplers reject the parameters for which it is too small, so it is best left out.
    device : "cpu", "cuda[:n]" or "opencl[:n]", optional
        Where the transforms run.

    Attributes
    ----------
    embedding_shape : tuple of int
        The shape of one field's free variable: that of the latest `prior`, or else the default's.

    Examples
    --------
    >>> import numpy as np
    >>> import pymc as pm
    >>> import bayesops as bo
    >>> with pm.Model():
    ...     ls = pm.LogNormal("ls", 1.0, 1.0)
    ...     gp = bo.GridGP(pm.gp.cov.Matern32(2, ls=ls), shape=(20, 30))
    ...     field = gp.prior("field")
    ...     counts = pm.Poisson("counts", np.exp(field), observed=np.ones((20, 30)))
    >>> field.type.shape
    (20, 30)
    """

    def __init__(
        self,
        cov_func: BaseCovariance,
        shape: int | Sequence[int],
        spacing: float | Sequence[float] = 1.0,
        periodic: bool = False,
        *,
        embedding_shape: int | Sequence[int] | None = None,
        device: str | None = None,
    ) -> None:
        if not isinstance(cov_func, BaseCovariance):
            raise TypeError(
                f"cov_func must be a kernel from pm.gp.cov, not {type(cov_func).__name__}. For an "
                "array of covariances, use CirculantNormal."
            )
        self.cov_func, self.shape = cov_func, _as_shape("shape", shape)
        self.spacing, self.periodic = _as_spacing(spacing, self.shape), bool(periodic)
        self._device = resolve_device(device)
        self._grid = Grid(self.shape, self.spacing, self.periodic)
        self._given = self._given_embedding(embedding_shape)
        self._embedder = Embedder(cov_func, self._grid)
        self._construction = self._choose_construction()
        self.embedding_shape = self._construction.shape

    def _given_embedding(self, lengths: int | Sequence[int] | None) -> Shape | None:
        if lengths is None:
            return self.shape if self.periodic else None
        if self.periodic:
            raise ValueError("A periodic grid is its own embedding. Leave out embedding_shape.")
        given, least = _as_shape("embedding_shape", lengths), [2 * (n - 1) for n in self.shape]
        if len(given) != len(least) or np.less(given, least).any():
            raise ValueError(
                f"embedding_shape is {given}, but must be at least {tuple(least)} for a grid of "
                f"shape {self.shape}."
            )
        return given

    def _torus(self, shape: Shape | None = None) -> Torus:
        return Torus(self._embedder, shape or self._embedder.choose(self._given), self._device)

    def _choose_construction(self) -> ComponentSum | Torus:
        if self._given:
            return self._torus()
        components = ComponentSum(self.cov_func, self._grid, self._device)
        if self._embedder.is_fixed and (shape := self._embedder.exact_within(components.cost)):
            return self._torus(shape)
        dense = [math.prod(factor.shape) for factor in components.factors if len(factor.axes) > 1]
        if max(dense, default=0) > _MOST_DENSE_CELLS:
            return self._torus()
        if self._embedder.is_fixed:
            _check_definite(components)
        return components

    def _check_no_cut_off(self, torus: Shape) -> None:
        lags = [
            own / step for own, step in zip(self._embedder.lags(torus), self.spacing, strict=True)
        ]
        terms = [term for term in terms_of(self.cov_func, self._grid) if term.factors]
        unscaled = [math.prod(factor.covariance(lags) for factor in t.factors) for t in terms]
        if not self._embedder.holds_at_any_parameters(torus, unscaled):
            raise ValueError(_CUT_OFF.format(cells=_MOST_DENSE_CELLS, shape=torus))

    def prior(
        self,
        name: str,
        X: TensorLike | Dims | None = None,
        dims: Dims | int | None = None,
        n_outputs: int | None = None,
        *,
        reparameterize: bool = True,
        observed: TensorLike | None = None,
        sigma: TensorLike | None = None,
    ) -> TensorVariable:
        """Add the field, with mean zero, to the current model and return it.

        Parameters
        ----------
        name : str
        X : (points, axes), optional
            Coordinates on the grid, as `pm.gp` takes them. The result is then the field at each.
            Without `X`, the call is ``prior(name, dims, n_outputs)``.
        dims : str or sequence of str, optional
            The model's dimensions for the result's axes.
        n_outputs : int, optional
            Adds a leading axis of so many independent fields with this kernel.
        reparameterize : bool
            By default the free variable is ``name + "_rotated_"``: standard normals, which suit
            NUTS. If False it is ``name + "_embedded_"``: the field itself on a larger grid that
            wraps around, as a `CirculantNormal`, which suits Laplacian smoothing.
        observed : array, optional
            The result plus normal noise, with NaN where there are no data. The model gains their
            likelihood with the field integrated out, as ``name + "_observed"``, and the result is
            the field given them. NUTS then mixes well however small the noise is.
        sigma : scalar, optional
            The sd of that noise. It may be random.
        """
        if isinstance(dims, int | np.integer):
            dims, n_outputs = None, dims
        if dims is None and _are_dims(X):
            X, dims = None, X
        outputs = () if n_outputs is None else (whole_number("n_outputs", n_outputs),)
        cells = None if X is None else self._grid.cells_at(X)
        result_shape = (*outputs, *(self.shape if cells is None else cells[0].shape))
        _check_dims(dims, result_shape)
        construction, data = self._construction, None
        if observed is not None or sigma is not None:
            places = np.indices(self.shape) if cells is None else np.array(cells)
            data = read_observations(observed, sigma, places, outputs)
        if reparameterize:
            if isinstance(construction, Torus) and not (self._given or self._embedder.is_fixed):
                self._check_no_cut_off(construction.shape)
            field = construction.from_noise(f"{name}_rotated_", outputs)
        else:
            construction = construction if isinstance(construction, Torus) else self._torus()
            field = construction.from_itself(f"{name}_embedded_", outputs)
        self.embedding_shape = construction.shape
        if data:
            field = condition(name, field, data, self.cov_func, self._grid)
        return pm.Deterministic(name, field if cells is None else field[(..., *cells)], dims=dims)


def _are_dims(given: object) -> bool:
    return isinstance(given, Sequence) and all(isinstance(dim, str | None) for dim in given)


def _check_dims(dims: Dims | None, shape: Shape) -> None:
    if dims is not None and len([dims] if isinstance(dims, str) else dims) != len(shape):
        raise ValueError(
            f"dims is {dims!r}, but the field has shape {shape}. Name each of its axes, starting "
            "with that of n_outputs if there is one."
        )


def _check_definite(components: ComponentSum) -> None:
    with np.errstate(invalid="ignore"):
        field = components.field(pt.ones(components.shape), ()).eval(mode=INTERPRETED)
    if not np.isfinite(field).all():
        raise ValueError(
            "The kernel is not a covariance on this grid: its matrix has negative eigenvalues. "
            "Check the signs of its terms, and that it holds for this many axes."
        )


def _as_shape(name: str, lengths: int | Sequence[int]) -> Shape:
    given = list(lengths) if isinstance(lengths, Sequence | np.ndarray) else [lengths]
    if not 1 <= len(given) <= 3:
        raise ValueError(f"{name} must have one to three lengths, not {len(given)}.")
    return tuple(whole_number(f"Each length in {name}", length) for length in given)


def _as_spacing(spacing: float | Sequence[float], shape: Shape) -> tuple[float, ...]:
    steps = np.asarray(None if isinstance(spacing, TensorVariable) else spacing, float)
    if steps.shape not in ((), (len(shape),)) or not np.all((steps > 0) & np.isfinite(steps)):
        raise ValueError(
            f"spacing must be a positive number, or one for each of the grid's {len(shape)} axes, "
            f"not {spacing!r}."
        )
    return tuple(np.broadcast_to(steps, len(shape)).tolist())

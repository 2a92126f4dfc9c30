"""`GridGP`."""

import math
from collections.abc import Sequence

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.distributions.dist_math import check_parameters
from pymc.gp.cov import BaseCovariance
from pytensor.graph import Apply, FunctionGraph
from pytensor.graph.rewriting.basic import node_rewriter
from pytensor.tensor import TensorVariable

from bayesops._internals.of_pymc import apply_to_log_densities
from bayesops._wording import whole_number
from bayesops.distributions.circulant_normal import CirculantNormal
from bayesops.distributions.grid_gp.embedding import Embedder, Grid, Shape, in_three_axes, is_exact
from bayesops.distributions.grid_gp.kernels import covariance_at
from bayesops.ops.field.dense_op import DenseIfInexact
from bayesops.ops.field.op import Eigenvalues, Synthesis, mirrored
from bayesops.ops.framework.device import resolve_device

# Eigenvalues are raised to this share of the variance: the square root has no slope at zero.
_LEAST_EIGENVALUE = 1e-12


class GridGP:
    """A Gaussian process on a regular grid, exact and in O(n log n), by circulant embedding.

    The grid is a corner of a larger periodic one, the *embedding*, on which the covariance is
    diagonal after an FFT. The embedding is padded until it has no negative eigenvalues. If the
    kernel's parameters are random, that holds for 99% or more of their prior, or a warning says
    for how much. Samplers reject the other values.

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
        Whether every axis wraps around. Distances are then measured the shorter way round, and
        the grid is its own embedding.
    embedding_shape : int or sequence of int, optional
        Sets the embedding's size, at least ``2 * (n - 1)`` for an axis of n cells. A larger one
        admits longer length scales.
    device : "cpu", "cuda[:n]" or "opencl[:n]", optional
        Where the transforms run.

    Attributes
    ----------
    embedding_shape : tuple of int
        The field has one free parameter for each cell of the embedding.

    References
    ----------
    Dietrich and Newsam (1993), and Wood and Chan (1994), introduced circulant embedding.

    Examples
    --------
    >>> import numpy as np
    >>> import pymc as pm
    >>> import bayesops as bo
    >>> with pm.Model():
    ...     ls = pm.LogNormal("ls", 0.5, 0.2)
    ...     gp = bo.GridGP(pm.gp.cov.Matern32(2, ls=ls), shape=(20, 30))
    ...     field = gp.prior("field")
    ...     counts = pm.Poisson("counts", np.exp(field), observed=np.ones((20, 30)))
    >>> field.type.shape, gp.embedding_shape
    ((20, 30), (40, 60))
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
        embedder = Embedder(cov_func, Grid(self.shape, self.spacing, self.periodic))
        self.embedding_shape = embedder.choose(self._given_embedding(embedding_shape))
        self._lags = embedder.lags(self.embedding_shape)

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

    def prior(
        self, name: str, dims: str | Sequence[str] | None = None, *, reparameterize: bool = True
    ) -> TensorVariable:
        """Add the field, with mean zero, to the current model and return it.

        Parameters
        ----------
        name : str
        dims : str or sequence of str, optional
            The model's dimensions for the grid's axes.
        reparameterize : bool
            By default the free variable is ``name + "_rotated_"``: a standard normal for each
            frequency, which suits NUTS. If False it is ``name + "_embedded_"``: the field itself
            on the whole embedding, as a `CirculantNormal`, which suits Laplacian smoothing.
        """
        covariance = covariance_at(self.cov_func, [pt.constant(lags) for lags in self._lags])
        if reparameterize:
            return pm.Deterministic(
                name, self._from_noise(f"{name}_rotated_", covariance), dims=dims
            )
        embedded = CirculantNormal(
            f"{name}_embedded_",
            mu=0.0,
            covariance=mirrored(covariance, self.embedding_shape).astype(pytensor.config.floatX),
            ndim=len(self.shape),
            device=self._device,
        )
        return pm.Deterministic(name, embedded[tuple(map(slice, self.shape))], dims=dims)

    def _from_noise(self, name: str, covariance: TensorVariable) -> TensorVariable:
        torus, covariance = in_three_axes(self.embedding_shape), pt.atleast_Nd(covariance, n=3)
        eigenvalues = Eigenvalues(device=self._device, torus=torus)(covariance)
        variance = covariance[0, 0, 0]
        exact = is_exact(eigenvalues, variance, torus)
        noise = pm.CustomDist(
            name,
            exact,
            dist=_standard_normal,
            logp=_standard_normal_logp,
            shape=self.embedding_shape,
            class_name="Normal",
        )
        noise = pt.atleast_Nd(noise, n=3)
        raised = pt.maximum(eigenvalues, _LEAST_EIGENVALUE * variance)
        amplitudes = pt.sqrt(raised / math.prod(torus)).astype(noise.dtype)
        synthesis = Synthesis(device=self._device, torus=torus, grid=in_three_axes(self.shape))
        guard = DenseIfInexact(device="cpu", is_periodic=self.periodic)
        field = guard(exact, covariance, noise, synthesis(amplitudes, noise))
        return field.squeeze(tuple(range(3 - len(self.shape))))


def _standard_normal(exact: TensorVariable, size: TensorVariable) -> TensorVariable:
    return pm.Normal.dist(size=size)


def _standard_normal_logp(value: TensorVariable, exact: TensorVariable) -> TensorVariable:
    # The check names the cause in `model.debug()`. The switch holds under check_bounds=False too.
    constant = pt.switch(exact, -0.5 * np.log(2 * np.pi), -np.inf).astype(value.dtype)
    message = "the embedding has no negative eigenvalues; pass GridGP a larger embedding_shape"
    return check_parameters(constant, exact, msg=message) - 0.5 * pt.square(value)


@apply_to_log_densities
@node_rewriter([DenseIfInexact])
def _skip_dense_draws(graph: FunctionGraph, node: Apply) -> list[TensorVariable]:
    """The noise's own log-density rejects those points, so their field does not matter."""
    return [node.inputs[-1]]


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

"""The field on a circulant embedding, as noise for each frequency or as itself."""

import math

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.distributions.dist_math import check_parameters
from pytensor.graph import Apply, FunctionGraph
from pytensor.graph.rewriting.basic import node_rewriter
from pytensor.tensor import TensorVariable
from pytensor.tensor.blockwise import Blockwise

from bayesops._internals.of_pymc import apply_to_log_densities
from bayesops.distributions.circulant_normal import CirculantNormal
from bayesops.distributions.grid_gp.embedding import Embedder, in_three_axes, is_exact
from bayesops.distributions.grid_gp.grid import Shape
from bayesops.distributions.grid_gp.kernels import covariance_at
from bayesops.ops.field.dense_op import DenseIfInexact
from bayesops.ops.field.op import Eigenvalues, Synthesis, mirrored

# Eigenvalues are raised to this share of the variance: the square root has no slope at zero.
_LEAST_EIGENVALUE = 1e-12


class Torus:
    """Its methods add a free variable of shape (*outputs, *shape), and return the grid's field."""

    def __init__(self, embedder: Embedder, shape: Shape, device: str) -> None:
        self.shape, self._grid, self._device = shape, embedder.grid, device
        lags = [pt.constant(distances) for distances in embedder.lags(shape)]
        self._covariance = covariance_at(embedder.kernel, lags)

    def from_itself(self, name: str, outputs: Shape) -> TensorVariable:
        embedded = CirculantNormal(
            name,
            mu=0.0,
            covariance=mirrored(self._covariance, self.shape).astype(pytensor.config.floatX),
            ndim=len(self.shape),
            device=self._device,
            size=outputs or None,
        )
        return embedded[(..., *map(slice, self._grid.shape))]

    def from_noise(self, name: str, outputs: Shape) -> TensorVariable:
        torus, covariance = in_three_axes(self.shape), pt.atleast_Nd(self._covariance, n=3)
        eigenvalues = Eigenvalues(device=self._device, torus=torus)(covariance)
        variance = covariance[0, 0, 0]
        exact = is_exact(eigenvalues, variance, torus)
        noise = pm.CustomDist(
            name,
            exact,
            dist=_standard_normal,
            logp=_standard_normal_logp,
            shape=(*outputs, *self.shape),
            class_name="Normal",
        )
        raised = pt.maximum(eigenvalues, _LEAST_EIGENVALUE * variance)
        amplitudes = pt.sqrt(raised / math.prod(torus)).astype(noise.dtype)
        synthesis = Synthesis(
            device=self._device, torus=torus, grid=in_three_axes(self._grid.shape)
        )
        guard = DenseIfInexact(device="cpu", is_periodic=self._grid.is_periodic)
        if outputs:
            synthesis, guard = Blockwise(synthesis), Blockwise(guard)
        added = tuple(range(len(outputs), len(outputs) + 3 - len(self.shape)))
        noise = pt.expand_dims(noise, added)
        return guard(exact, covariance, noise, synthesis(amplitudes, noise)).squeeze(added)


def _standard_normal(exact: TensorVariable, size: TensorVariable) -> TensorVariable:
    return pm.Normal.dist(size=size)


def _standard_normal_logp(value: TensorVariable, exact: TensorVariable) -> TensorVariable:
    # The check names the cause in `model.debug()`. The switch holds under check_bounds=False too.
    constant = pt.switch(exact, -0.5 * np.log(2 * np.pi), -np.inf).astype(value.dtype)
    message = "the embedding has no negative eigenvalues; pass GridGP a larger embedding_shape"
    return check_parameters(constant, exact, msg=message) - 0.5 * pt.square(value)


@apply_to_log_densities
@node_rewriter([DenseIfInexact, Blockwise])
def _skip_dense_draws(graph: FunctionGraph, node: Apply) -> list[TensorVariable] | None:
    """The noise's own log-density rejects those points, so their field does not matter."""
    op = node.op.core_op if isinstance(node.op, Blockwise) else node.op
    return [node.inputs[-1]] if isinstance(op, DenseIfInexact) else None

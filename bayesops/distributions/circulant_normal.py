"""A stationary Gaussian on a periodic grid, whose covariance an FFT makes diagonal."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.dist_math import check_parameters
from pymc.distributions.distribution import Continuous, SymbolicRandomVariable, _support_point
from pymc.distributions.shape_utils import rv_size_is_none
from pymc.logprob.abstract import _logprob
from pymc.logprob.utils import ParameterValueError
from pymc.pytensorf import normalize_rng_param
from pytensor.graph import Variable
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor import TensorLike, TensorVariable
from pytensor.tensor.random.basic import normal
from pytensor.tensor.random.utils import normalize_size_param

from bayesops._wording import whole_number
from bayesops.ops.fourier.filter_op import apply_gain
from bayesops.ops.fourier.transforms import rfft
from bayesops.ops.framework.base import as_floats
from bayesops.ops.framework.checks import checked, numbered_axes
from bayesops.ops.framework.device import resolve_device
from bayesops.ops.framework.layout import lengths, ramp

_SYMMETRIC = "covariance is the same at opposite lags: covariance[j] = covariance[-j]"


class _Spectrum(NamedTuple):
    eigenvalues: TensorVariable  # as `rfft` lays them out
    rounding: TensorVariable  # an eigenvalue below this cannot be told from zero
    is_symmetric: TensorVariable


def _spectrum(covariance: TensorVariable, ndim: int, device: str) -> _Spectrum:
    axes = tuple(range(-ndim, 0))
    re, im = rfft(covariance, axes, device=device)
    epsilon = np.finfo(covariance.dtype).eps
    bound = abs(covariance).sum(axes, keepdims=True)  # on every eigenvalue
    return _Spectrum(re, 4 * epsilon * bound, abs(im) <= 1000 * epsilon * bound)


def _on_one_grid(ndim: int, **arrays: TensorVariable) -> TensorVariable:
    """The first of the arrays, once their last axes are known to agree."""
    layouts = {}
    for name, array in arrays.items():
        if array.ndim < ndim:
            raise ValueError(f"{name} has shape {array.type.shape}, but ndim is {ndim}.")
        batch = (f"{name}_batch{axis}" for axis in range(array.ndim - ndim))
        layouts[name] = array, (*batch, *numbered_axes(ndim))
    return checked(**layouts)


class CirculantNormalRV(SymbolicRandomVariable):
    name = "circulant_normal"
    _print_name = ("CirculantNormal", "\\operatorname{CirculantNormal}")

    def __init__(self, *args: Sequence[Variable], device: str, **kwargs: object) -> None:
        self.device = device
        super().__init__(*args, **kwargs)

    @classmethod
    def rv_op(
        cls,
        mu: TensorVariable,
        covariance: TensorVariable,
        *,
        size: TensorLike | None = None,
        rng: Variable | None = None,
        grid_ndim: int,
        device: str,
    ) -> TensorVariable:
        rng, size = normalize_rng_param(rng), normalize_size_param(size)
        mean, lagged = mu.type(), covariance.type()
        batch = size
        if rv_size_is_none(size):
            batch = lengths(mean + lagged)[:-grid_ndim]
        shape = (*batch, *lengths(lagged)[-grid_ndim:])
        next_rng, noise = normal(size=shape, rng=rng, return_next_rng=True)

        eigenvalues, rounding, is_symmetric = _spectrum(lagged, grid_ndim, "cpu")
        gain = pt.sqrt(pt.maximum(eigenvalues, 0))
        conditions = {
            _SYMMETRIC: is_symmetric,
            "covariance has no negative eigenvalues": eigenvalues >= -rounding,
        }
        for demand, holds in conditions.items():
            check = CheckAndRaise(ParameterValueError, f"Cannot draw unless {demand}.")
            gain = check(gain, holds.all())
        axes = range(noise.ndim - grid_ndim, noise.ndim)
        gain = pt.atleast_Nd(gain, n=noise.ndim)
        draw = mean + apply_gain(noise.astype(gain.dtype), gain, None, axes)
        grid = f"({','.join(numbered_axes(grid_ndim))})"
        signature = f"[rng],[size],{grid},{grid}->[rng],{grid}"
        op = cls(
            [rng, size, mean, lagged], [next_rng, draw], extended_signature=signature, device=device
        )
        return op(rng, size, mu, covariance)

    def rebuild_rv(self, *args: TensorVariable, **kwargs: Variable) -> TensorVariable:
        return self.rv_op(*args, grid_ndim=self.ndim_supp, device=self.device, **kwargs)


@_support_point.register(CirculantNormalRV)
def _mean(
    op: CirculantNormalRV,
    rv: TensorVariable,
    rng: Variable,
    size: Variable,
    mu: TensorVariable,
    covariance: TensorVariable,
) -> TensorVariable:
    return pt.full_like(rv, mu)


@_logprob.register(CirculantNormalRV)
def _logp(
    op: CirculantNormalRV,
    values: Sequence[TensorVariable],
    rng: Variable,
    size: Variable,
    mu: TensorVariable,
    covariance: TensorVariable,
    **_: object,
) -> TensorVariable:
    """The Fourier coefficients are independent normals, with the eigenvalues as their variances."""
    ndim, axes = op.ndim_supp, tuple(range(-op.ndim_supp, 0))
    value = _on_one_grid(ndim, value=values[0], covariance=covariance)
    eigenvalues, rounding, is_symmetric = _spectrum(covariance, ndim, op.device)
    re, im = rfft(value - mu, axes, "ortho", device=op.device)
    log_two_pi = np.log(2 * np.pi).astype(re.dtype)
    terms = (pt.square(re) + pt.square(im)) / eigenvalues + pt.log(eigenvalues) + log_two_pi
    # Most bins also stand for their mirror image, which `rfft` leaves out.
    n = lengths(covariance)[-1]
    bins = ramp(n // 2 + 1, "int64")
    multiplicity = pt.switch(pt.eq(bins, 0) | pt.eq(2 * bins, n), 1, 2).astype(terms.dtype)
    logp = -(terms * multiplicity).sum(axes) / 2
    message = f"{_SYMMETRIC}, and its eigenvalues are positive beyond rounding"
    return check_parameters(logp, is_symmetric, eigenvalues > rounding, msg=message)


class CirculantNormal(Continuous):
    """A stationary Gaussian field on a grid that wraps around, in O(n log n).

    Cells i and j have the covariance ``covariance[(i - j) % shape]``. The eigenvalues of that
    matrix are the FFT of `covariance`. Where one is not positive, `logp` rejects the point. Draws
    allow zeros, and raise an error for negative ones. For a grid that does not wrap around, or to
    start from one of PyMC's kernels, use `GridGP`.

    Parameters
    ----------
    mu : scalar or (..., *grid)
        The mean. It broadcasts against `covariance`.
    covariance : (..., *grid)
        The covariance of each cell with cell 0. Opposite lags must agree:
        ``covariance[j] == covariance[-j]``. Leading axes are batch axes.
    ndim : int
        How many of the last axes make up the grid.
    device : str, optional
        Where the transforms of `logp` run: "cpu", "cuda[:n]" or "opencl[:n]".

    Examples
    --------
    >>> import pymc as pm
    >>> import bayesops as bo
    >>> ring = bo.CirculantNormal.dist(mu=0.0, covariance=[2.0, 0.5, 0.0, 0.5])
    >>> pm.logp(ring, [1.0, 0.0, 0.0, -1.0]).eval().round(3)
    np.float64(-5.668)
    """

    rv_type = CirculantNormalRV
    rv_op = CirculantNormalRV.rv_op

    @classmethod
    def dist(
        cls,
        mu: TensorLike,
        covariance: TensorLike,
        ndim: int = 1,
        *,
        device: str | None = None,
        **kwargs: object,
    ) -> TensorVariable:
        ndim = whole_number("ndim", ndim)
        mu, covariance = as_floats(mu, covariance)
        covariance = _on_one_grid(ndim, covariance=covariance)
        mu = pt.atleast_Nd(mu, n=ndim)
        grid = zip(
            lengths(mu)[-ndim:], mu.broadcastable[-ndim:], lengths(covariance)[-ndim:], strict=True
        )
        stretched = [full if is_one else own for own, is_one, full in grid]
        mu = pt.broadcast_to(mu, (*lengths(mu)[:-ndim], *stretched))
        mu = _on_one_grid(ndim, mu=mu, covariance=covariance)
        return super().dist(
            [mu, covariance], grid_ndim=ndim, device=resolve_device(device), **kwargs
        )

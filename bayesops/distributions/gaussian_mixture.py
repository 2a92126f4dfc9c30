"""A PyMC distribution on the fused Gaussian-mixture density."""

from collections.abc import Sequence
from functools import partial

import pytensor.tensor as pt
from pymc.distributions.dist_math import check_parameters
from pymc.distributions.distribution import Continuous, SymbolicRandomVariable, _support_point
from pymc.logprob.abstract import _logprob
from pymc.pytensorf import normalize_rng_param
from pytensor.graph import Variable
from pytensor.tensor import TensorLike, TensorVariable
from pytensor.tensor.random.basic import categorical, normal
from pytensor.tensor.random.utils import normalize_size_param

from bayesops.distributions._draws import Conditions, Parameters, batch_size, checked_parameters
from bayesops.ops.framework.base import as_floats
from bayesops.ops.framework.device import resolve_device
from bayesops.ops.framework.layout import fold, ramp, unfold
from bayesops.ops.framework.shapes import check_shapes
from bayesops.ops.gmm.op import PARAMETER_AXES, gaussian_mixture_logp


def _of_component(candidates: TensorVariable, component: TensorVariable) -> TensorVariable:
    """Pick rows of (..., M, D), broadcasting the batch axes."""
    chosen = pt.eq(ramp(candidates.shape[-2], "int64"), component[..., None])
    return pt.where(chosen[..., None], candidates, 0).sum(axis=-2)


def _named(params: Sequence[TensorVariable]) -> Parameters:
    return dict(zip(PARAMETER_AXES, params, strict=True))


def _conditions(params: Parameters) -> Conditions:
    return {
        "weights >= 0": params["weights"] >= 0,
        "sum(weights) = 1": pt.isclose(params["weights"].sum(axis=-1), 1),
        "diag(chol) > 0": pt.diagonal(params["chol"], axis1=-2, axis2=-1) > 0,
    }


class GaussianMixtureRV(SymbolicRandomVariable):
    name = "GaussianMixture"
    extended_signature = "[rng],[size],(m),(m,d),(m,d,d)->[rng],(d)"
    _print_name = (name, f"\\operatorname{{{name}}}")

    def __init__(self, *args: object, device: str, **kwargs: object) -> None:
        self.device = device
        super().__init__(*args, **kwargs)

    @classmethod
    def rv_op(
        cls,
        *params: TensorVariable,
        size: TensorLike | None = None,
        rng: Variable | None = None,
        device: str,
    ) -> TensorVariable:
        rng, size = normalize_rng_param(rng), normalize_size_param(size)
        size = batch_size(_named(params), PARAMETER_AXES, size)
        inner = [param.type() for param in params]
        valid = checked_parameters(_named(inner), PARAMETER_AXES, size, _conditions)
        weights, means, chol = valid.values()
        next_rng, component = categorical(weights, size=size, rng=rng, return_next_rng=True)
        next_rng, noise = normal(size=(*size, means.shape[-1]), rng=next_rng, return_next_rng=True)
        # Gathering a factor for each draw instead would take draws * D * D numbers.
        candidates = means + (pt.tril(chol) @ noise[..., None, :, None])[..., 0]
        draw = _of_component(candidates, component).astype(means.dtype)
        return cls([rng, size, *inner], [next_rng, draw], device=device)(rng, size, *params)

    def rebuild_rv(
        self, *params: TensorVariable, size: TensorLike | None = None, rng: Variable | None = None
    ) -> TensorVariable:
        return self.rv_op(*params, size=size, rng=rng, device=self.device)


@_support_point.register(GaussianMixtureRV)
def _heaviest_mean(
    op: GaussianMixtureRV,
    rv: TensorVariable,
    rng: Variable,
    size: Variable,
    *params: TensorVariable,
) -> TensorVariable:
    # The mixture's own mean may lie in a gap between the components.
    weights, means, _ = params
    return pt.full_like(rv, _of_component(means, weights.argmax(axis=-1)))


@_logprob.register(GaussianMixtureRV)
def _logp(
    op: GaussianMixtureRV,
    values: Sequence[TensorVariable],
    rng: Variable,
    size: Variable,
    *given: TensorVariable,
    **_: object,
) -> TensorVariable:
    (value,), core = values, list(op.ndims_params)
    batch_ndim = max(array.ndim - n for array, n in zip([value, *given], [1, *core], strict=True))
    value = pt.atleast_Nd(value, n=batch_ndim + 1)
    params = [pt.atleast_Nd(p, n=batch_ndim + n) for p, n in zip(given, core, strict=True)]

    # Batch axes after the last one that a parameter varies along become the op's points.
    varying = [i for i in range(batch_ndim) if not all(p.broadcastable[i] for p in params)]
    outer = max(varying, default=-1) + 1
    runs = (*[1] * outer, batch_ndim - outer, 1)
    logp_of_points = partial(gaussian_mixture_logp, device=op.device)
    if outer:
        logp_of_points = pt.vectorize(logp_of_points, "(n,d),(m),(m,d),(m,d,d)->(n)")
    logp = logp_of_points(
        fold(value, *runs), *(p.squeeze(tuple(range(outer, batch_ndim))) for p in params)
    )
    logp = unfold(logp[..., None], value, *runs)[..., 0]
    conditions = _conditions(_named(given))
    return check_parameters(logp, *conditions.values(), msg=", ".join(conditions))


class GaussianMixture(Continuous):
    """A mixture of M multivariate normals in D dimensions.

    The density is `sum_m weights[m] * N(x | means[m], chol[m] @ chol[m].T)`. The last axis of a
    draw has length D. Leading axes of the parameters are batch axes, and broadcast.

    Parameters
    ----------
    weights : (..., M)
        Fractions that sum to one.
    means : (..., M, D)
    chol : (..., M, D, D), or a list of M factors such as those of `pm.LKJCholeskyCov`
        Cholesky factors of the covariances. Only the lower triangle is read.
    device : str, optional
        Where `logp` runs; see `bayesops.ops.gaussian_mixture_logp`.

    Examples
    --------
    >>> import numpy as np
    >>> import pymc as pm
    >>> import bayesops as bo
    >>> points = np.array([[-1.2, 0.1], [0.9, 0.3], [1.1, -0.2]])
    >>> with pm.Model():
    ...     means = pm.Normal("means", shape=(2, 2))
    ...     x = bo.GaussianMixture("x", [0.5, 0.5], means, [np.eye(2)] * 2, observed=points)
    >>> print(x.str_repr())
    x ~ GaussianMixture(<constant>, means, <constant>)
    """

    rv_type = GaussianMixtureRV
    rv_op = GaussianMixtureRV.rv_op

    @classmethod
    def dist(
        cls,
        weights: TensorLike,
        means: TensorLike,
        chol: TensorLike,
        *,
        device: str | None = None,
        **kwargs: object,
    ) -> TensorVariable:
        params = as_floats(weights, means, chol)
        pairs = zip(params, PARAMETER_AXES.values(), strict=True)
        check_shapes(PARAMETER_AXES, [param.type.shape[-len(axes) :] for param, axes in pairs])
        return super().dist(params, device=resolve_device(device), **kwargs)

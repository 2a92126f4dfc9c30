"""PyMC distributions on the fused mixture likelihood."""

from collections.abc import Mapping

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.distribution import Discrete
from pytensor.graph import Variable
from pytensor.tensor import TensorLike, TensorVariable
from scipy import sparse

from bayesops.distributions._count_variables import (
    MixtureMultinomialRV,
    MixtureNegativeBinomialRV,
    MixturePoissonRV,
)
from bayesops.ops.framework.base import as_floats, as_tensor
from bayesops.ops.framework.device import resolve_device
from bayesops.ops.framework.shapes import layout_text
from bayesops.ops.mixture import arguments
from bayesops.ops.mixture.arguments import FACTORS, FEATURES, SOURCES, CountsLike
from bayesops.ops.mixture.sparse_counts_op import as_sparse_counts

# The axes that a parameter cannot do without.
_FEWEST_AXES = {
    "weights": (SOURCES,),
    "offset": (FEATURES,),
    "profiles": (FEATURES,),
    "latents": (SOURCES, FACTORS),
    "basis": (FACTORS, FEATURES),
    "mask": (FEATURES,),
}
# The parameters that may leave out an axis, to share their values along it.
_PADDED_RANKS = {"dispersion": 1, "offset": 2, "profiles": 2, "basis": 3}


def _as_observations(observed: CountsLike) -> tuple[np.ndarray | Variable, str]:
    """The counts with NaN in their missing cells, and a dtype that holds them.

    PyMC casts observations to the variable's dtype. An integer would cut off fractional counts,
    and any other than that of `pm.Data` would copy it at every step.
    """
    if sparse.issparse(observed):
        values = observed.data if observed.format in ("csr", "csc") else observed.tocoo().data
        dtype = "int64" if (values == np.floor(values)).all() else "float64"
        return as_sparse_counts(observed, dtype), dtype
    observed = arguments.as_dense(observed)
    if isinstance(observed, Variable):
        return observed, observed.dtype
    if hasattr(observed, "isna"):  # pandas has its own missing value
        observed = observed.to_numpy("float64", na_value=np.nan)
    counts = np.ma.filled(np.ma.asarray(observed).astype("float64"), np.nan)
    if np.isnan(counts).any():
        return pt.constant(counts), "float64"  # PyMC would try to impute an array's missing cells
    return np.asarray(counts), "int64" if (counts == np.floor(counts)).all() else "float64"


def _as_depth(name: str, depth: TensorLike) -> TensorVariable:
    if isinstance(depth, np.ma.MaskedArray):  # the row sums of masked counts
        depth = depth.filled(0)
    # PyTensor would make float32 of a Python float that fits, and so loosen the check of n.
    depth = as_tensor(np.float64(depth) if type(depth) is float else depth)
    if isinstance(depth, pt.TensorConstant) and np.isnan(depth.data).any():
        raise ValueError(f"{name} has NaN. To add up counts with missing cells, use np.nansum.")
    return depth


class _CountMixture(Discrete):
    def __new__(
        cls, name: str, *args: object, observed: CountsLike | None = None, **kwargs: object
    ) -> TensorVariable:
        if observed is not None:
            observed, dtype = _as_observations(observed)
            kwargs.setdefault("dtype", dtype)
        return super().__new__(cls, name, *args, observed=observed, **kwargs)

    @classmethod
    def _dist(
        cls,
        given: Mapping[str, TensorLike],
        mask: TensorLike | None,
        device: str | None,
        options: Mapping[str, object],
        normalize: bool = True,
    ) -> TensorVariable:
        """`given` starts with the depth, which is n or the exposure."""
        if "offset" in given:
            arguments.refuse_probabilities(given["offset"])
        depth, *floats = given
        params = {depth: _as_depth(depth, given[depth])}
        params |= zip(floats, as_floats(*(given[name] for name in floats)), strict=True)
        if mask is not None:
            params["mask"] = arguments.as_mask(mask)
        for name, value in params.items():
            if value.ndim < len(axes := _FEWEST_AXES.get(name, ())):
                raise ValueError(
                    f"{name} has shape {value.type.shape}, but must end with the axes "
                    f"{layout_text(axes)}."
                )
        padded = [pt.atleast_Nd(x, n=_PADDED_RANKS.get(name, 0)) for name, x in params.items()]
        # `pm.logp` and `pm.observe` cast values to this dtype, which must hold fractions and NaN.
        options = {"dtype": "float64", **options, "normalize": bool(normalize)}
        return super().dist(padded, names=tuple(params), device=resolve_device(device), **options)


class MixtureMultinomial(_CountMixture):
    """Multinomial counts whose probabilities mix several sources.

    The probabilities are `sum_j weights[j] * softmax(offset[j] + latents[j] @ basis[j])`.
    The last axis of a draw runs over the G features, and `logp` has one value for each sample.

    `observed` may be a SciPy sparse matrix, and need not hold whole numbers. NaN or masked cells
    are left out, not imputed, and `logp` is then conditional on the cells that remain.

    Draws are whole numbers, and fill every cell. Without `observed` their dtype is float64, unless
    you pass `dtype="int64"`.

    Parameters
    ----------
    n : () or (S,)
        Each sample's total count. With missing cells, any number from the total of the other
        cells upwards gives the same `logp`.
    weights : (J,) or (S, J)
        Each source's fraction; they sum to one.
    offset : (G,), (J, G) or (S, J, G)
        The sources' log probabilities, up to a constant. Pass either this or `profiles`.
    latents : (J, K) or (S, J, K), optional
        Given together with `basis`.
    basis : (K, G) or (J, K, G), optional
        Shared by the sources, or one for each.
    profiles : (G,), (J, G) or (S, J, G)
        The sources' probabilities; each row sums to one. Exact zeros are allowed.
    mask : (G,) or (S, G) of bool, optional
        `logp` leaves out the False cells. Use it with `pm.Data`, which refuses NaN.
    device : str, optional
        Where `logp` runs; see `bayesops.ops.mixture_logp`.

    Examples
    --------
    >>> import numpy as np
    >>> import pymc as pm
    >>> import bayesops as bo
    >>> profiles = np.array([[0.8, 0.2, 0.0], [0.0, 0.6, 0.4]])
    >>> counts = np.array([[4, 4, 2], [7, 1, np.nan]])
    >>> with pm.Model() as model:
    ...     weights = pm.Dirichlet("weights", np.ones(2), shape=(2, 2))
    ...     y = bo.MixtureMultinomial("y", 10, weights, profiles=profiles, observed=counts)
    >>> print(y.str_repr())
    y ~ MixtureMultinomial(10, weights, <constant>)
    """

    rv_type = MixtureMultinomialRV
    rv_op = MixtureMultinomialRV.rv_op

    @classmethod
    def dist(
        cls,
        n: TensorLike,
        weights: TensorLike,
        offset: TensorLike | None = None,
        latents: TensorLike | None = None,
        basis: TensorLike | None = None,
        *,
        profiles: TensorLike | None = None,
        mask: TensorLike | None = None,
        device: str | None = None,
        **kwargs: object,
    ) -> TensorVariable:
        if not kwargs.get("normalize", True):
            raise ValueError(
                "normalize=False has no multinomial form. Use bo.MixturePoisson or "
                "bo.MixtureNegativeBinomial."
            )
        sources = arguments.profile_arguments(offset, profiles, latents, basis)
        return cls._dist({"n": n, "weights": weights} | sources, mask, device, kwargs)


class MixturePoisson(_CountMixture):
    """Poisson counts whose means mix several sources.

    The means are `exposure` times the probabilities of `MixtureMultinomial`. It has the same other
    parameters, and takes the same observations.

    Parameters
    ----------
    exposure : () or (S,)
        Each sample's expected total count, over all features.
    normalize : bool
        False puts `exp` in the softmax's place, so that nothing need sum to one: without latents
        the means are `exposure * weights @ profiles`. The exposure is then just a factor.

    Examples
    --------
    >>> import numpy as np
    >>> import pymc as pm
    >>> import bayesops as bo
    >>> profiles = np.array([[0.8, 0.2, 0.0], [0.0, 0.6, 0.4]])
    >>> counts = bo.MixturePoisson.dist(10.0, [0.5, 0.5], profiles=profiles)  # means 4, 4 and 2
    >>> pm.logp(counts, [4, 4, 2]).eval(mode="FAST_COMPILE").round(3)
    np.float64(-4.573)
    """

    rv_type = MixturePoissonRV
    rv_op = MixturePoissonRV.rv_op

    @classmethod
    def dist(
        cls,
        exposure: TensorLike,
        weights: TensorLike,
        offset: TensorLike | None = None,
        latents: TensorLike | None = None,
        basis: TensorLike | None = None,
        *,
        profiles: TensorLike | None = None,
        mask: TensorLike | None = None,
        normalize: bool = True,
        device: str | None = None,
        **kwargs: object,
    ) -> TensorVariable:
        sources = arguments.profile_arguments(offset, profiles, latents, basis)
        given = {"exposure": exposure, "weights": weights}
        return cls._dist(given | sources, mask, device, kwargs, normalize)


class MixtureNegativeBinomial(_CountMixture):
    """Negative binomial counts whose means mix several sources.

    The means are `exposure` times the probabilities of `MixtureMultinomial`. It has the same other
    parameters, and takes the same observations. The variance is `mean + dispersion * mean**2`, as
    in DESeq2.

    Parameters
    ----------
    exposure : () or (S,)
        Each sample's expected total count, over all features.
    dispersion : (), (G,) or (S, G)
        Positive; the reciprocal of `pm.NegativeBinomial`'s `alpha`.
    normalize : bool
        False puts `exp` in the softmax's place, so that nothing need sum to one: without latents
        the means are `exposure * weights @ profiles`. The exposure is then just a factor.

    Examples
    --------
    >>> import numpy as np
    >>> import pymc as pm
    >>> import bayesops as bo
    >>> profiles = np.array([[0.8, 0.2, 0.0], [0.0, 0.6, 0.4]])
    >>> counts = bo.MixtureNegativeBinomial.dist(10.0, 0.1, [0.5, 0.5], profiles=profiles)
    >>> pm.logp(counts, [4, 4, 2]).eval(mode="FAST_COMPILE").round(3)
    np.float64(-5.006)
    """

    rv_type = MixtureNegativeBinomialRV
    rv_op = MixtureNegativeBinomialRV.rv_op

    @classmethod
    def dist(
        cls,
        exposure: TensorLike,
        dispersion: TensorLike,
        weights: TensorLike,
        offset: TensorLike | None = None,
        latents: TensorLike | None = None,
        basis: TensorLike | None = None,
        *,
        profiles: TensorLike | None = None,
        mask: TensorLike | None = None,
        normalize: bool = True,
        device: str | None = None,
        **kwargs: object,
    ) -> TensorVariable:
        given = {"exposure": exposure, "dispersion": dispersion, "weights": weights}
        sources = arguments.profile_arguments(offset, profiles, latents, basis)
        return cls._dist(given | sources, mask, device, kwargs, normalize)

"""The random variables behind the count distributions: their draws, support point and `logp`."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.dist_math import check_parameters
from pymc.distributions.distribution import SymbolicRandomVariable, _support_point
from pymc.distributions.shape_utils import rv_size_is_none
from pymc.distributions.transforms import Transform, _default_transform
from pymc.logprob.abstract import _logprob
from pymc.pytensorf import normalize_rng_param
from pytensor.gradient import undefined_grad
from pytensor.graph import Variable, vectorize_graph
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor import TensorLike, TensorVariable
from pytensor.tensor.random.basic import gamma, multinomial, poisson
from pytensor.tensor.random.utils import normalize_size_param

from bayesops.distributions._draws import Parameters, batch_size, checked_parameters
from bayesops.ops.framework.data import current_value
from bayesops.ops.framework.shapes import Axes
from bayesops.ops.mixture.arguments import FACTORS, FEATURES, SOURCES
from bayesops.ops.mixture.layout import KEPT, POSITIVE, READS
from bayesops.ops.mixture.missing_op import refuse_masked, refuse_nan, with_nan_where_masked
from bayesops.ops.mixture.op import build_likelihood

type _Draw = tuple[Variable, TensorVariable]  # the next generator, and the counts

_SIMPLEX_TOLERANCE = 1e-5  # as in pm.Multinomial
# Relative. Each addition in float32 rounds by up to 6e-8, and a row has thousands of them.
_FLOAT32_SUM_ERROR = 1e-5
# The axes of each parameter for one sample.
_CORE_AXES: dict[str, Axes] = {
    "n": (),
    "exposure": (),
    "dispersion": (FEATURES,),
    "weights": (SOURCES,),
    "offset": (SOURCES, FEATURES),
    "profiles": (SOURCES, FEATURES),
    "latents": (SOURCES, FACTORS),
    "basis": (SOURCES, FACTORS, FEATURES),
    "mask": (FEATURES,),
}
# The first of these parameters' core axes may have length 1, to be shared.
_MAY_SHARE = ("dispersion", "offset", "profiles", "latents", "basis")


def _core_axes(params: Parameters) -> dict[str, Axes]:
    axes = {name: _CORE_AXES[name] for name in params}
    for name in params.keys() & _MAY_SHARE:
        if params[name].type.shape[-len(axes[name])] == 1:
            axes[name] = (1, *axes[name][1:])
    return axes


def _conditions(params: Parameters, normalize: bool) -> dict[str, TensorVariable]:
    conditions = {}
    for name in ("weights", "profiles"):
        if name in params:
            rows = params[name]
            conditions[f"{name} >= 0"] = rows >= 0
            if normalize:
                conditions[f"sum({name}) = 1"] = abs(rows.sum(axis=-1) - 1) <= _SIMPLEX_TOLERANCE
    depth = "n" if "n" in params else "exposure"
    conditions[f"{depth} >= 0"] = params[depth] >= 0
    if "dispersion" in params:
        conditions["dispersion > 0"] = params["dispersion"] > 0
    return conditions


def _mixture(params: Parameters, normalize: bool) -> TensorVariable:
    """Each feature's probability, or its mean at an exposure of one."""
    logits = params["offset"] if "offset" in params else pt.log(params["profiles"])
    if "latents" in params:
        logits = logits + (params["latents"][..., None, :] @ params["basis"])[..., 0, :]
    sources = pt.special.softmax(logits, axis=-1) if normalize else pt.exp(logits)
    return (params["weights"][..., None] * sources).sum(axis=-2)


def _signature(names: Sequence[str]) -> str:
    """Each axis has its own label, since one may be shared where another is not."""
    cores = (",".join(f"{name}_{axis}" for axis in _CORE_AXES[name]) for name in names)
    return f"[rng],[size],{','.join(f'({core})' for core in cores)}->[rng],({FEATURES})"


class _CountMixtureRV(SymbolicRandomVariable):
    """Its parameters are only those that were given, so that a printed model shows no others."""

    def __init__(
        self,
        *args: object,
        names: tuple[str, ...],
        device: str,
        dtype: str,
        normalize: bool,
        **kwargs: object,
    ) -> None:
        self.param_names, self.device, self.count_dtype = names, device, dtype
        self.normalize = normalize
        kwargs["extended_signature"] = _signature(names)
        super().__init__(*args, **kwargs)

    @staticmethod
    def draw(params: Parameters, w: TensorVariable, size: TensorVariable, rng: Variable) -> _Draw:
        """Counts whose mixture is w."""
        raise NotImplementedError

    @classmethod
    def rv_op(
        cls,
        *params: TensorVariable,
        size: TensorLike | None = None,
        rng: Variable | None = None,
        names: tuple[str, ...],
        device: str,
        dtype: str,
        normalize: bool,
    ) -> TensorVariable:
        rng, named = normalize_rng_param(rng), dict(zip(names, params, strict=True))
        axes = _core_axes(named)
        size = batch_size(named, axes, normalize_size_param(size))
        # Fresh inputs, since one variable may fill two arguments.
        inner = {name: param.type() for name, param in named.items()}
        valid = checked_parameters(inner, axes, size, partial(_conditions, normalize=normalize))
        next_rng, draw = cls.draw(valid, _mixture(valid, normalize), size, rng)
        inputs, outputs = [rng, size, *inner.values()], [next_rng, draw.astype(dtype)]
        op = cls(inputs, outputs, names=names, device=device, dtype=dtype, normalize=normalize)
        return op(rng, size, *params)

    def rebuild_rv(
        self, *params: TensorVariable, size: TensorLike | None = None, rng: Variable | None = None
    ) -> TensorVariable:
        return self.rv_op(
            *params,
            size=size,
            rng=rng,
            names=self.param_names,
            device=self.device,
            dtype=self.count_dtype,
            normalize=self.normalize,
        )


class MixtureMultinomialRV(_CountMixtureRV):
    name = "MixtureMultinomial"
    _print_name = (name, f"\\operatorname{{{name}}}")

    @staticmethod
    def draw(params: Parameters, w: TensorVariable, size: TensorVariable, rng: Variable) -> _Draw:
        w, n = w / w.sum(axis=-1, keepdims=True), params["n"]
        n = pt.round(n).astype("int64") if n.dtype.startswith("float") else n
        return multinomial(n, w, size=size, rng=rng, return_next_rng=True)


def _means(
    params: Parameters, w: TensorVariable, size: TensorVariable
) -> tuple[TensorVariable, Sequence[TensorLike]]:
    """The means, and the shape of a draw."""
    means = params["exposure"][..., None] * w
    return means, (*(size if size.type.shape[0] else ()), means.shape[-1])


class MixturePoissonRV(_CountMixtureRV):
    name = "MixturePoisson"
    _print_name = (name, f"\\operatorname{{{name}}}")

    @staticmethod
    def draw(params: Parameters, w: TensorVariable, size: TensorVariable, rng: Variable) -> _Draw:
        means, shape = _means(params, w, size)
        return poisson(means, size=shape, rng=rng, return_next_rng=True)


class MixtureNegativeBinomialRV(_CountMixtureRV):
    name = "MixtureNegativeBinomial"
    _print_name = (name, f"\\operatorname{{{name}}}")

    @staticmethod
    def draw(params: Parameters, w: TensorVariable, size: TensorVariable, rng: Variable) -> _Draw:
        (means, shape), phi = _means(params, w, size), params["dispersion"]
        rng, noise = gamma(1 / phi, scale=phi, size=shape, rng=rng, return_next_rng=True)
        return poisson(means * noise, rng=rng, return_next_rng=True)


class _Rounding(Transform):
    """Keeps sampled counts whole, though they are floats. Each count has an interval of width 1."""

    name = "rounded"
    ndim_supp = 1

    def forward(self, value: TensorVariable, *inputs: Variable) -> TensorVariable:
        return value.copy()

    def backward(self, value: TensorVariable, *inputs: Variable) -> TensorVariable:
        return pt.round(value)

    def log_jac_det(self, value: TensorVariable, *inputs: Variable) -> TensorVariable:
        return 0 * undefined_grad(value).sum(axis=-1)  # so that PyMC does not give them to NUTS


@_default_transform.register(_CountMixtureRV)
def _keep_whole(op: _CountMixtureRV, rv: TensorVariable) -> Transform | None:
    return _Rounding() if rv.dtype.startswith("float") else None


@_support_point.register(_CountMixtureRV)
def _expected_counts(
    op: _CountMixtureRV, rv: TensorVariable, rng: Variable, size: Variable, *given: TensorVariable
) -> TensorVariable:
    params, depth = dict(zip(op.param_names, given, strict=True)), given[0]
    w = _mixture(params, op.normalize)
    point = pt.floor(depth[..., None] * w)
    if "n" in params:  # the rest goes to the likeliest feature, since others may be impossible
        is_likeliest = pt.eq(pt.arange(w.shape[-1]), w.argmax(axis=-1, keepdims=True))
        point += is_likeliest * (depth - point.sum(axis=-1))[..., None]
    return pt.full_like(rv, point)


def _expand(value: TensorVariable, axis: int, length: TensorLike) -> TensorVariable:
    """Broadcast an axis whose length is known to be 1."""
    if value.type.shape[axis] != 1:
        return value
    shape = list(value.shape)
    shape[axis] = length
    return pt.broadcast_to(value, shape)


def _without_shared_axes(value: TensorVariable, second_length: TensorLike) -> TensorVariable:
    """Drop those of the first two axes that are shared, or else give both their full length."""
    if value.type.shape[0] != 1:
        return _expand(value, 1, second_length)
    return value[0, 0] if value.type.shape[1] == 1 else value[0]


def _logp_of_rows(arrays: Parameters, op: _CountMixtureRV) -> list[TensorVariable]:
    """The fused op on the counts and parameters, each with one batch axis, of length 1 if shared.

    Each row's reads and number of kept cells follow, and whether its dispersion is positive, if
    that is data. They come from the data's terms, which spares each step a pass over the data.
    """
    per_sample = [array for array in arrays.values() if array.type.shape[0] != 1]
    # A known length keeps sparse counts out of the graph, where a reader might expand them.
    samples = (per_sample[0].type.shape[0] or per_sample[0].shape[0]) if per_sample else 1
    counts, weights = (_expand(arrays[name], 0, samples) for name in ("counts", "weights"))
    given, sources = {"weights": weights}, weights.shape[1]
    profiles = "profiles" if "profiles" in arrays else "offset"
    given[profiles] = _without_shared_axes(arrays[profiles], sources)
    if "latents" in arrays:
        given["latents"] = _expand(_expand(arrays["latents"], 0, samples), 1, sources)
        given["basis"] = _without_shared_axes(arrays["basis"], sources)
    if "dispersion" in arrays:
        given["dispersion"] = _without_shared_axes(arrays["dispersion"], counts.shape[1])
    if "exposure" in arrays:
        given["exposure"] = _expand(arrays["exposure"], 0, samples).astype(weights.dtype)
    mask = _expand(arrays["mask"], 0, samples) if "mask" in arrays else None
    logp, terms, fixed_dispersion = build_likelihood(
        counts, mask, given, op.device, normalize=op.normalize
    )
    results = [logp, terms[:, READS], terms[:, KEPT]]
    return [*results, terms[:, POSITIVE] > 0] if fixed_dispersion else results


def _logp_of_batch(arrays: Parameters, op: _CountMixtureRV) -> list[TensorVariable]:
    """`_logp_of_rows`, for any number of batch axes."""
    core_ndims = {name: 1 if name == "counts" else len(_CORE_AXES[name]) for name in arrays}
    batch_ndim = max(array.ndim - core_ndims[name] for name, array in arrays.items())
    arrays = {name: pt.atleast_Nd(a, n=batch_ndim + core_ndims[name]) for name, a in arrays.items()}

    # The op has one axis of samples, which share a basis; other batch axes are vectorised.
    row_by_row = batch_ndim == 0 or (
        "basis" in arrays and arrays["basis"].type.shape[batch_ndim - 1] != 1
    )
    if row_by_row:
        arrays = {name: pt.expand_dims(array, batch_ndim) for name, array in arrays.items()}
    if outer := batch_ndim if row_by_row else batch_ndim - 1:
        rows = {n: pt.tensor(dtype=a.dtype, shape=a.type.shape[outer:]) for n, a in arrays.items()}
        batches = {rows[name]: array for name, array in arrays.items()}
        results = vectorize_graph(_logp_of_rows(rows, op), batches)
    else:
        results = _logp_of_rows(arrays, op)
    return [result[..., 0] if row_by_row else result for result in results]


def _may_hold_nan(counts: TensorVariable) -> bool:
    """Going by the data that the counts come from now, so that complete data pay for no mask."""
    if not counts.dtype.startswith("float"):
        return False
    for root in graph_inputs([counts]):
        if getattr(root.type, "dtype", "").startswith("float"):
            values = current_value(root)
            if values is None or np.ma.isMaskedArray(values) or np.isnan(values.min(initial=0)):
                return True
    return False


@_logprob.register(_CountMixtureRV)
def _logp(
    op: _CountMixtureRV,
    values: Sequence[TensorVariable],
    rng: Variable,
    size: Variable,
    *given: TensorVariable,
    **_: object,
) -> TensorVariable:
    (observed,), params = values, dict(zip(op.param_names, given, strict=True))
    counts = refuse_masked(with_nan_where_masked(observed))
    arrays = {"counts": counts, **params}
    if _may_hold_nan(observed):
        is_present = ~pt.isnan(counts)
        arrays["mask"] = is_present & params["mask"] if "mask" in params else is_present
    logp, reads, kept, *is_positive = _logp_of_batch(arrays, op)
    if not rv_size_is_none(size) and size.type.shape[0] and 1 in logp.type.shape:
        logp = pt.broadcast_arrays(logp, pt.empty(size))[0]

    if "n" in params:
        tolerance = 0.5  # for counts that are not whole numbers; it lets no whole read through
        if "float32" in (counts.dtype, params["n"].dtype):
            tolerance += _FLOAT32_SUM_ERROR * params["n"]
        unseen = params["n"] - reads
        if "mask" in arrays:  # missing cells may hold any number of reads
            unseen = pt.where(kept < counts.shape[-1], pt.minimum(unseen, 0), unseen)
        logp = pt.where(abs(unseen) <= tolerance, logp, -np.inf)
    conditions = _conditions(params, op.normalize)
    if is_positive:
        conditions["dispersion > 0"] = is_positive[0]
    return check_parameters(
        refuse_nan(logp, counts, reads), *conditions.values(), msg=", ".join(conditions)
    )

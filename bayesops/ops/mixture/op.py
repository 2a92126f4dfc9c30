"""`mixture_logp`, and its Ops."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad
from pytensor.graph import Apply, Constant
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor import TensorLike, TensorVariable

from bayesops._cpu.jit import Kernel
from bayesops._cpu.threads import num_threads
from bayesops.ops.framework.base import FusedOp, as_floats
from bayesops.ops.framework.data import Source, source_of
from bayesops.ops.framework.device import resolve_device
from bayesops.ops.framework.numba_lowering import as_kernel_input
from bayesops.ops.framework.on_device import Launches
from bayesops.ops.framework.pullback import DifferentiableOp, GradientOp
from bayesops.ops.framework.shapes import Axes, axis_lengths, padded
from bayesops.ops.mixture import arguments, cpu, gpu
from bayesops.ops.mixture.arguments import FACTORS, FEATURES, LAYOUTS, SAMPLES, SOURCES, CountsLike
from bayesops.ops.mixture.formula import plain_logp
from bayesops.ops.mixture.layout import (
    INPUTS,
    MULTINOMIAL,
    NEGATIVE_BINOMIAL,
    PARAMETERS,
    POISSON,
    PRODUCTS_FROM_SOURCES,
    READS,
    TERMS,
)
from bayesops.ops.mixture.missing_op import refuse_masked, refuse_nan
from bayesops.ops.mixture.nonzeros_op import logp_over_nonzeros
from bayesops.ops.mixture.sparse_counts_op import is_mostly_zeros, require_room_to_expand
from bayesops.ops.mixture.terms_op import data_terms
from bayesops.ops.mixture.threaded import evaluate_on_threads

_KERNEL_COUNT_DTYPES = ("float32", "float64", "int32", "int64")
_COUNTS = INPUTS.index("counts")
_THREADS_PAY_ABOVE = 100_000  # counts; waking a thread costs as much as about 20,000
_SEVERAL_CHUNKS = 100  # samples
_FLOAT32_ROUNDING = 1e-6  # of a sum of weights; a softmax leaves a few times 6e-8


def mixture_logp(
    counts: CountsLike,
    weights: TensorLike,
    offset: TensorLike | None = None,
    latents: TensorLike | None = None,
    basis: TensorLike | None = None,
    *,
    dispersion: TensorLike | None = None,
    exposure: TensorLike | None = None,
    log_jacobian: bool = False,
    profiles: TensorLike | None = None,
    mask: TensorLike | None = None,
    normalize: bool = True,
    device: str | None = None,
) -> TensorVariable:
    """Log-likelihood of each sample's counts under a mixture of sources.

    With S samples, J sources, G features and K latent factors:

        p[s, j] = softmax(offset[s, j] + latents[s, j] @ basis[j])
        w[s]    = sum_j weights[s, j] * p[s, j]

    Parameters
    ----------
    counts : (S, G)
        Non-negative; they need not be whole numbers. A SciPy sparse matrix stays sparse for a
        multinomial whose samples share their profiles. The masked cells of a NumPy masked array are
        left out. Shared counts that become a masked array, or gain NaN, are refused: give those a
        shared `mask`.
    weights : (S, J)
        Rows on the simplex, unless `normalize` is False. Exact zeros are allowed.
    offset : (G,), (J, G) or (S, J, G)
        The sources' log probabilities, up to a constant; `-inf` means that the source lacks the
        feature. Pass either this or `profiles`.
    latents : (S, J, K), optional
        Given together with `basis`.
    basis : (K, G) or (J, K, G), optional
        Shared by the sources, or one for each.
    dispersion : (), (G,) or (S, G), optional
        Makes the counts negative binomial, with mean `exposure * w` and variance
        `mean + dispersion * mean**2`. Without it they are multinomial.
    exposure : (S,), optional
        Only with `dispersion`. Defaults to each row's total over the cells that are kept, or to
        one if `normalize` is False.
    log_jacobian : bool
        Add `sum_g log w[s, g] + log(G) / 2`, the log-determinant of the map from
        orthonormal log-ratio coordinates to the simplex.
    profiles : (G,), (J, G) or (S, J, G)
        The sources' probabilities. It gives the same value as `offset=log(profiles)`, and has a
        finite gradient at exact zeros.
    mask : (S, G) of bool, optional
        False cells are left out, whatever they hold. The multinomial and the log-determinant are
        then those of `w` renormalised over the cells that remain.
    normalize : bool
        False puts `exp` in the softmax's place, so that neither the sources nor the weights need
        sum to one. It needs a `dispersion`, and does not go with `log_jacobian`.
    device : str, optional
        "cpu", "cuda[:n]" or "opencl[:n]".

    Returns
    -------
    (S,)
        The normalised log-pmfs: `-inf` for a sample with a negative count, weight, profile or
        exposure, or a dispersion that is not positive.

    Examples
    --------
    One sample that is half of each source, and then the same without its last feature:

    >>> import numpy as np
    >>> import bayesops as bo
    >>> counts, weights = np.array([[4, 4, 2]]), np.array([[0.5, 0.5]])
    >>> profiles = np.array([[0.8, 0.2, 0.0], [0.0, 0.6, 0.4]])
    >>> bo.ops.mixture_logp(counts, weights, profiles=profiles).eval().round(3)
    array([-2.494])
    >>> mask = np.array([[True, True, False]])
    >>> bo.ops.mixture_logp(counts, weights, profiles=profiles, mask=mask).eval().round(3)
    array([-1.297])
    """
    given = {"weights": weights} | arguments.profile_arguments(offset, profiles, latents, basis)
    if exposure is not None and dispersion is None:
        raise ValueError(
            "exposure applies to the negative binomial only: pass a dispersion, or drop exposure. "
            "For Poisson counts, use bo.MixturePoisson."
        )
    if not normalize and dispersion is None:
        raise ValueError(
            "normalize=False has no multinomial form: pass a dispersion. For Poisson counts, use "
            "bo.MixturePoisson."
        )
    if not normalize and log_jacobian:
        raise ValueError(
            "log_jacobian is that of a map to the simplex, and with normalize=False the mixture is "
            "not on it. Drop one of the two."
        )
    if dispersion is not None:
        given["dispersion"] = dispersion
    if exposure is not None:
        given["exposure"] = exposure
    if offset is not None:
        arguments.refuse_probabilities(offset)
    counts, mask = arguments.counts_and_mask(counts, mask)
    options = resolve_device(device), bool(log_jacobian), bool(normalize)
    logp, terms, _ = build_likelihood(refuse_masked(counts), mask, given, *options)
    return refuse_nan(logp, counts, terms[:, READS])


class Likelihood(NamedTuple):
    logp: TensorVariable
    terms: TensorVariable  # of the data alone, in the columns that layout.py lists
    fixed_dispersion: bool


def build_likelihood(
    counts: TensorVariable,
    mask: TensorVariable | None,
    parameters: Mapping[str, TensorLike],
    device: str,
    log_jacobian: bool = False,
    normalize: bool = True,
) -> Likelihood:
    """`parameters` are those of `mixture_logp`. An exposure alone makes the counts Poisson."""
    given = dict(zip(parameters, as_floats(*parameters.values()), strict=True))
    dtype, dispersion = given["weights"].dtype, given.get("dispersion")
    # Converting a constant costs nothing at run time, and spares compiling another kernel.
    is_constant = all(isinstance(root, Constant) for root in graph_inputs([counts]))
    if counts.dtype not in _KERNEL_COUNT_DTYPES or (is_constant and dtype == "float64"):
        counts = counts.astype("float64")
    given |= {"counts": counts} if mask is None else {"counts": counts, "mask": mask}
    arguments.check_ranks(given)

    noise = POISSON if "exposure" in given else MULTINOMIAL
    noise = noise if dispersion is None else NEGATIVE_BINOMIAL
    sources = given["profiles" if "profiles" in given else "offset"]
    zeros_matter = noise == NEGATIVE_BINOMIAL or log_jacobian or mask is not None
    is_common = sources.ndim < 3 and "latents" not in given
    if device == "cpu" and is_common and not zeros_matter and is_mostly_zeros(counts):
        logp, terms = logp_over_nonzeros(counts, given, noise, normalize)
        return Likelihood(_less_rounding(logp, terms, given["weights"], noise), terms, False)
    require_room_to_expand(counts)

    is_fixed = dispersion is not None and source_of(dispersion) is not Source.PARAMETER
    terms = data_terms(counts, mask, dispersion if is_fixed else None, noise, dtype == "float32")
    if noise == NEGATIVE_BINOMIAL and "exposure" not in given:
        reads = terms[:, READS].astype(dtype)
        given["exposure"] = reads if normalize else pt.ones_like(reads)
    op = MixtureLogp(
        device=device,
        dtype=dtype,
        noise=noise,
        takes_profiles="profiles" in given,
        is_masked=mask is not None,
        offset_ndim=sources.ndim,
        basis_ndim=given["basis"].ndim if "basis" in given else None,
        dispersion_ndim=None if dispersion is None else dispersion.ndim,
        fixed_dispersion=is_fixed,
        log_jacobian=log_jacobian,
        normalize=normalize,
    )
    given["terms"] = terms
    inputs = [
        pt.atleast_Nd(given[name], n=len(axes))
        if name in given
        else pt.constant(np.empty((0,) * len(axes), "bool" if name == "mask" else dtype))
        for name, axes in op.input_axes().items()
    ]
    logp = op(*inputs)
    if mask is None:  # a mask renormalises w
        logp = _less_rounding(logp, terms, given["weights"], noise)
    return Likelihood(logp, terms, is_fixed)


def _less_rounding(
    logp: TensorVariable, terms: TensorVariable, weights: TensorVariable, noise: int
) -> TensorVariable:
    """Each read adds to a multinomial's logp what float32 weights exceed a sum of one by."""
    if weights.dtype != "float32" or noise != MULTINOMIAL:
        return logp
    excess = disconnected_grad(weights).astype("float64").sum(axis=1) - 1
    rounding = pt.where(abs(excess) <= _FLOAT32_ROUNDING, excess, 0)
    return logp - (terms[:, READS] * rounding).astype(weights.dtype)


class OnePass(FusedOp):
    """What the value and the gradient share: one kernel computes both, or the value alone."""

    dtype: str
    noise: int
    takes_profiles: bool  # in place of an offset
    is_masked: bool
    # The ranks that the arguments were given with, or None for an absent one.
    offset_ndim: int
    basis_ndim: int | None
    dispersion_ndim: int | None
    fixed_dispersion: bool  # whether the data's terms include those of the dispersion
    log_jacobian: bool
    normalize: bool

    def partials(self) -> list[str]:
        """The PARAMETERS whose partials it computes."""
        raise NotImplementedError

    def needs_gammas(self) -> bool:
        """Whether it computes the dispersion's log-gamma terms itself."""
        are_known = self.fixed_dispersion and "dispersion" not in self.partials()
        return self.noise == NEGATIVE_BINOMIAL and not are_known

    def _precision(self) -> str:
        """In float32, log-gamma terms and the log-determinant would lose too many digits."""
        return "float64" if self.needs_gammas() or self.log_jacobian else self.dtype

    def _options(self) -> tuple[int, ...]:
        wanted = sum(1 << PARAMETERS.index(name) for name in self.partials())
        flags = self.needs_gammas(), self.log_jacobian, self.takes_profiles, self.normalize
        return wanted, self.noise, *flags

    def _missing_cotangent(self) -> list[np.ndarray]:
        """The kernel always takes one, so the value alone passes an empty array."""
        has_one = "cotangent" in self.input_axes()
        return [] if has_one else [as_kernel_input(np.empty(0, self.dtype))]

    def output_dtype(self, inputs: Sequence[TensorVariable]) -> str:
        return self.dtype

    def cpu_kernel(self) -> tuple[Kernel, tuple[object, ...]]:
        own_chunks = 0
        fixed = (*self._missing_cotangent(), *self._options(), own_chunks)
        return cpu.likelihood_kernel(self._precision()), fixed

    def rehearse(self, node: Apply) -> None:
        """Where a length is unknown, take each way that it could choose, short of BLAS."""
        layouts, dtypes = self.input_axes(), [value.dtype for value in node.inputs]
        known = axis_lengths(layouts, [value.type.shape for value in node.inputs])
        samples = min(known[SAMPLES] or _SEVERAL_CHUNKS, _SEVERAL_CHUNKS)
        for sources, rank in ((1, 1), (1, 0), (PRODUCTS_FROM_SOURCES, 0)):
            lengths: dict[str | int, Any]
            lengths = {SAMPLES: samples, FEATURES: 2, SOURCES: known[SOURCES] or sources}
            lengths[FACTORS] = known.get(FACTORS) or rank
            shapes = ([lengths.get(axis, axis) for axis in axes] for axes in layouts.values())
            self.run(*map(np.ones, shapes, dtypes))

    def gpu_launches(self) -> Launches:
        return gpu.LAUNCHES

    def on_cpu_in_float64(self) -> FusedOp:
        return self.with_props(device="cpu", dtype="float64")

    def threaded_above(self) -> tuple[int, int]:
        return _COUNTS, _THREADS_PAY_ABOVE

    def run(self, *arrays: np.ndarray) -> tuple[np.ndarray, ...]:
        if self.device != "cpu" or num_threads() == 1 or arrays[_COUNTS].size <= _THREADS_PAY_ABOVE:
            return super().run(*arrays)
        names, layouts = (*INPUTS, "cotangent"), self.input_axes().values()
        inputs = [*map(as_kernel_input, arrays), *self._missing_cotangent()]
        by_sample = {name for name, axes in zip(names, layouts, strict=False) if axes[0] == SAMPLES}
        outputs = evaluate_on_threads(
            dict(zip(names, inputs, strict=True)), by_sample, self._precision(), self._options()
        )
        return outputs[-len(self.output_axes()) :]


class MixtureLogp(OnePass, DifferentiableOp):
    """Takes the INPUTS of layout.py.

    Every input has its highest rank, padded on the left. An absent input is an empty array.
    """

    __props__ = (
        *("device", "dtype", "noise", "takes_profiles", "normalize", "is_masked"),
        *("offset_ndim", "basis_ndim", "dispersion_ndim", "fixed_dispersion", "log_jacobian"),
    )
    differentiable_inputs = len(PARAMETERS)

    def _ranks(self) -> dict[str, int | None]:
        return {
            "weights": 2,
            "profiles" if self.takes_profiles else "offset": self.offset_ndim,
            "latents": None if self.basis_ndim is None else 3,
            "basis": self.basis_ndim,
            "dispersion": self.dispersion_ndim,
            "exposure": None if self.noise == MULTINOMIAL else 1,
            "counts": 2,
            "mask": 2 if self.is_masked else None,
        }

    def input_axes(self) -> dict[str, Axes]:
        axes = {name: padded(LAYOUTS[name][-1], rank) for name, rank in self._ranks().items()}
        return axes | {"terms": (SAMPLES, TERMS)}

    def output_axes(self) -> list[Axes]:
        return [(SAMPLES,)]

    def independent_axes(self) -> Axes:
        return (SAMPLES,)

    def has_partial(self, position: int) -> bool:
        return position < len(PARAMETERS) and list(self._ranks().values())[position] is not None

    def partials(self) -> list[str]:
        return []

    def formula(self, *inputs: TensorVariable) -> list[TensorVariable]:
        ranks = self._ranks()
        given = {name: x for name, x in zip(ranks, inputs, strict=False) if ranks[name] is not None}
        return [plain_logp(given, self.log_jacobian, self.normalize)]

    def gradient_type(self) -> type[GradientOp]:
        return MixtureGradient


class MixtureGradient(OnePass, GradientOp):
    __props__ = (*MixtureLogp.__props__, "wanted")
    forward_type = MixtureLogp
    gives_value = True

    def partials(self) -> list[str]:
        return [name for name, wanted in zip(PARAMETERS, self.wanted, strict=True) if wanted]

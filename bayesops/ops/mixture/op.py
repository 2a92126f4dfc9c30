"""`mixture_logp`, and the Op that computes it together with its partial derivatives."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.compile.mode import optdb
from pytensor.gradient import disconnected_type
from pytensor.graph import Apply, Constant, FunctionGraph
from pytensor.graph.rewriting.basic import graph_rewriter
from pytensor.graph.traversal import ancestors
from pytensor.tensor import TensorVariable
from pytensor.tensor.blockwise import Blockwise

from bayesops._cpu.jit import Kernel
from bayesops._cpu.threads import num_threads
from bayesops.ops._base import FusedOp, as_floats, connected, formula_pullback
from bayesops.ops._device import resolve_device
from bayesops.ops._numba import as_kernel_input
from bayesops.ops._shapes import PADDING, Axes
from bayesops.ops.mixture import cpu
from bayesops.ops.mixture.formula import plain_logp
from bayesops.ops.mixture.layout import PARAMETERS
from bayesops.ops.mixture.threaded import evaluate_on_threads

_KERNEL_COUNT_DTYPES = ("float32", "float64", "int32", "int64")
_THREADS_PAY_ABOVE = 100_000  # counts; waking a thread costs as much as about 20,000


def mixture_logp(
    counts: Any,
    weights: Any,
    offset: Any,
    latents: Any = None,
    basis: Any = None,
    *,
    dispersion: Any = None,
    exposure: Any = None,
    log_jacobian: bool = False,
    device: str | None = None,
) -> TensorVariable:
    """Log-likelihood of each sample's counts under a mixture of sources.

    With S samples, J sources, G features and rank K:

        p[s, j] = softmax(offset[s, j] + latents[s, j] @ basis[j])
        w[s]    = sum_j weights[s, j] * p[s, j]

    Parameters
    ----------
    counts : (S, G)
        Non-negative; they need not be whole numbers.
    weights : (S, J)
        Rows on the simplex. Exact zeros are allowed.
    offset : (G,), (J, G) or (S, J, G)
        Log profiles; `-inf` means that the source lacks the feature.
    latents : (S, J, K), optional
        Given together with `basis`.
    basis : (K, G) or (J, K, G), optional
        Shared by the sources, or one for each.
    dispersion : (), (G,) or (S, G), optional
        Makes the counts negative binomial, with mean `exposure * w` and variance
        `mean + dispersion * mean**2`. Without it they are multinomial.
    exposure : (S,), optional
        Only with `dispersion`. Defaults to the row totals of `counts`.
    log_jacobian : bool
        Add `sum_g log w[s, g] + log(G) / 2`, the log-determinant of the map from
        orthonormal log-ratio coordinates to the simplex.
    device : str, optional
        "cpu", "cuda[:n]" or "opencl[:n]".

    Returns
    -------
    (S,)
        The normalised log-pmfs: `-inf` for a sample with a negative count, weight or
        exposure, or a dispersion that is not positive.
    """
    if (latents is None) != (basis is None):
        raise ValueError("latents and basis go together: pass both, or neither.")
    if exposure is not None and dispersion is None:
        raise ValueError(
            "exposure applies to the negative binomial only: pass a dispersion, or drop exposure."
        )
    given = dict(
        zip(PARAMETERS, (weights, offset, latents, basis, dispersion, exposure), strict=True)
    )
    given = {name: value for name, value in given.items() if value is not None}
    given = dict(zip(given, as_floats(*given.values()), strict=True))
    dtype = given["weights"].dtype
    counts = pt.as_tensor_variable(counts)
    # Converting a constant costs nothing at run time, and spares compiling another kernel.
    if counts.dtype not in _KERNEL_COUNT_DTYPES or (
        isinstance(counts, Constant) and dtype == "float64"
    ):
        counts = counts.astype("float64")
    _check_ranks({"counts": counts, **given})
    if "dispersion" in given and "exposure" not in given:
        given["exposure"] = counts.sum(axis=1, acc_dtype="float64", dtype="float64").astype(dtype)

    op = MixtureLogp(
        device=resolve_device(device),
        offset_ndim=given["offset"].ndim,
        basis_ndim=given["basis"].ndim if "basis" in given else None,
        dispersion_ndim=given["dispersion"].ndim if "dispersion" in given else None,
        log_jacobian=bool(log_jacobian),
        wanted=(),
    )
    _, *axes = op.input_axes().items()
    inputs = [
        pt.atleast_Nd(given[name], n=len(labels))
        if name in given
        else pt.constant(np.empty((0,) * len(labels), dtype))
        for name, labels in axes
    ]
    return op(counts, *inputs)[0]


_LAYOUTS: dict[str, tuple[Axes, ...]] = {
    "counts": (("S", "G"),),
    "weights": (("S", "J"),),
    "offset": (("G",), ("J", "G"), ("S", "J", "G")),
    "latents": (("S", "J", "K"),),
    "basis": (("K", "G"), ("J", "K", "G")),
    "dispersion": ((), ("G",), ("S", "G")),
    "exposure": (("S",),),
    "cotangent": (("S",),),
}


def _check_ranks(arguments: dict[str, TensorVariable]) -> None:
    for name, value in arguments.items():
        if value.ndim not in map(len, _LAYOUTS[name]):
            allowed = " or ".join(f"({', '.join(map(str, axes))})" for axes in _LAYOUTS[name])
            raise ValueError(
                f"{name} has shape {value.type.shape}, but must have {allowed}; "
                f"counts has shape {arguments['counts'].type.shape}."
            )


class MixtureLogp(FusedOp):
    """The log-likelihoods, then the gradient of `cotangent @ logp` for each of PARAMETERS.

    Every input has its highest rank, padded on the left. An absent input is an empty array, as
    is the gradient of a parameter that is not in `wanted`, and `cotangent` if none is.
    """

    __props__ = ("device", "offset_ndim", "basis_ndim", "dispersion_ndim", "log_jacobian", "wanted")
    offset_ndim: int
    basis_ndim: int | None
    dispersion_ndim: int | None
    log_jacobian: bool
    wanted: tuple[str, ...]

    def _ranks(self) -> dict[str, int | None]:
        return {
            "counts": 2,
            "weights": 2,
            "offset": self.offset_ndim,
            "latents": None if self.basis_ndim is None else 3,
            "basis": self.basis_ndim,
            "dispersion": self.dispersion_ndim,
            "exposure": None if self.dispersion_ndim is None else 1,
            "cotangent": 1 if self.wanted else None,
        }

    def input_axes(self) -> dict[str, Axes]:
        axes: dict[str, Axes] = {}
        for name, rank in self._ranks().items():
            full = _LAYOUTS[name][-1]
            padding = len(full) - (rank or 0)
            axes[name] = (0,) * padding if rank is None else (PADDING,) * padding + full[padding:]
        return axes

    def output_axes(self) -> list[Axes]:
        axes = self.input_axes()
        partials = (axes[n] if n in self.wanted else (0,) * len(axes[n]) for n in PARAMETERS)
        return [("S",), *partials]

    def independent_axes(self) -> Axes:
        return ("S",)

    def _value_formula(self, counts: TensorVariable, *parameters: TensorVariable) -> list[Any]:
        ranks = self._ranks()
        given = (
            None if ranks[n] is None else p for n, p in zip(PARAMETERS, parameters, strict=True)
        )
        return [plain_logp(counts, *given, log_jacobian=self.log_jacobian)]

    def formula(self, *inputs: TensorVariable) -> list[TensorVariable]:
        *arguments, cotangent = inputs
        partials = [pt.zeros((0,) * value.ndim, value.dtype) for value in arguments]
        if self.wanted:
            gradients = formula_pullback(self._value_formula, arguments, [cotangent])
            for position, name in enumerate(PARAMETERS, 1):
                if name in self.wanted:
                    partials[position] = gradients[position]
        return [*self._value_formula(*arguments), *partials[1:]]

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        live = [name in self.wanted for name in PARAMETERS]
        return [
            [False] * (1 + len(live))
            if rank is None or name == "counts"
            else [name != "cotangent", *live]
            for name, rank in self._ranks().items()
        ]

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Any]:
        present = [name for name, rank in self._ranks().items() if rank is not None]
        if self.wanted:
            gradients = super().pullback(inputs, outputs, cotangents)
        elif connected(cotangents[0]):
            op = self.with_props(wanted=tuple(name for name in PARAMETERS if name in present))
            gradients = [*op(*inputs[:-1], cotangents[0].astype(outputs[0].dtype)), None]
        else:
            present, gradients = [], inputs
        return [
            gradient if name in present[1:] else disconnected_type()
            for name, gradient in zip(self._ranks(), gradients, strict=True)
        ]

    def cpu_kernel(self) -> tuple[Kernel, tuple[Any, ...]]:
        wanted = sum(1 << PARAMETERS.index(name) for name in self.wanted)
        return cpu.evaluate, (wanted, self.dispersion_ndim is not None, self.log_jacobian, 0)

    def threaded_above(self) -> int:
        return _THREADS_PAY_ABOVE

    def run(self, *arrays: np.ndarray) -> tuple[np.ndarray, ...]:
        if self.device != "cpu" or num_threads() == 1 or arrays[0].size <= _THREADS_PAY_ABOVE:
            return super().run(*arrays)
        by_sample = [axes[0] == "S" for axes in self.input_axes().values()]
        options = self.cpu_kernel()[1][:-1]
        return evaluate_on_threads([*map(as_kernel_input, arrays)], by_sample, options)


def _core(node: Apply) -> Any:
    return node.op.core_op if isinstance(node.op, Blockwise) else node.op


def _drop_unused_partials(graph: FunctionGraph, node: Apply) -> None:
    op = _core(node)
    used = [bool(graph.clients[output]) for output in node.outputs]
    wanted = tuple(name for name, live in zip(PARAMETERS, used[1:], strict=True) if live)
    if wanted and set(wanted) < set(op.wanted):
        lean = op.with_props(wanted=wanted)
        outputs = (lean if node.op is op else Blockwise(lean))(*node.inputs)
        pairs = zip(node.outputs, outputs, used, strict=True)
        graph.replace_all(
            [(old, new) for old, new, live in pairs if live], reason="unused partials"
        )


def _same_arguments(first: Sequence[TensorVariable], second: Sequence[TensorVariable]) -> bool:
    return all(
        a is b or (isinstance(a, Constant) and isinstance(b, Constant) and a.equals(b))
        for a, b in zip(first, second, strict=True)
    )


def _take_value_from_gradient(graph: FunctionGraph, node: Apply, others: Sequence[Apply]) -> None:
    value = node.outputs[0]
    for other in others:
        if (
            _core(other).wanted
            and _core(other).with_props(wanted=()) == _core(node)
            and value.type.is_super(other.outputs[0].type)
            and _same_arguments(node.inputs[:-1], other.inputs[:-1])
            # A cotangent that needs the value, as under logsumexp, forces two passes.
            and value not in ancestors(other.inputs[-1:])
        ):
            graph.replace(value, other.outputs[0], reason="value with gradient")
            return


@graph_rewriter
def fuse_value_and_gradient(graph: FunctionGraph) -> None:
    """Leave one pass for each likelihood, with only the partials that the graph uses."""

    def nodes() -> list[Apply]:
        return [node for node in graph.toposort() if isinstance(_core(node), MixtureLogp)]

    for node in nodes():
        _drop_unused_partials(graph, node)
    remaining = nodes()
    for node in remaining:
        if not _core(node).wanted and node in graph.apply_nodes:
            _take_value_from_gradient(graph, node, remaining)


# After specialisation, which frees the cotangent of a sum from the value's shape.
optdb.register("bayesops_one_pass", fuse_value_and_gradient, "fast_run", position=2.5)

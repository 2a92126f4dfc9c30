"""The Ops of the likelihood that visit only the counts that are not zero."""

from collections.abc import Mapping, Sequence

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Apply
from pytensor.tensor import TensorVariable
from scipy import sparse
from scipy.special import gammaln

from bayesops._cpu.jit import Kernel
from bayesops.ops.framework import shapes
from bayesops.ops.framework.base import FusedOp
from bayesops.ops.framework.numba_lowering import as_kernel_input
from bayesops.ops.framework.pullback import DifferentiableOp, GradientOp
from bayesops.ops.framework.shapes import Axes, padded
from bayesops.ops.mixture import layout, nonzeros
from bayesops.ops.mixture.arguments import FEATURES, LAYOUTS, SAMPLES, SOURCES
from bayesops.ops.mixture.formula import plain_logp
from bayesops.ops.mixture.sparse_counts_op import fixed_rows, require_room
from bayesops.ops.mixture.terms_op import data_terms


def _terms_of(rows: sparse.csr_array, noise: int) -> np.ndarray:
    """What `DataTerms` gives."""

    def row_sums(values: np.ndarray) -> np.ndarray:
        return sparse.csr_array((values, rows.indices, rows.indptr), rows.shape).sum(axis=1)

    terms, reads = np.zeros((rows.shape[0], layout.TERMS)), row_sums(rows.data)
    factorials = -row_sums(gammaln(rows.data + 1))
    with np.errstate(invalid="ignore"):
        factorials += gammaln(reads + 1) if noise == layout.MULTINOMIAL else 0
    terms[:, layout.FACTORIALS] = np.where(row_sums(rows.data < 0), -np.inf, factorials)
    terms[:, layout.READS], terms[:, layout.KEPT] = reads, rows.shape[1]
    terms[:, layout.POSITIVE] = 1
    return terms


def logp_over_nonzeros(
    counts: TensorVariable, given: Mapping[str, TensorVariable], noise: int, normalize: bool
) -> tuple[TensorVariable, TensorVariable]:
    """Each sample's logp, and the data's terms."""
    name, dtype = "profiles" if "profiles" in given else "offset", given["weights"].dtype
    if (rows := fixed_rows(counts)) is None:
        terms, compressed = data_terms(counts, None, None, noise, False), None
        data = counts, terms, np.empty(0, "int32"), np.empty(0)
    else:
        spans = np.stack([rows.indptr[:-1], rows.indptr[1:]], axis=1).astype("int64")
        terms = pt.constant(_terms_of(rows, noise))
        compressed = int(rows.shape[1]), int(np.diff(rows.indptr).max())
        data = spans, terms, rows.indices.astype("int32", copy=False), rows.data
    op = NonzeroLogp(
        device="cpu",
        dtype=dtype,
        noise=noise,
        takes_profiles=name == "profiles",
        normalize=normalize,
        offset_ndim=given[name].ndim,
        compressed=compressed,
    )
    floats = given["weights"], pt.atleast_2d(given[name]), given.get("exposure", pt.zeros(0))
    return op(*(value.astype("float64") for value in floats), *data).astype(dtype), terms


class _OverNonzeros(FusedOp):
    """What the value and the gradient share. All floats are float64."""

    dtype: str  # of the user's parameters, whose range the partials must fit
    noise: int
    takes_profiles: bool
    normalize: bool
    offset_ndim: int
    # The number of features and the most non-zeros in a row, or None if the counts are dense.
    compressed: tuple[int, int] | None

    def output_dtype(self, inputs: Sequence[TensorVariable]) -> str:
        return "float64"

    def check_shapes(self, given: Sequence[shapes.Shape]) -> None:
        if self.compressed:  # first in the words that a dense array would get
            dense = {name: LAYOUTS[name][0] for name in ("weights", "counts")}
            dense["profiles" if self.takes_profiles else "offset"] = padded(
                (SOURCES, FEATURES), self.offset_ndim
            )
            shapes.check_shapes(dense, [given[0], (given[3][0], self.compressed[0]), given[1]])
        super().check_shapes(given)

    def cpu_kernel(self) -> tuple[Kernel, tuple[object, ...]]:
        flags = zip((layout.WEIGHTS, layout.OFFSET, layout.EXPOSURE), self.wants(), strict=True)
        wanted = sum(bit for bit, is_wanted in flags if is_wanted)
        cotangent = [] if "cotangent" in self.input_axes() else [as_kernel_input(np.empty(0))]
        options = wanted, bool(self.compressed), self.takes_profiles, self.normalize
        return nonzeros.evaluate, (*cotangent, *options, float(np.finfo(self.dtype).max / 16))

    def wants(self) -> Sequence[bool]:
        return getattr(self, "wanted", [False] * 3)

    def rehearse(self, node: Apply) -> None:
        shapes = ([n if isinstance(n, int) else 1 for n in a] for a in self.input_axes().values())
        self.run(*map(np.ones, shapes, (value.dtype for value in node.inputs)))


class NonzeroLogp(_OverNonzeros, DifferentiableOp):
    """Takes the arrays of `nonzeros.evaluate`."""

    __props__ = (
        *("device", "dtype", "noise", "takes_profiles", "normalize", "offset_ndim", "compressed"),
    )
    differentiable_inputs = 3

    def input_axes(self) -> dict[str, Axes]:
        features = self.compressed[0] if self.compressed else FEATURES
        name = "profiles" if self.takes_profiles else "offset"
        return {
            "weights": (SAMPLES, SOURCES),
            name: padded((SOURCES, features), self.offset_ndim),
            "exposure": (0,) if self.noise == layout.MULTINOMIAL else (SAMPLES,),
            "counts": (SAMPLES, 2) if self.compressed else (SAMPLES, FEATURES),
            "terms": (SAMPLES, layout.TERMS),
            "columns": ("nonzeros",),
            "values": ("nonzeros",),
        }

    def output_axes(self) -> list[Axes]:
        return [(SAMPLES,)]

    def independent_axes(self) -> Axes:
        return (SAMPLES,)

    def has_partial(self, position: int) -> bool:
        return position < (2 if self.noise == layout.MULTINOMIAL else 3)

    def formula(self, *inputs: TensorVariable) -> list[TensorVariable]:
        weights, sources, exposure, counts, _, columns, values = inputs
        if self.compressed:
            counts = _dense_rows(counts, columns, values, *self.compressed)
        name = "profiles" if self.takes_profiles else "offset"
        given = {"weights": weights, name: sources[None], "counts": counts}
        if self.noise == layout.POISSON:
            given["exposure"] = exposure
        return [plain_logp(given, False, self.normalize)]

    def gradient_type(self) -> type[GradientOp]:
        return NonzeroGradient


class NonzeroGradient(_OverNonzeros, GradientOp):
    __props__ = (*NonzeroLogp.__props__, "wanted")
    forward_type = NonzeroLogp
    gives_value = True


def _dense_rows(
    spans: TensorVariable,
    columns: TensorVariable,
    values: TensorVariable,
    features: int,
    longest: int,
) -> TensorVariable:
    """Every row takes `longest` entries, since JAX needs shapes that the values do not decide."""
    samples = spans.type.shape[0] or spans.shape[0]
    require_room(spans.type.shape[0] or 0, features)
    counts = pt.zeros((samples, features), "float64")
    if not longest:
        return counts
    places = spans[:, :1] + np.arange(longest)
    is_own = places < spans[:, 1:]
    places = pt.where(is_own, places, 0)
    return counts[pt.arange(samples)[:, None], columns[places]].inc(is_own * values[places])

"""The launches of the mixture likelihood: all samples at once, unless memory is short."""

from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import DTypeLike

from bayesops._gpu import linalg
from bayesops._gpu.device import FULL_CARD, GROUP, Array, Matrices, Product
from bayesops._gpu.runtime import Runtime, ceil_div
from bayesops.ops.framework.on_device import Launches
from bayesops.ops.framework.shapes import Axes
from bayesops.ops.mixture.arguments import FEATURES, SAMPLES, SOURCES
from bayesops.ops.mixture.gammas import data_terms
from bayesops.ops.mixture.layout import INPUTS, MULTINOMIAL, NEGATIVE_BINOMIAL, PARAMETERS

_KERNELS = Path(__file__).with_name("kernels")
_COUNT_KINDS = {np.dtype(name): kind for kind, name in enumerate(("f8", "f4", "i8", "i4"))}
# As in kernels/common.h. A group has at most the 32 KiB of shared memory that every device offers.
_NO_DISPERSION, _KNOWN_GAMMAS, _OWN_GAMMAS = range(3)
_BLOCK = 32  # samples, which share each value that a group reads of the basis
_MOST_RANK = 16  # of a basis whose strip fits beside a block; beyond it, `linalg` multiplies
_MOST_SPAN = 2048  # genes of a tile: few enough for a thread to add up its share in float32
_STRIP = 128  # genes that `exponentiate` takes at a time
_ROW_STRIP = 4 * GROUP  # with fewer genes, `score_counts` would mostly be adding up its threads
_TEAMS = GROUP // 32  # sums over tiles that one group makes
_MOST_SCRATCH_BYTES = 2**30  # each chain has its own


class _Options(Protocol):
    """What the launches read of `OnePass`, which explains each."""

    noise: int
    takes_profiles: bool
    normalize: bool
    is_masked: bool
    offset_ndim: int
    basis_ndim: int | None
    dispersion_ndim: int | None
    fixed_dispersion: bool
    log_jacobian: bool

    def partials(self) -> list[str]: ...

    def needs_gammas(self) -> bool: ...

    def output_axes(self) -> list[Axes]: ...


def _adapt_example(op: _Options, arrays: list[np.ndarray], rng: np.random.Generator) -> None:
    inputs = dict(zip(INPUTS, arrays, strict=False))
    # One sample goes by logarithms. Unnormalised, its huge means would hide the others' errors.
    inputs["latents"][:1] += 200 if op.normalize else -2000
    inputs["counts"] = counts = rng.poisson(3.0, inputs["counts"].shape).astype(float)
    inputs["mask"] = mask = rng.random(inputs["mask"].shape) < 0.8
    fixed = inputs["dispersion"] if op.fixed_dispersion else np.empty((0, 0))
    # Read-only, as the kernel's other callers have them.
    counts.flags.writeable = mask.flags.writeable = fixed.flags.writeable = False
    (inputs["terms"],) = data_terms(counts, mask, fixed, op.noise, True)
    arrays[: len(INPUTS)] = inputs.values()


def _run(op: _Options, gpu: Runtime, *arrays: Array) -> list[Array]:
    evaluation = _Evaluation(op, gpu, *arrays)
    samples, step = evaluation.samples, evaluation.most_samples
    for first in range(0, samples, step):
        evaluation.run(first, min(step, samples - first))
    return evaluation.outputs()[-len(op.output_axes()) :]


# The example's genes need several tiles, and the last is incomplete.
LAUNCHES = Launches(_run, {}, {SAMPLES: 3, SOURCES: 5, FEATURES: 1300}, _adapt_example)


def _tiles(genes: int, groups_for_tile: int, unit: int) -> tuple[int, int]:
    """The span of a tile, in whole units and as wide as still fills a card, and their number."""
    units = min(genes * groups_for_tile // (FULL_CARD * unit), _MOST_SPAN // unit)
    span = max(units, 1) * unit
    return span, ceil_div(genes, span)


class _Evaluation:
    """The arrays of one call, under the names of the kernels' parameters, which explain them."""

    def __init__(self, op: _Options, gpu: Runtime, *arrays: Array) -> None:
        self.op, self.gpu, self.wanted = op, gpu, op.partials()
        self.inputs = inputs = dict(zip((*INPUTS, "cotangent"), arrays, strict=False))
        self.samples, self.sources = inputs["weights"].shape
        self.genes, self.real = inputs["counts"].shape[1], inputs["weights"].dtype
        self.noise = _NO_DISPERSION
        if op.noise == NEGATIVE_BINOMIAL:
            self.noise = _OWN_GAMMAS if op.needs_gammas() else _KNOWN_GAMMAS
        self.renormalises = op.is_masked and (op.noise == MULTINOMIAL or op.log_jacobian)

        self.rank = rank = inputs["basis"].shape[1]
        self.tiled_rank = rank if rank <= _MOST_RANK else 0
        # The partials that `linalg` makes from the logits' cotangents.
        factors = ("basis",) if self.tiled_rank else ("latents", "basis") if rank else ()
        self.from_logits = [name for name in factors if name in self.wanted]
        self.tiles_latents = bool(self.tiled_rank) and "latents" in self.wanted
        self.pulls_back = bool(self.from_logits) or self.tiles_latents or "offset" in self.wanted
        # If not, one sample's exponentials and sums serve for all.
        self.samples_differ = bool(rank) or op.offset_ndim == 3 or self.renormalises

        groups_for_tile = ceil_div(self.samples, _BLOCK) * self.sources
        self.span, self.tiles = _tiles(self.genes, groups_for_tile, _STRIP)
        self.row_span, self.row_tiles = _tiles(self.genes, self.samples, _ROW_STRIP)
        self._allocate_outputs()
        self._allocate_scratch()

    def _allocate_outputs(self) -> None:
        gpu, op = self.gpu, self.op
        new = gpu.empty if self.samples else lambda shape, dtype: linalg.zeros(gpu, shape, dtype)
        self.logp = gpu.empty((self.samples,), self.real)
        is_shared = {"offset": op.offset_ndim < 3, "dispersion": op.dispersion_ndim != 2}
        self.over_samples = [name for name in is_shared if name in self.wanted and is_shared[name]]
        in_float64 = {"offset", *self.over_samples}  # they are added to, by batch or by kernel
        self.partials = {
            name: new(self.inputs[name].shape, "f8" if name in in_float64 else self.real)
            for name in self.wanted
        }

    def _allocate_scratch(self) -> None:
        gpu, real, sources, genes = self.gpu, self.real, self.sources, self.genes
        parts = sources * self.tiles
        per_sample: dict[str, tuple[int, DTypeLike]] = {
            "powers": (sources * genes * self.samples_differ, real),
            "total_parts": (parts, "f8"),
            "kept_parts": (parts * self.renormalises, "f8"),
            "gains": (sources, real),
            "divisors": (sources, real),
            "kept_shares": (sources * self.renormalises, real),
            "by_mixture": (genes * self.pulls_back, real),
            "by_dispersion": (genes * ("dispersion" in self.over_samples), real),
            "logp_parts": (self.row_tiles, "f8"),
            "exposure_parts": (self.row_tiles * ("exposure" in self.wanted), "f8"),
            "dot_parts": (sources * self.row_tiles * bool(self.wanted), "f8"),
            "slopes": (sources * self.pulls_back, real),
            "troubled": (bool(sources * genes), "i8"),
            "latent_parts": (parts * self.tiled_rank * self.tiles_latents, "f8"),
        }
        per_block = {
            "by_offset": sources * genes * ("offset" in self.over_samples),
            "work": 3 * (sources + genes),
        }
        sizes = [n * np.dtype(dtype).itemsize for n, dtype in per_sample.values()]
        sizes += [ceil_div(8 * n, _BLOCK) for n in per_block.values()]
        # Half of the memory is left for the products and sums that follow.
        rows = int(min(gpu.memory.spare() // 2, _MOST_SCRATCH_BYTES) / max(sum(sizes), 1))
        rows = min(rows, int(gpu.device.largest_buffer / max(*sizes, 1)))
        self.most_samples = rows = max(min(rows - rows % _BLOCK or rows, self.samples), 1)
        blocks = ceil_div(rows, _BLOCK)
        self.scratch = {name: gpu.empty((rows, n), kind) for name, (n, kind) in per_sample.items()}
        self.scratch |= {name: gpu.empty((blocks, n), "f8") for name, n in per_block.items()}
        if not self.samples_differ:
            self.scratch["powers"] = gpu.empty((1, sources * genes), real)

    def _arguments(self, first: int, samples: int) -> dict[str, Array | int | None]:
        op, inputs, sources, genes = self.op, self.inputs, self.sources, self.genes
        partials = {
            f"by_{name}": self.partials.get(name)
            for name in PARAMETERS
            if name not in self.over_samples
        }
        arrays = {
            "offset": None if op.takes_profiles else inputs["offset"],
            "profiles": inputs["offset"] if op.takes_profiles else None,
            "exposure": None if op.noise == MULTINOMIAL else inputs["exposure"],
            "mask": inputs["mask"] if op.is_masked else None,
            "cotangent": inputs["cotangent"] if self.wanted else None,
            "by_logits": self.scratch["powers"] if self.from_logits else None,
            "out": self.logp,
        }
        numbers = {
            "first": first,
            "samples": samples,
            "distinct_samples": samples if self.samples_differ else 1,
            "sources": sources,
            "genes": genes,
            "rank": self.rank,
            "tiled_rank": self.tiled_rank,
            "has_products": self.rank > self.tiled_rank,
            "powers_sample": sources * genes * self.samples_differ,
            "offset_sample": sources * genes * (op.offset_ndim > 2),
            "offset_source": genes * (op.offset_ndim > 1),
            "basis_source": self.rank * genes * (op.basis_ndim == 3),
            "dispersion_sample": genes * (op.dispersion_ndim == 2),
            "dispersion_gene": bool(op.dispersion_ndim),
            "count_kind": _COUNT_KINDS[inputs["counts"].dtype],
            "log_jacobian": op.log_jacobian,
            "normalize": op.normalize,
            "span": self.span,
            "tiles": self.tiles,
            "row_span": self.row_span,
            "row_tiles": self.row_tiles,
        }
        return {**inputs, **self.scratch, **partials, **arrays, **numbers}

    def run(self, first: int, samples: int) -> None:
        arguments, blocks = self._arguments(first, samples), ceil_div(samples, _BLOCK)

        def launch(file: str, kernel: str, groups: int, **macros: int) -> None:
            kernels = self.gpu.kernels(_KERNELS / f"{file}.cu", self.real, **macros)
            kernels.launch_by_name(kernel, groups, arguments)

        if self.sources * self.genes:
            parts, teams = self.sources * self.tiles, ceil_div(samples * self.sources, _TEAMS)
            if self.rank > self.tiled_rank:
                self._multiply("logits", first, samples)
            launch("exponentials", "exponentiate", (blocks if self.samples_differ else 1) * parts)
            launch("exponentials", "find_gains", teams)
            launch("likelihood", "score_counts", samples * self.row_tiles, NOISE=self.noise)
            launch("likelihood", "find_slopes", teams, NOISE=self.noise)
            if self.pulls_back:
                launch("pull_back", "pull_back", blocks * parts)
            if self.tiles_latents:
                latents = samples * self.sources * self.rank
                launch("pull_back", "sum_latents", ceil_div(latents, _TEAMS))
        launch("log_space", "in_log_space", blocks, NOISE=self.noise)

        for name in self.from_logits:
            self._multiply(name, first, samples)
        for name in self.over_samples:
            terms, out = self.scratch[f"by_{name}"], self.partials[name]
            if out.size:
                rows = (blocks if name == "offset" else samples) * terms.shape[1] // out.size
                folded = Array(terms.buffer, (1, rows, out.size), terms.dtype)
                linalg.sum_rows(self.gpu, folded, out, first > 0)

    def outputs(self) -> list[Array]:
        partials = [
            self.partials.get(name)
            or self.gpu.empty((0,) * len(self.inputs[name].shape), self.real)
            for name in PARAMETERS
        ]
        narrowed = (
            p if p.dtype == self.real else linalg.copy(self.gpu, p, self.real) for p in partials
        )
        return [*narrowed, self.logp]

    def _multiply(self, target: str, first: int, samples: int) -> None:
        """logits = latents @ basis, or the partial of either factor."""
        (bases, rank, genes), sources = self.inputs["basis"].shape, self.sources
        # With a basis for each source, a source's rows lie `bases` apart.
        rows = samples * sources // max(bases, 1)
        logits = Matrices(self.scratch["powers"], bases * genes, 1, genes)
        latents = Matrices(self.inputs["latents"], bases * rank, 1, rank, first * sources * rank)
        basis = Matrices(self.inputs["basis"], genes, 1, rank * genes)
        if target == "logits":
            product = Product(latents, basis, logits, rows, genes, rank, bases)
        elif target == "latents":
            out = latents._replace(array=self.partials[target])
            product = Product(logits, basis.T, out, rows, rank, genes, bases)
        else:
            out = basis._replace(array=self.partials[target])
            product = Product(latents.T, logits, out, rank, genes, rows, bases, first > 0)
        linalg.multiply(self.gpu, product)

"""The launches of the mixture likelihood: all samples at once, unless memory is short."""

import math
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import DTypeLike

from bayesops._gpu import linalg
from bayesops._gpu.device import FULL_CARD, GROUP, Array, Matrices, Product
from bayesops._gpu.runtime import Runtime, ceil_div, groups_for
from bayesops.ops.framework.on_device import Launches
from bayesops.ops.framework.shapes import Axes
from bayesops.ops.mixture.arguments import FEATURES, SAMPLES, SOURCES
from bayesops.ops.mixture.gammas import data_terms
from bayesops.ops.mixture.layout import INPUTS, MULTINOMIAL, NEGATIVE_BINOMIAL, PARAMETERS

_SOURCE = Path(__file__).with_name("kernel.cu")
_COUNT_KINDS = {np.dtype(name): kind for kind, name in enumerate(("f8", "f4", "i8", "i4"))}
# As in kernel.cu: its phases, and the values of NOISE.
_TOTALS, _SLOPES, _PULL_BACK = 1, 2, 4
_NO_DISPERSION, _KNOWN_GAMMAS, _OWN_GAMMAS = range(3)
POOL_BYTES = 29_696  # with the scratch for sums, inside the 32 KiB that every device has
_PRODUCTS_ABOVE_RANK = 32  # beyond it, a matrix product is the faster way to the logits
_NARROWEST_SPAN = 16  # with so many sources that fewer genes fit, all goes by logarithms
_LARGEST_BLOCK = 64  # samples; a group takes them one after another, so more would idle the card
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


class _Evaluation:
    """The arrays of one call. See kernel.cu for what the scratch arrays hold."""

    def __init__(self, op: _Options, gpu: Runtime, *arrays: Array) -> None:
        self.op, self.gpu, self.wanted = op, gpu, op.partials()
        self.inputs = inputs = dict(zip((*INPUTS, "cotangent"), arrays, strict=False))
        self.latents, self.basis = inputs["latents"], inputs["basis"]
        self.samples, self.sources = inputs["weights"].shape
        self.genes, self.real = inputs["counts"].shape[1], inputs["weights"].dtype
        self.exposure = None if op.noise == MULTINOMIAL else inputs["exposure"]
        self.mask = inputs["mask"] if op.is_masked else None
        self.renormalises = op.is_masked and (op.noise == MULTINOMIAL or op.log_jacobian)
        noise = _NO_DISPERSION
        if op.noise == NEGATIVE_BINOMIAL:
            noise = _OWN_GAMMAS if op.needs_gammas() else _KNOWN_GAMMAS
        self.kernels = gpu.kernels(_SOURCE, self.real, NOISE=noise, POOL_BYTES=POOL_BYTES)

        rank = self.basis.shape[1]
        self.by_products = rank > _PRODUCTS_ABOVE_RANK
        self.rank = 0 if self.by_products else rank
        # Of a source's moments: its plain sum, and one for each row of the basis.
        self.columns = 1 + self.rank * ("latents" in self.wanted)
        # The partials that are products with the logits' cotangents.
        factors = ("latents", "basis") if self.by_products else ("basis",) if rank else ()
        self.from_logits = [name for name in factors if name in self.wanted]
        self._cut_up(rows_of_genes=self.sources + 1 + op.needs_gammas())
        self._allocate()

    def _cut_up(self, rows_of_genes: int) -> None:
        """Choose the `span` of genes and the `block` of samples that a group takes."""
        fitting = (POOL_BYTES // self.real.itemsize - 2 * self.sources) // rows_of_genes
        self.fits_pool = fitting >= _NARROWEST_SPAN and self.sources * self.genes > 0
        if not self.fits_pool or self.genes <= fitting:
            self.span = max(self.genes, 1)
        else:
            filling = max(self.samples * self.genes // FULL_CARD // GROUP, 1) * GROUP
            self.span = min(fitting - fitting % _NARROWEST_SPAN, filling, 4 * GROUP)
        self.tiles = max(ceil_div(self.genes, self.span), 1)
        # A block's sums for the offset should move fewer bytes than its counts do.
        least = math.ceil(1.5 * self.sources) if "offset" in self.wanted else 1
        filling = self.samples * self.tiles // FULL_CARD
        self.block = max(min(max(filling, least), _LARGEST_BLOCK), 1)

    def _allocate(self) -> None:
        gpu, op, wanted, sources, genes = self.gpu, self.op, self.wanted, self.sources, self.genes
        new = gpu.empty if self.samples else lambda shape, dtype: linalg.zeros(gpu, shape, dtype)
        self.logp = gpu.empty((self.samples,), self.real)
        # The kernels sum these two in float64, by the block or into a sample's own row.
        is_own = {"offset": op.offset_ndim == 3, "dispersion": op.dispersion_ndim == 2}
        self.partials = {
            name: new(self.inputs[name].shape, "f8" if name in is_own else self.real)
            for name in wanted
        }
        self.by_blocks = [name for name in is_own if name in wanted and not is_own[name]]

        moments = self.tiles * sources * self.columns
        per_sample: dict[str, tuple[int, DTypeLike]] = {
            "totals": (moments, "f8"),
            "dots": (moments * bool(wanted), "f8"),
            "kept_totals": (self.tiles * sources * self.renormalises, "f8"),
            "sums": (2 * self.tiles, "f8"),
            "troubled": (1, "i8"),
            "logits": (sources * genes * bool(self.by_products or self.from_logits), self.real),
        }
        per_block = {
            "offset": sources * genes * ("offset" in self.by_blocks),
            "dispersion": genes * ("dispersion" in self.by_blocks),
            "work": 3 * (sources + genes),
        }
        sizes = [n * np.dtype(dtype).itemsize * self.block for n, dtype in per_sample.values()]
        sizes += [8 * n for n in per_block.values()]
        # Half of the memory is left for the products and sums that follow.
        blocks = min(gpu.memory.spare() // 2, _MOST_SCRATCH_BYTES) // sum(sizes)
        blocks = min(blocks, gpu.device.largest_buffer // max(sizes))
        blocks = max(min(blocks, ceil_div(self.samples, self.block)), 1)
        self.most_samples = rows = blocks * self.block
        self.scratch = {name: gpu.empty((rows, n), kind) for name, (n, kind) in per_sample.items()}
        self.scratch |= {name: gpu.empty((blocks, n), "f8") for name, n in per_block.items()}

    def _shared_arguments(self, first: int, samples: int) -> tuple[Array | int | None, ...]:
        """What `likelihood` and `in_log_space` both begin with."""
        op, inputs, sources, genes = self.op, self.inputs, self.sources, self.genes
        return (
            *(inputs[name] for name in ("weights", "offset", "latents", "basis")),
            self.scratch["logits"] if self.by_products else None,
            *(inputs["dispersion"], self.exposure, inputs["counts"], self.mask, inputs["terms"]),
            inputs["cotangent"] if self.wanted else None,
            *map(self._sums_for, ("offset", "dispersion")),
            self.scratch["logits"] if self.from_logits else None,
            *(first, samples, self.block, sources, genes, self.rank),
            # Steps are zero along an axis that an input does not have.
            *(sources * genes * (op.offset_ndim > 2), genes * (op.offset_ndim > 1)),
            self.rank * genes * (op.basis_ndim == 3),
            *(genes * (op.dispersion_ndim == 2), bool(op.dispersion_ndim)),
            *(_COUNT_KINDS[inputs["counts"].dtype], op.log_jacobian, op.takes_profiles),
            *(op.normalize, self.columns),
        )

    def _sums_for(self, name: str) -> Array | None:
        return self.scratch[name] if name in self.by_blocks else self.partials.get(name)

    def run(self, first: int, samples: int) -> None:
        kernels, scratch, inputs = self.kernels, self.scratch, self.inputs
        shared, blocks = self._shared_arguments(first, samples), ceil_div(samples, self.block)
        moments = [scratch[name] for name in ("totals", "dots", "sums")]
        results = [self.logp, *map(self.partials.get, ("weights", "latents", "exposure"))]
        troubled = scratch["troubled"] if self.fits_pool else None
        kept_totals = scratch["kept_totals"] if self.renormalises else None

        def launch(phases: int) -> None:
            own = (troubled, kept_totals, *moments, self.span, self.tiles, phases)
            kernels.likelihood(blocks * self.tiles, *shared, *own)

        if self.by_products:
            self._multiply("logits", first, samples)
        if self.fits_pool:
            for phases in (
                (_TOTALS, _SLOPES) if self.tiles > 1 else (_TOTALS | _SLOPES | _PULL_BACK,)
            ):
                launch(phases)
            kernels.finish(
                groups_for(samples * self.sources * self.columns),
                *(inputs["weights"], self.exposure, inputs["terms"], inputs.get("cotangent")),
                *(*moments, troubled, *results, first, samples, self.sources, self.columns),
                *(self.tiles, self.op.log_jacobian, self.op.is_masked, self.op.normalize),
            )
            if self.tiles > 1 and (self.from_logits or {"offset", "dispersion"} & {*self.wanted}):
                launch(_PULL_BACK)
        else:
            for name in ("offset", "dispersion"):
                if (sums := self._sums_for(name)) and (name in self.by_blocks or first == 0):
                    linalg.clear(self.gpu, sums)
        kernels.in_log_space(blocks, *shared, troubled, scratch["work"], *results)

        for name in self.from_logits:
            self._multiply(name, first, samples)
        for name in self.by_blocks:
            terms, out = scratch[name], self.partials[name]
            if out.size:
                shape = (1, blocks * terms.shape[1] // out.size, out.size)
                linalg.sum_rows(self.gpu, Array(terms.buffer, shape, terms.dtype), out, first > 0)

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
        (bases, rank, genes), sources = self.basis.shape, self.sources
        # With a basis for each source, a source's rows lie `bases` apart.
        rows = samples * sources // max(bases, 1)
        logits = Matrices(self.scratch["logits"], bases * genes, 1, genes)
        latents = Matrices(self.latents, bases * rank, 1, rank, first * sources * rank)
        basis = Matrices(self.basis, genes, 1, rank * genes)
        if target == "logits":
            product = Product(latents, basis, logits, rows, genes, rank, bases)
        elif target == "latents":
            out = latents._replace(array=self.partials[target])
            product = Product(logits, basis.T, out, rows, rank, genes, bases)
        else:
            out = basis._replace(array=self.partials[target])
            product = Product(latents.T, logits, out, rank, genes, rows, bases, first > 0)
        linalg.multiply(self.gpu, product)

"""The launches of the mixture likelihood: all samples at once, unless memory is short."""

from pathlib import Path
from typing import Any

import numpy as np

from bayesops._gpu import linalg
from bayesops._gpu.device import FULL_CARD, GROUP, Array, Matrices, Product
from bayesops._gpu.runtime import Runtime, ceil_div, groups_for
from bayesops.ops.mixture.layout import PARAMETERS

_SOURCE = Path(__file__).with_name("kernel.cu")
_COUNT_KINDS = {np.dtype(name): kind for kind, name in enumerate(("f8", "f4", "i8", "i4"))}
_MOST_GENES_PER_THREAD = 8
EXAMPLE_LENGTHS = {"S": 3, "J": 2, "G": GROUP + 11}  # two tiles, the second incomplete


def adapt_example(op: Any, arrays: list[np.ndarray], rng: np.random.Generator) -> None:
    arrays[0] = rng.poisson(3.0, arrays[0].shape)


def run(op: Any, gpu: Runtime, counts: Array, *others: Array) -> list[Array]:
    evaluation = _Evaluation(op, gpu, counts, *others)
    samples, step = counts.shape[0], evaluation.most_samples
    for first in range(0, samples, step):
        evaluation.run(first, min(step, samples - first))
    return evaluation.outputs


class _Evaluation:
    """The arrays of one call. See kernel.cu for what the scratch arrays hold."""

    def __init__(self, op: Any, gpu: Runtime, counts: Array, *others: Array) -> None:
        *parameters, cotangent = others
        weights, offset, self.latents, self.basis, dispersion, self.exposure = parameters
        self.op, self.gpu, self.counts, self.weights = op, gpu, counts, weights
        self.cotangent = cotangent if op.wanted else None
        (samples, genes), sources, real = counts.shape, weights.shape[1], weights.dtype
        self.kernels = gpu.kernels(_SOURCE, real, OVERDISPERSED=op.dispersion_ndim is not None)

        # Tiles shrink until there are enough of them to fill a card.
        per_thread = min(max(counts.size // (FULL_CARD * GROUP), 1), _MOST_GENES_PER_THREAD)
        self.tile = GROUP * per_thread
        self.tiles = ceil_div(genes, self.tile)
        # Each with its steps, which are zero along an axis that it does not have.
        self.offset = (offset, sources * genes * (op.offset_ndim > 2), genes * (op.offset_ndim > 1))
        self.dispersion = (dispersion, genes * (op.dispersion_ndim == 2), bool(op.dispersion_ndim))

        new = gpu.empty if samples else lambda shape, dtype: linalg.zeros(gpu, shape, dtype)
        self.outputs = [gpu.empty((samples,), real)]
        for name, value in zip(PARAMETERS, parameters, strict=True):
            shape = value.shape if name in op.wanted else (0,) * len(value.shape)
            self.outputs.append(new(shape, real))
        self.partials = {name: self.outputs[1 + PARAMETERS.index(name)] for name in op.wanted}
        self._allocate_scratch()

    def _allocate_scratch(self) -> None:
        (samples, genes), sources, wanted = self.counts.shape, self.weights.shape[1], self.partials
        self.has_products = self.basis.shape[1] > 0
        self.shares_offset = "offset" in wanted and self.op.offset_ndim < 3
        lengths = {
            "tile_totals": 2 * sources * self.tiles,
            "profiles": 3 * sources,
            "sums": (2 + sources) * self.tiles,
            "slopes": sources + 1,
            "levels": genes * bool(wanted),
            "pulls": genes * bool(wanted),
            "by_dispersion": genes * ("dispersion" in wanted),
        }
        logits = sources * genes * (self.has_products or self.shares_offset)
        sizes = [logits * self.weights.dtype.itemsize, *(8 * n for n in lengths.values())]
        # Half of the memory is left for the products and sums that follow.
        fitting = self.gpu.memory.spare() // (2 * sum(sizes))
        fitting = min(fitting, self.gpu.device.largest_buffer // max(sizes))
        self.most_samples = rows = max(min(samples, fitting), 1)
        self.logits = self.gpu.empty((rows, logits), self.weights.dtype)
        self.scratch = {name: self.gpu.empty((rows, n), "f8") for name, n in lengths.items()}

    def run(self, first: int, samples: int) -> None:
        kernels, scratch, partials, op = self.kernels, self.scratch, self.partials, self.op
        sources, genes, tiles = self.weights.shape[1], self.counts.shape[1], self.tiles
        sizes = (first, sources, genes, self.tile, tiles)
        products = self.logits if self.has_products else None
        logits = (*self.offset, products)
        slope_factors = (scratch["levels"], scratch["pulls"])

        if self.has_products:
            self._multiply("logits", first, samples)
        distinct = sources * (samples if self.has_products or op.offset_ndim > 2 else 1)
        kernels.softmax_tiles(distinct * tiles, *logits, scratch["tile_totals"], *sizes)
        kernels.softmax_rows(
            *(groups_for(samples * sources), scratch["tile_totals"], distinct, self.weights),
            *(scratch["profiles"], first, samples, sources, tiles),
        )
        kernels.likelihood_tiles(
            *(samples * tiles, self.counts, _COUNT_KINDS[self.counts.dtype], *logits),
            *(scratch["profiles"], *self.dispersion, self.exposure, op.log_jacobian),
            *(*slope_factors, scratch["by_dispersion"], scratch["sums"], *sizes),
        )
        kernels.likelihood_rows(
            *(groups_for(samples * (sources + 1)), scratch["sums"], self.weights, self.exposure),
            *(self.cotangent, op.log_jacobian, self.outputs[0], partials.get("weights")),
            *(partials.get("exposure"), scratch["slopes"], first, samples, sources, genes, tiles),
        )
        if partials.keys() <= {"weights", "exposure"}:
            return
        kernels.pull_back(
            *(samples * tiles, *logits, scratch["profiles"], self.weights, *slope_factors),
            *(scratch["slopes"], self.logits),
            None if self.shares_offset else partials.get("offset"),
            scratch["by_dispersion"],
            partials.get("dispersion") if op.dispersion_ndim == 2 else None,
            *sizes,
        )
        for name in ("latents", "basis"):
            if name in partials:
                self._multiply(name, first, samples)
        if self.shares_offset:
            self._sum_samples(self.logits, partials["offset"], first, samples)
        if "dispersion" in partials and op.dispersion_ndim < 2:
            self._sum_samples(scratch["by_dispersion"], partials["dispersion"], first, samples)

    def _sum_samples(self, terms: Array, out: Array, first: int, samples: int) -> None:
        if out.size:
            shape = (1, samples * terms.shape[1] // out.size, out.size)
            linalg.sum_rows(self.gpu, Array(terms.buffer, shape, terms.dtype), out, first > 0)

    def _multiply(self, target: str, first: int, samples: int) -> None:
        """logits = latents @ basis, or the partial of either factor."""
        (bases, rank, genes), sources = self.basis.shape, self.weights.shape[1]
        # With a basis for each source, a source's rows lie `bases` apart.
        rows = samples * sources // max(bases, 1)
        logits = Matrices(self.logits, bases * genes, 1, genes)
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

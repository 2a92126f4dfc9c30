"""The arrays that the stages of the CPU kernel share, and how work is cut up.

Throughout the kernels, s is a sample, i its place in a block, j a source, g a gene and c a count.
w is the mixture, and u the derivative of logp with respect to it. A *partial* is the derivative of
logp with respect to an input, times the cotangent of logp.

Samples go through the stages a *block* at a time, and their genes a *tile* at a time. Blocks add
up to *chunks*, which are what threads share out.
"""

import math
from typing import NamedTuple

import numpy as np

from bayesops._cpu.arrays import view
from bayesops._cpu.parts import by_precision, inlined
from bayesops._cpu.simd import REGISTER

# Profiles that are given as probabilities take the offset's place.
PARAMETERS = ("weights", "offset", "latents", "basis", "dispersion", "exposure")
WEIGHTS, OFFSET, LATENTS, BASIS, DISPERSION, EXPOSURE = (1 << i for i in range(len(PARAMETERS)))
INPUTS = (*PARAMETERS, "counts", "mask", "terms")

MULTINOMIAL, POISSON, NEGATIVE_BINOMIAL = range(3)  # the noise models

# The columns of the data's terms, which has a row for each sample. Masked cells count in none.
FACTORIALS = 0  # the terms of the counts alone; -inf if one is negative
GAMMAS = 1  # the sum of lgamma(count + r) - lgamma(r), if the dispersion is fixed
SATURATED = 2  # logp if each mean were its count; only for float32
READS = 3  # the sum of the counts
POSITIVE = 4  # 0 if a fixed dispersion is not positive, else 1
KEPT = 5  # the number of genes that the mask keeps
TERMS = 6

TILE = 512  # genes that a stage finishes while they are in the first-level cache
PAIR = 2 * REGISTER  # lanes for loops that need many registers
GROUP = 4  # samples whose products share registers
# A product keeps GROUP times this many registers of sums. AVX-512 has 32 registers, and AVX2 16.
SUMS_PER_ROW = 4 if REGISTER == 8 else 2
BLAS_ABOVE_RANK = 40  # BLAS repacks its factors, which only a high rank repays
PRODUCTS_FROM_SOURCES = 4  # with this many common profiles, a block is mixed as one product
_MOST_CHUNKS = 32  # on threads, each chunk has its own copy of the shared partials


class Limits(NamedTuple):
    """Inside these, nothing in the vector path overflows or loses digits to underflow."""

    least_scale: float  # of an exposure, or of the share of w that a mask keeps
    largest: float  # weight, sum of w, exposure or dispersion
    widest_total: float  # of a source's exp(logits), and its reciprocal
    steepest: float  # u; a larger one means reads where sources may have underflowed
    floor: float  # added to w, so that a zero count at w = 0 needs no special case


DOUBLE_LIMITS = Limits(1e-30, 1e30, 1e90, 1e120, 1e-200)
SINGLE_LIMITS = Limits(1e-6, 1e12, 1e12, 1e14, 1e-30)

limits_for = by_precision(inlined(lambda: DOUBLE_LIMITS), inlined(lambda: SINGLE_LIMITS))


class Problem(NamedTuple):
    """The kernel's arguments. An absent array is empty."""

    weights: np.ndarray
    offset: np.ndarray  # the logarithms of given profiles, unless those are common
    profiles: np.ndarray  # as they were given; used only if `takes_profiles`
    latents: np.ndarray
    basis: np.ndarray
    dispersion: np.ndarray
    exposure: np.ndarray
    counts: np.ndarray
    mask: np.ndarray
    terms: np.ndarray
    cotangent: np.ndarray
    wanted: int  # a bit for each partial
    noise: int
    needs_gammas: bool  # or else the terms have them
    log_jacobian: bool
    takes_profiles: bool  # in place of an offset
    normalize: bool  # whether each source is divided by its total
    is_masked: bool
    common_profiles: bool  # every sample has the same profiles
    by_products: bool  # and there are many of them


class Results(NamedTuple):
    """The partials, and the value."""

    weights: np.ndarray
    offset: np.ndarray
    latents: np.ndarray
    basis: np.ndarray
    dispersion: np.ndarray
    exposure: np.ndarray
    logp: np.ndarray


class Block(NamedTuple):
    """Scratch for a few samples. Rows of genes are padded to whole vectors, with profiles of zero.

    w is the sum over j of gain[j] * profiles[j], where a gain is a weight over its profile's total.
    The partial of source j's logits is profiles[j] * (gain[j] * u - baseline[j]). Without
    `normalize` a gain is the weight itself, and the baseline is zero.
    """

    profiles: np.ndarray  # (J, samples or 1, G): exp(logits)
    common: np.ndarray  # the same memory as a matrix, which is (J, G) for common profiles
    totals: np.ndarray  # (J, samples or 1): their sums
    u: np.ndarray  # (samples, G)
    dots: np.ndarray  # (samples, J): of u with each profile
    in_range: np.ndarray  # (samples,): whether the vector path served it
    gain: np.ndarray  # (J, samples)
    baseline: np.ndarray  # (J, samples)
    basis: np.ndarray  # a copy with padded rows, unless BLAS reads it
    latents: np.ndarray  # (J, samples, K)
    latents_partial: np.ndarray  # (J, samples, K)
    dispersion_table: np.ndarray  # (rows of gammas.py, G)
    dispersion_slope: np.ndarray  # (G,): dispersion times the partial's mean-dependent part
    tile: np.ndarray  # what noise.py keeps of one tile
    logs: np.ndarray  # (J + 2, G), for the log-space path
    log_totals: np.ndarray  # (J,), likewise
    ranks: np.ndarray  # of each basis, without the rows of zeros that pad it


@inlined
def at(array: np.ndarray, axis: int, index: int) -> int:
    """The index to use on an axis that may be shared."""
    return index if array.shape[axis] > 1 else 0


@inlined
def profile_row(problem: Problem, i: int) -> int:
    """Where a block keeps the profiles of the sample in place i."""
    return 0 if problem.common_profiles else i


@inlined
def divisor(problem: Problem, block: Block, j: int, i: int) -> float:
    """What source j's exp(logits) are divided by, for the sample in place i."""
    return block.totals[j, profile_row(problem, i)] if problem.normalize else 1.0


@inlined
def keep_finite(partial: np.ndarray, steepest: float) -> None:
    """The true slope at a weight or profile of zero can overflow."""
    slopes = view(partial, (partial.size,))
    for n in range(len(slopes)):
        if abs(slopes[n]) > steepest:
            slopes[n] = math.copysign(steepest, slopes[n])


def samples_per_chunk(samples: int, sources: int, rank: int) -> int:
    """Shared partials are summed chunk by chunk, so threads can keep the order of the sums."""
    by_blas = rank > BLAS_ABOVE_RANK
    fewest = 48 if by_blas or (rank == 0 and sources >= PRODUCTS_FROM_SOURCES) else 24
    chunks = 1
    while chunks < _MOST_CHUNKS and samples >= 2 * chunks * fewest:
        chunks *= 2
    size = max(math.ceil(samples / chunks), 1)
    return size if by_blas else GROUP * math.ceil(size / GROUP)

"""The arrays that the stages of the CPU kernel share, and how work is cut up."""

from typing import NamedTuple

import numpy as np

from bayesops._cpu.jit import subroutine
from bayesops._cpu.simd import REGISTER

PARAMETERS = ("weights", "offset", "latents", "basis", "dispersion", "exposure")
WEIGHTS, OFFSET, LATENTS, BASIS, DISPERSION, EXPOSURE = (1 << i for i in range(len(PARAMETERS)))

TILE = 512  # genes that a stage finishes while they are in the first-level cache
PAIR = 2 * REGISTER  # lanes for loops that need many registers
GROUP = 4  # samples whose products share registers
BLAS_ABOVE_RANK = 40
# Inside these bounds nothing in the vector path overflows or loses digits to underflow.
SMALLEST, LARGEST = 1e-30, 1e30

# Stages neither allocate nor keep arrays, so they go without reference counts. They are inlined,
# since a call would copy the tuples below, some 200 words, and cost a quarter of the time.
stage = subroutine(_nrt=False, forceinline=True)


class Problem(NamedTuple):
    counts: np.ndarray
    weights: np.ndarray
    offset: np.ndarray
    latents: np.ndarray
    basis: np.ndarray
    dispersion: np.ndarray
    exposure: np.ndarray
    cotangent: np.ndarray
    wanted: int
    overdispersed: bool
    log_jacobian: bool
    common_profiles: bool  # every sample has the same profiles


class Results(NamedTuple):
    logp: np.ndarray
    weights: np.ndarray
    offset: np.ndarray
    latents: np.ndarray
    basis: np.ndarray
    dispersion: np.ndarray
    exposure: np.ndarray


class Block(NamedTuple):
    """Scratch for a few samples. u is the derivative of logp with respect to the mixture w.

    The cotangent of source j's logits is profiles[j] * (gain[j] * u - baseline[j]).
    Rows of genes are padded to whole vectors, with profiles of zero.
    """

    profiles: np.ndarray  # (J, samples or 1, G): exp(logits)
    totals: np.ndarray  # (J, samples or 1): their sums
    u: np.ndarray  # (samples, G)
    gain: np.ndarray  # (J, samples)
    baseline: np.ndarray  # (J, samples)
    latents: np.ndarray  # (J, samples, K)
    latents_partial: np.ndarray  # (J, samples, K)
    dispersion_table: np.ndarray  # (columns of noise.py, G)
    dispersion_slope: np.ndarray  # (G,): dispersion times the partial's mean-dependent part
    tile: np.ndarray  # what noise.py keeps of one tile
    logs: np.ndarray  # (J + 1, G), touched by the log-space path only
    ranks: np.ndarray  # of each basis, without the rows of zeros that pad it


@stage
def at(array: np.ndarray, axis: int, index: int) -> int:
    """The index to use on an axis that may be shared."""
    return index if array.shape[axis] > 1 else 0


def samples_per_slab(samples: int, rank: int) -> int:
    """Shared partials are summed slab by slab, so threads can keep the order of the sums."""
    least = 48 if rank > BLAS_ABOVE_RANK else 24
    slabs = 1
    while slabs < 32 and samples >= 2 * slabs * least:
        slabs *= 2
    size = max(-(-samples // slabs), 1)
    return size if rank > BLAS_ABOVE_RANK else -(-size // GROUP) * GROUP

"""Leave out the cells that a mask marks False.

A masked cell gets a count and a mean of zero, so it has no terms and its u is zero. The multinomial
and the log-determinant use w / W in place of w, where W is the sum of w over the kept cells. That
adds a multiple of log W to logp, and the same amount to u in every kept cell.
"""

import numpy as np

from bayesops._cpu.lanes import Lanes
from bayesops._cpu.parts import deferred, inlined
from bayesops._cpu.simd import fma, lanewise, load, load_whole, total, vectors_for
from bayesops.ops.mixture.layout import (
    KEPT,
    MULTINOMIAL,
    READS,
    TILE,
    Block,
    Problem,
    profile_row,
)


@lanewise
def _where_kept(kept: Lanes, value: Lanes) -> Lanes:
    return (kept > 0.0).select(value, 0.0)


@inlined
def kept_counts(counts: np.ndarray, mask: np.ndarray, s: int, g: int, like: Lanes) -> Lanes:
    """A vector of counts from gene g on, with zero in masked cells. The mask may be absent."""
    c = load(counts, (s, g), like)
    return _where_kept(load(mask, (s, g), like), c) if len(mask) else c


@inlined
def leave_out(problem: Problem, s: int, g: int, c: Lanes, other: Lanes) -> tuple[Lanes, Lanes]:
    """Two vectors for the genes from g on, with zero in masked cells.

    In a loop that waits for its divisions this costs little, where a pass of its own would not.
    """
    kept = load(problem.mask, (s, g), c)
    return _where_kept(kept, c), _where_kept(kept, other)


@inlined
def conditioning_power(problem: Problem, s: int) -> float:
    """How many times logp subtracts log W."""
    power = 0.0
    if problem.is_masked and problem.noise == MULTINOMIAL:
        power += problem.terms[s, READS]
    if problem.is_masked and problem.log_jacobian:
        power += problem.terms[s, KEPT]
    return power


@inlined
def _kept_sum(x: np.ndarray, y: np.ndarray, a: float, b: float, mask: np.ndarray) -> float:
    """The sum of a x + b y over the kept cells. Two rows share the cost of reading the mask."""
    zero, result = vectors_for(x)[2], 0.0
    for start in range(0, len(x), TILE):  # float32 would lose digits in longer sums
        running = zero
        for g in range(start, min(start + TILE, len(x)), len(zero)):
            mixed = fma(load_whole(x, g, zero), a, load_whole(y, g, zero) * b)
            running += _where_kept(load(mask, g, zero), mixed)
        result += total(running)
    return result


@deferred
def kept_share(problem: Problem, block: Block, s: int, i: int) -> float:
    """W, for sample s in place i of the block."""
    if problem.by_products:
        return _kept_sum(block.u[i], block.u[i], 1.0, 0.0, problem.mask[s])
    row, sources, share = profile_row(problem, i), len(block.profiles), 0.0
    for j in range(0, sources, 2):
        k = min(j + 1, sources - 1)
        first, second = block.profiles[j, row], block.profiles[k, row]
        other_gain = block.gain[k, i] if k > j else 0.0
        share += _kept_sum(first, second, block.gain[j, i], other_gain, problem.mask[s])
    return share

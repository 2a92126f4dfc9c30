"""Profiles that are given as probabilities, and differ between samples.

Their logarithms serve as the offset. But the offset's partial is zero where a profile is zero, and
the profile's own is not, so that one is computed here.
"""

import numpy as np

from bayesops._cpu import special
from bayesops._cpu.arrays import view
from bayesops._cpu.lanes import Lanes
from bayesops._cpu.parts import deferred
from bayesops._cpu.simd import WIDE, fma, lanewise, load, load_whole, store, vectors_for
from bayesops.ops.mixture.layout import Block, Problem, at


@deferred
def logarithms(profiles: np.ndarray, out: np.ndarray) -> None:
    values, logs = view(profiles, (out.size,)), view(out, (out.size,))
    for n in range(0, len(values), WIDE):
        store(logs, n, special.log(load(values, n, WIDE)))


@lanewise
def finite_exp(x: Lanes) -> Lanes:
    """Capped just short of overflow, so that its product with zero is zero."""
    return special.fast_exp(x.at_most(88.0 if x.is_single else 709.0))


@deferred
def add_partial(problem: Problem, block: Block, out: np.ndarray, s: int, i: int) -> None:
    """Add exp(latents @ basis) * (gain * u - baseline), for sample s in place i of the block."""
    zero = vectors_for(block.u)[2]
    for j in range(len(block.profiles)):
        b, sample, source = at(problem.basis, 0, j), at(out, 0, s), at(out, 1, j)
        for g in range(0, out.shape[2], len(zero)):
            slope = fma(load_whole(block.u, (i, g), zero), block.gain[j, i], -block.baseline[j, i])
            if block.ranks[b]:
                product = zero
                for k in range(block.ranks[b]):
                    loading = load(problem.basis, (b, k, g), zero)
                    product = fma(loading, block.latents[j, i, k], product)
                slope *= finite_exp(product)
            store(out, (sample, source, g), load(out, (sample, source, g), zero) + slope)

"""The CPU kernel of the mixture likelihood: value and partials, a block of samples at a time."""

import math
from typing import Any

import numpy as np
from numba.extending import overload

from bayesops._cpu.blas import multiply
from bayesops._cpu.jit import kernel, subroutine
from bayesops._cpu.simd import WIDE
from bayesops.ops.mixture import layout, memo, noise, products
from bayesops.ops.mixture.layout import (
    BASIS,
    BLAS_ABOVE_RANK,
    DISPERSION,
    EXPOSURE,
    GROUP,
    LARGEST,
    LATENTS,
    OFFSET,
    SMALLEST,
    WEIGHTS,
    Block,
    Problem,
    Results,
    at,
    stage,
)
from bayesops.ops.mixture.log_space import mixture_terms_in_log_space

_BLAS_BLOCK = 96  # samples; fewer would repack the basis too often
_samples_per_slab = subroutine(layout.samples_per_slab)


def _as_dtype_of(array: np.ndarray, like: np.ndarray) -> np.ndarray:
    raise NotImplementedError("compiled code only")


@overload(_as_dtype_of, strict=False)
def _compiled_as_dtype_of(array: Any, like: Any) -> Any:
    if array.dtype == like.dtype:
        return lambda array, like: array
    return lambda array, like: array.astype(like.dtype)


@stage
def _forget_sample(problem: Problem, block: Block, i: int) -> None:
    """An impossible sample has no gradient."""
    block.gain[:, i], block.baseline[:, i], block.u[i] = 0.0, 0.0, 0.0
    if not problem.common_profiles:
        block.profiles[:, i] = 0.0


@stage
def _sample(
    problem: Problem, block: Block, out: Results, s: int, i: int, dispersion_summary: Any
) -> float:
    """Sample s's logp and its own partials, from its profiles in place i of the block."""
    positive, dispersion_sum, dispersion_print = dispersion_summary
    row = 0 if problem.common_profiles else i
    possible, ordinary = True, True
    for j in range(len(block.profiles)):
        weight, normaliser = problem.weights[s, j], block.totals[j, row]
        block.gain[j, i], block.baseline[j, i] = weight / normaliser, 0.0
        possible &= not weight < 0
        ordinary &= weight < LARGEST and SMALLEST**3 < normaliser < LARGEST**3
    if problem.overdispersed:
        possible &= positive and not problem.exposure[s] < 0
        ordinary &= dispersion_sum < LARGEST and SMALLEST < problem.exposure[s] < LARGEST
    if not possible:
        return -np.inf

    logp, fingerprint = noise.mixture_terms(problem, block, s, i)
    ordinary &= logp == logp
    fixed_dispersion = problem.overdispersed and not problem.wanted & DISPERSION
    fingerprint = memo.absorb(fingerprint, problem.overdispersed)
    if fixed_dispersion:
        fingerprint ^= dispersion_print
    # A fingerprint says nothing about counts that are not finite.
    fixed_terms = memo.recall(fingerprint) if ordinary else np.nan
    if fixed_terms != fixed_terms:
        fixed_terms = noise.factorial_terms(problem, s)
        if fixed_terms == -np.inf:
            return -np.inf
        if fixed_dispersion:
            fixed_terms += noise.gamma_terms(problem, block, s, out.dispersion, -1)
        if ordinary:
            memo.remember(fingerprint, fixed_terms)

    if not ordinary:
        logp = mixture_terms_in_log_space(problem, block, out, s, i)
        if logp == -np.inf:
            return logp
    elif problem.wanted:
        _finish_partials(problem, block, out, s, i, row)
    if problem.overdispersed and not fixed_dispersion:
        target = at(out.dispersion, 0, s) if problem.wanted & DISPERSION else -1
        logp += noise.gamma_terms(problem, block, s, out.dispersion, target)
    if problem.log_jacobian:
        logp += math.log(problem.counts.shape[1]) / 2
    return logp + fixed_terms


@stage
def _finish_partials(
    problem: Problem, block: Block, out: Results, s: int, i: int, row: int
) -> None:
    scale, through_mixture = problem.cotangent[s], 0.0
    for j in range(len(block.profiles)):
        slope = block.baseline[j, i] / block.totals[j, row]
        through_mixture += slope * problem.weights[s, j]
        if problem.wanted & WEIGHTS:
            out.weights[s, j] = scale * slope
        block.gain[j, i] *= scale
        block.baseline[j, i] = block.gain[j, i] * slope
    if problem.wanted & EXPOSURE:
        # The mean is exposure times w; the log-determinant depends on w alone.
        genes = problem.counts.shape[1] if problem.log_jacobian else 0
        out.exposure[s] = scale * (through_mixture - genes) / problem.exposure[s]


@subroutine
def _for_basis(array: np.ndarray, basis: np.ndarray, b: int, columns: int) -> np.ndarray:
    """The rows of a (J, samples, n) array that go with basis b, as a matrix."""
    rows = array.shape[0] * array.shape[1] // len(basis)
    return array.reshape(len(basis), rows, array.shape[2])[b, :, :columns]


@subroutine(_nrt=True)  # or it would inherit its caller's lack of reference counts
def _logits_by_blas(basis: np.ndarray, block: Block) -> None:
    for b in range(len(basis)):
        latents = _for_basis(block.latents, basis, b, basis.shape[1])
        logits = _for_basis(block.profiles, basis, b, basis.shape[2])
        multiply(logits, latents, basis[b], False, False, False)


@subroutine(_nrt=True)
def _partials_by_blas(basis: np.ndarray, block: Block, by_basis: np.ndarray, wanted: int) -> None:
    _, rank, genes = basis.shape
    for b in range(len(basis)):
        cotangents = _for_basis(block.profiles, basis, b, genes)
        if wanted & LATENTS:
            partial = _for_basis(block.latents_partial, basis, b, rank)
            multiply(partial, cotangents, basis[b], False, True, False)
        if wanted & BASIS:
            latents = _for_basis(block.latents, basis, b, rank)
            multiply(by_basis[b], latents, cotangents, True, False, True)


@stage
def _block(
    problem: Problem, block: Block, out: Results, first: int, count: int, dispersion_summary: Any
) -> None:
    sources, _, rank = block.latents.shape
    by_blas = rank > BLAS_ABOVE_RANK
    if not problem.common_profiles:
        for j in range(sources):
            for i in range(block.latents.shape[1]):
                for k in range(rank):
                    block.latents[j, i, k] = problem.latents[first + i, j, k] if i < count else 0.0
                    block.latents_partial[j, i, k] = 0.0
        if by_blas:
            _logits_by_blas(problem.basis, block)
            products.exponentiate(problem, block, first, count)
        else:
            products.multiply_and_exponentiate(problem, block, first)

    for i in range(count):
        if len(problem.dispersion) > 1:
            table = block.dispersion_table
            dispersion_summary = noise.read_dispersion(problem.dispersion, first + i, table)
        out.logp[first + i] = _sample(problem, block, out, first + i, i, dispersion_summary)
        if out.logp[first + i] == -np.inf:
            _forget_sample(problem, block, i)

    if problem.common_profiles:
        if problem.wanted & OFFSET:
            products.pull_back_common(block, out.offset, count)
    elif problem.wanted & (OFFSET | LATENTS | BASIS):
        products.pull_back(problem, block, out, first, count, not by_blas)
        if by_blas:
            _partials_by_blas(problem.basis, block, out.basis, problem.wanted)
        for i in range(count if problem.wanted & LATENTS else 0):
            for j in range(sources):
                for k in range(rank):
                    out.latents[first + i, j, k] = block.latents_partial[j, i, k]


@subroutine
def _accumulate(into: np.ndarray, part: int, addend: np.ndarray) -> None:
    """Add to the `part`-th stretch of that length, and leave zeros in `addend`."""
    stretch = into.reshape(-1)[part * addend.size :]
    for n in range(addend.size):
        stretch[n] += addend[n]
        addend[n] = 0.0


@subroutine
def _aligned(shape: tuple[int, int, int]) -> np.ndarray:
    """Scratch that starts on a cache line."""
    size = shape[0] * shape[1] * shape[2]
    memory = np.empty(size + 8)
    skip = -np.int64(memory.ctypes.data) % 64 // 8
    return memory[skip : skip + size].reshape(shape)


@subroutine
def _allocate_block(problem: Problem, samples: int) -> Block:
    genes, sources, rank = problem.counts.shape[1], problem.weights.shape[1], problem.basis.shape[1]
    padded = -(-genes // WIDE) * WIDE
    rows = 1 if problem.common_profiles else samples
    return Block(
        _aligned((sources, rows, padded)),
        np.empty((sources, rows)),
        _aligned((1, samples, padded))[0],
        np.empty((sources, samples)),
        np.empty((sources, samples)),
        np.empty((sources, samples, rank)),
        np.empty((sources, samples, rank)),
        _aligned((1, noise.TABLE_ROWS, padded if problem.overdispersed else 0))[0],
        _aligned((1, 1, padded))[0, 0],
        _aligned((1, 1, noise.TILE_SCRATCH))[0, 0],
        np.empty((sources + 1, genes)),
        np.zeros(max(len(problem.basis), 1), np.int64),  # an absent basis has rank 0
    )


@subroutine
def _zeros(wanted: int, shape: tuple[int, int, int], copies: int) -> np.ndarray:
    return np.zeros((copies * shape[0], shape[1], shape[2]) if wanted else (0, 0, 0))


@subroutine(inline="always")  # or LLVM would optimise the whole kernel once more
def _evaluate(problem: Problem, given_slab: int) -> Results:
    (samples, genes), rank, wanted = problem.counts.shape, problem.basis.shape[1], problem.wanted
    slab = given_slab or _samples_per_slab(samples, rank)
    slabs = -(-samples // slab)
    size = -(-slab // -(-slab // _BLAS_BLOCK)) if rank > BLAS_ABOVE_RANK else GROUP
    block = _allocate_block(problem, size)
    products.find_ranks(problem.basis, block.ranks)
    dispersion_summary = (True, 1.0, np.uint64(0))
    if len(problem.dispersion) == 1:
        dispersion_summary = noise.read_dispersion(problem.dispersion, 0, block.dispersion_table)
    if problem.common_profiles:
        products.common_softmax(problem.offset, block)

    dispersion_shape = (len(problem.dispersion), genes) if wanted & DISPERSION else (0, 0)
    out = Results(
        np.empty(samples),
        np.zeros(problem.weights.shape if wanted & WEIGHTS else (0, 0)),
        _zeros(wanted & OFFSET, problem.offset.shape, 1),
        _zeros(wanted & LATENTS, problem.latents.shape, 1),
        _zeros(wanted & BASIS, problem.basis.shape, 1),
        np.zeros(dispersion_shape),
        np.zeros(samples if wanted & EXPOSURE else 0),
    )
    # `out` takes the shared partials of one slab, and these the sum or the stack of them.
    copies = slabs if given_slab else 1
    shared_offset, shared_dispersion = len(out.offset) == 1, len(out.dispersion) == 1
    scalar_dispersion = shared_dispersion and problem.dispersion.shape[1] == 1
    offset = _zeros(1, out.offset.shape, copies) if shared_offset else out.offset
    basis = _zeros(1, out.basis.shape, copies)
    dispersion = out.dispersion
    if shared_dispersion:
        dispersion = np.zeros((copies, problem.dispersion.shape[1]))

    for number in range(slabs):
        stop = min((number + 1) * slab, samples)
        for first in range(number * slab, stop, size):
            _block(problem, block, out, first, min(size, stop - first), dispersion_summary)
        part = number if given_slab else 0
        _accumulate(basis, part, out.basis.reshape(-1))
        if shared_offset:
            _accumulate(offset, part, out.offset.reshape(-1))
        if scalar_dispersion:
            dispersion[part, 0] += out.dispersion.sum()
            out.dispersion[:] = 0.0
        elif shared_dispersion:
            _accumulate(dispersion, part, out.dispersion.reshape(-1))
    return Results(out.logp, out.weights, offset, out.latents, basis, dispersion, out.exposure)


@stage
def _keep_finite(slopes: np.ndarray, steepest: float) -> None:
    """The true slope at a zero weight can overflow."""
    for n, slope in enumerate(slopes):
        if abs(slope) > steepest:
            slopes[n] = math.copysign(steepest, slope)


@kernel
def evaluate(
    counts: np.ndarray,
    weights: np.ndarray,
    offset: np.ndarray,
    latents: np.ndarray,
    basis: np.ndarray,
    dispersion: np.ndarray,
    exposure: np.ndarray,
    cotangent: np.ndarray,
    wanted: int,
    overdispersed: bool,
    log_jacobian: bool,
    slab: int,
) -> tuple[np.ndarray, ...]:
    """The Op's outputs, computed in float64. `wanted` has a bit for each partial.

    Given a `slab` size, it stacks the shared partials of the slabs instead of adding them.
    """
    double = np.empty(0)
    problem = Problem(
        counts,
        _as_dtype_of(weights, double),
        _as_dtype_of(offset, double),
        _as_dtype_of(latents, double),
        _as_dtype_of(basis, double),
        _as_dtype_of(dispersion, double),
        _as_dtype_of(exposure, double),
        _as_dtype_of(cotangent, double),
        wanted,
        overdispersed,
        log_jacobian,
        len(offset) == 1 and basis.shape[1] == 0,
    )
    out = _evaluate(problem, slab)
    _keep_finite(out.weights.reshape(-1), np.finfo(weights.dtype).max / 16)
    return (
        _as_dtype_of(out.logp, weights),
        _as_dtype_of(out.weights, weights),
        _as_dtype_of(out.offset, weights),
        _as_dtype_of(out.latents, weights),
        _as_dtype_of(out.basis, weights),
        _as_dtype_of(out.dispersion, weights),
        _as_dtype_of(out.exposure, weights),
    )

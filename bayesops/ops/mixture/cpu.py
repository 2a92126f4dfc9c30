"""The CPU kernel of the mixture likelihood: value and partials, a block of samples at a time.

A block gets its profiles (common.py or products.py), then each sample's logp and u (noise.py), and
then the partials, from the same module as the profiles. layout.py defines the terms.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
from numba import types
from numpy.typing import DTypeLike

from bayesops._cpu.arrays import empty, view, zeros
from bayesops._cpu.blas import multiply
from bayesops._cpu.jit import Kernel, kernel
from bayesops._cpu.parts import allocating, by_precision, by_type, deferred, inlined
from bayesops._cpu.simd import vectors_for
from bayesops.ops.mixture import common, gammas, layout, noise, products, profiles
from bayesops.ops.mixture.layout import (
    BASIS,
    BLAS_ABOVE_RANK,
    DISPERSION,
    EXPOSURE,
    FACTORIALS,
    GAMMAS,
    GROUP,
    KEPT,
    LATENTS,
    MULTINOMIAL,
    NEGATIVE_BINOMIAL,
    OFFSET,
    PRODUCTS_FROM_SOURCES,
    READS,
    SATURATED,
    WEIGHTS,
    Block,
    Problem,
    Results,
    at,
    divisor,
    keep_finite,
    limits_for,
    profile_row,
)
from bayesops.ops.mixture.log_space import mixture_terms_in_log_space

_BLAS_BLOCK = 96  # samples; fewer would repack the basis too often
_BLOCK_BYTES = 400_000  # of u for common profiles; it stays in the second-level cache
_samples_per_chunk = inlined(layout.samples_per_chunk)


class _Sums(NamedTuple):
    """The shared partials over all chunks, in float64: their sum, or the stack of them."""

    offset: np.ndarray  # empty if the results' own is complete as it stands
    basis: np.ndarray
    dispersion: np.ndarray  # (1 or chunks, G or 1), or empty unless samples share a dispersion
    are_stacked: bool


def _conversion(array: types.Array, like: types.Array) -> Callable[..., np.ndarray]:
    if array.dtype == like.dtype:
        return lambda array, like: array
    return lambda array, like: array.astype(like.dtype)


_as_dtype_of = by_type(_conversion, allocates=True)


@deferred
def _forget_sample(problem: Problem, block: Block, i: int) -> None:
    """An impossible sample has no gradient."""
    block.gain[:, i], block.baseline[:, i], block.u[i] = 0.0, 0.0, 0.0
    if not problem.common_profiles:
        block.profiles[:, i] = 0.0


@inlined
def _add_gammas(problem: Problem, block: Block, out: Results, s: int) -> float:
    partial, scale = block.dispersion_slope[:0], 0.0
    if problem.wanted & DISPERSION:
        partial, scale = out.dispersion[at(out.dispersion, 0, s)], problem.cotangent[s]
    table, slopes = block.dispersion_table, block.dispersion_slope
    return gammas.gamma_terms(problem.counts, problem.mask, s, table, slopes, partial, scale)


# The float32 kernel is only given problems whose terms are complete.
_gamma_terms = by_precision(_add_gammas, inlined(lambda problem, block, out, s: np.nan))


@inlined
def _sample(
    problem: Problem, block: Block, out: Results, s: int, i: int, dispersion_sum: float
) -> float:
    """Sample s's logp, from its profiles and gains in place i of the block."""
    row, terms, limits = profile_row(problem, i), problem.terms[s], limits_for(block.u)
    possible, in_range, w_sum = terms[FACTORIALS] != -np.inf, True, 0.0
    for j in range(len(block.profiles)):
        weight, total = problem.weights[s, j], block.totals[j, row]
        possible &= not weight < 0
        in_range &= weight < limits.largest and total < limits.widest_total
        in_range &= total > 1 / limits.widest_total or not problem.normalize
        w_sum += weight if problem.normalize else weight * total
    in_range &= w_sum < limits.largest
    if problem.noise != MULTINOMIAL:
        possible &= not dispersion_sum < 0 and not problem.exposure[s] < 0
        in_range &= dispersion_sum < limits.largest
        in_range &= limits.least_scale < problem.exposure[s] < limits.largest
    block.in_range[i] = False
    if not possible:
        return -np.inf

    logp = noise.mixture_terms(problem, block, s, i, w_sum)
    block.in_range[i] = in_range and not math.isnan(logp)
    if block.in_range[i] and block.u.itemsize == 4:
        return logp + terms[SATURATED]
    if not block.in_range[i]:
        logp = mixture_terms_in_log_space(problem, block, out, s, i)
        if logp == -np.inf:
            return logp
    if problem.log_jacobian:
        logp += math.log(max(terms[KEPT], 1.0)) / 2
    if problem.needs_gammas:
        return logp + terms[FACTORIALS] + _gamma_terms(block.u, problem, block, out, s)
    return logp + terms[FACTORIALS] + terms[GAMMAS]


@inlined
def _finish_partials(problem: Problem, block: Block, out: Results, s: int, i: int) -> None:
    """From the `dots`: the partials of the weights and the exposure, and the baselines."""
    scale, u_dot_w = problem.cotangent[s], 0.0
    # The deviance lowers u by the reads. That is the true u only if a mask renormalises w.
    is_lowered = block.u.itemsize == 4 and problem.noise == MULTINOMIAL and not problem.is_masked
    lowered_by = problem.terms[s, READS] if is_lowered else 0.0
    for j in range(len(block.profiles)):
        slope = block.dots[i, j] / divisor(problem, block, j, i)
        u_dot_w += slope * problem.weights[s, j]
        if problem.wanted & WEIGHTS:
            out.weights[s, j] = scale * (slope + lowered_by)
        block.gain[j, i] *= scale
        block.baseline[j, i] = block.gain[j, i] * slope if problem.normalize else 0.0
    if problem.wanted & EXPOSURE:
        # The mean is exposure times w, but the log-determinant depends on w alone. It adds 1 for
        # each gene to u . w, unless a mask renormalises w.
        if problem.log_jacobian and not problem.is_masked:
            u_dot_w -= problem.counts.shape[1]
        out.exposure[s] = scale * u_dot_w / problem.exposure[s]


@allocating
def _for_basis(array: np.ndarray, basis: np.ndarray, b: int, columns: int) -> np.ndarray:
    """The rows of a (J, samples, n) array that go with basis b, as a matrix."""
    rows = array.shape[0] * array.shape[1] // len(basis)
    return array.reshape(len(basis), rows, array.shape[2])[b, :, :columns]


@deferred(allocates=True)
def _logits_by_blas(basis: np.ndarray, block: Block) -> None:
    for b in range(len(basis)):
        latents = _for_basis(block.latents, basis, b, basis.shape[1])
        logits = _for_basis(block.profiles, basis, b, basis.shape[2])
        multiply(logits, latents, basis[b], False, False, False)


@deferred(allocates=True)
def _partials_by_blas(basis: np.ndarray, block: Block, by_basis: np.ndarray, wanted: int) -> None:
    _, rank, genes = basis.shape
    for b in range(len(basis)):
        by_logits = _for_basis(block.profiles, basis, b, genes)
        if wanted & LATENTS:
            partial = _for_basis(block.latents_partial, basis, b, rank)
            multiply(partial, by_logits, basis[b], False, True, False)
        if wanted & BASIS:
            latents = _for_basis(block.latents, basis, b, rank)
            multiply(by_basis[b], latents, by_logits, True, False, True)


@deferred
def _own_profiles(problem: Problem, block: Block, first: int, count: int) -> None:
    """Fill the profiles and their totals, for `count` samples from `first` on."""
    sources, places, rank = block.latents.shape
    for j in range(sources):
        for i in range(places):
            for k in range(rank):
                block.latents[j, i, k] = problem.latents[first + i, j, k] if i < count else 0.0
                block.latents_partial[j, i, k] = 0.0
    if rank > BLAS_ABOVE_RANK:
        _logits_by_blas(problem.basis, block)
        products.exponentiate(problem, block, first, count)
    else:
        products.multiply_and_exponentiate(problem, block, first)


@deferred
def _own_partials(problem: Problem, block: Block, out: Results, first: int, count: int) -> None:
    """The partials of what `_own_profiles` reads."""
    sources, _, rank = block.latents.shape
    if problem.takes_profiles and problem.wanted & OFFSET:
        for i in range(count):
            if block.in_range[i]:
                profiles.add_partial(problem, block, out.offset, first + i, i)
    products.pull_back(problem, block, out, first, count, rank <= BLAS_ABOVE_RANK)
    if rank > BLAS_ABOVE_RANK:
        _partials_by_blas(problem.basis, block, out.basis, problem.wanted)
    if problem.wanted & LATENTS:
        for i in range(count):
            for j in range(sources):
                for k in range(rank):
                    out.latents[first + i, j, k] = block.latents_partial[j, i, k]


@inlined
def _block(
    problem: Problem, block: Block, out: Results, first: int, count: int, dispersion_sum: float
) -> None:
    if not problem.common_profiles:
        _own_profiles(problem, block, first, count)
    for i in range(count):
        for j in range(len(block.profiles)):
            block.gain[j, i] = problem.weights[first + i, j] / divisor(problem, block, j, i)
            block.dots[i, j] = 0.0
    if problem.by_products:
        common.mix(block, count)
    for i in range(count):
        if len(problem.dispersion) > 1:
            table = block.dispersion_table
            dispersion_sum = gammas.read_dispersion(problem.dispersion, first + i, table)
        out.logp[first + i] = _sample(problem, block, out, first + i, i, dispersion_sum)
        if out.logp[first + i] == -np.inf:
            _forget_sample(problem, block, i)
    if not problem.wanted:
        return

    if problem.by_products:
        common.find_dots(block, count)
    for i in range(count):
        if block.in_range[i]:
            _finish_partials(problem, block, out, first + i, i)
    if problem.common_profiles:
        if problem.wanted & OFFSET:
            common.pull_back(block, out.offset, count, problem.takes_profiles)
    elif problem.wanted & (OFFSET | LATENTS | BASIS):
        _own_partials(problem, block, out, first, count)


@inlined
def _accumulate(into: np.ndarray, part: int, addend: np.ndarray) -> None:
    """Add to the `part`-th stretch of that length, and leave zeros in `addend`."""
    stretch, flat = view(into, (into.size,))[part * addend.size :], view(addend, (addend.size,))
    for n in range(len(flat)):
        stretch[n] += flat[n]
        flat[n] = 0.0


@deferred
def _end_chunk(out: Results, sums: _Sums, number: int) -> None:
    part = number if sums.are_stacked else 0
    _accumulate(sums.basis, part, out.basis)
    if sums.offset.size:
        _accumulate(sums.offset, part, out.offset)
    if sums.dispersion.shape[1] == 1:
        of_chunk = 0.0
        for g in range(out.dispersion.shape[1]):
            of_chunk += out.dispersion[0, g]
            out.dispersion[0, g] = 0.0
        sums.dispersion[part, 0] += of_chunk
    elif sums.dispersion.size:
        _accumulate(sums.dispersion, part, out.dispersion)


@deferred
def _fill(problem: Problem, block: Block, out: Results, sums: _Sums, chunk: int) -> None:
    """`out` takes the shared partials of one chunk at a time."""
    samples, size, dispersion_sum = len(out.logp), len(block.u), 1.0
    if len(problem.basis):
        products.read_basis(problem.basis, block)
    if len(problem.dispersion) == 1:
        dispersion_sum = gammas.read_dispersion(problem.dispersion, 0, block.dispersion_table)
    if problem.common_profiles and problem.takes_profiles:
        common.read_profiles(problem.profiles, block)
    elif problem.common_profiles:
        common.read_offset(problem.offset, block, problem.normalize)
    for start in range(0, samples, chunk):
        stop = min(start + chunk, samples)
        for first in range(start, stop, size):
            _block(problem, block, out, first, min(size, stop - first), dispersion_sum)
        if sums.offset.size or sums.basis.size or sums.dispersion.size:
            _end_chunk(out, sums, start // chunk)


@allocating
def _allocate_block(problem: Problem, samples: int) -> Block:
    genes, sources, rank = problem.counts.shape[1], problem.weights.shape[1], problem.basis.shape[1]
    like = problem.weights
    padded = genes + -genes % len(vectors_for(like)[2])
    rows = 1 if problem.common_profiles else samples
    memory = empty((sources, rows, padded), like.dtype)
    table_length = padded if problem.noise == NEGATIVE_BINOMIAL else 0
    copied_rank = rank if rank <= BLAS_ABOVE_RANK else 0
    return Block(
        profiles=memory,
        common=view(memory, (sources * rows, padded)),
        totals=empty((sources, rows), np.float64),
        u=empty((samples, padded), like.dtype),
        dots=empty((samples, sources), np.float64),
        in_range=empty((samples,), np.bool_),
        gain=zeros((sources, samples), like.dtype),
        baseline=empty((sources, samples), np.float64),
        basis=empty((len(problem.basis), copied_rank, padded), like.dtype),
        latents=empty((sources, samples, rank), like.dtype),
        latents_partial=empty((sources, samples, rank), like.dtype),
        dispersion_table=empty((gammas.TABLE_ROWS, table_length), like.dtype),
        dispersion_slope=empty((padded,), like.dtype),
        tile=empty((noise.TILE_SCRATCH,), like.dtype),
        logs=empty((sources + 2, genes), np.float64),
        log_totals=empty((sources,), np.float64),
        ranks=zeros((max(len(problem.basis), 1),), np.int64),  # an absent basis has rank 0
    )


@allocating
def _zeros(wanted: int, like: np.ndarray, copies: int, dtype: DTypeLike) -> np.ndarray:
    first, second, third = like.shape
    return zeros((copies * first, second, third) if wanted else (0, 0, 0), dtype)


@inlined
def _equal_share(items: int, most: int) -> int:
    """The size of the fewest equal parts with at most `most` items in each."""
    parts = math.ceil(items / most)
    return math.ceil(items / parts)


@inlined
def _samples_per_block(chunk: int, rank: int, row_bytes: int, by_products: bool) -> int:
    if rank > BLAS_ABOVE_RANK:
        return _equal_share(chunk, _BLAS_BLOCK)
    if not by_products:
        return GROUP
    fitting = max(_BLOCK_BYTES // (row_bytes + 1), 2 * GROUP)
    return GROUP * math.ceil(_equal_share(chunk, fitting) / GROUP)


@allocating
def _evaluate(problem: Problem, given_chunk: int) -> Results:
    (samples, genes), rank, wanted = problem.counts.shape, problem.basis.shape[1], problem.wanted
    like = problem.weights
    chunk = given_chunk or _samples_per_chunk(samples, like.shape[1], rank)
    size = _samples_per_block(chunk, rank, genes * like.itemsize, problem.by_products)
    out = Results(
        zeros(like.shape if wanted & WEIGHTS else (0, 0), np.float64),
        _zeros(wanted & OFFSET, problem.offset, 1, like.dtype),
        _zeros(wanted & LATENTS, problem.latents, 1, like.dtype),
        _zeros(wanted & BASIS, problem.basis, 1, like.dtype),
        zeros((len(problem.dispersion), genes) if wanted & DISPERSION else (0, 0), np.float64),
        zeros((samples if wanted & EXPOSURE else 0,), np.float64),
        empty((samples,), np.float64),
    )
    copies = math.ceil(samples / chunk) if given_chunk else 1
    sums_offset = len(out.offset) == 1 and samples > chunk
    sums_dispersion = len(out.dispersion) == 1
    sums = _Sums(
        _zeros(int(sums_offset), out.offset, copies, np.float64),
        _zeros(1, out.basis, copies, np.float64),
        zeros((copies, problem.dispersion.shape[1]) if sums_dispersion else (0, 0), np.float64),
        given_chunk != 0,
    )
    _fill(problem, _allocate_block(problem, size), out, sums, chunk)
    offset = _as_dtype_of(sums.offset, like) if sums_offset else out.offset
    dispersion = sums.dispersion if sums_dispersion else out.dispersion
    return Results(out.weights, offset, out.latents, sums.basis, dispersion, out.exposure, out.logp)


@cache
def likelihood_kernel(precision: str) -> Kernel:
    """The kernel that computes in this dtype. Its outputs have that of the weights."""
    dtype = np.dtype(precision).type

    @kernel
    def evaluate(
        weights: np.ndarray,
        offset: np.ndarray,
        latents: np.ndarray,
        basis: np.ndarray,
        dispersion: np.ndarray,
        exposure: np.ndarray,
        counts: np.ndarray,
        mask: np.ndarray,
        terms: np.ndarray,
        cotangent: np.ndarray,
        wanted: int,
        noise_model: int,
        needs_gammas: bool,
        log_jacobian: bool,
        takes_profiles: bool,
        normalize: bool,
        chunk: int,
    ) -> tuple[np.ndarray, ...]:
        """The partials, each of which has a bit in `wanted`, and then logp.

        Given a `chunk` size, it stacks the shared partials of the chunks instead of adding them.
        """
        like = empty((0,), dtype)
        common_profiles = len(offset) == 1 and basis.shape[1] == 0
        by_products = common_profiles and weights.shape[1] >= PRODUCTS_FROM_SOURCES
        given = logits = _as_dtype_of(offset, like)
        if takes_profiles and not common_profiles:
            logs = empty(given.shape, dtype)
            profiles.logarithms(given, logs)
            logits = logs
        problem = Problem(
            weights=_as_dtype_of(weights, like),
            offset=logits,
            profiles=given,
            latents=_as_dtype_of(latents, like),
            basis=_as_dtype_of(basis, like),
            dispersion=_as_dtype_of(dispersion, like),
            exposure=_as_dtype_of(exposure, like),
            counts=counts,
            mask=mask,
            terms=terms,
            cotangent=_as_dtype_of(cotangent, like),
            wanted=wanted,
            noise=noise_model,
            needs_gammas=needs_gammas,
            log_jacobian=log_jacobian,
            takes_profiles=takes_profiles,
            normalize=normalize,
            is_masked=len(mask) > 0,
            common_profiles=common_profiles,
            by_products=by_products,
        )
        out, steepest = _evaluate(problem, chunk), np.finfo(weights.dtype).max / 16
        keep_finite(out.weights, steepest)
        if takes_profiles:
            keep_finite(out.offset, steepest)
        return (
            _as_dtype_of(out.weights, weights),
            _as_dtype_of(out.offset, weights),
            _as_dtype_of(out.latents, weights),
            _as_dtype_of(out.basis, weights),
            _as_dtype_of(out.dispersion, weights),
            _as_dtype_of(out.exposure, weights),
            _as_dtype_of(out.logp, weights),
        )

    return evaluate

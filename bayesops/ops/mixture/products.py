"""From latents to profiles and back, in register tiles. At low rank this beats BLAS."""

import numpy as np

from bayesops._cpu.lanes import Lanes
from bayesops._cpu.parts import deferred, inlined
from bayesops._cpu.simd import (
    fma,
    load,
    load_padded,
    load_whole,
    store,
    store_whole,
    total,
    vectors_for,
)
from bayesops._cpu.special import fast_exp
from bayesops.ops.mixture.layout import (
    BASIS,
    GROUP,
    LATENTS,
    OFFSET,
    SUMS_PER_ROW,
    TILE,
    Block,
    Problem,
    Results,
    at,
)

type _Group = tuple[Lanes, Lanes, Lanes, Lanes]  # a vector for each of GROUP samples


@inlined
def _offset(problem: Problem, s: int, j: int, g: int) -> Lanes:
    offset, pair = problem.offset, vectors_for(problem.offset)[1]
    return load_padded(offset, (min(s, len(offset) - 1), at(offset, 1, j), g), pair, -np.inf)


@deferred
def read_basis(basis: np.ndarray, block: Block) -> None:
    """Fill `basis` and `ranks`. Sources that differ in rank need not pay for the rows of zeros."""
    wide = vectors_for(basis)[2]
    for b in range(len(basis)):
        for k in range(block.basis.shape[1]):
            for g in range(0, block.basis.shape[2], len(wide)):
                store_whole(block.basis, (b, k, g), load(basis, (b, k, g), wide))
        for k in range(basis.shape[1]):
            for g in range(basis.shape[2]):
                if basis[b, k, g] != 0:
                    block.ranks[b] = k + 1
                    break


@inlined
def multiply_and_exponentiate(problem: Problem, block: Block, first: int) -> None:
    """The profiles and their totals, for GROUP samples."""
    basis, z, (sources, _, genes) = block.basis, block.latents, block.profiles.shape
    block.totals[:], pair = 0.0, vectors_for(basis)[1]
    for start in range(0, genes, TILE):
        for j in range(sources):
            source = at(basis, 0, j)
            rank = block.ranks[source]
            same_for_all = rank == 0 and len(problem.offset) == 1
            t0 = t1 = t2 = t3 = pair
            for g in range(start, min(start + TILE, genes), len(pair)):
                a = b = c = d = _offset(problem, first, j, g)
                if len(problem.offset) > 1:
                    b, c = _offset(problem, first + 1, j, g), _offset(problem, first + 2, j, g)
                    d = _offset(problem, first + 3, j, g)
                for k in range(rank):
                    column = load_whole(basis, (source, k, g), pair)
                    a, b = fma(column, z[j, 0, k], a), fma(column, z[j, 1, k], b)
                    c, d = fma(column, z[j, 2, k], c), fma(column, z[j, 3, k], d)
                if same_for_all:
                    a = b = c = d = fast_exp(a)
                else:
                    a, b, c, d = fast_exp(a), fast_exp(b), fast_exp(c), fast_exp(d)
                store_whole(block.profiles, (j, 0, g), a)
                store_whole(block.profiles, (j, 1, g), b)
                store_whole(block.profiles, (j, 2, g), c)
                store_whole(block.profiles, (j, 3, g), d)
                t0, t1, t2, t3 = t0 + a, t1 + b, t2 + c, t3 + d
            for i, running in enumerate((t0, t1, t2, t3)):
                block.totals[j, i] += total(running)


@deferred
def exponentiate(problem: Problem, block: Block, first: int, count: int) -> None:
    """The profiles and their totals, where `profiles` holds latents @ basis."""
    pair = vectors_for(block.u)[1]
    for j in range(len(block.profiles)):
        for i in range(count):
            running = pair
            block.profiles[j, i, problem.counts.shape[1] :] = 0.0
            for g in range(0, block.profiles.shape[2], len(pair)):
                logits = _offset(problem, first + i, j, g) + load_whole(
                    block.profiles, (j, i, g), pair
                )
                profile = fast_exp(logits)
                store_whole(block.profiles, (j, i, g), profile)
                running += profile
            block.totals[j, i] = total(running)


@inlined
def _add_products(rows: _Group, other: Lanes, sums: _Group) -> _Group:
    a, b = fma(rows[0], other, sums[0]), fma(rows[1], other, sums[1])
    return a, b, fma(rows[2], other, sums[2]), fma(rows[3], other, sums[3])


@inlined
def _add_totals(sums: _Group, out: np.ndarray, i: int, k: int) -> None:
    out[i, k] += total(sums[0])
    out[i + 1, k] += total(sums[1])
    out[i + 2, k] += total(sums[2])
    out[i + 3, k] += total(sums[3])


@inlined
def add_dots(
    rows: np.ndarray, i: int, others: np.ndarray, out: np.ndarray, start: int, stop: int
) -> None:
    """Add rows @ others.T over these genes to `out`, for GROUP rows from i on."""
    zero, last = vectors_for(rows)[0], len(others) - 1
    for k in range(0, len(others), SUMS_PER_ROW):
        a = b = c = d = zero, zero, zero, zero
        for g in range(start, stop, len(zero)):
            t0, t1 = load_whole(rows, (i, g), zero), load_whole(rows, (i + 1, g), zero)
            t = t0, t1, load_whole(rows, (i + 2, g), zero), load_whole(rows, (i + 3, g), zero)
            a = _add_products(t, load_whole(others, (k, g), zero), a)
            b = _add_products(t, load_whole(others, (min(k + 1, last), g), zero), b)
            if SUMS_PER_ROW > 2 and k + 2 <= last:
                c = _add_products(t, load_whole(others, (k + 2, g), zero), c)
                d = _add_products(t, load_whole(others, (min(k + 3, last), g), zero), d)
        _add_totals(a, out, i, k)
        if k + 1 <= last:
            _add_totals(b, out, i, k + 1)
        if SUMS_PER_ROW > 2 and k + 2 <= last:
            _add_totals(c, out, i, k + 2)
            if k + 3 <= last:
                _add_totals(d, out, i, k + 3)


@deferred
def _basis_partial(
    block: Block, out: np.ndarray, j: int, count: int, start: int, stop: int
) -> None:
    """Add latents.T @ the logits' partials."""
    source, wide = at(out, 0, j), vectors_for(out)[2]
    for k in range(out.shape[1]):
        for g in range(start, stop, len(wide)):
            running = load(out, (source, k, g), wide)
            for i in range(count):
                running = fma(
                    load_whole(block.profiles, (j, i, g), wide), block.latents[j, i, k], running
                )
            store(out, (source, k, g), running)


@inlined
def pull_back(
    problem: Problem, block: Block, out: Results, first: int, count: int, multiply: bool
) -> None:
    """Overwrite the profiles with their logits' partials, and add up what follows from them.

    Unless it is to `multiply`, it leaves the products with the basis and the latents to BLAS.
    """
    profiles, wide = block.profiles, vectors_for(block.u)[2]
    adds_to_offset = problem.wanted & OFFSET != 0 and not problem.takes_profiles
    for start in range(0, profiles.shape[2], TILE):
        stop = min(start + TILE, profiles.shape[2])
        for j in range(len(profiles)):
            for i in range(count):
                gain, baseline = block.gain[j, i], block.baseline[j, i]
                sample, source = at(out.offset, 0, first + i), at(out.offset, 1, j)
                for g in range(start, stop, len(wide)):
                    partial = fma(load_whole(block.u, (i, g), wide), gain, -baseline)
                    partial *= load_whole(profiles, (j, i, g), wide)
                    store_whole(profiles, (j, i, g), partial)
                    if adds_to_offset:
                        place = (sample, source, g)
                        store(out.offset, place, load(out.offset, place, wide) + partial)
            if multiply and problem.wanted & LATENTS:
                source = at(problem.basis, 0, j)
                basis = block.basis[source, : block.ranks[source]]
                for i in range(0, count, GROUP):
                    add_dots(profiles[j], i, basis, block.latents_partial[j], start, stop)
            if multiply and problem.wanted & BASIS:
                _basis_partial(block, out.basis, j, count, start, stop)

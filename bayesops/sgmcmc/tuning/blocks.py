"""A Laplace approximation for hierarchies, whose cost grows only with the number of groups.

A group's parameters meet each other in the Hessian, and the few that all groups share, but no other
group's. The Hessian is then a block arrowhead matrix, and it is found in two steps:

1. Block Jacobi. One product moves the same parameter of every group at once, and so gives a column
   of every block. A second, with other signs, checks that the groups are indeed uncoupled.
2. Block Lanczos, started from the shared parameters. After step 1 the rest of the Hessian has low
   rank, and a small Krylov subspace holds it. That includes the ridges along which a mean or a
   scale trades off against all its groups, and those between crossed effects.
"""

from collections import defaultdict
from collections.abc import Callable

import numpy as np

from bayesops.sgmcmc import preconditioners
from bayesops.sgmcmc.kernels.factor import Factor
from bayesops.sgmcmc.target import Target
from bayesops.sgmcmc.tuning.hessian import Hessian, inverse_root

TYPICAL_PRODUCTS = 30  # with the Hessian; only used to share out the budget

_FEWEST_GROUPS = 20  # fewer are cheap to treat as shared parameters
_LARGEST_BLOCK = 24  # each member of a block costs a product with the Hessian
_MOST_SHARED = 200  # so does each shared parameter, and each adds to the cost of every step
_LANCZOS_ROUNDS = 4  # each adds directions, which every later step must pay for
_DISAGREEMENT = 0.05  # between two probes of an entry whose diagonal is near 1
_NEGLIGIBLE_RESIDUAL = 1e-3  # a shorter direction is mostly the error of finite differences
_LEAST_CURVATURE = 1e-4  # a flat direction is stretched at most a hundredfold


def approximate(
    target: Target, hessian: Hessian, keep_going: Callable[[], bool], rng: np.random.Generator
) -> tuple[Factor, np.ndarray, bool] | None:
    """The factor, the Krylov subspace and whether the curvature is positive; None if no groups."""
    candidates = candidate_groups(target, _FEWEST_GROUPS, _LARGEST_BLOCK)
    families = [_probe(hessian, members, rng) for members in candidates]
    families = [(members, blocks) for members, blocks in families if members.size]
    is_shared = np.ones(target.size, bool)
    for members, _ in families:
        is_shared[members] = False
    if is_shared.sum() > min(_MOST_SHARED, target.size / 2):
        return None

    base = block_factor(hessian.sd, families)
    # Start from each shared parameter, and from each effect moving in all groups alike.
    seeds = [*np.flatnonzero(is_shared), *(own for members, _ in families for own in members.T)]
    starts = np.zeros((len(seeds), target.size))
    for start, entries in zip(starts, seeds, strict=True):
        start[entries] = 1
    span, products = _lanczos(hessian, base, preconditioners.whiten(base, starts), keep_going)
    if not (np.isfinite(products).all() and products.any()):
        return None
    root, is_positive = inverse_root(products @ span.T)
    return preconditioners.low_rank(base, span, root), span, is_positive


def candidate_groups(target: Target, fewest_groups: int, largest_block: int) -> list[np.ndarray]:
    """Guess that a variable's longest axis holds groups, and that equal lengths hold the same ones.

    Each array has positions in the flat vector, as (group, member).
    """
    by_length = defaultdict(list)
    for name, shape in target.shapes.items():
        if shape and max(shape) >= fewest_groups:
            positions = np.arange(target.size)[target.slices[name]].reshape(shape)
            by_group = np.moveaxis(positions, np.argmax(shape), 0)
            by_length[max(shape)].append(by_group.reshape(max(shape), -1))
    joined = (np.hstack(parts) for parts in by_length.values())
    return [members for members in joined if 0 < members.shape[1] <= largest_block]


def _probe(
    hessian: Hessian, members: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The members that are uncoupled across groups, and their blocks in units of `hessian.sd`."""
    width, diagonal = members.shape[1], preconditioners.diagonal(hessian.sd)

    def blocks() -> np.ndarray:
        signs, probes = rng.choice([-1.0, 1.0], members.shape), np.zeros((width, hessian.sd.size))
        probes[np.arange(width), members] = signs
        return hessian.times(probes, diagonal)[:, members].transpose(1, 0, 2) * signs[..., None]

    first, second = blocks(), blocks()
    agrees = np.quantile(np.abs(first - second), 0.9, axis=0) < 2 * _DISAGREEMENT
    agrees &= np.isfinite(first + second).all(0)
    # Crossed effects with equally many levels disagree off the diagonal.
    found = np.where(agrees & agrees.T, (first + second) / 2, 0.0)
    kept = np.flatnonzero(agrees.diagonal())
    return members[:, kept], found[:, kept[:, None], kept]


def block_factor(sd: np.ndarray, families: list[tuple[np.ndarray, np.ndarray]]) -> Factor:
    """Invert each block of the Hessian, and write its Cholesky factor as a scale and shears."""
    factor = preconditioners.diagonal(sd)
    pairs, shears = [factor.shear_pairs], [factor.shears]
    for members, blocks in families:
        values, vectors = np.linalg.eigh((blocks + blocks.mT) / 2)
        curvature = np.maximum(np.abs(values), _LEAST_CURVATURE)
        cholesky = np.linalg.cholesky(vectors / curvature[:, None] @ vectors.mT)
        pivots = np.diagonal(cholesky, axis1=1, axis2=2)
        factor.scale[members] *= pivots
        # From the last member up, so that each reads entries that have not changed yet.
        for row in reversed(range(members.shape[1])):
            for column in range(row):
                pairs.append(members[:, [row, column]])
                shears.append(cholesky[:, row, column] / pivots[:, row])
    shear_pairs = np.ascontiguousarray(np.concatenate(pairs))
    return factor._replace(shear_pairs=shear_pairs, shears=np.concatenate(shears))


def _lanczos(
    hessian: Hessian, factor: Factor, starts: np.ndarray, keep_going: Callable[[], bool]
) -> tuple[np.ndarray, np.ndarray]:
    """Orthonormal rows that span a Krylov subspace, and the Hessian's product with each."""
    span = products = np.empty((0, starts.shape[1]))
    candidates = starts / np.linalg.norm(starts, axis=1, keepdims=True)
    for round in range(_LANCZOS_ROUNDS):
        for _ in range(2):  # twice, against rounding
            candidates = candidates - candidates @ span.T @ span
        _, lengths, directions = np.linalg.svd(candidates, full_matrices=False)
        new = directions[lengths > _NEGLIGIBLE_RESIDUAL]
        if not len(new) or (round >= 2 and not keep_going()):
            break
        candidates = hessian.times(new, factor)
        span, products = np.vstack([span, new]), np.vstack([products, candidates])
        if not np.isfinite(candidates).all():
            break
    return span, products

"""A change of variables under which the posterior is nearly a standard normal.

It starts from the Fisher information at a point. The precision matrix has a small block for each
sample and for each gene, and these are whitened by their Cholesky factors (block Jacobi
preconditioning). In those coordinates the precision is

    [[I, C], [C', I]]

where the singular values c of C are the canonical correlations between the samples' parameters
and the genes'. Each gives the eigenvalues 1 - c and 1 + c. Only a few are large, as when every
tumour gets purer while the tumour profile gets less extreme. Randomised subspace iteration finds
them, and the precision within their span is whitened exactly (the Rayleigh-Ritz method).
"""

from dataclasses import dataclass, replace

import numpy as np

from bayesops.deconvolution.inference.posterior.bijections import (
    Affine,
    Bijection,
    Conditionals,
    Correlated,
    Linear,
    Mapped,
    Marginals,
    Subspace,
    Symmetries,
    compose,
)
from bayesops.deconvolution.inference.posterior.target import Density, Layout
from bayesops.deconvolution.model import information
from bayesops.deconvolution.model.density import Values
from bayesops.deconvolution.model.expected import Expected
from bayesops.deconvolution.model.mean import Point
from bayesops.deconvolution.model.specification import (
    COUNT_VARIABLES,
    SCALE_VARIABLES,
    Specification,
)

_LEAST_CORRELATION = 0.4  # below this, a direction's sd is off by under 30%, which NUTS bears
_SPARE_DIRECTIONS, _SWEEPS = 6, 5  # subspace iteration finds its last few directions poorly
_MOST_DIRECTIONS = 48  # each costs time at every step of NUTS
_LEAST_EIGENVALUE = 1e-6  # rounding could make one negative
# These move nothing.
NO_BLOCKS = Conditionals(np.eye(0, dtype=int), np.zeros((0, 0, 0)), *np.zeros((3, 0, 0)))
_NO_SYMMETRIES = Symmetries(np.eye(0, dtype=int), np.eye(0), np.eye(0), 0)
_UNCORRELATED = Correlated(np.arange(0), np.eye(0))


@dataclass(frozen=True)
class Whitening:
    """The maps from standard normal draws to the model's unconstrained variables, in order."""

    layout: Layout
    adapted: Affine  # by the warm-up of NUTS
    marginals: Marginals
    shared: Subspace  # the slow directions, then the scale's variables: they move all samples
    added: Correlated  # the variables of `extend=`
    samples: Conditionals
    genes: Conditionals
    symmetries: Symmetries
    centred: Affine

    @property
    def maps(self) -> list[Bijection]:
        optional = self.added, self.samples, self.genes, self.symmetries
        in_use = [bijection for bijection in optional if bijection.positions.size]
        return [self.adapted, self.marginals, self.shared, *in_use, self.centred]

    def __call__(self, white: np.ndarray) -> Mapped:
        return compose(self.maps, white)

    @property
    def slow_count(self) -> int:
        return sum(len(rows) for _, rows in self.shared.directions[:2])

    @property
    def shared_count(self) -> int:
        return sum(len(rows) for _, rows in self.shared.directions)

    def with_shared(self, first: Bijection) -> "Whitening":
        """With one more map of the shared coordinates, ahead of the others."""
        return replace(self, shared=replace(self.shared, maps=(first, *self.shared.maps)))

    def values(self, white: np.ndarray) -> Values:
        return self.layout.split(self(white)[0])

    def log_density(self, density: Density, white: np.ndarray) -> tuple[float, np.ndarray]:
        """The posterior's, in the whitened variables, with its gradient."""
        with np.errstate(all="ignore"):  # a draw far out overflows, and its caller rejects it
            vector, log_jacobian, pullback = self(white)
            logp, gradient = density(self.layout.split(vector))
            return logp + float(log_jacobian), pullback(self.layout.join(gradient))


def _positions(specification: Specification, layout: Layout) -> tuple[np.ndarray, np.ndarray]:
    """Where each sample's parameters (S, p) and each gene's (G, J) are; -1 for an absent source."""
    index = layout.split(np.arange(layout.size))
    of_references = np.where(specification.data.pure, index["reference_abundance"][:, None], -1)
    abundance = np.vstack([index["abundance"], of_references])
    return np.hstack([abundance, index["latents"]]), index["log_profile"].T


def _symmetries(
    point: Point,
    of_samples: np.ndarray,
    of_genes: np.ndarray,
    variance: np.ndarray,
    prior: np.ndarray,
) -> Symmetries:
    """Only the priors hold a symmetry. It is magnified to half of the width that they allow.

    A source whose profile is held has none.
    """
    count, (sources, _), size = len(point.profile), point.active, len(prior)
    n_cell_types = count - of_genes.shape[1]
    weights = (of_samples >= 0).T / variance.T
    lines = np.zeros((len(weights), size + 1))
    loadings = np.vstack([np.ones_like(point.profile), point.basis[point.active]])
    for n, j in enumerate([*range(count), *sources]):
        lines[n, of_samples[:, n]] = 1
        if j >= n_cell_types:
            lines[n, of_genes[:, j - n_cell_types]] = -loadings[n] * np.isfinite(point.profile[j])
    lines, precision = lines[:, :-1], weights.sum(axis=1, keepdims=True)
    magnification = np.maximum(np.sqrt(precision / (lines**2 @ prior[:, None])) / 2, 1)
    magnification[:n_cell_types] = 1
    return Symmetries(of_samples.T.copy(), weights / precision, (magnification - 1) * lines, count)


def _root(conditionals: Conditionals, index: np.ndarray) -> np.ndarray:
    """(blocks, p, p): the map's derivative at zero, with both axes in the order of `index`."""
    places = len(conditionals.sd)
    root = np.linalg.inv(np.eye(places) - conditionals.regression.transpose(2, 0, 1))
    root *= conditionals.sd.T[:, None]
    order = np.empty_like(index)
    np.put_along_axis(order, np.argsort(index), np.argsort(conditionals.positions.T), axis=1)
    return root[np.arange(len(index))[:, None, None], order[:, :, None], order[:, None]]


def _canonical_correlations(
    point: Point, expected: Expected, sample_roots: np.ndarray, gene_roots: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The large singular values of C, between their vectors (k, S, p) and (k, G, J)."""
    of_samples = sample_roots.transpose(0, 2, 1) @ information.sample_features(point, expected)
    of_samples *= expected.information[:, None]
    (samples, size, genes), sources = of_samples.shape, gene_roots.shape[1]
    of_genes = np.einsum("gjk,jsg->ksg", gene_roots, expected.shares[-sources:], order="C")

    def coupling(j: int) -> np.ndarray:
        """The columns of C for each gene's j-th parameter."""
        return (of_samples * of_genes[j][:, None]).reshape(-1, genes)

    count = min(sources * size + _SPARE_DIRECTIONS, _MOST_DIRECTIONS, samples * size, genes)
    right = np.random.default_rng(0).normal(size=(genes * sources, count))
    for _ in range(_SWEEPS):
        left = np.linalg.qr(sum(coupling(j) @ right[j::sources] for j in range(sources)))[0]
        back = np.stack([coupling(j).T @ left for j in range(sources)], axis=1)
        right, correlations, rotation = np.linalg.svd(back.reshape(-1, count), full_matrices=False)
    keep = correlations > _LEAST_CORRELATION
    left = (rotation @ left.T)[keep].reshape(-1, samples, size)
    return left, correlations[keep], right.T[keep].reshape(-1, genes, sources)


def _slow_root(
    correlations: np.ndarray, moves: np.ndarray, symmetries: Symmetries, prior: np.ndarray
) -> np.ndarray:
    """The square root of the covariance along the singular vectors, which make these `moves`."""
    precision = np.eye(len(moves)) + np.kron([[0, 1], [1, 0]], np.diag(correlations))
    # The likelihood does not see the symmetries being magnified, but the priors do.
    distances = (moves[:, symmetries.positions] * symmetries.weights).sum(2)
    magnified = moves + distances @ symmetries.lines
    precision += (magnified * prior) @ magnified.T - (moves * prior) @ moves.T
    eigenvalues, rotation = np.linalg.eigh(precision)
    return rotation * np.maximum(eigenvalues, _LEAST_EIGENVALUE) ** -0.5 @ rotation.T


def _shared_subspace(layout: Layout, slow: np.ndarray, slow_root: np.ndarray) -> Subspace:
    """Half of the `slow` directions lie among the samples' parameters, half among the genes'."""
    of_samples = slice(layout.slices["abundance"].start, layout.slices["latents"].stop)
    of_genes = layout.slices["log_profile"]
    of_scale = layout.positions(SCALE_VARIABLES)
    directions = (
        (of_samples, slow[: len(slow) // 2, of_samples].copy()),
        (of_genes, slow[len(slow) // 2 :, of_genes].copy()),
        (of_scale, np.eye(len(of_scale))),
    )
    root = np.eye(len(slow) + len(of_scale))
    root[: len(slow), : len(slow)] = slow_root
    return Subspace(directions, (Linear(root),))


def from_information(
    specification: Specification, layout: Layout, centre: Values, sds: Values
) -> Whitening:
    """The whitening about `centre`. The variables beyond the counts' are only scaled, by `sds`."""
    point = specification.point_at(centre)
    expected, sources = point.expected(), len(point.profile)
    of_samples, of_genes = _positions(specification, layout)
    sample_prior = information.sample_prior_precision(point)
    gene_prior = specification.profile_prior.precision(centre["log_profile"]).T
    covariance = np.linalg.inv(information.sample_precision(point, expected))
    samples = Conditionals.from_covariance(of_samples, covariance, sources)
    if not of_genes.size:  # a reference fixes every profile, so the samples are independent
        shared = _shared_subspace(layout, np.zeros((0, layout.size)), np.eye(0))
        return without_genes(layout, shared, samples, centre, sds)
    gene_covariance = np.linalg.inv(information.gene_precision(expected, gene_prior))
    genes = Conditionals.from_covariance(of_genes, gene_covariance, of_genes.shape[1])

    prior = np.zeros(layout.size + 1)  # the last place takes what an absent source would have
    prior[of_samples], prior[of_genes] = sample_prior, gene_prior
    prior = prior[:-1]
    variance = np.diagonal(covariance, axis1=1, axis2=2)
    symmetries = _symmetries(point, of_samples, of_genes, variance, prior)

    sample_roots, gene_roots = _root(samples, of_samples), _root(genes, of_genes)
    left, correlations, right = _canonical_correlations(point, expected, sample_roots, gene_roots)

    def as_vectors(for_samples: np.ndarray, for_genes: np.ndarray) -> np.ndarray:
        rows = np.zeros((len(for_samples) + len(for_genes), layout.size + 1))
        rows[: len(for_samples), of_samples] = for_samples
        rows[len(for_samples) :, of_genes] = for_genes
        return rows[:, :-1]

    moves = as_vectors(
        np.einsum("spq,ksq->ksp", sample_roots, left), np.einsum("gpq,kgq->kgp", gene_roots, right)
    )
    root = _slow_root(correlations, moves, symmetries, prior)
    shared = _shared_subspace(layout, as_vectors(left, right), root)
    whitening = without_genes(layout, shared, samples, centre, sds)
    return replace(whitening, genes=genes, symmetries=symmetries)


def without_genes(
    layout: Layout, shared: Subspace, samples: Conditionals, centre: Values, sds: Values
) -> Whitening:
    zeros, ones = np.zeros(layout.size), np.ones(layout.size)
    scales = layout.join(dict.fromkeys(COUNT_VARIABLES, 1.0) | sds)
    return Whitening(
        layout,
        Affine(zeros, ones),
        Marginals(zeros, ones, zeros),
        shared,
        _UNCORRELATED,
        samples,
        NO_BLOCKS,
        _NO_SYMMETRIES,
        Affine(layout.join(centre), scales),
    )

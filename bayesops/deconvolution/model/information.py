"""Fisher information about one sample's parameters, or one gene's, given all the others."""

import numpy as np

from bayesops.deconvolution.model import priors
from bayesops.deconvolution.model.expected import Expected, ExpectedWithoutFactors
from bayesops.deconvolution.model.mean import Point


def precision(features: np.ndarray, information: np.ndarray, from_priors: np.ndarray) -> np.ndarray:
    """X diag(information) X' + diag(from_priors) for each X in `features`, (n, p, counts)."""
    fisher = (features * information[:, None]) @ features.transpose(0, 2, 1)
    return fisher + from_priors[..., None] * np.eye(features.shape[1])


def sample_features(point: Point, expected: Expected) -> np.ndarray:
    """The log means' derivatives by each sample's log abundances, then latents: (S, p, G)."""
    shares, (sources, factors) = expected.shares.transpose(1, 0, 2), point.active
    if not len(sources):
        return shares
    return np.concatenate([shares, shares[:, sources] * point.basis[sources, factors]], axis=1)


def gene_precision(expected: Expected, from_priors: np.ndarray) -> np.ndarray:
    """(G, K, K): of each gene's log profiles in the last K sources. `from_priors` is (G, K)."""
    learnt = slice(-from_priors.shape[1], None)
    fisher = expected.pairs_by_gene(expected.information)[:, learnt, learnt]
    return fisher + from_priors[..., None] * np.eye(fisher.shape[1])


def sample_prior_precision(point: Point) -> np.ndarray:
    """(p,): for a sample's log abundances, at their mode, then its latents."""
    return np.append(point.concentrations, np.full(point.ranks.sum(), priors.LATENT.sigma**-2))


def sample_score(point: Point, expected: Expected, counts: np.ndarray) -> np.ndarray:
    """(S, p): the log-likelihood's derivatives by each sample's parameters."""
    if isinstance(expected, ExpectedWithoutFactors):
        return expected.by_sample(expected.score(counts))
    return (sample_features(point, expected) @ expected.score(counts)[:, :, None])[:, :, 0]


def sample_precision(point: Point, expected: Expected) -> np.ndarray:
    from_priors = sample_prior_precision(point)
    if isinstance(expected, ExpectedWithoutFactors):
        return expected.pairs_by_sample(expected.information) + np.diag(from_priors)
    return precision(sample_features(point, expected), expected.information, from_priors)

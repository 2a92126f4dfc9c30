"""Fisher information about one sample's parameters, or one gene's, given all the others."""

import numpy as np

from bayesops.deconvolution.model import priors
from bayesops.deconvolution.model.expected import Expected
from bayesops.deconvolution.model.families import Exponential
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
    """(G, J, J): of each gene's log profiles. `from_priors` is (G, J)."""
    fisher = expected.pairs_by_gene(expected.information)
    return fisher + from_priors[..., None] * np.eye(fisher.shape[1])


def sample_prior_precision(sources: int, size: int) -> np.ndarray:
    """(p,): for a sample's log abundances, then its latents."""
    is_abundance = np.arange(size) < sources
    return np.where(is_abundance, Exponential.CURVATURE_AT_MODE, priors.LATENT.sigma**-2)


def sample_precision(features: np.ndarray, expected: Expected, sources: int) -> np.ndarray:
    from_priors = sample_prior_precision(sources, features.shape[1])
    return precision(features, expected.information, from_priors)

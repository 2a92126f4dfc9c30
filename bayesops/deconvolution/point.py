"""A point estimate of the mixture model, and the Fisher-scoring steps that improve it.

    mean[s, g] = sum_j exp(abundance[s, j] + profile[j, g] + latents[s, j] @ basis[j, :, g])

Given the genes' parameters the samples are independent, and the other way round, so each
step is a batch of small linear systems.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import softmax

PROFILE_SCALE, PROFILE_DEGREES = 1.0, 3.0  # of the Student t prior on log profiles
_LOADING_SCALE = 0.3
_LONGEST_STEP = 1.0
_TINY = 1e-30


@dataclass
class Point:
    abundance: np.ndarray  # (S, J); -inf where a sample lacks a source
    latents: np.ndarray  # (S, J, K)
    profile: np.ndarray  # (J, G); -inf where a source lacks a gene
    basis: np.ndarray  # (J, K, G); zero beyond a source's rank
    ranks: np.ndarray  # (J,)
    dispersion: np.ndarray  # (J, G)
    independence: float = 0.0  # the part of the noise that each source draws for itself

    def of_samples(self, samples: np.ndarray | slice) -> "Point":
        return replace(self, abundance=self.abundance[samples], latents=self.latents[samples])

    def copy(self) -> "Point":
        """One that the updates below may change."""
        moving = ("abundance", "latents", "profile", "basis")
        return replace(self, **{name: getattr(self, name).copy() for name in moving})

    @property
    def active(self) -> tuple[np.ndarray, np.ndarray]:
        """The (source, factor) pairs in use."""
        sources, factors = np.nonzero(np.arange(self.basis.shape[1]) < self.ranks[:, None])
        return sources, factors

    def parts(self) -> np.ndarray:
        """Each source's expected counts, (J, S, G)."""
        logs = self.abundance.T[:, :, None] + self.profile[:, None]
        for j in np.flatnonzero(self.ranks):
            logs[j] += self.latents[:, j] @ self.basis[j]
        return np.exp(logs, out=logs)

    def expected(self) -> "Expected":
        shares = self.parts()
        mean = shares.sum(axis=0) + _TINY
        shares /= mean
        dispersion = np.einsum(
            "jsg,jg->sg", noise_shares(shares, self.independence), self.dispersion
        )
        return Expected(mean, shares, np.maximum(dispersion, 1e-8))


def noise_shares(shares: np.ndarray, independence: float) -> np.ndarray:
    """How much of each source's dispersion a mixture has: independent noise averages out."""
    return shares * (1 - independence + independence * shares)


def without_factors(abundance: np.ndarray, profile: np.ndarray) -> Point:
    sources, genes = profile.shape
    return Point(
        abundance=abundance,
        latents=np.zeros((len(abundance), sources, 0)),
        profile=profile,
        basis=np.zeros((sources, 0, genes)),
        ranks=np.zeros(sources, int),
        dispersion=np.full(profile.shape, 0.1),
    )


@dataclass
class Expected:
    mean: np.ndarray  # (S, G)
    shares: np.ndarray  # (J, S, G): each source's part of the mean
    dispersion: np.ndarray  # (S, G)

    @property
    def information(self) -> np.ndarray:
        """About the log mean."""
        return self.mean / (1 + self.dispersion * self.mean)

    def score(self, counts: np.ndarray) -> np.ndarray:
        return (counts - self.mean) / (1 + self.dispersion * self.mean)


def _normal_equations(
    features: np.ndarray, information: np.ndarray, score: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Gradients (n, p) and Fisher matrices (n, p, p), from features (n, p, m)."""
    gradient = (features @ score[:, :, None])[:, :, 0]
    return gradient, (features * information[:, None]) @ features.transpose(0, 2, 1)


def _solve(gradient: np.ndarray, fisher: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    covariance = np.linalg.inv(fisher)
    step = (covariance @ gradient[:, :, None])[:, :, 0]
    longest = np.abs(step).max(axis=1, keepdims=True)
    return step / np.maximum(longest / _LONGEST_STEP, 1), covariance


def sample_features(point: Point, expected: Expected) -> np.ndarray:
    """The log means' derivatives by each sample's abundances, then latents: (S, p, G)."""
    shares, (sources, factors) = expected.shares.transpose(1, 0, 2), point.active
    return np.concatenate([shares, shares[:, sources] * point.basis[sources, factors]], axis=1)


def update_samples(point: Point, counts: np.ndarray) -> tuple[float, np.ndarray]:
    """One step for abundances and latents. Returns its size, and each sample's covariance."""
    expected, (sources, factors), count = point.expected(), point.active, len(point.profile)
    features = sample_features(point, expected)
    gradient, fisher = _normal_equations(features, expected.information, expected.score(counts))
    # A flat Dirichlet on the weights, and standard normal latents.
    present, weights = np.isfinite(point.abundance), softmax(point.abundance, axis=1)
    gradient[:, :count] += present - present.sum(axis=1, keepdims=True) * weights
    gradient[:, count:] -= point.latents[:, sources, factors]
    step, covariance = _solve(gradient, fisher + np.eye(fisher.shape[1]))
    point.abundance += step[:, :count]
    point.latents[:, sources, factors] += step[:, count:]
    return float(np.abs(step[:, :count] * weights).max(initial=0)), covariance


def update_genes(
    point: Point, counts: np.ndarray, centre: np.ndarray, learn_basis: bool = False
) -> np.ndarray:
    """One step for the profiles, and perhaps the bases.

    `centre` (J, G) is the prior's. Returns each gene's covariance, profiles first.
    """
    expected, count = point.expected(), len(point.profile)
    sources, factors = (index if learn_basis else index[:0] for index in point.active)
    shares = expected.shares.transpose(2, 0, 1)
    features = np.concatenate(
        [shares, shares[:, sources] * point.latents[:, sources, factors].T], axis=1
    )
    gradient, fisher = _normal_equations(features, expected.information.T, expected.score(counts).T)
    present = np.isfinite(centre)
    distance = np.subtract(point.profile, centre, out=np.zeros_like(centre), where=present).T
    distance = np.concatenate([distance, point.basis[sources, factors].T], axis=1)
    precision = (PROFILE_DEGREES + 1) / (PROFILE_DEGREES * PROFILE_SCALE**2 + distance**2)
    precision[:, count:] = _LOADING_SCALE**-2
    fisher += precision[:, :, None] * np.eye(fisher.shape[1])
    step, covariance = _solve(gradient - precision * distance, fisher)
    point.profile += step[:, :count].T
    point.basis[sources, factors] += step[:, count:].T
    return covariance

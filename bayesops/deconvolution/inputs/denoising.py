"""Take the sampling noise out of the differences between a reference's types.

A type with few reads seems to differ from the others in many genes where it does not. Those genes
are then picked as its markers, the mixtures lack them, and the type comes out too rare. So each
gene's log levels get their posterior mean under

    measured[g] ~ Normal(true[g], error[g]),    true[g] ~ Normal(any mean, scale[g] * K)

K is the covariance of the types, so a noisy type leans on its own lineage. The scale is one of a
few, with weights learnt from all genes, and a true marker takes the widest and keeps its height.
"""

from dataclasses import replace

import numpy as np
from scipy.special import softmax

from bayesops.deconvolution.inputs.atlas import Atlas

_SCALES = np.array([1.0, 4.0, 16.0])  # from ordinary genes to markers
_ANY_MEAN = 100.0  # a variance that leaves a gene's mean over the types free
_BEST_KNOWN, _FEWEST_GENES = 0.2, 200  # the genes that K is measured on: in others it is all noise
_LEAST_VARIANCE = 1e-3  # subtracting the noise can leave a direction of K negative
_ROUNDS = 30  # of expectation maximisation for three weights
_VALUES_AT_ONCE = 2**20  # to bound the memory
# Of the noise that even the deepest type has. It favours no type, and flatter profiles magnify the
# platform effect, so only a part of it is removed.
_COMMON_NOISE_KEPT = 0.7


def _variance_of_logs(atlas: Atlas) -> np.ndarray:
    """That at which a normal finds a count as surprising as a Poisson does, at the gene's mean.

    Each count's own error would make a few stray reads look like a marker.
    """
    error = np.minimum(atlas.error, 1)  # 1 / (count + 1), where the logarithm has half a count
    shares = atlas.profile / atlas.profile.sum(axis=1, keepdims=True)
    return error / (1 - error / 2) * np.cbrt(shares / shares.mean(axis=0))


def _covariance_of_types(logs: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """From (genes, types), about each gene's mean."""
    centring = np.eye(logs.shape[1]) - 1 / logs.shape[1]
    moments = logs.T @ logs / len(logs) - np.diag(noise.mean(axis=0))
    variances, rotation = np.linalg.eigh(centring @ moments @ centring)
    return rotation * np.maximum(variances, _LEAST_VARIANCE) @ rotation.T


def _given_scale(logs: np.ndarray, noise: np.ndarray, prior: np.ndarray) -> np.ndarray:
    """(genes, 1 + 2 types): the log evidence, the posterior means, and their variances."""
    covariance = prior + _ANY_MEAN + noise[:, :, None] * np.eye(len(prior))
    precision, centred = np.linalg.inv(covariance), logs - logs.mean(axis=1, keepdims=True)
    pull = (precision @ centred[:, :, None])[:, :, 0]
    evidence = -((centred * pull).sum(axis=1) + np.linalg.slogdet(covariance)[1]) / 2
    variance = noise - noise**2 * np.diagonal(precision, axis1=1, axis2=2)
    return np.column_stack([evidence, logs - noise * pull, variance])


def denoised(atlas: Atlas) -> Atlas:
    logs, error = np.log(atlas.profile).T, _variance_of_logs(atlas).T
    genes, types = logs.shape
    worst = error.max(axis=1) + error.mean(axis=1)
    is_known = worst <= np.quantile(worst, min(max(_BEST_KNOWN, _FEWEST_GENES / genes), 1))
    offset = np.median((logs - logs.mean(axis=1, keepdims=True))[is_known], axis=0)
    logs, kept = logs - offset, _COMMON_NOISE_KEPT * error.min(axis=1, keepdims=True)
    noise = error - kept
    covariance = _covariance_of_types(logs[is_known], noise[is_known])

    chunks = np.array_split(np.arange(genes), 1 + genes * types**2 // _VALUES_AT_ONCE)
    fits = np.array(
        [
            np.vstack(
                [_given_scale(logs[rows], noise[rows], scale * covariance) for rows in chunks]
            )
            for scale in _SCALES
        ]
    )
    chances = evidence = softmax(fits[:, :, 0], axis=0)
    for _ in range(_ROUNDS):
        chances = evidence * (chances.sum(axis=1, keepdims=True) + 1)
        chances /= chances.sum(axis=0)
    mean, variance = np.hsplit(np.einsum("kg,kgj->gj", chances, fits[:, :, 1:]), 2)
    return replace(atlas, profile=np.exp(mean + offset).T, error=(variance + kept).T)

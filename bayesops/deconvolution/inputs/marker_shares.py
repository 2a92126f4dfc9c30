"""A first estimate of the marker sources' shares of the reads, by regressions across mixtures.

Markers tell how a source varies between samples, but not how large it is: a small source of
concentrated markers gives the same counts as a large one that is diluted with tumour. The
smallest is taken. Some genes are the tumour's alone, and fall in proportion as the markers rise:

    gene / its mean = (1 - share * score) / (1 - share)

where `score` is the markers' level over its mean. Their slope gives the mean `share`. It is found
for all marker sources together, so that splitting one of them does not change it.
"""

import numpy as np
from scipy.optimize import nnls
from scipy.special import stdtrit

from bayesops.deconvolution.inputs.cohort import Cohort, Evidence
from bayesops.deconvolution.inputs.subsets import evenly_spaced

TYPICAL_SHARE = 0.25  # of a solid tumour's reads, from immune and stromal cells

_ODDS_SD = 0.5  # of the share's odds, as a part of their typical value
_SHARE_RANGE = (0.02, 0.8)  # a noisy slope must leave both the markers and the tumour some reads
_LEAST_LEFT = 0.05  # of a mixture's reads, for the sources without markers
_MOST_MIXTURES = 300  # more add nothing to a slope but time
_FOLDS, _FEWEST_MIXTURES = 5, 6  # each fold's regression then has at least four mixtures
_WELL_EXPRESSED = 0.15  # of the average gene's reads; fainter genes are mostly counting noise
_FALLING_GENES = 0.03  # of those that are well expressed: few genes are the tumour's alone
_FOLLOWER_LEVEL = 1e-3  # the one-sided p-value at which a gene follows a source's markers
_MARKER_DISPERSION = 0.2  # markers with over five reads then count about alike


def _slopes(scores: np.ndarray, levels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """How each gene (S, G) rises when all the scores (S, J) do, and the standard error of that."""
    scores, levels = scores - scores.mean(axis=0), levels - levels.mean(axis=0)
    inverse = np.linalg.pinv(scores.T @ scores)
    slopes = inverse @ scores.T @ levels
    variance = ((levels - scores @ slopes) ** 2).sum(axis=0) / (len(scores) - len(inverse) - 1)
    return slopes.sum(axis=0), np.sqrt(inverse.sum() * variance)


def _score(counts: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """The markers' level in each mixture, over its mean. Those with few reads count for less."""
    expected = totals[:, None] * (counts / totals[:, None]).mean(axis=0)
    weights = 1 / (1 + _MARKER_DISPERSION * expected)
    return ((weights * counts).sum(axis=1) + 0.5) / ((weights * expected).sum(axis=1) + 0.5)


def _following_reads(scores: np.ndarray, levels: np.ndarray, means: np.ndarray) -> np.ndarray:
    """For each source, the share of the reads that clearly rises with its markers.

    Genes are tested against all sources together: of two that rise together, neither alone would
    be clearly the cause.
    """
    reads = np.zeros(scores.shape[1])
    if (degrees := len(scores) - scores.shape[1] - 1) < 1:
        return reads
    slopes, errors = _slopes(scores, levels)
    centred = scores - scores.mean(axis=0)
    for gene in np.flatnonzero(slopes > -stdtrit(degrees, _FOLLOWER_LEVEL) * errors):
        parts = nnls(centred, levels[:, gene])[0]
        reads += means[gene] * parts / max(parts.sum(), 1)
    return reads


def _mean_share(score: np.ndarray, levels: np.ndarray, expected: float) -> float:
    """Falling genes are chosen in some mixtures and measured in others, or noise would count."""
    odds = expected / (1 - expected)
    if len(score) >= _FEWEST_MIXTURES and score.std() > 0:
        # Folds by rank span the scores alike, and do not depend on the samples' order.
        falling, fold = np.empty(len(score)), score.argsort().argsort() % _FOLDS
        for left_out in range(_FOLDS):
            slopes, errors = _slopes(score[fold != left_out, None], levels[fold != left_out])
            genes = np.argsort(slopes + 2 * errors)[: 1 + int(_FALLING_GENES * len(slopes))]
            falling[fold == left_out] = levels[fold == left_out][:, genes].mean(axis=1)
        slope, error = (value.item() for value in _slopes(score[:, None], falling[:, None]))
        odds += (-slope - odds) / (1 + (error / (_ODDS_SD * odds)) ** 2)
    return max(odds, 0) / (1 + max(odds, 0))


def marker_shares(cohort: Cohort, expected: float = TYPICAL_SHARE) -> np.ndarray:
    """(mixtures, marker sources). With few mixtures, their mean sum stays near `expected`."""
    mixtures = np.flatnonzero(cohort.is_mixture)
    markers_of_sources = [
        cohort.marker_source == j for j in np.flatnonzero(cohort.defined_by(Evidence.MARKERS))
    ]
    totals = cohort.totals[mixtures]
    scores = np.stack(
        [_score(cohort.counts_of(own, mixtures), totals) for own in markers_of_sources], axis=1
    )

    rows = evenly_spaced(scores.sum(axis=1).argsort(), _MOST_MIXTURES)
    rates = cohort.counts_of(slice(None), mixtures[rows]) / totals[rows, None]
    means = rates.mean(axis=0)
    genes = means > _WELL_EXPRESSED / np.count_nonzero(means)
    levels = rates[:, genes] / means[genes]
    following = _following_reads(scores[rows], levels, means[genes])
    # A source has at least its markers' reads, and the reads that follow them.
    least = np.maximum(following, [means[own].sum() + 1e-6 for own in markers_of_sources])
    shares = scores * least / least.sum()
    share = _mean_share(shares[rows].sum(axis=1), levels, expected)
    shares *= np.clip(max(share, least.sum()), *_SHARE_RANGE)
    return shares / np.maximum(shares.sum(axis=1, keepdims=True) / (1 - _LEAST_LEFT), 1)

"""Rank-normalised R-hat and bulk effective sample size (ESS), and what they must reach.

They are those of Vehtari et al. (2021) and of ArviZ, which takes one quantity at a time, and so
takes longer than the sampler on a large cohort.
"""

import numpy as np
from scipy.fft import irfft, next_fast_len, rfft
from scipy.special import chdtri, ndtri

ESS_AT_LEAST = 400  # as Vehtari et al. advise
_R_HAT_OF_ONE, _R_HAT_OF_ANY = 1.01, 1.05  # their limit, and the older one that it replaced
_AT_ONCE = 128  # quantities, so that their arrays stay in the processor's cache
_FEWEST_DRAWS = 4  # a half of a chain needs two for a variance


def r_hat_limit(quantities: int, chains: int) -> float:
    """One that the largest of these R-hats meets as soon as a single one meets 1.01.

    In chains that have converged, R-hat - 1 is in proportion to a chi-squared variable (Moins et
    al. 2023). The limit grows as the median of the largest of that many.
    """
    of_one, of_largest = chdtri(2 * chains - 1, [0.5, 1 - 0.5 ** (1 / quantities)])
    return min(round(1 + (_R_HAT_OF_ONE - 1) * float(of_largest / of_one), 3), _R_HAT_OF_ANY)


def _normal_scores(chains: np.ndarray) -> np.ndarray:
    """Of the ranks within each quantity. Equal draws share their mean rank."""
    pooled = chains.reshape(len(chains), -1)
    order, count = pooled.argsort(axis=1), pooled.shape[1]
    ordered = np.take_along_axis(pooled, order, 1)
    is_step, places = ordered[:, 1:] != ordered[:, :-1], np.arange(count)
    first = np.maximum.accumulate(np.insert(is_step, 0, True, 1) * places, 1)
    from_end = np.maximum.accumulate(np.insert(is_step[:, ::-1], 0, True, 1) * places, 1)
    by_half_rank = ndtri((np.arange(2 * count - 1) / 2 + 5 / 8) / (count + 1 / 4))  # Blom's
    scores = np.empty(pooled.shape)
    np.put_along_axis(scores, order, by_half_rank[first + count - 1 - from_end[:, ::-1]], 1)
    return scores.reshape(chains.shape)


def _variances(chains: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Within a chain, and over all."""
    within, length = chains.var(axis=2, ddof=1).mean(axis=1), chains.shape[2]
    return within, within * (length - 1) / length + chains.mean(axis=2).var(axis=1, ddof=1)


def _r_hat(chains: np.ndarray) -> np.ndarray:
    within, overall = _variances(chains)
    return np.sqrt(overall / within)


def _ess(chains: np.ndarray) -> np.ndarray:
    """By Geyer's (1992) initial monotone sequence."""
    (within, overall), length, count = _variances(chains), chains.shape[2], chains[0].size
    padded = next_fast_len(2 * length, real=True)
    spectra = rfft(chains - chains.mean(axis=2, keepdims=True), padded)
    covariance = irfft((np.abs(spectra) ** 2).mean(axis=1), padded)[:, :length] / length
    correlation = 1 - (within[:, None] - covariance) / overall[:, None]
    correlation[:, 0] = 1
    lags = 2 * max((length - 1) // 2, 1)
    even, pairs = correlation[:, :lags:2], correlation[:, :lags:2] + correlation[:, 1:lags:2]
    is_summed = np.logical_and.accumulate(pairs[:, :-1] > 0, axis=1)
    total = (np.minimum.accumulate(pairs[:, :-1], axis=1) * is_summed).sum(axis=1)
    end = np.arange(len(even)), is_summed.sum(axis=1)
    last = np.where(pairs[end] < 0, np.maximum(even[end], 0), even[end])
    time = np.maximum(2 * total - 1 + last, 1 / np.log10(count))
    return np.where(overall > 0, count / time, count)


def diagnose(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """R-hat and ESS, from (chain, draw, ...). One chain has no R-hat."""
    chains, length, *shape = draws.shape
    draws, half = draws.reshape(chains, length, -1), length // 2
    r_hat, ess = np.full((2, draws.shape[2]), np.nan)
    for first in range(0, len(ess) if length >= _FEWEST_DRAWS else 0, _AT_ONCE):
        these = slice(first, first + _AT_ONCE)
        whole = draws[:, :, these].transpose(2, 0, 1)
        halves = np.concatenate([whole[:, :, :half], whole[:, :, -half:]], axis=1, dtype=float)
        scores = _normal_scores(halves)
        folded = _normal_scores(np.abs(halves - np.median(halves, (1, 2), keepdims=True)))
        with np.errstate(divide="ignore", invalid="ignore"):  # a constant has no R-hat
            ess[these] = _ess(scores)
            r_hat[these] = np.fmax(_r_hat(scores), _r_hat(folded)) if chains > 1 else np.nan
    return r_hat.reshape(shape), ess.reshape(shape)


def shortfall(draws: np.ndarray, limit: float) -> np.ndarray:
    """About how many times as long the chains must be. At 1 or less, they are long enough."""
    r_hat, ess = diagnose(draws)
    return np.fmax((r_hat - 1) / (limit - 1), ESS_AT_LEAST / ess)


class Monitor:
    """Checks growing chains. The slowest quantities go first, since one of them usually fails."""

    def __init__(self, quantities: int, chains: int) -> None:
        self._latest, self._limit = np.full(quantities, np.inf), r_hat_limit(quantities, chains)

    def shortfall(self, draws: np.ndarray) -> float:
        """From (chain, draw, quantity). It is 1 or less only if that holds for every quantity."""
        order = np.argsort(-self._latest, kind="stable")
        for first in range(0, len(order), _AT_ONCE):
            these = order[first : first + _AT_ONCE]
            self._latest[these] = shortfall(draws[:, :, these], self._limit)
            if (worst := self._latest[these].max()) > 1:
                return float(worst)
        return 1.0

"""Rank-normalised R-hat and bulk effective sample size (ESS), and what they must reach."""

import numpy as np

R_HAT_AT_MOST, ESS_AT_LEAST = 1.01, 400  # as Vehtari et al. (2021) advise


def diagnose(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """R-hat and ESS, from (chain, draw, ...). One chain has no R-hat."""
    from arviz_stats.base import array_stats  # it takes seconds, and approximations go without

    axes = {"chain_axis": 0, "draw_axis": 1}
    ess = array_stats.ess(draws, method="bulk", **axes)
    return array_stats.rhat(draws, **axes) if len(draws) > 1 else np.full_like(ess, np.nan), ess


def shortfall(r_hat: np.ndarray, ess: np.ndarray) -> np.ndarray:
    """About how many times as long the chains must be. At 1 or less, they are long enough."""
    return np.fmax((r_hat - 1) / (R_HAT_AT_MOST - 1), ESS_AT_LEAST / ess)


class Monitor:
    """Checks growing chains. The slowest quantities go first, since one of them usually fails."""

    _AT_ONCE = 32

    def __init__(self, quantities: int) -> None:
        self._latest = np.full(quantities, np.inf)

    def shortfall(self, draws: np.ndarray) -> float:
        """From (chain, draw, quantity). It is 1 or less only if that holds for every quantity."""
        order = np.argsort(-self._latest, kind="stable")
        for first in range(0, len(order), self._AT_ONCE):
            these = order[first : first + self._AT_ONCE]
            self._latest[these] = shortfall(*diagnose(draws[:, :, these]))
            if (worst := self._latest[these].max()) > 1:
                return float(worst)
        return 1.0

"""The counts that a point estimate expects, and sums over the sources' shares of them."""

from functools import cached_property

import numpy as np

_LEAST_MEAN, _LEAST_DISPERSION = 1e-30, 1e-8  # both are divided by
# A count's likelihood falls as mean^(-1 / dispersion). With no bound on the dispersions, the
# markers of an absent type, which have means near zero, would hardly limit its abundance.
_FAINTEST_MEAN = 0.01


class Expected:
    """From each source's expected counts (J, S, G), and its dispersions (J, G).

    A share is a source's part of a mean. A mixture has each source's dispersion by its share, or
    by its squared share for the `independence` of the noise, since independent noise averages out.
    """

    def __init__(self, parts: np.ndarray, dispersions: np.ndarray, independence: float) -> None:
        self.mean = parts.sum(axis=0) + _LEAST_MEAN
        self._parts, self._dispersions, self._independence = parts, dispersions, independence

    @cached_property
    def shares(self) -> np.ndarray:
        """(J, S, G)"""
        return self._parts / self.mean

    def _shares_to(self, power: int) -> np.ndarray:
        return self.shares if power == 1 else self.shares**power

    def blend(self, values: np.ndarray, power: int = 1) -> np.ndarray:
        """(S, G): sum_j shares[j]^power * values[j, g]."""
        return np.einsum("jsg,jg->sg", self._shares_to(power), values)

    def blend_pairs(self, matrices: np.ndarray) -> np.ndarray:
        """(S, G): sum_jk shares[j] * shares[k] * matrices[g, j, k]."""
        shares = self.shares.transpose(2, 1, 0)
        return np.einsum("gsj,gsj->sg", shares @ matrices, shares)

    def by_gene(self, weights: np.ndarray, power: int = 1) -> np.ndarray:
        """(G, J): sum_s weights[s, g] * shares[j]^power."""
        return np.einsum("jsg,sg->gj", self._shares_to(power), weights)

    def pairs_by_gene(self, weights: np.ndarray, first: int = 1, second: int = 1) -> np.ndarray:
        """(G, J, J): sum_s weights[s, g] * shares[j]^first * shares[k]^second."""
        weighted = self._shares_to(first) * weights
        return weighted.transpose(2, 0, 1) @ self._shares_to(second).transpose(2, 1, 0)

    @cached_property
    def dispersion(self) -> np.ndarray:
        blended = self.blend((1 - self._independence) * self._dispersions)
        blended += self.blend(self._independence * self._dispersions, 2)
        return np.maximum(blended, _LEAST_DISPERSION, out=blended)

    def dispersion_at(self, exposure: np.ndarray) -> np.ndarray:
        """(S, G): gives counts that are `exposure` (S,) times as deep the same relative variance.

        They then carry the same information, and the posterior has the same mode.
        """
        return self.dispersion + (1 - 1 / exposure[:, None]) / np.maximum(self.mean, _FAINTEST_MEAN)

    @cached_property
    def variance_per_mean(self) -> np.ndarray:
        return 1 + self.dispersion * self.mean

    @cached_property
    def information(self) -> np.ndarray:
        """Each count's Fisher information about its log mean."""
        return self.mean / self.variance_per_mean

    def score(self, counts: np.ndarray) -> np.ndarray:
        """The derivative of each count's log-likelihood by its log mean."""
        return (counts - self.mean) / self.variance_per_mean


class ExpectedWithoutFactors(Expected):
    """The means are then abundance (S, J) @ profile (J, G), and each sum is a matrix product."""

    def __init__(
        self,
        abundance: np.ndarray,
        profile: np.ndarray,
        dispersions: np.ndarray,
        independence: float,
    ) -> None:
        self.mean = abundance @ profile + _LEAST_MEAN
        self._abundance, self._profile = abundance, profile
        self._dispersions, self._independence = dispersions, independence
        self._reciprocals = {1: 1 / self.mean}

    def _over_mean(self, power: int) -> np.ndarray:
        if power not in self._reciprocals:
            self._reciprocals[power] = self._over_mean(power - 1) * self._reciprocals[1]
        return self._reciprocals[power]

    def _pairs(self, first: int, second: int) -> tuple[np.ndarray, np.ndarray]:
        """Products of two sources' abundances (S, J * J), and of their profiles (G, J * J)."""
        of_samples, of_genes = (
            (array[:, :, None] ** first * array[:, None] ** second).reshape(len(array), -1)
            for array in (self._abundance, self._profile.T)
        )
        return of_samples, of_genes

    @cached_property
    def shares(self) -> np.ndarray:
        return self._abundance.T[:, :, None] * self._profile[:, None] * self._over_mean(1)

    def blend(self, values: np.ndarray, power: int = 1) -> np.ndarray:
        return self._abundance**power @ (self._profile**power * values) * self._over_mean(power)

    def blend_pairs(self, matrices: np.ndarray) -> np.ndarray:
        of_samples, of_genes = self._pairs(1, 1)
        return of_samples @ (of_genes * matrices.reshape(of_genes.shape)).T * self._over_mean(2)

    def by_gene(self, weights: np.ndarray, power: int = 1) -> np.ndarray:
        sums = (weights * self._over_mean(power)).T @ self._abundance**power
        return sums * self._profile.T**power

    def by_sample(self, weights: np.ndarray) -> np.ndarray:
        """(S, J): sum_g weights[s, g] * shares[j]."""
        return (weights * self._over_mean(1)) @ self._profile.T * self._abundance

    def pairs_by_sample(self, weights: np.ndarray) -> np.ndarray:
        """(S, J, J): sum_g weights[s, g] * shares[j] * shares[k]."""
        of_samples, of_genes = self._pairs(1, 1)
        sums = (weights * self._over_mean(2)) @ of_genes
        return (sums * of_samples).reshape(len(sums), len(self._profile), -1)

    def pairs_by_gene(self, weights: np.ndarray, first: int = 1, second: int = 1) -> np.ndarray:
        of_samples, of_genes = self._pairs(first, second)
        sums = (weights * self._over_mean(first + second)).T @ of_samples
        return (sums * of_genes).reshape(len(sums), len(self._profile), -1)

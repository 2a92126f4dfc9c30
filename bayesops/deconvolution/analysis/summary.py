"""The table of proportions, and the verdict on the draws behind it."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from bayesops._toolkit import listed
from bayesops.deconvolution.inference.posterior.convergence import (
    ESS_AT_LEAST,
    diagnose,
    r_hat_limit,
    shortfall,
)
from bayesops.deconvolution.inference.posterior.laplace import FisherDivergence

INTERVAL = (0.05, 0.95)
_DIVERGENCE_AT_MOST = 0.5  # as when the true sd is 1.8 times the approximate one


class Verdict(NamedTuple):
    converged: bool
    words: str


def summarise(draws: xr.DataArray, from_chains: bool = True) -> pd.DataFrame:
    """One row for each mixture and source, from (chain, draw, mixture, source)."""
    values = draws.to_numpy()
    lower, upper = np.quantile(values, INTERVAL, axis=(0, 1))
    r_hat, ess = diagnose(values) if from_chains else np.full((2, *lower.shape), np.nan)
    columns = {
        "mean": values.mean(axis=(0, 1)),
        "sd": values.std(axis=(0, 1), ddof=1),
        "lower": lower,
        "upper": upper,
        "r_hat": r_hat,
        "ess_bulk": ess,
    }
    labels = [draws[axis].to_numpy().tolist() for axis in ("mixture", "source")]
    index = pd.MultiIndex.from_product(labels, names=["sample", "source"])
    return pd.DataFrame({name: v.ravel() for name, v in columns.items()}, index).reset_index()


def _slow_variables(posterior: xr.DataTree, names: list[str]) -> list[str]:
    def is_slow(draws: np.ndarray) -> bool:
        return bool((shortfall(draws, r_hat_limit(draws[0, 0].size, len(draws))) > 1).any())

    return [name for name in names if is_slow(posterior[name].to_numpy())]


def judge_chains(
    proportions: pd.DataFrame, idata: xr.DataTree, added: list[str], can_be_tuned: bool = True
) -> Verdict:
    """`added` names the free variables of `extend=`, which must converge too.

    `can_be_tuned` says whether the command has --target-accept.
    """
    sample_stats, slow_added = idata["sample_stats"], _slow_variables(idata["posterior"], added)
    r_hat, ess, diverging = proportions["r_hat"], proportions["ess_bulk"], sample_stats["diverging"]
    facts = f"smallest effective sample size {ess.min():.0f}, {int(diverging.sum())} divergences"
    if r_hat.isna().all():
        words = f"Convergence cannot be judged from one chain ({facts}). Run at least two."
        return Verdict(False, words)
    limit = r_hat_limit(len(proportions), diverging.sizes["chain"])
    facts = f"largest R-hat {r_hat.max():.3f} where {limit:.3f} is allowed, {facts}"
    disagree, few = r_hat.round(3) > limit, ess < ESS_AT_LEAST
    problems = [
        (disagree.any(), "the chains disagree"),
        (few.any(), f"there are under {ESS_AT_LEAST} effective draws"),
        (slow_added, f"R-hat or ESS falls short for {listed(slow_added)}, added by extend="),
        (diverging.any(), "some trajectories diverged"),
    ]
    if not (found := [text for present, text in problems if present]):
        return Verdict(True, f"The sampler converged: {facts}.")
    words = f"The sampler has not fully converged: {'; '.join(found)} ({facts})."
    if len(slow := proportions[disagree | few].sort_values("ess_bulk")):
        words += (
            f" This affects {len(slow)} of the {len(proportions)} proportions, in "
            f"{listed(slow['sample'].unique())}. Treat their intervals as rough, or run again "
            f"with --draws {2 * diverging.sizes['draw']} (draws=)."
        )
    if diverging.any() and can_be_tuned:
        words += " Against divergences, raise --target-accept (target_accept=) towards 0.99."
    return Verdict(False, words)


def approximation_holds(divergence: FisherDivergence) -> bool:
    return bool(max(divergence.shared, divergence.of_mixtures.max()) <= _DIVERGENCE_AT_MOST)


def doubtful_mixtures(divergence: FisherDivergence, mixtures: pd.Index) -> list[str]:
    """Those that fail the check, worst first."""
    order = np.argsort(-divergence.of_mixtures, kind="stable")
    return list(mixtures[order][divergence.of_mixtures[order] > _DIVERGENCE_AT_MOST])


def judge_approximation(divergence: FisherDivergence, mixtures: pd.Index) -> Verdict:
    start = "Approximate: this is a Gaussian (Laplace) approximation, with no sampler."
    poor = doubtful_mixtures(divergence, mixtures)
    if approximation_holds(divergence):
        advice = (
            "It passed its own check. Use NUTS, the default, for results that you will publish, "
            "and where the ends of an interval matter."
        )
    elif divergence.shared > _DIVERGENCE_AT_MOST:
        advice = (
            "It failed its own check: the uncertainty that all mixtures share is not Gaussian, so "
            "every interval may be off. Use NUTS instead (--method nuts)."
        )
    else:
        advice = (
            f"It failed its own check for {len(poor)} of the {len(mixtures)} mixtures "
            f"({listed(poor)}), whose intervals may be off. If they matter, use NUTS instead "
            "(--method nuts)."
        )
    return Verdict(False, f"{start} {advice}")

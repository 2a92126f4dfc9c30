"""Tables and verdicts from draws."""

import arviz as az
import numpy as np
import pandas as pd
import xarray as xr

INTERVAL = (0.05, 0.95)
_R_HAT_AT_MOST, _ESS_AT_LEAST = 1.01, 400


def summarise(draws: xr.DataArray) -> pd.DataFrame:
    """One row for each mixture and source, from (chain, draw, mixture, source)."""
    values, unknown = draws.to_numpy(), np.full(draws.shape[2:], np.nan)
    lower, upper = np.quantile(values, INTERVAL, axis=(0, 1))
    columns = {
        "mean": values.mean(axis=(0, 1)),
        "sd": values.std(axis=(0, 1), ddof=1),
        "lower": lower,
        "upper": upper,
        "r_hat": az.rhat(draws).to_numpy() if len(values) > 1 else unknown,
        "ess_bulk": az.ess(draws, method="bulk").to_numpy(),
    }
    labels = [draws[axis].to_numpy().tolist() for axis in ("mixture", "source")]
    index = pd.MultiIndex.from_product(labels, names=["sample", "source"])
    return pd.DataFrame({name: v.ravel() for name, v in columns.items()}, index).reset_index()


def judge_convergence(proportions: pd.DataFrame, idata: xr.DataTree) -> tuple[bool, str]:
    """Whether the chains converged, and a sentence or two that say so."""
    if "sample_stats" not in idata.children:
        return False, (
            "Approximate: this is a quick variational fit (ADVI), whose intervals may be too "
            "narrow. Run NUTS, the default, before you rely on it."
        )
    r_hat, ess = proportions["r_hat"].max(), proportions["ess_bulk"].min()
    diverging = idata["sample_stats"]["diverging"]
    facts = f"smallest effective sample size {ess:.0f}, {int(diverging.sum())} divergences"
    if np.isnan(r_hat):
        return False, f"Convergence cannot be judged from one chain ({facts}). Run at least two."
    facts = f"largest R-hat {r_hat:.3f}, {facts}"
    problems = [
        (round(r_hat, 3) > _R_HAT_AT_MOST, f"the chains disagree (R-hat above {_R_HAT_AT_MOST})"),
        (ess < _ESS_AT_LEAST, f"there are under {_ESS_AT_LEAST} effective draws"),
        (diverging.any(), "some trajectories diverged"),
    ]
    if found := [text for present, text in problems if present]:
        return False, (
            f"The sampler has not fully converged: {'; '.join(found)} ({facts}). Treat the "
            "intervals as rough, or run again with more --draws and --tune (draws=, tune=)."
        )
    return True, f"The sampler converged: {facts}."

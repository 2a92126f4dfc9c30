"""Tell the user what a run will cost, and what may be wrong with its draws."""

import logging
import math
from collections.abc import Iterator, Sequence
from time import perf_counter

import arviz_stats
import numpy as np
from xarray import DataTree

from bayesops.sgmcmc.chains import Chain, Report
from bayesops.sgmcmc.target import Target
from bayesops.sgmcmc.tuning import adaptive, calibration, planning
from bayesops.sgmcmc.tuning.recipes import Recipe

_log = logging.getLogger("pymc")

_TOLERATED_INFLATION = 0.1
_TOLERATED_R_HAT = 1.1
_THINNING_SHORTFALL = 2  # worth a warning if a draw needs this many times its steps
_SHARE_TO_FORECAST_FROM = 0.02  # of the draws: early, yet enough for NUTS's trees to average out


def _duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1e3:.0f} ms"
    return f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.0f} minutes"


def announce(recipe: Recipe, chain: Chain) -> None:
    rows = chain.estimator.rows
    thinning = "" if chain.plan.is_exact else f", with thin={chain.thin}"
    _log.info(
        f"Posterior: {recipe.name}. Method: {chain.method}. "
        f"Preconditioner: {recipe.preconditioner}. "
        f"Sampling on {'all' if rows.reads_all else f'{rows.batch_size:,}'} rows a step{thinning}."
    )


def forecasting(report: Report) -> Report:
    """A report that also logs the time of all the draws, from that of the first few.

    Only this message depends on the clock, and never the draws.
    """
    first: tuple[float, float] | None = None
    has_spoken = False

    def forecast(done: float) -> None:
        nonlocal first, has_spoken
        report(done)
        first = first or (done, perf_counter())  # the very first may have had to compile
        if not has_spoken and done - first[0] >= _SHARE_TO_FORECAST_FROM:
            seconds, has_spoken = (perf_counter() - first[1]) / (done - first[0]), True
            _log.info(f"Sampling should take about {_duration(seconds)}.")

    return forecast


def noise_inflation(
    chains: Sequence[Chain], draws: np.ndarray, step_sizes: np.ndarray, rng: np.random.Generator
) -> float:
    """Estimate the fraction by which gradient noise has widened the draws, where it is worst."""

    def inflation(index: int) -> float:
        chain, step_size = chains[index], step_sizes[index].mean()
        if chain.estimator.control.moves:
            noise = calibration.noise_along(chain, chain.factor, rng)
        else:
            points = draws[index][rng.permutation(draws.shape[1])[:2000]]
            noise = calibration.gradient_noise(
                chain.target, chain.estimator, chain.factor, points, rng
            )
        step = step_size if chain.plan.has_momentum else math.sqrt(2 * step_size)
        return planning.sd_inflation(
            step, chain.plan.friction, noise, chain.options.method == "sgnht"
        )

    share_a_plan = all(chain.plan is chains[0].plan for chain in chains)
    with np.errstate(all="ignore"):
        if share_a_plan:
            return inflation(int(step_sizes.mean(1).argmax()))
        return float(np.mean([inflation(index) for index in range(len(chains))]))


def complaints(chains: Sequence[Chain], inflation: float, diverging: np.ndarray) -> Iterator[str]:
    """What the user should be warned of, with only such advice as they can still follow."""
    first = chains[0]
    if inflation > _TOLERATED_INFLATION:
        noisiest = min(chains, key=lambda chain: chain.estimator.rows.batch_size)
        yield (
            f"Gradient noise inflates the posterior's sd by an estimated {inflation:.0%} in the "
            f"worst direction. Use {', or '.join(noisiest.remedies())}."
        )
    if back_offs := max(chain.back_offs for chain in chains):
        yield (
            f"A chain stopped being finite during tuning, so its step size was halved "
            f"{back_offs} time{'s' * (back_offs > 1)}. Check that it still mixes."
        )
    if count := int(diverging.sum()):
        alternative = "" if first.plan.is_exact else f", or use {first.remedies()[0]} or NUTS"
        yield (
            f"{count} of {diverging.size} draws met curvature too sharp for the step size, and are "
            f"marked as diverging. Reparameterise the model{alternative}."
        )
    if first.plan.wanted_thin > _THINNING_SHORTFALL * first.thin:
        yield (
            f"Thinning has hit its cap of {first.thin:,} steps a draw, so successive draws are "
            f"alike. If the ESS is too small, ask for more draws, or pass "
            f"thin={first.plan.wanted_thin}; time grows in proportion."
        )


def check_predictions(idata: DataTree, target: Target, draws: np.ndarray) -> Iterator[str]:
    """Add the R-hat and ESS of predictions, for parameters that chains label differently."""
    values, stats = adaptive.monitor(target, draws), idata["sample_stats"]
    stats["monitored_log_likelihood"] = ("chain", "draw", "monitored_row"), values
    chains, count = values.shape[:2]
    if count < 8:  # too few to split in two
        return
    halves = values if chains > 1 else values[0, count % 2 :].reshape(2, count // 2, -1)
    varies, axes = np.ptp(values, axis=(0, 1)) > 0, {"chain_axis": 0, "draw_axis": 1}
    if not varies.any():
        return
    r_hat = float(np.median(arviz_stats.rhat(halves[..., varies], **axes)))
    ess = float(np.median(arviz_stats.ess(values[..., varies], **axes)))
    stats.attrs |= {"prediction_r_hat": r_hat, "prediction_ess": ess}
    _log.info(
        "Chains label the parameters differently, so judge them by their predictions. For the "
        f"median row's log-likelihood, R-hat is {r_hat:.2f} and the ESS is {ess:.0f}."
    )
    if r_hat > _TOLERATED_R_HAT:
        yield (
            f"The chains' predictions disagree: R-hat is {r_hat:.2f} for the median row's "
            "log-likelihood. They may be in different modes. Use a longer tune, and more draws or "
            "chains."
        )

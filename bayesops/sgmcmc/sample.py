"""Sample a PyMC model with stochastic gradients."""

import logging
import math
import time
import warnings
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike
from pymc import Model, modelcontext
from pymc.exceptions import SamplingError
from pymc.initial_point import make_initial_point_fn
from pymc.stats.convergence import WarningType, log_warnings, run_convergence_checks
from pymc.util import RandomState, get_random_generator
from xarray import DataTree

from bayesops._blas_threads import one_blas_thread
from bayesops._cores import available_cores
from bayesops._errors import InputError
from bayesops._progress import Reporter
from bayesops._wording import whole_number
from bayesops.sgmcmc import diagnostics, schedules
from bayesops.sgmcmc.chains import Run, run_together
from bayesops.sgmcmc.options import Options, check_choice, check_number
from bayesops.sgmcmc.results import IdataOptions, Recorder
from bayesops.sgmcmc.schedules import Schedule
from bayesops.sgmcmc.target import Target
from bayesops.sgmcmc.tuning import recipes
from bayesops.sgmcmc.tuning.budget import Budget

_log = logging.getLogger("pymc")


def sample_sgmcmc(
    draws: int = 1000,
    *,
    tune: int = 1000,
    chains: int = 4,
    method: str = "sgld",
    batch_dim: str | None = None,
    batch_size: int | None = None,
    step_size: float | None = None,
    smoothing: Mapping[str, float] | None = None,
    schedule: str = "constant",
    preconditioner: str | None = "auto",
    control_variates: bool = True,
    thin: int | None = None,
    friction: float | None = None,
    cycle_length: int = 50,
    peak_temperature: float = 100.0,
    initvals: Mapping[str, ArrayLike] | None = None,
    var_names: Sequence[str] | None = None,
    cores: int | None = None,
    compute_convergence_checks: bool = True,
    idata_kwargs: IdataOptions | None = None,
    random_seed: RandomState = None,
    model: Model | None = None,
    progressbar: bool = True,
) -> DataTree:
    """Draw from the posterior with stochastic-gradient MCMC.

    Batches come from `pm.Minibatch` and `total_size` in the model, or from `batch_dim`. With
    neither, gradients use all the data. Set-up finds out what kind of posterior the model has,
    and chooses the arguments that are left open. The samplers have no accept step, so they are
    biased: the defaults keep the bias small, and `kernel_stein_discrepancy` checks it. Ctrl-C
    returns the draws so far.

    Parameters
    ----------
    draws, tune, chains
        As for `pm.sample`. Each draw, and each tuning iteration, takes `thin` steps. Set-up's
        budget grows with all three.
    method : {"sgld", "psgld", "sghmc", "sgnht"}
        SGLD gains momentum, and so becomes SGHMC, where that mixes much faster. Passing a
        `step_size`, `preconditioner` or `smoothing` prevents that.
        pSGLD adapts its diagonal during tuning only, since adapting for ever is biased.
    batch_dim
        The dimension of the observed variables that holds independent rows.
    batch_size
        Rows per step. By default it is 512, or the size of the model's `pm.Minibatch`, and more
        where larger batches would give draws sooner.
    step_size
        In preconditioned coordinates. For SGLD and pSGLD it is h in
        `x += h * gradient + sqrt(2 h) * noise`; for SGHMC and SGNHT, the time step. By default
        it is the longest that the curvature and the gradient noise allow.
    smoothing
        Laplacian smoothing strength by variable, as in `{"field": 1.0}`. It is periodic, over
        all of the variable's axes, and helps only where neighbours are correlated.
    schedule : {"constant", "decaying", "cyclical"}
        How the step size changes. The cyclical schedule looks for other modes.
    preconditioner : {"auto", "laplace", "diagonal", None}
        "laplace" is a dense matrix. "auto" is dense for a small model, has a block for each group
        of a hierarchy, and is diagonal for a network, a factorisation or with `smoothing`.
    control_variates
        Subtract each batch's gradient at a point where the full one is known, to cut the noise.
    thin
        Steps per draw; by default enough for nearly independent draws, up to a cap.
    friction
        For SGHMC and SGNHT; by default matched to the slowest direction.
    cycle_length, peak_temperature
        For the cyclical schedule: draws kept per cycle, and how hot each cycle starts.
    initvals
        Where the search for the centre starts, by variable name.
    var_names
        The free variables and deterministics to record; by default all.
    cores
        How many chains run at once; by default one per core. Draws do not depend on it.
    idata_kwargs
        As for `pm.sample`: any of `log_likelihood`, `log_prior`, `include_transformed`, `coords`
        and `dims`. The log-likelihood covers all rows, as `compute_log_likelihood`'s does.
    compute_convergence_checks, random_seed, model, progressbar
        As for `pm.sample`.

    Returns
    -------
    DataTree
        With the groups of `pm.sample`. `sample_stats` holds `lp` (an estimate, with batches),
        `step_size`, `n_steps`, `diverging` and, with momentum, `friction`. Its attributes record
        what set-up chose. `noise_inflation` is the estimated fraction by which gradient noise
        widens the posterior. For a network or a factorisation, `prediction_r_hat` and
        `prediction_ess` take the place of the parameters' diagnostics.

    Raises
    ------
    InputError
        If an option is invalid, or the model cannot be batched correctly.
    pymc.exceptions.SamplingError
        If a chain stops being finite after tuning. Its `idata` holds the earlier draws, or None.

    References
    ----------
    Welling and Teh (2011), for SGLD; Li et al. (2016), for pSGLD; Chen, Fox and Guestrin (2014),
    for SGHMC; Ding et al. (2014), for SGNHT; Baker et al. (2019), for control variates.

    Examples
    --------
    >>> import numpy as np, pymc as pm, bayesops as bo
    >>> y = np.random.default_rng(0).normal(3, 1, 10_000)
    >>> with pm.Model(coords={"row": range(y.size)}):
    ...     _ = pm.Normal("y", pm.Normal("mu"), observed=y, dims="row")
    ...     idata = bo.sample_sgmcmc(batch_dim="row", random_seed=1, progressbar=False)
    >>> round(float(idata.posterior["mu"].mean()), 1)
    3.0
    """
    began = time.perf_counter()
    model = modelcontext(model)
    options = Options(
        method, batch_size, step_size, smoothing, preconditioner, control_variates, friction, thin
    )
    whole_number("draws", draws)
    whole_number("tune", tune, least=0)
    whole_number("chains", chains)
    cores = available_cores() if cores is None else cores
    whole_number("cores", cores)
    tuning, sampling = _timetable(schedule, tune, draws, cycle_length, peak_temperature)
    recorder = Recorder(model, var_names, idata_kwargs)
    point_rng, tuning_rng, check_rng, *chain_rngs = get_random_generator(
        random_seed, copy=False
    ).spawn(3 + chains)

    failure, reporter = None, Reporter(progressbar)
    with one_blas_thread():
        with reporter.task("Compiling"):
            point = _initial_point(model, initvals, point_rng)
            target = Target(model, point, batch_dim=batch_dim, batch_size=batch_size)
            start, forecast = target.flatten(point), None
            if not recipes.is_manual(target, options):
                forecast = diagnostics.Forecast(
                    target, start, math.ceil(chains / cores) * (tune + draws)
                )
        with reporter.task("Set-up") as advance:
            budget = Budget(
                target,
                chains * (tune + draws),
                lambda stage, spent: advance(0, stage=f"{stage}; {spent:.0%} of the budget"),
            )
            if forecast:
                forecast.before_set_up(budget)
            recipe, started = recipes.set_up(
                target, options, start, tuning_rng, chain_rngs, budget, cores
            )
        setup_passes = budget.passes_spent
        if forecast:
            forecast.after_set_up(recipe, started[0])
        with reporter.task("Tuning", total=1) as advance:
            recipe.tune(started, tuning, cores, advance)

        runs = [Run(chain, sampling, tuning=False) for chain in started]
        try:
            with reporter.task(f"Sampling, thin={started[0].thin}", total=1) as advance:
                run_together(runs, cores, advance)
        except (KeyboardInterrupt, SamplingError) as error:
            failure = error

    idata = None
    if length := min(len(run.draws) for run in runs):
        positions, stats = _stack(runs, length)
        attrs = {"sampling_time": time.perf_counter() - began, "tuning_steps": tune}
        idata = recorder.datatree(target, positions, stats, attrs)
    if isinstance(failure, SamplingError):
        failure.idata = idata
        raise failure
    if idata is None:
        raise KeyboardInterrupt("Interrupted before every chain had made a draw.")
    if failure:
        _log.warning(f"Interrupted: returning the first {length} draws of each chain.")

    inflation = diagnostics.noise_inflation(started, positions, stats["step_size"], check_rng)
    idata["sample_stats"].attrs |= {
        "recipe": recipe.name,
        "method": diagnostics.method_of(started[0]),
        "preconditioner": recipe.preconditioner,
        "batch_size": max(chain.estimator.rows.batch_size for chain in started),
        "setup_passes": setup_passes,
        "noise_inflation": inflation,
    }
    complaints = list(diagnostics.complaints(started, inflation, stats["diverging"]))
    if compute_convergence_checks and not recipe.has_one_centre:
        complaints += diagnostics.check_predictions(idata, target, positions)
    elif compute_convergence_checks and any(rv in model.free_RVs for rv in recorder.variables):
        found = run_convergence_checks(idata, model)
        # PyMC's advice on divergences is for NUTS.
        log_warnings([warning for warning in found if warning.kind != WarningType.DIVERGENCES])
    for message in complaints:
        warnings.warn(message, stacklevel=2)
    recorder.add_log_densities(idata)
    return idata


def _stack(runs: Sequence[Run], length: int) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """The first draws of each run, and their statistics, with chains along the first axis."""
    each = [run.stats for run in runs]
    stats = {name: np.array([one[name][:length] for one in each]) for name in each[0]}
    return np.array([run.draws[:length] for run in runs]), stats


def _timetable(
    kind: str, tune: int, draws: int, cycle_length: int, peak_temperature: float
) -> tuple[Schedule, Schedule]:
    """The schedules for tuning and for sampling."""
    check_choice("schedule", kind, schedules.KINDS)
    whole_number("cycle_length", cycle_length)
    check_number("peak_temperature", peak_temperature)
    if peak_temperature < 1:
        raise InputError(f"peak_temperature must be 1 or more, not {peak_temperature}.")
    if kind == "cyclical":
        first, second = (
            schedules.cyclical(n, cycle_length, peak_temperature) for n in (tune, draws)
        )
        return first, second
    whole = (schedules.constant if kind == "constant" else schedules.decaying)(tune + draws)
    return whole.between(0, tune), whole.between(tune, tune + draws)


def _initial_point(
    model: Model, initvals: Mapping[str, ArrayLike] | None, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    if not isinstance(initvals, Mapping | None):
        raise InputError("initvals must be one dictionary of values by name; chains share it.")
    known = {variable.name for variable in [*model.free_RVs, *model.value_vars]}
    if unknown := [key for key in initvals or {} if getattr(key, "name", key) not in known]:
        raise InputError(f"initvals has {unknown}, which are not free variables of the model.")
    if not model.free_RVs:
        raise InputError("The model has no free variables to sample.")
    return make_initial_point_fn(model=model, overrides=initvals)(int(rng.integers(2**62)))

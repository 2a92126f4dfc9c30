"""Sample a PyMC model with stochastic gradients."""

import logging
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from pymc import modelcontext
from pymc.exceptions import SamplingError
from pymc.initial_point import make_initial_point_fn
from pymc.stats.convergence import WarningType, log_warnings, run_convergence_checks
from pymc.util import get_random_generator
from rich import progress
from threadpoolctl import threadpool_limits
from xarray import DataTree

from bayesops._cores import available_cores
from bayesops._errors import InputError
from bayesops.sgmcmc import diagnostics, results, schedules
from bayesops.sgmcmc.chains import Chain, Run, run_together
from bayesops.sgmcmc.options import Options, check_choice, check_count, check_number
from bayesops.sgmcmc.schedules import Schedule
from bayesops.sgmcmc.target import Target
from bayesops.sgmcmc.tuning import FEWEST_DRAWS_TO_LEARN_FROM, Tuner

_log = logging.getLogger("pymc")

_PASSES_OF_NUTS = 15  # a typical number of gradients for one draw
Stage = Callable[[str], Callable[[float], None]]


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
    initvals: Mapping[str, Any] | None = None,
    var_names: Sequence[str] | None = None,
    cores: int | None = None,
    compute_convergence_checks: bool = True,
    random_seed: Any = None,
    model: Any = None,
    progressbar: bool = True,
) -> DataTree:
    """Draw from the posterior with stochastic-gradient MCMC.

    Batches come from `pm.Minibatch` and `total_size` in the model, or from `batch_dim`. With
    neither, gradients use all the data. The samplers have no accept step, so they are biased:
    the defaults keep the bias small, and `kernel_stein_discrepancy` checks it. Ctrl-C returns
    the draws so far.

    Parameters
    ----------
    draws, tune, chains
        As for `pm.sample`. Each draw, and each tuning iteration, takes `thin` steps.
    method : {"sgld", "psgld", "sghmc", "sgnht"}
        pSGLD adapts its diagonal during tuning only, since adapting for ever is biased.
    batch_dim
        The dimension of the observed variables that holds independent rows.
    batch_size
        Rows per step, with `batch_dim`; 512 by default.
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
        "laplace" is a dense matrix. "auto" is dense up to 1,000 parameters, a diagonal plus a
        few directions above that, and diagonal with `smoothing`.
    control_variates
        Subtract each batch's gradient at the posterior's centre, to cut the noise.
    thin
        Steps per draw; by default enough for nearly independent draws.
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
    compute_convergence_checks, random_seed, model, progressbar
        As for `pm.sample`.

    Returns
    -------
    DataTree
        With the groups of `pm.sample`. `sample_stats` holds `lp` (an estimate, with batches),
        `step_size`, `n_steps`, `diverging` and, with momentum, `friction`. Its attribute
        `noise_inflation` is the estimated fraction by which gradient noise widens the posterior.

    Raises
    ------
    InputError
        If an option is invalid, or the model cannot be batched correctly.
    pymc.exceptions.SamplingError
        If a chain stops being finite after tuning. Its `idata` holds the earlier draws, or None.
    """
    began = time.perf_counter()
    model = modelcontext(model)
    options = Options(
        method, batch_size, step_size, smoothing, preconditioner, control_variates, friction, thin
    )
    check_count("draws", draws)
    check_count("tune", tune, least=0)
    check_count("chains", chains)
    cores = available_cores() if cores is None else cores
    check_count("cores", cores)
    timetable = _timetable(schedule, tune, draws, cycle_length, peak_temperature)
    variables = results.recorded_variables(model, var_names)
    point_rng, tuning_rng, check_rng, *chain_rngs = get_random_generator(
        random_seed, copy=False
    ).spawn(3 + chains)

    failure = None
    with _progress(progressbar) as stage, threadpool_limits(1, "blas"):
        stage("Compiling")
        point = _initial_point(model, initvals, point_rng)
        target = Target(model, point, batch_dim=batch_dim, batch_size=batch_size)
        stage("Finding the centre and scale")
        tuner = Tuner(target, options, tuning_rng, cores)
        tuner.explore(target.flatten(point))
        plan = tuner.plan()
        walkers = [
            Chain(target, options, plan, start, rng)
            for start, rng in zip(tuner.starts(chains), chain_rngs, strict=True)
        ]
        _tune(tuner, walkers, timetable[0], cores, stage("Tuning"))
        passes = walkers[0].thin * target.batch_size // max(1, target.n_rows)
        if passes >= _PASSES_OF_NUTS:
            _log.info(f"Each draw reads the data {passes} times, so pm.sample is probably faster.")

        runs = [Run(chain, timetable[1], tuning=False) for chain in walkers]
        try:
            run_together(runs, cores, stage(f"Sampling, {walkers[0].thin} steps a draw"))
        except (KeyboardInterrupt, SamplingError) as error:
            failure = error

    idata = None
    if length := min(len(run.draws) for run in runs):
        positions = np.array([run.draws[:length] for run in runs])
        each = [run.stats for run in runs]
        stats = {name: np.array([one[name][:length] for one in each]) for name in each[0]}
        attrs = {"sampling_time": time.perf_counter() - began, "tuning_steps": tune}
        idata = results.to_datatree(model, target, variables, positions, stats, attrs)
    if isinstance(failure, SamplingError):
        failure.idata = idata
        raise failure
    if idata is None:
        raise KeyboardInterrupt("Interrupted before every chain had made a draw.")
    if failure:
        _log.warning(f"Interrupted: returning the first {length} draws of each chain.")

    inflation = diagnostics.noise_inflation(walkers, positions, stats["step_size"], check_rng)
    idata["sample_stats"].attrs["noise_inflation"] = inflation
    for message in diagnostics.complaints(walkers, inflation, stats["diverging"]):
        warnings.warn(message, stacklevel=2)
    if compute_convergence_checks and any(rv in model.free_RVs for rv in variables):
        found = run_convergence_checks(idata, model)
        # PyMC's advice on divergences is for NUTS.
        log_warnings([warning for warning in found if warning.kind != WarningType.DIVERGENCES])
    return idata


def _tune(
    tuner: Tuner,
    chains: Sequence[Chain],
    schedule: Schedule,
    cores: int,
    report: Callable[[float], None],
) -> None:
    """Revise the plan on the first half's draws, and the thinning on the second half's."""
    total = int(schedule.kept.sum())
    cyclical = not schedule.kept.all()
    enough = total // 2 >= FEWEST_DRAWS_TO_LEARN_FROM

    def run_half(first: int, last: int, before: float) -> list[np.ndarray]:
        for chain in chains:
            chain.thin = chain.plan.thin if cyclical else tuner.tuning_thin(chain.plan)
        runs = [Run(chain, schedule.between(first, last), tuning=True) for chain in chains]
        run_together(runs, cores, lambda fraction: report(before + fraction / 2))
        return [run.draws for run in runs]

    def steady() -> bool:
        """Draws made on the way to a blow-up teach nothing."""
        return enough and sum(chain.back_offs for chain in chains) == back_offs

    back_offs = 0
    draws = run_half(0, total // 2, 0.0)
    if steady() and tuner.automatic and (cyclical or not tuner.gaussian):
        plan = tuner.widen(chains[0].plan, draws) if cyclical else tuner.revise(draws)
        for chain in chains:
            chain.follow(plan)
    back_offs = sum(chain.back_offs for chain in chains)
    draws = run_half(total // 2, total, 0.5)
    plan = chains[0].plan
    thin = tuner.thinning(plan, draws, chains[0].thin) if steady() and not cyclical else plan.thin
    for chain in chains:
        chain.thin = thin


def _timetable(
    kind: str, tune: int, draws: int, cycle_length: int, peak_temperature: float
) -> tuple[Schedule, Schedule]:
    """The schedules for tuning and for sampling."""
    check_choice("schedule", kind, schedules.KINDS)
    check_count("cycle_length", cycle_length)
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
    model: Any, initvals: Mapping[str, Any] | None, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    if not isinstance(initvals, Mapping | None):
        raise InputError("initvals must be one dictionary of values by name; chains share it.")
    known = {variable.name for variable in [*model.free_RVs, *model.value_vars]}
    if unknown := [key for key in initvals or {} if getattr(key, "name", key) not in known]:
        raise InputError(f"initvals has {unknown}, which are not free variables of the model.")
    if not model.free_RVs:
        raise InputError("The model has no free variables to sample.")
    return make_initial_point_fn(model=model, overrides=initvals)(int(rng.integers(2**62)))


@contextmanager
def _progress(shown: bool) -> Iterator[Stage]:
    """Yield a function that starts a stage, and returns the one that reports on it."""
    columns = (
        progress.TextColumn("{task.description}"),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(*columns, disable=not shown, refresh_per_second=4) as bar:

        def stage(name: str) -> Callable[[float], None]:
            for earlier in bar.task_ids:
                bar.update(earlier, total=1, completed=1)
            task = bar.add_task(name, total=None)
            return lambda fraction: bar.update(task, total=1, completed=fraction)

        yield stage

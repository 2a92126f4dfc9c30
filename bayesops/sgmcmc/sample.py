"""Sample a PyMC model with stochastic gradients."""

import logging
import time
import warnings
from collections.abc import Mapping, Sequence
from typing import NamedTuple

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
from bayesops.sgmcmc.chains import Chain, Run, run_together
from bayesops.sgmcmc.correction import Corrector, Fault
from bayesops.sgmcmc.options import Options, check_number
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
    and chooses the arguments that are left open. Stochastic-gradient steps are slightly biased,
    so the draws are checked with gradients on all the data. If they fail, the chains sample again
    with shorter steps or with NUTS. Ctrl-C returns the draws so far.

    Parameters
    ----------
    draws, tune, chains
        As for `pm.sample`. Each draw, and each tuning iteration, takes `thin` steps. Set-up's
        budget grows with all three.
    method : {"sgld", "psgld", "sghmc", "sgnht"}
        SGLD gains momentum, and so becomes SGHMC, where that mixes much faster. It gives way to
        NUTS where batches would save nothing. Passing a `step_size`, `preconditioner` or
        `smoothing` prevents both. Passing `thin`, a `schedule`, or a `batch_size` below the number
        of rows prevents only the second.
        pSGLD adapts its diagonal during tuning only, since adapting for ever is biased.
    batch_dim
        The dimension of the observed variables that holds independent rows.
    batch_size
        Rows per step. By default it is 512, or the size of the model's `pm.Minibatch`, and more
        where larger batches would give draws sooner.
    step_size
        In preconditioned coordinates. For SGLD and pSGLD it is h in
        `x += h * gradient + sqrt(2 h) * noise`; for SGHMC and SGNHT, the time step. By default
        it is the longest that the curvature and the gradient noise allow. A given step is
        never corrected, and its draws are not checked.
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
        what set-up chose, the `method` that made the draws, the result of their `check`, and any
        `corrections`. `noise_inflation` is the estimated fraction by which gradient noise widens
        the posterior. For a network or a factorisation, `prediction_r_hat` and `prediction_ess`
        take the place of the parameters' diagnostics.

    Raises
    ------
    InputError
        If an option is invalid, or the model cannot be batched correctly.
    pymc.exceptions.SamplingError
        If no correction mends draws that are wrong, or a chain that is not checked stops being
        finite after tuning. Its `idata` holds the draws so far, or None.

    References
    ----------
    Welling and Teh (2011), for SGLD; Li et al. (2016), for pSGLD; Chen, Fox and Guestrin (2014),
    for SGHMC; Ding et al. (2014), for SGNHT; Baker et al. (2019), for control variates; Hoffman
    and Gelman (2014), for NUTS.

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
        method,
        batch_size,
        step_size,
        smoothing,
        preconditioner,
        control_variates,
        friction,
        thin,
        schedule,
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

    reporter = Reporter(progressbar)
    with one_blas_thread():
        with reporter.task("Compiling"):
            point = _initial_point(model, initvals, point_rng)
            target = Target(model, point, None, batch_dim, batch_size, options.may_reparameterise)
            start = target.flatten(point)
            target.check_start(start)  # which also loads the compiled code
        with reporter.task("Set-up") as advance:
            budget = Budget(
                target,
                chains * (tune + draws),
                lambda stage, spent: advance(0, stage=f"{stage}; {spent:.0%} of the budget"),
            )
            recipe, started = recipes.set_up(
                target, options, start, tuning_rng, chain_rngs, budget, cores
            )
        setup_passes = budget.passes_spent
        with reporter.task("Tuning", total=1) as advance:
            recipe.tune(started, tuning, cores, advance)

        corrector = Corrector(recipe, started)
        while True:
            diagnostics.announce(recipe, started[0])
            attempt = _attempt(started, sampling, corrector, cores, reporter)
            if not (attempt.fault and corrector.correct(attempt.fault)):
                break
            _log.warning(corrector.history[-1])
            with reporter.task("Tuning again", total=1) as advance:
                corrector.tune(tune, cores, advance)

    idata, (positions, stats, check, fault, failure) = None, attempt
    if length := positions.shape[1]:
        attrs = {"sampling_time": time.perf_counter() - began, "tuning_steps": tune}
        idata = recorder.datatree(target, positions, stats, attrs)
    if fault and fault.verdict == "failed" and not failure:
        failure = fault.error()
    if isinstance(failure, SamplingError):
        failure.idata = idata
        raise failure
    if idata is None:
        raise KeyboardInterrupt("Interrupted before every chain had made a draw.")
    if failure:
        _log.warning(f"Interrupted: returning the first {length} draws of each chain, unchecked.")

    inflation = diagnostics.noise_inflation(started, positions, stats["step_size"], check_rng)
    idata["sample_stats"].attrs |= {
        "recipe": recipe.name,
        "method": started[0].method,
        "preconditioner": recipe.preconditioner,
        "batch_size": max(chain.estimator.rows.batch_size for chain in started),
        "setup_passes": setup_passes,
        "noise_inflation": inflation,
        "check": check,
        "corrections": " ".join(corrector.history),
    }
    complaints = list(diagnostics.complaints(started, inflation, stats["diverging"]))
    if fault and fault.verdict == "inconclusive":
        complaints.append(
            f"By the gradients at NUTS's draws, {fault.description}. If the density has a jump or "
            "a hard boundary, gradients cannot judge it, and this means nothing. Otherwise the "
            "chains have not mixed: use a longer tune and more draws."
        )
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


class _Attempt(NamedTuple):
    positions: np.ndarray  # (chain, draw, coordinate)
    stats: dict[str, np.ndarray]
    check: str = "skipped"
    fault: Fault | None = None  # what a correction might mend
    failure: KeyboardInterrupt | SamplingError | None = None  # what ended it early


def _attempt(
    chains: Sequence[Chain],
    schedule: Schedule,
    corrector: Corrector,
    cores: int,
    reporter: Reporter,
) -> _Attempt:
    """Make the draws, and judge them."""
    runs = [Run(chain, schedule, tuning=False) for chain in chains]
    try:
        with reporter.task("Sampling", total=1) as advance:
            run_together(runs, cores, diagnostics.forecasting(advance))
        positions, stats = _stack(runs)
        if not corrector.can_judge(positions.shape[1]):
            return _Attempt(positions, stats)
        with reporter.task("Checking"):
            fault = corrector.judge(positions, stats)
        return _Attempt(positions, stats, fault.verdict if fault else "passed", fault)
    except KeyboardInterrupt as interrupt:
        return _Attempt(*_stack(runs), failure=interrupt)
    except SamplingError as error:
        fault = Fault("a chain stopped being finite", is_boundary=True)
        is_open = chains[0].options.is_checked
        return _Attempt(*_stack(runs), fault=fault if is_open else None, failure=error)


def _stack(runs: Sequence[Run]) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """As many draws as every run has, and their statistics, with chains along the first axis."""
    each, length = [run.stats for run in runs], min(len(run.draws) for run in runs)
    stats = {name: np.array([one[name][:length] for one in each]) for name in each[0]}
    return np.array([run.draws[:length] for run in runs]), stats


def _timetable(
    kind: str, tune: int, draws: int, cycle_length: int, peak_temperature: float
) -> tuple[Schedule, Schedule]:
    """The schedules for tuning and for sampling."""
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

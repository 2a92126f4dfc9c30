"""Plan and tune NUTS, which reads all rows in each step and has no bias."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from bayesops.sgmcmc import estimators, preconditioners, schedules
from bayesops.sgmcmc.chains import Chain, Plan, Report, Run, between, run_together
from bayesops.sgmcmc.kernels import nuts
from bayesops.sgmcmc.kernels.factor import Factor
from bayesops.sgmcmc.target import Target
from bayesops.sgmcmc.tuning import planning

type Learner = Callable[[Sequence[np.ndarray]], Factor]  # takes each chain's draws

ACCEPTANCES = (0.8, 0.95, 0.99)  # PyMC's default, and its usual remedies for divergences
FEWEST_ITERATIONS_TO_LEARN = 200  # the first window then has 20 draws from each chain
_SHARE_OF_TUNE = 0.3  # set-up has done most of the work, and the chains pool what they learn

# Each window but the last ends with a new preconditioner. They double, as Stan's do.
_WINDOW_EDGES = (0.0, 0.1, 0.3, 0.7, 1.0)


def plan(target: Target, factor: Factor, acceptance: float = ACCEPTANCES[0]) -> Plan:
    """The first step suits a standard normal (Beskos et al., 2013); tuning does the rest."""
    estimator = estimators.resized(target, estimators.plain(target), target.n_rows)
    return Plan(estimator, factor, target.size**-0.25, math.inf, thin=1, acceptance=acceptance)


def work_per_draw(target: Target, factor: Factor) -> float:
    """If the preconditioner is good: a trajectory is then about 4 sds long."""
    first = plan(target, factor)
    return 4 / first.step * planning.step_work(target, first.estimator, factor)


def tune(
    chains: Sequence[Chain], tune: int, cores: int, report: Report, learn: Learner | None
) -> None:
    """Adapt each chain's step and, between windows, the preconditioner that they share."""
    iterations = max(min(tune, FEWEST_ITERATIONS_TO_LEARN), _SHARE_OF_TUNE * tune)
    has_windows = learn is not None and iterations >= FEWEST_ITERATIONS_TO_LEARN
    for first, last in pairwise(_WINDOW_EDGES if has_windows else (0.0, 1.0)):
        schedule = schedules.constant(round(iterations * last) - round(iterations * first))
        runs = [Run(chain, schedule, tuning=True) for chain in chains]
        run_together(runs, cores, between(report, first, last))
        if learn and last < 1:
            with np.errstate(all="ignore"):
                factor = learn([run.draws for run in runs])
            for chain in chains:
                step = math.exp(chain.step_adaptation[nuts.SETTLED_LOG_STEP])
                chain.follow(replace(chain.plan, factor=factor, step=step))


def rescaled(factor: Factor, offsets: np.ndarray, gradients: np.ndarray) -> Factor:
    """Give each preconditioned coordinate the same spread as its force has, as nutpie does."""
    spread = preconditioners.whiten(factor, offsets).std(0)
    ratio = np.sqrt(spread / preconditioners.force(factor, gradients).std(0))
    return factor._replace(adaptive=np.where(np.isfinite(ratio) & (ratio > 0), ratio, 1.0))

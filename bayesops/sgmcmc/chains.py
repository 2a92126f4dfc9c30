"""Drive chains through a schedule: back off, run in parallel, and stop on request."""

import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import dataclass

import numpy as np
from pymc.exceptions import SamplingError

from bayesops.sgmcmc.kernels import integrators, nuts
from bayesops.sgmcmc.kernels.factor import Factor
from bayesops.sgmcmc.kernels.gradients import Estimator
from bayesops.sgmcmc.options import Options
from bayesops.sgmcmc.schedules import Schedule
from bayesops.sgmcmc.target import Target

type Report = Callable[[float], None]  # takes the fraction of a stage that is done

_MOST_BACK_OFFS = 100
_SECONDS_PER_TURN = 0.1


@dataclass(frozen=True)
class Plan:
    """Everything that tuning decides."""

    estimator: Estimator
    factor: Factor
    step: float
    friction: float  # infinite for SGLD and pSGLD
    thin: int
    mean_square: np.ndarray | None = None  # where pSGLD's running average starts
    wanted_thin: int = 0  # what it would be without a cap, if tuning has found that out
    acceptance: float | None = None  # for NUTS: what its step is tuned to

    @property
    def is_exact(self) -> bool:
        return self.acceptance is not None

    @property
    def has_momentum(self) -> bool:
        return self.friction < math.inf

    def step_size[T: (float, np.ndarray)](self, step: T) -> T:
        """An integrator's step in the method's customary units."""
        return step if self.has_momentum or self.is_exact else step**2 / 2


class Chain:
    """One chain's state. Its draws depend on its own random numbers alone."""

    def __init__(
        self,
        target: Target,
        options: Options,
        plan: Plan,
        start: np.ndarray,
        rng: np.random.Generator,
    ) -> None:
        self.target, self.options, self.rng = target, options, rng
        self.start = np.array(start)
        self.back_offs = 0
        size = target.size
        self.state = integrators.State(
            position=self.start.copy(),
            momentum=rng.standard_normal(size),
            estimate=np.zeros(size + 1),
            force=np.zeros(size),
            mean_square=np.ones(size),
            scalars=np.zeros(3),
        )
        self.follow(plan)

    def follow(self, plan: Plan) -> None:
        """Continue from the current position under a new plan."""
        self.plan, self.thin, self.stale = plan, plan.thin, True
        self.factor = plan.factor._replace(adaptive=plan.factor.adaptive.copy())
        control = plan.estimator.control  # each chain moves its own anchor
        control = control._replace(anchor=control.anchor.copy(), exact=control.exact.copy())
        self.estimator = plan.estimator._replace(control=control)
        self._reset_adaptation()

    def _reset_adaptation(self) -> None:
        known = self.plan.mean_square
        self.state.mean_square[:] = 1.0 if known is None else known
        self.state.scalars[integrators.SQUARES_SEEN] = 0 if known is None else 10_000
        self.state.scalars[integrators.THERMOSTAT] = self.plan.friction
        self.step_adaptation = np.zeros(4)
        self.step_adaptation[[nuts.LOG_STEP, nuts.SETTLED_LOG_STEP]] = math.log(self.plan.step)

    @property
    def method(self) -> str:
        if self.plan.is_exact:
            return "nuts"
        asked_for = self.options.method
        return "sghmc" if asked_for == "sgld" and self.plan.has_momentum else asked_for

    def steps(self, fractions: np.ndarray) -> np.ndarray:
        """The integrator's steps, for fractions of the planned step size."""
        fractions = fractions * 0.5**self.back_offs
        return self.plan.step * (fractions if self.plan.has_momentum else np.sqrt(fractions))

    def restart(self, position: np.ndarray) -> None:
        self.state.position[:] = position
        self.state.momentum[:] = self.rng.standard_normal(self.target.size)
        self.state.scalars[integrators.THERMOSTAT] = self.plan.friction
        self.state.scalars[integrators.ROWS_SINCE_ANCHOR] = math.inf
        self.stale = True

    def back_off(self) -> None:
        """Return to the start with half the step size."""
        if self.back_offs == _MOST_BACK_OFFS:
            raise self.failure("even with a vanishing step size")
        self.back_offs += 1
        self._reset_adaptation()
        self.restart(self.start)

    def remedies(self) -> list[str]:
        """What the user could still change, to make steps gentler and less noisy."""
        options, rows = self.options, self.estimator.rows
        found = ["a longer tune" if options.step_size is None else "a smaller step_size"]
        if not rows.reads_all:
            found.append(f"a batch_size above {rows.batch_size:,}")
            if not options.control_variates:
                found.append("control_variates=True")
        return found

    def failure(self, when: str) -> SamplingError:
        return SamplingError(
            f"A chain stopped {when}: {self.target.blame(self.state.position)}. Use "
            f"{', or '.join(self.remedies())}. If the density has a hard boundary, give the "
            "variable a transform that removes it, or use pm.sample."
        )


class Run:
    """A chain's way through one schedule, and the draws that it has made."""

    def __init__(self, chain: Chain, schedule: Schedule, tuning: bool) -> None:
        self.chain, self._schedule, self._tuning = chain, schedule, tuning
        self.total = schedule.kept.size
        self.done = 0
        self._draws = np.empty((self.total, chain.target.size))
        self._stats = np.empty((self.total, len(integrators.STATISTICS)))
        self._before = chain.state.position.copy()

    def advance(self, count: int, stop: np.ndarray | None = None) -> None:
        """Make up to `count` more iterations; how they are split up changes nothing."""
        stop = np.zeros(1, bool) if stop is None else stop
        end = min(self.done + count, self.total)
        fill = self._fill_exactly if self.chain.plan.is_exact else self._fill
        while self.done < end and not stop[0]:
            made, status = fill(slice(self.done, end), stop)
            self.chain.stale = False
            self.done += made
            if status == integrators.NOT_FINITE:
                self._recover()

    def _fill(self, part: slice, stop: np.ndarray) -> tuple[int, int]:
        chain, options = self.chain, self.chain.options
        dynamics = integrators.Dynamics(
            friction=chain.plan.friction,
            thermostat=options.method == "sgnht",
            adapt_diagonal=options.method == "psgld" and self._tuning,
            clip=options.step_size is None,
        )
        return integrators.advance(
            chain.target.density,
            chain.estimator,
            chain.factor,
            dynamics,
            chain.state,
            chain.steps(self._schedule.step_size[part]),
            self._schedule.temperature[part],
            int(chain.thin),
            chain.stale,
            chain.rng,
            stop,
            self._draws[part],
            self._stats[part],
        )

    def _fill_exactly(self, part: slice, stop: np.ndarray) -> tuple[int, int]:
        chain = self.chain
        return nuts.advance(
            chain.target.density,
            chain.estimator,
            chain.factor,
            chain.state,
            chain.step_adaptation,
            chain.plan.step,
            chain.plan.acceptance,
            self._tuning,
            chain.stale,
            chain.rng,
            stop,
            self._draws[part],
            self._stats[part],
        )

    def _recover(self) -> None:
        if not self._schedule.kept[self.done]:  # exploration may stray, and counts for nothing
            draws = self.draws
            self.chain.restart(draws[-1] if len(draws) else self._before)
            self.done += 1
        elif self._tuning:
            self.chain.back_off()
        else:
            raise self.chain.failure("after tuning")

    def _kept(self, array: np.ndarray) -> np.ndarray:
        kept = self._schedule.kept[: self.done]
        return array[: self.done] if kept.all() else array[: self.done][kept]

    @property
    def draws(self) -> np.ndarray:
        return self._kept(self._draws)

    @property
    def stats(self) -> dict[str, np.ndarray]:
        plan, stats = self.chain.plan, self._kept(self._stats)
        named = {
            "lp": stats[:, integrators.LOGP],
            "step_size": plan.step_size(stats[:, integrators.STEP]),
            "n_steps": stats[:, integrators.STEPS_TAKEN].astype(int),
            "diverging": stats[:, integrators.DIVERGING] > 0,
        }
        if plan.has_momentum:
            named["friction"] = stats[:, integrators.FRICTION]
        return named


def between(report: Report, first: float, last: float) -> Report:
    """The report for the part of a stage between two fractions."""
    return lambda done: report(first + (last - first) * done)


def run_together(runs: Sequence[Run], cores: int, report: Report = lambda fraction: None) -> None:
    """Finish the runs on `cores` threads. They take turns, so an interrupt finds them level."""
    stop = np.zeros(1, bool)

    def turn(count: int) -> None:
        futures = [pool.submit(run.advance, count, stop) for run in runs]
        # The timeout lets Windows deliver Ctrl-C.
        while (waited := wait(futures, 0.5, FIRST_EXCEPTION)).not_done:
            for future in waited.done:
                future.result()
        for future in futures:
            future.result()

    with ThreadPoolExecutor(cores, thread_name_prefix="sgmcmc") as pool:
        try:
            _take_turns(runs, turn, report)
        finally:
            stop[0] = True


def _take_turns(runs: Sequence[Run], turn: Callable[[int], object], report: Report) -> None:
    count = 1
    while runs[0].done < runs[0].total:
        began = time.perf_counter()
        turn(count)
        speed = count / (time.perf_counter() - began + 1e-9)
        count = min(10 * count, math.ceil(speed * _SECONDS_PER_TURN))
        report(runs[0].done / runs[0].total)

"""The recipe for a posterior with no single centre: networks and factorisations.

Their parameters can swap places, change signs or rotate without changing a prediction, so nothing
that is measured at one point holds for long. Each chain starts from its own variational fit, and
has its own plan:

- momentum (SGHMC; Chen et al., 2014), which carries it along flat, curved valleys;
- a diagonal preconditioner that equilibrates the Hessian (Dauphin et al., 2015), adapted in windows
  during tuning and then frozen;
- a control variate whose anchor follows the chain (SVRG; Dubey et al., 2016).

Mixing is judged on the log-likelihood of a sample of rows, since that does not change with the
parameters' labels.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from bayesops.sgmcmc import estimators, preconditioners
from bayesops.sgmcmc.chains import Chain, Plan, Report, Run, between, run_together
from bayesops.sgmcmc.kernels.gradients import Estimator
from bayesops.sgmcmc.options import Options
from bayesops.sgmcmc.schedules import Schedule
from bayesops.sgmcmc.target import Target
from bayesops.sgmcmc.tuning import calibration, planning
from bayesops.sgmcmc.tuning.budget import Budget
from bayesops.sgmcmc.tuning.calibration import Noise
from bayesops.sgmcmc.tuning.planning import Dynamics
from bayesops.sgmcmc.tuning.variational import MeanField

# Each window ends in costly probes, and a shorter one cannot show how alike its draws are.
_MOST_WINDOWS, _SHORTEST_WINDOW = 5, 25
# A probe costs gradients, and the windows average out its noise.
_POINTS_PER_WINDOW, _PROBES_PER_POINT = 3, 4
_STEP_MARGIN = 0.8  # times 1 / sqrt(curvature); the chain may wander to where that is 6 times more
_NOISE_ALLOWANCE = 0.15  # what gradient noise may add to the variance, in the worst direction
_WORK_PER_DRAW, _PASSES_PER_DRAW = 2e7, 4  # a draw may cost the greater of these
_LONGEST_THIN = 1000  # bounds the wait for a chain that hardly moves
_AUTOCORRELATION_TIME = 3.0  # in draws: what thinning aims at, for nine monitored rows in ten
_MONITORED_ROWS = 200  # leaves 20 above the ninth decile, at little cost for each draw


def monitor(target: Target, draws: np.ndarray) -> np.ndarray:
    """The log-likelihood of evenly spaced rows, or else the log density: (chain, draw, row)."""
    rows = np.linspace(0, target.n_rows - 1, min(target.n_rows, _MONITORED_ROWS)).astype(np.int64)

    def values(position: np.ndarray) -> np.ndarray:
        logp, _, pointwise = target.evaluate(position, rows)
        return pointwise if rows.size else np.array([logp])

    return np.array([[values(position) for position in chain] for chain in draws])


class AdaptiveRecipe:
    has_one_centre = False
    name = "no single centre"
    learner = None  # each chain has its own preconditioner

    def __init__(
        self, target: Target, options: Options, fits: Sequence[MeanField], rng: np.random.Generator
    ) -> None:
        self._target, self._options, self._fits, self._rng = target, options, fits, rng
        self._most_work = max(_WORK_PER_DRAW, _PASSES_PER_DRAW * target.pass_work)
        self._wanted_work = self._most_work  # for each draw
        self._noise_of_one_row: dict[Chain, Noise] = {}
        self.preconditioner = "none" if options.preconditioner is None else "diagonal"

    def chains(self, rngs: Sequence[np.random.Generator], budget: Budget) -> list[Chain]:
        target, chains = self._target, []
        for fit, rng in zip(self._fits, rngs, strict=False):
            budget.report()
            points = fit.mean + fit.sd * self._rng.standard_normal(
                (_POINTS_PER_WINDOW, target.size)
            )
            points[[not target.is_finite_at(point) for point in points]] = fit.mean
            scale = fit.sd if self._options.preconditioner else np.ones(target.size)
            estimator = estimators.plain(target)
            scale = self._equilibrate(estimator, scale, points, rate=1.0)
            estimator = self._reduce_variance(estimator, fit.mean, scale)
            factor = preconditioners.diagonal(scale)
            noise = calibration.gradient_noise(target, estimator, factor, points, self._rng, 100)
            plan = self._plan(estimator, scale, points, noise)
            chains.append(Chain(target, self._options, plan, points[0], rng))
        return chains

    def tune(self, chains: Sequence[Chain], schedule: Schedule, cores: int, report: Report) -> None:
        """After each window, fit every chain's plan to where that chain now is."""
        total = int(schedule.kept.sum())
        windows = max(1, min(_MOST_WINDOWS, total // _SHORTEST_WINDOW))
        edges = np.linspace(0, total, windows + 1).astype(int)
        for first, last in pairwise(edges if total else ()):
            for chain in chains:  # tuning needs fewer independent draws than the result does
                chain.thin = self._options.thin or math.ceil(chain.plan.thin / 2)
            runs = [Run(chain, schedule.between(first, last), tuning=True) for chain in chains]
            run_together(runs, cores, between(report, first / total, last / total))
            with np.errstate(all="ignore"):
                if last - first >= _SHORTEST_WINDOW:
                    self._update_thinning(runs)
                for run in runs:
                    self._adapt(run.chain, run.draws)

    def _update_thinning(self, runs: Sequence[Run]) -> None:
        values = monitor(self._target, np.array([run.draws for run in runs]))
        time = np.quantile(calibration.autocorrelation_times(values), 0.9)
        work = np.mean([run.chain.thin * self._step_work(run.chain.plan.estimator) for run in runs])
        self._wanted_work = float(work * max(time, 1.0) / _AUTOCORRELATION_TIME)

    def _adapt(self, chain: Chain, draws: np.ndarray) -> None:
        points = draws[np.linspace(len(draws) // 2, len(draws) - 1, _POINTS_PER_WINDOW).astype(int)]
        scale = self._equilibrate(chain.estimator, chain.factor.scale, points, rate=0.5)
        estimator = self._reduce_variance(chain.estimator, chain.state.position, scale)
        chain.follow(replace(chain.plan, estimator=estimator))
        noise = calibration.noise_along(chain, preconditioners.diagonal(scale), self._rng)
        chain.follow(self._plan(chain.estimator, scale, points, self._steadied(chain, noise)))
        if self._options.step_size is None:  # the new step was measured afresh
            chain.back_offs = 0
        chain.start = chain.state.position.copy()

    def _steadied(self, chain: Chain, noise: Noise) -> Noise:
        """Its geometric mean with the last window's.

        A faster chain strays further from its anchor, and so meets more noise. Plans that followed
        the latest noise alone would swing between too fast and too slow.
        """
        rows = chain.estimator.rows.batch_size
        now = noise.times(rows)
        before = self._noise_of_one_row.get(chain, now)
        self._noise_of_one_row[chain] = Noise(*np.sqrt(np.multiply(before, now)))
        return self._noise_of_one_row[chain].times(1 / rows)

    def _equilibrate(
        self, estimator: Estimator, scale: np.ndarray, points: np.ndarray, rate: float
    ) -> np.ndarray:
        """Move the scales, at this rate, towards those that give the Hessian's rows length 1.

        Products with random signs estimate those lengths. Unlike the Hessian's diagonal, they are
        positive at a saddle.
        """
        if self._options.preconditioner is None:
            return scale
        factor, products = preconditioners.diagonal(scale), []
        for point in points:
            signs = self._rng.choice([-1.0, 1.0], (_PROBES_PER_POINT, scale.size))
            hessian = calibration.hessian_at(self._target, estimator, point, scale, self._rng)
            products.append(hessian.times(signs, factor, nudge=0.1))
        lengths = np.sqrt(np.mean(np.concatenate(products) ** 2, axis=0))
        return scale * np.clip(np.nan_to_num(lengths, nan=1.0) ** (-rate / 2), 0.1, 2)

    def _reduce_variance(
        self, estimator: Estimator, position: np.ndarray, scale: np.ndarray
    ) -> Estimator:
        """Anchor a control variate here, and draw rows by their leverage around it."""
        target = self._target
        if estimator.rows.reads_all or not self._options.control_variates:
            return estimator
        nearby = position + scale * self._rng.standard_normal((_PROBES_PER_POINT, target.size))
        estimator = estimators.by_leverage(target, estimator, position, nearby)
        return estimators.anchored(target, estimator, position, moves=True)

    def _step_work(self, estimator: Estimator) -> float:
        identity = preconditioners.diagonal(np.ones(self._target.size))
        return planning.step_work(self._target, estimator, identity)

    def _plan(
        self, estimator: Estimator, scale: np.ndarray, points: np.ndarray, noise: Noise
    ) -> Plan:
        """The batch, friction and step that carry the chain furthest for a draw's work."""
        target, options = self._target, self._options
        factor, mean_square = preconditioners.diagonal(scale), None
        if options.method == "psgld":
            gradients = estimators.estimates(target, estimator, points.repeat(10, 0), self._rng)
            factor, mean_square = preconditioners.with_rmsprop(factor, gradients)
            noise = noise.times(factor.adaptive.max() ** 2)
        longest = options.given_step
        if longest is None:
            curvature = calibration.curvatures(target, estimator, factor, points, self._rng)
            longest = _STEP_MARGIN / math.sqrt(curvature.max())

        choices, costs = [], []
        for batch, own_noise in planning.batches(target, estimator, noise, options.may_grow_batch):
            wanted_thin = self._wanted_work / self._step_work(batch)
            friction = self._friction(longest, wanted_thin, own_noise)
            step = options.given_step or planning.noise_limited_step(
                longest, friction, own_noise.largest, _NOISE_ALLOWANCE
            )
            choices.append(Dynamics(batch, friction, step))
            diffusion = step**2 / math.tanh(friction * step / 2)  # in each step
            costs.append(self._step_work(batch) / diffusion)
        estimator, friction, step = planning.cheapest(choices, costs)
        thin = self._thin(estimator, min(self._wanted_work, self._most_work))
        wanted = 0 if options.thin else round(self._wanted_work / self._step_work(estimator))
        return Plan(estimator, factor, step, friction, thin, mean_square, wanted)

    def _thin(self, estimator: Estimator, work: float) -> int:
        steps = math.ceil(work / self._step_work(estimator))
        return self._options.thin or min(steps, _LONGEST_THIN)

    def _friction(self, step: float, wanted_thin: float, noise: Noise) -> float:
        """Momentum lasts as long as the predictions take to change, unless noise needs damping.

        A shorter step would also undo the noise. But the chain would then hardly leave its anchor,
        and the next window would measure too little noise.
        """
        options = self._options
        if not (options.has_momentum or options.may_add_momentum):
            return math.inf
        if options.friction is not None:
            return float(options.friction)
        least = 1 / (_AUTOCORRELATION_TIME * max(wanted_thin, 3) * step)
        return max(least, planning.absorbing_friction(step, noise.largest, _NOISE_ALLOWANCE))

"""The recipe for a posterior with one centre: regressions, hierarchies and fields.

The Laplace approximation preconditions the chains, and control variates at the centre remove most
of the batch noise (Baker et al., 2019). If the approximation's gradients do not match the
posterior's, pilot chains correct it window by window, as NUTS adapts its mass matrix. Where
batches would save nothing, the chains are NUTS's.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from bayesops.sgmcmc import estimators, preconditioners, schedules
from bayesops.sgmcmc.chains import Chain, Plan, Report, Run, between, run_together
from bayesops.sgmcmc.kernels.factor import Factor
from bayesops.sgmcmc.kernels.gradients import Estimator
from bayesops.sgmcmc.options import Options
from bayesops.sgmcmc.schedules import Schedule
from bayesops.sgmcmc.target import Point, Target
from bayesops.sgmcmc.tuning import calibration, exact, planning
from bayesops.sgmcmc.tuning.budget import Budget
from bayesops.sgmcmc.tuning.calibration import Noise
from bayesops.sgmcmc.tuning.laplace import Laplace, Structure
from bayesops.sgmcmc.tuning.planning import Dynamics

FEWEST_DRAWS_TO_LEARN_FROM = 50  # fewer give a variance no better than to a fifth

_PILOT = Options(method="sghmc")
# The pilots share one budget: more of them, or more thinning, would leave each few draws.
_MOST_PILOT_CHAINS, _LONGEST_PILOT_THIN = 4, 50
# The first windows can agree before the chains have spread; the cap ends pilots that never settle.
_FEWEST_WINDOWS, _MOST_WINDOWS = 3, 12
_SHORTEST_WINDOW = 200  # draws over all pilot chains; at best they give a variance to a tenth
_LAPLACE_MISMATCH = 0.2  # root mean square error of the force, in the worst coordinate
# What gradient noise may add to the variance, in the direction where it is worst.
_NOISE_IF_GAUSSIAN, _NOISE_OTHERWISE, _NOISE_IN_PILOTS = 0.05, 0.09, 0.2
_MOMENTUM_MUST_SAVE = 2.0  # before it takes the place of SGLD
_LEVERAGE_PROBES = 24  # each costs two passes, and rough scores only make the batches noisier
# Steps that any draw may take, and a bound on the wait for a chain that hardly moves.
_CHEAP_THIN, _LONGEST_THIN = 20, 1000
_WORK_PER_DRAW = 3e7  # between those two, the cost of a step decides
_THIN_WITHOUT_BATCHES = 400  # always allowed, since NUTS may take more gradients still
_LARGEST_SCALE = 30  # elements of a variable that may hold scales; a Cholesky factor has several


class CentredRecipe:
    """What is known of the posterior, and the plan that follows from it."""

    has_one_centre = True

    def __init__(
        self, target: Target, options: Options, laplace: Laplace, rng: np.random.Generator
    ) -> None:
        self._target, self._options, self._rng = target, options, rng
        self._centre, self._geometry, is_proper = laplace
        self._estimator = estimators.anchored(target, estimators.plain(target), self._centre)
        self._leverage_is_current = False
        self._nonlinearity = 1.0  # that of a centred scale whose effects are well known
        white = rng.standard_normal((self._window_size(), target.size))
        # Typical points in random order, and each one's offset from the mean of its own chain.
        self._offsets = preconditioners.colour(self._geometry.factor, white)
        self._points = self._centre + self._offsets
        self.is_gaussian = is_proper and self._matches_gradients(white[:100])

    @property
    def name(self) -> str:
        return "near-Gaussian" if self.is_gaussian else "one centre"

    @property
    def preconditioner(self) -> str:
        kind = self._options.preconditioner
        if kind is None:
            return "none"
        # Smoothing takes the place of the correlations: doing both would count them twice.
        if kind == "diagonal" or (kind == "auto" and any((self._options.smoothing or {}).values())):
            return "diagonal"
        return self._geometry.structure.value

    @property
    def _may_start_exact(self) -> bool:
        may_read_all = self._options.may_grow_batch or not self._target.n_rows
        return self._options.may_start_exact and may_read_all

    def _window_size(self) -> int:
        is_dense = self._geometry.structure is Structure.DENSE
        return int(np.clip(6 * self._target.size, 400, 3000)) if is_dense else 400

    def _matches_gradients(self, white: np.ndarray) -> bool:
        """The product of two independent errors leaves minibatch noise out."""
        first, second = (
            white + preconditioners.force(self._geometry.factor, self._gradients(len(white)))
            for _ in range(2)
        )
        return bool(np.all((first * second).mean(0) < _LAPLACE_MISMATCH**2))

    def _gradients(self, count: int) -> np.ndarray:
        estimator = estimators.nearly_exact(self._target, self._estimator)
        return estimators.estimates(self._target, estimator, self._points[:count], self._rng)

    def starts(self, count: int) -> list[np.ndarray]:
        """Starting points for chains."""
        finite = (point for point in self._points if self._target.is_finite_at(point))
        return [next(finite, self._centre) for _ in range(count)]

    def chains(self, rngs: Sequence[np.random.Generator], budget: Budget) -> list[Chain]:
        plan = self.plan(budget)
        pairs = zip(self.starts(len(rngs)), rngs, strict=True)
        return [Chain(self._target, self._options, plan, start, rng) for start, rng in pairs]

    def run_pilots(self, spread: np.ndarray, count: int, cores: int, budget: Budget) -> None:
        """Learn from short SGHMC chains, which start within `spread` of the centre."""
        target, count = self._target, min(count, _MOST_PILOT_CHAINS)
        self._points = self._centre + spread * np.sign(self._offsets)
        chains: list[Chain] = []
        keep_going = budget.allowance(0.6)
        for window in range(1, _MOST_WINDOWS + 1):
            factor = self._geometry.factor
            estimator, friction, step = self._choose_dynamics(factor, 1.0, budget, pilot=True)
            if window > 1 and estimator.rows.reads_all and self._may_start_exact:
                break  # NUTS learns as it tunes
            work = planning.step_work(target, estimator, factor)
            most_steps = self._window_size() * min(math.ceil(1.5 / step), _LONGEST_PILOT_THIN)
            steps = budget.affordable(work, 0.25, _SHORTEST_WINDOW, most_steps)
            draws = min(steps, self._window_size())
            schedule = schedules.constant(draws // count)
            plan = Plan(estimator, factor, step, friction, thin=steps // draws)
            chains = chains or [
                Chain(target, _PILOT, plan, start, rng)
                for start, rng in zip(self.starts(count), self._rng.spawn(count), strict=True)
            ]
            for chain in chains:
                chain.follow(plan)
                chain.back_offs = 0
            runs = [Run(chain, schedule, tuning=True) for chain in chains]
            run_together(runs, cores, budget.charging(draws * plan.thin * work))

            self._learn([run.draws for run in runs], budget)
            gain = self._slowest_variance(factor) / self._slowest_variance(self._geometry.factor)
            if (window >= _FEWEST_WINDOWS and 0.5 < gain < 2) or not keep_going():
                break
        self._leverage_is_current = False  # it was scored on a first guess at the posterior

    def _observe(self, draws: Sequence[np.ndarray]) -> None:
        """Take each chain's draws as the points at which to calibrate."""
        order = self._rng.permutation(sum(map(len, draws)))[: 2 * self._window_size()]
        self._points = np.concatenate(draws)[order]
        # Chains in different modes must not make the gap between them look like a scale.
        self._offsets = np.concatenate([chain - chain.mean(0) for chain in draws])[order]

    def _learn(self, draws: Sequence[np.ndarray], budget: Budget) -> Factor:
        """Observe draws, move the control variates to their mean, and refine the geometry.

        Return the preconditioner for NUTS, whose one step must suit every coordinate.
        """
        self._observe(draws)
        target, (structure, factor, span) = self._target, self._geometry
        self._estimator = estimators.anchored(target, self._estimator, self._points.mean(0))
        work = estimators.work_of(target, estimators.nearly_exact(target, self._estimator))
        wanted = len(self._points) if structure is Structure.DENSE else 400
        gradients = self._gradients(budget.affordable(work, 0.2, 50, wanted))
        usable = np.isfinite((gradients**2).sum(1))
        if usable.sum() < 2:
            return factor
        offsets, gradients = self._offsets[: len(usable)][usable], gradients[usable]
        gradients -= gradients.mean(0)
        if span is not None:
            factor = preconditioners.refine_within(factor, span, offsets, gradients)
        elif structure is Structure.DENSE:
            factor = preconditioners.refine_dense(factor, offsets, gradients)
        else:
            factor = preconditioners.refine_low_rank(factor, offsets, gradients)
        self._geometry = self._geometry._replace(factor=factor)
        each = calibration.nonlinearity(factor, offsets, gradients)
        scales = [each[at] for at in target.slices.values() if at.stop - at.start <= _LARGEST_SCALE]
        self._nonlinearity = float(np.concatenate([[0.0], *scales]).max())
        return exact.rescaled(factor, offsets, gradients)

    def learner(self, draws: Sequence[np.ndarray]) -> Factor:
        return self._learn(draws, Budget(self._target, sum(map(len, draws))))

    def plan(self, budget: Budget) -> Plan:
        options, target = self._options, self._target
        if self._may_start_exact and not target.n_rows:
            return exact.plan(target, self._factor())
        factor, mean_square = self._factor(), None
        if options.method == "psgld":
            gradients = estimators.estimates(target, self._chosen(), self._points, self._rng)
            factor, mean_square = preconditioners.with_rmsprop(factor, gradients)
        slowest = self._slowest_variance(factor)
        if options.given_step is None:
            dynamics = self._choose_dynamics(factor, slowest, budget)
        else:
            friction = (
                float(options.friction or slowest**-0.5) if options.has_momentum else math.inf
            )
            dynamics = Dynamics(self._chosen(), friction, options.given_step)
        steps = planning.relaxation_steps(dynamics, slowest)
        steps -= 0.4 * max(0, steps - _CHEAP_THIN)  # costly draws may be more alike
        plan = Plan(dynamics.estimator, factor, dynamics.step, dynamics.friction, 1, mean_square)
        return self._thinned(plan, steps)

    def _thinned(self, plan: Plan, steps: float) -> Plan:
        """Take that many steps for each draw, up to a cap; or use NUTS if that costs no more."""
        options, target = self._options, self._target
        if options.thin:
            return replace(plan, thin=options.thin)
        work = planning.step_work(target, plan.estimator, plan.factor)
        if self._may_start_exact:
            is_dearer = steps * work > exact.work_per_draw(target, plan.factor)
            if is_dearer or plan.estimator.rows.reads_all:
                return exact.plan(target, plan.factor)
        affordable = _WORK_PER_DRAW / work
        least = _CHEAP_THIN if self._target.n_rows else _THIN_WITHOUT_BATCHES
        cap, wanted = int(np.clip(affordable, least, _LONGEST_THIN)), math.ceil(min(steps, 1e9))
        return replace(plan, thin=min(wanted, cap), wanted_thin=wanted)

    def _factor(self) -> Factor:
        factor = self._geometry.factor
        if self.preconditioner == "none":
            factor = preconditioners.diagonal(np.ones(self._target.size))
        elif self.preconditioner == "diagonal":
            factor = preconditioners.nearest_diagonal(factor)
        return preconditioners.smoothed(factor, self._target, self._options.smoothing)

    def _chosen(self, pilot: bool = False) -> Estimator:
        """Set-up always has control variates; the user's chains may do without."""
        if pilot or self._options.control_variates:
            return self._estimator
        return estimators.plain(self._target)

    def _measure(self, factor: Factor, budget: Budget, pilot: bool) -> tuple[np.ndarray, Noise]:
        """Curvatures and noise. Where noise would shorten the step, draw rows by leverage."""
        target, points, rng = self._target, self._points, self._rng

        def measure() -> tuple[np.ndarray, Noise]:
            work = (calibration.POWER_ITERATIONS + 1) * target.cost.of(
                estimators.probe_size(target)
            )
            count = budget.affordable(work, 0.15, 4, 16 if pilot or self.is_gaussian else 100)
            curvature = calibration.curvatures(target, self._estimator, factor, points[:count], rng)
            estimator = self._chosen(pilot)
            count = budget.affordable(2 * estimators.work_of(target, estimator), 0.15, 100, 2000)
            return curvature, calibration.gradient_noise(
                target, estimator, factor, points, rng, count
            )

        curvature, noise = measure()
        longest = planning.stable_step(curvature, self.is_gaussian, momentum=False)
        is_noisy = self._tolerable_step(longest, math.inf, noise, pilot=False) < 0.7 * longest
        control = self._chosen(pilot).control
        if is_noisy and control.is_on and not self._leverage_is_current:
            count = budget.affordable(2 * target.pass_work, 0.25, 4, _LEVERAGE_PROBES)
            self._estimator = estimators.by_leverage(
                target, self._estimator, control.anchor, points[:count]
            )
            self._leverage_is_current = True
            return measure()
        return curvature, noise

    def _tolerable_step(self, step: float, friction: float, noise: Noise, pilot: bool) -> float:
        if pilot or self.is_gaussian:
            allowance = _NOISE_IN_PILOTS if pilot else _NOISE_IF_GAUSSIAN
            return planning.noise_limited_step(step, friction, noise.largest, allowance)
        step = planning.noise_limited_step(step, friction, noise.largest, _NOISE_OTHERWISE)
        allowance = planning.shared_scale_allowance(self._target.size, self._nonlinearity)
        return planning.noise_limited_step(step, friction, noise.mean, allowance)

    def _choose_dynamics(
        self, factor: Factor, slowest: float, budget: Budget, pilot: bool = False
    ) -> Dynamics:
        """The batch, friction and step that relax the slowest direction with the least work."""
        target, options = self._target, self._options
        curvature, noise = self._measure(factor, budget, pilot)
        critical_damping = slowest**-0.5
        if pilot or options.has_momentum:
            frictions = [1.0 if pilot else float(options.friction or critical_damping)]
        elif options.may_add_momentum and not self.is_gaussian:
            step = planning.stable_step(curvature, gaussian=False, momentum=True)
            frictions = [math.inf, *planning.frictions(critical_damping, step)]
        else:
            frictions = [math.inf]

        choices, costs = [], []
        may_grow = pilot or options.may_grow_batch
        for estimator, own_noise in planning.batches(target, self._chosen(pilot), noise, may_grow):
            for friction in frictions:
                momentum = friction < math.inf
                step = planning.stable_step(curvature, self.is_gaussian, momentum)
                step = self._tolerable_step(step, friction, own_noise, pilot)
                choices.append(Dynamics(estimator, friction, step))
                steps = max(1.0, planning.relaxation_steps(choices[-1], slowest))
                cost = steps * planning.step_work(target, estimator, factor)
                costs.append(cost * _MOMENTUM_MUST_SAVE if momentum else cost)
        return planning.cheapest(choices, costs)

    def _slowest_variance(self, factor: Factor) -> float:
        white = preconditioners.whiten(factor, self._offsets)
        return max(calibration.largest_variance(white), 1e-100)

    def tune(self, chains: Sequence[Chain], schedule: Schedule, cores: int, report: Report) -> None:
        """Revise the plan on the first half's draws, and the thinning on the second half's."""
        total, is_cyclical = int(schedule.kept.sum()), not schedule.kept.all()

        def run_half(first: int, last: int) -> list[np.ndarray] | None:
            """The draws, unless they are too few, or were made on the way to a blow-up."""
            if chains[0].plan.is_exact:  # which is tuned in its own way
                return None
            back_offs = sum(chain.back_offs for chain in chains)
            for chain in chains:
                chain.thin = chain.plan.thin if is_cyclical else self._tuning_thin(chain.plan)
            runs = [Run(chain, schedule.between(first, last), tuning=True) for chain in chains]
            run_together(runs, cores, between(report, *((0.5, 1) if first else (0, 0.5))))
            is_steady = sum(chain.back_offs for chain in chains) == back_offs
            is_enough = total // 2 >= FEWEST_DRAWS_TO_LEARN_FROM
            return [run.draws for run in runs] if is_steady and is_enough else None

        def follow(plan: Plan) -> None:
            for chain in chains:
                chain.follow(plan)

        plan = chains[0].plan
        if (draws := run_half(0, total // 2)) and (is_cyclical or not self.is_gaussian):
            budget = Budget(self._target, len(chains) * total)
            plan = self._widen(plan, draws, budget) if is_cyclical else self.revise(draws, budget)
            follow(plan)
        if (draws := run_half(total // 2, total)) and not is_cyclical:
            plan = self.rethin(plan, draws, chains[0].thin)
        if plan.is_exact:
            follow(plan)
            exact.tune(chains, total, cores, report, self.learner)
        else:
            for chain in chains:
                chain.plan, chain.thin = plan, plan.thin

    def _tuning_thin(self, plan: Plan) -> int:
        """Tuning needs fewer independent draws than the result does."""
        return self._options.thin or max(min(plan.thin, _CHEAP_THIN), plan.thin // 3)

    def revise(self, draws: Sequence[np.ndarray], budget: Budget) -> Plan:
        """A new plan, from each chain's draws under the last one."""
        with np.errstate(all="ignore"):
            self._learn(draws, budget)
            return self.plan(budget)

    def rethin(self, plan: Plan, draws: Sequence[np.ndarray], steps_apart: int) -> Plan:
        """Thin more if the slowest variable's ESS would be under a third of the draws."""
        needed = steps_apart * calibration.autocorrelation_times(np.array(draws)).max() / 3
        return self._thinned(plan, max(plan.wanted_thin, needed))

    def _widen(self, plan: Plan, draws: Sequence[np.ndarray], budget: Budget) -> Plan:
        """Shorten the step until it also suits the other modes that the draws have found."""
        if self._options.step_size is not None:
            return plan
        self._observe(draws)
        self.is_gaussian = False
        with np.errstate(all="ignore"):
            curvature, noise = self._measure(plan.factor, budget, pilot=False)
        estimator = estimators.resized(self._target, self._chosen(), plan.estimator.rows.batch_size)
        share = (
            0.0 if estimator.rows.reads_all else self._target.batch_size / estimator.rows.batch_size
        )
        return self._shortened(replace(plan, estimator=estimator), curvature, noise.times(share))

    def suit_others(self, plan: Plan, draws: np.ndarray, others: Sequence[Point]) -> Plan:
        """Shorten the step until it suits the values that other samplers' variables take."""
        if self._options.step_size is not None:
            return plan
        target, estimator, rng = self._target, plan.estimator, self._rng
        curvatures, errors = [], []
        with np.errstate(all="ignore"):
            for index in np.linspace(0, len(draws) - 1, 50).astype(int):
                target.condition_on(others[index])
                point = draws[[index]]
                curvatures += [*calibration.curvatures(target, estimator, plan.factor, point, rng)]
                errors += [*calibration.gradient_errors(target, estimator, point[[0] * 10], rng)]
            noise = calibration.summarise(preconditioners.force(plan.factor, np.array(errors)))
        self.is_gaussian = False
        return self._shortened(plan, np.array(curvatures), noise)

    def _shortened(self, plan: Plan, curvature: np.ndarray, noise: Noise) -> Plan:
        step = planning.stable_step(curvature, gaussian=False, momentum=plan.has_momentum)
        step = self._tolerable_step(step, plan.friction, noise, pilot=False)
        if step >= plan.step:
            return plan
        slowdown = plan.step_size(plan.step) / plan.step_size(step)
        return self._thinned(replace(plan, step=step), round(plan.thin * slowdown))

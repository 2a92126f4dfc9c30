"""Choose the centre, preconditioner, step size and thinning.

The Laplace approximation is tried first. Where its gradients do not match the posterior's,
or it is too large to store, pilot chains learn the geometry instead.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy import fft

from bayesops.sgmcmc import calibration, estimators, preconditioners, schedules
from bayesops.sgmcmc.centre import find_centre
from bayesops.sgmcmc.chains import Chain, Plan, Run, run_together
from bayesops.sgmcmc.kernels.factor import Factor
from bayesops.sgmcmc.options import Options
from bayesops.sgmcmc.target import Point, Target

FEWEST_DRAWS_TO_LEARN_FROM = 50

_PILOT = Options(method="sghmc")
_PILOT_CHAINS = 4
_FEWEST_WINDOWS, _MOST_WINDOWS = 3, 12
_LAPLACE_MISMATCH = 0.2  # root mean square error of the force, in the worst coordinate
# What gradient noise may add to the variance, in the direction where it is worst.
_NOISE_IF_GAUSSIAN, _NOISE_OTHERWISE, _NOISE_IN_PILOTS = 0.05, 0.09, 0.2
_CHEAP_THIN, _LONGEST_THIN = 20, 1000
_WORK_PER_DRAW = 2e7  # values read


class Tuner:
    """What is known of the posterior, and the plan that follows from it."""

    def __init__(
        self, target: Target, options: Options, rng: np.random.Generator, cores: int = 1
    ) -> None:
        self._target, self._options, self._rng, self._cores = target, options, rng, cores
        self._smoothing = preconditioners.smoothing(target, options.smoothing)
        self._dense = (
            options.preconditioner == "laplace" or target.size <= preconditioners.LARGEST_DENSE
        )
        self._estimator = estimators.plain(target)
        self._geometry = preconditioners.diagonal(np.ones(target.size))
        # Typical points in random order, and each one's offset from the mean of its own chain.
        self._points = self._offsets = np.empty((0, target.size))
        self.gaussian = False
        self.automatic = (
            options.step_size is None
            or options.preconditioner is not None
            or (options.control_variates and target.n_rows > 0)
        )

    def explore(self, start: np.ndarray) -> None:
        """Learn the posterior's geometry, unless the user has left nothing to choose."""
        target, rng = self._target, self._rng
        target.check_start(start)
        self._start = start
        if not self.automatic:
            return
        with np.errstate(all="ignore"):
            centre = find_centre(target, start, self._dense, rng)
            self._estimator = estimators.anchored(target, self._estimator, centre.position)
            self._geometry = centre.laplace or preconditioners.diagonal(centre.spread)
            white = rng.standard_normal((self._window_size(), target.size))
            self._offsets = preconditioners.colour(self._geometry, white)
            self._points = centre.position + self._offsets
            self.gaussian = centre.laplace is not None and self._laplace_fits(white[:100])
            if not self.gaussian:
                self._points = centre.position + centre.spread * np.sign(white)
                self._run_pilots()

    def _window_size(self) -> int:
        size = self._target.size
        return int(np.clip(6 * size, 400, 3000)) if self._dense else 400

    def _laplace_fits(self, white: np.ndarray) -> bool:
        # The product of two independent errors leaves minibatch noise out.
        first, second = (
            white + preconditioners.force(self._geometry, self._gradients(len(white)))
            for _ in range(2)
        )
        return bool(np.all((first * second).mean(0) < _LAPLACE_MISMATCH**2))

    def _gradients(self, count: int) -> np.ndarray:
        points = self._points[:count]
        return estimators.close_estimates(self._target, self._estimator, points, self._rng)

    def starts(self, count: int) -> list[np.ndarray]:
        """Starting points for chains."""
        if not self.automatic:
            return [self._start] * count
        finite = (point for point in self._points if self._target.is_finite_at(point))
        return [next(finite, self._start) for _ in range(count)]

    def _run_pilots(self) -> None:
        target = self._target
        chains: list[Chain] = []
        schedule = schedules.constant(self._window_size() // _PILOT_CHAINS)
        for window in range(1, _MOST_WINDOWS + 1):
            step = self._choose_step(self._geometry, 1.0, pilot=True)
            thin = min(math.ceil(1.5 / step), 50, self._longest_thin(self._geometry))
            plan = Plan(self._estimator, self._geometry, step, 1.0, thin)
            chains = chains or [
                Chain(target, _PILOT, plan, start, rng)
                for start, rng in zip(
                    self.starts(_PILOT_CHAINS), self._rng.spawn(_PILOT_CHAINS), strict=True
                )
            ]
            for chain in chains:
                chain.follow(plan)
                chain.back_offs = 0
            runs = [Run(chain, schedule, tuning=True) for chain in chains]
            run_together(runs, self._cores)

            before = self._geometry
            self._learn([run.draws for run in runs])
            gain = self._slowest_variance(before) / self._slowest_variance(self._geometry)
            if window >= _FEWEST_WINDOWS and 0.5 < gain < 2:
                break

    def _observe(self, draws: Sequence[np.ndarray]) -> None:
        """Take each chain's draws as the points at which to calibrate."""
        order = self._rng.permutation(sum(map(len, draws)))[: 2 * self._window_size()]
        self._points = np.concatenate(draws)[order]
        # Chains in different modes must not make the gap between them look like a scale.
        self._offsets = np.concatenate([chain - chain.mean(0) for chain in draws])[order]

    def _learn(self, draws: Sequence[np.ndarray]) -> None:
        """Observe draws, move the control variates to their mean, and refine the geometry."""
        self._observe(draws)
        self._estimator = estimators.anchored(self._target, self._estimator, self._points.mean(0))
        count = len(self._points) if self._dense else 400
        gradients = self._gradients(count)
        with np.errstate(all="ignore"):
            usable = np.isfinite((gradients**2).sum(1))
        if usable.sum() > 1:
            gradients = gradients[usable] - gradients[usable].mean(0)
            offsets = self._offsets[:count][usable]
            self._geometry = preconditioners.refine(self._geometry, offsets, gradients, self._dense)

    def plan(self) -> Plan:
        options, target = self._options, self._target
        factor = self._preconditioner()._replace(**self._smoothing)
        friction = float(options.friction or 1) if options.has_momentum else math.inf
        if not self.automatic:
            assert options.step_size is not None
            step = options.to_step(options.step_size)
            return Plan(self._estimator, factor, step, friction, options.thin or 1)

        mean_square = None
        if options.method == "psgld":
            estimator = self._chosen_estimator(options.control_variates)
            gradients = estimators.estimates(target, estimator, self._points, self._rng)
            forces = preconditioners.force(self._preconditioner(), gradients)
            mean_square = np.nanmean(forces**2, axis=0)
            factor = factor._replace(adaptive=(1e-5 + np.sqrt(mean_square)) ** -0.5)
        slowest = self._slowest_variance(factor)
        if options.has_momentum and options.friction is None:
            friction = slowest**-0.5
        if options.step_size is None:
            step = self._choose_step(factor, friction)
        else:
            step = options.to_step(options.step_size)

        # Steps that the slowest direction takes to forget where it was.
        if options.has_momentum:
            memory = 1.5 * max(friction * slowest, 1 / friction) / step
        else:
            memory = 2.4 * slowest / step**2
        memory -= 0.4 * max(0, memory - _CHEAP_THIN)  # costly draws may be more alike
        thin = options.thin or min(math.ceil(memory), self._longest_thin(factor))
        estimator = self._chosen_estimator(options.control_variates)
        return Plan(estimator, factor, step, friction, thin, mean_square)

    def _preconditioner(self) -> Factor:
        kind = self._options.preconditioner
        if kind is None:
            return preconditioners.diagonal(np.ones(self._target.size))
        # Smoothing takes the place of the correlations: doing both would count them twice.
        if kind == "diagonal" or (kind == "auto" and self._smoothing["axes"].size):
            return preconditioners.nearest_diagonal(self._geometry)
        return self._geometry

    def _chosen_estimator(self, control_variates: bool) -> estimators.Estimator:
        return self._estimator if control_variates else estimators.plain(self._target)

    def _choose_step(self, factor: Factor, friction: float, pilot: bool = False) -> float:
        target, points, rng = self._target, self._points, self._rng
        control_variates = pilot or self._options.control_variates
        probes = 16 if pilot or self.gaussian else 100
        allowance = _NOISE_IF_GAUSSIAN if self.gaussian else _NOISE_OTHERWISE

        def quiet(step: float) -> float:
            estimator = self._chosen_estimator(control_variates)
            noise = calibration.gradient_noise(target, estimator, factor, points, rng)
            if pilot:
                return calibration.quiet_step(step, friction, noise, _NOISE_IN_PILOTS)
            step = calibration.quiet_step(step, friction, noise, allowance)
            if self.gaussian:
                return step
            return calibration.cool_step(step, friction, noise, target.size)

        def stable() -> float:
            curvature = calibration.curvatures(
                target, self._estimator, factor, points[:probes], rng
            )
            return calibration.stable_step(curvature, self.gaussian, friction < math.inf)

        with np.errstate(all="ignore"):
            longest = stable()
            step = quiet(longest)
            if step < 0.7 * longest and control_variates and self._estimator.anchor.size:
                self._estimator = estimators.by_leverage(target, self._estimator, points)
                step = quiet(stable())
        return step

    def _slowest_variance(self, factor: Factor) -> float:
        white = preconditioners.whiten(factor, self._offsets)
        return max(calibration.largest_variance(white), 1e-100)

    def _longest_thin(self, factor: Factor) -> int:
        """A cap that keeps a hard model's run finite. Time would not repeat under a seed."""
        target = self._target
        work = 2 * target.batch_size * target.table.shape[1] + target.fixed.size
        work += 10 * target.size + factor.basis.size
        return int(np.clip(_WORK_PER_DRAW / work, _CHEAP_THIN, _LONGEST_THIN))

    def revise(self, draws: Sequence[np.ndarray]) -> Plan:
        """A new plan, from each chain's draws under the last one."""
        self._learn(draws)
        return self.plan()

    def widen(self, plan: Plan, draws: Sequence[np.ndarray]) -> Plan:
        """Shorten the step until it also suits the other modes that the draws have found."""
        if self._options.step_size is not None:
            return plan
        self._observe(draws)
        self.gaussian = False
        return self._shortened(plan, self._choose_step(plan.factor, plan.friction))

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
        step = calibration.stable_step(np.array(curvatures), False, self._options.has_momentum)
        step = calibration.quiet_step(step, plan.friction, noise, _NOISE_OTHERWISE)
        return self._shortened(plan, step)

    def _shortened(self, plan: Plan, step: float) -> Plan:
        if step >= plan.step:
            return plan
        slowdown = self._options.to_step_size(plan.step) / self._options.to_step_size(step)
        thin = min(round(plan.thin * slowdown), self._longest_thin(plan.factor))
        estimator = self._chosen_estimator(self._options.control_variates)
        return replace(plan, estimator=estimator, step=step, thin=self._options.thin or thin)

    def tuning_thin(self, plan: Plan) -> int:
        """Tuning needs fewer independent draws than the result does."""
        return self._options.thin or max(min(plan.thin, _CHEAP_THIN), plan.thin // 3)

    def thinning(self, plan: Plan, draws: Sequence[np.ndarray], steps_apart: int) -> int:
        """Thin more if the slowest variable's ESS would be under a third of the draws."""
        needed = math.ceil(steps_apart * _autocorrelation_time(np.array(draws)) / 3)
        return self._options.thin or max(plan.thin, min(needed, self._longest_thin(plan.factor)))


def _autocorrelation_time(draws: np.ndarray) -> float:
    """The longest over the variables, from (chain, draw, variable).

    Unlike ArviZ's ESS it ignores gaps between chains, which no thinning closes.
    """
    length = draws.shape[1]
    draws = draws[..., :: max(1, draws.shape[2] // 2000)]
    spectrum = np.abs(fft.rfft(draws - draws.mean(1, keepdims=True), 2 * length, axis=1)) ** 2
    covariance = fft.irfft(spectrum.mean(0), axis=0)[:length]
    with np.errstate(all="ignore"):
        correlation = np.nan_to_num(covariance / covariance[0])
    # Sum until it sinks into the noise.
    above = np.logical_and.accumulate(correlation > 2 / math.sqrt(draws.shape[0] * length))
    return float(2 * (correlation * above).sum(0).max() - 1)

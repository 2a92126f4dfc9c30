"""Judge a run's draws, and change how the chains move if they are wrong.

Each correction moves one rung down a ladder, which ends, and reads no clock:

1. Steps a quarter as large and four times as many, which cuts the bias to a quarter. This is done
   at most twice, and only while it costs less than NUTS would.
2. NUTS on all rows, with ever shorter steps while it diverges.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np
from pymc.exceptions import SamplingError

from bayesops.sgmcmc import schedules, stein_check
from bayesops.sgmcmc.chains import Chain, Report, Run, run_together
from bayesops.sgmcmc.tuning import exact, planning
from bayesops.sgmcmc.tuning.recipes import Recipe

_SHORTENING, _MOST_SHORTENINGS = 4, 2
_SETTLING_DRAWS = 50  # in which a chain forgets its longer steps
_TOLERATED_DIVERGENCES = 0.0025  # of the draws; a region so small hardly moves a mean or an sd
_SLOWDOWN_WITHOUT_A_CENTRE = 20  # NUTS's trees on a network are near their deepest
_SHARE_FOR_THE_CHECK = 0.05  # of the work that made the draws
_MOST_GRADIENTS = 1000  # chance in the draws themselves then outweighs that in the check
_MOST_VALUES = 2**22  # in all of the check's gradients, to bound its memory


class Fault(NamedTuple):
    description: str
    # Divergences alone only suggest that draws are wrong, and so does an error in those of NUTS.
    verdict: Literal["failed", "diverged", "inconclusive"] = "failed"
    is_boundary: bool = False  # only an accept step keeps a chain inside the support

    def error(self) -> SamplingError:
        return SamplingError(
            f"The draws are wrong: {self.description}, and NUTS diverges even with its shortest "
            "steps. Reparameterise the model, or give it priors with lighter tails."
        )


class Corrector:
    """Keeps the `history` of one call's corrections."""

    def __init__(self, recipe: Recipe, chains: Sequence[Chain]) -> None:
        self._recipe, self._chains, self._target = recipe, chains, chains[0].target
        self.history: list[str] = []

    def can_judge(self, draws: int) -> bool:
        is_enough = draws > 1 and draws * len(self._chains) >= stein_check.FEWEST_DRAWS
        return is_enough and self._chains[0].options.is_checked

    def judge(self, positions: np.ndarray, stats: dict[str, np.ndarray]) -> Fault | None:
        target, first, has_centre = self._target, self._chains[0], self._recipe.has_one_centre
        if has_centre and any(chain.back_offs for chain in self._chains):
            return Fault("a chain stopped being finite during tuning", is_boundary=True)
        work = stats["n_steps"].sum() * planning.step_work(target, first.estimator, first.factor)
        count = min(_SHARE_FOR_THE_CHECK * work / target.pass_work, _MOST_VALUES / target.size)
        count = int(np.clip(count, stein_check.FEWEST_GRADIENTS, _MOST_GRADIENTS))
        diverging = stats["diverging"]
        error = stein_check.find_fault(target, first.factor, positions, count)
        if error:
            # Stein's identities do not hold where the density jumps, and there NUTS knows better.
            is_wrong = diverging.any() or not first.plan.is_exact
            return Fault(error, "failed" if is_wrong else "inconclusive")
        if diverging.mean() > _TOLERATED_DIVERGENCES and (has_centre or first.plan.is_exact):
            return Fault(f"{diverging.sum()} of {diverging.size} draws diverged", "diverged")
        return None

    def correct(self, fault: Fault) -> bool:
        """Give the chains the next plans to try, if any are left."""
        plan = self._chains[0].plan
        if plan.acceptance == exact.ACCEPTANCES[-1] or fault.verdict == "inconclusive":
            return False
        if plan.is_exact:
            acceptance = exact.ACCEPTANCES[exact.ACCEPTANCES.index(plan.acceptance) + 1]
            remedy = f"NUTS at an acceptance rate of {acceptance}"
            plans = [replace(chain.plan, acceptance=acceptance) for chain in self._chains]
        elif self._may_shorten() and not (fault.is_boundary and self._recipe.has_one_centre):
            remedy = f"steps {_SHORTENING} times smaller"
            step = 1 / _SHORTENING if plan.has_momentum else _SHORTENING**-0.5
            plans = [
                replace(chain.plan, step=step * chain.plan.step, thin=_SHORTENING * chain.thin)
                for chain in self._chains
            ]
        else:
            remedy = "NUTS on all rows"
            plans = [exact.plan(self._target, chain.factor) for chain in self._chains]
        for chain, new in zip(self._chains, plans, strict=True):
            chain.follow(new)
            chain.back_offs = 0
            if fault.is_boundary or not self._target.is_finite_at(chain.state.position):
                chain.restart(chain.start)
        self.history.append(f"Sampling again with {remedy}, since {fault.description}.")
        return True

    def _may_shorten(self) -> bool:
        chain = self._chains[0]
        work = chain.thin * planning.step_work(self._target, chain.estimator, chain.factor)
        work_of_nuts = exact.work_per_draw(self._target, chain.factor)
        if not self._recipe.has_one_centre:
            work_of_nuts *= _SLOWDOWN_WITHOUT_A_CENTRE
        return len(self.history) < _MOST_SHORTENINGS and _SHORTENING * work < work_of_nuts

    def tune(self, iterations: int, cores: int, report: Report) -> None:
        """Prepare the chains to sample under their new plans."""
        if self._chains[0].plan.is_exact:
            iterations = max(iterations, exact.FEWEST_ITERATIONS_TO_LEARN)
            exact.tune(self._chains, iterations, cores, report, self._recipe.learner)
        else:
            schedule = schedules.constant(_SETTLING_DRAWS)
            run_together(
                [Run(chain, schedule, tuning=True) for chain in self._chains], cores, report
            )

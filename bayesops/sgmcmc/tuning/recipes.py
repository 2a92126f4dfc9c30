"""Choose a recipe from what variational fits find."""

import math
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from bayesops.sgmcmc import estimators, preconditioners
from bayesops.sgmcmc.chains import Chain, Plan, Report, Run, run_together
from bayesops.sgmcmc.options import Options
from bayesops.sgmcmc.schedules import Schedule
from bayesops.sgmcmc.target import Target
from bayesops.sgmcmc.tuning import centring, exact, laplace
from bayesops.sgmcmc.tuning.adaptive import AdaptiveRecipe
from bayesops.sgmcmc.tuning.budget import Budget
from bayesops.sgmcmc.tuning.centred import CentredRecipe
from bayesops.sgmcmc.tuning.variational import Fitter, MeanField

_SHARE_PER_FIT = 0.15  # of the budget, so that several fits leave most of it to the pilots
_LARGEST_MIXTURE = 200  # parameters; a larger model with many modes is likelier a network


class Recipe(Protocol):
    """A way to start chains and to tune them."""

    @property
    def name(self) -> str: ...

    @property
    def preconditioner(self) -> str: ...

    @property
    def has_one_centre(self) -> bool: ...

    @property
    def learner(self) -> exact.Learner | None: ...

    def chains(self, rngs: Sequence[np.random.Generator], budget: Budget) -> list[Chain]: ...

    def tune(
        self, chains: Sequence[Chain], schedule: Schedule, cores: int, report: Report
    ) -> None: ...


class ManualRecipe:
    """The user has left nothing to choose, so chains start at the initial point."""

    name, preconditioner, has_one_centre, learner = "manual", "none", True, None

    def __init__(self, target: Target, options: Options, start: np.ndarray) -> None:
        self._target, self._options, self._start = target, options, start

    def chains(self, rngs: Sequence[np.random.Generator], budget: Budget) -> list[Chain]:
        target, options = self._target, self._options
        assert options.given_step is not None
        identity = preconditioners.diagonal(np.ones(target.size))
        factor = preconditioners.smoothed(identity, target, options.smoothing)
        friction = float(options.friction or 1) if options.has_momentum else math.inf
        plan = Plan(
            estimators.plain(target), factor, options.given_step, friction, options.thin or 1
        )
        return [Chain(target, options, plan, self._start, rng) for rng in rngs]

    def tune(self, chains: Sequence[Chain], schedule: Schedule, cores: int, report: Report) -> None:
        run_together([Run(chain, schedule, tuning=True) for chain in chains], cores, report)


def is_manual(target: Target, options: Options) -> bool:
    needs_anchor = options.control_variates and target.n_rows > 0
    return options.step_size is not None and options.preconditioner is None and not needs_anchor


def set_up(
    target: Target,
    options: Options,
    start: np.ndarray,
    rng: np.random.Generator,
    chain_rngs: Sequence[np.random.Generator],
    budget: Budget,
    cores: int = 1,
) -> tuple[Recipe, list[Chain]]:
    """The recipe, and a chain for each generator that is ready to be tuned."""
    # A wrong name should fail before any work is done.
    preconditioners.smoothed(preconditioners.diagonal(start), target, options.smoothing)
    target.check_start(start)
    with np.errstate(all="ignore"):
        if is_manual(target, options):
            recipe: Recipe = ManualRecipe(target, options, start)
        else:
            recipe = _choose(target, options, start, rng, len(chain_rngs), budget, cores)
        budget.begin("choosing the step")
        return recipe, recipe.chains(chain_rngs, budget)


def _choose(
    target: Target,
    options: Options,
    start: np.ndarray,
    rng: np.random.Generator,
    chains: int,
    budget: Budget,
    cores: int,
) -> Recipe:
    def centred(fit: MeanField) -> CentredRecipe:
        budget.begin("Laplace approximation")
        found = laplace.approximate(target, options, fit, start, budget, rng)
        return CentredRecipe(target, options, found, rng)

    budget.begin("variational fits")
    fitter = Fitter(target, start, rng)
    fit = fitter.fit(budget.allowance(_SHARE_PER_FIT))
    # These choices presume a centre, and a step method has one chain to set up at a time.
    if not (options.preconditioner == "laplace" or options.smoothing or options.method_is_fixed):
        fits = [fit, fitter.fit(budget.allowance(_SHARE_PER_FIT), jitter=True)]
        fit = fits[1] if fitter.is_far_worse(*fits) else fit
        if fitter.differ_by_a_stretch(*fits):
            fit = _best(fits)
            fits = [fit, fit]
        # With few symmetries, two starts often end at the same one of the equal optima.
        if not fitter.are_apart(*fits) and (image := fitter.mirror_image(fit)):
            fits = [fit, image]
        if fitter.are_apart(*fits):
            # A small mixture has a mode for each order of its labels, and any one of them will do.
            if target.size <= _LARGEST_MIXTURE and (recipe := centred(fit)).is_gaussian:
                return recipe
            budget.begin("a start for each chain")
            return AdaptiveRecipe(target, options, _one_each(fitter, fits, chains, budget), rng)

    if options.may_reparameterise:
        budget.begin("coordinates for the effects")
        if (centre := centring.reparameterise(target, fit, rng)) is not None:
            start = centre
            fit = Fitter(target, start, rng).fit(budget.allowance(_SHARE_PER_FIT))
    recipe = centred(fit)
    if not recipe.is_gaussian:
        budget.begin("pilot chains")
        recipe.run_pilots(fit.sd, chains, cores, budget)
    return recipe


def _one_each(
    fitter: Fitter, fits: list[MeanField], chains: int, budget: Budget
) -> list[MeanField]:
    """A fit for each chain. The best stands in for any that has stopped in a poor optimum."""
    while len(fits) < chains:
        share = min(2 * _SHARE_PER_FIT, 0.7 / (chains - len(fits) + 1))
        fits = [*fits, fitter.fit(budget.allowance(share), jitter=True)]
    best = _best(fits)
    return [best if fitter.is_far_worse(fit, best) else fit for fit in fits]


def _best(fits: Sequence[MeanField]) -> MeanField:
    return max(fits, key=lambda fit: np.nan_to_num(fit.elbo, nan=-np.inf))

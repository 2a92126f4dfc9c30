"""SGLD and SGHMC as step methods for `pm.sample`."""

import logging
import warnings
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from pymc import Model, modelcontext
from pymc.step_methods.compound import BlockedStep, Competence, StepMethodState
from pymc.step_methods.state import dataclass_state
from pymc.util import RandomGenerator, get_random_generator, get_value_vars_from_user_vars
from pytensor.graph import Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.sharedvar import TensorSharedVariable

from bayesops.sgmcmc import diagnostics, schedules
from bayesops.sgmcmc.chains import Chain, Run
from bayesops.sgmcmc.correction import Corrector
from bayesops.sgmcmc.options import Options
from bayesops.sgmcmc.target import Point, Target
from bayesops.sgmcmc.tuning import recipes
from bayesops.sgmcmc.tuning.budget import Budget
from bayesops.sgmcmc.tuning.centred import FEWEST_DRAWS_TO_LEARN_FROM, CentredRecipe

_log = logging.getLogger("pymc")

_ONE_DRAW = schedules.constant(1)
_REMEMBERED_DRAWS = 1000
_TRIAL_DRAWS = 400  # they show an error of about a third of an sd
# When to fit again, as fractions of tuning, since other samplers' variables have moved.
_REFITS = (0.02, 0.1, 0.3, 0.6)


@dataclass_state
class _SamplingState(StepMethodState):
    tune: bool
    _tuning_steps: int
    _iteration: int
    _saved: dict[str, Any]


class _LangevinStep(BlockedStep):
    default_blocked = True
    stats_dtypes_shapes: ClassVar[dict[str, tuple[type, list[int]]]] = {
        "lp": (np.float64, []),
        "step_size": (np.float64, []),
        "n_steps": (np.int64, []),
        "diverging": (bool, []),
        "exact": (bool, []),
    }
    _state_class = _SamplingState

    def _prepare(
        self,
        vars: Sequence[Variable] | None,
        options: Options,
        batch_dim: str | None,
        model: Model | None,
        initial_point: Point | None,
        rng: RandomGenerator,
    ) -> None:
        model = modelcontext(model)
        self.vars = model.value_vars if vars is None else get_value_vars_from_user_vars(vars, model)
        point = model.initial_point(0) if initial_point is None else initial_point
        self._model, self._batch_dim = model, batch_dim
        self._options = replace(options, method_is_fixed=True)
        self._compile(point)
        self.setup_chain(get_random_generator(rng), 0, 0)

    def _compile(self, point: Point) -> None:
        """Compile before any worker process is forked, so that each does not do it again."""
        model = self._model
        self._target = Target(model, point, self.vars, self._batch_dim, self._options.batch_size)
        self._data = [
            (source, source.get_value(borrow=True))
            for source in ancestors(
                [*model.rvs_to_values.values(), *model.basic_RVs, *model.potentials]
            )
            if isinstance(source, TensorSharedVariable)
        ]
        position = self._target.flatten(point)
        options = replace(
            self._options, step_size=1e-30, preconditioner=None, control_variates=False
        )
        recipe = recipes.ManualRecipe(self._target, options, position)
        (chain,) = recipe.chains([np.random.default_rng(0)], Budget(self._target, 0))
        Run(chain, _ONE_DRAW._replace(kept=np.zeros(1, bool)), tuning=False).advance(1)
        self._target.evaluate(position)

    def setup_chain(self, rng: RandomGenerator, tune: int, draws: int) -> None:
        super().setup_chain(rng, tune, draws)
        if any(source.get_value(borrow=True) is not value for source, value in self._data):
            self._compile(self._model.initial_point(0))  # pm.set_data was called
        self.tune, self._tuning_steps, self._iteration = tune > 0, tune, 0
        self._chain: Chain | None = None
        self._recipe: CentredRecipe | None = None  # unless the user has left nothing to choose
        self._draws = draws
        self._recent: deque[tuple[np.ndarray, Point]] = deque(maxlen=_REMEMBERED_DRAWS)

    def step(self, point: Point) -> tuple[dict[str, np.ndarray], list[dict[str, object]]]:
        target = self._target
        target.condition_on(point)
        position = target.flatten(point)
        chain = self._tuned_chain(position)
        if self._iteration and not np.array_equal(position, self._as_stored(chain.state.position)):
            chain.state.position[:] = position
            chain.stale = True
        chain.stale |= bool(target.other_slices)

        run = Run(chain, _ONE_DRAW, self.tune)
        run.advance(1)
        self._iteration += 1
        if self.tune:
            self._recent.append((run.draws[0], target.others()))
        recorded = run.stats | {"exact": np.array([chain.plan.is_exact])}
        stats = {name: recorded[name][0] for name in self.stats_dtypes_shapes}
        return {**point, **target.unflatten(run.draws[0])}, [stats]

    def _as_stored(self, position: np.ndarray) -> np.ndarray:
        return self._target.flatten(self._target.unflatten(position))

    def _budget(self) -> Budget:
        return Budget(self._target, self._tuning_steps + self._draws)

    def _set_up(self, position: np.ndarray) -> Chain:
        recipe, (chain,) = recipes.set_up(
            self._target, self._options, position, self.rng, [self.rng], self._budget()
        )
        self._recipe = recipe if isinstance(recipe, CentredRecipe) else None
        return chain

    def _tuned_chain(self, position: np.ndarray) -> Chain:
        """The chain, after whatever tuning is due at this iteration."""
        recipe, chain, conditional = self._recipe, self._chain, bool(self._target.other_slices)
        if chain is None:
            self._chain = self._set_up(position)
            if not self.tune:
                points = self._recipe.starts(20) if self._recipe else [position]
                self._warn(self._chain, np.array(points))
            return self._chain
        if not (self.tune and recipe):
            return chain

        due = {int(self._tuning_steps * part) for part in (_REFITS if conditional else [0.5])}
        if conditional and self._iteration in due:
            chain.follow(self._set_up(position).plan)
            chain.start, chain.back_offs = position, 0
            self._recent.clear()
        elif self._iteration in due:
            if not recipe.is_gaussian and self._can_learn(chain):
                draws = np.array([draw for draw, _ in self._recent])
                chain.follow(recipe.revise([draws], self._budget()))
            self._recent.clear()
        return chain

    def _can_learn(self, chain: Chain) -> bool:
        return len(self._recent) >= FEWEST_DRAWS_TO_LEARN_FROM and not chain.back_offs

    def stop_tuning(self) -> None:
        was_tuning, self.tune, chain = self.tune, False, self._chain
        if not was_tuning or chain is None or not self._recent:
            return
        draws = np.array([draw for draw, _ in self._recent])
        if self._recipe and self._can_learn(chain):
            if self._target.other_slices:
                others = [values for _, values in self._recent]
                chain.follow(self._recipe.suit_others(chain.plan, draws, others))
            else:
                chain.follow(self._recipe.rethin(chain.plan, [draws], chain.thin))
                self._correct(chain, self._recipe)
        self._warn(chain, draws)
        self._recent.clear()

    def _correct(self, chain: Chain, recipe: CentredRecipe) -> None:
        """`pm.sample` cannot start again, so judge trial draws before it records any."""
        corrector, count = Corrector(recipe, [chain]), min(self._draws, _TRIAL_DRAWS)
        if not corrector.can_judge(count):
            return
        while True:
            run = Run(chain, schedules.constant(count), tuning=False)
            run.advance(count)
            fault = corrector.judge(run.draws[np.newaxis], run.stats)
            if not (fault and corrector.correct(fault)):
                break
            _log.warning(corrector.history[-1])
            corrector.tune(self._tuning_steps, 1, lambda done: None)
        if fault and fault.verdict == "failed":
            raise fault.error()

    def _warn(self, chain: Chain, draws: np.ndarray) -> None:
        step_size = chain.plan.step_size(chain.steps(np.ones((1, 1))))
        inflation = diagnostics.noise_inflation([chain], draws[None], step_size, self.rng)
        for message in diagnostics.complaints([chain], inflation, np.zeros(1, bool)):
            warnings.warn(message, stacklevel=2)

    @property
    def _saved(self) -> dict[str, Any]:
        """All that changes along a chain, without the compiled model."""
        shared = ("target", "_target", "rng", "_rng")
        chain, recipe = (
            owner and {name: value for name, value in vars(owner).items() if name not in shared}
            for owner in (self._chain, self._recipe)
        )
        return {"chain": chain, "recipe": recipe, "recent": list(self._recent)}

    @_saved.setter
    def _saved(self, saved: dict[str, Any]) -> None:
        # PyMC has already restored the generator.
        self._recent = deque(saved["recent"], maxlen=_REMEMBERED_DRAWS)
        self._chain = self._recipe = None
        if saved["chain"]:
            self._chain = object.__new__(Chain)
            vars(self._chain).update(saved["chain"], target=self._target, rng=self.rng)
        if saved["recipe"]:
            self._recipe = object.__new__(CentredRecipe)
            vars(self._recipe).update(saved["recipe"], _target=self._target, _rng=self.rng)

    @staticmethod
    def competence(var: Variable, has_grad: bool) -> Competence:
        usable = has_grad and var.dtype.startswith("float")
        return Competence.COMPATIBLE if usable else Competence.INCOMPATIBLE


class SGLD(_LangevinStep):
    """Stochastic-gradient Langevin dynamics, for `pm.sample(step=bo.SGLD())`.

    `vars` are the variables to update; by default all. The other arguments are those of
    `sample_sgmcmc`, which is faster, reports more, and also suits networks and factorisations.
    Use this in a compound step, for example beside a sampler of discrete variables.

    If it updates all the variables, it checks and corrects trial draws when tuning ends, and may
    raise `SamplingError`, as `sample_sgmcmc` does. In a compound step its draws are not checked.

    References
    ----------
    Welling and Teh (2011), with the integrator of Leimkuhler and Matthews (2013).

    Examples
    --------
    >>> import numpy as np, pymc as pm, bayesops as bo
    >>> y = np.random.default_rng(0).normal(3, 1, 10_000)
    >>> with pm.Model(coords={"row": range(y.size)}):
    ...     _ = pm.Normal("y", pm.Normal("mu"), observed=y, dims="row")
    ...     step = bo.SGLD(batch_dim="row")
    ...     idata = pm.sample(100, tune=100, step=step, cores=1, random_seed=1, progressbar=False)
    >>> round(float(idata.posterior["mu"].mean()), 1)
    3.0
    """

    name = "sgld"

    def __init__(
        self,
        vars: Sequence[Variable] | None = None,
        *,
        batch_dim: str | None = None,
        batch_size: int | None = None,
        step_size: float | None = None,
        smoothing: Mapping[str, float] | None = None,
        preconditioner: str | None = "auto",
        control_variates: bool = True,
        thin: int | None = None,
        model: Model | None = None,
        initial_point: Point | None = None,
        rng: RandomGenerator = None,
        blocked: bool = True,
    ) -> None:
        options = Options(
            "sgld", batch_size, step_size, smoothing, preconditioner, control_variates, None, thin
        )
        self._prepare(vars, options, batch_dim, model, initial_point, rng)


class SGHMC(_LangevinStep):
    """Stochastic-gradient Hamiltonian Monte Carlo, for `pm.sample(step=bo.SGHMC())`.

    The arguments are those of `SGLD`, and `friction` as in `sample_sgmcmc`.

    References
    ----------
    Chen, Fox and Guestrin (2014), with the integrator of Leimkuhler and Matthews (2013).

    Examples
    --------
    >>> import numpy as np, pymc as pm, bayesops as bo
    >>> y = np.random.default_rng(0).normal(3, 1, 10_000)
    >>> with pm.Model(coords={"row": range(y.size)}):
    ...     _ = pm.Normal("y", pm.Normal("mu"), observed=y, dims="row")
    ...     step = bo.SGHMC(batch_dim="row", friction=1.0)
    ...     idata = pm.sample(100, tune=100, step=step, cores=1, random_seed=1, progressbar=False)
    >>> round(float(idata.posterior["mu"].mean()), 1)
    3.0
    """

    name = "sghmc"

    def __init__(
        self,
        vars: Sequence[Variable] | None = None,
        *,
        batch_dim: str | None = None,
        batch_size: int | None = None,
        step_size: float | None = None,
        smoothing: Mapping[str, float] | None = None,
        preconditioner: str | None = "auto",
        control_variates: bool = True,
        friction: float | None = None,
        thin: int | None = None,
        model: Model | None = None,
        initial_point: Point | None = None,
        rng: RandomGenerator = None,
        blocked: bool = True,
    ) -> None:
        options = Options(
            "sghmc",
            batch_size,
            step_size,
            smoothing,
            preconditioner,
            control_variates,
            friction,
            thin,
        )
        self._prepare(vars, options, batch_dim, model, initial_point, rng)

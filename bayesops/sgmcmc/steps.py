"""SGLD and SGHMC as step methods for `pm.sample`."""

import warnings
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from pymc import modelcontext
from pymc.step_methods.compound import BlockedStep, Competence, StepMethodState
from pymc.step_methods.state import dataclass_state
from pymc.util import get_random_generator, get_value_vars_from_user_vars
from pytensor.graph.traversal import ancestors
from pytensor.tensor.sharedvar import TensorSharedVariable

from bayesops.sgmcmc import diagnostics, schedules
from bayesops.sgmcmc.chains import Chain, Run
from bayesops.sgmcmc.options import Options
from bayesops.sgmcmc.target import Point, Target
from bayesops.sgmcmc.tuning import FEWEST_DRAWS_TO_LEARN_FROM, Tuner

_ONE_DRAW = schedules.constant(1)
_REMEMBERED_DRAWS = 1000
# When to fit again, as fractions of tuning, since other samplers' variables have moved.
_REFITS = (0.02, 0.1, 0.3, 0.6)


@dataclass_state
class _SamplingState(StepMethodState):
    tune: bool
    _tuning_steps: int
    _iteration: int
    _saved: Any


class _LangevinStep(BlockedStep):
    default_blocked = True
    stats_dtypes_shapes: ClassVar[dict[str, Any]] = {
        "lp": (np.float64, []),
        "step_size": (np.float64, []),
        "n_steps": (np.int64, []),
        "diverging": (bool, []),
    }
    _state_class = _SamplingState

    def _prepare(
        self,
        vars: Any,
        options: Options,
        batch_dim: str | None,
        model: Any,
        initial_point: Point | None,
        rng: Any,
    ) -> None:
        model = modelcontext(model)
        self.vars = model.value_vars if vars is None else get_value_vars_from_user_vars(vars, model)
        point = model.initial_point(0) if initial_point is None else initial_point
        self._model, self._options, self._batch_dim = model, options, batch_dim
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
        rng = np.random.default_rng(0)
        chain = Chain(
            self._target, options, Tuner(self._target, options, rng).plan(), position, rng
        )
        Run(chain, _ONE_DRAW._replace(kept=np.zeros(1, bool)), False).advance(1, np.zeros(1, bool))
        self._target.evaluate(position)

    def setup_chain(self, rng: Any, tune: int, draws: int) -> None:
        super().setup_chain(rng, tune, draws)
        if any(source.get_value(borrow=True) is not value for source, value in self._data):
            self._compile(self._model.initial_point(0))  # pm.set_data was called
        self.tune, self._tuning_steps, self._iteration = tune > 0, tune, 0
        self._chain: Chain | None = None
        self._tuner = Tuner(self._target, self._options, self.rng)
        self._recent: deque[tuple[np.ndarray, Point]] = deque(maxlen=_REMEMBERED_DRAWS)

    def step(self, point: Point) -> tuple[dict[str, np.ndarray], list[dict[str, Any]]]:
        target = self._target
        target.condition_on(point)
        position = target.flatten(point)
        chain = self._tuned_chain(position)
        if self._iteration and not np.array_equal(position, self._as_stored(chain.state.position)):
            chain.state.position[:] = position
            chain.stale = True
        chain.stale |= bool(target.other_slices)

        run = Run(chain, _ONE_DRAW, self.tune)
        run.advance(1, np.zeros(1, bool))
        self._iteration += 1
        if self.tune:
            self._recent.append((run.draws[0], target.others()))
        stats = run.stats
        stats = {name: stats[name][0] for name in self.stats_dtypes_shapes}
        return {**point, **target.unflatten(run.draws[0])}, [stats]

    def _as_stored(self, position: np.ndarray) -> np.ndarray:
        return self._target.flatten(self._target.unflatten(position))

    def _tuned_chain(self, position: np.ndarray) -> Chain:
        """The chain, after whatever tuning is due at this iteration."""
        tuner, chain, conditional = self._tuner, self._chain, bool(self._target.other_slices)
        if chain is None:
            tuner.explore(position)
            plan = tuner.plan()
            self._chain = Chain(self._target, self._options, plan, tuner.starts(1)[0], self.rng)
            if not self.tune:
                self._warn(self._chain, np.array(tuner.starts(20)))
            return self._chain
        if not (self.tune and tuner.automatic):
            return chain

        due = {int(self._tuning_steps * part) for part in (_REFITS if conditional else [0.5])}
        if conditional and self._iteration in due:
            self._tuner = Tuner(self._target, self._options, self.rng)
            self._tuner.explore(position)
            chain.follow(self._tuner.plan())
            chain.start, chain.back_offs = position, 0
            self._recent.clear()
        elif self._iteration in due:
            if not tuner.gaussian and self._can_learn(chain):
                chain.follow(tuner.revise([np.array([draw for draw, _ in self._recent])]))
            self._recent.clear()
        return chain

    def _can_learn(self, chain: Chain) -> bool:
        return len(self._recent) >= FEWEST_DRAWS_TO_LEARN_FROM and not chain.back_offs

    def stop_tuning(self) -> None:
        was_tuning, self.tune, chain = self.tune, False, self._chain
        if not was_tuning or chain is None or not self._recent:
            return
        draws = np.array([draw for draw, _ in self._recent])
        if self._can_learn(chain):
            if self._target.other_slices:
                others = [values for _, values in self._recent]
                chain.follow(self._tuner.suit_others(chain.plan, draws, others))
            else:
                chain.thin = self._tuner.thinning(chain.plan, [draws], chain.thin)
        self._warn(chain, draws)
        self._recent.clear()

    def _warn(self, chain: Chain, draws: np.ndarray) -> None:
        step_size = self._options.to_step_size(chain.steps(np.ones((1, 1))))
        inflation = diagnostics.noise_inflation([chain], draws, step_size, self.rng)
        for message in diagnostics.complaints([chain], inflation, np.zeros(1, bool)):
            warnings.warn(message, stacklevel=2)

    @property
    def _saved(self) -> Any:
        """All that changes along a chain, without the compiled model."""
        shared = ("target", "_target", "rng", "_rng")
        chain, tuner = (
            owner and {name: value for name, value in vars(owner).items() if name not in shared}
            for owner in (self._chain, self._tuner)
        )
        return {"chain": chain, "tuner": tuner, "recent": list(self._recent)}

    @_saved.setter
    def _saved(self, saved: Any) -> None:
        # PyMC has already restored the generator.
        self._tuner = Tuner(self._target, self._options, self.rng)
        vars(self._tuner).update(saved["tuner"])
        self._recent = deque(saved["recent"], maxlen=_REMEMBERED_DRAWS)
        self._chain = None
        if saved["chain"]:
            self._chain = object.__new__(Chain)
            vars(self._chain).update(saved["chain"], target=self._target, rng=self.rng)

    @staticmethod
    def competence(var: Any, has_grad: bool) -> Competence:
        usable = has_grad and var.dtype.startswith("float")
        return Competence.COMPATIBLE if usable else Competence.INCOMPATIBLE


class SGLD(_LangevinStep):
    """Stochastic-gradient Langevin dynamics, for `pm.sample(step=bo.SGLD())`.

    `vars` are the variables to update; by default all. The other arguments, and the tuning,
    are those of `sample_sgmcmc`, which is faster and reports more. Use this in a compound step,
    for example beside a sampler of discrete variables.
    """

    name = "sgld"

    def __init__(
        self,
        vars: Sequence[Any] | None = None,
        *,
        batch_dim: str | None = None,
        batch_size: int | None = None,
        step_size: float | None = None,
        smoothing: Mapping[str, float] | None = None,
        preconditioner: str | None = "auto",
        control_variates: bool = True,
        thin: int | None = None,
        model: Any = None,
        initial_point: Point | None = None,
        rng: Any = None,
        blocked: bool = True,
    ) -> None:
        options = Options(
            "sgld", batch_size, step_size, smoothing, preconditioner, control_variates, None, thin
        )
        self._prepare(vars, options, batch_dim, model, initial_point, rng)


class SGHMC(_LangevinStep):
    """Stochastic-gradient Hamiltonian Monte Carlo, for `pm.sample(step=bo.SGHMC())`.

    The arguments are those of `SGLD`, and `friction` as in `sample_sgmcmc`.
    """

    name = "sghmc"

    def __init__(
        self,
        vars: Sequence[Any] | None = None,
        *,
        batch_dim: str | None = None,
        batch_size: int | None = None,
        step_size: float | None = None,
        smoothing: Mapping[str, float] | None = None,
        preconditioner: str | None = "auto",
        control_variates: bool = True,
        friction: float | None = None,
        thin: int | None = None,
        model: Any = None,
        initial_point: Point | None = None,
        rng: Any = None,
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

"""What the user chose, checked once for every entry point."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real

from pytensor.graph import Variable

from bayesops._errors import InputError
from bayesops._wording import whole_number
from bayesops.sgmcmc import schedules


def check_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if not any(isinstance(value, type(choice)) and value == choice for choice in choices):
        raise InputError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def check_number(name: str, value: object, zero_allowed: bool = False) -> None:
    number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    if not 0 <= number < math.inf or (number == 0 and not zero_allowed):
        bound = "zero or more" if zero_allowed else "above zero"
        raise InputError(f"{name} must be a finite number {bound}, not {value!r}.")


@dataclass(frozen=True)
class Options:
    """The arguments that `sample_sgmcmc` and the step methods share. None means automatic."""

    method: str = "sgld"
    batch_size: int | None = None
    step_size: float | None = None
    smoothing: Mapping[str | Variable, float] | None = None
    preconditioner: str | None = "auto"
    control_variates: bool = True
    friction: float | None = None
    thin: int | None = None
    schedule: str = "constant"
    # A step method is named for its dynamics, so tuning must keep them.
    method_is_fixed: bool = False

    def __post_init__(self) -> None:
        check_choice("method", self.method, ("sgld", "psgld", "sghmc", "sgnht"))
        check_choice("preconditioner", self.preconditioner, ("auto", "laplace", "diagonal", None))
        check_choice("schedule", self.schedule, schedules.KINDS)
        check_choice("control_variates", self.control_variates, (True, False))
        for name in ("batch_size", "thin"):
            if getattr(self, name) is not None:
                whole_number(name, getattr(self, name))
        for name in ("step_size", "friction"):
            if getattr(self, name) is not None:
                check_number(name, getattr(self, name))
        if self.friction is not None and not self.has_momentum:
            raise InputError("friction applies only to the methods 'sghmc' and 'sgnht'.")
        if not isinstance(self.smoothing, Mapping | None):
            raise InputError(
                f'smoothing must name variables, as in {{"field": 1.0}}, not {self.smoothing!r}.'
            )
        for name, sigma in (self.smoothing or {}).items():
            check_number(f"The smoothing of '{name}'", sigma, zero_allowed=True)

    @property
    def has_momentum(self) -> bool:
        return self.method in ("sghmc", "sgnht")

    @property
    def may_add_momentum(self) -> bool:
        """Whether tuning may turn SGLD into SGHMC: only if the user has left its steps open."""
        is_open = self.step_size is None and self.preconditioner == "auto" and not self.smoothing
        return self.method == "sgld" and is_open and not self.method_is_fixed

    @property
    def may_start_exact(self) -> bool:
        """Whether NUTS may take SGLD's place even before any draws have failed their check."""
        return self.may_add_momentum and self.thin is None and self.schedule == "constant"

    @property
    def is_checked(self) -> bool:
        """A given step is the user's own trade of bias for speed; cycles do not weigh modes."""
        return self.step_size is None and self.schedule != "cyclical"

    @property
    def may_reparameterise(self) -> bool:
        """The other preconditioners, smoothing and step methods work on the model's variables."""
        is_open = self.preconditioner in ("auto", "laplace") and not self.smoothing
        return is_open and not self.method_is_fixed

    @property
    def may_grow_batch(self) -> bool:
        return self.batch_size is None and self.step_size is None

    @property
    def given_step(self) -> float | None:
        """The integrator's step for `step_size`, which is in the method's customary units."""
        if self.step_size is None:
            return None
        return float(self.step_size) if self.has_momentum else math.sqrt(2 * self.step_size)

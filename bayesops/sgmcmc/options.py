"""What the user chose, checked once for every entry point."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from bayesops._errors import InputError


def check_choice(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    if not any(isinstance(value, type(choice)) and value == choice for choice in choices):
        raise InputError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def check_count(name: str, value: Any, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number, {least} or more, not {value!r}.")


def check_number(name: str, value: Any, zero_allowed: bool = False) -> None:
    is_number = isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
    if not is_number or value < 0 or (value == 0 and not zero_allowed):
        bound = "zero or more" if zero_allowed else "above zero"
        raise InputError(f"{name} must be a finite number {bound}, not {value!r}.")


@dataclass(frozen=True)
class Options:
    """The arguments that `sample_sgmcmc` and the step methods share. None means automatic."""

    method: str = "sgld"
    batch_size: int | None = None
    step_size: float | None = None
    smoothing: Mapping[Any, float] | None = None
    preconditioner: str | None = "auto"
    control_variates: bool = True
    friction: float | None = None
    thin: int | None = None

    def __post_init__(self) -> None:
        check_choice("method", self.method, ("sgld", "psgld", "sghmc", "sgnht"))
        check_choice("preconditioner", self.preconditioner, ("auto", "laplace", "diagonal", None))
        check_choice("control_variates", self.control_variates, (True, False))
        for name in ("batch_size", "thin"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))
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

    def to_step(self, step_size: float) -> float:
        """The integrator's step for a step size in the method's customary units."""
        return float(step_size) if self.has_momentum else math.sqrt(2 * step_size)

    def to_step_size(self, step: Any) -> Any:
        return step if self.has_momentum else step**2 / 2

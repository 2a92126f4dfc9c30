"""Checks of the numbers that users pass."""

import numbers
import secrets
from typing import Any

from bayesops._errors import InputError


def whole_number(value: Any, least: int, flag: str, argument: str | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < least:
        raise InputError(
            f"--{flag} ({argument or flag}=) must be a whole number of {least} or more, "
            f"not {value!r}."
        )
    return int(value)


def seed_from(random_seed: Any) -> int:
    """A number that can be recorded, and that repeats the run."""
    if random_seed is None:
        return secrets.randbelow(2**31)
    if hasattr(random_seed, "integers"):
        return int(random_seed.integers(2**31))
    return whole_number(random_seed, 0, "seed", "random_seed")

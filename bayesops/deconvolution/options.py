"""The options that users pass, checked."""

import numbers
import secrets
from dataclasses import dataclass

from bayesops._errors import InputError
from bayesops._toolkit import available_cores
from bayesops.deconvolution.arguments import Seed

METHODS = ("nuts", "laplace")


@dataclass(frozen=True)
class Settings:
    """How to draw from the posterior."""

    method: str
    draws: int | None  # None for as many as are needed
    tune: int | None  # None for the default, which depends on the model
    chains: int
    target_accept: float | None  # likewise
    threads: int
    seed: int


def whole_number(value: object, least: int, flag: str, argument: str | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise InputError(
            f"--{flag} ({argument or flag}=) must be a whole number of {least} or more, "
            f"not {value!r}."
        )
    return int(value)


def seed_from(random_seed: Seed | None) -> int:
    """A number that can be recorded, and that repeats the run."""
    if random_seed is None:
        return secrets.randbelow(2**31)
    if hasattr(random_seed, "integers"):
        return int(random_seed.integers(2**31))
    return whole_number(random_seed, 0, "seed", "random_seed")


def check_settings(
    method: str,
    draws: int | None,
    tune: int | None,
    chains: int,
    target_accept: float | None,
    threads: int | None,
    random_seed: Seed | None,
) -> Settings:
    if method not in METHODS:
        raise InputError(
            f'--method (method=) must be "nuts" or "laplace", not {method!r}. For a quick '
            "approximation, use laplace."
        )
    if target_accept is not None:
        if method != "nuts":
            raise InputError(f"--target-accept (target_accept=) is for NUTS. Drop it for {method}.")
        if not (isinstance(target_accept, numbers.Real) and 0 < target_accept < 1):
            raise InputError(
                "--target-accept (target_accept=) must lie between 0 and 1, such as 0.95, "
                f"not {target_accept!r}."
            )
    return Settings(
        method=method,
        draws=None if draws is None else whole_number(draws, 10, "draws"),
        tune=None if tune is None else whole_number(tune, 10, "tune"),
        chains=whole_number(chains, 1, "chains"),
        target_accept=None if target_accept is None else float(target_accept),
        threads=available_cores() if threads is None else whole_number(threads, 1, "threads"),
        seed=seed_from(random_seed),
    )

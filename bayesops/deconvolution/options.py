"""The options that users pass, checked."""

import numbers
import secrets
from dataclasses import dataclass

from bayesops import InputError
from bayesops._toolkit import available_cores, whole_number
from bayesops.deconvolution.arguments import Seed

METHODS = ("nuts", "laplace")
DTYPES = ("float64", "float32")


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
    dtype: str = "float64"  # of the likelihood


def seed_from(random_seed: Seed | None) -> int:
    """A number that can be recorded, and that repeats the run."""
    if random_seed is None:
        return secrets.randbelow(2**31)
    if hasattr(random_seed, "integers"):
        return int(random_seed.integers(2**31))
    return whole_number("--seed (random_seed=)", random_seed, least=0)


def check_settings(
    method: str,
    draws: int | None,
    tune: int | None,
    chains: int,
    target_accept: float | None,
    threads: int | None,
    random_seed: Seed | None,
    dtype: str = "float64",
) -> Settings:
    if dtype not in DTYPES:
        raise InputError(f'--dtype (dtype=) must be "float64" or "float32", not {dtype!r}.')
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
        draws=None if draws is None else whole_number("--draws (draws=)", draws, least=10),
        tune=None if tune is None else whole_number("--tune (tune=)", tune, least=10),
        chains=whole_number("--chains (chains=)", chains),
        target_accept=None if target_accept is None else float(target_accept),
        threads=available_cores()
        if threads is None
        else whole_number("--threads (threads=)", threads),
        seed=seed_from(random_seed),
        dtype=str(dtype),
    )

"""The models of benchmarks/fuse.py, as a PyMC user would write them."""

import os
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt

ROWS = 200_000
RANK = 10  # of the factorisation


class Flights(NamedTuple):
    predictors: np.ndarray
    destination: np.ndarray
    day: np.ndarray
    delay: np.ndarray  # minutes


def read(name: str) -> pd.DataFrame:
    if not (folder := os.environ.get("BAYESOPS_TEST_DATA")):
        raise SystemExit(f"Skipped: set BAYESOPS_TEST_DATA to the folder that holds data/{name}.")
    return pd.read_csv(Path(folder, "data", name))


@cache
def flights(rows: int) -> Flights:
    """More rows than the file has are drawn from it, with noise so that none repeats."""
    table, rng = read("flights/flights.csv.gz"), np.random.default_rng(0)
    if rows != len(table):
        table = table.sample(rows, replace=rows > len(table), random_state=0).sort_index()
    hour, distance = (table["hour"] - 13) / 5, np.log(table["distance"] / 800)
    if rows > ROWS:
        hour += rng.uniform(0, 0.2, rows)
    columns = [hour, hour**2 - 1, distance, hour * distance]
    columns += [table["origin"] == airport for airport in ("JFK", "LGA")]
    columns += [table["carrier"] == carrier for carrier in ("UA", "EV")]
    return Flights(
        np.column_stack(columns).astype(float),
        pd.factorize(table["dest"])[0],
        pd.factorize(table["month"] * 32 + table["day"])[0],
        table["arr_delay"].to_numpy(float),
    )


def predictor(data: Flights) -> pt.TensorVariable:
    eta = pm.Normal("intercept", 0, 2) + data.predictors @ pm.Normal("beta", shape=8)
    for name, index in (("destination", data.destination), ("day", data.day)):
        eta += pm.Normal(name, 0, pm.HalfNormal(f"{name}_sd"), shape=len(set(index)))[index]
    return eta


def quarters(delay: np.ndarray) -> np.ndarray:
    return (np.maximum(delay, 0) // 15).astype(int)


def ordered_logistic(eta: pt.TensorVariable, delay: np.ndarray) -> None:
    cuts = pm.Normal("cuts", [-1, 0, 1, 2], transform=pm.distributions.transforms.ordered)
    pm.OrderedLogistic("y", eta=eta, cutpoints=cuts, observed=np.digitize(delay, [-15, 0, 15, 60]))


def censored_weibull(eta: pt.TensorVariable, delay: np.ndarray) -> None:
    hours = pm.Weibull.dist(pm.LogNormal("shape", 0, 0.5), pt.exp(eta))
    pm.Censored("y", hours, None, 2.0, observed=np.minimum((delay + 90) / 60, 2))


LIKELIHOODS: dict[str, Callable[[pt.TensorVariable, np.ndarray], object]] = {
    "Bernoulli": lambda eta, delay: pm.Bernoulli("y", logit_p=eta, observed=delay > 15),
    "Poisson": lambda eta, delay: pm.Poisson("y", pt.exp(eta), observed=quarters(delay)),
    "Negative binomial": lambda eta, delay: pm.NegativeBinomial(
        "y", mu=pt.exp(eta), alpha=pm.Exponential("alpha", 1), observed=quarters(delay)
    ),
    "Normal": lambda eta, delay: pm.Normal("y", eta, pm.HalfNormal("sigma"), observed=delay / 30),
    "Student-t": lambda eta, delay: pm.StudentT(
        "y", nu=pm.Gamma("nu", 2, 0.1), mu=eta, sigma=pm.HalfNormal("sigma"), observed=delay / 30
    ),
    "Ordered logistic": ordered_logistic,
    "Censored Weibull": censored_weibull,
    "Zero-inflated Poisson": lambda eta, delay: pm.ZeroInflatedPoisson(
        "y", psi=pm.Beta("psi", 2, 2), mu=pt.exp(eta), observed=quarters(delay)
    ),
}


def on_flights(family: str, rows: int = ROWS) -> pm.Model:
    data = flights(rows)
    with pm.Model() as model:
        LIKELIHOODS[family](predictor(data), data.delay)
    return model


class Responses(NamedTuple):
    person: np.ndarray
    item: np.ndarray
    is_right: np.ndarray


def responses(rows: int) -> Responses:
    """Each person answers 50 items."""
    return Responses(*np.divmod(np.arange(rows), 50), np.random.default_rng(0).random(rows) < 0.6)


def item_response(rows: int = ROWS) -> pm.Model:
    person, item, is_right = responses(rows)
    with pm.Model() as model:
        ability = pm.Normal("ability", shape=int(person[-1]) + 1)
        difficulty, slope = pm.Normal("difficulty", shape=50), pm.LogNormal("slope", shape=50)
        pm.Bernoulli(
            "y", logit_p=slope[item] * (ability[person] - difficulty[item]), observed=is_right
        )
    return model


class Ratings(NamedTuple):
    user: np.ndarray
    item: np.ndarray
    rating: np.ndarray


def ratings(rows: int) -> Ratings:
    """Each user has rated 100 items on average."""
    rng, users, items = np.random.default_rng(0), max(rows // 100, 5), max(rows // 200, 5)
    user, item = rng.integers(users, size=rows), rng.integers(items, size=rows)
    return Ratings(user, item, rng.normal(size=rows))


def factorisation(rows: int = ROWS) -> pm.Model:
    user, item, rating = ratings(rows)
    with pm.Model() as model:
        U = pm.Normal("U", shape=(int(user.max()) + 1, RANK))
        V = pm.Normal("V", shape=(int(item.max()) + 1, RANK))
        mean = (U[user] * V[item]).sum(-1)
        pm.Normal("y", mean, pm.HalfNormal("sigma"), observed=rating)
    return model


def straight_line(rows: int = ROWS) -> pm.Model:
    """The least that a kernel could save."""
    x, y = np.random.default_rng(0).normal(size=(2, rows))
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("a") + pm.Normal("b") * x, pm.HalfNormal("sigma"), observed=y)
    return model


def topics(samples: int, features: int, sources: int) -> pm.Model:
    counts = np.random.default_rng(0).poisson(5, (samples, features))
    with pm.Model() as model:
        weights = pm.Dirichlet("weights", np.ones((samples, sources)))
        profiles = pm.Dirichlet("profiles", np.ones((sources, features)))
        pm.Multinomial("y", counts.sum(axis=1), weights @ profiles, observed=counts)
    return model


def signatures(samples: int, features: int, sources: int) -> pm.Model:
    counts = np.random.default_rng(0).poisson(5, (samples, features))
    with pm.Model() as model:
        W = pm.HalfNormal("W", shape=(samples, sources))
        pm.Poisson("y", W @ pm.HalfNormal("H", shape=(sources, features)), observed=counts)
    return model


def election88() -> pm.Model:
    import bambi

    groups = ("age", "edu", "age_edu", "state", "region_full")
    formula = "y ~ black * female + v_prev_full" + "".join(f" + (1|{name})" for name in groups)
    model = bambi.Model(formula, read("election88/polls.csv.gz"), family="bernoulli")
    model.build()
    return model.backend.model


BY_ROWS: dict[str, Callable[..., pm.Model]] = {
    **{family: partial(on_flights, family) for family in LIKELIHOODS},
    "Item response": item_response,
    "Rank-10 factorisation": factorisation,
    "Straight line": straight_line,
}

"""Models with gathered parameters, through `bo.fuse` and as one would write them for a peer.

A peer takes the model's unconstrained variables end to end, and keeps the data on the card.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import numpy as np

import bayesops as bo
from benchmarks import fuse_models
from benchmarks.fuse import start_and_point
from benchmarks.gpu.contenders import BUILDERS, Setting, Table, compared, milliseconds

ROWS, FEW_ROWS = 10_000_000, 5000
_LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2


class Functions(NamedTuple):
    take: Callable[[Any, Any], Any]  # rows of an array
    exp: Callable[[Any], Any]
    softplus: Callable[[Any], Any]


def _standard_normal(x: Any) -> Any:
    return -(x**2).sum() / 2 - len(x) * _LOG_ROOT_TWO_PI


def _item_response(xp: Functions, parts: list[Any], person: Any, item: Any, is_right: Any) -> Any:
    ability, difficulty, log_slope = parts
    gap = xp.take(ability, person) - xp.take(difficulty, item)
    logit = xp.take(xp.exp(log_slope), item) * gap
    return (is_right * logit - xp.softplus(logit)).sum() + sum(map(_standard_normal, parts))


def _factorisation(xp: Functions, parts: list[Any], user: Any, item: Any, rating: Any) -> Any:
    users, items, log_sigma = parts
    factors = [x.reshape(-1, fuse_models.RANK) for x in (users, items)]
    errors = rating - (xp.take(factors[0], user) * xp.take(factors[1], item)).sum(1)
    sigma, log_sigma = xp.exp(log_sigma), log_sigma.sum()
    half_normal = math.log(2) + _standard_normal(sigma) + log_sigma
    priors = _standard_normal(users) + _standard_normal(items) + half_normal
    return _standard_normal(errors / sigma) - len(rating) * log_sigma + priors


MODELS = {
    "responses": ("Item response", fuse_models.responses, _item_response),
    "factorisation": ("Rank-10 factorisation", fuse_models.ratings, _factorisation),
}


def _ways(library: str) -> Iterator[Functions]:
    if library == "JAX":
        yield Functions(lambda x, rows: x[rows], jax.numpy.exp, jax.nn.softplus)
        return
    import torch

    # The gradient of the first sorts the rows, and that of the second adds atomically.
    for take in (lambda x, rows: x[rows], lambda x, rows: x.index_select(0, rows)):
        yield Functions(take, torch.exp, torch.nn.functional.softplus)


def _prepared(key: str, rows: int, setting: Setting) -> Callable[[], list[object]]:
    name, simulate, formula = MODELS[key]
    model = fuse_models.BY_ROWS[name](rows)
    start, point = start_and_point(model)
    edges = np.cumsum([0, *(start[value.name].size for value in model.value_vars)]).tolist()
    steps = {
        label: bo.fuse(model, device=device).logp_dlogp_function(
            initial_point=start, ravel_inputs=True
        )
        for label, device in (("CPU", "cpu"), ("bayesops", setting.device))
    }
    for step in steps.values():
        step(point)
    data = simulate(rows)._asdict()

    def theirs(xp: Functions, x: Any, **placed: Any) -> Any:
        return formula(xp, [x[begin:end] for begin, end in pairwise(edges)], **placed)

    def row() -> list[object]:
        peers = {
            f"{library}: {n}": BUILDERS[library](place, partial(theirs, xp), [np.ones(())], data)
            for library, place in setting.peers().items()
            for n, xp in enumerate(_ways(library))
        }
        return [name, f"{rows:,}", *compared(milliseconds(steps | peers, [point]))]

    return row


def prepare(setting: Setting) -> list[Table]:
    keys = [setting.model] if setting.model else MODELS
    rows = [_prepared(key, FEW_ROWS if setting.is_small else ROWS, setting) for key in keys]
    header = ["Model", "Rows", *setting.columns()]
    return [Table("bo.fuse: value and gradient in float64, ms", header, (row() for row in rows))]

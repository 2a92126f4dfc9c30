"""Sample effects whose prior has a random scale in units of their conditional sd.

In `x ~ Normal(m, s)`, the spread of x follows s wherever the data say little. That is a funnel: no
one step suits it, and the slightest excess spread in many effects drives s up. If the rest of the
model tells x about as much as an observation y with precision n would, then given m and s

    x is about Normal(m + k (y - m), s sqrt(1 - k)),    where k = n s^2 / (1 + n s^2)

So the sampler moves w in `x = m + k (y - m) + s sqrt(1 - k) w`, which is close to standard normal
whatever m and s are. This is the non-centred form where k is 0, and the centred form where k is 1.
The Jacobian is included, so poor values of n and y cost speed and never accuracy.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
from pymc import Model
from pymc.distributions.multivariate import ZeroSumNormalRV
from pymc.distributions.transforms import ZeroSumTransform
from pymc.logprob.transforms import LogOddsTransform, LogTransform
from pytensor.graph import Constant, Variable
from pytensor.graph.replace import graph_replace
from pytensor.tensor.random import basic as random

from bayesops.rows import graphs

_LARGEST_VECTOR = 6  # of a multivariate normal; the graph grows with each element

_UNTRANSFORMED = type(None)
# By distribution and transform: the unconstrained value's location and scale, from the parameters.
_FAMILIES: dict[tuple[type, type], Callable[..., tuple[pt.TensorLike, Variable]]] = {
    (random.NormalRV, _UNTRANSFORMED): lambda mu, sigma: (mu, sigma),
    (random.StudentTRV, _UNTRANSFORMED): lambda nu, mu, sigma: (mu, sigma),
    (random.CauchyRV, _UNTRANSFORMED): lambda alpha, beta: (alpha, beta),
    (random.LaplaceRV, _UNTRANSFORMED): lambda mu, b: (mu, b),
    (random.LogisticRV, _UNTRANSFORMED): lambda mu, s: (mu, s),
    (random.LogNormalRV, LogTransform): lambda mu, sigma: (mu, sigma),
    (random.GammaRV, LogTransform): lambda alpha, scale: (pt.log(alpha * scale), alpha**-0.5),
    (random.BetaRV, LogOddsTransform): lambda a, b: (pt.log(a / b), pt.sqrt(1 / a + 1 / b)),
    (ZeroSumNormalRV, ZeroSumTransform): lambda sigma, shape: (0.0, sigma),
    (random.MvNormalRV, _UNTRANSFORMED): lambda mu, cov: (mu, pt.linalg.cholesky(cov)),
}


class Settings(NamedTuple):
    """Inputs of the compiled model, so that set-up can choose them without compiling again."""

    is_on: Variable  # until then, w is x
    precision: Variable  # n
    pull: Variable  # n y, which stays finite where n is 0


class Effect(NamedTuple):
    standardised: Variable  # w
    value: Variable  # x, from its own w and those of the effects above it
    log_jacobian: Variable
    settings: Settings


def find_effects(
    model: Model, inputs: Mapping[Variable, Variable], known: graphs.Values
) -> dict[str, Effect]:
    """By the name of the value variable, parents first. `inputs` replaces those variables."""
    effects: dict[str, Effect] = {}
    values: dict[Variable, Variable] = {}
    for rv in model.free_RVs:
        op, value = rv.owner.op, model.rvs_to_values[rv]
        family = _FAMILIES.get((type(op), type(model.rvs_to_transforms[rv])))
        is_vector, x = isinstance(op, random.MvNormalRV), inputs[value]
        if family is None or (is_vector and x.type.shape[-1] > _LARGEST_VECTOR):
            continue
        parameters = model.replace_rvs_by_values(op.dist_params(rv.owner))
        prior = [pt.as_tensor(part) for part in family(*parameters)]
        location, scale = graphs.freeze(prior, inputs, known)
        if isinstance(scale, Constant):
            continue
        location, scale = graph_replace([location.copy(), scale.copy()], values, strict=False)
        effects[value.name] = _effect(x, location, scale, _vectors if is_vector else _elements)
        values[x] = effects[value.name].value
    return effects


def _effect(x: Variable, location: Variable, scale: Variable, mapping: Callable) -> Effect:
    w, like_x = x.type(x.name), pt.TensorType("float64", x.type.shape)
    settings = Settings(pt.dscalar("is_on"), like_x("precision"), like_x("pull"))
    value, log_jacobian = mapping(w, location, scale, settings.precision, settings.pull)
    value = x.type.filter_variable(pt.where(settings.is_on, value, w).astype(x.dtype))
    return Effect(w, value, pt.where(settings.is_on, log_jacobian.sum(), 0.0), settings)


def _elements(
    w: Variable, location: Variable, scale: Variable, precision: Variable, pull: Variable
) -> tuple[Variable, Variable]:
    sd = scale / pt.sqrt(1 + precision * scale**2)
    return location + sd**2 * (pull - precision * location) + sd * w, pt.log(sd)


def _vectors(
    w: Variable, location: Variable, cholesky: Variable, precision: Variable, pull: Variable
) -> tuple[Variable, Variable]:
    """Each element is normal, given those before it."""
    values, log_jacobians = [], []
    for k in range(w.type.shape[-1]):
        mean, scale = location[..., k], cholesky[..., k, k]
        value, log_jacobian = _elements(w[..., k], mean, scale, precision[..., k], pull[..., k])
        location = location + cholesky[..., k] * ((value - mean) / scale)[..., np.newaxis]
        values.append(value)
        log_jacobians.append(log_jacobian)
    return pt.stack(values, axis=-1), pt.stack(log_jacobians)

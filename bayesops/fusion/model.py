"""The fused model: a copy of the user's, whose summed log-density calls the kernels."""

import logging
from collections.abc import Sequence
from typing import NoReturn

import pytensor
import pytensor.tensor as pt
from pymc import Model, modelcontext
from pymc.pytensorf import rewrite_pregrad
from pytensor.compile import SharedVariable
from pytensor.graph import Variable, rewrite_graph
from pytensor.graph.basic import clone_get_equiv
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor.random.type import RandomType

from bayesops._errors import InputError
from bayesops.fusion import mixtures
from bayesops.fusion.copies import frozen_copy
from bayesops.fusion.sums import Fused, fuse_sums
from bayesops.ops.framework.device import resolve_device
from bayesops.ops.rowwise.steps import NoKernelError
from bayesops.rows import graphs
from bayesops.rows.terms import as_plain_tensors

_log = logging.getLogger("pymc")  # which shows its messages, as it does the sampler's


class FusedModel(Model):
    """Its variables are PyMC's own, so draws and pointwise terms are computed as before."""

    fused_totals: dict[Variable, Variable]  # by observed variable or potential

    def logp(
        self,
        vars: Variable | Sequence[Variable] | None = None,
        jacobian: bool = True,
        sum: bool = True,
    ) -> Variable | list[Variable]:
        given = [*self.basic_RVs, *self.potentials] if vars is None else vars
        given = given if isinstance(given, list | tuple) else [given]
        factors = [self.values_to_rvs.get(variable, variable) for variable in given]
        totals = [self.fused_totals[factor] for factor in factors if factor in self.fused_totals]
        if not (sum and totals):
            return super().logp(vars, jacobian=jacobian, sum=sum)
        copies = clone_get_equiv([], totals, copy_orphans=False)  # callers rewrite graphs in place
        terms = [copies[total] for total in totals]
        if others := [factor for factor in factors if factor not in self.fused_totals]:
            terms.append(super().logp(others, jacobian=jacobian))
        return pt.add(*terms) if len(terms) > 1 else terms[0]

    @property
    def potentiallogp(self) -> Variable:
        return self.logp(self.potentials) if self.potentials else super().potentiallogp

    def set_data(self, name: str, *args: object, **kwargs: object) -> NoReturn:
        raise InputError(
            f"A fused model holds its data as they were, so '{name}' cannot be changed in it. "
            "Change it in the original model, and then fuse again. To predict for new data, use "
            "the original model with the same draws."
        )

    set_dim = set_data


def fuse(model: Model | None = None, *, device: str | None = None) -> Model:
    """Copy a model, with a fused kernel for each likelihood that is a sum over rows.

    A kernel computes the value and the gradient in one pass over the data. The copy has the same
    variables, names, dims, transforms and log-density, so its draws can be used with either model.
    For each observed variable and potential, a message says that it was fused, or why not. What is
    not fused stays as it was.

    The copy holds the data as they are now, and `pm.set_data` on it raises an error.

    Parameters
    ----------
    model
        Optional inside a `with` block. It is not changed.
    device
        Where the kernels run: "cpu", "cuda[:n]" or "opencl[:n]"; see `bayesops.use_device`. For
        a GPU, it is an error if nothing can be fused.

    Examples
    --------
    >>> import numpy as np, pymc as pm, bayesops as bo
    >>> rng = np.random.default_rng(0)
    >>> group, x = rng.integers(10, size=1000), rng.normal(size=1000)
    >>> with pm.Model() as model:
    ...     rate = pm.math.exp(pm.Normal("effect", shape=10)[group] + pm.Normal("slope") * x)
    ...     _ = pm.Poisson("count", rate, observed=rng.poisson(np.exp(x)))
    >>> with bo.fuse(model):
    ...     idata = pm.sample()  # doctest: +SKIP
    """
    device, fused = resolve_device(device), frozen_copy(modelcontext(model))
    totals, reasons = _fuse_terms(fused, device)
    if device != "cpu" and not totals:
        raise InputError(
            f"Nothing in this model can be fused for {device}. {' '.join(reasons)} "
            "Sample the model as it is."
        )
    fused.__class__ = FusedModel
    fused.fused_totals = totals
    return fused


def _fuse_terms(model: Model, device: str) -> tuple[dict[Variable, Variable], list[str]]:
    """The totals of the terms that can be fused, and why the others cannot."""
    factors = [*model.observed_RVs, *model.potentials]
    if not factors:
        return {}, ["It has no observed variable and no potential."]
    with pytensor.config.change_flags(mode="FAST_COMPILE"):
        point = model.initial_point(0)  # only its shapes matter
    known: graphs.Values = {}
    inputs = {v: graphs.stand_in(point[v.name], known, v.name) for v in model.value_vars}
    originals = {
        new: pt.specify_shape(pt.as_tensor(old, allow_xtensor_conversion=True), new.type.shape)
        for old, new in inputs.items()
    }
    totals, reasons = {}, []
    for factor in factors:
        (term,) = model.logp([factor], sum=False)
        try:
            _require_fixed_data(term)
            total, summary = fuse_factor(model, factor, term, inputs, dict(known), device)
        except NoKernelError as reason:
            reasons.append(f"Left '{factor.name}' as it was: {reason}.")
            _log.info(reasons[-1])
        else:
            totals[factor] = graph_replace(total, originals, strict=False)
            _log.info(f"Fused '{factor.name}': {summary}.")
    return totals, reasons


def _require_fixed_data(term: Variable) -> None:
    for root in graph_inputs([term]):
        if isinstance(root.type, RandomType):
            raise NoKernelError("its log-density is random, as with pm.Minibatch")
        if isinstance(root, SharedVariable):  # the original model's, through a user's function
            raise NoKernelError(
                f"its log-density reads the data '{root.name}' from outside the distribution, so "
                "they may still change. Pass them to it as a parameter"
            )


def fuse_factor(
    model: Model,
    factor: Variable,
    term: Variable,
    inputs: dict[Variable, Variable],
    known: graphs.Values,
    device: str,
) -> Fused:
    """The total of a factor, from its pointwise term. `inputs` replaces the value variables."""

    def frozen(variables: list[Variable]) -> list[Variable]:
        variables = graphs.freeze(*as_plain_tensors(variables, inputs), known)
        return graphs.freeze(as_differentiated(variables, model.check_bounds), {}, known)

    if factor in model.observed_RVs and isinstance(factor.owner.op, mixtures.FAMILIES):
        parameters = model.replace_rvs_by_values(factor.owner.op.dist_params(factor.owner))
        arguments = frozen([model.rvs_to_values[factor], *parameters])
        if mixture := mixtures.fuse_mixture(arguments, known, model.check_bounds, device):
            return mixture
    return fuse_sums(frozen([term])[0], known, device)


def as_differentiated(variables: list[Variable], check_bounds: bool) -> list[Variable]:
    """Rewrite in place to the form that PyMC differentiates, such as softplus for log(sigmoid)."""
    if not check_bounds:
        variables = rewrite_graph(variables, ["canonicalize", "local_remove_check_parameter"])
    return rewrite_pregrad(variables)

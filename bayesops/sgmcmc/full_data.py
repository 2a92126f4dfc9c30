"""Predict from a `pm.Minibatch` model, and compute a pointwise log-likelihood on all its rows."""

from collections.abc import Sequence

import numpy as np
import pytensor.tensor as pt
from pymc import Model, modelcontext
from pymc.model.fgraph import fgraph_from_model, model_from_fgraph
from pymc.model.transform import remove_minibatched_nodes, remove_value_transforms
from pymc.variational.minibatch_rv import MinibatchRandomVariable
from pytensor.graph import Variable
from xarray import DataTree

from bayesops._errors import InputError
from bayesops._internals.of_pymc import without_initial_values
from bayesops.rows import NotRowwiseError, RowSelector, graphs
from bayesops.sgmcmc import likelihood
from bayesops.sgmcmc.datasets import DatasetMaker, free_variable_draws
from bayesops.sgmcmc.inline_maths import compile_for_any_data

_VALUES_PER_CHUNK = 2**15


def full_data_model(model: Model | None = None) -> Model:
    """Copy a model, with all rows in place of each `pm.Minibatch` and with no `total_size`.

    On the original, `pm.sample_posterior_predictive` returns one random batch, and
    `pm.compute_log_likelihood` returns a batch's values scaled up. Use the copy for both. It has
    its own `pm.Data`, so `pm.set_data` on it leaves the original as it is.

    Parameters
    ----------
    model
        Optional inside a `with` block.

    Examples
    --------
    >>> import numpy as np, pymc as pm, bayesops as bo
    >>> with pm.Model() as model:
    ...     x, y = pm.Data("x", np.arange(100.0)), pm.Data("y", np.zeros(100))
    ...     x, y = pm.Minibatch(x, y, batch_size=10)
    ...     _ = pm.Normal("outcome", pm.Normal("slope") * x, observed=y, total_size=100)
    >>> with bo.full_data_model(model) as full:
    ...     pm.set_data({"x": np.ones(30), "y": np.zeros(30)})
    >>> pm.draw(full["outcome"], mode="FAST_COMPILE").shape
    (30,)
    """
    model = modelcontext(model)
    full = without_batches(model)
    for variable, start in model.rvs_to_initial_values.items():
        if not isinstance(start, Variable):  # a symbolic one belongs to the old graph
            full.set_initval(full[variable.name], start)
    return full


def without_batches(model: Model) -> Model:
    """The full-data model without initial values, which PyMC's model transforms refuse."""
    graph, _ = fgraph_from_model(without_initial_values(model))
    for node in graph.toposort():
        if isinstance(node.op, MinibatchRandomVariable):
            graph.replace(node.outputs[0], node.inputs[0])
    return remove_minibatched_nodes(model_from_fgraph(graph, mutate_fgraph=True))


def compute_log_likelihood(
    idata: DataTree, *, var_names: Sequence[str] | None = None, model: Model | None = None
) -> DataTree:
    """Add each observation's log-likelihood at each draw to a result, as `az.loo` needs.

    It covers all rows of a `pm.Minibatch`, with no scaling by `total_size`. Independent rows are
    computed a chunk at a time, so the model's own arrays stay small. The result takes 8 bytes for
    each observation and draw: for large data, thin the draws first.

    Parameters
    ----------
    idata
        The result of any sampler, with every free variable. It is changed in place, and returned.
    var_names
        The observed variables; by default all.
    model
        Optional inside a `with` block.

    Examples
    --------
    >>> import arviz as az, numpy as np, pymc as pm, bayesops as bo
    >>> with pm.Model() as model:
    ...     y = pm.Minibatch(np.zeros(100), batch_size=10)
    ...     _ = pm.Normal("y", pm.Normal("mu"), observed=y, total_size=100)
    >>> idata = az.from_dict({"posterior": {"mu": np.zeros((1, 5))}})
    >>> bo.compute_log_likelihood(idata, model=model).log_likelihood["y"].shape
    (1, 5, 100)
    """
    model = modelcontext(model)
    names = chosen_names("var_names", var_names, model.observed_RVs)
    dataset = DatasetMaker(model)(pointwise_log_likelihood(model, idata, names))
    posterior = idata["posterior"]
    idata["log_likelihood"] = dataset.assign_coords({d: posterior[d] for d in ("chain", "draw")})
    return idata


def chosen_names(
    argument: str, names: Sequence[str] | None, among: Sequence[Variable]
) -> list[str]:
    available = [variable.name for variable in among]
    chosen = available if names is None else [names] if isinstance(names, str) else list(names)
    if unknown := [name for name in chosen if name not in available]:
        raise InputError(f"{argument} has {unknown}, but can only name some of {available}.")
    return chosen


def pointwise_log_likelihood(
    model: Model, idata: DataTree, names: Sequence[str]
) -> dict[str, np.ndarray]:
    full = remove_value_transforms(without_batches(model))
    draws = free_variable_draws(full, idata)
    known: graphs.Values = {}
    inputs = {
        full.rvs_to_values[rv]: graphs.stand_in(array[0, 0], known, rv.name)
        for rv, array in zip(full.free_RVs, draws, strict=True)
    }
    terms = likelihood.frozen_terms(full, [full[name] for name in names], inputs, known)
    return {name: _by_chunks(terms[name], [*inputs.values()], draws, known) for name in names}


def _by_chunks(
    term: Variable, inputs: list[Variable], draws: list[np.ndarray], known: graphs.Values
) -> np.ndarray:
    """A term at each draw, in chunks along its first axis if that can be split."""
    shape, count = graphs.shape_of(term, known), pt.lscalar("count")
    result = np.empty(draws[0].shape[:2] + shape)
    selector = RowSelector(count, known, {})
    try:
        chunk = selector.select(term, 0) if shape[:1] > (1,) else None
    except NotRowwiseError:
        chunk = None
    if chunk is None:
        function = compile_for_any_data(inputs, [term])
        for index in np.ndindex(result.shape[:2]):
            (result[index],) = function(*(array[index] for array in draws))
        return result

    columns = selector.columns
    function = compile_for_any_data([*inputs, count, *(c.batch for c in columns)], [chunk])
    rows = max(16, _VALUES_PER_CHUNK // max(1, sum(column.data[0].size for column in columns)))
    for start in range(0, shape[0], rows):
        part = slice(start, min(start + rows, shape[0]))
        data = [part.stop - start, *(np.ascontiguousarray(c.data[part]) for c in columns)]
        for index in np.ndindex(result.shape[:2]):
            (result[index][part],) = function(*(array[index] for array in draws), *data)
    return result

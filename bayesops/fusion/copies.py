"""Copy a model, with the data that it has now."""

import numpy as np
import pytensor.tensor as pt
from pymc import Model
from pymc.model.fgraph import fgraph_from_model, model_from_fgraph
from pytensor.compile import SharedVariable
from pytensor.graph import Constant, Variable
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor.random.type import RandomType

from bayesops._internals.of_pymc import set_dim_lengths, without_initial_values
from bayesops.rows import graphs


def frozen_copy(model: Model) -> Model:
    """Every shared variable becomes a constant, and no array is shared with the user."""
    graph, _ = fgraph_from_model(without_initial_values(model))
    roots = list(filter(_may_change, graph_inputs(graph.outputs)))
    graph.replace_all([(root, _snapshot(root)) for root in roots], reason="freeze")
    copy = model_from_fgraph(graph, mutate_fgraph=True)
    copy.name, copy.check_bounds = model.name, model.check_bounds
    copy.named_vars_to_dims.update(model.named_vars_to_dims)  # older PyMC makes lists of them
    lengths = {dim: graphs.evaluate(length, {}) for dim, length in model.dim_lengths.items()}
    set_dim_lengths(copy, {dim: pt.constant(n, dtype="int64") for dim, n in lengths.items()})
    counterparts = {variable: copy.named_vars[name] for name, variable in model.named_vars.items()}
    # PyMC's copy has its own order, and the order lays out a flat vector of parameters.
    for kind in ("free_RVs", "observed_RVs", "deterministics", "potentials", "data_vars"):
        order = {counterparts[variable]: n for n, variable in enumerate(getattr(model, kind))}
        getattr(copy, kind).sort(key=order.__getitem__)
    for name in model.named_vars:
        copy.named_vars[name] = copy.named_vars.pop(name)
    for variable, start in model.rvs_to_initial_values.items():
        if isinstance(start, Variable):
            start = graph_replace(start.copy(), counterparts, strict=False)
        copy.set_initval(counterparts[variable], start)
    return copy


def _may_change(root: Variable) -> bool:
    if isinstance(root, SharedVariable):
        return not isinstance(root.type, RandomType)
    return isinstance(root, Constant) and isinstance(root.data, np.ndarray) and root.data.ndim > 0


def _snapshot(root: Variable) -> Constant:
    data = root.get_value() if isinstance(root, SharedVariable) else root.data.copy("K")
    return root.type.constant_type(root.type, data, name=root.name)

"""Turn the terms of a `pymc.dims` model into plain tensors."""

import pytensor.tensor as pt
from pytensor.graph import Variable
from pytensor.graph.replace import graph_replace
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import ancestors
from pytensor.xtensor.type import XTensorType, as_xtensor


def as_plain_tensors(
    graphs: list[Variable], inputs: dict[Variable, Variable]
) -> tuple[list[Variable], dict[Variable, Variable]]:
    """The graphs without named dimensions, and the inputs still to put in."""
    if not any(isinstance(source.type, XTensorType) for source in ancestors(graphs)):
        return graphs, inputs
    replacements = {
        old: as_xtensor(new, dims=old.dims) if isinstance(old.type, XTensorType) else new
        for old, new in inputs.items()
    }
    plain = [pt.as_tensor(graph, allow_xtensor_conversion=True) for graph in graphs]
    plain = graph_replace(plain, replacements, strict=False)
    return rewrite_graph(plain, include=("lower_xtensor", "canonicalize")), {}

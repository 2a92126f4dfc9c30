"""Compile link and activation functions inline, so that a loop over rows can be vectorised.

PyTensor's call the C library for each element, which is most of the cost of a network too large
for a fused kernel. The exchange is made only in the functions that these samplers compile.
"""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pytensor.tensor as pt
from pymc.pytensorf import compile as compile_graph
from pytensor.compile.mode import Mode, get_mode
from pytensor.graph import Apply, FunctionGraph, Op, Variable
from pytensor.graph.replace import graph_replace
from pytensor.graph.rewriting.basic import dfs_rewriter, node_rewriter
from pytensor.graph.traversal import toposort
from pytensor.scalar.basic import Composite, Exp, ScalarType, Tanh
from pytensor.scalar.math import Sigmoid, Softplus
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.subtensor import AdvancedSubtensor

from bayesops._cpu.jit import source_digest
from bayesops._internals.of_pytensor import lower_inline, register_lowering
from bayesops.rows import graphs
from bayesops.sgmcmc.kernels import elementary

_BEFORE_FUSION = 48.9  # after the rewrites that look for the usual ops
_AFTER_FUSION = 49.4


class _OfFloats:
    """Keeps the class's name and the input's dtype, which PyTensor 3.3 takes as arguments."""

    def __init__(self) -> None:
        self.output_types_preference = _same_type


def _same_type(of_input: ScalarType) -> list[ScalarType]:
    return [of_input]


class InlineSigmoid(_OfFloats, Sigmoid):
    name = "inline_sigmoid"


class InlineSoftplus(_OfFloats, Softplus):
    name = "inline_softplus"


class InlineTanh(_OfFloats, Tanh):
    name = "inline_tanh"


class InlineExp(_OfFloats, Exp):
    name = "inline_exp"


class InlineComposite(Composite):
    """A fused formula with those functions, which LLVM would find too long to inline."""


_REPLACEMENTS = {Sigmoid: InlineSigmoid, Softplus: InlineSoftplus, Tanh: InlineTanh, Exp: InlineExp}


@register_lowering(InlineSigmoid)
@register_lowering(InlineSoftplus)
@register_lowering(InlineTanh)
@register_lowering(InlineExp)
def _lower(op: Op, **_: object) -> tuple[Callable[[float], float], str]:
    function = getattr(elementary, op.name.removeprefix("inline_"))
    return function, op.name + source_digest(Path(elementary.__file__).parent)


@register_lowering(InlineComposite)
def _lower_formula(op: Op, node: Apply, **options: object) -> tuple[Callable, str | None]:
    return lower_inline(op, **options)


def _can_inline(node: Apply) -> bool:
    if type(getattr(node.op, "scalar_op", None)) not in _REPLACEMENTS:
        return False
    return node.inputs[0].dtype == "float64" and not all(node.inputs[0].broadcastable)


@node_rewriter([pt.sigmoid, pt.softplus, pt.tanh, pt.exp])
def _inline(fgraph: FunctionGraph, node: Apply) -> list[Variable] | None:
    if not _can_inline(node):
        return None
    return [Elemwise(_REPLACEMENTS[type(node.op.scalar_op)]())(*node.inputs)]


@node_rewriter([Elemwise])
def _inline_formula(fgraph: FunctionGraph, node: Apply) -> list[Variable] | None:
    formula = node.op.scalar_op
    if type(formula) is not Composite:
        return None
    if not any(type(inner.op) in _REPLACEMENTS.values() for inner in formula.fgraph.apply_nodes):
        return None
    graph = formula.fgraph.unfreeze()
    return Elemwise(InlineComposite(graph.inputs, graph.outputs))(*node.inputs, return_list=True)


def numba_mode(outputs: Sequence[Variable]) -> Mode:
    """The mode in which to compile this graph."""
    mode = get_mode("NUMBA").register(
        (dfs_rewriter(_inline), _BEFORE_FUSION), (dfs_rewriter(_inline_formula), _AFTER_FUSION)
    )
    nodes = list(toposort(outputs))
    if any(map(_can_inline, nodes)) and any(isinstance(n.op, AdvancedSubtensor) for n in nodes):
        # A loop that also adds into `effect[group]` cannot be vectorised.
        return mode.excluding("fuse_indexed_into_elemwise")
    return mode


def compile_for_any_data(
    inputs: Sequence[Variable], outputs: Sequence[Variable]
) -> Callable[..., list[np.ndarray]]:
    """Compile with large constants as arguments: PyTensor cannot cache code that holds them."""
    blanks = {constant: constant.type() for constant in graphs.large_constants(outputs)}
    outputs = graph_replace([output.copy() for output in outputs], blanks, strict=False)
    function = compile_graph(
        [*inputs, *blanks.values()], outputs, mode=numba_mode(outputs), on_unused_input="ignore"
    )
    return lambda *arrays: function(*arrays, *(constant.data for constant in blanks))

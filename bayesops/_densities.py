"""From a PyMC model's log density to its gradient, and to machine code for both."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.pytensorf import rewrite_pregrad
from pytensor.compile.mode import get_mode
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.gradient import NullTypeGradError
from pytensor.graph import Apply, FunctionGraph, Variable, node_rewriter, rewrite_graph
from pytensor.graph.replace import graph_replace
from pytensor.graph.rewriting.basic import in2out
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor.basic import Split
from pytensor.tensor.math import variadic_add

from bayesops._errors import InputError
from bayesops._saved_densities import CompiledTerms
from bayesops._wording import listed
from bayesops.ops.framework.data import FrozenInput
from bayesops.ops.framework.machine_code import MachineCode


def differentiate(
    outputs: Sequence[Variable], free: dict[str, Variable], advice: str
) -> tuple[list[Variable], list[Variable]]:
    """The outputs in a stable form, and the first one's gradient.

    `free` is by the names that the user knows, and `advice` is for a model that has no gradient.
    """
    stable = rewrite_pregrad(list(outputs))

    def gradient(variables: list[Variable]) -> list[Variable]:
        return pytensor.grad(stable[0], variables, disconnected_inputs="ignore")

    def lacks_gradient(name: str) -> bool:
        try:
            gradient([free[name]])
        except (NotImplementedError, NullTypeGradError):
            return True
        return False

    try:
        return stable, gradient(list(free.values()))
    except (NotImplementedError, NullTypeGradError) as error:
        names = listed(name for name in free if lacks_gradient(name))
        raise InputError(f"The model has no gradient for {names} ({error}). {advice}") from None


@node_rewriter([Split])
def _split_by_slicing(graph: FunctionGraph, node: Apply) -> list[Variable]:
    """The gradient of a concatenation is a split, which Numba takes seconds to compile."""
    whole, lengths = node.inputs
    edges = accumulate((lengths[n] for n in range(len(node.outputs))), initial=0)
    before = (slice(None),) * node.op.axis
    return [whole[*before, start:stop] for start, stop in pairwise(edges)]


def compile_terms(
    model: pm.Model, terms: Sequence[Variable], checked: bool
) -> tuple[CompiledTerms, list[SharedVariable]]:
    """Code for the sum of some terms, and the shared variables whose values it takes.

    Terms whose parameters and shapes are always valid need not be `checked`.
    """
    checks = "local_check_parameter_to_ninf_switch" if checked else "local_remove_check_parameter"
    factors = model.logp(list(terms), sum=False)
    # In float32, a sum over thousands of samples would be rounded by more than a sampler can bear.
    totals = [pt.as_tensor(x, allow_xtensor_conversion=True).sum(dtype="float64") for x in factors]
    logp = rewrite_graph(variadic_add(*totals), include=["canonicalize", checks])
    roots = list(graph_inputs([logp]))
    values = {rv.name: model.rvs_to_values[rv] for rv in model.free_RVs}
    free = {name: value for name, value in values.items() if value in roots}
    shared = [root for root in roots if isinstance(root, SharedVariable)]
    data = [FrozenInput.like(variable) for variable in shared]
    logp = graph_replace(logp, dict(zip(shared, data, strict=True)))
    (logp,), gradient = differentiate([logp], free, "Use only operations that have one.")
    gradient = rewrite_graph(gradient, include=[], custom_rewrite=in2out(_split_by_slicing))
    mode = get_mode("NUMBA") if checked else get_mode("NUMBA").including("local_remove_all_assert")
    code = MachineCode.compile([*free.values(), *data], [logp, *gradient], mode)
    return CompiledTerms(code, list(free), [variable.name for variable in shared]), shared

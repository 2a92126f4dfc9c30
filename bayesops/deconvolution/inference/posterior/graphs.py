"""Compile terms of a PyMC model's log density, with their gradients."""

from collections.abc import Sequence
from typing import NamedTuple

import pymc as pm
import pytensor
from pytensor.compile.mode import get_mode
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph import Variable, rewrite_graph
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import ancestors, graph_inputs

from bayesops.ops.framework.data import DataInput
from bayesops.ops.framework.machine_code import MachineCode


class CompiledTerms(NamedTuple):
    code: MachineCode  # takes the free variables and then the shared; gives logp and gradients
    free: list[str]
    shared: list[SharedVariable]


def count_terms(model: pm.Model) -> list[Variable]:
    """The likelihood, and the priors of the variables that it depends on."""
    counts = model["counts"]
    used = set(ancestors([counts]))
    return [*(rv for rv in model.free_RVs if rv in used), counts]


def other_terms(model: pm.Model) -> list[Variable]:
    of_counts = set(count_terms(model))
    return [term for term in (*model.basic_RVs, *model.potentials) if term not in of_counts]


def compile_terms(model: pm.Model, terms: Sequence[Variable], checked: bool) -> CompiledTerms:
    """Our own terms need not be `checked`: their parameters and shapes are always valid."""
    checks = "local_check_parameter_to_ninf_switch" if checked else "local_remove_check_parameter"
    logp = rewrite_graph(model.logp(list(terms)), include=["canonicalize", "stabilize", checks])
    roots = list(graph_inputs([logp]))
    free = [rv for rv in model.free_RVs if model.rvs_to_values[rv] in roots]
    values = [model.rvs_to_values[rv] for rv in free]
    shared = [root for root in roots if isinstance(root, SharedVariable)]
    inputs = [DataInput.like(variable) for variable in shared]
    logp = graph_replace(logp, dict(zip(shared, inputs, strict=True)))
    outputs = [logp, *pytensor.grad(logp, values, disconnected_inputs="ignore")]
    mode = get_mode("NUMBA") if checked else get_mode("NUMBA").including("local_remove_all_assert")
    code = MachineCode.compile([*values, *inputs], outputs, mode)
    return CompiledTerms(code, [rv.name for rv in free], shared)

"""Estimate whether a kernel would be faster than what PyTensor compiles.

Costs are nanoseconds for the value and the gradient, roughly, on one core. An estimate, unlike a
timing, makes the same choice in every run, and so a seed repeats its draws.
"""

import pytensor.scalar as ps
from pymc.logprob.utils import CheckParameterValue
from pytensor.graph import Constant, Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.math import Dot
from pytensor.tensor.special import LogAddExp, LogSoftmax, LogSumExp, Softmax, XLog1PY, XLogY
from pytensor.tensor.subtensor import AdvancedSubtensor

from bayesops.fusion.elements import Elements
from bayesops.ops.rowwise.functions import FUNCTIONS, LIBRARY
from bayesops.ops.rowwise.listing import COSTLY, Listing

_CALL = 1500.0  # what a kernel costs before its first row
_PACKING = 1.5  # for each parameter, which is copied on its way in, and its gradient on the way out
_MARGIN = 1.25  # for the error of these estimates

# PyTensor's, for each element. It vectorises a loop of arithmetic alone, and no kernel beats that.
_FUNCTION, _LOG_GAMMA, _GATHER, _PRODUCT, _OTHER = 4.0, 15.0, 1.0, 0.3, 0.4
_ARITHMETIC, _VECTORISED = 0.08, 0.01
_FUNCTIONS = {getattr(ps, name) for name in FUNCTIONS} - {ps.pow, ps.sqrt}
# A kernel's, for each step of a row. Gathers by one index share its cost.
_STEPS = dict.fromkeys(COSTLY, 0.5) | {"index": 0.3, "gather": 0.3, "lookup": 0.2}
_CHEAP_STEP, _LIBRARY_STEP = 0.03, 3.0


def would_gain(elements: Elements, listing: Listing, distinct_rows: int, device: str) -> bool:
    """No GPU has been timed, so there a kernel need only be worth the copying of its inputs."""
    spent = _PACKING * elements.leaves.parameters.size
    if device == "cpu":
        spent += _CALL + _MARGIN * distinct_rows * _cost_of_a_row(listing)
    return spent < _saved(elements)


def _saved(elements: Elements) -> float:
    """The work that the kernel takes from PyTensor, which keeps what the kernel's inputs need."""
    taken = elements.followed - set(ancestors(elements.leaves.parameters.starts))
    arithmetic = other = 0.0
    for variable in taken:
        op = variable.owner.op
        if isinstance(op, Elemwise) and not _is_function(variable):
            arithmetic += elements.size_of(variable)
        elif not isinstance(op, DimShuffle | CheckParameterValue):
            other += _cost_of(variable, elements)
    return other + arithmetic * (_ARITHMETIC if other else _VECTORISED)


def _is_function(variable: Variable) -> bool:
    op, sources = variable.owner.op.scalar_op, variable.owner.inputs
    return op in _FUNCTIONS or (op == ps.pow and not isinstance(sources[1], Constant))


def _cost_of(variable: Variable, elements: Elements) -> float:
    op, source, size = variable.owner.op, variable.owner.inputs[0], elements.size_of(variable)
    if isinstance(op, Elemwise) and op.scalar_op == ps.gammaln:
        return size * _LOG_GAMMA
    if isinstance(op, AdvancedSubtensor):
        return size * _GATHER
    if isinstance(op, Dot):
        return size * elements.shape_of(source)[1] * _PRODUCT
    if isinstance(op, Elemwise | LogAddExp | LogSoftmax | LogSumExp | Softmax | XLog1PY | XLogY):
        return max(size, elements.size_of(source)) * _FUNCTION
    return (elements.size_of(source) if isinstance(op, CAReduce) else size) * _OTHER


def _cost_of_a_row(listing: Listing) -> float:
    cost = 0.0
    for step, varies, guard in zip(listing.steps, listing.varies(), listing.guards(), strict=True):
        if varies:
            # Under a guard, the C library serves rare cases, such as a negative base of a power.
            is_slow = step.name in LIBRARY and not guard
            cost += _LIBRARY_STEP if is_slow else _STEPS.get(step.name, _CHEAP_STEP)
    return cost

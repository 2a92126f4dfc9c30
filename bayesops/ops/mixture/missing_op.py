"""Missing cells that arrive in shared counts: they are left out or refused, and never used.

`pm.set_data` stores a masked array as it is, and makes one of an array with NaN. PyTensor's ops
then read the values under the mask, and Numba refuses such an argument only on a first call.
"""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import numba
import numpy as np
import pytensor.tensor as pt
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.gradient import disconnected_type
from pytensor.graph import Apply, FunctionGraph, Op, Variable
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import graph_inputs
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor import TensorType, TensorVariable

from bayesops._cpu.jit import Kernel
from bayesops._internals import numba_arrays
from bayesops._internals.of_pytensor import (
    function_from_source,
    register_batching,
    register_lowering,
)
from bayesops.ops.framework import jax_lowering
from bayesops.ops.framework.base import Variables
from bayesops.ops.framework.data import Source, current_value, source_of
from bayesops.ops.framework.jax_lowering import JaxFunction
from bayesops.ops.framework.node_call import Cell
from bayesops.ops.framework.numba_lowering import Lowering

_ADVICE = (
    "Set the counts with any number in their missing cells, and pass mask= a boolean pm.Data that "
    "is False there."
)


def with_nan_where_masked(counts: TensorVariable) -> TensorVariable:
    """The counts, with NaN for the masked cells of any float data that are a masked array now."""
    # A copy of a minibatch would share its generator, which PyMC would then stop advancing.
    if source_of(counts) is Source.PARAMETER or not counts.dtype.startswith("float"):
        return counts
    filled = {
        root: Filled(root)()
        if isinstance(root, SharedVariable)
        else pt.constant(root.data.filled(np.nan))
        for root in graph_inputs([counts])
        if np.ma.isMaskedArray(current_value(root)) and root.dtype.startswith("float")
    }
    if counts in filled:
        return filled[counts]
    return graph_replace(counts, filled) if filled else counts


def refuse_masked(counts: TensorVariable) -> TensorVariable:
    """The counts, unless they come from a masked array: now, or whenever the graph runs."""
    for root in list(graph_inputs([counts])):
        message = f"{root.name or 'counts'} holds a masked array, whose mask is lost. {_ADVICE}"
        if np.ma.isMaskedArray(current_value(root)):
            raise ValueError(message)
        if isinstance(root, SharedVariable) and isinstance(root.type, TensorType) and root.ndim:
            counts = _Refuse(ValueError, message)(counts, IsUnmasked()(root))
    return counts


def refuse_nan(
    logp: TensorVariable, counts: TensorVariable, reads: TensorVariable
) -> TensorVariable:
    """`logp`, unless shared counts have NaN in a kept cell, which their `reads` show at no cost."""
    if source_of(counts) is not Source.DATA or not counts.dtype.startswith("float"):
        return logp
    message = f"The counts have NaN in cells that are not left out. {_ADVICE}"
    return _Refuse(ValueError, message)(logp, ~pt.isnan(reads.sum()))


class _Refuse(CheckAndRaise):
    """JAX cannot raise on a value. It refuses masked arrays itself, so this skips in silence."""

    device = "cpu"

    def jax_function(self, node: Apply) -> JaxFunction:
        return lambda *arrays: arrays[:1]


class IsUnmasked(Op):
    """Whether a graph's input was given as anything but a masked array."""

    __props__ = ()
    device = "cpu"

    def make_node(self, data: TensorVariable) -> Apply:
        return Apply(self, [data], [pt.scalar(dtype="bool")])

    def perform(
        self, node: Apply, inputs: Sequence[np.ndarray], output_storage: Sequence[Cell]
    ) -> None:
        output_storage[0][0] = np.array(not np.ma.isMaskedArray(inputs[0]))

    def jax_function(self, node: Apply) -> JaxFunction:
        return lambda data: [np.array(True)]

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[False]]

    def pullback(
        self, inputs: Variables, outputs: Variables, cotangents: Variables
    ) -> list[Variable]:
        return [disconnected_type()]


@register_batching(IsUnmasked)
def _vectorize(op: IsUnmasked, node: Apply, data: TensorVariable) -> Apply:
    return op.make_node(data)


@register_lowering(IsUnmasked)
def _lower_is_unmasked(op: IsUnmasked, node: Apply, **_: object) -> Lowering:
    source = "def is_unmasked(data):\n    return np.array(not came_masked(data))"
    scope = {"np": np, "came_masked": numba_arrays.came_masked}
    key = hashlib.sha256(source.encode() + Path(numba_arrays.__file__).read_bytes()).hexdigest()
    return function_from_source(source, "is_unmasked", scope), key


class Filled(Op):
    """A shared variable's value at each step, with NaN in its masked cells.

    Python fetches it, since as an input a masked array would keep Numba from compiling the graph.
    """

    __props__ = ("data",)
    device = "cpu"

    def __init__(self, data: SharedVariable) -> None:
        self.data = data

    def fetch(self) -> np.ndarray:
        return np.array(np.ma.filled(self.data.get_value(borrow=True), np.nan), order="C")

    def make_node(self) -> Apply:
        return Apply(self, [], [self.data.type()])

    def do_constant_folding(self, fgraph: FunctionGraph, node: Apply) -> bool:
        return False

    def perform(
        self, node: Apply, inputs: Sequence[np.ndarray], output_storage: Sequence[Cell]
    ) -> None:
        output_storage[0][0] = self.fetch()

    def jax_function(self, node: Apply) -> JaxFunction:
        import jax

        return lambda: [jax.pure_callback(self.fetch, self.fetch())]


@register_lowering(Filled)
def _lower_filled(op: Filled, node: Apply, **_: object) -> tuple[Kernel, None]:
    """It has no cache key, since its code refers to this very variable."""
    array_type = numba.typeof(op.fetch())

    def fetch() -> np.ndarray:
        return op.fetch()

    @numba.njit
    def filled() -> np.ndarray:
        with numba.objmode(values=array_type):
            values = fetch()
        return values

    return filled, None


for _op_type in (_Refuse, IsUnmasked, Filled):
    jax_lowering.register_on_first_use(_op_type)

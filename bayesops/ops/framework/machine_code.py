"""A PyTensor graph as machine code that frees the GIL, and that loads without being built again."""

import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import cloudpickle
import numba
import numpy as np
import pytensor
from numba.core.compiler import CompileResult
from pytensor.compile.mode import Mode
from pytensor.graph import Apply, Variable

from bayesops._internals import of_numba
from bayesops._internals.of_pytensor import dispatcher_of
from bayesops.ops.framework import numba_lowering
from bayesops.ops.framework.base import FusedOp


@dataclass(frozen=True)
class MachineCode:
    compiled: CompileResult
    fused_nodes: list[Apply]

    @cached_property
    def dtypes(self) -> list[np.dtype]:
        return [np.dtype(str(argument.dtype)) for argument in self.compiled.signature.args]

    def __call__(self, *arrays: np.ndarray) -> tuple[np.ndarray, ...]:
        """The code itself checks neither dtypes nor strides."""
        pairs = zip(arrays, self.dtypes, strict=True)
        return self.compiled.entry_point(*(np.asarray(array, dtype, "C") for array, dtype in pairs))

    @classmethod
    def compile(
        cls, inputs: Sequence[Variable], outputs: Sequence[Variable], mode: Mode
    ) -> "MachineCode":
        # PyTensor's cache would compile the whole graph twice more, for the wrappers that it needs.
        with pytensor.config.change_flags(numba__cache=False, numba__fastmath=False):
            function = pytensor.function(inputs, outputs, mode=mode, on_unused_input="ignore")
            signature = tuple(
                numba.types.Array(numba.from_dtype(np.dtype(v.dtype)), v.ndim, "C") for v in inputs
            )
            dispatcher = numba.njit(signature, nogil=True, no_cfunc_wrapper=True)(
                dispatcher_of(function).py_func
            )
        nodes = [node for node in function.maker.fgraph.toposort() if isinstance(node.op, FusedOp)]
        for variable in function.maker.fgraph.variables:
            variable.tag.clear()  # PyMC's notes there would import PyMC when the nodes are loaded
        return cls(dispatcher.overloads[signature], nodes)

    def dumps(self) -> bytes:
        """It is valid only for this source, these versions and this processor."""
        return cloudpickle.dumps((of_numba.save_code(self.compiled), self.fused_nodes))

    @classmethod
    def loads(cls, saved: bytes) -> "MachineCode":
        code, nodes = pickle.loads(saved)
        for node in nodes:  # define the symbols by which the code calls the kernels
            numba_lowering.lower(node.op, node)
        return cls(of_numba.load_code(code), nodes)

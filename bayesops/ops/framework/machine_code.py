"""A log density as machine code that frees the GIL, and that loads without being built again."""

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

from bayesops._cpu.indirect import flattened
from bayesops._internals import of_numba
from bayesops._internals.of_pytensor import dispatcher_of
from bayesops.ops.framework import numba_lowering
from bayesops.ops.framework.base import FusedOp


@dataclass(frozen=True)
class MachineCode:
    graph: CompileResult
    entry: CompileResult  # it calls `graph`, as `flattened` describes
    fused_nodes: list[Apply]

    @cached_property
    def dtypes(self) -> list[np.dtype]:
        return [np.dtype(str(argument.dtype)) for argument in self.graph.signature.args]

    @classmethod
    def compile(
        cls, inputs: Sequence[Variable], outputs: Sequence[Variable], mode: Mode
    ) -> "MachineCode":
        """The outputs are the log density, and its gradients for the first inputs."""
        # PyTensor's cache would compile the whole graph twice more, for the wrappers that it needs.
        with pytensor.config.change_flags(numba__cache=False, numba__fastmath=False):
            function = pytensor.function(inputs, outputs, mode=mode, on_unused_input="ignore")
            signature = tuple(
                numba.types.Array(numba.from_dtype(np.dtype(v.dtype)), v.ndim, "C") for v in inputs
            )
            dispatcher = numba.njit(signature, no_cpython_wrapper=True, no_cfunc_wrapper=True)(
                dispatcher_of(function).py_func
            )
        nodes = [node for node in function.maker.fgraph.toposort() if isinstance(node.op, FusedOp)]
        for variable in function.maker.fgraph.variables:
            variable.tag.clear()  # PyMC's notes there would import PyMC when the nodes are loaded
        graph = dispatcher.overloads[signature]
        return cls(graph, flattened(graph.signature, len(outputs) - 1), nodes)

    def dumps(self) -> bytes:
        """It is valid only for this source, these versions and this processor."""
        code = [of_numba.save_code(compiled) for compiled in (self.graph, self.entry)]
        return cloudpickle.dumps((*code, self.fused_nodes))

    @classmethod
    def loads(cls, saved: bytes) -> "MachineCode":
        graph, entry, nodes = pickle.loads(saved)
        for node in nodes:  # define the symbols by which the code calls the kernels
            numba_lowering.lower(node.op, node)
        return cls(of_numba.load_code(graph), of_numba.load_code(entry), nodes)

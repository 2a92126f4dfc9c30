"""Call a fused op's kernel from a graph that Numba compiles."""

import hashlib
import inspect
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba.extending import overload
from pytensor.link.numba.cache import compile_numba_function_src
from pytensor.link.numba.dispatch.basic import numba_njit

from bayesops._cpu.jit import link_by_name, source_digest
from bayesops._cpu.threads import compiled_num_threads
from bayesops.ops._shapes import requirements


def as_kernel_input(array: np.ndarray) -> np.ndarray:
    """A C-contiguous, read-only array: one kernel signature then serves every caller."""
    view = np.require(array, requirements="CA").view()
    view.flags.writeable = False
    return view


@overload(as_kernel_input, strict=False)
def _compiled_as_kernel_input(array: Any) -> Any:
    if not isinstance(array, numba.types.Array):
        return lambda array: np.asarray(array)
    if array.ndim == 0 or array.layout == "C":
        return lambda array: array
    return lambda array: np.ascontiguousarray(array)


def _array_type(variable: Any, readonly: bool) -> Any:
    dtype = numba.from_dtype(np.dtype(variable.dtype))
    return numba.types.Array(dtype, variable.ndim, "C", readonly=readonly)


def _shape_mismatches(op: Any) -> list[str]:
    mismatches = {}
    for position, axis, required, _ in requirements(op.input_axes()):
        if not isinstance(required, int):
            required = f"x{required[0]}.shape[{required[1]}]"
        mismatches[position, axis] = f"x{position}.shape[{axis}] != {required}"
    return list(mismatches.values())


def lower(op: Any, node: Any, **_: Any) -> tuple[Any, str]:
    """Return the function that stands for `node` in a compiled graph, and its cache key.

    Numba cannot loop over arguments of different types, so the function is written out.
    """
    names = ", ".join(f"x{position}" for position in range(len(node.inputs)))
    unpack = "[0]" if len(node.outputs) == 1 else ""
    lines = [f"{name} = as_kernel_input({name})" for name in names.split(", ")]
    scope = {
        "as_kernel_input": as_kernel_input,
        "compiled_num_threads": compiled_num_threads,
        "objmode": numba.objmode,
        "op": op,
        "returns": numba.types.Tuple([_array_type(output, False) for output in node.outputs]),
    }
    from_python = [
        "with objmode(outputs=returns):",
        f"    outputs = op.check_and_run({names})",
        f"return outputs{unpack}",
    ]
    symbol = None
    if op.device != "cpu":
        lines += from_python
    else:
        # Python also words the errors: cached code cannot raise a message with numbers in it.
        reasons = _shape_mismatches(op)
        if (size := op.threaded_above()) is not None:
            reasons.append(f"(x0.size > {size} and compiled_num_threads() > 1)")
        if reasons:
            lines.append(f"if {' or '.join(reasons)}:")
            lines += [f"    {line}" for line in from_python]
        kernel, options = op.cpu_kernel()
        argument_types = [_array_type(variable, True) for variable in node.inputs]
        scope["call"], symbol = link_by_name(kernel, argument_types + [*map(numba.typeof, options)])
        lines.append(f"return call(({names}, {', '.join(map(repr, options))})){unpack}")

    source = "\n    ".join([f"def fused({names}):", *lines])
    folders = (Path(__file__).parent, Path(inspect.getfile(type(op))).parent)
    identity = (source, symbol, type(op), op._props_dict(), [*map(source_digest, folders)])
    function = compile_numba_function_src(source, "fused", scope)
    return numba_njit(function), hashlib.sha256(repr(identity).encode()).hexdigest()

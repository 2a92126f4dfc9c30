"""Call a fused op's kernel from a graph that Numba compiles."""

import hashlib
import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import numba
import numpy as np
from numba.extending import overload
from pytensor.link.numba.cache import compile_numba_function_src
from pytensor.link.numba.dispatch.basic import numba_njit

from bayesops._cpu.jit import Kernel, kernel, link_by_name
from bayesops._cpu.threads import compiled_num_threads
from bayesops.ops._on_device import NodeCall
from bayesops.ops._shapes import requirements


def as_kernel_input(array: np.ndarray) -> np.ndarray:
    """A C-contiguous, read-only array: one kernel signature then serves every caller."""
    view = np.require(array, requirements=["C", "A"]).view()
    view.flags.writeable = False
    return view


@overload(as_kernel_input, strict=False)
def _compiled_as_kernel_input(array: Any) -> Any:
    if not isinstance(array, numba.types.Array):
        return lambda array: np.asarray(array)
    if array.ndim == 0 or array.layout == "C":
        return lambda array: array
    return lambda array: np.ascontiguousarray(array)


def _array_type(variable: Any, readonly: bool, layout: str = "C") -> Any:
    dtype = numba.from_dtype(np.dtype(variable.dtype))
    return numba.types.Array(dtype, variable.ndim, layout, readonly=readonly)


def _shape_mismatches(op: Any) -> list[str]:
    mismatches = {}
    for position, axis, required, _ in requirements(op.input_axes()):
        if not isinstance(required, int):
            required = f"x{required[0]}.shape[{required[1]}]"
        mismatches[position, axis] = f"x{position}.shape[{axis}] != {required}"
    return list(mismatches.values())


_calls_by_token: dict[int, Callable[..., tuple[np.ndarray, ...]]] = {}


def _run_op(token: int, arrays: tuple[np.ndarray, ...]) -> tuple[np.ndarray, ...]:
    call = _calls_by_token[token]
    # With no Python frame above, the caller is a sampler's own thread.
    if isinstance(call, NodeCall) and sys._getframe().f_back is None:
        return call.from_sampler(*arrays)
    return call(*arrays)


@cache
def _python_bridge(returns: Any) -> Kernel:
    """An object-mode block works from the cache only in a function that is loaded by itself."""

    @kernel(nogil=False)
    def call_python(token: int, arrays: Any) -> Any:
        with numba.objmode(outputs=returns):
            outputs = _run_op(token, arrays)
        return outputs

    return call_python


def lower(op: Any, node: Any, **_: Any) -> tuple[Any, str]:
    """Return the function that stands for `node` in a compiled graph, and its cache key.

    Numba cannot loop over arguments of different types, so the function is written out.
    """
    names = [f"x{position}" for position in range(len(node.inputs))]
    arrays = ", ".join(names)
    on_cpu = op.device == "cpu"
    # A device may hold an input already, so a transposed one is not copied on the way there.
    input_types = [_array_type(variable, True, "C" if on_cpu else "A") for variable in node.inputs]
    returns = numba.types.Tuple([_array_type(output, False) for output in node.outputs])
    unpack = "[0]" if len(node.outputs) == 1 else ""
    call = op.check_and_run if on_cpu else NodeCall(node)
    token = int(_digest(type(op), op._props_dict(), None if on_cpu else call.origins)[:15], 16)
    _calls_by_token[token] = call

    links = {
        "from_python": link_by_name(
            _python_bridge(returns), [numba.int64, numba.types.Tuple(input_types)]
        )
    }
    lines = [f"{name} = as_input({name})" for name in names]
    if on_cpu:
        entry, options = op.cpu_kernel()
        links["natively"] = link_by_name(entry, [*input_types, *map(numba.typeof, options)])
        # Python also words the errors: cached code cannot raise a message with numbers in it.
        needs_python = _shape_mismatches(op)
        if (size := op.threaded_above()) is not None:
            needs_python.append(f"(x0.size > {size} and compiled_num_threads() > 1)")
        lines.append(f"if not ({' or '.join(needs_python) or False}):")
        lines.append(f"    return natively(({arrays}, {', '.join(map(repr, options))})){unpack}")
    lines.append(f"return from_python(({token}, ({arrays},))){unpack}")

    source = "\n    ".join([f"def fused({arrays}):", *lines])
    scope = {name: link for name, (link, _) in links.items()}
    scope["as_input"] = as_kernel_input if on_cpu else np.asarray
    scope["compiled_num_threads"] = compiled_num_threads
    key = _digest(source, [symbol for _, symbol in links.values()])
    return numba_njit(compile_numba_function_src(source, "fused", scope)), key


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()

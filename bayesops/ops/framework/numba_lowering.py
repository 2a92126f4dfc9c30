"""Call a fused op's kernel from a graph that Numba compiles."""

import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.extending import intrinsic, overload
from pytensor.graph import Apply, Variable

from bayesops._cpu import replay
from bayesops._cpu.jit import Kernel, kernel, link_by_name
from bayesops._cpu.threads import compiled_num_threads
from bayesops._internals import of_numba, of_nutpie
from bayesops._internals.of_pytensor import function_from_source
from bayesops.ops.framework.data import Source
from bayesops.ops.framework.node_call import NodeCall, digest, keeps_state, token_of
from bayesops.ops.framework.shapes import mismatch_tests

if TYPE_CHECKING:
    from bayesops.ops.framework.base import FusedOp

# The function that stands for a node in a compiled graph, and its cache key.
type Lowering = tuple[Callable[..., object], str]

_WORDS = numba.int64[::1]


def as_kernel_input(array: np.ndarray) -> np.ndarray:
    """A C-contiguous, read-only array: one kernel signature then serves every caller."""
    view = np.require(array, requirements=["C", "A"]).view()
    view.flags.writeable = False
    return view


@overload(as_kernel_input, strict=False)
def _compiled_as_kernel_input(array: types.Type) -> Callable[..., np.ndarray]:
    if not isinstance(array, types.Array):
        return lambda array: np.asarray(array)
    if array.ndim == 0 or array.layout == "C":
        return lambda array: array
    return lambda array: np.ascontiguousarray(array)


def _array_type(variable: Variable, readonly: bool, layout: str = "C") -> types.Array:
    dtype = numba.from_dtype(np.dtype(variable.dtype))
    return types.Array(dtype, variable.ndim, layout, readonly=readonly)


_calls_by_token: dict[int, Callable[..., tuple[np.ndarray, ...]]] = {}


def _run_op(token: int, status: int, arrays: tuple[np.ndarray, ...]) -> tuple[np.ndarray, ...]:
    call = partial(_calls_by_token[token], *arrays, **({"status": status} if status else {}))
    # With no Python frame above, the caller is a sampler's own thread.
    return call() if sys._getframe().f_back else of_nutpie.call_from_chain(call)


@intrinsic
def _run_in_python(
    typing_context: Context,
    returns: types.TypeRef,
    token: types.Integer,
    status: types.Integer,
    arrays: types.BaseTuple,
) -> tuple[Signature, Callable[..., ir.Value]]:
    inner = returns.instance_type(token, status, arrays)

    def codegen(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        values: Sequence[ir.Value],
    ) -> ir.Value:
        return of_numba.emit_python_call(context, builder, _run_op, inner, values[1:])

    return inner.return_type(returns, *inner.args), codegen


@cache
def _python_bridge(returns: types.BaseTuple) -> Kernel:
    """From the cache, arrays can be boxed only in a function that is loaded by itself."""

    @kernel(nogil=False)
    def call_python(
        token: int, status: int, arrays: tuple[np.ndarray, ...]
    ) -> tuple[np.ndarray, ...]:
        return _run_in_python(returns, token, status, arrays)

    return call_python


# Each kernel that the source calls, by its name there: an intrinsic, and the kernel's symbol.
type _Links = dict[str, tuple[Callable[..., object], str]]


def _call_kernel(
    node: Apply, names: list[str], links: _Links, scope: dict[str, object]
) -> list[str]:
    """Source lines that return the kernel's outputs, unless the call needs Python."""
    op = node.op
    entry, options = op.cpu_kernel()
    input_types = [_array_type(variable, True) for variable in node.inputs]
    links["natively"] = link_by_name(entry, [*input_types, *map(numba.typeof, options)])
    op.rehearse(node)  # now, and not in each of a sampler's chains
    # Python also words the errors: cached code cannot raise a message with numbers in it.
    needs_python = mismatch_tests(op.input_axes())
    if threshold := op.threaded_above():
        needs_python.append("(x{}.size > {} and compiled_num_threads() > 1)".format(*threshold))
    named = {f"option{n}": option for n, option in enumerate(options)}
    scope |= named
    outputs = "[-1]" if len(node.outputs) == 1 else f"[-{len(node.outputs)}:]"
    return [
        f"# {options!r}",  # for the cache key
        *(f"{name} = as_kernel_input({name})" for name in names),
        f"if not ({' or '.join(needs_python) or False}):",
        f"    return natively(({', '.join([*names, *named])},)){outputs}",
    ]


def _replay_step(node: Apply, call: NodeCall, names: list[str], links: _Links) -> list[str]:
    """Source lines that repeat a prepared step. Python prepares one, and checks the shapes."""
    replayer, outputs = call.replayer, [f"y{n}" for n in range(len(node.outputs))]
    links["claim"] = link_by_name(replay.claim, [*[numba.int64] * 2, _WORDS, *[numba.int64] * 2])
    links["finish"] = link_by_name(replay.finish, [numba.int64, _WORDS, numba.int64, _WORDS])
    lines, addresses = [], []
    layouts: list[str] = []
    for n, (name, source) in enumerate(zip(names, replayer.sources, strict=True)):
        # Data may be on the device already, so a transposed array is not copied on the way there.
        convert = "as_kernel_input" if source is Source.PARAMETER else "np.asarray"
        lines.append(f"{name} = {convert}({name})")
        addresses.append("0" if source is Source.CONSTANT else f"address({name})")
        axes = range(node.inputs[n].ndim)
        layouts += (f"{name}.{part}[{axis}]" for part in replayer.described(n) for axis in axes)
    lines += [
        f"call = np.array(({', '.join(addresses + layouts)},))",
        f"row = claim((table(), {replayer.width}, call, {len(names)}, {len(outputs)}))",
        "if row:",
    ]
    at = replayer.shapes_at
    for name, variable in zip(outputs, node.outputs, strict=True):
        shape = "".join(f"word(row, {at + axis}), " for axis in range(variable.ndim))
        lines.append(f"    {name} = np.empty(({shape}), np.{variable.dtype})")
        at += variable.ndim
    targets = ", ".join(f"address({name})" for name in outputs)
    return [
        *lines,
        f"    status = finish((row, call, {len(names)}, np.array(({targets},))))",
        "    if status == 0:",
        f"        return ({', '.join(outputs)},){_unpack(node)}",
    ]


def _unpack(node: Apply) -> str:
    return "[0]" if len(node.outputs) == 1 else ""


def lower(op: "FusedOp", node: Apply, **_: object) -> Lowering:
    """Numba cannot loop over arguments of different types, so the function is written out."""
    names = [f"x{position}" for position in range(len(node.inputs))]
    links: _Links = {}
    scope: dict[str, object] = {"np": np, "as_kernel_input": as_kernel_input}
    if keeps_state(node):
        call = NodeCall.of(node)
        token, layout, _calls_by_token[call.token] = call.token, "A", call
        lines = _replay_step(node, call, names, links)
        scope |= {"table": replay.table_reader(token), "word": replay.word}
        scope["address"] = replay.address_of
        if op.device != "cpu":
            of_nutpie.propagate_errors()
    else:
        token, layout = token_of(op), "C"
        _calls_by_token[token] = op.check_and_run
        lines = _call_kernel(node, names, links, scope)
        scope["compiled_num_threads"] = compiled_num_threads

    input_types = types.Tuple([_array_type(value, True, layout) for value in node.inputs])
    returns = types.Tuple([_array_type(output, False) for output in node.outputs])
    links["from_python"] = link_by_name(_python_bridge(returns), [*[numba.int64] * 2, input_types])
    arrays = ", ".join(names)
    last = f"return from_python(({token}, status, ({arrays},))){_unpack(node)}"
    source = "\n    ".join([f"def fused({arrays}):", "status = 0", *lines, last])
    scope |= {name: link for name, (link, _) in links.items()}
    key = digest(source, [symbol for _, symbol in links.values()])
    return function_from_source(source, "fused", scope), key

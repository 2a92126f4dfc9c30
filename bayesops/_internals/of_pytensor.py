"""PyTensor's Numba back end, and its batching rules."""

from collections.abc import Mapping

from numba.core.dispatcher import Dispatcher
from pytensor.compile import Function
from pytensor.graph.replace import _vectorize_node
from pytensor.link.numba.cache import compile_numba_function_src
from pytensor.link.numba.dispatch.basic import (
    numba_funcify_and_cache_key,
    numba_njit,
    register_funcify_and_cache_key,
)
from pytensor.scalar import Composite

# A lowering takes (op, node) and returns (function, cache key).
register_lowering = register_funcify_and_cache_key
register_batching = _vectorize_node.register


def function_from_source(source: str, name: str, scope: Mapping[str, object]) -> Dispatcher:
    """A function that a lowering can return."""
    return numba_njit(compile_numba_function_src(source, name, scope))


def lower_inline(formula: Composite, **options: object) -> tuple[Dispatcher, str | None]:
    """Lower a fused scalar formula so that, however long, it lands in the loop that calls it."""
    options.pop("storage_map", None)
    function, key = numba_funcify_and_cache_key(formula.fgraph, squeeze_output=True, **options)
    return numba_njit(function.py_func, forceinline=True), key and f"inline{key}"


def dispatcher_of(function: Function) -> Dispatcher:
    """The Numba function behind a compiled graph. It takes the inputs, then the shared ones."""
    return function.vm.jit_fn

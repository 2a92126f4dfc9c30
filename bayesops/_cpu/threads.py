"""An opt-in pool of threads for kernels that release the GIL.

Numba's `prange` is no use here: its OpenMP layer kills forked chains, and its work queue
aborts when nutpie calls from several threads.
"""

import ctypes
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from llvmlite import binding, ir
from numba.core import types
from numba.extending import intrinsic

from bayesops._cpu.lanes import INTEGER
from bayesops._internals.of_numba import Lowering, Signature, TargetContext, TypingContext, Values
from bayesops._wording import whole_number

_SYMBOL = "bayesops_num_threads"
_num_threads = ctypes.c_int64(1)
binding.add_symbol(_SYMBOL, ctypes.addressof(_num_threads))
_pools: dict[int, ThreadPoolExecutor] = {}

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pools.clear)  # threads do not survive a fork


def set_num_threads(n: int) -> int:
    """Let the mixture likelihood and a fused model use `n` threads, and return the old number.

    The default is one. The setting applies at once, also to functions that are already
    compiled, and results do not depend on it. Chains already run in parallel, so raise it
    only if there are more cores than chains.

    Examples
    --------
    >>> import bayesops as bo
    >>> previous = bo.set_num_threads(4)
    >>> bo.set_num_threads(previous)  # go back to the earlier setting
    4
    """
    previous, _num_threads.value = _num_threads.value, whole_number("The number of threads", n)
    return previous


def num_threads() -> int:
    return _num_threads.value


@intrinsic
def compiled_num_threads(typing_context: TypingContext) -> Lowering:
    """`num_threads()` for compiled code, read at run time."""

    def codegen(
        context: TargetContext, builder: ir.IRBuilder, signature: Signature, values: Values
    ) -> ir.Value:
        return builder.load(context.get_c_value(builder, INTEGER, _SYMBOL))

    return types.int64(), codegen


def run_together[T](tasks: Sequence[Callable[[], T]]) -> list[T]:
    """Run the first task here and the others on the pool, and wait for all."""
    first, *others = tasks
    # Several chains may share the pool; it starts threads only as they are needed.
    workers = max(os.cpu_count() or 1, len(others))
    if workers not in _pools:
        _pools[workers] = ThreadPoolExecutor(workers, thread_name_prefix="bayesops")
    futures = [_pools[workers].submit(task) for task in others]
    return [first(), *(future.result() for future in futures)]

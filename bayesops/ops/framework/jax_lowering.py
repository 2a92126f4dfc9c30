"""Run fused ops under JAX, without importing it until a graph is compiled for it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import TYPE_CHECKING, Protocol

import numpy as np
from pytensor.compile.mode import get_mode, optdb
from pytensor.graph import Apply, FunctionGraph
from pytensor.graph.rewriting.basic import graph_rewriter

from bayesops.ops.framework.shapes import check_shapes

if TYPE_CHECKING:
    import jax

    from bayesops.ops.framework.base import FusedOp

type JaxFunction = Callable[..., Sequence[jax.Array]]


class _RunsUnderJax(Protocol):
    device: str

    def jax_function(self, node: Apply) -> JaxFunction: ...


def lower_formula(op: FusedOp, node: Apply) -> JaxFunction:
    """The op's plain formula as a JAX function, built for the shapes that it is traced at."""
    from pytensor.link.jax.dispatch import jax_funcify

    @cache
    def build(shapes: tuple[tuple[int, ...], ...]) -> JaxFunction:
        inputs = [
            variable.type.clone(shape=shape)()
            for variable, shape in zip(node.inputs, shapes, strict=True)
        ]
        graph = FunctionGraph(inputs, op.formula(*inputs))
        get_mode("JAX").optimizer.rewrite(graph)
        return jax_funcify(graph)

    return lambda *arrays: build(tuple(map(np.shape, arrays)))(*arrays)


def _lower(op: _RunsUnderJax, node: Apply, **_: object) -> Callable[..., object]:
    import jax.numpy as jnp

    if op.device != "cpu":
        raise ValueError(
            f"{type(op).__name__} was built for device={op.device!r}, but JAX chooses its own "
            'device. Build the model with device="cpu", or use the default linker.'
        )
    function = op.jax_function(node)

    def checked(*values: jax.Array) -> jax.Array | tuple[jax.Array, ...]:
        arrays = [jnp.asarray(a, v.dtype) for a, v in zip(values, node.inputs, strict=True)]
        if hasattr(op, "input_axes"):
            check_shapes(op.input_axes(), [array.shape for array in arrays])
        outputs = [o.astype(v.dtype) for o, v in zip(function(*arrays), node.outputs, strict=True)]
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    return checked


def register_on_first_use(op_type: type) -> None:
    """Importing PyTensor's JAX dispatch flips JAX's x64 flag, so wait for JAX's own rewrites."""

    @graph_rewriter
    def register_bayesops_with_jax(graph: FunctionGraph) -> None:
        from pytensor.link.jax.dispatch import jax_funcify

        jax_funcify.register(op_type)(_lower)

    optdb.register(f"jax_{op_type.__name__}", register_bayesops_with_jax, "jax", position=0.1)

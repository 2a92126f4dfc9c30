"""Find the chains of a graph."""

from collections.abc import Callable, Container, Iterable, Sequence
from typing import NamedTuple

from pytensor.compile.mode import optdb
from pytensor.graph import Apply, Constant, FunctionGraph, Variable
from pytensor.graph.rewriting.basic import copy_stack_trace, graph_rewriter
from pytensor.tensor import constant
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import Sum
from pytensor.tensor.shape import SpecifyShape

from bayesops.ops.chain.links import OPERATIONS, Arithmetic, Shuffle, Total
from bayesops.ops.chain.op import Chain, Link, LinkOp
from bayesops.ops.framework.base import FusedOp
from bayesops.ops.framework.checks import CheckShapes, numbered_axes
from bayesops.ops.framework.layout import Fold, Unfold, length_carrier

type _Version = tuple[LinkOp, Sequence[Variable]]  # an op for a chain, and its inputs


def _gpu_version(node: Apply, device: str) -> _Version | None:
    """The node as a link of a chain, or None if it has to stay on the host."""
    op, inputs, out = node.op, node.inputs, node.outputs[0]
    if isinstance(op, FusedOp):
        fits = not isinstance(op, Chain) and (op.device == device or op.follows_its_neighbours)
        return (op.with_props(device=device), inputs) if fits else None
    if getattr(out, "dtype", None) not in ("float32", "float64"):
        return None
    if isinstance(op, Fold | Unfold | CheckShapes):
        return op, inputs
    if isinstance(op, SpecifyShape) and all(isinstance(n, Constant) for n in inputs[1:]):
        known = zip(numbered_axes(out.ndim), out.type.shape, strict=True)
        return CheckShapes((("x", tuple(a if n is None else n for a, n in known)),)), inputs[:1]
    if isinstance(op, DimShuffle):
        return Shuffle(device=device, ndim=inputs[0].ndim, order=op.new_order), inputs
    if isinstance(op, Sum) and inputs[0].dtype == out.dtype:
        axes = tuple(range(inputs[0].ndim) if op.axis is None else op.axis)
        return Total(device=device, ndim=inputs[0].ndim, axes=axes), inputs
    if isinstance(op, Elemwise) and op.scalar_op in OPERATIONS:
        inputs = [
            constant(x.data.astype(out.dtype))
            if isinstance(x, Constant) and x.dtype != out.dtype
            else x
            for x in inputs
        ]
        if all(x.dtype == out.dtype for x in inputs):
            operation, stretched = OPERATIONS.index(op.scalar_op), (x.broadcastable for x in inputs)
            return Arithmetic(device=device, operation=operation, stretched=(*stretched,)), inputs
    return None


def _is_on(node: Apply, device: str) -> bool:
    return isinstance(node.op, FusedOp) and node.op.device == device


def _parents(node: Apply) -> list[Apply]:
    return [value.owner for value in node.inputs if value.owner]


def _reached(
    nodes: Iterable[Apply], device: str, before: Callable[[Apply], Iterable[Apply]]
) -> set[Apply]:
    """The ops on the device, and the nodes that follow them through `nodes` alone.

    Each of `nodes` must come after those that are `before` it.
    """
    found: set[Apply] = set()
    for node in nodes:
        if _is_on(node, device) or found.intersection(before(node)):
            found.add(node)
    return found


def _find_chains(graph: FunctionGraph, device: str) -> list[dict[Apply, _Version]]:
    """Connected groups of nodes that lie between ops on the device.

    The nodes of a group have the same number of returns to the host before them. Otherwise a chain
    could need a host node that needs the same chain.
    """
    order = graph.toposort()
    able = {node: version for node in order if (version := _gpu_version(node, device))}

    def children(node: Apply) -> list[Apply]:
        return [client for out in node.outputs for client, _ in graph.clients[out]]

    between = _reached(able, device, _parents) & _reached(reversed(able), device, children)
    returns: dict[Apply, int] = {}
    groups: dict[Apply, set[Apply]] = {}
    for node in order:
        parents = _parents(node)
        counts = (returns[p] + (p in between and node not in between) for p in parents)
        returns[node] = max(counts, default=0)
        if node in between:
            joined = (groups[p] for p in parents if p in between and returns[p] == returns[node])
            group = {node}.union(*joined)
            groups |= dict.fromkeys(group, group)
    distinct = {id(group): group for group in groups.values()}.values()
    return [
        {node: able[node] for node in order if node in group}
        for group in distinct
        if sum(_is_on(node, device) for node in group) > 1
    ]


class _Use(NamedTuple):
    variable: Variable
    for_shape: bool = False  # an array from the host whose shape alone matters is not uploaded


def _uses(version: _Version, members: Container[Apply]) -> list[_Use]:
    op, (first, *others) = version
    reads_shapes = not isinstance(op, FusedOp)
    return [_Use(first), *(_Use(x, reads_shapes and x.owner not in members) for x in others)]


def _replace(graph: FunctionGraph, device: str, members: dict[Apply, _Version]) -> None:
    uses = [_uses(version, members) for version in members.values()]
    from_host = (use for own in uses for use in own if use.variable.owner not in members)
    outside = list(dict.fromkeys(from_host))
    made = [out for node in members for out in node.outputs]
    numbers = {use: n for n, use in enumerate([*outside, *map(_Use, made)])}
    needed = [out for out in made if any(node not in members for node, _ in graph.clients[out])]
    inputs = [length_carrier(*x.shape) if for_shape else x for x, for_shape in outside]
    chain = Chain(
        device=device,
        ranks=tuple(x.ndim for x in inputs),
        carriers=tuple(n for n, use in enumerate(outside) if use.for_shape),
        links=tuple(
            Link(op, tuple(numbers[use] for use in own), tuple(x.dtype for x, _ in own))
            for (op, _), own in zip(members.values(), uses, strict=True)
        ),
        results=tuple(numbers[_Use(out)] for out in needed),
        result_types=tuple(out.type for out in needed),
    )
    outputs = chain(*inputs, return_list=True)
    copy_stack_trace(needed, outputs)
    graph.replace_all(zip(needed, outputs, strict=True), reason="chain")


@graph_rewriter
def keep_on_device(graph: FunctionGraph) -> None:
    """Turn each run of ops on one GPU, with the arithmetic between them, into one node."""
    devices = {node.op.device for node in graph.apply_nodes if isinstance(node.op, FusedOp)}
    for device in sorted(devices - {"cpu"}):
        # One at a time, since each replacement changes the inputs of the others.
        while chains := _find_chains(graph, device):
            _replace(graph, device, chains[0])


# Just before PyTensor fuses arithmetic. The tag leaves it out for JAX, which has its own arrays.
optdb.register("bayesops_chains", keep_on_device, "fast_run", "fusion", position=47)

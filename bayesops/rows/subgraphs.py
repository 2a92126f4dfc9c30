"""Follow the rows through ops that hold a graph of their own: loops and `OpFromGraph`."""

from dataclasses import replace
from typing import Protocol

import numpy as np
import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.graph import Constant, Variable
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import ancestors, explicit_graph_inputs, truncated_graph_inputs
from pytensor.scan.op import Scan

from bayesops.rows import graphs
from bayesops.rows.roles import (
    MixedRowsError,
    NoRuleError,
    NotRowwiseError,
    Role,
    SummaryError,
    Use,
)


class Selector(Protocol):
    known: graphs.Values

    def take(self, variable: Variable, role: Role) -> Variable: ...

    def in_batch(self, length: int) -> Variable: ...

    def argument(self, value: np.ndarray) -> Variable: ...

    def versions(self, argument: Variable) -> dict[Role, Variable]: ...


def _role_in(selector: Selector, arguments: list[Variable], used: set[Variable]) -> Role | None:
    """How a graph uses the arguments that one array supplies, or None if it does not."""
    versions = (pair for argument in arguments for pair in selector.versions(argument).items())
    roles = {role for role, version in versions if version in used}
    if len(roles) > 1:
        raise SummaryError
    return roles.pop() if roles else None


def take_from_subgraph(selector: Selector, output: Variable, axis: int) -> Variable:
    """Keep the op if it has a gradient of its own and fits any number of rows; else inline it."""
    op, sources = output.owner.op, output.owner.inputs
    if graphs.has_own_gradient(op) and (roles := _roles_inside(selector, output, axis)):
        return op(*map(selector.take, sources, roles))
    return selector.take(graphs.inline(op, sources, selector.known)[output.index], axis)


def _roles_inside(selector: Selector, output: Variable, axis: int) -> list[Role] | None:
    op: OpFromGraph = output.owner.op
    if len(op.inner_outputs) > 1 or graphs.reads_shapes(op.inner_outputs):
        return None
    values = (graphs.evaluate(source, selector.known) for source in output.owner.inputs)
    arguments = [selector.argument(value) for value in values]
    try:
        batch = selector.take(graphs.inline(op, arguments, selector.known)[0], axis)
        used = set(explicit_graph_inputs(batch))
        found = [_role_in(selector, [argument], used) for argument in arguments]
    except NotRowwiseError:
        return None
    roles = [Use.WHOLE if role is None else role for role in found]
    fixed = any(
        isinstance(role, int) and declared.shape[role] is not None
        for declared, role in zip(op.input_types, roles, strict=True)
    )
    return None if fixed or used - set(map(selector.take, arguments, roles)) else roles


class _Loop:
    """A scan's body. Its sequences and states are arguments, and other inputs are put in."""

    def __init__(self, selector: Selector, output: Variable) -> None:
        self.selector, self.op = selector, output.owner.op
        op, outer, inner = self.op, output.owner.inputs, list(self.op.inner_inputs)
        self.n_steps = outer[0]
        self.lengths = op.outer_nitsot(outer)
        self.taps = [*op.info.mit_sot_in_slices, *op.info.sit_sot_in_slices]
        # States first, so that a state's number is that of its output.
        self.arrays = [*op.outer_mitsot(outer), *op.outer_sitsot(outer), *op.outer_seqs(outer)]
        if op.info.n_mit_mot or op.info.n_untraced_sit_sot:
            raise NoRuleError(op)
        if not all(map(graphs.has_fixed_shape, self.arrays)):
            raise MixedRowsError(op)
        supplied = op.inner_mitsot_grouped(inner)
        supplied += [[old] for old in (*op.inner_sitsot(inner), *op.inner_seqs(inner))]
        replacements = dict(zip(op.inner_non_seqs(inner), op.outer_non_seqs(outer), strict=True))
        self.arguments = []
        for array, olds in zip(self.arrays, supplied, strict=True):
            first = graphs.evaluate(array, selector.known)[0]
            self.arguments.append([selector.argument(first) for _ in olds])
            replacements.update(zip(olds, self.arguments[-1], strict=True))
        self.results = graphs.freeze(op.inner_outputs, replacements, selector.known)

    def follow(self, wanted: int, role: Role) -> tuple[dict[int, Variable], dict[int, Role]]:
        """The results that one result needs from step to step, and the roles of the arrays."""
        results = {wanted: self.selector.take(self.results[wanted], role)}
        if self.op.info.as_while:
            results[len(self.results) - 1] = self.results[-1]
        roles = {wanted: role} if wanted < len(self.taps) else {}
        while True:
            used = set(ancestors(results.values()))
            for number, arguments in enumerate(self.arguments):
                found = _role_in(self.selector, arguments, used)
                if found is not None and roles.setdefault(number, found) != found:
                    raise SummaryError
            missing = [n for n in roles if n < len(self.taps) and n not in results]
            if not missing:
                return results, roles
            results |= {n: self.selector.take(self.results[n], roles[n]) for n in missing}


def take_from_loop(selector: Selector, output: Variable, axis: int) -> Variable:
    """A loop over the rows with no state, or a loop within each row, for a batch of rows."""
    loop, take = _Loop(selector, output), selector.take
    op, n_states, over_rows = loop.op, len(loop.taps), axis == 0
    results, roles = loop.follow(output.index, Use.WHOLE if over_rows else axis - 1)
    states = sorted(number for number in roles if number < n_states)
    sequences = sorted(number for number in roles if number >= n_states)
    n_steps = loop.n_steps
    lengths = [] if output.index < n_states else [loop.lengths[output.index - n_states]]
    if over_rows:
        n_rows = graphs.length_of(output, 0, selector.known)
        reach = {graphs.length_of(loop.arrays[n], 0, selector.known) for n in sequences}
        if states or reach - {n_rows} or not graphs.has_fixed_shape(output):
            raise MixedRowsError(op)
        n_steps, lengths = selector.in_batch(n_rows), [selector.in_batch(n_rows)]

    arrays, arguments = [], []
    for number in (*sequences, *states):
        role = roles[number]
        versions = [take(argument, role) for argument in loop.arguments[number]]
        within_step = role if isinstance(role, Use) else role + 1
        array = take(loop.arrays[number], 0 if over_rows else within_step)
        arrays.append(pt.specify_shape(array, (None, *versions[0].type.shape)))
        arguments += versions
        if number in states:
            results[number] = versions[0].type.filter_variable(results[number])

    body = [results[number] for number in sorted(results)]
    invariants = [
        variable
        for variable in truncated_graph_inputs(body, arguments)
        if variable not in arguments and not (isinstance(variable, Constant) and not variable.ndim)
    ]
    blanks = [variable.type() for variable in invariants]
    info = replace(
        op.info,
        n_seqs=len(sequences),
        mit_sot_in_slices=tuple(loop.taps[n] for n in states if n < op.info.n_mit_sot),
        sit_sot_in_slices=tuple(loop.taps[n] for n in states if n >= op.info.n_mit_sot),
        n_nit_sot=len(lengths),
        n_non_seqs=len(invariants),
    )
    batched = Scan(
        [*arguments, *blanks],
        graph_replace(body, dict(zip(invariants, blanks, strict=True))),
        info,
        mode=op.mode,
        truncate_gradient=op.truncate_gradient,
        name=op.name,
    )
    outputs = batched(n_steps, *arrays, *lengths, *invariants, return_list=True)
    return outputs[sorted(results).index(output.index)]

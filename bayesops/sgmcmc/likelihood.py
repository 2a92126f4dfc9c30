"""Split a PyMC model's log density into a sum over rows and the rest."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
from pymc import Model
from pymc.data import MinibatchOp
from pymc.variational.minibatch_rv import MinibatchRandomVariable
from pytensor.graph import Apply, Variable
from pytensor.graph.traversal import ancestors
from pytensor.link.basic import Container

from bayesops._errors import InputError
from bayesops.rows import Column, NotRowwiseError, RowSelector
from bayesops.rows.graphs import Values, evaluate, freeze, shape_of, stand_in
from bayesops.rows.terms import as_plain_tensors

DEFAULT_BATCH_SIZE = 512
_NO_BATCHES = "Sample it without batches, or with pm.sample."


class Split(NamedTuple):
    terms: dict[str, Variable]  # every term of the log density, before batching
    whole: list[Variable]  # the terms that each step evaluates in full
    pointwise: list[Variable]  # the others, with one value per row of the batch
    columns: list[Column]
    n_rows: int
    batch_size: int


def uses_minibatch(variable: Variable) -> bool:
    return bool(_minibatch_nodes([variable]))


def split(
    model: Model,
    inputs: dict[Variable, Variable],
    known: Values,
    count: Variable,
    batch_dim: str | None,
    batch_size: int | None,
) -> Split:
    """`inputs` replaces the value variables, and `count` is the length of a batch."""
    factors = [*model.free_RVs, *model.observed_RVs, *model.potentials]
    graphs, inputs = as_plain_tensors(model.logp(factors, sum=False), inputs)
    if nodes := _minibatch_nodes(graphs):
        if batch_dim is not None:
            raise InputError("This model already uses pm.Minibatch. Leave out batch_dim.")
        found = _split_minibatches(model, factors, graphs, nodes, inputs, known, count)
        return found._replace(batch_size=batch_size or found.batch_size)

    terms = dict(zip((f.name for f in factors), freeze(graphs, inputs, known), strict=True))
    if batch_dim is None:
        if batch_size is not None:
            raise InputError("batch_size needs batch_dim: name the dimension that holds the rows.")
        return Split(terms, list(terms.values()), [], [], 0, 0)
    return _split_dimension(model, terms, known, count, batch_dim, batch_size or DEFAULT_BATCH_SIZE)


def frozen_terms(
    model: Model, factors: list[Variable], inputs: dict[Variable, Variable], known: Values
) -> dict[str, Variable]:
    """The pointwise log density of each factor of a model without `pm.Minibatch`."""
    frozen = freeze(*as_plain_tensors(model.logp(factors, sum=False), inputs), known)
    return dict(zip((factor.name for factor in factors), frozen, strict=True))


def _split_dimension(
    model: Model, terms: dict[str, Variable], known: Values, count: Variable, dim: str, size: int
) -> Split:
    if dim not in model.dim_lengths:
        raise InputError(
            f"batch_dim={dim!r} is not a dimension of the model, which has "
            f"{list(model.dim_lengths) or 'none'}. Give the observed variable dims={dim!r}."
        )
    axes = {}
    for factor in [*model.observed_RVs, *model.potentials]:
        dims = _dims(model, factor)
        if dim in dims:
            axes[factor.name] = dims.index(dim)
    if not axes:
        names = [factor.name for factor in model.observed_RVs]
        raise InputError(
            f"No observed variable or potential has the dimension {dim!r}; the observed ones are "
            f"{names}. Give one dims={dim!r}, and drop rows with missing values."
        )

    n_rows = int(freeze([model.dim_lengths[dim]], {}, known)[0].data)
    selector = RowSelector(count, known, {})
    pointwise = []
    for name, axis in axes.items():
        if shape_of(terms[name], known)[axis : axis + 1] != (n_rows,):
            raise InputError(
                f"Cannot batch '{name}': its rows are not independent, since its distribution is "
                f"a joint one along {dim!r}. {_NO_BATCHES}"
            )
        if n_rows > 1:
            pointwise.append(_per_row(selector, name, terms[name], axis))
    if size >= n_rows:
        return Split(terms, list(terms.values()), [], [], 0, 0)
    whole = [term for name, term in terms.items() if name not in axes]
    return Split(terms, whole, pointwise, selector.columns, n_rows, size)


def _dims(model: Model, factor: Variable) -> tuple[str | None, ...]:
    """A variable's own dims, or else those of the pm.Data that it observes."""
    dims = model.named_vars_to_dims.get(factor.name)
    if dims is None and factor in model.observed_RVs:
        observed = model.rvs_to_values[factor]
        for source in ancestors([observed]):
            if source in model.data_vars and source.ndim == observed.ndim:
                dims = model.named_vars_to_dims.get(source.name)
    return tuple(dims or ())


def _minibatch_nodes(graphs: Sequence[Variable]) -> list[Apply]:
    owners = (variable.owner for variable in ancestors(graphs))
    return list(dict.fromkeys(o for o in owners if o and isinstance(o.op, MinibatchOp)))


def _call_of(node: Apply) -> Container:
    """What identifies one call of pm.Minibatch: PyMC copies the node, but not its generator."""
    return node.inputs[-1].container


def _split_minibatches(
    model: Model,
    factors: list[Variable],
    graphs: list[Variable],
    nodes: list[Apply],
    inputs: dict[Variable, Variable],
    known: Values,
    count: Variable,
) -> Split:
    stand_ins, full_data, n_rows, sizes = {}, {}, {}, {}
    for node in nodes:
        call = _call_of(node)
        arrays = [evaluate(source, {}) for source in freeze(node.inputs[:-1], {}, known)]
        if len(lengths := {len(array) for array in arrays}) > 1 or 0 in lengths:
            raise InputError(
                f"The arrays of one pm.Minibatch have {sorted(lengths)} rows. "
                "Give them the same number, and at least one."
            )
        n_rows[call], sizes[call] = len(arrays[0]), shape_of(node.outputs[0], {})[0]
        if sizes[call] < 2:
            raise InputError(
                "A pm.Minibatch of one row cannot be told from a broadcast axis. "
                "Use a batch_size of 2 or more, or the full data with batch_dim."
            )
        rows = np.random.default_rng(0).integers(n_rows[call], size=sizes[call])
        for output, array in zip(node.outputs[:-1], arrays, strict=True):
            stand_ins[output] = stand_in(array[rows], known, "pm.Minibatch")
            full_data[stand_ins[output]] = array

    frozen = freeze(graphs, inputs | stand_ins, known)
    terms = dict(zip((factor.name for factor in factors), frozen, strict=True))
    selector = RowSelector(count, known, full_data)
    longest = max(n_rows.values())
    whole, pointwise = [], []
    for factor, term in zip(factors, frozen, strict=True):
        used = set(ancestors([term]))
        own = {_call_of(old.owner) for old, new in stand_ins.items() if new in used}
        if not own:
            whole.append(term)
            continue
        axis = _total_size_axis(model, factor, len(own))
        (call,) = own
        if shape_of(term, known)[axis : axis + 1] != (sizes[call],):
            raise InputError(
                f"Cannot batch '{factor.name}': its rows are not independent, or total_size "
                f"refers to another axis than pm.Minibatch does. {_NO_BATCHES}"
            )
        # PyMC has scaled the term by total_size / batch size; a row's share is 1 / rows.
        share = sizes[call] / n_rows[call]
        if n_rows[call] < longest:
            # A shorter data set is repeated down the table, and its copies share one weight.
            source_row = np.arange(longest) % n_rows[call]
            share = selector.column(share / np.bincount(source_row)[source_row])
        pointwise.append(share * _per_row(selector, factor.name, term, axis))
    return Split(terms, whole, pointwise, selector.columns, longest, max(sizes.values()))


def _total_size_axis(model: Model, factor: Variable, n_minibatches: int) -> int:
    if factor not in model.observed_RVs:
        raise InputError(
            f"Cannot batch '{factor.name}': it depends on pm.Minibatch but is not observed, so "
            "its scale is unknown. Make it an observed variable with total_size, or use the "
            "full data with batch_dim."
        )
    if n_minibatches > 1:
        raise InputError(
            f"Cannot batch '{factor.name}': its data come from separate pm.Minibatch calls, "
            "which draw different rows. Use one call: pm.Minibatch(X, y, batch_size=...)."
        )
    if isinstance(factor.owner.op, MinibatchRandomVariable):
        for axis, total in enumerate(factor.owner.inputs[1:]):
            if isinstance(total, pt.TensorVariable):
                return axis
    raise InputError(
        f"'{factor.name}' uses pm.Minibatch without total_size, so its likelihood would count "
        "one batch only. Pass total_size=<the number of rows>."
    )


def _per_row(selector: RowSelector, name: str, term: Variable, axis: int) -> Variable:
    try:
        batch = selector.select(term, axis)
    except NotRowwiseError as reason:
        raise InputError(f"Cannot batch '{name}': {reason}. {_NO_BATCHES}") from None
    return batch.sum([other for other in range(batch.ndim) if other != axis])

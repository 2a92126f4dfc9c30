"""The launches of a sum over rows.

Atomic additions would come in any order. So each row stores its terms of the gradient, and further
launches add up each parameter's terms, along routes that the host has found once from the indices.
"""

from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bayesops._gpu import linalg
from bayesops._gpu.device import Array
from bayesops._gpu.runtime import Runtime, groups_for, groups_for_sum
from bayesops.ops.framework.base import FusedOp
from bayesops.ops.framework.on_device import Launches
from bayesops.ops.rowwise.listing import Listing
from bayesops.ops.rowwise.statements import statements
from bayesops.ops.rowwise.tables import BLOCK

SOURCE = Path(__file__).with_name("kernel.cu")


class Routes(NamedTuple):
    """A parameter's n terms are added in about sqrt(n) pieces, so that no thread has a long sum."""

    order: np.ndarray  # the positions of the totals and the terms, sorted by their parameters
    pieces: np.ndarray  # the edges of the pieces in that order
    targets: np.ndarray  # the edges of the parameters among the pieces


def route(listing: Listing, indices: np.ndarray, parameters: int) -> Routes:
    head = 1 + listing.checks  # these totals are no part of the gradient
    parts = [np.array([target.position for target in listing.totals()[head:]], np.int64)]
    for _, position, index in listing.indexed():
        parts.append(indices[:, int(listing.steps[index or 0].detail)].ravel() + np.int64(position))
    owners = np.concatenate(parts) - head
    counts = np.bincount(owners, minlength=parameters)
    pieces = np.ceil(np.sqrt(counts)).astype(np.int64)
    targets = np.append(0, np.cumsum(pieces))
    owner = np.repeat(np.arange(parameters), pieces)
    within = (np.arange(len(owner)) - targets[owner]) * counts[owner] // pieces[owner]
    edges = np.append((np.cumsum(counts) - counts)[owner] + within, len(owners))
    return Routes(head + np.argsort(owners, kind="stable"), edges, targets)


@cache
def macros_of(listing: Listing, widths: tuple[int, ...]) -> dict[str, int | str]:
    return {
        **dict(zip(("DOUBLES", "SINGLES", "INDICES"), widths, strict=True)),
        **{"BLOCK": BLOCK, "CHECKS": listing.checks, "TOTALS": len(listing.totals())},
        "ROW": " \\\n".join(statements(listing)),
    }


def _run(listing: Listing, op: FusedOp, gpu: Runtime, *arrays: Array) -> list[Array]:
    inputs, (order, pieces, targets, *cotangent) = arrays[:5], arrays[5:]
    parameters, _, *tables = inputs
    rows, count, real = tables[0].shape[0] * BLOCK, len(listing.totals()), parameters.dtype
    widths = tuple(table.shape[1] for table in tables)
    kernels, groups = gpu.kernels(SOURCE, real, **macros_of(listing, widths)), groups_for_sum(rows)
    sums = gpu.empty((count + len(listing.indexed()) * rows,), real)
    partials = gpu.empty((1, groups, count), real)
    for is_repeat in range(2 if listing.checks else 1):
        kernels.add_rows(groups, *inputs, sums, partials, rows, is_repeat)
        linalg.sum_rows(gpu, partials, Array(sums.buffer, (count,), real))
    value = linalg.copy(gpu, Array(sums.buffer, (), real), real)
    if not cotangent:
        return [value]
    (gradient,) = gpu.partials([listing.has_gradient], parameters)
    if listing.has_gradient:
        parts = gpu.empty((pieces.size - 1,), real)
        kernels.add_runs(groups_for(parts.size), sums, order, pieces, None, parts, parts.size)
        kernels.add_runs(
            groups_for(gradient.size), parts, None, targets, *cotangent, gradient, gradient.size
        )
    return [gradient, value]


def _adapt_example(
    listing: Listing, op: FusedOp, arrays: list[np.ndarray], rng: np.random.Generator
) -> None:
    """Cutpoints must increase, and narrow columns are mostly counts or the tests of a switch."""
    parameters, _, _, singles, indices = arrays[:5]
    parameters.sort()
    tested = {listing.steps[step.operands[0]] for step in listing.steps if step.name == "switch"}
    arrays[3] = rng.integers(1, 3, singles.shape).astype(np.float32)
    arrays[3][:, [int(step.detail) for step in tested if step.name == "single"]] -= 1
    arrays[4] = np.zeros(indices.shape, np.int32)  # the only index that fits every gather
    arrays[5:8] = route(listing, arrays[4], len(parameters))


def launches(listing: Listing) -> Launches:
    return Launches(partial(_run, listing), adapt_example=partial(_adapt_example, listing))

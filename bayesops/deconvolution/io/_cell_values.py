"""Find single cells' counts, and sum them a chunk at a time, without making them dense."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from bayesops import InputError
from bayesops._toolkit import listed
from bayesops.deconvolution.io._anndata import Elements, holds_counts, is_by_gene, stored_blocks
from bayesops.deconvolution.io._labels import column_key
from bayesops.deconvolution.io._notes import Note
from bayesops.deconvolution.io._recovery import Recovery, find_recovery
from bayesops.deconvolution.io._values import LARGEST_LOG

if TYPE_CHECKING:
    from bayesops.deconvolution.io._anndata import Values

type Entries = tuple[np.ndarray, np.ndarray, np.ndarray]  # cells, columns and values

_CHUNK_VALUES = 8_000_000  # 64 MB of floats at a time, whatever the size of the atlas
_VALUES_TO_JUDGE = 50_000  # those of some tens of cells
_MINOR_PARTS = ("unspliced", "ambiguous", "nascent")  # layers of RNA velocity, never the whole


def _entries(values: "Values") -> Iterator[Entries]:
    """Those that are not zero, in their stored order."""
    from scipy import sparse

    for start, block in stored_blocks(values, _CHUNK_VALUES):
        entries = sparse.coo_array(block)
        rows, columns, data = entries.row + start, entries.col, entries.data.astype(float)
        yield (columns, rows, data) if is_by_gene(values) else (rows, columns, data)


def _distance_from_counts(values: "Values") -> int:
    """By the first values: 0 on the scale of reads, 1 for logs, and 2 for z-scores or text."""
    if values.dtype.kind not in "iuf":
        return 2
    seen, largest = 0, 0.0
    for _, _, data in _entries(values):
        if not np.all(data >= 0):
            return 2
        seen, largest = seen + len(data), data.max(initial=largest)
        if seen >= _VALUES_TO_JUDGE:
            break
    return int(largest <= LARGEST_LOG)


def _layer_of_counts(elements: Elements) -> str:
    """Atlases often keep logs in X, and the counts in a layer or in raw."""
    choices, named = elements.choices, elements.count_layers
    usual = [key for key in (*named, "X", "raw") if key in choices]
    if found := next((key for key in usual if holds_counts(choices[key])), None):
        return found
    # Counts that were estimated, or corrected for ambient RNA, are fractional.
    estimated = [key for key in (*named, "raw", "X") if key in choices]
    nearest = min(estimated or choices, key=lambda key: _distance_from_counts(choices[key]))
    if nearest in named:
        return nearest
    others = [key for key in choices if key not in usual and holds_counts(choices[key])]
    if len(others) > 1:  # such as "spliced" and "unspliced", each of which is a part of the counts
        raise InputError(
            f"{elements.name} has whole numbers in several layers: {listed(others, 20)}. Name the "
            "one that holds the counts with --layer (layer=)."
        )
    return next((key for key in others if column_key(key) not in _MINOR_PARTS), nearest)


def choose_layer(elements: Elements, layer: str | None, notes: list[Note]) -> str:
    choices = elements.choices
    if layer is None:
        layer = _layer_of_counts(elements)
        if layer != "X":
            notes.append(Note(f"Read the counts in {layer!r}."))
    if layer not in choices:
        raise InputError(
            f"{elements.name} has no layer {layer!r}. "
            f"Pass --layer (layer=) with one of {listed(choices, 20)}."
        )
    return layer


def _checked_entries(name: str, values: "Values") -> Iterator[Entries]:
    for cells, columns, data in _entries(values):
        if not (np.isfinite(data) & (data >= 0)).all():
            raise InputError(
                f"{name} holds negative or missing values, as z-scores do. Give the raw counts, "
                "and name their layer with --layer (layer=)."
            )
        yield cells, columns, data


def _recovery(name: str, values: "Values") -> Recovery | None:
    """It takes a pass of its own, since a cell's values may lie in any chunk."""
    smallest, first, kept = np.full(values.shape[0], np.inf), [], 0
    for cells, _, data in _checked_entries(name, values):
        cells, data = cells[data > 0], data[data > 0]
        np.minimum.at(smallest, cells, data)
        if kept < _VALUES_TO_JUDGE:
            step = len(data) // _VALUES_TO_JUDGE + 1
            first.append((cells[::step].copy(), data[::step].copy()))
            kept += len(data)
    if not kept:
        return None
    return find_recovery(smallest, *map(np.concatenate, zip(*first, strict=True)))


def sum_cells(
    name: str,
    values: "Values",
    group: np.ndarray,
    type_of: np.ndarray,
    gene: np.ndarray,
    notes: list[Note],
) -> tuple[np.ndarray, np.ndarray, bool]:
    """Sums by group, sums of squares by type, and whether they are of whole counts.

    A group is one donor's cells of one type. `group` and `type_of` have an entry for each cell, and
    `gene` has one for each column. A cell or column whose entry is -1 is left out.
    """
    recovery = None if holds_counts(values) else _recovery(name, values)
    # What is left out goes to a last row and column, which is quicker than masking it.
    width = gene.max() + 2
    sums, squares = (np.zeros((labels.max() + 2, width)) for labels in (group, type_of))
    group, type_of, gene = group % len(sums), type_of % len(squares), gene % width
    largest, whole = 0.0, True
    for cells, columns, stored in _checked_entries(name, values):
        data = stored if recovery is None else np.rint(recovery.counts(cells, stored))
        largest, whole = data.max(initial=largest), whole and (data == np.rint(data)).all()
        np.add.at(sums.ravel(), group[cells] * width + gene[columns], data)
        np.add.at(squares.ravel(), type_of[cells] * width + gene[columns], data * data)
    if not whole and largest <= LARGEST_LOG:
        raise InputError(
            f"{name} seems to hold log values: they are fractional, the largest is {largest:.3g}, "
            "and no counts can be recovered from them. Cells add up only as counts, so give the "
            "raw counts, and name their layer with --layer (layer=)."
        )
    if recovery is not None:
        notes.append(Note(f"The cells were {recovery.description}. Their counts were recovered."))
    elif not whole:
        notes.append(Note("The cells' values are not whole numbers, and are used as counts."))
    return sums[:-1, :-1], squares[:-1, :-1], bool(whole)

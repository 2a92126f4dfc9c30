"""Sum annotated single cells by type and donor, a chunk at a time, without making them dense."""

from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from bayesops import InputError
from bayesops._toolkit import listed
from bayesops.deconvolution.io._anndata import Elements, holds_counts, is_by_gene, stored_blocks
from bayesops.deconvolution.io._labels import column_key, is_summary_row, source_key
from bayesops.deconvolution.io._mtx import other_features
from bayesops.deconvolution.io._notes import Note, counted, left_out
from bayesops.deconvolution.io._reference import (
    MOST_TYPES,
    Reference,
    TypeSums,
    reference_from_cells,
)
from bayesops.deconvolution.io._table import as_labels
from bayesops.deconvolution.io._values import LARGEST_LOG

if TYPE_CHECKING:
    from bayesops.deconvolution.io._anndata import Values

_CHUNK_VALUES = 8_000_000  # 64 MB of floats at a time, whatever the size of the atlas
_FEW_CELLS = 10  # a cell shows only some of its type's genes, so fewer leave many unseen
_MOST_DONORS = 50  # the rest are pooled, which bounds the memory
_NO_LABEL = ("", "na", "nan", "n/a", "none", "<na>")
_TYPE_WORDS = ("type", "annot")
_DONOR_WORDS = ("donor", "patient", "individual", "subject")


def _candidates(obs: pd.DataFrame, words: tuple[str, ...]) -> str:
    """The columns that hold a few labels, with those that are named by one of `words` first."""
    sizes = {name: column.nunique() for name, column in obs.items() if column.dtype.kind != "f"}
    names = [name for name, size in sizes.items() if 1 < size <= max(len(obs) // 2, 2)]
    names.sort(key=lambda name: not any(word in column_key(str(name)) for word in words))
    if not names:
        return "No column of its obs holds labels: add one, or give a signature table."
    shown = [f"{name!r} ({sizes[name]:,} labels)" for name in names[:20]]
    rest = " and others" if len(names) > len(shown) else ""
    return f"The candidates are {', '.join(shown)}{rest}."


def _column(name: str, obs: pd.DataFrame, column: object, is_donor: bool) -> pd.Series:
    if column is None:
        problem = "holds single cells"
    elif not isinstance(column, Hashable):
        problem = f"needs the name of one column of its obs, not a {type(column).__name__}"
    elif column in obs.columns:
        return obs[column]
    else:
        problem = f"has no column {column!r} in its obs"
    option = "--donor (donor=)" if is_donor else "--cell-type (cell_type=)"
    raise InputError(
        f"{name} {problem}. Name the column of {'donors' if is_donor else 'cell types'} with "
        f"{option}. {_candidates(obs, _DONOR_WORDS if is_donor else _TYPE_WORDS)}"
    )


def _labels(column: pd.Series, notes: list[Note]) -> tuple[np.ndarray, list[str]]:
    """Each cell's label as a position, or -1. Labels that differ in case or spaces are one."""
    codes, found = pd.factorize(column, sort=isinstance(column.dtype, pd.CategoricalDtype))
    spellings: dict[str, str] = {}
    merged = []
    for label in as_labels(found):
        is_gap = label.casefold() in _NO_LABEL
        merged.append(None if is_gap else spellings.setdefault(source_key(label), label))
        if merged[-1] not in (None, label):
            notes.append(Note(f"Took the label {label!r} to mean {merged[-1]!r}."))
    names = list(spellings.values())
    positions = pd.Index(names, dtype=object).get_indexer(merged)
    return np.append(positions, -1)[codes], names  # a gap has the code -1, which picks the last


def _layer_of_counts(elements: Elements) -> str:
    """Atlases often keep logs in X, and the counts in a layer or in raw."""
    choices = elements.choices
    usual = [key for key in (*elements.count_layers, "X", "raw") if key in choices]
    if found := next((key for key in usual if holds_counts(choices[key])), None):
        return found
    others = [key for key in choices if key not in usual and holds_counts(choices[key])]
    if len(others) > 1:  # such as "spliced" and "unspliced", each of which is a part of the counts
        raise InputError(
            f"{elements.name} has whole numbers in several layers: {listed(others, 20)}. Name the "
            "one that holds the counts with --layer (layer=)."
        )
    return [*others, *usual, *choices][0]


def _choose_layer(elements: Elements, layer: str | None, notes: list[Note]) -> str:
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


def _entries(values: "Values") -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """The cells, genes and values of the entries that are not zero, in their stored order."""
    from scipy import sparse

    if getattr(values, "format", "csr") not in ("csr", "csc"):
        values = sparse.csr_array(values)
    for start, block in stored_blocks(values, _CHUNK_VALUES):
        entries = sparse.coo_array(block)
        rows, columns, data = entries.row + start, entries.col, entries.data.astype(float)
        yield (columns, rows, data) if is_by_gene(values) else (rows, columns, data)


def _sum_cells(
    name: str, values: "Values", group: np.ndarray, type_of: np.ndarray, gene: np.ndarray
) -> tuple[np.ndarray, np.ndarray, bool]:
    """Sums by group, sums of squares by type, and whether all values are whole.

    A group is one donor's cells of one type. `group` and `type_of` have an entry for each cell, and
    `gene` has one for each column. A cell or column whose entry is -1 is left out.
    """
    # What is left out goes to a last row and column, which is quicker than masking it.
    width = gene.max() + 2
    sums, squares = (np.zeros((labels.max() + 2, width)) for labels in (group, type_of))
    group, type_of, gene = group % len(sums), type_of % len(squares), gene % width
    largest, whole = 0.0, True
    for cells, columns, data in _entries(values):
        if not (np.isfinite(data) & (data >= 0)).all():
            raise InputError(
                f"{name} holds negative or missing values, as scaled data do. Give the raw "
                "counts, and name their layer with --layer (layer=)."
            )
        largest, whole = data.max(initial=largest), whole and (data == np.rint(data)).all()
        np.add.at(sums.ravel(), group[cells] * width + gene[columns], data)
        np.add.at(squares.ravel(), type_of[cells] * width + gene[columns], data * data)
    if not whole and largest <= LARGEST_LOG:
        raise InputError(
            f"{name} seems to hold log values: they are fractional, and the largest is "
            f"{largest:.3g}. Cells add up only as counts, so give the raw counts, and name their "
            "layer with --layer (layer=)."
        )
    return sums[:-1, :-1], squares[:-1, :-1], bool(whole)


def _donors(column: pd.Series, notes: list[Note]) -> np.ndarray:
    """Each cell's donor, from 1. It is 0 for the cells that are pooled."""
    codes, names = _labels(column, notes)
    if lacking := int((codes < 0).sum()):
        text = f"No donor is given for {counted(lacking, 'cell')}, which count towards the means"
        notes.append(Note(f"{text}, and not towards the variation between donors."))
    if len(names) > _MOST_DONORS:
        text = f"The variation between donors is that of the {_MOST_DONORS} with the most cells"
        notes.append(Note(f"{text}, of {len(names):,}. All cells count towards the means."))
    largest = np.argsort(-np.bincount(codes[codes >= 0]), kind="stable")[:_MOST_DONORS]
    return pd.Index(largest).get_indexer(codes) + 1


def _genes(var: pd.DataFrame, notes: list[Note]) -> tuple[np.ndarray, pd.Index]:
    """The gene that each column adds to, or -1, and the genes' ids."""
    labels = as_labels(var.index)
    if labels == list(map(str, range(len(labels)))):  # as CELLxGENE's census numbers them
        columns = [c for c in ("feature_id", "gene_ids", "feature_name", "gene_name") if c in var]
        labels = as_labels(var[columns[0]]) if columns else labels
    others = other_features(as_labels(var["feature_types"])) if "feature_types" in var else []
    notes += left_out([labels[at] for at in others], "feature", "other than Gene Expression")
    ids = pd.Series(labels, dtype=object).mask(np.array([*map(is_summary_row, labels)], bool))
    ids.iloc[list(others)] = None
    if (twice := ids.dropna().duplicated()).any():
        notes.append(Note(f"Summed {counted(int(twice.sum()), 'duplicate gene id')}."))
    return pd.factorize(ids)


def read_cells(
    elements: Elements, cell_type: str | None, donor: str | None, layer: str | None
) -> Reference:
    name, obs = elements.name, elements.obs()
    notes: list[Note] = []
    type_of, types = _labels(_column(name, obs, cell_type, is_donor=False), notes)
    if not 2 <= len(types) <= MOST_TYPES:
        raise InputError(
            f"{name}: the column {cell_type!r} has {counted(len(types), 'label')}, and a "
            f"reference has 2 to {MOST_TYPES} cell types. {_candidates(obs, _TYPE_WORDS)}"
        )
    if lacking := int((type_of < 0).sum()):
        notes.append(Note(f"Left out {counted(lacking, 'cell')} without a type."))
    donor_of = np.zeros_like(type_of)
    if donor is not None:
        donor_of = _donors(_column(name, obs, donor, is_donor=True), notes)
    del obs
    layer = _choose_layer(elements, layer, notes)
    values, var = elements.choices[layer], elements.var(layer)
    if values.dtype.kind not in "iuf" or values.shape != (len(type_of), len(var)):
        raise InputError(f"{name}: {layer!r} is no table of numbers for its cells and genes.")
    gene, genes = _genes(var, notes)
    if not len(genes):
        raise InputError(f"{name} has no genes. Put their ids in var_names.")

    pairs, group = np.unique(type_of * (_MOST_DONORS + 1) + donor_of, return_inverse=True)
    group_type, group_donor = np.divmod(pairs, _MOST_DONORS + 1)
    sums, squares, whole = _sum_cells(name, values, group, type_of, gene)
    if not whole:
        notes.append(Note("The cells' values are not whole numbers, and are used as counts."))
    cells, has_reads, by_type = np.bincount(group), sums.any(axis=1), {}
    for position, label in enumerate(types):
        if not (own := (group_type == position) & has_reads).any():
            raise InputError(f"{name}: the cells of {label!r} have no reads. Leave them out.")
        total = sums[own].sum(axis=0)
        squared_deviations = squares[position] - total**2 / cells[own].sum()
        excess_variance = np.maximum(squared_deviations - total, 0)  # Poisson noise gives `total`
        by_type[label] = TypeSums(sums[own], cells[own], group_donor[own] > 0, excess_variance)
    if few := [label for label, own in by_type.items() if own.cells.sum() < _FEW_CELLS]:
        text = f"With under {_FEW_CELLS} cells, the profile of {listed(few)} is rough."
        notes.append(Note(f"{text} Consider merging such types with related ones."))
    reference = reference_from_cells(genes, by_type, whole)
    return replace(reference, notes=tuple(notes), _lengths=_lengths(var, gene, genes))


def _lengths(var: pd.DataFrame, gene: np.ndarray, genes: pd.Index) -> pd.Series:
    """The genes' lengths, which CELLxGENE's files have. `gene` is as `_genes` gives it."""
    if "feature_length" not in var:
        return pd.Series(dtype=float)
    given = pd.to_numeric(var["feature_length"].astype(object), errors="coerce")
    return given[gene >= 0].groupby(genes[gene[gene >= 0]]).max()

"""A reference from annotated single cells: their types, donors and genes."""

from collections.abc import Hashable
from dataclasses import replace

import numpy as np
import pandas as pd

from bayesops import InputError
from bayesops._toolkit import listed
from bayesops.deconvolution.io._anndata import Elements, gene_ids
from bayesops.deconvolution.io._cell_labels import LabelSource, read_labels
from bayesops.deconvolution.io._cell_values import choose_layer, sum_cells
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

_FEW_CELLS = 10  # a cell shows only some of its type's genes, so fewer leave many unseen
_MOST_DONORS = 50  # the rest are pooled, which bounds the memory
_NO_LABEL = ("", "na", "nan", "n/a", "none", "<na>", "-2147483648")  # the last is R's integer NA
_TYPE_WORDS = ("type", "annot")
_DONOR_WORDS = ("donor", "patient", "individual", "subject")


def _candidates(obs: pd.DataFrame, words: tuple[str, ...]) -> str:
    """The columns that hold a few labels, with those that are named by one of `words` first."""
    sizes = {name: column.nunique() for name, column in obs.items() if column.dtype.kind != "f"}
    names = [name for name, size in sizes.items() if 1 < size <= max(len(obs) // 2, 2)]
    names.sort(key=lambda name: not any(word in column_key(str(name)) for word in words))
    if not names:
        return (
            "None of its columns holds labels. Give a file of them with --reference-labels "
            "(labels= of read_reference)."
        )
    shown = [f"{name!r} ({sizes[name]:,} labels)" for name in names[:20]]
    rest = " and others" if len(names) > len(shown) else ""
    return f"The candidates are {', '.join(shown)}{rest}."


def _column(name: str, obs: pd.DataFrame, column: object, is_donor: bool) -> pd.Series:
    if column is None:
        problem = "describes single cells"
    elif not isinstance(column, Hashable):
        problem = f"needs the name of one column, not a {type(column).__name__}"
    elif column in obs.columns:
        return obs[column]
    elif len(alike := [c for c in obs if column_key(str(c)) == column_key(str(column))]) == 1:
        return obs[alike[0]]
    else:
        problem = f"has no column {column!r}"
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


def _genes(name: str, var: pd.DataFrame, notes: list[Note]) -> tuple[np.ndarray, pd.Index]:
    """The gene that each column adds to, or -1, and the genes' ids."""
    labels = gene_ids(name, var, notes)
    others = other_features(as_labels(var["feature_types"])) if "feature_types" in var else []
    notes += left_out([labels[at] for at in others], "feature", "other than Gene Expression")
    ids = pd.Series(labels, dtype=object).mask(np.array([*map(is_summary_row, labels)], bool))
    ids.iloc[list(others)] = None
    if (twice := ids.dropna().duplicated()).any():
        notes.append(Note(f"Summed {counted(int(twice.sum()), 'duplicate gene id')}."))
    return pd.factorize(ids)


def read_cells(
    elements: Elements,
    labels: LabelSource | None,
    cell_type: str | None,
    donor: str | None,
    layer: str | None,
    notes: list[Note],
) -> Reference:
    """`labels` stands in for the cells' obs. `notes` are those of the reading so far."""
    name, obs = elements.name, elements.obs()
    if labels is not None:
        name, obs = read_labels(labels, obs.index, notes)
        if cell_type is None and len(columns := obs.columns.difference([donor])) == 1:
            cell_type = columns[0]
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
    name, layer = elements.name, choose_layer(elements, layer, notes)
    values, var = elements.choices[layer], elements.var(layer)
    if values.dtype.kind not in "iuf" or values.shape != (len(type_of), len(var)):
        raise InputError(f"{name}: {layer!r} is no table of numbers for its cells and genes.")
    gene, genes = _genes(name, var, notes)
    if not len(genes):
        raise InputError(f"{name} has no genes. Put their ids in var_names.")

    pairs, group = np.unique(type_of * (_MOST_DONORS + 1) + donor_of, return_inverse=True)
    group_type, group_donor = np.divmod(pairs, _MOST_DONORS + 1)
    sums, squares, whole = sum_cells(name, values, group, type_of, gene, notes)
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

"""Counts in an AnnData, or in its h5ad file."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from bayesops._errors import InputError
from bayesops.io import _limits
from bayesops.io._files import damage_reported
from bayesops.io._labels import column_key
from bayesops.io._matrix import Matrix, Options, Store, check_real, from_array, spans
from bayesops.io._mtx import other_features
from bayesops.io._notes import Note, listed
from bayesops.io._table import as_labels

if TYPE_CHECKING:
    from anndata import AnnData
    from anndata.abc import CSCDataset, CSRDataset
    from h5py import Dataset
    from scipy.sparse import sparray

    type Values = np.ndarray | sparray | Dataset | CSRDataset | CSCDataset  # samples x genes

_COUNT_LAYERS = ("counts", "count", "rawcounts", "raw")


def read_anndata(data: "AnnData", options: Options) -> Matrix:
    if data.isbacked:
        data = data.to_memory()
    layers = {name: values for name, values in data.layers.items() if name is not None}
    choices = {"X": data.X, "raw": None if data.raw is None else data.raw.X} | layers
    choices = {name: values for name, values in choices.items() if values is not None}
    chosen = _choose_layer("the AnnData", list(choices), list(layers), options.layer)
    var = data.raw.var if chosen == "raw" and chosen not in layers else data.var
    genes, samples = as_labels(var.index), as_labels(data.obs_names)
    matrix = from_array("the AnnData", choices[chosen].T, genes, samples)
    return _annotated(matrix, var, choices, chosen, options)


def read_h5ad(path: Path, options: Options) -> Matrix:
    """Read only the elements needed: `anndata.read_h5ad` loads every layer, even when backed."""
    import h5py
    from anndata.io import read_elem, sparse_dataset

    fix = "Copy it again, or if it is very old, save it with a current anndata."
    with damage_reported(path, "h5ad file", fix), h5py.File(path, "r") as file:
        if "obs" not in file or "var" not in file:
            raise InputError(
                f"{path} is HDF5 but not h5ad. For kallisto, name abundance.tsv; otherwise "
                "export the counts as CSV, mtx or h5ad."
            )
        layers = dict(file.get("layers", {}))
        choices = {
            name: node if isinstance(node, h5py.Dataset) else sparse_dataset(node)
            for name, node in ({"X": file.get("X"), "raw": file.get("raw/X")} | layers).items()
            if node is not None and getattr(node, "shape", True)  # None is stored without one
        }
        chosen = _choose_layer(str(path), list(choices), list(layers), options.layer)
        values = choices[chosen]
        check_real(str(path), values.dtype)
        rows, width = values.shape[::-1] if _by_gene(values) else values.shape
        store = Store(str(path), width, options, rows)
        var = read_elem(file["raw/var" if chosen == "raw" and chosen not in layers else "var"])
        genes, samples = as_labels(var.index), as_labels(read_elem(file["obs"]).index)
        if values.shape != (len(samples), len(genes)):
            raise ValueError(f"{len(samples)} x {len(genes)} names for the shape {values.shape}")
        for block in _blocks(values):
            store.append(block)
        matrix = store.matrix(*((genes, samples) if _by_gene(values) else (samples, genes)))
        if not _by_gene(values):
            matrix.transpose()
        return _annotated(matrix, var, choices, chosen, options)


def _by_gene(values: "Values") -> bool:
    return getattr(values, "format", "") == "csc"


def _blocks(values: "Values") -> Iterator[np.ndarray]:
    """Dense rows of samples, or of genes where that is how they are stored."""
    rows, width = values.shape[::-1] if _by_gene(values) else values.shape
    for span in spans(rows, _limits.BLOCK_CELLS // max(width, 1)):
        block = values[:, span].T if _by_gene(values) else values[span]
        if hasattr(block, "check_format"):
            block.check_format(full_check=True)  # SciPy trusts the indices
        yield block.toarray() if hasattr(block, "toarray") else np.asarray(block)


def _choose_layer(name: str, choices: list[str], layers: list[str], wanted: str | None) -> str:
    usual = [layer for key in _COUNT_LAYERS for layer in layers if column_key(layer) == key]
    chosen = wanted if wanted is not None else (usual or ["X"])[0]
    if chosen not in choices:
        raise InputError(
            f"{name} has no layer {chosen!r}. "
            f"Pass --layer (layer=) with one of {listed(choices, 20)}."
        )
    return chosen


def _annotated(
    matrix: Matrix,
    var: pd.DataFrame,
    choices: Mapping[str, "Values"],
    chosen: str,
    options: Options,
) -> Matrix:
    """Add what the rest of the AnnData says of the matrix, and where else counts may be."""
    matrix.not_genes = other_features(list(var.get("feature_types", ())))
    others = [name for name in choices if name != chosen]
    if others:
        matrix.advice = f" They may be in {listed(others)}: choose with --layer (layer=)."
    if options.layer is None and chosen != "X":
        matrix.notes.append(Note(f"Read the layer {chosen!r}."))
    elif options.layer is None:
        matrix.whole_layer = next((name for name in others if _is_whole(choices[name])), "")
    if matrix.whole_layer:
        layer = matrix.whole_layer
        matrix.advice = f" {layer!r} holds whole numbers: pass --layer {layer} (layer={layer!r})."
    return matrix


def _is_whole(values: "Values") -> bool:
    start = next(_blocks(values), np.zeros(1))
    return bool(start.dtype.kind in "iuf" and start.max(initial=0) > 1 and not np.any(start % 1))

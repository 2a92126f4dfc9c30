"""Counts in an AnnData, or in its h5ad file. A 10x HDF5 file is read as one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd

from bayesops import InputError
from bayesops._toolkit import listed
from bayesops.deconvolution.io import _limits, _tenx
from bayesops.deconvolution.io._files import damage_reported
from bayesops.deconvolution.io._labels import column_key
from bayesops.deconvolution.io._matrix import Matrix, Options, Store, check_array, from_array, spans
from bayesops.deconvolution.io._mtx import other_features
from bayesops.deconvolution.io._notes import Note
from bayesops.deconvolution.io._table import as_labels

if TYPE_CHECKING:
    from anndata import AnnData
    from anndata.abc import CSCDataset, CSRDataset
    from h5py import Dataset
    from scipy.sparse import sparray

    type Values = np.ndarray | sparray | Dataset | CSRDataset | CSCDataset  # samples x genes

_COUNT_LAYERS = ("counts", "count", "rawcounts", "raw")
_GENE_COLUMNS = (  # of var, with stable ids before symbols
    *("featureid", "geneids", "geneid", "ensemblid", "featurename", "genename", "genenames"),
    *("genesymbols", "genesymbol", "symbol", "features", "gene", "genes", "index"),
)
_MOST_GENES = 100_000  # more than an annotation has, and less than Entrez ids reach
_VALUES_TO_JUDGE = 10_000  # not counting zeros: enough to meet a fraction without reading an atlas


class Elements(NamedTuple):
    """The parts of an AnnData that may hold counts, and the means to read their labels."""

    name: str
    choices: "dict[str, Values]"  # X, raw and the layers
    count_layers: list[str]  # those that are named as counts usually are
    obs: Callable[[], pd.DataFrame]
    var: Callable[[str], pd.DataFrame]  # of a choice


def _elements(
    name: str,
    arrays: "dict[str, Values | None]",
    layers: "dict[str, Values | None]",
    obs: Callable[[], pd.DataFrame],
    var: Callable[[bool], pd.DataFrame],
) -> Elements:
    """`var` gives that of raw, or of the rest."""
    choices = {key: values for key, values in (arrays | layers).items() if values is not None}
    if not choices:
        raise InputError(f"{name} holds no values, in X, raw or a layer. Put the counts in X.")
    usual = [layer for key in _COUNT_LAYERS for layer in layers if column_key(layer) == key]
    return Elements(name, choices, usual, obs, lambda key: var(key == "raw" and key not in layers))


def elements_from(name: str, values: "Values", obs: pd.DataFrame, var: pd.DataFrame) -> Elements:
    return _elements(name, {"X": values}, {}, lambda: obs, lambda _: var)


def gene_ids(name: str, var: pd.DataFrame, notes: list[Note]) -> list[str]:
    """The index, unless it numbers the rows. Once genes are filtered, those pass for Entrez ids."""
    labels = as_labels(var.index)
    if not all(label.isdecimal() and int(label) < _MOST_GENES for label in labels):
        return labels
    columns = {column_key(str(column)): column for column in var}
    if column := next((columns[key] for key in _GENE_COLUMNS if key in columns), None):
        notes.append(Note(f"The genes are only numbered, so their ids are from var[{column!r}]."))
        return as_labels(var[column])
    texts = var.select_dtypes(exclude=["number", "bool"])
    if distinct := [column for column in texts if 2 * texts[column].nunique() > len(var)]:
        raise InputError(
            f"{name} only numbers its genes, and its var has {listed(distinct)}. Put the column "
            "of gene ids in var_names, or rename it to 'gene_ids'."
        )
    return labels


def is_anndata(source: object) -> bool:
    return hasattr(source, "obs_names") and hasattr(source, "layers")


def elements_of(data: "AnnData") -> Elements:
    # A backed AnnData raises if it is asked for an X that its file lacks.
    try:
        main = data.X
    except KeyError:
        main = None
    return _elements(
        "the AnnData",
        {"X": main, "raw": None if data.raw is None else data.raw.X},
        {name: data.layers[name] for name in data.layers if name is not None},
        lambda: _in_memory(data.obs),
        lambda of_raw: _in_memory((data.raw if of_raw else data).var),
    )


def _in_memory(table: pd.DataFrame) -> pd.DataFrame:
    """`anndata.experimental.read_lazy` leaves obs and var on disk."""
    return table if isinstance(table, pd.DataFrame) else table.to_memory()


@contextmanager
def open_h5ad(path: Path) -> Iterator[Elements]:
    """Read only the elements needed: `anndata.read_h5ad` loads every layer, even when backed."""
    import h5py
    from anndata.io import read_elem, sparse_dataset

    def array(key: str) -> "Values | None":
        if isinstance(node := file.get(key), h5py.Group):
            return sparse_dataset(node)
        return node if node is not None and node.shape else None  # None is stored with no shape

    fix = "Copy it again, or if it is very old, save it with a current anndata."
    with damage_reported(path, "h5ad file", fix), h5py.File(path, "r") as file:
        if len(groups := _tenx.matrix_groups(file)) == 1:
            yield elements_from(str(path), *_tenx.read_group(groups[0]))
            return
        if "obs" not in file or "var" not in file:
            advice = "Name abundance.tsv" if "est_counts" in file else "Export it as CSV or mtx"
            raise InputError(f"{path} is HDF5, but not h5ad or a 10x matrix. {advice} instead.")
        yield _elements(
            str(path),
            {"X": array("X"), "raw": array("raw/X")},
            {name: array(f"layers/{name}") for name in file.get("layers", ())},
            lambda: read_elem(file["obs"]),
            lambda raw: read_elem(file["raw/var" if raw else "var"]),
        )


def read_anndata(data: "AnnData", options: Options) -> Matrix:
    return _read(elements_of(data), options)


def read_h5ad(path: Path, options: Options) -> Matrix:
    with open_h5ad(path) as elements:
        return _read(elements, options)


def _read(elements: Elements, options: Options) -> Matrix:
    name, choices = elements.name, dict(elements.choices)
    chosen = options.layer if options.layer is not None else (elements.count_layers or ["X"])[0]
    if chosen not in choices:
        raise InputError(
            f"{name} has no layer {chosen!r}. "
            f"Pass --layer (layer=) with one of {listed(choices, 20)}."
        )
    values = choices.pop(chosen)
    check_array(name, values)
    obs, var = elements.obs(), elements.var(chosen)
    notes: list[Note] = []
    genes, samples = gene_ids(name, var, notes), as_labels(obs.index)
    if values.shape != (len(samples), len(genes)):
        raise ValueError(f"{len(samples)} x {len(genes)} names for the shape {values.shape}")
    if hasattr(values, "T"):  # in memory
        matrix = from_array(name, values.T, genes, samples)
    else:
        rows, columns = (genes, samples) if is_by_gene(values) else (samples, genes)
        store = Store(name, len(columns), options, len(rows))
        for _, block in stored_blocks(values, _limits.BLOCK_CELLS):
            store.append(block if isinstance(block, np.ndarray) else block.toarray())
        matrix = store.matrix(rows, columns)
        if not is_by_gene(values):
            matrix.transpose()

    matrix.notes += notes
    if "feature_types" in var:
        matrix.not_genes = other_features(as_labels(var["feature_types"]))
    if options.layer is None and chosen != "X":
        matrix.notes.append(Note(f"Read the layer {chosen!r}."))
    elif options.layer is None:
        matrix.whole_layer = next((key for key in choices if holds_counts(choices[key])), "")
    if layer := matrix.whole_layer:
        matrix.advice = f" {layer!r} holds whole numbers: pass --layer {layer} (layer={layer!r})."
    elif choices:
        matrix.advice = f" They may be in {listed(choices)}: choose with --layer (layer=)."
    return matrix


def is_by_gene(values: "Values") -> bool:
    return getattr(values, "format", "") == "csc"


def stored_blocks(values: "Values", size: int) -> Iterator[tuple[int, "np.ndarray | sparray"]]:
    """Rows of samples, or of genes where that is how they are stored, and where each block starts.

    `size` counts the zeros too, so it bounds even a block that has none.
    """
    if hasattr(values, "tocsr") and getattr(values, "format", "") not in ("csr", "csc"):
        values = values.tocsr()  # the others cannot be sliced
    rows, width = values.shape[::-1] if is_by_gene(values) else values.shape
    for span in spans(rows, size // max(width, 1)):
        block = values[:, span].T if is_by_gene(values) else values[span]
        if hasattr(block, "compute"):  # a Dask array, whose chunks may be sparse
            block = block.compute()
        if hasattr(block, "check_format"):
            block.check_format(full_check=True)  # SciPy trusts the indices
        yield span.start, block if hasattr(block, "toarray") else np.asarray(block)


def holds_counts(values: "Values") -> bool:
    """Whether the first values are whole numbers, and not all of them 0 or 1.

    One block is too little: it may be a few genes that are hardly expressed.
    """
    if values.dtype.kind not in "iuf":
        return False
    seen, largest = 0, 0.0
    for _, block in stored_blocks(values, _limits.BLOCK_CELLS):
        entries = block if isinstance(block, np.ndarray) else block.data
        if np.any(entries != np.rint(entries)):
            return False
        seen += int(np.count_nonzero(entries))
        largest = max(largest, entries.max(initial=0))
        if seen >= _VALUES_TO_JUDGE:
            break
    return bool(largest > 1)

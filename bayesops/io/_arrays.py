"""Counts that are already arrays: DataFrame, AnnData, h5ad and Matrix Market."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bayesops._errors import InputError
from bayesops.io import _files, _limits
from bayesops.io._labels import are_genes, clean, column_key, counted, listed
from bayesops.io._layout import ID_COLUMNS, is_annotation
from bayesops.io._matrix import (
    TRANSPOSED_NOTE,
    Matrix,
    Options,
    Store,
    compact,
    looks_transposed,
    spans,
)
from bayesops.io._numbers import is_gap, is_number
from bayesops.io._table import cell_text

_COUNT_LAYERS = ("counts", "count", "rawcounts", "raw")


def _labels(index: Iterable[object]) -> list[str]:
    return [
        clean(label)
        if isinstance(label, str)
        else ""
        if pd.isna(label) is True
        else cell_text(label)
        for label in index
    ]


def _from_array(name: str, values: Any, genes: list[str], samples: list[str]) -> Matrix:
    """A matrix over a dense or sparse genes x samples array."""
    _limits.check_shape(name, *values.shape)
    if values.dtype.kind not in "iuf":
        raise InputError(f"{name} holds {values.dtype} values. Counts are real numbers.")
    if not hasattr(values, "tocsc"):
        view = np.asarray(values).view()
        view.flags.writeable = False  # marks it as the caller's
        return Matrix(name, genes, samples, lambda span: view[:, span])
    by_sample = values.tocsc()

    def take(span: slice) -> np.ndarray:
        _limits.check_memory(name, len(genes), span.stop - span.start)
        part = by_sample[:, span]
        return part.astype(compact(part.data).dtype).toarray()

    return Matrix(name, genes, samples, take)


def read_frame(frame: pd.DataFrame, options: Options) -> Matrix:
    name = "the count table"
    if frame.columns.nlevels > 1:
        raise InputError(f"{name} has several levels of column names. Keep the samples' level.")
    notes = []
    headers = _labels(frame.columns)
    ids = frame.index.get_level_values(0)
    if frame.index.nlevels > 1:
        notes.append("Took the gene ids from the first level of the index.")
    numeric = [dtype.kind in "iuf" for dtype in frame.dtypes]
    words = {at for at, plain in enumerate(numeric) if not plain and _is_text(frame.iloc[:, at])}
    keys = [column_key(header) for header in headers]
    named = [keys.index(key) for key in ID_COLUMNS if key in keys]
    others = set(words)
    # In a table that was read before, or a transposed one, `GC` is a sample or a gene.
    if "notes" not in frame.attrs and not are_genes(headers):
        others |= {at for at, header in enumerate(headers) if is_annotation(header)}
    dropped = set(others)
    if pd.api.types.is_integer_dtype(ids) and ids.name is None and (named or 0 in words):
        at = 0 if 0 in named or not named else named[0]
        ids = frame.iloc[:, at]
        others.add(at)
        dropped.discard(at)
    if dropped:
        names = [headers[at] for at in sorted(dropped)]
        notes.append(f"Left out {counted(len(names), 'column')} of other data: {listed(names, 8)}.")

    kept = [at for at in range(len(headers)) if at not in others]
    genes, samples = _labels(ids.tolist()), [headers[at] for at in kept]
    part = frame.iloc[:, kept] if others else frame
    if all(isinstance(dtype, np.dtype) and dtype.kind in "iuf" for dtype in part.dtypes):
        values = part.to_numpy() if kept else np.empty(part.shape)
    else:
        columns = [_numbers(name, part.iloc[:, at], genes) for at in range(len(kept))]
        values = compact(np.column_stack(columns))
    if looks_transposed(genes, samples, options):
        values, genes, samples = values.T, samples, genes
        notes.append(TRANSPOSED_NOTE)
    matrix = _from_array(name, values, genes, samples)
    matrix.notes = notes
    return matrix


def _is_text(column: pd.Series) -> bool:
    cells = [cell for cell in _labels(column.dropna().iloc[:200]) if not is_gap(cell)]
    return 2 * sum(map(is_number, cells)) < len(cells)


def _numbers(name: str, column: pd.Series, genes: list[str]) -> np.ndarray:
    values = pd.to_numeric(column.astype(object), errors="coerce").to_numpy(float, na_value=np.nan)
    for at in np.flatnonzero(np.isnan(values) & column.notna().to_numpy()):
        if not is_gap(clean(column.iloc[at])):
            raise InputError(
                f"{name}, gene {genes[at]!r}, sample {column.name!r}: {column.iloc[at]!r} is not "
                "a plain number. Correct the cell, or pass the file's path instead."
            )
    return values


def _choose_layer(
    name: str, layers: list[str], wanted: str | None, *, has_x: bool, has_raw: bool
) -> tuple[str, list[str], str]:
    """Where an AnnData keeps its counts, with notes, and advice in case that proves wrong."""
    choices = list(dict.fromkeys(["X"] * has_x + layers + ["raw"] * has_raw))
    usual = [layer for key in _COUNT_LAYERS for layer in layers if column_key(layer) == key]
    chosen = wanted if wanted is not None else (usual or ["X"])[0]
    if chosen not in choices:
        raise InputError(
            f"{name} has no layer {chosen!r}. "
            f"Pass --layer (layer=) with one of {listed(choices, 20)}."
        )
    others = [choice for choice in choices if choice != chosen]
    advice = f" They may be in {listed(others)}: choose with --layer (layer=)." * bool(others)
    notes = [f"Read the layer {chosen!r}."] if wanted is None and chosen != "X" else []
    return chosen, notes, advice


def read_anndata(data: Any, options: Options) -> Matrix:
    name = "the AnnData"
    if data.isbacked:
        data = data.to_memory()
    layers = [layer for layer in data.layers if layer is not None]
    layer, notes, advice = _choose_layer(
        name, layers, options.layer, has_x=data.X is not None, has_raw=data.raw is not None
    )
    holder = data.raw if layer == "raw" and layer not in layers else data
    values = data.layers[layer] if layer in layers else holder.X
    matrix = _from_array(name, values.T, _labels(holder.var_names), _labels(data.obs_names))
    matrix.notes, matrix.advice = notes, advice
    return matrix


def read_h5ad(path: Path, options: Options) -> Matrix:
    import h5py

    try:
        with h5py.File(path, "r") as file:
            if "obs" not in file or "var" not in file:
                raise InputError(
                    f"{path} is HDF5 but not h5ad. For kallisto, name abundance.tsv; otherwise "
                    "export the counts as CSV, mtx or h5ad."
                )
            return _read_h5ad(str(path), file, options)
    except InputError:
        raise
    except (OSError, KeyError, ValueError, TypeError, IndexError, AttributeError) as error:
        raise InputError(
            f"{path} is a truncated, damaged or very old h5ad file ({error}). Copy it again, "
            "unpack it if it is compressed, or save it with a current anndata."
        ) from error


def _read_h5ad(name: str, file: Any, options: Options) -> Matrix:
    from scipy import sparse

    layers = list(file.get("layers", ()))
    layer, notes, advice = _choose_layer(
        name, layers, options.layer, has_x="X" in file, has_raw="raw/X" in file
    )
    holder = file["raw"] if layer == "raw" and layer not in layers else file
    node = file["layers"][layer] if layer in layers else holder["X"]
    dense = hasattr(node, "shape")
    n_samples, n_genes = map(int, node.shape if dense else node.attrs["shape"])
    by_gene = not dense and node.attrs["encoding-type"] == "csc_matrix"
    rows, width = (n_genes, n_samples) if by_gene else (n_samples, n_genes)
    store = Store(name, width, options, rows)
    genes, samples = _h5_index(holder["var"], n_genes), _h5_index(file["obs"], n_samples)
    for span in spans(rows, _limits.BLOCK_CELLS // max(width, 1)):
        if dense:
            store.append(node[span])
            continue
        starts = node["indptr"][span.start : span.stop + 1]
        stored = slice(int(starts[0]), int(starts[-1]))
        if stored.stop - stored.start > 2 * (len(starts) - 1) * width:
            raise ValueError("it stores more values than its shape holds")
        parts = node["data"][stored], node["indices"][stored], starts - starts[0]
        block = sparse.csr_array(parts, shape=(len(starts) - 1, width))
        block.check_format(full_check=True)
        store.append(block.toarray())
    take = store.columns if by_gene else store.rows_transposed
    return Matrix(name, genes, samples, take, store.close, notes, advice=advice)


def _h5_index(table: Any, length: int) -> list[str]:
    node = table[table.attrs["_index"]]
    if not hasattr(node, "shape"):
        node = node["values"] if "values" in node else node["codes"]
    if node.shape != (length,):
        raise ValueError(f"{table.name} has {node.shape[0]} names for {length} entries")
    labels = node.parent["categories"][:][node[:]] if node.name.endswith("/codes") else node[:]
    return _labels(label.decode() if isinstance(label, bytes) else label for label in labels)


def read_mtx(path: Path, options: Options) -> Matrix:
    from scipy.io import mminfo, mmread

    name = str(path)
    try:
        rows, columns, entries, *_ = mminfo(path)
        _limits.check_shape(name, rows, columns)
        lines = _files.count_lines(path, _limits.MAX_TEXT_BYTES, _limits.MAX_CELLS)
        if entries > 2 * lines:  # a symmetric array stores half
            raise ValueError(f"it states {entries:,} values and has {lines:,} lines")
        _limits.check_memory(name, entries, 4)
        values = mmread(path, spmatrix=False)
    except InputError:
        raise
    except (ValueError, OverflowError, EOFError, OSError) as error:
        raise InputError(
            f"{name} is a truncated or damaged Matrix Market file ({error}). Copy it again."
        ) from error
    genes, gene_file = _mtx_labels(path, ("features", "genes", "rows"), (rows, columns))
    samples, sample_file = _mtx_labels(path, ("barcodes", "samples", "cols"), (columns, rows))
    notes = [f"Took the genes from {gene_file.name} and the samples from {sample_file.name}."]
    if (len(genes), len(samples)) != (rows, columns):
        if (len(samples), len(genes)) != (rows, columns):
            raise InputError(
                f"{name} is {rows:,} x {columns:,}, but {gene_file.name} has {len(genes):,} names "
                f"and {sample_file.name} has {len(samples):,}. Use the files written with it."
            )
        values = values.T
        notes.append(TRANSPOSED_NOTE)
    matrix = _from_array(name, values, genes, samples)
    matrix.notes = notes
    return matrix


def _mtx_labels(
    path: Path, words: tuple[str, ...], sizes: tuple[int, int]
) -> tuple[list[str], Path]:
    """The names in a file beside the matrix, such as `features.tsv.gz` or `x.mtx_rows`."""
    prefix = re.sub(r"(?i)[._-]?(matrix)?\.mtx.*$", "", path.name)
    ending = rf"({'|'.join(words)})(\.(tsv|txt|csv))?(\.gz)?"
    beside = sorted(path.parent.iterdir())
    for pattern in (rf"{re.escape(prefix)}(\.mtx)?[._-]?{ending}", ending):
        for file in beside:
            if re.fullmatch(pattern, file.name, re.IGNORECASE):
                _files.count_lines(file, _limits.MAX_SMALL_TABLE_BYTES, _limits.MAX_LABELS)
                lines = filter(str.strip, _files.read_lines(file, []))
                separator = "," if ".csv" in file.name.lower() else "\t"
                labels = [clean(line.partition(separator)[0]).strip('"') for line in lines]
                has_header = len(labels) not in sizes and len(labels) - 1 in sizes
                return labels[has_header:], file
    raise InputError(
        f"{path} has no names for its {words[1]}. Put {words[0]}.tsv or {words[1]}.tsv beside it, "
        "with one name on each line."
    )

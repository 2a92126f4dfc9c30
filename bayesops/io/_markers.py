"""Read lists of marker genes."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from bayesops._errors import InputError
from bayesops.io._columns import find_column, ignored_notes, split_header, unify_sources
from bayesops.io._counts import report
from bayesops.io._labels import counted, date_notes, listed
from bayesops.io._table import read_small_table

_GENE = (
    *("gene", "genes", "geneid", "genesymbol", "symbol", "genename", "marker", "markers"),
    *("markergene", "ensemblgeneid", "ensemblid"),
)
_SOURCE = ("source", "sources", "celltype", "cluster")


def read_markers(source: Any) -> pd.DataFrame:
    """Read marker genes from a file or DataFrame, or from a mapping of source to genes.

    Returns a table with the columns `gene` and `source`, and one row for each pair.
    `attrs["notes"]` says what was repaired.
    """
    if isinstance(source, Mapping):
        source = _from_mapping(source)
    name, rows, notes = read_small_table(source, "marker")
    header, body = split_header(name, rows, [_GENE, _SOURCE], notes)
    gene_at, source_at = find_column(name, header, _GENE), find_column(name, header, _SOURCE)
    if gene_at is None or source_at is None:
        raise InputError(
            f"{name} needs the columns 'gene' and 'source', and its header has {listed(header)}. "
            "Start it with the line 'gene,source', then list one marker on each line."
        )
    notes += ignored_notes(header, [gene_at, source_at])
    for number, cells in body:
        if not cells[gene_at] or not cells[source_at]:
            raise InputError(
                f"{name}, line {number}: the {'source' if cells[gene_at] else 'gene'} is missing. "
                "Fill it in, or delete the line."
            )
    spelling = unify_sources((cells[source_at] for _, cells in body), notes)
    pairs = dict.fromkeys((cells[gene_at], spelling[cells[source_at]]) for _, cells in body)
    if len(pairs) < len(body):
        notes.append(f"Left out {counted(len(body) - len(pairs), 'repeated row')}.")
    markers = pd.DataFrame(list(pairs), columns=["gene", "source"])
    if shared := markers["gene"][markers["gene"].duplicated()].unique().tolist():
        notes.append(f"More than one source lists {listed(shared)}.")
    notes += date_notes(markers["gene"].tolist())
    markers.attrs["notes"] = [f"Markers: {note}" for note in notes]
    report(markers.attrs["notes"])
    return markers


def _from_mapping(genes_of: Mapping[Any, Any]) -> pd.DataFrame:
    pairs = []
    for source, genes in genes_of.items():
        genes = list(genes) if pd.api.types.is_list_like(genes) else [genes]
        if not genes:
            raise InputError(f"The source {source!r} has no marker genes. List some, or remove it.")
        pairs += [(gene, source) for gene in genes]
    return pd.DataFrame(pairs, columns=["gene", "source"])

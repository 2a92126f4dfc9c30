"""Read lists of marker genes."""

from collections.abc import Iterable, Mapping

import pandas as pd

from bayesops import InputError
from bayesops._toolkit import listed
from bayesops.deconvolution.io import _columns
from bayesops.deconvolution.io._files import TableSource
from bayesops.deconvolution.io._labels import date_notes
from bayesops.deconvolution.io._notes import Note, counted, report

_GENE = (
    *("gene", "genes", "geneid", "genesymbol", "symbol", "genename", "marker", "markers"),
    *("markergene", "ensemblgeneid", "ensemblid"),
)
_SOURCE = ("source", "sources", "celltype", "cluster")


def read_markers(source: TableSource | Mapping[str, Iterable[str]]) -> pd.DataFrame:
    """Read marker genes from a file or DataFrame, or from a mapping of source to genes.

    Returns a table with the columns `gene` and `source`, and one row for each pair.
    `attrs["notes"]` says what was repaired.
    """
    if isinstance(source, Mapping):
        source = _from_mapping(source)
    table, header, body = _columns.read_columns(source, "marker", [_GENE, _SOURCE])
    name, notes = table.name, table.notes
    gene_at, source_at = (_columns.find_column(name, header, names) for names in (_GENE, _SOURCE))
    if gene_at is None or source_at is None:
        raise InputError(
            f"{name} needs the columns 'gene' and 'source', and its header has {listed(header)}. "
            "Start it with the line 'gene,source', then list one marker on each line."
        )
    notes += _columns.ignored_notes(header, [gene_at, source_at])
    for number, cells in body:
        if not cells[gene_at] or not cells[source_at]:
            raise InputError(
                f"{name}, line {number}: the {'source' if cells[gene_at] else 'gene'} is missing. "
                "Fill it in, or delete the line."
            )
    spelling = _columns.unify_sources((cells[source_at] for _, cells in body), notes)
    pairs = dict.fromkeys((cells[gene_at], spelling[cells[source_at]]) for _, cells in body)
    if len(pairs) < len(body):
        notes.append(Note(f"Left out {counted(len(body) - len(pairs), 'repeated row')}."))
    markers = pd.DataFrame(list(pairs), columns=["gene", "source"])
    if shared := markers["gene"][markers["gene"].duplicated()].unique().tolist():
        notes.append(Note(f"More than one source lists {listed(shared)}."))
    notes += date_notes(markers["gene"].tolist())
    markers.attrs["notes"] = [note.within("Markers: ") for note in notes]
    report(markers.attrs["notes"])
    return markers


def _from_mapping(genes_of: Mapping[str, Iterable[str]]) -> pd.DataFrame:
    pairs = []
    for source, given in genes_of.items():
        genes = list(given) if pd.api.types.is_list_like(given) else [given]
        if not genes:
            raise InputError(f"The source {source!r} has no marker genes. List some, or remove it.")
        pairs += [(gene, source) for gene in genes]
    return pd.DataFrame(pairs, columns=["gene", "source"])

"""Turn a matrix's rows into distinct genes: drop tallies, map transcripts, sum duplicates."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from bayesops._errors import InputError
from bayesops.io._labels import column_key, counted, date_notes, listed, match_genes
from bayesops.io._matrix import compact
from bayesops.io._table import read_small_table
from bayesops.io._values import is_summary_row

_TRANSCRIPT_HEADERS = ("transcript", "tx", "target", "ensembltranscript", "isoform")
_GENE_HEADERS = ("geneid", "ensemblgene", "genestable", "ensgene", "gene", "symbol")


@dataclass(frozen=True)
class GenePlan:
    """Which rows to keep, and the gene that each adds to."""

    genes: list[str]
    rows: np.ndarray
    targets: np.ndarray
    notes: list[str]

    def apply(self, values: np.ndarray) -> np.ndarray:
        if len(self.genes) == len(values):
            return values
        out = np.empty((len(self.genes), values.shape[1]), values.dtype, order="F")
        for sample in range(values.shape[1]):
            sums = np.bincount(self.targets, values[self.rows, sample], len(self.genes))
            if out.dtype != np.float64 and compact(sums).dtype != out.dtype:
                out = out.astype(np.float64)
            out[:, sample] = sums
        return out


def plan_genes(name: str, labels: list[str], tx2gene: Mapping[str, str] | None) -> GenePlan:
    rows = [at for at, label in enumerate(labels) if not is_summary_row(label)]
    if not rows:
        raise InputError(f"{name} has no genes. Give it one row for each, starting with its id.")
    notes = []
    if len(rows) < len(labels):
        dropped = [label or "(no id)" for label in labels if is_summary_row(label)]
        notes.append(f"Left out {counted(len(dropped), 'row')} naming no gene: {listed(dropped)}.")
    genes = [labels[at] for at in rows]
    notes += date_notes(genes)
    if tx2gene is not None:
        rows, genes = _map_transcripts(name, rows, genes, tx2gene, notes)
    elif genes[0].startswith(("ENST0", "ENSMUST0")):
        notes.append("The rows are transcripts. To sum them by gene, pass --tx2gene (tx2gene=).")

    targets, distinct = pd.factorize(np.array(genes, dtype=object))
    if tx2gene is None and len(distinct) < len(genes):
        repeated = [gene for gene, times in Counter(genes).items() if times > 1]
        notes.append(
            f"Summed the rows of {counted(len(repeated), 'duplicate gene id')}: {listed(repeated)}."
        )
    return GenePlan(list(distinct), np.array(rows), targets, notes)


def _map_transcripts(
    name: str, rows: list[int], ids: list[str], tx2gene: Mapping[str, str], notes: list[str]
) -> tuple[list[int], list[str]]:
    positions, matching = match_genes(ids, tx2gene)
    if positions.max() < 0:
        raise InputError(
            f"{name}: none of its ids ({listed(ids, 2)}) is a transcript of --tx2gene (tx2gene=), "
            f"which has {listed(tx2gene, 2)}. Use the table of the annotation that was "
            "quantified, with transcripts first and genes second."
        )
    targets = list(tx2gene.values())
    found = np.flatnonzero(positions >= 0)
    genes = [targets[positions[at]] for at in found]
    notes += matching
    notes.append(
        f"Summed {counted(len(genes), 'transcript')} into {counted(len(set(genes)), 'gene')}."
    )
    if lost := [ids[at] for at in np.flatnonzero(positions < 0)]:
        notes.append(
            f"Left out {len(lost):,} of {len(ids):,} transcripts for want of a gene: "
            f"{listed(lost, 3)}."
        )
    return [rows[at] for at in found], genes


def read_tx2gene(source: object) -> dict[str, str]:
    """Each transcript's gene, from a file, a DataFrame, a Series or a mapping."""
    if isinstance(source, Mapping | pd.Series):
        source = pd.DataFrame(list(source.items()), columns=["transcript", "gene"])
    name, rows, _ = read_small_table(source, "transcript")
    columns = (0, 1)
    for at, (_, cells) in enumerate(rows[:20]):
        # An id such as `tx1` has digits; a header has none.
        keys = [key if key.isalpha() else "" for key in map(column_key, cells)]
        transcripts = [i for i, key in enumerate(keys) if key.startswith(_TRANSCRIPT_HEADERS)]
        genes = [i for word in _GENE_HEADERS for i, key in enumerate(keys) if key.startswith(word)]
        if transcripts and genes:
            rows = rows[at + 1 :]
            shift = int(bool(rows) and all(len(row) > len(cells) for _, row in rows[:20]))
            columns = (transcripts[0] + shift, genes[0] + shift)  # past R's row names
            break
    else:
        rows = rows[isinstance(source, pd.DataFrame) :]

    table: dict[str, str] = {}
    for number, cells in rows:
        if len(cells) > max(columns) and all(cells[column] for column in columns):
            transcript, gene = (cells[column] for column in columns)
            if table.setdefault(transcript, gene) != gene:
                raise InputError(
                    f"{name}, line {number}: transcript {transcript!r} belongs to both "
                    f"{table[transcript]!r} and {gene!r}. Give each transcript one gene, in the "
                    "columns 'transcript' and 'gene'."
                )
    if not table:
        raise InputError(
            f"{name} maps no transcript. It needs the columns 'transcript' and 'gene'."
        )
    return table

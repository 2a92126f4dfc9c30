"""Turn a matrix's rows into distinct genes: drop totals, map transcripts, sum duplicates."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from bayesops import InputError
from bayesops._toolkit import listed
from bayesops.deconvolution.io._columns import read_small_table
from bayesops.deconvolution.io._files import TableSource
from bayesops.deconvolution.io._labels import column_key, date_notes, is_summary_row, match_ids
from bayesops.deconvolution.io._matrix import Matrix, compact
from bayesops.deconvolution.io._notes import Note, counted, left_out

_TRANSCRIPT_HEADERS = ("transcript", "tx", "target", "ensembltranscript", "isoform")
_GENE_HEADERS = ("geneid", "ensemblgene", "genestable", "ensgene", "gene", "symbol")


@dataclass(frozen=True)
class GenePlan:
    """Which rows to keep, and the gene that each adds to."""

    genes: list[str]
    rows: np.ndarray
    targets: np.ndarray
    notes: list[Note]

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


def gene_rows(matrix: Matrix) -> tuple[np.ndarray, list[Note]]:
    """The rows whose labels name genes."""
    labels = matrix.genes
    summaries = [at for at, label in enumerate(labels) if is_summary_row(label)]
    rows = np.delete(np.arange(len(labels)), [*summaries, *matrix.not_genes])
    if not len(rows):
        raise InputError(f"{matrix.name} has no genes. Give each a row that starts with its id.")
    return rows, [
        *left_out([labels[at] or "(no id)" for at in summaries], "row", "naming no gene"),
        *left_out([labels[at] for at in matrix.not_genes], "feature", "other than Gene Expression"),
    ]


def plan_genes(matrix: Matrix, rows: np.ndarray, tx2gene: Mapping[str, str] | None) -> GenePlan:
    genes = [matrix.genes[at] for at in rows.tolist()]
    notes = date_notes(genes)
    if tx2gene is not None:
        found, genes = _map_transcripts(matrix.name, genes, tx2gene, notes)
        rows = rows[found]
    elif genes[0].startswith(("ENST0", "ENSMUST0")):
        text = "The rows are transcripts. To sum them by gene, pass --tx2gene (tx2gene=)."
        notes.append(Note(text))

    targets, distinct = pd.factorize(np.array(genes, dtype=object))
    if tx2gene is None and len(distinct) < len(genes):
        repeated = [gene for gene, times in Counter(genes).items() if times > 1]
        text = f"Summed the rows of {counted(len(repeated), 'duplicate gene id')}"
        notes.append(Note(f"{text}: {listed(repeated)}.", "duplicate_genes", repeated[:100]))
    return GenePlan(list(distinct), rows, targets, notes)


def _map_transcripts(
    name: str, ids: list[str], tx2gene: Mapping[str, str], notes: list[Note]
) -> tuple[np.ndarray, list[str]]:
    """Which of the ids have a gene, and those genes."""
    positions, matching = match_ids(ids, list(tx2gene))
    if positions.max() < 0:
        if np.mean(match_ids(ids, list(tx2gene.values()))[0] >= 0) > 0.5:
            notes.append(Note("The rows are genes already, so --tx2gene (tx2gene=) was not used."))
            return np.arange(len(ids)), ids
        raise InputError(
            f"{name}: none of its ids ({listed(ids, 2)}) is a transcript of --tx2gene (tx2gene=), "
            f"which has {listed(tx2gene, 2)}. Use the table of the annotation that was "
            "quantified, with transcripts first and genes second."
        )
    targets = list(tx2gene.values())
    found = np.flatnonzero(positions >= 0)
    genes = [targets[positions[at]] for at in found]
    summed = f"Summed {counted(len(genes), 'transcript')} into {counted(len(set(genes)), 'gene')}."
    notes += [*matching, Note(summed)]
    if lost := [ids[at] for at in np.flatnonzero(positions < 0)]:
        text = f"Left out {len(lost):,} of {len(ids):,} transcripts for want of a gene"
        notes.append(Note(f"{text}: {listed(lost, 3)}."))
    return found, genes


def read_tx2gene(source: TableSource | Mapping[str, str] | pd.Series) -> dict[str, str]:
    """Each transcript's gene, from a file, a DataFrame, a Series or a mapping."""
    if isinstance(source, Mapping | pd.Series):
        source = pd.DataFrame(list(source.items()), columns=["transcript", "gene"])
    file, rows = read_small_table(source, "transcript", [_TRANSCRIPT_HEADERS, _GENE_HEADERS])
    name, columns = file.name, (0, 1)
    for at, (_, cells) in enumerate(rows[:20]):
        # An id such as `tx1` has digits; a header has none.
        keys = [key if key.isalpha() else "" for key in map(column_key, cells)]
        transcripts = [i for i, key in enumerate(keys) if key.startswith(_TRANSCRIPT_HEADERS)]
        genes = [i for word in _GENE_HEADERS for i, key in enumerate(keys) if key.startswith(word)]
        if transcripts and genes:
            rows = rows[at + 1 :]
            has_r_row_names = rows and all(len(row) > len(cells) for _, row in rows[:20])
            shift = 1 if has_r_row_names else 0
            columns = (transcripts[0] + shift, genes[0] + shift)
            break
    else:
        if isinstance(source, pd.DataFrame):
            rows = rows[1:]  # its header, which names neither column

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

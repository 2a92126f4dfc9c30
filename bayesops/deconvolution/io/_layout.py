"""Work out from a count table's first rows where its header, gene ids and samples are."""

import re
from collections import deque
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from bayesops import InputError
from bayesops._toolkit import listed
from bayesops.deconvolution.io._header import (
    cell_at,
    is_annotation,
    mostly_numbers,
    no_gene_ids,
    split_header,
    usual_width,
)
from bayesops.deconvolution.io._id_column import (
    cannot_be_ids,
    columns_named_as_ids,
    find_id_column,
    refuse_a_sample_as_ids,
    starts_with_row_numbers,
)
from bayesops.deconvolution.io._labels import are_genes, column_key, is_bam
from bayesops.deconvolution.io._notes import Note, counted, left_out
from bayesops.deconvolution.io._numbers import is_gap, is_number
from bayesops.deconvolution.io._table import Cells, Table, split

STRANDS = ("unstranded", "forward", "reverse")
STAR_SUMMARY_ROWS = ("N_unmapped", "N_multimapping", "N_noFeature")

_ESTIMATED_COUNTS = ("numreads", "estcounts", "expectedcount")
_PLAIN_COUNTS = {"count", "counts", "rawcount", "rawcounts", "readcount", "readcounts", "reads"}
_NORMALIZED = re.compile(r"(tpm|cpm|[fr]pkm(uq)?)(unstranded)?|scaledestimate|normali[sz]edcounts?")
_UNIT = r"(tpm|cpm|[fr]pkm|(?<!non.)(?<!not.)(?<!un.)normali[sz]ed([ _.]counts?)?)"
_FEATURECOUNTS_START = ["geneid", "chr", "start", "end", "strand", "length"]
_GDC_STRANDS = ("unstranded", "strandedfirst", "strandedsecond")


class _GctSizes(NamedTuple):
    """What the second line of a GCT file states. Version 1.2 has only the first two."""

    genes: int
    samples: int
    gene_annotations: int | None = None
    sample_annotations: int = 0


@dataclass
class Layout:
    """What each part of a count table is."""

    first_line: int  # of the data
    width: int
    id_column: int
    columns: list[int] = field(default_factory=list)  # those to read
    samples: list[str] = field(default_factory=list)  # none if the file's name must name them
    numeric: list[int] = field(default_factory=list)  # all columns of numbers, for the decimal mark
    by_strand: bool = False  # the three columns are one sample's strands
    known_counts: bool = False  # the format says that these are counts
    normalized: str = ""  # the header that says that they are not
    numeric_ids: bool = False
    stated_rows: int | None = None
    notes: list[Note] = field(default_factory=list)


def find_layout(table: Table) -> Layout:
    """Lay out a table from its first rows."""
    sizes, rows = _without_gct_preamble(table)
    if not rows:
        raise InputError(f"{table.name} is empty. Export or download it again.")
    filled = [cells for _, cells in rows if sum(map(bool, cells)) > 1 and not table.header_is_first]
    margin = min((next(at for at, cell in enumerate(row) if cell) for row in filled), default=0)
    layout = _lay_out(table, [(n, cells[margin:]) for n, cells in rows if cells[margin:]], sizes)
    layout.width += margin  # a spreadsheet's table may start some columns in
    layout.id_column += margin
    layout.columns = [column + margin for column in layout.columns]
    layout.numeric = [column + margin for column in layout.numeric]
    return layout


def _lay_out(table: Table, rows: list[Cells], sizes: _GctSizes | None) -> Layout:
    name = table.name
    _refuse_a_sample_sheet(name, rows[0][1])
    known = table.header_is_first and rows[0][0] == 1 and len(rows) > 1
    header, body, notes = (rows[0][1], rows[1:], []) if known else split_header(name, rows)
    width = max(len(header), usual_width(body))
    cells = [[cell_at(row, column) for _, row in body] for column in range(width)]
    numeric = [column for column in range(width) if mostly_numbers(cells[column])]
    if not header:
        return _headerless(table, body, width, numeric, notes)

    header = header + [""] * (width - len(header))
    keys = [column_key(cell) for cell in header]
    if are_genes(header):  # transposed: GC and CPM are then genes
        keys[1:] = ["other" if key else "" for key in keys[1:]]
    is_from_quantifier = any(key in keys for key in (*_ESTIMATED_COUNTS, "strandedfirst"))
    named = columns_named_as_ids(keys) if is_from_quantifier else []
    id_column = named[0] if named else find_id_column(table, keys, cells, numeric)
    if id_column == 0 and 0 in numeric:
        refuse_a_sample_as_ids(name, header, cells, numeric)
    layout = Layout(body[0][0], width, id_column, notes=notes, numeric_ids=id_column in numeric)
    layout.numeric = [column for column in numeric if column != id_column]
    if not _choose_quantifier_columns(layout, keys, cells):
        # An empty column with a name is a sample whose counts may be further down.
        seen_to_the_end = not all(map(any, cells)) and not table.peek(rows[-1][0])
        numbers = set(numeric)
        for column in range(_first_sample(header, keys, cells, id_column, sizes), width):
            blank = not any(cells[column]) and (seen_to_the_end or not header[column])
            is_count = column in numbers or all(map(is_gap, cells[column]))
            if column != id_column and is_count and not blank and not is_annotation(keys[column]):
                layout.columns.append(column)
        _name_samples(name, layout, header, keys)

    used = {id_column, *layout.columns}
    dropped = [header[at] for at in range(width) if at not in used and header[at]]
    notes += left_out(dropped, "column", "of other data")
    if sizes:
        layout.stated_rows = sizes.genes
        if sizes.samples != len(layout.columns):
            raise InputError(
                f"{name} states {counted(sizes.samples, 'sample')} on its second line and holds "
                f"{len(layout.columns)}. Correct that line, or export the file again."
            )
    return layout


def _refuse_a_sample_sheet(name: str, first_row: list[str]) -> None:
    keys = [column_key(cell) for cell in first_row[:3]]
    are_fractions = all(key.startswith(("estimate", "known")) for key in keys[2:])
    if keys[:2] == ["sample", "source"] and are_fractions:
        raise InputError(f"{name} is a sample sheet, not counts. Pass it as --samples (samples=).")


def _first_sample(
    header: list[str],
    keys: list[str],
    cells: list[list[str]],
    id_column: int,
    sizes: _GctSizes | None,
) -> int:
    """The first column that may be a sample."""
    fixed = len(_FEATURECOUNTS_START)
    if keys[:fixed] == _FEATURECOUNTS_START:
        # featureCounts puts --extraAttributes before the alignments. Unlike counts, they are
        # never zero.
        bam = next((at for at, cell in enumerate(header) if is_bam(cell)), fixed)
        return next((at for at in range(fixed, bam) if "0" in cells[at]), bam)
    if sizes and sizes.gene_annotations is not None:
        return 1 + sizes.gene_annotations
    return 1 if id_column == 1 and starts_with_row_numbers(keys, cells) else 0


def _without_gct_preamble(table: Table) -> tuple[_GctSizes | None, list[Cells]]:
    """The sizes that a GCT file states, and its rows without those and its sample annotations."""
    rows = table.peek()
    for at in range(min(5, len(rows) - 2)):
        version, stated = rows[at][1], rows[at + 1][1]
        is_gct = version in (["#1.2"], ["#1.3"]) and len(stated) in (2, 4)
        if is_gct and all(size.isdecimal() for size in stated):
            sizes = _GctSizes(*map(int, stated))
            below = (number for number, row in table.rows() if row.strip())
            last = next(islice(below, at + 2 + sizes.sample_annotations, None), rows[-1][0])
            return sizes, [rows[at + 2], *table.peek(last)]
    return None, rows


def _headerless(
    table: Table, body: list[Cells], width: int, numeric: list[int], notes: list[Note]
) -> Layout:
    first = body[0][0]
    if width == 4 and any(cells[0] in STAR_SUMMARY_ROWS for _, cells in body):
        layout = Layout(first, width, 0, columns=[1, 2, 3], numeric=[1, 2, 3], notes=notes)
        layout.by_strand = layout.known_counts = True
        return layout
    columns = [column for column in numeric if column]
    if len(columns) > 1:
        # HTSeq gives each alignment a column, and ends with its counters (`__no_feature`
        # and so on) in just those columns.
        last = split(deque((row for _, row in table.rows() if row.strip()), maxlen=1)[0]) or [""]
        columns = [
            at for at in columns if last[0].startswith("__") and is_number(cell_at(last, at))
        ]
    if columns[-1:] == [width - 1]:
        ids = [cells[0] for _, cells in body]
        if 0 in numeric and cannot_be_ids(ids):
            raise no_gene_ids(table.name, ids)
        if between := width - 1 - len(columns):
            text = f"Left out {counted(between, 'column')} between the ids and the counts."
            notes.append(Note(text))
        return Layout(first, width, 0, columns=columns, numeric=columns, notes=notes)
    raise InputError(
        f"{table.name}, line {first}: expected a header and found {listed(body[0][1])}. Start the "
        "table with a line that reads 'gene' and then the name of each sample."
    )


def _choose_quantifier_columns(layout: Layout, keys: list[str], cells: list[list[str]]) -> bool:
    """Pick the counts of salmon, kallisto, RSEM or the GDC, if the header is one of theirs."""
    estimated = [at for at, key in enumerate(keys) if key in _ESTIMATED_COUNTS]
    numbers = [at for at in layout.numeric if not is_annotation(keys[at])]
    whole = [at for at in numbers if not re.search(r"[.,]\d*[1-9]|e-", " ".join(cells[at]))]
    if not estimated and len(numbers) > len(whole) == 1 and "count" in keys[whole[0]]:
        # One sample's count, beside fractions that are derived from it.
        estimated = [at for at in whole if keys[at] in _PLAIN_COUNTS]
    if all(key in keys for key in _GDC_STRANDS):
        layout.columns = [keys.index(key) for key in _GDC_STRANDS]
        layout.by_strand = True
    elif len(estimated) == 1:
        layout.columns = estimated
    layout.known_counts = bool(layout.columns)
    return layout.known_counts


def _name_samples(name: str, layout: Layout, header: list[str], keys: list[str]) -> None:
    # Tables from sequencing services put `S1_count` beside `S1_FPKM`.
    scaled = {
        at
        for at in layout.columns
        if _NORMALIZED.fullmatch(keys[at])
        or re.search(rf"(?i)^{_UNIT}[\W_]|[\W_]{_UNIT}\W?$", header[at])
    }
    if len(scaled) < len(layout.columns):
        layout.columns = [at for at in layout.columns if at not in scaled]
    elif scaled:
        layout.normalized = header[layout.columns[0]]
    if not layout.columns:
        raise InputError(
            f"{name} has no column of counts among {listed(header, 8)}. "
            "Give each sample a column of numbers."
        )
    if len(layout.columns) == 1:
        key = keys[layout.columns[0]]
        if not header[layout.columns[0]] or key in _PLAIN_COUNTS or _NORMALIZED.fullmatch(key):
            return
    if unnamed := [at for at in layout.columns if not header[at]]:
        raise InputError(
            f"{name}: column {unnamed[0] + 1} holds numbers but has no name in the header. "
            "Name its sample, or delete the column."
        )
    layout.samples = [header[at] for at in layout.columns]

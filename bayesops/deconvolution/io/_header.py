"""Find a count table's header among its first rows, and know the headers that are no samples."""

import re
from collections import Counter
from collections.abc import Sequence

from bayesops import InputError
from bayesops._toolkit import listed
from bayesops.deconvolution.io._labels import column_key, is_ensembl
from bayesops.deconvolution.io._notes import Note
from bayesops.deconvolution.io._numbers import is_gap, is_number
from bayesops.deconvolution.io._table import Cells, skipped_notes

# Headers, as `column_key` spells them. Ids are in order of preference.
ID_COLUMNS = """transcriptid targetid geneid geneids ensemblgeneid ensemblid ensembl ensg featureid
    name gene genes feature id genesymbol symbol hgncsymbol hugosymbol genename externalgenename
    entrezgeneid entrezid entrez entrezgene ncbigeneid hgncid transcript txid rownames""".split()  # noqa: SIM905
ANNOTATION = re.compile(
    r"chr|chrom|chromosome(name)?|seqnames?|strand|(gene|transcript)version|gc(content)?|percentgc"
    r"|((gene|tx)?(start|end|stop)(position)?|width|(gene|transcript|exon|eff|effective)?length)"
    r"(in)?(bp|kb|nt)?|(gene)?(description|type|biotype)|transcriptids|notes?|comments?"
    r"|(grand|row)?(total|sum)(counts?|reads)?|(base|row)?mean|average"
    r"|log2?f(c|oldchange)|lfcse|stat|pval(ue)?|padj|fdr|coverage"
)


def is_annotation(header: str) -> bool:
    """Whether the column describes the genes, as their ids or their lengths do."""
    key = column_key(header)
    return key in ID_COLUMNS or ANNOTATION.fullmatch(key) is not None


def no_gene_ids(name: str, first_column: Sequence[str]) -> InputError:
    content = f"holds {listed(first_column)}" if any(first_column) else "is empty"
    return InputError(
        f"{name} has no gene ids: its first column {content}. "
        "Put the ids there, under the header 'gene'."
    )


def cell_at(cells: Sequence[str], column: int) -> str:
    return cells[column] if column < len(cells) else ""


def usual_width(rows: Sequence[Cells]) -> int:
    widths = Counter(len(cells) for _, cells in rows[len(rows) // 2 :])
    overall = Counter(len(cells) for _, cells in rows)
    return max(widths, key=lambda width: (widths[width], overall[width], width))


def mostly_numbers(cells: Sequence[str]) -> bool:
    if "".join(cells).isdecimal():
        return True
    filled = [cell for cell in cells if not is_gap(cell)]
    return bool(filled) and 2 * sum(map(is_number, filled)) >= len(filled)


def split_header(name: str, rows: list[Cells]) -> tuple[list[str], list[Cells], list[Note]]:
    """The header (empty if there is none), the rows of data, and notes on what lies between."""
    width = usual_width(rows)
    tail = [cells for _, cells in rows[len(rows) // 2 :]]
    numeric = [at for at in range(width) if mostly_numbers([cell_at(row, at) for row in tail])]
    count_columns = [at for at in numeric if at] or numeric

    def is_data(cells: list[str]) -> bool:
        if not cells[0] or cells[0].startswith("#") or column_key(cells[0]) in ID_COLUMNS:
            return False
        if len(cells) <= count_columns[-1]:
            return False
        return mostly_numbers([cells[at] for at in count_columns])

    start = next((at for at, row in enumerate(rows) if count_columns and is_data(row[1])), None)
    if start is None and count_columns and not any(cells[0] for cells in tail):
        raise no_gene_ids(name, [])
    if start is None or width < 2:
        raise InputError(
            f"{name} has no rows of counts; line {rows[-1][0]} reads {listed(rows[-1][1])}. "
            "A count table has a column of gene ids and a column of numbers for each sample."
        )

    def rank(at: int) -> tuple[bool, bool, int, int]:
        """A header is no comment, has familiar and distinct names, and lies near the data."""
        cells = rows[at][1]
        names = [cell for cell in cells[1:] if cell]
        distinct = len(set(names)) == len(names) >= len(count_columns) - 1
        known = sum(map(is_annotation, cells))
        # Under a lone sample's header, a row of text is a bad value and not a second header.
        place = at if len(count_columns) > 1 else -at
        return not cells[0].startswith("#"), known > 0, distinct, place

    candidates = [at for at in range(start) if _may_be_header(rows[at][1], width, count_columns)]
    if candidates:
        at = max(candidates, key=rank)
    elif _names_samples(rows[start][1], count_columns) and start + 1 < len(rows):
        at = start
    else:
        while start and _may_be_gene(rows[start - 1][1], width):
            start -= 1  # a bad first value is an error, not a title
        return [], rows[start:], skipped_notes(rows[:start])

    header, first = list(rows[at][1]), at + 1
    while first < start and _describes_columns(rows[first][1], count_columns):
        first += 1
    notes = skipped_notes(rows[:at] + rows[at + 1 : first])
    if len(header) == width - 1 and header[0] and column_key(header[0]) not in ID_COLUMNS:
        header.insert(0, "")  # R writes no header above its row names
    return header, rows[first:], notes


def _may_be_gene(cells: list[str], width: int) -> bool:
    if is_ensembl(cells[0]) or cells[0].startswith("N_"):
        return True
    return len(cells) == width and cells[0][:1].isalnum() and " " not in cells[0]


def _may_be_header(cells: list[str], width: int, count_columns: list[int]) -> bool:
    if len(cells) < width - 1 or (is_ensembl(cells[0]) and len(count_columns) == 1):
        return False
    if cells[0].startswith("#"):
        return len(cells) >= width and " " not in cells[0].lstrip("# ")
    if len(cells) == 1:  # a title, unless it is R's header for one sample
        return " " not in cells[0] and not is_annotation(cells[0])
    names = sum(map(_is_word, cells[1:]))
    return names > 0 and 2 * names >= len(count_columns) - 1


def _is_word(cell: str) -> bool:
    return not is_gap(cell) and not re.fullmatch(r"#[A-Z/0]+[!?]", cell)  # as in #DIV/0!


def _names_samples(cells: list[str], count_columns: list[int]) -> bool:
    """Whether a first row of numbers is a header, as in `probe,001,002`."""
    names = [cells[at] for at in count_columns]
    if is_ensembl(cells[0]) or cells[0].startswith(("N_", "__")):
        return False
    if any(re.fullmatch(r"0\d+", name) for name in names):
        return True
    if len(names) > 1 and not all(is_number(name) or is_gap(name) for name in names):
        return True
    return re.fullmatch(r"(?i)\D*(gene|sample|probe|symbol|name|\bid|_id)\D*", cells[0]) is not None


def _describes_columns(cells: list[str], count_columns: list[int]) -> bool:
    """Whether a row under the header holds units or groups, and so cannot be a gene."""
    entries = [cell_at(cells, at) for at in count_columns]
    if any(map(is_number, entries)):
        return False
    return not cells[0] or (len(entries) > 1 and all(map(_is_word, entries)))

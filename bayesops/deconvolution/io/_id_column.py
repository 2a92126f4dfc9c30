"""Find a count table's column of gene ids. A column of numbers may hold Entrez ids, or a sample.

`columns` holds the first cells of each column, and `numeric` says which are mostly numbers.
"""

import re
from collections.abc import Sequence

import pandas as pd

from bayesops import InputError
from bayesops._toolkit import listed
from bayesops.deconvolution.io._header import ANNOTATION, ID_COLUMNS, no_gene_ids
from bayesops.deconvolution.io._labels import are_genes, column_key, is_ensembl
from bayesops.deconvolution.io._numbers import is_gap, parse_number
from bayesops.deconvolution.io._table import Table

_ROW_NUMBER_HEADERS = ("", "x", "unnamed0", "index", "no", "id")
_ID_WORDS = re.compile(
    r"(?i:gene|entrez|ncbi|probe|feature|locus|transcript|sample|patient)"
    r"|(?i:(?<![a-z])id(?![a-z]))|[a-z]I[Dd]$|^\.\.\.1$"  # readr's name for a blank header
)
_FEWEST_ROWS_TO_JUDGE = 20  # in fewer, ids could follow the samples by chance
_LEAST_DISTINCT_SHARE = 0.8  # a few ids may repeat, but low counts repeat all the time
# Samples rise and fall together from gene to gene, and ids do not follow them.
_MOST_RANK_CORRELATION = 0.5
_COLUMNS_TO_COMPARE = 10  # samples are alike, so more would only take longer


def find_id_column(
    table: Table, keys: list[str], columns: list[list[str]], numeric: list[int]
) -> int:
    """The first column, unless it plainly holds something else. `keys` are the headers' keys."""
    named, first, numbers = columns_named_as_ids(keys), columns[0], set(numeric)
    unfit = ANNOTATION.fullmatch(keys[0]) is not None or not any(first)
    texts = [at for at, column in enumerate(columns) if at not in numbers and any(column)]
    if 0 in numbers and 1 in named + texts and starts_with_row_numbers(keys, columns):
        return 1
    if 0 in numbers and keys[0] not in ID_COLUMNS:
        last = len(keys) - 1
        ids_come_last = (texts == [last] or last in named) and 1 not in set(named) - {last}
        if keys[0] and ids_come_last:
            return named[0] if named else last
        unfit |= cannot_be_ids(first)
    is_frame_index = table.header_is_first and any(first)
    if unfit and not named and not is_frame_index:
        raise no_gene_ids(table.name, first)
    return named[0] if unfit and named else 0


def columns_named_as_ids(keys: list[str]) -> list[int]:
    """The best comes first."""
    return [keys.index(key) for key in ID_COLUMNS if key in keys]


def starts_with_row_numbers(keys: list[str], columns: list[list[str]]) -> bool:
    """Whether a first column of numbers only counts the rows, and holds no Entrez ids."""
    has_usual_header = keys[0] in _ROW_NUMBER_HEADERS
    if has_usual_header and (keys[1] in ("gene", "geneid") or is_ensembl(columns[1][0])):
        return True  # filtering leaves gaps in row numbers
    return _counts_up(columns[0]) and (has_usual_header or keys[0] not in ID_COLUMNS)


def refuse_a_sample_as_ids(
    name: str, header: list[str], columns: list[list[str]], numeric: list[int]
) -> None:
    """A first column of numbers holds ids only if its header or its values show that."""
    key, first = column_key(header[0]), columns[0]
    if key in (*ID_COLUMNS, *_ROW_NUMBER_HEADERS) or _names_ids(header) or _counts_up(first):
        return
    if are_genes(header):  # transposed, so the column holds the samples' names or the first gene
        if is_ensembl(header[0]):
            raise InputError(
                f"{name} has genes in its columns, and no column of sample names. Put the names "
                "first, under the header 'sample'."
            )
    elif not _behaves_like_ids(first, [columns[at] for at in numeric[1:]]):
        raise InputError(
            f"{name} seems to have no gene ids: its first column, {header[0]!r}, holds numbers "
            f"that could be counts ({listed(first, 3)}). Add a first column of ids under the "
            "header 'gene'. If those numbers are the ids, change their header to 'gene'."
        )


def _counts_up(cells: list[str]) -> bool:
    return any(cells == [str(start + row) for row in range(len(cells))] for start in (0, 1))


def _names_ids(header: Sequence[str]) -> bool:
    """Whether the first header speaks of ids, as `NCBI id` does, and the others do not."""
    first, *others = map(_ID_WORDS.search, header)
    if first is None:
        return False
    alike = sum(other is not None and other[0] == first[0] for other in others)
    return 2 * alike < len(others)


def cannot_be_ids(cells: Sequence[str]) -> bool:
    """Whether a column of numbers has too many repeats or fractions to hold ids."""
    fractions = sum(re.search(r"\.\d*[1-9]$", cell) is not None for cell in cells)
    return len(set(cells)) < _LEAST_DISTINCT_SHARE * len(cells) or 2 * fractions > len(cells)


def _behaves_like_ids(cells: Sequence[str], samples: Sequence[Sequence[str]]) -> bool:
    """Whether the values alone show that a column holds ids. A few rows cannot show that."""
    filled = [cell for cell in cells if not is_gap(cell)]
    if len(filled) < _FEWEST_ROWS_TO_JUDGE or "0" in filled or cannot_be_ids(filled):
        return False
    columns = [cells, *samples[:_COLUMNS_TO_COMPARE]]
    ranks = pd.DataFrame([map(_number, column) for column in columns], dtype=float).T.rank()
    correlations = ranks.corr().iloc[0, 1:].dropna()
    return correlations.empty or correlations.median() <= _MOST_RANK_CORRELATION


def _number(cell: str) -> float | None:
    """The decimal mark is not known yet, and a wrong guess hardly changes the ranks."""
    value = parse_number(cell, ".")
    return parse_number(cell, ",") if value is None else value

"""Human genes by symbol, Ensembl id or Entrez id. scripts/build_human_genes.py makes the table."""

import re
from collections.abc import Iterable
from functools import cache
from importlib.resources import files

import numpy as np
import pandas as pd

_ENSEMBL_VERSION = re.compile(r"^(ENSG\d+)\.\d+(?:_\d+)?$")


@cache
def _table() -> pd.DataFrame:
    with files(__package__).joinpath("human_genes.tsv.xz").open("rb") as file:
        table = pd.read_csv(file, sep="\t", dtype=str, compression="xz")
    return table.astype({"length": float})


@cache
def _rows() -> dict[str, int]:
    """Each name's row. Case matters, since `Cd3e` is a gene of the mouse."""
    rows: dict[str, int] = {}
    for column in ("former_symbol", "symbol", "entrez", "ensembl"):
        for row, name in _table()[column].dropna().items():
            rows |= dict.fromkeys((name, name.upper(), name.replace("-", ".")), row)
    return rows


def _are_entrez_ids(labels: list[str]) -> bool:
    """Numbers may also count the rows, or be symbols that a spreadsheet took for dates."""
    numbers = [int(label) for label in labels if label.isascii() and label.isdigit()]
    if 2 * len(numbers) <= len(labels):
        return False
    are_row_numbers = len(numbers) > 1 and min(numbers) <= 1 and max(numbers) <= len(numbers)
    return not are_row_numbers


def human_rows(genes: Iterable[str]) -> np.ndarray:
    """A number for each gene, which all its ids share; -1 if it is no known human gene."""
    labels = [str(gene).partition("|")[0] for gene in genes]
    rows, with_numbers = _rows(), _are_entrez_ids(labels)
    found = [
        rows.get(_ENSEMBL_VERSION.sub(r"\1", label), -1)
        if with_numbers or not label.isdigit()
        else -1
        for label in labels
    ]
    return np.array(found, dtype=np.intp)


def annotate_genes(genes: Iterable[str]) -> pd.DataFrame:
    """What is known of each human gene, with gaps for any other id.

    The index is `genes`. The columns are ensembl, entrez, symbol, former_symbol, chromosome, and
    length: that of the exons in bases, for protein-coding genes.
    """
    labels = pd.Index(list(genes))
    return _table().reindex(human_rows(labels)).set_axis(labels)


def gene_symbols(genes: Iterable[str]) -> list[str]:
    """For display: a symbol in place of each Ensembl or Entrez id. Other names stay as they are."""
    symbols = annotate_genes(genes)["symbol"]
    return [
        symbol if isinstance(symbol, str) and re.match(r"ENSG\d|\d+$", gene) else gene
        for gene, symbol in zip(map(str, symbols.index), symbols, strict=True)
    ]

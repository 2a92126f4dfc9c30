"""Build bayesops/deconvolution/io/human_genes.tsv.xz, the table that links the ids of human genes.

    python scripts/build_human_genes.py org.Hs.eg.sqlite human_genes.csv.gz

The first file comes with Bioconductor's org.Hs.eg.db 3.16 (Debian's r-bioc-org.hs.eg.db), and holds
NCBI Gene as of September 2022. The second is an older Ensembl GRCh38 annotation of the
protein-coding genes, with the columns ensembl, symbol, entrez, chromosome and length (of the
exons). It supplies the lengths, and the symbols that older pipelines still write.
"""

import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import pandas as pd

TABLE = Path(__file__).parents[1] / "bayesops/deconvolution/io/human_genes.tsv.xz"
COLUMNS = ["ensembl", "entrez", "symbol", "former_symbol", "chromosome", "length"]
# NCBI's type "other" holds the segments of antibodies and T cell receptors.
QUERY = """
    select ensembl_id as ensembl, gene_id as entrez, symbol, min(chromosome) as chromosome
    from genes join gene_info using (_id) join ensembl using (_id) join genetype using (_id)
    left join chromosomes using (_id)
    where gene_type in ('protein-coding', 'other')
        or (gene_type = 'ncRNA' and symbol not like 'LOC%' and symbol not like 'MIR%')
    group by ensembl_id, gene_id
"""


def build(ncbi_file: str, ensembl_file: str) -> pd.DataFrame:
    with closing(sqlite3.connect(f"file:{ncbi_file}?mode=ro", uri=True)) as database:
        ncbi = pd.read_sql(QUERY, database)
    older = pd.read_csv(ensembl_file, dtype=str)
    genes = ncbi.merge(older, "outer", "ensembl", suffixes=("", "_older"))
    for name in ("entrez", "symbol", "chromosome"):
        genes[name] = genes[name].fillna(genes[f"{name}_older"])
    # Where ids do not pair one to one, the pair that both sources have wins, and then one on
    # the primary assembly. That drops alternative haplotypes and read-through genes.
    faults = {  # from the gravest
        "not_in_ncbi": ~genes["ensembl"].isin(ncbi["ensembl"]),
        "not_in_ensembl": genes["symbol_older"].isna(),
        "other_entrez_id": genes["entrez"] != genes["entrez_older"],
        "other_symbol": genes["symbol"] != genes["symbol_older"],
    }
    genes = genes.assign(**faults).sort_values([*faults, "ensembl", "entrez"])
    for name in ("ensembl", "symbol", "entrez"):
        genes = genes[genes[name].isna() | ~genes[name].duplicated()]
    former = genes["symbol_older"]
    genes["former_symbol"] = former.mask(former.isin(genes["symbol"]) | former.duplicated(False))
    return genes.sort_values("ensembl")[COLUMNS]


if __name__ == "__main__":
    build(*sys.argv[1:]).to_csv(TABLE, sep="\t", index=False, lineterminator="\n")

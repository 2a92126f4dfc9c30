"""The built-in human markers: model-labelled from general knowledge, not fitted to any data."""

import pandas as pd

from bayesops import io

# Leukocytes of all kinds; then fibroblasts, smooth muscle and endothelium.
_HUMAN = {
    "immune": {
        "PTPRC": "ENSG00000081237",
        "CD53": "ENSG00000143119",
        "LAPTM5": "ENSG00000162511",
        "CD37": "ENSG00000104894",
        "CD48": "ENSG00000117091",
        "LCP2": "ENSG00000043462",
        "DOCK2": "ENSG00000134516",
        "NCKAP1L": "ENSG00000123338",
        "IL10RA": "ENSG00000110324",
        "EVI2B": "ENSG00000185862",
        "ITGB2": "ENSG00000160255",
        "CD2": "ENSG00000116824",
        "CD3E": "ENSG00000198851",
        "CD4": "ENSG00000010610",
        "TYROBP": "ENSG00000011600",
        "FCER1G": "ENSG00000158869",
        "AIF1": "ENSG00000204472",
        "C1QA": "ENSG00000173372",
        "C1QB": "ENSG00000173369",
        "CSF1R": "ENSG00000182578",
        "CYBB": "ENSG00000165168",
        "SASH3": "ENSG00000122122",
        "WAS": "ENSG00000015285",
        "SPI1": "ENSG00000066336",
    },
    "stromal": {
        "COL1A2": "ENSG00000164692",
        "COL3A1": "ENSG00000168542",
        "COL6A3": "ENSG00000163359",
        "COL6A2": "ENSG00000142173",
        "DCN": "ENSG00000011465",
        "LUM": "ENSG00000139329",
        "FBN1": "ENSG00000166147",
        "PDGFRB": "ENSG00000113721",
        "CDH11": "ENSG00000140937",
        "AEBP1": "ENSG00000106624",
        "ISLR": "ENSG00000129009",
        "ACTA2": "ENSG00000107796",
        "TAGLN": "ENSG00000149591",
        "OLFML1": "ENSG00000183801",
        "COL8A1": "ENSG00000144810",
        "ZEB1": "ENSG00000148516",
        "CDH5": "ENSG00000179776",
        "VWF": "ENSG00000110799",
        "CD93": "ENSG00000125810",
        "CD34": "ENSG00000174059",
    },
}


def human_markers(genes: pd.Index) -> pd.DataFrame:
    """The markers by symbol or by Ensembl id, whichever finds more of `genes`."""
    tables = [
        pd.DataFrame(
            [(names[kind], source) for source, ids in _HUMAN.items() for names in ids.items()],
            columns=["gene", "source"],
        )
        for kind in (0, 1)
    ]
    return max(tables, key=lambda table: (io.match_genes(list(table["gene"]), genes)[0] >= 0).sum())

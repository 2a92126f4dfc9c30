"""The built-in markers. A language model wrote these lists, from its general knowledge.

They are model-labelled: they come from no curated database, and were fitted to no data.
"""

import pandas as pd

from bayesops.deconvolution import io

# Leukocytes of all kinds; then fibroblasts, smooth muscle and endothelium.
_HUMAN = {
    "immune": """
        PTPRC CD53 LAPTM5 CD37 CD48 LCP2 DOCK2 NCKAP1L IL10RA EVI2B ITGB2 CD2 CD3E CD4 TYROBP
        FCER1G AIF1 C1QA C1QB CSF1R CYBB SASH3 WAS SPI1
    """,
    "stromal": """
        COL1A2 COL3A1 COL6A3 COL6A2 DCN LUM FBN1 PDGFRB CDH11 AEBP1 ISLR ACTA2 TAGLN OLFML1 COL8A1
        ZEB1 CDH5 VWF CD93 CD34
    """,
}
_HUMAN_IMMUNE = {
    "T cell": """
        CD2 CD3D CD3E CD3G CD5 CD6 CD247 TRAT1 ITK SIT1 UBASH3A THEMIS
    """,
    "B and plasma": """
        CD79A CD79B MS4A1 CD19 MZB1 JCHAIN POU2AF1 TNFRSF17 FCRL5 FCRLA
    """,
    "NK": """
        KLRF1 NCR1 KLRD1 SH2D1B GNLY KIR2DL4 KIR3DL1 KIR2DL3 S1PR5 FGFBP2
    """,
    "myeloid": """
        C1QA C1QB C1QC CSF1R CD163 TYROBP AIF1 FCER1G MS4A6A MS4A4A CYBB SPI1 FPR3 SLCO2B1
    """,
    "fibroblast": """
        COL1A2 COL3A1 COL6A3 COL5A1 DCN LUM FBN1 PDGFRB CDH11 AEBP1 ISLR THBS2
    """,
    "endothelial": """
        CDH5 VWF CD34 CD93 TIE1 ROBO4 ECSCR CLEC14A ADGRL4 EMCN MYCT1 ESAM
    """,
}
# The orthologues of the human set. `io.match_genes` knows the other ids of human genes only.
_MOUSE = {
    "immune": {
        "Ptprc": "ENSMUSG00000026395",
        "Cd53": "ENSMUSG00000040747",
        "Laptm5": "ENSMUSG00000028581",
        "Cd37": "ENSMUSG00000030798",
        "Cd48": "ENSMUSG00000015355",
        "Lcp2": "ENSMUSG00000002699",
        "Dock2": "ENSMUSG00000020143",
        "Nckap1l": "ENSMUSG00000022488",
        "Il10ra": "ENSMUSG00000032089",
        "Evi2b": "ENSMUSG00000093938",
        "Itgb2": "ENSMUSG00000000290",
        "Cd2": "ENSMUSG00000027863",
        "Cd3e": "ENSMUSG00000032093",
        "Cd4": "ENSMUSG00000023274",
        "Tyrobp": "ENSMUSG00000030579",
        "Fcer1g": "ENSMUSG00000058715",
        "Aif1": "ENSMUSG00000024397",
        "C1qa": "ENSMUSG00000036887",
        "C1qb": "ENSMUSG00000036905",
        "Csf1r": "ENSMUSG00000024621",
        "Cybb": "ENSMUSG00000015340",
        "Sash3": "ENSMUSG00000031101",
        "Was": "ENSMUSG00000031165",
        "Spi1": "ENSMUSG00000002111",
    },
    "stromal": {
        "Col1a2": "ENSMUSG00000029661",
        "Col3a1": "ENSMUSG00000026043",
        "Col6a3": "ENSMUSG00000048126",
        "Col6a2": "ENSMUSG00000020241",
        "Dcn": "ENSMUSG00000019929",
        "Lum": "ENSMUSG00000036446",
        "Fbn1": "ENSMUSG00000027204",
        "Pdgfrb": "ENSMUSG00000024620",
        "Cdh11": "ENSMUSG00000031673",
        "Aebp1": "ENSMUSG00000020473",
        "Islr": "ENSMUSG00000037206",
        "Acta2": "ENSMUSG00000035783",
        "Tagln": "ENSMUSG00000032085",
        "Olfml1": "ENSMUSG00000051041",
        "Col8a1": "ENSMUSG00000068196",
        "Zeb1": "ENSMUSG00000024238",
        "Cdh5": "ENSMUSG00000031871",
        "Vwf": "ENSMUSG00000001930",
        "Cd93": "ENSMUSG00000027435",
        "Cd34": "ENSMUSG00000016494",
    },
}
MARKER_SETS: dict[str, dict[str, list[str]]] = {
    "human": {source: genes.split() for source, genes in _HUMAN.items()},
    "human-immune": {source: genes.split() for source, genes in _HUMAN_IMMUNE.items()},
    "mouse": {source: list(genes) for source, genes in _MOUSE.items()},
}


def built_in_markers(name: str, genes: pd.Index) -> pd.DataFrame:
    """A table of `gene` and `source`, with ids that can be matched to `genes`."""
    markers = MARKER_SETS[name]
    if name == "mouse" and genes.astype(str).str.startswith("ENSMUSG").any():
        markers = {source: list(ids.values()) for source, ids in _MOUSE.items()}
    return io.read_markers(markers)

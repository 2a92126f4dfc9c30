"""Single cells and folders as R, Seurat and Cell Ranger write them."""

import shutil
import subprocess

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import bayesops as bo
from tests.io.checks import assert_refused, assert_same
from tests.pages import ROOT, blocks

BARCODES = ["AAAC-1", "AAAG-1", "AACT-1", "ACGT-1", "TTTT-1"]
COUNTS = pd.DataFrame(
    [[9, 7, 0, 1, 3], [0, 1, 30, 20, 3], [1, 0, 2, 0, 3]], ["CD3E", "LYZ", "HLA-A"], BARCODES
)
TYPES = pd.Series(["T cell", "T cell", "CD14+, monocyte", "CD14+, monocyte", None], BARCODES)
MEANS = pd.DataFrame({"T cell": [8, 0.5, 0.5], "CD14+, monocyte": [0.5, 25, 1]}, COUNTS.index)
# What the manual's recipe wrote for these cells, under SeuratObject 5.4.
FROM_SEURAT = {
    "cells/matrix.mtx": "%%MatrixMarket matrix coordinate integer general\n3 5 11\n1 1 9\n3 1 1\n"
    "1 2 7\n2 2 1\n2 3 30\n3 3 2\n1 4 1\n2 4 20\n1 5 3\n2 5 3\n3 5 3\n",
    "cells/genes.tsv": "CD3E\nLYZ\nHLA-A\n",
    "cells/barcodes.tsv": "".join(f"{barcode}\n" for barcode in BARCODES),
    "labels.csv": """"","orig.ident","nCount_RNA","nFeature_RNA","cell_type","donor"
"AAAC-1","SeuratProject",10,2,"T cell",1
"AAAG-1","SeuratProject",8,2,"T cell",2
"AACT-1","SeuratProject",32,2,"CD14+, monocyte",1
"ACGT-1","SeuratProject",21,2,"CD14+, monocyte",2
"TTTT-1","SeuratProject",9,3,NA,NA
""",
}
SEURAT_OBJECT = """
m <- Matrix::Matrix(as.matrix(read.csv("m.csv", row.names = 1, check.names = FALSE)), sparse = TRUE)
types <- c(rep(c("T cell", "CD14+, monocyte"), each = 2), NA)
meta <- data.frame(cell_type = types, donor = c(1L, 2L, 1L, 2L, NA), row.names = colnames(m))
seurat <- SeuratObject::CreateSeuratObject(m, meta.data = meta)
"""


def write_10x(path, counts, version=3):
    """With an antibody after the genes, where the version can have one."""
    values = sparse.csc_array(np.vstack([counts, *[[500] * counts.shape[1]] * (version == 3)]))
    path.parent.mkdir(exist_ok=True)
    with h5py.File(path, "w") as file:
        group = file.create_group("matrix" if version == 3 else "GRCh38")
        for name in ("data", "indices", "indptr", "shape"):
            group[name] = getattr(values, name)
        group["barcodes"] = np.array(counts.columns, "S")
        if version == 3:
            group["features/id"] = np.array([*counts.index, "CD4_TotalSeq"], "S")
            kinds = ["Gene Expression"] * len(counts) + ["Antibody Capture"]
            group["features/feature_type"] = np.array(kinds, "S")
        else:
            group["genes"] = np.array(counts.index, "S")
    return path


def test_the_files_of_the_seurat_recipe(put, tmp_path):
    for name, content in FROM_SEURAT.items():
        put(content, name)
    labels = tmp_path / "labels.csv"
    for cells in (tmp_path / "cells", tmp_path / "cells/matrix.mtx"):
        assert_same(bo.read_reference(cells, "cell_type", labels=labels).expression, MEANS)
    reference = bo.read_reference(cells, "Cell type", "donor", labels=labels)
    assert reference.types["donors"].tolist() == [2, 2]
    assert_refused(lambda: bo.read_reference(cells, labels=labels), "--cell-type", "'cell_type'")
    assert_refused(lambda: bo.read_reference(tmp_path / "cells"), "--reference-labels")


@pytest.mark.slow
def test_the_seurat_recipe_in_r(tmp_path):
    def run(code):
        return subprocess.run(["Rscript", "-e", code], cwd=tmp_path, capture_output=True, text=True)

    if not shutil.which("Rscript") or run("library(SeuratObject)").returncode:
        pytest.skip("It needs R with SeuratObject")
    ((_, _, recipe),) = blocks(ROOT / "docs/files.md", ("r",))
    COUNTS.to_csv(tmp_path / "m.csv")
    (tmp_path / "recipe.R").write_text(SEURAT_OBJECT + recipe)
    finished = run("source('recipe.R')")
    assert finished.returncode == 0, finished.stderr
    reference = bo.read_reference(tmp_path / "cells", "cell_type", labels=tmp_path / "labels.csv")
    assert_same(reference.expression, MEANS)


@pytest.mark.parametrize(
    "labels",
    [
        TYPES,
        TYPES.rename_axis("barcode").reset_index(name="label"),
        TYPES.to_csv(header=False),
        TYPES.dropna().to_csv(sep="\t", header=["x"], index_label=False),
        "Labels\n\n" + TYPES.reset_index().iloc[:, ::-1].to_csv(sep=";", index=False),
        TYPES.to_csv() + "GGGG-1,B cell\n",
    ],
    ids=["Series", "DataFrame", "no header", "write.table", "title", "a spare row"],
)
def test_a_table_of_cells_with_its_labels(labels, put):
    labels = put(labels, "labels.txt") if isinstance(labels, str) else labels
    rewritten_by_r = COUNTS.rename(columns=lambda name: name.replace("-", "."))
    for cells in (COUNTS, put(rewritten_by_r.to_csv(sep="\t", index_label=False))):
        assert_same(bo.read_reference(cells, labels=labels).expression, MEANS)


def test_labels_are_matched_by_name_or_refused():
    reference = bo.read_reference(COUNTS, labels=TYPES[::-1])
    assert_same(reference.expression, MEANS)
    assert_refused(lambda: bo.read_reference(COUNTS, labels=TYPES.add_prefix("a_")), "'AAAC-1'")
    twice = pd.concat([TYPES, TYPES[:1]])
    assert_refused(lambda: bo.read_reference(COUNTS, labels=twice), "'AAAC-1' twice")


@pytest.mark.parametrize("version", [2, 3])
def test_a_10x_hdf5_file(version, tmp_path):
    path = write_10x(tmp_path / "cells.h5", COUNTS, version)
    assert_same(bo.read_counts(path), COUNTS)
    assert_same(bo.read_reference(path, labels=TYPES).expression, MEANS)
    assert_refused(lambda: bo.read_reference(path), "--reference-labels")


@pytest.mark.parametrize("with_folders", [False, True])
def test_cell_rangers_outs_give_the_filtered_cells(with_folders, put, tmp_path):
    write_10x(tmp_path / "outs/filtered_feature_bc_matrix.h5", COUNTS)
    write_10x(tmp_path / "outs/raw_feature_bc_matrix.h5", COUNTS.assign(empty=1))
    put("Cells,Reads\n5,80\n", "outs/metrics_summary.csv")
    if with_folders:
        for name in ("matrix.mtx", "genes.tsv", "barcodes.tsv"):
            for kind in ("raw", "filtered"):
                put(FROM_SEURAT[f"cells/{name}"], f"outs/{kind}_feature_bc_matrix/{name}")
    assert_same(bo.read_counts(tmp_path / "outs"), COUNTS)
    assert_same(bo.read_reference(tmp_path / "outs", labels=TYPES).expression, MEANS)


def test_a_salmon_folder_gives_its_genes_unless_transcripts_are_to_be_summed(put, tmp_path):
    header = "Name\tLength\tEffectiveLength\tTPM\tNumReads\n"
    put(header + "t1\t900\t700\t4e5\t4\nt2\t900\t700\t6e5\t6\n", "a/quant.sf")
    put(header + "g\t900\t700\t1e6\t10\n", "a/quant.genes.sf")
    assert bo.read_counts(tmp_path)["a"].to_dict() == {"g": 10}
    summed = bo.read_counts(tmp_path, tx2gene={"t1": "x", "t2": "y"})
    assert summed["a"].to_dict() == {"x": 4, "y": 6}


@pytest.mark.parametrize("column", ["feature_name", "features", "gene_symbols"])
def test_numbered_genes_take_their_names_from_var(column):
    var = pd.DataFrame({column: COUNTS.index}, ["0", "2", "9"])  # some were filtered out
    cells = anndata.AnnData(COUNTS.T.to_numpy(), TYPES.to_frame("type"), var)
    assert_same(bo.read_reference(cells, "type").expression, MEANS)
    assert_same(bo.read_counts(cells), COUNTS)
    cells.var_names = ["916", "4069", "100507436"]
    assert list(bo.read_counts(cells).index) == list(cells.var_names)
    cells.var = var.set_axis(["what"], axis=1)
    assert_refused(lambda: bo.read_counts(cells), "only numbers its genes", "'what'")


def test_the_integer_na_of_r_is_no_type():
    obs = pd.DataFrame({"cluster": np.array([1, 1, 2, 2, -(2**31)], "int32")}, BARCODES)
    reference = bo.read_reference(anndata.AnnData(COUNTS.T, obs), "cluster")
    assert_same(reference.expression, MEANS.set_axis(["1", "2"], axis=1))

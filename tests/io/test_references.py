"""References: cells in every layout against plain sums, and signatures as users save them."""

import tracemalloc

import anndata
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

import bayesops as bo
from bayesops.deconvolution.io import _cell_values
from tests.io.checks import assert_refused, assert_same

SIGNATURE = pd.DataFrame(
    {"T cell": [1200.5, 0.0, 3.25, 40.0], "B": [2.0, 900.75, 0.5, 45.0]},
    ["CD3E", "MS4A1", "LYZ", "ACTB"],
)


def cells_of(values, types, **columns):
    obs = pd.DataFrame({"cell_type": types, **columns}).rename(index=str)
    return anndata.AnnData(
        values, obs, pd.DataFrame(index=[f"g{n}" for n in range(values.shape[1])])
    )


@pytest.fixture
def cells():
    values = np.random.default_rng(0).poisson(2, (60, 8)).astype("float32")
    return cells_of(values, ["B", "T", "NK"] * 20, patient=["a", "b"] * 30, size=np.arange(60) / 7)


def means(cells):
    return cells.to_df().astype(float).groupby(cells.obs["cell_type"].astype(str)).mean().T


def assert_means(reference, cells):
    assert_same(reference.expression.sort_index(axis=1), means(cells))


@given(
    st.integers(0, 1000),
    st.sampled_from([np.asarray, sparse.csr_matrix, sparse.csc_matrix]),
    st.sampled_from(["uint8", "int64", "float32"]),
    st.integers(1, 200),
)
def test_any_layout_and_chunk_gives_the_mean_of_each_type(seed, layout, dtype, chunk):
    rng = np.random.default_rng(seed)
    values = rng.integers(1, 256, (20, 6)) * (rng.random((20, 6)) < [1, 0.5, 0.5, 0.1, 0.1, 0])
    cells = cells_of(layout(values.astype(dtype)), ["a", "b", *rng.choice(["a", "b", "c"], 18)])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_cell_values, "_CHUNK_VALUES", chunk)
        assert_means(bo.read_reference(cells, "cell_type"), cells)


@pytest.mark.parametrize("layout", [np.asarray, sparse.csr_matrix, sparse.csc_matrix])
def test_files_backed_objects_and_views(cells, layout, tmp_path):
    cells.X = layout(cells.X)
    cells.write_h5ad(path := tmp_path / "cells.h5ad", compression="gzip")
    backed = anndata.read_h5ad(path, backed="r")
    assert_means(bo.read_reference(path, "cell_type"), cells)
    assert_means(bo.read_reference(backed, "cell_type"), cells)
    assert_means(bo.read_reference(cells[10:, 2:], "cell_type"), cells[10:, 2:])
    assert_means(bo.read_reference(backed[10:], "cell_type"), cells[10:])


def test_memory_is_that_of_a_chunk(tmp_path, monkeypatch):
    values = sparse.vstack([sparse.random(500, 4000, 0.05, "csr", "float32", rng=0).ceil()] * 20)
    cells_of(values, ["a", "b"] * 5000).write_h5ad(tmp_path / "cells.h5ad")
    monkeypatch.setattr(_cell_values, "_CHUNK_VALUES", 400_000)
    tracemalloc.start()
    reference = bo.read_reference(tmp_path / "cells.h5ad", "cell_type")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert reference.types["reads"].sum() == values.nnz
    assert peak < (values.data.nbytes + values.indices.nbytes) / 2


@pytest.mark.parametrize("place", ["counts", "raw"])
def test_counts_are_found_behind_logs(cells, place):
    logged = cells.copy()
    if place == "raw":
        logged.raw = cells
    else:
        logged.layers[place] = cells.X
    logged.X = np.log1p(cells.X)
    reference = bo.read_reference(logged, "cell_type")
    assert_means(reference, cells)
    assert repr(place) in reference.notes[0]


def test_counts_are_found_although_the_first_genes_have_none(cells, monkeypatch):
    monkeypatch.setattr("bayesops.deconvolution.io._limits.BLOCK_CELLS", 120)
    cells.X[:, :3] = 0
    logged = cells_of(sparse.csc_matrix(cells.X), cells.obs["cell_type"])
    logged.raw = logged.copy()
    logged.X = logged.X.log1p()
    assert_means(bo.read_reference(logged, "cell_type"), cells)


def test_several_layers_of_whole_numbers_need_a_choice(cells):
    logged = cells.copy()
    logged.X = np.log1p(cells.X)
    logged.layers.update(ambiguous=cells.X // 2, spliced=cells.X)
    assert_refused(lambda: bo.read_reference(logged, "cell_type"), "'spliced'", "--reference-layer")
    assert_means(bo.read_reference(logged, "cell_type", layer="spliced"), cells)


def test_a_backed_file_with_no_x(cells, tmp_path):
    empty = anndata.AnnData(None, cells.obs, cells.var)
    assert_refused(lambda: bo.read_reference(empty, "cell_type"), "no values")
    empty.layers["umis"] = cells.X
    empty.write_h5ad(path := tmp_path / "cells.h5ad")
    assert_means(bo.read_reference(anndata.read_h5ad(path, backed="r"), "cell_type"), cells)


def test_cells_that_are_read_lazily(cells, tmp_path):
    pytest.importorskip("dask")
    cells.X = sparse.csr_matrix(cells.X)
    cells.write_h5ad(path := tmp_path / "cells.h5ad")
    assert_means(bo.read_reference(anndata.experimental.read_lazy(path), "cell_type"), cells)


def test_unlabelled_cells_are_left_out_and_spellings_joined(cells):
    messy = cells.copy()
    messy.obs.iloc[57:, 0] = None, "nan", ""
    messy.obs.iloc[5, 0] = " nk"
    reference = bo.read_reference(messy, "cell_type")
    assert_means(reference, cells[:57])
    assert "3 cells without a type" in " ".join(reference.notes)


def test_a_missing_column_lists_the_candidates(cells):
    for arguments in [(), ("kind",), ("cell_type", "donor"), (cells.obs["cell_type"],)]:
        with pytest.raises(bo.InputError, match=r"--donor|--cell-type") as caught:
            bo.read_reference(cells, *arguments)
        assert "'cell_type' (3 labels)" in str(caught.value)
        assert "'patient' (2 labels)" in str(caught.value)
        assert "'size'" not in str(caught.value)


def test_unusable_cells_are_refused(cells):
    def read(changed):
        return lambda: bo.read_reference(changed, "cell_type")

    assert_refused(read(cells[::3]), "1 label")
    assert_refused(read(cells[:, :0]), "no genes")
    assert_refused(read(cells_of(cells.X - 1, ["a", "b"] * 30)), "negative", "--reference-layer")
    assert_refused(read(cells_of(np.array([[1, 2], [0, 0]]), ["a", "b"])), "'b' have no reads")


def test_donors_weigh_alike_and_their_variation_is_recovered():
    rng, sizes = np.random.default_rng(0), [3000, *[200] * 11]
    donor, true = np.repeat(np.arange(12), sizes), rng.lognormal(0, 0.3, 300)
    own = true * rng.gamma(1 / 0.09, 0.09, (12, 300))
    cells = cells_of(rng.poisson(own[donor]), ["a", "b"] * 2600, donor=donor)
    pooled, by_donor = (bo.read_reference(cells, "cell_type", name) for name in (None, "donor"))
    errors = [np.mean(np.log(r.expression["a"] / true) ** 2) for r in (pooled, by_donor)]
    assert errors[1] < errors[0] / 2
    assert by_donor.donor_variance["a"].mean() == pytest.approx(0.09, rel=0.15)
    assert by_donor.error["a"].mean() == pytest.approx(errors[1], rel=0.25)
    assert not pooled.donor_variance.any(axis=None)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("s.csv", lambda path: SIGNATURE.to_csv(path)),
        ("s.txt", lambda path: SIGNATURE.to_csv(path, sep="\t", index_label="Gene symbol")),
        ("s.csv", lambda path: SIGNATURE.to_csv(path, sep=";", decimal=",", encoding="utf-8-sig")),
        ("s.xlsx", lambda path: SIGNATURE.to_excel(path)),
    ],
)
def test_a_signature_keeps_its_values(name, write, tmp_path):
    write(tmp_path / name)
    reference = bo.read_reference(tmp_path / name)
    assert_same(reference.expression, SIGNATURE)
    np.testing.assert_allclose(reference.types["content"], SIGNATURE.sum())


def test_a_signature_with_types_in_rows_is_turned_and_logs_are_refused():
    values = np.random.default_rng(0).lognormal(3, 2, (200, 3))
    signature = pd.DataFrame(values, columns=["a", "b", "c"]).add_prefix("g", axis=0)
    assert_same(bo.read_reference(signature.T).expression, signature)
    assert_refused(lambda: bo.read_reference(np.log2(signature + 1)), "log values")


def test_unusable_signatures_are_refused(put, tmp_path):
    for cell in ("", "high"):
        path = put(f"gene,B,T\nCD3E,1.5,900\nLYZ,7,{cell}\n")
        assert_refused(lambda path=path: bo.read_reference(path), "line 3", "type 'T'")
    assert_refused(lambda: bo.read_reference(tmp_path), "folder", "write_h5ad")
    assert_refused(lambda: bo.read_reference(SIGNATURE[["B"]]), "1 column")
    assert_refused(lambda: bo.read_reference(SIGNATURE.assign(NK=0)), "'NK'", "zero")
    assert_refused(lambda: bo.read_reference(SIGNATURE.assign(b=1.5)), "more than one column")
    assert_refused(lambda: bo.read_reference(SIGNATURE, "cell_type"), "--cell-type", "table")

"""Cell types from a reference: the command, its options, and its accuracy."""

import json
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from distributed import Client

import bayesops as bo
from bayesops.deconvolution import io
from bayesops.deconvolution.simulate import simulate_tissue
from tests.deconvolution.test_known_sources import command, means
from tests.io.checks import assert_refused

QUIET = {"random_seed": 1, "progressbar": False}
SHORT = QUIET | {"draws": 100, "chains": 2, "n_genes": 300}


def quick(counts, samples=None, **options):
    return bo.deconvolve(counts, samples, method="laplace", draws=400, **QUIET, **options)


def rmse(result, truth):
    return np.sqrt(((means(result) - truth) ** 2).stack().mean())


def against(table, truth):
    return table.join(truth.stack().rename("true"), on=["sample", "source"], how="inner")


def coverage(table, truth):
    table = against(table, truth)
    return table["true"].between(table["lower"], table["upper"]).mean()


def width(result):
    return (result.proportions["upper"] - result.proportions["lower"]).mean()


@pytest.fixture(scope="module")
def tissue():
    tissue = simulate_tissue(types=5, absent=1, mixtures=20)
    reference = bo.read_reference(tissue.cells, "cell_type", "donor")
    plain = quick(tissue.counts, reference=reference)
    return SimpleNamespace(**tissue._asdict(), reference=reference, plain=plain)


@pytest.fixture(scope="module")
def saved(tissue, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reference")
    tissue.counts.iloc[:, :14].to_csv(folder / "counts.csv")
    tissue.cells.write_h5ad(folder / "cells.h5ad")
    command(
        *("deconvolve", folder / "counts.csv", "--reference", folder / "cells.h5ad"),
        *("--cell-type", "cell_type", "--donor", "donor", "--seed", 1, "-o", folder / "out"),
    )
    return folder / "out"


def test_the_command_finds_shares_of_cells_and_an_absent_type(tissue, saved):
    result, record = bo.load(saved), json.loads((saved / "run.json").read_text())
    assert result.converged
    assert rmse(result, tissue.truth) < 0.04
    assert coverage(result.proportions, tissue.truth.drop(columns="type_5")) > 0.85
    assert means(result)["type_5"].max() < 0.02
    assert "shares of the cells" in result.unit
    assert record["warning_codes"] == ["batch_effect"]
    assert [entry["path"].rpartition(".")[2] for entry in record["inputs"]] == ["csv", "h5ad"]


def test_laplace_and_apply_agree_with_nuts(tissue, saved):
    result = bo.load(saved)
    assert (
        rmse(quick(tissue.counts.iloc[:, :14], reference=tissue.reference), means(result)) < 0.005
    )
    scores = bo.apply(saved, tissue.counts.iloc[:, 11:17], **QUIET)
    assert rmse(scores, means(result)) < 0.005
    assert rmse(scores, tissue.truth) < 0.04
    assert width(scores) == pytest.approx(width(result), rel=0.2)
    assert not scores.fit["outlier"].any()


def test_a_cluster_gives_the_local_draws(tissue):
    counts, options = tissue.counts.iloc[:, :2], SHORT | {"reference": tissue.reference}
    with Client(n_workers=1, processes=False, dashboard_address=None) as client:
        remote = bo.deconvolve(counts, client=client, **options)
    local = bo.deconvolve(counts, **options)
    xr.testing.assert_equal(remote.idata["posterior"], local.idata["posterior"])


def test_each_types_expression_is_recovered(tissue):
    found = tissue.plain.expression.to_numpy()
    np.testing.assert_allclose(found.sum(axis=0), tissue.counts, rtol=1e-4)
    for j in range(4):
        guesses = found[j].sum(1), tissue.counts.sum(axis=1), tissue.reference.expression.iloc[:, j]
        true = tissue.parts[j].sum(axis=1)
        ours, bulk, reference = (np.std(np.log((guess + 1e-3) / true)) for guess in guesses)
        assert ours < 0.8 * min(bulk, reference)


def test_reads_are_cells_times_their_content(tissue):
    reads = means(tissue.plain) * tissue.reference.types["content"]
    result = quick(tissue.counts, reference=tissue.reference, unit="reads")
    assert rmse(result, reads.div(reads.sum(axis=1), axis=0)) < 0.01
    assert width(result) < width(tissue.plain)
    assert "shares of the reads" in result.unit


@pytest.mark.parametrize("total", [1, 1e6])
def test_normalised_values_need_no_flag_and_agree_with_counts(tissue, total):
    result = quick(tissue.counts / tissue.counts.sum() * total, reference=tissue.reference)
    assert rmse(result, means(tissue.plain)) < 0.003


def test_one_sample_and_a_signature_are_enough(tissue):
    result = quick(tissue.counts["mixture_1"], reference=tissue.reference.expression)
    assert rmse(result, tissue.truth) < 0.04
    assert result.warning_codes == ["batch_effect"]


def test_anchors_remove_the_shared_error(tissue):
    sheet = pd.DataFrame({"sample": tissue.counts.columns, "source": ""})
    sheet = sheet.join(tissue.truth[:5].add_prefix("known_"), on="sample")
    result = quick(tissue.counts, sheet, reference=tissue.reference)
    assert rmse(result, tissue.truth[5:]) < 0.7 * rmse(tissue.plain, tissue.truth[5:])
    assert width(result) < width(tissue.plain) / 2


def test_anchors_for_one_type_narrow_it_and_spare_the_others(tissue):
    sheet = tissue.truth[["type_1"]][:5].add_prefix("known_").reindex(tissue.truth.index)
    result = quick(tissue.counts, sheet.reset_index(names="sample"), reference=tissue.reference)
    before, after = (r.proportions.groupby("source")["sd"].mean() for r in (tissue.plain, result))
    assert after["type_1"] < 0.6 * before["type_1"]
    assert (after < before).drop("type_5").all()  # which is absent


def test_a_type_of_few_reads_does_not_take_the_others(tissue):
    cells = tissue.cells[tissue.cells.obs.groupby("cell_type").cumcount() < 25]
    is_kept = (cells.obs["cell_type"] != "type_5") | ~cells.obs["cell_type"].duplicated()
    result = quick(tissue.counts, reference=cells[is_kept], cell_type="cell_type")
    assert means(result)["type_5"].mean() < 0.03


def test_a_type_under_two_names_is_reported_as_a_sum(tissue, tmp_path):
    cells = tissue.cells.copy()
    names = cells.obs["cell_type"].astype(str)
    cells.obs["cell_type"] = names.mask((names == "type_1") & (np.arange(len(names)) % 2), "twin")
    quick(tissue.counts, reference=cells, cell_type="cell_type").save(tmp_path / "out")
    result = bo.load(tmp_path / "out")
    assert "similar_sources" in result.warning_codes
    sums = result.sums.replace("type_1 + twin", "type_1")
    assert coverage(sums, tissue.truth) > 0.85
    twin = result.proportions.query("source == 'twin'")
    assert (twin["lower"].to_numpy() < 0.15 * sums["mean"]).all()
    scores = bo.apply(result, tissue.counts.iloc[:, :2], **QUIET)
    np.testing.assert_allclose(scores.sums["mean"], sums["mean"][:2], atol=0.01)


def test_ids_of_other_kinds_match_and_gene_length_is_learnt(tissue):
    genes = io.annotate_genes(map(str, range(1000, 9000))).dropna(subset=["ensembl", "length"])
    genes = genes.drop_duplicates("ensembl")[: len(tissue.counts)]
    by_length = tissue.counts.mul(genes["length"].to_numpy() / 4000, axis=0).round()
    signature = tissue.reference.expression.set_axis(genes["symbol"])
    for ids in (genes["ensembl"] + ".3", genes.index):
        result = quick(by_length.set_axis(ids).iloc[100:, :6], reference=signature)
        assert "1,400 of the reference's 1,500 genes" in " ".join(result.run["notes"])
        assert result.run["platform"]["length_slope"] == pytest.approx(1, abs=0.1)
        assert rmse(result, tissue.truth) < 0.05


def test_options_that_cannot_work_are_refused(tissue):
    def fit(counts=tissue.counts, samples=None, **options):
        return lambda: quick(counts, samples, **{"reference": tissue.reference} | options)

    sheet = pd.DataFrame({"sample": ["mixture_1", "mixture_2"], "source": ["type_1", ""]})
    assert_refused(fit(tissue.counts.add_prefix("x", axis=0)), "Only 0 genes", "'xgene_1'")
    assert_refused(fit(samples=sheet), "'mixture_1'", "Empty the `source`")
    assert_refused(fit(unknown="Type_1"), "is a type of the reference")
    assert_refused(fit(markers="human"), "--markers", "--unknown")
    assert_refused(fit(unit="mass"), "--unit")
    assert_refused(fit(reference=None, cell_type="cell_type"), "--reference")


@pytest.mark.parametrize(
    ("name", "bulk", "reference", "least_r", "greatest_rmse"),
    [
        ("newman", "tpm.csv.gz", "reference.h5ad", 0.90, 0.045),
        ("finotello", "counts.csv.gz", "reference.h5ad", 0.58, 0.070),
        ("retina", "counts.csv.gz", "signature.csv.gz", 0.75, 0.062),
    ],
)
def test_real_tissues(shared, name, bulk, reference, least_r, greatest_rmse):
    folder, column = shared / "data" / name, "cell_type" if "h5ad" in reference else None
    truth = pd.read_csv(folder / "truth.csv", index_col=0)
    found = means(quick(folder / bulk, reference=folder / reference, cell_type=column))
    found, truth = (t.div(t.sum(axis=1), axis=0) for t in (found[truth.columns], truth))
    assert found.corrwith(truth).mean() > least_r
    assert np.sqrt(((found - truth) ** 2).stack().mean()) < greatest_rmse

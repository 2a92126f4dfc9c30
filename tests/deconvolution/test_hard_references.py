"""References that lack a type, are noisy or are of another tissue, and cohorts that are sparse."""

import numpy as np
import pandas as pd
import pytest

import bayesops as bo
from bayesops.deconvolution.inference.pilot.panel import Panel, with_background
from bayesops.deconvolution.inference.pilot.preparation import prepare
from bayesops.deconvolution.inputs.reference_cohort import assemble_with_reference
from bayesops.deconvolution.simulate import simulate_tissue
from tests.deconvolution.test_known_sources import means
from tests.deconvolution.test_references import QUIET, coverage, quick, rmse
from tests.io.checks import assert_refused


@pytest.fixture(scope="module")
def tissue():
    return simulate_tissue(types=4, mixtures=20)


@pytest.fixture(scope="module")
def signature(tissue):
    return bo.read_reference(tissue.cells, "cell_type", "donor").expression


def case(shared, name):
    folder = shared / "cases/cohorts" / name
    truth = pd.read_csv(folder / "truth.csv", index_col=0)
    return folder / "bulk.csv.gz", folder / "signature.csv.gz", truth


def shares_of_rna(of_cells, content):
    rna = of_cells * content
    return rna.div(rna.sum(axis=1), axis=0)


def test_a_type_that_the_reference_lacks_is_fitted_as_other(tissue, signature, tmp_path):
    lacking = signature.drop(columns="type_4")
    truth = shares_of_rna(tissue.truth, signature.sum()).rename(columns={"type_4": "other"})
    quick(tissue.counts, reference=lacking).save(tmp_path / "out")
    result = bo.load(tmp_path / "out")
    assert {"missing_source", "unknown_content"} <= set(result.warning_codes)
    assert result.run["options"]["unit"] == "reads" and "shares of the RNA" in result.unit
    assert means(result)["other"].corr(truth["other"]) > 0.9
    assert coverage(result.proportions, truth) > 0.85
    assert rmse(bo.apply(result, tissue.counts.iloc[:, :2], **QUIET), means(result)) < 0.03

    named = quick(tissue.counts, reference=lacking, unknown="type_4")
    assert "missing_source" not in named.warning_codes
    assert rmse(named, means(result).rename(columns={"other": "type_4"})) < 0.005


def test_the_unknown_sources_content_can_be_given(tissue, signature):
    options = {"reference": signature.drop(columns="type_4"), "unknown": "type_4"}
    result = quick(tissue.counts, content=signature.sum(), **options)
    assert result.run["options"]["unit"] == "cells"
    assert "unknown_content" not in result.warning_codes
    assert rmse(result, tissue.truth) < 0.06


def test_a_type_that_is_called_other_keeps_its_name(tissue, signature):
    lacking = signature.drop(columns="type_4").rename(columns={"type_1": "Other"})
    cohort = assemble_with_reference(tissue.counts, None, None, bo.read_reference(lacking), "cells")
    assert list(prepare(cohort, None, None).cohort.sources) == [*lacking, "other 2"]


@pytest.mark.parametrize("platform", [0.0, 0.5, 1.0])
@pytest.mark.parametrize("mixtures", [1, 12])
def test_a_complete_reference_gets_no_other(platform, mixtures):
    counts, cells, truth, _ = simulate_tissue(mixtures=mixtures, platform=platform, seed=5)
    reference = bo.read_reference(cells, "cell_type", "donor")
    cohort = assemble_with_reference(counts, None, None, reference, "cells")
    assert list(prepare(cohort, None, None).cohort.sources) == list(truth)


def test_a_reference_of_another_tissue_is_refused_unless_the_rest_is_named(tissue, signature):
    shuffled, counts = signature.set_axis(signature.index[::-1]), tissue.counts.iloc[:, :6]
    assert_refused(lambda: quick(counts, reference=shuffled), "almost nothing", "--unknown")
    assert "unlike_reference" in quick(counts, reference=shuffled, unknown="rest").warning_codes


@pytest.mark.parametrize("platform", [0.0, 0.5])
def test_a_type_of_few_reads_is_not_underrated(platform):
    tissue = simulate_tissue(types=4, mixtures=8, platform=platform)
    signature = bo.read_reference(tissue.cells, "cell_type", "donor").expression
    rng, deep = np.random.default_rng(0), means(quick(tissue.counts, reference=signature))
    cells = 5000 / signature["type_1"].sum()
    shallow = signature.assign(type_1=rng.poisson(cells * signature["type_1"]) / cells)
    found = means(quick(tissue.counts, reference=shallow))
    assert found["type_1"].mean() == pytest.approx(deep["type_1"].mean(), rel=0.3)


def test_subclusters_leave_their_sum_alone(tissue):
    cells = tissue.cells.copy()
    whole = means(quick(tissue.counts, reference=cells, cell_type="cell_type"))
    names = cells.obs["cell_type"].astype(str)
    numbers = np.random.default_rng(0).integers(8, size=len(names)).astype(str)
    cells.obs["cell_type"] = names.mask(names == "type_1", "part_" + numbers)
    split = means(quick(tissue.counts, reference=cells, cell_type="cell_type"))
    np.testing.assert_allclose(split.filter(like="part").sum(axis=1), whole["type_1"], atol=0.03)


def test_types_that_a_spot_lacks_go_to_zero(signature):
    rng = np.random.default_rng(0)
    truth = pd.DataFrame(np.eye(4)[np.arange(24) % 4], columns=signature.columns).rename(index=str)
    counts = pd.DataFrame(rng.poisson(signature @ truth.T), signature.index, truth.index)
    result = quick(counts, reference=signature)
    assert (means(result) * truth).sum(axis=1).mean() > 0.97


@pytest.mark.parametrize("part", [0.0, 0.5])
def test_a_background_in_every_gene_is_measured(part):
    rng = np.random.default_rng(0)
    profile = rng.lognormal(0, 1.5, (3, 600))
    profile /= profile.sum(axis=1, keepdims=True)
    mean = (1 - part) * rng.dirichlet(np.ones(3), 10) @ profile + part / 600
    counts, none = rng.poisson(1e5 * mean * rng.lognormal(0, 0.2, 600)), np.zeros_like(profile)
    panel = Panel(np.arange(600), counts, np.ones(600), profile, none, none, dispersion=0.01)
    added = with_background(panel, np.arange(600)).profile.sum(axis=1) - 1
    np.testing.assert_allclose(added / (1 + added), part, atol=0.03)


def test_the_order_of_genes_and_samples_changes_nothing():
    counts, cells, _, _ = simulate_tissue(types=3, mixtures=80, genes=600)
    reference = bo.read_reference(cells, "cell_type", "donor")

    def fractions(table):
        cohort = assemble_with_reference(table, None, None, reference, "cells")
        return pd.DataFrame(prepare(cohort, 300, None).specification.pilot.abundance, table.columns)

    shuffled = counts.sample(frac=1, random_state=0).sample(frac=1, axis=1, random_state=0)
    np.testing.assert_allclose(
        fractions(shuffled).loc[counts.columns], fractions(counts), atol=1e-6
    )


def test_a_real_retina_is_refused_on_blood(shared):
    bulk, signature, _ = case(shared, "wrong_tissue")
    assert_refused(lambda: quick(bulk, reference=signature), "almost nothing")


def test_real_spots(shared):
    bulk, signature, truth = case(shared, "spots")
    found = means(quick(bulk, reference=signature))
    assert set(found) == set(truth)
    assert np.sqrt(((found - truth) ** 2).stack().mean()) < 0.1
    assert found[truth == 0].sum(axis=1).mean() < 0.12


@pytest.mark.parametrize("has_content", [False, True])
def test_a_real_tumour_is_measured_and_spares_the_t_cells(shared, has_content):
    bulk, signature, truth = case(shared, "unknown_tumour")
    content = pd.read_csv(signature.with_name("control.csv.gz"), index_col=0).sum()
    given = content if has_content else None
    result = quick(bulk, reference=signature, unknown="tumor", content=given)
    assert result.run["options"]["unit"] == ("cells" if has_content else "reads")
    found, truth = means(result), truth if has_content else shares_of_rna(truth, content)
    assert found["tumor"].mean() == pytest.approx(truth["tumor"].mean(), abs=0.1)
    assert found["CD8T"].corr(truth["CD8T"]) > 0.85

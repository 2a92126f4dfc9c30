"""Pure samples of another batch, a source without any, and two names for one source."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bayesops.deconvolution.inference.pilot.preparation import prepare
from bayesops.deconvolution.inputs.cohort import assemble
from bayesops.deconvolution.simulate import simulate_cohort
from tests.deconvolution.test_references import coverage, quick, rmse, width

CODES = {"batch_effect", "missing_source", "similar_sources"}


def codes(result):
    return CODES & set(result.warning_codes)


def assert_sound(counts, sheet):
    cohort = assemble(counts, sheet, None, None)
    fitted, specification, mismatch = prepare(cohort, 100, 0)
    assert not mismatch.has_batch_effect
    assert list(fitted.sources) == list(cohort.sources)
    assert len(set(specification.design.alike)) == len(cohort.sources)


@settings(max_examples=15)
@given(
    st.builds(
        simulate_cohort,
        mixtures=st.integers(1, 20),
        references=st.integers(1, 5),
        genes=st.sampled_from([300, 1000]),
        depth=st.sampled_from([1e5, 1e7]),
        dispersion=st.sampled_from([0.005, 0.05]),
        own_noise=st.booleans(),
        seed=st.integers(0, 1000),
    )
)
def test_a_sound_simulation_raises_no_alarm(cohort):
    assert_sound(cohort.counts, cohort.samples)


@pytest.mark.parametrize("name", ["seqc", "rnamix"])
def test_a_sound_real_cohort_raises_no_alarm(shared, name):
    assert_sound(shared / "data" / name / "counts.csv.gz", shared / "data" / name / "samples.csv")


def test_a_batch_effect_is_modelled():
    counts, sheet, truth, _ = simulate_cohort(genes=1000)
    clean, pure = quick(counts, sheet), sheet["sample"][sheet["source"] != ""]
    effect = np.random.default_rng(1).lognormal(0, 0.5, (len(counts), 1))
    counts[pure] = (counts[pure] * effect).round().astype(int)
    result = quick(counts, sheet)
    assert (codes(clean), codes(result)) == (set(), {"batch_effect"})
    assert rmse(result, truth) < 0.04
    assert coverage(result.proportions, truth) > 0.85
    assert width(result) > 2 * width(clean)


def test_a_missing_source_is_fitted_as_other():
    counts, sheet, truth, _ = simulate_cohort(genes=1000, unknown=True)
    result, truth = quick(counts, sheet), truth.rename(columns={"tumor": "other"})
    assert codes(result) == {"missing_source"}
    assert set(result.proportions["source"]) == set(truth)
    assert rmse(result, truth) < 0.07
    assert coverage(result.proportions, truth) > 0.8


@pytest.mark.parametrize(
    ("case", "line"), [("missing_quietly", "H1975"), ("missing_source", "HCC827")]
)
def test_a_real_line_without_pure_samples_is_fitted_as_other(shared, case, line):
    folder = shared / "cases/cohorts" / case
    truth = pd.read_csv(folder / "truth.csv", index_col=0).rename(columns={line: "other"})
    result = quick(folder / "counts.csv.gz", folder / "samples.csv")
    assert "other" in set(result.proportions["source"])
    assert coverage(result.proportions, truth) > 0.7


def test_real_shallow_pure_samples_of_another_batch(shared):
    folder = shared / "cases/cohorts/shallow_reference"
    result = quick(folder / "counts.csv.gz", folder / "samples.csv")
    assert codes(result) == {"batch_effect"}
    assert rmse(result, pd.read_csv(folder / "truth.csv", index_col=0)) < 0.08


def test_twins_get_wide_intervals_and_a_sum():
    counts, sheet, truth, _ = simulate_cohort(genes=1000, references=6)
    sheet.loc[sheet["sample"].isin(["tumor_1", "tumor_2", "tumor_3"]), "source"] = "twin"
    result = quick(counts, sheet)
    assert codes(result) == {"similar_sources"}
    assert set(result.sums["source"]) == {"twin + tumor"}
    np.testing.assert_allclose(result.sums["mean"], truth["tumor"], atol=0.04)
    twin = result.proportions.query("source == 'twin'")
    assert ((twin["upper"] - twin["lower"]).to_numpy() > 0.8 * result.sums["mean"]).all()


def test_real_pure_samples_of_another_batch(shared):
    folder = shared / "cases/cohorts/other_batch"
    truth = pd.read_csv(folder / "truth.csv", index_col=0).drop("L19", errors="ignore")
    result = quick([folder / "bulk.csv.gz", folder / "reference.csv.gz"], folder / "samples.csv")
    assert codes(result) == {"batch_effect"}
    assert rmse(result, truth) < 0.08


def test_one_real_sample_resembles_its_signature(shared):
    folder = shared / "cases/cohorts/one_sample"
    files = [folder / "bulk.csv", folder / "signature.csv"]
    for result in (
        quick(files[0], reference=files[1], unit="reads"),
        quick(files, folder / "samples.csv", allow_normalized=True),
    ):
        assert "unlike_reference" not in result.warning_codes
        assert rmse(result, pd.read_csv(folder / "truth.csv", index_col=0)) < 0.08

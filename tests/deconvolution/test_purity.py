"""Purity from counts alone: the signature, its training, and the model around it."""

from dataclasses import replace
from itertools import chain

import numpy as np
import pandas as pd
import pytensor
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import bayesops as bo
from bayesops import cli
from bayesops.deconvolution import io, purity
from bayesops.deconvolution.analysis.signature_checks import check_signature
from bayesops.deconvolution.inference.posterior import laplace
from bayesops.deconvolution.inference.posterior.purity import draw_purities
from bayesops.deconvolution.inputs.markers import MARKER_SETS
from bayesops.deconvolution.inputs.signature import BUILT_IN, Signature, to_angle, to_fraction
from bayesops.deconvolution.model.purity import KNOWN_ERROR, PurityModel
from bayesops.deconvolution.output import purity_group
from bayesops.deconvolution.output.record import fell_short
from scripts.train_purity_signature import Cohort, read_cohort, train

SIGNATURE = Signature.load()
MARKERS = io.annotate_genes(list(chain(*MARKER_SETS["human"].values())))["ensembl"]
GENES = pd.Index(SIGNATURE.genes[::20]).union(MARKERS.to_numpy(str))


def simulate(cancer, tumours, normals=0):
    """Counts and purities. Each cancer has its own cells, and all have the same stroma."""
    base, stroma = np.random.default_rng(0).normal([[5], [0]], 1, (2, len(GENES)))
    rng = np.random.default_rng(cancer)
    profiles = np.exp(base + np.stack([rng.normal(0, 0.4, len(GENES)), stroma, stroma[::-1]]))
    profiles[np.ix_([0, 2], GENES.isin(MARKERS))] *= 0.01
    purity = rng.beta(3, 2, tumours)
    weights = np.r_[np.c_[purity, 1 - purity, 0 * purity], np.tile([0, 0.1, 0.9], (normals, 1))]
    mean = 1e6 * weights @ (profiles / profiles.sum(axis=1, keepdims=True))
    counts = pd.DataFrame(rng.poisson(mean * rng.gamma(10, 0.1, mean.shape)).T, GENES)
    return counts.add_prefix("S"), purity


COUNTS, TRUTH = simulate(9, 20, normals=6)
TUMOURS = COUNTS.iloc[:, :20]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    path, cohorts = tmp_path_factory.mktemp("signature") / "own.npz", {}
    for cancer in (1, 2, 3):
        counts, purity = simulate(cancer, 40, normals=10)
        some_genes = GENES[::3].union(GENES[1::3]) if cancer == 3 else GENES
        cohorts[f"cancer {cancer}"] = Cohort(counts.loc[some_genes], to_angle(purity))
    train(cohorts).save(path)
    return path


@pytest.fixture(scope="module")
def estimate(trained):
    options = {"signature": trained, "random_seed": 0, "draws": 400, "progressbar": False}
    return lambda *cohort, **more: bo.estimate_purity(*cohort, **options, **more)


@pytest.fixture(scope="module")
def result(estimate):
    return estimate(TUMOURS)


def tumour(result):
    return result.proportions.query("source == 'tumor'").set_index("sample")


def test_a_cancer_that_was_not_trained_on_gets_its_purities(result):
    table = tumour(result)
    assert np.corrcoef(table["mean"], TRUTH)[0, 1] > 0.95
    assert np.mean((table["lower"] < TRUTH) & (table["upper"] > TRUTH)) >= 0.8
    np.testing.assert_allclose(result.proportions.groupby("sample")["mean"].sum(), 1, atol=1e-5)
    assert "healthy_tissue" not in result.warning_codes


def test_an_approximation_is_not_called_converged(result):
    assert result.run["approximation_check"]["passed"]
    assert not result.converged
    assert "passed its own check" in result.run["convergence"]


def test_too_few_effective_draws_of_the_shared_error_fall_short(estimate, result, monkeypatch):
    assert not fell_short(result.run)
    monkeypatch.setattr(purity, "draw_purities", lambda *given: (draw_purities(*given)[0], 50.0))
    rough = estimate(TUMOURS)
    assert rough.run["approximation_check"]["passed"]
    assert fell_short(rough.run)


def fail_the_check(monkeypatch, shared=0.0):
    def check(whitening, density, rng):
        passed = real(whitening, density, rng).of_mixtures * 0
        return laplace.FisherDivergence(np.r_[9.0, passed[1:]], shared)

    real = laplace.check
    monkeypatch.setattr(laplace, "check", check)


def test_a_failed_check_that_the_purities_do_not_rest_on_is_reported(estimate, monkeypatch):
    fail_the_check(monkeypatch)
    result = estimate(TUMOURS)
    assert not result.converged
    assert "failed its own check for 'S0'" in result.run["convergence"]


@pytest.mark.slow
@pytest.mark.parametrize(("normals", "shared"), [(5, 0.0), (0, 9.0)])
def test_nuts_takes_over_from_a_failed_check_that_matters(estimate, monkeypatch, normals, shared):
    fail_the_check(monkeypatch, shared)
    samples = [*COUNTS.columns[:6], *COUNTS.columns[20 : 20 + normals]]
    sheet = pd.DataFrame({"sample": samples, "source": [""] * 6 + ["normal"] * normals})
    result = estimate(COUNTS[samples], sheet)
    assert result.run["options"]["method"] == "nuts"
    assert "approximation_check" not in result.run
    assert estimate(COUNTS[samples], sheet, method="laplace").run["options"]["method"] == "laplace"


def test_healthy_tissue_is_near_zero_with_no_sheet(estimate, result):
    found = estimate(COUNTS)
    means = tumour(found)["mean"]
    assert means[20:].max() < 0.03
    np.testing.assert_allclose(means[:20], tumour(result)["mean"], atol=0.005)
    assert "healthy_tissue" in found.warning_codes
    assert set(found.proportions["source"]) == {"tumor", "immune", "stromal"}


def test_an_estimate_says_that_a_sample_is_a_tumour(estimate):
    sheet = pd.DataFrame({"sample": COUNTS.columns, "source": ""})
    result = estimate(COUNTS, sheet.assign(estimate_tumor=pd.Series({20: 0.4, 21: 0.0})))
    chance = result.idata["posterior"]["is_healthy"].mean(("chain", "draw")).to_series()
    assert chance["S20"] < 0.05
    assert chance["S21"] > 0.95


@pytest.mark.parametrize("total", [1e6, 3e5, 1])
def test_tpm_and_fpkm_give_the_purities_of_the_counts(estimate, result, total):
    per_base = TUMOURS.div(io.annotate_genes(GENES)["length"], axis=0).dropna()
    found = estimate(total * per_base / per_base.sum())
    np.testing.assert_allclose(tumour(found)["mean"], tumour(result)["mean"], atol=0.01)
    assert not any("raw counts" in note for note in found.run["notes"])


def test_one_sample_gets_the_purity_that_it_has_in_a_cohort(result, trained, tmp_path):
    TUMOURS[["S3"]].to_csv(tmp_path / "one.csv")
    command = ["purity", tmp_path / "one.csv", "--signature", trained, "-o", tmp_path / "out"]
    CliRunner().invoke(cli._commands, [*map(str, command), "--quiet"], catch_exceptions=False)
    alone = bo.load(tmp_path / "out")
    mean = tumour(alone)["mean"].item()
    assert mean == pytest.approx(tumour(result)["mean"]["S3"], abs=0.003)
    assert f"{mean:.3f} to {mean:.3f}" in (tmp_path / "out" / "report.html").read_text("utf-8")
    with pytest.raises(bo.InputError, match="needs no earlier fit"):
        bo.apply(alone, TUMOURS)


def test_a_series_is_one_sample(result, estimate):
    alone = tumour(estimate(TUMOURS["S3"]))["mean"]
    assert alone["S3"] == pytest.approx(tumour(result)["mean"]["S3"], abs=0.003)


def test_normals_show_that_a_sample_is_healthy(estimate):
    sheet = pd.DataFrame({"sample": COUNTS.columns, "source": [""] * 21 + ["normal"] * 5})
    means = tumour(estimate(COUNTS, sheet))["mean"]
    assert means["S20"] < 0.1
    assert np.corrcoef(means[:20], TRUTH)[0, 1] > 0.95


def test_estimates_that_conflict_are_not_said_to_fix_the_scale(estimate):
    sheet = pd.DataFrame({"sample": TUMOURS.columns, "source": "", "estimate_tumour": TRUTH})
    agreeing = estimate(TUMOURS, sheet)
    assert "estimates_disagree" not in agreeing.warning_codes
    assert "estimate_" in agreeing.scale
    conflicting = estimate(TUMOURS, sheet.assign(estimate_tumour=1 - TRUTH))
    assert "estimates_disagree" in conflicting.warning_codes
    assert "estimate_" not in conflicting.scale
    assert np.corrcoef(tumour(conflicting)["mean"], TRUTH)[0, 1] > 0.9


def test_the_pymc_model_observes_the_signature(result):
    posterior = result.idata["posterior"].isel(chain=0, draw=0)
    point = {name: posterior[name].to_numpy() for name in ("tissue_angle", "signature_bias")}
    model, saved = result.model, result.idata["purity"]
    names = (*point, "is_healthy", "read_fraction")
    inputs = [*(model[name] for name in names[:-1]), *model["read_fraction"].owner.inputs]
    proportion = pytensor.function(inputs, model["proportion"], mode="FAST_COMPILE")
    draws = result.idata["posterior"].to_dataset().isel(chain=0)
    with_healthy = draws.isel(draw=int(draws["is_healthy"].sum("mixture").to_numpy().argmax()))
    assert with_healthy["is_healthy"].any()
    found = proportion(*(with_healthy[name].to_numpy() for name in names))
    np.testing.assert_allclose(found, with_healthy["proportion"], atol=1e-5)

    (logp,) = model.logp([model["signature"]], sum=False)
    found = logp.eval(
        {model.rvs_to_values[model[n]]: v for n, v in point.items()}, mode="FAST_COMPILE"
    )
    expected = stats.norm.logpdf(saved["readings"], sum(point.values()), saved["error"])
    np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_a_fit_in_two_stages_gives_no_model(estimate):
    sheet = pd.DataFrame({"sample": COUNTS.columns, "source": [""] * 21 + ["normal"] * 5})
    result = estimate(COUNTS, sheet.assign(known_tumor=pd.Series(TRUTH[:3])))
    with pytest.raises(bo.InputError, match="two stages"):
        _ = result.model


@settings(max_examples=8)
@given(st.floats(-0.15, 0.15), st.integers(0, 4), st.floats(0.03, 0.15))
def test_the_draws_match_quadrature(offset, anchors, shared_error):
    readings, error = np.linspace(0.6, 1.0, 6), 0.1
    known = np.where(np.arange(6) < anchors, readings - offset, np.nan)
    is_tumour = np.array([True, False])
    gaps, none = np.full(6, np.nan), np.zeros(2, bool)
    model = PurityModel(readings, np.zeros(6), error, shared_error, gaps, known, is_tumour, none)
    draws, _ = draw_purities(model, np.full((4000, 6, 2), 0.5), np.random.default_rng(0))

    bias, angle = np.linspace(-1, 1, 401)[:, None], np.linspace(-1, 2.5, 701)
    weights = stats.t.pdf(bias, 5, 0, shared_error) * stats.norm.pdf(
        readings[5], angle + bias, error
    )
    weights *= stats.norm.pdf(offset, bias, np.hypot(error, KNOWN_ERROR)) ** anchors
    weights = weights.sum(axis=0) / weights.sum()
    mean, drawn = weights @ to_fraction(angle), draws["proportion"][:, 5, 0]
    assert drawn.mean() == pytest.approx(mean, abs=0.006)
    assert drawn.std() ** 2 == pytest.approx(weights @ (to_fraction(angle) - mean) ** 2, rel=0.1)


@settings(max_examples=8)
@given(st.floats(0.05, 0.95), st.floats(0.0, 0.5))
def test_a_known_purity_decides_between_healthy_and_tumour_as_bayes_does(chance, known):
    reading, error, shared_error = 0.5, 0.15, 0.1
    sources = np.array([True, False]), np.zeros(2, bool)
    readings, healthy, gaps, given = np.array([[reading], [chance], [np.nan], [known]])
    model = PurityModel(readings, healthy, error, shared_error, gaps, given, *sources)
    draws, _ = draw_purities(model, np.full((4000, 1, 2), 0.5), np.random.default_rng(0))

    bias, sd = stats.t(5, 0, shared_error), np.hypot(error, KNOWN_ERROR)
    as_tumour = (1 - chance) * bias.expect(lambda b: stats.norm.pdf(known, reading - b, sd))
    as_healthy = chance * stats.norm.pdf(known, 0, sd)
    expected = as_healthy / (as_healthy + as_tumour)
    assert draws["is_healthy"].mean() == pytest.approx(expected, abs=0.02)


def test_a_result_that_was_saved_before_healthy_tissue_was_told_apart_opens(result):
    earlier = result.idata["purity"].to_dataset().drop_vars("healthy")
    assert not purity_group.from_dataset(earlier).healthy.any()


def test_a_signature_with_linear_weights_alone_opens(trained, tmp_path):
    kept = (
        "genes mean weights importance steady steady_sd chromosome programmes intercept "
        "aneuploidy_weight ranges error shared_error trained_on credit"
    )
    with np.load(trained) as file:
        np.savez(tmp_path / "earlier.npz", **{name: file[name] for name in kept.split()})
    earlier = replace(Signature.load(tmp_path / "earlier.npz"), aneuploidy_weight=0.0)
    counts = TUMOURS.loc[earlier.genes]
    logs = np.log2(1e6 * counts / counts.sum() + 1).T - earlier.mean
    expected = logs.sub(logs.mean(axis=1), axis=0) @ earlier.weights + earlier.intercept
    readings = earlier.read(TUMOURS)
    # They differ by the trend with gene length, which is taken out.
    np.testing.assert_allclose(readings["angle"], expected, atol=0.04)
    assert not readings["healthy"].any()


def typical_tumour():
    noise = np.random.default_rng(0).normal(0, 0.7, len(SIGNATURE.genes))
    return pd.DataFrame({"T": np.round(30 * 2 ** (SIGNATURE.mean + noise))}, SIGNATURE.genes)


@pytest.mark.parametrize("kind", ["symbol", "entrez"])
def test_any_kind_of_id_gives_the_same_reading(kind):
    counts = typical_tumour()
    ids = io.annotate_genes(counts.index)[kind]
    renamed = counts.set_axis(ids)[ids.notna().to_numpy()]
    expected = SIGNATURE.read(counts.add_suffix(".12", axis=0))["angle"].item()
    assert SIGNATURE.read(3 * renamed)["angle"].item() == pytest.approx(expected, abs=0.003)


def test_missing_genes_are_warned_of_and_then_refused():
    counts = typical_tumour()
    for step, warns in ((1, False), (2, True)):
        warnings, _ = check_signature(SIGNATURE, SIGNATURE.read(counts[::step]))
        assert any(warning.code == "missing_genes" for warning in warnings) == warns
    with pytest.raises(bo.InputError, match="--markers mouse"):
        bo.estimate_purity(counts.set_axis([f"Gm{n}" for n in range(len(counts))]))


def test_refusals_name_the_cause(estimate, tmp_path):
    sheet = pd.DataFrame({"sample": TUMOURS.columns, "source": ["Tumor"] + [""] * 19})
    with pytest.raises(bo.InputError, match="known to be pure"):
        estimate(TUMOURS, sheet)
    with pytest.raises(bo.InputError, match="under 100,000 reads"):
        estimate(TUMOURS // 20)
    (tmp_path / "cut.npz").write_bytes(BUILT_IN.read_bytes()[:5000])
    with pytest.raises(bo.InputError, match=r"cut\.npz: it is damaged"):
        bo.estimate_purity(TUMOURS, signature=tmp_path / "cut.npz")


@pytest.mark.extra
def test_the_script_makes_the_built_in_signature(shared):
    cohorts = {name: read_cohort(shared / "data" / name) for name in SIGNATURE.trained_on}
    again = train(cohorts)
    np.testing.assert_allclose(again.weights, SIGNATURE.weights, atol=1e-7)
    np.testing.assert_allclose(again.health_weights, SIGNATURE.health_weights, atol=1e-3)
    assert again.shared_error == pytest.approx(SIGNATURE.shared_error, rel=1e-4)
    assert BUILT_IN.stat().st_size < 1e6


def test_blood_is_refused(shared):
    with pytest.raises(bo.InputError, match="look like blood"):
        bo.estimate_purity(shared / "data" / "finotello" / "counts.csv.gz")


def test_real_healthy_tissue_and_pure_tumours_reach_the_ends(shared):
    folder = shared / "cases" / "cohorts" / "purity_extremes"
    options = {"method": "laplace", "random_seed": 0, "progressbar": False}
    healthy = bo.estimate_purity(folder / "normal.csv.gz", **options)
    assert tumour(healthy)["upper"].max() < 0.1
    pure = bo.estimate_purity(folder / "xenograft.csv.gz", **options)
    assert tumour(pure)["upper"].min() >= 0.95
    assert "unlike_training" in pure.warning_codes

"""Comparisons between groups, from a fit and a sheet to the saved folder."""

import re
from dataclasses import replace
from xml.etree import ElementTree

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import bayesops as bo
from bayesops import cli
from bayesops.deconvolution.output import report

SAMPLES, GENES = 90, 500
NAMES = [f"P{n}" for n in range(SAMPLES)]
_rng = np.random.default_rng(0)
SHEET = pd.DataFrame(
    {
        "sample": NAMES,
        "arm": np.tile(["control", "<b>treated"], SAMPLES // 2),
        "age": _rng.normal(60, 10, SAMPLES).round(1),
        "site": np.tile(["x", "y", "z"], SAMPLES // 3),
    }
)
TREATED = (SHEET["arm"] != "control").to_numpy()
SHEET["batch"] = np.where(TREATED ^ (_rng.random(SAMPLES) < 0.15), "late", "early")
IN_TUMOUR, IN_STROMA, WITH_AGE, WITH_BATCH = (
    [f"g{n}" for n in range(first, first + 20)] for first in range(0, 80, 20)
)
PURITY = 0.85 * _rng.beta(1.5, 1.5, SAMPLES // 2).repeat(2) + 0.15 * TREATED


@pytest.fixture(scope="module")
def result():
    """Treatment raises purity, and triples 20 genes in the tumour and 20 others in the stroma."""
    rng = np.random.default_rng(1)
    profiles = rng.lognormal(5, 1, GENES) * rng.lognormal(0, 0.6, (2, GENES))
    profiles[:, :80] = 100
    profiles *= 1e5 / profiles.sum(axis=1, keepdims=True)
    levels = np.tile(profiles, (SAMPLES + 12, 1, 1))
    own = levels[:SAMPLES]
    own[TREATED, 0, :20] *= 3
    own[TREATED, 1, 20:40] *= 3
    own[:, 0, 40:60] *= 2 ** (0.05 * (SHEET[["age"]].to_numpy() - 60))
    own[SHEET["batch"] == "late", :, 60:80] *= 2
    purity = np.r_[PURITY, np.ones(6), np.zeros(6)]
    parts = np.c_[purity, 1 - purity][:, :, None] * levels * rng.gamma(25, 0.04, levels.shape)
    names = NAMES + [f"R{n}" for n in range(12)]
    counts = pd.DataFrame(rng.poisson(parts.sum(axis=1)).T, columns=names).add_prefix("g", axis=0)
    counts.loc["silent"] = 0
    sheet = pd.DataFrame(
        {"sample": names, "source": np.repeat(["", "tumor", "stroma"], [90, 6, 6])}
    )
    return bo.deconvolve(counts, sheet, method="laplace", random_seed=0, progressbar=False)


def compare(result, sheet=SHEET, **options):
    return bo.compare(result, sheet, progressbar=False, **options)


@pytest.fixture(scope="module")
def by_arm(result):
    return compare(result, by="arm", adjust=["batch", "age"], baseline="Control")


def called(comparison, source):
    return comparison.expression.query("source == @source and q_value < 0.05").set_index("gene")


def test_the_tables_have_their_columns(by_arm):
    assert " ".join(by_arm.composition) == (
        "source effect lower upper p_value q_value baseline_mean group_mean baseline_n group_n"
    )
    assert " ".join(by_arm.expression) == (
        "gene source log2_fold_change se p_value q_value is_bound baseline_cpm group_cpm symbol "
        "baseline_n group_n"
    )
    silent = by_arm.expression.query("gene == 'silent'")
    assert silent["log2_fold_change"].isna().all()
    assert (silent["q_value"] == 1).all()


@pytest.mark.parametrize(("source", "planted"), [("tumor", IN_TUMOUR), ("stroma", IN_STROMA)])
def test_changes_are_found_in_their_own_source(by_arm, source, planted):
    calls = called(by_arm, source)
    assert calls.index.isin(planted).sum() >= 12
    assert calls.index.isin(planted).mean() >= 0.85
    assert calls["log2_fold_change"].median() == pytest.approx(np.log2(3), abs=0.3)


def test_a_covariate_explains_its_own_changes(result, by_arm):
    def changed(comparison):
        return (comparison.genes.set_index("gene")["q_value"][WITH_BATCH] < 0.05).sum()

    assert changed(compare(result, by="arm")) >= 15
    assert changed(by_arm) <= 2


def test_a_change_is_unassigned_when_no_source_can_be_named(result):
    alike = SHEET[np.abs(PURITY - 0.5) < 0.12]
    comparison = compare(result, alike, by="arm")
    assert "unassigned_changes" in comparison.warning_codes
    assert (comparison.genes.set_index("gene")["changed_in"][IN_TUMOUR] == "unassigned").sum() > 12


def test_the_composition_changes_as_planted(result):
    comparison = compare(result, by="arm", baseline="control")
    tumour = comparison.composition.set_index("source").loc["tumor"]
    true = PURITY[TREATED].mean() - PURITY[~TREATED].mean()
    assert tumour["effect"] == pytest.approx(true, abs=0.02)
    assert tumour["q_value"] < 0.05
    assert comparison.run["contrasts"] == ["<b>treated vs control"]


def test_a_quantity_is_tested_per_unit(result):
    calls = called(compare(result, by="age", adjust=["arm", "batch"]), "tumor")
    assert calls.index.isin(WITH_AGE).sum() >= 15
    assert calls["log2_fold_change"].median() == pytest.approx(0.05, abs=0.01)


def test_each_of_three_groups_meets_the_baseline(result):
    comparison = compare(result, by="site", baseline="y")
    assert list(comparison.composition["contrast"].unique()) == ["x vs y", "z vs y"]
    means = pd.Series(PURITY).groupby(SHEET["site"]).mean()
    effects = comparison.composition.query("source == 'tumor'")["effect"]
    np.testing.assert_allclose(effects, means[["x", "z"]] - means["y"], atol=0.02)


def test_the_tables_have_each_groups_size_and_mean(result):
    sheet = SHEET.assign(site=np.repeat(["x", "y", "z"], [20, 30, 40]))
    comparison = compare(result, sheet, by="site", baseline="y")
    for table in (comparison.composition, comparison.expression, comparison.genes):
        sizes = table[["contrast", "baseline_n", "group_n"]].drop_duplicates()
        assert sizes.to_numpy().tolist() == [["x vs y", 30, 20], ["z vs y", 30, 40]]
    means = comparison.fractions.query("source == 'tumor'").groupby("value")["mean"].mean()
    tumour = comparison.composition.query("source == 'tumor'")
    np.testing.assert_allclose(tumour["group_mean"], means[["x", "z"]], rtol=1e-5)
    np.testing.assert_allclose(tumour["baseline_mean"], means["y"], rtol=1e-5)
    counts = result.expression.sum("source").to_pandas()
    plain = (1e6 * counts / counts.sum()).iloc[:GENES, 50:].mean(axis=1)
    in_z = comparison.genes.query("contrast == 'z vs y'")["group_cpm"][:GENES]
    np.testing.assert_allclose(in_z, plain, rtol=0.03)
    assert list(compare(result, by="age").composition.columns[6:]) == ["mean", "n"]


PATIENTS = np.arange(SAMPLES) // 2


@pytest.mark.parametrize(
    ("header", "labels"),
    [("patient", [f"p{n}" for n in PATIENTS]), ("PatientID", 101 + PATIENTS), ("who", None)],
)
def test_a_patient_column_is_the_subject_by_either_option(result, header, labels):
    sheet = SHEET.assign(**{header: [f"p{n}" for n in PATIENTS] if labels is None else labels})
    named = compare(result, SHEET.assign(x=PATIENTS), by="arm", subject="x")
    for options in ({"adjust": header}, {"adjust": header, "subject": header}):
        adjusted = compare(result, sheet, by="arm", **options)
        assert adjusted.run["options"] == {"by": "arm", "adjust": [], "subject": header}
        pd.testing.assert_frame_equal(adjusted.expression, named.expression)
    # The pairs differ in purity by the same amount.
    unpaired = compare(result, sheet, by="arm")
    assert named.composition["p_value"].max() < 1e-6 * unpaired.composition["p_value"].min()
    assert ("repeated_subjects" in unpaired.warning_codes) == (header != "who")


def test_patients_within_groups_may_be_adjusted_for(result):
    sheet = SHEET.assign(who=[f"p{n}" for n in np.arange(SAMPLES) // 9])
    comparison = compare(result, sheet.assign(arm=np.arange(SAMPLES) < 45), by="arm", adjust="who")
    assert comparison.run["subjects"] == 10


def test_the_volcanos_colours_change_at_its_line(by_arm):
    figure = by_arm.plot_volcano()
    for panel in figure.axes:
        grey, crosses, *coloured, line = (np.asarray(line.get_ydata()) for line in panel.lines)
        assert np.r_[grey, crosses].max() <= line[0] < np.concatenate(coloured).min()
    assert "q = 0.05" in figure.legends[0].get_texts()[0].get_text()
    plt.close(figure)


@pytest.mark.parametrize("called", [[], [1.5, -2.0], [1.5, -30.0]])
def test_genes_that_are_not_called_do_not_stretch_the_volcano(by_arm, called):
    changes = np.r_[called, -35, 40, np.linspace(-1, 1, 100), np.zeros(3000)]
    q_values = np.where(np.arange(len(changes)) < len(called), 0.001, 0.5)
    columns = {"log2_fold_change": changes, "p_value": q_values, "q_value": q_values}
    table = pd.DataFrame({"gene": "g0", "source": "tumor", **columns})
    figure = replace(by_arm, expression=table).plot_volcano()
    (panel,), needed = figure.axes, np.abs(called).max(initial=1)
    grey, crosses, *coloured, _ = (np.asarray(line.get_xdata()) for line in panel.lines)
    reach = panel.get_xlim()[1]
    assert needed < reach < 1.5 * needed
    assert sorted(np.concatenate(coloured)) == sorted(called)
    assert len(grey) + len(crosses) + len(called) == len(changes)
    assert np.abs(grey).max() < reach
    assert len(crosses) == (np.abs(changes) > 1.25 * needed).sum()
    assert np.all((0.9 * reach < np.abs(crosses)) & (np.abs(crosses) < reach))
    assert figure.legends[0].get_texts()[-1].get_text() == "beyond the axis"
    plt.close(figure)


def test_a_comparison_without_the_later_columns_opens_and_saves(by_arm, tmp_path):
    options = {"by": "arm", "adjust": []}
    earlier = bo.Comparison(
        composition=by_arm.composition.iloc[:, :6],
        expression=by_arm.expression.iloc[:, :6],
        genes=by_arm.genes[
            ["gene", "symbol", "log2_fold_change", "p_value", "q_value", "changed_in"]
        ],
        fractions=by_arm.fractions,
        run={key: value for key, value in by_arm.run.items() if key != "subjects"},
    )
    earlier.run["options"] = options
    earlier.save(tmp_path / "out")
    assert repr(bo.load(tmp_path / "out")) == repr(by_arm)


def test_shuffled_labels_give_hardly_any_calls(result):
    rng, with_calls, p_values = np.random.default_rng(0), 0, []
    for _ in range(20):
        table = compare(result, SHEET.assign(arm=rng.permutation(TREATED)), by="arm").expression
        with_calls += (table["q_value"] < 0.05).any()
        p_values.append(table["p_value"])
    assert with_calls <= 3
    assert 0.02 < np.mean(np.array(p_values) < 0.05) < 0.06


def test_too_few_samples_test_the_composition_alone(result, tmp_path):
    comparison = compare(result, SHEET[:6], by="arm")
    assert "too_few_samples" in comparison.warning_codes
    assert comparison.composition["p_value"].between(0, 1, "neither").all()
    comparison.save(tmp_path / "out")
    assert not list(tmp_path.glob("out/volcano.*"))


@pytest.mark.parametrize(
    ("sheet", "options", "message"),
    [
        (SHEET, {"by": "stage"}, "no column 'stage'. Choose among"),
        (SHEET, {"by": "arm", "adjust": "arm"}, "given twice"),
        (SHEET, {"by": "arm", "baseline": "placebo"}, "but the groups under 'arm' are"),
        (SHEET, {"by": "age", "baseline": 60}, "is a quantity"),
        (SHEET.assign(arm="a"), {"by": "arm"}, "1 distinct value"),
        (SHEET.assign(arm=["b"] + ["a"] * 89), {"by": "arm"}, "only one mixture"),
        (SHEET.assign(day=TREATED), {"by": "arm", "adjust": ["day"]}, "cannot be told apart"),
        (SHEET.assign(age=[">89", *SHEET["age"][1:]]), {"by": "age"}, "'>89' is not a number"),
        (SHEET.assign(sample="Q" + SHEET["sample"]), {"by": "arm"}, "No mixture of the result"),
        (SHEET.assign(who=TREATED), {"by": "arm", "subject": "who"}, "have only one 'who'"),
        (SHEET.assign(who=np.arange(90) < 45), {"by": "arm", "subject": "who"}, "3 subjects"),
        (SHEET, {"by": "arm", "subject": "arm"}, "given twice"),
        (SHEET[:4], {"by": "arm", "adjust": "age"}, "needs at least 5 mixtures"),
    ],
)
def test_refusals_name_the_cause(result, sheet, options, message):
    with pytest.raises(bo.InputError, match=re.escape(message)):
        compare(result, sheet, **options)


def test_a_sheet_from_a_spreadsheet_gives_the_same_result(result, by_arm, tmp_path):
    sheet = SHEET.sample(frac=1, random_state=0).rename(columns=str.title)
    sheet.loc[0, "Arm"] = " Control"
    sheet.to_csv(tmp_path / "s.csv", sep=";", decimal=",", index=False, encoding="utf-8-sig")
    again = compare(
        result, tmp_path / "s.csv", by="arm", adjust=["batch", "age"], baseline="control"
    )
    pd.testing.assert_frame_equal(again.expression, by_arm.expression)


def test_mixtures_with_a_gap_are_left_out_and_named(result):
    comparison = compare(result, SHEET.assign(age=SHEET["age"][2:]), by="arm", adjust="age")
    assert comparison.fractions["sample"].nunique() == SAMPLES - 2
    assert any("'P0'" in note and "gap" in note for note in comparison.run["notes"])


def test_the_box_plot_shows_each_groups_median(by_arm):
    figure = by_arm.plot_groups()
    medians = by_arm.fractions.query("source == 'tumor'").groupby("value")["mean"].median()
    drawn = [line.get_ydata()[0] for line in figure.axes[0].lines if line.get_linewidth() == 1.5]
    assert drawn[-2:] == pytest.approx(medians[by_arm.run["groups"]].tolist())
    plt.close(figure)


@pytest.mark.parametrize("by", ["site", "age"])
def test_saved_groups_stay_text_and_quantities_stay_numbers(result, by, tmp_path):
    sheet = SHEET.assign(site=pd.Categorical(np.tile(["001", "1e5", "-2"], SAMPLES // 3)))
    comparison = bo.compare(result, sheet, by=by, progressbar=False)
    comparison.save(tmp_path / "out")
    loaded = bo.load(tmp_path / "out")
    for name in ("composition", "expression", "genes", "fractions"):
        pd.testing.assert_frame_equal(getattr(loaded, name), getattr(comparison, name))
    assert ("001" in set(loaded.fractions["value"])) == (by == "site")


def test_the_command_writes_a_whole_folder_and_never_replaces_a_fit(
    result, by_arm, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    result.save("fit")
    SHEET.to_csv("sheet.csv", index=False)
    command = "compare fit --samples sheet.csv --by arm --adjust batch --adjust age --quiet"

    def run(*more):
        arguments = [*command.split(), "--baseline", "control", *more]
        return CliRunner().invoke(cli._commands, arguments, catch_exceptions=False)

    assert "<b>treated vs control" in run("-o", "out").output
    loaded = bo.load("out")
    for name in ("composition", "expression", "genes"):
        pd.testing.assert_frame_equal(getattr(loaded, name), getattr(by_arm, name), rtol=1e-4)
    page = (tmp_path / "out" / "report.html").read_text("utf-8")
    assert "&lt;b&gt;treated" in page
    assert "<b>" not in page
    for name in ("composition", "groups", "volcano"):
        assert (tmp_path / "out" / f"{name}.pdf").read_bytes().startswith(b"%PDF")
        assert "<b>treated" in "".join(ElementTree.parse(f"out/{name}.svg").getroot().itertext())

    with pytest.raises(bo.InputError, match="holds a fit"):
        run("-o", "fit", "--force")
    with pytest.raises(bo.InputError, match="no draws"):
        compare("out", by="arm")
    monkeypatch.setattr(report, "write_comparison_report", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        by_arm.save("out", force=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["fit", "out", "sheet.csv"]
    assert bo.load("out").run == loaded.run

"""What the commands share: their exit status, and what they never replace."""

import re
import shutil

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import bayesops as bo
from bayesops import cli
from bayesops.deconvolution.analysis import summary
from bayesops.deconvolution.simulate import simulate_tissue
from tests.deconvolution.test_saving import FORMAT_4, contents

QUICK = "--method laplace --draws 50 --seed 1"


def run(line):
    return CliRunner().invoke(cli._commands, [*line.split(), "--quiet"], catch_exceptions=False)


@pytest.fixture
def counts(tmp_path, monkeypatch):
    """They are in counts.csv, beside two copies of their fit."""
    monkeypatch.chdir(tmp_path)
    for name in ("fit", "other"):
        shutil.copytree(FORMAT_4, name)
    counts = bo.load("fit").expression.sum("source").to_pandas().round()
    counts.to_csv("counts.csv")
    return counts


@pytest.mark.parametrize("output", ["fit", "other", "fit/../other/"])
@pytest.mark.parametrize("force", ["", "--force"])
def test_apply_never_replaces_a_fit(counts, output, force, tmp_path):
    with pytest.raises(bo.InputError, match="holds a fit"):
        run(f"apply fit counts.csv -o {output} {force}")
    assert contents(tmp_path / output) == contents(FORMAT_4)


def test_saved_scores_never_replace_a_fit(counts, tmp_path):
    scores = bo.apply("fit", counts[counts.columns[:1]], progressbar=False)
    with pytest.raises(bo.InputError, match="holds a fit"):
        scores.save("fit", force=True)
    assert contents(tmp_path / "fit") == contents(FORMAT_4)


@pytest.mark.parametrize(
    "line",
    [
        "deconvolve counts.csv --samples fit/fit.csv",
        "deconvolve counts.csv --reference fit/profiles.csv",
        "purity fit/profiles.csv",
    ],
)
def test_no_command_replaces_its_own_input(counts, line, tmp_path):
    with pytest.raises(bo.InputError, match="would be lost"):
        run(f"{line} -o fit --force")
    assert contents(tmp_path / "fit") == contents(FORMAT_4)


@pytest.mark.parametrize(("bound", "status"), [(1e9, 0), (0, 3)])
def test_a_fit_that_falls_short_is_written_and_exits_with_3(bound, status, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(summary, "_DIVERGENCE_AT_MOST", bound)
    assert run(f"demo {QUICK} --genes 50 -o fit").exit_code == status
    bo.load("fit").expression.sum("source").to_pandas().round().iloc[:, :1].to_csv("new.csv")
    assert run("apply fit new.csv --seed 1 -o scores").exit_code == status
    assert len(bo.load("scores").fit) == 1


def test_cells_with_labels_and_content_give_a_report_and_a_table_of_types(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    bulk, cells, _, _ = simulate_tissue(types=3, mixtures=3, genes=200, cells=10)
    names = {"type_1": "=1+1", "type_2": "sample", "type_3": "B, naive"}
    bulk.to_csv("bulk.csv")
    cells.to_df().T.to_csv("cells.csv")
    cells.obs["cell_type"].map(names).to_csv("labels.csv")
    pd.Series([1.5, 2, 3], names.values()).to_csv("content.csv")
    pd.DataFrame({"sample": bulk.columns[:2]}).to_csv("sheet.csv", index=False)
    reference = "--reference cells.csv --reference-labels labels.csv --content content.csv"
    run(f"deconvolve bulk.csv --samples sheet.csv {reference} {QUICK} -o out")
    table = pd.read_csv("out/composition.csv", header=None)
    assert list(table.iloc[0]) == ["sample", "'=1+1", "sample", "B, naive"]
    assert list(table[0][1:]) == list(bulk.columns[:2])
    means = bo.load("out").proportions["mean"]
    np.testing.assert_allclose(table.iloc[1:, 1:].astype(float).to_numpy().ravel(), means)
    page = (tmp_path / "out/report.html").read_text("utf-8")
    assert page.index("Left out &#39;mixture_3") < page.index("<h2>")
    assert f"<td>{(cells.obs['cell_type'] == 'type_1').sum()}\n<td>1.5\n" in page
    assert "share of the cells" in (tmp_path / "out/composition.svg").read_text("utf-8")


@pytest.mark.parametrize("name", cli._SAVING_MEMORY)
def test_advice_on_memory_names_the_commands_own_options(name):
    options = {flag for option in cli._commands.commands[name].params for flag in option.opts}
    assert options >= set(re.findall(r"--[\w-]+", cli._SAVING_MEMORY[name]))

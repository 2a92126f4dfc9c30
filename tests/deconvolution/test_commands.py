"""What the commands share: their exit status, and what they never replace."""

import shutil

import pytest
from click.testing import CliRunner

import bayesops as bo
from bayesops import cli
from bayesops.deconvolution.analysis import summary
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

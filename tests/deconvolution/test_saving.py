"""Saved results open again, and no failure costs an earlier one."""

import json
import logging
import os
import shutil
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import h5py
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import bayesops as bo
from bayesops.deconvolution.output import folders
from bayesops.deconvolution.simulate import simulate_cohort

FORMAT_1 = Path(__file__).parent / "format_1"
FORMAT_2 = Path(__file__).parent / "format_2"
FORMAT_3 = Path(__file__).parent / "format_3"
FORMAT_3_DEEP = Path(__file__).parent / "format_3_deep"
FORMAT_4 = Path(__file__).parent / "format_4"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def earlier(tmp_path):
    return Path(shutil.copytree(FORMAT_1, tmp_path / "out"))


def test_format_1_plots_a_density_without_saved_bin_widths():
    figure = bo.load(FORMAT_1).plot_predictive()
    centres, density = figure.axes[0].lines[0].get_data()
    assert density.min() >= 0
    assert density.sum() * (centres[1] - centres[0]) == pytest.approx(1)
    plt.close(figure)


def test_format_1_opens_whole_and_can_be_applied(tmp_path):
    result = bo.load(FORMAT_1)
    draws = result.idata["posterior"]["proportion"]
    np.testing.assert_allclose(
        draws.mean(("chain", "draw")).values.ravel(), result.proportions["mean"]
    )
    assert result.expression.shape == (2, 60, 8)
    assert len(result.profiles) == 120
    assert "known_" in result.unit

    bulk = result.expression.sum("source").to_pandas().round()
    scores = bo.apply(FORMAT_1, bulk, random_seed=0, progressbar=False)
    # The first three mixtures are anchors, which the fit knew more about than their counts.
    difference = (scores.proportions["mean"] - result.proportions["mean"])[6:]
    assert difference.abs().max() < 0.05

    result.save(tmp_path / "new" / "copy")
    again = bo.load(tmp_path / "new" / "copy")
    assert again.run == result.run
    xr.testing.assert_identical(again.idata, result.idata)
    pd.testing.assert_frame_equal(again.proportions, result.proportions, check_exact=True)


def test_a_result_of_the_former_method_advi_opens_and_reports(earlier, tmp_path):
    record = json.loads((earlier / "run.json").read_text())
    record["options"]["method"] = "advi"
    (earlier / "run.json").write_text(json.dumps(record))
    bo.load(earlier).save(tmp_path / "again")
    assert "(approximate)" in (tmp_path / "again" / "report.html").read_text("utf-8")


def test_newer_foreign_and_damaged_results_are_refused(earlier):
    (earlier / "posterior.nc").write_bytes((earlier / "posterior.nc").read_bytes()[:999])
    with pytest.raises(bo.InputError, match=r"posterior\.nc is missing or damaged"):
        bo.load(earlier)
    record = json.loads((earlier / "run.json").read_text())
    (earlier / "run.json").write_text(json.dumps(record | {"format_version": 5}))
    with pytest.raises(bo.InputError, match=r"format version 5.*Upgrade"):
        bo.load(earlier)
    with pytest.raises(bo.InputError, match="not a result of bayesops"):
        bo.load(earlier.parent)


def test_format_2_opens_whole():
    result = bo.load(FORMAT_2)
    assert result.run["format_version"] == 2
    draws = result.idata["posterior"]["proportion"].mean(("chain", "draw"))
    np.testing.assert_allclose(draws.values.ravel(), result.proportions["mean"])
    np.testing.assert_allclose(
        result.expression.sum("source").T, result.idata["observed_data"]["counts"][:3], rtol=1e-6
    )


def test_format_3_opens_whole_and_can_be_applied():
    result = bo.load(FORMAT_3)
    assert result.run["format_version"] == 3
    assert result.warning_codes == ["batch_effect", "similar_sources"]
    draws = result.idata["posterior"]["proportion"].sel(source=["type_1", "twin"]).sum("source")
    np.testing.assert_allclose(draws.mean(("chain", "draw")), result.sums["mean"], rtol=1e-5)
    bulk = result.expression.sum("source").to_pandas().round()
    scores = bo.apply(FORMAT_3, bulk, random_seed=0, progressbar=False)
    np.testing.assert_allclose(scores.sums["mean"], result.sums["mean"], atol=0.05)


@pytest.mark.parametrize(
    "folder", [FORMAT_1, FORMAT_2, FORMAT_3, FORMAT_3_DEEP, FORMAT_4], ids=lambda p: p.name
)
def test_every_formats_model_observes_the_files_counts(folder):
    """The last two have a reference, and libraries of over a million reads."""
    result = bo.load(folder)
    observed = result.idata["observed_data"]["counts"]
    bulk = result.expression.sum("source", dtype=float).sel(gene=observed["gene"]).T.round()
    np.testing.assert_array_equal(observed.sel(library=bulk["sample"].values), bulk)
    np.testing.assert_array_equal(result.model["observed_counts"].get_value(), observed)
    assert (observed > result.idata["design"]["counts"]).any() == (
        folder in (FORMAT_3_DEEP, FORMAT_4)
    )


def test_a_migrated_result_is_saved_and_opened_unchanged(tmp_path):
    result = bo.load(FORMAT_3_DEEP)
    result.save(tmp_path / "again")
    xr.testing.assert_identical(bo.load(tmp_path / "again").idata, result.idata)


def flip_a_digit(content):
    position = content.index(b"1", len(content) // 3)
    return content[:position] + b"2" + content[position + 1 :]


@pytest.mark.parametrize("damage", [flip_a_digit, lambda content: content[:-9], lambda _: b""])
def test_any_changed_file_is_refused_by_name(damage, tmp_path):
    result = bo.load(FORMAT_2)
    result.save(tmp_path / "out")
    files = list((tmp_path / "out").iterdir())
    assert len(files) == 17
    for path in files:
        content = path.read_bytes()
        path.write_bytes(damage(content))
        for read in (bo.load, lambda folder: bo.apply(folder, "unread.csv")):
            with pytest.raises(bo.InputError, match=path.name):
                read(tmp_path / "out")
        path.write_bytes(content)
    (tmp_path / "out" / "report.html").unlink()
    assert bo.load(tmp_path / "out").run == result.run
    (tmp_path / "out" / "fit.csv").unlink()
    with pytest.raises(bo.InputError, match=r"fit\.csv is missing"):
        bo.load(tmp_path / "out")


@pytest.mark.parametrize("name", ["proportions.csv", "fit.csv", "profiles.csv"])
@pytest.mark.parametrize(
    "edit",
    [
        lambda lines: lines[:-2],
        lambda lines: [lines[0], *lines[:0:-1]],
        lambda lines: [line.partition(",")[2] for line in lines],
        lambda lines: [line.replace(".", "x") for line in lines],
        lambda lines: lines[:1],
    ],
    ids=["rows lost", "sorted", "column lost", "text for numbers", "emptied"],
)
def test_format_1_tables_are_checked_against_the_other_files(earlier, name, edit):
    lines = (earlier / name).read_text("utf-8").splitlines(keepends=True)
    (earlier / name).write_text("".join(edit(lines)), "utf-8")
    with pytest.raises(bo.InputError, match=name):
        bo.load(earlier)


@pytest.mark.parametrize("value", [0.0, np.nan, 1e6])
@pytest.mark.parametrize(
    "variable",
    ["posterior/log_profile", "posterior/abundance", "posterior/log_yield", "design/counts"],
)
def test_format_1_draws_are_checked_against_each_other(earlier, variable, value):
    with h5py.File(earlier / "posterior.nc", "r+") as file:
        file[variable][0, :5] = value
    with pytest.raises(bo.InputError, match=r"posterior\.nc"):
        bo.load(earlier)


@pytest.mark.parametrize("field", ["kind", "unit", "options", "format_version"])
def test_format_1_needs_its_whole_record(earlier, field):
    record = json.loads((earlier / "run.json").read_text())
    del record[field]
    (earlier / "run.json").write_text(json.dumps(record))
    with pytest.raises(bo.InputError, match=rf"run\.json.*{field}"):
        bo.load(earlier)


def test_names_that_the_font_lacks_give_one_note(tmp_path, caplog):
    cohort = simulate_cohort(sources=("腫瘍", "正常é"), mixtures=3, references=3, genes=40)
    result = bo.deconvolve(cohort.counts, cohort.samples, method="laplace", progressbar=False)
    caplog.clear()
    with warnings.catch_warnings(action="error"), caplog.at_level(logging.WARNING):
        result.save(tmp_path / "out")
        figure = result.plot_proportions()
        figure.canvas.draw()
    assert figure.axes[1].get_title() == "□□é"
    plt.close(figure)
    assert ["font lacks" in message for message in caplog.messages] == [True]
    assert "font lacks" in (tmp_path / "out" / "report.html").read_text("utf-8")
    assert list(bo.load(tmp_path / "out").proportions["source"][:2]) == ["腫瘍", "正常é"]


def test_only_force_replaces_and_only_what_bayesops_wrote(earlier):
    result = bo.load(earlier)
    result.run["seed"] = 99
    with pytest.raises(bo.InputError, match="--force"):
        result.save(earlier)
    (earlier / "notes.txt").write_text("mine")
    with pytest.raises(bo.InputError, match=r"notes\.txt"):
        result.save(earlier, force=True)
    (earlier / "notes.txt").unlink()
    assert contents(earlier) == contents(FORMAT_1)

    result.save(earlier, force=True)
    assert bo.load(earlier).run["seed"] == 99
    assert list(earlier.parent.iterdir()) == [earlier]


@pytest.mark.parametrize("failure", [OSError, KeyboardInterrupt])
def test_the_earlier_result_comes_back_if_the_new_one_cannot_take_its_place(
    earlier, failure, monkeypatch
):
    def rename(path, target):
        if path.suffix == ".partial":
            raise failure
        os.rename(path, target)

    monkeypatch.setattr(Path, "rename", rename)
    with pytest.raises(failure), folders.writing(earlier, force=True) as staging:
        (staging / "new").touch()
    assert contents(earlier) == contents(FORMAT_1)
    assert list(earlier.parent.iterdir()) == [earlier]


FAILURES = {
    "kill": ("os.kill(os.getpid(), signal.SIGKILL)", -9),
    "ctrl-c": ("os.kill(os.getpid(), signal.SIGINT)", -signal.SIGINT),
    # Past this limit the system refuses writes, as it does on a full disk.
    "full disk": ("resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))", 1),
}


@pytest.mark.skipif(sys.platform == "win32", reason="It uses POSIX signals and limits")
@pytest.mark.parametrize("failure", FAILURES)
def test_a_failure_while_saving_leaves_the_earlier_result_whole(earlier, failure):
    action, status = FAILURES[failure]
    script = f"""
import os, resource, signal, sys
import bayesops as bo
from bayesops.deconvolution import io

signal.signal(signal.SIGINT, signal.default_int_handler)
write = io.write_csv
def write_then_fail(table, path):
    write(table, path)
    if path.name == "profiles.csv":
        {action}
io.write_csv = write_then_fail
bo.load(sys.argv[1]).save(sys.argv[1], force=True)
"""
    finished = subprocess.run(
        [sys.executable, "-c", script, earlier], capture_output=True, text=True
    )
    assert finished.returncode == status, finished.stderr
    assert failure != "full disk" or "File too large" in finished.stderr
    assert contents(earlier) == contents(FORMAT_1)
    assert failure == "kill" or list(earlier.parent.iterdir()) == [earlier]

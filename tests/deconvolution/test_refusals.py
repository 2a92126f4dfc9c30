"""Bad input ends with status 2, a message that helps, and nothing written or compiled."""

import subprocess
import sys

import numpy as np
import pytest

import bayesops as bo
from bayesops import cli
from bayesops.deconvolution.analysis import advice
from bayesops.deconvolution.inference.posterior import methods
from bayesops.deconvolution.inputs.cohort import assemble
from bayesops.deconvolution.io import _columns
from bayesops.deconvolution.simulate import simulate_cohort

COHORT = simulate_cohort(sources=("a", "b"), mixtures=4, references=2, genes=300)


def with_cell(table, row, column, value):
    table = table.astype(object)
    table.loc[row, column] = value
    return table


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs in this process, without the settings that the command makes for its own."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cli.signal, "signal", lambda *_: None)
    monkeypatch.setattr(cli.logging.getLogger("bayesops"), "setLevel", lambda _: None)
    monkeypatch.setattr(cli, "set_up_caches", lambda: None)
    monkeypatch.setattr(cli.gc, "freeze", lambda: None)

    def run(counts, sheet, options):
        (COHORT.counts if counts is None else counts).to_csv("counts.csv")
        (COHORT.samples if sheet is None else sheet).to_csv("sheet.csv", index=False)
        arguments = ["deconvolve", "counts.csv", "--samples", "sheet.csv", "-o", "out", *options]
        monkeypatch.setattr(sys, "argv", ["bayesops", *arguments])
        with pytest.raises(SystemExit) as ending:
            cli.main()
        return ending.value.code, capsys.readouterr().err

    return run


@pytest.mark.parametrize(
    ("counts", "sheet", "options", "words"),
    [
        (with_cell(COHORT.counts, "gene_7", "a_1", -3), None, [], ["counts.csv", "gene_7", "a_1"]),
        (with_cell(COHORT.counts, "gene_7", "a_1", np.nan), None, [], ["counts.csv", "gene_7"]),
        (COHORT.counts.assign(a_2=0), None, [], ["a_2"]),
        (np.log2(COHORT.counts + 1), None, [], ["counts.csv", "log"]),
        (COHORT.counts[:5], None, [], ["counts.csv", "only 5 genes"]),
        (COHORT.counts.drop(columns="b_1"), None, [], ["sheet.csv", "b_1"]),
        (None, COHORT.samples[4:], [], ["sheet.csv", "nothing to split"]),
        (None, COHORT.samples[:6], [], ["sheet.csv", "one source only", "--unknown"]),
        (None, COHORT.samples[:4], ["--unknown", "x"], ["sheet.csv", "no pure sample"]),
        (None, COHORT.samples[2:6], ["--unknown", "x"], ["sheet.csv", "2 mixture(s)"]),
        (None, None, ["--unknown", "A"], ["'A'", "has pure samples in"]),
        (
            None,
            COHORT.samples.assign(known_c=[0.5] + [None] * 7),
            [],
            ["sheet.csv", "known_c", "--unknown c"],
        ),
        (None, None, ["--markers", "human"], ["counts.csv", "0 of the", "same kind of id"]),
        (None, None, ["--markers", "missing.csv"], ["missing.csv"]),
        (None, None, ["--draws", "0"], ["--draws", "10 or more"]),
        (None, None, ["--target-accept", "80"], ["--target-accept", "between 0 and 1"]),
        (None, None, ["--method", "laplace", "--target-accept", "0.9"], ["is for NUTS"]),
        (None, None, ["--method", "laplace", "--scheduler", "x"], ["no chains", "--scheduler"]),
        (None, None, ["--method", "advi"], ["'advi'", "use laplace"]),
        (None, None, ["--dtype", "float16"], ["--dtype", "float32"]),
        (None, None, ["--content", "sheet.csv"], ["--content", "--reference"]),
        (None, None, ["--seed", "-1"], ["--seed"]),
        (None, None, ["--device", "tpu"], ["'tpu'", "cuda"]),
        (None, None, ["-o", "sheet.csv"], ["sheet.csv is a file"]),
        (None, None, ["-o", "sheet.csv/out"], ["Cannot write to"]),
        (None, None, ["-o", "..", "--force"], ["counts.csv would be lost"]),
    ],
)
def test_the_command_refuses(counts, sheet, options, words, command, tmp_path, monkeypatch):
    monkeypatch.setattr(methods, "infer", lambda *_: pytest.fail("began to sample"))
    status, message = command(counts, sheet, options)
    assert status == 2
    assert all(word in message for word in words), message
    assert sorted(path.name for path in tmp_path.iterdir()) == ["counts.csv", "sheet.csv"]


def test_running_out_of_memory_says_so(command, monkeypatch):
    def infer(*_):
        raise MemoryError

    monkeypatch.setattr(methods, "infer", infer)
    status, message = command(None, None, [])
    assert status == 1
    assert "Error: The run is out of memory" in message


def test_the_sheet_is_read_once(command, monkeypatch):
    read, files = _columns.read_small_table, []
    monkeypatch.setattr(_columns, "read_small_table", lambda *a: files.append(a[0]) or read(*a))
    assert command(None, None, ["--method", "laplace"])[0] == 0
    assert files == ["sheet.csv"]


def test_a_marker_belongs_to_one_source():
    markers = {"c": ["gene_1", "gene_2"], "d": ["gene_2", "gene_3"]}
    with pytest.raises(bo.InputError, match="gene_2"):
        bo.deconvolve(COHORT.counts, COHORT.samples, markers=markers)


def test_built_in_markers_are_found_by_symbol_and_by_versioned_id():
    symbols = ["PTPRC", "CD53", "LAPTM5", "DCN", "LUM", "COL1A2"]
    ids = [81237, 143119, 162511, 11465, 139329, 164692]
    for names in (symbols, [f"ENSG{number:011d}.7" for number in ids]):
        counts = COHORT.counts.set_axis([*names, *COHORT.counts.index[6:]])
        cohort = assemble(counts, COHORT.samples, None, "human")
        assert list(cohort.sources[cohort.marker_source[:6]]) == ["immune"] * 3 + ["stromal"] * 3


def test_weak_designs_are_warned_of():
    def warnings(counts, sheet, unknown=None):
        return " ".join(advice.warn_of_design(assemble(counts, sheet, unknown, None)))

    sound = simulate_cohort(genes=300)
    assert warnings(sound.counts, sound.samples) == ""
    assert "a has only 2 pure" in warnings(COHORT.counts, COHORT.samples)
    assert "Only the prior" in warnings(COHORT.counts, COHORT.samples[:6], "b")
    shuffled = COHORT.counts.copy()
    shuffled[["a_1", "a_2"]] = shuffled[["a_1", "a_2"]].to_numpy()[::-1]
    assert "of a resemble none" in warnings(shuffled, COHORT.samples)


def test_help_loads_nothing_heavy():
    script = """
import sys
from bayesops.cli import main
sys.argv = ["bayesops", "--help"]
try:
    main()
finally:
    assert not {"pymc", "pytensor", "numba", "pandas", "jax", "matplotlib"} & set(sys.modules)
"""
    finished = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    assert "deconvolve" in finished.stdout

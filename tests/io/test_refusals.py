"""Input that cannot be used gets a message with its cause and place."""

import contextlib
import gzip
import io
import os
import zipfile

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bayesops import InputError
from bayesops.deconvolution.io import iter_counts, read_counts, read_markers, read_samples
from tests.io.checks import assert_refused, assert_same, notes

GOOD = "gene,a,b\ng1,10,200\ng2,30,400\n"


@pytest.mark.parametrize(
    ("content", "fragments"),
    [
        (GOOD + "g3,-1,5\n", ["line 4", "'g3'", "'a'", "negative"]),
        (GOOD + "g3,1,\n", ["line 4", "'g3'", "'b'", "missing"]),
        (GOOD + "\ng3,NA,1\n", ["line 5", "'a'", "missing"]),
        (GOOD + "g3,1,inf\n", ["line 4", "too large"]),
        (GOOD + "g3,1,#DIV/0!\n", ["line 4", "'b'", "not a number"]),
        (GOOD + "g3,1", ["line 4", "truncated"]),
        (GOOD + "g3,1,2,3\ng4,1,2\n", ["line 4", "4 cells"]),
        (GOOD + '"g3,1,2\n', ["line 4", "quote"]),
        ("gene,a,b\ng0,,\ng1,1,2\ng2,3,4\n", ["line 2", "missing"]),
        ("ENSG00000001\t\nENSG00000002\t4\nENSG00000003\t4\n", ["line 1", "missing"]),
        ("A1BG\tNA\nA2M\t4\nTP53\t4\n", ["line 1", "missing"]),
        ("gene,a,a\ng1,1,2\n", ["more than one sample", "'a'"]),
        ("gene,a,,b\ng1,1,2,3\n", ["column 3", "no name"]),
        ("g1,1,2\ng2,3,4\n", ["line 1", "header"]),
        ("a,b\n0,1\n0,2\n0,3\n", ["no gene ids"]),
        ("N1,N2,T1\n1452,518,12138\n3,9,17\n", ["no gene ids", "'N1'", "'1452'"]),
        ("sample_a,sample_b\n1452,518\n3,9\n", ["no gene ids", "'sample_a'"]),
        ("myeloid,T cell\n1452,518\n3,9\n", ["no gene ids", "'myeloid'"]),
        (
            "ENSG00000001,ENSG00000002,ENSG00000003\n1452,518,7\n3,9,1\n",
            ["no column of sample names"],
        ),
        ("0\t1\n0\t5\n7\t9\n", ["no gene ids"]),
        ("gene,a,b\n,10,200\n,30,400\n", ["no gene ids", "is empty"]),
        ("gene,a,b\n", ["no rows of counts"]),
        ("sample,source,estimate_x\na,,0.5\n", ["--samples"]),
        ("gene,TPM\ng1,2.5\n", ["'TPM'", "--allow-normalized"]),
        ("#1.2\n3\t1\nName\tDescription\ta\ng1\tx\t1\ng2\tx\t1\n", ["states 3 genes"]),
        ("\n \n", ["empty"]),
        (b"", ["empty"]),
        (bytes(range(256)) * 4, ["binary"]),
        (b"<!DOCTYPE html><html>", ["web page"]),
        (b"\xd0\xcf\x11\xe0" + bytes(600), [".xlsx"]),
        (b"PK\x03\x04 cut short", ["truncated"]),
        (gzip.compress(b"X\n\x00\x00\x00\x03"), ["write.csv(as.matrix(readRDS("]),
        (gzip.compress(GOOD.encode())[:-10], ["truncated"]),
        (GOOD.encode("utf-16")[:-1], ["truncated"]),
    ],
    ids=lambda value: value[-1] if isinstance(value, list) else "",
)
def test_bad_files(put, content, fragments):
    assert_refused(lambda: read_counts(put(content)), "table.csv", *fragments)


def test_bad_sources(put, tmp_path):
    assert_refused(lambda: read_counts(tmp_path / "absent.csv"), "absent.csv", "does not exist")
    assert_refused(lambda: read_counts(tmp_path), "no count files")
    assert_refused(lambda: read_samples(tmp_path), "folder")
    assert_refused(lambda: read_counts([]), "empty")
    assert_refused(lambda: read_counts(np.ones((2, 2))), "ndarray")
    assert_refused(lambda: read_counts(put(GOOD), layer="counts"), "--layer")
    assert_refused(lambda: list(iter_counts(put(GOOD), 0)), "at least one")


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="Windows has no named pipes in folders")
def test_a_pipe_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert_refused(lambda: read_counts(tmp_path / "pipe"), "pipe")


def test_normalized_values_need_the_flag(put, cohort):
    cpm = cohort / cohort.sum() * 1e6
    common = cpm[cohort.mean(axis=1) > 30]
    for table in (cpm, cpm.round(2), common, cpm.iloc[:, :1], cohort / cohort.sum()):
        path = put(table.to_csv())
        assert_refused(lambda p=path: read_counts(p), "--allow-normalized (allow_normalized=True)")
        counts = read_counts(path, allow_normalized=True)
        assert_same(counts, table)
        assert "normalised" in notes(counts) and read_counts(counts) is counts


def test_whole_counts_at_a_depth_of_a_million_pass(cohort):
    rng = np.random.default_rng(1)
    for name in cohort:
        cohort[name] = rng.multinomial(10**6, cohort[name] / cohort[name].sum())
    assert read_counts(cohort).attrs["notes"] == []


def test_logs_are_refused_even_with_the_flag(put, cohort):
    for logs in (np.log2(cohort + 1), np.log10(cohort + 1).round(1), np.log2(cohort + 0.5)):
        path = put(logs.to_csv())
        assert_refused(lambda p=path: read_counts(p, allow_normalized=True), "log values", "'s")


def test_logs_of_a_shallow_library(cohort):
    shallow = cohort.clip(upper=1).mask(cohort > 200, 6)
    assert_refused(lambda: read_counts(np.log2(shallow + 1)), "log values")


def test_streaming_checks_the_last_sample_before_the_first_chunk(put, cohort):
    cohort.iloc[5, -1] = -3
    assert_refused(lambda: next(iter_counts(put(cohort.to_csv()), 1)), "line 7", "'s6'")


def test_compressed_bombs(put):
    member = gzip.compress((b"g" + b",0" * 50_000 + b"\n") * 100)
    assert_refused(lambda: read_counts(put(member * 500)), "250 times")
    assert_refused(lambda: read_counts(put(gzip.compress(b"a" * 2**20) * 5000)), "longer than")
    assert_refused(
        lambda: read_markers(put(gzip.compress(b"\n" * 2**20) * 5000)), "2,000,000 lines"
    )
    book = io.BytesIO()
    with zipfile.ZipFile(book, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/workbook.xml", b" " * (70 << 20))
    assert_refused(lambda: read_counts(put(book.getvalue())), "250 times")


def test_stated_sizes_are_refused_before_allocating(put, tmp_path):
    banner = "%%MatrixMarket matrix coordinate integer general\n"
    assert_refused(lambda: read_counts(put(banner + "900000 900000 1\n1 1 1\n", "a.mtx")), "limit")
    assert_refused(
        lambda: read_counts(put(banner + "9 9 999999999\n1 1 1\n", "a.mtx")), "truncated"
    )
    with h5py.File(tmp_path / "a.h5ad", "w") as file:
        file.create_dataset("X", (900_000, 900_000), "f4", chunks=(10, 10))
        file.create_group("obs")
        file.create_group("var")
    assert_refused(lambda: read_counts(tmp_path / "a.h5ad"), "limit")


def test_too_many_cells(put, cohort, monkeypatch):
    monkeypatch.setattr("bayesops.deconvolution.io._limits.MAX_CELLS", 1000)
    assert_refused(lambda: read_counts(put(cohort.to_csv())), "1,000 values")


def test_an_oversized_table_is_refused_from_its_start(put, monkeypatch):
    monkeypatch.setattr("bayesops.deconvolution.io._limits.EXPANSION_ALLOWANCE", 1 << 20)
    monkeypatch.setattr("bayesops.deconvolution.io._limits.MAX_CELLS", 3 * 10**6)
    digits = np.random.default_rng(0).integers(10, size=10**5).astype(str)
    member = gzip.compress(f"g,{','.join(digits)}\n".encode(), 1)
    assert_refused(lambda: read_counts(put(member * 100)), "3,000,000 values", "its start")


PIECES = [*'\n\n\n,,,\t; "#', *["gene", "sample", "source", "known_a", "1", "2", "0.5", "a", "NA"]]


@settings(max_examples=300)
@given(st.lists(st.sampled_from(PIECES), max_size=25).map("".join))
def test_any_text_is_read_or_refused(tmp_path_factory, content):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    path.write_text(content)
    with contextlib.suppress(InputError):
        counts = read_counts(path)
        assert counts.size and (counts.to_numpy() >= 0).all() and counts.index.is_unique
    with contextlib.suppress(InputError):
        assert read_samples(path).source.index.is_unique
    with contextlib.suppress(InputError):
        assert (read_markers(path) != "").all(axis=None)


def test_too_many_columns_are_refused_before_cells_are_looked_at(put, monkeypatch):
    monkeypatch.setattr("bayesops.deconvolution.io._table.split", None)
    path = put("gene" + ",s" * 2_000_100 + "\ng" + ",1" * 2_000_100 + "\n")
    assert_refused(lambda: read_counts(path), "2,000,100", "limit")

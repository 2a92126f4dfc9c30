"""Sample sheets, markers, and matching their names to the counts."""

import numpy as np
import pandas as pd
import pytest

from bayesops.deconvolution.io import (
    align_samples,
    match_genes,
    read_counts,
    read_markers,
    read_samples,
)
from tests.io.checks import assert_refused, assert_same, notes


def sheet_of(*samples):
    return read_samples(pd.DataFrame({"sample": samples, "source": ""}))


def counts_of(*samples):
    return read_counts(pd.DataFrame([range(1, len(samples) + 1)], ["g"], samples))


def test_a_typed_sheet(put):
    sheet = read_samples(
        put(
            "Sample ID;Source;Estimate T cell;known_tcell (%);age\n"
            "a;T cell;;;1\nb;t  CELL;;;2\nb2;T cell\nc;NA;14,3 %;25;3\nd;mixture;0,125;n/a;4\n"
        )
    )
    assert sheet.source.tolist() == ["T cell"] * 3 + ["", ""]
    assert sheet.estimates["T cell"].dropna().to_dict() == {"c": 0.143, "d": 0.125}
    assert sheet.known["T cell"].dropna().to_dict() == {"c": 0.25}
    assert "'age'" in " ".join(sheet.notes) and sheet.name.endswith("table.csv")


def test_sources_that_differ_in_a_sign_stay_apart(put):
    assert read_samples(put("sample,source\na,CD4+\nb,CD4-\n")).source.nunique() == 2


def test_sheets_from_pandas_and_r(put):
    frame = pd.DataFrame({"sample": ["a", "b"], "source": ["x", None], "known_x": [np.nan, 1 / 3]})
    for source in (
        frame,
        frame.set_index("sample"),
        frame.set_index("sample", drop=False),
        frame.set_index("sample").rename_axis(None),
        put(frame.to_csv(), "1.csv"),
        put(frame.set_index("sample").to_csv(index_label=False, na_rep="NA"), "2.csv"),
        put(frame.set_axis([1, 2]).to_csv(index_label=False, na_rep="NA"), "3.csv"),
    ):
        sheet = read_samples(source)
        assert sheet.source.to_dict() == {"a": "x", "b": ""}
        assert sheet.known.loc["b", "x"] == 1 / 3 and sheet.estimates.shape == (2, 0)


@pytest.mark.parametrize(
    ("content", "fragments"),
    [
        ("patient,source\na,x\n", ["no column 'sample'", "'patient'"]),
        ("sample,sorce\na,x\n", ["no column 'source'"]),
        ("sample,source\n", ["no rows"]),
        ("sample,source\na,x\n,y\n", ["line 3", "no name"]),
        ("sample,source\na,x\na,y\n", ["lines 2 and 3", "'a'"]),
        ("sample,source,estimate_x\na,,70\n", ["line 2", "'estimate_x'", "0.7 or 70%"]),
        ("sample,source,estimate_x\na,,-0.1\n", ["line 2", "not a fraction"]),
        ("sample,source,estimate_x\na,,high\n", ["line 2", "'high'"]),
        ("sample,source,estimate_x\na,,0,7\n", ["line 2", "decimal commas"]),
        ("sample,source,known_x,known_y\na,,0.7,0.7\n", ["line 2", "add up to 1.4"]),
        ("sample,source,known_x\na,x,0.5\n", ["line 2", "pure 'x'"]),
        ("sample,source,known_x,Known X\na,,0.5,0.5\n", ["two columns"]),
    ],
)
def test_bad_sheets(put, content, fragments):
    assert_refused(lambda: read_samples(put(content)), "table.csv", *fragments)


@pytest.mark.parametrize(
    ("columns", "samples"),
    [
        (["TCGA.22.4593", "X001"], ["TCGA-22-4593", "001"]),
        (["TCGA-22-4593", "001"], ["TCGA.22.4593", "X001"]),
        (["liver_1", "LUNG"], ["Liver 1", "lung"]),
        (["/runs/a-1.sorted.bam", "C:\\runs\\b.bam"], ["a-1", "C:\\runs\\b.bam"]),
        (["X.runs.a.1.bam", "X.runs.2b.sorted.bam"], ["a-1", "2b"]),
        (["a/accepted_hits.bam", "b/accepted_hits.bam"], ["a", "b"]),
        (["001", "X010"], ["1", "10"]),
        (["1", "001"], ["1", "001"]),
    ],
)
def test_names_are_matched(columns, samples):
    counts, sheet = align_samples(counts_of(*columns), sheet_of(*samples[::-1]))
    assert counts.loc["g"].to_dict() == {samples[0]: 1, samples[1]: 2}
    assert counts.columns.tolist() == sheet.source.index.tolist() == samples[::-1]
    assert bool(counts.attrs["notes"]) == (columns != samples)


@pytest.mark.parametrize(
    ("columns", "samples"),
    [(["A.1"], ["A-1", "A 1"]), (["ab", "AB"], ["Ab"]), (["CD4-"], ["CD4+"]), (["s10"], ["s1"])],
)
def test_doubtful_names_are_not_matched(columns, samples):
    assert_refused(lambda: align_samples(counts_of(*columns), sheet_of(*samples)), "No sample")


def test_overlap_is_reported_and_gaps_are_refused(cohort):
    cohort["s6"] = 0
    counts = read_counts(cohort)
    aligned, _ = align_samples(counts, sheet_of("s2", "s0"))
    assert_same(aligned, cohort[["s2", "s0"]])
    assert "2 of the 7 samples" in notes(aligned) and "2 of" not in notes(counts)
    assert read_counts(aligned) is aligned
    assert_refused(lambda: align_samples(counts, sheet_of("s0", "s9")), "no counts", "'s9'")
    assert_refused(lambda: align_samples(counts, sheet_of("s0", "s6")), "zero", "'s6'")


def test_the_sheet_reveals_a_transposed_table(put, cohort):
    cohort.iloc[3] = 0
    sheet = sheet_of(*cohort.columns)
    counts, _ = align_samples(read_counts(put(cohort.T.to_csv())), sheet)
    assert_same(counts, cohort)
    assert "transposed" in notes(counts) and "zero" not in notes(counts)
    cpm = (cohort / cohort.sum() * 1e6).T
    assert_refused(lambda: align_samples(read_counts(cpm), sheet), "--allow-normalized")
    assert_same(align_samples(read_counts(cpm, allow_normalized=True), sheet)[0], cpm.T)
    twice = pd.concat([cohort.T, cohort.T[:1]])
    assert_refused(lambda: align_samples(read_counts(twice), sheet), "twice")


def test_numbered_samples_are_not_mistaken_for_entrez_genes(cohort):
    counts = read_counts(cohort.reset_index(drop=True))
    assert_refused(lambda: align_samples(counts, sheet_of("1", "2")), "No sample")


def test_markers(put):
    expected = [["CD3E", "T cell"], ["CD2", "T cell"], ["DCN", "stroma"]]
    path = put("Cell type,Symbol\nT cell,CD3E\nt cell,CD2\nT cell,CD3E\nstroma,DCN\n")
    frame = pd.DataFrame(expected, columns=["gene", "source"])
    for source in (path, frame, {"T cell": ("CD3E", "CD2"), "stroma": "DCN"}):
        assert read_markers(source).to_numpy().tolist() == expected
    assert "1 repeated row" in notes(read_markers(path))
    assert_refused(lambda: read_markers(put("CD3E,T\nCD2,T\n")), "'gene,source'")
    assert_refused(lambda: read_markers(put("gene,source\nCD3E,T\nCD2,\n")), "line 3", "source")
    assert_refused(lambda: read_markers({"T": []}), "'T'")


@pytest.mark.parametrize(
    ("wanted", "available", "positions"),
    [
        (["b", "a", "b", "c"], ["a", "b"], [1, 0, 1, -1]),
        (["ENSG01", "ENSG02.7"], ["ENSG02.1", "ENSG01.3"], [1, 0]),
        (["ENSG01"], ["ENSG01.3_PAR_Y", "ENSG01.3"], [1]),
        (["ENSG01"], ["ENSG01.3", "ENSG01.4"], [-1]),
        (["Cd3e", "HLA-A", "TP53"], ["TP53|7157", "HLA.A", "CD3E"], [2, 1, 0]),
        (["Abc"], ["ABC", "abc"], [-1]),
        (["abc", "ABC"], ["ABC"], [-1, 0]),
        (["AL627309.1"], ["AL627309.6"], [-1]),
        ([], ["a"], []),
        (["TP53", "CD3E", "nothing"], ["ENSG00000198851.9", "ENSG00000141510.2"], [1, 0, -1]),
        (["7157", "916"], ["CD3E", "TP53"], [1, 0]),
        (["SEPT7", "H3-3A", "IGKC"], ["ENSG00000211592", "H3F3A", "SEPTIN7"], [2, 1, 0]),
        (["Cd3e"], ["ENSG00000198851"], [-1]),  # a gene of the mouse
        (["A1BG", "A2M"], ["1", "2", "3"], [-1, -1]),  # row numbers
        (["CD3E"], ["916", "TP53", "ACTB"], [-1]),  # a stray number among symbols
        (["SEPTIN7"], ["SEPT7", "ENSG00000122545"], [-1]),
    ],
)
def test_match_genes(wanted, available, positions):
    found, remarks = match_genes(wanted, available)
    assert found.tolist() == positions
    inexact = any(at >= 0 and available[at] != gene for gene, at in zip(wanted, found, strict=True))
    assert bool(remarks) == inexact


@pytest.mark.parametrize(
    "content",
    [
        "estimate_x,notes\nN1,normal\nT1,,0,7\nT2,,0,45\n",
        "estimate_x,notes\nN1,normal,,\nT1,,0,7\nT2,,0.45,fine\n",
        "estimate_x,notes\nT1,,0,7\nT2,,1,0\n",
        "estimate_x,age,notes\nN1,normal,,65\nT1,,0,7,58\n",
        "estimate_x (%),notes\nT1,,70\nT2,,45,5\n",
        "estimate_x,notes\nT1,,0,7%\n",
    ],
)
def test_unquoted_decimal_commas_are_refused(put, content):
    assert_refused(lambda: read_samples(put(f"sample,source,{content}")), "decimal comma")


@pytest.mark.parametrize(
    ("content", "values"),
    [
        ("known_x,age\nN1,normal,0,65\nT1,,0.7,58\n", [0, 0.7]),
        ("known_x,age,notes\nN1,normal,0,65,old block\nT1,,0.7,58,\n", [0, 0.7]),
        ("known_x,batch\nN1,normal,0,1\nT1,x,1,2\n", [0, 1]),
        ("known_x,known_y\nT1,,0,1\nT2,,1,0\n", [0, 1]),
        ("known_x (%),batch\nT1,,70,1\nT2,,45,2\n", [0.7, 0.45]),
        ("known_x (%),age\nT1,,0.5,61\nT2,,45,52\n", [0.005, 0.45]),
        ("known_x,age\nT1,,0.0,7\n", [0]),
    ],
)
def test_whole_fractions_beside_numbers_are_read(put, content, values):
    assert read_samples(put(f"sample,source,{content}")).known["x"].tolist() == values


def test_a_sheet_passes_through():
    sheet = sheet_of("a")
    assert read_samples(sheet) is sheet


def test_a_rare_source_may_stay_below_one_percent(put):
    sheet = read_samples(put("sample,known_x (%),known_y (%)\na,60,0.5\nb,55,0.8\n"))
    assert sheet.known.to_numpy().tolist() == [[0.6, 0.005], [0.55, 0.008]]

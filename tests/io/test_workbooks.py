"""Workbooks give what their cells show, from the worksheet that is meant."""

import openpyxl
import pandas as pd
import pytest

from bayesops.deconvolution.io import read_counts, read_markers, read_samples
from tests.io.checks import assert_refused, notes

RAW = [["gene", "A", "B"], ["TP53", 700, 300], ["ACTB", 100, 900]]
SCALED = [["gene", "A", "B"], ["TP53", 1000.5, 230.8], ["ACTB", 142.9, 692.3]]
OTHER = [["gene", "C", "D"], ["TP53", 7, 3], ["ACTB", 1, 9]]
SHEET = [["sample", "source"], ["A", "normal"], ["B", None]]


@pytest.fixture
def save(tmp_path):
    def write(sheets, edit=lambda sheet: None):
        book = openpyxl.Workbook()
        book.remove(book.active)
        for title, rows in sheets.items():
            sheet = book.create_sheet(title)
            for row in rows:
                sheet.append(row)
        edit(sheet)
        book.save(tmp_path / "book.xlsx")
        return tmp_path / "book.xlsx"

    return write


@pytest.mark.parametrize(
    "sheets",
    [
        {"normalized_counts": SCALED, "counts": RAW},
        {"Normalized counts": SCALED, "Raw counts": RAW},
        {"Normierte Counts": SCALED, "Rohdaten": RAW},
        {"TPM": OTHER, "Sheet2": RAW},
        {"filtered counts": OTHER, "Counts": RAW},
        {"Samples": SHEET, "Read me": [["Run 7"]], "Data": RAW},
    ],
    ids=lambda sheets: " ".join(sheets),
)
def test_the_raw_counts_are_found(save, sheets):
    counts = read_counts(save(sheets))
    assert counts.loc["TP53"].to_dict() == {"A": 700, "B": 300}
    assert all(repr(title) in notes(counts) for title in sheets)


def test_rival_worksheets_need_the_option(save, put):
    path = save({"Batch 1": RAW, "Batch 2": OTHER})
    assert_refused(lambda: read_counts(path), "'Batch 1', 'Batch 2'", "--worksheet")
    assert read_counts(path, worksheet="batch 2").loc["TP53"].tolist() == [7, 3]
    assert_refused(lambda: read_counts(path, worksheet="3"), "no worksheet '3'", "'Batch 1'")
    assert_refused(lambda: read_counts(put("gene,a\ng,1\n"), worksheet="a"), "for workbooks")


def test_a_faulty_worksheet_is_not_passed_over(save):
    faulty = [["gene", "A", None], ["TP53", 700, 300], ["ACTB", 100, 900]]
    for title in ("counts", "Sheet1"):
        path = save({title: faulty, "Sheet2": SCALED})
        assert_refused(lambda p=path: read_counts(p), "book.xlsx")


def test_worksheets_of_samples_and_markers(save, put):
    markers = [["Symbol", "Cell type"], ["CD3E", "T"]]
    path = save({"a": RAW, "b": SHEET, "c": markers})
    assert read_samples(path).source.to_dict() == {"A": "normal", "B": ""}
    assert read_markers(path).to_numpy().tolist() == markers[1:]
    path = save({"old": SHEET, "new": SHEET[:2]})
    assert_refused(lambda: read_samples(path), "'old', 'new'", "--samples-worksheet")
    assert read_samples(path, worksheet="new").source.to_dict() == {"A": "normal"}
    assert_refused(lambda: read_samples(put("sample\na\n"), worksheet="new"), "not a workbook")


def test_text_cells_are_ambiguous_and_numbers_are_not(save):
    path = save({"a": [["gene", 3.125, "B"], ["TP53", 1.452, 518], ["ACTB", 12.138, 831]]})
    for decimal in (None, ".", ","):
        assert read_counts(path, decimal=decimal)["3.125"].tolist() == [1.452, 12.138]
    path = save({"a": [["gene", "A", "B"], ["TP53", "1.452", 518], ["ACTB", "12.138", 831]]})
    assert_refused(lambda: read_counts(path), "'1.452'", "--decimal")
    assert read_counts(path, decimal=",")["A"].tolist() == [1452, 12138]


@pytest.mark.parametrize("header", ["known_tumor", "known_tumor (%)"])
@pytest.mark.parametrize(("style", "value"), [("0%", 0.7), ("0.0 %", 0.7), ('0"%"', 70)])
def test_percent_cells(save, header, style, value):
    def format_cell(sheet):
        sheet["C2"].number_format = style

    path = save({"a": [["sample", "source", header], ["T1", None, value]]}, format_cell)
    assert read_samples(path).known.loc["T1", "tumor"] == 0.7


def test_percent_cells_that_lost_their_format(save):
    path = save({"a": [["sample", "known_tumor (%)"], ["T1", 0.7], ["T2", 0.45]]})
    for source in (path, pd.read_excel(path)):
        assert_refused(lambda s=source: read_samples(s), "70% or 0.7%")


def test_merged_cells(save):
    def merge(sheet):
        for cells in ("A1:C1", "B3:B5", "C6:C7"):
            sheet.merge_cells(cells)
        sheet["C6"].number_format = "0%"

    rows = [["Run 7"], ["sample", "source", "estimate_x (%)"], ["N1", "normal"], ["N2"], ["N3"]]
    sheet = read_samples(save({"a": [*rows, ["T1", None, 0.7], ["T2"], ["T3"]]}, merge))
    assert sheet.source.tolist() == ["normal"] * 3 + [""] * 3
    assert sheet.estimates["x"].dropna().to_dict() == {"T1": 0.7, "T2": 0.7}
    path = save({"a": [["gene", "source"], ["a", "T"], ["b"]]}, lambda s: s.merge_cells("B2:B3"))
    assert read_markers(path)["source"].tolist() == ["T", "T"]


@pytest.mark.parametrize(
    "about",
    [
        [["gene", "chr", "length"], *OTHER[1:]],
        [["gene", "stat", "padj"], *OTHER[1:]],
        [["Probe", "Alter", "RIN"], ["A", 61, 7], ["B", 58, 9]],
    ],
)
def test_worksheets_about_genes_or_samples_are_passed_over(save, about):
    counts = read_counts(save({"About": about, "Data": RAW}))
    assert counts.loc["TP53"].to_dict() == {"A": 700, "B": 300}


def test_transposed_counts_remain_a_rival(save):
    path = save({"a": SCALED, "b": list(zip(*RAW, strict=True))})
    assert_refused(lambda: read_counts(path), "--worksheet")


def test_a_number_cell_does_not_settle_the_marks_of_text_cells(save):
    path = save({"a": [["gene", "GC", "A"], ["TP53", 0.45, "1.452"], ["ACTB", 0.5, 518]]})
    assert_refused(lambda: read_counts(path), "'1.452'", "--decimal")

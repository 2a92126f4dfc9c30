"""One table, saved in many ways, always reads the same."""

import bz2
import csv
import datetime
import gzip
import io
import lzma
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from bayesops.deconvolution.io import read_counts, read_markers, read_samples
from tests.io.checks import assert_refused, assert_same, notes

TABLES = {
    "counts": [
        ["gene", "001", "Zoë", "b c"],
        ["NA", "1", "2.5", "3"],
        ["TP53", "12345", "0", "6"],
        ["HLA-A", "7", "8.25", "100000"],
    ],
    "samples": [
        ["sample", "source", "estimate_Tümor"],
        ["001", "T cell", ""],
        ["NA", "", "0.7"],
        ["c", "", "0.25"],
    ],
    "markers": [["gene", "source"], ["NA", "T cell"], ["CD3E", "T cell"], ["DCN", "strömal"]],
}
COUNTS = pd.DataFrame(
    [[1, 2.5, 3], [12345, 0, 6], [7, 8.25, 1e5]], ["NA", "TP53", "HLA-A"], ["001", "Zoë", "b c"]
)


def text(rows, separator=",", end="\n", **options):
    out = io.StringIO()
    csv.writer(out, delimiter=separator, lineterminator=end, **options).writerows(rows)
    return out.getvalue()


def commas(rows):
    return [[cell.replace(".", ",") for cell in row] for row in rows]


def zipped(content):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w") as archive:
        archive.writestr("table.csv", content)
    return out.getvalue()


def workbook(*sheets):
    book = openpyxl.Workbook()
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append([float(cell) if "." in str(cell) else cell for cell in row])
    out = io.BytesIO()
    book.save(out)
    return out.getvalue()


DIALECTS = {
    "tabs": lambda rows: text(rows, "\t"),
    "bars": lambda rows: text(rows, "|"),
    "semicolons": lambda rows: text(commas(rows), ";"),
    "quoted decimal commas": lambda rows: text(commas(rows)),
    "all quoted": lambda rows: text(rows, quoting=csv.QUOTE_ALL),
    "spaces": lambda rows: text(rows, " ", quoting=csv.QUOTE_ALL),
    "cr": lambda rows: text(rows, end="\r"),
    "crlf": lambda rows: text(rows, end="\r\n"),
    "no last line end": lambda rows: text(rows).rstrip("\n"),
    "bom": lambda rows: text(rows).encode("utf-8-sig"),
    "utf-16": lambda rows: text(rows, "\t", "\r\n").encode("utf-16"),
    "utf-16 unmarked": lambda rows: text(rows).encode("utf-16-be"),
    "windows": lambda rows: text(rows).encode("cp1252"),
    "stray zero byte": lambda rows: text(rows).replace("NA", "NA\0"),
    "decomposed": lambda rows: text(rows).replace("ë", "e\u0308").replace("ü", "u\u0308"),
    "title": lambda rows: "Run 7, second try\n\n" + text(rows),
    "padded title": lambda rows: text([["Run 7", "", ""], ["", "", ""], *rows], ";"),
    "comment": lambda rows: '# made with "a tool\n' + text(rows),
    "comment with quotes": lambda rows: '# a 5" dish,"b\n' + text(rows),
    "hash header": lambda rows: "#" + text(rows),
    "sep line": lambda rows: "sep=;\n" + text(rows, ";"),
    "empty rows": lambda rows: text([rows[0], [], rows[1], ["", ""], [" "], *rows[2:], []]),
    "stray spaces": lambda rows: text([[f" {cell}\u00a0" for cell in row] for row in rows]),
    "trailing separator": lambda rows: text([[*row, ""] for row in rows]),
    "upper case": lambda rows: text([[rows[0][0].upper(), *rows[0][1:]], *rows[1:]]),
    "extra column": lambda rows: text([[*row, "remark\nin two lines"] for row in rows]),
    "gzip": lambda rows: gzip.compress(text(rows).encode()),
    "bzip2": lambda rows: bz2.compress(text(rows).encode()),
    "xz": lambda rows: lzma.compress(text(rows).encode()),
    "zip": lambda rows: zipped(text(rows)),
    "xlsx": workbook,
    "xlsx with a margin": lambda rows: workbook([[], ["Title"], *([None, *row] for row in rows)]),
    "xlsx after remarks": lambda rows: workbook([["Exported today"]], rows),
}


@pytest.mark.parametrize("dialect", DIALECTS)
def test_every_reader_gives_the_clean_result(put, dialect):
    paths = {kind: put(DIALECTS[dialect](rows), kind) for kind, rows in TABLES.items()}
    assert_same(read_counts(paths["counts"]), COUNTS)
    sheet = read_samples(paths["samples"])
    assert sheet.source.to_dict() == {"001": "T cell", "NA": "", "c": ""}
    np.testing.assert_array_equal(sheet.estimates["Tümor"], [np.nan, 0.7, 0.25])
    assert read_markers(paths["markers"]).to_numpy().tolist() == TABLES["markers"][1:]


@pytest.mark.parametrize(
    ("content", "genes", "samples"),
    [
        ("a,b\ng1,1,2\ng2,3,4\n", "g1 g2", "a b"),
        ('"a" "b"\n"g1" 1 2\n"g2" 3 4\n', "g1 g2", "a b"),
        ("a,b,\ng1,1,2\ng2,3,4\n", "g1 g2", "a b"),
        ("001,002\ng1,1,2\ng2,3,4\n", "g1 g2", "001 002"),
        (",1,2\ng1,1,2\ng2,3,4\n", "g1 g2", "1 2"),
        ("probe,10,20\ng1,1,2\ng2,3,4\n", "g1 g2", "10 20"),
        ("gene,1,2\n7157,1,2\n1e+05,3,4\n", "7157 100000", "1 2"),
        (",gene,a,b\n0,g1,1,2\n1,g2,3,4\n", "g1 g2", "a b"),
        ("a,b,gene\n1,2,g1\n3,4,g2\n", "g1 g2", "a b"),
        ("entrez,a,b,symbol\n7,1,2,A\n9,3,4,B\n", "7 9", "a b"),
        ("chr,start,end,gene_id,a,b\n1,5,9,g1,1,2\n1,7,8,g2,3,4\n", "g1 g2", "a b"),
        (",tumor,tumor\ngene,a,b\n,reads,reads\ng1,1,2\ng2,3,4\n", "g1 g2", "a b"),
        ("gene,a,b\ngroup,x,y\ng1,1,2\ng2,3,4\n", "g1 g2", "a b"),
        ("gene,a,b,Total\ng1,1,2,3\ng2,3,4,7\nTotal,4,6,10\n", "g1 g2", "a b"),
        ("gene,a,b,a_FPKM,b_FPKM\ng1,1,2,.1,.2\ng2,3,4,.3,.4\n", "g1 g2", "a b"),
        (
            "#1.3\n2\t2\t1\t1\nid\tgc2\ta\tb\nage\tna\t5\t6\ng1\t9\t1\t2\ng2\t9\t3\t4\n",
            "g1 g2",
            "a b",
        ),
    ],
)
def test_layouts(put, content, genes, samples):
    expected = pd.DataFrame([[1, 2], [3, 4]], genes.split(), samples.split())
    assert_same(read_counts(put(content)), expected)


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1,234", "1,234,567"], [1234, 1234567]),
        (["1.234", "1.234.567"], [1234, 1234567]),
        (["1,234", "0,5"], [1.234, 0.5]),
        (["1,234", "5000"], [1.234, 5000]),
        (["1.234,5", "2"], [1234.5, 2]),
        (["1\u00a0234", "1'000"], [1234, 1000]),
        (["1e+05", "3000000000"], [1e5, 3e9]),
        (["1.234", "7"] * 30, [1234, 7] * 30),
    ],
)
def test_number_styles(put, cells, values):
    path = put("gene;a\n" + "".join(f"g{at};{cell}\n" for at, cell in enumerate(cells)))
    assert read_counts(path)["a"].tolist() == values


def test_an_ambiguous_number_is_not_guessed(put):
    assert_refused(lambda: read_counts(put("gene;a\ng1;7\ng2;1,234\n")), "line 3", "'1,234'")


def test_a_late_fraction_widens_the_whole_table(put, cohort, monkeypatch):
    monkeypatch.setattr("bayesops.deconvolution.io._limits.BLOCK_CELLS", 500)
    cohort = cohort.astype(float)
    cohort.iloc[-1, 2] = 0.5
    assert_same(read_counts(put(cohort.to_csv(float_format="%g"))), cohort)


def test_dates_and_duplicates_are_reported(put):
    march = datetime.datetime(2024, 3, 1)
    counts = read_counts(put(workbook([["gene", "a"], [march, 1], ["TP53", 5], [march, 2]])))
    assert counts["a"].to_dict() == {"2024-03-01": 3, "TP53": 5}
    assert "into dates" in notes(counts) and "1 duplicate gene id" in notes(counts)


def test_sums_of_duplicates_do_not_overflow(put):
    assert read_counts(put("gene,a\ng,2000000000\ng,2000000000\n")).iloc[0, 0] == 4e9


NAMES = st.text('ab01,;"é =#', min_size=1, max_size=5).map(lambda name: f"q{name}z")


@given(
    genes=st.lists(NAMES, min_size=1, max_size=6, unique=True),
    samples=st.lists(NAMES, min_size=1, max_size=4, unique=True),
    separator=st.sampled_from(",\t"),
    encoding=st.sampled_from(["utf-8", "utf-16", "cp1252"]),
    seed=st.integers(0, 99),
)
def test_what_pandas_writes_comes_back(tmp_path_factory, genes, samples, separator, encoding, seed):
    values = np.random.default_rng(seed).integers(1, 10**6, (len(genes), len(samples)))
    frame = pd.DataFrame(values, pd.Index(genes, name="gene"), samples)
    path = tmp_path_factory.mktemp("table") / "counts"
    frame.to_csv(path, sep=separator, encoding=encoding)
    assert_same(read_counts(path), frame)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_last_line_with_no_end_is_noted(put, encoding):
    content = "gene,A,B\nTP53,700,300\nACTB,100,9"
    assert "last line has no end" in notes(read_counts(put(content.encode(encoding))))
    assert notes(read_counts(put(f"{content}\n".encode(encoding)))) == ""
    assert "no end" in read_samples(put("sample,known_x\na,0.4".encode(encoding))).notes[0]


WORDS = ["Zoë", "µg", "é", "€", "腫瘍", "Опухоль", "ß", "°C", "œ", "😀", "É", "s1"]


@settings(max_examples=150)
@given(
    st.lists(st.sampled_from(WORDS), min_size=1, max_size=3, unique=True),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"]),
)
def test_short_tables_in_any_script(tmp_path_factory, names, encoding):
    content = f"gene,{','.join(names)}\nTP53{',605' * len(names)}\n"
    assume(content.encode(encoding, "replace").decode(encoding) == content)
    path = tmp_path_factory.getbasetemp() / "script.csv"
    path.write_bytes(content.encode(encoding))
    assert read_counts(path).columns.tolist() == names


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("shift", [0, 1])
def test_letters_far_into_a_file(put, encoding, shift):
    start = "gene,a\n" + "".join(f"{at:>1000}x,1\n" for at in range(1044))
    padding = " " * (2**20 - len(start) - 49 - shift)  # the first megabyte ends among the letters
    counts = read_counts(put(f"{start}{padding}{'é' * 50},2\n".encode(encoding)))
    assert counts.index[-1] == "é" * 50


@pytest.mark.parametrize("name", ["counts.csv.gz", "counts.xz", "counts.xlsx"])
def test_the_extension_is_ignored(put, name):
    content = text(TABLES["counts"]).encode()
    for stored in (content, bz2.compress(content)):
        assert_same(read_counts(put(stored, name)), COUNTS)


@pytest.mark.parametrize("shift", range(4))
def test_a_long_file_of_letters_is_judged_by_whole_ones(put, shift):
    names = [f"{'g' * shift}{at}{'é腫' * 200}" for at in range(1400)]
    content = "gene,a\n" + "".join(f"{name},2\n" for name in names)
    for encoding in ("utf-8", "utf-16"):
        assert read_counts(put(content.encode(encoding))).index.tolist() == names


def test_windows_text_far_below_utf8_is_refused(put):
    start = "gene,Zoë\n" + "".join(f"{at:>1000}x,1\n" for at in range(1100))
    assert_refused(lambda: read_counts(put(start.encode() + b"\xe9,2\n")), "mixes encodings")


def test_windows_text_is_noted(put):
    sheet = read_samples(put("sample,source\nZoë,Tümor\nb,Tümor\n".encode("cp1252")))
    assert sheet.source.to_dict() == {"Zoë": "Tümor", "b": "Tümor"}
    assert sum("Windows-1252" in note for note in sheet.notes) == 1


@pytest.mark.parametrize(
    "content", ["sample,source\nÅ,ç\n".encode("mac_roman"), b"sample,source\na,b\0\0\0\0"]
)
def test_other_encodings_are_refused(put, content):
    assert_refused(lambda: read_samples(put(content)), "has another", "CSV UTF-8")


def test_a_quoted_list_of_many_exons(put):
    counts = read_counts(put(f'gene,Chr,a\ng,"{"chr1;" * 40_000}",1\nh,chr2,2\n'))
    assert counts["a"].to_dict() == {"g": 1, "h": 2}

"""Totals, annotations and decimal marks are told by their values, and valid tables pass."""

import copy
import io
import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bayesops.deconvolution.io import align_samples, iter_counts, read_counts, read_samples
from tests.io.checks import assert_refused, assert_same, notes

SMALL = pd.DataFrame({"A": [700, 100], "B": [300, 900]}, ["TP53", "ACTB"])
WORDS = ["Total counts", "Summe", "合計", "Итого", "library size", "GESAMT", "Sum1"]


def sheet_of(**sources):
    return read_samples(pd.DataFrame({"sample": [*sources], "source": [*sources.values()]}))


@given(st.sampled_from(WORDS), st.integers(0, 30), st.integers(0, 4), st.integers(0, 99))
def test_totals_go_wherever_they_stand(word, row, column, seed):
    values = np.random.default_rng(seed).integers(1, 5000, (30, 4))
    table = pd.DataFrame(values, [f"g{at}" for at in range(30)], list("abcd"))
    both = table.copy()
    both.insert(column, word, table.sum(axis=1))
    both = pd.concat([both[:row], both.sum().to_frame(word).T, both[row:]])
    counts = read_counts(both)
    assert_same(counts, table)
    assert notes(counts).count(repr(word)) == 2
    assert read_counts(counts) is counts


@pytest.mark.parametrize("chunk", [1, 2, 3, 7])
def test_a_total_column_is_left_out_of_chunks(put, cohort, chunk, monkeypatch):
    monkeypatch.setattr("bayesops.deconvolution.io._limits.BLOCK_CELLS", 700)
    table = cohort.copy()
    table.insert(3, "Summe", cohort.sum(axis=1))
    assert_same(pd.concat(iter_counts(put(table.to_csv()), chunk), axis=1), cohort)


def test_the_total_of_two_genes(put):
    assert_same(read_counts(put(SMALL.to_csv() + "Total counts,800,1200\n")), SMALL)


def test_totals_of_rounded_fractions_and_of_tallies(put, cohort):
    exact = cohort * np.random.default_rng(0).uniform(0.9, 1.1, cohort.shape)
    rounded = exact.assign(Summe=exact.sum(axis=1))
    rounded.loc["Summe"] = rounded.sum()
    assert_same(read_counts(put(rounded.round(2).to_csv())), exact.round(2))
    tallied = cohort.copy()
    tallied.loc["__no_feature"] = 50_000
    tallied.loc["alle"] = tallied.sum()
    assert_same(read_counts(put(tallied.to_csv())), cohort)


def test_a_total_before_a_mean_and_a_total_twice(cohort):
    total = cohort.sum().to_frame("Summe").T
    assert_same(read_counts(pd.concat([total, cohort, total])), cohort)
    footer = pd.concat([cohort, total, cohort.mean().round().to_frame("Mittel").T])
    assert "Summe" not in read_counts(footer).index


def test_a_total_in_each_of_several_files(put, cohort):
    paths = [
        put(f"{cohort[name].to_csv(header=False)}Summe,{cohort[name].sum()}\n", f"{name}.csv")
        for name in cohort
    ]
    assert_same(read_counts(paths), cohort)


def test_a_total_does_not_hide_tpm(cohort):
    tpm = cohort / cohort.sum() * 1e6
    tpm.loc["Summe"] = tpm.sum()
    assert_refused(lambda: read_counts(tpm), "--allow-normalized")


def test_a_total_from_before_filtering_gets_a_note(cohort):
    cohort.loc["Summe"] = cohort.sum()
    assert "'Summe' exceeds" in notes(read_counts(cohort[100:]))


@pytest.mark.parametrize(
    "content",
    [
        "gene,a,b\nx,1,2\ny,3,4\nz,4,6\n",
        "gene,a,b,c\nx,1,2,3\ny,3,4,7\n",
        "gene,a,b\nx,7000,3000\ny,7000,3000\nz,0,0\n",
        "gene,a,b\nx,7000,7000\ny,3000,3000\n",
        "gene,a,b,c\nx,700,300,100\ny,100,900,1900\n",
        "gene,a,b\nx,700,300\ny,100,900\nz,800,1100\n",
    ],
)
def test_chance_sums_are_no_totals(put, content):
    counts = read_counts(put(content))
    assert_same(counts, pd.read_csv(io.StringIO(content), index_col=0))
    assert counts.attrs["notes"] == []


def test_a_gene_of_a_small_table_is_kept_though_it_is_a_sum(put):
    counts = read_counts(put(SMALL.to_csv() + "EGFR,800,1200\n"))
    assert counts.loc["EGFR"].tolist() == [800, 1200] and "Kept the row 'EGFR'" in notes(counts)


def test_a_sum_that_the_sheet_names_is_a_sample(put, cohort):
    table = cohort[["s0", "s1"]].assign(mix=cohort["s0"] + cohort["s1"])
    counts = read_counts(put(table.to_csv()))
    aligned, _ = align_samples(counts, sheet_of(s0="x", s1="y", mix=""))
    assert_same(aligned, table)
    assert "Left out" not in notes(aligned) and read_counts(aligned) is aligned
    assert_same(align_samples(counts, sheet_of(s0="x", s1=""))[0], table[["s0", "s1"]])


def test_columns_that_are_not_libraries_get_a_note(put, cohort):
    rng = np.random.default_rng(0)
    table = cohort.assign(Länge=rng.integers(200, 9000, 300), Kennung=rng.permutation(300))
    counts = read_counts(put(table.assign(Summe=cohort.sum(axis=1)).to_csv()))
    assert_same(counts, table)
    assert "libraries: 'Länge', 'Kennung'." in notes(counts)
    aligned, _ = align_samples(counts, sheet_of(s0="", Kennung="another species"))
    assert "libraries: 'Länge'." in notes(aligned)


@given(st.integers(0, 999), st.integers(2, 300), st.integers(2, 5))
def test_a_first_sample_is_never_taken_for_ids(seed, genes, samples):
    rng = np.random.default_rng(seed)
    counts = rng.poisson(rng.lognormal(9, 1.5, (genes, 1)) * rng.gamma(5, 0.2, (genes, samples)))
    table = pd.DataFrame(counts).add_prefix("S").set_index("S0")
    assert_refused(lambda: read_counts(table), "no gene ids", "'S0'")


@pytest.mark.parametrize(
    ("header", "genes"), [("Kennung", 300), ("V1", 30), ("NCBI id", 3), ("EntrezGeneNr", 3)]
)
def test_entrez_ids_are_told_by_their_header_or_their_values(put, cohort, header, genes):
    ids = np.random.default_rng(0).permutation(np.arange(1, 50_000))[:genes]
    table = cohort[:genes].set_axis(pd.Index(ids, name=header))
    for source in (table, put(table.to_csv())):
        assert_same(read_counts(source), table.rename(index=str))


def test_the_sheet_is_told_why_its_sample_is_missing(put):
    counts = read_counts(put("gene,a,GC\ng1,1,2\n"))
    assert_refused(lambda: align_samples(counts, sheet_of(a="", GC="")), "of other data: 'GC'")


@pytest.mark.parametrize("name", ["seqc", "rnamix", "gbm", "read", "pdx", "finotello", "retina"])
def test_real_cohorts_pass_and_real_annotations_do_not(shared, name):
    counts = read_counts(shared / "data" / name / "counts.csv.gz")
    assert counts.attrs["notes"] == []
    genes = pd.read_csv(shared / "data/human_genes.csv.gz")
    for key in ("ensembl", "symbol"):
        known = genes.dropna().drop_duplicates(key).set_index(key)
        table = counts.iloc[:, :6].join(known[["length", "entrez"]], how="inner")
        if len(table) > 1000:
            table.attrs = {}
            found = read_counts(table.rename(columns={"length": "Länge", "entrez": "Kennung"}))
            assert "libraries: 'Länge', 'Kennung'." in notes(found)


@pytest.mark.parametrize(
    ("content", "decimal"),
    [
        ("gene;Length;A;B\nTP53;2512;1.452;518\nACTB;1812;12.138;831\n", ","),
        ('gene,entrez_id,A,B\nTP53,7157,"1,452",518\nACTB,60,"12,138",831\n', "."),
        ('gene,A,B\nTP53,"1,452",5180\nACTB,"12,138",831\n', "."),
        ("gene,A,B\nTP53,1.452,518\nACTB,12.138,831\n", ","),
        ("gene\tA\tB\nTP53\t1.452\t5180\nACTB\t12.138\t831\n", ","),
        ("gene;A\nTP53;1.452\nACTB;12.138\n", ","),
    ],
)
def test_the_option_settles_three_digits(put, content, decimal):
    path, other = put(content), ".,".replace(decimal, "")
    assert_refused(lambda: read_counts(path), "line 2", f"--decimal {decimal} (")
    assert read_counts(path, decimal=decimal)["A"].tolist() == [1452, 12138]
    assert next(iter_counts(path, 1, decimal=other))["A"].tolist() == [1.452, 12.138]


def test_the_option_is_checked_against_the_file(put):
    assert_refused(lambda: read_counts(put("gene;a\ng;2.5\n"), decimal=","), "'2.5'", "line 2")
    assert_refused(lambda: read_counts(SMALL, decimal="comma"), "--decimal", "'comma'")


def test_thousands_from_five_digits_on_are_not_decimals(put):
    assert_refused(lambda: read_counts(put("gene\ta\nx\t5180\ny\t12.138\nz\t7\n")), "--decimal")


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize("mark", ".,")
def test_whole_tables_with_thousands_or_three_decimals(put, cohort, separator, mark):
    grouped = cohort.map(lambda count: f"{count:,}".replace(",", mark)).assign(Length=2512)
    assert_same(read_counts(put(grouped.to_csv(sep=separator))), cohort)
    assert_same(read_counts(grouped.iloc[:, :-1].assign(s0=cohort["s0"])), cohort)
    expected = (cohort * 1.0137).round(3)
    for style in ("%.3f", None):
        path = put(expected.to_csv(sep=separator, decimal=mark, float_format=style))
        assert_same(read_counts(path), expected)
    assert_same(read_counts(expected), expected)


def test_thousands_that_pandas_took_for_decimals(cohort):
    text = cohort.map(lambda count: f"{count:,}".replace(",", ".")).to_csv()
    misread = pd.read_csv(io.StringIO(text), index_col=0)
    assert_refused(lambda: read_counts(misread), "thousands separator", "decimal='.'")
    counts = read_counts(misread, decimal=".")
    assert read_counts(counts) is counts


def test_notes_survive_what_programs_do_with_frames(put, tmp_path):
    counts = read_counts(put("gene,a,b\ng,1,2\ng,3,4\n"))
    counts.to_parquet(tmp_path / "a.parquet")
    said = ["Summed the rows of 1 duplicate gene id: 'g'."]
    assert pd.read_parquet(tmp_path / "a.parquet").attrs["notes"] == said
    for frame in (
        pickle.loads(pickle.dumps(counts)),
        copy.deepcopy(counts),
        pd.concat([counts] * 2),
    ):
        assert frame.attrs["notes"] == said and frame.attrs["notes"][0].labels == ("g",)


@pytest.mark.parametrize("chunk", [1, 3, 9])
def test_totals_beside_each_other_and_beside_a_mean(put, cohort, chunk):
    table = cohort.assign(Mittel=cohort.mean(axis=1).round(2))
    both = table.assign(Summe=cohort.sum(axis=1))
    both.insert(2, "Gesamt", both["Summe"])
    chunks = list(iter_counts(put(both.to_csv()), chunk))
    assert_same(pd.concat(chunks, axis=1), table)
    assert "'Mittel', though it is the mean" in notes(chunks[0])


def test_replicates_and_a_dominant_gene_are_no_totals(cohort):
    depth = 10 * cohort[["s0"]].to_numpy() * [1, 1, 2]
    replicates = pd.DataFrame(np.random.default_rng(0).poisson(depth), cohort.index, list("abc"))
    cohort.loc["HBB"] = (cohort.sum() * np.linspace(0.9, 1.1, 7)).round()
    for table in (replicates, cohort):
        counts = read_counts(table)
        assert_same(counts, table)
        assert counts.attrs["notes"] == []

"""The output of each pipeline, alone and one file per sample."""

import gzip
import logging
import subprocess
import sys
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.io import mmwrite

from bayesops.io import iter_counts, read_counts
from tests.io.checks import assert_refused, assert_same, notes

STAR = (
    "N_unmapped\t9\t9\t9\nN_multimapping\t9\t9\t9\nN_noFeature\t9\t9\t9\nN_ambiguous\t9\t9\t9\n"
    "g1\t100\t2\t98\ng2\t50\t1\t49\n"
)


def salmon(*counts):
    rows = [f"ENST0000000{at}.1|x|\t900\t700.5\t5e5\t{n}\n" for at, n in enumerate(counts)]
    return "Name\tLength\tEffectiveLength\tTPM\tNumReads\n" + "".join(rows)


def test_real_files_give_their_published_figures(shared):
    for row in pd.read_csv(shared / "formats/expected.tsv", sep="\t").itertuples():
        counts = read_counts(shared / "formats" / row.file)
        assert counts.shape == (row.distinct_ids, row.samples), row.file
        assert counts.to_numpy().sum() == pytest.approx(row.total, abs=0.01), row.file
        assert ("duplicate" in notes(counts)) == (row.rows > row.distinct_ids), row.file
        assert read_counts(counts) is counts


def test_star_strands(put):
    path = put(STAR, "liver_ReadsPerGene.out.tab")
    default, reverse = read_counts(path), read_counts(path, strand="reverse")
    assert default["liver"].to_dict() == {"g1": 100, "g2": 50}
    assert "--strand reverse (strand='reverse')" in notes(default)
    assert reverse["liver"].tolist() == [98, 49] and "--strand" not in notes(reverse)
    assert_refused(lambda: read_counts(path, strand="yes"), "'forward'")


@pytest.mark.parametrize(
    "content",
    [
        "g1\t3\ng2\t4\n__no_feature\t99\n",
        "g1\tA\tcoding\t3\ng2\tB\tcoding\t4\n__no_feature\t\t\t99\n",
        "\tliver.bam\ng1\t3\ng2\t4\n__ambiguous\t99\n",
        "gene\tcount\ng1\t3\ng2\t4\nno_feature\t99\n",
        "gene_id\ttranscript_id(s)\tlength\teffective_length\texpected_count\tTPM\tFPKM\n"
        "g1\tt1,t2\t9\t8\t3.00\t1.5\t2.5\ng2\tt3\t9\t8\t4.00\t1.5\t2.5\n",
        '# Program:featureCounts; Command:"featureCounts" "-a"\n'
        "Geneid\tChr\tStart\tEnd\tStrand\tLength\t/runs/liver/Aligned.sortedByCoord.out.bam\n"
        "g1\t1\t5\t9\t+\t5\t3\ng2\t1\t15\t19\t-\t5\t4\n",
    ],
)
def test_one_sample_files(put, content):
    assert read_counts(put(content, "liver.counts.txt")).to_dict() == {"liver": {"g1": 3, "g2": 4}}


@pytest.mark.parametrize(
    "table",
    [
        "ENST00000000,A\nENST00000001,A\nENST00000002,B\n",
        "GENEID\tTXNAME\nA\tENST00000000.1\nA\tENST00000001.1\nB\tENST00000002.1\n",
        {"ENST00000000": "A", "ENST00000001": "A", "ENST00000002": "B"},
        pd.DataFrame({"t": [f"ENST0000000{at}" for at in range(3)], "g": list("AAB")}),
    ],
)
def test_a_salmon_folder_is_summed_by_gene(put, tmp_path, table):
    put(salmon(1.5, 2, 3, 9), "run/a/quant.sf")
    put(gzip.compress(salmon(4, 5, 6.25, 9).encode()), "run/b/quant.sf.gz")
    put("x\t1\n", "run/b/aux_info/ambig_info.tsv")
    counts = read_counts(tmp_path / "run", tx2gene=put(table) if isinstance(table, str) else table)
    assert counts.to_dict() == {"a": {"A": 3.5, "B": 3}, "b": {"A": 9, "B": 6.25}}
    assert "1 of 4 transcripts" in notes(counts) and len(counts.attrs["files"]) == 2


def test_bad_transcript_tables(put):
    path = put(salmon(1, 2), "quant.sf")
    assert_refused(lambda: read_counts(path, tx2gene={"t1": "A"}), "none of its ids", "--tx2gene")
    assert_refused(lambda: read_counts(path, tx2gene=put("t1,A\nt1,B\n")), "line 2", "both")


def test_files_join_by_id_on_the_genes_they_share(put):
    first = put("ENSG00000001.1\t1\nENSG00000002.1\t2\nENSG00000003.1\t3\n", "a.htseq.counts")
    second = put("gene,b,c\nENSG00000002.5,20,21\nENSG00000001.1,10,11\nnew,4,5\n")
    counts = read_counts([first, second])
    assert counts.to_numpy().tolist() == [[1, 10, 11], [2, 20, 21]]
    assert counts.columns.tolist() == ["a", "b", "c"]
    assert "'ENSG00000003.1', 'new'" in notes(counts)
    assert_refused(lambda: read_counts([first, put("TP53\t1\n", "d.txt")]), "d.txt", "annotation")
    assert_refused(lambda: read_counts([first, first]), "twice")


def test_files_with_one_header_are_named_by_path(put):
    paths = [put(f"gene,x.bam\ng1,{at}\n", f"{name}/counts.csv") for at, name in enumerate("ab", 1)]
    assert read_counts(paths).to_dict() == {"a": {"g1": 1}, "b": {"g1": 2}}


def test_a_table_with_genes_across_is_transposed(put, cohort):
    cohort.index = ["ACTB", "GAPDH", "B2M", "GC", "CPM", *cohort.index[5:]]
    for source in (put(cohort.T.to_csv(index_label="sample")), cohort.T):
        counts = read_counts(source)
        assert_same(counts, cohort)
        assert "transposed" in notes(counts)
        assert_same(pd.concat(iter_counts(source, 3), axis=1), cohort)


@pytest.mark.parametrize("storage", [np.asarray, sparse.csr_matrix, sparse.csc_matrix])
def test_anndata_in_memory_and_on_disk(tmp_path, cohort, storage, monkeypatch):
    import anndata

    monkeypatch.setattr("bayesops.io._limits.BLOCK_CELLS", 700)
    data = anndata.AnnData(np.log1p(cohort.T))
    data.layers["umis"] = storage(cohort.T.to_numpy(np.float32))
    data.write_h5ad(tmp_path / "a.h5ad")
    for source in (data, tmp_path / "a.h5ad"):
        assert_same(read_counts(source, layer="umis"), cohort)
        assert_same(pd.concat(iter_counts(source, 3, layer="umis"), axis=1), cohort)
        assert_refused(lambda s=source: read_counts(s), "log values", "'umis'", "--layer")
        assert_refused(lambda s=source: read_counts(s, layer="nope"), "'X', 'umis'")
    data.layers["counts"] = data.layers["umis"]
    assert_same(read_counts(data), cohort)
    content = (tmp_path / "a.h5ad").read_bytes()
    (tmp_path / "a.h5ad").write_bytes(content[: len(content) // 2])
    assert_refused(lambda: read_counts(tmp_path / "a.h5ad"), "truncated")


@pytest.mark.parametrize("turned", [False, True])
def test_mtx(put, tmp_path, cohort, turned):
    with gzip.open(tmp_path / "matrix.mtx.gz", "wb") as stream:
        mmwrite(stream, sparse.coo_array((cohort.T if turned else cohort).to_numpy()))
    assert_refused(lambda: read_counts(tmp_path), "features.tsv")
    put("".join(f"{gene}\tSYMBOL\tGene Expression\n" for gene in cohort.index), "features.tsv")
    put("\n".join(cohort.columns), "barcodes.tsv")
    assert_same(read_counts(tmp_path), cohort)
    put("a\nb\n", "barcodes.tsv")
    assert_refused(lambda: read_counts(tmp_path), "barcodes.tsv has 2")


def test_frames(cohort):
    untidy = cohort.astype({"s0": str, "s1": "Int64"}).assign(symbol="x", length=5)
    assert_same(read_counts(untidy.reset_index(names="gene")), cohort)
    assert read_counts(cohort.reset_index(drop=True)).index[1] == "1"
    untidy.loc["g5", "s0"] = "many"
    assert_refused(lambda: read_counts(untidy), "'g5'", "'s0'", "'many'")


def test_the_result_does_not_alias_its_source(cohort):
    source = cohort.astype(np.int32)
    counts = read_counts(source)
    source.iloc[0, 0] = counts.iloc[1, 0] = -1
    assert counts.iloc[0, 0] >= 0 and source.iloc[1, 0] >= 0 and not source.attrs


def test_reading_a_result_again_repeats_nothing_and_still_checks(put, cohort, caplog):
    path = put(cohort.assign(Length=7).to_csv())
    with caplog.at_level(logging.WARNING, "bayesops.io"):
        counts = read_counts(path)
        assert read_counts(counts) is counts
    assert caplog.messages == counts.attrs["notes"] != []
    assert counts.attrs["files"] == [str(path)]
    assert_refused(lambda: read_counts(np.log1p(counts)), "log values")


@pytest.mark.parametrize("chunk", [1, 3, 7, 50])
def test_chunks_add_up_to_the_table(put, cohort, chunk, monkeypatch):
    monkeypatch.setattr("bayesops.io._limits.BLOCK_CELLS", 700)
    files = [put(cohort[name].to_csv(sep="\t", header=False), f"{name}.txt") for name in cohort]
    for source in (put(cohort.to_csv()), files, cohort):
        chunks = list(iter_counts(source, chunk))
        assert chunks[0].shape[1] == min(chunk, 7) and chunks[-1].attrs["n_samples"] == 7
        assert_same(pd.concat(chunks, axis=1), cohort)


def test_expected_genes_reveal_a_transposed_table(put, cohort):
    for table in (cohort, cohort.T):
        chunks = iter_counts(put(table.to_csv()), 3, expected_genes=["g1", "g7"])
        assert_same(pd.concat(chunks, axis=1), cohort)


def test_streaming_memory_does_not_follow_the_table(put, monkeypatch):
    monkeypatch.setattr("bayesops.io._limits.BLOCK_CELLS", 20_000)
    monkeypatch.setattr("bayesops.io._matrix._SPOOL_BYTES", 1 << 16)
    genes, samples = 3000, 800
    header = "gene" + "".join(f",s{at}" for at in range(samples))
    path = put("\n".join([header, *(f"g{at}" + ",3" * samples for at in range(genes))]))
    tracemalloc.start()
    total = sum(chunk.to_numpy().sum() for chunk in iter_counts(path, 40))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert total == 3 * genes * samples
    assert peak < 4 * genes * samples / 2


def test_importing_the_readers_loads_no_sampler():
    code = "import sys, bayesops.io; print({'pymc', 'pytensor', 'numba'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"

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
from xopen import xopen

from bayesops.deconvolution.io import iter_counts, read_counts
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


def test_star_counts_from_the_gdc(put):
    content = (
        "# gene-model: GENCODE v36\n"
        "gene_id\tgene_name\tgene_type\tunstranded\tstranded_first\tstranded_second\t"
        "tpm_unstranded\tfpkm_unstranded\tfpkm_uq_unstranded\n"
        "N_unmapped\t\t\t9\t9\t9\t\t\t\n"
        "ENSG00000002586.20\tCD99\tprotein_coding\t70\t30\t40\t1.5\t2.5\t3.5\n"
        "ENSG00000002586.20_PAR_Y\tCD99\tprotein_coding\t3\t1\t2\t0.1\t0.2\t0.3\n"
    )
    path = put(content, "liver.rna_seq.augmented_star_gene_counts.tsv")
    expected = {"ENSG00000002586.20": 70, "ENSG00000002586.20_PAR_Y": 3}
    assert read_counts(path).to_dict() == {"liver": expected}
    assert read_counts(path, strand="forward")["liver"].tolist() == [30, 1]


def test_zstandard(put, cohort):
    with xopen(path := put("", "counts.csv.zst"), "wt") as file:
        cohort.to_csv(file, lineterminator="\n")
    assert_same(read_counts(path), cohort)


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
        "target_id\tlength\teff_length\test_counts\ttpm\n"
        "g1\t900\t700.5\t3\t4e5\ng2\t900\t700.5\t4\t6e5\n",
        "#1.2\n2\t1\nName\tDescription\tliver\ng1\tTP53\t3\ng2\tACTB\t4\n",
        '"width"\t"liver"\n"g1"\t2512\t3\n"g2"\t1812\t4\n',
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

    monkeypatch.setattr("bayesops.deconvolution.io._limits.BLOCK_CELLS", 700)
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
    assert_refused(lambda: read_counts(cohort.set_axis([""] * 300)), "no gene ids")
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
    monkeypatch.setattr("bayesops.deconvolution.io._limits.BLOCK_CELLS", 700)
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
    monkeypatch.setattr("bayesops.deconvolution.io._limits.BLOCK_CELLS", 20_000)
    monkeypatch.setattr("bayesops.deconvolution.io._matrix._SPOOL_BYTES", 1 << 16)
    genes, samples = 3000, 800
    header = "gene" + "".join(f",s{at}" for at in range(samples))
    path = put("\n".join([header, *(f"g{at}" + ",1" * samples for at in range(genes))]))
    tracemalloc.start()
    total = sum(chunk.to_numpy().sum() for chunk in iter_counts(path, 40))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert total == genes * samples
    assert peak < 4 * genes * samples / 2


def test_importing_the_readers_loads_no_sampler_and_no_format_library():
    heavy = {"pymc", "pytensor", "numba", "scipy"}
    heavy |= {"anndata", "h5py", "openpyxl", "xopen", "charset_normalizer"}
    code = f"import sys, bayesops.deconvolution.io; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


FEATURECOUNTS = "Geneid\tChr\tStart\tEnd\tStrand\tLength"
WITH_HEADERS = {
    "entrez": '"","A","B"\n"{x}",700,300\n"{y}",100,900\n',
    "annotations": "gene,entrezgene,Length (bp),A,B,Total counts\n"
    "{x},7157,2512,700,300,1000\n{y},60,1812,100,900,1000\n",
    "fpkm": "gene,A,B,A_FPKM,B normalized\n{x},700,300,1.5,2.5\n{y},100,900,3.5,4.5\n",
    "statistics": "id,A,B,log2FoldChange,padj\n{x},700,300,-1.5,NA\n{y},100,900,3.5,0.1\n",
    "row numbers": "Nr,Gen,A,B\n1,G{x},700,300\n2,G{y},100,900\n",
    "filtered row numbers": ",gene,A,B\n4,G{x},700,300\n9,G{y},100,900\n",
    "extra attributes": f"{FEATURECOUNTS}\tlevel\tA.bam\tB.bam\n".replace("\t", ",")
    + "{x},17,1,9,-,9,2,700,300\n{y},7,1,9,-,9,1,100,900\n",
    "title": "Run 7,,\ngene,A,B\n{x},700,300\n{y},100,900\n",
}


@pytest.mark.parametrize("layout", WITH_HEADERS)
def test_a_frame_is_read_as_its_file(put, layout):
    path = put(WITH_HEADERS[layout].format(x=7157, y=60))
    ids = ["G7157", "G60"] if "row numbers" in layout else ["7157", "60"]
    expected = pd.DataFrame({"A": [700, 100], "B": [300, 900]}, ids)
    assert_same(read_counts(path), expected)
    for options in ({}, {"index_col": 0}, {"dtype": str}):
        assert_same(read_counts(pd.read_csv(path, **options)), expected)


def test_frames_of_pipelines_files(put):
    frame = pd.read_csv(put(salmon(1.5, 2)), sep="\t")
    assert read_counts(frame).to_numpy().tolist() == [[1.5], [2]]
    for content, header in ((STAR, None), (STAR, 0), ("ENSG00000001\t3\nENSG00000002\t4\n", 0)):
        frame = pd.read_csv(put(content), sep="\t", header=header)
        assert_refused(lambda f=frame: read_counts(f), "no header", "path")


@pytest.mark.parametrize("scaled", ["scaled_estimate", "Anteil"])
def test_one_count_beside_its_fractions(put, scaled):
    content = f"gene_id\traw_count\t{scaled}\nTP53|7157\t700.00\t1.2e-05\nACTB|60\t100.00\t0.3\n"
    counts = read_counts(put(content, "A.genes.results"))
    assert counts.to_dict() == {"A": {"TP53|7157": 700, "ACTB|60": 100}}


def test_htseq_with_several_alignments(put, cohort):
    table = cohort[["s0", "s1"]].to_csv(sep="\t", header=False)
    counts = read_counts(put(table + "__no_feature\t5\t6\n", "run.txt"))
    assert_same(counts, cohort[["s0", "s1"]].set_axis(["run_1", "run_2"], axis=1))
    versions = "g1\t16\t7\t3\ng2\t13\t1\t9\n__no_feature\t\t5\t6\n"
    assert read_counts(put(versions)).to_numpy().tolist() == [[7, 3], [1, 9]]


@pytest.mark.parametrize("annotations", [0, 250])
def test_gct_with_row_numbers(put, annotations):
    head = f"#1.3\n2\t2\t2\t{annotations}\nid\tName\tDescription\tA\tB\n"
    between = "".join(f"trait{at}\tna\tna\t{at}\t1\n" for at in range(annotations))
    counts = read_counts(put(f"{head}{between}0\tg1\tTP53\t7\t3\n1\tg2\tACTB\t1\t9\n"))
    assert counts.to_dict() == {"A": {"g1": 7, "g2": 1}, "B": {"g1": 3, "g2": 9}}


def test_an_rsem_folder_with_a_transcript_table(put, tmp_path):
    for name in "ab":
        put("gene_id\texpected_count\nG\t3.5\n", f"run/{name}.genes.results")
    expected, table = {name: {"G": 3.5} for name in "ab"}, {"t1": "G", "t2": "G"}
    assert read_counts(tmp_path / "run", tx2gene=table).to_dict() == expected
    for name in "ab":
        rows = "t1\tG\t1.5\nt2\tG\t2\n"
        put(f"transcript_id\tgene_id\texpected_count\n{rows}", f"run/{name}.isoforms.results")
    counts = read_counts(tmp_path / "run", tx2gene=table)
    assert counts.to_dict() == expected and "2 transcripts into 1 gene" in notes(counts)


def test_only_genes_are_read_from_cell_ranger(put, tmp_path):
    import anndata

    values, types = np.array([[7, 3], [5, 5], [1, 9]]), ["Gene Expression", "Peaks"] * 2
    mmwrite(tmp_path / "matrix.mtx", sparse.coo_array(values))
    put("".join(f"f{at}\tx\t{types[at]}\n" for at in range(3)), "features.tsv")
    put("A\nB\n", "barcodes.tsv")
    var = pd.DataFrame({"feature_types": types[:3]}, ["f0", "f1", "f2"])
    for source in (tmp_path, anndata.AnnData(values.T, pd.DataFrame(index=["A", "B"]), var)):
        counts = read_counts(source)
        assert counts["A"].to_dict() == {"f0": 7, "f2": 1} and "'f1'" in notes(counts)


def test_h5ad_as_other_programs_write_it(tmp_path, cohort):
    import anndata
    import h5py

    path, table = tmp_path / "a.h5ad", cohort[:7]
    anndata.AnnData(table.T, layers={"counts": sparse.csc_matrix(table.T)}).write_h5ad(path)
    with h5py.File(path, "r+") as file:
        file["layers/counts"].attrs["encoding-type"] = np.bytes_("csc_matrix")
        anndata.io.write_elem(file["var"], "_index", pd.Categorical([*table.index[:6], None]))
    counts = read_counts(path)
    assert_same(counts, table[:6])
    assert "(no id)" in notes(counts)
    with h5py.File(path, "r+") as file:
        file["layers/counts/indices"][0] = 10**6
    assert_refused(lambda: read_counts(path), "damaged")


def test_fractions_beside_whole_counts_need_a_layer(tmp_path, cohort):
    import anndata

    data = anndata.AnnData(cohort.T)
    data.raw = data
    data.X = (cohort * 1.01).T.to_numpy()
    data.write_h5ad(tmp_path / "a.h5ad")
    for source in (data, tmp_path / "a.h5ad", anndata.read_h5ad(tmp_path / "a.h5ad", "r")):
        assert_refused(lambda s=source: read_counts(s), "--layer raw", "--layer X")
        assert_same(read_counts(source, layer="raw"), cohort)
        assert_same(read_counts(source, layer="X"), cohort * 1.01)


def test_the_index_of_a_frame_holds_its_ids(cohort):
    entrez = pd.DataFrame({"A": [700, 100], "about": ["p53", "actin"], "B": [3, 4]}, [7157, 60])
    assert_same(read_counts(entrez), entrez[["A", "B"]].rename(index=str))
    assert_same(read_counts(cohort.rename_axis("Description")), cohort)
    repeated = cohort.set_axis(np.arange(300) // 3 + 7)
    assert_same(read_counts(repeated), repeated.groupby(level=0).sum().rename(index=str))


def test_the_coverage_of_stringtie_is_no_count(put):
    path = put("Gene ID\tStart\tEnd\tCoverage\tFPKM\tTPM\ng\t1\t9\t3.5\t1.2\t2.2\n")
    assert_refused(lambda: read_counts(path), "'FPKM'", "raw counts")


def test_a_feature_with_no_type_is_a_gene():
    import anndata

    var = pd.DataFrame({"feature_types": ["Gene Expression", None, "Peaks"]}, ["f0", "f1", "f2"])
    data = anndata.AnnData(np.array([[7, 3, 1]]), pd.DataFrame(index=["A"]), var)
    assert read_counts(data)["A"].to_dict() == {"f0": 7, "f1": 3}

import gzip
import hashlib
import shutil
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import anndata
import numpy as np
import pandas as pd
import pytest

from bayesops import datasets
from bayesops.deconvolution.io import align_samples, read_samples
from tests.io.checks import assert_refused, assert_same

COUNTS = "RNAmix_celseq2.count.csv.gz"


@pytest.fixture(autouse=True)
def served(tmp_path, monkeypatch):
    """A folder on a local server, which stands in for the real address in every test."""
    folder = tmp_path / "served"
    folder.mkdir()
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setattr(datasets, "_RNAMIX_URL", f"http://127.0.0.1:{server.server_port}/")
    monkeypatch.setenv("BAYESOPS_DATA_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield folder
    server.shutdown()
    server.server_close()


@pytest.fixture
def miniature(served, monkeypatch):
    """The four published files in their own layout, with three wells and three cells."""
    tables = {
        COUNTS: '"A1","A2","A3"\n"ENSG00000000003",7,0,5\n"ENSG00000000419",1,9,4\n'
        '"ERCC-00002",50,60,70\n',
        "RNAmix_celseq2.metadata.csv.gz": '"mix","H2228_prop","H1975_prop","HCC827_prop"\n'
        '"A1",1,1,0,0\n"A2",2,0,1,0\n"A3",3,0.33,0.33,0.33\n',
        "sc_dropseq.count.csv.gz": '"c1","c2","c3"\n"ENSG00000000003",2,8,0\n'
        '"ENSG00000000419",1,5,3\n',
        "sc_dropseq.metadata.csv.gz": '"cell_line_demuxlet","demuxlet_cls"\n'
        '"c1","H1975","SNG"\n"c2","H1975","DBL"\n"c3","HCC827","SNG"\n',
    }
    for name, text in tables.items():
        (served / name).write_bytes(content := gzip.compress(text.encode()))
        monkeypatch.setitem(datasets._SHA256, name, hashlib.sha256(content).hexdigest())
    return served


def test_wells_lose_their_spike_ins_and_are_downloaded_once(miniature):
    from_folder = datasets.load_rnamix(miniature)
    datasets.load_rnamix()
    for file in miniature.iterdir():
        file.unlink()
    for counts, samples, truth in (from_folder, datasets.load_rnamix()):
        assert counts.to_numpy().tolist() == [[7, 0, 5], [1, 9, 4]]
        assert samples.to_numpy().tolist() == [["A1", "H2228"], ["A2", "H1975"], ["A3", ""]]
        assert_same(truth, pd.DataFrame(1 / 3, ["A3"], ["H1975", "H2228", "HCC827"]))


def test_cells_lose_their_doublets(miniature):
    cells = datasets.load_rnamix_cells()
    assert cells.obs["cell_type"].to_dict() == {"c1": "H1975", "c3": "HCC827"}
    assert cells.X.tolist() == [[2, 1], [0, 3]]


def test_a_folder_gives_the_prepared_data(shared):
    folder = shared / "data/rnamix"
    counts, samples, truth = datasets.load_rnamix(folder)
    assert_same(counts, pd.read_csv(folder / "counts.csv.gz", index_col=0))
    assert samples.equals(pd.read_csv(folder / "samples.csv", keep_default_na=False))
    expected = pd.read_csv(folder / "truth.csv", index_col=0)
    np.testing.assert_allclose(truth.loc[expected.index, expected.columns], expected, atol=1e-6)
    assert truth.shape == expected.shape
    assert align_samples(counts, read_samples(samples))[0].shape == (14_777, 340)


def test_the_download_is_cached(shared, served):
    for file in (shared / "data/rnamix/original").iterdir():
        (served / file.name).write_bytes(file.read_bytes())
    first = datasets.load_rnamix()
    for file in served.iterdir():
        file.unlink()
    assert first.counts.shape == (14_777, 340)
    assert datasets.load_rnamix().truth.equals(first.truth)


def test_the_cells_are_the_genotyped_singlets(shared, rnamix_folder, served):
    shutil.copytree(rnamix_folder, served, dirs_exist_ok=True)
    expected = anndata.read_h5ad(shared / "data/rnamix_dropseq/reference.h5ad")
    cells = datasets.load_rnamix_cells()
    assert_same(cells.to_df(), expected.to_df())
    assert list(cells.obs["cell_type"]) == list(expected.obs["cell_type"])


def test_absent_or_altered_files_are_refused(served, tmp_path):
    assert_refused(datasets.load_rnamix, "404", "folder=")
    assert_refused(lambda: datasets.load_rnamix(served), "does not hold", COUNTS)
    (served / COUNTS).write_text("something else")
    assert_refused(datasets.load_rnamix, "SHA256")
    assert_refused(lambda: datasets.load_rnamix(served), "differs")
    assert not list((tmp_path / "cache").iterdir())

import gc
import os
import shutil
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")

# Compiling makes millions of objects, and collecting them at the usual rate costs a tenth more.
gc.set_threshold(100_000, 20, 20)

NO_OUTSIDE_FILES = "BAYESOPS_TEST_DATA is not set"


@pytest.hookimpl(tryfirst=True)  # before `-m` selects by mark
def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.get_closest_marker("starts_first") is None)
    for item in items:
        if "shared" in getattr(item, "fixturenames", ()) or item.get_closest_marker("extra"):
            item.add_marker(pytest.mark.slow)


def pytest_terminal_summary(terminalreporter):
    skipped = terminalreporter.stats.get("skipped", [])
    if count := sum(NO_OUTSIDE_FILES in str(report.longrepr) for report in skipped):
        terminalreporter.write_line(
            f"Tests skipped for lack of outside data: {count}. To run them, set BAYESOPS_TEST_DATA "
            "to the folder with vectors/, data/, cases/ and formats/."
        )


@pytest.fixture(scope="session")
def shared():
    """The folder of reference vectors, real data and real count files."""
    folder = os.environ.get("BAYESOPS_TEST_DATA")
    if not folder:
        pytest.skip(NO_OUTSIDE_FILES)
    return Path(folder)


@pytest.fixture(scope="session")
def rnamix_folder(shared, tmp_path_factory):
    """rnamix's originals, and its Drop-seq cells written as they are published, with a doublet."""
    import anndata

    folder = tmp_path_factory.mktemp("rnamix")
    shutil.copytree(shared / "data/rnamix/original", folder, dirs_exist_ok=True)
    cells = anndata.read_h5ad(shared / "data/rnamix_dropseq/reference.h5ad")
    metadata = cells.obs["cell_type"].to_frame("cell_line_demuxlet").assign(demuxlet_cls="SNG")
    metadata.loc["doublet"] = "H1975", "DBL"
    counts = cells.to_df().T.astype(int).assign(doublet=1)
    for name, table in (("count", counts), ("metadata", metadata)):
        compression = {"method": "gzip", "compresslevel": 1}
        table.to_csv(
            folder / f"sc_dropseq.{name}.csv.gz", index_label=False, compression=compression
        )
    return folder

"""The command's time with a reference of 20 types, and the memory for a million cells.

Name cases to run only those. Each runs in a new process, after a small run has filled the caches.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness import print_table  # isort: skip

import anndata
import h5py
import numpy as np
import pandas as pd
from scipy import sparse

from bayesops.deconvolution.simulate import simulate_tissue

CASES = ("laplace", "nuts", "cells")


def measure(*arguments: object) -> list[str]:
    """Wall seconds, CPU seconds and peak GB."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(status) not in (0, 3):  # not converged, but timed
        sys.exit(f"{arguments} failed.")
    wall, cpu = time.perf_counter() - start, usage.ru_utime + usage.ru_stime
    return [f"{wall:.1f}", f"{cpu:.1f}", f"{usage.ru_maxrss / 1e6:.2f}"]


def deconvolve(work: Path, method: str, **size: int) -> list[str]:
    counts, cells, truth, _ = simulate_tissue(**size)
    counts.to_csv(work / "counts.csv")
    cells.write_h5ad(work / "cells.h5ad")
    cost = measure(
        *("-m", "bayesops", "deconvolve", work / "counts.csv", "--reference", work / "cells.h5ad"),
        *("--cell-type", "cell_type", "--donor", "donor", "--method", method),
        *("--seed", 1, "-o", work / "result", "--force"),
    )
    table = pd.read_csv(work / "result/proportions.csv", index_col=["sample", "source"])
    error = np.sqrt(np.mean((table["mean"] - truth.stack().rename_axis(table.index.names)) ** 2))
    return [*cost, f"{table['r_hat'].max():.3f}", f"{error:.3f}"]


def write_atlas(path: Path, cells: int = 1_000_000, genes: int = 30_000) -> None:
    """30 types and 50 donors. Each cell has 1,000 genes, and blocks of 5,000 cells repeat."""
    rng, block, detected = np.random.default_rng(0), 5000, 1000
    labels = {"cell_type": 30, "donor": 50}
    obs = {name: pd.Categorical(rng.integers(n, size=cells)) for name, n in labels.items()}
    var = pd.DataFrame(index=[f"gene_{g}" for g in range(genes)])
    anndata.AnnData(obs=pd.DataFrame(obs).rename(index=str), var=var).write_h5ad(path)
    spacing = genes // detected
    columns = spacing * np.arange(detected) + rng.integers(spacing, size=(block, detected))
    values = rng.geometric(0.5, columns.size).astype("float32")
    rows = sparse.csr_matrix((values, columns.ravel(), detected * np.arange(block + 1)))
    with h5py.File(path, "a") as file:
        anndata.io.write_elem(file, "X", rows)
        for _ in range(cells // block - 1):
            anndata.io.sparse_dataset(file["X"]).append(rows)


def read_atlas(work: Path) -> list[str]:
    write_atlas(work / "atlas.h5ad")
    code = "import sys, bayesops; bayesops.read_reference(sys.argv[1], 'cell_type', 'donor')"
    return [*measure("-c", code, work / "atlas.h5ad"), "", ""]


if __name__ == "__main__":
    table = []
    for case in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as folder:
            if case == "cells":
                table.append(["Reading a million cells by 30,000 genes", *read_atlas(Path(folder))])
                continue
            deconvolve(Path(folder), case, mixtures=2)
            cost = deconvolve(Path(folder), case, types=20, mixtures=200, genes=15_000)
            table.append([f"200 samples, 20 types, 15,000 genes: {case}", *cost])
    header = ["Case", "Wall s", "CPU s", "Peak GB", "R-hat", "RMSE"]
    print_table("With a reference", header, table)

"""The command's time with 20 types, and with 5,000 spots, and the memory for a million cells.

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

from bayesops.deconvolution.simulate import Tissue, simulate_tissue

CASES = ("laplace", "nuts", "spots", "cells")


def measure(*arguments: object) -> list[str]:
    """Wall seconds, CPU seconds and peak GB."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(status) not in (0, 3):  # not converged, but timed
        sys.exit(f"{arguments} failed.")
    wall, cpu = time.perf_counter() - start, usage.ru_utime + usage.ru_stime
    return [f"{wall:.1f}", f"{cpu:.1f}", f"{usage.ru_maxrss / 1e6:.2f}"]


def simulate_spots(spots: int = 5000, types: int = 15, genes: int = 3000) -> Tissue:
    """Each spot has 5,000 reads from eight cells of up to three types."""
    rng = np.random.default_rng(0)
    tissue = simulate_tissue(types=types, mixtures=1, genes=genes)
    per_cell = tissue.parts[:, :, 0] / tissue.truth.to_numpy().T
    present = rng.integers(types, size=(spots, 3))
    cells = np.eye(types)[np.take_along_axis(present, rng.integers(3, size=(spots, 8)), 1)].sum(1)
    mean, names = cells @ per_cell, [f"spot_{n + 1}" for n in range(spots)]
    counts = rng.poisson(5000 * mean / mean.sum(axis=1, keepdims=True))
    return tissue._replace(
        counts=pd.DataFrame(counts.T, tissue.counts.index, names),
        truth=pd.DataFrame(cells / 8, names, tissue.truth.columns),
    )


def deconvolve(work: Path, method: str, tissue: Tissue) -> list[str]:
    counts, cells, truth, _ = tissue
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
            method = "laplace" if case == "spots" else case
            deconvolve(Path(folder), method, simulate_tissue(mixtures=2))
            if case == "spots":
                name, tissue = "5,000 spots, 15 types, 3,000 genes", simulate_spots()
            else:
                name = "200 samples, 20 types, 15,000 genes"
                tissue = simulate_tissue(types=20, mixtures=200, genes=15_000)
            table.append([f"{name}: {method}", *deconvolve(Path(folder), method, tissue)])
    header = ["Case", "Wall s", "CPU s", "Peak GB", "R-hat", "RMSE"]
    print_table("With a reference", header, table)

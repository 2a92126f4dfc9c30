"""How long users wait for the command: CPU time and memory.

The caches start empty, and the demo fills them. The case "anchors" is the first with fractions in
its sheet, for which the command compiles once more; lusc has some too. Name cases to run only
those, after the demo. `--beside CHECKOUT` times another version too, in turns.
"""

import argparse
import compileall
import csv
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness import print_table  # isort: skip

from bayesops.deconvolution.simulate import simulate_cohort
from benchmarks.cohorts import data_folder, write_large_cohort

CHECKOUT = Path(__file__).parent.parent
CASES = ("demo", "seqc", "rnamix", "newman", "anchors", "lusc", "3000")
WITH_LAPLACE = ("seqc", "rnamix", "lusc")


class Cost(NamedTuple):
    cpu_seconds: float
    wall_seconds: float
    peak_gb: float
    least_ess: float


def _arguments(case: str, work: Path) -> list[str]:
    if case == "demo":
        return ["demo"]
    if case == "newman":
        folder = data_folder(case)
        cells = ["--reference", str(folder / "reference.h5ad"), "--cell-type", "cell_type"]
        return ["deconvolve", str(folder / "tpm.csv.gz"), *cells, "--seed", "1"]
    if case == "anchors":
        counts, sheet = work / "anchors.csv", work / "anchors-sheet.csv"
        cohort = simulate_cohort(mixtures=8, anchors=3)
        cohort.counts.to_csv(counts)
        cohort.samples.to_csv(sheet, index=False)
    elif case == "3000":
        counts, sheet = work / "counts.csv", work / "sheet.csv"
        write_large_cohort(work, 3000)
    else:
        counts, sheet = data_folder(case) / "counts.csv.gz", data_folder(case) / "samples.csv"
    tumour = ["--unknown", "tumor", "--markers", "human"] if case == "lusc" else []
    return ["deconvolve", str(counts), "--samples", str(sheet), "--seed", "1", *tumour]


def _measure(checkout: Path, caches: Path, arguments: list[str], output: Path) -> Cost:
    """Run the command in a new process."""
    compileall.compile_dir(checkout / "bayesops", quiet=1)  # as an installer does
    environment = os.environ | {
        "PYTENSOR_FLAGS": f"base_compiledir={caches / 'pytensor'}",
        "NUMBA_CACHE_DIR": str(caches / "numba"),
        "XDG_CACHE_HOME": str(caches / "user"),
    }
    command = [sys.executable, "-m", "bayesops", *arguments, "-o", output, "--force", "--quiet"]
    start = time.perf_counter()
    process = subprocess.Popen(command, cwd=checkout, env=environment, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(status) not in (0, 3):  # not converged, but timed
        sys.exit(f"{' '.join(arguments)} failed.")
    wall = time.perf_counter() - start
    with open(output / "proportions.csv", encoding="utf-8") as table:
        least_ess = min(float(row["ess_bulk"] or "nan") for row in csv.DictReader(table))
    return Cost(usage.ru_utime + usage.ru_stime, wall, usage.ru_maxrss / 1e6, least_ess)


def measure_cases(cases: list[str], checkouts: list[Path], work: Path) -> None:
    rows = []
    for case in dict.fromkeys(["demo", *cases]):
        arguments = _arguments(case, work)
        runs = [(n, "nuts") for n in range(len(checkouts))]
        for n, method in runs + [(0, "laplace")] * (case in WITH_LAPLACE):
            caches, output = work / f"caches-{n}", work / f"result-{n}"
            cost = _measure(checkouts[n], caches, [*arguments, "--method", method], output)
            rows.append([case, "the other" if n else "this", method, *cost])
            print(*rows[-1], file=sys.stderr)
    header = ["Case", "Checkout", "Method", "CPU seconds", "Wall seconds", "Peak GB", "Least ESS"]
    print_table("The command, from start to end", header, rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}")
    parser.add_argument("--beside", type=Path, metavar="CHECKOUT")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"There is no case {unknown.pop()!r}. Choose from {', '.join(CASES)}.")
    with tempfile.TemporaryDirectory() as scratch:
        checkouts = [CHECKOUT, *filter(None, [options.beside])]
        measure_cases(options.cases or list(CASES), checkouts, Path(scratch))

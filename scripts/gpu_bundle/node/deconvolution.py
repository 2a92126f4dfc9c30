"""Time `bayesops deconvolve` on the card and on the CPU, with the same four cores for both.

Options that are not listed here go to that command.
"""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd

from benchmarks.cohorts import write_large_cohort

_DEVICES = ("cuda", "cpu")
_PURE_SAMPLES = 20
_WARM_UP_SIZE = (30, 1000)
_WARM_UP_OPTIONS = ("--draws", "20", "--tune", "20", "--chains", "1")


def _cohort(root: Path, samples: int, genes: int) -> Path:
    folder = root / f"{samples}x{genes}"
    if not folder.exists():
        unfinished = folder.with_suffix(".unfinished")
        unfinished.mkdir(parents=True, exist_ok=True)
        write_large_cohort(unfinished, samples, genes)
        unfinished.rename(folder)
    return folder


def _seconds(cohort: Path, device: str, options: Sequence[str], quiet: bool = False) -> float:
    """The wall time of the whole command."""
    files = ["counts.csv", "--samples", "sheet.csv", "-o", device, "--force"]
    command = [sys.executable, "-m", "bayesops", "deconvolve", *files, "--device", device]
    start = time.perf_counter()
    process = subprocess.run(
        [*command, "--seed", "1", *options, *(["--quiet"] if quiet else [])],
        cwd=cohort,
        stdout=subprocess.DEVNULL if quiet else None,
    )
    if process.returncode not in (0, 3):  # a run that has not converged can still be timed
        sys.exit(f"The deconvolution on {device} failed with exit status {process.returncode}.")
    return time.perf_counter() - start


def _four_cores() -> list[int]:
    """One hardware thread of each."""
    threads = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        threads[siblings.read_text() if siblings.exists() else cpu] = cpu
    return list(threads.values())[-4:]


def main() -> None:
    parser = argparse.ArgumentParser("deconvolution", description=__doc__, allow_abbrev=False)
    parser.add_argument("root", type=Path, help=argparse.SUPPRESS)
    parser.add_argument(
        "--size", type=int, nargs=2, default=(3000, 60_000), metavar=("SAMPLES", "GENES")
    )
    chosen, options = parser.parse_known_args()
    if chosen.size[0] <= _PURE_SAMPLES:
        parser.error(f"--size needs more than {_PURE_SAMPLES} samples, since that many are pure.")

    print("Simulating {:,} samples of {:,} genes, and compiling.".format(*chosen.size))
    small = _cohort(chosen.root, *_WARM_UP_SIZE)
    with ThreadPoolExecutor() as pool:
        warm_ups = [
            pool.submit(_seconds, small, device, [*options, *_WARM_UP_OPTIONS], quiet=True)
            for device in _DEVICES
        ]
        cohort = _cohort(chosen.root, *chosen.size)
    for device, warm_up in zip(_DEVICES, warm_ups, strict=True):
        print(f"A small cohort on {device}, which compiles: {warm_up.result():.1f} s")

    cores = _four_cores()
    os.sched_setaffinity(0, cores)
    seconds = {}
    for device in _DEVICES:
        seconds[device] = _seconds(cohort, device, options)
        print(f"Wall time on {device}, with {len(cores)} cores: {seconds[device]:.1f} s")
    card, cpu = (pd.read_csv(cohort / device / "proportions.csv") for device in _DEVICES)
    print(f"Largest gap between their proportions: {abs(card['mean'] - cpu['mean']).max():.2g}")
    print(", ".join(f"{device} {wall:.1f} s" for device, wall in seconds.items()), end=": ")
    print(f"the card is {seconds['cpu'] / seconds['cuda']:.2f} times as fast.")


if __name__ == "__main__":
    main()

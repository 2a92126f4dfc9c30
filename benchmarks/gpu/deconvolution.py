"""`deconvolve` on the card and on the CPU, with the same four cores for both."""

import logging
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import pandas as pd

import bayesops as bo
from bayesops.deconvolution.inference.posterior import nuts
from benchmarks.cohorts import write_large_cohort
from benchmarks.gpu.contenders import Setting, Table

SIZE, SMALL_SIZE = (3000, 20_000), (24, 60)  # samples and genes
_SHORTEST_RUN = {"draws": 10, "tune": 10, "chains": 1}
_CORES = 4


class Fit(NamedTuple):
    result: bo.Deconvolution
    seconds: float
    sampling_seconds: float


def _cohort(samples: int, genes: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    with tempfile.TemporaryDirectory() as scratch:
        write_large_cohort(Path(scratch), samples, genes)
        return bo.read_counts(Path(scratch, "counts.csv")), pd.read_csv(Path(scratch, "sheet.csv"))


def _fit(cohort: tuple[pd.DataFrame, pd.DataFrame], device: str, dtype: str, **options: Any) -> Fit:
    sample, sampling_seconds = nuts.sample, []

    def timed(*arguments: Any) -> Any:
        start = time.perf_counter()
        found = sample(*arguments)
        sampling_seconds.append(time.perf_counter() - start)
        return found

    start = time.perf_counter()
    with mock.patch.object(nuts, "sample", timed):
        result = bo.deconvolve(
            *cohort, device=device, dtype=dtype, random_seed=1, progressbar=False, **options
        )
    return Fit(result, time.perf_counter() - start, *sampling_seconds)


def _pin_to_cores() -> None:
    """One hardware thread of each. Threads that start later inherit them."""
    threads = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        threads[siblings.read_text() if siblings.exists() else cpu] = cpu
    for thread in os.listdir("/proc/self/task"):
        os.sched_setaffinity(int(thread), list(threads.values())[-_CORES:])


def prepare(setting: Setting) -> list[Table]:
    logging.getLogger("bayesops").setLevel(logging.ERROR)
    ways = [("cpu", "float64"), (setting.device, "float64"), (setting.device, "float32")]
    small, size = _cohort(*SMALL_SIZE), SMALL_SIZE if setting.is_small else SIZE
    for way in ways:
        _fit(small, *way, **_SHORTEST_RUN)  # compiles
    cohort, options = (small, _SHORTEST_RUN) if setting.is_small else (_cohort(*size), {})

    def rows() -> Iterator[list[object]]:
        _pin_to_cores()
        on_cpu = None
        for way in ways:
            fit = _fit(cohort, *way, **options)
            on_cpu = on_cpu or fit
            found, expected = fit.result.proportions, on_cpu.result.proportions
            yield [
                *way,
                fit.seconds,
                fit.sampling_seconds,
                on_cpu.sampling_seconds / fit.sampling_seconds,
                fit.result.run["options"]["draws"],
                "yes" if fit.result.converged else "no",
                float(((found["mean"] - expected["mean"]).abs() / expected["sd"]).max()),
            ]

    header = ["Device", "dtype", "Seconds", "Of those, sampling", "Sampling, x the CPU"]
    header += ["Draws a chain", "Converged", "Largest gap from the CPU's means, in sds"]
    cores = min(len(os.sched_getaffinity(0)), _CORES)
    title = "deconvolve: {:,} samples of {:,} genes, with {} cores".format(*size, cores)
    return [Table(title, header, rows())]

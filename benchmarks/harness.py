"""Timing, agreement checks and tables shared by the benchmarks.

Import this before NumPy, JAX or PyTorch: it holds them all to one thread.
"""

import logging
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from itertools import chain
from typing import Any

for _variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
    os.environ[_variable] = "1"
os.environ["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false"
os.environ["NPROC"] = "1"  # XLA sizes its thread pool by this

import numpy as np  # noqa: E402

HAS_TORCH = find_spec("torch") is not None
Contender = Callable[[], Sequence[Any]]


@contextmanager
def one_core() -> Iterator[None]:
    """Pin every thread of the process to one core, where the platform allows it."""
    if not hasattr(os, "sched_setaffinity"):
        yield
        return
    allowed = os.sched_getaffinity(0)

    def pin(cores: set[int]) -> None:
        for thread in os.listdir("/proc/self/task"):
            os.sched_setaffinity(int(thread), cores)

    pin({max(allowed)})
    try:
        yield
    finally:
        pin(allowed)


def best_times(
    contenders: Mapping[str, Callable[[], object]], rounds: int = 7, seconds: float = 0.05
) -> dict[str, float]:
    """Best seconds per call. Contenders take turns, so that noise falls on all alike."""
    repeats, best = {}, dict.fromkeys(contenders, float("inf"))
    for name, call in contenders.items():
        call()
        start = time.perf_counter()
        call()
        repeats[name] = max(2, int(seconds / (time.perf_counter() - start)))
    for _ in range(rounds):
        for name, call in contenders.items():
            for _ in range(repeats[name]):
                start = time.perf_counter()
                call()
                best[name] = min(best[name], time.perf_counter() - start)
    return best


def check_agreement(contenders: Mapping[str, Contender], tolerance: float) -> None:
    """All must return the first one's arrays."""
    (first, reference), *others = contenders.items()
    expected = [np.array(array) for array in reference()]
    for name, call in others:
        for want, got in zip(expected, call(), strict=True):
            np.testing.assert_allclose(
                np.asarray(got),
                want,
                rtol=0,
                atol=tolerance * np.abs(want).max(),
                err_msg=f"{name} disagrees with {first}",
            )


def race(contenders: Mapping[str, Contender], tolerance: float = 1e-8) -> dict[str, float]:
    """Check that all agree, then time them on one core."""
    check_agreement(contenders, tolerance)
    with one_core():
        return best_times(contenders)


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table, as the docs hold it, each row as soon as it is known."""
    print(f"\n### {title}\n")
    for row in chain([header, ["---"] * len(header)], rows):
        cells = (f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in row)
        print("| " + " | ".join(cells) + " |", flush=True)


def run_checks(*checks: Callable[[], None]) -> None:
    """Run those that the command line names, or all."""
    by_name = {check.__name__: check for check in checks}
    if unknown := set(sys.argv[1:]) - by_name.keys():
        sys.exit(f"There is no check {unknown.pop()!r}. Choose from {', '.join(by_name)}.")
    logging.getLogger("bayesops").setLevel(logging.ERROR)
    for name in sys.argv[1:] or by_name:
        by_name[name]()

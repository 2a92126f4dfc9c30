"""Time the host's part of a step, and count the device's. It needs `.ci/gpu-tools`."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import print_table  # isort: skip

from benchmarks.gpu_step.step import FORMS, GRADIENTS, SHAPES, shapes_of
from benchmarks.gpu_step.traffic import bytes_moved
from tests.gpu.tools import OCLGRIND, ROOT, standin_environment


def _printed(environment: dict[str, str], *arguments: object) -> str:
    command = [sys.executable, "-m", "benchmarks.gpu_step.step", *map(str, arguments)]
    return subprocess.check_output(command, cwd=ROOT, env=os.environ | environment, text=True)


def host_times(work: Path) -> None:
    environment = standin_environment(work, work / "cache")
    settings = ({}, {"BAYESOPS_CUDA_GRAPHS": "0"})
    columns = [_printed(environment | setting, "time").split() for setting in settings]
    cases = [(shape, form) for form in FORMS for shape in SHAPES]
    rows = [
        [*case, float(graphs), float(plain)]
        for case, graphs, plain in zip(cases, *columns, strict=True)
    ]
    header = ["S, G, K", "Through", "CUDA graphs", "Plain launches"]
    print_table("Host time of a step, ms", header, rows)


def _exponentials(work: Path, genes: int, gradients: tuple[str, ...]) -> float:
    """Oclgrind counts every instruction, so two samples and a low rank must do."""
    environment = OCLGRIND | {"OCLGRIND_INST_COUNTS": "1", "BAYESOPS_CACHE_DIR": str(work)}
    report = _printed(environment, "once", genes, *gradients).partition("STEP")[2]
    calls = re.findall(r"([\d,]+) - call _Z3expd", report)
    return sum(int(number.replace(",", "")) for number in calls) / (2 * genes)


def device_work(work: Path) -> None:
    rows = []
    for shape in SHAPES:
        for gradients in (GRADIENTS[:2], GRADIENTS):
            floor = 2 * 8 * shape[0] * shape[1]  # the counts and the dispersions, read once
            moved = bytes_moved(shapes_of(*shape), gradients)
            # Beyond one tile, more genes change nothing for each count.
            exponentials = _exponentials(work, min(shape[1], 2000), gradients)
            rows.append([shape, ", ".join(gradients), moved / 1e6, moved / floor, exponentials])
    header = ["S, G, K", "Gradients", "MB", "x floor", "Exponentials a count"]
    print_table("Work on the device in a step", header, rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        host_times(Path(folder))
        device_work(Path(folder))

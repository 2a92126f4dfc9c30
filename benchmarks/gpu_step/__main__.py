"""Time the host's part of a step, and count the device's. It needs `.ci/gpu-tools`."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import print_table  # isort: skip

from benchmarks.gpu_step.bounds import cases, print_bounds
from benchmarks.gpu_step.step import FORMS, SHAPES
from tests.gpu.tools import ROOT, standin_environment


def _printed(environment: dict[str, str]) -> str:
    command = [sys.executable, "-m", "benchmarks.gpu_step.step"]
    return subprocess.check_output(command, cwd=ROOT, env=os.environ | environment, text=True)


def host_times(work: Path) -> None:
    environment = standin_environment(work, work / "cache")
    settings = ({}, {"BAYESOPS_CUDA_GRAPHS": "0"})
    columns = [_printed(environment | setting).split() for setting in settings]
    labels = [(shape, form) for form in FORMS for shape in SHAPES]
    rows = [
        [*label, float(graphs), float(plain)]
        for label, graphs, plain in zip(labels, *columns, strict=True)
    ]
    header = ["S, G, K", "Through", "CUDA graphs", "Plain launches"]
    print_table("Host time of a step, ms", header, rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        host_times(Path(folder))
    for case in cases():
        print_bounds(case)

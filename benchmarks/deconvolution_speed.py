"""`deconvolve` beside the same model in plain PyMC, and its growth with the cohort.

Name a part (ess, scale) to run only that.
"""

import logging
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.harness import print_table  # isort: skip

import arviz as az
import nutpie
import pymc as pm
import pytensor.tensor as pt

import bayesops as bo
from bayesops.deconvolution.inputs.cohort import assemble
from bayesops.deconvolution.inputs.design import make_design
from bayesops.deconvolution.model.pymc_model import build_model
from bayesops.deconvolution.inference.nuts import Chain, model_draws
from bayesops.deconvolution.inference.whitening import whitened_model
from benchmarks.cohorts import real_cohort, write_large_cohort

_TUNE, _DRAWS = 300, 700
_SIZES = (300, 3000)


def _plain_likelihood(
    name: str, *, dispersion: Any, observed: Any, dims: Any, device: Any, **given: Any
) -> None:
    """With the data as constants, so that PyTensor can fold their log-gamma terms."""
    mean = 0
    for j, basis in enumerate(given["basis"]):
        profile = pt.exp(given["offset"][j] + given["latents"][:, j] @ basis)
        mean += (
            profile * (given["exposure"] * given["weights"][:, j] / profile.sum(axis=1))[:, None]
        )
    pm.NegativeBinomial(
        name, mu=mean, alpha=1 / dispersion.get_value(), observed=observed.get_value()
    )


def ess() -> None:
    """One chain on one core, timed without compilation. The peer gets our whitening too."""
    counts, sheet, _ = real_cohort("rnamix")
    design, rows = make_design(assemble(counts, sheet, None, None), 600, None), []
    for name, likelihood in [("bayesops", None), ("plain PyMC", _plain_likelihood)]:
        model = build_model(design, "cpu", likelihood)
        whitened, replacements = whitened_model(model, design)
        compiled, start = nutpie.compile_pymc_model(whitened), time.process_time()
        trace = nutpie.sample(
            compiled, draws=_DRAWS, tune=_TUNE, chains=1, seed=1, progress_bar=False
        )
        seconds = time.process_time() - start
        chain = Chain(
            {rv.name: trace["posterior"][rv.name].values[0] for rv in whitened.free_RVs}, {}
        )
        smallest = float(
            az.ess(model_draws(model, whitened, replacements, [chain])["proportion"]).min()
        )
        steps = sum(
            int(trace[f"{phase}sample_stats"]["n_steps"].sum()) for phase in ("warmup_", "")
        )
        rows.append((name, seconds, 1e3 * seconds / steps, smallest, smallest / seconds))
    header = [
        "Model",
        "CPU seconds",
        "ms a step",
        "Smallest ESS",
        "ESS/s",
        "bayesops over it (target 5)",
    ]
    print_table("rnamix under nutpie", header, [[*row, rows[0][-1] / row[-1]] for row in rows])


def _step(name: str, folder: Path) -> None:
    logging.getLogger("bayesops").setLevel(logging.ERROR)
    options: dict[str, Any] = {"random_seed": 1, "progressbar": False}
    counts, start = folder / "counts.csv", time.perf_counter()
    if name == "read":
        bo.read_counts(counts)
    elif name == "fit":
        bo.deconvolve(counts, folder / "sheet.csv", **options).save(folder / "fit")
    else:
        bo.apply(folder / "fit", counts, **options).save(folder / "scores")
    peak = Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
    print(time.perf_counter() - start, int(peak) / 1e6)


def scale() -> None:
    """Each step runs at its defaults, in a new process, and includes reading and saving."""
    steps, results = ("read", "fit", "apply"), {}
    for samples in _SIZES:
        with tempfile.TemporaryDirectory() as folder:
            write_large_cohort(Path(folder), samples)
            for step in steps:
                command = [sys.executable, "-m", __spec__.name, "--step", step, folder]
                results[step, samples] = [*map(float, subprocess.check_output(command).split())]
    header = [
        "Step",
        *(f"{unit}, {size} samples" for unit in ("Seconds", "Peak GB") for size in _SIZES),
    ]
    rows = [[step, *(results[step, size][n] for n in (0, 1) for size in _SIZES)] for step in steps]
    print_table("60,000 genes (target: at most 10 times as much, and under 8 GB)", header, rows)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--step"]:
        _step(sys.argv[2], Path(sys.argv[3]))
    else:
        for part in (ess, scale):
            if part.__name__ in sys.argv[1:] or len(sys.argv) == 1:
                part()

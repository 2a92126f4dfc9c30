"""`deconvolve` beside the same model in plain PyMC, and its growth with the cohort.

Name a part (step, cores, scale) to run only that.
"""

import logging
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.harness import print_table, race  # isort: skip

import numpy as np
import pymc as pm
import pytensor.tensor as pt

import bayesops as bo
from bayesops.deconvolution.inference.pilot.with_samples import fit_pilot
from bayesops.deconvolution.inference.posterior import calibration, nuts
from bayesops.deconvolution.inference.posterior.compiled import CompiledDensity, count_terms
from bayesops.deconvolution.inference.posterior.draws import Recorder
from bayesops.deconvolution.inference.posterior.nuts_kernel import run_segment
from bayesops.deconvolution.inference.posterior.target import numpy_target
from bayesops.deconvolution.inference.posterior.whitening_kernel import log_density
from bayesops.deconvolution.inputs.cohort import assemble
from bayesops.deconvolution.inputs.design import make_design
from bayesops.deconvolution.model.pymc_model import build_model
from bayesops.deconvolution.model.specification import COUNT_VARIABLES
from bayesops.deconvolution.options import check_settings
from benchmarks.cohorts import real_cohort, write_large_cohort

_DEPTH = 6  # of the trajectory that is timed
_TASKS = {300: ("read", "fit", "apply"), 3000: ("read", "apply")}


def _plain_likelihood(
    name: str, *, dispersion: Any, observed: Any, dims: Any, device: Any, **given: Any
) -> None:
    """With the data as constants, so that PyTensor can fold their log-gamma terms."""
    mean = 0
    for j, basis in enumerate(given["basis"].data):
        profile = pt.exp(given["offset"][j] + given["latents"][:, j] @ basis)
        mean += profile * (given["exposure"] * given["weights"][:, j])[:, None]
    pm.NegativeBinomial(
        name, mu=mean, alpha=1 / dispersion.get_value(), observed=observed.get_value()
    )


def step() -> None:
    """The whitened density and its gradient, on one core. The peer gets our whitening too."""
    counts, sheet, _ = real_cohort("rnamix")
    specification = fit_pilot(make_design(assemble(counts, sheet, None, None), 600), None)
    model = build_model(specification, "cpu", likelihood=_plain_likelihood)
    # PyMC's default settings, so that the peer has fast-math.
    logp = model.logp(count_terms(model))
    inputs = [model.rvs_to_values[model[name]] for name in COUNT_VARIABLES]
    function = pm.compile(inputs, [logp, *pt.grad(logp, inputs)], trust_input=True)

    def plain(values: dict[str, np.ndarray]) -> tuple[float, dict[str, np.ndarray]]:
        value, *gradient = function(*(values[name] for name in COUNT_VARIABLES))
        return float(value), dict(zip(COUNT_VARIABLES, gradient, strict=True))

    rng = np.random.default_rng(1)
    whitening = calibration.calibrate(numpy_target(specification), rng)
    white = rng.normal(size=whitening.layout.size)
    posterior = CompiledDensity(specification, "cpu").whitened(whitening)

    def compiled() -> tuple[float, np.ndarray]:
        """A whole trajectory, with steps of size zero, which never turns."""
        found = run_segment(log_density, posterior, white, rng, 1, 0.0, _DEPTH, np.zeros(1, bool))
        return found.stats["logp"][0], found.gradients[0]

    seconds = race(
        {"bayesops": compiled, "plain PyMC": partial(whitening.log_density, plain, white)}
    )
    seconds["bayesops"] /= 2**_DEPTH
    rows = [[name, 1e3 * time, time / seconds["bayesops"]] for name, time in seconds.items()]
    print_table("One step of NUTS on rnamix", ["Model", "ms", "Over bayesops"], rows)


def cores() -> None:
    """Four chains on rnamix, with their warm-up."""
    counts, sheet, _ = real_cohort("rnamix")
    specification = fit_pilot(make_design(assemble(counts, sheet, None, None), 600), None)
    density, recorder = CompiledDensity(specification, "cpu"), Recorder(specification, None)
    whitening = calibration.calibrate(numpy_target(specification), np.random.default_rng(1))

    def seconds(threads: int, draws: int) -> float:
        settings = check_settings("nuts", draws, draws, 4, None, threads, 1)
        start = time.perf_counter()
        nuts.sample(density, whitening, recorder, settings, None, lambda *progress: None)
        return time.perf_counter() - start

    seconds(1, 10)  # compiles
    turns = [(seconds(1, 100), seconds(2, 100)) for _ in range(3)]
    rows = [[one, two, one / two] for one, two in turns]
    print_table("Sampling, seconds", ["One core", "Two", "Speed-up"], rows)


def _run(name: str, folder: Path) -> None:
    logging.getLogger("bayesops").setLevel(logging.ERROR)
    options: dict[str, Any] = {"random_seed": 1, "progressbar": False}
    counts, start = folder / "counts.csv", time.perf_counter()
    if name == "read":
        bo.read_counts(counts)
    elif name == "fit":
        bo.deconvolve(counts, folder / "sheet.csv", **options).save(folder.parent / "fit")
    else:
        bo.apply(folder.parent / "fit", counts, **options).save(folder / "scores")
    peak = Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
    print(time.perf_counter() - start, int(peak) / 1e6)


def scale() -> None:
    """Each task runs at its defaults, in a new process, and includes reading and saving.

    The small cohort's fit is applied to both. `deconvolution_wait` fits the large one.
    """
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for samples, tasks in _TASKS.items():
            folder = Path(scratch, str(samples))
            folder.mkdir()
            write_large_cohort(folder, samples)
            for task in tasks:
                command = [sys.executable, "-m", __spec__.name, "--task", task, folder]
                rows.append([task, samples, *map(float, subprocess.check_output(command).split())])
    print_table("60,000 genes", ["Task", "Samples", "Seconds", "Peak GB"], rows)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--task"]:
        _run(sys.argv[2], Path(sys.argv[3]))
    else:
        for part in (step, cores, scale):
            if part.__name__ in sys.argv[1:] or len(sys.argv) == 1:
                part()

"""`deconvolve`: from counts and a sample sheet to a result."""

import logging
from collections.abc import Callable
from typing import Any

import pymc as pm
import xarray as xr
from threadpoolctl import threadpool_limits

from bayesops._cores import available_cores
from bayesops._cpu.threads import num_threads, set_num_threads
from bayesops._errors import InputError
from bayesops.deconvolution import advice, cluster, record, sampling
from bayesops.deconvolution.checks import check_fit
from bayesops.deconvolution.cohort import Cohort, assemble
from bayesops.deconvolution.design import Design, make_design
from bayesops.deconvolution.expression import infer_expression
from bayesops.deconvolution.model import build_model
from bayesops.deconvolution.options import seed_from, whole_number
from bayesops.deconvolution.progress import Reporter
from bayesops.deconvolution.result import Deconvolution
from bayesops.deconvolution.summary import judge_convergence, summarise
from bayesops.ops._device import resolve_device

_DEFAULT_GENES = 600
_log = logging.getLogger("bayesops.deconvolution")


def _check_device(device: str | None) -> str:
    try:
        return resolve_device(device)
    except ValueError as error:
        raise InputError(str(error)) from error


def _check_size(n_genes: int, factors: int | None) -> tuple[int, int | None]:
    genes = whole_number(n_genes, 10, "genes", "n_genes")
    return genes, None if factors is None else whole_number(factors, 0, "factors")


def _design(cohort: Cohort, n_genes: int, factors: int | None) -> Design:
    with threadpool_limits(1):  # or the last bits, and with them the draws, depend on the machine
        return make_design(cohort, n_genes, factors)


def deconvolution_model(
    counts: Any,
    samples: Any,
    *,
    unknown: str | None = None,
    markers: Any = None,
    n_genes: int = _DEFAULT_GENES,
    factors: int | None = None,
    device: str | None = None,
) -> pm.Model:
    """The PyMC model that `deconvolve` samples from, with the same arguments."""
    size, device = _check_size(n_genes, factors), _check_device(device)
    return build_model(_design(assemble(counts, samples, unknown, markers), *size), device)


def deconvolve(
    counts: Any,
    samples: Any,
    *,
    unknown: str | None = None,
    markers: Any = None,
    device: str | None = None,
    random_seed: Any = None,
    n_genes: int = _DEFAULT_GENES,
    factors: int | None = None,
    method: str = "nuts",
    draws: int = 1000,
    tune: int = 300,
    chains: int = 4,
    threads: int | None = None,
    client: Any = None,
    extend: Callable[[pm.Model], object] | None = None,
    progressbar: bool = True,
) -> Deconvolution:
    """Split bulk RNA-seq counts into their sources.

    Parameters
    ----------
    counts
        Raw counts, genes x samples: a DataFrame, or anything that `read_counts` takes.
    samples
        The sample sheet, as a DataFrame or a file. Its columns are `sample`, `source` (empty
        for a mixture), and optionally `estimate_<source>` and `known_<source>`.
    unknown
        The name of a source that has no pure sample, such as "tumor".
    markers
        Sources defined by marker genes: "human" for the built-in immune and stromal set, a
        file or DataFrame with the columns `gene` and `source`, or a dict of lists of genes.
    device
        Where the likelihood runs: "cpu", "cuda[:n]" or "opencl[:n]".
    random_seed
        The same seed gives the same result. Without one, `result.run["seed"]` has that used.
    n_genes
        How many genes to fit. Results cover all genes regardless.
    factors
        The most low-rank factors that a source may have. The default is two for a source with
        pure samples and one for the unknown.
    method
        "nuts", or "advi" for a quick, approximate look.
    draws, tune, chains
        As in `pm.sample`.
    threads
        How many cores to use; all by default.
    client
        A `distributed.Client` or a scheduler's address, to run the chains on.
    extend
        Called with the model, inside its context, before sampling: add variables or potentials.
    progressbar
        Whether to show progress.

    Raises
    ------
    InputError
        If the input cannot be used. This happens before anything is compiled.
    """
    if method not in ("nuts", "advi"):
        raise InputError(f'--method (method=) must be "nuts" or "advi", not {method!r}.')
    if method == "advi" and client is not None:
        raise InputError("ADVI has no chains to spread: drop --scheduler (client=), or use NUTS.")
    n_genes, factors = _check_size(n_genes, factors)
    lengths = {
        "draws": whole_number(draws, 10, "draws"),
        "tune": whole_number(tune, 10, "tune"),
        "chains": whole_number(chains, 1, "chains"),
    }
    threads = available_cores() if threads is None else whole_number(threads, 1, "threads")
    seed, reporter = seed_from(random_seed), Reporter(progressbar)
    cohort = assemble(counts, samples, unknown, markers)
    device = _check_device(device)
    options = {
        "unknown": unknown,
        "markers": None if markers is None else markers if isinstance(markers, str) else "given",
        "n_genes": n_genes,
        "factors": factors,
        "method": method,
        **lengths,
        "device": device,
        "extended": extend is not None,
    }
    run = record.new_record("deconvolution", seed, options, cohort.files)

    with cluster.connect(client) as connection:
        with reporter.task("Choosing genes, pilot fit"):
            design = _design(cohort, n_genes, factors)
            model = build_model(design, device)
        if extend is not None:
            with model:
                extend(model)
        # Chains come first; cores beyond one for each go to the kernels.
        earlier = set_num_threads(max(threads // chains, num_threads()))
        try:
            idata = sampling.draw(
                model,
                design,
                method=method,
                **lengths,
                seed=seed,
                cores=threads,
                client=connection,
                reporter=reporter,
            )
        finally:
            set_num_threads(earlier)

    posterior = idata["posterior"].to_dataset()
    with reporter.task("Expression of all genes", len(cohort.genes)) as advance:
        proportions = summarise(posterior["proportion"])
        fit, predictive = check_fit(design, posterior, seed)
        profiles, expression = infer_expression(
            cohort, posterior, design.pilot.independence, threads, advance
        )
    if method == "advi":
        proportions["ess_bulk"] = float("nan")
    idata["predictive_checks"], idata["design"] = predictive, design.to_dataset()
    idata["observed_data"] = xr.Dataset({"counts": idata["design"].to_dataset()["counts"]})

    converged, convergence = judge_convergence(proportions, idata)
    run |= {
        "counts_sha256": record.checksum(cohort.counts),
        "unit": advice.describe_unit(cohort),
        "scale": advice.describe_scale(cohort),
        "converged": converged,
        "convergence": convergence,
        "warnings": advice.warn_of_design(cohort) + advice.warn_of_fit(cohort, proportions, fit),
        "notes": list(cohort.notes),
    }
    for warning in run["warnings"] + ([] if converged else [convergence]):
        _log.warning(warning)
    return Deconvolution(proportions, fit, run, idata, profiles, expression, model)

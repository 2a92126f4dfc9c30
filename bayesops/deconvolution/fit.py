"""`deconvolve`: from counts and a sample sheet to a result."""

import logging
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Unpack

from bayesops import InputError
from bayesops._toolkit import (
    Reporter,
    devices_elsewhere,
    one_blas_thread,
    resolve_device,
    whole_number,
)
from bayesops.deconvolution import io
from bayesops.deconvolution.analysis import advice, similar, summary, units
from bayesops.deconvolution.analysis.cautions import Caution
from bayesops.deconvolution.analysis.checks import check_fit
from bayesops.deconvolution.analysis.expression import infer_expression
from bayesops.deconvolution.analysis.mismatch import warn_of_mismatch
from bayesops.deconvolution.arguments import (
    CellTypes,
    Cluster,
    Content,
    Counts,
    Markers,
    Reading,
    Seed,
    Sheet,
)
from bayesops.deconvolution.inference import cluster
from bayesops.deconvolution.inference.pilot.preparation import DEFAULT_GENES, prepare
from bayesops.deconvolution.inference.posterior import methods
from bayesops.deconvolution.inputs.atlas import UNITS
from bayesops.deconvolution.inputs.cohort import Cohort, assemble
from bayesops.deconvolution.inputs.reference_cohort import assemble_with_reference
from bayesops.deconvolution.model.specification import Specification
from bayesops.deconvolution.options import Settings, check_settings
from bayesops.deconvolution.output import design_group, record
from bayesops.deconvolution.output.result import Deconvolution

if TYPE_CHECKING:
    import pymc as pm

_log = logging.getLogger("bayesops.deconvolution")


def _check_device(device: str | None) -> str:
    try:
        return resolve_device(device)
    except ValueError as error:
        raise InputError(str(error)) from error


def _check_size(n_genes: int | None, factors: int | None) -> tuple[int | None, int | None]:
    genes = None if n_genes is None else whole_number("--genes (n_genes=)", n_genes, least=10)
    return genes, None if factors is None else whole_number(
        "--factors (factors=)", factors, least=0
    )


def _assemble(
    counts: Counts,
    samples: Sheet | None,
    unknown: str | None,
    markers: Markers | None,
    reference: tuple[CellTypes | None, str | None, str | None],
    unit: str | None,
    content: Content | None,
    factors: int | None,
    reading: Reading,
) -> Cohort:
    """`reference` is the arguments of `read_reference`."""
    if unit not in (None, *UNITS):
        raise InputError(f'--unit (unit=) must be "cells" or "reads", not {unit!r}.')
    if reference[0] is None:
        if unit == "cells" or any(option is not None for option in (*reference, content)):
            raise InputError(
                "--cell-type, --donor, --content and --unit cells (cell_type=, donor=, content=, "
                "unit=) need single cells or a signature: give them with --reference (reference=). "
                "With pure samples, known_ columns in the sheet set the unit."
            )
        return assemble(counts, samples, unknown, markers, **reading)
    if markers is not None or factors:
        raise InputError(
            "--markers and --factors (markers=, factors=) do not go with --reference (reference=), "
            "whose types have their own markers and fixed profiles. For a source that the "
            "reference lacks, use --unknown NAME (unknown=)."
        )
    if content is not None and unit == "reads":
        raise InputError(
            "--content (content=) turns shares of the reads into shares of the cells, so it does "
            'not go with --unit reads (unit="reads"). Leave out one of the two.'
        )
    read = io.read_reference(*reference)
    if content is not None:
        read = io.with_content(read, content, unknown)
    return assemble_with_reference(counts, samples, unknown, read, unit or "cells", **reading)


def deconvolution_model(
    counts: Counts,
    samples: Sheet | None = None,
    *,
    unknown: str | None = None,
    markers: Markers | None = None,
    reference: CellTypes | None = None,
    cell_type: str | None = None,
    donor: str | None = None,
    unit: str | None = None,
    content: Content | None = None,
    n_genes: int | None = None,
    factors: int | None = None,
    device: str | None = None,
    **reading: Unpack[Reading],
) -> "pm.Model":
    """The PyMC model that `deconvolve` samples from, with the same arguments.

    It logs the same warnings about the sources. If the pure samples prove to be of another batch,
    or to lack a source, the model is that of a reference, as in `deconvolve`. A warning says so.

    Examples
    --------
    >>> import bayesops as bo
    >>> counts, cells, truth = bo.datasets.simulate_blood()
    >>> model = bo.deconvolution_model(counts, reference=cells, cell_type="cell_type")
    >>> model.named_vars_to_dims["proportion"]
    ('mixture', 'source')
    """
    from bayesops.deconvolution.model.pymc_model import build_model

    (n_genes, factors), device = _check_size(n_genes, factors), _check_device(device)
    with one_blas_thread():
        cells = reference, cell_type, donor
        cohort = _assemble(
            counts, samples, unknown, markers, cells, unit, content, factors, reading
        )
        fitted, specification, mismatch = prepare(cohort, n_genes, factors)
        model = build_model(specification, device)
    for caution in warn_of_mismatch(fitted, mismatch, of_pure_samples=reference is None):
        _log.warning(caution)
    if fitted.n_cell_types and reference is None:
        _log.warning(
            "The pure samples are of another batch, or lack a source, so this is the model of a "
            "reference, as `deconvolve` fits it. It observes the mixtures alone, and its profiles "
            "are fixed: it has no log_profile, latents or reference_abundance."
        )
    return model


def deconvolve(
    counts: Counts,
    samples: Sheet | None = None,
    *,
    unknown: str | None = None,
    markers: Markers | None = None,
    reference: CellTypes | None = None,
    cell_type: str | None = None,
    donor: str | None = None,
    unit: str | None = None,
    content: Content | None = None,
    device: str | None = None,
    dtype: str = "float64",
    random_seed: Seed | None = None,
    n_genes: int | None = None,
    factors: int | None = None,
    method: str = "nuts",
    draws: int | None = None,
    tune: int | None = None,
    chains: int = 4,
    target_accept: float | None = None,
    threads: int | None = None,
    client: Cluster | None = None,
    extend: "Callable[[pm.Model], object] | None" = None,
    progressbar: bool = True,
    **reading: Unpack[Reading],
) -> Deconvolution:
    """Split bulk RNA-seq counts into their sources.

    Parameters
    ----------
    counts
        Raw counts, genes x samples: a DataFrame, or anything that `read_counts` takes.
    samples
        The sample sheet, as a DataFrame or a file. Its columns are `sample`, `source` (empty
        for a mixture), and optionally `estimate_<source>` and `known_<source>`. Without a sheet,
        every sample is a mixture.
    unknown
        The name of a source that has no pure sample, such as "tumor". If none is named, and the
        mixtures plainly hold a source that a reference or the pure samples lack, it is added as
        "other".
    markers
        Sources defined by marker genes: a built-in set ("human", "human-immune" or "mouse"), a
        file or DataFrame with the columns `gene` and `source`, or a dict of lists of genes.
    reference
        Cell types from another protocol: a `Reference`, or single cells or a signature as
        `read_reference` takes them. Every sample is then a mixture, and may be in TPM.
    cell_type, donor
        The columns of the single cells' `obs`, as in `read_reference`.
    unit
        "cells", the default with a reference, or "reads". If a source's mRNA content is not known,
        the fractions are shares of the reads anyway. `result.run["options"]["unit"]` says which.
    content
        Each type's mRNA per cell, on any scale: a dict, a Series, or a file or DataFrame with the
        columns `source` and `content`. It replaces what the reference shows.
    device
        Where the likelihood runs: "cpu", "cuda[:n]" or "opencl[:n]".
    dtype
        What the likelihood computes in: "float64", or "float32" for a card whose float64 is slow.
        The priors, the sampler and the results are in float64 either way.
    random_seed
        The same seed gives the same result. Without one, `result.run["seed"]` has that used.
    n_genes
        How many genes to fit: by default 600, or with a reference 1,500 to 2,000, and up to 4,000
        if it is of the same protocol. Results cover all genes regardless.
    factors
        The most low-rank factors that a source may have. The default is two for a source with
        pure samples, and one for the unknown. Beside both markers and an unknown source, the
        others have none.
    method
        "nuts", or "laplace", a quick approximation that checks itself.
    draws
        Draws for each chain. By default, NUTS goes on until every proportion has a bulk ESS of 400
        and the chains agree, up to 1,000 draws. "laplace" gives 1,000, or as few as 200 for
        thousands of samples.
    tune, chains
        As in `pm.sample`. The default is 100 tuning steps, or 300 with `extend`.
    target_accept
        The acceptance rate that the step size is tuned to: 0.7, or 0.9 with `known_` columns.
        Raise it if there are divergences.
    threads
        How many cores to use; all by default.
    client
        A `distributed.Client` or a scheduler's address, to run the chains on.
    extend
        Called with the model, inside its context, before sampling: add variables or potentials.
        It may not change what is there, or return another model.
    progressbar
        Whether to show progress.
    **reading
        Options of `read_counts`.

    Raises
    ------
    InputError
        If the input cannot be used. This happens before anything is compiled.

    References
    ----------
    Love, Huber and Anders (2014), DESeq2, for negative binomial dispersions shrunk to a trend.
    The manual's page of credits lists the other methods that this builds on.

    Examples
    --------
    >>> import bayesops as bo
    >>> counts, cells, truth = bo.datasets.simulate_blood()
    >>> result = bo.deconvolve(counts, reference=cells, cell_type="cell_type", method="laplace")
    >>> means = result.proportions.pivot(index="sample", columns="source", values="mean")
    >>> bool(means["monocyte"].corr(truth["monocyte"]) > 0.95)
    True
    """
    settings = check_settings(
        method, draws, tune, chains, target_accept, threads, random_seed, dtype
    )
    if method != "nuts" and client is not None:
        raise InputError(
            f"--method {method} has no chains to spread: drop --scheduler (client=), or use NUTS."
        )
    (n_genes, factors), reporter = _check_size(n_genes, factors), Reporter(progressbar)
    cells = reference, cell_type, donor
    cohort = _assemble(counts, samples, unknown, markers, cells, unit, content, factors, reading)
    with devices_elsewhere(client is not None):
        device = _check_device(device)
    options = {
        "unknown": unknown,
        "markers": record.plain(markers),
        "reference": record.plain(reference),
        "cell_type": record.plain(cell_type),
        "donor": record.plain(donor),
        "content": record.plain(content),
        "factors": factors,
        "method": method,
        "device": device,
        "dtype": settings.dtype,
        "extended": extend is not None,
        **{name: record.plain(value) for name, value in reading.items()},
    }
    run = record.new_record("deconvolution", settings.seed, options, cohort.files)

    with cluster.connect(client) as connection, one_blas_thread():
        with reporter.task("Choosing genes, pilot fit"):
            cohort, specification, mismatch = prepare(cohort, n_genes, factors)
        options["unit"] = units.unit_of(cohort)
        options["n_genes"] = n_genes or (
            len(specification.design.genes) if cohort.n_cell_types else DEFAULT_GENES
        )
        cautions = warn_of_mismatch(cohort, mismatch, of_pure_samples=reference is None)
        inference = methods.infer(specification, settings, device, extend, connection, reporter)
        result = analyse(cohort, specification, inference, settings, run, reporter, cautions)
    return with_warnings_logged(result)


def with_warnings_logged(result: Deconvolution) -> Deconvolution:
    for warning in result.warnings + ([] if result.converged else [result.run["convergence"]]):
        _log.warning(warning)
    return result


def analyse(
    cohort: Cohort,
    specification: Specification,
    inference: methods.Inference,
    settings: Settings,
    run: record.Record,
    reporter: Reporter,
    cautions: Sequence[Caution] = (),
) -> Deconvolution:
    """`cautions` are those that were found before the fit."""
    idata, from_chains = inference.idata, settings.method == "nuts"
    posterior = idata["posterior"].to_dataset()
    with reporter.task("Checking the fit"):
        proportions = summary.summarise(posterior["proportion"], from_chains)
        groups = similar.similar_groups(specification)
        sums = similar.summarise_sums(posterior["proportion"], groups, from_chains)
        fit, idata["predictive_checks"] = check_fit(specification, posterior, settings.seed)
    with reporter.task("Expression of all genes", len(cohort.genes)) as advance:
        profiles, expression = infer_expression(
            cohort, posterior, specification.pilot.independence, settings.threads, advance
        )
    idata.update(design_group.to_groups(specification))

    if inference.divergence is None:
        verdict = summary.judge_chains(proportions, idata, inference.added, "signature" not in run)
    else:
        verdict = summary.judge_approximation(inference.divergence, cohort.mixtures)
    run["options"] |= {
        "draws": posterior.sizes["draw"],
        "draws_given": settings.draws is not None,
        "chains": posterior.sizes["chain"],
        "tune": 0,
        "target_accept": None,
    } | inference.tuning
    run |= {
        "counts_sha256": record.checksum(cohort.counts),
        "unit": units.describe_unit(cohort),
        "scale": advice.describe_scale(cohort, proportions),
        "converged": verdict.converged,
        "convergence": verdict.words,
        **record.of_warnings(
            [
                *cautions,
                *similar.warn_of_similar(posterior["proportion"], groups),
                *advice.warn_of_design(cohort),
                *advice.warn_of_fit(cohort, proportions, fit),
            ]
        ),
        "similar_sources": groups,
        "notes": list(map(str, cohort.notes)),
        "notes_on_samples": io.notes_on_samples(cohort.notes),
    }
    if cohort.reference is not None:
        run["reference_types"] = units.describe_types(cohort.reference)
    if platform := specification.platform:
        run["platform"] = {"size": platform.size, "length_slope": platform.length_slope}
    if divergence := inference.divergence:
        run["approximation_check"] = {
            "passed": summary.approximation_holds(divergence),
            "shared": divergence.shared,
            "worst_mixture": float(divergence.of_mixtures.max()),
            "failed_mixtures": summary.doubtful_mixtures(divergence, cohort.mixtures),
        }
    model, device = inference.extended_model, run["options"]["device"]
    return Deconvolution(
        proportions, fit, run, idata, profiles, expression, model, device, sums=sums
    )

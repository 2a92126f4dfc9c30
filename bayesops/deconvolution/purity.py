"""`estimate_purity`: from tumours' counts alone to their DNA purities."""

import os
from dataclasses import replace
from typing import Unpack

import numpy as np
import pandas as pd
import xarray as xr

from bayesops import InputError
from bayesops._toolkit import Reporter, listed, one_blas_thread
from bayesops.deconvolution import fit, io
from bayesops.deconvolution.analysis import summary
from bayesops.deconvolution.analysis.cautions import Caution
from bayesops.deconvolution.analysis.estimates import warn_of_estimates
from bayesops.deconvolution.analysis.signature_checks import check_health, check_signature
from bayesops.deconvolution.arguments import (
    Counts,
    Reading,
    Seed,
    Sheet,
)
from bayesops.deconvolution.inference.pilot.preparation import DEFAULT_GENES
from bayesops.deconvolution.inference.pilot.with_samples import fit_pilot
from bayesops.deconvolution.inference.posterior import methods
from bayesops.deconvolution.inference.posterior.convergence import ESS_AT_LEAST
from bayesops.deconvolution.inference.posterior.purity import draw_purities
from bayesops.deconvolution.inputs.cohort import Cohort, Evidence, cohort_from, read_cohort
from bayesops.deconvolution.inputs.design import make_design
from bayesops.deconvolution.inputs.markers import MARKER_SETS
from bayesops.deconvolution.inputs.reference_cohort import as_reads
from bayesops.deconvolution.inputs.signature import Signature, to_angle, to_fraction
from bayesops.deconvolution.model.purity import PurityModel
from bayesops.deconvolution.options import check_settings
from bayesops.deconvolution.output import purity_group, record
from bayesops.deconvolution.output.result import Deconvolution

TUMOUR = "tumor"
_TUMOUR_WORDS = (TUMOUR, "tumour", "purity", "cancer")
# With fewer that have reads, only those are kept: a list this long would be refused.
_FEWEST_MARKERS = 3
# The others are about a scale that the signature sets here, or cannot affect the purities.
_OF_THE_COUNTS = ("few_pure_samples", "unlike_reference", "poor_fit")
_FEW_MIXTURES = 10  # as in the warning few_mixtures of `deconvolve`
_MOST_SURE = 0.995  # that a sample is healthy, or is not: the sheet's values can then overrule it
_SOME_TUMOUR = 0.1  # a purity in the sheet from here up says that the sample is no healthy tissue
_WENT_ON = "The quick approximation failed its own check, so NUTS was run in its place."
_NORMALISED = "The values are normalised. The split of the rest takes them as if they were counts."


def _for_purity(sheet: io.SampleSheet) -> io.SampleSheet:
    """With the tumour's columns alone, under one spelling."""
    for source in sheet.source.unique():
        if io.source_key(source) in _TUMOUR_WORDS:
            raise InputError(
                f"{sheet.name} gives samples the source {source!r}, which would mean that they are "
                "known to be pure. Leave the `source` cell of each tumour empty, and write "
                "`normal` for normal tissue."
            )
    tables, notes = {}, list(sheet.notes)
    for field, kind in (("estimates", "estimate"), ("known", "known")):
        table = getattr(sheet, field)
        own = [name for name in table if io.source_key(name) in _TUMOUR_WORDS]
        if len(own) > 1:
            raise InputError(
                f"{sheet.name} has both {kind}_{own[0]} and {kind}_{own[1]}. Keep one."
            )
        notes += [
            f"{kind}_{name} is not used: purity takes only {kind}_{TUMOUR}."
            for name in table.columns.drop(own)
        ]
        tables[field] = table[own].set_axis([TUMOUR] * len(own), axis=1)
    return replace(sheet, notes=tuple(notes), **tables)


def _markers_in(table: pd.DataFrame, sheet: io.SampleSheet) -> dict[str, list[str]]:
    """The built-in markers that have reads. Cell lines may lack all of one source's."""
    taken, found = set(map(io.source_key, sheet.source)), {}
    for source, genes in MARKER_SETS["human"].items():
        rows = io.match_genes(genes, table.index)[0]
        seen = [g for g, row in zip(genes, rows, strict=True) if row >= 0 and table.iloc[row].any()]
        if seen and source not in taken:
            found[source] = genes if len(seen) >= _FEWEST_MARKERS else seen
    if not found and taken == {""}:
        raise InputError(
            "No marker of immune or stromal cells, such as PTPRC or COL1A2, has any reads. Cell "
            "lines have no such cells, and need no estimate of purity. For tumours, give "
            "unfiltered counts."
        )
    return found


def _purity_model(cohort: Cohort, signature: Signature, readings: pd.DataFrame) -> PurityModel:
    tumour, healthy = cohort.sources.get_loc(TUMOUR), readings["healthy"].to_numpy()
    if signature.knows_healthy_tissue:
        given = np.fmax(cohort.estimates[:, tumour], cohort.known[:, tumour])
        healthy = np.where(given >= _SOME_TUMOUR, 0, healthy).clip(1 - _MOST_SURE, _MOST_SURE)
    return PurityModel(
        readings=readings["angle"].to_numpy(),
        healthy=healthy,
        error=signature.error,
        shared_error=signature.shared_error,
        estimates=to_angle(cohort.estimates[:, tumour]),
        known=to_angle(cohort.known[:, tumour]),
        is_tumour=cohort.defined_by(Evidence.NONE),
        is_normal=cohort.defined_by(Evidence.PURE),
    )


def _needs_nuts(inference: methods.Inference, model: PurityModel) -> bool:
    """Whether the approximation failed its check, and more than a few samples' split rests on it.

    The purities rest on it only through normal tissue.
    """
    divergence = inference.divergence
    if divergence is None or summary.approximation_holds(divergence):
        return False
    of_all = divergence._replace(of_mixtures=np.zeros(1))
    return bool(model.is_normal.any()) or not summary.approximation_holds(of_all)


def _add_purities(idata: xr.DataTree, model: PurityModel, seed: int) -> float:
    """Returns the effective number of draws of the variables that the mixtures share."""
    reads = idata["posterior"]["read_fraction"]
    flat = reads.to_numpy().reshape(-1, *reads.shape[2:])
    draws, effective = draw_purities(model, flat, np.random.default_rng([seed, 1]))
    for name, values in draws.items():
        shape = reads.shape[: values.ndim + 1]
        idata["posterior"][name] = xr.Variable(reads.dims[: len(shape)], values.reshape(shape))
    return effective


def _describe_scale(model: PurityModel, estimates_agree: bool) -> str:
    if anchors := int(np.isfinite(model.known).sum()):
        return f"The signature and the known_ fractions of {anchors} mixture(s) fixed the scale."
    if np.isfinite(model.estimates).any() and estimates_agree:
        return "The signature and the estimate_ column fixed the scale."
    return "The signature fixed the scale. Part of its error is shared by the whole cohort."


def _judge(run: record.Record, model: PurityModel, effective: float) -> tuple[bool, str]:
    """The counts' model reaches the purities only through normal tissue."""
    if effective < ESS_AT_LEAST:
        return False, (
            f"The error that all purities share has only {effective:.0f} effective draws, so the "
            "intervals are rough. Check the sheet's estimate_ and known_ values."
        )
    if run["options"]["method"] == "nuts":
        return run["converged"], run["convergence"]
    if model.is_normal.any():
        part = "The limit that normal tissue sets on each purity, and the split of the rest, are"
    else:
        part = "The purities were drawn exactly, with no chain. The split of the rest is"
    check = run["approximation_check"]
    if check["passed"]:
        return False, f"{part} from a Gaussian (Laplace) approximation, which passed its own check."
    where = f" for {listed(check['failed_mixtures'])}" if check["failed_mixtures"] else ""
    return False, (
        f"{part} from a Gaussian (Laplace) approximation, which failed its own check{where}. If "
        "that part matters, run again with --method nuts (method=)."
    )


def estimate_purity(
    counts: Counts | pd.Series,
    samples: Sheet | None = None,
    *,
    signature: str | os.PathLike[str] | None = None,
    random_seed: Seed | None = None,
    method: str | None = None,
    draws: int | None = None,
    threads: int | None = None,
    progressbar: bool = True,
    **reading: Unpack[Reading],
) -> Deconvolution:
    """Estimate the share of cancer cells in human solid tumours, from one sample up.

    The result's source "tumor" is on the scale of DNA purity. The sources "immune", "stromal" and
    any that have pure samples share the rest.

    Parameters
    ----------
    counts
        Counts, TPM or FPKM, genes x samples, by symbol, Ensembl id or Entrez id: a DataFrame, a
        Series for one sample, or anything that `read_counts` takes.
    samples
        An optional sample sheet. It may name pure samples of normal tissue under `source`, and
        have the columns `estimate_tumor` and `known_tumor`.
    signature
        A file from scripts/train_purity_signature.py, in place of the built-in signature.
    random_seed, draws, threads, progressbar
        As in `deconvolve`.
    method
        How the fractions of the reads are fitted: "laplace" or "nuts". Without normal samples,
        the purities do not depend on it. By default it is "laplace", and NUTS takes over if that
        fails its check for the whole cohort, or for any sample when there are normals.
    **reading
        Options of `read_counts`.

    Raises
    ------
    InputError
        If the input cannot be used, or most samples look like blood or have very few reads.

    References
    ----------
    Revkov et al. (2023), PUREE, for purity from a linear signature across cancers.

    Examples
    --------
    The signature reads real tumours, so these simulated ones only show the form of the result.

    >>> import bayesops as bo
    >>> counts, samples, truth = bo.datasets.simulate_tumours()
    >>> result = bo.estimate_purity(counts["T01"])
    >>> list(result.proportions["source"])
    ['tumor', 'immune', 'stromal']
    """
    settings = check_settings(method or "laplace", draws, None, 4, None, threads, random_seed)
    trained, reporter = Signature.load(signature), Reporter(progressbar)
    if isinstance(counts, pd.Series):
        counts = counts.to_frame("sample" if counts.name is None else counts.name)
    reading["allow_normalized"] = True
    table, sheet, files = read_cohort(counts, samples, **reading)
    table, of_scale = as_reads(table)
    sheet, readings = _for_purity(sheet), trained.read(table)
    markers = _markers_in(table, sheet) or None
    cohort = cohort_from(table, sheet, files, TUMOUR, markers, fewest_mixtures=1)
    readings = readings[cohort.is_mixture]
    model = _purity_model(cohort, trained, readings)
    cautions, notes = check_signature(trained, readings)
    notes = [
        *(_NORMALISED if getattr(n, "kind", "") == "scale_accepted" else n for n in cohort.notes),
        *of_scale,
        *notes,
    ]
    if len(readings) < _FEW_MIXTURES:
        words = (
            f"With {len(readings)} sample(s), the split of the non-tumour part and each source's "
            "expression rest largely on priors. The purities do not."
        )
        notes.append(words)
    # The sheet's purities are not shares of the reads, so the counts' model goes without them.
    none = np.full_like(cohort.known, np.nan)
    of_counts = replace(cohort, estimates=none, known=none, notes=tuple(notes))
    options: dict[str, object] = {"unknown": TUMOUR, "markers": "human"}
    options |= {"method": settings.method, "device": "cpu"}
    options |= {name: record.plain(v) for name, v in {**reading, "signature": signature}.items()}
    files += [] if signature is None else [os.fspath(signature)]
    run = record.new_record("deconvolution", settings.seed, options, files)
    run["signature"] = {"trained_on": trained.trained_on.tolist(), "credit": str(trained.credit)}

    with one_blas_thread():
        with reporter.task("Choosing genes, pilot fit"):
            others = 1 - np.mean(to_fraction(model.readings) * (1 - model.healthy))
            design = make_design(of_counts, DEFAULT_GENES, np.clip(others, 0.05, 0.8))
            specification = fit_pilot(design, None)
        inference = methods.infer(specification, settings, "cpu", None, None, reporter)
        if method is None and _needs_nuts(inference, model):
            settings, run["options"]["method"] = replace(settings, method="nuts"), "nuts"
            of_counts = replace(of_counts, notes=(*of_counts.notes, _WENT_ON))
            inference = methods.infer(specification, settings, "cpu", None, None, reporter)
        effective = _add_purities(inference.idata, model, settings.seed)
        inference.idata["purity"] = purity_group.to_dataset(model, readings, cohort.sources)
        result = fit.analyse(of_counts, specification, inference, settings, run, reporter)

    of_estimates = warn_of_estimates(cohort, result.proportions)
    healthy = result.idata["posterior"]["is_healthy"].mean(("chain", "draw")).to_series()
    of_health, notes = check_health(healthy)
    found = map(Caution, result.warning_codes, result.warnings)
    run["converged"], run["convergence"] = _judge(run, model, effective)
    run |= {
        "unit": "The tumor's fraction is its share of the cells, on the scale of DNA purity. The "
        "other sources divide the rest as they divide its reads.",
        "rough_purities": effective < ESS_AT_LEAST,
        "scale": _describe_scale(model, not of_estimates),
        "notes": run["notes"] + notes,
        **record.of_warnings(
            cautions + of_health + of_estimates + [c for c in found if c.code in _OF_THE_COUNTS]
        ),
    }
    return fit.with_warnings_logged(result)

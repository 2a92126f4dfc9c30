"""`apply`: from a saved fit and new counts to their scores, a chunk at a time."""

import logging
import os
from collections.abc import Iterator
from typing import Unpack

import numpy as np
import pandas as pd

from bayesops import InputError
from bayesops._toolkit import Reporter, whole_number
from bayesops.deconvolution import io
from bayesops.deconvolution.analysis import advice, checks
from bayesops.deconvolution.analysis.cautions import Caution
from bayesops.deconvolution.analysis.new_samples import EarlierFit, earlier_fit, score_samples
from bayesops.deconvolution.arguments import (
    Cluster,
    Counts,
    Reading,
    Seed,
)
from bayesops.deconvolution.inference import cluster
from bayesops.deconvolution.inputs.reference_cohort import as_reads, exposures
from bayesops.deconvolution.options import seed_from
from bayesops.deconvolution.output import record
from bayesops.deconvolution.output.loading import read_result
from bayesops.deconvolution.output.result import Deconvolution, Scores

_LEAST_GENE_OVERLAP = 0.8  # with fewer, the counts were filtered, or have another kind of id
_SOUND_R_HAT = 1.05  # looser than a fit's, or some of thousands of samples would fail by chance
_OF_THE_FIT = (
    *("kind", "seed", "options", "counts_sha256", "reference_types"),
    *("converged", "approximation_check"),
)
_log = logging.getLogger("bayesops.deconvolution")


def apply(
    result: Deconvolution | str | os.PathLike[str],
    counts: Counts,
    *,
    chunk_size: int = 64,
    random_seed: Seed | None = None,
    client: Cluster | None = None,
    progressbar: bool = True,
    **reading: Unpack[Reading],
) -> Scores:
    """Estimate the fractions in new mixtures from an earlier fit, without fitting again.

    Parameters
    ----------
    result
        A `Deconvolution`, or the folder that holds one.
    counts
        Anything that `read_counts` takes. Files are streamed, so memory stays bounded.
    chunk_size
        How many samples to hold at once. It does not change the result.
    random_seed
        The same seed gives the same result.
    client
        A `distributed.Client` or a scheduler's address, to run the chunks on.
    progressbar
        Whether to show progress.
    **reading
        Options of `read_counts`.

    Examples
    --------
    >>> import bayesops as bo
    >>> counts, cells, truth = bo.datasets.simulate_blood()
    >>> earlier, new = counts.iloc[:, :10], counts.iloc[:, 10:]
    >>> result = bo.deconvolve(earlier, reference=cells, cell_type="cell_type", method="laplace")
    >>> list(bo.apply(result, new).fit["sample"])
    ['mixture_11', 'mixture_12']
    """
    chunk_size = whole_number("--chunk-size (chunk_size=)", chunk_size)
    seed = seed_from(random_seed)
    fitted = result if isinstance(result, Scores) else read_result(result, with_expression=False)
    if not isinstance(fitted, Deconvolution):
        maker = "apply" if isinstance(fitted, Scores) else "compare"
        raise InputError(
            f"That is the output of {maker}, not a fit. Give the result of deconvolve."
        )
    if "signature" in fitted.run:
        raise InputError(
            "That is a result of purity, which needs no earlier fit. Run `bayesops purity` "
            "(estimate_purity) on the new counts."
        )
    if fitted.run["options"].get("extended"):
        raise InputError(
            "That fit was made with extend=, and apply cannot carry the added terms over to new "
            "samples. Fit again with the new samples in the sheet, or apply a fit without extend=."
        )
    genes = fitted._design.genes
    if fitted.run["options"].get("reference") is not None:
        reading["allow_normalized"] = True
    chunks = io.iter_counts(counts, chunk_size, expected_genes=list(genes), **reading)
    first = next(chunks)
    files, total = [*first.attrs.get("files", ())], first.attrs["n_samples"]
    origin = files[0] if files else "The counts"
    positions, notes = io.match_genes(list(genes), first.index)
    found, notes = positions >= 0, [*first.attrs.get("notes", ()), *notes]
    if found.mean() < _LEAST_GENE_OVERLAP:
        raise InputError(
            f"{origin}: only {found.sum()} of the fit's {len(genes)} genes are there. The fit has "
            f"ids like {genes[~found][0]!r}, and the counts like {first.index[0]!r}. Give "
            "unfiltered counts with the same kind of id."
        )
    if not found.all():
        notes.append(f"{(~found).sum()} of the fit's {len(genes)} genes are missing, and left out.")
    posterior, empty = fitted.idata["posterior"].to_dataset(), []
    groups = fitted.run.get("similar_sources", [])
    earlier = earlier_fit(fitted._specification, posterior, groups, np.flatnonzero(found), seed)

    def jobs() -> Iterator[tuple[EarlierFit, list[str], np.ndarray, np.ndarray]]:
        chunk: pd.DataFrame | None = first
        while chunk is not None:
            exposure = np.ones(len(chunk.columns))
            if fitted._design.n_cell_types:
                chunk = as_reads(chunk)[0]
                exposure = exposures(chunk.to_numpy().sum(axis=0, dtype=float))
            values = np.ascontiguousarray(chunk.to_numpy()[positions[found]].T, float)
            has_reads = values.any(axis=1)
            empty.extend(chunk.columns[~has_reads])
            if has_reads.any():
                yield (
                    earlier,
                    list(chunk.columns[has_reads]),
                    values[has_reads],
                    exposure[has_reads],
                )
            chunk = next(chunks, None)

    tables: list[pd.DataFrame] = []
    sums: list[pd.DataFrame] = []
    scores: list[float] = []
    with (
        cluster.connect(client) as connection,
        Reporter(progressbar).task("Scoring samples", total) as advance,
    ):
        for table, summed, score in cluster.ordered_map(connection, score_samples, jobs()):
            tables.append(table)
            sums.append(summed)
            scores.extend(score)
            advance(len(scores))
    if not tables:
        raise InputError(f"{origin}: no sample has reads in the fit's genes. Check the file.")

    proportions = pd.concat(tables, ignore_index=True)
    names = proportions["sample"][:: len(earlier.sources)]
    threshold = checks.outlier_threshold(fitted.fit["score"].to_numpy())
    fit = checks.fit_table(names, [""] * len(names), np.array(scores), threshold)
    unsure = proportions["sample"][proportions["r_hat"] > _SOUND_R_HAT].nunique()
    warnings = advice.warn_of_outliers(fit)
    if empty:
        words = f"Not scored, having no reads in the fit's genes: {', '.join(empty)}."
        warnings.append(Caution("not_scored", words))
    if unsure:
        words = f"{unsure} sample(s) have an R-hat above {_SOUND_R_HAT}: their intervals are rough."
        warnings.append(Caution("rough_intervals", words))
    inherited = [
        Caution(code, f"Of the earlier fit: {words}")
        for code, words in zip(fitted.warning_codes, fitted.warnings, strict=True)
    ]
    options = {"chunk_size": chunk_size, "unit": fitted.run["options"].get("unit")}
    run = record.new_record("scores", seed, options, files) | {
        "fit": {key: fitted.run[key] for key in _OF_THE_FIT if key in fitted.run},
        "unit": fitted.unit,
        "scale": fitted.scale,
        "convergence": f"Of the earlier fit: {fitted.run['convergence']}",
        **record.of_warnings(warnings + inherited),
        "similar_sources": groups,
        "notes": list(dict.fromkeys(map(str, notes))),
        "notes_on_samples": io.notes_on_samples(notes),
    }
    for warning in warnings:
        _log.warning(warning)
    return Scores(proportions, fit, run, sums=pd.concat(sums, ignore_index=True))

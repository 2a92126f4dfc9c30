"""`compare`: from a fit and a column of the sheet to tests of composition and of expression."""

import logging
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from bayesops import InputError
from bayesops._toolkit import Reporter, listed
from bayesops.deconvolution import io
from bayesops.deconvolution.analysis.cautions import Caution
from bayesops.deconvolution.analysis.composition_changes import compare_composition
from bayesops.deconvolution.analysis.expression_changes import compare_expression, samples_needed
from bayesops.deconvolution.arguments import (
    Sheet,
)
from bayesops.deconvolution.inputs.contrasts import Contrasts, find_subject, make_contrasts
from bayesops.deconvolution.output import record
from bayesops.deconvolution.output.comparison import CALLED_BELOW, UNASSIGNED, Comparison
from bayesops.deconvolution.output.loading import load
from bayesops.deconvolution.output.result import Deconvolution, Scores

_LEAST_SPREAD = 2.0  # of a source's fractions between samples, over their uncertainty
_log = logging.getLogger("bayesops.deconvolution")


def _draws(result: Deconvolution, name: str, samples: pd.Index) -> np.ndarray:
    draws = result.idata["posterior"][name].sel(mixture=list(samples)).to_numpy()
    return draws.reshape(-1, *draws.shape[2:]).astype(float)


def _table(
    columns: Mapping[str, np.ndarray], contrasts: Contrasts, **axes: list[str]
) -> pd.DataFrame:
    """From arrays (first axis, contrasts, other axes), with the groups' numbers of samples."""
    labels = [contrasts.names, *axes.values()]
    index = pd.MultiIndex.from_product(labels, names=["contrast", *axes])
    flat = {name: values.swapaxes(0, 1).ravel() for name, values in columns.items()}
    for name, members in zip(("baseline_n", "group_n"), contrasts.members, strict=True):
        flat[name] = np.count_nonzero(members, axis=0).repeat(len(index) // len(contrasts.names))
    table = pd.DataFrame(flat, index).reset_index()
    table = table[[*axes, *flat, *(["contrast"] if len(contrasts.names) > 1 else [])]]
    if contrasts.is_grouped:
        return table
    # A quantity has no groups, and so one mean and one number of samples.
    table = table.drop(columns=[name for name in flat if name.startswith("group_")])
    return table.rename(columns=lambda name: name.removeprefix("baseline_"))


def _assigned(q_values: np.ndarray, overall: np.ndarray, sources: list[str]) -> np.ndarray:
    """(genes, contrasts): in words, the sources in which each gene changed."""
    words = np.where(overall < CALLED_BELOW, UNASSIGNED, "").astype(object)
    for at in zip(*np.nonzero((q_values < CALLED_BELOW).any(axis=2)), strict=True):
        words[at] = "; ".join(np.array(sources)[q_values[at] < CALLED_BELOW])
    return words


def _warn(
    reads: np.ndarray, sources: list[str], contrasts: Contrasts, assigned: np.ndarray
) -> list[Caution]:
    if (needed := samples_needed(len(sources), contrasts)) > reads.shape[1]:
        words = (
            f"No gene was tested: with {len(sources)} sources, that takes at least {needed} "
            f"mixtures, and there are {reads.shape[1]}. Add samples, or fit fewer sources."
        )
        return [Caution("too_few_samples", words)]
    warnings = []
    if count := int((assigned == UNASSIGNED).any(axis=1).sum()):
        words = (
            f"{count:,} gene(s) changed by more than the composition explains, but the change "
            f"cannot be assigned to one source. They are marked {UNASSIGNED!r} in genes.csv. More "
            "samples, or fractions that vary more, would tell."
        )
        warnings.append(Caution("unassigned_changes", words))
    mean = reads.mean(axis=0)
    design = np.column_stack([np.ones(len(mean)), contrasts.tested])
    spread = (mean - design @ np.linalg.lstsq(design, mean)[0]).std(axis=0)
    own_error = np.sqrt((reads - mean).var(axis=1).mean(axis=0))
    if steady := np.array(sources)[spread < _LEAST_SPREAD * own_error].tolist():
        words = (
            f"The fractions of {listed(steady, 10)} vary little more than their uncertainty, "
            "so a change cannot reliably be assigned to them, or told from one in another source."
        )
        warnings.append(Caution("fractions_vary_little", words))
    return warnings


def compare(
    result: Deconvolution | str | os.PathLike[str],
    samples: Sheet,
    *,
    by: str,
    adjust: str | Iterable[str] = (),
    subject: str | None = None,
    baseline: str | None = None,
    worksheet: str | None = None,
    progressbar: bool = True,
) -> Comparison:
    """Test a column of the sheet against each source's fraction, and its expression of each gene.

    Parameters
    ----------
    result
        What `deconvolve` or `estimate_purity` returned, or the folder that holds it.
    samples
        A DataFrame or a file, with the column `sample` and those named below. A mixture with a
        gap in any of them is left out.
    by
        The column to test. Words, a categorical or two distinct numbers make groups, and each
        group is compared with the baseline. Other numbers are a quantity, unless the header names
        labels, as "batch" does. To say which, name any column as "dose:labels" or "dose:quantity".
    adjust
        Columns to adjust for, such as batch or age. One that names the patients is taken as
        `subject`.
    subject
        The column that says whose sample each is, if some patients have several. They get a random
        effect, for paired, nested and unbalanced designs alike.
    baseline
        The group that the others are compared with. The default is the first in alphabetical or
        numerical order, or a categorical's first category.
    worksheet
        The worksheet to read, if `samples` is a workbook with several.
    progressbar
        Whether to show progress.

    Raises
    ------
    InputError
        If the input cannot be used, or the columns cannot be told apart.

    References
    ----------
    Li et al. (2019), TOAST, for the regression on fractions times group. Smyth (2004), for the
    moderated variances. Benjamini and Hochberg (1995), for the q-values.

    Examples
    --------
    >>> import bayesops as bo
    >>> counts, samples, truth = bo.datasets.simulate_tumours()
    >>> result = bo.deconvolve(counts, unknown="tumor", markers="human", method="laplace")
    >>> comparison = bo.compare(result, samples, by="treated", adjust="age")
    >>> list(comparison.composition.columns[:6])
    ['source', 'effect', 'lower', 'upper', 'p_value', 'q_value']
    """
    fitted = result if isinstance(result, Scores | Comparison) else load(result)
    if not isinstance(fitted, Deconvolution):
        raise InputError(
            "That is the output of apply or compare, which has no draws and no counts. Give the "
            "result of deconvolve or purity."
        )
    columns = [by, *([adjust] if isinstance(adjust, str) else adjust or ())]
    mixtures = fitted.expression["sample"].to_numpy().tolist()
    table, sheet, notes, unused_subjects = io.read_covariates(
        samples, columns, mixtures, subject=subject, worksheet=worksheet
    )
    remarks = list(map(str, notes))
    if len(gaps := table.index[table.isna().any(axis=1)]):
        remarks.append(f"Left out {len(gaps)} mixture(s) with a gap: {listed(gaps)}.")
        _log.warning(remarks[-1])
    table = table.drop(gaps)
    if subject is not None:
        subject = table.columns[-1]
    elif subject := find_subject(table):
        remarks.append(f"Took {subject!r} as the subject (--subject), with a random effect.")
        _log.warning(remarks[-1])
    contrasts = make_contrasts(table, baseline, sheet, subject)

    used = contrasts.values.index
    sources, genes = (fitted.expression[axis].to_numpy().tolist() for axis in ("source", "gene"))
    proportions, reads = (_draws(fitted, name, used) for name in ("proportion", "read_fraction"))
    parts = fitted.expression.to_numpy()
    counts = parts.sum(axis=0)[:, pd.Index(mixtures).get_indexer(used)]
    with Reporter(progressbar).task("Testing genes", len(genes)) as advance:
        changes, overall = compare_expression(
            counts, parts.any(axis=2).T, reads, contrasts, advance
        )
    assigned = _assigned(changes.q_value, overall.q_value, sources)
    symbols = np.array(io.gene_symbols(genes), object)
    warnings = _warn(reads, sources, contrasts, assigned)
    if subject is None and unused_subjects:
        words = (
            f"Some samples share their {unused_subjects[0]!r}, but all were taken to be "
            "independent, which can give false calls. Name that column in --subject (subject=)."
        )
        warnings.insert(0, Caution("repeated_subjects", words))

    of_fit = list(zip(fitted.warning_codes, fitted.warnings, strict=True))
    # Purities are exact whenever the approximation of the rest has passed its check.
    if record.fell_short(fitted.run) if "signature" in fitted.run else not fitted.converged:
        of_fit.append(("rough_fit", fitted.run["convergence"]))
    earlier = [Caution(code, f"Of the fit: {words}") for code, words in of_fit]
    files = [] if isinstance(samples, pd.DataFrame) else [sheet]
    files += [] if fitted is result else [str(Path(str(result)).expanduser() / record.NAME)]
    covariates = [column for column in table.columns[1:] if column != subject]
    options = {"by": table.columns[0], "adjust": covariates, "subject": subject}
    run = record.new_record("comparison", fitted.run["seed"], options, files) | {
        "fit": {key: fitted.run[key] for key in ("seed", "options", "counts_sha256")},
        "contrasts": contrasts.names,
        "groups": list(contrasts.values.cat.categories) if contrasts.is_grouped else None,
        "subjects": None if subject is None else table[subject].nunique(),
        **{key: fitted.run[key] for key in ("unit", "scale", "convergence")},
        **record.of_warnings(warnings + earlier),
        "notes": remarks,
    }
    for warning in warnings:
        _log.warning(warning)
    fractions = fitted.proportions[["sample", "source", "mean", "lower", "upper"]]
    values = contrasts.values.astype(str if contrasts.is_grouped else float).rename("value")
    of_sources = compare_composition(proportions, contrasts)
    of_genes = {
        "symbol": np.broadcast_to(symbols[:, None], assigned.shape),
        **overall._asdict(),
        "changed_in": assigned,
    }
    in_sources = changes._asdict()
    in_sources["symbol"] = np.broadcast_to(symbols[:, None, None], changes.p_value.shape)
    return Comparison(
        composition=_table(of_sources, contrasts, source=sources),
        expression=_table(in_sources, contrasts, gene=genes, source=sources),
        genes=_table(of_genes, contrasts, gene=genes),
        fractions=fractions.join(values, on="sample", how="inner").reset_index(drop=True),
        run=run,
    )

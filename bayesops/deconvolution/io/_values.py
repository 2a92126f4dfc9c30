"""Check that a matrix holds counts: nothing missing or negative, no logs, no TPM."""

from dataclasses import dataclass

import numpy as np

from bayesops import InputError
from bayesops._toolkit import listed
from bayesops.deconvolution.io._matrix import Matrix
from bayesops.deconvolution.io._notes import Note, counted
from bayesops.deconvolution.io._numbers import ENOUGH_TO_TELL

LARGEST_LOG = 30  # log2 of a billion reads
_FEWEST_GENES_TO_JUDGE = 10  # fewer can add up to a round total by chance
_TYPICAL_LOG = 2  # the least mean of the values above zero: shallower counts are flat too
_FLAT = 7  # the largest over that mean: under 5 in logs of tissue, and over 11 in shallow spots
_MORE_THAN_A_PANEL = 2000  # genes with reads; so many always include an abundant one
_FEWEST_TO_SEE_NOISE = 100  # genes; their variance is then known to about a seventh
_LARGEST_COUNT = 2.0**53  # beyond it, a float no longer holds every whole number
_EXCERPT_GENES = 400  # enough to know a correlation between columns to about 0.05
_USED_AS_COUNTS = Note(
    "The values are normalised (TPM, CPM or the like) and are used as if they were counts, "
    "so intervals may be too narrow or too wide.",
    "scale_accepted",
)
_DECLARED_COUNTS = Note(
    "The totals are those of TPM or CPM, but the format says that these are counts.",
    "scale_accepted",
)


@dataclass(frozen=True)
class Summary:
    """Figures for each sample, and the values of some evenly spaced genes."""

    n_genes: int
    totals: np.ndarray
    largest: np.ndarray
    filled: np.ndarray  # how many values are not zero
    fractional: np.ndarray  # how many are not whole
    excerpt: np.ndarray  # those genes x samples


def normalized_notes(name: str, reason: str, allowed: bool, advice: str = "") -> list[Note]:
    """Refuse normalised values, or warn of them if the caller allows them."""
    if not allowed:
        raise InputError(
            f"{name} holds normalised values such as TPM or CPM, not counts: {reason}. The model "
            f"takes its noise from the number of reads, so give it raw counts.{advice} To go on "
            "anyway, pass --allow-normalized (allow_normalized=True)."
        )
    return [_USED_AS_COUNTS]


def summarize(matrix: Matrix, genes: np.ndarray) -> Summary:
    """Go over the rows numbered in `genes`, a few samples at a time, refusing any bad value."""
    totals, largest, filled, fractional = np.zeros((4, len(matrix.samples)))
    some = np.linspace(0, len(genes) - 1, min(len(genes), _EXCERPT_GENES)).astype(int)
    excerpt = np.empty((len(some), len(matrix.samples)), np.float32)
    for span in matrix.spans():
        block = matrix.take(span)
        if len(genes) < len(block):
            block = block[genes]
        largest[span] = block.max(axis=0)
        if not (block.min() >= 0 and largest[span].max() <= _LARGEST_COUNT):
            raise _bad_cell(matrix, block, genes, span.start)
        totals[span] = block.sum(axis=0, dtype=np.float64)
        excerpt[:, span] = block[some]
        filled[span] = np.count_nonzero(block, axis=0)
        if block.dtype.kind == "f":
            fractional[span] = np.count_nonzero(block != np.rint(block), axis=0)
    return Summary(len(genes), totals, largest, filled, fractional, excerpt)


def check_scale(matrix: Matrix, summary: Summary, allow_normalized: bool) -> list[Note]:
    """Refuse values that are not on the scale of reads, and note those that may not be."""
    totals, largest = summary.totals, summary.largest
    used = totals > 0
    notes = []
    if empty := [matrix.samples[at] for at in np.flatnonzero(~used)]:
        text = f"Every count is zero in {counted(len(empty), 'sample')}: {listed(empty)}."
        notes.append(Note(text, "empty_samples"))
    if not summary.fractional.any():
        if not matrix.known_counts and _are_rounded_logs(summary):
            raise InputError(
                f"{matrix.name} seems to hold rounded log values, not counts: a typical gene has "
                f"{totals.sum() / summary.filled.sum():.0f}, and none has more than "
                f"{largest.max():.0f}. Sources add up only on the scale of reads, so give the raw "
                f"counts.{matrix.advice}"
            )
        if len(totals) > 2 and np.ptp(totals) > 0 and np.all(np.abs(totals / 1e6 - 1) < 5e-3):
            text = "Every sample adds up to about a million. If these are rounded TPM or CPM,"
            notes.append(Note(f"{text} give the raw counts instead."))
        return notes
    share = summary.fractional[used] / summary.filled[used]
    names = [matrix.samples[at] for at in np.flatnonzero(used)]
    enough = summary.n_genes >= _FEWEST_GENES_TO_JUDGE
    reason = _fixed_total(names, totals[used], share, enough)
    if matrix.known_counts:
        return notes + ([_DECLARED_COUNTS] if reason and not allow_normalized else [])
    if reason:
        return notes + normalized_notes(matrix.name, reason, allow_normalized, matrix.advice)
    # Shallow libraries are mostly ones, and log2(1 + 1) is whole.
    logged = (share > 0.1) & (largest[used] <= LARGEST_LOG)
    if enough and logged.mean() > 0.5:
        at = int(logged.argmax())
        raise InputError(
            f"{matrix.name} seems to hold log values, not counts: in sample {names[at]!r} they "
            f"are fractional and the largest is {largest[used][at]:.3g}. Sources add up only on "
            f"the scale of reads, so give the raw counts.{matrix.advice}"
        )
    if matrix.whole_layer:
        reason = "X has fractions (if those are estimated counts, pass --layer X)"
        return notes + normalized_notes(matrix.name, reason, allow_normalized, matrix.advice)
    if matrix.parsed_elsewhere and largest.max() < 1000:
        _refuse_misread_thousands(matrix.name, summary.excerpt)
    if enough and np.median(share) > 0.95 and not allow_normalized:
        text = "Almost no value is a whole number. Estimated counts are fine, but if these are FPKM"
        notes.append(Note(f"{text} or otherwise scaled, give the raw counts instead."))
    return notes


def _are_rounded_logs(summary: Summary) -> bool:
    """Even in a shallow library, a few genes stand far above the rest. In logs none does."""
    used = summary.totals > 0
    if not used.any() or summary.largest.max() > LARGEST_LOG:
        return False
    filled = np.median(summary.filled[used])
    typical = summary.totals[used] / summary.filled[used]
    if np.median(typical) < _TYPICAL_LOG or np.median(summary.largest[used] / typical) > _FLAT:
        return False
    if filled >= _MORE_THAN_A_PANEL:
        return True
    # A panel may have no abundant gene. But its counts vary between samples as Poisson's, or more.
    values = summary.excerpt[:, used]
    if filled < _FEWEST_TO_SEE_NOISE or values.shape[1] < 2:
        return False
    return bool(values.var(axis=1, ddof=1).sum() < values.mean(axis=1).sum() / 2)


def _refuse_misread_thousands(name: str, values: np.ndarray) -> None:
    """Refuse what pandas or a spreadsheet makes of 1.452 for 1452: nothing then reaches 1000."""
    fractions = values[values % 1 > 0].astype(float)
    whole = int(np.count_nonzero(values)) - len(fractions)
    if min(len(fractions), whole) < ENOUGH_TO_TELL:
        return
    thousandths = np.rint(1000 * fractions)
    exact = np.abs(1000 * fractions - thousandths).max() < 0.1
    if exact and fractions.min() > 1 and np.mean(thousandths % 10 > 0) > 0.5:
        raise InputError(
            f"{name}: no value reaches 1000, and the fractions, such as {fractions[0]:.3f}, look "
            "like counts whose thousands separator was read as a decimal point. Give the original "
            "text file, or if they are fractions, pass --decimal . (decimal='.')."
        )


def _fixed_total(names: list[str], totals: np.ndarray, share: np.ndarray, enough: bool) -> str:
    """Why fractional samples look scaled to one total, or nothing if they do not."""
    for target, tolerance in ((1e6, 1e-2), (1e4, 1e-4), (100, 1e-4), (1, 1e-3)):
        scaled = (share > 0) & (np.abs(totals / target - 1) < tolerance)
        if scaled.mean() > 0.5 and (enough or target == 1e6):
            return f"sample {names[scaled.argmax()]!r} adds up to {target:,.0f}"
    # Dropping genes, or TMM factors, move the totals a little. Real depths differ far more.
    if len(totals) > 2 and share.min() > 0.85 and np.all(np.abs(totals / 1e6 - 1) < 0.25):
        return "the values are fractional and every sample adds up to about a million"
    return ""


def _bad_cell(matrix: Matrix, block: np.ndarray, genes: np.ndarray, first: int) -> InputError:
    row, column = np.argwhere(~((block >= 0) & (block <= _LARGEST_COUNT)))[0]
    value, gene, sample = block[row, column], int(genes[row]), first + int(column)
    line = f", line {matrix.line_of(gene, sample)}" if matrix.line_of else ""
    noun = matrix.column_noun
    place = f"{matrix.name}{line}, gene {matrix.genes[gene]!r}, {noun} {matrix.samples[sample]!r}"
    if np.isnan(value):
        return InputError(
            f"{place}: the value is missing. Write 0 if there were no reads; otherwise delete "
            f"the gene or the {noun}."
        )
    if value > 0:
        return InputError(f"{place}: {value:g} is too large to be a count. Correct the cell.")
    looks_scaled = np.nanmax(block) <= LARGEST_LOG or np.mean(block < 0) > 0.2
    if looks_scaled and np.any(block != np.rint(block)):
        return InputError(
            f"{place}: {value:g} is negative, and the table seems to hold log values or z-scores. "
            f"Give the raw counts.{matrix.advice}"
        )
    return InputError(
        f"{place}: {value:g} is negative, which no count can be. Correct the cell, or give the "
        f"counts from before any correction.{matrix.advice}"
    )

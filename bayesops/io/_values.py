"""Check that a matrix holds counts: nothing missing or negative, no logs, no TPM."""

from collections.abc import Iterable

import numpy as np

from bayesops._errors import InputError
from bayesops.io._labels import counted, listed
from bayesops.io._matrix import Matrix

_SUMMARY_ROWS = frozenset(
    """n_unmapped n_multimapping n_nofeature n_ambiguous no_feature ambiguous too_low_aqual
    not_aligned alignment_not_unique total totals total: sum""".split()  # noqa: SIM905
) | {"grand total"}
_NO_ID = frozenset({"", "-", "#n/a", "#name?", "#ref!", "#value!"})
_LARGEST_LOG = 30  # log2 of a billion reads
_FEWEST_GENES_TO_JUDGE = 10
_LARGEST_COUNT = 2.0**53
_USED_AS_COUNTS = (
    "The values are normalised (TPM, CPM or the like) and are used as if they were counts, "
    "so intervals may be too narrow or too wide."
)
_DECLARED_COUNTS = "The totals are those of TPM or CPM, but the format says that these are counts."


def is_summary_row(label: str) -> bool:
    """Whether a row is a tally of unassigned reads, a total, or without an id."""
    label = label.lower()
    return label in _SUMMARY_ROWS or label in _NO_ID or label.startswith(("__", "x__"))


def normalized_notes(name: str, reason: str, allowed: bool, advice: str = "") -> list[str]:
    """Refuse normalised values, or warn of them if the caller allows them."""
    if not allowed:
        raise InputError(
            f"{name} holds normalised values such as TPM or CPM, not counts: {reason}. The model "
            f"takes its noise from the number of reads, so give it raw counts.{advice} To go on "
            "anyway, pass --allow-normalized (allow_normalized=True)."
        )
    return [_USED_AS_COUNTS]


def scale_was_accepted(notes: Iterable[str]) -> bool:
    """Whether an earlier reading of these values already let their scale pass."""
    return any(note in (_USED_AS_COUNTS, _DECLARED_COUNTS) for note in notes)


def check_values(matrix: Matrix, genes: np.ndarray, allow_normalized: bool) -> list[str]:
    """Check the rows numbered in `genes`, a few samples at a time, and return notes."""
    totals, largest, filled, fractional = np.zeros((4, len(matrix.samples)))
    for span in matrix.spans():
        block = matrix.take(span)
        if len(genes) < len(block):
            block = block[genes]
        largest[span] = block.max(axis=0)
        if not (block.min() >= 0 and largest[span].max() <= _LARGEST_COUNT):
            raise _bad_cell(matrix, block, genes, span.start)
        totals[span] = block.sum(axis=0, dtype=np.float64)
        if block.dtype.kind == "f":
            filled[span] = np.count_nonzero(block, axis=0)
            fractional[span] = np.count_nonzero(block != np.rint(block), axis=0)

    used = totals > 0
    notes = []
    if empty := [matrix.samples[at] for at in np.flatnonzero(~used)]:
        notes.append(f"Every count is zero in {counted(len(empty), 'sample')}: {listed(empty)}.")
    if not fractional.any():
        if len(totals) > 2 and np.ptp(totals) > 0 and np.all(np.abs(totals / 1e6 - 1) < 5e-3):
            notes.append(
                "Every sample adds up to about a million. If these are rounded TPM or CPM, "
                "give the raw counts instead."
            )
        return notes
    share = fractional[used] / filled[used]
    names = [matrix.samples[at] for at in np.flatnonzero(used)]
    enough = len(genes) >= _FEWEST_GENES_TO_JUDGE
    reason = _fixed_total(names, totals[used], share, enough)
    if matrix.known_counts:
        return notes + ([_DECLARED_COUNTS] if reason and not allow_normalized else [])
    if reason:
        return notes + normalized_notes(matrix.name, reason, allow_normalized, matrix.advice)
    # Shallow libraries are mostly ones, and log2(1 + 1) is whole.
    logged = (share > 0.1) & (largest[used] <= _LARGEST_LOG)
    if enough and logged.mean() > 0.5:
        at = int(logged.argmax())
        raise InputError(
            f"{matrix.name} seems to hold log values, not counts: in sample {names[at]!r} they "
            f"are fractional and the largest is {largest[used][at]:.3g}. Sources add up only on "
            f"the scale of reads, so give the raw counts.{matrix.advice}"
        )
    if enough and np.median(share) > 0.95:
        notes.append(
            "Almost no value is a whole number. Estimated counts are fine, but if these are FPKM "
            "or otherwise scaled, give the raw counts instead."
        )
    return notes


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
    place = f"{matrix.name}{line}, gene {matrix.genes[gene]!r}, sample {matrix.samples[sample]!r}"
    if np.isnan(value):
        return InputError(
            f"{place}: the count is missing. Write 0 if there were no reads; otherwise delete "
            "the gene or the sample."
        )
    if value > 0:
        return InputError(f"{place}: {value:g} is too large to be a count. Correct the cell.")
    looks_scaled = np.nanmax(block) <= _LARGEST_LOG or np.mean(block < 0) > 0.2
    if looks_scaled and np.any(block != np.rint(block)):
        return InputError(
            f"{place}: {value:g} is negative, and the table seems to hold log values or z-scores. "
            f"Give the raw counts.{matrix.advice}"
        )
    return InputError(
        f"{place}: {value:g} is negative, which no count can be. Correct the cell, or give the "
        f"counts from before any correction.{matrix.advice}"
    )

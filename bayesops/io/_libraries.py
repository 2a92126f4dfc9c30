"""Tell by their values, whatever they are called, the rows and columns that are not counts."""

import numpy as np

from bayesops.io._labels import may_be_id
from bayesops.io._matrix import Matrix
from bayesops.io._notes import Note, counted, listed
from bayesops.io._values import Summary, check_scale, summarize

_ROUNDING = 1e-3  # of a total whose parts were rounded one by one
_FEWEST_GENES_TO_COMPARE = 100
_COLUMNS_TO_COMPARE = 30


def screen(
    matrix: Matrix, genes: np.ndarray, *, allow_normalized: bool, named: set[str] | None = None
) -> tuple[np.ndarray, list[Note]]:
    """Check the values, drop a total column, and return the rows of `genes` that are no totals.

    `named` is given for a table that was screened before: the sums that a sheet calls samples.
    """
    summary = summarize(matrix, genes)
    unlike = _unlike_libraries(summary.excerpt)
    notes = [] if named is not None else unlike_notes([matrix.samples[at] for at in unlike])
    libraries = np.delete(np.arange(len(matrix.samples)), unlike)
    rows = _total_rows(matrix, genes, summary, libraries, notes)
    if len(rows):
        genes = np.setdiff1d(genes, rows)
        summary = summarize(matrix, genes)
    for columns in (np.arange(len(matrix.samples)), libraries)[: 1 + bool(len(unlike))]:
        total = columns[summary.totals[columns].argmax()]
        parts = columns[columns != total]
        if matrix.samples[total] not in (named or ()) and _is_total_column(
            matrix, genes, summary, total, parts, notes
        ):
            matrix.drop_sample(total)
            summary = summarize(matrix, genes)
            break
    return genes, notes + check_scale(matrix, summary, allow_normalized)


def unlike_notes(names: list[str]) -> list[Note]:
    text = (
        f"The values of {counted(len(names), 'column')} do not follow those of the other "
        f"libraries: {listed(names)}. Leave out any that is not a sample."
    )
    return [Note(text, "unlike_library", names)] if names else []


def _unlike_libraries(excerpt: np.ndarray) -> np.ndarray:
    """The columns that do not rise and fall from gene to gene as a typical column does."""
    if len(excerpt) < _FEWEST_GENES_TO_COMPARE or excerpt.shape[1] < 3:
        return np.empty(0, int)
    filled = np.count_nonzero(excerpt, axis=0) / len(excerpt)
    logs = np.log1p(excerpt)
    logs -= logs.mean(axis=0)
    spread = np.sqrt(np.einsum("gs,gs->s", logs, logs))
    logs /= np.maximum(spread, 1e-3)
    some = np.arange(0, len(spread), len(spread) // _COLUMNS_TO_COMPARE + 1)
    typical = some[np.einsum("gs,g->s", logs[:, some], logs[:, some].sum(axis=1)).argmax()]
    likeness = np.einsum("gs,g->s", logs, logs[:, typical])
    usual = np.quantile(np.delete(likeness, typical), 0.5, method="higher")
    # Lengths follow expression a little, but are never zero and span a far narrower range.
    narrow = (filled == 1) & (spread < 0.7 * spread[typical]) & (likeness < usual - 0.2)
    # A shallow library is mostly zeros, and too noisy to judge.
    unrelated = (filled > 0.5) & (likeness < 0.25)
    return np.flatnonzero((narrow | unrelated) & (usual > 0.6))


def _total_rows(
    matrix: Matrix, genes: np.ndarray, summary: Summary, libraries: np.ndarray, notes: list[Note]
) -> np.ndarray:
    """The largest row, with any copy of it, if it is the sum of the others."""
    if np.any(summary.largest[libraries] < summary.totals[libraries] / 4):
        return np.empty(0, int)
    sizes = _row_sums(matrix, libraries)
    top = genes[sizes[genes] == sizes[genes].max()]
    label, others = matrix.genes[top[0]], np.setdiff1d(genes, top)
    above = others[others < top[0]]  # a mean or the like may follow a total
    with_tallies = np.setdiff1d(np.arange(len(sizes)), top)
    total = _column_sums(matrix, top[:1])[libraries]
    for parts in (others, with_tallies, above if 2 * len(above) > len(others) else others):
        if np.count_nonzero(sizes[parts]) > 1:
            sums = _column_sums(matrix, parts)[libraries]
            if _is_total(label, "row", total, sums, len(parts), notes):
                notes.append(
                    Note(f"Left out the row {label!r}, the sum of the others.", "left_out", [label])
                )
                return top
    many = len(genes) >= _FEWEST_GENES_TO_COMPARE
    if many and not may_be_id(label) and np.all(2 * total > summary.totals[libraries]):
        text = f"The row {label!r} exceeds all the others together. Delete it if it is a total."
        notes.append(Note(text, "doubt"))
    return np.empty(0, int)


def _is_total_column(
    matrix: Matrix,
    genes: np.ndarray,
    summary: Summary,
    at: int,
    parts: np.ndarray,
    notes: list[Note],
) -> bool:
    label, totals = matrix.samples[at], summary.totals
    close = abs(totals[at] - totals[parts].sum()) <= _ROUNDING * totals[at]
    if not close or np.count_nonzero(totals[parts]) < 2:
        return False
    total, sums = matrix.take(slice(at, at + 1))[genes, 0], _row_sums(matrix, parts)[genes]
    if found := _is_total(label, "column", total, sums, len(parts), notes):
        text = f"Left out the column {label!r}, the sum of the others."
        notes.append(Note(text, "total_column", [label, *(matrix.samples[p] for p in parts)]))
    return found


def _is_total(
    label: str, noun: str, values: np.ndarray, sums: np.ndarray, n_parts: int, notes: list[Note]
) -> bool:
    """Whether the values equal the sums, and not by chance."""
    # A count near n meets a given sum about once in n times.
    digits = np.log10(np.maximum(values, 1), dtype=float).sum()
    tolerance = 1e-9 if may_be_id(label) and len(values) < 10 else _ROUNDING
    if digits < 3 or np.abs(values - sums).sum() > tolerance * sums.sum():
        return False
    if not may_be_id(label) or (digits >= 6 and n_parts * len(values) >= 20):
        return True
    text = f"Kept the {noun} {label!r}, though it is the sum of the others. Delete it if it is a"
    notes.append(Note(f"{text} total.", "doubt"))
    return False


def _row_sums(matrix: Matrix, columns: np.ndarray) -> np.ndarray:
    chosen = np.isin(np.arange(len(matrix.samples)), columns)
    sums = np.zeros(len(matrix.genes))
    for span in matrix.spans():
        sums += np.nansum(matrix.take(span)[:, chosen[span]], axis=1, dtype=float)
    return sums


def _column_sums(matrix: Matrix, rows: np.ndarray) -> np.ndarray:
    return np.hstack([np.nansum(matrix.take(s)[rows], 0, dtype=float) for s in matrix.spans()])

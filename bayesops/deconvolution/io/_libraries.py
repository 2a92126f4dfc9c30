"""Find totals and annotations among the counts by their values, whatever they are called.

A library is a column of sequenced reads, as opposed to one of gene lengths or sums.
"""

import numpy as np

from bayesops._toolkit import listed
from bayesops.deconvolution.io._labels import may_be_id
from bayesops.deconvolution.io._matrix import Matrix
from bayesops.deconvolution.io._notes import Note, counted
from bayesops.deconvolution.io._values import Summary, check_scale, summarize

_ROUNDING = 1e-3  # of a total whose parts were rounded one by one
_FEWEST_GENES_TO_COMPARE = 100  # in a small panel, columns agree or differ by chance
_COLUMNS_TO_COMPARE = 30  # enough to hold a typical one, however wide the table


def check_counts(
    matrix: Matrix,
    genes: np.ndarray,
    *,
    allow_normalized: bool,
    named_totals: set[str] | None = None,
) -> tuple[np.ndarray, list[Note]]:
    """Check the values, drop total columns, and return the rows of `genes` that are no totals.

    `named_totals` is given for a table that was checked before. It holds the columns that are
    sums of the others, and that a sample sheet lists as samples.
    """
    genes, summary, notes = drop_totals(matrix, genes, named_totals)
    return genes, notes + check_scale(matrix, summary, allow_normalized)


def drop_totals(
    matrix: Matrix, genes: np.ndarray, named_totals: set[str] | None = None
) -> tuple[np.ndarray, Summary, list[Note]]:
    """`check_counts`, for values on any scale."""
    summary = summarize(matrix, genes)
    unlike = _unlike_libraries(summary.excerpt)
    notes = [] if named_totals is not None else unlike_notes([matrix.samples[at] for at in unlike])
    libraries = np.delete(np.arange(len(matrix.samples)), unlike)
    if rows := _total_rows(matrix, genes, summary, libraries, notes):
        genes = np.setdiff1d(genes, rows)
        summary = summarize(matrix, genes)
    # A spreadsheet's sum may or may not take in a column of lengths.
    every = np.arange(len(matrix.samples))
    for columns in (every, libraries) if len(unlike) else (every,):
        if totals := _total_columns(matrix.samples, summary, columns, named_totals or set(), notes):
            break
    if totals:
        matrix.drop_samples(totals)
        summary = summarize(matrix, genes)
    return genes, summary, notes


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
    correlation = np.einsum("gs,g->s", logs, logs[:, typical])
    usual = np.quantile(np.delete(correlation, typical), 0.5, method="higher")
    # Lengths follow expression a little, but are never zero and span a far narrower range.
    narrow = (filled == 1) & (spread < 0.7 * spread[typical]) & (correlation < usual - 0.2)
    # A shallow library is mostly zeros, and too noisy to judge.
    unrelated = (filled > 0.5) & (correlation < 0.25)
    return np.flatnonzero((narrow | unrelated) & (usual > 0.6))


def _total_rows(
    matrix: Matrix, genes: np.ndarray, summary: Summary, libraries: np.ndarray, notes: list[Note]
) -> list[int]:
    """The largest row, with any copy of it, if it is the sum of the others."""
    if np.any(summary.largest[libraries] < summary.totals[libraries] / 4):
        return []

    def sums(rows: np.ndarray) -> np.ndarray:
        blocks = (np.nansum(matrix.take(span)[rows], 0, dtype=float) for span in matrix.spans())
        return np.hstack(list(blocks))[libraries]

    deepest = libraries[summary.totals[libraries].argmax()]
    sizes = matrix.take(slice(deepest, deepest + 1))[:, 0]
    largest = genes[sizes[genes] == summary.largest[deepest]]
    label, total = matrix.genes[largest[0]], sums(largest[:1])
    top = [at for at in largest if matrix.genes[at] == label]
    others, with_summary_rows = np.setdiff1d(genes, top), np.setdiff1d(np.arange(len(sizes)), top)
    above = others[others < top[0]]  # a mean or the like may follow a total
    for parts in (others, with_summary_rows, above if 2 * len(above) > len(others) else others):
        if _is_total(label, "row", total, sums(parts), int(np.count_nonzero(sizes[parts])), notes):
            notes.append(Note(f"Left out the row {label!r}, the sum of the others."))
            return top
    many = len(genes) >= _FEWEST_GENES_TO_COMPARE
    if many and not may_be_id(label) and np.all(2 * total > summary.totals[libraries]):
        text = f"The row {label!r} exceeds all the others together. Delete it if it is a total."
        notes.append(Note(text))
    return []


def _total_columns(
    samples: list[str],
    summary: Summary,
    columns: np.ndarray,
    named_totals: set[str],
    notes: list[Note],
) -> list[int]:
    """The columns that are the sum of the others. A mean may be a mixture, and gets a note."""
    excerpt, sizes = summary.excerpt, summary.excerpt.sum(axis=0, dtype=float)[columns]
    if np.count_nonzero(sizes) < 3:
        return []
    # However many sums and means there are, each takes one share of every row. No library does.
    share = sizes / sizes.sum()
    residual = sum(np.abs(row[columns] - share * row[columns].sum()) for row in excerpt)
    derived = residual < _ROUNDING * sizes
    parts, found = columns[~derived & (summary.totals[columns] > 0)], []
    sums = np.array([row[parts].sum(dtype=float) for row in excerpt])
    for at in columns[derived] if len(parts) > 1 else ():
        label, ratio = samples[at], summary.totals[at] / summary.totals[parts].sum()
        if abs(ratio * len(parts) - 1) <= _ROUNDING and len(sums) >= _FEWEST_GENES_TO_COMPARE:
            text = f"Kept the column {label!r}, though it is the mean of the others."
            notes.append(Note(text, "samples"))
        adds_up = abs(ratio - 1) <= _ROUNDING and label not in named_totals
        if adds_up and _is_total(label, "column", excerpt[:, at], sums, len(parts), notes):
            text = f"Left out the column {label!r}, the sum of the others."
            notes.append(Note(text, "total_column", [label, *(samples[p] for p in parts)]))
            found.append(at)
    return found


def _is_total(
    label: str, noun: str, values: np.ndarray, sums: np.ndarray, n_parts: int, notes: list[Note]
) -> bool:
    """Whether the values equal the sums, and not by chance."""
    # A count near n meets a given sum about once in n times.
    digits = np.log10(np.maximum(values, 1), dtype=float).sum()
    tolerance = 1e-7 if may_be_id(label) and len(values) < 10 else _ROUNDING
    if digits < 3 or n_parts < 2 or np.abs(values - sums).sum() > tolerance * sums.sum():
        return False
    if not may_be_id(label) or (digits >= 6 and n_parts * len(values) >= 20):
        return True
    text = f"Kept the {noun} {label!r}, though it is the sum of the others."
    notes.append(
        Note(f"{text} Delete it if it is a total.", "samples" if noun == "column" else "remark")
    )
    return False

"""Line the counts up with the sample sheet."""

import re
from collections.abc import Iterable, Iterator

import numpy as np
import pandas as pd

from bayesops import InputError
from bayesops._toolkit import listed
from bayesops.deconvolution.io._counts import read_counts
from bayesops.deconvolution.io._labels import (
    Rule,
    bam_stem,
    is_bam,
    match_labels,
    one_side_rules,
    r_name,
)
from bayesops.deconvolution.io._libraries import unlike_notes
from bayesops.deconvolution.io._matrix import TRANSPOSED, compact
from bayesops.deconvolution.io._notes import Note, counted, of_kind, report
from bayesops.deconvolution.io._samples import SampleSheet


def _rewritten_path_endings(column: str) -> Iterator[str]:
    """The names that a path may end in, once R has turned its slashes into dots."""
    if is_bam(column):
        parts = r_name(bam_stem(column)).split(".")
        yield from (r_name(".".join(parts[at:])) for at in range(len(parts)))


def _loosely(name: str) -> str:
    return re.sub(r"[\s_.-]+", ".", re.sub(r"^X(?=\d)|\.rsem$", "", bam_stem(name))).casefold()


SAMPLE_RULES: list[Rule] = [
    *one_side_rules("as R rewrites names", r_name),
    Rule("by ignoring letter case", str.casefold),
    Rule("by the names of their alignments", bam_stem),
    Rule("by ignoring case and punctuation", _loosely),
    Rule("by the ends of their alignments' paths", r_name, _rewritten_path_endings),
    Rule(
        "by the folders of their alignments",
        str,
        lambda column: re.split(r"[/\\]", column)[:-1] if is_bam(column) else (),
    ),
    Rule("by ignoring leading zeros", lambda name: re.sub(r"^X?0*(?=\d+$)", "", name)),
]


def align_samples(counts: pd.DataFrame, sheet: SampleSheet) -> tuple[pd.DataFrame, SampleSheet]:
    """Give the counts the sheet's samples, in its order and under its names.

    A transposed table, names that R rewrote and paths of alignments are matched where that is
    unambiguous. The returned `counts.attrs["notes"]` gains what was matched or left out.
    """
    wanted = sheet.source.index.tolist()

    def match(labels: Iterable[object]) -> tuple[np.ndarray, list[Note]]:
        return match_labels(wanted, [str(label) for label in labels], SAMPLE_RULES, "sample name")

    positions, notes = match(counts.columns)
    matched = np.count_nonzero(positions >= 0)
    # Numbered samples may turn up among numeric gene ids by chance.
    by_chance = all(sample.isdigit() for sample in wanted) and len(counts) > counts.shape[1]
    may_be_transposed = matched < len(wanted) and not by_chance
    if may_be_transposed and np.count_nonzero(match(counts.index)[0] >= 0) > matched:
        counts = _transposed(counts)
        positions, notes = match(counts.columns)

    earlier = list(counts.attrs.get("notes", ()))
    for note in of_kind(earlier, "total_column"):
        total, *parts = note.labels
        complete = total not in counts and all(part in counts for part in parts)
        if complete and len(parts) in match([*parts, total])[0]:
            # It is a mixture that was made by adding up the other samples.
            counts = counts.copy()
            counts[total] = compact(counts[parts].sum(axis=1).to_numpy())
            positions, notes = match(counts.columns)
            earlier.remove(note)
            text = f"{total!r} is the sum of the other columns. The sheet names it, so it is kept."
            notes.append(Note(text, "named_total", [total]))
    for note in of_kind(earlier, "unlike_library"):
        pure = set(counts.columns[positions[(positions >= 0) & (sheet.source != "")]])
        at = earlier.index(note)  # a source may well be unlike the others
        earlier[at : at + 1] = unlike_notes([label for label in note.labels if label not in pure])

    files = counts.attrs.get("files") or ["the count table"]
    where = files[0] if len(files) == 1 else "the count files"
    unused = counts.columns.delete(positions[positions >= 0]).tolist()
    if positions.max() < 0:
        raise InputError(
            f"No sample of {sheet.name} is in {where}. The sheet has {listed(wanted, 3)}, and the "
            f"counts have {listed(counts.columns, 3)}. Use the same names in both."
        )
    if missing := [sample for sample, at in zip(wanted, positions, strict=True) if at < 0]:
        spare = f" Columns that the sheet does not name: {listed(unused)}." if unused else ""
        spare += "".join(f" {n}" for n in of_kind(earlier, "left_out") if {*n.labels} & {*missing})
        raise InputError(
            f"{sheet.name} lists {counted(len(missing), 'sample')} with no counts in {where}: "
            f"{listed(missing)}. Correct the names, or delete those rows.{spare}"
        )
    if unused:
        text = f"The sheet names {len(wanted):,} of the {counts.shape[1]:,} samples in the counts."
        notes.append(Note(f"{text} Left out {listed(unused)}.", "samples"))

    in_order = np.array_equal(positions, np.arange(counts.shape[1]))
    aligned = counts.copy(deep=False) if in_order else counts.take(positions, axis=1)
    aligned.columns = sheet.source.index
    if empty := aligned.columns[~aligned.to_numpy().any(axis=0)].tolist():
        raise InputError(
            f"{where}: every count is zero in {counted(len(empty), 'sample')}, {listed(empty)}. "
            f"Delete such samples from {sheet.name}, or count their reads again."
        )
    report(notes)
    aligned.attrs = {**counts.attrs, "notes": [*earlier, *notes]}
    return aligned, sheet


def _transposed(counts: pd.DataFrame) -> pd.DataFrame:
    """The table transposed and checked afresh, since what was said of its samples was of genes."""
    notes = counts.attrs.get("notes", [])
    if summed := of_kind(notes, "duplicate_genes"):
        raise InputError(
            f"The counts have samples in rows, and list {listed(summed[0].labels)} twice. "
            "Give each sample its own name."
        )
    transposed = counts.T
    of_genes = of_kind(notes, "empty_samples", "unlike_library")
    kept = [note for note in notes if note not in of_genes]
    transposed.attrs = {**counts.attrs, "notes": [*kept, TRANSPOSED]}
    report([TRANSPOSED])
    return read_counts(transposed)

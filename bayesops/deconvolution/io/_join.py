"""Put several count files side by side, on the genes that they all have."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from itertools import compress
from pathlib import Path

import numpy as np

from bayesops import InputError
from bayesops._toolkit import listed
from bayesops.deconvolution.io._formats import read_file
from bayesops.deconvolution.io._genes import gene_rows, plan_genes
from bayesops.deconvolution.io._labels import match_ids
from bayesops.deconvolution.io._libraries import check_counts
from bayesops.deconvolution.io._matrix import Matrix, Options, Store
from bayesops.deconvolution.io._notes import Note, counted, left_out
from bayesops.deconvolution.io._paths import names_from_paths


def join_files(paths: list[Path], transcripts: dict[str, str] | None, options: Options) -> Matrix:
    """The genes come in the order of the first file."""
    name = f"{paths[0]} and {counted(len(paths) - 1, 'other file')}"
    file_names = names_from_paths(paths)
    samples: list[str] = []
    files_by_note: dict[Note, list[str]] = defaultdict(list)
    not_in_first: set[str] = set()
    store: Store | None = None
    # Files from one pipeline list the same genes, so what follows from those is worked out once.
    last_labels: tuple[list[str], Sequence[int]] | None = None
    last_rows = np.empty(0, int)
    for path, file_name in zip(paths, file_names, strict=True):
        with closing(read_file(path, file_name, replace(options, streaming=True))) as part:
            has_new_labels = (part.genes, part.not_genes) != last_labels
            if has_new_labels:
                last_labels = part.genes, part.not_genes
                named, label_notes = gene_rows(part)
            rows, value_notes = check_counts(part, named, allow_normalized=options.allow_normalized)
            if has_new_labels or not np.array_equal(rows, last_rows):
                last_rows, plan = rows, plan_genes(part, rows, transcripts)
                if store is None:
                    genes, shared = plan.genes, np.ones(len(plan.genes), bool)
                    store = Store(name, len(genes), options, len(paths))
                positions, matching = match_ids(genes, plan.genes)
                shared &= positions >= 0
                not_in_first |= set(plan.genes) - {plan.genes[at] for at in positions if at >= 0}
                if 2 * shared.sum() < min(len(genes), len(plan.genes)):
                    raise InputError(
                        f"{path} shares only {counted(shared.sum(), 'gene')} with the files before "
                        f"it: it has {listed(plan.genes, 2)}, and {paths[0]} has "
                        f"{listed(genes, 2)}. Use files counted against one annotation."
                    )
            assert store is not None
            for note in part.notes + label_notes + plan.notes + matching + value_notes:
                files_by_note[note].append(file_name)
            for span in part.spans():
                store.append(plan.apply(part.take(span))[positions].T)
            samples += part.samples

    assert store is not None
    if len(samples) == len(paths) and len(set(samples)) < len(samples):
        samples = file_names  # every file has the same header
    matrix = _shared_genes(store, samples, genes, shared)
    matrix.notes = [
        note if len(files) == len(paths) else note.within(after=f" (In {listed(files, 3)}.)")
        for note, files in files_by_note.items()
    ]
    joined = f"Joined {len(paths):,} files on {counted(shared.sum(), 'shared gene')}."
    lost = [*compress(genes, ~shared), *sorted(not_in_first)]
    matrix.notes += [Note(joined), *left_out(lost, "gene", "that some files lack")]
    matrix.known_counts = True  # each file has been checked
    return matrix


def _shared_genes(store: Store, samples: list[str], genes: list[str], shared: np.ndarray) -> Matrix:
    """The store has a row for each sample, and a column for each gene of the first file."""
    matrix = store.matrix(samples, list(compress(genes, shared)))
    matrix.transpose()
    if not shared.all():
        take = matrix.take
        matrix.take = lambda span: take(span)[shared]
    return matrix

"""Read counts from any supported source into one genes x samples table."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

import numpy as np
import pandas as pd

from bayesops import InputError
from bayesops._toolkit import listed
from bayesops.deconvolution.io import _files
from bayesops.deconvolution.io._anndata import is_anndata, read_anndata
from bayesops.deconvolution.io._files import FilePath, TableSource
from bayesops.deconvolution.io._formats import read_file, refuse_unused
from bayesops.deconvolution.io._frames import read_frame
from bayesops.deconvolution.io._genes import GenePlan, gene_rows, plan_genes, read_tx2gene
from bayesops.deconvolution.io._join import join_files
from bayesops.deconvolution.io._labels import bam_stem, is_bam
from bayesops.deconvolution.io._layout import STRANDS
from bayesops.deconvolution.io._libraries import check_counts
from bayesops.deconvolution.io._matrix import Matrix, Options, compact
from bayesops.deconvolution.io._notes import Note, of_kind, report
from bayesops.deconvolution.io._paths import find_count_files, names_from_paths

if TYPE_CHECKING:
    from anndata import AnnData

type CountSource = TableSource | Iterable[FilePath] | pd.Series | AnnData


class _Attrs(TypedDict, total=False):
    """The `attrs` of a result. Those of a DataFrame that was passed in are kept beside these."""

    notes: list[str]
    files: list[str]
    allow_normalized: bool
    n_samples: int


def read_counts(
    source: CountSource,
    *,
    tx2gene: TableSource | Mapping[str, str] | None = None,
    strand: str = "unstranded",
    layer: str | None = None,
    allow_normalized: bool = False,
    decimal: str | None = None,
    worksheet: str | None = None,
) -> pd.DataFrame:
    r"""Read RNA-seq counts as pipelines and spreadsheets write them.

    Parameters
    ----------
    source
        A file, a folder, a list of those, a DataFrame or an AnnData. Files may be CSV, TSV or
        xlsx tables; the output of featureCounts, HTSeq, STAR, the GDC, salmon, kallisto or RSEM;
        GCT, h5ad, mtx or a 10x `.h5`. Text may be compressed. Several files become one table.
    tx2gene
        A file, DataFrame or mapping that gives each transcript's gene. Counts are summed by gene.
    strand
        Which of STAR's columns to use: "unstranded", "forward" or "reverse".
    layer
        The layer of an h5ad file or AnnData, or "X" or "raw". By default a layer called
        "counts" if there is one, and otherwise X.
    allow_normalized
        Accept TPM or CPM, which are otherwise refused. Log values are always refused.
    decimal
        The decimal mark, "." or ",". The other then separates thousands. By default the numbers
        decide, and a table in which `1.452` could be read both ways is refused.
    worksheet
        The name of the worksheet to read, where a workbook has several tables of counts.

    Returns
    -------
    DataFrame
        Genes x samples, with distinct text labels. `attrs["notes"]` says what was repaired,
        dropped or summed, and each note is logged as a warning on the logger "bayesops.io".
        `attrs["files"]` lists the files read.

    Raises
    ------
    InputError
        If the source cannot be used. The message names the place and the fix.

    Examples
    --------
    A file as a spreadsheet saves it, with semicolons, a column of lengths and a repeated gene:

    >>> import tempfile
    >>> from pathlib import Path
    >>> import bayesops as bo
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = Path(folder, "counts.csv")
    ...     _ = path.write_text("Gene;Length;A;B\nTP53;2512;10;25\nMYC;900;3;4\nMYC;900;1;1\n")
    ...     counts = bo.read_counts(path)
    >>> counts.to_dict()
    {'A': {'TP53': 10, 'MYC': 4}, 'B': {'TP53': 25, 'MYC': 5}}
    >>> print(*counts.attrs["notes"], sep="\n")
    Left out 1 column of other data: 'Length'.
    Summed the rows of 1 duplicate gene id: 'MYC'.
    """
    options = Options(strand, layer, allow_normalized, decimal, worksheet)
    matrix, plan, attrs = _open(source, tx2gene, options)
    with closing(matrix):
        if isinstance(source, pd.DataFrame) and _is_own_result(source, plan.genes, matrix.samples):
            same = source if source.attrs == attrs else source.copy(deep=False)
            same.attrs = attrs
            return same
        values = matrix.take(slice(0, len(matrix.samples)))
    return _frame(plan.apply(values), pd.Index(plan.genes), matrix.samples, attrs)


def iter_counts(
    source: CountSource,
    chunk_samples: int,
    *,
    tx2gene: TableSource | Mapping[str, str] | None = None,
    strand: str = "unstranded",
    layer: str | None = None,
    allow_normalized: bool = False,
    decimal: str | None = None,
    worksheet: str | None = None,
    expected_genes: Iterable[str] = (),
) -> Iterator[pd.DataFrame]:
    """Yield the table of `read_counts` in chunks of at most `chunk_samples` samples.

    Files are parsed once, into a temporary file, and checked in full before the first chunk.
    Every chunk has the same genes and notes, and `attrs["n_samples"]` counts all the samples.
    `expected_genes`, such as those of a saved fit, help to recognise a transposed table.
    """
    if chunk_samples < 1:
        raise InputError(f"A chunk needs at least one sample, not {chunk_samples}.")
    expected = frozenset(expected_genes)
    options = Options(
        strand, layer, allow_normalized, decimal, worksheet, streaming=True, expected_genes=expected
    )
    matrix, plan, attrs = _open(source, tx2gene, options)
    attrs["n_samples"] = len(matrix.samples)
    genes = pd.Index(plan.genes)
    with closing(matrix):
        for span in matrix.spans(chunk_samples):
            yield _frame(plan.apply(matrix.take(span)), genes, matrix.samples[span], attrs)


def _is_own_result(source: pd.DataFrame, genes: list[str], samples: list[str]) -> bool:
    """Whether the frame came from `read_counts` and needs no change, so that no copy is made."""
    if "notes" not in source.attrs:
        return False
    one_block = set(source.dtypes) in ({np.dtype(np.int32)}, {np.dtype(np.float64)})
    return one_block and source.index.tolist() == genes and source.columns.tolist() == samples


def _frame(values: np.ndarray, genes: pd.Index, samples: list[str], attrs: _Attrs) -> pd.DataFrame:
    values = compact(values)
    # A view of the caller's array is read-only, and must not change along with it.
    frame = pd.DataFrame(
        values,
        genes.rename("gene"),
        pd.Index(samples, name="sample"),
        copy=not values.flags.writeable,
    )
    frame.attrs = {**attrs, "notes": list(attrs["notes"])}
    return frame


def _open(
    source: CountSource, tx2gene: TableSource | Mapping[str, str] | None, options: Options
) -> tuple[Matrix, GenePlan, _Attrs]:
    """The checked matrix, the plan for its rows, and the attrs of the result."""
    if options.strand not in STRANDS:
        raise InputError(f"--strand (strand=) is one of {listed(STRANDS)}, not {options.strand!r}.")
    if options.decimal not in (None, ".", ","):
        raise InputError(f"--decimal (decimal=) is '.' or ',', not {options.decimal!r}.")
    transcripts = None if tx2gene is None else read_tx2gene(tx2gene)
    attrs: _Attrs = {"notes": [], "files": []}
    notes: list[Note] = []
    named_totals = None
    # A Series of numbers is one sample. One of text lists paths.
    if isinstance(source, pd.Series) and pd.api.types.is_numeric_dtype(source):
        source = source.to_frame("sample" if source.name is None else source.name)
    if isinstance(source, pd.DataFrame):
        # pandas hands attrs on to whatever is computed from a frame, its logarithm included,
        # so a frame that was read before is checked again.
        attrs.update(source.attrs)
        if "notes" in source.attrs:
            named_totals = {note.labels[0] for note in of_kind(attrs["notes"], "named_total")}
        refuse_unused("a DataFrame", "frame", options)
        matrix = read_frame(source, options)
    elif is_anndata(source):
        refuse_unused("an AnnData", "hdf5", options)
        matrix = read_anndata(source, options)
    else:
        paths, notes = _list_files(source, transcripts is not None)
        attrs["files"] = [str(path) for path in paths]
        if len(paths) == 1:
            matrix = read_file(paths[0], names_from_paths(paths)[0], options)
        else:
            matrix, transcripts = join_files(paths, transcripts, options), None

    notes += matrix.notes + _tidy_samples(matrix)
    if options.allow_normalized:
        attrs["allow_normalized"] = True  # in case the sheet shows the table to be transposed
    allowed = bool(attrs.get("allow_normalized") or of_kind(attrs["notes"], "scale_accepted"))
    rows, label_notes = gene_rows(matrix)
    rows, value_notes = check_counts(
        matrix, rows, allow_normalized=allowed, named_totals=named_totals
    )
    plan = plan_genes(matrix, rows, transcripts)
    notes += label_notes + plan.notes + value_notes
    notes = [note for note in dict.fromkeys(notes) if note not in attrs["notes"]]
    report(notes)
    attrs["notes"] = [*attrs["notes"], *notes]
    return matrix, plan, attrs


def _list_files(source: object, transcripts: bool) -> tuple[list[Path], list[Note]]:
    single = isinstance(source, str | bytes | os.PathLike | Mapping | np.ndarray)
    if single or hasattr(source, "read") or not isinstance(source, Iterable):
        source = [source]
    paths: list[Path] = []
    notes: list[Note] = []
    for entry in source:
        if isinstance(entry, pd.DataFrame):
            raise InputError("A list of counts holds paths. Join DataFrames with pandas.concat.")
        path = _files.as_path(entry, "the counts")
        found, skipped = (
            find_count_files(path, transcripts) if os.path.isdir(path) else ([path], [])
        )
        paths += found
        notes += skipped
    if not paths:
        raise InputError("The list of count files is empty. Check the pattern that made it.")
    if twice := [path for path, times in Counter(map(os.path.abspath, paths)).items() if times > 1]:
        raise InputError(f"{twice[0]} is given twice. Name each count file once.")
    return paths, notes


def _tidy_samples(matrix: Matrix) -> list[Note]:
    """Shorten BAM paths to names, and insist on one distinct name for each sample."""
    samples = matrix.samples
    if not samples:
        raise InputError(f"{matrix.name} has no samples. Give each a column of numbers.")
    if "" in samples:
        raise InputError(f"{matrix.name}: sample {samples.index('') + 1} has no name. Give it one.")
    if twice := [sample for sample, times in Counter(samples).items() if times > 1]:
        raise InputError(
            f"{matrix.name}: more than one sample is called {listed(twice)}. Give each its own "
            "name, or add up the columns if they are lanes of one library."
        )
    short = [bam_stem(sample) for sample in samples]
    # Once R has turned a path's slashes into dots, only the sheet can say which part is the name.
    dotted = any(
        is_bam(old) and old.startswith(new) and "." in new
        for old, new in zip(samples, short, strict=True)
    )
    if short == samples or dotted or len(set(short)) < len(short):
        return []
    matrix.samples = short
    old, new = next(pair for pair in zip(samples, short, strict=True) if pair[0] != pair[1])
    return [Note(f"Named the samples after their alignments, such as {new!r} for {old!r}.")]

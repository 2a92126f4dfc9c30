"""Read count tables, sample sheets and marker lists as pipelines and spreadsheets write them."""

from bayesops.deconvolution.io._alignment import align_samples
from bayesops.deconvolution.io._content import with_content
from bayesops.deconvolution.io._counts import iter_counts, read_counts
from bayesops.deconvolution.io._covariates import read_covariates
from bayesops.deconvolution.io._human import annotate_genes, gene_symbols
from bayesops.deconvolution.io._labels import match_genes, source_key
from bayesops.deconvolution.io._markers import read_markers
from bayesops.deconvolution.io._notes import notes_on_samples
from bayesops.deconvolution.io._number_columns import names_subjects
from bayesops.deconvolution.io._read_reference import read_reference
from bayesops.deconvolution.io._reference import Reference, reference_from_samples
from bayesops.deconvolution.io._samples import SampleSheet, all_mixtures, read_samples
from bayesops.deconvolution.io._scales import refuse_microarrays
from bayesops.deconvolution.io._writing import read_written_csv, write_csv

__all__ = [
    "Reference",
    "SampleSheet",
    "align_samples",
    "all_mixtures",
    "annotate_genes",
    "gene_symbols",
    "iter_counts",
    "match_genes",
    "names_subjects",
    "notes_on_samples",
    "read_counts",
    "read_covariates",
    "read_markers",
    "read_reference",
    "read_samples",
    "read_written_csv",
    "reference_from_samples",
    "refuse_microarrays",
    "source_key",
    "with_content",
    "write_csv",
]

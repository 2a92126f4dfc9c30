"""Read count tables, sample sheets and marker lists as pipelines and spreadsheets write them."""

from bayesops.io._plain import (
    SampleSheet,
    align_samples,
    iter_counts,
    match_genes,
    read_counts,
    read_markers,
    read_samples,
    read_written_csv,
    write_csv,
)

__all__ = [
    "SampleSheet",
    "align_samples",
    "iter_counts",
    "match_genes",
    "read_counts",
    "read_markers",
    "read_samples",
    "read_written_csv",
    "write_csv",
]

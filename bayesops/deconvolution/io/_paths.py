"""Find the count files in a folder, and name samples after their files."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from bayesops import InputError
from bayesops.deconvolution.io import _limits
from bayesops.deconvolution.io._labels import bam_stem, clean
from bayesops.deconvolution.io._notes import Note, left_out

_PACKED = r"(\.(gz|bz2|xz|zst|zip))?$"
# A pipeline leaves many tables per sample. The first of these patterns to occur is the counts.
_PIPELINE_FILES = (
    *(r"ReadsPerGene\.out\.tab", r"star_gene_counts\.tsv", r"quant\.genes\.sf", r"quant\.sf"),
    *(r"^abundance\.tsv", r"genes\.results", r"isoforms\.results", r"gene_reads\.gct", r"\.mtx"),
    r"_bc_matri\w+\.h5",
)
_TRANSCRIPT_FILES = (r"quant\.sf", r"^abundance\.tsv", r"isoforms\.results")
# Beside its filtered matrix, Cell Ranger leaves one that also has the empty droplets.
_UNFILTERED = re.compile(r"raw_(feature|gene|probe)_bc_matri")
_TABLES = r"\.(csv|tsv|txt|tab|xlsx|gct|sf|counts?|htseq|out|h5ad|featurecounts)"
_NOT_COUNTS = re.compile(
    r"(?i)^(readme|manifest|annotations|md5|log\.|tx2gene|markers\.|truth\.|samples\.|coldata\.)"
    r"|sample_?sheet|metadata|\.fpkm"
)
_FILE_SUFFIX = re.compile(
    r"(?i)([._-]?ReadsPerGene|(^|[._-])(quant|abundance|genes|isoforms|results|htseq|counts?"
    r"|featurecounts|gene_reads|rna_seq|augmented_star_gene_counts|matrix)"
    r"|\.(csv|tsv|txt|tab|xlsx|gct|sf|out|mtx|h5ad|gz|bz2|xz|zst|zip))+$"
)
_DEEPEST = 3  # folders; it reaches run/sample/tool/quant.sf without walking a whole disk


def find_count_files(folder: Path, transcripts: bool) -> tuple[list[Path], list[Note]]:
    """The count files in a folder and its subfolders, and a note on the tables left out."""

    def refuse(error: OSError) -> None:
        raise InputError(
            f"{error.filename} cannot be read: {error.strerror}. Check its permissions."
        )

    files: list[Path] = []
    for root, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        deep = len(Path(root).relative_to(folder).parts) >= _DEEPEST
        folders[:] = [] if deep else [name for name in folders if not name.startswith((".", "__"))]
        files += [Path(root, name) for name in names if not name.startswith((".", "~$"))]
        if len(files) > _limits.MAX_FILES:
            raise InputError(
                f"{folder} holds more than {_limits.MAX_FILES:,} files, the limit. "
                "Name a folder that holds only the counts."
            )
    if any(re.search(r"filtered_\w+_bc_matri", str(file.relative_to(folder))) for file in files):
        files = [file for file in files if not _UNFILTERED.search(str(file.relative_to(folder)))]
    files.sort()

    def matching(pattern: str) -> list[Path]:
        return [file for file in files if re.search(pattern + _PACKED, file.name, re.IGNORECASE)]

    tables = matching(_TABLES)
    patterns = _TRANSCRIPT_FILES + _PIPELINE_FILES if transcripts else _PIPELINE_FILES
    chosen = next(filter(None, map(matching, patterns)), None) or [
        file for file in tables if not _NOT_COUNTS.search(file.name)
    ]
    if not chosen:
        raise InputError(
            f"{folder} holds no count files (.csv, .tsv, .txt, .counts, quant.sf and so on). "
            "Name the files themselves."
        )
    others = [str(file.relative_to(folder)) for file in sorted(set(tables) - set(chosen))]
    return chosen, [] if {".mtx", ".h5"} & {*chosen[0].suffixes} else left_out(
        others, "file", f"in {folder}"
    )


def names_from_paths(paths: Sequence[Path]) -> list[str]:
    """A sample name for each file: its own without suffixes, or else its folder's."""
    stems = [bam_stem(_FILE_SUFFIX.sub("", path.name)) for path in paths]
    parents = [Path(os.path.abspath(path)).parents for path in paths]
    folders = [parent[0].name for parent in parents]
    for names in (
        [stem or folder for stem, folder in zip(stems, folders, strict=True)],
        folders,
        [parent[0].parent.name for parent in parents],
        [f"{folder}/{stem}" for stem, folder in zip(stems, folders, strict=True)],
    ):
        if all(names) and len(set(names)) == len(names):
            return [clean(name) for name in names]
    return [clean(stem or path.name) for stem, path in zip(stems, paths, strict=True)]

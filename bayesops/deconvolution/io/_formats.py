"""Hand a file to the reader for its format."""

from pathlib import Path

from bayesops import InputError
from bayesops.deconvolution.io import _files, _limits
from bayesops.deconvolution.io._anndata import read_h5ad
from bayesops.deconvolution.io._count_table import count_worksheets, read_count_table
from bayesops.deconvolution.io._matrix import Matrix, Options
from bayesops.deconvolution.io._mtx import read_mtx
from bayesops.deconvolution.io._table import TextTable
from bayesops.deconvolution.io._workbook import open_worksheet


def refuse_unused(name: str, kind: str, options: Options) -> None:
    """Refuse the options that this kind of source would ignore."""
    if options.layer is not None and kind != "hdf5":
        raise InputError(f"--layer (layer=) is for h5ad and AnnData, not {name}. Leave it out.")
    if options.worksheet is not None and kind != "xlsx":
        raise InputError(f"--worksheet (worksheet=) is for workbooks, not {name}. Leave it out.")


def read_file(path: Path, sample: str, options: Options) -> Matrix:
    """`sample` names the file's one sample if the file itself does not."""
    kind = _files.kind_of(path)
    refuse_unused(str(path), kind, options)
    if kind == "hdf5":
        return read_h5ad(path, options)
    if kind == "mtx":
        return read_mtx(path)
    if kind == "text":
        return read_count_table(TextTable(path, _limits.MAX_TEXT_BYTES), sample, options)
    option = "--worksheet (worksheet=)"
    limit = _limits.MAX_WORKBOOK_BYTES
    sheet = open_worksheet(path, options.worksheet, count_worksheets, option, limit)
    return read_count_table(sheet, sample, options)

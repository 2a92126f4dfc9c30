"""Open a file by what it holds, whatever it is called: compression, format and encoding."""

import math
import os
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from io import TextIOWrapper
from pathlib import Path
from typing import IO, Literal

import pandas as pd

from bayesops import InputError
from bayesops.deconvolution.io import _limits
from bayesops.deconvolution.io._notes import Note

type FilePath = str | os.PathLike[str]
type TableSource = FilePath | pd.DataFrame

_ZIP = b"PK\x03\x04"
_FOREIGN = {
    b"\xd0\xcf\x11\xe0": "an old or password-protected Excel workbook. Save it as .xlsx or CSV",
    b"BAM\x01": "an alignment. Count its reads per gene first, as featureCounts does",
    b"PAR1": "a Parquet file. Load it with pandas.read_parquet and pass the DataFrame",
    b"%PDF": "a PDF. Export the table as CSV",
    b"<!DOCTYPE": "a web page, as a failed download leaves. Download the table again",
    b"<html": "a web page, as a failed download leaves. Download the table again",
    b"version https://git-lfs": "a Git LFS pointer. Fetch its content with `git lfs pull`",
}
# In order of preference. The library's own goes by statistics, and takes short UTF-8 for cp1252.
_ENCODINGS = ["utf_32", "utf_16", "utf_8", "cp1252"]
# How Windows-1252 shows the byte-order mark of a file that is damaged further on.
_GARBLED_MARKS = ("ÿþ", "þÿ", "ï»¿")
_WINDOWS = Note("The text is not UTF-8, so it was read as Windows-1252.")


def as_path(source: object, what: str) -> Path:
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"Cannot read {what} from a {type(source).__name__}. Pass a file's path.")
    if "://" in str(source):
        raise InputError(f"{source} is a URL. Download the file and pass its path.")
    if not str(source):
        raise InputError(f"The path of {what} is empty. Name a file.")
    return Path(os.path.expanduser(source))


@contextmanager
def damage_reported(name: object, what: str, fix: str = "Copy it again.") -> Iterator[None]:
    """Turn the failure of a library, whose parsers each raise their own errors, into a message."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            raise InputError(f"{name} cannot be read: {error}. Check the path.") from error
        raise InputError(f"{name} is a truncated or damaged {what} ({error}). {fix}") from error


@contextmanager
def open_bytes(path: Path) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
    """The unpacked content, and the file on disk that it comes from."""
    from xopen import xopen

    with damage_reported(path, "file"), ExitStack() as stack:
        if path.is_dir():
            raise InputError(f"{path} is a folder. Name a file in it.")
        if not path.exists():
            raise InputError(f"{path} does not exist. Check the path.")
        if not path.is_file():
            raise InputError(f"{path} is a pipe or a device. Save its content to a file first.")
        descriptor = stack.enter_context(path.open("rb")).fileno()
        # Given a file with no name, xopen goes by the content and not the extension.
        file = stack.enter_context(open(descriptor, "rb", closefd=False))
        if file.peek(4).startswith(_ZIP):
            archive = zipfile.ZipFile(file)
            if "xl/workbook.xml" not in archive.namelist():
                yield stack.enter_context(_only_member(path, archive)), file
                return
            file.seek(0)
        yield stack.enter_context(xopen(file, "rb", threads=0)), file


def _only_member(path: Path, archive: zipfile.ZipFile) -> IO[bytes]:
    names = [name for name in archive.namelist() if name[-1:] != "/" and "__MACOSX" not in name]
    if len(names) != 1:
        raise InputError(
            f"{path} is an archive of {len(names)} files. Unpack it and name the table or "
            "folder; if it is a spreadsheet, save it as .xlsx or CSV."
        )
    try:
        return archive.open(names[0])
    except RuntimeError as error:  # a password, or an unknown method
        raise InputError(f"{path} cannot be unpacked ({error}). Unpack it first.") from error


def kind_of(path: Path) -> Literal["text", "xlsx", "hdf5", "mtx"]:
    """Which reader the file needs. Formats that have none are refused with a way out."""
    with open_bytes(path) as (stream, file):
        start = stream.read(512)
        if start.startswith((_ZIP, b"\x89HDF")):
            if stream is not file:
                raise InputError(f"{path} holds a compressed workbook or h5ad. Unpack it first.")
            return "xlsx" if start.startswith(_ZIP) else "hdf5"
    _refuse_r_data(path, start)
    for magic, advice in _FOREIGN.items():
        if start.startswith(magic):
            raise InputError(f"{path} is {advice}.")
    if start[257:262] == b"ustar":
        raise InputError(f"{path} is a tar archive. Unpack it and name the folder.")
    return "mtx" if start.lower().startswith(b"%%matrixmarket") else "text"


def _refuse_r_data(path: Path, start: bytes) -> None:
    quoted = '"' + path.as_posix().replace('"', '\\"') + '"'
    if start.startswith((b"RDX2\n", b"RDX3\n")) or path.suffix.lower() in (".rda", ".rdata"):
        load = f"get(load({quoted}))"
    elif start.startswith(b"X\n\x00\x00\x00") or path.suffix.lower() == ".rds":
        load = f"readRDS({quoted})"
    else:
        return
    raise InputError(
        f"{path} is R's own format (RDS or RData). Export it in R with: "
        f'write.csv(as.matrix({load}), "table.csv"). For a SummarizedExperiment or DESeqDataSet, '
        "put SummarizedExperiment::assay in place of as.matrix."
    )


class TextFile:
    """A file of text, passed over once in constant memory to meet damage and limits early."""

    def __init__(self, path: Path, max_bytes: int, max_lines: int = _limits.MAX_LABELS) -> None:
        self.path = path
        self.notes: list[Note] = []
        with open_bytes(path) as (stream, file):
            self.n_lines, sample, end = _limits.scan_text(path, stream, file, max_bytes, max_lines)
        self._encoding = _encoding(path, sample)
        if self._encoding == "cp1252":
            self.notes.append(_WINDOWS)
        if end.rstrip(b"\0")[-1:].isdigit():
            text = "The last line has no end. If the file was cut short, its last number is wrong."
            self.notes.append(Note(text))

    def lines(self) -> Iterator[str]:
        """The lines without their ends, and without NULs, which are no part of any text."""
        with open_bytes(self.path) as (stream, _):
            try:
                for line in TextIOWrapper(stream, self._encoding):
                    if "\0\0" in line or line.startswith(_GARBLED_MARKS):
                        raise _not_text(self.path)
                    yield line.replace("\0", "").rstrip("\n").removeprefix("\ufeff")
            except UnicodeDecodeError as error:
                raise _not_text(self.path) from error


def _not_text(path: Path) -> InputError:
    return InputError(
        f"{path} is not UTF-8, UTF-16 or Windows-1252 text throughout: it mixes encodings, "
        'has another, or is truncated or binary. Check its letters, and save it as "CSV UTF-8".'
    )


def _encoding(path: Path, sample: bytes) -> str:
    from charset_normalizer import from_bytes

    matches = from_bytes(sample, threshold=math.inf, cp_isolation=_ENCODINGS)
    if not (names := [name for match in matches for name in match.could_be_from_charset]):
        raise _not_text(path)
    return min(names, key=_ENCODINGS.index)

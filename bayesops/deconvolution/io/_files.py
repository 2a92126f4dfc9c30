"""Open a file by what it holds, whatever it is called: compression, format and encoding."""

import json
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
        self._encoding = _encoding(path, sample, is_cut=sample is not end)
        if self._encoding == "cp1252":
            self.notes.append(_WINDOWS)
        if end.rstrip(b"\0")[-1:].isdigit():
            text = "The last line has no end. If the file was cut short, its last number is wrong."
            self.notes.append(Note(text))

    def lines(self) -> Iterator[str]:
        """The lines without their ends."""
        with open_bytes(self.path) as (stream, _):
            try:
                for line in TextIOWrapper(stream, self._encoding):
                    yield line.rstrip("\n").removeprefix("\ufeff")
            except UnicodeDecodeError as error:
                raise _not_text(self.path) from error


def _not_text(path: Path) -> InputError:
    return InputError(
        f"{path} is not UTF-8, UTF-16 or Windows-1252 text throughout: it mixes encodings, has "
        'another, or is truncated or binary. Check its letters, and save it as "CSV UTF-8".'
    )


def _encoding(path: Path, sample: bytes, is_cut: bool) -> str:
    # It takes the first candidate that decodes. Detectors that go by statistics take short tables
    # of UTF-8 for Windows-1252.
    from bs4 import UnicodeDammit

    if is_cut:  # inside a letter, perhaps, which would rule out the right encoding
        sample = sample[: next((n for n in range(len(sample), 0, -4) if sample[n - 1] < 128), 0)]
    # Latin-1 decodes anything, which keeps the library from going on to guess.
    candidates = [json.detect_encoding(sample), "cp1252", "latin-1"]
    encoding = UnicodeDammit(sample, user_encodings=candidates).original_encoding or "utf-8"
    if encoding == "latin-1" or (encoding == "cp1252" and _holds_unicode(sample)):
        raise _not_text(path)
    return encoding


def _holds_unicode(sample: bytes) -> bool:
    """Whether any of it is UTF-16 or UTF-8, which Windows-1252 would garble without an error."""
    return b"\0" in sample or not sample.decode(errors="ignore").isascii()

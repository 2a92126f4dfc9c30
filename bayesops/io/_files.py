"""Open a file by what it holds, whatever it is called: compression, format and encoding."""

import bz2
import codecs
import gzip
import io
import lzma
import os
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, Literal

from bayesops._errors import InputError
from bayesops.io import _limits

Kind = Literal["text", "xlsx", "hdf5", "mtx"]

_UNPACKERS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh9": bz2.open, b"\xfd7zXZ": lzma.open}
_UNPACKERS |= {b"BZh%d1AY" % level: bz2.open for level in range(1, 9)}
_ZIP = b"PK\x03\x04"
_FOREIGN = {
    b"\xd0\xcf\x11\xe0": "an old or password-protected Excel workbook. Save it as .xlsx or CSV",
    b"BAM\x01": "an alignment. Count its reads per gene first, as featureCounts does",
    b"PAR1": "a Parquet file. Load it with pandas.read_parquet and pass the DataFrame",
    b"%PDF": "a PDF. Export the table as CSV",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard. Unpack it with `unzstd`",
    b"<!DOCTYPE": "a web page, as a failed download leaves. Download the table again",
    b"<html": "a web page, as a failed download leaves. Download the table again",
    b"version https://git-lfs": "a Git LFS pointer. Fetch its content with `git lfs pull`",
}
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def as_path(source: object, what: str) -> Path:
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"Cannot read {what} from a {type(source).__name__}. Pass a file's path.")
    if "://" in str(source):
        raise InputError(f"{source} is a URL. Download the file and pass its path.")
    if not str(source):
        raise InputError(f"The path of {what} is empty. Name a file.")
    return Path(os.path.expanduser(source))


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """The unpacked content. Failures while it is read become messages."""
    try:
        if path.is_dir():
            raise InputError(f"{path} is a folder. Name a file in it.")
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is a pipe or a device. Save its content to a file first.")
        with ExitStack() as stack:
            stream: IO[bytes] = stack.enter_context(path.open("rb"))
            start = stream.read(8)
            stream.seek(0)
            if start.startswith(_ZIP):
                archive = stack.enter_context(zipfile.ZipFile(stream))
                if "xl/workbook.xml" in archive.namelist():
                    stream.seek(0)
                else:
                    stream = stack.enter_context(_only_member(path, archive))
            for magic, unpack in _UNPACKERS.items():
                if start.startswith(magic):
                    stream = stack.enter_context(unpack(stream))
            yield stream
    except FileNotFoundError:
        raise InputError(f"{path} does not exist. Check the path.") from None
    except (EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, OSError) as error:
        if getattr(error, "errno", None):
            raise InputError(f"{path} cannot be read: {error}. Check the path.") from error
        raise InputError(
            f"{path} is a truncated or damaged compressed file ({error}). "
            "Copy or download it again."
        ) from error


def _only_member(path: Path, archive: zipfile.ZipFile) -> IO[bytes]:
    members = [
        member
        for member in archive.infolist()
        if not member.is_dir() and not member.filename.startswith("__MACOSX")
    ]
    if len(members) != 1:
        raise InputError(
            f"{path} is an archive of {len(members)} files. Unpack it and name the table or "
            "folder; if it is a spreadsheet, save it as .xlsx or CSV."
        )
    stated = members[0].file_size
    _limits.check_unpacked(str(path), stated, path.stat().st_size, _limits.MAX_TEXT_BYTES)
    try:
        return archive.open(members[0])
    except RuntimeError as error:  # a password, or an unknown method
        raise InputError(f"{path} cannot be unpacked ({error}). Unpack it first.") from error


def kind_of(path: Path) -> Kind:
    """Which reader the file needs. Formats that have none are refused with a way out."""
    with open_bytes(path) as stream:
        start = stream.read(4096)
    _refuse_r_data(path, start)
    if start.startswith(_ZIP):
        return "xlsx"
    if start.startswith(b"\x89HDF"):
        return "hdf5"
    if start.lower().startswith(b"%%matrixmarket"):
        return "mtx"
    for magic, advice in _FOREIGN.items():
        if start.startswith(magic):
            raise InputError(f"{path} is {advice}.")
    if start[257:262] == b"ustar":
        raise InputError(f"{path} is a tar archive. Unpack it and name the folder.")
    controls = sum(byte < 9 or 13 < byte < 26 for byte in start)
    if _encoding(start) == "utf-8-sig" and controls > 4 + len(start) / 20:
        raise InputError(f"{path} is binary data, not a table. Export it as CSV or TSV.")
    return "text"


def _refuse_r_data(path: Path, start: bytes) -> None:
    quoted = '"' + path.as_posix().replace('"', '\\"') + '"'
    suffixes = {suffix.lower() for suffix in path.suffixes[-1:]}
    if start.startswith((b"RDX2\n", b"RDX3\n")) or suffixes & {".rda", ".rdata"}:
        load = f"get(load({quoted}))"
    elif start.startswith(b"X\n\x00\x00\x00") or ".rds" in suffixes:
        load = f"readRDS({quoted})"
    else:
        return
    raise InputError(
        f"{path} is R's own format (RDS or RData). Export it in R with: "
        f'write.csv(as.matrix({load}), "table.csv"). For a SummarizedExperiment or DESeqDataSet, '
        "put SummarizedExperiment::assay in place of as.matrix."
    )


def _encoding(start: bytes) -> str:
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    even, odd = start[0::2].count(0), start[1::2].count(0)
    if max(even, odd) > len(start) / 3 and min(even, odd) < len(start) / 50:
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8-sig"


def count_lines(path: Path, max_bytes: int, max_lines: int) -> int:
    """Pass over the whole file in constant memory, to meet damage and limits before parsing."""
    size = feeds = returns = unbroken = 0
    with open_bytes(path) as stream:
        packed = path.stat().st_size
        _limits.check_unpacked(str(path), packed, packed, max_bytes)
        while chunk := stream.read(1 << 20):
            size += len(chunk)
            consumed = _packed_position(stream, packed)
            _limits.check_unpacked(str(path), size, consumed, max_bytes)
            if size - len(chunk) <= _limits.EXPANSION_ALLOWANCE < size:
                # By now the whole can be foreseen, without waiting to unpack it.
                at_least = size * packed // consumed // 2
                _limits.check_unpacked(str(path), at_least, packed, max_bytes)
                separators = max(chunk.count(separator) for separator in b"\t,;")
                _limits.check_cells(str(path), at_least * separators // len(chunk))
            feeds += chunk.count(b"\n")
            returns += chunk.count(b"\r") if b"\r" in chunk else 0
            unbroken = 0 if b"\n" in chunk or b"\r" in chunk else unbroken + len(chunk)
            if unbroken > _limits.MAX_LINE_BYTES:
                raise InputError(
                    f"{path}, line {max(feeds, returns) + 1}: the line is longer than the limit "
                    f"of {_limits.MAX_LINE_BYTES >> 20} MiB. Check that this is a table."
                )
            if max(feeds, returns) > max_lines:
                raise InputError(
                    f"{path} has more than {max_lines:,} lines, the limit. "
                    "Keep only the rows and columns that you need."
                )
    return max(feeds, returns) + 1


def _packed_position(stream: IO[bytes], packed: int) -> int:
    """How much of the file on disk has been read."""
    try:
        return os.lseek(stream.fileno(), 0, os.SEEK_CUR)
    except io.UnsupportedOperation:  # a zip member, whose stated size was checked instead
        return packed


def read_lines(path: Path, notes: list[str]) -> Iterator[str]:
    """The lines as text, without their ends."""
    with open_bytes(path) as stream:
        encoding = _encoding(stream.read(4096))
        stream.seek(0)
        text = io.TextIOWrapper(stream, encoding, errors="surrogateescape")
        try:
            for line in text:
                yield (line if line.isascii() else _redecoded(line, notes)).rstrip("\n")
        except UnicodeError as error:
            raise InputError(
                f"{path} is truncated or damaged {encoding.upper()} text ({error}). "
                "Save it again as UTF-8."
            ) from error


def _redecoded(line: str, notes: list[str]) -> str:
    try:
        line.encode()
    except UnicodeEncodeError:
        note = "The text is not UTF-8, so it was read as Windows-1252."
        if note not in notes:
            notes.append(note)
        return line.encode(errors="surrogateescape").decode("cp1252", errors="replace")
    return line

"""How large an input may be. Every reader asks here before it allocates."""

import os
from pathlib import Path
from typing import IO

from bayesops import InputError

MAX_LABELS = 2_000_000  # lines of a table, genes, or samples
MAX_CELLS = 2_000_000_000  # 8 GB as 32-bit integers
MAX_LINE_BYTES = 32 << 20  # a line is held whole; this is 16 bytes for each of MAX_LABELS
MAX_TEXT_BYTES = 16 << 30  # about 8 bytes for each of MAX_CELLS
MAX_WORKBOOK_BYTES = 2 << 30  # unpacked; lower than for text, since XML is slow to parse
MAX_SMALL_TABLE_BYTES = 256 << 20  # sample sheets, markers and transcript tables
MAX_FILES = 200_000  # more suggests the wrong folder, such as a whole home
# Real counts pack by about 3 to 1, and the sparsest by under 100 to 1.
MAX_EXPANSION = 250
EXPANSION_ALLOWANCE = 64 << 20  # this much does no harm, however well it packs

BLOCK_CELLS = 2_000_000  # values handled at a time: 16 MB of floats
_KEEP_LESS = "Keep only the genes and samples that you need."


def check_shape(name: str, rows: int, columns: int) -> None:
    """Refuse a table with too many labels or values."""
    if max(rows, columns) > MAX_LABELS or rows * columns > MAX_CELLS:
        raise InputError(
            f"{name} has {rows:,} x {columns:,} values, past the limit of {MAX_LABELS:,} rows or "
            f"columns and {MAX_CELLS:,} values. {_KEEP_LESS}"
        )


def check_memory(name: str, rows: int, columns: int) -> None:
    """Refuse to hold a table that cannot fit in this machine, even as 32-bit integers."""
    try:
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    except (AttributeError, ValueError):  # Windows does not say
        return
    needed = 2 * 4 * rows * columns  # the parsed blocks, and the table assembled from them
    if 0 < memory < needed:
        raise InputError(
            f"{name} has {rows:,} x {columns:,} values, which take {needed / 1e9:.1f} GB to read, "
            f"and this machine has {memory / 1e9:.1f} GB. Fit a subset of the samples, then score "
            "the rest with `bayesops apply`, which streams them."
        )


def check_unpacked(name: str, unpacked: int, packed: int, limit: int) -> None:
    """Refuse a file whose content is too large, in itself or for its compressed size."""
    if unpacked > limit:
        raise InputError(
            f"{name} holds more than {limit >> 20:,} MiB, the limit for this kind of file. "
            "Check that it is the right file, or keep only the rows and columns that you need."
        )
    if unpacked > EXPANSION_ALLOWANCE and unpacked > MAX_EXPANSION * packed:
        raise InputError(
            f"{name} unpacks to more than {MAX_EXPANSION} times its size, the limit for "
            "compressed input. If it really is a table, unpack it first."
        )


def scan_text(
    path: Path, stream: IO[bytes], file: IO[bytes], max_bytes: int, max_lines: int
) -> tuple[int, bytes, bytes]:
    """Hold the text that `stream` unpacks from `file` to the limits.

    Returns its number of lines, the first megabyte that is not all ASCII (or else the very first),
    and the last megabyte.
    """
    name, packed = str(path), path.stat().st_size
    check_unpacked(name, packed, packed, max_bytes)
    lines, size, unbroken, sample, last = 0, 0, 0, b"", b""
    while chunk := stream.read(1 << 20):
        if sample.isascii() and not chunk.isascii():
            chunk += stream.read(1 << 12)  # the letter that was found may be its very last
            sample = chunk
        sample, last, size = sample or chunk, chunk, size + len(chunk)
        ends = max(chunk.count(b"\n"), chunk.count(b"\r") if b"\r" in chunk else 0)
        lines += ends
        unbroken = 0 if ends else unbroken + len(chunk)
        check_unpacked(name, size, file.tell(), max_bytes)
        if unbroken > MAX_LINE_BYTES:
            raise InputError(
                f"{name}, line {lines + 1}: the line is longer than the limit of "
                f"{MAX_LINE_BYTES >> 20} MiB. Check that this is a table."
            )
        if lines > max_lines:
            raise InputError(f"{name} has more than {max_lines:,} lines. {_KEEP_LESS}")
        if size - len(chunk) <= EXPANSION_ALLOWANCE < size:
            # By now the whole can be foreseen, without waiting to unpack it.
            at_least = size * packed // file.tell() // 2
            check_unpacked(name, at_least, packed, max_bytes)
            if at_least * max(map(chunk.count, b"\t,;")) // len(chunk) > MAX_CELLS:
                raise InputError(
                    f"{name} has far more than the limit of {MAX_CELLS:,} values, to judge by its "
                    f"start. {_KEEP_LESS}"
                )
    if sample is not last:  # cut where no letter is split
        sample = sample[: next((n for n in range(len(sample), 0, -4) if sample[n - 1] < 128), 0)]
    return lines + 1, sample, last

"""How large an input may be. Every reader asks here before it allocates."""

import os

from bayesops._errors import InputError

MAX_LABELS = 2_000_000  # lines of a table, genes, or samples
MAX_CELLS = 2_000_000_000
MAX_LINE_BYTES = 32 << 20
MAX_TEXT_BYTES = 16 << 30
MAX_WORKBOOK_BYTES = 2 << 30
MAX_SMALL_TABLE_BYTES = 256 << 20  # sample sheets, markers and transcript tables
MAX_FILES = 200_000
# Real counts pack by about 3 to 1, and the sparsest by under 100 to 1.
MAX_EXPANSION = 250
EXPANSION_ALLOWANCE = 64 << 20

BLOCK_CELLS = 2_000_000  # values handled at a time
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


class TextTally:
    """Holds text to the limits while it is unpacked."""

    def __init__(self, name: str, packed: int, max_bytes: int, max_lines: int) -> None:
        check_unpacked(name, packed, packed, max_bytes)
        self._name, self._packed = name, packed
        self._max_bytes, self._max_lines = max_bytes, max_lines
        self.lines = self._size = self._unbroken = 0

    def add(self, chunk: bytes, consumed: int) -> None:
        """Count a chunk, for which the file on disk has been read up to byte `consumed`."""
        self._size += len(chunk)
        ends = max(chunk.count(b"\n"), b"\r" in chunk and chunk.count(b"\r"))
        self.lines += ends
        self._unbroken = 0 if ends else self._unbroken + len(chunk)
        check_unpacked(self._name, self._size, consumed, self._max_bytes)
        if self._unbroken > MAX_LINE_BYTES:
            raise InputError(
                f"{self._name}, line {self.lines + 1}: the line is longer than the limit of "
                f"{MAX_LINE_BYTES >> 20} MiB. Check that this is a table."
            )
        if self.lines > self._max_lines:
            raise InputError(f"{self._name} has more than {self._max_lines:,} lines. {_KEEP_LESS}")
        if self._size - len(chunk) <= EXPANSION_ALLOWANCE < self._size:
            # By now the whole can be foreseen, without waiting to unpack it.
            at_least = self._size * self._packed // consumed // 2
            check_unpacked(self._name, at_least, self._packed, self._max_bytes)
            if at_least * max(map(chunk.count, b"\t,;")) // len(chunk) > MAX_CELLS:
                raise InputError(
                    f"{self._name} has far more than the limit of {MAX_CELLS:,} values, to judge "
                    f"by its start. {_KEEP_LESS}"
                )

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


def check_shape(name: str, rows: int, columns: int) -> None:
    """Refuse a table with too many labels or values."""
    if max(rows, columns) > MAX_LABELS or rows * columns > MAX_CELLS:
        raise InputError(
            f"{name} has {rows:,} x {columns:,} values, past the limit of {MAX_LABELS:,} rows or "
            f"columns and {MAX_CELLS:,} values. Keep only the genes and samples that you need."
        )


def check_cells(name: str, at_least: int) -> None:
    """Refuse a table whose start shows that it has too many values."""
    if at_least > MAX_CELLS:
        raise InputError(
            f"{name} has far more than the limit of {MAX_CELLS:,} values, to judge by its start. "
            "Keep only the genes and samples that you need."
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

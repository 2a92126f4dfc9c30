"""What every count reader produces: labels, and values that can be taken by sample."""

import tempfile
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from bayesops import InputError
from bayesops.deconvolution.io import _limits
from bayesops.deconvolution.io._labels import are_genes
from bayesops.deconvolution.io._notes import Note

if TYPE_CHECKING:
    from scipy.sparse import sparray

TRANSPOSED = Note("The table has samples in rows and genes in columns, so it was transposed.")
_SPOOL_BYTES = 16 << 20  # a streamed table that is larger goes to disk, to bound the memory


@dataclass(frozen=True)
class Options:
    """The caller's choices, as the readers need them."""

    strand: str = "unstranded"
    layer: str | None = None
    allow_normalized: bool = False
    decimal: str | None = None
    worksheet: str | None = None
    streaming: bool = False  # keep values on disk, not in memory
    expected_genes: frozenset[str] = frozenset()
    column_noun: str = "sample"  # for messages: a signature's columns are types


@dataclass
class Matrix:
    """Counts as found, before their labels are repaired and their values checked."""

    name: str
    genes: list[str]
    samples: list[str]
    take: Callable[[slice], np.ndarray]  # -> genes x those samples
    take_genes: Callable[[slice], np.ndarray]  # -> samples x those genes
    close: Callable[[], None] = lambda: None
    notes: list[Note] = field(default_factory=list)
    line_of: Callable[[int, int], int] | None = None  # (gene, sample) -> line of the file
    not_genes: Sequence[int] = ()  # rows that the source marks as something else
    known_counts: bool = False
    parsed_elsewhere: bool = False  # another program may have made these numbers from text
    column_noun: str = "sample"
    advice: str = ""  # where else this source may keep its counts
    whole_layer: str = ""  # one that holds whole numbers, and was not read

    def transpose(self) -> None:
        self.genes, self.samples = self.samples, self.genes
        self.take, self.take_genes = self.take_genes, self.take
        if line_of := self.line_of:
            self.line_of = lambda gene, sample: line_of(sample, gene)

    def drop_samples(self, columns: list[int]) -> None:
        take, kept = self.take, np.delete(np.arange(len(self.samples)), columns)
        self.samples = [self.samples[at] for at in kept]

        def take_kept(span: slice) -> np.ndarray:
            wanted = kept[span]
            return take(slice(wanted[0], wanted[-1] + 1))[:, wanted - wanted[0]]

        self.take = take_kept

    def spans(self, size: int | None = None) -> Iterator[slice]:
        """Successive ranges of samples, by default of a size that is cheap to hold."""
        return spans(len(self.samples), size or _limits.BLOCK_CELLS // max(len(self.genes), 1))


def from_array(
    name: str, values: "np.ndarray | sparray", genes: list[str], samples: list[str]
) -> Matrix:
    """A matrix over a dense or sparse genes x samples array."""
    check_array(name, values)
    if not hasattr(values, "tocsc"):
        view = np.asarray(values).view()
        view.flags.writeable = False  # marks it as the caller's
        return Matrix(name, genes, samples, lambda span: view[:, span], lambda span: view[span].T)
    by_sample = values.tocsc()

    def dense(part: "sparray") -> np.ndarray:
        _limits.check_memory(name, *part.shape)
        return part.astype(compact(part.data).dtype).toarray()

    return Matrix(
        name, genes, samples, lambda s: dense(by_sample[:, s]), lambda s: dense(by_sample[s]).T
    )


def check_array(name: str, values: "np.ndarray | sparray") -> None:
    _limits.check_shape(name, *values.shape)
    if values.dtype.kind not in "iuf":
        raise InputError(f"{name} holds {values.dtype} values. Counts are real numbers.")


def spans(length: int, size: int) -> Iterator[slice]:
    size = max(size, 1)
    return (slice(start, min(start + size, length)) for start in range(0, length, size))


def compact(values: np.ndarray) -> np.ndarray:
    """The values as int32 if that loses nothing, and otherwise as float64."""
    if values.dtype == np.int32:
        return values
    if values.dtype.kind == "f" and np.any(values[:100] != np.rint(values[:100])):
        return values.astype(np.float64, copy=False)
    with np.errstate(invalid="ignore"):
        whole = values.astype(np.int32)
    return whole if np.array_equal(whole, values) else values.astype(np.float64, copy=False)


class Store:
    """A table that arrives in blocks of rows and leaves by rows or by columns.

    When streaming, the blocks lie in a temporary file, so that a table is parsed once however
    many chunks of samples are taken from it.
    """

    def __init__(self, name: str, width: int, options: Options, expected_rows: int = 0) -> None:
        self._name, self._width, self._streaming = name, width, options.streaming
        self._check(expected_rows)
        most_in_memory = _SPOOL_BYTES if options.streaming else 0  # 0 means no limit
        self._file = tempfile.SpooledTemporaryFile(most_in_memory)  # noqa: SIM115
        weakref.finalize(self, self._file.close)  # a refused table never reaches `matrix`
        self._blocks: list[tuple[int, int, int, np.dtype]] = []  # offset, first row, rows, type
        self._dtype = np.dtype(np.int32)
        self._rows = self._bytes = 0

    def _check(self, rows: int) -> None:
        _limits.check_shape(self._name, rows, self._width)
        if not self._streaming:
            _limits.check_memory(self._name, rows, self._width)

    def append(self, block: np.ndarray) -> None:
        self._check(self._rows + len(block))
        block = compact(block)
        try:
            self._file.seek(self._bytes)
            self._file.write(block.tobytes(order="F"))
            self._file.flush()
        except OSError as error:
            raise InputError(
                f"Cannot keep a working copy of {self._name} in {tempfile.gettempdir()} "
                f"({error}). Free some space there, or set TMPDIR to another folder."
            ) from error
        self._blocks.append((self._bytes, self._rows, len(block), block.dtype))
        self._dtype = np.promote_types(self._dtype, block.dtype)
        self._rows += len(block)
        self._bytes += block.nbytes

    def _read(self, offset: int, rows: int, dtype: np.dtype, columns: slice) -> np.ndarray:
        self._file.seek(offset + columns.start * rows * dtype.itemsize)
        data = self._file.read((columns.stop - columns.start) * rows * dtype.itemsize)
        return np.frombuffer(data, dtype).reshape((rows, -1), order="F")

    def columns(self, span: slice) -> np.ndarray:
        out = np.empty((self._rows, span.stop - span.start), self._dtype, order="F")
        for offset, first, rows, dtype in self._blocks:
            out[first : first + rows] = self._read(offset, rows, dtype, span)
        return out

    def rows_transposed(self, span: slice) -> np.ndarray:
        out = np.empty((span.stop - span.start, self._width), self._dtype)
        for offset, first, rows, dtype in self._blocks:
            low, high = max(first, span.start), min(first + rows, span.stop)
            if low < high:
                block = self._read(offset, rows, dtype, slice(0, self._width))
                out[low - span.start : high - span.start] = block[low - first : high - first]
        return out.T

    def matrix(self, rows: list[str], columns: list[str]) -> Matrix:
        """The table with its rows as the genes."""
        return Matrix(
            self._name, rows, columns, self.columns, self.rows_transposed, self._file.close
        )


def orient(matrix: Matrix, options: Options) -> None:
    """Transpose a matrix whose columns are plainly genes while its rows are not."""
    rows, columns = matrix.genes, matrix.samples
    in_rows = len(options.expected_genes.intersection(rows))
    in_columns = len(options.expected_genes.intersection(columns))
    if in_columns > in_rows or (not in_rows and are_genes(columns) and not are_genes(rows)):
        matrix.transpose()
        matrix.notes.append(TRANSPOSED)

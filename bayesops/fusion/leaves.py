"""What a row's formula reads: columns of data, and the values that PyTensor computes for it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Variable
from pytensor.tensor.basic import Join

from bayesops.ops.rowwise.scalars import in_pytensor
from bayesops.ops.rowwise.steps import Builder, NoKernelError, Value, needed_for
from bayesops.ops.rowwise.tables import distinct_rows

_ROWS_PER_LOOKUP = 32  # PyTensor's log-gamma and digamma cost as much as a kernel's do in so many


@dataclass(frozen=True, eq=False)
class Column:
    """A 64-bit value for each row. Equal columns are one object."""

    data: np.ndarray
    number: int


# A place in an array: along each axis, one position for all rows, or a column of positions.
type Index = tuple[int | Column, ...]


def as_arrays(index: Index) -> tuple[int | np.ndarray, ...]:
    return tuple(entry.data if isinstance(entry, Column) else entry for entry in index)


class _EndToEnd(Join):
    """Its gradient is cut into slices, since Numba takes over a second to compile a `Split`."""

    def pullback(
        self, inputs: Sequence[Variable], outputs: Sequence[Variable], grads: Sequence[Variable]
    ) -> list[Variable]:
        edges = accumulate((part.type.shape[0] or part.shape[0] for part in inputs), initial=0)
        return [grads[0][start:stop] for start, stop in pairwise(edges)]


class Packed:
    """Variables that lie end to end in one vector."""

    def __init__(self) -> None:
        self.starts: dict[Variable, int] = {}
        self.size = 0

    def start_of(self, variable: Variable, size: int) -> int:
        if variable not in self.starts:
            self.starts[variable] = self.size
            self.size += size
            if self.size >= 2**31:
                raise NoKernelError("it has more parameters than a 32-bit index can reach")
        return self.starts[variable]

    def vector(self) -> Variable:
        parts = [pt.as_tensor(variable).astype("float64").ravel() for variable in self.starts]
        return _EndToEnd(0)(*parts) if parts else pt.constant(np.empty(0))


class Leaves:
    def __init__(self, rows: int, rows_at_once: int) -> None:
        self.rows, self._rows_at_once = rows, rows_at_once
        self.builder = Builder()
        self.columns: list[np.ndarray] = []
        self.parameters, self.lookups = Packed(), Packed()
        self._by_sample: dict[bytes, list[Column]] = {}
        self._scalars: dict[Value, Variable] = {}

    def _column(self, data: np.ndarray) -> Column:
        bits = data.view(np.uint64)
        sample = data.dtype.char.encode() + bits[:: 1 + self.rows // 64].tobytes()
        similar = self._by_sample.setdefault(sample, [])
        for column in similar:
            if np.array_equal(column.data.view(np.uint64), bits):
                return column
        similar.append(Column(data, len(self.columns)))
        self.columns.append(data)
        return similar[-1]

    def positions(self, values: int | np.ndarray) -> int | Column:
        array = np.ascontiguousarray(values, np.int64)
        return int(array[0]) if (array == array[0]).all() else self._column(array)

    def unravel(self, flat: int | np.ndarray, shape: tuple[int, ...]) -> Index:
        return tuple(map(self.positions, np.unravel_index(flat, shape))) if shape else ()

    def data(self, values: float | np.ndarray) -> Value:
        array = np.ascontiguousarray(values, np.float64)
        if (array == array[0]).all():
            return self.builder.number(array[0])
        return self.builder.add("double", detail=self._column(array).number)

    def read(self, variable: Variable, shape: tuple[int, ...], index: Index) -> Value:
        """An element of a variable that is computed before the kernel runs."""
        size = int(np.prod(shape))
        # The columns are kept apart from the fixed positions, so that U[i, k] has one for every k.
        fixed, varying = 0, np.zeros((), np.int64)
        for entry, length in zip(index, shape, strict=True):
            fixed, varying = fixed * length, varying * length
            if isinstance(entry, Column):
                varying = varying + entry.data
            else:
                fixed += entry
        position = self.parameters.start_of(variable, size) + fixed
        if varying.ndim:
            value = self.builder.add("gather", self._index(varying), detail=position)
        else:
            value = self.builder.add("parameter", detail=position)
            self._scalars[value] = pt.as_tensor(variable)[index].astype("float64")
        return value if variable.dtype.startswith("float") else value.apply("detach")

    def _index(self, positions: np.ndarray) -> Value:
        return self.builder.add("index", detail=self._column(positions).number)

    def gammaln(self, x: Value) -> Value:
        """Looked up if x takes few values, as a count plus a dispersion does."""
        values = needed_for([x])
        data = {v: self.columns[int(v.detail)] for v in values if v.name == "double"}
        if not data or any(value.name in ("index", "all") for value in values):
            return x.apply("gammaln")
        examples, kinds = distinct_rows(list(data.values()))
        if len(examples) * _ROWS_PER_LOOKUP > self._rows_at_once:
            return x.apply("gammaln")
        known = {value: pt.constant(column[examples]) for value, column in data.items()}
        known |= self._scalars
        for value in values:
            if value.number is not None:
                known[value] = pt.constant(np.float64(value.number))
            elif value not in known:
                known[value] = in_pytensor(value.name, [known[x] for x in value.operands])
        tables = pt.gammaln(known[x]), pt.psi(known[x])
        starts = (self.lookups.start_of(table, len(examples)) for table in tables)
        looked_up = (self.builder.add("lookup", self._index(kinds), detail=n) for n in starts)
        return x.apply("known_gammaln", *looked_up)

"""How a graph holds counts that are mostly zeros."""

import math
from collections.abc import Sequence

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph import Apply, Constant, FunctionGraph, Op
from pytensor.graph.traversal import ancestors, graph_inputs
from pytensor.tensor import TensorVariable
from pytensor.tensor.shape import Shape, Shape_i
from scipy import sparse

from bayesops.ops.framework.base import SymbolicShapes
from bayesops.ops.framework.data import current_value
from bayesops.ops.framework.node_call import Cell

type Matrix = sparse.sparray | sparse.spmatrix

_MOST_NONZERO = 0.1  # as a share; a non-zero costs about as much as six cells of a dense row
_FEWEST_CELLS = 10_000  # with fewer, the dense kernel takes a few microseconds
_MOST_DENSE_CELLS = 2**27  # a gigabyte of float64


class TooLargeToExpandError(MemoryError, TypeError):
    """PyMC leaves an observation out of `observed_data` if reading it raises a TypeError."""


def require_room(samples: int, features: int) -> None:
    if samples * features > _MOST_DENSE_CELLS:
        raise TooLargeToExpandError(
            f"These sparse counts would take {samples * features * 8e-9:.1f} GB as a dense array. "
            "They stay sparse only for the multinomial and the Poisson, on the CPU and outside "
            "JAX, with the same profiles in every sample, and with no latents, missing cells, "
            "log_jacobian or second derivatives. Use such a model, take fewer rows or columns, or "
            "pass counts.toarray() if there is memory for it."
        )


class SparseCounts(Op):
    """A sparse matrix as the dense tensor that PyMC needs. It is expanded only if it is read."""

    __props__ = ("shape", "dtype")

    def __init__(self, shape: tuple[int, int], dtype: str) -> None:
        self.shape, self.dtype = shape, dtype

    def make_node(self, *csr: TensorVariable) -> Apply:
        return Apply(self, csr, [pt.tensor(dtype=self.dtype, shape=self.shape)])

    def infer_shape(self, node: Apply, input_shapes: SymbolicShapes) -> SymbolicShapes:
        return [self.shape]

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[False] for _ in node.inputs]

    def do_constant_folding(self, fgraph: FunctionGraph, node: Apply) -> bool:
        readers = fgraph.clients[node.outputs[0]]
        return not all(isinstance(reader.op, Shape | Shape_i) for reader, _ in readers)

    def perform(
        self, node: Apply, inputs: Sequence[np.ndarray], output_storage: Sequence[Cell]
    ) -> None:
        require_room(*self.shape)
        matrix = sparse.csr_array(tuple(inputs), self.shape, self.dtype)
        output_storage[0][0] = matrix.toarray()


def as_sparse_counts(matrix: Matrix, dtype: str = "float64") -> TensorVariable:
    """A variable with its own copy of the matrix."""
    if matrix.ndim != 2 or 0 in matrix.shape:
        return pt.constant(matrix.toarray().astype(dtype))
    own = matrix.copy()
    if hasattr(own, "check_format"):
        own.check_format(full_check=True)  # no kernel checks its indices
    rows = sparse.csr_array(own.astype("float64", copy=False))
    rows.sum_duplicates()
    rows.eliminate_zeros()
    csr = rows.data, rows.indices.astype("int32", copy=False), rows.indptr
    samples, features = map(int, rows.shape)
    return SparseCounts((samples, features), dtype)(*map(pt.constant, csr))


def fixed_rows(counts: TensorVariable) -> sparse.csr_array | None:
    """The values of a `SparseCounts` or a constant, after any casts, in float64."""
    op = counts.owner.op if counts.owner else None
    if isinstance(op, SparseCounts):
        return sparse.csr_array(tuple(part.data for part in counts.owner.inputs), op.shape)
    if isinstance(counts, Constant):
        return sparse.csr_array(counts.data, dtype="float64")
    if not isinstance(getattr(op, "scalar_op", None), ps.Cast):
        return None
    rows = fixed_rows(counts.owner.inputs[0])
    if rows is not None and not np.array_equal(cast := rows.data.astype(counts.dtype), rows.data):
        rows.data = cast.astype("float64")
    return rows


def _sparse_origin(counts: TensorVariable) -> Apply | None:
    nodes = (variable.owner for variable in ancestors([counts]) if variable.owner)
    return next((node for node in nodes if isinstance(node.op, SparseCounts)), None)


def require_room_to_expand(counts: TensorVariable) -> None:
    if origin := _sparse_origin(counts):
        require_room(*origin.op.shape)


def is_mostly_zeros(counts: TensorVariable) -> bool:
    """Going by the largest array that the counts come from now. It decides only the speed."""
    if origin := _sparse_origin(counts):
        cells, stored = math.prod(origin.op.shape), origin.inputs[0].data.size
        return stored <= _MOST_NONZERO * cells or cells > _MOST_DENSE_CELLS
    arrays = [array for array in map(current_value, graph_inputs([counts])) if array is not None]
    largest = max(arrays, key=np.size, default=np.empty(0))
    is_large = largest.size >= _FEWEST_CELLS and 0 not in counts.type.shape
    return is_large and int(np.count_nonzero(largest)) <= _MOST_NONZERO * largest.size

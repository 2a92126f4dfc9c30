"""Kernels that are put together from inlined and deferred functions."""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numba
import numpy as np
import pytest

from bayesops._cpu.arrays import empty, view, zeros
from bayesops._cpu.parts import deferred, inlined


class Line(NamedTuple):
    points: np.ndarray
    slope: float


@inlined
def height(line, n):
    return line.slope * line.points[n]


@deferred
def last_height(line: Line) -> float:
    if len(line.points) == 0:
        raise IndexError("no points")
    return height(line, len(line.points) - 1)


@deferred
def rise(line: Line) -> float:
    line.points[0] = 0.0
    return last_height(line) - height(line, 0)


@deferred
def mistyped(x: float) -> None:
    return x


def test_a_deferred_function_is_compiled_by_the_first_call_that_reaches_it():
    @numba.njit(nogil=True)
    def outer(points, slope):
        return rise(Line(points, slope)) if slope else 0.0

    assert outer(np.arange(1.0, 4), 0.0) == 0
    assert not rise.kernel.signatures and not last_height.kernel.signatures
    with ThreadPoolExecutor(3) as pool:
        assert [*pool.map(lambda x: outer(np.arange(1.0, 4), x), [1.0, 2.0, 3.0])] == [3, 6, 9]
    assert len(last_height.kernel.signatures) == 1


def test_errors_of_compiling_and_of_running_reach_the_caller():
    with pytest.raises(IndexError, match="no points"):
        numba.njit(lambda x: last_height(Line(x, 1.0)))(np.empty(0))
    with pytest.raises(TypeError, match="mistyped is annotated"):
        numba.njit(lambda x: mistyped(x))(1.0)


def test_new_arrays_are_aligned_and_refuse_an_impossible_size():
    @numba.njit
    def make(rows):
        made = zeros((rows, 3), np.float32)
        view(made, (made.size,))[4] = 1
        return made, empty((0,), np.bool_)

    made, nothing = make(2)
    np.testing.assert_array_equal(made, np.float32([[0, 0, 0], [0, 1, 0]]), strict=True)
    assert made.ctypes.data % 64 == 0 and nothing.shape == (0,)
    for rows in (-1, 2**62):
        with pytest.raises(MemoryError):
            make(rows)

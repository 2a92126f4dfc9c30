"""cuBLAS: column-major matrices, on the handle's stream, with alpha and beta on the host."""

import ctypes
from functools import partial

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tests.gpu.standin import Status, entry, require
from tests.gpu.standin.driver import ILLEGAL_ADDRESS, Card, check_context, enqueue, new_handle, view

NOT_INITIALIZED, ALLOC_FAILED, INVALID_VALUE, EXECUTION_FAILED = 1, 3, 7, 13
LEAST_WORKSPACE = 2**14


@entry("p")
def cublasCreate_v2(out):
    check_context()
    new_handle(out, ctypes.c_uint64, {"stream": 0, "workspace": None})


@entry("p")
def cublasDestroy_v2(handle):
    del Card.objects[handle]


@entry("pp")
def cublasSetStream_v2(handle, stream):
    Card.objects[handle].update(stream=stream, workspace=None)


@entry("ppp")
def cublasSetWorkspace_v2(handle, address, size):
    require(address % 256 == 0, INVALID_VALUE)
    Card.objects[handle]["workspace"] = address, size


def _matrix(address, dtype, rows, columns, leading):
    """Element (i, j) lies at i + j * leading."""
    memory = view(address, (columns - 1) * leading + rows, dtype)
    return as_strided(memory, (rows, columns), (memory.itemsize, leading * memory.itemsize))


def _gemm(scalar, handle, transa, transb, m, n, k, alpha, *rest):
    """C[i] = alpha op(A[i]) op(B[i]) + beta C[i], with op(A) m by k and op(B) k by n."""
    a, lda, stride_a, b, ldb, stride_b, beta, c, ldc, stride_c, batch = rest
    require(handle in Card.objects, NOT_INITIALIZED)
    shape_a, shape_b = (k, m) if transa else (m, k), (n, k) if transb else (k, n)
    require({transa, transb} <= {0, 1, 2} and min(m, n, k, batch) >= 0, INVALID_VALUE)
    require(lda >= max(1, shape_a[0]) and ldb >= max(1, shape_b[0]), INVALID_VALUE)
    require(ldc >= max(1, m), INVALID_VALUE)
    alpha, beta = scalar.from_address(alpha).value, scalar.from_address(beta).value
    dtype, size = np.dtype(scalar), ctypes.sizeof(scalar)
    stream, workspace = map(Card.objects[handle].get, ("stream", "workspace"))
    # With no workspace the real one records nodes that allocate, which these graphs do not have.
    require(
        workspace[1] >= LEAST_WORKSPACE if workspace else stream not in Card.captures, ALLOC_FAILED
    )

    def multiply():
        require(handle in Card.objects, ILLEGAL_ADDRESS)  # destroyed while in use
        if workspace:
            view(*workspace)[:LEAST_WORKSPACE] = 0xFF
        for i in range(batch):
            left = _matrix(a + i * stride_a * size, dtype, *shape_a, lda)
            right = _matrix(b + i * stride_b * size, dtype, *shape_b, ldb)
            out = _matrix(c + i * stride_c * size, dtype, m, n, ldc)
            with np.errstate(all="ignore"):
                product = alpha * ((left.T if transa else left) @ (right.T if transb else right))
                out[:] = product + beta * out if beta else product  # C is not read if beta is 0

    try:
        enqueue(stream, multiply, "cublas")
    except Status:
        raise Status(EXECUTION_FAILED) from None


for _letter, _scalar in (("S", ctypes.c_float), ("D", ctypes.c_double)):
    entry("piilllppllpllpplll", f"cublas{_letter}gemmStridedBatched_64")(partial(_gemm, _scalar))

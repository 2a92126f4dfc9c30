"""Run independent jobs on a Dask cluster."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import cloudpickle

from bayesops import InputError
from bayesops._toolkit import one_blas_thread
from bayesops.deconvolution.arguments import Cluster

if TYPE_CHECKING:
    from distributed import Client, Future


@contextmanager
def connect(client: Cluster | None) -> Iterator["Client | None"]:
    """Pass None and a `distributed.Client` through; connect to a scheduler's address."""
    if not isinstance(client, str):
        yield client
        return
    try:
        from distributed import Client
    except ImportError as error:
        raise InputError(
            'A scheduler needs Dask: install the extra, with pip install ".[dask]".'
        ) from error
    try:
        connection = Client(client, timeout=15, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"No Dask scheduler answers at {client!r} ({error}). Give the address that the "
            "scheduler prints, as in tcp://host:8786."
        ) from error
    with connection:
        yield connection


def _call(payload: bytes) -> object:
    function, arguments = cloudpickle.loads(payload)
    with one_blas_thread():
        return function(*arguments)


def ordered_map[T](
    client: "Client | None", function: Callable[..., T], jobs: Iterable[tuple[object, ...]]
) -> Iterator[T]:
    """Yield results in the jobs' order, with few jobs in flight so that memory stays bounded.

    Each job carries its data, so the scheduler can hand it to another worker if one dies.
    """
    if client is None:
        yield from (function(*arguments) for arguments in jobs)
        return
    pending: deque[Future] = deque()
    try:
        for arguments in jobs:
            pending.append(
                client.submit(_call, cloudpickle.dumps((function, arguments)), pure=False)
            )
            if len(pending) >= max(2 * sum(client.nthreads().values()), 8):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        client.cancel(list(pending))

"""Hold BLAS to one thread for a while. With more, the last bits would depend on the machine.

Jobs may overlap, as on a Dask worker, and some libraries have one limit for the whole process. Were
each job to restore what it found, the last could restore another's limit for good. So that limit is
held from the first job's start to the last one's end. A thread of its own does that, since
threadpoolctl lets only the thread that set a limit lift it.
"""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

from threadpoolctl import threadpool_limits


class _ProcessLimit:
    def __init__(self) -> None:
        self._lock, self._jobs, self._limits = threading.Lock(), 0, ExitStack()

    def _set(self) -> None:
        self._limits.enter_context(threadpool_limits(1, "blas"))

    def __enter__(self) -> None:
        with self._lock:
            if not self._jobs:
                self._holder = ThreadPoolExecutor(1)
            self._holder.submit(self._set).result()  # each time: more libraries may be loaded now
            self._jobs += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._jobs -= 1
            if not self._jobs:
                with self._holder:
                    self._holder.submit(self._limits.close).result()


_process_limit = _ProcessLimit()


@contextmanager
def one_blas_thread() -> Iterator[None]:
    with _process_limit, threadpool_limits(1, "blas"):  # other libraries have one for each thread
        yield

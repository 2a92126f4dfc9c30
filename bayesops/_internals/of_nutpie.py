"""nutpie's runs, and their threads.

`propagate_errors` is the one place where bayesops changes another library. nutpie counts an
exception as a divergence, so a device that failed would otherwise give a normal-looking result.
"""

import dataclasses
import sys
import threading
import time
import weakref
from collections.abc import Callable
from functools import cache, wraps
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from nutpie._lib import PySampler, PyTrace
    from nutpie.compile_pymc import CompiledPyMCModel

_POLL_SECONDS = 0.1  # soon enough for a person, and too rare to slow the chains
_runs_by_thread: "weakref.WeakValueDictionary[int, _Run]" = weakref.WeakValueDictionary()


class _Run:
    """nutpie's sampler, which also raises the first error that one of its own chains reports."""

    def __init__(self) -> None:
        self.error: Exception | None = None
        self.sampler: PySampler = None

    def __getattr__(self, name: str) -> object:
        return getattr(self.sampler, name)

    def _raise_first_error(self) -> None:
        if self.error:
            try:
                self.sampler.abort()
                self.sampler.take_results()
            finally:
                raise self.error from self.error.__cause__

    def wait(self, timeout: float | None = None) -> None:
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        while True:
            try:
                return self.sampler.wait(min(_POLL_SECONDS, max(deadline - time.monotonic(), 0)))
            except TimeoutError:
                if time.monotonic() >= deadline:
                    raise
            finally:
                self._raise_first_error()

    def inspect(self) -> "PyTrace":
        self._raise_first_error()
        return self.sampler.inspect()

    def take_results(self) -> "PyTrace":
        self._raise_first_error()
        return self.sampler.take_results()


@cache
def _wrap_runs(model_type: type["CompiledPyMCModel"]) -> None:
    make_sampler = model_type._make_sampler

    @wraps(make_sampler)
    def start(model: "CompiledPyMCModel", *arguments: object) -> _Run:
        run = _Run()
        reference = weakref.ref(run)

        def initial_point(*seed: int) -> np.ndarray:
            # Each chain calls this first, on its own thread.
            if owner := reference():
                _runs_by_thread[threading.get_ident()] = owner
            return model.initial_point_func(*seed)

        own = dataclasses.replace(model, initial_point_func=initial_point)
        run.sampler = make_sampler(own, *arguments)
        return run

    model_type._make_sampler = start


def propagate_errors() -> None:
    """From now on, an error in `call_from_chain` ends the run. Call it as a graph is compiled."""
    if module := sys.modules.get("nutpie.compile_pymc"):  # or else nutpie is not the compiler
        _wrap_runs(module.CompiledPyMCModel)


def call_from_chain[T](action: Callable[[], T]) -> T:
    """nutpie would count an exception as a divergence. This ends the chain's own run with it."""
    run = _runs_by_thread.get(threading.get_ident())
    if run is None:
        return action()
    if run.error:
        raise RuntimeError("Stopped after an earlier error.")
    try:
        return action()
    except Exception as error:
        run.error = run.error or error
        raise

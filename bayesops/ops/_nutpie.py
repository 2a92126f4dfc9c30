"""Bring an error out of nutpie's threads, which count every exception as a divergence."""

import ctypes
import logging
import sys
import threading
import traceback
from typing import Any

_log = logging.getLogger("bayesops")


def _threads_in_nutpie() -> list[int]:
    return [
        thread
        for thread, top in sys._current_frames().items()
        if any(f.f_globals.get("__name__") == "nutpie.sample" for f, _ in traceback.walk_stack(top))
    ]


class Mailbox:
    """Holds the first error from a sampler's threads until it has been raised in the user's."""

    def __init__(self) -> None:
        self.error: Exception | None = None
        self._sent = False
        self._lock = threading.Lock()

    def collect(self) -> Exception | None:
        error, self.error, self._sent = self.error, None, False
        return error

    def post(self, error: Exception) -> None:
        """Raise the held error in the thread that waits for nutpie, as soon as that resumes.

        With `blocking=False` no thread may be waiting. The error is then logged, and each later
        post tries again.
        """
        with self._lock:
            if self._sent:
                return
            is_first, held = self.error is None, self.error or error
            self.error = held
            if waiting := _threads_in_nutpie():
                self._send(held, waiting[0])
            elif is_first:
                _log.error("The draws of this run are not valid. %s", held)

    def _send(self, error: Exception, thread: int) -> None:
        class Courier(Exception):
            # Python takes only a class, and instantiates it in the thread that receives it.
            def __new__(cls, *_: object) -> Any:
                self.collect()
                return error

        self._sent = True
        ctypes.pythonapi.PyThreadState_SetAsyncExc(
            ctypes.c_ulong(thread), ctypes.py_object(Courier)
        )

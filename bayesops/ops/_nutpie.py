"""Bring an error out of nutpie's threads, which count every exception as a divergence."""

import ctypes
import logging
import sys
import threading
import traceback
from typing import Any

_log = logging.getLogger("bayesops")
_lock = threading.Lock()
_logged: set[str] = set()


def _threads_in_nutpie() -> list[int]:
    return [
        thread
        for thread, top in sys._current_frames().items()
        if any(f.f_globals.get("__name__") == "nutpie.sample" for f, _ in traceback.walk_stack(top))
    ]


def raise_in_sampler(error: Exception, call: Any) -> None:
    """Raise `error` in the thread that waits for nutpie, as soon as nutpie lets it run.

    Until then `call.failure` is set, so the chains run out at once. If no thread is waiting,
    as with `blocking=False`, the error is logged, and the next one tries again.
    """

    class Courier(Exception):
        # Python takes only a class, and instantiates it in the thread that receives it.
        def __new__(cls, *_: object) -> Any:
            call.failure = None
            return error

    with _lock:
        if call.failure:
            return
        if waiting := _threads_in_nutpie():
            call.failure = error
            thread = ctypes.c_ulong(waiting[0])
            ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(Courier))
        elif str(error) not in _logged:
            _logged.add(str(error))
            _log.error("The draws of this run are not valid: %s", error)

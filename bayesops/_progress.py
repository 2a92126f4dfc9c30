"""Progress bars, on standard error."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

_SECONDS_TO_ESTIMATE = 1.0  # a shorter time gives too rough a pace
_SECONDS_BETWEEN_LINES = 30.0  # keeps a long run's log short


class Advance(Protocol):
    def __call__(self, done: float, total: float | None = None, /, stage: str = "") -> None:
        """Report the amount done, and perhaps a new estimate of the total.

        Work without a total can name its `stage`, which is shown in place of the time left.
        """


def _in_words(seconds: float) -> str:
    if seconds < 90:
        return f"about {max(5 * round(seconds / 5), 5)} s left"
    return f"about {round(seconds / 60)} min left"


class _Pace:
    """The speed of work since its first report, before which it may have been compiling."""

    def __init__(self) -> None:
        self._first: tuple[float, float] | None = None

    def seconds_left(self, done: float, total: float, now: float) -> float | None:
        self._first = since, done_then = self._first or (now, done)
        if done <= done_then or now - since < _SECONDS_TO_ESTIMATE:
            return None
        return (now - since) * (total - done) / (done - done_then)


@dataclass(frozen=True)
class Reporter:
    visible: bool

    @contextmanager
    def task(self, description: str, total: float | None = None) -> Iterator[Advance]:
        console = Console(stderr=True, quiet=not self.visible)  # rich 13 ends even a hidden bar
        start, next_line, pace = time.monotonic(), 0.0, _Pace()
        is_log = not (console.is_terminal or console.is_jupyter)
        columns = TextColumn(f"{description:<30}"), BarColumn(20), TimeElapsedColumn()
        with Progress(
            *columns, TextColumn("{task.fields[left]}"), console=console, disable=not self.visible
        ) as bar:
            task = bar.add_task(description, total=total, left="")

            def advance(done: float, new_total: float | None = None, /, stage: str = "") -> None:
                nonlocal next_line, total
                total, elapsed = new_total or total, time.monotonic() - start
                bar.update(task, completed=done, total=total)
                if stage:
                    bar.update(task, left=stage)
                if not total or not 0 < done < total:
                    return
                if (left := pace.seconds_left(done, total, elapsed)) is None:
                    return
                bar.update(task, left=_in_words(left))
                # A log file cannot show a moving bar, so long steps leave lines there.
                if self.visible and is_log and elapsed >= next_line and left > 5:
                    console.print(f"{description}: {_in_words(left)}")
                    next_line = elapsed + _SECONDS_BETWEEN_LINES

            yield advance
            bar.update(task, total=1, completed=1, left="")

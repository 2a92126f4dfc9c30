"""Progress bars, on standard error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn


@dataclass(frozen=True)
class Reporter:
    visible: bool

    @contextmanager
    def task(self, description: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
        """Yields a function to call with the amount done."""
        console, tenths = Console(stderr=True), 0
        columns = TextColumn(f"{description:<28}"), BarColumn(), TaskProgressColumn()
        with Progress(
            *columns, TimeElapsedColumn(), console=console, disable=not self.visible
        ) as bar:
            task = bar.add_task(description, total=total)

            def advance(done: int) -> None:
                nonlocal tenths
                bar.update(task, completed=done)
                # A log file cannot show a moving bar, so long steps leave lines there.
                is_log = not (console.is_terminal or console.is_jupyter)
                if self.visible and is_log and total and tenths < 10 * done // total < 10:
                    tenths = 10 * done // total
                    if (bar.tasks[0].elapsed or 0) > 60:
                        console.print(f"{description}: {10 * tenths}%")

            yield advance
            bar.update(task, total=1, completed=1)

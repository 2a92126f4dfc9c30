"""Run commands side by side, give each timed one the node to itself, and end before a deadline."""

import os
import shlex
import signal
import subprocess
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

PASSED, FAILED, OUT_OF_TIME, RUNNING = "passed", "failed", "ran out of time", "running"
_SHARE_FOR_CHECKS = 0.45  # of the time; what is left of them goes on after the benchmarks
_SHARE_KEPT_FOR_EACH = 0.1  # later benchmark, so that one that hangs does not take their turns
_GRACE_SECONDS = 10.0  # for pytest to explain its failures so far, once it is interrupted
_POLL_SECONDS = 0.2


@dataclass
class Job:
    """A timed job prepares, and then waits for the end of its standard input before it times."""

    name: str
    command: Sequence[object]
    variables: Mapping[str, str] = field(default_factory=dict)
    is_timed: bool = False


class Process:
    """A job under way, with all the processes that it starts. They print to `log`."""

    def __init__(self, job: Job, folder: Path, environment: Mapping[str, str], log: Path) -> None:
        self.job, self.log, self.outcome, self.seconds = job, log, RUNNING, 0.0
        words, self._start = list(map(str, job.command)), time.monotonic()
        with log.open("a", encoding="utf-8") as file:
            print(f"$ {shlex.join(words)}", file=file, flush=True)
            self._offset = file.tell()  # earlier runs keep their output
            self._process = subprocess.Popen(
                words,
                cwd=folder,
                env={**environment, **job.variables},
                stdin=subprocess.PIPE if job.is_timed else subprocess.DEVNULL,
                stdout=file,
                stderr=subprocess.STDOUT,
                process_group=0,
            )

    def printed(self) -> list[str]:
        return self.log.read_bytes()[self._offset :].decode(errors="replace").splitlines()

    def send(self, number: int) -> None:
        if self.outcome == RUNNING:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, number)

    def let_time(self) -> None:
        if self._process.stdin:
            self._process.stdin.close()
        self.send(signal.SIGCONT)

    def has_just_ended(self) -> bool:
        if self.outcome != RUNNING or self._process.poll() is None:
            return False
        self._end(FAILED if self._process.returncode else PASSED)
        return True

    def interrupt(self) -> None:
        self.send(signal.SIGINT)
        self.send(signal.SIGCONT)

    def kill_by(self, deadline: float) -> None:
        if self.outcome == RUNNING:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(deadline - time.monotonic())
            self._end(OUT_OF_TIME)

    def _end(self, outcome: str) -> None:
        self.send(signal.SIGKILL)  # it may have left workers behind
        self._process.wait()
        self.outcome, self.seconds = outcome, time.monotonic() - self._start


def stop(processes: Sequence[Process]) -> None:
    deadline = time.monotonic() + _GRACE_SECONDS
    for process in processes:
        process.interrupt()
    for process in processes:
        process.kill_by(deadline)


def supervise(
    processes: Sequence[Process], deadline: float, on_end: Callable[[Process], None]
) -> None:
    """`deadline` is on the clock of `time.monotonic`. The caller must `stop` what is left.

    Any benchmark but the last may be paused while it times, so it must take the best of several.
    """
    checks = [process for process in processes if not process.job.is_timed]
    benchmarks = [process for process in processes if process.job.is_timed]
    start, deadline = time.monotonic(), deadline - _GRACE_SECONDS
    seconds = deadline - start

    def wait(awaited: Iterable[Process], until: float) -> None:
        while any(process.outcome == RUNNING for process in awaited) and time.monotonic() < until:
            time.sleep(_POLL_SECONDS)
            for process in filter(Process.has_just_ended, processes):
                on_end(process)

    if benchmarks:
        wait(checks, start + _SHARE_FOR_CHECKS * seconds)
        for process in processes:
            process.send(signal.SIGSTOP)
        for turn, process in enumerate(benchmarks, 1):
            process.let_time()
            wait([process], deadline - (len(benchmarks) - turn) * _SHARE_KEPT_FOR_EACH * seconds)
            process.send(signal.SIGSTOP)
    # Unfinished benchmarks go on alone as before, and then the checks together.
    for group in (*([process] for process in benchmarks), checks):
        if time.monotonic() < deadline:
            for process in group:
                process.send(signal.SIGCONT)
            wait(group, deadline)

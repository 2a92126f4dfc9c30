"""table.md: how each job ended, and the benchmarks' tables, as the docs hold them."""

from collections.abc import Sequence

from .jobs import Process


def _last_words(process: Process) -> str:
    lines = [line for line in process.printed() if line.strip() and not line.startswith("|")]
    is_only_a_title = not lines or lines[-1].startswith("###")
    return "" if is_only_a_title else lines[-1].strip("= ").replace("|", "/")[:120]


def markdown(heading: Sequence[str], processes: Sequence[Process]) -> str:
    lines = [*heading, "", "| Job | Outcome | Ended after, s | Its last line |", "|---" * 4 + "|"]
    for process in processes:
        seconds = f"{process.seconds:.0f}" if process.seconds else ""
        lines.append(
            f"| {process.job.name} | {process.outcome} | {seconds} | {_last_words(process)} |"
        )
    for process in processes:
        for line in process.printed() if process.job.is_timed else ():
            if line.startswith("###"):
                lines += ["", line, ""]
            elif line.startswith("| "):
                lines.append(line)
    return "\n".join(lines) + "\n"

"""Unpack the bundle, and run bayesops' checks and benchmarks on this node's card."""

import argparse
import json
import os
import platform
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from . import jobs, scratch, table
from .stages import PYTHON, STAGES

BUNDLE = Path(__file__).resolve().parents[1]
PASSED, FAILED, DID_NOT_START, OUT_OF_TIME, INTERRUPTED = 0, 1, 2, 3, 130
_LINES_OF_A_FAILURE = 25
_CARD = ("nvidia-smi", "--query-gpu=name,driver_version,memory.total", "--format=csv,noheader")


def _options() -> argparse.Namespace:
    stages = "\n".join(f"  {name:<17}{stage.__doc__}" for name, stage in STAGES.items())
    parser = argparse.ArgumentParser(
        "run",
        description=__doc__,
        epilog=f"stages:\n{stages}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "--scratch",
        type=Path,
        default=Path(tempfile.gettempdir(), f"bayesops-gpu-{os.getuid()}"),
        help="for the unpacked bundle and compiled code (default: %(default)s)",
    )
    parser.add_argument("--seconds", type=float, default=480, help="the time limit (default: 480)")
    parser.add_argument(
        "--ignore-versions", action="store_true", help="pass even if some do not suit"
    )
    parser.add_argument("stage", nargs="?", default="core", choices=STAGES, metavar="STAGE")
    parser.add_argument(
        "results",
        nargs="?",
        type=Path,
        default=Path(os.environ.get("OUT") or "results"),
        metavar="RESULTS",
        help="the folder for the output (default: $OUT, or results)",
    )
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="for the stage")
    return parser.parse_args()


def _ask(command: Sequence[object], environment: Mapping[str, str]) -> tuple[bool, list[str]]:
    process = subprocess.run(
        list(map(str, command)), env=environment, capture_output=True, text=True
    )
    return process.returncode == 0, (process.stdout + process.stderr).splitlines()


def _unpack(manifest: Mapping[str, str], folder: Path) -> dict[str, str]:
    """Return the environment in which the bundle's packages are found."""
    if not platform.python_version().startswith(manifest["python"] + "."):
        raise OSError(f"The bundle is for Python {manifest['python']}. Set PYTHON to that version.")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if folder.stat().st_uid != os.getuid():
        raise OSError(f"{folder} belongs to another user. Choose your own, with --scratch.")
    scratch.unpack(sorted(BUNDLE.glob("*.tar.xz")), folder)
    environment = scratch.environment(folder)
    loads, printed = _ask((PYTHON, "-c", "import pycuda.driver"), environment)
    if not loads:
        raise OSError(
            f"PyCUDA does not load ({' '.join(printed[-1:])}). If a library is missing, put its "
            "folder on LD_LIBRARY_PATH."
        )
    return environment


def _describe(commit: str, environment: Mapping[str, str]) -> tuple[bool, list[str]]:
    """Whether the node's packages suit, and the heading of the table."""
    cards = _ask(_CARD, environment)[1] if shutil.which(_CARD[0]) else []
    suits, versions = _ask((PYTHON, "-m", "node.versions", BUNDLE / "manifest.json"), environment)
    cores = len(os.sched_getaffinity(0))
    return suits, [
        f"bayesops at {commit}, on {time.strftime('%Y-%m-%d')}. The node has {cores} cores.",
        *(f"Card, driver and memory: {card}." for card in cards),
        *versions,
    ]


def _run(options: argparse.Namespace, deadline: float) -> int:
    manifest, folder = json.loads((BUNDLE / "manifest.json").read_text()), options.scratch.resolve()
    options.results.mkdir(parents=True, exist_ok=True)
    planned = STAGES[options.stage](options.arguments)
    environment = _unpack(manifest, folder)
    suits, heading = _describe(manifest["commit"], environment)
    summary, processes = options.results / "table.md", []

    def report(ended: jobs.Process) -> None:
        summary.write_text(table.markdown(heading, processes), "utf-8")
        print(f"{ended.job.name} {ended.outcome}, after {ended.seconds:.0f} s", flush=True)
        if ended.outcome == jobs.FAILED:
            print(*ended.printed()[-_LINES_OF_A_FAILURE:], sep="\n", flush=True)

    summary.write_text(table.markdown(heading, processes), "utf-8")
    print(f"Running {', '.join(job.name for job in planned)}, into {options.results}", flush=True)
    try:
        for job in planned:
            log = options.results / f"{job.name}.txt"
            processes.append(jobs.Process(job, scratch.checkout(folder), environment, log))
        jobs.supervise(processes, deadline, report)
    finally:
        jobs.stop(processes)
        summary.write_text(table.markdown(heading, processes), "utf-8")
        print(f"\n{summary.read_text('utf-8')}")
    outcomes = {process.outcome for process in processes}
    if jobs.FAILED in outcomes or not (suits or options.ignore_versions):
        return FAILED
    return OUT_OF_TIME if jobs.OUT_OF_TIME in outcomes else PASSED


def main() -> int:
    start, options = time.monotonic(), _options()
    # A background job ignores SIGINT, and its commands would inherit that.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        return _run(options, start + options.seconds)
    except KeyboardInterrupt:
        return INTERRUPTED
    except OSError as error:
        print(f"Error: {error}", file=sys.stderr)
        return DID_NOT_START


if __name__ == "__main__":
    sys.exit(main())

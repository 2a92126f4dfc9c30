"""Count the instructions that a launch issues, by walking its threads through the SASS.

Loops and branches on the launch's own arguments are followed exactly. At a branch on data, a warp
takes both sides, so the counts err upwards. Only the library's subroutines for dividing numbers
near overflow or underflow are left out. A loop whose length depends on data is an error.
"""

import struct
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bayesops._gpu.device import GROUP
from benchmarks.gpu_step.launches import Launch
from benchmarks.gpu_step.registers import UNKNOWN, Registers
from benchmarks.gpu_step.sass import program_of

WARP = 32
_MOST_GROUPS = 48  # walked in one launch; they differ only at the edges of the arrays
_PARAMETERS_AT = 0x210  # in sm_90's bank of constants
_RARE_SUBROUTINES = ("slowpath", "div_rn_f64_full", "mediumpath")
_WIDTHS = {"U8": 1, "64": 8, "128": 16}  # in bytes, by an access's modifier


class Counts(NamedTuple):
    # By name, once for each thread of a warp that issues it, whether or not the thread is active.
    # One that is switched off in every thread of the warp is a "NOP".
    instructions: Counter[str]
    # What is read and what is written, but no more than each array's size: the caches are taken
    # to hold what a launch uses again.
    nbytes: int


@dataclass
class _Path:
    """The threads that have reached one instruction."""

    threads: np.ndarray
    registers: Registers

    def join(self, other: "_Path") -> None:
        only_mine, only_theirs = self.threads & ~other.threads, other.threads & ~self.threads
        for name in {*self.registers, *other.registers}:
            mine, theirs = self.registers.read(name), other.registers.read(name)
            if mine is not theirs:
                mine = np.where(only_mine | (mine == theirs), mine, UNKNOWN)
                self.registers[name] = np.where(only_theirs, theirs, mine)
        self.threads = self.threads | other.threads


def _first_path(launch: Launch) -> _Path:
    size = min(launch.groups, _MOST_GROUPS)
    groups = np.random.default_rng(0).choice(launch.groups, size, replace=False)
    registers = Registers({"SR_CTAID.X": groups.repeat(GROUP), "c[0x0][0xc]": launch.groups})
    registers["SR_TID.X"] = np.tile(np.arange(GROUP), size)
    for position, word in enumerate(launch.words()):
        low, high = struct.unpack("<II", word)
        registers[f"c[0x0][{_PARAMETERS_AT + 8 * position:#x}]"] = low
        registers[f"c[0x0][{_PARAMETERS_AT + 8 * position + 4:#x}]"] = high
    return _Path(np.ones(size * GROUP, bool), registers)


def _warps(threads: np.ndarray) -> int:
    return np.count_nonzero(np.packbits(threads).view(np.uint32))


def _bytes_moved(launch: Launch, accesses: list[np.ndarray], width: int, scale: float) -> int:
    """A wrong step of the walk soon leaves the arrays, so this checks it too."""
    addresses, nbytes = np.unique(np.concatenate(accesses)), 0
    for start, size in set(launch.buffers()):
        is_inside = (start <= addresses) & (addresses + width <= start + size)
        nbytes += min(round(scale * width * np.count_nonzero(is_inside)), size)
        addresses = addresses[~is_inside]
    if (addresses != UNKNOWN).any():
        raise ValueError(f"{launch.kernel} reaches outside its arrays.")
    return nbytes


def count(launch: Launch) -> Counts:
    code, labels = program_of(launch.source)
    counts: Counter[str] = Counter()
    accesses: dict[tuple[str, int], list[np.ndarray]] = defaultdict(list)

    def walk(start: int, first: _Path) -> _Path | None:
        """Returns the threads that come back from a subroutine."""
        waiting, returned = {start: first}, len(code)

        def arrive(at: int, threads: np.ndarray, registers: Registers) -> None:
            if threads.any() and at in waiting:
                waiting[at].join(_Path(threads, registers))
            elif threads.any():
                waiting[at] = _Path(threads, registers)

        # The threads that are furthest behind go first, so that they meet again after a branch.
        while waiting and (at := min(waiting)) != returned:
            path, instruction = waiting.pop(at), code[at]
            name, target = instruction.name, instruction.operands[-1]
            guard = path.registers.read(instruction.guard)
            on, off = path.threads & (guard != 0), path.threads & (guard != 1)
            if name == "BRA" and len(instruction.operands) > 1:
                second = path.registers.read(instruction.operands[0])
                on, off = on & (second != 0), off | (path.threads & (second != 1))
            counts[name] += (active := _warps(on))
            counts["NOP"] += _warps(path.threads) - active
            if name in ("LDG", "STG"):
                width = next((_WIDTHS[m] for m in instruction.modifiers if m in _WIDTHS), 4)
                addresses = path.registers.address(instruction.operands[name == "LDG"])
                accesses[name, width].append(np.broadcast_to(addresses, on.shape)[on])

            if name == "BRA":
                if labels[target] <= at and (on & off).any():
                    raise ValueError(f"A loop of {launch.kernel} depends on data: {instruction}.")
                arrive(labels[target], on, Registers(path.registers))
            elif name == "RET":
                arrive(returned, on, Registers(path.registers))
            elif name == "CALL" and not any(word in target for word in _RARE_SUBROUTINES):
                if on.any() and (
                    back := walk(labels[target], _Path(on, Registers(path.registers)))
                ):
                    arrive(at + 1, back.threads, back.registers)
            elif name != "EXIT":
                if name != "CALL" and on.any():
                    path.registers.execute(instruction, guard)
                off = path.threads
            arrive(at + 1, off, path.registers)
        return waiting.get(returned)

    with np.errstate(all="ignore"):
        walk(labels[launch.kernel], _first_path(launch))
    scale = launch.groups / min(launch.groups, _MOST_GROUPS)
    return Counts(
        Counter({name: round(scale * WARP * warps) for name, warps in counts.items()}),
        sum(_bytes_moved(launch, found, width, scale) for (_, width), found in accesses.items()),
    )

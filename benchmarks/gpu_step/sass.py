"""Read a cubin's machine code (SASS), with NVIDIA's disassembler."""

import re
import subprocess
import tempfile
from functools import cache
from typing import NamedTuple

from bayesops._gpu import nvrtc
from tests.gpu.tools import NVDISASM

ARCHITECTURE = 90
_INSTRUCTION = re.compile(r"\s+/\*[0-9a-f]+\*/\s+(?:@(\S+)\s+)?([\w.]+)\s*(.*?)\s*;")


class Instruction(NamedTuple):
    guard: str  # the predicate under which it has an effect
    name: str
    modifiers: list[str]
    operands: list[str]


class Program(NamedTuple):
    instructions: list[Instruction]
    labels: dict[str, int]  # a kernel's name is one of these


@cache
def program_of(source: str) -> Program:
    return disassemble(nvrtc.cached_cubin(source, ARCHITECTURE))


def disassemble(cubin: bytes) -> Program:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        listing = subprocess.check_output([NVDISASM, "--print-code", file.name], text=True)
    program = Program([], {})
    for line in listing.replace(".reuse", "").splitlines():
        if match := _INSTRUCTION.match(line):
            guard, opcode, operands = match.groups()
            name, *modifiers = opcode.split(".")
            operands = [operand.strip("`() ") for operand in operands.split(",")]
            program.instructions.append(Instruction(guard or "PT", name, modifiers, operands))
        elif line.endswith(":"):
            program.labels[line.removesuffix(":")] = len(program.instructions)
    return program

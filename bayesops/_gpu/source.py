"""Kernel files: their full text, and the parameters that their kernels declare."""

import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

from bayesops._gpu.device import GROUP

_PRELUDE = Path(__file__).with_name("prelude.h")
_INCLUDE = re.compile(r'#include "(.+)"')
_KERNEL = re.compile(r"^KERNEL (\w+)\(([^)]*)\)", re.MULTILINE)
_PARAMETER = re.compile(r"GLOBAL (?:const )?(real|double|i64|void)\* (\w+)|(double|i64) (\w+)")


class Parameter(NamedTuple):
    name: str
    dtype: str | None  # None for `void*`
    is_array: bool


class Source(NamedTuple):
    """A kernel file with a choice of `real` and of its other macros."""

    path: Path
    real: str
    macros: tuple[tuple[str, int | str], ...] = ()

    def text(self) -> str:
        real = {"float32": "float", "float64": "double"}[self.real]
        own = ((name, text if isinstance(text, str) else int(text)) for name, text in self.macros)
        macros = (("real", real), ("GROUP", GROUP), *own)
        header = "".join(f"#define {name} {value}\n" for name, value in macros)
        return f"{header}{_read(_PRELUDE)}{_read(self.path)}"

    def parameters(self, kernel: str) -> tuple[Parameter, ...]:
        """Read from the source, since a driver takes a wrongly typed argument without a word."""
        return _parameters(_read(self.path), kernel, self.real)


@cache
def _parameters(text: str, kernel: str, real: str) -> tuple[Parameter, ...]:
    dtypes = {"real": real, "double": "float64", "i64": "int64", "void": None}
    parameters = []
    for declaration in dict(_KERNEL.findall(text))[kernel].split(","):
        match = _PARAMETER.fullmatch(declaration.strip())
        if not match:
            raise TypeError(f"{kernel} declares {declaration.strip()!r}, an unknown type.")
        element, array, scalar, name = match.groups()
        parameters.append(Parameter(array or name, dtypes[element or scalar], bool(array)))
    return tuple(parameters)


@cache
def _read(path: Path) -> str:
    """A file with those that it includes, since compiled code is cached by its text."""
    lines = [f'#line 1 "{path.name}"']
    for number, line in enumerate(path.read_text(encoding="utf-8").splitlines(), 1):
        if included := _INCLUDE.match(line):
            line = f'{_read(path.with_name(included[1]))}#line {number + 1} "{path.name}"'
        lines.append(line)
    return "\n".join(lines) + "\n"

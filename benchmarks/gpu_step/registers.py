"""The integer arithmetic of sm_90, for many threads at once: enough to follow loops and addresses.

A value is a 32-bit word for each thread, or UNKNOWN if it comes from memory or from floating point.
"""

import re
from functools import reduce

import numpy as np

from benchmarks.gpu_step.sass import Instruction

type Words = np.ndarray | int

UNKNOWN, WORD = -1, 0xFFFFFFFF
_FIXED = {"RZ": 0, "URZ": 0, "SRZ": 0, "PT": 1, "UPT": 1}
_PREDICATE = re.compile(r"!?U?P[0-9T]")
_REGISTER = re.compile(r"(U?R)(\d+)")
_COMPARISONS = {
    **{"EQ": np.equal, "NE": np.not_equal, "LT": np.less},
    **{"LE": np.less_equal, "GT": np.greater, "GE": np.greater_equal},
}
_WITHOUT_RESULT = ("ST", "RED", "BAR", "BSSY", "BSYNC", "BREAK", "NOP", "WARPSYNC", "YIELD")


def _signed(words: Words) -> Words:
    return (words ^ 2**31) - 2**31


def _negation(truth: Words) -> Words:
    return np.where(truth < 0, UNKNOWN, 1 - truth)


def _combined(how: str, left: Words, right: Words) -> Words:
    """AND or OR, which one known side may settle."""
    settling = int(how == "OR")
    open_result = np.where((left < 0) | (right < 0), UNKNOWN, 1 - settling)
    return np.where((left == settling) | (right == settling), settling, open_result)


def _looked_up(table: int, a: Words, b: Words, c: Words) -> Words:
    """Apply a truth table of three inputs to each bit."""
    rows = (n for n in range(8) if table >> n & 1)
    terms = ((a if n & 4 else ~a) & (b if n & 2 else ~b) & (c if n & 1 else ~c) for n in rows)
    return reduce(np.bitwise_or, terms, 0)


def _next(operand: str, steps: int = 1) -> str:
    """The operand that holds the next word of a wider value."""
    if match := _REGISTER.fullmatch(operand):
        return f"{match[1]}{int(match[2]) + steps}"
    if operand.startswith("c[0x0]"):
        return f"c[0x0][{int(operand[7:-1], 16) + 4 * steps:#x}]"
    return operand if operand in _FIXED or not steps else "0x0"


class Registers(dict[str, Words]):
    """By name. The kernel's parameters and the threads' indices are here too."""

    def read(self, operand: str) -> Words:
        if operand in _FIXED:
            return _FIXED[operand]
        if operand.lstrip("-").startswith("0x"):
            return int(operand, 16) & WORD
        if operand[0] == "!":
            return _negation(self.read(operand[1:]))
        if operand[0] in "-~":
            words = self.read(operand[1:])
            return np.where(words < 0, UNKNOWN, (~words + (operand[0] == "-")) & WORD)
        # The assembler keeps flags in the bits of a register that it has never cleared.
        return self.get(operand, 0 if _REGISTER.fullmatch(operand) else UNKNOWN)

    def address(self, operand: str) -> Words:
        """The value of an operand such as `desc[UR8][R4.64+0x80]`."""
        register, offset = re.search(r"\[(R\w+)\.64\+?(-?0x\w+)?\]$", operand).groups("0")
        low, high = self.read(register), self.read(_next(register))
        return np.where((low < 0) | (high < 0), UNKNOWN, (high << 32 | low) + int(offset, 16))

    def execute(self, instruction: Instruction, guard: Words) -> None:
        for target, words in self._results(instruction):
            if target not in _FIXED:
                if instruction.guard != "PT":
                    before = self.read(target)
                    either = np.where(before == words, words, UNKNOWN)
                    words = np.where(guard < 0, either, np.where(guard, words, before))
                self[target] = words

    def _results(self, instruction: Instruction) -> list[tuple[str, Words]]:
        _, name, modifiers, operands = instruction
        name, (target, *rest) = name.removeprefix("U"), operands
        if name.startswith(_WITHOUT_RESULT):
            return []
        if name in ("MOV", "LDC", "S2R", "S2UR", "R2UR", "CS2R"):
            width = 2 if "64" in modifiers or name == "CS2R" else 1
            return [(_next(target, n), self.read(_next(rest[0], n))) for n in range(width)]
        if name == "HFMA2" and rest[:2] == ["-RZ", "RZ"]:  # a way to load a constant
            return [(target, int(np.array(rest[:1:-1], float).astype("f2").view("u4")[0]))]
        if name in ("ISETP", "FSETP", "DSETP"):
            how = "OR" if "OR" in modifiers else "AND"
            truth = self._compared(modifiers, rest) if name == "ISETP" else UNKNOWN
            return [(target, _combined(how, truth, self.read(rest[3]))), (rest[0], UNKNOWN)]
        if name == "PLOP3":
            return [(target, self._of_predicates(int(rest[4], 16), rest[1:4]))]
        if name == "SEL":
            a, b, choice = map(self.read, rest)
            either = np.where(a == b, a, UNKNOWN)
            return [(target, np.where(choice < 0, either, np.where(choice, a, b)))]
        if name == "P2R":
            bits = {n: self.read(f"P{n}") for n in range(7) if int(rest[2], 16) >> n & 1}
            base = self.read(rest[1])
            packed = base & ~int(rest[2], 16) | sum(truth << n for n, truth in bits.items())
            is_unknown = reduce(np.minimum, bits.values(), base) < 0
            return [(target, np.where(is_unknown, UNKNOWN, packed))]
        if name == "R2P":
            words, bits = self.read(rest[0]), (n for n in range(7) if int(rest[1], 16) >> n & 1)
            return [(f"P{n}", np.where(words < 0, UNKNOWN, words >> n & 1)) for n in bits]

        # What is left writes its leading operands: one register, and any predicates beside it.
        count = 1 + (name == "LOP3" and bool(_PREDICATE.fullmatch(target)))
        while _PREDICATE.fullmatch(operands[count]):
            count += 1
        targets, sources = operands[:count], operands[count:]
        is_double = name[0] == "D" or (name in ("F2F", "I2F", "FRND") and modifiers[:1] == ["F64"])
        is_pair = (
            is_double or {"64", "WIDE"} & {*modifiers} or (name == "F2I" and "S64" in modifiers)
        )
        if is_pair or "128" in modifiers:
            targets[1:1] = (_next(target, n) for n in range(1, 2 if is_pair else 4))
        is_followed = name in _ARITHMETIC and (
            name not in _DIVISION or _DIVISION[name] in modifiers
        )
        if not is_followed:
            return [(target, UNKNOWN) for target in targets]
        if name == "IMAD" and {"WIDE", "HI"} & {*modifiers}:
            sources.insert(3, _next(sources[2]))
        values = [self.read(source) for source in sources]
        is_unknown = reduce(np.minimum, values) < 0
        if np.all(is_unknown):
            return [(target, UNKNOWN) for target in targets]
        if name in ("IADD3", "LEA"):  # a subtraction adds the complement and one, which may carry
            pairs = zip(sources, values, strict=True)
            values = [v + (v == 0) * 2**32 if s[0] == "-" and s[1] != "0" else v for s, v in pairs]
        results = _ARITHMETIC[name](modifiers, *map(np.asarray, values))
        if _PREDICATE.fullmatch(target):
            results = [(results[0] != 0) | values[-1], *results]
        results = (np.where(is_unknown, UNKNOWN, result & np.int64(WORD)) for result in results)
        return list(zip(targets, results, strict=False))

    def _compared(self, modifiers: list[str], operands: list[str]) -> Words:
        a, b = map(self.read, operands[1:3])
        is_unknown = (a < 0) | (b < 0)
        if "U32" not in modifiers:
            a, b = _signed(a), _signed(b)
        truth = _COMPARISONS[modifiers[0]](a, b)
        if "EX" in modifiers:  # the high words of a wide comparison
            truth = np.where(a == b, self.read(operands[4]), truth)
        return np.where(is_unknown, UNKNOWN, truth)

    def _of_predicates(self, table: int, operands: list[str]) -> Words:
        """Known wherever the unknown inputs make no difference."""
        a, b, c = map(self.read, operands)
        fits = [
            (a != 1 - (n >> 2)) & (b != 1 - (n >> 1 & 1)) & (c != 1 - (n & 1)) for n in range(8)
        ]
        can_be = [
            reduce(np.logical_or, (fits[n] for n in range(8) if table >> n & 1 == truth), False)
            for truth in (0, 1)
        ]
        return np.where(can_be[0] & can_be[1], UNKNOWN, can_be[1])


def _add(modifiers: list[str], *terms: np.ndarray) -> list[np.ndarray]:
    total = sum(terms)
    return [total, total >> 32 > 0, total >> 32 > 1]


def _multiply_add(modifiers: list[str], a: np.ndarray, b: np.ndarray, *rest: np.ndarray) -> list:
    if "WIDE" not in modifiers and "HI" not in modifiers:
        return [a * b + sum(rest)]
    product = a * b if "U32" in modifiers else _signed(a) * _signed(b)
    addend = rest[1] << 32 | rest[0]
    total = product + addend + sum(rest[2:])
    carry = total.astype(np.uint64) < addend.astype(np.uint64)
    return [total >> 32, carry] if "HI" in modifiers else [total, total >> 32, carry]


def _shift_add(modifiers: list[str], a: np.ndarray, b: np.ndarray, *rest: np.ndarray) -> list:
    if "HI" not in modifiers:
        return _add(modifiers, (a << rest[0] & WORD) + (a >> 32 << 32), b)
    high, shift, *carry = (_signed(a) >> 32, *rest) if "SX32" in modifiers else rest
    return _add(modifiers, (high << 32 | a) >> (32 - shift) & WORD, b, *carry)


def _shift(modifiers: list[str], low: np.ndarray, shift: np.ndarray, high: np.ndarray) -> list:
    both, shift = high << 32 | low, np.minimum(shift, 63 if "64" in modifiers[1] else 32)
    if modifiers[0] == "L":
        both = both << shift
    elif modifiers[1][0] == "S":
        both = both >> shift
    else:
        both = (both.astype(np.uint64) >> shift.astype(np.uint64)).astype(np.int64)
    return [both >> 32 if "HI" in modifiers else both]


def _extreme(modifiers: list[str], a: np.ndarray, b: np.ndarray, is_least: np.ndarray) -> list:
    a, b = (a & WORD, b) if "U32" in modifiers else (_signed(a & WORD), _signed(b))
    return [np.where(is_least, np.minimum(a, b), np.maximum(a, b))]


def _as_float(words: np.ndarray) -> np.ndarray:
    return words.astype(np.uint32).view(np.float32)


def _as_words(floats: np.ndarray) -> np.ndarray:
    return np.asarray(floats, np.float32).view(np.uint32).astype(np.int64)


_ARITHMETIC = {
    "IADD3": _add,
    "VIADD": _add,
    "IMAD": _multiply_add,
    "LEA": _shift_add,
    "SHF": _shift,
    "IABS": lambda modifiers, a: [abs(_signed(a))],
    "LOP3": lambda modifiers, a, b, c, table, _: [_looked_up(int(table), a, b, c) & WORD],
    "VIMNMX": _extreme,
    "VIADDMNMX": lambda modifiers, a, b, *rest: _extreme(modifiers, a + b, *rest),
    "I2F": lambda modifiers, a: [_as_words(a)],
    "MUFU": lambda modifiers, a: [_as_words(1 / _as_float(a))],
    "F2I": lambda modifiers, a: [_as_float(a).astype(np.int64)],
}
# An integer division starts with these. Their other forms are floating point, and are not followed.
_DIVISION = {"I2F": "RP", "MUFU": "RCP", "F2I": "U32"}

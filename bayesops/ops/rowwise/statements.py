"""Write a listing as the C statements for one row, with the macros of kernel.cu."""

import math

from bayesops.ops.rowwise.functions import LIBRARY
from bayesops.ops.rowwise.listing import COLUMNS, COSTLY, Listing
from bayesops.ops.rowwise.steps import Step

_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "true_div": "/", "lt": "<", "le": "<="}
_OPERATORS |= {"eq": "=="}
_FUNCTIONS = {**LIBRARY, "abs": "fabs", "log1p_of_fraction": "log1p"}  # others keep their names
_TEMPLATES = {
    **{name: f"{{0}} {sign} {{1}}" for name, sign in _OPERATORS.items()},
    **{name: f"{name.upper()}({{detail}})" for name in (*COLUMNS, "holds")},
    "parameter": "parameters[{detail}]",
    "gather": "parameters[{0} + {detail}]",
    "lookup": "lookups[{0} + {detail}]",
    "neg": "-{0}",
    "and_": "{0} != 0 && {1} != 0",
    "or_": "{0} != 0 || {1} != 0",
    "invert": "{0} == 0",
    "switch": "{0} != 0 ? {1} : {2}",
}


def statements(listing: Listing) -> list[str]:
    lines = []
    for n, (step, guard) in enumerate(zip(listing.steps, listing.guards(), strict=True)):
        expression = _expression(step)
        if guard and step.name in COSTLY:
            tests = (f"v{position} {'!=' if truth else '=='} 0" for position, truth in guard)
            expression = f"{' && '.join(tests)} ? {expression} : 0"
        lines.append(f"const {'i64' if step.name == 'index' else 'double'} v{n} = {expression};")
    lines += (f"totals[{n}] += v{target.term};" for n, target in enumerate(listing.totals()))
    lines += (f"TERM({n}) = v{target.term};" for n, target in enumerate(listing.indexed()))
    return lines


def _expression(step: Step) -> str:
    name, operands = step.name, [f"v{position}" for position in step.operands]
    if name == "number":
        if math.isnan(number := float(step.detail)):
            return "INF - INF"
        return repr(number).replace("inf", "INF")
    if name in _TEMPLATES:
        return _TEMPLATES[name].format(*operands, detail=step.detail)
    return f"{_FUNCTIONS.get(name, name)}({', '.join(operands)})"

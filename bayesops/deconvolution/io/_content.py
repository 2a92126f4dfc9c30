"""Read each type's relative mRNA content, and put it in a reference."""

import math
from collections.abc import Mapping
from dataclasses import replace

import pandas as pd

from bayesops import InputError
from bayesops._toolkit import listed
from bayesops.deconvolution.io import _columns
from bayesops.deconvolution.io._files import TableSource
from bayesops.deconvolution.io._labels import source_key
from bayesops.deconvolution.io._notes import left_out, report
from bayesops.deconvolution.io._numbers import find_decimal_mark, is_number, parse_number
from bayesops.deconvolution.io._reference import Reference
from bayesops.deconvolution.io._table import Cells

type ContentSource = TableSource | pd.Series | Mapping[str, float]

_TYPE = ("source", "celltype", "type", "cluster", "label")
_CONTENT = ("content", "mrnacontent", "rnacontent", "mrna", "cellsize", "size")


def with_content(reference: Reference, source: ContentSource, unknown: object = None) -> Reference:
    """The reference, with the given content in place of any that it shows itself.

    The `unknown` source may have a row too.
    """
    is_file = not isinstance(source, Mapping | pd.Series | pd.DataFrame)
    if isinstance(source, Mapping | pd.Series):
        source = pd.DataFrame(list(source.items()), columns=["source", "content"])
    table, header, body = _columns.read_columns(source, "content", [_TYPE, _CONTENT])
    name = table.name
    if len(header) == 2 and header[0] and is_number(header[1]):  # no header, but the first type
        header, body = ["source", "content"], [(1, header), *body]
    rows = _types_and_values(name, header, body)
    mark, notes = find_decimal_mark(name, ((n, 0, row[1]) for n, row in rows), table.separator)

    given: dict[str, float] = {}
    for line, (label, cell) in rows:
        if not label:
            raise InputError(f"{name}, line {line}: the type is missing. Fill it in.")
        value = parse_number(cell, mark)
        if value is None or not 0 < value < math.inf:
            raise InputError(
                f"{name}, line {line}: the content of {label!r} is {cell!r}. Give a number above "
                "zero, on any scale that all types share."
            )
        if given.setdefault(source_key(label), value) != value:
            raise InputError(f"{name}, line {line}: {label!r} is listed twice. Keep one row.")
    types = reference.types.index
    keys, labels = [*map(source_key, types)], [row[0] for _, row in rows]
    if lacking := [label for label, key in zip(types, keys, strict=True) if key not in given]:
        raise InputError(
            f"{name} gives no content for {listed(lacking)}: it lists {listed(labels, 8)}. Give "
            "one row to each type of the reference, with its name and its mRNA content."
        )
    of_unknown = source_key(unknown) if isinstance(unknown, str) else ""
    others = [label for label in labels if source_key(label) not in (*keys, of_unknown)]
    notes += left_out(others, "row", "of other types")
    notes = [note.within("The content: ") for note in table.notes + notes]
    report(notes)
    return replace(
        reference,
        types=reference.types.assign(content=[given[key] for key in keys], content_error=0.0),
        notes=(*reference.notes, *notes),
        _files=(*reference._files, name) if is_file else reference._files,
        _content_from="given",
        _unknown_content=given.get(of_unknown),
    )


def _types_and_values(name: str, header: list[str], body: list[Cells]) -> list[Cells]:
    """In a table of two columns, the headers do not matter."""
    value_at = _columns.find_column(name, header, _CONTENT)
    if len(header) < 2 or (value_at is None and len(header) > 2):
        raise InputError(
            f"{name} needs the columns 'source' and 'content', and its header has "
            f"{listed(header)}. Start it with the line 'source,content', then list one type on "
            "each line."
        )
    value_at = 1 if value_at is None else value_at
    type_at = _columns.find_column(name, header, _TYPE)
    type_at = int(value_at == 0) if type_at is None else type_at
    return [(line, [cells[type_at], cells[value_at]]) for line, cells in body]

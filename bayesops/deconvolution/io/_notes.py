"""What a reader repaired, dropped or doubted, and how messages list things."""

import logging
from collections.abc import Iterable
from typing import Literal, Self

from bayesops._toolkit import listed

Kind = Literal[
    "remark",  # for the user alone
    "left_out",
    "duplicate_genes",
    "empty_samples",
    "scale_accepted",
    "total_column",  # its labels are the column, and then those that it adds up
    "named_total",
    "unlike_library",
    "samples",  # any other doubt about samples, or that some were left out
]


class Note(str):
    """A sentence for the user. Code reads its `kind`, and the `labels` that it is about."""

    kind: Kind
    labels: tuple[str, ...]

    def __new__(cls, text: str, kind: Kind = "remark", labels: Iterable[str] = ()) -> Self:
        note = super().__new__(cls, text)
        note.kind, note.labels = kind, tuple(labels)
        return note

    def within(self, before: str = "", after: str = "") -> "Note":
        return Note(before + self + after, self.kind, self.labels)


def of_kind(notes: Iterable[str], *kinds: Kind) -> list[Note]:
    """The notes of those kinds. A caller's `attrs` may hold plain strings too."""
    return [note for note in notes if isinstance(note, Note) and note.kind in kinds]


def notes_on_samples(notes: Iterable[str]) -> list[str]:
    """Those that a reader of the results must not miss: samples that are absent or doubtful."""
    return [*map(str, of_kind(notes, "samples", "empty_samples", "total_column", "unlike_library"))]


def left_out(labels: list[str], noun: str, why: str) -> list[Note]:
    """The note on these labels, if there are any."""
    text = f"Left out {counted(len(labels), noun)} {why}: {listed(labels, 8)}."
    return [Note(text, "left_out", labels[:100])] if labels else []


def report(notes: Iterable[str]) -> None:
    """Show notes to a Python user."""
    for note in notes:
        logging.getLogger("bayesops.io").warning("%s", note)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"

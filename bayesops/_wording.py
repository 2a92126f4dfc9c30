"""Checks and phrases that the messages of every layer share."""

import operator
from collections.abc import Iterable
from contextlib import suppress
from typing import SupportsIndex

from bayesops._errors import InputError

_LONGEST_LABEL = 60  # characters; a misread file can make a label of a whole line


def whole_number(name: str, value: object, least: int = 1) -> int:
    """`name` is the argument as the user knows it."""
    if isinstance(value, SupportsIndex) and not isinstance(value, bool):
        with suppress(TypeError):  # an array has the method, whatever it holds
            if (number := operator.index(value)) >= least:
                return number
    raise InputError(f"{name} must be a whole number, {least} or more, not {value!r}.")


def listed(labels: Iterable[object], most: int = 5) -> str:
    """The first few labels, quoted, for a message."""
    texts = [str(label) for label in labels]
    shown = ", ".join(repr(_shortened(text)) for text in texts[:most])
    return shown if len(texts) <= most else f"{shown} and {len(texts) - most:,} more"


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_LABEL else f"{text[: _LONGEST_LABEL - 3]}..."
